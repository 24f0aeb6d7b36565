"""Rearranges the constants of a conv or fc for the kernels. Plain NumPy, run once for each layer."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantkit.backends.cuda.structs import Point
from quantkit.backends.operators import Conv, Weighted
from quantkit.backends.window import Window

STEP_BYTES = 64
COLUMN_MULTIPLE = 64
NARROW_TAP, WIDE_TAP = 4, 16


class Packed(NamedTuple):
    """The kernel sees `groups` groups of `group_inputs` channels each, padding included.

    A row of `taps` is a position (z, y, x) in the window and a first channel.
    `per_column` holds the bias and the multipliers, and then an activation's gain and shift.
    """

    weights: NDArray[np.int8]
    taps: NDArray[np.int64]
    per_column: list[NDArray[Any]]
    groups: int
    group_inputs: int
    tap_bytes: int


def pack_gemm(op: Weighted, window: Window, groups: int) -> Packed:
    """Weights as [steps][columns][64], where the depth runs over window positions and then channels."""
    weights, positions = _int8_terms(op, window)
    weights = pad_to_multiple(
        _merge_groups(weights.reshape(groups, -1, *weights.shape[1:])), axis=3, multiple=NARROW_TAP
    )
    groups, outputs, _, inputs = weights.shape
    tap_bytes = _tap_bytes(inputs)

    matrix = pad_to_multiple(
        pad_to_multiple(weights.reshape(groups, outputs, -1), 1, COLUMN_MULTIPLE), 2, STEP_BYTES
    )
    steps = matrix.shape[2] // STEP_BYTES
    channels = np.arange(0, inputs, tap_bytes)
    taps = np.column_stack([np.repeat(positions, len(channels), axis=0), np.tile(channels, len(positions))])
    # Surplus taps meet zero weights. The kernel looks one step ahead.
    taps = pad_to_multiple(taps, 0, (steps + 1) * STEP_BYTES // tap_bytes)

    per_column = [
        pad_to_multiple(values.reshape(groups, outputs), 1, COLUMN_MULTIPLE).ravel()
        for values in _epilogue(op, weights)
    ]
    by_step = matrix.reshape(-1, steps, STEP_BYTES).swapaxes(0, 1)
    return Packed(by_step, taps, per_column, groups, inputs, tap_bytes)


def pack_depthwise(op: Conv) -> Packed:
    """Weights as [steps][channels][4], with four taps to a step."""
    weights, positions = _int8_terms(op, op.window)
    matrix = pad_to_multiple(pad_to_multiple(weights[:, :, 0], 0, NARROW_TAP), 1, 4)
    taps = pad_to_multiple(pad_to_multiple(positions, 0, 4), 1, 4)
    per_column = [pad_to_multiple(values, 0, NARROW_TAP) for values in _epilogue(op, weights)]
    by_step = matrix.reshape(len(matrix), -1, 4).swapaxes(0, 1)
    return Packed(by_step, taps, per_column, 1, len(matrix), _tap_bytes(len(matrix)))


def _int8_terms(op: Weighted, window: Window) -> tuple[NDArray[np.int8], NDArray[np.int64]]:
    """Weights less their zero point as [outputs][positions][inputs], and each position's (z, y, x).

    The difference can need nine bits. Then the window is listed again with what int8 could not hold, which
    keeps weight zero points out of the kernels.
    """
    stored = op.weights.reshape(*op.weights.shape[:2], -1).swapaxes(1, 2)
    rest = stored.astype(np.int16) - op.w.zero_point.astype(np.int16)[:, None, None]
    terms: list[NDArray[np.int8]] = []
    while not terms or rest.any():
        terms.append(np.clip(rest, -128, 127).astype(np.int8))
        rest -= terms[-1]
    positions = np.array(list(itertools.product(*map(range, Point.of(window.kernel, 1)))))
    return np.concatenate(terms, axis=1), np.tile(positions, (len(terms), 1))


def _merge_groups(weights: NDArray[np.int8]) -> NDArray[np.int8]:
    """Joins narrow groups into block-diagonal ones that fill a tile, whose columns would otherwise idle."""
    groups, outputs, positions, inputs = weights.shape
    joined = max(n for n in range(1, max(1, COLUMN_MULTIPLE // outputs) + 1) if groups % n == 0)
    merged = np.zeros((groups // joined, joined, outputs, positions, joined, inputs), np.int8)
    for member in range(joined):
        merged[:, member, :, :, member] = weights[member::joined]
    return merged.reshape(groups // joined, joined * outputs, positions, joined * inputs)


def _epilogue(op: Weighted, weights: NDArray[np.int8]) -> list[NDArray[Any]]:
    # Kernels sum x * w, so the bias takes over the term of x's zero point.
    sums = weights.reshape(op.out_channels, -1).sum(axis=1, dtype=np.int64)
    bias = (op.bias - int(op.x.zero_point) * sums).astype(np.int32)
    gate = op.gate.in_steps_of(op.out) if op.gate else ()
    return [bias, op.multipliers, *(np.broadcast_to(values, op.out_channels) for values in gate)]


def _tap_bytes(channels: int) -> int:
    return NARROW_TAP if channels % WIDE_TAP else WIDE_TAP


def pad_to_multiple(array: NDArray[Any], axis: int, multiple: int) -> NDArray[Any]:
    widths = [(0, -size % multiple if index == axis else 0) for index, size in enumerate(array.shape)]
    return np.pad(array, widths)
