"""The base classes of all ops."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray

from quantkit.backends.encoding import NO_CLIP, Clip, Encoding, widest
from quantkit.errors import DataError

Shape = tuple[int, ...]
Facts = dict[str, str | int | bool]
ShapeRule = Callable[[Sequence[Shape]], Sequence[int]]


class ShapeLimitError(DataError):
    """Shapes that ONNX may allow, but which break the entry of the matrix's `limits` that `limit` names."""

    def __init__(self, limit: str, message: str) -> None:
        super().__init__(message)
        self.limit = limit


class Op(ABC):
    """One operation with its constants. Its inputs are arrays, and it has one output."""

    name: ClassVar[str]
    layout: ClassVar[Literal["row_major", "channels_last", "any"]] = "row_major"
    """How it likes its inputs to lie in memory. With "any", its output can lie as they do."""

    @property
    @abstractmethod
    def dtype(self) -> str:
        """The type of its first activation."""

    @property
    def cell_dtype(self) -> str:
        """The type that selects a cell of the matrix, so that no 8-bit kernel meets a 16-bit tensor."""
        return widest(self.dtype, *self.in_dtypes, self.out_dtype, *self.facts().values())

    @property
    def in_dtypes(self) -> tuple[str, ...]:
        """The type of each input whose values are read. Any further inputs lend only their shapes."""
        return (self.dtype,)

    @property
    def may_be_empty(self) -> tuple[int, ...]:
        """Which of those may have no values, as a cache has none at first."""
        return ()

    @property
    @abstractmethod
    def out_dtype(self) -> str: ...

    @abstractmethod
    def output_shape(self, *shapes: Shape) -> Shape:
        """The result's shape, or a `DataError` if the inputs do not fit."""

    def facts(self) -> Facts:
        """What the conditions of the matrix can test."""
        return {}

    def extents(self, *shapes: Shape) -> dict[str, int]:
        """What the `max` of the matrix's limits can test, for inputs that fit."""
        return {}

    def parameters(self) -> dict[str, object]:
        """What a message says of the op, besides its facts."""
        return {}

    def multiply_adds(self, *shapes: Shape) -> int:
        """Those of a convolution or a matrix product. Other work is not counted."""
        return 0

    def keeps_samples_apart(self, rank: int) -> bool:
        """Whether each position on axis 0 depends on that position alone, if all tensors have this rank."""
        return False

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


class Samplewise(Op):
    """An op that never mixes positions on axis 0."""

    def keeps_samples_apart(self, rank: int) -> bool:
        return True


class Elementwise(Samplewise):
    """An op in which each result depends on one value of each input."""

    layout = "any"


class Spatial(Samplewise):
    """An op over the spatial axes of (batch, channels, *spatial)."""

    layout = "channels_last"


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1 and size >= 0:
                result[axis] = size
            elif size not in (1, result[axis]):
                raise DataError(f"shapes {list(shapes)} do not broadcast together")
    return tuple(result)


def normalize_axis(axis: int, shape: Shape) -> int:
    if not -len(shape) <= axis < len(shape):
        raise DataError(f"axis {axis} is outside shape {shape}")
    return axis % len(shape)


def hollow(values: NDArray[Any]) -> NDArray[Any]:
    """An array of the same shape and type that takes no memory."""
    return np.broadcast_to(np.zeros((), values.dtype), values.shape)
