"""Each op of docs/numerics.md, written to be read."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.backends import operators as ops
from quantkit.backends.encoding import Encoding
from quantkit.backends.reference.arithmetic import Floats, centered, fma, store
from quantkit.backends.window import Axis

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
    v = accumulator.astype(np.float32) * op.multipliers.reshape(per_channel)
    if op.residual is not None and residual is not None:
        v = fma(centered(residual, op.residual), op.residual.multiplier_to(op.out), v)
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


def fc(op: ops.Fc, x: Tensor, residual: Tensor | None = None) -> Tensor:
    return _finish(op, _exact(x, op.x) @ _exact(op.weights, op.w).T, x.ndim - 1, residual)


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


def requantize(op: ops.Requantize, x: Tensor) -> Tensor:
    return store(_rescaled(x, op.x, op.out), op.out, op.clip)


def concat(op: ops.Concat, *parts: Tensor) -> Tensor:
    pairs = zip(parts, op.parts, strict=True)
    return np.concatenate([store(_rescaled(x, encoding, op.out), op.out) for x, encoding in pairs], op.axis)


def quantize(op: ops.Converting, x: Floats) -> Tensor:
    return store(x / op.encoding.broadcast(x.ndim)[0], op.encoding)


def dequantize(op: ops.Converting, x: Tensor) -> Tensor:
    return centered(x, op.encoding) * op.encoding.broadcast(x.ndim)[0]


def compare(op: ops.Compare, x: Tensor, y: Floats) -> Tensor:
    return np.asarray(getattr(np, op.relation)(dequantize(op, x), y))


_FUNCTIONS: tuple[Callable[..., Tensor], ...] = (
    conv, fc, max_pool, avg_pool, add, requantize, concat, quantize, dequantize, compare,
)  # fmt: skip
KERNELS = {function.__name__: function for function in _FUNCTIONS}


def evaluate(op: ops.Op, *inputs: Tensor) -> Tensor:
    with np.errstate(over="ignore", invalid="ignore"):  # Overflow saturates, by the rule.
        return np.asarray(KERNELS[op.name](op, *inputs))
