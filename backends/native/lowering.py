"""Turns each op into compiled kernels and, once shapes are known, into steps.

The kernels know only uint8. Inside a plan an int8 tensor is stored plus 128, and so is its zero point.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantkit.backends import operators as ops
from quantkit.backends.encoding import NO_CLIP, Clip, Encoding
from quantkit.backends.native import _core
from quantkit.backends.native.builder import Attributes, Builder
from quantkit.backends.native.tensor import Order, Tensor, channels_last, row_major
from quantkit.backends.window import Axis, Window

Prepare = Callable[[str, Attributes], _core.Kernel]
"""Makes the named compiled kernel, for the instruction set of the call's row."""


@dataclass(frozen=True)
class Site:
    """One call in one plan. `layout` is what the consumers of its output would like, if they care."""

    builder: Builder
    inputs: Sequence[Tensor]
    shape: ops.Shape
    item_size: int
    layout: Order | None

    def output(self, order: Order) -> Tensor:
        return Tensor.dense(self.shape, self.item_size, order)

    def output_like_input(self) -> Tensor:
        """For a kernel that writes any layout, and so can save its consumer a copy."""
        largest = max(self.inputs, key=lambda x: math.prod(x.shape))
        return self.output(self.layout or largest.broadcast(self.shape).order)


Lowered = Callable[[Site], Tensor]
"""Emits the steps of one call. It holds no reference to unpacked weights."""


def _offset(encoding: Encoding) -> int:
    return 128 if encoding.dtype == "int8" else 0


def _zero_point(encoding: Encoding) -> int:
    return int(encoding.zero_point) + _offset(encoding)


def _read(name: str, encoding: Encoding, out: Encoding) -> Attributes:
    return {f"{name}_zero_point": _zero_point(encoding), f"{name}_multiplier": encoding.multiplier_to(out)}


def _store(out: Encoding, clip: Clip = NO_CLIP) -> Attributes:
    low, high = (bound - int(out.zero_point) for bound in out.bounds(clip))
    return {"zero_point": _zero_point(out), "low": low, "high": high, "real_output": out.is_float}


def _rescaling(op: ops.Rescaling) -> Attributes:
    return _read("x", op.x, op.out) | _store(op.out, op.clip)


_UNIT_AXIS = Axis(size=1, kernel=1, stride=1, dilation=1, before=0, after=0, out=1)


def _geometry(axes: Sequence[Axis]) -> Attributes:
    """The kernels are 2-D, so a 1-D window is one row high."""
    y, x = (_UNIT_AXIS,) * (2 - len(axes)) + tuple(axes)
    return {
        f"{field}_{name}": value
        for name, axis in (("y", y), ("x", x))
        for field, value in axis._asdict().items()
    }


def _pixels(builder: Builder, x: Tensor) -> Tensor:
    """An (N, C, W) or (N, C, H, W) tensor as a dense (N, H, W, C) one."""
    order = channels_last(len(x.shape))
    x = builder.dense(x, order).transposed(order)
    if len(order) == 4:
        return x
    return x._replace(shape=(x.shape[0], 1, *x.shape[1:]), strides=(x.strides[0], 0, *x.strides[1:]))


def _rows(builder: Builder, x: Tensor) -> Tensor:
    """A (..., C) tensor as a dense (N, 1, 1, C) one."""
    dense = builder.dense(x, row_major(len(x.shape)))
    return builder.reshaped(dense, (math.prod(x.shape[:-1]), 1, 1, x.shape[-1]))


def _needs_clipping(op: ops.Weighted) -> bool:
    """False if saturation does the same: nothing is cut off, and every value converts to an int32."""
    if op.out.is_float or op.bounds != op.out.bounds():
        return True
    residual = 255 * abs(op.residual.multiplier_to(op.out)) if op.residual else 0
    return not op.accumulator_bound * float(np.abs(op.multipliers).max()) + residual < 2**30


def _layer(op: ops.Weighted, groups: int, axes: Sequence[Axis]) -> Attributes:
    return {
        **_rescaling(op),
        **_geometry(axes),
        **_read("y", op.residual or op.x, op.out),
        "residual": op.residual is not None,
        "clips": _needs_clipping(op),
        "groups": groups,
        "out_channels": op.out_channels,
        "group_inputs": op.weights.shape[1],
        "weights": np.ascontiguousarray(op.weights),
        "signed_weights": op.weights.dtype == np.int8,
        "weight_zero_points": np.array(op.w.zero_point, np.int32),
        "bias": np.array(op.bias, np.int32),
        "multipliers": op.multipliers,
    }


