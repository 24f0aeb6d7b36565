"""Typed descriptions of the ops in the capability matrix. docs/numerics.md gives their arithmetic.

Shapes are logical, as in ONNX: (batch, channels, *spatial), whatever the strides.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from quantkit.backends.encoding import INTEGER_RANGES, NO_CLIP, Clip, Encoding
from quantkit.backends.window import Window
from quantkit.errors import DataError

Shape = tuple[int, ...]
Facts = dict[str, str | int | bool]


class Op(ABC):
    """One operation with its constants. Its inputs are arrays, and it has one output."""

    name: ClassVar[str]

    @property
    @abstractmethod
    def dtype(self) -> str:
        """The activation type that selects a cell of the matrix."""

    @property
    @abstractmethod
    def out_dtype(self) -> str: ...

    @abstractmethod
    def output_shape(self, *shapes: Shape) -> Shape:
        """The result's shape, or a `DataError` if the inputs do not fit."""

    def facts(self) -> Facts:
        """What the conditions of the matrix can test."""
        return {}


@dataclass(frozen=True, eq=False, kw_only=True)
class Rescaling(Op):
    """An op that reads `x`, clips its real result, and stores it as `out`, which may be FLOAT."""

    x: Encoding
    out: Encoding
    clip: Clip = NO_CLIP

    @property
    def dtype(self) -> str:
        return self.x.dtype

    @property
    def out_dtype(self) -> str:
        return self.out.dtype

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and highest value that may be stored."""
        return self.out.bounds(self.clip)

    def facts(self) -> Facts:
        return {"output": self.out.dtype}


@dataclass(frozen=True, eq=False, kw_only=True)
class Weighted(Rescaling):
    """What conv and fc share. With a `residual`, a second input is added before rounding.

    Output channels run along axis 0 of `weights`; `w` and `bias` always have one entry for each.
    """

    weights: NDArray[Any]
    w: Encoding
    bias: NDArray[np.int32]
    residual: Encoding | None = None

    @property
    def out_channels(self) -> int:
        return len(self.weights)

    @cached_property
    def multipliers(self) -> NDArray[np.float32]:
        exact = float(self.x.scale) * self.w.scale.astype(np.float64) / float(self.out.scale)
        return exact.astype(np.float32)

    @cached_property
    def accumulator_bound(self) -> int:
        """The largest magnitude that any input can give the accumulator, bias included."""
        rows = self.weights.reshape(self.out_channels, -1)
        if self.w.zero_point.any():
            rows = rows.astype(np.int16) - self.w.zero_point.astype(np.int16)[:, None]
        wide = np.int32 if rows.shape[1] < 1 << 23 else np.int64  # The narrow sum is twice as fast.
        positive = np.maximum(rows, 0).sum(axis=1, dtype=wide).astype(np.int64)
        negative = rows.sum(axis=1, dtype=wide) - positive
        low, high = (limit - int(self.x.zero_point) for limit in INTEGER_RANGES[self.x.dtype])
        highest = positive * high + negative * low + self.bias
        lowest = positive * low + negative * high + self.bias
        return int(max(highest.max(), -lowest.min()))

    def facts(self) -> Facts:
        return super().facts() | {
            "weights": self.w.dtype,
            "weight_zero_point": bool(self.w.zero_point.any()),
            "residual": self.residual.dtype if self.residual else "none",
            "accumulator_bound": self.accumulator_bound,
        }

    def _check_residual(self, out: Shape, residual: tuple[Shape, ...]) -> Shape:
        if broadcast_shapes(out, *residual) != out:
            raise DataError(f"a residual of shape {residual[0]} does not broadcast to the result's {out}")
        return out


@dataclass(frozen=True, eq=False, kw_only=True)
class Conv(Weighted):
    """`weights` is (out channels, in channels / groups, *kernel)."""

    name = "conv"
    window: Window
    groups: int = 1

    @property
    def grouping(self) -> str:
        if self.groups == 1:
            return "dense"
        return "depthwise" if self.weights.shape[:2] == (self.groups, 1) else "grouped"

    def output_shape(self, *shapes: Shape) -> Shape:
        x = shapes[0]
        axes = self.window.place(x)
        channels = self.weights.shape[1] * self.groups
        if x[1] != channels:
            raise DataError(f"the weights expect {channels} channels on axis 1, but got shape {x}")
        return self._check_residual((x[0], self.out_channels, *(axis.out for axis in axes)), shapes[1:])

    def facts(self) -> Facts:
        return super().facts() | {"spatial_dims": self.window.rank, "grouping": self.grouping}


@dataclass(frozen=True, eq=False, kw_only=True)
class Fc(Weighted):
    """`weights` is (out features, in features), applied to the last axis of an input of any rank."""

    name = "fc"

    def output_shape(self, *shapes: Shape) -> Shape:
        x, features = shapes[0], self.weights.shape[1]
        if x[-1:] != (features,):
            raise DataError(f"the weights expect {features} features on the last axis, but got shape {x}")
        return self._check_residual((*x[:-1], self.out_channels), shapes[1:])


def _pooled_shape(window: Window, x: Shape) -> Shape:
    axes = window.place(x)
    if not all(axis.taps(count_pads=False).all() for axis in axes):
        raise DataError(f"on shape {x}, a pooling window covers only padding; use less padding")
    return (*x[:2], *(axis.out for axis in axes))


def _window_facts(window: Window) -> Facts:
    return {"spatial_dims": window.rank, "dilated": window.dilated, "whole": window.whole}


@dataclass(frozen=True, eq=False, kw_only=True)
class Preserving(Op):
    """An op whose output holds some of its input's values, so that the encoding does not matter."""

    element: str

    @property
    def dtype(self) -> str:
        return self.element

    @property
    def out_dtype(self) -> str:
        return self.element


