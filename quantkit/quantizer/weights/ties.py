"""Finds tied weights. They must be rounded alike for every layer, or the file would store them twice."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.graph.model import Graph
from quantkit.patterns.linear import Floats, Linear
from quantkit.quantizer.placement.layers import Layer, Placement
from quantkit.quantizer.spec import QuantSpec
from quantkit.quantizer.weights.nearest import IntegerWeights

# How much coarser a typical channel's steps may get, for the sake of storing a matrix once.
_MOST_COARSENING = 2
_ROWS = 1024  # Compared at a time, since a table may be a large part of the model.


class Ties:
    """Ties go by value, because exporters and graph passes copy and transpose weights."""

    def __init__(self, graph: Graph, placement: Placement) -> None:
        self._tables = [layer.embedding for layer in placement.layers if layer.embedding]
        self._weights = {layer: layer.linear.weights(graph) for layer in placement.layers if layer.linear}
        self._by_corners: defaultdict[tuple[object, ...], list[list[Layer]]] = defaultdict(list)
        self._group: dict[Layer, list[Layer]] = {}
        for layer, weights in self._weights.items():
            if not (group := self._having(weights)):
                self._by_corners[_corners(weights)].append(group)
            group.append(layer)
            self._group[layer] = group
            graph.release()

    @cached_property
    def linears(self) -> set[Linear]:
        """Those whose weights nothing may adapt to their own inputs."""
        tied = [x for x, group in self._group.items() if len(group) > 1 or self._is_crossed(x)]
        return {layer.linear for layer in (*tied, *self.heads) if layer.linear}

    @cached_property
    def heads(self) -> set[Layer]:
        """The output layers whose weights are an embedding's."""
        return {layer for _, layer, _ in self._with_tables()}

    def twins(self, layer: Layer) -> list[Layer]:
        """The other layers with the same weights."""
        return [other for other in self._group[layer] if other is not layer]

    def spec(self, layer: Layer, spec: QuantSpec) -> QuantSpec:
        """Only one scale in all suits both a matrix and its transpose, as in an autoencoder."""
        return replace(spec, axis=None) if self._is_crossed(layer) else spec

    def tables(self, weights: Mapping[str, IntegerWeights]) -> dict[str, tuple[NDArray[Any], Floats]]:
        """The embeddings that take an output layer's integers: those, and a column of scales."""
        return {
            name: (rounded.values, np.full((len(rounded.values), 1), rounded.scale.reshape(-1, 1) / factor))
            for name, layer, factor in self._with_tables()
            if (rounded := weights.get(layer.name))
        }

    def _having(self, values: Floats) -> list[Layer]:
        """The group of layers that have these weights, or a new one."""
        groups = self._by_corners[_corners(values)]
        return next((group for group in groups if np.array_equal(self._weights[group[0]], values)), [])

    def _is_crossed(self, layer: Layer) -> bool:
        weights = self._weights[layer]
        if len(self._group[layer]) > 1 or self._having(weights.swapaxes(0, 1)) in ([], [layer]):
            return False
        peaks = np.abs(weights).reshape(*weights.shape[:2], -1).max(axis=2)
        return bool(peaks.max() <= _MOST_COARSENING * min(np.median(peaks.max(axis)) for axis in (0, 1)))

    def _with_tables(self) -> Iterator[tuple[str, Layer, np.float32]]:
        """A layer's weights may be the table times a factor that a pass folded into them, as in T5."""
        for table in self._tables:
            for layer, weights in self._weights.items():
                if _start_alike(weights, table.values) and (peak := table.values.max()) > 0:
                    factor = np.float32(weights.max() / peak)
                    rows = (slice(at, at + _ROWS) for at in range(0, len(weights), _ROWS))
                    pairs = ((weights[some], table.values[some] * factor) for some in rows)
                    if factor > 0 and all(np.allclose(*pair, rtol=1e-5, atol=0) for pair in pairs):
                        yield table.name, layer, factor


def _start_alike(weights: Floats, table: Floats) -> bool:
    """A cheap test that one may be a multiple of the other."""
    if weights.shape != table.shape:
        return False
    products = np.outer(weights[0, :8].astype(np.float64), table[0, :8])
    return np.allclose(products, products.T, rtol=1e-4, atol=0)


def _corners(weights: Floats) -> tuple[object, ...]:
    """A cheap key that a transpose keeps."""
    return weights.size, weights.flat[0], weights.flat[-1]
