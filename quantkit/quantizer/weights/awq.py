"""AWQ's channel scales (Lin et al. 2023): weights are multiplied by them, and what makes the input divided.

They cost nothing to run, so an input whose maker has no constant to take them gets none.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantkit.graph.model import Graph, Node
from quantkit.patterns.families import SHAPE_READERS
from quantkit.patterns.linear import Floats, Linear, obstacle
from quantkit.quantizer.equalization.rescaling import two_digits
from quantkit.quantizer.spec import QuantSpec
from quantkit.quantizer.weights.nearest import IntegerWeights

_WIDEST_FACTOR = 16
_MOST_NODES = 8
_FILTERS = 2048


@dataclass(frozen=True)
class Source:
    """Dividing these constants, each a node's name and an input, divides the channels of these tensors."""

    constants: tuple[tuple[str, int], ...] = ()
    tensors: tuple[str, ...] = ()

    def __add__(self, other: Source) -> Source:
        return Source(self.constants + other.constants, self.tensors + other.tensors)


@dataclass(frozen=True)
class ChannelScales:
    """The integers of the layers named in `readers` already have the `factors`, and nothing else has."""

    source: Source
    readers: tuple[str, ...]
    factors: Floats


def choose_factors(sizes: Floats, weights: Sequence[Floats], spec: QuantSpec) -> Floats:
    """From the inputs' mean squares, and the (features, filters) weights that read them.

    GPTQ spares the large inputs already, so at 4 bits the factors mostly even out the weights of a block.
    At 8 bits, half of the error is that of the inputs, which the kernels quantize, and both count alike.
    """
    chunks = (x[:, at : at + _FILTERS] for x in weights for at in range(0, x.shape[1], _FILTERS))
    squares = np.sum([np.square(x, dtype=np.float64).sum(axis=1) for x in chunks], axis=0)
    of_inputs, of_weights = (0.05, 0.4) if spec.levels <= 16 else (0.2, 0.3)
    factors = sizes**of_inputs / np.maximum(squares, 1e-100) ** of_weights
    return two_digits(np.clip(factors / np.median(factors), 1 / _WIDEST_FACTOR, _WIDEST_FACTOR))


def source_of(
    name: str, readers: Sequence[Node], channels: int, graph: Graph, depth: int = 0
) -> Source | None:
    """Of a tensor that nothing but `readers` needs, each once."""
    value = graph.value(name)
    consumers = [node for node in value.consumers if node.kind not in SHAPE_READERS]
    is_private = len(consumers) == len(readers) and set(consumers) == set(readers) and not value.is_pinned
    if not (is_private and (node := value.producer)) or node.excluded or depth > _MOST_NODES:
        return None

    def constants(*indices: int) -> Source | None:
        given = [at for at in indices if node.input(at)]
        arrays = [graph.constants.get(node.inputs[at]) for at in given]
        fits = all(x is not None and x.dtype == np.float32 and x.shape[-1:] == (channels,) for x in arrays)
        return Source(tuple((node.name, at) for at in given)) if fits else None

    def operand(at: int) -> Source | None:
        if node.inputs[at] in graph.constants:
            return constants(at)
        return source_of(node.inputs[at], [node], channels, graph, depth + 1)

    found = None
    if node.kind in ("LayerNormalization", "RMSNormalization") and name == node.outputs[0]:
        found = constants(1, 2)
    elif node.kind in ("MatMul", "Gemm") and not obstacle(node, graph):
        if len(Linear(node).weights(graph)) == channels and (bias := constants(2)):
            found = Source(((node.name, 1),)) + bias
    elif node.kind in ("Relu", "LeakyRelu", "Identity"):
        found = operand(0)
    elif node.kind == "Mul":
        found = constants(0) or constants(1) or operand(1) or operand(0)
    elif node.kind == "Add" and (first := operand(0)) and (second := operand(1)):
        found = first + second
    return found and found + Source(tensors=(name,))


def fold_channel_scales(
    graph: Graph, weights: Mapping[str, IntegerWeights], scales: Sequence[ChannelScales]
) -> dict[str, IntegerWeights]:
    """Changes the graph, and gives the new weights. A layer that has none is in float."""
    nodes, folded = {node.name: node for node in graph}, dict(weights)

    def multiply(node: Node, index: int, factors: Floats) -> None:
        old = node.inputs[index]
        graph.set_input(node, index, graph.add_constant(old, graph.constants[old] * factors))

    for each in scales:
        for node in (nodes[name] for name in each.readers if name not in weights):
            multiply(node, 1, each.factors if node.get("transB") else each.factors[:, None])
        for name, index in each.source.constants:
            node, divisor = nodes[name], 1 / each.factors
            if index == 1 and name in weights:
                scale = folded[name].scale
                folded[name] = replace(folded[name], scale=(scale.T * divisor).T)
            else:
                multiply(node, index, divisor[:, None] if index == 1 and node.get("transB") else divisor)
    return folded
