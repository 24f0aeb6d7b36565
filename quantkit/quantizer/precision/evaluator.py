"""Measures a model against an accuracy budget, on the runtime that will run it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.data.feeds import Feed
from quantkit.errors import OptionError
from quantkit.graph.defaults import restore_defaults
from quantkit.graph.model import Graph
from quantkit.quantizer.precision.budget import Budget, Run
from quantkit.report.outputs import (
    Leads,
    holds_probabilities,
    incomparable_outputs,
    may_hold_predictions,
)
from quantkit.report.padding import Padding
from quantkit.runtime.session import Session

_ONE_SIDED_95 = 1.645


@dataclass(frozen=True)
class Reading:
    """How a model stands to one limit. `excess` is by how much it breaks it, and at most 0 if it does not."""

    figure: float
    excess: float
    text: str


@dataclass(frozen=True)
class Verdict:
    """`complaint` is empty if the budget is met."""

    summary: str
    figure: float
    complaint: str


class Evaluator:
    """`doubt` says why the data cannot show that the budget is met, if it cannot."""

    def __init__(
        self,
        budget: Budget,
        graph: Graph,
        defaults: Feed,
        padding: Padding,
        held_out: Sequence[Feed],
        fitted: Sequence[Feed],
    ) -> None:
        self._budget, self._samples, self.doubt = budget, held_out or fitted, ""
        self._defaults, self._padding = defaults, padding
        run = self._runner(graph)
        if budget.min_agreement is not None:
            self._output = _predicting_output(graph, lambda: map(self._without_padding(run), self._samples))
            self._predictions = list(self._predict(run))
            self._count = sum(predictions.size for predictions in self._predictions)
            needed = predictions_needed(budget.min_agreement)
            if (count := self._count if held_out else 0) < needed:
                self.doubt = (
                    f"The data is too little to tell: min_agreement={budget.min_agreement:g} needs at least "
                    f"{needed:,} predictions that calibration does not use, and there are {count:,}. "
                    "Give more calibration data, or separate data for the budget."
                )
        if budget.metric is not None:
            self._score = _checked(budget.metric(run))
            if not math.isfinite(self._score):
                raise OptionError(f"metric gives {self._score} for the float model; it must be finite.")

    def readings(self, graph: Graph) -> list[Reading]:
        """One for each of the budget's limits, the worst first."""
        budget, run, readings = self._budget, self._runner(graph), []
        if budget.min_agreement is not None:
            pairs = zip(self._predictions, self._predict(run), strict=True)
            same = sum(int((old == new).sum()) for old, new in pairs if old.shape == new.shape)
            share, least = same / max(self._count, 1), lower_bound(same, max(self._count, 1))
            text = f"{share:.2%} agreement on {self._count:,} predictions (95% lower bound {least:.1%})"
            readings.append(Reading(share, budget.min_agreement - share, text))
        if budget.metric is not None and budget.max_drop is not None:
            score = _checked(budget.metric(run))
            drop = math.inf if math.isnan(score) else self._score - score
            text = f"a metric of {score:.4g} against {self._score:.4g} in float"
            # The slack is for a drop of exactly the limit, which subtraction may round up.
            readings.append(Reading(drop, drop - budget.max_drop - 1e-12 * abs(self._score), text))
        return sorted(readings, key=lambda reading: -reading.excess)

    def _runner(self, graph: Graph) -> Run:
        restore_defaults(graph := graph.copy(), self._defaults)
        return Session(graph, fallback="ignore").run

    def _predict(self, run: Run) -> Iterator[NDArray[Any]]:
        return (
            predictions(outputs[self._output]) for outputs in map(self._without_padding(run), self._samples)
        )

    def _without_padding(self, run: Run) -> Run:
        return lambda feed: self._padding.remove(run(feed), feed)


def predictions_needed(min_agreement: float) -> int:
    """Enough that one changed prediction does not use up the allowance; and 100 if there is none."""
    return math.ceil(1 / (1 - min_agreement) - 1e-6) if min_agreement < 1 else 100


def lower_bound(successes: int, count: int) -> float:
    """Wilson's bound: at 95% confidence, the true share is at least this."""
    z2 = _ONE_SIDED_95**2
    spread = _ONE_SIDED_95 * math.sqrt(successes * (count - successes) / count + z2 / 4)
    return (successes + z2 / 2 - spread) / (count + z2)


def predictions(output: NDArray[Any]) -> NDArray[Any]:
    """What labels, class scores or single probabilities say, for each sample, token or pixel."""
    if output.dtype.kind != "f":
        return output
    if (scores := _classes_last(output)) is None:
        return np.asarray(output > 0.5)
    classes: NDArray[Any] = scores.argmax(-1).astype(np.min_scalar_type(scores.shape[-1]))
    return classes


def _classes_last(output: NDArray[Any]) -> NDArray[Any] | None:
    scores = np.moveaxis(output, 1, -1) if output.ndim > 3 else output
    return scores if scores.ndim > 1 and scores.shape[-1] > 1 else None


def _predicting_output(graph: Graph, results: Callable[[], Iterator[Feed]]) -> str:
    """The first output that holds labels, class scores or probabilities."""
    random = incomparable_outputs(graph).random
    for name, output in next(results()).items():
        if not isinstance(output, np.ndarray) or name in random or not may_hold_predictions(name, graph):
            continue
        if output.dtype.kind != "f" or holds_probabilities(name, graph):
            return name
        if _classes_last(output) is not None:
            leads = Leads()
            for outputs in results():
                if (scores := _classes_last(outputs[name])) is not None:
                    leads.add(scores)
            if not leads.are_unlike_quantities:
                return name
    raise OptionError(
        "min_agreement compares predictions, but no output of the model holds labels, class scores or "
        "probabilities; give the budget a metric and max_drop instead."
    )


def _checked(score: object) -> float:
    value = score.item() if hasattr(score, "item") and np.ndim(score) == 0 else score  # type: ignore[arg-type]
    if not isinstance(value, Real):
        raise OptionError(f"metric returned {score!r}; it must return one number.")
    return float(value)
