"""Round-to-nearest quantization of weights and embeddings, with their scales and bias correction."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.backends.encoding import Encoding
from quantkit.patterns.linear import Floats, per_row
from quantkit.quantizer.spec import MIN_SCALE, QuantSpec

_ROWS = 1024


@dataclass(frozen=True)
class IntegerWeights:
    """Output channels come first. `scale` has one entry for each, or is 0-d; `bias` is still real."""

    values: NDArray[Any]
    scale: Floats
    bias: Floats

    def integer_bias(self, x: Encoding) -> tuple[NDArray[np.int32], Floats]:
        """The bias in steps of the accumulator, and the size of those steps.

        An input that was given 16 bits after the weights were rounded may need 256 of them in one.
        """
        scale = np.asarray(x.scale * self.scale, np.float32)
        if x.is_wide and (np.abs(self.bias, dtype=np.float64) / scale).max() >= 2**31 - 1:
            scale = np.asarray(scale * np.float32(256))
        steps = np.rint(self.bias.astype(np.float64) / scale)
        return np.clip(steps, -(2**31), 2**31 - 1).astype(np.int32), scale


def weight_scale(
    weights: Floats, bias: Floats, spec: QuantSpec, x: Encoding, accumulator_limit: int
) -> Floats:
    """The finest scale that clips no weight and lets no input overflow the accumulator."""
    rows = weights.reshape(len(weights), -1)
    # Each byte of an input has a sum of its own.
    largest_sum = 255 * np.abs(rows).sum(axis=1, dtype=np.float64)
    largest_sum += np.abs(bias, dtype=np.float64) / float(x.scale)
    # Half of the limit is left for the errors of rounding and for the bias that corrects them.
    scale = np.maximum(spec.scale(rows).ravel(), largest_sum / (accumulator_limit / 2))
    scale = np.clip(scale, MIN_SCALE, np.finfo(np.float32).max)
    return np.asarray(scale.max() if spec.axis is None else scale, np.float32)


def round_to_nearest(weights: Floats, bias: Floats, spec: QuantSpec, scale: Floats) -> IntegerWeights:
    return IntegerWeights(spec.round(weights, per_row(scale, weights)), scale, bias)


def round_rows(values: Floats, spec: QuantSpec, least_scale: float) -> tuple[NDArray[Any], Floats]:
    """The integers, and a column of scales. It takes a few rows at a time, since a table may be huge."""
    rounded, scales = np.empty(values.shape, spec.storage), np.empty((len(values), 1), values.dtype)
    for rows in (slice(at, at + _ROWS) for at in range(0, len(values), _ROWS)):
        scales[rows] = np.maximum(spec.scale(values[rows]), least_scale)
        rounded[rows] = spec.round(values[rows], scales[rows])
    return rounded, scales


def correct_bias(
    rounded: IntegerWeights, weights: Floats, input_means: Floats, groups: int
) -> IntegerWeights:
    """Take the mean error that rounding adds to each output out of the bias."""
    errors = rounded.values * per_row(rounded.scale, weights) - weights
    by_channel = errors.reshape(groups, len(weights) // groups, weights.shape[1], -1).sum(axis=-1)
    drift = np.einsum("goc,gc->go", by_channel, input_means.reshape(groups, -1))
    return replace(rounded, bias=rounded.bias - drift.ravel())


@dataclass(frozen=True, eq=False)
class EmbeddingTable:
    name: str
    values: Floats
    spec: QuantSpec

    @cached_property
    def quantized(self) -> tuple[NDArray[Any], Floats]:
        """The integers, and a column of scales."""
        return round_rows(self.values, self.spec, float(np.finfo(np.float32).tiny))
