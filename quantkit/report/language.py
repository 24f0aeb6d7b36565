"""Compares two causal language models by what they predict for each next token."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.data.batches import Batch
from quantkit.errors import DataError, ModelError
from quantkit.graph.decoder import LOGITS, TOKENS, Decoder, cache_pairs, is_language_model, needs_only_tokens
from quantkit.graph.model import Graph
from quantkit.report.metrics import Noise, divergence, log_softmax
from quantkit.report.output_error import OutputErrors
from quantkit.runtime.session import Session

_CHUNK_TOKENS = 128  # Each has a logit for every word, so this bounds the memory.
_TIMED_TOKENS = 16

Text = NDArray[Any]
"""The ids of one sample's tokens, without padding."""


class Reader:
    """Runs a language model on one text at a time, through its cache if it has one."""

    def __init__(self, graph: Graph, session: Session) -> None:
        self.session, self._decoder = session, Decoder(graph.signature.inputs, cache_pairs(graph))
        self.has_cache = bool(self._decoder.cache)

    def feed(self, text: Text) -> dict[str, NDArray[Any]]:
        return self._decoder.first_run(text[None])

    def logits(self, text: Text, step: int = _CHUNK_TOKENS) -> Iterator[NDArray[Any]]:
        """For so many tokens at a time."""
        starts = range(0, len(text), step)
        if not self.has_cache:
            whole = self.session.run(self.feed(text))[LOGITS][0]
            return (whole[start : start + step] for start in starts)
        stream, ids = self.session.stream(), text[None].astype(self._decoder.inputs[TOKENS].dtype)
        return (stream.run(ids[:, start : start + step])[LOGITS][0] for start in starts)

    def predicts_next(self, ids: NDArray[Any]) -> bool:
        """An encoder may have the same interface, but each of its tokens sees the later ones."""
        if self.has_cache:
            return True
        ours, other = (next(self.logits(np.array([0, last]))) for last in (0, 1))
        return bool(ours.shape[-1] > ids.max() and np.allclose(ours[0], other[0], rtol=1e-5, atol=1e-6))


def readers_of(
    original: Graph, quantized: Graph, sessions: Mapping[str, Session], first: Batch
) -> dict[str, Reader] | None:
    """One for each session. None unless these are causal language models, and the data has no cache."""
    if not (_takes_texts(original) and _takes_texts(quantized)):
        return None
    if any(first.feed[name].size for name in cache_pairs(original).values()):
        return None
    readers = {
        name: Reader(graph, sessions[name])
        for name, graph in zip(sessions, (original, quantized), strict=True)
    }
    return readers if next(iter(readers.values())).predicts_next(first.feed[TOKENS]) else None


def _takes_texts(graph: Graph) -> bool:
    """Whether it is a language model for any number of tokens, with no other input."""
    if not (is_language_model(graph) and LOGITS in graph.outputs):
        return False
    is_free = not any(isinstance(size, int) for size in graph.signature.inputs[TOKENS].shape or ())
    return is_free and needs_only_tokens(graph)


@dataclass
class NextTokens:
    """Sums over `tokens` positions. `surprise` is each model's, at the `predicted` ones that have a next."""

    tokens: int = 0
    predicted: int = 0
    agreeing: int = 0
    divergence: float = 0.0
    surprise: NDArray[np.float64] = field(default_factory=lambda: np.zeros(2))
    noise: Noise = field(default_factory=Noise)
    errors: OutputErrors = field(default_factory=OutputErrors)

    def read(self, text: Text, original: Reader, quantized: Reader) -> None:
        following = text[1:]
        for exact, ours in zip(original.logits(text), quantized.logits(text), strict=True):
            self._add(exact, ours, following[: len(exact)])
            following = following[len(exact) :]

    def _add(self, exact: NDArray[Any], quantized: NDArray[Any], following: Text) -> None:
        if exact.shape != quantized.shape or following.max(initial=0) >= exact.shape[-1]:
            raise ModelError(
                f"The models give logits of shapes {exact.shape} and {quantized.shape} for tokens up to "
                f"{following.max(initial=0)}; compare a model with the one that it was made from."
            )
        self.noise.add(exact, quantized)
        self.errors.add({LOGITS: exact[None]}, {LOGITS: quantized[None]})
        self.tokens, self.predicted = self.tokens + len(exact), self.predicted + len(following)
        self.agreeing += int((exact.argmax(1) == quantized.argmax(1)).sum())
        log_p, log_q = log_softmax(exact), log_softmax(quantized)
        self.divergence += divergence(log_p, log_q)
        self.surprise -= [
            x[np.arange(len(following)), following].sum(dtype=np.float64) for x in (log_p, log_q)
        ]

    def perplexities(self) -> list[float]:
        if not self.predicted:
            raise DataError("No sample has a second token to predict; give longer texts.")
        with np.errstate(over="ignore"):
            return [float(x) for x in np.exp(self.surprise / self.predicted)]


def seconds_per_token(readers: Mapping[str, Reader], text: Text) -> dict[str, float]:
    """The median as the text is fed token by token. Without a cache, each run takes its whole start."""
    text = text[:_TIMED_TOKENS]

    def seconds(run: Callable[[], object]) -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    def times(reader: Reader) -> Iterator[float]:
        if reader.has_cache:
            steps = reader.logits(text, 1)
            return (seconds(steps.__next__) for _ in text)
        return (seconds(lambda: reader.logits(text)) for _ in text)

    turns = zip(*map(times, readers.values()), strict=True)  # So that a change in the load hits both.
    return dict(zip(readers, map(statistics.median, zip(*turns, strict=True)), strict=True))
