"""The output error that quantkit reports. docs/accuracy.md defines it.

|int8 - float| / |float| alone would let a large offset, a large part or one large sample hide the rest.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.report.metrics import Noise, as_array, comparable

Floats = NDArray[np.float64]

_MOST_CHANNELS = 1024
_MOST_CELLS = 1 << 18
_FEWEST_VALUES = 8
"""With fewer, a channel's mean and size are chance."""
_PART_RATIO = 16
_EXTREME_RATIO = 10
_LEAST_PROBABILITY = 0.05
"""A change in a probability that is always far below this decides nothing."""
_ROUNDING = 1e-4
"""A variation that is a smaller share of the size may be float32's own."""
_DEAD = 1e-9
_WINNER_DEVIATIONS = 4.5
"""A value so far above the rest of its row is a winning class's score; chance gives about 3."""


@dataclass(frozen=True)
class Part:
    """Where an output's `error` is found: in some `channels` along `axis`, or else in all of it."""

    error: float
    noise: float
    """The sum of the squared differences there."""
    axis: int | None = None
    channels: NDArray[np.bool_] | None = None
    of_labels: bool = False

    @property
    def limited(self) -> float:
        """What `max_error` limits. For labels, the share that changed: its root makes much of one tie."""
        return self.error**2 if self.of_labels else self.error

    def values(self, output: NDArray[Any]) -> NDArray[Any]:
        if self.axis is None or self.channels is None or output.shape[self.axis] != len(self.channels):
            return output
        return output.compress(self.channels, self.axis)


class OutputErrors:
    """Gathers batches of results. `varying` names the outputs whose shapes differed between the models."""

    def __init__(self) -> None:
        self._outputs: defaultdict[str, _Output] = defaultdict(_Output)
        self.varying: set[str] = set()

    def add(self, expected: Mapping[str, Any], actual: Mapping[str, Any]) -> None:
        for name in (name for name in expected if name in actual):
            wanted, got = as_array(expected[name]), as_array(actual[name])
            if wanted.shape != got.shape:
                self.varying.add(name)
            elif wanted.size:
                self._outputs[name].add(wanted, got)

    def by_output(self) -> dict[str, float]:
        return {name: part.error for name, part in self.worst_parts().items()}

    def has_winners(self, name: str) -> bool:
        return name in self._outputs and self._outputs[name].has_winners

    def worst_parts(self, fewest_values: int = 0) -> dict[str, Part]:
        outputs = ((name, x) for name, x in self._outputs.items() if x.values >= fewest_values)
        return {name: x.worst_part() for name, x in outputs if name not in self.varying}


@dataclass
class _Output:
    whole: Noise = field(default_factory=Noise)
    views: dict[int | None, _Channels] = field(default_factory=lambda: defaultdict(_Channels))
    values: int = 0
    rows: int = 0
    rows_with_winner: int = 0
    of_labels: bool = False

    def add(self, expected: NDArray[Any], actual: NDArray[Any]) -> None:
        self.whole.add(*comparable(expected, actual))
        self.values += expected.size
        if expected.dtype.kind != "f":
            self.of_labels = True
            return
        finite = np.isfinite(expected)
        pair = [np.where(finite & np.isfinite(x), x, 0).astype(np.float64) for x in (expected, actual)]
        if expected.ndim == 2:
            lead = pair[0].max(axis=1) - pair[0].mean(axis=1)
            self.rows += len(expected)
            self.rows_with_winner += int((lead > _WINNER_DEVIATIONS * pair[0].std(axis=1)).sum())
        for axis in _channel_axes(expected.shape):
            self.views[axis].add(*(_by_channel(x, axis) for x in (*pair, finite)))

    @property
    def has_winners(self) -> bool:
        """Whether it looks like class scores."""
        return 2 * self.rows_with_winner > self.rows

    def worst_part(self) -> Part:
        # What counts in class scores is the winner's lead, not how little the many losers vary.
        centered = not self.has_winners
        with np.errstate(all="ignore"):
            parts = [part for axis, view in self.views.items() for part in view.parts(axis, centered)]
        whole = Part(self.whole.error, self.whole.noise, of_labels=self.of_labels)
        return max([whole, *(part for part in parts if math.isfinite(part.error))], key=lambda x: x.error)


