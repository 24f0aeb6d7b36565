"""Checks what users pass to the operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from quantkit.backends.encoding import INTEGER_RANGES, Encoding
from quantkit.backends.window import Window
from quantkit.errors import DataError, OptionError, UnsupportedOperatorError
from quantkit.graph.attributes import MAX_WINDOW
from quantkit.runtime.dispatch import AUTO, Dispatcher

Sizes = int | Sequence[int]


def integer_dtype(dtype: Any, op: str, backend: str = AUTO) -> str:
    """The name of an 8-bit type, given as a name, a NumPy type or a torch type."""
    try:
        name = str(np.dtype(dtype).name)
    except (TypeError, ValueError):
        name = str(dtype).removeprefix("torch.")
    if name not in INTEGER_RANGES:
        reason = Dispatcher(backend, hypothetical=True).objection(op, name, {})
        message = f"No backend can run {op} on {name}: {reason}."
        raise UnsupportedOperatorError(message, op=op, backend=backend, dtype=name, reason=reason)
    return name


def checked_encoding(
    dtype: str, scale: Any, zero_point: Any, axis: int | None, shape: tuple[int, ...]
) -> Encoding:
    try:
        with np.errstate(over="ignore"):
            scales, zeros = np.asarray(scale, np.float32), np.asarray(zero_point, np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise DataError(f"The scale and zero point must be numbers: {error}.") from error
    low, high = INTEGER_RANGES[dtype]
    if not (np.isfinite(scales) & (scales > 0)).all():
        raise DataError(f"The scale is {scale}; it must be positive and finite in float32.")
    if not ((zeros >= low) & (zeros <= high) & (zeros == np.rint(zeros))).all():
        raise DataError(
            f"The zero point is {zero_point}; for {dtype} it is a whole number from {low} to {high}."
        )
    if axis is None:
        if scales.size != 1 or zeros.size != 1:
            raise DataError("Several scales or zero points need the `axis` that they run along.")
        return Encoding.of(dtype, scales, zeros)
    axis = checked_axis("axis", axis, shape)
    size = shape[axis]
    if {scales.size, zeros.size} - {1, size} or max(scales.ndim, zeros.ndim) > 1:
        raise DataError(f"Axis {axis} of shape {shape} needs one scale and zero point, or a list of {size}.")
    return Encoding.of(dtype, np.broadcast_to(scales, size), zeros, axis)


def output_encoding(x: Encoding, scale: float | None, zero_point: int | None) -> Encoding:
    """The input's, but for what is given."""
    stated = (x.scale if scale is None else scale, x.zero_point if zero_point is None else zero_point)
    return checked_encoding(x.dtype, *stated, None, ())


def checked_axis(name: str, axis: Any, shape: tuple[int, ...]) -> int:
    if not isinstance(axis, int | np.integer) or not -len(shape) <= axis < len(shape):
        raise DataError(f"{name} is {axis!r}, which shape {shape} does not have.")
    return int(axis) % len(shape)


def spatial_rank(shape: tuple[int, ...]) -> int:
    if len(shape) < 3:
        raise DataError(f"The input needs batch, channel and spatial axes, but its shape is {shape}.")
    return len(shape) - 2


def per_axis(name: str, value: Any, rank: int, least: int = 1) -> tuple[int, ...]:
    """One number for each spatial axis, from one number or a sequence of them."""
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    whole = all(isinstance(item, int | np.integer) and least <= item <= MAX_WINDOW for item in values)
    if not whole or len(values) not in (1, rank):
        raise OptionError(
            f"{name} is {value!r}; give 1 or {rank} whole numbers from {least} to {MAX_WINDOW}."
        )
    return tuple(map(int, values)) * (rank // len(values))


def window_from(
    shape: tuple[int, ...], kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool = False
) -> Window:
    """A window from the arguments of torch.nn.functional."""
    rank = spatial_rank(shape)
    named = isinstance(padding, str) and padding in ("same", "valid")
    pads = per_axis("padding", 0 if named else padding, rank, least=0)
    return Window(
        per_axis("kernel_size", kernel, rank),
        per_axis("stride", stride, rank),
        per_axis("dilation", dilation, rank),
        tuple((pad, pad) for pad in pads),
        "same_upper" if named and padding == "same" else "none",
        bool(ceil_mode),
    )
