"""The ops with packed weights: conv, depthwise and fc."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from quantkit.backends import operators as ops
from quantkit.backends.activation import CURVES
from quantkit.backends.encoding import FLOAT, INTEGER_RANGES
from quantkit.backends.native.builder import Attributes, Builder
from quantkit.backends.native.lowering.site import (
    UNIT_AXIS,
    Lowered,
    Prepare,
    Site,
    geometry,
    pixels,
    reading,
    stored_zero_point,
    storing,
)
from quantkit.backends.planning.strided import Strided, channels_last, item_size, row_major
from quantkit.backends.window import Axis


def _rows(builder: Builder, x: Strided) -> Strided:
    """A (..., C) tensor as a dense (N, 1, 1, C) one."""
    x, channels = builder.arrange(x, row_major(len(x.shape))), x.shape[-1]
    return x.view((math.prod(x.shape[:-1]), 1, 1, channels), (channels, 0, 0, 1))


_UNPADDED: Attributes = {"before_y": 0, "before_x": 0}

_WIDEST_VECTOR = 64

_WHOLE_WEIGHT_SUM = 2**15 - 1
"""Up to here, the products with a 16-bit input and 16 bits of the bias sum to an int32."""

_STORED = {"uint8": 1, "int8": 1, "uint16": 2, "int16": 2, "float32": 3, "int32": 4}
"""The compiled code's `Stored`."""


def _needs_clipping(op: ops.Weighted) -> bool:
    """False if saturation does the same: nothing is cut off, and every value converts to an int32."""
    if op.bounds != op.out.bounds():
        return True
    if op.out.is_float:
        return False
    if op.residual and op.residual.is_float:
        return True
    largest = op.largest_accumulator * float(np.abs(op.multipliers).max())
    if op.residual:
        low, high = INTEGER_RANGES[op.residual.dtype]
        largest += (high - low) * abs(op.residual.multiplier_to(op.out))
    if op.gate:
        gain, shift = (float(np.abs(values).max()) for values in op.gate.in_steps_of(op.out))
        largest = max(largest, largest * gain + shift)
    return not largest < 2**30


def _gate(op: ops.Weighted) -> Attributes:
    if not op.gate:
        return {"gate_terms": 0}
    limit, coefficients = CURVES[op.gate.curve]
    gains, shifts = (np.full(op.out_channels, values) for values in op.gate.in_steps_of(op.out))
    return {
        "gate_terms": len(coefficients),
        "gate_limit": limit,
        "gate_coefficients": np.array(coefficients, np.float32),
        "gains": gains,
        "shifts": shifts,
    }


def _input(op: ops.Weighted, whole: bool) -> Attributes:
    """The zero point and the bias. If 16 bits come as two planes, each of their bytes goes with its plane."""
    zero_point, fits_int32 = stored_zero_point(op.x), op.largest_accumulator < 2**31
    if whole or not op.x.is_wide:
        return {
            "planes": 1,
            "x_size": item_size(op.x.dtype),
            "x_zero_point": zero_point,
            "bias": op.bias.astype(np.int32),
            # A dead channel has tiny weights, and so a bias that wraps.
            **({} if fits_int32 else {"upper_bias": (op.bias.astype(np.int64) >> 16).astype(np.int32)}),
        }
    high_zero, low_zero = divmod(zero_point, 256)
    high_bias, low_bias = np.divmod(op.bias.astype(np.int64), 256)
    return {
        "planes": 2,
        "x_size": 1,
        "x_zero_point": low_zero,
        "bias": low_bias.astype(np.int32),
        "high_zero_point": high_zero,
        # Both passes start from the packed bias, which is that of the low bytes. This may wrap.
        "high_bias": (high_bias - low_bias - (high_zero - low_zero) * op.weight_totals).astype(np.int32),
        "sums_fit_int32": fits_int32,
    }


