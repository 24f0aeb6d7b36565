"""A small trained CNN and some of Fashion-MNIST, for `quantkit demo`. See LICENSE beside this file."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MODEL = Path(__file__).with_name("model.onnx")


class Images(NamedTuple):
    """Ready for the model. `calibration` is from the training set; `labels` belong to `test`."""

    calibration: NDArray[np.float32]
    test: NDArray[np.float32]
    labels: NDArray[np.int64]


def load() -> Images:
    with np.load(MODEL.with_name("images.npz")) as stored:
        calibration, test = (stored[name].astype(np.float32) / 255 for name in ("calibration", "test"))
        return Images(calibration, test, stored["labels"].astype(np.int64))
