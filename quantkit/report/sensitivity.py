"""Estimates how much of the output's error each source of noise causes, in far fewer runs than sources.

Small errors add up: a run of the float model with each source's own error added, under a random sign, moves
the output by the signed sum of their effects. Those effects are nearly orthogonal, so the inner product of
two such runs is a signed sum of their squares. K runs give K (K + 1) / 2 of these equations, and least
squares solves them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantkit.data.feeds import Feed
from quantkit.errors import DataError, KernelError
from quantkit.graph.builder import Builder
from quantkit.graph.float_engine import FloatEngine
from quantkit.graph.model import Graph
from quantkit.graph.tensors import TensorType
from quantkit.report.counterparts import Counterpart
from quantkit.report.metrics import as_array
from quantkit.report.output_error import Part
from quantkit.report.outputs import scores_behind
from quantkit.report.own_errors import OwnErrors, Source
from quantkit.report.padding import Padding

Floats = NDArray[np.float64]

RUNS = 16
"""For each batch."""
_AMPLITUDE = 0.25  # Below 1, so that no value changes its sign and the model stays nearly linear.
_MOST_VALUES = 1 << 21
_NEGLIGIBLE = 1e-12
_PRIOR = 0.01
"""This much of the blame goes by each source's own size, which orders those that the runs cannot see."""


class _Site(NamedTuple):
    """The inputs through which a source's error is added."""

    error: str
    sign: str


def sensitivities(
    own: OwnErrors, parts: Mapping[str, Part], feeds: Sequence[Feed], padding: Padding
) -> dict[Source, float]:
    """Each source's share of the squared error in these `parts` of the outputs."""
    sources = own.sources
    model, random = _NoisyModel(own.original, own.points, sources, parts), np.random.default_rng(0)
    matrix, sums, sizes = np.zeros((len(sources),) * 2), np.zeros(len(sources)), np.zeros(len(sources))
    for feed in feeds if model.outputs else ():
        errors, relative = own.errors(feed)
        signs, sizes = _signs(relative > _NEGLIGIBLE, random), sizes + relative
        with suppress(DataError, KernelError):  # Noise may change a shape that depends on values.
            effects = model.effects(feed, errors, signs, padding)
            matrix += np.square(signs.T @ signs)
            sums += np.einsum("ki,ki->i", signs, (effects @ effects.T).astype(np.float64) @ signs)
    harms = _nonnegative_solution(matrix, sums)
    shares = harms / (harms.sum() or 1) + _PRIOR * sizes / (sizes.sum() or 1)
    shares /= shares.sum() or 1
    # Rounded, so that the order of a sum on another number of threads decides nothing.
    return {source: float(f"{x:.3g}") for source, x in zip(sources, shares, strict=True)}


def _signs(live: NDArray[np.bool_], random: np.random.Generator) -> Floats:
    """A row for each run. A few sources get a run each, which is exact."""
    if live.sum() <= RUNS:
        return np.eye(len(live))[live]
    return np.asarray(random.choice([-1.0, 1.0], (RUNS, len(live))) * live)


def _nonnegative_solution(matrix: Floats, sums: Floats) -> Floats:
    """Of these normal equations. Unknowns that come out negative are taken for 0, and the rest solved for."""
    solution, free = np.zeros(len(sums)), matrix.diagonal() > 0
    matrix = matrix + np.diag(0.01 * matrix.diagonal())
    while free.any():
        solution[free] = np.linalg.solve(matrix[np.ix_(free, free)], sums[free])
        if (solution >= 0).all():
            break
        free &= solution > 0
        solution[~free] = 0
    return solution


class _NoisyModel:
    """The float model, with an input for the error of each source and another for its sign."""

    def __init__(
        self,
        original: Graph,
        points: Mapping[str, Counterpart],
        sources: Sequence[Source],
        parts: Mapping[str, Part],
    ) -> None:
        graph = original.copy()
        self._sites = [_add_site(graph, points[source.tensor], source) for source in sources]
        self._parts = {name: part for name, part in parts.items() if part.noise and not part.of_labels}
        self.outputs = list(self._parts or dict.fromkeys(scores_behind(parts or original.outputs, original)))
        self._worst = max((part.error for part in self._parts.values()), default=1)
        self._engine = FloatEngine(graph, self.outputs) if self.outputs else None

    def effects(
        self, feed: Feed, errors: Sequence[NDArray[Any]], signs: Floats, padding: Padding
    ) -> NDArray[np.float32]:
        """How the outputs move, as one row for each row of signs."""
        feed = {**feed, **{site.error: error for site, error in zip(self._sites, errors, strict=True)}}

        def run(row: Floats) -> NDArray[np.float32]:
            assert self._engine
            scaled = zip(self._sites, _AMPLITUDE * row, errors, strict=True)
            outputs = self._engine.by_name(feed | {at.sign: np.asarray(x, e.dtype) for at, x, e in scaled})
            outputs = padding.remove(outputs, feed)
            return np.concatenate([self._weighed(name, as_array(y)) for name, y in outputs.items()])

        exact = run(np.zeros(len(errors)))
        effects = np.zeros((len(signs), len(exact)), np.float32)
        for effect, row in zip(effects, signs, strict=True):
            if (moved := run(row)).shape == exact.shape:
                np.subtract(moved, exact, out=effect, where=np.isfinite(moved) & np.isfinite(exact))
        return effects

    def _weighed(self, name: str, y: NDArray[Any]) -> NDArray[np.float32]:
        """The values that the output error is taken from, in units that favour the worst output."""
        scale = 1.0
        if part := self._parts.get(name):
            y, scale = part.values(y), part.error**2 / self._worst / np.sqrt(part.noise)
        # An odd step visits every channel of the usual even counts.
        step = y.size * len(self.outputs) // _MOST_VALUES | 1
        return np.asarray(y.ravel()[::step] * (scale * np.sqrt(step)), np.float32)


def _add_site(graph: Graph, point: Counterpart, source: Source) -> _Site:
    name, producer = point.original, graph.producer(point.original)
    site = _Site(graph.fresh_name(f"{name}_error"), graph.fresh_name(f"{name}_sign"))
    graph.types |= dict.fromkeys(site, TensorType(graph.type_of(name).dtype or np.dtype(np.float32)))
    spared = point.float_readers if source.kind == "tensor" else ()
    readers = [node for node in graph.consumers(name) if node.name not in spared]
    build = Builder.after(graph, producer) if producer else Builder(graph, next(iter(graph), None))
    error = build.add("Mul", f"{name}_signed", site)
    if producer and not spared:
        clean = graph.fresh_name(f"{name}_clean")
        graph.rewire(producer, outputs=(clean if x == name else x for x in producer.outputs))
        build.add("Add", f"{name}_noisy", [clean, error], output=name)
    else:
        graph.replace_uses(name, build.add("Add", f"{name}_noisy", [name, error]), readers)
    return site
