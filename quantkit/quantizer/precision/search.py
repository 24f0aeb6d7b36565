"""Mixed-precision search: promotes what does most harm, until `max_error` and any budget hold."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from quantkit.errors import DataError
from quantkit.graph.float_engine import FloatEngine
from quantkit.quantizer.calibration.cache import read_samples
from quantkit.quantizer.job import Job
from quantkit.quantizer.precision.costs import Costs
from quantkit.quantizer.precision.evaluator import Evaluator, Reading
from quantkit.quantizer.precision.outcome import BUDGET_REASON, ERROR_REASON, concluded
from quantkit.quantizer.precision.promotion import Promoter, Promotion
from quantkit.quantizer.precision.ranking import Harm, Ranking, measure_harm

_MARGIN = 0.95
"""Of `max_error`. The ranges have seen the samples, and a search stops at a lucky figure."""
_LEAST_LIMIT = 1e-12  # Far below float32's rounding, and the square of error / limit stays finite.
_MOST_REFINEMENTS = 4
_SMALL_PRICE = 0.04

# These bound the promotions that `max_error` does not need.
_NEGLIGIBLE_ERROR = 0.2  # Of `max_error`.
_FEWEST_BATCHES = 8
_DEAREST_TENSOR = 0.1
_LEAST_WORTH, _LEAST_ALLOWANCE = 1 / 3, 0.05
_LEAST_GAIN = 0.1  # Of the squared error. Less is not worth a file that needs opset 21 and 16-bit kernels.
_UNDERESTIMATE = 3  # A few batches show so much less of a harm that is mostly in rare samples.


@dataclass(frozen=True)
class _Trial:
    """`error` is the output error as a multiple of the most that is wanted, and `excess` the budget's."""

    promotion: Promotion
    job: Job
    readings: Sequence[Reading]
    error: float
    excess: float

    @property
    def holds(self) -> bool:
        return self.error <= 1 and self.excess <= 0


def prepare_evaluator(job: Job) -> Job:
    """Agreement is measured on the budget's own data, or else on samples that are set aside."""
    assert job.budget
    samples, held_out = job.samples, job.samples[:0]
    if job.budget.data is not None:
        model = FloatEngine(job.graph, job.graph.outputs, optimize=False)
        held_out, _ = read_samples(job.budget.data, job.graph, model, job.files, job.progress)
    elif job.budget.min_agreement is not None:
        if job.data is None:
            raise DataError(
                "min_agreement needs samples to measure on; give data, to quantize or to the budget."
            )
        is_fitted = job.options.mode != "dynamic"
        samples, held_out = (samples[::2], samples[1::2]) if is_fitted else (samples, samples)
    evaluator = Evaluator(job.budget, job.graph, job.defaults, job.padding, held_out, fitted=samples)
    return replace(job, samples=samples, evaluator=evaluator)


def mix_precision(job: Job, finish: Callable[[Job], Job]) -> Job:
    """The job has been through `finish`, which exports and measures it, and so has the one returned."""
    search = _Search(job, finish)
    if not search.best.holds:
        search.meet_limits()
    if search.best.holds and job.options.max_error is not None and job.options.effort == "normal":
        search.take_cheap_gains(max(job.options.max_error, _LEAST_LIMIT))
    best = search.best
    return concluded(best.job, search.first.job, best.promotion, best.readings, search.costs, search.harm)


def _bargains(
    gains: Mapping[str, float], times: Mapping[str, float], worth: float
) -> tuple[list[str], float]:
    """The tensors to try, and the gain that the trial must show. All the error is `worth` so much time."""
    break_even = {name: time / max(worth, _LEAST_WORTH) for name, time in times.items()}
    ranked = sorted(times, key=lambda name: -gains[name] / (times[name] + 1e-9))
    chosen, gain, time = list[str](), 0.0, 0.0
    for name in ranked:
        allowance = max(worth * (gain + gains[name]), _LEAST_ALLOWANCE)
        if gains[name] > 0.01 and gains[name] >= break_even[name] and time + times[name] <= allowance:
            chosen, gain, time = [*chosen, name], gain + gains[name], time + times[name]
    if gain >= _LEAST_GAIN:
        return chosen, max(_LEAST_GAIN, min(gain, 1) / 2)
    # The nearest miss gets a trial, in which it must pay in full.
    needed = {name: max(_LEAST_GAIN, break_even[name]) for name in ranked if times[name] <= _LEAST_ALLOWANCE}
    nearest = max(needed, key=lambda name: gains[name] / needed[name], default=None)
    if nearest is not None and _UNDERESTIMATE * gains[nearest] >= needed[nearest]:
        return [nearest], needed[nearest]
    return [], 0.0


