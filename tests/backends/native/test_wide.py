"""16-bit tensors in products that are larger than the samples, and at the limits of their sums."""

from dataclasses import replace

import numpy as np
import pytest

from quantkit.backends import operators as ops
from quantkit.backends.encoding import FLOAT, Encoding
from quantkit.backends.samples.sampler import window
from tests.backends.native.networks import Network, assert_exact


def check(op, *inputs):
    net, names = Network(), [f"input {index}" for index in range(len(inputs))]
    assert_exact(net.segment(names, [net(op, *names)]), inputs)


def any_zero_point(sample, dtype, scale):
    return Encoding.of(dtype, scale / np.iinfo(dtype).max, sample.tensor((), dtype))


@pytest.mark.parametrize("dtypes", [("uint16", "int16"), ("uint8", "uint16"), ("int16", "int8")])
def test_attention_of_several_blocks(dtypes):
    sample = Network().sample
    x, y = (any_zero_point(sample, dtype, 2) for dtype in dtypes)
    shares = Encoding.of(x.dtype, 1 / np.iinfo(x.dtype).max)
    op = ops.Attention(
        scores=ops.MatMul(x=x, y=y, out=FLOAT),
        softmax=ops.UnnormalizedSoftmax(out=shares),
        context=ops.MatMul(x=shares, y=y, out=any_zero_point(sample, "uint16", 8)),
    )
    keys, values = (np.array(sample.tensor((2, 131, 70), y.dtype)) for _ in range(2))
    check(op, sample.tensor((2, 201, 70), x.dtype), keys.swapaxes(1, 2), values)


def test_the_longest_matmul_of_the_largest_values():
    x, y = Encoding.of("uint16", 1, 0), Encoding.of("uint16", 1, 65535)
    check(ops.MatMul(x=x, y=y, out=FLOAT), np.full((2, 33025), 65535, "u2"), np.zeros((33025, 3), "u2"))


@pytest.mark.parametrize(("zero_point", "sign"), [(0, 1), (0, -1), (65535, 1), (0x80FF, -1)])
def test_sums_of_39_bits_are_rounded_once(zero_point, sign):
    sample, depth = Network().sample, 66000
    op = ops.Fc(
        x=Encoding.of("uint16", 1, zero_point),
        out=FLOAT,
        weights=(sign * sample.rng.integers(126, 128, (20, depth))).astype(np.int8),
        w=Encoding.of("int8", np.ones(20), axis=0),
        bias=sample.rng.integers(-(1 << 31), 1 << 31, 20),
    )
    assert op.largest_accumulator > 1 << 37
    far = 65535 - sample.rng.integers(0, 3, (5, depth))
    check(op, np.concatenate([far, 65535 - far]).astype(np.uint16))


@pytest.mark.parametrize("isa", ["portable", "avx2", "avx_vnni", "avx512", "avx512_vnni"])
@pytest.mark.parametrize("largest", [2**31 - 1, 2**31])
@pytest.mark.parametrize(("zero_point", "sign"), [(0, 1), (65535, 1), (0x80FF, -1)])
@pytest.mark.parametrize(("side", "groups"), [(1, 1), (3, 70), (5, 70)])
def test_sums_on_either_side_of_int32(monkeypatch, isa, largest, zero_point, sign, side, groups):
    """Past there, a 1x1 conv joins its bytes in memory, and a depthwise one splits its bias."""
    monkeypatch.setenv("QUANTKIT_MAX_ISA", isa)
    sample = Network().sample
    op = ops.Conv(
        x=Encoding.of("uint16", 1, zero_point),
        out=FLOAT,
        weights=np.full((70, 70 // groups, side, side), sign * 127, np.int8),
        w=Encoding.of("int8", np.ones(70), axis=0),
        bias=np.zeros(70, np.int64),
        window=window((side, side), 1, side // 2),
        groups=groups,
    )
    direction = sign if zero_point < 2**15 else -sign
    op = replace(op, bias=np.full(70, direction * (largest - op.largest_accumulator)))
    assert op.largest_accumulator == largest
    ends = np.zeros((1, 70, 9, 20), np.uint16)
    check(op, np.concatenate([ends, ~ends, sample.tensor(ends.shape, "uint16")]))


@pytest.mark.parametrize("out", [FLOAT, Encoding.of("uint16", 2**24, 2**15)], ids=lambda out: out.dtype)
@pytest.mark.parametrize("weight_sum", [2**15 - 1, 2**15 + 1])
@pytest.mark.parametrize("zero_point", [0, 65535])
def test_depthwise_products_on_either_side_of_int32(out, weight_sum, zero_point):
    """Up to there it takes 16 bits whole, with any bias."""
    sample, weights = Network().sample, np.zeros((40, 17 * 17), np.int8)
    full, rest = divmod(weight_sum, 127)
    weights[:, : full + 1] = [127] * full + [rest]
    weights[::2] *= -1
    bias = sample.rng.integers(-(1 << 38), 1 << 38, 40) >> sample.rng.integers(0, 30, 40)
    bias[::3] |= 0xFFFF
    op = ops.Conv(
        x=Encoding.of("uint16", 1, zero_point),
        out=out,
        weights=weights.reshape(40, 1, 17, 17),
        w=Encoding.of("int8", np.ones(40), axis=0),
        bias=bias,
        window=window((17, 17), 1, 1),
        groups=40,
    )
    ends = np.zeros((1, 40, 19, 24), np.uint16)
    check(op, np.concatenate([ends, ~ends, sample.tensor(ends.shape, "uint16")]))
