"""The quantization pipeline: one list of steps for every mode, each a function from a job to a job."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from quantkit.data.folder import ImageFolder
from quantkit.graph.defaults import restore_defaults
from quantkit.graph.inference import infer_types
from quantkit.graph.metadata import write_metadata
from quantkit.graph.model import bodies
from quantkit.quantizer.calibration.coverage import (
    keep_raw_features_in_float,
    keep_unexercised_in_float,
    warn_of_few_samples,
)
from quantkit.quantizer.calibration.reference import (
    measure_output_error,
    read_data,
    record_float_outputs,
    simplify,
    warn_of_ruined_candidates,
    warn_of_unfused_attention,
)
from quantkit.quantizer.calibration.self_sampling import add_sampled_text
from quantkit.quantizer.calibration.steps import choose_ranges
from quantkit.quantizer.calibration.workload import measure_workload
from quantkit.quantizer.equalization.rescaling import as_metadata
from quantkit.quantizer.equalization.smoothing import smooth_tokens
from quantkit.quantizer.equalization.steps import equalize_channels, stretch_depthwise_channels
from quantkit.quantizer.export.blocks import write_blocks
from quantkit.quantizer.export.duplicates import merge_duplicates
from quantkit.quantizer.export.dynamic import write_dynamic
from quantkit.quantizer.job import Job
from quantkit.quantizer.placement.modes import choose_activations, place
from quantkit.quantizer.precision.search import mix_precision, prepare_evaluator
from quantkit.quantizer.weights.heads import center_tied_heads
from quantkit.quantizer.weights.layerwise import round_weights_in_blocks
from quantkit.quantizer.weights.steps import (
    round_weights_for_dynamic_rows,
    round_weights_to_nearest,
    round_weights_with_gptq,
)
from quantkit.quantizer.weights.weight_only import quantize_remaining_weights

_TRACED_BATCHES = 8


def run_pipeline(job: Job) -> Job:
    static, dynamic = job.options.mode == "static", job.options.mode == "dynamic"
    weight_only = job.options.mode == "weight_only"
    thorough, budgeted = job.options.effort == "normal", job.budget is not None
    limited = job.options.max_error is not None and job.data is not None
    steps: tuple[tuple[Callable[[Job], Job], bool], ...] = (
        (read_data, True),
        (prepare_evaluator, budgeted),
        (record_float_outputs, True),
        (simplify, True),
        (warn_of_unfused_attention, weight_only),
        (choose_activations, job.target.quantizes_everywhere and not job.options.activations),
        (place, True),
        (keep_unexercised_in_float, static),
        (keep_raw_features_in_float, not static and job.data is None),
        (smooth_tokens, static),
        (equalize_channels, static),
        (choose_ranges, static),
        (stretch_depthwise_channels, static and thorough),
        (round_weights_with_gptq, static and thorough),
        (round_weights_to_nearest, static and not thorough),
        (round_weights_for_dynamic_rows, dynamic),
        (add_sampled_text, weight_only and thorough),
        (center_tied_heads, weight_only),
        (round_weights_in_blocks, weight_only),
        (finish, True),
        (count_work, True),
        (partial(mix_precision, finish=finish), budgeted or limited),
        (recount_work, not static),
        (warn_of_ruined_candidates, True),
        (warn_of_few_samples, static or (weight_only and thorough)),
        (restore_interface, True),
    )
    for step, applies in steps:
        if applies:
            job = step(job)
    return job


def finish(job: Job) -> Job:
    """Write the model and measure it. The mixed-precision search does so again for each that it tries."""
    job = quantize_remaining_weights(export(job))
    return measure_output_error(job) if job.sample_count else job


def export(job: Job) -> Job:
    if job.options.mode == "static":
        result = job.to_qdq()
    elif job.options.mode == "weight_only":
        result = write_blocks(
            job.graph,
            job.placement,
            job.weights,
            job.channel_scales,
            filters_first=job.target.rules.filters_first,
        )
    else:
        unsigned = job.target.dynamic_weights == "uint8"
        result = write_dynamic(
            job.graph, job.placement, job.target.row_encoding, job.weights, unsigned=unsigned
        )
    rules = job.target.rules
    if rules.bare_integers:
        merge_duplicates(result)
    if rules.max_opset and result.opset > rules.max_opset:
        job = job.warning(
            f"The model needs opset {result.opset}, and {job.target.name} is known to read only opsets up to "
            f"{rules.max_opset}. If your release refuses the file, export the model at an older opset."
        )
    write_metadata(result, _metadata(job))
    return replace(job, result=result.copy())  # A copy has no links until they are needed.


def _metadata(job: Job) -> dict[str, Any]:
    excluded = {node.name for node in job.graph if node.excluded}
    fields: dict[str, Any] = {
        "options": job.options.to_dict() | {"activations": job.activations},
        "float_nodes": job.placement.float_nodes,
        "excluded": [name for name in job.placement.float_nodes if name in excluded],
        "folded": {node.name: node.absorbed for node in job.graph if node.absorbed},
    }
    if job.graph.defaults:
        fields["frozen_inputs"] = list(job.graph.defaults)
    if job.rescaled:
        fields["rescaled"] = as_metadata(job.rescaled)
    if job.options.mode == "static" and isinstance(job.data, ImageFolder):
        fields["preprocessing"] = job.data.preprocessing.to_dict()
    return fields


def restore_interface(job: Job) -> Job:
    """An input with a default stays one if the data fed it. Any other has been treated as a weight."""
    assert job.result
    job.result.defaults.clear()
    job.result.detach()
    # Copied, since these may view a mapped file too.
    restore_defaults(job.result, {name: x.copy() for name, x in job.defaults.items()})
    return job


def count_work(job: Job) -> Job:
    """One batch shows the shapes, but the path through an If or a Loop may differ in each."""
    assert job.result
    if not job.samples:
        infer_types(job.result)
    branches = any(any(bodies(node.attributes.values())) for node in job.result)
    feeds = job.samples[: _TRACED_BATCHES if branches else 1]
    return replace(job, work=measure_workload(job.result, feeds))


def recount_work(job: Job) -> Job:
    """Outside static mode, a layer that is promoted to float has other nodes."""
    return count_work(job) if job.promotions.entries else job
