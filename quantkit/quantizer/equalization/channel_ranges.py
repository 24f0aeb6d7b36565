"""Chooses each channel's range: the magnitude that smoothing brings to the end of the tensor's range."""

from __future__ import annotations

import numpy as np

from quantkit.patterns.linear import Floats

# On new data, a channel that has seldom fired reaches what its fellows do. So this share get one range.
_ALIKE = 0.9
_FLOORS = 8


def least_ranges(peaks: Floats) -> Floats:
    """None is under a thousandth of the largest, so that dead channels have some too."""
    floor = max(float(np.quantile(peaks, _ALIKE)), float(peaks.max()) / 1024) or 1
    return np.maximum(peaks, floor)


def balanced_ranges(peaks: Floats, variances: Floats, weights: Floats, copies: Floats | int = 1) -> Floats:
    """Those that add the least noise to the product with `weights`, of the input's and their own together.

    Scaling a channel down makes its weights larger, and with them the step of each output's weights.
    """
    least, sizes = least_ranges(peaks), np.abs(weights)
    norms, outlying = np.square(sizes, dtype=np.float64).sum(axis=0), least > least.min()
    sizes = sizes / np.asarray(copies, np.float32)
    usual = sizes.max(axis=1, where=~outlying, initial=0)
    sizes = sizes[:, outlying]

    def noise(floor: float) -> float:
        ranges = np.maximum(least, floor)
        steps = np.maximum(usual * floor, (sizes * ranges[outlying]).max(axis=1, initial=0))
        return float(norms @ ranges**2 + np.square(steps).sum() * (copies * variances / ranges**2).sum())

    floors: list[float] = np.geomspace(least.min(), least.max(), _FLOORS).tolist()
    return np.maximum(least, min(floors, key=noise))
