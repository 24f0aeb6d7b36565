"""Calibration makes up no range, and leaves out only what the graph treats as padding."""

import numpy as np
import onnx
import pytest

from tests.quantizer.networks import (
    error,
    float_nodes,
    in_onnxruntime,
    in_quantkit,
    network,
    normal,
    quantize,
)

CELL = network(
    "(float[n,16] x, float[n,16] state) => (float[n,16] y)",
    "a = MatMul(x, u) b = Gemm(state, v, bias) r = Relu(b) c = MatMul(r, w) s = Add(a, c) y = Tanh(s)",
    u=(16, 16), v=(16, 16), w=(16, 16), bias=(16,),
)  # fmt: skip
X = normal(32, 16)


@pytest.mark.parametrize("first", [0, 0.5, normal(16, seed=3)], ids=["zero", "constant", "learned"])
def test_layers_that_saw_only_the_first_state_stay_in_float(first):
    model = quantize(CELL, {"x": X, "state": np.zeros_like(X) + first})
    reasons = float_nodes(model)
    assert "never varies" in reasons["b"]
    assert "never varies" in reasons["c"]
    assert "a" not in reasons
    assert "'state'" in model.report.warnings[0]
    feed = {"x": X, "state": normal(32, 16, seed=2)}
    assert error(in_quantkit(model, feed), in_onnxruntime(CELL, feed)) < 0.03


@pytest.mark.parametrize(("join", "depth"), [("Concat<axis=1>", 32), ("Add", 16)])
def test_a_zero_state_that_is_joined_to_live_values_gives_no_range(join, depth):
    body = f"a = MatMul(x, u) both = {join}(a, state) y = MatMul(both, v)"
    cell = network("(float[n,16] x, float[n,16] state) => (float[n,16] y)", body, u=(16, 16), v=(depth, 16))
    model = quantize(cell, {"x": X / 10, "state": 0 * X})
    assert "never varies its input 'state'" in float_nodes(model)["y"]
    feed = {"x": X / 10, "state": normal(32, 16, seed=2)}
    assert error(in_quantkit(model, feed), in_onnxruntime(cell, feed)) < 0.01


def test_a_state_that_moves_in_one_sample_is_exercised():
    state = np.zeros_like(X)
    state[5] = normal(16)
    assert quantize(CELL, {"x": X, "state": state}).report.int8_share == 1


def test_a_branch_that_the_data_never_reaches_stays_in_float():
    body = "d = Sub(x, ten) r = Relu(d) a = MatMul(r, u) b = MatMul(x, v) y = Add(a, b)"
    model = network("(float[n,16] x) => (float[n,16] y)", body, u=(16, 16), v=(16, 16), ten=10.0)
    assert "never varies its input 'r'" in float_nodes(quantize(model, X))["a"]


def test_constant_data_quantizes_nothing_and_one_sample_repeated_is_a_warning():
    assert quantize(CELL, {"x": 0 * X + 1, "state": 0 * X}).report.int8_share == 0
    repeated = np.tile(X[0], (32, 1))
    assert "sample is the same" in quantize(CELL, {"x": repeated, "state": repeated}).report.warnings[0]


REAL = np.tile(np.float32([1, 1, 1, 1, 0, 0]), (20, 1))
ATTEND = """k = Transpose<perm=[0,2,1]>(h) s = MatMul(h, k) u = Unsqueeze(bias, one) m = Add(s, u)
            p = Softmax(m) y = MatMul(p, h)"""
MASKS = {
    "ones are real": (f"off = Sub(unit, keep) bias = Mul(off, low) {ATTEND}", REAL, True),
    "ones are padding": (f"bias = Mul(keep, low) {ATTEND}", 1 - REAL, True),
    "added to the scores": (f"bias = Identity(keep) {ATTEND}", (1 - REAL) * -1e9, True),
    "with a learned bias": (
        f"mean = ReduceMean<axes=[2]>(h) learned = Squeeze(mean, two) bias = Add(learned, keep) {ATTEND}",
        (1 - REAL) * -1e9,
        True,
    ),
    "a masked sum": ("u = Unsqueeze(keep, two) m = Mul(h, u) y = ReduceSum(m, one)", REAL, True),
    "a feature": ("u = Unsqueeze(keep, two) y = Add(h, u)", REAL, False),
    "a small bias": (f"bias = Identity(keep) {ATTEND}", REAL, False),
    "unused": ("y = Tanh(h)", REAL, False),
}


@pytest.mark.parametrize("name", ["attention_mask", "other"])
@pytest.mark.parametrize(("body", "mask", "is_padding"), MASKS.values(), ids=MASKS)
def test_padding_is_known_by_what_the_graph_does_with_the_mask(name, body, mask, is_padding):
    body = f"h = MatMul(x, w) {body}".replace("keep", name)
    constants = {"w": (4, 4), "one": [1], "two": [2], "unit": 1.0, "low": -1e9}
    model = network(f"(float[n,t,4] x, float[n,t] {name}) => (float[n,a,4] y)", body, **constants)
    x = normal(20, 6, 4)
    x[:, 4:] = 50
    stored = quantize(model, {"x": x, name: mask}).to_onnx().graph.initializer
    (scale,) = (onnx.numpy_helper.to_array(tensor) for tensor in stored if tensor.name == "x_scale")
    assert (255 * scale < 8) == is_padding
