"""What a backend makes of strided copies: layout changes, reshapes and padding."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np

from quantkit.backends.operators import Pad, Shape
from quantkit.backends.planning.strided import Order, Strided, row_major
from quantkit.backends.planning.symbols import opaque

T = TypeVar("T", bound=Strided)


class Copier(ABC, Generic[T]):
    """Collects the steps of a plan. A backend supplies the one copy that the rest are made of."""

    @abstractmethod
    def copy(self, source: T, target: T) -> T:
        """Adds a step that copies `source` into `target`, which it returns."""

    def with_dense_rows(self, x: T) -> T:
        return x if x.is_contiguous_along(-1) else self.arrange(x, row_major(x.rank))

    def arrange(self, x: T, order: Order) -> T:
        """`x` without gaps and in this order, copied only if it must be."""
        return x.dense(order) or self.copy(x, x.new(x.dtype, x.shape, order))

    def reshape(self, x: T, shape: Shape) -> T:
        return (x if x.has_view(shape) else self.arrange(x, row_major(x.rank))).reshape(shape)


def split_heads(x: T, heads: int) -> T:
    """(batch, tokens, heads * size) as a view of shape (batch, heads, tokens, size)."""
    (batch, tokens, width), (by_sample, by_token, by_value) = x.shape, x.strides
    size = width // heads
    return x.view((batch, heads, tokens, size), (by_sample, size * by_value, by_token, by_value))


def appending_copies(cache: T, new: T, out: T) -> Iterator[tuple[T, T]]:
    """The source and target of each copy of a `cache_append`."""
    if past := cache.shape[2]:
        yield cache, out.narrow(2, 0, past)
    yield split_heads(new, out.shape[1]), out.narrow(2, past, new.shape[1])


def padding_copies(op: Pad, x: T, out: T, value: T | None) -> Iterator[tuple[T, T]]:
    """The source and target of each copy: `x` into the middle of `out`, which then grows axis by axis.

    `value` is the scalar that the constant mode fills with.
    """
    grown = [out]
    for axis, (before, _) in enumerate(op.pads):
        grown.append(grown[-1].narrow(axis, before, x.shape[axis]))
    yield x, grown[-1]
    for axis, (before, after) in reversed(list(enumerate(op.pads))):
        whole, middle, size = grown[axis], grown[axis + 1], x.shape[axis]
        for start, count in ((0, before), (before + size, after)):
            if not count:
                continue
            margin = whole.narrow(axis, start, count)
            if value is not None:
                yield value.broadcast(margin.shape), margin
                continue
            for at, first, length, step in opaque(_margin_runs, op, axis, size, start, count):
                yield middle.narrow(axis, first, length, step), margin.narrow(axis, at, length)


def _margin_runs(op: Pad, axis: int, size: int, start: int, count: int) -> list[tuple[int, int, int, int]]:
    sources = np.pad(np.arange(size), op.pads[axis], op.mode)  # type: ignore[call-overload]
    return list(_even_runs(sources[start : start + count].tolist()))


def _even_runs(values: Sequence[int]) -> Iterator[tuple[int, int, int, int]]:
    """The position, first value, length and step of each run of evenly spaced values."""
    start = 0
    while start < len(values):
        end = start + 1
        step = values[end] - values[start] if end < len(values) else 0
        while end < len(values) and values[end] - values[end - 1] == step:
            end += 1
        yield start, values[start], end - start, step
        start = end
