"""The pipeline's steps that run the user's own model, before any rewrite, and measure others against it."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from functools import partial

import numpy as np

from quantkit.data.batches import batches, counted_batches
from quantkit.data.listing import some
from quantkit.data.synthetic import synthetic_feeds
from quantkit.errors import DataError, ModelError
from quantkit.graph.decoder import LOGITS, TOKENS, cache_pairs
from quantkit.graph.float_engine import FloatEngine
from quantkit.graph.inference import infer_types
from quantkit.graph.model import Graph
from quantkit.patterns.non_finite import tolerant_inputs
from quantkit.quantizer.calibration.cache import FeedCache, read_samples
from quantkit.quantizer.calibration.text import MEASURED_BATCHES, read_text, text_decoder
from quantkit.quantizer.job import Job
from quantkit.quantizer.passes.decoder import unfused_attention
from quantkit.quantizer.passes.decoder_check import decoder_check
from quantkit.quantizer.passes.sequence import Pass, graph_passes, run_checked, run_passes, weight_only_passes
from quantkit.report.metrics import LARGE_ERROR, Classes, as_array
from quantkit.report.output_error import OutputErrors, Part
from quantkit.report.outputs import VARYING_LENGTH, incomparable_outputs
from quantkit.report.padding import find_padding

# The most batches on which the output error is measured, and on which the passes are checked.
_MEASURED_BATCHES = {"fast": 8, "normal": 24}
# A small model on small inputs is measured on more, since that costs little and few rows are chance.
_SMALL_MODEL_BYTES, _SMALL_BATCH_VALUES, _SMALL_BATCHES = 1 << 20, 1 << 14, 48
# Where nothing is calibrated, a few batches are kept, from all over the first ones.
_DYNAMIC_BATCHES, _MOST_READ_BATCHES = 8, 128
_CHECKED_BATCHES = 2
_FEWEST_VALUES = 64  # With fewer, the error on the held-out batches alone is chance.

# Sums in another order may tip a few ties. A model in float16 rounds where its float32 form does not.
_TOLERANCE, _FLOAT16_TOLERANCE = 0.01, 0.1


def read_data(job: Job) -> Job:
    """Dynamic mode needs none. It measures on what there is, and otherwise checks on made-up inputs."""
    graph, static = job.graph, job.options.mode == "static"
    if static and job.data is None:
        raise DataError("There is no calibration data; give some typical inputs, about 100 samples.")
    infer_types(graph)
    try:
        model = FloatEngine(graph, graph.outputs, optimize=False)
    except ModelError:
        run_passes(graph, _passes(job))
        model = FloatEngine(graph, graph.outputs, optimize=False)
        job = replace(job, reload=None).warning(
            "ONNX Runtime runs this model only after the graph passes, so they are unchecked, and the output "
            "error is measured from their result."
        )
    if job.data is None:
        return replace(job, samples=synthetic_feeds(graph.signature, model))
    if job.is_text and (decoder := text_decoder(graph)):
        text = read_text(batches(job.data, graph.signature), decoder, job.options.weights)
        return replace(job, samples=text, sample_count=sum(len(feed[TOKENS]) for feed in text))
    if static or job.budget or (job.options.mode, job.options.effort) == ("weight_only", "normal"):
        most = None if static or job.budget else _MOST_READ_BATCHES
        samples, count = read_samples(job.data, graph, model, job.files, job.progress, most)
    else:
        samples, counts = FeedCache(job.files), []
        given = counted_batches(job.data, graph.signature, tolerant_inputs(graph))
        for batch in itertools.islice(given, _MOST_READ_BATCHES):
            samples.append(batch.feed)
            counts.append(batch.samples)
        kept = slice(None, None, math.ceil(len(counts) / _DYNAMIC_BATCHES) or 1)
        samples, count = samples[kept], sum(counts[kept])
    padding = find_padding(graph, samples, model.by_name)
    return replace(job, samples=samples, sample_count=count, padding=padding)


def record_float_outputs(job: Job) -> Job:
    job = replace(job, incomparable=incomparable_outputs(job.graph))
    measured = job.samples[: _SMALL_BATCHES if _is_small(job) else _MEASURED_BATCHES[job.options.effort]]
    measured = measured[:MEASURED_BATCHES] if job.is_text else measured
    return replace(job, expected=FeedCache(job.files, job.outputs_of(job.graph, measured, optimize=False)))


def _is_small(job: Job) -> bool:
    weights = sum(value.nbytes for value in job.graph.constants.values())
    values = sum(np.size(x) for feed in job.samples[:1] for x in feed.values())
    return weights <= _SMALL_MODEL_BYTES and values <= _SMALL_BATCH_VALUES


def simplify(job: Job) -> Job:
    """Run the graph passes, and undo any after which the results are not the recorded ones."""
    if not job.reload:
        return job
    if not job.samples:
        run_passes(job.graph, _passes(job))
        return job.warning(
            "No synthetic input fits this model, so the graph passes are unchecked. Give a few samples."
        )
    tolerance = _FLOAT16_TOLERANCE if _has_float16(job.graph) else _TOLERANCE
    check = decoder_check(job.graph, tolerance) if job.options.mode == "weight_only" else None
    check = check or partial(_keeps_function, job, tolerance)
    graph, undone = run_checked(job.graph, _passes(job), check, job.reload)
    return replace(job, graph=graph, undone=undone)


def warn_of_unfused_attention(job: Job) -> Job:
    reasons = unfused_attention(job.graph)
    for reason in dict.fromkeys(reasons.values()):
        job = job.warning(
            f"The attention at {some([name for name in reasons if reasons[name] == reason])} is left as the "
            f"exporter wrote it, because {reason}. It is right, but runs slower, on the float engine."
        )
    return job


def _passes(job: Job) -> list[Pass]:
    if job.options.mode == "weight_only":
        return weight_only_passes()
    static = job.options.mode == "static"
    return graph_passes(
        depthwise_norms=job.options.per_channel and static,
        convolutions=static,
        min_opset=job.target.rules.min_opset,
        max_opset=job.target.rules.max_opset,
        single_nodes=job.target.node_rows,
    )


def _has_float16(graph: Graph) -> bool:
    dtypes = (graph.type_of(name).dtype for name in (*graph.constants, *graph.types))
    return any(dtype == np.float16 for dtype in dtypes)


def _keeps_function(job: Job, tolerance: float, graph: Graph) -> bool:
    errors, results = OutputErrors(), job.outputs_of(graph, job.samples[:_CHECKED_BATCHES], optimize=False)
    for actual, expected in zip(results, job.expected, strict=False):
        for outputs, name in itertools.product((actual, expected), job.incomparable.picked):
            outputs[name] = np.sort(as_array(outputs[name]), axis=None)  # Near ties may swap.
        errors.add(expected, actual)
    return not errors.varying and max(errors.by_output().values(), default=0) <= tolerance


def measure_output_error(job: Job) -> Job:
    assert job.result
    errors, feeds = OutputErrors(), job.feeds("Checking", slice(len(job.expected)))
    # The file does not say that kernels quantize a weight-only layer's input, as ONNX Runtime's do too.
    on_kernels = job.options.mode == "weight_only"
    results = job.outputs_of(job.result, feeds, optimize=job.options.mode == "static", on_kernels=on_kernels)
    held_out, held_out_kl, next_tokens, is_text = dict[str, Part](), None, Classes(), job.is_text
    for count, (actual, expected) in enumerate(zip(results, job.expected, strict=False), 1):
        errors.add(expected, actual)
        if is_text:  # A position at a time, since each has a logit for every word.
            for exact, ours in zip(expected[LOGITS][0], actual[LOGITS][0], strict=True):
                next_tokens.add(exact[None], ours[None])
        if count == job.held_out:
            held_out, held_out_kl = errors.worst_parts(_FEWEST_VALUES), next_tokens.kl
    reasons = dict.fromkeys(errors.varying, VARYING_LENGTH) | job.incomparable.reasons
    if is_text:
        reasons |= dict.fromkeys(cache_pairs(job.graph), "the cache's error shows in the logits")
    parts = {name: part for name, part in errors.worst_parts().items() if name not in reasons}
    held_out = {name: part for name, part in held_out.items() if name in parts}
    shown = {name: part.error for name, part in parts.items()}
    kl = next_tokens.kl if math.isfinite(next_tokens.divergence) else None
    if (job.options.mode, job.options.effort) == ("weight_only", "normal"):
        # The fit hides much of the error on the samples that it has seen.
        shown |= {name: max(shown[name], part.error) for name, part in held_out.items()}
        kl = kl and max(kl, held_out_kl or 0)
    return replace(
        job,
        worst_parts=parts,
        held_out_error=max((part.limited for part in held_out.values()), default=0),
        kl=kl,
        output_errors={name: shown[name] for name in job.result.outputs if name in shown},
        unmeasured={name: reasons[name] for name in job.result.outputs if name in reasons},
    )


def warn_of_ruined_candidates(job: Job) -> Job:
    errors = {name: part.error for name, part in job.worst_parts.items() if name not in job.output_errors}
    if not (ruined := [name for name, error in errors.items() if error > LARGE_ERROR]):
        return job
    return job.warning(
        f"The error of {some(ruined)}, from which the outputs are picked, is large: "
        f"{max(errors.values()):.0%}. Find the cause with `quantkit compare`."
    )
