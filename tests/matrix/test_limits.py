"""Each limit on shapes is enforced as the matrix states it."""

from dataclasses import replace

import numpy as np
import pytest

import quantkit as qk
from quantkit.backends.samples import cases
from quantkit.capabilities.rows import Limit
from tests.qdq_builder import Builder, literal_run, normal

MATRIX = qk.capabilities()
LIMITS = MATRIX.tables.limits


def product(left, right):
    b = Builder()
    y = b.node("MatMul", b.round(b.input([None] * len(left))), b.round(b.input(None, "y")))
    return b.model(y), {"x": normal(*left), "y": normal(*right)}


def empty():
    b = Builder()
    return b.model(b.node("Slice", b.round(b.input([2, "t"])), *np.array([[1], [99], [1]]))), normal(2, 1)


def broadcast():
    b = Builder()
    y = b.node("MatMul", b.round(b.input([2, None, 4])), b.weights((4, 4), axis=1))
    return b.model(b.node("Add", y, b.input([2, None, 4], "y"))), {"x": normal(2, 1, 4), "y": normal(2, 5, 4)}


def resized_axes():
    b = Builder()
    y = b.node("Resize", b.round(b.input([1, None, 2, 2])), "", "", b.node("Shape", b.input([None] * 4, "y")))
    return b.model(b.round(y)), {"x": normal(1, 2, 2, 2), "y": normal(1, 4, 4, 4)}


def integer_depth():
    depth = MATRIX.maximum("integer_depth") + 1
    return product((1, depth), (depth, 2))


def own_keys():
    b = Builder(opset=23)
    queries, keys = b.round(b.input([1, None, 8])), b.input([1, None, 8], "y")
    y = b.node("Attention", queries, keys, keys, is_causal=1, q_num_heads=2, kv_num_heads=2)
    return b.model(y), {"x": normal(1, 2, 8), "y": normal(1, 5, 8)}


BREACHES = {
    "own_keys": own_keys,
    "empty": empty,
    "rank": lambda: product((3, 4), (4,)),
    "broadcast": broadcast,
    "resized_axes": resized_axes,
    "integer_depth": integer_depth,
}


@pytest.mark.parametrize("name", [name for name, limit in LIMITS.items() if limit.backend is None])
def test_a_run_past_a_limit_falls_back_with_its_reason(name):
    model, feeds = BREACHES[name]()
    with pytest.warns(qk.FallbackWarning, match=LIMITS[name].reason):
        found = qk.Session(model).run(feeds)
    for output, wanted in literal_run(model, feeds).items():
        np.testing.assert_allclose(found[output], wanted, rtol=1e-4)


def test_the_longest_sum_is_the_last_that_fits_int32():
    depth = MATRIX.maximum("integer_depth")
    assert depth * 255**2 < 2**31 <= (depth + 1) * 255**2
    model, feeds = product((1, depth), (depth, 2))
    qk.Session(model, fallback="error").run(feeds)


def test_attention_counts_the_longer_of_its_integer_sums():
    ops = {case.label: case.op for case in cases("attention", "uint8")}
    shapes = (5, 8), (8, 300), (300, 8)
    assert ops["strided heads"].extents(*shapes) == {"integer_depth": 300}
    assert ops["float probabilities and values"].extents(*shapes) == {"integer_depth": 8}


def test_the_number_is_read_from_the_matrix(monkeypatch):
    short = Limit("integer_depth", "a test says so", max=3)
    rows = tuple(replace(row, limits=(short,)) for row in MATRIX.tables.kernels)
    monkeypatch.setattr(MATRIX, "tables", replace(MATRIX.tables, kernels=rows, limits={short.name: short}))
    model, feeds = product((2, 4), (4, 2))
    with pytest.raises(qk.UnsupportedOperatorError, match=short.reason):
        qk.Session(model, fallback="error").run(feeds)
    x = qk.ops.quantize(feeds["x"], 0.1, 128, "uint8")
    with pytest.raises(qk.DataError, match=short.reason):
        qk.ops.matmul(x, qk.ops.quantize(feeds["y"], 0.1, 128, "uint8"), out_scale=1.0, out_zero_point=0)
