"""What the matrix's samples cannot know of: this backend's tiles, alignments and limits."""

import math
from dataclasses import replace

import numpy as np
import pytest

import quantkit as qk
from quantkit.backends import operators as ops
from quantkit.backends.cuda.backend import KERNELS
from quantkit.backends.encoding import FLOAT, Encoding
from quantkit.backends.interface import Call, Segment
from quantkit.backends.samples.proof import fault
from quantkit.backends.samples.sampler import Case, Sampler, window
from quantkit.backends.window import Window

ROWS = {row.id: row for row in qk.capabilities().tables.kernels}
GEMMS = ["cuda.conv.mma", "cuda.conv.dp4a"]


@pytest.fixture(params=["uint8", "int8"])
def sample(request):
    return Sampler(request.param, seed=1)


@pytest.fixture
def check(cuda, monkeypatch):
    """Holds a kernel to the reference, and returns the entries that it has launched so far."""
    launched, launch = set(), cuda.device.launch
    monkeypatch.setattr(
        cuda.device, "launch", lambda entry, *rest: (launched.add(entry), launch(entry, *rest))
    )
    monkeypatch.setattr(cuda.device, "multiprocessors", 2)  # So that small cases take the large tile.

    def run(kernel, case):
        if obstacle := qk.capabilities().obstacle(ROWS[kernel]):
            pytest.skip(obstacle)
        assert fault(cuda, kernel, case) is None
        return launched

    return run


