"""Attention as dynamic mode writes it, with a scale for each row of its operands."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from quantkit.backends import operators as ops
from quantkit.backends.encoding import BYTES, Encoding
from quantkit.graph.attributes import along_last_axis
from quantkit.graph.model import Graph, Node
from quantkit.patterns.attention import is_last_axis_softmax, scaled_matmul
from quantkit.patterns.families import DEQUANTIZE, QUANTIZE
from quantkit.patterns.qdq import Unlowerable, read_encoding, stored_dtype


class Found(NamedTuple):
    """`op` does the work of `nodes`, of which the first is the MatMul of the queries and keys."""

    op: ops.DynamicAttention
    inputs: tuple[str, ...]
    nodes: tuple[Node, ...]


def swapping_last_axes(rank: int) -> list[int]:
    return [*range(rank - 2), rank - 1, rank - 2]


def dynamic_attention_ending_at(last: Node, graph: Graph) -> Found | None:
    if last.kind != "Mul":
        return None
    try:
        return _Reader(graph).attention(last)
    except (_MismatchError, Unlowerable):
        return None


class _MismatchError(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _MismatchError


class _Reader:
    """Walks back through the nodes, and collects them."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._nodes = graph, list[Node]()

    def attention(self, last: Node) -> Found:
        graph, (mixed, by_row) = self._graph, last.inputs
        context, context_alpha = self._scaled_matmul(mixed)
        dtype = stored_dtype(self._node(context.inputs[0], DEQUANTIZE), graph)
        _require(dtype in BYTES)
        plain = ops.DynamicAttention.of(dtype, 1, masked=False)
        weights = self._rows(context.inputs[0], by_row, ops.PROBABILITY_STEPS, plain.context.x)
        probabilities, by_value = self._node(weights, "Mul").inputs
        values = self._rows(context.inputs[1], self._turned(by_value), ops.ROW_STEPS, plain.context.y)

        softmax = self._node(probabilities, "Softmax")
        _require(is_last_axis_softmax(softmax, graph))
        masked = graph.producer(softmax.inputs[0], "Add")
        scores, *mask = self._node(softmax.inputs[0], "Add").inputs if masked else softmax.inputs
        scores, by_key = self._node(scores, "Mul").inputs
        scores, by_query = self._node(scores, "Mul").inputs
        first, alpha = self._scaled_matmul(scores)
        queries = self._rows(first.inputs[0], by_query, ops.ROW_STEPS, plain.scores.x)
        columns = first.inputs[1]
        if graph.producer(columns, DEQUANTIZE):  # The Q and DQ may be repeated after the Transpose.
            columns = self._before_quantizing(columns, plain.scores.y)
        keys = self._rows(self._turned(columns), self._turned(by_key), ops.ROW_STEPS, plain.scores.y)

        op = ops.DynamicAttention.of(dtype, alpha, masked=bool(mask))
        op = replace(op, context=replace(op.context, alpha=context_alpha))
        inputs = (queries, self._turned(keys), values, *mask)
        return Found(op, inputs, tuple(dict.fromkeys((first, *reversed(self._nodes), last))))

    def _node(self, name: str, kind: str) -> Node:
        if (node := self._graph.producer(name, kind)) is None:
            raise _MismatchError
        self._nodes.append(node)
        return node

    def _scaled_matmul(self, name: str) -> tuple[Node, float]:
        if (found := scaled_matmul(self._node(name, "Mul"), self._graph)) is None:
            raise _MismatchError
        self._nodes.append(found[0])
        return found

    def _turned(self, name: str) -> str:
        """The tensor that gives this one when its last two axes are swapped."""
        transpose = self._node(name, "Transpose")
        perm = list(transpose.get("perm", ()))
        _require(perm == swapping_last_axes(len(perm)))
        return transpose.inputs[0]

    def _is_scalar(self, name: str, value: float) -> bool:
        found = self._graph.constants.get(name)
        return found is not None and found.shape == () and found.item() == value

    def _before_quantizing(self, name: str, encoding: Encoding) -> str:
        """The tensor from which a Q and a DQ in this encoding make this one."""
        dequantize = self._node(name, DEQUANTIZE)
        quantize = self._node(dequantize.inputs[0], QUANTIZE)
        _require(all(read_encoding(node, self._graph).same_as(encoding) for node in (quantize, dequantize)))
        return quantize.inputs[0]

    def _rows(self, name: str, magnitudes: str, steps: int, encoding: Encoding) -> str:
        """The tensor whose rows this one holds, in `steps` steps of their `magnitudes`."""
        source, factors = self._node(self._before_quantizing(name, encoding), "Mul").inputs
        count, divisor = self._node(factors, "Div").inputs
        largest, *least = self._node(magnitudes, "Max").inputs
        reduce = self._node(largest, "ReduceMax")
        _require(self._is_scalar(count, steps) and divisor == magnitudes)
        _require(len(least) == 1 and self._is_scalar(least[0], ops.LEAST_MAGNITUDE))
        _require(
            along_last_axis(reduce, self._graph) and self._node(reduce.inputs[0], "Abs").inputs[0] == source
        )
        return source