class _Search:
    def __init__(self, job: Job, finish: Callable[[Job], Job]) -> None:
        self._finish, self._tries = finish, 0
        self.first = self.best = self._judged(Promotion(), job)
        self._promote = Promoter(job, BUDGET_REASON if self.first.excess > 0 else ERROR_REASON)
        self.costs, self.harm = Costs(self.first.job), Harm()

    def meet_limits(self) -> None:
        """Go as far down the ranking as should be enough, and further if it is not; then come back."""
        trial, ranking, failed = self.first, None, 0
        for attempt in itertools.count(1):
            if ranking is None:
                self.harm = measure_harm(trial.job, self.first.job, fewest_batches=2)
                ranking, failed = Ranking(self.harm, trial.promotion, self.costs, self.first.job), 0
                if not ranking.last:
                    return
            # A budget's figure does not say by how much the error must fall, so it is halved.
            wanted = max(trial.error**2, 4 if trial.excess > 0 else 1) * 1.05 ** (attempt**2)
            left, rest = ranking.left, range(failed + 1, ranking.last)
            at = next((at for at in rest if left[at] * wanted <= left[failed]), ranking.last)
            expected = trial.job.worst_error * math.sqrt(left[at] / left[failed])
            trial = self._try(ranking[at])
            if trial.holds:
                self._refine(ranking, failed, at)
            if trial.holds or at == ranking.last:
                return
            failed = at
            if trial.job.worst_error > 1.5 * expected:  # Something else is now the cause.
                ranking = None

    def take_cheap_gains(self, limit: float) -> None:
        """16 bits for each tensor that takes more off (error / limit)² than the share of time that it adds.

        However small the error, halving its square is worth a sixth more time, within a small allowance.
        """
        job, done, costs = self.best.job, self.best.promotion, self.costs
        if job.worst_error < _NEGLIGIBLE_ERROR * limit or len(job.samples) < _FEWEST_BATCHES:
            return
        narrow = (name for name in self.first.job.placement.observed if name not in done.wide)
        times = {name: costs.time(Promotion(wide=frozenset([name]))) for name in narrow}
        times = {name: x for name, x in times.items() if x <= _DEAREST_TENSOR and costs.may_widen(name)}
        if not times:
            return
        # An earlier measurement serves, unless what it saw would drown what is left.
        is_known = 0 < self.harm.error <= 1.5 * job.worst_error
        harm = self.harm if is_known else measure_harm(job, self.first.job, fewest_batches=1)
        gains = {name: harm.tensors.get(name, 0) * (harm.error / job.worst_error) ** 2 for name in times}
        names, wanted = _bargains(gains, times, worth=(job.worst_error / limit) ** 2)
        trial = self._try(done | Promotion(wide=frozenset(names))) if names else None
        if trial and trial.holds and 1 - (trial.job.worst_error / job.worst_error) ** 2 >= wanted:
            self.best = trial

    def _refine(self, ranking: Ranking, low: int, high: int) -> None:
        """Bisect between what fails and what holds, then take back the dearest float layers."""
        price = self.costs.price
        for _ in range(_MOST_REFINEMENTS):
            if (
                high - low < 2
                or price(ranking[high]) - price(ranking[low]) < _SMALL_PRICE
                or self._is_tight()
            ):
                break
            middle = (low + high) // 2
            low, high = (low, middle) if self._try(ranking[middle]).holds else (middle, high)
        earlier = [Promotion(in_float=frozenset([name])) for name in sorted(ranking[high - 1].in_float)]
        for layer in sorted(earlier, key=price, reverse=True)[:_MOST_REFINEMENTS]:
            if price(layer) >= _SMALL_PRICE and not self._is_tight():
                self._try(self.best.promotion - layer)

    def _is_tight(self) -> bool:
        return self.best.error > 0.9

    def _try(self, promotion: Promotion) -> _Trial:
        self._tries += 1
        self.first.job.progress("Mixing precisions", self._tries, None)
        trial = self._judged(promotion, self._finish(self._promote(promotion)))
        if self._is_better(trial, self.best):
            self.best = trial
        return trial

    def _is_better(self, new: _Trial, old: _Trial) -> bool:
        if new.holds and old.holds:
            return self.costs.price(new.promotion) < self.costs.price(old.promotion)
        if new.holds or old.holds:
            return new.holds
        # Where the limit is out of reach, time is spent only for a clear gain.
        return new.excess < old.excess or (new.excess == old.excess and new.error < 0.9 * old.error)

    @staticmethod
    def _judged(promotion: Promotion, job: Job) -> _Trial:
        assert job.result
        limit, evaluator = job.options.max_error, job.evaluator
        readings = evaluator.readings(job.result) if evaluator else []
        excess = max(readings[0].excess, 0) if evaluator and not evaluator.doubt else 0
        error = 0 if limit is None else job.worst_error / (_MARGIN * max(limit, _LEAST_LIMIT))
        return _Trial(promotion, job, readings, error, excess)
