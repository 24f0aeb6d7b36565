"""Picks the best of several settings by their output error on held-out batches."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from quantkit.progress import tracked
from quantkit.quantizer.calibration.probe import Observer
from quantkit.quantizer.job import Job
from quantkit.quantizer.weights.steps import round_weights_to_nearest
from quantkit.report.metrics import overall_error

Candidate = Callable[[], Job]

_FEWEST_BATCHES = 4
_STANDARD_ERRORS = 2
_MOSTLY = 0.9
"""With this share of the tensors smoothed, the candidates differ too little to tell apart."""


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
    is_settled = len(job.smoothed) > _MOSTLY * len(job.placement.quantized)
    if len(candidates) > 1 and tried >= _FEWEST_BATCHES and not is_settled:
        probe.run(job.feeds(f"Measuring {subject}", slice(tried, None)))
        errors = [_errors(make(), tried) for make in tracked(candidates, f"Trying {subject}", job.progress)]
        best = candidates[clear_winner(errors)]
        feeds = job.feeds(f"Refining {subject}", slice(tried))
    probe.run(feeds)
    del probe
    return best()


def clear_winner(errors: Sequence[Sequence[float]]) -> int:
    """From each candidate's error on each batch: the first, unless another is better beyond doubt.

    Ratios are compared, or the one sample that the model is unsure about would decide alone.
    """
    logarithms = np.log(np.maximum(errors, 1e-6))
    ratios = logarithms - logarithms[0]
    doubt = _STANDARD_ERRORS * ratios.std(axis=1, ddof=1) / np.sqrt(ratios.shape[1])
    return int(np.argmin(ratios.mean(axis=1) + doubt))


def _errors(job: Job, batches: int) -> list[float]:
    # With a scale for each channel, well rounded weights cost so little that float ones stand in for them.
    trial = job if job.options.per_channel else round_weights_to_nearest(job)
    pairs = zip(trial.trial_outputs(batches), job.expected, strict=False)
    return [overall_error([wanted], [got]) for got, wanted in pairs]
