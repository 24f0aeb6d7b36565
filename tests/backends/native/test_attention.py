"""matmul, softmax and matmul as one step must give the bytes of the three."""

import pytest

from quantkit.backends import native
from quantkit.backends import operators as ops
from quantkit.backends.encoding import FLOAT
from tests.backends.native.builds import ARM, SANITIZED
from tests.backends.native.networks import Network, assert_exact

# Of the queries, the keys, the values, and the mask if there is one.
SHAPES = [
    [(2, 3, 19, 20), (2, 3, 20, 33), (2, 3, 33, 7), (2, 1, 1, 33)],
    [(70, 8), (8, 70), (70, 65)],
    [(301, 12), (12, 450), (450, 5), (301, 450)],
    [(4, 1, 16), (16, 130), (1, 130, 16), ()],
    [(1, 5), (5, 1), (3, 1, 9, 4), (2, 6, 9)],
    [(2, 9, 5), (2, 5, 9), (2, 9, 1), (9, 1)],
    # Large enough for AMX, with last panels of each width.
    [(135, 70), (70, 151), (151, 85)],
    [(110, 130), (130, 105), (105, 140)],
]


def attention(dtype, shapes, softmax=ops.UnnormalizedSoftmax):
    net = Network(dtype)
    real = dtype == "float32"
    stored = FLOAT if real else net.sample.encoding()
    shares = FLOAT if real else net.sample.exact(0.001, 3)
    names = ["queries", "keys", "values", "mask"][: len(shapes)]
    op = ops.Attention(
        scores=ops.MatMul(x=stored, y=stored, out=FLOAT, alpha=0.05),
        softmax=softmax(masked=len(names) == 4, out=shares),
        context=ops.MatMul(x=shares, y=stored, out=stored),
    )
    out = net(op, *names)
    inputs = [
        net.sample.tensor(shape, dtype if index < 3 else "float32") for index, shape in enumerate(shapes)
    ]
    return net, names, out, inputs


@pytest.mark.parametrize("shapes", SHAPES)
@pytest.mark.parametrize("dtype", ["uint8", "int8", "float32"])
@pytest.mark.parametrize("softmax", [ops.Softmax, ops.UnnormalizedSoftmax])
def test_one_step_equals_its_parts(softmax, dtype, shapes):
    net, names, out, inputs = attention(dtype, shapes, softmax)
    assert_exact(net.segment(names, [out]), inputs)


@pytest.mark.parametrize("build", [SANITIZED, ARM], ids=lambda build: build.name)
def test_other_builds(replay_in, build):
    replay_in(build)
    for dtype in ("uint8", "float32"):
        for shapes in SHAPES:
            net, names, out, inputs = attention(dtype, shapes)
            assert_exact(net.segment(names, [out]), inputs)


def test_the_scores_take_no_memory(arena_sizes):
    net, names, out, inputs = attention("uint8", [(4, 1024, 8), (4, 8, 1024), (4, 1024, 8)])
    native.load().compile(net.segment(names, [out]), 1)(inputs)
    assert max(arena_sizes) < 1024 * 1024
