"""How much arithmetic each node does."""

from __future__ import annotations

import math

from quantkit.data.feeds import Feed
from quantkit.graph.float_engine import FloatEngine
from quantkit.graph.model import Graph, Node

_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def multiply_adds(graph: Graph, feed: Feed) -> dict[str, int]:
    """The work of each convolution and matrix product on this batch, by node name."""
    nodes = [node for node in graph.nodes if node.kind in _PRODUCTS]
    tensors = dict.fromkeys(name for node in nodes for name in (*node.inputs[:2], node.outputs[0]))
    shapes = {name: array.shape for name, array in (graph.constants | feed).items() if name in tensors}
    probe = graph.copy()
    asked = {name: probe.fresh_name(f"{name}_shape") for name in tensors if name not in shapes}
    probe.nodes += [Node.make("Shape", shape, [name], [shape]) for name, shape in asked.items()]
    if asked:
        answers = FloatEngine(probe, list(asked.values()), optimize=False)(feed)
        shapes |= {name: tuple(answer.tolist()) for name, answer in zip(asked, answers, strict=True)}
    return {
        node.name: _work(node, *(shapes[name] for name in (*node.inputs[:2], node.outputs[0])))
        for node in nodes
    }


def _work(node: Node, x: tuple[int, ...], weights: tuple[int, ...], y: tuple[int, ...]) -> int:
    if node.kind in ("Conv", "ConvTranspose"):
        return math.prod(y if node.kind == "Conv" else x) * math.prod(weights[1:])
    return math.prod(y) * x[0 if node.get("transA", 0) else -1]