@dataclass(frozen=True, eq=False, kw_only=True)
class MaxPool(Preserving):
    name = "max_pool"
    window: Window

    def output_shape(self, *shapes: Shape) -> Shape:
        return _pooled_shape(self.window, shapes[0])

    def facts(self) -> Facts:
        return _window_facts(self.window)


@dataclass(frozen=True, eq=False, kw_only=True)
class AvgPool(Rescaling):
    """With `count_pads`, stated padding counts as real zeros. The overhang of `ceil_mode` never counts."""

    name = "avg_pool"
    window: Window
    count_pads: bool = False

    def output_shape(self, *shapes: Shape) -> Shape:
        return _pooled_shape(self.window, shapes[0])

    def facts(self) -> Facts:
        return super().facts() | _window_facts(self.window)


@dataclass(frozen=True, eq=False, kw_only=True)
class Add(Rescaling):
    """x + y, broadcast as in NumPy."""

    name = "add"
    y: Encoding

    def output_shape(self, *shapes: Shape) -> Shape:
        return broadcast_shapes(*shapes)


@dataclass(frozen=True, eq=False, kw_only=True)
class Requantize(Rescaling):
    """A change of encoding; with `clip`, also a ReLU or Clip on its own. The output is never FLOAT."""

    name = "requantize"

    def output_shape(self, *shapes: Shape) -> Shape:
        return shapes[0]


@dataclass(frozen=True, eq=False, kw_only=True)
class Concat(Op):
    """Requantizes each input to `out`, which is never FLOAT, and joins them. `axis` may be negative."""

    name = "concat"
    parts: tuple[Encoding, ...]
    out: Encoding
    axis: int

    @property
    def dtype(self) -> str:
        return self.parts[0].dtype

    @property
    def out_dtype(self) -> str:
        return self.out.dtype

    def output_shape(self, *shapes: Shape) -> Shape:
        first = shapes[0]
        axis = normalize_axis(self.axis, first)
        others = {(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}
        if len(others) > 1:
            raise DataError(f"shapes {list(shapes)} may differ only on axis {axis}")
        return (*first[:axis], sum(shape[axis] for shape in shapes), *first[axis + 1 :])

    def facts(self) -> Facts:
        return {"output": self.out.dtype}


@dataclass(frozen=True, eq=False, kw_only=True)
class Converting(Op):
    """An op between real values and one integer `encoding`, which may be per-axis."""

    encoding: Encoding

    @property
    def dtype(self) -> str:
        return self.encoding.dtype

    def output_shape(self, *shapes: Shape) -> Shape:
        x, axis = shapes[0], self.encoding.axis
        if axis is not None and x[normalize_axis(axis, x)] != self.encoding.scale.size:
            raise DataError(f"{self.encoding.scale.size} scales do not fit axis {axis} of shape {x}")
        return broadcast_shapes(*shapes)

    def facts(self) -> Facts:
        return {"per_axis": self.encoding.axis is not None}


class Quantize(Converting):
    name = "quantize"

    @property
    def out_dtype(self) -> str:
        return self.encoding.dtype


class Dequantize(Converting):
    name = "dequantize"

    @property
    def out_dtype(self) -> str:
        return "float32"


RELATIONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")


@dataclass(frozen=True, eq=False, kw_only=True)
class Compare(Converting):
    """The real values of a quantized input against a float32 one, broadcast as in NumPy."""

    name = "compare"
    relation: str

    @property
    def out_dtype(self) -> str:
        return "bool"


def broadcast_shapes(*shapes: Shape) -> Shape:
    if len(set(shapes)) == 1:
        return shapes[0]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise DataError(f"shapes {list(shapes)} do not broadcast together") from None


def normalize_axis(axis: int, shape: Shape) -> int:
    if not -len(shape) <= axis < len(shape):
        raise DataError(f"axis {axis} is outside shape {shape}")
    return axis % len(shape)
