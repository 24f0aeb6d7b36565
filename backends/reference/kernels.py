"""The NumPy implementation of each op in docs/numerics.md."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.backends import operators as ops
from quantkit.backends.encoding import INTEGER_RANGES, Encoding
from quantkit.backends.reference import decoding, float_ops, masks
from quantkit.backends.reference.arithmetic import Floats, centered, fma, store
from quantkit.backends.window import Axis, Window

Tensor = NDArray[Any]


def _taps(x: Tensor, axes: tuple[Axis, ...], fill: int) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    """Each position in the window, with what it sees at every output."""
    padded = np.pad(x, [(0, 0), (0, 0), *((axis.before, axis.reach) for axis in axes)], constant_values=fill)
    for tap in itertools.product(*(range(axis.kernel) for axis in axes)):
        seen = (
            slice(k * axis.dilation, k * axis.dilation + (axis.out - 1) * axis.stride + 1, axis.stride)
            for k, axis in zip(tap, axes, strict=True)
        )
        yield tap, padded[:, :, *seen]


def _exact(x: Tensor, encoding: Encoding) -> NDArray[np.float64]:
    # Sums of these products stay far below 2**53, so a float64 matrix product is exact, and fast.
    return centered(x, encoding).astype(np.float64)


def _finish(op: ops.Weighted, products: Tensor, channel_axis: int, residual: Tensor | None) -> Tensor:
    per_channel = (-1,) + (1,) * (products.ndim - 1 - channel_axis)
    accumulator = products + op.bias.reshape(per_channel)
    if op.out.dtype == "int32":
        return np.asarray(accumulator.astype(np.int64).astype(np.int32))
    v = accumulator.astype(np.float32) * op.multipliers.reshape(per_channel)
    if op.residual is not None and residual is not None:
        addend = residual if op.residual.is_float else centered(residual, op.residual)
        v = fma(addend, op.residual.multiplier_to(op.out), v)
    if op.gate is not None:
        v = float_ops.activated(v, op.gate, channel_axis, op.out)
    return store(v, op.out, op.clip)


def conv(op: ops.Conv, x: Tensor, residual: Tensor | None = None) -> Tensor:
    batch, per_group = len(x), op.weights.shape[1]
    grouped = _exact(op.weights, op.w).reshape(op.groups, -1, *op.weights.shape[1:])
    weights = np.moveaxis(grouped, (0, 1, 2), (-3, -2, -1))
    taps = _taps(_exact(x, op.x), op.window.place(x.shape), fill=0)
    per_tap = (
        np.ascontiguousarray(weights[tap]) @ seen.reshape(batch, op.groups, per_group, -1)
        for tap, seen in taps
    )
    products = reduce(np.add, per_tap)
    return _finish(op, products.reshape(op.output_shape(x.shape)), 1, residual)


def conv_transpose(op: ops.ConvTranspose, x: Tensor, residual: Tensor | None = None) -> Tensor:
    """A conv with the kernel reversed, over the input spread out by the stride."""
    window, shape = op.window, op.output_shape(x.shape)
    spans = [(k - 1) * gap for k, gap in zip(window.kernel, window.dilations, strict=True)]
    sizes = [size + span for size, span in zip(shape[2:], spans, strict=True)]
    spread = np.full((*x.shape[:2], *sizes), op.x.zero_point, x.dtype)
    sources = [np.arange(size) for size in x.shape[:2]]
    targets = sources.copy()
    for axis, (before, _) in enumerate(window.pads):
        places = np.arange(x.shape[2 + axis]) * window.strides[axis] + spans[axis] - before
        sources.append(np.flatnonzero((places >= 0) & (places < sizes[axis])))
        targets.append(places[sources[-1]])
    spread[np.ix_(*targets)] = x[np.ix_(*sources)]
    dense = Window(window.kernel, (1,) * window.rank, window.dilations, ((0, 0),) * window.rank)
    weights = np.flip(op.weights, tuple(range(2, op.weights.ndim)))
    shared = {field.name: getattr(op, field.name) for field in fields(op)}
    return conv(replace(ops.Conv(**shared), window=dense, weights=weights), spread, residual)


def fc(op: ops.Fc, x: Tensor, residual: Tensor | None = None) -> Tensor:
    return _finish(op, _exact(x, op.x) @ _exact(op.weights, op.w).T, x.ndim - 1, residual)


def _product(op: ops.MatMul, x: Tensor, y: Tensor) -> Floats:
    products = float_ops.matrix_product(x, y) if op.x.is_float else _exact(x, op.x) @ _exact(y, op.y)
    return products.astype(np.float32) * np.float32(op.multiplier)


def matmul(op: ops.MatMul, x: Tensor, y: Tensor) -> Tensor:
    return store(_product(op, x, y), op.out, op.clip)


def _quantized_rows(x: Floats, steps: int, out: Encoding) -> tuple[Tensor, Floats]:
    """Each row in steps of its own largest magnitude, and those magnitudes."""
    magnitudes = np.maximum(np.abs(x).max(axis=-1, keepdims=True), np.float32(ops.LEAST_MAGNITUDE))
    return store(x * (np.float32(steps) / magnitudes), out), magnitudes


def _dynamic_attention(
    op: ops.Attention, queries: Floats, keys: Floats, values: Floats, *mask: Floats
) -> Floats:
    (q, by_query), (k, by_key), (v, by_value) = (
        _quantized_rows(x, ops.ROW_STEPS, op.scores.x) for x in (queries, keys.swapaxes(-1, -2), values)
    )
    scores = _product(op.scores, q, k.swapaxes(-1, -2)) * by_query * by_key.swapaxes(-1, -2)
    weights = float_ops.softmax(ops.Softmax(), scores, *mask) * by_value.swapaxes(-1, -2)
    p, by_row = _quantized_rows(weights, ops.PROBABILITY_STEPS, op.context.x)
    return _product(op.context, p, v) * by_row


def attention(op: ops.Attention, queries: Tensor, keys: Tensor, values: Tensor, *mask: Tensor) -> Tensor:
    if op.is_dynamic:
        return _dynamic_attention(op, queries, keys, values, *mask)
    scores = matmul(op.scores, queries, keys)
    v = _product(op.context, evaluate(op.softmax, scores, *mask), values)
    if not op.softmax.normalizes:
        v = v * (np.float32(1) / float_ops.softmax_sums(scores, *mask))
    return store(v, op.context.out, op.context.clip)


def max_pool(op: ops.MaxPool, x: Tensor) -> Tensor:
    taps = _taps(x, op.window.place(x.shape), fill=np.iinfo(x.dtype).min)
    return reduce(np.maximum, (seen for _, seen in taps))


def avg_pool(op: ops.AvgPool, x: Tensor) -> Tensor:
    axes, zero_point = op.window.place(x.shape), int(op.x.zero_point)
    counts = reduce(np.multiply.outer, (axis.taps(count_pads=op.count_pads) for axis in axes))
    # Each counted pad holds the zero point.
    total = sum(seen for _, seen in _taps(_exact(x, op.x), axes, fill=0)) + counts * zero_point
    mean = total.astype(np.float32) * (np.float32(1) / counts.astype(np.float32))
    return store((mean - np.float32(zero_point)) * np.float32(op.x.multiplier_to(op.out)), op.out, op.clip)


def _rescaled(x: Tensor, encoding: Encoding, out: Encoding) -> Floats:
    return centered(x, encoding) * np.float32(encoding.multiplier_to(out))


def add(op: ops.Add, x: Tensor, y: Tensor) -> Tensor:
    v = fma(centered(y, op.y), op.y.multiplier_to(op.out), _rescaled(x, op.x, op.out))
    return store(v, op.out, op.clip)


def mul(op: ops.Mul, x: Tensor, y: Tensor) -> Tensor:
    return store(centered(x, op.x) * centered(y, op.y) * np.float32(op.multiplier), op.out, op.clip)


def lookup(op: ops.Lookup, x: Tensor) -> Tensor:
    return op.table[x.astype(np.int32) - INTEGER_RANGES[op.dtype][0]]


def resize(op: ops.Resize, x: Tensor, *measured: Tensor) -> Tensor:
    shape = op.output_shape(x.shape, *(tensor.shape for tensor in measured))
    v = centered(x, op.x)
    for axis, taps in reversed(list(enumerate(op.taps(x.shape, shape), 2))):
        low, high = v.take(taps.low, axis), v.take(taps.high, axis)
        v = fma(high - low, taps.weight.reshape(-1, *(1,) * (x.ndim - 1 - axis)), low)
    return store(v * np.float32(op.x.multiplier_to(op.out)), op.out, op.clip)


def pad(op: ops.Pad, x: Tensor, value: Tensor | None = None) -> Tensor:
    fill = {"constant_values": op.value if value is None else value.item()} if op.mode == "constant" else {}
    return np.pad(x, op.pads, op.mode, **fill)  # type: ignore[call-overload, no-any-return]


def slice_(op: ops.Slice, x: Tensor, *measured: Tensor) -> Tensor:
    return x[np.ix_(*op.ranges(x.shape, *(tensor.shape for tensor in measured)))]


def copy(op: ops.Copy, x: Tensor) -> Tensor:
    return x


def gather(op: ops.Gather, indices: Tensor) -> Tensor:
    if indices.min() < -len(op.table) or indices.max() >= len(op.table):
        raise op.out_of_range()
    scale, zero_point = (np.broadcast_to(part, op.table.shape)[indices] for part in op.encoding.broadcast(2))
    return np.asarray((op.table[indices] - zero_point).astype(np.float32) * scale)


def requantize(op: ops.Requantize, x: Tensor) -> Tensor:
    return store(_rescaled(x, op.x, op.out), op.out, op.clip)


def concat(op: ops.Concat, *parts: Tensor) -> Tensor:
    if op.out.is_float:
        return np.concatenate(parts, op.axis)
    pairs = zip(parts, op.parts, strict=True)
    return np.concatenate([store(_rescaled(x, encoding, op.out), op.out) for x, encoding in pairs], op.axis)


def quantize(op: ops.Converting, x: Floats) -> Tensor:
    return store(x / op.encoding.broadcast(x.ndim)[0], op.encoding)


def dequantize(op: ops.Converting, x: Tensor) -> Tensor:
    return centered(x, op.encoding) * op.encoding.broadcast(x.ndim)[0]


def compare(op: ops.Compare, x: Tensor, y: Floats) -> Tensor:
    return np.asarray(getattr(np, op.relation)(dequantize(op, x), y))


_FUNCTIONS: tuple[Callable[..., Tensor], ...] = (
    conv, conv_transpose, fc, matmul, max_pool, avg_pool, add, mul, lookup, resize, pad, slice_, gather,
    requantize, concat, quantize, dequantize, compare, attention, copy,
    float_ops.softmax, float_ops.unnormalized_softmax, float_ops.layer_norm, float_ops.rms_norm,
    float_ops.gate, float_ops.arithmetic, float_ops.reduce,
    float_ops.activation, float_ops.group_norm,
    masks.from_shapes, masks.pointwise, masks.take, masks.cumsum,
    decoding.block_fc, decoding.sinusoid, decoding.rotary, decoding.causal_attention, decoding.cache_append,
)  # fmt: skip
KERNELS = {function.__name__.rstrip("_"): function for function in _FUNCTIONS}


def evaluate(op: ops.Op, *inputs: Tensor) -> Tensor:
    with np.errstate(all="ignore"):  # Overflow saturates, by the rule.
        return np.asarray(KERNELS[op.name](op, *inputs))
