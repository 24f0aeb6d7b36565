"""How far a quantized model's outputs are from the float model's."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from quantkit.data.feeds import Feed


def output_errors(expected: Iterable[Feed], actual: Iterable[Feed]) -> dict[str, float]:
    """Each output's error relative to its size: ||actual - expected|| / ||expected|| over all batches.

    For an output of integers, such as class indices, it is the root of the share of them that differ.
    """
    noise: dict[str, Any] = Counter()
    signal: dict[str, Any] = Counter()
    for got, wanted in zip(actual, expected, strict=False):
        for name, value in wanted.items():
            if isinstance(value, np.ndarray):
                energies = _energies(value, got[name])
                noise[name] += energies[0]
                signal[name] += energies[1]
    return {
        name: math.sqrt(noise[name] / signal[name]) if signal[name] else min(noise[name], 1.0)
        for name in noise
    }


def _energies(expected: np.ndarray[Any], actual: np.ndarray[Any]) -> tuple[float, float]:
    if expected.dtype.kind != "f":
        differing = np.sum(expected != actual) if expected.shape == actual.shape else expected.size
        return float(differing), float(expected.size)
    finite = np.isfinite(expected)
    wanted = expected[finite].astype(np.float64)
    # A result of another shape, such as a different number of boxes, counts as wholly wrong.
    got = actual[finite] if expected.shape == actual.shape else np.zeros_like(wanted)
    error = np.where(np.isfinite(got), got, 0) - wanted
    return float(np.square(error).sum()), float(np.square(wanted).sum())
