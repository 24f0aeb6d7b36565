"""What each node would be in int8, taken alone."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantkit.backends import operators as ops
from quantkit.backends.encoding import Encoding
from quantkit.graph.attributes import clip_of, pooling_window
from quantkit.graph.model import Graph, Node
from quantkit.quantizer.linear import LINEAR, Linear, obstacle, with_bias
from quantkit.quantizer.target import Target

VIEWS = ("Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze")

# The matrix's names for ops that the quantizer does not place, so that it can quote the matrix's reason.
_UNPLACED = {"ConvTranspose": "conv_transpose", "MatMul": "matmul", "Mul": "mul", "Resize": "resize"}


@dataclass(eq=False)
class Layer:
    """Nodes that run as one integer step: its `inputs` are rounded, and nothing inside it is.

    `op` describes the first node with placeholders for its encodings. A view has none.
    """

    nodes: list[Node]
    inputs: list[str]
    op: ops.Op | None
    linear: Linear | None = None

    @property
    def name(self) -> str:
        return self.nodes[0].name

    @property
    def output(self) -> str:
        return self.nodes[-1].outputs[0]

    @property
    def keeps_encoding(self) -> bool:
        """Whether the output holds only values that the input's encoding can store."""
        return self.op is None or isinstance(self.op, ops.MaxPool | ops.Requantize)

    @property
    def only_moves_values(self) -> bool:
        return self.keeps_encoding or isinstance(self.op, ops.Concat)


def candidate(
    node: Node, graph: Graph, target: Target, sole_reader: Mapping[str, Node], excluded: Collection[str]
) -> Layer | str:
    """The node as a layer, or the reason why it cannot be one."""
    if node.kind in LINEAR and not (problem := obstacle(node, graph)):
        linear = with_bias(node, graph, sole_reader, excluded)
        return Layer(linear.nodes, [linear.input], _weighted(linear, graph, target.placeholder), linear)
    if node.kind in _UNPLACED and (node.kind != "MatMul" or node.inputs[1] not in graph.constants):
        return target.objection_to(_UNPLACED[node.kind], {}) or f"quantkit does not quantize this {node.kind}"
    if node.kind in LINEAR and problem:
        return problem
    op = _unweighted(node, graph, target.placeholder)
    if op is None and node.kind not in VIEWS:
        return f"quantkit has no integer form of this {node.kind}"
    if any(node.outputs[1:]):
        return "it also returns indices"
    inputs = node.inputs if node.kind in ("Add", "Concat") else node.inputs[:1]
    if any(name in graph.constants for name in inputs):
        return "one of its operands is a constant"
    if other := {str(graph.type_of(name).dtype or "an unknown type") for name in inputs} - {"float32"}:
        return f"it computes in {min(other)}, and only float32 is quantized"
    return Layer([node], list(inputs), op)


def _weighted(linear: Linear, graph: Graph, x: Encoding) -> ops.Weighted:
    shape, window = linear.weights(graph).shape, linear.window(graph)
    common: dict[str, Any] = {
        "x": x,
        "out": x,
        "weights": np.zeros(shape, np.int8),
        "w": Encoding.of("int8", np.ones(shape[0]), axis=0),
        "bias": np.zeros(shape[0], np.int32),
    }
    return ops.Conv(window=window, groups=linear.groups, **common) if window else ops.Fc(**common)


def _unweighted(node: Node, graph: Graph, x: Encoding) -> ops.Op | None:
    if node.kind == "Add":
        return ops.Add(x=x, y=x, out=x)
    if node.kind == "Concat":
        return ops.Concat(parts=(x,) * len(node.inputs), out=x, axis=node.get("axis"))
    if clip := clip_of(node, graph):
        return ops.Requantize(x=x, out=x, clip=clip)
    if not (window := pooling_window(node, graph)):
        return None
    if node.kind.endswith("MaxPool"):
        return ops.MaxPool(element=x.dtype, window=window)
    return ops.AvgPool(x=x, out=x, window=window, count_pads=bool(node.get("count_include_pad", 0)))
