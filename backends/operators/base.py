"""What all ops have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from quantkit.backends.encoding import NO_CLIP, Clip, Encoding
from quantkit.errors import DataError

Shape = tuple[int, ...]
Facts = dict[str, str | int | bool]
ShapeRule = Callable[[Sequence[Shape]], Sequence[int]]


class Op(ABC):
    """One operation with its constants. Its inputs are arrays, and it has one output."""

    name: ClassVar[str]

    @property
    @abstractmethod
    def dtype(self) -> str:
        """The activation type that selects a cell of the matrix."""

    @property
    def in_dtypes(self) -> tuple[str, ...]:
        """The type of each input whose values are read. Any further inputs lend only their shapes."""
        return (self.dtype,)

    @property
    @abstractmethod
    def out_dtype(self) -> str: ...

    @abstractmethod
    def output_shape(self, *shapes: Shape) -> Shape:
        """The result's shape, or a `DataError` if the inputs do not fit."""

    def facts(self) -> Facts:
        """What the conditions of the matrix can test."""
        return {}

    def without_weights(self) -> Self:
        """A copy that still knows its shapes, to keep once the weights are packed."""
        return self


@dataclass(frozen=True, eq=False, kw_only=True)
class Rescaling(Op):
    """An op that reads `x`, clips its real result, and stores it as `out`, which may be FLOAT."""

    x: Encoding
    out: Encoding
    clip: Clip = NO_CLIP

    @property
    def dtype(self) -> str:
        return self.x.dtype

    @property
    def out_dtype(self) -> str:
        return self.out.dtype

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and highest value that may be stored."""
        return self.out.bounds(self.clip)

    def facts(self) -> Facts:
        return {"output": self.out.dtype}


@dataclass(frozen=True, eq=False, kw_only=True)
class Preserving(Op):
    """An op whose output holds some of its input's values, so that the encoding does not matter."""

    element: str

    @property
    def dtype(self) -> str:
        return self.element

    @property
    def out_dtype(self) -> str:
        return self.element


def broadcast_shapes(*shapes: Shape) -> Shape:
    if len(set(shapes)) == 1:
        return shapes[0]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise DataError(f"shapes {list(shapes)} do not broadcast together") from None


def normalize_axis(axis: int, shape: Shape) -> int:
    if not -len(shape) <= axis < len(shape):
        raise DataError(f"axis {axis} is outside shape {shape}")
    return axis % len(shape)


def hollow(values: NDArray[Any]) -> NDArray[Any]:
    """An array of the same shape and type that takes no memory."""
    return np.broadcast_to(np.zeros((), values.dtype), values.shape)
