"""Random sizes and strides, larger than the matrix's samples: past the ends of blocks, tiles and items."""

import numpy as np
import pytest

from quantkit.backends import native
from quantkit.backends import operators as ops
from quantkit.backends.encoding import FLOAT
from quantkit.backends.samples.sampler import window
from quantkit.backends.window import Window
from tests.backends.native.builds import SANITIZED
from tests.backends.native.networks import Network, assert_exact

SIZES = (1, 2, 3, 5, 16, 17, 24, 63, 64, 100, 257, 700, 2049)


def pick(sample, choices):
    return choices[sample.rng.integers(len(choices))]


def shape_of(sample, rank, most=60_000):
    while np.prod(shape := tuple(pick(sample, SIZES) for _ in range(rank))) > most:
        pass
    return shape


def broadcastable(sample, shape):
    return tuple(pick(sample, (size, size, 1)) for size in shape)


def strided(sample, shape, dtype=None):
    """With its axes in any order in memory, and now and then a gap or a reversal."""
    order = sample.rng.permutation(len(shape)) if sample.rng.integers(3) else np.arange(len(shape))
    steps = [pick(sample, (1, 1, 1, 1, 1, -1, 2)) for _ in shape]
    stored = np.array(sample.tensor([shape[axis] * abs(steps[axis]) for axis in order], dtype), order="C")
    return stored.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]


def output(sample, scale):
    return pick(sample, (FLOAT, sample.encoding(scale)))


def add(net, sample):
    shape = shape_of(sample, pick(sample, (2, 3, 4)))
    op = ops.Add(x=sample.encoding(), y=sample.encoding(), out=output(sample, 0.1))
    return op, strided(sample, shape), strided(sample, broadcastable(sample, shape))


def arithmetic(net, sample):
    shape = shape_of(sample, pick(sample, (2, 3)))
    sides = (strided(sample, broadcastable(sample, shape), "float32") for _ in range(2))
    return ops.Arithmetic(function="subtract"), *sides


def concat(net, sample):
    shape, out = shape_of(sample, 3), sample.encoding()
    op = ops.Concat(parts=(out, sample.encoding(), out), out=out, axis=pick(sample, (0, 1, 2)))
    return op, *(strided(sample, shape) for _ in op.parts)


def pad(net, sample):
    pads = tuple(map(tuple, sample.rng.integers(0, 7, (3, 2)).tolist()))
    op = ops.Pad(element=sample.dtype, pads=pads, mode=pick(sample, ops.PAD_MODES), value=7)
    return op, strided(sample, shape_of(sample, 3, 8000))


def matmul(net, sample):
    batch, rows, depth, columns = pick(sample, (1, 1, 3)), *shape_of(sample, 3, 4_000_000)
    op = ops.MatMul(x=sample.encoding(), y=sample.encoding(), out=output(sample, 14 * depth**0.5 / 50))
    return op, strided(sample, (batch, rows, depth)), strided(sample, (batch, depth, columns))


def float_matmul(net, sample):
    rows, depth, columns = shape_of(sample, 3, 300_000)
    sides = strided(sample, (rows, depth), "float32"), strided(sample, (depth, columns), "float32")
    return ops.MatMul(x=FLOAT, y=FLOAT, out=FLOAT), *sides


def softmax(net, sample):
    shape = shape_of(sample, 3)
    scores, mask = (strided(sample, part, "float32") for part in (shape, broadcastable(sample, shape)))
    return ops.Softmax(masked=True, out=output(sample, 0.002)), scores, mask


def pool(net, sample):
    geometry = pick(sample, (window((3, 3), 2, 1), window((2, 5), 1, ((1, 0), (2, 3))), Window.covering(2)))
    average = ops.AvgPool(x=sample.encoding(), out=output(sample, 0.02), window=geometry, count_pads=True)
    op = pick(sample, (average, ops.MaxPool(element=sample.dtype, window=geometry)))
    return op, strided(sample, (2, pick(sample, SIZES[:11]), *sample.rng.integers(1, 30, 2).tolist()))


def resize(net, sample):
    x, mode = sample.encoding(), pick(sample, ("nearest", "linear"))
    sizes = sample.rng.integers(1, 50, 2).tolist()
    op = ops.Resize(
        x=x, out=pick(sample, (x, output(sample, 0.05))), rank=2, mode=mode, sizes=lambda _: sizes
    )
    return op, strided(sample, (2, pick(sample, SIZES[:10]), *sample.rng.integers(1, 30, 2).tolist()))


def conv_transpose(net, sample):
    kernel, strides, dilations = (tuple(sample.rng.integers(1, top, 2).tolist()) for top in (6, 5, 4))
    pads = tuple(map(tuple, sample.rng.integers(-2, 4, (2, 2)).tolist()))
    geometry = pick(sample, (Window(kernel, strides, dilations, pads), window(strides, strides)))
    groups, shape = pick(sample, ((1, (1, 12)), (1, (20, 12)), (3, (6, 4)), (12, (12, 1))))
    fields = {"x": sample.encoding(), "out": output(sample, 0.05), "window": geometry, "groups": groups}
    return net.layer(ops.ConvTranspose, shape + geometry.kernel, **fields), strided(sample, (2, 12, 7, 9))


CALLS = (add, arithmetic, concat, pad, matmul, float_matmul, softmax, pool, resize, conv_transpose)


def check(draw, seeds):
    for seed in seeds:
        net = Network(("uint8", "uint8", "int8")[seed % 3], seed)
        op, *inputs = draw(net, net.sample)
        names = [f"input {index} of seed {seed}" for index in range(len(inputs))]
        assert_exact(net.segment(names, [net(op, *names)]), inputs)


@pytest.mark.parametrize("isa", [None, "avx2"])
@pytest.mark.parametrize("draw", CALLS)
def test_random_calls_equal_the_reference(monkeypatch, draw, isa):
    if isa:
        monkeypatch.setenv("QUANTKIT_MAX_ISA", isa)
    check(draw, range(30))


@pytest.mark.parametrize("draw", CALLS)
def test_random_calls_are_clean_under_sanitizers(replay_in, draw):
    replay_in(SANITIZED)
    check(draw, range(30, 45))


def test_an_average_of_more_pixels_than_int32_can_sum():
    net = Network()
    op = ops.AvgPool(x=net.sample.exact(1, 0), out=FLOAT, window=Window.covering(2))
    program = native.load().compile(net.segment(["x"], [net(op, "x")]), 1)
    (mean,) = program([np.full((1, 1, 4096, 4096), 255, np.uint8)])
    assert mean.item() == 255
