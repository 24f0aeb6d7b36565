"""Times the CUDA backend's convolutions against PyTorch fp16 and cuBLAS int8. Needs a GPU and torch.

quantkit and PyTorch do the whole layer, with bias and ReLU, on channels-last data already on the card.
cuBLAS does only the equivalent int8 matrix product into int32: it gathers no windows and requantizes nothing.
Each sample is a burst of calls and one wait, so that the time is the card's rather than that of a round trip.
"""

from __future__ import annotations

import argparse
import math
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import quantkit as qk
from quantkit.backends.encoding import Encoding
from quantkit.backends.interface import Call, Segment
from quantkit.backends.operators import Conv
from quantkit.backends.reference.kernels import evaluate
from quantkit.backends.window import Window

BURST = 20
Burst = Callable[[], object]


class Layer(NamedTuple):
    name: str
    inputs: int
    outputs: int
    size: int
    kernel: int
    stride: int = 1
    groups: int = 1


LAYERS = (
    Layer("7x7 stem", 3, 64, 224, 7, stride=2),
    Layer("3x3, 64 at 56", 64, 64, 56, 3),
    Layer("3x3, 128 at 28", 128, 128, 28, 3),
    Layer("3x3, 256 at 14", 256, 256, 14, 3),
    Layer("3x3, 512 at 7", 512, 512, 7, 3),
    Layer("1x1, 64 to 256 at 56", 64, 256, 56, 1),
    Layer("1x1, 1024 to 256 at 14", 1024, 256, 14, 1),
    Layer("depthwise 3x3, 144 at 56", 144, 144, 56, 3, groups=144),
    Layer("depthwise 5x5, 672 at 14", 672, 672, 14, 5, groups=672),
)


def random_conv(layer: Layer, batch: int) -> tuple[Conv, Any]:
    rng, pad = np.random.default_rng(0), layer.kernel // 2
    shape = (layer.outputs, layer.inputs // layer.groups, layer.kernel, layer.kernel)
    op = Conv(
        x=Encoding.of("uint8", 0.05, 128),
        weights=rng.integers(-127, 128, shape, np.int8),
        w=Encoding.of("int8", np.full(layer.outputs, 0.01), axis=0),
        bias=rng.integers(-5000, 5000, layer.outputs, np.int32),
        out=Encoding.of("uint8", 0.03 * math.sqrt(math.prod(shape[1:]))),
        clip=(0, math.inf),
        window=Window((layer.kernel,) * 2, (layer.stride,) * 2, (1, 1), ((pad, pad),) * 2),
        groups=layer.groups,
    )
    x = rng.integers(0, 256, (batch, layer.size, layer.size, layer.inputs), np.uint8)
    return op, x.transpose(0, 3, 1, 2)


def quantkit_burst(op: Conv, x: Any, burst: int = BURST) -> Burst:
    matrix = qk.capabilities()
    backend = matrix.backend("cuda")
    row = next(r for r in matrix.matching("conv", "cuda", op.dtype, op.facts()) if not matrix.obstacle(r))
    calls = tuple(Call(op, row.id, ("x",), f"y{index}", "") for index in range(burst))
    program = backend.compile(Segment(calls, ("x",), (calls[-1].output,)), threads=1)
    inputs = [backend.to_device(x)]
    np.testing.assert_array_equal(backend.to_host(program(inputs)[0])[-1:], evaluate(op, x[-1:]))
    return lambda: program(inputs)


def torch_burst(op: Conv, x: Any) -> Burst:
    import torch

    torch.backends.cudnn.benchmark = True
    image, weights = (
        torch.randn(shape, device="cuda").half().contiguous(memory_format=torch.channels_last)
        for shape in (x.shape, op.weights.shape)
    )
    bias = torch.randn(op.out_channels, device="cuda").half()
    stride, pad = op.window.strides, op.window.pads[0]

    def burst() -> None:
        for _ in range(BURST):
            torch.nn.functional.conv2d(image, weights, bias, stride, pad, groups=op.groups).relu_()
        torch.cuda.synchronize()

    return burst


def cublas_burst(op: Conv, x: Any) -> Burst:
    import cupy
    from cupy_backends.cuda.libs import cublas

    batch, columns, *size = op.output_shape(x.shape)
    rows, depth = batch * math.prod(size), -(-op.weights[0].size // 16) * 16
    rng = np.random.default_rng(0)
    a, b = (cupy.asarray(rng.integers(-127, 128, (count, depth), np.int8)) for count in (columns, rows))
    c = cupy.empty((rows, columns), np.int32)
    one, zero = np.ones(1, np.int32), np.zeros(1, np.int32)
    handle, int8, int32 = cupy.cuda.device.get_cublas_handle(), cupy.cuda.runtime.CUDA_R_8I, 10  # CUDA_R_32I

    def burst() -> None:
        for _ in range(BURST):
            cublas.gemmEx(
                handle, cublas.CUBLAS_OP_T, cublas.CUBLAS_OP_N, columns, rows, depth,
                one.ctypes.data, a.data.ptr, int8, depth, b.data.ptr, int8, depth,
                zero.ctypes.data, c.data.ptr, int32, columns,
                cublas.CUBLAS_COMPUTE_32I, cublas.CUBLAS_GEMM_DEFAULT,
            )  # fmt: skip
        cupy.cuda.get_current_stream().synchronize()

    return burst


def microseconds(bursts: list[Burst], rounds: int) -> list[float]:
    """The median for one call of each. They take turns, so that a drifting clock treats all alike."""
    samples: list[list[float]] = [[] for _ in bursts]
    for _ in range(1 + rounds):
        for burst, times in zip(bursts, samples, strict=True):
            start = time.perf_counter()
            burst()
            times.append(time.perf_counter() - start)
    return [statistics.median(times[1:]) / BURST * 1e6 for times in samples]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    print("| Layer | Batch | quantkit, µs | PyTorch fp16 / quantkit | cuBLAS int8 / quantkit |")
    print("|---|--:|--:|--:|--:|")
    for batch in options.batches:
        for layer in LAYERS:
            op, x = random_conv(layer, batch)
            makers = [quantkit_burst, torch_burst, *([cublas_burst] if layer.groups == 1 else [])]
            ours, *peers = microseconds([make(op, x) for make in makers], options.rounds)
            fp16, int8, *_ = *(f"{peer / ours:.2f}" for peer in peers), "-"
            print(f"| {layer.name} | {batch} | {ours:.1f} | {fp16} | {int8} |", flush=True)


if __name__ == "__main__":
    main()
