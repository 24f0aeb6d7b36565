"""Chooses between ways to quantize by what they do to the model's outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from quantkit.quantizer.job import Job
from quantkit.quantizer.observation import Observer
from quantkit.quantizer.options import tracked
from quantkit.quantizer.rounding import round_plainly

Candidate = Callable[[], Job]

_FEWEST_BATCHES = 4
# An error measured on so few samples is unsure by 5% or more, so a narrow win is no reason to switch.
_CLEAR_WIN = 0.9


def fit_best(
    job: Job, subject: str, observers: Sequence[tuple[str, Observer]], candidates: Sequence[Candidate]
) -> Job:
    """Show the data to the observers, and return the best of the candidates that are built from them.

    Candidates are tried on batches that the observers have yet to see, because no range ever clips the data
    that it was fitted to. The first is the default.
    """
    tried = min(len(job.expected), len(job.samples) // 4)
    probe, best = job.probe(observers), candidates[0]
    feeds = job.feeds(f"Measuring {subject}")
    if len(candidates) > 1 and tried >= _FEWEST_BATCHES:
        probe.run(job.feeds(f"Measuring {subject}", slice(tried, None)))
        errors = [_error(make(), tried) for make in tracked(candidates, f"Trying {subject}", job.progress)]
        if min(errors) < _CLEAR_WIN * errors[0]:
            best = candidates[errors.index(min(errors))]
        feeds = job.feeds(f"Refining {subject}", slice(tried))
    probe.run(feeds)
    del probe
    return best()


def _error(job: Job, batches: int) -> float:
    # With a scale for each channel, well rounded weights cost so little that float ones stand in for them.
    trial = job if job.options.per_channel else round_plainly(job)
    return trial.output_error(job.samples[:batches])
