"""Says what the mixed-precision search promoted, what that costs, and why a limit does not hold."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from quantkit.data.listing import counted, some
from quantkit.quantizer.job import Job
from quantkit.quantizer.precision.costs import Costs
from quantkit.quantizer.precision.evaluator import Reading, Verdict
from quantkit.quantizer.precision.promotion import Promotion
from quantkit.quantizer.precision.ranking import Harm
from quantkit.quantizer.precision.records import Promoted, Promotions

BUDGET_REASON = "kept in float for the accuracy budget"
ERROR_REASON = "kept in float to bring the output error under max_error"


def concluded(
    job: Job, first: Job, promotion: Promotion, readings: Sequence[Reading], costs: Costs, harm: Harm
) -> Job:
    """`job` has the `promotion`, and `first` has none. `harm` is the last that was measured."""
    if entries := tuple(_entries(job, first, promotion, costs)):
        job = replace(job, promotions=Promotions(entries, costs.time(promotion), first.output_error))
    if job.evaluator:
        job = replace(job, verdict=_verdict(readings, job.promotions.summary, job.evaluator.doubt))
    limit = job.options.max_error and float(job.options.max_error)
    if limit is not None and job.worst_error > limit:
        worst = max(job.worst_parts, key=lambda name: job.worst_parts[name].limited)
        job = job.warning(
            f"max_error={limit:g} cannot be met: the error of {worst!r} is {job.worst_error:.1%}. "
            f"{_cause(job, promotion, harm)}"
        )
    elif limit is not None and limit >= 1:
        job = job.warning(
            f"max_error={limit:g} accepts an error of {limit:,.0%}. For {limit:g}%, give {limit / 100:g}."
        )
    return job


def _entries(job: Job, first: Job, promotion: Promotion, costs: Costs) -> Iterator[Promoted]:
    still_quantized = {first.placement.quantized.get(name) for name in job.placement.quantized}
    dtype = job.target.activations.widened().dtype
    for name in first.placement.observed:
        if name in promotion.wide and name in still_quantized:
            source = job.rescaled[name].source if name in job.rescaled else name
            yield Promoted(source, "tensor", dtype, costs.time(Promotion(wide=frozenset([name]))))
    for node in job.graph:
        if node.name in promotion.in_float:
            yield Promoted(
                node.name, "layer", "float32", costs.time(Promotion(in_float=frozenset([node.name])))
            )


def _cause(job: Job, promotion: Promotion, harm: Harm) -> str:
    left = [layer.name for layer in job.placement.weighted]
    if len(left) == 1:
        return (
            f"One conv or fc always stays in int8, and that is {left[0]!r}. Raise max_error, check the "
            "calibration data, or use the float model."
        )
    shares = {name: x for name, x in harm.layers.items() if name not in promotion.in_float} | harm.tensors
    worst = sorted(shares, key=lambda name: -shares[name])[:3]
    return (
        f"More precision hardly lowered it, so {counted(len(left), 'conv or fc layer')} stayed in int8. The "
        "output may jump at the least change, as after a threshold; then judge it by a Budget with a metric."
        + (f" It is most sensitive to {some(worst)}." if worst else "")
    )


def _verdict(readings: Sequence[Reading], promoted: str, doubt: str) -> Verdict:
    reached = " and ".join(reading.text for reading in readings) + (promoted and f", with {promoted}")
    if doubt:
        status, complaint = "undecided", f"{doubt} The model reached {reached}."
    elif readings[0].excess <= 0:
        status, complaint = "met", ""
    else:
        status = "not met"
        complaint = (
            f"The budget cannot be met with any layer in int8; the best model reached {reached}. "
            "Loosen the budget, check the calibration data, or take that model from the error's `model`."
        )
    return Verdict(f"{status}: {reached}", readings[0].figure, complaint)
