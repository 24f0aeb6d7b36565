"""Expands LayerNorm and RMSNorm ("simplified"), alone or after a residual or a sum of embeddings."""

from __future__ import annotations

from functools import partial, reduce

import numpy as np
import onnx

from quantkit.graph.expansion import Expansion
from quantkit.graph.opsets import DECODER_OPSET

_LAYER_NORM_OPSET = 17
_FUSED_EPSILON = 1e-12


def plain(op: Expansion) -> list[str] | None:
    node = op.node
    x, gain, axis = node.inputs[0], node.inputs[1], node.get("axis", -1)
    rank = 0 if axis < 0 else op.type_of(x).rank
    if rank is None or not _is_typed(op, gain):
        return None
    return [_norm(op, x, gain, node.input(2), node.get("epsilon", 1e-5), axis - rank)]


def with_skip(op: Expansion) -> list[str] | None:
    node = op.node
    x, skip, gain = node.inputs[:3]
    shift, bias = ("", node.input(3)) if "Simplified" in node.op_type else (node.input(3), node.input(4))
    if not _is_typed(op, gain):
        return None
    if bias and op.graph.producer(skip, "MatMul") and not op.graph.producer(x, "MatMul"):
        x, skip = skip, x  # The bias belongs next to its MatMul.
    total = op("Add", op("Add", x, bias) if bias else x, skip)
    return [_norm(op, total, gain, shift, node.get("epsilon", _FUSED_EPSILON)), "", "", total]


def of_embeddings(op: Expansion) -> list[str] | None:
    """The second result is the number of real tokens in each sequence."""
    node = op.node
    ids, segment_ids, words, positions, segments, gain, shift = node.inputs[:7]
    counts = len(node.outputs) > 1 and op.graph.value(node.outputs[1]).is_used
    if not _is_typed(op, gain) or bool(segment_ids) != bool(segments) or (counts and not node.input(7)):
        return None
    terms = [op.main("Gather", words, ids)]
    if segments:
        terms.append(op("Gather", segments, segment_ids))
    terms.append(op("Gather", positions, node.input(8) or op.positions(ids)))
    total, lengths = reduce(partial(op, "Add"), terms), ""
    if counts:
        real = op("Cast", op("Equal", node.inputs[7], np.int32(1)), to=onnx.TensorProto.INT32)
        lengths = op.along("ReduceSum", real, [1], keepdims=0)
    epsilon = node.get("epsilon", _FUSED_EPSILON)
    return [_norm(op, total, gain, shift, epsilon, is_main=False), lengths, total]


def _is_typed(op: Expansion, gain: str) -> bool:
    return op.type_of(gain).dtype is not None


def _norm(
    op: Expansion, x: str, gain: str, shift: str, epsilon: float, axis: int = -1, *, is_main: bool = True
) -> str:
    """Over the axes from `axis`, which is negative."""
    centered, main = "Simplified" not in op.node.op_type, op.main if is_main else op
    if centered and op.graph.opset >= _LAYER_NORM_OPSET:
        return main("LayerNormalization", x, gain, *filter(None, [shift]), axis=axis, epsilon=epsilon)
    dtype, axes = np.dtype(op.graph.type_of(gain).dtype), list(range(axis, 0))
    if not centered and dtype == np.float32 and op.graph.opset >= DECODER_OPSET:
        return main("RMSNormalization", x, gain, axis=axis, epsilon=epsilon)
    if is_half := dtype == np.float16:  # Its squares would overflow.
        x, dtype = op("Cast", x, to=onnx.TensorProto.FLOAT), np.dtype(np.float32)
    if centered:
        x = op("Sub", x, op.along("ReduceMean", x, axes))
    variance = op.along("ReduceMean", op("Pow", x, dtype.type(2)), axes)
    y = main("Div", x, op("Sqrt", op("Add", variance, dtype.type(epsilon))))
    y = op("Mul", op("Cast", y, to=onnx.TensorProto.FLOAT16) if is_half else y, gain)
    return op("Add", y, shift) if shift else y
