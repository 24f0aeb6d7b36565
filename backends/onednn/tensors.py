"""Tensors as a plan sees them: strided views of buffers that have no address yet.

Between calls, every 8-bit tensor is held as uint8, because oneDNN's int8 convolution is inexact without
VNNI. An int8 value is held with its top bit flipped, which adds 128 to it and to its zero point.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import ArrayLike, NDArray

from quantkit.backends.memory import ALIGNMENT
from quantkit.backends.operators import Shape

Order = tuple[int, ...]
"""Axes from the outermost in memory to the innermost."""


def held_as(dtype: str) -> str:
    return "uint8" if dtype == "int8" else dtype


def held_offset(dtype: str) -> int:
    """How much greater a held value is than the value that it stands for."""
    return 128 if dtype == "int8" else 0


def row_major(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def order_of(shape: Shape, strides: Sequence[int]) -> Order:
    """The order that strides suggest. Axes of size 1 and broadcast axes say nothing, and stay in place."""
    telling = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
    by_stride = iter(sorted(telling, key=lambda axis: -abs(strides[axis])))
    return tuple(next(by_stride) if axis in telling else axis for axis in range(len(shape)))


def aligned_bytes(size: int) -> NDArray[np.uint8]:
    block = np.zeros(size + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + size]


@dataclass(eq=False)
class Buffer:
    """`size` bytes: a constant's `data`, or else a part of each run's arena."""

    size: int
    data: NDArray[np.uint8] | None = None


@dataclass(frozen=True)
class Tensor:
    """`strides` and `offset` count elements."""

    buffer: Buffer
    dtype: str
    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def new(dtype: str, shape: Shape, order: Order | None = None) -> Tensor:
        buffer = Buffer(math.prod(shape) * np.dtype(dtype).itemsize)
        return Tensor(buffer, dtype, shape, _dense_strides(shape, order or row_major(len(shape))))

    @staticmethod
    def constant(values: ArrayLike, dtype: str = "float32") -> Tensor:
        tensor = Tensor.new(dtype, np.shape(values))
        tensor.buffer.data = aligned_bytes(tensor.buffer.size)
        tensor.over(tensor.buffer.data)[...] = values
        return tensor

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def order(self) -> Order:
        return order_of(self.shape, self.strides)

    def over(self, memory: NDArray[np.uint8]) -> NDArray[Any]:
        """The tensor as an array, given the bytes of its buffer."""
        strides = [stride * self.itemsize for stride in self.strides]
        return np.ndarray(self.shape, self.dtype, memory, self.offset * self.itemsize, strides)

    def dense(self, order: Order) -> Tensor | None:
        """The same tensor with the very strides that oneDNN expects of `order`, if it lies that way."""
        strides = _dense_strides(self.shape, order)
        pairs = zip(self.shape, self.strides, strides, strict=True)
        return replace(self, strides=strides) if all(n == 1 or a == b for n, a, b in pairs) else None

    def reshape(self, shape: Shape) -> Tensor:
        """A view in row-major order, or a `ValueError` if the strides allow none."""
        phantom = as_strided(np.empty(0, np.uint8), self.shape, self.strides)  # Never read.
        return replace(self, shape=shape, strides=phantom.reshape(shape, copy=False).strides)

    def transpose(self, axes: Sequence[int]) -> Tensor:
        shape, strides = (tuple(values[axis] for axis in axes) for values in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def narrow(self, axis: int, start: int, size: int) -> Tensor:
        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        return replace(self, shape=shape, offset=self.offset + start * self.strides[axis])

    def broadcast(self, shape: Shape) -> Tensor:
        own = (stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=shape, strides=(*(0,) * (len(shape) - self.rank), *own))

    def recast(self, shape: Shape, order: Order | None = None) -> Tensor:
        """A dense tensor's memory under another shape. The buffer grows if that shape is larger."""
        self.buffer.size = max(self.buffer.size, (self.offset + math.prod(shape)) * self.itemsize)
        return replace(self, shape=shape, strides=_dense_strides(shape, order or row_major(len(shape))))


def _dense_strides(shape: Shape, order: Order) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)
