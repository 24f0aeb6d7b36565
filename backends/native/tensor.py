"""Tensors as the planner sees them: a shape and strides over memory that does not exist yet."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from quantkit.backends.operators import Shape

Order = tuple[int, ...]
"""The axes from the outermost in memory to the innermost."""


@cache
def row_major(rank: int) -> Order:
    return tuple(range(rank))


@cache
def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1) if rank > 2 else row_major(rank)


# A model has few distinct shapes, and meets each again in every layer.
@lru_cache(1024)
def _dense_strides(shape: Shape, item_size: int, order: Order) -> tuple[int, ...]:
    strides, size = [0] * len(shape), item_size
    for axis in reversed(order):
        strides[axis], size = size, size * shape[axis]
    return tuple(strides)


@lru_cache(1024)
def _order(shape: Shape, strides: tuple[int, ...]) -> Order:
    moves = [abs(stride) if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)]
    return tuple(sorted(range(len(moves)), key=lambda axis: -(moves[axis] or math.inf)))


@lru_cache(1024)
def _reshaped_strides(
    old: Shape, strides: tuple[int, ...], item_size: int, new: Shape
) -> tuple[int, ...] | None:
    # NumPy knows the rule. It never reads the stand-in, which has no memory behind it.
    stand_in = as_strided(np.empty(1, f"V{item_size}"), old, strides, writeable=False)
    try:
        return stand_in.reshape(new, copy=False).strides
    except ValueError:
        return None


@dataclass(eq=False)
class Storage:
    """One of the arrays of a run if it has a `slot` among them, and otherwise a stretch of the arena."""

    size: int
    slot: int | None = None


class Tensor(NamedTuple):
    """`offset` and `strides` are in bytes."""

    storage: Storage
    item_size: int
    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def dense(shape: Shape, item_size: int, order: Order) -> Tensor:
        return Tensor(
            Storage(item_size * math.prod(shape)), item_size, shape, _dense_strides(shape, item_size, order)
        )

    @property
    def order(self) -> Order:
        """The layout of this tensor's own memory. Axes that do not move come first."""
        return _order(self.shape, self.strides)

    def is_dense(self, order: Order) -> bool:
        expected = self.item_size
        for axis in reversed(order):
            if self.shape[axis] > 1 and self.strides[axis] != expected:
                return False
            expected *= self.shape[axis]
        return True

    def viewed(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> Tensor:
        return Tensor(self.storage, self.item_size, tuple(shape), tuple(strides), self.offset + shift)

    def transposed(self, axes: Order) -> Tensor:
        return self.viewed([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def broadcast(self, shape: Shape) -> Tensor:
        if shape == self.shape:
            return self
        own = [stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.viewed(shape, [0] * (len(shape) - len(own)) + own)

    def sliced(self, axis: int, start: int, size: int, step: int = 1) -> Tensor:
        """A `step` may be negative, or 0 to repeat one position."""
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = size, strides[axis] * (step if size > 1 else 1)
        return self.viewed(shape, strides, start * self.strides[axis])

    def is_contiguous_along(self, axis: int) -> bool:
        return self.shape[axis] == 1 or self.strides[axis] == self.item_size

    def reshaped(self, shape: Shape) -> Tensor | None:
        """The same memory in a new shape, or None if the strides do not allow it."""
        if shape == self.shape:
            return self
        strides = _reshaped_strides(self.shape, self.strides, self.item_size, shape)
        return None if strides is None else self.viewed(shape, strides)
