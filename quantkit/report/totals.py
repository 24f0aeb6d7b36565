"""What `compare` gathers from the two models' results, batch by batch."""

from __future__ import annotations

import copy
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.data.batches import Batch, fixed_batch_size
from quantkit.data.feeds import Feed
from quantkit.data.labels import class_indices
from quantkit.data.listing import counted
from quantkit.errors import DataError
from quantkit.graph.model import Graph
from quantkit.report.layers import LayerProbe
from quantkit.report.metrics import Classes, Noise, class_scores
from quantkit.report.output_error import OutputErrors
from quantkit.report.outputs import (
    Leads,
    holds_probabilities,
    incomparable_outputs,
    may_hold_predictions,
)
from quantkit.report.padding import Mask, Padding, without_padding
from quantkit.report.vectors import Vectors

_LAYER_SAMPLES = 32
_LAYER_BATCH = 2  # The probe holds every tensor of three models at once.
_KEPT_BATCHES, _KEPT_VALUES = 8, 4096
_EMBEDDING_WIDTH = 16


class Totals:
    def __init__(self, original: Graph, int8: Graph, output: str | None, labelled: bool) -> None:
        self.samples = self.probed = 0
        self.candidates = original.outputs if output is None else [output]
        self.output: str | None = None
        self.classes: Classes | None = None
        self.noise: defaultdict[str, Noise] = defaultdict(Noise)
        self.probe = LayerProbe(original, int8)
        self.timing_feed: dict[str, Any] = {}
        self.errors, self.incomparable = OutputErrors(), incomparable_outputs(original)
        # Whoever names an output or gives labels knows that there are classes.
        self._vouched = labelled or output is not None
        self._likely = [
            name
            for name in self.candidates
            if may_hold_predictions(name, original) and name not in self.incomparable.reasons
        ]
        self._leads = Leads()
        self._labels: list[NDArray[Any] | None] = []
        self._original, self._fixed_size = original, fixed_batch_size(original.signature)
        self._step = self._fixed_size or _LAYER_BATCH
        self._vectors, self._vector_output, self._is_wide = Vectors(), "", False
        self.kept: list[Feed] = []
        """The first samples, on which the harm is measured and a remedy is tried."""

    def add(self, batch: Batch, exact: dict[str, Any], int8: dict[str, Any], padding: Padding) -> None:
        if not self.samples:
            self.timing_feed = batch.feed
            self._vouched |= batch.labels is not None
            names = [*self._likely, *(self.candidates if self._vouched else ())]
            scored = (name for name in names if class_scores(exact[name], batch.rows) is not None)
            self.output = next(scored, None)
            self.classes = Classes() if self.output else None
        self.errors.add(*(padding.remove(outputs, batch.feed) for outputs in (exact, int8)))
        real = padding.real_tokens(batch.feed)
        real = None if real is None else batch.without_repeats(real)
        self._add_vectors(batch, exact, int8, real)
        self._keep(batch)
        for name, value in exact.items():
            if value.dtype.kind in "fiub":
                pair = map(batch.without_repeats, (value, int8[name]))
                self.noise[name].add(*(without_padding(x, real) for x in pair))
        if self.output and self.classes:
            before, after = (class_scores(outputs[self.output], batch.rows) for outputs in (exact, int8))
            if before is None or after is None or before.shape != after.shape:
                self.output = self.classes = None
            else:
                self.classes.add(before[: batch.samples], after[: batch.samples])
                self._leads.add(before[: batch.samples])
        for start in range(0, min(batch.samples, _LAYER_SAMPLES - self.probed), self._step):
            part = batch.take(slice(start, start + self._step))
            self.probe.add(part.feed)
            self.probed += part.samples
        self.samples += batch.samples
        self._labels.append(None if batch.labels is None else batch.labels.copy())

    def _keep(self, batch: Batch) -> None:
        """Small samples share a batch, so that a rare one has a chance to be among them."""
        values = sum(np.size(x) for x in batch.feed.values()) // batch.rows
        is_text = any(np.asarray(x).dtype.kind in "iu" for x in batch.feed.values())
        step = self._fixed_size or max(_KEPT_VALUES // max(values * (16 if is_text else 1), 1), _LAYER_BATCH)
        for start in range(0, batch.samples, step)[: _KEPT_BATCHES - len(self.kept)]:
            self.kept.append(copy.deepcopy(batch.take(slice(start, start + step)).feed))

    def _add_vectors(self, batch: Batch, exact: Feed, int8: Feed, real: Mask | None) -> None:
        """Of the class scores; else of an output with a row for each sample; else of the first."""
        if not self.samples:
            names = [
                x
                for x in self.candidates
                if exact[x].dtype.kind == "f" and x not in self.incomparable.reasons
            ]
            names.sort(key=lambda name: (name != self.output, exact[name].ndim != 2))
            self._vector_output = next(iter(names), "")
        if name := self._vector_output:
            self._is_wide = exact[name].ndim > 1 and exact[name].shape[-1] >= _EMBEDDING_WIDTH
            self._vectors.add(batch.without_repeats(exact[name]), batch.without_repeats(int8[name]), real)

    def vector_figures(self, has_labels: bool) -> tuple[float | None, float | None]:
        """The cosine, and the recall of an embedding. A last fc gives one, unless its rows have winners."""
        name = self._vector_output
        are_scores = has_labels or self.errors.has_winners(name) or holds_probabilities(name, self._original)
        is_embedding = self._is_wide and not (are_scores and name == self.output)
        return self._vectors.cosine, self._vectors.recall if is_embedding else None

    def class_figures(self, truth: NDArray[Any] | None) -> tuple[float | None, ...]:
        """Agreement, KL divergence, and the top-1 of float and of int8."""
        if self._leads.are_unlike_quantities and not self._vouched:
            self.output = self.classes = None
        if not (classes := self.classes):
            return None, None, None, None
        of_float, of_int8 = np.array(classes.of_float), np.array(classes.of_int8)
        figures = float(np.mean(of_float == of_int8)), classes.kl
        own = [part for part in self._labels if part is not None]
        if truth is None and len(own) == len(self._labels):
            truth = class_indices(np.concatenate(own), "The labels in the batches")
        if truth is None:
            return *figures, None, None
        if len(truth) != self.samples:
            raise DataError(
                f"There are {counted(len(truth), 'label')} for {counted(self.samples, 'sample')}."
            )
        if truth.max() >= classes.count:
            raise DataError(
                f"A label is {truth.max()}, but {self.output!r} has {classes.count} classes, from 0."
            )
        return *figures, float(np.mean(of_float == truth)), float(np.mean(of_int8 == truth))
