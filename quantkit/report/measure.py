"""`compare`: one pass over the data with both models."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from quantkit.backends.cores import default_threads
from quantkit.data.arrays import ArrayFiles
from quantkit.data.batches import Batch, counted_batches
from quantkit.data.feeds import fed_names
from quantkit.data.folder import ImageFolder
from quantkit.data.labels import read_labels
from quantkit.data.listing import counted, some
from quantkit.data.prompts import texts_of
from quantkit.errors import DataError, ModelError, OptionError, one_of
from quantkit.frontends.modules import exported
from quantkit.graph.decoder import LOGITS, Decoder, cache_pairs, longest_context
from quantkit.graph.defaults import expose_defaults
from quantkit.graph.loading import ModelSource, load
from quantkit.graph.model import Graph
from quantkit.graph.saving import fits_in_proto, to_proto
from quantkit.patterns.non_finite import tolerant_inputs
from quantkit.progress import Progress, silent
from quantkit.report.advice import advice, is_close, verdict
from quantkit.report.comparison import Comparison
from quantkit.report.language import NextTokens, Reader, readers_of, seconds_per_token
from quantkit.report.layers import LayerProbe
from quantkit.report.maps import as_columns, map_keys
from quantkit.report.metrics import as_array
from quantkit.report.outputs import (
    VARYING_LENGTH,
)
from quantkit.report.padding import Padding, PaddingSearch
from quantkit.report.remedies import try_remedy
from quantkit.report.sensitivity import sensitivities
from quantkit.report.timing import cause_of_slowness, median_seconds, step_times
from quantkit.report.totals import Totals
from quantkit.report.unquantized import has_integer_nodes
from quantkit.runtime.session import Session

if TYPE_CHECKING:
    import torch

Metric = Callable[[Callable[[Any], dict[str, Any]]], float]

_TIMING_SECONDS = 0.2
_HARM_BATCHES = 4
_PROBED_TOKENS = 64


def compare(
    float_model: ModelSource | torch.nn.Module,
    quantized: ModelSource,
    data: Any,
    labels: Any = None,
    *,
    output: str | None = None,
    metric: Metric | None = None,
) -> Comparison:
    """Measure what quantization cost, and in which layers.

    `data` has any form that calibration data can have, and is read once. `labels` are class indices in its
    order, or the path of a table or of a folder per class; without them, those in the batches are used.
    `output` names the class scores where a model has several outputs. `metric(run)` is your own score.
    """
    return measure(float_model, quantized, data, labels, output, metric, silent)


def measure(
    float_model: ModelSource | torch.nn.Module,
    quantized: ModelSource,
    data: Any,
    labels: Any,
    output: str | None,
    metric: Metric | None,
    progress: Progress,
) -> Comparison:
    files = data.files if isinstance(data, ImageFolder | ArrayFiles) else ()
    total = len(files) if isinstance(data, ImageFolder) else None
    int8 = load(quantized)
    float_model, data = exported(float_model, data, with_cache=bool(cache_pairs(int8)))
    original = load(float_model)
    # Streams hide how two decoders differ in their inputs.
    if not (Decoder.of(original) and Decoder.of(int8)):
        _check_interfaces(original, int8)
    _check_order(original, int8)
    if output is not None:
        one_of("output", output, tuple(original.outputs))
    if metric is not None and not callable(metric):
        raise OptionError(f"metric is {metric!r}; give a function that takes `run` and returns a score.")
    keys = map_keys(original)
    truth = None if labels is None else read_labels(as_columns(labels, keys), files)
    if isinstance(labels, str | os.PathLike):
        truth = as_columns(truth, keys)
    sizes = _size(original), _size(int8)
    if original.defaults:
        data, fed = fed_names(data)
        for graph in (original, int8):
            expose_defaults(graph, fed)
    sessions = {
        "float": Session(float_model, fallback="ignore"),
        "int8": Session(quantized, fallback="ignore"),
    }
    batches = counted_batches(data, original.signature, tolerant_inputs(original))
    batches = itertools.chain([first := next(batches)], batches)

    def comparison(times: Mapping[str, float], **figures: Any) -> Comparison:
        return Comparison(
            float_metric=float(metric(sessions["float"].run)) if metric else None,
            int8_metric=float(metric(sessions["int8"].run)) if metric else None,
            float_bytes=sizes[0],
            int8_bytes=sizes[1],
            float_seconds=times["float"],
            int8_seconds=times["int8"],
            layers=(),
            steps=sessions["int8"].explain(),
            advice=(),
            _title=Path(quantized).name if isinstance(quantized, str | os.PathLike) else "Quantized model",
            **figures,
        )

    if (
        truth is None
        and output in (None, LOGITS)
        and (readers := readers_of(original, int8, sessions, first))
    ):
        return _of_language_models(original, int8, readers, batches, comparison, progress)
    _check_interfaces(original, int8)
    totals = Totals(original, int8, output, labelled=truth is not None)
    padding = PaddingSearch(original, lambda feed: _token_outputs(sessions["float"].run(feed)))
    for batch in batches:
        padding.add(batch.feed)
        exact, ours = (_as_arrays(session.run(batch.feed)) for session in sessions.values())
        totals.add(batch, exact, ours, padding.found)
        if truth is not None and totals.classes is None:
            raise DataError(
                f"Labels need one row of class scores per sample, which {some(totals.candidates)} is not."
            )
        progress("Comparing", totals.samples, total)

    times = median_seconds(sessions, totals.timing_feed, _TIMING_SECONDS, progress)
    agreement, kl, float_top1, int8_top1 = totals.class_figures(truth)
    shapes = ", ".join(dict.fromkeys(str(list(np.shape(x))) for x in totals.timing_feed.values()))
    unmeasured = dict.fromkeys(sorted(totals.errors.varying), VARYING_LENGTH) | totals.incomparable.reasons
    parts = {name: part for name, part in totals.errors.worst_parts().items() if name not in unmeasured}
    cosine, recall = totals.vector_figures(has_labels=float_top1 is not None)
    result = comparison(
        times,
        samples=totals.samples,
        output=totals.output,
        sqnr={name: noise.sqnr for name, noise in totals.noise.items()},
        output_errors={name: part.error for name, part in parts.items()},
        unmeasured=unmeasured,
        agreement=agreement,
        kl=kl,
        float_top1=float_top1,
        int8_top1=int8_top1,
        cosine=cosine,
        recall_at_10=recall,
        _method=f"Layers are measured on the first {counted(totals.probed, 'sample')}. "
        f"Time is the median for input {shapes} on {counted(default_threads(), 'thread')}.",
    )
    slower = times["int8"] > times["float"]
    slowness = cause_of_slowness(step_times(sessions["int8"], totals.timing_feed)) if slower else None
    own, close = totals.probe.own, is_close(result)
    feeds = totals.kept[: 1 if close else _HARM_BATCHES]
    harms = sensitivities(own, parts, feeds, padding.found) if parts else {}
    remedy = None if close else try_remedy(own, harms, parts, totals.kept, padding.found)
    result = replace(result, layers=totals.probe.results(harms), verdict=verdict(result))
    return replace(
        result, advice=advice(result, totals.classes.count if totals.classes else 0, remedy, slowness)
    )


def _of_language_models(
    original: Graph,
    int8: Graph,
    readers: Mapping[str, Reader],
    batches: Iterable[Batch],
    comparison: Callable[..., Comparison],
    progress: Progress,
) -> Comparison:
    longest = min(filter(None, map(longest_context, (original, int8))), default=None)
    sums, samples, opening = NextTokens(), 0, np.empty(0)
    for batch in batches:
        for text in texts_of(batch.feed, longest):
            sums.read(text, *readers.values())
            opening = max(opening, text[:_PROBED_TOKENS].copy(), key=len)
        progress("Comparing", samples := samples + batch.samples, None)
    perplexities, parts = sums.perplexities(), sums.errors.worst_parts()
    timed = "one token, with a cache" if readers["int8"].has_cache else "a few tokens"
    result = comparison(
        seconds_per_token(readers, opening),
        samples=samples,
        tokens=sums.tokens,
        output=LOGITS,
        sqnr={LOGITS: sums.noise.sqnr},
        output_errors={name: part.error for name, part in parts.items()},
        unmeasured={},
        agreement=sums.agreeing / sums.tokens,
        kl=max(sums.divergence / sums.tokens, 0.0),
        float_top1=None,
        int8_top1=None,
        float_perplexity=perplexities[0],
        int8_perplexity=perplexities[1],
        _method=f"The figures are means over {counted(sums.tokens, 'token')}. "
        f"Time is the median for {timed} on {counted(default_threads(), 'thread')}.",
    )
    remedy = None
    # The probe holds three float models, which is too much for one that needs its weights in blocks.
    if set(original.inputs) == set(int8.inputs) and not any(node.get("block_size") for node in int8):
        probe, feeds = LayerProbe(original, int8), [readers["float"].feed(opening)]
        probe.add(feeds[0])
        harms = sensitivities(probe.own, parts, feeds, Padding())
        remedy = None if is_close(result) else try_remedy(probe.own, harms, parts, feeds, Padding())
        method = f"{result._method} Layers are measured on {counted(len(opening), 'token')}."
        result = replace(result, layers=probe.results(harms), _method=method)
    return replace(result, verdict=verdict(result), advice=advice(result, 0, remedy, None))


def _as_arrays(outputs: dict[str, Any]) -> dict[str, NDArray[Any]]:
    return {name: as_array(value) for name, value in outputs.items()}


def _token_outputs(outputs: dict[str, Any]) -> dict[str, Any]:
    """Those that padding can be taken out of. Others, such as attention maps, may well change with it."""
    return {name: x for name, x in outputs.items() if isinstance(x, np.ndarray) and x.ndim == 3}


def _check_interfaces(original: Graph, int8: Graph) -> None:
    for kind, ours, theirs in (
        ("inputs", original.inputs, int8.inputs),
        ("outputs", original.outputs, int8.outputs),
    ):
        if set(ours) != set(theirs):
            raise ModelError(
                f"The float model's {kind} are {some(ours)} and the int8 model's {some(theirs)}; "
                "compare a model with the one that it was made from."
            )


def _check_order(original: Graph, int8: Graph) -> None:
    if has_integer_nodes(original) and not has_integer_nodes(int8):
        raise ModelError("The first model is quantized and the second is not; give the float model first.")


def _size(graph: Graph) -> int:
    """As one file, so that weights in external data count too."""
    if fits_in_proto(graph.constants):
        return to_proto(graph).ByteSize()
    return sum(value.nbytes for value in graph.constants.values())
