"""Tensors as the planner sees them: a shape and strides over memory that does not exist yet."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from quantkit.backends.operators import Shape

Order = tuple[int, ...]
"""The axes from the outermost in memory to the innermost."""


def row_major(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1) if rank > 2 else row_major(rank)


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
        strides, size = [0] * len(shape), item_size
        for axis in reversed(order):
            strides[axis], size = size, size * shape[axis]
        return Tensor(Storage(size), item_size, shape, tuple(strides))

    @property
    def order(self) -> Order:
        """The layout of this tensor's own memory. Axes that do not move come first."""
        moves = [
            abs(stride) if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True)
        ]
        return tuple(sorted(range(len(moves)), key=lambda axis: -(moves[axis] or math.inf)))

    def is_dense(self, order: Order) -> bool:
        expected = self.item_size
        for axis in reversed(order):
            if self.shape[axis] > 1 and self.strides[axis] != expected:
                return False
            expected *= self.shape[axis]
        return True

    def transposed(self, axes: Order) -> Tensor:
        shape, strides = (tuple(values[axis] for axis in axes) for values in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def broadcast(self, shape: Shape) -> Tensor:
        own = (stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True))
        return self._replace(shape=shape, strides=(0,) * (len(shape) - len(self.shape)) + tuple(own))

    def sliced(self, axis: int, start: int, size: int, step: int = 1) -> Tensor:
        """A `step` may be negative, or 0 to repeat one position."""
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = size, strides[axis] * (step if size > 1 else 1)
        offset = self.offset + start * self.strides[axis]
        return self._replace(shape=tuple(shape), strides=tuple(strides), offset=offset)

    def split(self, axis: int, inner: int) -> Tensor:
        """One axis as two, of which the second has the given size."""
        shape, strides = list(self.shape), list(self.strides)
        shape[axis : axis + 1] = shape[axis] // inner, inner
        strides.insert(axis, strides[axis] * inner)
        return self._replace(shape=tuple(shape), strides=tuple(strides))

    def is_contiguous_along(self, axis: int) -> bool:
        return self.shape[axis] == 1 or self.strides[axis] == self.item_size

    def reshaped(self, shape: Shape) -> Tensor | None:
        """The same memory in a new shape, or None if the strides do not allow it."""
        if shape == self.shape:
            return self
        # NumPy knows the rule. It never reads the stand-in, which has no memory behind it.
        stand_in = as_strided(np.empty(1, f"V{self.item_size}"), self.shape, self.strides, writeable=False)
        try:
            return self._replace(shape=shape, strides=stand_in.reshape(shape, copy=False).strides)
        except ValueError:
            return None
