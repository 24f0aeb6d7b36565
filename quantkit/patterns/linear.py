"""Linear layers: a Conv, ConvTranspose, Gemm or MatMul, with the Adds of its bias and its residual."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.backends.window import Window
from quantkit.graph.attributes import invalid, transposed_window, window_of
from quantkit.graph.model import Graph, Node
from quantkit.graph.tensors import Dim
from quantkit.patterns.families import CONVOLUTIONS, LINEAR
from quantkit.patterns.matching import Fusable, not_excluded, other_input, private_producer
from quantkit.patterns.qdq import constant_behind

Floats = NDArray[np.floating[Any]]


@dataclass(frozen=True)
class Linear:
    """`bias_add` follows `node`, and `residual_add` follows both. Arrays have output channels first."""

    node: Node
    bias_add: Node | None = None
    residual_add: Node | None = None

    @property
    def nodes(self) -> list[Node]:
        return [node for node in (self.node, self.bias_add, self.residual_add) if node]

    @property
    def added_bias(self) -> str | None:
        return other_input(self.bias_add, self.node.outputs[0]) if self.bias_add else None

    @property
    def residual(self) -> str | None:
        return other_input(self.residual_add, self.nodes[-2].outputs[0]) if self.residual_add else None

    @property
    def input(self) -> str:
        return self.node.inputs[0]

    @property
    def output(self) -> str:
        return self.nodes[-1].outputs[0]

    @property
    def groups(self) -> int:
        return int(self.node.get("group", 1))

    @property
    def transposed(self) -> bool:
        return self.node.kind == "ConvTranspose"

    @property
    def channel_axis(self) -> int:
        """Of the input and the output."""
        return 1 if self.node.kind in CONVOLUTIONS else -1

    @property
    def stored_axis(self) -> int:
        """The axis of the stored weights that runs over output channels."""
        return 0 if self.node.kind == "Conv" or self.node.get("transB", 0) else 1

    @property
    def bias_slot(self) -> tuple[Node, int] | None:
        """The input that holds the bias, or could; a lone MatMul has none."""
        if self.bias_add:
            return self.bias_add, 1 - self.bias_add.inputs.index(self.node.outputs[0])
        return None if self.node.kind == "MatMul" else (self.node, 2)

    def rank(self, graph: Graph) -> int:
        """Of the output; the least that it can have if the model does not say."""
        if self.node.kind == "MatMul":
            return graph.type_of(self.input).rank or 1
        return self.weights(graph).ndim

    def trailing_axes(self, graph: Graph) -> int:
        """The number of axes after the channels, in the input and the output."""
        return self.weights(graph).ndim - 2

    def input_channels(self, graph: Graph) -> int:
        return int(self.weights(graph).shape[1]) * self.groups

    def window(self, graph: Graph) -> Window | None:
        return window_of(self.node, self.weights(graph).shape) if self.node.kind == "Conv" else None

    def weights(self, graph: Graph) -> Floats:
        return np.swapaxes(graph.constants[self.node.inputs[1]], 0, self.stored_axis)

    def bias(self, graph: Graph) -> Floats:
        name = self.bias_slot[0].input(self.bias_slot[1]) if self.bias_slot else ""
        bias = graph.constants[name].reshape(-1) if name else np.float32(0)
        return np.broadcast_to(bias, len(self.weights(graph)))

    def replace(self, graph: Graph, weights: Floats, bias: Floats) -> None:
        """Store new parameters under new names, because other nodes may share the old ones."""
        stored = np.ascontiguousarray(np.swapaxes(weights, 0, self.stored_axis), np.float32)
        graph.set_input(self.node, 1, graph.add_constant(self.node.inputs[1], stored))
        self.replace_bias(graph, bias)

    def replace_bias(self, graph: Graph, bias: Floats) -> None:
        if self.bias_slot:
            node, index = self.bias_slot
            name = graph.add_constant(node.input(index) or f"{node.name}.bias", bias.astype(np.float32))
            graph.set_input(node, index, name)


def per_row(values: Floats, like: NDArray[Any]) -> Floats:
    """One value for each output channel, shaped to broadcast against weights."""
    return values.reshape((-1,) + (1,) * (like.ndim - 1))


def channel_vector(value: NDArray[Any] | None, channels: int, trailing: int, rank: int) -> Floats | None:
    """`value` as one number a channel, if it broadcasts as such and adds no axis to a tensor of `rank`.

    `trailing` is the number of axes after the channels.
    """
    if value is None or value.ndim > rank or value.dtype != np.float32 or not np.isfinite(value).all():
        return None
    along = value.size == channels and value.ndim > trailing and value.shape[-1 - trailing] == channels
    return np.broadcast_to(value.reshape(-1), channels) if along or value.size == 1 else None


def obstacle(node: Node, graph: Graph) -> str | None:
    """Why a `LINEAR` node has no float weights and bias that can be folded into or quantized, if so."""
    weights, bias = graph.constants.get(node.inputs[1]), node.input(2)
    if node.inputs[0] in graph.constants:
        return "its first operand is a constant, and the kernels take constant weights second"
    if weights is None:
        return "its weights are not constant"
    if weights.dtype != np.float32:
        return f"it computes in {weights.dtype}, and only float32 is quantized"
    if not weights.size or not np.isfinite(weights).all():
        return "its weights are empty or not finite"
    if node.kind == "ConvTranspose" and node.get("group", 1) != 1:
        return "ONNX cannot give each output channel of a grouped ConvTranspose a scale of its own"
    if node.kind == "ConvTranspose" and not transposed_window(node, weights.shape):
        return "it has an output_shape attribute; export it with pads instead"
    if node.kind not in CONVOLUTIONS and weights.ndim != 2:
        return f"its weights have {weights.ndim} axes, and a fully connected layer takes a matrix"
    if node.get("transA", 0) or node.get("alpha", 1) != 1 or (bias and node.get("beta", 1) != 1):
        return "its alpha, beta or transA cannot be folded"
    linear = Linear(node)
    channels = len(linear.weights(graph))
    if channels % linear.groups:
        raise invalid(node, f"has {channels} filters, which do not divide into {linear.groups} groups")
    if bias and channel_vector(graph.constants.get(bias), channels, 0, 2) is None:
        return "its bias is not one finite constant for each channel"
    return None


def linears_ending_at(last: Node, graph: Graph) -> Iterator[Linear]:
    """Each way to read the node as the end of a linear layer, in a float graph or in a QDQ one."""
    if last.kind in LINEAR:
        yield Linear(last)
    elif biased := _biased(last, graph):
        yield biased
    elif last.kind == "Add":
        for main, other in (last.inputs, last.inputs[::-1]):
            before = private_producer(main, graph)
            if before and constant_behind(other, graph) is None and fits_as_residual(other, main, graph):
                linear = Linear(before) if before.kind in LINEAR else _biased(before, graph)
                if linear and not linear.transposed:
                    yield replace(linear, residual_add=last)


def _biased(add: Node, graph: Graph, fusable: Fusable = not_excluded) -> Linear | None:
    for main, other in (add.inputs, add.inputs[::-1]) if add.kind == "Add" and fusable(add) else ():
        node, values = private_producer(main, graph, fusable), constant_behind(other, graph)
        if node and node.kind in LINEAR and values is not None and fits_as_bias(values.shape, node, graph):
            return Linear(node, add)
    return None


def with_bias(node: Node, graph: Graph, fusable: Fusable = not_excluded) -> Linear:
    """The layer of a node that has no `obstacle`. Passes have folded every bias Add but a MatMul's."""
    after = graph.sole_consumer(node.outputs[0]) if node.kind == "MatMul" else None
    linear = _biased(after, graph, fusable) if after else None
    return linear if linear and np.isfinite(linear.bias(graph)).all() else Linear(node)


