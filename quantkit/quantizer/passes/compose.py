"""Rewrites a graph in the op types, `kinds`, that a target runs one by one."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from quantkit.backends.encoding import NO_CLIP
from quantkit.graph.attributes import clip_of
from quantkit.graph.builder import Builder
from quantkit.graph.model import Graph, Node
from quantkit.graph.opsets import DECODER_OPSET
from quantkit.patterns.activation import Chains
from quantkit.patterns.matching import is_read_only_by
from quantkit.patterns.norm import norm_ending_at

_ACTIVATIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "hard_swish": ("HardSwish", {}),
    "gelu": ("Gelu", {}),
    "gelu_tanh": ("Gelu", {"approximate": "tanh"}),
}


def compose_activations(graph: Graph, kinds: Container[str]) -> None:
    """A spelled-out GELU or hard-swish becomes one node."""
    finder, taken = Chains(graph), set[Node]()
    for last in reversed(graph.nodes):
        chains = () if last in taken else finder.ending_at(last)
        if not (chain := next((x for x in chains if x.nodes[1:] and x.activation), None)):
            continue
        assert chain.activation
        kind, attributes = _ACTIVATIONS[chain.activation.curve]
        gain, shift = chain.activation.gain.item(), chain.activation.shift.item()
        if kind in kinds and np.isclose(gain, 1) and not shift:
            taken.update(chain.nodes)
            _replace(chain.nodes, kind, [chain.source], graph, **attributes)


def compose_layer_norms(graph: Graph, kinds: Container[str]) -> None:
    """A spelled-out LayerNorm or RMSNorm becomes one node."""
    taken = set[Node]()
    for last in reversed(graph.nodes):
        norm = None if last in taken else norm_ending_at(last, graph)
        if not (norm and norm.nodes[1:] and norm.is_exact):
            continue
        kind = "LayerNormalization" if norm.centered else "RMSNormalization"
        if kind not in kinds or not (norm.centered or (norm.shift is None and graph.opset >= DECODER_OPSET)):
            continue
        width = (graph.type_of(norm.source).shape or (None,))[-1]
        is_private = all(is_read_only_by(node.outputs[0], norm.nodes, graph) for node in norm.nodes[:-1])
        fits = all(x is None or x.shape == (width,) for x in (norm.gain, norm.shift))
        if isinstance(width, int) and fits and is_private and not any(node.excluded for node in norm.nodes):
            gain = np.ones(width, np.float32) if norm.gain is None else norm.gain
            inputs = [norm.source, gain, np.zeros_like(gain) if norm.shift is None else norm.shift]
            taken.update(norm.nodes)
            _replace(norm.nodes, kind, inputs[: 2 + norm.centered], graph, epsilon=norm.epsilon)


def split_clips(graph: Graph, kinds: Container[str]) -> None:
    """An NPU leaves a clip to the Q after it, which cannot do one that excludes zero. A Max and a Min can."""
    for node in graph if "Max" in kinds and "Min" in kinds else ():
        low, high = clip_of(node, graph) or NO_CLIP
        if (low > 0 or high < 0) and not node.excluded and graph.type_of(node.inputs[0]).dtype == np.float32:
            build, x = Builder(graph, node), node.inputs[0]
            (kind, bound), *second = [pair for pair in (("Max", low), ("Min", high)) if np.isfinite(pair[1])]
            if second:
                x = build.add(kind, f"{node.name}.{kind}", [x, np.float32(bound)])
                kind, bound = second[0]
            _replace([node], kind, [x, np.float32(bound)], graph)


def _replace(nodes: Sequence[Node], kind: str, inputs: list[Any], graph: Graph, **attributes: Any) -> None:
    build, last = Builder(graph, nodes[-1]), nodes[-1]
    build.add(kind, f"{last.name}.{kind}", inputs, node_name=last.name, **attributes)
    build.replace(*nodes)
    composed = graph.producer(last.outputs[0])
    assert composed
    others = (name for node in nodes[:-1] for name in (node.name, *node.absorbed))
    composed.absorbed = (*last.absorbed, *others)
