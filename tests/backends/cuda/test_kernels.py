"""What the matrix's samples cannot know of: this backend's tiles, alignments and limits."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest

import quantkit as qk
from quantkit.backends import operators as ops
from quantkit.backends.activation import Activation
from quantkit.backends.cuda import tiling
from quantkit.backends.cuda.registry import KERNELS
from quantkit.backends.cuda.structs import Divisor
from quantkit.backends.encoding import FLOAT, Encoding
from quantkit.backends.interface import Call, Segment
from quantkit.backends.reference.kernels import evaluate
from quantkit.backends.samples.proof import fault
from quantkit.backends.samples.sampler import Case, Sampler, window
from quantkit.backends.window import Window

ROWS = {row.id: row for row in qk.capabilities().tables.kernels}
GEMMS = ["cuda.conv.mma", "cuda.conv.dp4a"]
TILES = [
    *(("cuda.conv.mma", tile) for tile in (tiling.LARGE, tiling.TALL, tiling.SMALL)),
    ("cuda.conv.dp4a", tiling.SMALL),
]
every_tile = pytest.mark.parametrize(("kernel", "tile"), TILES, ids=str)
MATMULS = ["cuda.matmul.mma", "cuda.matmul.dp4a", "cuda.matmul.float"]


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

    def run(kernel, case):
        if obstacle := qk.capabilities().obstacle(ROWS[kernel]):
            pytest.skip(obstacle)
        assert fault(cuda, kernel, case) is None
        return launched

    return run


def conv_case(sample, shape, outputs, geometry, groups=1, kind=ops.Conv, **changes):
    weights = np.array(sample.tensor((outputs, shape[1] // groups, *geometry.kernel), "int8"))
    fields = {
        "x": sample.encoding(),
        "weights": weights,
        "w": Encoding.of("int8", sample.rng.uniform(0.005, 0.015, outputs), axis=0),
        "bias": sample.rng.integers(-5000, 5000, outputs).astype(np.int32),
        "out": sample.encoding(0.07 * math.sqrt(weights[0].size)),
    }
    op = kind(window=geometry, groups=groups, **fields | changes)
    residual = [sample.tensor(op.output_shape(shape))] if op.residual else []
    return Case(f"{shape} to {outputs} in {groups} groups", op, (sample.tensor(shape), *residual))


def entries_for(kernel, sample):
    return {entry for entry in KERNELS[kernel].entries if f"_{sample.dtype}_" in entry.name}


def force(monkeypatch, tile, parts=1):
    """Takes this tile wherever it fits, and splits every depth."""

    def choose(tiles, rows, columns, steps, multiprocessors):
        return tiling.Choice.of(tile if tile in tiles else tiles[-1], rows, columns, steps, parts)

    monkeypatch.setattr(tiling, "choose", choose)


@every_tile
def test_every_tile_at_its_edges(check, sample, kernel, tile, monkeypatch):
    force(monkeypatch, tile)
    edges = (
        (63, 16, 64),
        (64, 20, 129),
        (65, 48, 127),
        (127, 80, 256),
        (128, 16, 256),
        (129, 64, 128),
        (70, 32, 112),
    )
    for pixels, inputs, outputs in edges:
        case = conv_case(
            sample, (1, inputs, pixels), outputs, window((3,), pad=1), residual=sample.encoding()
        )
        launched = check(kernel, case)
    gate = Activation.of("gelu", *sample.rng.uniform(-2, 2, (2, 256)))
    check(kernel, conv_case(sample, (1, 128, 9, 7), 128, window((1, 1), 2), residual=sample.encoding()))
    check(kernel, conv_case(sample, (1, 128, 130), 256, window((1,)), groups=2, gate=gate))
    check(kernel, conv_case(sample, (2, 64, 9, 9), 256, window((3, 3), pad=1), groups=2, out=FLOAT))
    assert launched >= {e for e in entries_for(kernel, sample) if f"_{tile.rows}x{tile.columns}_" in e.name}


@every_tile
def test_depths_round_the_pipeline(check, sample, kernel, tile, monkeypatch):
    force(monkeypatch, tile)
    for depth in (60, 68, 144, 208, 272, 528, *range(64, 832, 64)):
        for residual in (None, sample.encoding()):
            check(kernel, conv_case(sample, (1, depth, 3), 128, window((1,)), residual=residual))


@every_tile
@pytest.mark.parametrize("parts", [2, 5, 64])
def test_split_k_leaves_its_memory_clear_for_the_next_launch_and_run(
    cuda, sample, kernel, tile, parts, monkeypatch
):
    force(monkeypatch, tile, parts)
    first = conv_case(sample, (1, 64, 131), 128, window((3,), pad=1))
    second = conv_case(sample, (1, 128, 131), 256, window((1,)), x=first.op.out, out=FLOAT).op
    calls = Call(first.op, kernel, ("x",), "y", ""), Call(second, kernel, ("y",), "z", "")
    program = cuda.compile(Segment(calls, ("x",), ("z",)), 1)
    for x in (*first.inputs, sample.tensor((1, 64, 131))):
        np.testing.assert_array_equal(program.run_to_host([x])[0], evaluate(second, evaluate(first.op, x)))


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 56, 641, 65535, 65537, (1 << 30) + 1, (1 << 31) - 1])
def test_a_divisor_is_exact_up_to_the_largest_int(divisor):
    _, multiplier, shift = Divisor.of(divisor)
    last = (1 << 31) - 1
    for n in (0, divisor - 1, divisor, last - last % divisor - 1, last - last % divisor, last):
        assert n * (multiplier % (1 << 32)) >> shift == n // divisor


@pytest.mark.parametrize(("kernel", "groups"), [("cuda.conv.mma", 1), ("cuda.conv.depthwise", 16)])
def test_windows_round_the_bits_of_an_int(check, sample, kernel, groups):
    for size, pads in (((31,), 30), ((32,), 31), ((15, 16), 8), ((16, 16), 8), ((40, 3), ((0, 0), (1, 1)))):
        shape = (2, 16, *(41 if length == 40 else 3 for length in size))
        check(kernel, conv_case(sample, shape, 16, window(size, 2, pads), groups))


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


@pytest.mark.parametrize("kernel", MATMULS)
def test_matmul_tiles_and_steps_at_their_edges(check, sample, kernel):
    op = ops.MatMul(x=sample.encoding(), y=sample.encoding(), out=FLOAT)
    if kernel == "cuda.matmul.float":
        op = ops.MatMul(x=FLOAT, y=FLOAT, out=FLOAT)
    for rows, depth, columns in ((63, 129, 65), (64, 128, 64), (65, 79, 63), (129, 17, 129)):
        inputs = (sample.tensor(shape, op.dtype) for shape in ((2, 1, rows, depth), (depth, columns)))
        check(kernel, Case(f"{rows} x {depth} x {columns}", op, tuple(inputs)))


def test_the_terms_of_the_deepest_matmul_may_wrap_round(check):
    op = ops.MatMul(x=Encoding.of("uint8", 1, 0), y=Encoding.of("uint8", 1, 255), out=FLOAT)
    depth = qk.capabilities().maximum("integer_depth")
    inputs = np.full((1, depth), 255, np.uint8), np.zeros((depth, 1), np.uint8)
    check("cuda.matmul.mma", Case("deepest", op, inputs))


def test_conv_transpose_for_every_small_geometry(check):
    sample = Sampler("uint8")
    pads = [(0, 0), (1, -1), (-2, 2), (5, 0)]
    for size, stride, dilation, sides in itertools.product((1, 2, 3), (1, 2, 3), (1, 2), pads):
        geometry = window((size,), stride, (sides,), dilation)
        case = conv_case(sample, (1, 4, 7), 6, geometry, groups=2, kind=ops.ConvTranspose)
        check("cuda.conv_transpose.mma", case)


@pytest.mark.parametrize("length", [1024, 1025, 2048, 3000])
def test_a_reduction_in_pieces_misses_no_value(check, length):
    x = np.zeros((4, length), np.float32)
    x[range(4), [0, 1023, -1024, -1]] = 1, 2, 3, 4
    check("cuda.reduce", Case(f"{length} long", ops.Reduce(function="maximum"), (x,)))


@pytest.mark.parametrize("index", [5, -6, 1 << 32])
def test_an_index_outside_the_table_is_a_data_error(cuda, index):
    op = ops.Gather(table=np.arange(10, dtype=np.int8).reshape(5, 2), encoding=Encoding.of("int8", 1))
    program = cuda.compile(Segment((Call(op, "cuda.gather", ("x",), "y", "embed"),), ("x",), ("y",)), 1)
    with pytest.raises(qk.DataError, match="outside a table of 5 rows") as caught:
        program([cuda.to_device(np.array([0, index]))])
    assert caught.value.node == "embed"
    assert cuda.to_host(program([cuda.to_device(np.array([4, -5]))])[0]).tolist() == [[8, 9], [0, 1]]


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16"])
@pytest.mark.parametrize("kernel", ["cuda.max_pool", "cuda.avg_pool"])
def test_large_windows_with_padding(check, dtype, kernel):
    sample, source = Sampler(dtype, seed=1), "wide.cu" if dtype.endswith("16") else "pooling.cu"
    for geometry in (window((7, 6), 3, 2, (1, 2), ceil_mode=True), window((6, 6), pad=2)):
        average = ops.AvgPool(x=sample.encoding(), out=FLOAT, window=geometry, count_pads=True)
        op = average if kernel == "cuda.avg_pool" else ops.MaxPool(element=sample.dtype, window=geometry)
        launched = check(kernel, Case(str(geometry), op, (sample.tensor((2, 37, 11, 13)),)))
    assert launched >= {entry for entry in KERNELS[kernel].entries if entry.source == source}


@pytest.mark.parametrize(("dtype", "highest"), [("uint8", 255), ("uint16", 65535)])
def test_a_global_sum_past_int32(cuda, dtype, highest):
    op = ops.AvgPool(x=Encoding.of(dtype, 1), out=FLOAT, window=Window.covering(1))
    x = cuda.to_device(np.full((1, 1, (1 << 31) // highest + 1), highest, dtype))
    assert run_alone(cuda, "cuda.avg_pool", op, [x]).item() == pytest.approx(highest)


def test_more_axes_than_a_kernel_walks(check, sample):
    op = ops.Add(x=sample.encoding(), y=sample.encoding(), out=sample.encoding(0.09))
    check("cuda.add", Case("rank 8", op, (sample.tensor((2, 1) * 4), sample.tensor((1, 3) * 4))))
    scores = sample.tensor((2, 1) * 4 + (3,), "float32"), sample.tensor((1, 2) * 4 + (3,), "float32")
    check("cuda.softmax", Case("rank 9", ops.Softmax(masked=True), scores))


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
    product = ops.MatMul(x=add.x, y=add.y, out=FLOAT)
    real = Case("real", ops.Dequantize(encoding=add.x), (x,))
    cases = {
        "cuda.conv.dp4a": conv_case(sample, shape, 16, same, residual=sample.encoding()),
        "cuda.conv.depthwise": conv_case(sample, shape, 16, same, 16),
        "cuda.max_pool": Case("pool", ops.MaxPool(element=sample.dtype, window=same), (x,)),
        "cuda.matmul.dp4a": Case("matmul", product, (x, sample.tensor((2, 16, 6, 5)))),
        "cuda.resize": Case(
            "resize", ops.Resize(x=add.x, out=add.y, rank=2, mode="linear", scales=(2, 2)), (x,)
        ),
        "cuda.softmax": replace(real, op=ops.Softmax(), inputs=(real.expected,)),
        "cuda.add": Case("add", add, (x, sample.tensor(shape))),
        "cuda.quantize": replace(real, op=ops.Quantize(encoding=add.y), inputs=(real.expected,)),
    }
    for kernel, case in cases.items():
        actual = run_alone(cuda, kernel, case.op, [view(cuda, array) for array in case.inputs])
        np.testing.assert_array_equal(actual, case.expected, err_msg=kernel)