def fits_as_bias(shape: tuple[int, ...], node: Node, graph: Graph) -> bool:
    """Whether a constant of this shape adds one number to each output channel of a `LINEAR` node."""
    result = graph.type_of(node.outputs[0]).shape
    weights = graph.type_of(node.inputs[1]).shape or ()
    if node.kind == "Conv":
        wanted = (1, *weights[:1], *(1,) * (len(weights) - 2))
    elif node.kind == "ConvTranspose":
        wanted = (1, *(result or ())[1:2], *(1,) * (len(weights) - 2))
    else:
        rank = 2 if node.kind == "Gemm" else len(result or graph.type_of(node.inputs[0]).shape or (1,))
        wanted = (*(1,) * (rank - 1), *(weights[:1] if node.get("transB") else weights[-1:]))
    pairs = zip(shape[::-1], wanted[::-1], strict=False)
    return len(shape) <= len(wanted) and all(size in (1, limit) for size, limit in pairs)


def fits_as_residual(residual: str, main: str, graph: Graph) -> bool:
    """Whether the sum has the shape of `main`, as far as the model says. The run checks the rest."""
    ours, theirs = graph.type_of(main).shape, graph.type_of(residual).shape
    if ours is None or theirs is None or ours == theirs:
        return True
    # Shape inference invents a name for each size that it cannot follow; only the user's own differ.
    named = {dim for x in graph.signature.inputs.values() for dim in x.shape or () if isinstance(dim, str)}

    def may_grow(size: Dim, other: Dim) -> bool:
        stated = size in named and (other in named or isinstance(other, int))
        return other not in (size, 1) and (size == 1 or stated)

    return len(theirs) <= len(ours) and not any(map(may_grow, ours[::-1], theirs[::-1]))
