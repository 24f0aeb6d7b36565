"""Causal attention with grouped heads and rotary embeddings, as PyTorch exports it for any length."""

import tracemalloc

import numpy as np
import pytest

import quantkit as qk
from quantkit.graph.model import Node
from quantkit.patterns.evaluation import FUNCTIONS, evaluate
from tests.qdq_builder import needs_opset
from tests.quantizer.networks import error, in_onnxruntime, in_quantkit, network, normal, quantize, steps

X = normal(2, 19, 32)

PROJECTIONS = """
    n = Shape<end=1>(x) t = Shape<start=1, end=2>(x) apart = Concat<axis=0>(n, t, last, eight)
    length = Squeeze(t) positions = Range(zero, length, one) reals = Cast<to=1>(positions)
    column = Unsqueeze(reals, last) angles = Mul(column, frequencies)""" + "".join(
    f" {x}0 = MatMul(x, w{x}) {x}1 = Reshape({x}0, apart) {x} = Transpose<perm=[0,2,1,3]>({x}1)"
    for x in "qkv"
)
OPERATORS = """
    halves = Concat<axis=0>(n, t, four) spread = Expand(angles, halves) cos = Cos(spread) sin = Sin(spread)
    qr = RotaryEmbedding(q, cos, sin) kr = RotaryEmbedding(k, cos, sin)
    c = Attention<is_causal=1>(qr, kr, v)"""
DECOMPOSED = (
    """
    both = Concat<axis=-1>(angles, angles) cos = Cos(both) sin = Sin(both)
    twice = Concat<axis=0>(n, two, two, t, eight) all = Concat<axis=0>(n, four, t, eight)"""
    + "".join(
        f""" {x}a = Slice({x}, start, four, last) {x}b = Slice({x}, four, eight, last) {x}n = Neg({x}b)
        {x}t = Concat<axis=-1>({x}n, {x}a) {x}c = Mul({x}, cos) {x}s = Mul({x}t, sin)
        {x}r = Add({x}c, {x}s)"""
        for x in "qk"
    )
    + "".join(
        f" {x}u = Unsqueeze({x}, two) {x}e = Expand({x}u, twice) {x}g = Reshape({x}e, all)"
        for x in ("kr", "v")
    )
    + """
    square = Concat<axis=0>(t, t) ones = Expand(unit, square) seen = Trilu<upper=0>(ones)
    hidden = Equal(seen, nothing) mask = Where(hidden, lowest, nothing)
    turned = Transpose<perm=[0,1,3,2]>(krg)
    qm = Mul(qr, root) km = Mul(turned, root) s = MatMul(qm, km) m = Add(s, mask) p = Softmax(m)
    c = MatMul(p, vg)"""
)


def decoder(opset):
    needs_opset(opset)
    body = PROJECTIONS + (OPERATORS if opset >= 23 else DECOMPOSED)
    body += " ct = Transpose<perm=[0,2,1,3]>(c) cm = Reshape(ct, merged) y = MatMul(cm, wo)"
    return network(
        "(float[n,t,32] x) => (float[n,t,32] y)", body, opset,
        wq=(32, 32), wk=(32, 16), wv=(32, 16), wo=(32, 32), frequencies=[1, 0.1, 0.01, 0.001],
        merged=[0, 0, 32], zero=0, one=1, start=[0], last=[-1], two=[2], four=[4], eight=[8],
        unit=1.0, nothing=0.0, lowest=-np.inf, root=8**-0.25,
    )  # fmt: skip


@pytest.mark.parametrize("mode", ["static", "dynamic"])
@pytest.mark.parametrize("opset", [18, 23])
def test_it_is_one_int8_step_in_memory_that_is_linear_in_length(opset, mode, arena_sizes):
    model = quantize(decoder(opset), X, mode=mode, max_error=None)
    session = qk.Session(model, fallback="error", threads=1)
    found = list(session.explain())
    assert [(step.backend, step.dtype) for step in found if step.op == "attention"] == [("native", "uint8")]
    # The float engine makes the cosines and sines, but touches no query, key or value.
    in_float = [node for step in found if step.backend != "native" for node in step.nodes]
    assert not [node for node in in_float if node.startswith(("q", "k", "v"))]
    for x in (X, X[:1, :1], X[:, :7], normal(3, 40, 32)):
        y = list(session.run(x).values())
        assert error(y, in_onnxruntime(decoder(opset), x)) < 0.05
        np.testing.assert_array_equal(y, in_quantkit(model, x, "reference"))

    length = 4096
    tracemalloc.start()
    session.run(normal(1, length, 32))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak + max(arena_sizes) < length**2  # A mask of booleans would take that alone.


def test_every_backend_gives_the_same_bytes(backend):
    model = quantize(decoder(18), X)
    np.testing.assert_equal(*(in_quantkit(model, X, name, "ignore") for name in (backend, "reference")))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("attributes", ["", "interleaved=1,", "rotary_embedding_dim=4,"])
def test_each_form_of_the_rotary_operator_runs_on_kernels(attributes, packed):
    needs_opset(23)
    shape, width = "2,6,24" if packed else "2,3,6,8", 24 if packed else 8
    angles = normal(9, 2 if "dim" in attributes else 4)
    body = f"a = MatMul(x, w) b = RotaryEmbedding<{attributes} num_heads=3>(a, cos, sin, at) y = MatMul(b, w)"
    at = np.arange(12).reshape(2, 6) % 9
    signature = f"(float[{shape}] x) => (float[{shape}] y)"
    source = network(signature, body, 23, w=(width, width), cos=np.cos(angles), sin=np.sin(angles), at=at)
    x = normal(*map(int, shape.split(",")))
    model = quantize(source, x, mode="dynamic")
    assert "RotaryEmbedding" not in steps(model)
    assert error(in_quantkit(model, x), in_onnxruntime(source, x)) < 0.03


ROWS, COLUMNS = np.arange(3, 8)[:, None], np.arange(7)
BAND = evaluate(Node.make("Less", "band", [], []), COLUMNS, ROWS)


@pytest.mark.parametrize(
    ("kind", "inputs", "is_compact"),
    [
        ("LessOrEqual", (COLUMNS, ROWS), True),
        ("Sub", (2 * ROWS + np.array([0, 9]).reshape(2, 1, 1), 2 * COLUMNS), True),
        ("Where", (BAND, np.array(0.5), np.array([[[1.0]], [[2.0]]])), True),
        ("Trilu", (np.broadcast_to(np.float32(3), (2, 5, 7)), np.array(-1)), True),
        ("Trilu", (BAND,), True),
        ("Add", (COLUMNS, ROWS), False),
        ("Less", (2 * COLUMNS, ROWS), False),
        ("Less", (COLUMNS**2, ROWS), False),
        ("And", (BAND, COLUMNS % 2 == 0), False),
        ("Trilu", (ROWS * COLUMNS,), False),
    ],
)
def test_a_mask_is_kept_by_its_diagonals_only_if_they_decide_it(kind, inputs, is_compact):
    node = Node.make(kind, "mask", [], [])
    mask = evaluate(node, *inputs)
    np.testing.assert_array_equal(mask, FUNCTIONS[kind](node, *inputs), strict=True)
    assert (mask.strides[-2] < 0) == is_compact
