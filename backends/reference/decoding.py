"""The ops of weight-only layers and of decoders."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.backends import operators as ops
from quantkit.backends.operators.decoding import MAX_ANGLE
from quantkit.backends.reference.arithmetic import Floats, fma
from quantkit.backends.reference.float_ops import matrix_product, softmax

_SINE_TAYLOR = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(7, -1, -1))


def block_fc(op: ops.BlockFc, x: Floats) -> Floats:
    steps = np.float32(ops.ROW_STEPS)
    y = np.zeros(op.output_shape(x.shape), np.float32)
    for group in op.groups:
        values, block = x[..., group.start : group.stop], group.start // op.block_size
        largest = np.maximum(np.abs(values).max(axis=-1, keepdims=True), np.float32(ops.LEAST_MAGNITUDE))
        quantized = np.rint(np.fmax(values * (steps / largest), -steps))
        weights = op.weights[group.start : group.stop].astype(np.float32)
        if op.zero_points is not None:
            weights -= op.zero_points[block].astype(np.float32)
        # These sums are whole and below 2^24, so they are exact in any order.
        y = fma(quantized @ weights, largest / steps * op.scales[block], y)
    return y


def sinusoid(op: ops.Sinusoid, x: Floats) -> Floats:
    """The cosine is the sine a quarter of a turn on."""
    angles, lead = x.astype(np.float64), 0.5 if op.function == "cos" else 0.0
    half_turns = np.rint(angles / math.pi + lead)
    rest = angles - (half_turns - lead) * math.pi
    sines = np.polyval(_SINE_TAYLOR, rest * rest) * np.where(half_turns % 2, -rest, rest)
    return np.where(np.abs(x) <= MAX_ANGLE, sines, np.nan).astype(np.float32)


def _heads(x: Floats, heads: int) -> Floats:
    """As (batch, heads, tokens, size)."""
    return x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def _side_by_side(x: Floats) -> Floats:
    return x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1)


def rotary(op: ops.Rotary, x: Floats, cosines: Floats, sines: Floats) -> Floats:
    y, pairs = _heads(x, op.heads).copy(), cosines.shape[-1]
    turned, cosines, sines = y[..., : 2 * pairs], cosines[:, None], sines[:, None]
    a, b = (turned[..., ::2], turned[..., 1::2]) if op.interleaved else np.split(turned, 2, axis=-1)
    a[...], b[...] = a * cosines - b * sines, a * sines + b * cosines
    return _side_by_side(y)


def cache_append(op: ops.CacheAppend, cache: Floats, new: Floats) -> Floats:
    return np.concatenate([cache, _heads(new, op.heads)], axis=2)


def causal_attention(op: ops.CausalAttention, *inputs: NDArray[Any]) -> Floats:
    queries = _heads(inputs[0], op.heads)
    keys, values = (_heads(x, op.kv_heads) for x in inputs[1:3])
    if op.cached:
        keys, values = np.concatenate([inputs[3], keys], axis=2), np.concatenate([inputs[4], values], axis=2)
    batch, _, tokens, size = queries.shape
    mask = inputs[-1] if op.masked else np.ones((batch, keys.shape[2]), bool)
    y = np.zeros(queries.shape, np.float32)
    for sample, token in np.ndindex(batch, tokens):
        (seen,) = np.nonzero(mask[sample, : keys.shape[2] - tokens + token + 1])
        if seen.size:
            query = queries[sample, :, token].reshape(op.kv_heads, -1, size)
            scores = matrix_product(query, keys[sample][:, seen].swapaxes(1, 2)) * np.float32(op.scale)
            shares = softmax(ops.Softmax(), scores)
            y[sample, :, token] = matrix_product(shares, values[sample][:, seen]).reshape(op.heads, size)
    return _side_by_side(y)
