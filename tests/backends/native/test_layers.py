"""Random convs and fcs, large enough for several strips, chunks and items, with every epilogue."""

from dataclasses import replace

import numpy as np
import pytest

import quantkit as qk
from quantkit.backends import native, reference
from quantkit.backends import operators as ops
from quantkit.backends.activation import Activation
from quantkit.backends.encoding import FLOAT, INT32, Encoding
from quantkit.backends.samples import cases
from quantkit.backends.samples.proof import fault
from quantkit.backends.window import Window
from tests.backends.native.builds import ARM, SANITIZED
from tests.backends.native.networks import Network, assert_exact


def pick(sample, *choices):
    return choices[sample.rng.integers(len(choices))]


def random_window(sample):
    if sample.rng.integers(2):
        kernel, stride = pick(sample, 1, 3, 3, 5, 7), pick(sample, 1, 1, 2)
        return Window((kernel, kernel), (stride, stride), (1, 1), ((kernel // 2, kernel // 2),) * 2)
    kernel, strides, dilations = (tuple(sample.rng.integers(1, top, 2).tolist()) for top in (7, 6, 4))
    return Window(kernel, strides, dilations, tuple(map(tuple, sample.rng.integers(0, 6, (2, 2)).tolist())))


def image(sample, channels):
    return pick(sample, 1, 2), channels, *pick(sample, (16, 17), (45, 16), (16, 120), (30, 33))


def dense(sample):
    inputs, groups, window = pick(sample, 1, 3, 4, 10, 20), pick(sample, 1, 1, 1, 2), random_window(sample)
    weights = (groups * pick(sample, 4, 24, 70, 96), inputs, *window.kernel)
    return ops.Conv, weights, image(sample, groups * inputs), {"window": window, "groups": groups}


def three_by_three(sample):
    """For Winograd's method: tiles that the edges cut short, and several blocks and chunks."""
    inputs, pads = pick(sample, 16, 20, 64, 72, 132), sample.rng.integers(0, 3, (2, 2)).tolist()
    window = Window((3, 3), (1, 1), (1, 1), tuple(map(tuple, pads)))
    shape = pick(sample, 1, 3), inputs, *sample.rng.integers(3, 30, 2).tolist()
    return ops.Conv, (pick(sample, 1, 8, 24, 40, 70), inputs, 3, 3), shape, {"window": window}


def many_channels(sample):
    """For a matrix unit: cells of each layout, pixels read in place, and several panels."""
    inputs, groups = pick(sample, 24, 64, 100, 128), pick(sample, 1, 1, 1, 2)
    window = pick(sample, Window((1, 1), (1, 1), (1, 1), ((0, 0), (0, 0))), random_window(sample))
    weights = (groups * pick(sample, 16, 40, 130), inputs, *window.kernel)
    shape = pick(sample, 1, 3), groups * inputs, *sample.rng.integers(16, 20, 2).tolist()
    return ops.Conv, weights, shape, {"window": window, "groups": groups}


def depthwise(sample):
    channels, window = pick(sample, 2, 16, 40, 80, 100), random_window(sample)
    return (
        ops.Conv,
        (channels, 1, *window.kernel),
        image(sample, channels),
        {"window": window, "groups": channels},
    )


def fc(sample):
    inputs = pick(sample, 5, 44, 768, 1001)
    return ops.Fc, (pick(sample, 3, 65, 320), inputs), (pick(sample, 1, 7, 50, 128, 700), inputs), {}


def widened(sample, op):
    """With 16 bits in its input, and perhaps in its other activations."""

    def wide(x):
        low_byte = pick(sample, 0, 0x80, sample.rng.integers(256))
        return Encoding.of(x.dtype.replace("8", "16"), x.scale / 256, x.zero_point * 256 + low_byte)

    others = {"out": op.out, "residual": op.residual}
    others = {name: wide(x) for name, x in others.items() if x and "8" in x.dtype and sample.rng.integers(3)}
    bias = op.bias.astype("int64") * 255
    if op.out.dtype != "int32":
        bias[-1] += pick(sample, 0, 0, 1 << 37, -1 << 37)  # As of a dead channel.
    return replace(op, x=wide(op.x), bias=bias, **others)


def check(draw, seeds):
    """Negative seeds give 16-bit layers."""
    for seed in seeds:
        net = Network(("uint8", "uint8", "int8")[seed % 3], abs(seed))
        sample = net.sample
        kind, weights, shape, fields = draw(sample)
        fields["x"] = pick(sample, sample.encoding(), sample.exact(0.03, 0), sample.exact(0.03, 128))
        fields["out"] = pick(sample, FLOAT, sample.encoding(0.05), sample.encoding(0.05))
        gate = Activation.of(pick(sample, "hard_swish", "gelu"), sample.rng.uniform(-2, 2, weights[0]), 0.1)
        residual = pick(sample, FLOAT, sample.encoding(0.1))
        fields |= pick(sample, {}, {"out": INT32}, {"gate": gate}, {"gate": gate}, {"residual": residual})
        op = net.layer(kind, weights, **fields)
        op = widened(sample, op) if seed < 0 else op
        inputs = [
            sample.tensor(shape, op.dtype),
            *(sample.tensor(op.output_shape(shape), d) for d in op.in_dtypes[1:]),
        ]
        names = [f"input {index} of seed {seed}" for index in range(len(inputs))]
        assert_exact(net.segment(names, [net(op, *names)]), inputs)


DRAWS = (dense, three_by_three, many_channels, depthwise, fc)


@pytest.mark.parametrize("isa", [None, "avx512_vnni", "avx2"])
@pytest.mark.parametrize("draw", DRAWS)
def test_random_layers_equal_the_reference(monkeypatch, draw, isa):
    if isa:
        monkeypatch.setenv("QUANTKIT_MAX_ISA", isa)
    check(draw, range(-12, 25))


@pytest.mark.parametrize("build", [SANITIZED, ARM], ids=lambda build: build.name)
@pytest.mark.parametrize("draw", DRAWS)
def test_random_layers_in_other_builds(replay_in, draw, build):
    replay_in(build)
    check(draw, [*range(25, 35), -13, -14, -15])


def test_one_winograd_kernel_serves_tiny_maps_and_large_ones():
    """Tiny ones go to the direct loops."""
    net = Network("uint8", 0)
    window = Window((3, 3), (1, 1), (1, 1), ((1, 1), (1, 1)))
    op = net.layer(ops.Conv, (72, 64, 3, 3), window=window, x=net.sample.exact(0.03, 0), out=INT32)
    segment = net.segment(["x"], [net(op, "x")])
    program = native.load().compile(segment, 2)
    for side in (1, 20, 2):
        x = net.sample.tensor((1, 64, side, side))
        (expected,) = reference.load().compile(segment, 1)([x], np.empty)
        np.testing.assert_array_equal(program([x], np.empty)[0], expected)


@pytest.mark.parametrize("isa", ["avx2", "avx512", "avx_vnni", "avx512_vnni"])
def test_winograd_is_exact_up_to_its_bound_and_no_further(isa):
    """The samples' own maps are so small that they may go to the direct loops, which have no such bound."""
    backend = native.load()
    if isa not in backend.features():
        pytest.skip(f"this CPU lacks {isa}")
    (row,) = (row for row in qk.capabilities().tables.kernels if row.id == f"native.winograd.{isa}")
    extremes = [case for case in cases("conv", "uint8") if case.label.startswith("weights that total")]
    x = np.full((1, 116, 16, 32), 255, np.uint8)
    exact = [not fault(backend, row.id, replace(case, inputs=(x,))) for case in extremes]
    assert exact == [not row.broken(case.op.facts()) for case in extremes] == [True, True, False]


@pytest.mark.parametrize("isa", [None, "avx512_vnni", "avx2"])
@pytest.mark.parametrize("side", [1, 3])
@pytest.mark.parametrize("bits", [8, 16])
def test_a_sum_overwrites_its_residual(monkeypatch, bits, side, isa):
    """Only one of many channels does, and not if the residual is also its input."""
    if isa:
        monkeypatch.setenv("QUANTKIT_MAX_ISA", isa)
    net = Network()
    stored = net.sample.encoding(0.05) if bits == 8 else Encoding.of("uint16", 0.0002, 30000)
    window = Window((side, side), (1, 1), (1, 1), ((side // 2, side // 2),) * 2)
    conv = net.layer(ops.Conv, (72, 72, side, side), window=window, x=stored, out=stored)
    adding = replace(conv, residual=stored)
    first = net(conv, "x")
    second = net(adding, net(conv, first), first)
    last = net(conv, net(adding, second, second))
    assert_exact(net.segment(["x"], [last]), [net.sample.tensor((1, 72, 23, 27), stored.dtype)])
