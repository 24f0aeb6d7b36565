"""The pipeline's step that adds text of a decoder's own making to the samples.

Weights that are fitted to one kind of text get worse on others, and a model's own is of every kind it knows.
"""

from __future__ import annotations

from dataclasses import replace

from quantkit.errors import DataError, KernelError
from quantkit.graph.decoder import TOKENS
from quantkit.graph.inference import infer_types
from quantkit.graph.model import Graph
from quantkit.quantizer.calibration.reference import record_float_outputs
from quantkit.quantizer.calibration.text import (
    GIVEN_TOKENS,
    SAMPLED_TOKENS,
    in_batches,
    sample_text,
    text_decoder,
)
from quantkit.quantizer.export.blocks import write_blocks
from quantkit.quantizer.export.duplicates import merge_duplicates
from quantkit.quantizer.job import Job
from quantkit.quantizer.placement.blocks import place_blocks
from quantkit.quantizer.target import Target
from quantkit.quantizer.weights.layerwise import round_without_data

_TOKENS_PER_FEATURE = 32


def add_sampled_text(job: Job) -> Job:
    graph, decoder = job.graph, text_decoder(job.graph)
    widths = [layer.linear.input_channels(graph) for layer in job.placement.weighted if layer.linear]
    if not (decoder and widths):
        return job
    own_tokens = SAMPLED_TOKENS[job.options.weights]
    most = own_tokens + GIVEN_TOKENS[job.options.weights]
    wanted = min(_TOKENS_PER_FEATURE * max(widths), most)
    given = sum(feed[TOKENS].size for feed in job.samples[job.held_out :]) if job.sample_count else 0
    tokens = max(wanted - given, wanted * own_tokens // most)
    try:
        texts = sample_text(_in_int8(graph), decoder, tokens, job.progress)
    except (DataError, KernelError) as error:
        return job.warning(f"The model could not sample text to calibrate on. {error.message}")
    own = list(in_batches(texts, decoder))
    job = job.noting(text=f"{sum(x[TOKENS].size for x in own):,} tokens that the model sampled itself")
    if job.sample_count:
        return replace(job, samples=[*job.samples, *own])
    original = job.reload() if job.reload else graph
    infer_types(original)
    job = record_float_outputs(replace(job, graph=original, samples=own, sample_count=len(texts)))
    return replace(job, graph=graph)


def _in_int8(graph: Graph) -> Graph:
    """Rounded to nearest, which is quick, and the same on every machine."""
    placement = place_blocks(graph, Target("native"))
    result = write_blocks(
        graph, placement, round_without_data(graph, placement, placement.weighted, search=False)
    )
    merge_duplicates(result)
    return result
