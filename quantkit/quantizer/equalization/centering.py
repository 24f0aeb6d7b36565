"""Centers the channels of a norm's output, as in Outlier Suppression+ (Wei et al. 2023).

An outlying channel usually has one sign. The norm's own shift moves it, and its readers' biases move it back.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from quantkit.graph.model import Graph, Node
from quantkit.patterns.families import SHAPE_READERS
from quantkit.patterns.linear import Floats, Linear
from quantkit.patterns.norm import norm_ending_at
from quantkit.quantizer.placement.layers import Placement


class Centering(NamedTuple):
    """The input of the norm's last node that holds its shift, and the layers that read or add its result."""

    node: Node
    slot: int
    readers: list[Linear]
    adders: list[Linear]

    def subtract(self, graph: Graph, offsets: Floats) -> None:
        shift = self.node.inputs[self.slot]
        graph.set_input(self.node, self.slot, graph.add_constant(shift, graph.constants[shift] - offsets))
        for linear in self.readers:
            linear.replace_bias(graph, linear.bias(graph) + mean_output(linear.weights(graph), offsets))
        for linear in self.adders:
            linear.replace_bias(graph, linear.bias(graph) + offsets)


def mean_output(weights: Floats, means: Floats) -> Floats:
    """Summed by NumPy itself, whose order does not depend on the number of threads."""
    return np.asarray(np.einsum("oc,c->o", weights, means, dtype=np.float64))


def centering_of(name: str, graph: Graph, placement: Placement) -> Centering | None:
    """Only if a norm with a shift writes the tensor, and every node that reads it is in an fc with a bias."""
    last = graph.producer(name)
    norm = norm_ending_at(last, graph) if last and not last.excluded else None
    if not (last and norm and norm.shift is not None) or graph.value(name).is_pinned:
        return None
    readers, adders, nodes = list[Linear](), list[Linear](), set[Node]()
    for layer in placement.weighted:
        if (linear := layer.linear) and linear.bias_slot and linear.channel_axis == -1:
            if linear.input == name and norm.shift.shape == (linear.input_channels(graph),):
                readers.append(linear)
                nodes.add(linear.node)
            if layer.float_residual == name and norm.shift.shape == linear.bias(graph).shape:
                adders.append(linear)
                nodes.add(layer.nodes[len(linear.nodes)])
    if any(node not in nodes and node.kind not in SHAPE_READERS for node in graph.consumers(name)):
        return None
    slot = max(at for at, x in enumerate(last.inputs) if x in graph.constants)
    return Centering(last, slot, readers, adders)
