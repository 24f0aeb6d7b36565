"""Quantizes one model with one tool, in a process of its own, and prints the time and the peak memory.

Every tool gets the same pictures one at a time, and the clock starts after its import.
"""

from __future__ import annotations

import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from speed_worker import peak_memory

Pictures = Any
Tool = Callable[[str, Pictures, str], None]


def quantkit(repeats: int = 1, **options: Any) -> Tool:
    from quantkit import quantize

    def run(source: str, pictures: Pictures, target: str) -> None:
        # Shifted copies stand in for more data. The generator can be read only once.
        batches = (np.roll(x[None], shift, -1) for shift in range(repeats) for x in pictures)
        quantize(source, batches, **options).save(target)

    return run


def onnxruntime(method: str) -> Tool:
    """As its documentation advises for x86: a scale for each channel, and uint8 activations."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        def __init__(self, pictures: Pictures) -> None:
            self.pictures = pictures
            self.set_range(0, len(pictures))

        def __len__(self) -> int:
            return len(self.pictures)

        def set_range(self, start_index: int, end_index: int) -> None:
            self.feeds: Iterator[Any] = ({"input": x[None]} for x in self.pictures[start_index:end_index])

        def get_next(self) -> Any:
            return next(self.feeds, None)

    def run(source: str, pictures: Pictures, target: str) -> None:
        # For a histogram it holds every activation of all the pictures that it is given at once.
        strides = {"CalibStridedMinMax": np.gcd(len(pictures), 25)} if method == "Percentile" else {}
        with tempfile.TemporaryDirectory() as folder:
            prepared = Path(folder, "prepared.onnx")
            quantization.quant_pre_process(source, prepared, skip_symbolic_shape=True)
            quantization.quantize_static(
                prepared,
                target,
                Reader(pictures),
                per_channel=True,
                activation_type=quantization.QuantType.QUInt8,
                calibrate_method=quantization.CalibrationMethod[method],
                extra_options=strides,
            )

    return run


def nncf() -> Tool:
    import openvino as ov
    from nncf import Dataset, quantize

    def run(source: str, pictures: Pictures, target: str) -> None:
        data = Dataset([x[None] for x in pictures])
        model = quantize(ov.Core().read_model(source), data, subset_size=len(pictures))
        ov.save_model(model, target, compress_to_fp16=False)

    return run


TOOLS: dict[str, Callable[[], Tool]] = {
    "normal": quantkit,
    "fast": partial(quantkit, effort="fast"),
    "tenfold": partial(quantkit, repeats=10),
    "for-ort": partial(quantkit, target="onnxruntime"),
    "ort-minmax": partial(onnxruntime, "MinMax"),
    "ort-percentile": partial(onnxruntime, "Percentile"),
    "nncf": nncf,
}


def main(tool: str, source: str, pictures: str, target: str) -> None:
    run, data = TOOLS[tool](), np.load(pictures)
    start = time.perf_counter()
    run(source, data, target)
    print(f"\n{json.dumps([time.perf_counter() - start, peak_memory()])}")


if __name__ == "__main__":
    main(*sys.argv[1:])
