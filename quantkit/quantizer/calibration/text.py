"""A decoder's calibration text: the user's, cut into windows, and text that the model samples itself."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.data.feeds import Feed
from quantkit.data.prompts import BATCH_TOKENS, texts_of
from quantkit.errors import DataError, KernelError
from quantkit.graph.decoder import LOGITS, MASK, TOKENS, Decoder, initial_state, needs_only_tokens
from quantkit.graph.model import Graph
from quantkit.progress import Progress
from quantkit.quantizer.calibration.cache import hash_order
from quantkit.runtime.session import Session

GIVEN_TOKENS, SAMPLED_TOKENS = {"int4": 4096, "int8": 2048}, {"int4": 12288, "int8": 2048}
"""To fit on, by the type of the weights. The model also samples what the user's text falls short by."""
_MOST_READ_TOKENS = 1 << 20

MEASURED_BATCHES, _MEASURED_POSITIONS = 2, 128
_BARRED_GAP = 900
"""A logit so far below the largest would swamp the others. It is well clear of the usual bars, like -1000."""

_SAMPLED_LENGTH, _SHORTEST_CONTEXT = 256, 8
_CACHE_BYTES, _MOST_ROWS = 1 << 27, 32

# A token's odds are whole numbers from a table, because NumPy's exp differs from one CPU to another.
_STEPS = 32
_ODDS = np.array([round(2**32 * math.exp(-step / _STEPS)) for step in range(23 * _STEPS + 1)])


def text_decoder(graph: Graph) -> Decoder | None:
    """If the model needs nothing but tokens, and takes any number of them."""
    decoder = Decoder.of(graph)
    if not decoder or not needs_only_tokens(graph):
        return None
    shape = decoder.inputs[TOKENS].shape or ()
    is_free = (
        len(shape) == 2 and not isinstance(shape[1], int) and (shape[0] == 1 or not decoder.has_fixed_batch)
    )
    return decoder if is_free and LOGITS in graph.outputs else None


def read_text(feeds: Iterable[Feed], decoder: Decoder, weights: str) -> list[Feed]:
    """A fair draw of windows, without padding. A batch that comes with a cache stays as it is."""
    length = min(BATCH_TOKENS, decoder.context_length or BATCH_TOKENS)
    parts, read = list[Feed](), 0
    for feed in feeds:
        if any(feed[past].size for past in decoder.cache.values()):
            parts.append(feed)
            read += _MOST_READ_TOKENS // 128
        else:
            parts += [{TOKENS: window[None]} for window in texts_of(feed, length)]
        if (read := read + feed[TOKENS].size) >= _MOST_READ_TOKENS:
            break
    if not parts:
        raise DataError(f"The data is all padding: its {MASK!r} is 0 everywhere. Mark real tokens with 1.")
    parts = [parts[at] for at in hash_order(parts)]
    most = GIVEN_TOKENS[weights] + MEASURED_BATCHES * BATCH_TOKENS
    before = itertools.accumulate((part[TOKENS].size for part in parts), initial=0)
    parts = [part for part, count in zip(parts, before, strict=False) if count < most]
    windows = [part[TOKENS][0] for part in parts if len(part) == 1]
    return [*in_batches(windows, decoder), *(part for part in parts if len(part) > 1)]


def in_batches(windows: Iterable[NDArray[Any]], decoder: Decoder) -> Iterator[Feed]:
    by_length = defaultdict(list)
    for window in windows:
        by_length[len(window)].append(window)
    for length, alike in by_length.items():
        rows = 1 if decoder.has_fixed_batch else max(1, BATCH_TOKENS // length)
        for at in range(0, len(alike), rows):
            yield decoder.first_run(np.stack(alike[at : at + rows]))


def some_positions(logits: NDArray[Any]) -> NDArray[Any]:
    """Enough to measure an error on, since sums over all of them would take gigabytes.

    Each loses its mean, which no probability depends on, and which in some models swings by hundreds.
    """
    rows = logits.reshape(-1, logits.shape[-1])
    rows = rows[None, :: -max(len(rows) // _MEASURED_POSITIONS, 1)].astype(np.float32)
    rows[rows < rows.max(axis=-1, keepdims=True) - _BARRED_GAP] = -np.inf
    counts = np.isfinite(rows).sum(axis=-1, keepdims=True, dtype=np.float32)
    sums = np.nan_to_num(rows, posinf=0, neginf=0).sum(axis=-1, keepdims=True)
    return np.asarray(rows - sums / np.maximum(counts, 1))


def sample_text(model: Graph, decoder: Decoder, tokens: int, progress: Progress) -> Sequence[NDArray[Any]]:
    """Texts that each start from a random token. The kernels give the same logits on every machine."""
    length = min(_SAMPLED_LENGTH, decoder.context_length or _SAMPLED_LENGTH)
    draws = np.random.default_rng(0).random((-(-tokens // length), length))
    texts = np.zeros(draws.shape, decoder.inputs[TOKENS].dtype)
    stream = Session(model, fallback="ignore").stream()
    vocabulary = stream.run(texts[:1, :1])[LOGITS].shape[-1]
    texts[:, 0] = draws[:, 0] * vocabulary
    rows = _rows_at_once(decoder, length)
    for start in range(0, len(texts), rows):
        batch = texts[start : start + rows]
        stream.reset()
        for at in range(1, length):
            progress("Sampling text", start * length + at * len(batch), texts.size)
            try:
                logits = stream.run(batch[:, at - 1 : at])[LOGITS].reshape(len(batch), -1)
            except (DataError, KernelError):
                if at <= _SHORTEST_CONTEXT:
                    raise
                # The model has a limit that it does not state.
                return sample_text(model, replace(decoder, context_length=at - 1), tokens, progress)
            batch[:, at] = list(map(_drawn, logits, draws[start:, at]))
    progress("Sampling text", texts.size, texts.size)
    return list(texts)


def _rows_at_once(decoder: Decoder, length: int) -> int:
    states = (initial_state(decoder.inputs[past], 1) for past in decoder.cache.values())
    size = sum(x.itemsize * math.prod(size or length for size in x.shape) for x in states)
    return 1 if decoder.has_fixed_batch else min(max(_CACHE_BYTES // size, 1), _MOST_ROWS)


@np.errstate(all="ignore")
def _drawn(logits: NDArray[Any], draw: float) -> int:
    steps = np.fmin((logits.max() - logits).astype(np.float32) * _STEPS, len(_ODDS) - 1)
    totals = _ODDS.take(steps.astype(np.intp)).cumsum()
    return min(int(totals.searchsorted(int(draw * totals[-1]), side="right")), len(logits) - 1)
