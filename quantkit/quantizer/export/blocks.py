"""Writes weight-only layers, in the one spelling that ONNX Runtime and OpenVINO both fuse into a kernel.

That is a MatMul whose (features, filters) weights come straight from a DequantizeLinear. Float16 scales
are cast before it. A Gemm, or a Transpose or Cast after it, makes ONNX Runtime a hundred times slower.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from quantkit.graph.builder import Builder
from quantkit.graph.model import Graph, Node
from quantkit.patterns.linear import Floats
from quantkit.quantizer.export.embedding import EmbeddingWriter
from quantkit.quantizer.placement.layers import Placement
from quantkit.quantizer.spec import MIN_SCALE, QuantSpec
from quantkit.quantizer.weights.awq import ChannelScales, fold_channel_scales
from quantkit.quantizer.weights.nearest import IntegerWeights
from quantkit.quantizer.weights.ties import Ties

_ZERO = 16 * MIN_SCALE  # The steps of a filter of zeros.


def write_blocks(
    graph: Graph,
    placement: Placement,
    weights: Mapping[str, IntegerWeights],
    channel_scales: Sequence[ChannelScales] = (),
    *,
    filters_first: bool = False,
) -> Graph:
    """Layers that have the same `IntegerWeights` share its tensors."""
    result = graph.copy()
    copies = dict(zip(graph.nodes, result.nodes, strict=True))
    weights = fold_channel_scales(
        result, {x.name: weights[x.name] for x in placement.weighted}, channel_scales
    )
    embeddings = EmbeddingWriter(result, Ties(graph, placement).tables(weights))
    stored: dict[int, list[str]] = {}
    graph.release()
    for layer in placement.layers:
        node = copies[layer.nodes[0]]
        if layer.embedding:
            embeddings.replace(node, layer.embedding)
            graph.release()
            continue
        assert layer.stored
        rounded, build = weights[layer.name], Builder(result, node)
        is_turned = filters_first and not layer.stored.block_size
        if id(rounded) not in stored:
            values = rounded.values if is_turned else rounded.values.T
            parts = ("q", values), ("scale", _narrowed(rounded, layer.stored).T)
            stored[id(rounded)] = [build.constant(f"{node.inputs[1]}_{part}", x) for part, x in parts]
        real = _dequantized(node, stored[id(rounded)], layer.stored, int(not is_turned), build)
        result.set_input(node, 1, build.add("Transpose", f"{real}_turned", [real]) if is_turned else real)
        _relu_as_max(layer.output, result)
        if node.kind == "Gemm":
            _as_matmul(node, result)
    result.prune()
    return result


@np.errstate(over="ignore")
def _narrowed(rounded: IntegerWeights, spec: QuantSpec) -> Floats:
    """Blocks' scales as float16, unless that moves a weight by an eighth of its filter's coarsest step."""
    if not spec.block_size:
        return rounded.scale
    scales = rounded.scale
    half, steps = scales.astype(np.float16), np.abs(scales).max(axis=1)
    fits = (np.abs(half - scales).max(axis=1) * spec.limit <= steps / 8) | (steps < _ZERO)
    return np.where(half == 0, np.finfo(np.float16).smallest_subnormal, half) if fits.all() else scales


def _dequantized(
    node: Node, stored: Sequence[str], spec: QuantSpec, filters_axis: int, build: Builder
) -> str:
    """ONNX Runtime fuses a DequantizeLinear only if it has one consumer, so each layer gets its own."""
    values, scales = stored
    if build.graph.constants[scales].dtype != np.float32:
        scales = build.add("Cast", f"{node.name}_scales", [scales], to=onnx.TensorProto.FLOAT)
    layout: dict[str, Any] = (
        {"axis": 0, "block_size": spec.block_size} if spec.block_size else {"axis": filters_axis}
    )
    return build.add("DequantizeLinear", f"{node.name}_weights", [values, scales], **layout)


def _relu_as_max(name: str, graph: Graph) -> None:
    """ONNX Runtime would fuse a Relu into the MatMul first, and then leave its weights in float."""
    if (relu := graph.sole_consumer(name)) and relu.kind == "Relu":
        relu.op_type = "Max"
        graph.set_input(relu, 1, graph.add_constant(f"{relu.name}_zero", np.zeros((), np.float32)))


def _as_matmul(gemm: Node, graph: Graph) -> None:
    bias, (y,) = gemm.input(2), gemm.outputs
    gemm.op_type, gemm.attributes = "MatMul", {}
    graph.rewire(gemm, inputs=gemm.inputs[:2], outputs=[graph.fresh_name(f"{y}_product") if bias else y])
    if bias:
        Builder.after(graph, gemm).add("Add", f"{gemm.name}_bias", [gemm.outputs[0], bias], output=y)
