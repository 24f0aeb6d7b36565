"""Memory formats, read from strides and given to results."""

from __future__ import annotations

import math

from quantkit.backends.interface import Array
from quantkit.errors import DataError, one_of

PRESERVE, CONTIGUOUS, CHANNELS_LAST = "preserve", "contiguous", "channels_last"


def format_of(array: Array) -> str:
    """Channels-last if neighbouring channels lie closer together than neighbouring pixels do."""
    if array.ndim < 3 or array.size == 0:
        return CONTIGUOUS
    # An axis of one value, or a broadcast one, says nothing about order.
    steps = [abs(stride) if size > 1 else 0 for size, stride in zip(array.shape, array.strides, strict=True)]
    channel, pixel = steps[1], min(filter(None, steps[2:]), default=0)
    if channel and pixel:
        return CHANNELS_LAST if channel < pixel else CONTIGUOUS
    # Both formats are the same bytes here. Only strides that say channels-last and nothing else count as it.
    channels, *spatial = array.shape[1:]
    exact = [1, *(channels * math.prod(spatial[axis + 1 :]) for axis in range(len(spatial)))]
    stated = [stride // array.dtype.itemsize for stride in array.strides[1:]]
    return CHANNELS_LAST if stated == exact and channels * math.prod(spatial) > 1 else CONTIGUOUS


def resolve(memory_format: str, like: Array) -> str:
    """The format that a result gets, given the argument and the input that it would preserve."""
    one_of("memory_format", memory_format, (PRESERVE, CONTIGUOUS, CHANNELS_LAST))
    if memory_format == CHANNELS_LAST and like.ndim < 3:
        raise DataError(
            f"channels_last needs batch, channel and spatial axes, but the shape is {like.shape}."
        )
    return format_of(like) if memory_format == PRESERVE else memory_format


def is_dense_in(array: Array, memory_format: str) -> bool:
    return bool(array.transpose(_order(array.ndim, memory_format)).flags.c_contiguous)


def arranged(array: Array, memory_format: str, *, copy: bool = False) -> Array:
    """The same values, dense in this format, with the format's own strides even on axes of one value."""
    order = _order(array.ndim, memory_format)
    stored = array.transpose(order)
    if copy or not stored.flags.c_contiguous:
        stored = stored.copy(order="C")
    return (
        stored.reshape(-1).reshape(stored.shape).transpose([order.index(axis) for axis in range(array.ndim)])
    )


def _order(rank: int, memory_format: str) -> list[int]:
    return [0, *range(2, rank), 1] if memory_format == CHANNELS_LAST and rank > 2 else list(range(rank))
