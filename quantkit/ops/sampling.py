"""Operators that change the spatial size: pooling and resizing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from quantkit.backends.operators import (
    AvgPool,
    MaxPool,
    Resize,
)
from quantkit.errors import DataError, OptionError, one_of
from quantkit.graph.attributes import MAX_WINDOW
from quantkit.ops.arguments import (
    Sizes,
    output_encoding,
    per_axis,
    spatial_rank,
    window_from,
)
from quantkit.ops.calling import call
from quantkit.ops.formats import PRESERVE
from quantkit.ops.tensor import QTensor, encoding_of, wrap
from quantkit.runtime.dispatch import AUTO

# torch's names for the modes, with what each is in ONNX: mode, coordinates and rounding.
_LINEAR = ("linear", "half_pixel", "floor")
_RESIZE_MODES = {
    "nearest": ("nearest", "asymmetric", "floor"),
    "nearest-exact": ("nearest", "half_pixel", "round_prefer_ceil"),
    **dict.fromkeys(("linear", "bilinear", "trilinear"), _LINEAR),
}


def max_pool(
    x: QTensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    *,
    backend: str = AUTO,
    fallback: str | None = None,
    memory_format: str = PRESERVE,
) -> QTensor:
    """The result keeps the input's encoding, which may differ by sample or by channel."""
    encoding = encoding_of(x, "x")
    if encoding.axis not in (None, 0, 1):
        raise DataError(f"x has scales along axis {encoding.axis}, which pooling would mix; requantize it.")
    window = window_from(
        x.shape, kernel_size, kernel_size if stride is None else stride, padding, dilation, ceil_mode
    )
    op = MaxPool(element=encoding.dtype, window=window)
    return wrap(call(op, [x.data], backend, fallback, memory_format), encoding)


def avg_pool(
    x: QTensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    out_scale: float | None = None,
    out_zero_point: int | None = None,
    backend: str = AUTO,
    fallback: str | None = None,
    memory_format: str = PRESERVE,
) -> QTensor:
    """The result keeps the input's scale and zero point unless others are given."""
    encoding = encoding_of(x, "x", per_tensor=True)
    window = window_from(
        x.shape, kernel_size, kernel_size if stride is None else stride, padding, 1, ceil_mode
    )
    out = output_encoding(encoding, out_scale, out_zero_point)
    op = AvgPool(x=encoding, out=out, window=window, count_pads=bool(count_include_pad))
    return wrap(call(op, [x.data], backend, fallback, memory_format), out)


def resize(
    x: QTensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    *,
    out_scale: float | None = None,
    out_zero_point: int | None = None,
    backend: str = AUTO,
    fallback: str | None = None,
    memory_format: str = PRESERVE,
) -> QTensor:
    """torch's `interpolate`. The result keeps the input's scale and zero point unless others are given."""
    encoding, rank = encoding_of(x, "x", per_tensor=True), spatial_rank(x.shape)
    kind, coordinates, rounding = _RESIZE_MODES[one_of("mode", mode, tuple(_RESIZE_MODES))]
    if (size is None) == (scale_factor is None):
        raise OptionError("Give one of size and scale_factor.")
    if align_corners and kind != "linear":
        raise OptionError(f"align_corners is for the linear modes, not for {mode!r}.")
    sizes = None if size is None else per_axis("size", size, rank)
    op = Resize(
        x=encoding,
        out=output_encoding(encoding, out_scale, out_zero_point),
        rank=rank,
        mode=kind,
        coordinates="align_corners" if align_corners else coordinates,
        rounding=rounding,
        scales=None if sizes else _factors(scale_factor, rank),
        sizes=(lambda shapes: sizes) if sizes else None,
    )
    return wrap(call(op, [x.data], backend, fallback, memory_format), op.out)


def _factors(given: Any, rank: int) -> tuple[float, ...]:
    try:
        factors = np.broadcast_to(np.asarray(given, np.float64), rank)
        if ((factors > 0) & (factors <= MAX_WINDOW)).all():
            return tuple(factors.tolist())
    except (TypeError, ValueError):
        pass
    raise OptionError(f"scale_factor is {given!r}; give 1 or {rank} numbers above 0 and up to {MAX_WINDOW}.")
