"""Ops with constant weights: conv, conv_transpose and fc."""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from quantkit.backends.activation import Activation
from quantkit.backends.encoding import INTEGER_RANGES, Encoding
from quantkit.backends.operators.base import (
    Facts,
    Rescaling,
    Shape,
    ShapeLimitError,
    Spatial,
    broadcast_shapes,
    hollow,
)
from quantkit.backends.window import Window
from quantkit.errors import DataError


@dataclass(frozen=True, eq=False, kw_only=True)
class Weighted(Rescaling):
    """Output channels run along axis 0 of `weights`; `w` and `bias` always have one entry for each.

    At most one thing happens before the result is quantized: a `residual`, which is a second input and may
    be FLOAT, is added; or an activation, the `gate`, is applied. With `out` INT32 it is the accumulator.
    `bias` is int32, or int64 if `x` has 16 bits.
    """

    weights: NDArray[Any]
    w: Encoding
    bias: NDArray[np.signedinteger[Any]]
    residual: Encoding | None = None
    gate: Activation | None = None

    @property
    def in_dtypes(self) -> tuple[str, ...]:
        return (self.dtype, self.residual.dtype) if self.residual else (self.dtype,)

    @property
    def out_channels(self) -> int:
        return len(self.weights)

    @cached_property
    def multipliers(self) -> NDArray[np.float32]:
        """From the accumulator to steps of the output, or to the real values that an activation takes."""
        step = 1.0 if self.gate else float(self.out.scale)
        exact = float(self.x.scale) * self.w.scale.astype(np.float64) / step
        return exact.astype(np.float32)

    @cached_property
    def _weight_sums(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Each channel's sum of positive weights, and of negative ones, less their zero point."""
        rows = self.weights.reshape(self.out_channels, -1)
        if self.w.zero_point.any():
            rows = rows.astype(np.int16) - self.w.zero_point.astype(np.int16)[:, None]
        wide = np.int32 if rows.shape[1] < 1 << 23 else np.int64  # The narrow sum is twice as fast.
        # NumPy's maximum with a row is several times as fast as that with a number.
        positive = np.maximum(rows, np.zeros_like(rows[0])).sum(axis=1, dtype=wide).astype(np.int64)
        return positive, rows.sum(axis=1, dtype=wide) - positive

    @property
    def weight_totals(self) -> NDArray[np.int64]:
        """Each channel's sum of weights, less their zero point."""
        positive, negative = self._weight_sums
        return positive + negative

    @property
    def weight_sum(self) -> int:
        """The largest magnitude of a channel's sum of weights of one sign."""
        return int(np.abs(self._weight_sums).max())

    @cached_property
    def largest_accumulator(self) -> int:
        """The largest magnitude that any input can give the accumulator, bias included."""
        positive, negative = self._weight_sums
        low, high = (limit - int(self.x.zero_point) for limit in INTEGER_RANGES[self.x.dtype])
        highest = positive * high + negative * low + self.bias
        lowest = positive * low + negative * high + self.bias
        return int(max(highest.max(), -lowest.min()))

    @cached_property
    def accumulator_bound(self) -> int:
        """The largest magnitude of a sum that kernels keep in int32.

        A 16-bit input makes two: that of its low bytes and the bias's, and the accumulator over 256.
        """
        if not self.x.is_wide:
            return self.largest_accumulator
        positive, negative = self._weight_sums
        return max(255 * (int((positive - negative).max()) + 1), self.largest_accumulator // 256 + 1)

    def facts(self) -> Facts:
        return super().facts() | {
            "weights": self.w.dtype,
            "weight_zero_point": bool(self.w.zero_point.any()),
            "residual": self.residual.dtype if self.residual else "none",
            "gate": self.gate.curve if self.gate else "none",
            "accumulator_bound": self.accumulator_bound,
        }

    def multiply_adds(self, *shapes: Shape) -> int:
        return math.prod(self.output_shape(*shapes)) * math.prod(self.weights.shape[1:])

    def without_weights(self) -> Self:
        return replace(self, weights=hollow(self.weights))

    def _check_residual(self, out: Shape, residual: tuple[Shape, ...]) -> Shape:
        if broadcast_shapes(out, *residual) != out:
            raise ShapeLimitError(
                "broadcast", f"a residual of shape {residual[0]} is larger than the result {out}"
            )
        return out


@dataclass(frozen=True, eq=False, kw_only=True)
class Windowed(Weighted, Spatial):
    """`weights` is (out channels, in channels / groups, *kernel)."""

    window: Window
    groups: int = 1

    @property
    def grouping(self) -> str:
        if self.groups == 1:
            return "dense"
        return "depthwise" if self.weights.shape[:2] == (self.groups, 1) else "grouped"

    def output_shape(self, *shapes: Shape) -> Shape:
        x = shapes[0]
        sizes = self._spatial_sizes(x)
        channels = self.weights.shape[1] * self.groups
        if x[1] != channels:
            raise DataError(f"the weights expect {channels} channels on axis 1, but got shape {x}")
        return self._check_residual((x[0], self.out_channels, *sizes), shapes[1:])

    def facts(self) -> Facts:
        slides = self.window.kernel[-2:], self.window.strides[-2:], self.window.dilations[-2:]
        return super().facts() | {
            "spatial_dims": self.window.rank,
            "grouping": self.grouping,
            "weight_sum": self.weight_sum,
            "in_channels": self.weights.shape[1],
            "window": "3x3" if slides == ((3, 3), (1, 1), (1, 1)) else "other",
        }

    def parameters(self) -> dict[str, object]:
        return self.window.parameters() | {"groups": self.groups}

    @abstractmethod
    def _spatial_sizes(self, x: Shape) -> Shape: ...


class Conv(Windowed):
    name = "conv"

    def _spatial_sizes(self, x: Shape) -> Shape:
        return tuple(axis.out for axis in self.window.place(x))


@dataclass(frozen=True, eq=False, kw_only=True)
class ConvTranspose(Windowed):
    """Input i and tap k add to output i * stride + k * dilation - before.

    The window's `pads` crop the output, and may be negative to extend it, as ONNX's `output_padding` does.
    """

    name = "conv_transpose"

    def _spatial_sizes(self, x: Shape) -> Shape:
        window = self.window
        if len(x) != window.rank + 2:
            raise DataError(f"expected a batch, channels and {window.rank} spatial axes, but got shape {x}")
        axes = zip(x[2:], window.kernel, window.strides, window.dilations, window.pads, strict=True)
        sizes = tuple((n - 1) * stride + (k - 1) * gap + 1 - sum(pads) for n, k, stride, gap, pads in axes)
        if any(size < 1 for size in sizes):
            raise DataError(f"on shape {x} the padding crops the whole output; use a larger input")
        return sizes

    def multiply_adds(self, *shapes: Shape) -> int:
        return math.prod(shapes[0]) // shapes[0][1] * self.weights.size


@dataclass(frozen=True, eq=False, kw_only=True)
class Fc(Weighted):
    """`weights` is (out features, in features), applied to the last axis of an input of any rank."""

    name = "fc"

    def output_shape(self, *shapes: Shape) -> Shape:
        x, features = shapes[0], self.weights.shape[1]
        if x[-1:] != (features,):
            raise DataError(f"the weights expect {features} features on the last axis, but got shape {x}")
        return self._check_residual((*x[:-1], self.out_channels), shapes[1:])

    def keeps_samples_apart(self, rank: int) -> bool:
        return rank > 1
