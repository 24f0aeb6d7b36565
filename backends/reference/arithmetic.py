"""The float32 steps between an exact accumulator and a stored value."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.backends.encoding import NO_CLIP, Clip, Encoding

Floats = NDArray[np.float32]


def centered(x: NDArray[Any], encoding: Encoding) -> Floats:
    """float32(x - zero_point), which is exact."""
    _, zero_point = encoding.broadcast(x.ndim)
    return np.asarray(x.astype(np.int32) - zero_point, np.float32)


def fma(a: Floats, b: Floats | float, c: Floats) -> Floats:
    """a * b + c with one rounding, which NumPy lacks.

    The product is exact in float64 but the sum is not, and rounding it twice is wrong when the first
    rounding lands on a float32 tie. Moving an inexact sum to its odd neighbour rules that out.
    """
    product, addend = a.astype(np.float64) * np.float32(b), c.astype(np.float64)
    total = np.asarray(product + addend)
    absorbed = total - product
    error = (product - (total - absorbed)) + (addend - absorbed)
    inexact_and_even = (np.abs(error) > 0) & (total.view(np.int64) & 1 == 0)
    odd = np.nextafter(total, np.copysign(np.inf, error))
    return np.where(inexact_and_even, odd, total).astype(np.float32)


def store(v: Floats, out: Encoding, clip: Clip = NO_CLIP) -> NDArray[Any]:
    """Round half to even, add the zero point, and saturate, which turns NaN into the lowest value."""
    if out.is_float and clip == NO_CLIP:
        return v
    low, high = out.bounds(clip)
    stored = v if out.is_float else np.rint(v).astype(np.float64) + out.broadcast(v.ndim)[1]
    return np.asarray(np.fmin(np.fmax(stored, low), high)).astype(out.dtype)
