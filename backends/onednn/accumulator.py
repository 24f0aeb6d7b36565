"""Keeps the accumulator exact, although oneDNN converts it to float32 before it adds the bias.

The rule is float32(dot + bias), rounded once. oneDNN computes float32(dot) + float32(bias), which is
the same as long as both conversions are exact. Where one may not be, the sum is kept in two float32
parts: a coarse one that is a multiple of `COARSE`, and a fine one within 2^24. Both are exact, so
adding them at the end is the one rounding. An int32 output allows none, so its parts are
added as integers.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantkit.backends.encoding import INTEGER_RANGES
from quantkit.backends.onednn.epilogue import held_zero
from quantkit.backends.operators import Weighted

COARSE = 4096

_MAX_INPUT = 255
_MAX_DOT = 2**24 - COARSE  # Leaves room for the fine part that is carried in.


class Terms(NamedTuple):
    """accumulator = the sum of the held input's dot products with each of `weights`, + fine + coarse."""

    weights: list[NDArray[np.int8]]
    fine: NDArray[np.int64]
    coarse: NDArray[np.int64] | None


def exact_terms(op: Weighted) -> Terms:
    rows = op.weights.reshape(op.out_channels, -1)
    wide = np.int32 if rows.shape[1] < 1 << 23 else np.int64
    total = rows.sum(axis=1, dtype=wide).astype(np.int64)
    positive = np.maximum(rows, 0).sum(axis=1, dtype=wide).astype(np.int64)
    largest_dot = _MAX_INPUT * np.maximum(positive, positive - total)
    bias = op.bias - held_zero(op.x) * total

    # A dot product that is too large to be exact does no harm if the output saturates either way.
    harmless = (np.abs(bias) + _unsaturated_range(op) <= _MAX_DOT) & (largest_dot < 2**31)
    weights = [op.weights] if ((largest_dot <= _MAX_DOT) | harmless).all() else _split(op.weights)
    may_round = op.out_dtype != "int32" or op.accumulator_bound <= 2**24
    if len(weights) == 1 and may_round and (bias.astype(np.float32) == bias).all():
        return Terms(weights, bias, None)
    fine = bias % COARSE
    return Terms(weights, fine, bias - fine)


def _unsaturated_range(op: Weighted) -> NDArray[np.float64]:
    """For each channel, a magnitude of the accumulator beyond which the output is sure to saturate."""
    if op.out_dtype not in INTEGER_RANGES or op.gate or (op.residual and op.residual.is_float):
        return np.full(op.out_channels, np.inf)
    residual = abs(op.residual.multiplier_to(op.out)) if op.residual else 0
    with np.errstate(divide="ignore"):
        return 257 * (1 + residual) / np.abs(op.multipliers.astype(np.float64))


def _split(weights: NDArray[np.int8]) -> list[NDArray[np.int8]]:
    """Arrays that add up to `weights`, each so sparse that its dot products are exact."""
    magnitudes = np.abs(weights.reshape(len(weights), -1).astype(np.int16))
    share = _MAX_DOT // _MAX_INPUT - 128
    part = (magnitudes.cumsum(axis=1, dtype=np.int64) // share).reshape(weights.shape)
    return [np.where(part == index, weights, np.int8(0)) for index in range(part.max() + 1)]
