"""Fits weights on the quantized model's inputs toward the float model's outputs, and rounds them by GPTQ.

With X the layer's input in the float model and Z that in the quantized one, the fit is the ridge regression
W + (Z'Z + damping)^-1 Z'((X - Z) W + R), where R is the error so far of a residual that is added.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.patterns.linear import Floats
from quantkit.quantizer.spec import QuantSpec
from quantkit.quantizer.weights.blocks import Feedback, round_blocks_with_gptq

_WIDTH = 3072
"""Correlation is kept only within spans of so many features, which bounds memory and time."""
_ROWS, _FILTERS = 2048, 2048  # At a time.

_DAMPING = 0.1
"""Correlations and sizes in any one text are partly its own, however long it is."""
_SHRINK = 0.5
"""With few rows for each feature, most of the correlation seen is chance."""
_LARGEST_RESIDUAL = 4
"""In squares of the median. An attention sink's is a thousand times as long, and would decide the fit."""
_OTHER_ROW = 0.5
"""A row whose squared error is such a share is another row, as after a TopK."""


class Moments:
    """Sums over the rows of one input: Z'Z and Z'[X - Z, R], for each span of features."""

    def __init__(self, features: int, block_size: int, residual_features: int = 0) -> None:
        blocks, count = -(-features // block_size), -(-features // _WIDTH)
        width = -(-blocks // count) * block_size
        self.spans = [slice(at, min(at + width, features)) for at in range(0, features, width)]
        sizes = [span.stop - span.start for span in self.spans]
        self._hessians = [np.zeros((size, size), np.float32) for size in sizes]
        self._drifts = [np.zeros((size, size + residual_features), np.float32) for size in sizes]
        self._waiting: list[tuple[Floats, ...]] = []
        self._residual_features, self.rows = residual_features, 0

    def add(self, inputs: tuple[Floats, Floats], residuals: tuple[Floats, Floats] | None = None) -> None:
        """Each is the float model's tensor and the quantized model's."""
        x, z = (each.reshape(-1, each.shape[-1]) for each in inputs)
        x, shape = x if x.shape == z.shape else z, (*inputs[1].shape[:-1], self._residual_features)
        if residuals and residuals[0].shape == residuals[1].shape == shape:
            r, s = (each.reshape(-1, shape[-1]) for each in residuals)
        else:
            r = s = np.zeros((len(z), shape[-1]), np.float32)
        for start in range(0, len(z), _ROWS):
            self._waiting.append(tuple(each[start : start + _ROWS] for each in (x, z, r, s)))
            if sum(len(each[0]) for each in self._waiting) >= _ROWS:
                self._flush()

    def sizes(self) -> Floats | None:
        """The damped sum of each feature's squares. None if the rows show nothing."""
        self._flush()
        squares = np.concatenate([np.diag(hessian) for hessian in self._hessians]).astype(np.float64)
        if not (squares.any() and all(np.isfinite(x).all() for x in self._hessians + self._drifts)):
            return None
        share = _DAMPING + _SHRINK * self.spans[0].stop / self.rows
        return np.asarray(squares + share * (squares + np.median(squares[squares > 0])))

    def solve(self, sizes: Floats, factors: Floats, block_size: int) -> list[Span]:
        """For an input that is divided by `factors`. It uses the sums up."""
        solved = []
        for span in self.spans:
            hessian, drift = self._hessians.pop(0).astype(np.float64), self._drifts.pop(0)
            np.fill_diagonal(hessian, sizes[span])
            fit = np.linalg.solve(hessian, drift).astype(np.float32)
            fit[:, len(fit) :] /= len(self.spans)  # Each span would take on the whole residual.
            hessian /= factors[span]
            hessian /= factors[span, None]
            solved.append(Span(span, fit, factors[span, None], Feedback.of(hessian, block_size)))
        return solved

    @np.errstate(all="ignore")
    def _flush(self) -> None:
        if not self._waiting:
            return
        x, z, r, s = map(np.concatenate, zip(*self._waiting, strict=True))
        self._waiting, usable = [], np.isfinite(_squares(z))
        if not usable.all():
            x, z, r, s = x[usable], z[usable], r[usable], s[usable]
        drift, lost = _error(x, z), _error(r, s)
        if (lengths := np.nan_to_num(_squares(r))).any():
            most = _LARGEST_RESIDUAL * np.median(lengths[lengths > 0])
            weights = np.sqrt(most / np.maximum(lengths, most))[:, None]
            for rows in (z, drift, lost):
                rows *= weights
        for span, hessian, sums in zip(self.spans, self._hessians, self._drifts, strict=True):
            own = z[:, span]
            hessian += own.T @ own
            sums[:, : len(sums)] += own.T @ drift[:, span]
            sums[:, len(sums) :] += own.T @ lost
        self.rows += len(z)


def _squares(rows: Floats) -> Floats:
    return np.asarray(np.vecdot(rows, rows))


def _error(exact: Floats, quantized: Floats) -> Floats:
    error = exact - quantized
    error[~(_squares(error) < _OTHER_ROW * _squares(exact))] = 0
    return error


@dataclass(frozen=True)
class Span:
    """`fit` has a column for each of these `features`, and one for each filter if there is a residual."""

    features: slice
    fit: Floats
    factors: Floats
    feedback: Feedback

    def round(self, weights: Floats, filters: slice, spec: QuantSpec) -> tuple[NDArray[np.int8], Floats]:
        own, width = np.array(weights[self.features, filters]), len(self.fit)
        own += self.fit[:, :width] @ own
        if self.fit.shape[1] > width:
            own += self.fit[:, width:][:, filters]
        return round_blocks_with_gptq(own * self.factors, spec, self.feedback)


def round_fitted(weights: Floats, spec: QuantSpec, spans: list[Span]) -> tuple[NDArray[Any], Floats]:
    """The integers of (features, filters) weights, and their scales as (blocks, filters)."""
    chunks = [slice(at, at + _FILTERS) for at in range(0, weights.shape[1], _FILTERS)]
    parts = [[span.round(weights, filters, spec) for filters in chunks] for span in spans]
    values, scales = (np.block([[part[at] for part in row] for row in parts]) for at in (0, 1))
    return values, scales
