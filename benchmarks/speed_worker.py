"""One runtime in a process of its own, for speed.py: idle threads of one would slow the next.

It imports only the runtime that it is asked for, so its memory is that runtime's alone.
"""

from __future__ import annotations

import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1")

Feeds = dict[str, Any]
Loader = Callable[[str, Feeds, int], Callable[[], Any]]
"""From a model's path, its inputs and the number of threads to a function that runs it once."""


def quantkit(backend: str) -> Loader:
    from quantkit import Session

    def load(path: str, feeds: Feeds, threads: int) -> Callable[[], Any]:
        return partial(Session(path, backend=backend, fallback="ignore", threads=threads).run, feeds)

    return load


def spin(arguments: str) -> Loader:
    """No model, only dot products: the peak, timed like any runtime."""
    from quantkit.backends.native import _core

    isa, rounds = arguments.split(":")
    return lambda path, feeds, threads: partial(_core.spin, isa, int(rounds))


def onnxruntime(_: str) -> Loader:
    import onnxruntime as ort

    def load(path: str, feeds: Feeds, threads: int) -> Callable[[], Any]:
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        return partial(ort.InferenceSession(path, options, ["CPUExecutionProvider"]).run, None, feeds)

    return load


def openvino(mode: str) -> Loader:
    import openvino as ov

    def compiled(path: str, feeds: Feeds, threads: int, streams: int) -> Any:
        core = ov.Core()
        model = core.read_model(path)
        model.reshape({name: list(x.shape) for name, x in feeds.items()})
        options = {
            "INFERENCE_NUM_THREADS": threads,
            "NUM_STREAMS": streams,
            "INFERENCE_PRECISION_HINT": "f32",
        }
        return core.compile_model(model, "CPU", options)

    def load(path: str, feeds: Feeds, threads: int) -> Callable[[], Any]:
        request = compiled(path, feeds, threads, streams=1).create_infer_request()
        return partial(request.infer, feeds, share_inputs=True, share_outputs=True)

    def load_streams(path: str, feeds: Feeds, threads: int) -> Callable[[], Any]:
        """Its way to throughput: each thread takes whole samples."""
        samples = one_by_one(feeds)
        queue = ov.AsyncInferQueue(compiled(path, samples[0], threads, streams=threads), len(samples))

        def run() -> Any:
            for sample in samples:
                queue.start_async(sample, share_inputs=True)
            queue.wait_all()
            return [request.get_output_tensor().data for request in queue]

        return run

    return load_streams if mode == "streams" else load


def one_by_one(feeds: Feeds) -> list[Feeds]:
    rows = zip(*feeds.values(), strict=True)
    return [{name: x[None] for name, x in zip(feeds, row, strict=True)} for row in rows]


def peak_memory() -> int:
    """In bytes. getrusage would count the parent's memory at the time of the fork."""
    status = Path("/proc/self/status")
    lines = status.read_text().splitlines() if status.exists() else []
    return next((int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM")), 0)


def serve(runtime: str, path: str, inputs: str, threads: str) -> None:
    """Reports on loading, and then answers each line of seconds with the median time of that many."""
    name, _, mode = runtime.partition(":")
    load = {each.__name__: each for each in (quantkit, onnxruntime, openvino, spin)}[name](mode)
    feeds = dict(np.load(inputs))
    start = time.perf_counter()
    run = load(path, feeds, int(threads))
    run()
    print(json.dumps([time.perf_counter() - start, peak_memory()]), flush=True)
    for line in sys.stdin:
        run()
        end, times = time.perf_counter() + float(line), []
        while not times or time.perf_counter() < end:
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        print(json.dumps(statistics.median(times)), flush=True)


def quantize_with_onnxruntime(source: str, samples: Feeds, target: str, kind: str) -> None:
    """As its documentation advises for x86: static with uint8 activations, or dynamic for a transformer."""
    import onnx
    from onnxruntime import quantization
    from onnxruntime.transformers.optimizer import optimize_model

    class Reader(quantization.CalibrationDataReader):
        get_next = partial(next, iter(one_by_one(samples)), None)

    with tempfile.TemporaryDirectory() as folder:
        prepared = str(Path(folder, "prepared.onnx"))
        if kind == "transformer":
            optimize_model(source, "bert", opt_level=0).save_model_to_file(prepared)
            options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
            quantization.quantize_dynamic(prepared, target, extra_options=options)
        else:
            quantization.quant_pre_process(source, prepared, skip_symbolic_shape=True)
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(
                prepared, target, Reader(), per_channel=True, activation_type=unsigned
            )


def quantize_with_nncf(source: str, samples: Feeds, target: str, kind: str) -> None:
    import nncf
    import openvino as ov

    each, model_type = one_by_one(samples), nncf.ModelType.TRANSFORMER if kind == "transformer" else None
    model = ov.Core().read_model(source)
    model = nncf.quantize(model, nncf.Dataset(each), subset_size=len(each), model_type=model_type)
    ov.save_model(model, target, compress_to_fp16=False)


def quantize_with_quantkit(source: str, samples: Feeds, target: str, kind: str) -> None:
    from quantkit import quantize

    quantize(source, one_by_one(samples)).save(target)


def main(command: str, *arguments: str) -> None:
    if command == "serve":
        serve(*arguments)
        return
    source, samples, target, kind = arguments
    tools = (quantize_with_onnxruntime, quantize_with_nncf, quantize_with_quantkit)
    {tool.__name__: tool for tool in tools}[command](source, dict(np.load(samples)), target, kind)


if __name__ == "__main__":
    main(*sys.argv[1:])