def _channel_axes(shape: tuple[int, ...]) -> list[int | None]:
    """The axes that may tell one quantity from another. None takes all the values for one."""
    channels_last = len(shape) == 3 or (len(shape) > 3 and shape[-1] < min(shape[-3:-1]))
    axes = [1] * (len(shape) > 1) + [-1] * channels_last
    return [None, *(axis for axis in axes if 1 < shape[axis] <= _MOST_CHANNELS)]


def _by_channel(x: NDArray[Any], axis: int | None) -> NDArray[Any]:
    """As (samples, channels, values)."""
    x = np.atleast_1d(x)
    return (
        x.reshape(len(x), 1, -1)
        if axis is None
        else np.moveaxis(x, axis, 1).reshape(len(x), x.shape[axis], -1)
    )


class _Channels:
    """Sums for each sample and channel, of the first samples, as long as the channels stay the same."""

    def __init__(self) -> None:
        self._sums: list[Floats] = []
        self._cells = 0

    def add(self, expected: Floats, actual: Floats, counted: NDArray[np.bool_]) -> None:
        if self._cells < _MOST_CELLS:
            outside = (expected < 0) | (expected > 1)
            terms = counted, expected, expected**2, (actual - expected) ** 2, expected != 0, outside
            self._sums.append(np.stack([term.sum(axis=2, dtype=np.float64) for term in terms]))
            self._cells += self._sums[-1][0].size

    def parts(self, axis: int | None, centered: bool) -> Iterator[Part]:
        """The channels of like size."""
        if len({sums.shape[2] for sums in self._sums}) > 1:
            return
        sums = np.concatenate(self._sums, axis=1)
        seen, (nonzero, outside) = sums[0].sum(axis=0), sums[4:].sum(axis=1)
        if not (usable := seen >= _FEWEST_VALUES).any():
            return
        sums, are_probabilities = sums[:4, :, usable], outside[usable] == 0
        weights = 1 if are_probabilities.all() else _sample_weights(*sums[:3])
        count, total, energy, noise = (sums * weights).sum(axis=1)
        variation = (energy - total**2 / count) * seen[usable] / (seen[usable] - 1)
        variation = np.where(centered & (variation > _ROUNDING**2 * energy), variation, energy)
        signal = np.where(variation < energy / 64, variation, energy)

        sizes = np.sqrt(signal / count)
        # A channel that is dead, or that seldom fires, is small without being a quantity of its own.
        quiet = (sizes <= _DEAD * sizes.max()) | (2 * nonzero < seen)[usable]
        sizes = np.where(quiet, sizes.max(), np.maximum(sizes, _LEAST_PROBABILITY * are_probabilities))
        # Scores that follow boxes are another quantity, whatever their size.
        scores = are_probabilities & ~quiet
        kinds = [scores, ~scores] if np.count_nonzero(np.diff(scores)) == 1 else [np.isfinite(sizes)]
        for part in (part for kind in kinds for part in _parts(sizes, kind)):
            size, spread = signal[part].sum(), variation[part].sum()
            least = _LEAST_PROBABILITY**2 * count[part].sum() * are_probabilities[part].all()
            error = np.sqrt(noise[part].sum() / max(spread if spread < size / 4 else size, least))
            channels = usable.copy()
            channels[usable] = part
            yield Part(float(error), float(noise[part].sum()), axis, channels)


def _sample_weights(count: Floats, total: Floats, energy: Floats) -> Floats:
    """No sample counts for much more than one at the 90th percentile, by its distance from the median."""
    center = np.median(total / np.maximum(count, 1), axis=0)
    distance = (energy - 2 * center * total + center**2 * count).sum(axis=1, keepdims=True)
    most = _EXTREME_RATIO * np.quantile(distance, 0.9, method="lower")
    return np.where((distance > most) & (most > 0), most / distance, 1)


def _parts(sizes: Floats, among: NDArray[np.bool_]) -> Iterator[NDArray[np.bool_]]:
    left = among & np.isfinite(sizes)
    while left.any():
        part = left & (sizes >= sizes[left].max() / _PART_RATIO)
        yield part
        left = left & ~part