def conv_case(sample, shape, outputs, geometry, groups=1, **changes):
    weights = np.array(sample.tensor((outputs, shape[1] // groups, *geometry.kernel), "int8"))
    fields = {
        "x": sample.encoding(),
        "weights": weights,
        "w": Encoding.of("int8", sample.rng.uniform(0.005, 0.015, outputs), axis=0),
        "bias": sample.rng.integers(-5000, 5000, outputs).astype(np.int32),
        "out": sample.encoding(0.07 * math.sqrt(weights[0].size)),
    }
    op = ops.Conv(window=geometry, groups=groups, **fields | changes)
    residual = [sample.tensor(op.output_shape(shape))] if op.residual else []
    return Case(f"{shape} to {outputs} in {groups} groups", op, (sample.tensor(shape), *residual))


def entries_for(kernel, sample):
    return {entry for entry in KERNELS[kernel].entries if f"_{sample.dtype}_" in entry.name}


@pytest.mark.parametrize("kernel", GEMMS)
def test_every_tile_at_its_edges(check, sample, kernel):
    for pixels in (63, 64, 65, 127, 128, 129, 256):
        for inputs, outputs in ((16, 64), (48, 127), (64, 128), (20, 129), (80, 256)):
            case = conv_case(
                sample, (1, inputs, pixels), outputs, window((3,), pad=1), residual=sample.encoding()
            )
            launched = check(kernel, case)
    check(kernel, conv_case(sample, (2, 64, 9, 9), 256, window((3, 3), pad=1), groups=2, out=FLOAT))
    assert launched >= entries_for(kernel, sample)


@pytest.mark.parametrize("kernel", GEMMS)
def test_depths_round_the_pipeline(check, sample, kernel):
    for depth in (60, 64, 68, 128, 144, 192, 208, 256, 272):
        check(kernel, conv_case(sample, (1, depth, 130), 128, window((1,))))


@pytest.mark.parametrize("kernel", GEMMS)
def test_groups_of_every_width(check, sample, kernel):
    for groups, inputs, outputs in ((32, 4, 4), (67, 1, 2), (6, 3, 21), (3, 5, 70), (12, 2, 9), (2, 16, 33)):
        check(
            kernel,
            conv_case(sample, (2, groups * inputs, 4, 5), groups * outputs, window((2, 3), pad=1), groups),
        )


def test_depthwise_variants(check, sample):
    for channels in (16, 20, 30, 32):
        case = conv_case(sample, (3, channels, 7, 9), channels, window((3, 3), pad=1), channels)
        launched = check("cuda.conv.depthwise", case)
    assert launched >= entries_for("cuda.conv.depthwise", sample)


@pytest.mark.parametrize("kernel", [*GEMMS, "cuda.conv.depthwise"])
def test_weights_255_from_their_zero_point(check, sample, kernel):
    weights = np.tile(np.array([0, 255, 128, 1], np.uint8), (8, 1, 1))
    w = Encoding.of("uint8", np.full(8, 0.01), [0, 255] * 4, axis=0)
    check(kernel, conv_case(sample, (2, 8, 11), 8, window((4,), pad=2), 8, weights=weights, w=w, out=FLOAT))


def test_the_raw_sum_may_wrap_round(check):
    # The accumulator fits int32, but the kernel's sum of x * w, before the zero point comes off, does not.
    depth, x = 80_000, Encoding.of("uint8", 1, 128)
    fields = {"weights": np.full((1, depth), 127, np.int8), "w": Encoding.of("int8", [1], axis=0)}
    op = ops.Fc(x=x, bias=np.array([-840_000_000], np.int32), out=FLOAT, **fields)
    assert op.accumulator_bound < 1 << 31 < depth * 255 * 127
    for kernel in ("cuda.fc.dp4a", "cuda.fc.mma"):
        check(kernel, Case("wrap", op, (np.full((1, depth), 255, np.uint8),)))


@pytest.mark.parametrize("kernel", ["cuda.max_pool", "cuda.avg_pool"])
def test_large_windows_with_padding(check, sample, kernel):
    for geometry in (window((7, 6), 3, 2, (1, 2), ceil_mode=True), window((6, 6), pad=2)):
        average = ops.AvgPool(x=sample.encoding(), out=FLOAT, window=geometry, count_pads=True)
        op = average if kernel == "cuda.avg_pool" else ops.MaxPool(element=sample.dtype, window=geometry)
        launched = check(kernel, Case(str(geometry), op, (sample.tensor((2, 37, 11, 13)),)))
    assert launched >= set(KERNELS[kernel].entries)


def test_a_global_sum_past_int32(cuda):
    op = ops.AvgPool(x=Encoding.of("uint8", 1), out=FLOAT, window=Window.covering(1))
    pixels = 1 << 24
    x = cuda.to_device(np.full((1, 1, pixels), 255, np.uint8))
    assert run_alone(cuda, "cuda.avg_pool", op, [x]).item() == 255


def test_more_axes_than_a_kernel_walks(check, sample):
    op = ops.Add(x=sample.encoding(), y=sample.encoding(), out=sample.encoding(0.09))
    check("cuda.add", Case("rank 8", op, (sample.tensor((2, 1) * 4), sample.tensor((1, 3) * 4))))


def test_subnormal_numbers_are_not_flushed(check, sample):
    tiny, x = sample.exact(1e-41, 100), sample.tensor((50,))
    real = Case("dequantize", ops.Dequantize(encoding=tiny), (x,))
    check("cuda.dequantize", real)
    check("cuda.quantize", Case("quantize", ops.Quantize(encoding=tiny), (real.expected,)))
    check(
        "cuda.compare", Case("compare", ops.Compare(encoding=tiny, relation="less"), (x, np.zeros((), "f4")))
    )


def run_alone(cuda, kernel, op, inputs):
    names = tuple(f"x{index}" for index in range(len(inputs)))
    (out,) = cuda.compile(Segment((Call(op, kernel, names, "y", "node"),), names, ("y",)), 1)(inputs)
    return cuda.to_host(out)


def _shifted(cuda, x):
    """Dense and channels-last, but one element past an aligned address."""
    moved = np.moveaxis(x, 1, -1)
    flat = cuda.to_device(np.concatenate([np.zeros(1, x.dtype), moved.ravel()]))
    return flat[1:].reshape(moved.shape).transpose(0, 3, 1, 2)


def _reversed(cuda, x):
    return cuda.to_device(x[:, ::-1, :, ::-1].copy())[:, ::-1, :, ::-1]


def _gapped(cuda, x):
    return cuda.to_device(np.repeat(x, 2, axis=2))[:, :, ::2]


@pytest.mark.parametrize("view", [_shifted, _reversed, _gapped])
def test_inputs_that_are_views_of_device_arrays(cuda, sample, view):
    shape, same = (2, 16, 5, 6), window((3, 3), pad=1)
    x = sample.tensor(shape)
    add = ops.Add(x=sample.encoding(), y=sample.encoding(), out=sample.encoding(0.09))
    real = Case("real", ops.Dequantize(encoding=add.x), (x,))
    cases = {
        "cuda.conv.dp4a": conv_case(sample, shape, 16, same, residual=sample.encoding()),
        "cuda.conv.depthwise": conv_case(sample, shape, 16, same, 16),
        "cuda.max_pool": Case("pool", ops.MaxPool(element=sample.dtype, window=same), (x,)),
        "cuda.add": Case("add", add, (x, sample.tensor(shape))),
        "cuda.quantize": replace(real, op=ops.Quantize(encoding=add.y), inputs=(real.expected,)),
    }
    for kernel, case in cases.items():
        actual = run_alone(cuda, kernel, case.op, [view(cuda, array) for array in case.inputs])
        np.testing.assert_array_equal(actual, case.expected, err_msg=kernel)
