"""Tensors as a plan sees them: shapes and strides over memory that may have no address yet."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantkit.backends.interface import Array
from quantkit.backends.operators import Shape
from quantkit.errors import KernelError

VECTOR_BYTES = 16

MAX_ELEMENTS = (1 << 31) - (1 << 16)
"""Kernels index with 32 bits, and round sizes up to whole blocks."""

Order = Sequence[int]
"""Axes from the outermost in memory to the innermost."""


@dataclass(frozen=True, eq=False)
class Buffer:
    """An input, the array of a constant, or `size` bytes that each run allocates."""

    size: int = 0
    constant: Array | None = None
    aligned: bool = True


@dataclass(frozen=True)
class Tensor:
    """`strides` and `offset` count elements."""

    buffer: Buffer
    dtype: str
    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0

    def __post_init__(self) -> None:
        reach = sum(abs(stride) * (size - 1) for size, stride in zip(self.shape, self.strides, strict=True))
        if max(self.size, reach) > MAX_ELEMENTS:
            raise KernelError(
                f"A tensor of shape {self.shape} is too large for the cuda backend, whose kernels index with "
                "32 bits. Use a smaller batch.",
                backend="cuda",
            )

    @staticmethod
    def empty(shape: Shape, dtype: str, order: Order | None = None) -> Tensor:
        buffer = Buffer(math.prod(shape) * np.dtype(dtype).itemsize)
        return Tensor(buffer, dtype, shape, _dense_strides(shape, order or range(len(shape))))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def order(self) -> Order:
        return memory_order(self.strides)

    @property
    def aligned(self) -> bool:
        return self.buffer.aligned and self.offset * self.itemsize % VECTOR_BYTES == 0

    def is_dense(self, order: Order | None = None) -> bool:
        """Whether the values lie without gaps in this order, which by default is row-major."""
        dense = _dense_strides(self.shape, order or range(len(self.shape)))
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, dense, strict=True))

    def transpose(self, axes: Order) -> Tensor:
        shape, strides = (tuple(values[axis] for axis in axes) for values in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def reshape(self, shape: Shape) -> Tensor:
        assert self.is_dense()
        return replace(self, shape=shape, strides=_dense_strides(shape, range(len(shape))))

    def broadcast_to(self, shape: Shape) -> Tensor:
        kept = (0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=shape, strides=(0,) * (len(shape) - len(self.shape)) + tuple(kept))

    def narrow(self, axis: int, start: int, size: int) -> Tensor:
        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        return replace(self, shape=shape, offset=self.offset + start * self.strides[axis])

    def split_last(self, parts: int) -> Tensor:
        """The last axis as two, the outer of size `parts`."""
        size, stride = self.shape[-1] // parts, self.strides[-1]
        shape, strides = (*self.shape[:-1], parts, size), (*self.strides[:-1], size * stride, stride)
        return replace(self, shape=shape, strides=strides)


def memory_order(strides: Sequence[int]) -> Order:
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def inverse(order: Order) -> Order:
    return sorted(range(len(order)), key=order.__getitem__)


def _dense_strides(shape: Shape, order: Order) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)
