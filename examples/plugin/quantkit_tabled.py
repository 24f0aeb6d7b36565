"""A backend in one file: an 8-bit input has only 256 values, so look each result up in a table.

pip install ./examples/plugin
quantkit capability-report --backend tabled --verify
"""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

api_version = 1

matrix = """
summary: an example plug-in that computes by table
default_gap: only ops of one 8-bit input fit in a table
kernels:
  - id: tabled.dequantize
    op: dequantize
    dtypes: [uint8, int8]
    where:
      per_axis: {in: [false], reason: one table serves the whole tensor}
  - {id: tabled.requantize, op: requantize, dtypes: [uint8, int8]}
"""


def probe() -> list[str]:
    """The features that rows may name in `requires`. Raise to say that the backend cannot work here."""
    return []


def _steps(encoding: Any) -> np.ndarray:
    """Each byte's distance from the zero point."""
    stored = np.arange(256, dtype=np.uint8).view(encoding.dtype)
    return (stored.astype(np.int32) - encoding.zero_point).astype(np.float32)


def prepare_dequantize(op: Any) -> Callable[..., np.ndarray]:
    table = _steps(op.encoding) * op.encoding.scale
    return lambda inputs, done: np.asarray(table[inputs[0].view(np.uint8)])


def prepare_requantize(op: Any) -> Callable[..., None]:
    """This one finishes later, as a kernel on an accelerator would."""
    multiplier = np.float32(float(op.x.scale) / float(op.out.scale))
    table = np.clip(np.rint(_steps(op.x) * multiplier) + op.out.zero_point, *op.bounds).astype(op.out.dtype)

    def work(x: np.ndarray, done: Callable[..., None]) -> None:
        try:
            done(table[x.view(np.uint8)])
        except Exception as error:
            done(error=error)

    return lambda inputs, done: threading.Thread(target=work, args=(inputs[0], done)).start()


kernels = {"tabled.dequantize": prepare_dequantize, "tabled.requantize": prepare_requantize}
