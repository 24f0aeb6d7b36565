"""Checks the graph passes on a language model, with the cache and the padding that samples seldom have."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from quantkit.data.feeds import Feed
from quantkit.errors import DataError, KernelError
from quantkit.graph.decoder import (
    GROUP_QUERY,
    MASK,
    POSITIONS,
    TOKENS,
    Decoder,
    cache_pairs,
    is_language_model,
    needs_only_tokens,
)
from quantkit.graph.float_engine import FloatEngine
from quantkit.graph.model import Graph
from quantkit.report.metrics import overall_error

_PROMPT, _CONTINUATION, _FEWEST_WORDS = 6, 3, 16


def decoder_check(graph: Graph, tolerance: float) -> Callable[[Graph], bool] | None:
    """Tells whether a graph computes what this one does now. None if this is no language model to try so."""
    # That op takes padding only on the right, so the samples check it.
    if any(node.kind == GROUP_QUERY for node in graph):
        return None
    if not (is_language_model(graph) and needs_only_tokens(graph)):
        return None
    try:
        expected = _results(graph)
    except (DataError, KernelError):
        return None

    def keeps_function(rewritten: Graph) -> bool:
        pairs = zip(expected, _results(rewritten), strict=True)
        return all(overall_error([{x: a[x]}], [{x: b[x]}]) <= tolerance for a, b in pairs for x in a)

    return keeps_function


def _results(graph: Graph) -> list[Feed]:
    """Of a prompt that is padded on the left and, if there is a cache, of the tokens after it."""
    decoder = Decoder(graph.signature.inputs, cache_pairs(graph))
    engine = FloatEngine(graph, graph.outputs, optimize=False)
    batch, prompt = (x if isinstance(x, int) else 0 for x in decoder.inputs[TOKENS].shape or ())
    batch, ends = batch or 2, (prompt, 2 * prompt) if prompt else (_PROMPT, _PROMPT + _CONTINUATION)
    tokens = np.random.default_rng(0).integers(_FEWEST_WORDS, size=(batch, ends[1]))
    real = np.ones(tokens.shape, bool)
    real[0, : min(2, ends[0] - 1)] = MASK not in decoder.inputs
    results: list[Feed] = []
    for start, end in ((0, ends[0]), ends)[: 1 + bool(decoder.cache)]:
        feed = decoder.first_run(tokens[:, :end], real[:, :end])
        feed |= {name: feed[name][:, start:] for name in (TOKENS, POSITIONS) if name in feed}
        feed |= {past: done[present] for done in results for present, past in decoder.cache.items()}
        results.append(outputs := engine.by_name(feed))
        for name, x in outputs.items():  # Exporters differ in what they compute for padding.
            if name in decoder.cache and x.ndim == 4 and x.shape[2] == end:
                outputs[name] = np.where(real[:, None, :end, None], x, 0)
            elif np.shape(x)[:2] == (batch, end - start):
                outputs[name] = x[real[:, start:end]]
    return results