def layer_attributes(op: ops.Weighted, groups: int, axes: Sequence[Axis], whole: bool = False) -> Attributes:
    """All that the compiled `conv` and `depthwise` need. Of the `axes`, only what needs no input counts."""
    sums = op.out.dtype == "int32"
    return {
        **geometry(axes),
        **storing(FLOAT if sums else op.out, op.clip),
        **reading("y", op.residual or op.x, op.out),
        **_gate(op),
        **_input(op, whole),
        "output": _STORED[op.out.dtype],
        "residual": _STORED[op.residual.dtype] if op.residual else 0,
        "clips": not sums and _needs_clipping(op),
        "groups": groups,
        "out_channels": op.out_channels,
        "group_inputs": op.weights.shape[1],
        "weights": np.ascontiguousarray(op.weights),
        "signed_weights": op.weights.dtype == np.int8,
        "weight_zero_points": np.array(op.w.zero_point, np.int32),
        "multipliers": op.multipliers,
    }


class _Layer:
    """The compiled kernel of a layer, and that which splits a 16-bit input into planes."""

    def __init__(self, op: ops.Weighted, prepare: Prepare, name: str, attributes: Attributes) -> None:
        self._kernel = prepare(name, attributes)
        self._split = prepare("split", {}) if attributes["planes"] == 2 else None
        self._fills_vectors = op.out_channels >= _WIDEST_VECTOR

    def emit(
        self,
        site: Site,
        out: Strided,
        view: Callable[[Builder, Strided], Strided],
        placement: Attributes,
        *factors: Strided,
    ) -> Strided:
        builder, (x, *residual) = site.builder, site.inputs
        target, (first, *second) = view(builder, out), self._planes(builder, view(builder, x))
        residual = [view(builder, r.broadcast(site.shape)) for r in residual]
        # A sum that overwrites its residual halves what a residual block keeps in cache.
        # With few channels, though, reading a pixel would wait for the vector stored at the one before it.
        reusable = residual[0] if residual and self._fills_vectors else None
        builder.emit(
            self._kernel, target, first, *residual, *second, *factors, attributes=placement, reusable=reusable
        )
        return out

    def _planes(self, builder: Builder, x: Strided) -> list[Strided]:
        """A dense tensor as one tensor for each of its bytes."""
        if self._split is None:
            return [x]
        planes = Strided.new("uint8", (2, x.size))
        builder.emit(self._split, planes, x.view((x.size,), (1,)))
        return [planes.view(x.shape, x.strides, plane * x.size) for plane in range(2)]


def conv(op: ops.Conv, prepare: Prepare, name: str = "conv") -> Lowered:
    window = op.window
    slides = zip(window.kernel, window.strides, window.dilations, strict=True)
    axes = [UNIT_AXIS._replace(kernel=k, stride=s, dilation=d) for k, s, d in slides]
    whole = name == "depthwise" and op.weight_sum <= _WHOLE_WEIGHT_SUM
    layer = _Layer(op, prepare, name, layer_attributes(op, op.groups, axes, whole))

    def emit(site: Site) -> Strided:
        out = site.output(channels_last(len(site.shape)))
        return layer.emit(site, out, pixels, geometry(window.place(site.inputs[0].shape)))

    return emit


def winograd(op: ops.Conv, prepare: Prepare) -> Lowered:
    return conv(op, prepare, "winograd")


def depthwise(op: ops.Conv, prepare: Prepare) -> Lowered:
    return conv(op, prepare, "depthwise")


def fc(op: ops.Fc, prepare: Prepare) -> Lowered:
    layer = _Layer(op, prepare, "conv", layer_attributes(op, 1, ()))
    return lambda site: layer.emit(site, site.output(row_major(len(site.shape))), _rows, _UNPADDED)


def scaled_fc(op: ops.Fc, prepare: Prepare, bias: NDArray[np.float32] | None) -> Lowered:
    """Its second input has a factor for each row. That and then `bias` come before any residual or gate."""
    # Adding -0 changes no float, not even -0.
    row_bias = np.full(op.out_channels, -0.0 if bias is None else bias, np.float32)
    layer = _Layer(op, prepare, "conv", layer_attributes(op, 1, ()) | {"row_bias": row_bias})

    def emit(site: Site) -> Strided:
        (x, factors, *residual), rows = site.inputs, site.shape[:-1]
        factors = _rows(site.builder, factors.broadcast((*rows, 1)))
        site = replace(site, inputs=[x.broadcast((*rows, x.shape[-1])), *residual])
        out = site.output(row_major(len(site.shape)))
        return layer.emit(site, out, _rows, _UNPADDED, factors.view(factors.shape[:1], (1,)))

    return emit
