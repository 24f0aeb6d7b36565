"""Leaves padding tokens out of calibration and of measured error, since no real token attends to them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.data.feeds import Feed
from quantkit.errors import DataError, KernelError
from quantkit.graph.model import Graph
from quantkit.patterns.mask import attention_mask_inputs
from quantkit.report.metrics import overall_error

Mask = NDArray[np.bool_]
Run = Callable[[Feed], Feed]

_UNCHANGED = 1e-5


@dataclass(frozen=True)
class Padding:
    """The input `mask` marks padding with zeros or, if it is `inverted`, with anything else."""

    mask: str = ""
    inverted: bool = False

    def real_tokens(self, feed: Feed) -> Mask | None:
        """As (batch, tokens), if the batch has some padding."""
        if (mask := _by_token(feed.get(self.mask))) is None:
            return None
        real: Mask = (mask == 0) == self.inverted
        return real if real.any() and not real.all() else None

    def remove(self, tensors: Feed, feed: Feed) -> Feed:
        real = self.real_tokens(feed)
        return {name: without_padding(x, real) for name, x in tensors.items()}


def without_padding(x: Any, real: Mask | None) -> Any:
    """The real tokens of a (batch, tokens, features) array, as one sequence. Anything else is unchanged."""
    by_token = real is not None and isinstance(x, np.ndarray) and x.shape[:-1] == real.shape
    return x[real][None] if by_token else x


class PaddingSearch:
    """By experiment: a token is padding if changing it changes nothing else.

    Its own result may change too, but only where the mask hides it from attention.
    """

    def __init__(self, graph: Graph, run: Run) -> None:
        self._run, self._in_attention = run, attention_mask_inputs(graph)
        self.untried = set(graph.inputs if len(graph.inputs) > 1 else ())
        self.found = Padding()

    def add(self, feed: Feed) -> None:
        for name in [name for name in feed if name in self.untried]:
            mask = _by_token(feed[name])
            if _is_uniform(mask):
                continue
            self.untried.remove(name)
            for padding in _readings(name, mask):
                if _changes_nothing(padding, feed, self._run, name in self._in_attention):
                    self.found, self.untried = padding, set()
                    return


def find_padding(graph: Graph, samples: Iterable[Feed], run: Run) -> Padding:
    search = PaddingSearch(graph, run)
    for feed in itertools.takewhile(lambda _: search.untried, samples):
        search.add(feed)
    return search.found


def _by_token(x: Any) -> NDArray[Any] | None:
    """A (batch, tokens) array, which may have come with axes of size 1 between those."""
    is_numeric = isinstance(x, np.ndarray) and x.dtype.kind in "biuf" and x.ndim > 1
    return x.reshape(len(x), x.shape[-1]) if is_numeric and set(x.shape[1:-1]) <= {1} else None


def _is_uniform(mask: NDArray[Any] | None) -> bool:
    """Then this batch cannot tell whether it is a mask."""
    return mask is not None and len(np.unique(mask)) < 2


def _readings(name: str, mask: NDArray[Any] | None) -> Iterator[Padding]:
    if mask is not None and len(values := np.unique(mask)) == 2 and 0 in values:
        # Under a causal mask both readings can pass, so the usual one is first. A mask below zero is added.
        is_added = bool(values[0] < 0)
        yield from (Padding(name, inverted) for inverted in (is_added, not is_added))


def _changes_nothing(padding: Padding, feed: Feed, run: Run, in_attention: bool) -> bool:
    real, changed = padding.real_tokens(feed), {}
    assert real is not None
    for name, x in feed.items():
        if name != padding.mask and isinstance(x, np.ndarray) and x.shape[:2] == real.shape:
            changed[name] = x.copy()
            changed[name][~real] = np.resize(x[real], x[~real].shape)
    if not all(np.array_equal(x, feed[name]) for name, x in changed.items()):
        with suppress(DataError, KernelError):
            before, after = run(feed), run(feed | changed)
            if in_attention:
                before, after = padding.remove(before, feed), padding.remove(after, feed)
            return overall_error([before], [after]) < _UNCHANGED
    return False
