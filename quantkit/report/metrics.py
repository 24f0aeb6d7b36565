"""Error metrics: how far a quantized model's results are from the float model's."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

DEFAULT_MAX_ERROR = 0.1

LARGE_ERROR = 0.15
"""The output error from which a classifier starts to change more than a few percent of its answers."""

GOOD_KL, POOR_KL = 0.1, 0.25
"""Of a language model. Good int4 files are within the first, and plain rounding is near the second."""


@dataclass
class Noise:
    signal: float = 0.0
    noise: float = 0.0

    def add(self, exact: NDArray[Any], quantized: NDArray[Any]) -> None:
        if exact.shape != quantized.shape:  # As when a detector finds another number of boxes.
            self.noise = math.nan
            return
        # An infinity that both models give, such as a masked score, is neither signal nor noise.
        counts = np.isfinite(exact) | (exact != quantized)
        if not counts.all():
            exact, quantized = exact[counts], quantized[counts]
        with np.errstate(all="ignore"):
            self.signal += float(np.square(exact, dtype=np.float64).sum())
            self.noise += float(np.square(np.subtract(exact, quantized, dtype=np.float64)).sum())

    @property
    def sqnr(self) -> float:
        """In dB: infinite where nothing differs, NaN where the two cannot be compared."""
        with np.errstate(all="ignore"):
            return float(10 * np.log10(np.float64(self.signal) / self.noise)) if self.noise else math.inf

    @property
    def error(self) -> float:
        """The noise's root mean square as a share of the signal's. Without a signal, it is at most 1."""
        return math.sqrt(self.noise / self.signal) if self.signal else min(self.noise, 1.0)


def overall_error(expected: Iterable[Mapping[str, Any]], actual: Iterable[Mapping[str, Any]]) -> float:
    """||actual - expected|| / ||expected|| over all batches, for the output where that is largest.

    It is always finite, so that candidates can be ranked by it.
    """
    totals: defaultdict[str, Noise] = defaultdict(Noise)
    for got, wanted in zip(actual, expected, strict=False):
        for name in wanted.keys() & got.keys():
            totals[name].add(*comparable(as_array(wanted[name]), as_array(got[name])))
    return max((noise.error for noise in totals.values()), default=0.0)


def as_array(output: Any) -> NDArray[Any]:
    """A sequence of maps becomes a table of their values, and any other sequence one flat array."""
    if isinstance(output, Mapping):
        return np.array(list(output.values()))
    if output is None:
        return np.empty(0)
    if isinstance(output, list):
        parts = [as_array(item) for item in output]
        if parts and isinstance(output[0], Mapping) and len({part.shape for part in parts}) == 1:
            return np.stack(parts)
        return np.concatenate([part.ravel() for part in parts]) if parts else np.empty(0)
    return np.asarray(output)


def comparable(expected: NDArray[Any], actual: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """A label is right or wrong. What is not finite, or of another shape, counts as wholly wrong."""
    same_shape = expected.shape == actual.shape
    if expected.dtype.kind != "f":
        right = np.asarray(expected == actual) if same_shape else np.zeros(expected.shape)
        return np.ones(expected.shape), right
    finite = np.isfinite(expected)
    got = actual[finite] if same_shape else np.zeros(finite.sum())
    return expected[finite], np.where(np.isfinite(got), got, 0)


def relative_error(sqnr: float) -> float:
    """The error's root mean square as a share of the signal's."""
    return float(10 ** (-sqnr / 20))


def class_scores(output: Any, rows: int) -> NDArray[Any] | None:
    """The output as one row of two or more scores per sample, or None if it has another form."""
    if not isinstance(output, np.ndarray) or output.dtype.kind != "f" or not output.size:
        return None
    scores = output[None] if output.ndim == 1 and rows == 1 else output
    if scores.ndim < 2 or len(scores) != rows or sum(side > 1 for side in scores.shape[1:]) != 1:
        return None
    return scores.reshape(rows, -1)


@dataclass
class Classes:
    """What both models predict, and the sum over samples of KL(float || int8)."""

    count: int = 0
    divergence: float = 0.0
    of_float: list[int] = field(default_factory=list)
    of_int8: list[int] = field(default_factory=list)

    def add(self, exact: NDArray[Any], quantized: NDArray[Any]) -> None:
        self.count = exact.shape[1]
        self.of_float += exact.argmax(1).tolist()
        self.of_int8 += quantized.argmax(1).tolist()
        are_probabilities = bool((exact >= 0).all() and np.allclose(exact.sum(1), 1, atol=1e-2))
        pair = [scores.astype(np.float64) for scores in (exact, quantized)]
        if are_probabilities:
            # A quantized softmax rounds small ones to 0, which alone would make the divergence infinite.
            pair = [np.log(np.maximum(scores, 1e-12)) for scores in pair]
        self.divergence += divergence(*map(log_softmax, pair))

    @property
    def kl(self) -> float | None:
        return max(self.divergence / len(self.of_float), 0.0) if self.of_float else None


@np.errstate(all="ignore")
def log_softmax(logits: NDArray[Any]) -> NDArray[Any]:
    """Of each row, in float32 at least."""
    dtype = np.promote_types(logits.dtype, np.float32)
    x: NDArray[Any] = np.subtract(logits, logits.max(1, keepdims=True), dtype=dtype)
    x -= np.log(np.exp(x).sum(1, keepdims=True))
    return x


@np.errstate(all="ignore")
def divergence(log_p: NDArray[Any], log_q: NDArray[Any]) -> float:
    """KL(p || q), summed over the rows."""
    p = np.exp(log_p)
    return float(np.sum(p * (log_p - log_q), dtype=np.float64, where=p != 0))
