"""The ops with packed weights: conv, depthwise and fc."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from quantkit.backends import operators as ops
from quantkit.backends.native import _core
from quantkit.backends.native.builder import Attributes, Builder
from quantkit.backends.native.lowering.site import (
    UNIT_AXIS,
    Lowered,
    Prepare,
    Site,
    geometry,
    pixels,
    reading,
    rescaling,
)
from quantkit.backends.native.tensor import Tensor, channels_last, row_major
from quantkit.backends.window import Axis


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
        **rescaling(op),
        **geometry(axes),
        **reading("y", op.residual or op.x, op.out),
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
        kernel, *operands, attributes=geometry(axes), reusable=operands[2] if residual else None
    )
    return out


def conv(op: ops.Conv, prepare: Prepare, name: str = "conv") -> Lowered:
    window = op.window
    slides = zip(window.kernel, window.strides, window.dilations, strict=True)
    axes = [UNIT_AXIS._replace(kernel=k, stride=s, dilation=d) for k, s, d in slides]
    kernel = prepare(name, _layer(op, op.groups, axes))

    def emit(site: Site) -> Tensor:
        out = site.output(channels_last(len(site.shape)))
        return _emit_layer(site, kernel, out, pixels, window.place(site.inputs[0].shape))

    return emit


def depthwise(op: ops.Conv, prepare: Prepare) -> Lowered:
    return conv(op, prepare, "depthwise")


def fc(op: ops.Fc, prepare: Prepare) -> Lowered:
    kernel = prepare("conv", _layer(op, 1, ()))
    return lambda site: _emit_layer(site, kernel, site.output(row_major(len(site.shape))), _rows, ())
