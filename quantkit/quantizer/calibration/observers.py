"""Observers of a tensor's range, histogram and channels, each in one pass and in constant memory."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.patterns.linear import Floats

_KEYS = 1 << 16
_MOST_WAITING = 32
_UPPER_HALF = int(sys.byteorder == "little")


@dataclass
class Extent:
    """The lowest and highest value seen, widened to include zero, which every encoding must store."""

    low: float = 0.0
    high: float = 0.0

    def add(self, x: NDArray[Any]) -> None:
        # NumPy's reductions, unlike Python's, keep a NaN.
        self.low, self.high = float(x.min(initial=self.low)), float(x.max(initial=self.high))


@dataclass
class Histogram(Extent):
    """Counts values by the upper 16 bits of their float32 form: 128 bins to each power of two.

    The bins never move, so the counts are exact whatever the order of the data, and one huge outlier costs
    the other values no resolution.
    """

    keys: NDArray[Any] = field(default_factory=lambda: np.empty(0, np.uint16))
    counts: NDArray[Any] = field(default_factory=lambda: np.empty(0, np.int64))
    _waiting: list[NDArray[Any]] = field(default_factory=list)

    def add(self, x: NDArray[Any]) -> None:
        super().add(x)
        halves = np.ascontiguousarray(x, np.float32).reshape(-1).view(np.uint16)
        self._waiting.append(halves[_UPPER_HALF::2])
        # Counting costs at least a pass over all the bins, so small batches wait for each other.
        if len(self._waiting) == _MOST_WAITING or sum(map(len, self._waiting)) > _KEYS // 4:
            self._count()

    def _count(self) -> None:
        if not self._waiting:
            return
        dense = np.bincount(np.concatenate(self._waiting, dtype=np.intp), minlength=_KEYS)
        dense[self.keys] += self.counts
        self.keys = np.flatnonzero(dense != 0).astype(np.uint16)
        self.counts, self._waiting = dense[self.keys], []

    def bins(self) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """The lower edges, upper edges and counts of the bins in use, rising, without the exact zeros."""
        self._count()
        nonzero = self.keys & 0x7FFF != 0
        bits = self.keys[nonzero].astype(np.uint32) << 16
        edges = np.stack([bits, bits | 0xFFFF]).view(np.float32).astype(np.float64)
        lower, upper = np.clip(np.sort(edges, axis=0), self.low, self.high)
        order = np.argsort(lower)
        return lower[order], upper[order], self.counts[nonzero][order].astype(np.float64)


_PER_CHANNEL = ("lows", "highs", "sums", "peak_sums", "squares")


def _zero() -> Floats:
    return np.zeros(1)


@dataclass
class Channels:
    """`trailing` counts the axes after the channels; with None, the whole tensor is one channel.

    `lows` and `highs` are widened to include zero. The arrays are replaced, never written to.
    """

    trailing: int | None
    lows: Floats = field(default_factory=_zero)
    highs: Floats = field(default_factory=_zero)
    sums: Floats = field(default_factory=_zero)
    count: int = 0
    peak_sums: Floats = field(default_factory=_zero)
    batches: int = 0
    squares: Floats = field(default_factory=_zero)
    """Summed only where the channels come last."""

    @staticmethod
    def joined(parts: Sequence[Channels]) -> Channels:
        """The ranges and means of these tensors' channels, one after another."""
        lows, highs, means = (
            np.concatenate([getattr(x, k) for x in parts]) for k in ("lows", "highs", "means")
        )
        return Channels(0, lows, highs, means, count=1)

    @property
    def low(self) -> float:
        return float(self.lows.min())

    @property
    def high(self) -> float:
        return float(self.highs.max())

    @property
    def peaks(self) -> Floats:
        return np.maximum(-self.lows, self.highs)

    @property
    def means(self) -> Floats:
        return self.sums / max(self.count, 1)

    @property
    def middles(self) -> Floats:
        return (self.lows + self.highs) / 2

    @property
    def variances(self) -> Floats:
        return np.maximum(self.squares / max(self.count, 1) - self.means**2, 0)

    def peaks_about(self, offsets: Floats) -> Floats:
        return np.maximum(offsets - self.lows, self.highs - offsets)

    @property
    def spikiness(self) -> Floats:
        """Each channel's peak over its peak in an average batch: 1 if steady, far more if it seldom fires."""
        return np.divide(
            self.peaks * self.batches, self.peak_sums, np.ones_like(self.peaks), where=self.peaks > 0
        )

    def add(self, x: NDArray[Any]) -> None:
        if not x.size:
            return
        if self.trailing is None:
            x = x.reshape(1, 1, -1)
        else:
            axis = x.ndim - 1 - self.trailing
            x = x.reshape(math.prod(x.shape[:axis]), x.shape[axis], -1)
        lows, highs = x.min(axis=(0, 2)), x.max(axis=(0, 2))
        self.lows, self.highs = np.minimum(self.lows, lows), np.maximum(self.highs, highs)
        self.peak_sums, self.batches = self.peak_sums + np.maximum(-lows, highs), self.batches + 1
        self.sums = self.sums + np.einsum("ncp->c", x)
        if self.trailing == 0:
            self.squares = self.squares + np.einsum("ncp,ncp->c", x, x, dtype=np.float64)
        self.count += x.size // x.shape[1]

    def divided(self, factors: Floats) -> Channels:
        divided = replace(self, **{name: getattr(self, name) / factors for name in _PER_CHANNEL})
        return replace(divided, squares=divided.squares / factors)

    def selected(self, kept: NDArray[np.bool_]) -> Channels:
        arrays: dict[str, Any] = {
            name: np.broadcast_to(getattr(self, name), kept.shape)[kept] for name in _PER_CHANNEL
        }
        return replace(self, **arrays)