def _emit_layer(
    site: Site,
    kernel: _core.Kernel,
    out: Tensor,
    view: Callable[[Builder, Tensor], Tensor],
    axes: Sequence[Axis],
) -> Tensor:
    x, *residual = site.inputs
    operands = [
        view(site.builder, tensor) for tensor in (out, x, *(r.broadcast(site.shape) for r in residual))
    ]
    # A sum that overwrites its residual halves what a residual block keeps in cache.
    site.builder.emit(
        kernel, *operands, attributes=_geometry(axes), reusable=operands[2] if residual else None
    )
    return out


def conv(op: ops.Conv, prepare: Prepare, name: str = "conv") -> Lowered:
    window = op.window
    slides = zip(window.kernel, window.strides, window.dilations, strict=True)
    axes = [_UNIT_AXIS._replace(kernel=k, stride=s, dilation=d) for k, s, d in slides]
    kernel = prepare(name, _layer(op, op.groups, axes))

    def emit(site: Site) -> Tensor:
        out = site.output(channels_last(len(site.shape)))
        return _emit_layer(site, kernel, out, _pixels, window.place(site.inputs[0].shape))

    return emit


def depthwise(op: ops.Conv, prepare: Prepare) -> Lowered:
    return conv(op, prepare, "depthwise")


def fc(op: ops.Fc, prepare: Prepare) -> Lowered:
    kernel = prepare("conv", _layer(op, 1, ()))
    return lambda site: _emit_layer(site, kernel, site.output(row_major(len(site.shape))), _rows, ())


def _pool(kernel: _core.Kernel, window: Window, count_pads: bool) -> Lowered:
    def emit(site: Site) -> Tensor:
        x, out = site.inputs[0], site.output(channels_last(len(site.shape)))
        attributes = _geometry(window.place(x.shape)) | {"count_pads": count_pads}
        site.builder.emit(kernel, _pixels(site.builder, out), _pixels(site.builder, x), attributes=attributes)
        return out

    return emit


def max_pool(op: ops.MaxPool, prepare: Prepare) -> Lowered:
    return _pool(prepare("max_pool", {}), op.window, count_pads=False)


def avg_pool(op: ops.AvgPool, prepare: Prepare) -> Lowered:
    return _pool(prepare("avg_pool", _rescaling(op) | {"x_offset": _offset(op.x)}), op.window, op.count_pads)


def _elementwise(kernel: _core.Kernel, encoding: Encoding | None = None) -> Lowered:
    """The scale and zero point of an `encoding` become operands, after the first input."""

    def emit(site: Site) -> Tensor:
        first, *others = site.inputs
        constants = []
        if encoding:
            scale, zero_point = encoding.broadcast(len(first.shape))
            constants = [
                site.builder.constant(np.asarray(values, np.float32))
                for values in (scale, zero_point + _offset(encoding))
            ]
        out = site.output_like_input()
        site.builder.emit(kernel, out, *(x.broadcast(site.shape) for x in (first, *constants, *others)))
        return out

    return emit


def add(op: ops.Add, prepare: Prepare) -> Lowered:
    return _elementwise(prepare("add", _rescaling(op) | _read("y", op.y, op.out)))


def requantize(op: ops.Requantize, prepare: Prepare) -> Lowered:
    return _elementwise(prepare("requantize", _rescaling(op)))


def quantize(op: ops.Quantize, prepare: Prepare) -> Lowered:
    return _elementwise(prepare("quantize", {}), op.encoding)


def dequantize(op: ops.Dequantize, prepare: Prepare) -> Lowered:
    return _elementwise(prepare("dequantize", {}), op.encoding)


def compare(op: ops.Compare, prepare: Prepare) -> Lowered:
    # The relation's answer when the left side is less, equal, greater, or not comparable.
    answers = getattr(np, op.relation)(0.0, [1.0, 0.0, -1.0, math.nan])
    outcomes = sum(1 << bit for bit, answer in enumerate(answers) if answer)
    return _elementwise(prepare("compare", {"outcomes": outcomes}), op.encoding)


def concat(op: ops.Concat, prepare: Prepare) -> Lowered:
    kernels = [
        None if part.same_as(op.out) else prepare("requantize", _read("x", part, op.out) | _store(op.out))
        for part in op.parts
    ]

    def emit(site: Site) -> Tensor:
        axis, start = op.axis % len(site.shape), 0
        largest = max(site.inputs, key=lambda x: x.shape[axis])
        out = site.output(site.layout or largest.order)
        for x, kernel in zip(site.inputs, kernels, strict=True):
            part = out.sliced(axis, start, x.shape[axis])
            start += x.shape[axis]
            if kernel:
                site.builder.emit(kernel, part, x)
            else:
                site.builder.copy(x, part)
        return out

    return emit


_FUNCTIONS: tuple[Callable[[Any, Prepare], Lowered], ...] = (
    conv, depthwise, fc, max_pool, avg_pool, add, requantize, quantize, dequantize, compare, concat,
)  # fmt: skip
FAMILIES = {function.__name__: function for function in _FUNCTIONS}
"""By the middle word of a kernel's id."""
