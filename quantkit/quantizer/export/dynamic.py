"""Writes dynamic quantization: a MatMulInteger with a scale for each row of its input, found at run time.

    magnitude = max(|x| along the row)
    y = float(quantize(x * (127 / magnitude)) @ weights) * weight scales * magnitude + bias

DynamicQuantizeLinear would share one scale between the rows of a batch, and ONNX Runtime's optimiser fails
on a QuantizeLinear with a scale for each row. Attention's operands are quantized in the same way.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx

from quantkit.backends.encoding import Encoding
from quantkit.backends.operators import LEAST_MAGNITUDE, PROBABILITY_STEPS, ROW_STEPS, DynamicAttention
from quantkit.graph.builder import Builder
from quantkit.graph.model import Graph, Node
from quantkit.patterns.attention import AttentionNodes, attention_ending_at
from quantkit.patterns.dynamic_attention import swapping_last_axes
from quantkit.patterns.families import DEQUANTIZE, QUANTIZE
from quantkit.patterns.linear import Linear
from quantkit.quantizer.export.embedding import EmbeddingWriter
from quantkit.quantizer.export.propagation import propagate_int8
from quantkit.quantizer.placement.layers import Placement
from quantkit.quantizer.weights.nearest import IntegerWeights
from quantkit.quantizer.weights.ties import Ties

_AXES_AS_INPUT_OPSET = 18


def write_dynamic(
    graph: Graph, placement: Placement, x: Encoding, weights: Mapping[str, IntegerWeights], *, unsigned: bool
) -> Graph:
    """A new graph. `x` is the encoding of x / magnitude.

    `unsigned` weights have 128 added. Without VNNI, ONNX Runtime's sums of uint8 by int8 products saturate.
    """
    result = graph.copy()
    copies = dict(zip(graph, result, strict=True))
    writer = _Writer(result, x, unsigned)
    embeddings = EmbeddingWriter(result, Ties(graph, placement).tables(weights))
    for layer in placement.layers:
        nodes = [copies[node] for node in layer.nodes]
        if layer.embedding:
            embeddings.replace(nodes[0], layer.embedding)
        elif layer.linear:
            writer.replace(Linear(*nodes), weights[layer.name])
        elif layer.probabilities:
            attention = attention_ending_at(nodes[0], result)
            assert attention
            writer.replace_attention(attention)
    result.prune()
    propagate_int8(result)
    return result


class _Writer:
    """Layers that share their input, or their weights, go on sharing them."""

    def __init__(self, graph: Graph, x: Encoding, unsigned: bool) -> None:
        self.graph, self.x, build = graph, x, Builder(graph)
        self.one = build.constant("row_scale", 1, "float32")
        self.zero_point = build.constant("row_zero_point", x.zero_point, x.dtype)
        self.least = build.constant("least_magnitude", LEAST_MAGNITUDE, "float32")
        self.weight_zero_point = [build.constant("weight_zero_point", 128, "uint8")] if unsigned else []
        self.rows: dict[str, tuple[str, str]] = {}
        self.stored: dict[tuple[str, int], tuple[str, str]] = {}

    def replace(self, linear: Linear, weights: IntegerWeights) -> None:
        build, name = Builder(self.graph, linear.node), linear.node.name
        if (x := linear.input) not in self.rows:
            self.rows[x] = self._quantize_rows(x, ROW_STEPS, [self.one, self.zero_point], build)
        rows, magnitudes = self.rows[x]
        values, scales = self._stored_weights(linear, weights, build)
        operands = rows, values, self.zero_point, *self.weight_zero_point
        y = build.add("MatMulInteger", f"{name}_sums", operands, node_name=name)
        y = build.add("Cast", f"{name}_cast", [y], to=onnx.TensorProto.FLOAT)
        y = build.add("Mul", f"{name}_by_column", [y, scales])
        y = build.add("Mul", f"{name}_by_row", [y, magnitudes])
        if (bias := linear.bias(self.graph)).any():
            build.add("Add", f"{name}_biased", [y, build.constant(f"{name}.bias", bias)])
        build.replace(*linear.nodes)

    def replace_attention(self, nodes: AttentionNodes) -> None:
        """A value's magnitude joins its probability, because the second MatMul sums over the values."""
        graph, first, context = self.graph, nodes.scores[0], nodes.context
        op = DynamicAttention.of(self.x.dtype, nodes.alpha / ROW_STEPS**2, masked=False)
        key_rank, value_rank = (graph.type_of(node.inputs[1]).rank or 0 for node in (first, context))

        def turned(x: str, rank: int) -> str:
            return build.add("Transpose", f"{x}_turned", [x], perm=swapping_last_axes(rank))

        def rows(x: str, steps: int = ROW_STEPS, encoding: Encoding = op.scores.x) -> tuple[str, str]:
            parameters = [self.one, build.constant(f"{x}_zero_point", encoding.zero_point, encoding.dtype)]
            stored, magnitudes = self._quantize_rows(x, steps, parameters, build)
            return build.add(DEQUANTIZE, f"{x}_dq", [stored, *parameters]), magnitudes

        def multiply(node: Node, operands: list[str], alpha: float, by_row: str) -> str:
            y = build.add("MatMul", f"{node.name}_sums", operands, node_name=node.name)
            y = build.add("Mul", f"{node.name}_scaled", [y, np.float32(alpha)])
            return build.add("Mul", f"{node.name}_by_row", [y, by_row])

        build = Builder(graph, first)
        (queries, by_query), (keys, by_key) = rows(first.inputs[0]), rows(turned(first.inputs[1], key_rank))
        scores = multiply(first, [queries, turned(keys, key_rank)], op.scores.alpha, by_query)
        scaling = nodes.scores[-1].name if nodes.scores[1:] else ""
        build.add("Mul", f"{first.name}_by_key", [scores, turned(by_key, key_rank)], node_name=scaling)
        build.replace(*nodes.scores)
        if nodes.add and nodes.add.inputs[0] not in nodes.scores[-1].outputs:
            graph.rewire(nodes.add, inputs=nodes.add.inputs[::-1])

        build = Builder(graph, context)
        values, by_value = rows(context.inputs[1])
        weights = build.add(
            "Mul", f"{context.name}_weights", [context.inputs[0], turned(by_value, value_rank)]
        )
        shares, by_row = rows(weights, PROBABILITY_STEPS, op.context.x)
        multiply(context, [shares, values], op.context.alpha, by_row)
        build.replace(context)

    def _quantize_rows(self, x: str, steps: int, parameters: list[str], build: Builder) -> tuple[str, str]:
        """The stored values, and each row's largest magnitude."""
        sizes = build.add("Abs", f"{x}_abs", [x])
        if self.graph.opset < _AXES_AS_INPUT_OPSET:
            largest = build.add("ReduceMax", f"{x}_max", [sizes], axes=[-1])
        else:
            largest = build.add("ReduceMax", f"{x}_max", [sizes, np.array([-1])])
        magnitudes = build.add("Max", f"{x}_magnitude", [largest, self.least])
        factors = build.add("Div", f"{x}_factor", [np.float32(steps), magnitudes])
        scaled = build.add("Mul", f"{x}_steps", [x, factors])
        return build.add(QUANTIZE, f"{x}_q", [scaled, *parameters]), magnitudes

    def _stored_weights(self, linear: Linear, weights: IntegerWeights, build: Builder) -> tuple[str, str]:
        key = name, _ = linear.node.inputs[1], linear.stored_axis
        if key not in self.stored:
            stored = weights.values.view("uint8") ^ 0x80 if self.weight_zero_point else weights.values
            values = build.constant(f"{name}_q", stored.T)
            self.stored[key] = values, build.constant(f"{name}_scale", weights.scale * self.x.scale)
        return self.stored[key]
