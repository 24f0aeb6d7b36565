"""Tensors over device memory that may have no address yet."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import Self

from quantkit.backends.interface import Array
from quantkit.backends.operators import Shape
from quantkit.backends.planning.strided import Order, Strided, dense_strides, item_size
from quantkit.capabilities.matrix import capabilities
from quantkit.errors import KernelError

VECTOR_BYTES = 16

MAX_ELEMENTS = capabilities().maximum("tensor_values")
"""Kernels index with 32 bits, and round sizes up to whole blocks."""


class Memory(Enum):
    ARENA = auto()
    ZEROED = auto()
    """Holds zeros between launches: a kernel that writes it clears it again."""
    PINNED = auto()
    """On the host, which reads and writes it round a run."""


@dataclass(frozen=True, eq=False)
class Buffer:
    """The array of a constant, or `size` bytes of a run's `memory`.

    One with an `address` is a caller's array instead, and that word tells kernels where it is in each run.
    """

    size: int = 0
    constant: Array | None = None
    memory: Memory = Memory.ARENA
    address: Tensor | None = None


@dataclass(frozen=True)
class Tensor(Strided):
    buffer: Buffer

    def __post_init__(self) -> None:
        reach = sum(abs(stride) * (size - 1) for size, stride in zip(self.shape, self.strides, strict=True))
        # A broadcast view may have more values than this, since no kernel counts them.
        if reach >= MAX_ELEMENTS:
            raise KernelError(
                f"A tensor of shape {self.shape} is too large for the cuda backend, whose kernels index with "
                "32 bits. Use a smaller batch.",
                backend="cuda",
            )

    @classmethod
    def new(cls, dtype: str, shape: Shape, order: Order | None = None, memory: Memory = Memory.ARENA) -> Self:
        buffer = Buffer(math.prod(shape) * item_size(dtype), memory=memory)
        return cls(buffer, dtype, shape, dense_strides(shape, order))

    @property
    def aligned(self) -> bool:
        return self.offset * self.itemsize % VECTOR_BYTES == 0
