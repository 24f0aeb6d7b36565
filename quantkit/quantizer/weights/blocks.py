"""Rounds weights in blocks, each with the scale that a search finds best.

Matrices here are (features, filters), as MatMul has them, and a block is some features of one filter.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.patterns.linear import Floats
from quantkit.quantizer.spec import MIN_SCALE, QuantSpec
from quantkit.quantizer.weights.gptq import factorize, round_in_turn

_CANDIDATES = np.arange(16, dtype=np.float32)


@dataclass(frozen=True)
class Feedback:
    """GPTQ's view of a Hessian: the features in `order`, which keeps each block together."""

    order: NDArray[np.intp]
    matrix: Floats
    importance: Floats
    """What a feature's squared error costs, once the later features have made up for it."""

    @staticmethod
    def of(hessian: Floats, block_size: int) -> Feedback:
        """The largest inputs go first, while there are most weights left to make up for their errors."""
        sizes = np.diag(hessian)
        blocks = np.arange(len(sizes)) // block_size
        peaks = np.maximum.reduceat(sizes, range(0, len(sizes), block_size))
        order = np.lexsort((-sizes, blocks, -peaks[blocks]))
        matrix, pivots = factorize(hessian[np.ix_(order, order)][None])
        return Feedback(order, matrix[0].astype(np.float32), (pivots[0] / pivots.max()).astype(np.float32))


def round_blocks(weights: Floats, spec: QuantSpec, *, search: bool) -> tuple[NDArray[np.int8], Floats]:
    """To the nearest step. Gives the integers, and the scales as (blocks, filters)."""
    assert spec.block_size
    values, scales = np.empty(weights.shape, np.int8), []
    for start in range(0, len(weights), spec.block_size):
        block = np.array(weights[start : start + spec.block_size], order="C")
        scales.append(_scale(block, spec, np.ones(len(block), np.float32) if search else None))
        values[start : start + len(block)] = np.rint(block / scales[-1]).clip(*_bounds(spec))
    return values, np.stack(scales)


def round_blocks_with_gptq(
    weights: Floats, spec: QuantSpec, feedback: Feedback
) -> tuple[NDArray[np.int8], Floats]:
    """As `round_blocks`. A block's scale is searched only once it has taken on the errors of those before."""
    assert spec.block_size
    order, blocks = feedback.order, feedback.order // spec.block_size
    exact, values = np.ascontiguousarray(weights[order]), np.empty(weights.shape, np.int8)
    errors, scales = np.empty_like(exact), np.empty((blocks.max() + 1, weights.shape[1]), np.float32)
    starts = np.flatnonzero(np.diff(blocks, prepend=-1))
    for start, stop in zip(starts, [*starts[1:], len(order)], strict=True):
        block = slice(start, stop)
        inner = feedback.matrix[block, block]
        wanted = exact[block] + np.linalg.inv(inner) @ (feedback.matrix[block, :start] @ errors[:start])
        scale = scales[blocks[start]] = _scale(wanted, spec, feedback.importance[block])
        (steps,) = round_in_turn((wanted / scale)[None], inner[None], *_bounds(spec))
        values[order[block]], errors[block] = steps, exact[block] - steps * scale
    return values, scales


def dequantized(values: NDArray[Any], scales: Floats, block_size: int) -> Floats:
    real: Floats = values.astype(np.float32, order="C")
    for at, scale in enumerate(scales):
        real[at * block_size : (at + 1) * block_size] *= scale
    return real


def _bounds(spec: QuantSpec) -> tuple[int, int]:
    """Four bits cannot spare the lowest level. A scale's sign then gives it to the block's peak."""
    return spec.lowest if spec.levels <= 16 else -spec.limit, spec.limit


def _scale(block: Floats, spec: QuantSpec, importance: Floats | None) -> Floats:
    """Of a few that put each filter's peak near the end of the range, the one with the least error."""
    low, high = _bounds(spec)
    least, most = block.min(axis=0), block.max(axis=0)
    peaks = np.maximum(np.maximum(most, -least), np.float32(MIN_SCALE))
    if low < -high:
        peaks, end, ends = np.where(most > -least, peaks, -peaks), low, low * (0.84 + _CANDIDATES / 50)
    else:
        end, ends = high, high - _CANDIDATES / 2
    if importance is None:
        return np.asarray(peaks / end)
    unit, costs = block / peaks, []
    steps, errors = np.empty_like(unit), np.empty_like(unit)
    for candidate in ends:
        np.multiply(unit, candidate, out=steps)
        np.rint(steps, out=errors).clip(low, high, out=errors)
        errors -= steps
        costs.append(importance @ np.square(errors, out=errors) / candidate**2)
    return np.asarray(peaks / ends[np.argmin(costs, axis=0)])
