"""The pipeline's step that chooses activation ranges."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from quantkit.backends.encoding import Encoding
from quantkit.quantizer.calibration.observers import Histogram
from quantkit.quantizer.calibration.ranges import (
    METHODS,
    Method,
    encode,
    least_squares,
    minmax,
    with_headroom,
)
from quantkit.quantizer.calibration.trials import fit_best
from quantkit.quantizer.job import Job

# A clipped value errs always the same way, and is often the very feature that the model looks for.
_SEARCHES: dict[str, Method] = {
    "searched": partial(least_squares, clip_weight=4),
    "tightly searched": partial(least_squares, clip_weight=1.5),
    "minmax": minmax,
}
_HEADROOM = 1.2


def smoothed_encodings(job: Job) -> dict[str, Encoding]:
    """With some room for new data, unless the user has named a method."""
    ranges: dict[str, tuple[float, float]] = {}
    # Only the statistics by channel leave out the padding.
    for name in (x for x in job.smoothed if job.channels[x].trailing == 0 and not job.options.method):
        seen, (low, high) = job.channels[name], ranges.get(key := job.placement.quantized[name], (0, 0))
        ranges[key] = min(low, _HEADROOM * seen.low), max(high, _HEADROOM * seen.high)
    return {name: job.target.activations.encoding(*span) for name, span in ranges.items()}


def choose_ranges(job: Job) -> Job:
    """Improves on the minmax ranges that equalization leaves."""
    if job.target.activations.is_wide and not job.options.method:
        observed = {name: job.channels[name] for name in job.placement.observed}
        encodings = encode(observed, with_headroom, job.target.activations)
        return replace(job, encodings=encodings).noting(ranges="twice the minmax ranges")
    method = job.options.method or ("minmax" if job.options.effort == "fast" else None)
    if method == "minmax":
        return job
    methods = {method: METHODS[method]} if method else _SEARCHES
    settled = {} if method else smoothed_encodings(job)
    histograms = {name: Histogram() for name in job.placement.observed if name not in settled}

    def ranged(label: str) -> Job:
        encodings = encode(histograms, methods[label], job.target.activations) | settled
        return replace(job, encodings=encodings).noting(ranges=f"{label} ranges")

    return fit_best(job, "ranges", list(histograms.items()), [partial(ranged, label) for label in methods])
