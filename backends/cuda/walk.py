"""Launches of the kernels that walk strided tensors together, as kernels/walk.cuh describes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from quantkit.backends.cuda.device import Entry
from quantkit.backends.cuda.plan import Launch
from quantkit.backends.cuda.structs import ceil_div
from quantkit.backends.cuda.tensors import Tensor

_MAX_RANK = 6
_PerAxis = tuple[int, int, int, int, int, int]


class Walk(NamedTuple):
    sizes: _PerAxis
    rank: int
    runs: int


class Operand(NamedTuple):
    data: Tensor
    strides: _PerAxis


class _Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]


def walk(
    entry: Entry, tensors: Sequence[Tensor], settings: Sequence[object], run: int, blocks_per_run: Fraction
) -> list[Launch]:
    """Launches a kernel whose struct holds a walk, the tensors and the settings, in that order.

    The others are broadcast to the first tensor, which is walked in memory order, `run` values at a time.
    """
    first = tensors[0]
    tensors = [tensor.broadcast(first.shape) for tensor in tensors]
    axes = _merge_axes(tensors)
    if len(axes) > _MAX_RANK:
        outer = next(axis for axis in first.order if first.shape[axis] > 1)
        slices = (
            [tensor.narrow(outer, index, 1) for tensor in tensors] for index in range(first.shape[outer])
        )
        return [launch for parts in slices for launch in walk(entry, parts, settings, run, blocks_per_run)]

    padded = axes + [_Axis(1, (0,) * len(tensors))] * (_MAX_RANK - len(axes))
    sizes: Any = tuple(axis.size for axis in padded)
    runs = ceil_div(sizes[0], run) * math.prod(sizes[1:])
    operands = map(Operand, tensors, zip(*(axis.strides for axis in padded), strict=True))
    arguments = entry.arguments(Walk(sizes, len(axes), runs), *operands, *settings)
    return [Launch(entry, math.ceil(runs * blocks_per_run), arguments)]


def by_values(entry: Entry, tensors: Sequence[Tensor], *settings: object) -> list[Launch]:
    """A walk with a thread for each value."""
    return walk(entry, tensors, settings, run=1, blocks_per_run=Fraction(1, entry.threads))


def innermost_size(tensors: Sequence[Tensor]) -> int:
    """How many values a walk of these tensors finds in one line."""
    axes = _merge_axes([tensor.broadcast(tensors[0].shape) for tensor in tensors])
    return axes[0].size if axes else 1


def _merge_axes(tensors: Sequence[Tensor]) -> list[_Axis]:
    """The first tensor's axes from the innermost, joined wherever every tensor steps evenly across both."""
    merged: list[_Axis] = []
    for axis in reversed(tensors[0].order):
        size, strides = tensors[0].shape[axis], tuple(tensor.strides[axis] for tensor in tensors)
        if merged and strides == tuple(stride * merged[-1].size for stride in merged[-1].strides):
            merged[-1] = _Axis(merged[-1].size * size, merged[-1].strides)
        elif size > 1:
            merged.append(_Axis(size, strides))
    return merged
