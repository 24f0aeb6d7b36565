"""Expands Attention and MultiHeadAttention, without a cache, to MatMul, scale, mask, Softmax and MatMul."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from quantkit.graph.expansion import Expansion


def with_projections(op: Expansion) -> list[str] | None:
    """Query, key and value get a MatMul each, because their ranges differ."""
    node, constants = op.node, op.graph.constants
    x, weights, bias = node.inputs[0], constants.get(node.inputs[1]), constants.get(node.input(2))
    if weights is None or weights.ndim != 2 or (node.input(2) and bias is None) or node.input(4):
        return None
    widths = node.get("qkv_hidden_sizes") or [weights.shape[1] // 3] * 3
    if len(widths) != 3 or sum(widths) != weights.shape[1] or not _is_plain(op, widths, node.input(3)):
        return None
    first, *others = _parts(weights, widths)
    projections = [op.main("MatMul", x, first), *(op("MatMul", x, part) for part in others)]
    heads = _heads(op, projections, bias, widths)
    scores = op("MatMul", *heads[:2])
    return [_attend(op, scores, heads[2], widths, weights.dtype, node.input(3), keys=x)]


def multi_head(op: Expansion) -> list[str] | None:
    node = op.node
    kinds, bias = [op.type_of(name) for name in node.inputs[:3]], op.graph.constants.get(node.input(3))
    widths = [k.shape[2] for k in kinds if k.shape and k.rank == 3 and isinstance(k.shape[2], int)]
    if len(widths) != 3 or (node.input(3) and bias is None) or not _is_plain(op, widths, node.input(4)):
        return None
    if node.get("unidirectional") and len({kind.shape and kind.shape[1] for kind in kinds}) > 1:
        return None
    heads = _heads(op, node.inputs[:3], bias, widths)
    scores, dtype = op.main("MatMul", *heads[:2]), np.dtype(kinds[0].dtype)
    return [_attend(op, scores, heads[2], widths, dtype, node.input(4), keys=node.inputs[1])]


def _is_plain(op: Expansion, widths: Sequence[int], mask: str) -> bool:
    """A mask has a flag for each key, or for each query and key, or else the length of each sequence."""
    count = op.node.get("num_heads", 0)
    if count < 1 or any(width % count for width in widths):
        return False
    match op.type_of(mask).shape if mask else (1, 1):
        case (size,):  # One that is twice as long has starts too.
            batch = (op.type_of(op.node.inputs[0]).shape or (None,))[0]
            return bool(op.graph.producer(mask, "ReduceSum")) or (size is not None and size == batch)
        case shape:
            return shape is not None and len(shape) in (2, 3)


def _parts(values: NDArray[Any], widths: Sequence[int]) -> list[NDArray[Any]]:
    return np.split(values, np.cumsum(widths[:2]), axis=-1)


def _heads(
    op: Expansion, names: Sequence[str], bias: NDArray[Any] | None, widths: Sequence[int]
) -> list[str]:
    """The query, the transposed key and the value, with an axis for the heads."""
    if bias is not None:
        names = [op("Add", x, part) for x, part in zip(names, _parts(bias, widths), strict=True)]
    count, perms = op.node.get("num_heads"), ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    return [
        op.transposed(op.reshaped(x, 0, 0, count, width // count), perm)
        for x, width, perm in zip(names, widths, perms, strict=True)
    ]


def _attend(
    op: Expansion, scores: str, value: str, widths: Sequence[int], dtype: np.dtype[Any], mask: str, keys: str
) -> str:
    node = op.node
    scores = op("Mul", scores, dtype.type(node.get("scale") or (widths[0] / node.get("num_heads")) ** -0.5))
    if node.input(5):
        scores = op("Add", scores, node.inputs[5])
    if mask or node.get("unidirectional"):
        scores = op("Add", scores, _additive_mask(op, mask, keys, dtype))
    result = op("MatMul", op("Softmax", scores, axis=-1), value)
    return op.reshaped(op.transposed(result, [0, 2, 1, 3]), 0, 0, widths[2])


def _additive_mask(op: Expansion, mask: str, keys: str, dtype: np.dtype[Any]) -> str:
    """`keys` is a tensor whose second axis runs over the keys."""
    graph, lowest, causal = op.graph, np.finfo(dtype).min, bool(op.node.get("unidirectional"))
    hidden, rank = (
        dtype.type(max(op.node.get("mask_filter_value", -1e4), float(lowest))),
        graph.type_of(mask).rank,
    )
    if rank == 1 and (total := graph.producer(mask, "ReduceSum")) and op.type_of(total.inputs[0]).rank == 2:
        keys = total.inputs[0]
    # All layers of a model have the same mask, and compute it once.
    key = mask, keys if rank == 1 or causal else "", hidden, causal
    if key in op.shared:
        return op.shared[key]
    result: Any = dtype.type(0)
    if rank == 1:
        lengths = op("Cast", op.along("Unsqueeze", mask, [1]), to=onnx.TensorProto.INT64)
        seen = op("Less", op.positions(keys), lengths)
    elif mask:
        seen = op("Greater", mask, np.int32(0))
    if mask:
        result = op("Where", op.along("Unsqueeze", seen, [1] if rank == 3 else [1, 2]), result, hidden)
    if causal:
        positions = op.positions(keys)
        result = op("Where", op("Greater", positions, op.along("Unsqueeze", positions, [1])), lowest, result)
    return op.shared.setdefault(key, result)
