"""Attention stays accurate, and one step, at any length and in each form that exporters write."""

import numpy as np
import onnx
import pytest

import quantkit as qk
from quantkit.graph.float_engine import onnxruntime
from tests.quantizer.networks import (
    error,
    in_onnxruntime,
    in_quantkit,
    network,
    normal,
    quantize,
    quantize_faithfully,
    steps,
)

F = np.float32


def head(middle="p = Softmax(s)", opset=17, before="", outputs="", **constants):
    before = before or "q = MatMul(x, wq) k = MatMul(x, wk)"
    body = f"""{before} v = MatMul(x, wv) t = Transpose<perm=[0,2,1]>(k) s = MatMul(q, t)
        {middle} c = MatMul(p, v) y = MatMul(c, wo)"""
    weights = {
        "wq": normal(16, 16, seed=2) / 8,
        "wk": normal(16, 16, seed=3) / 12,
        "wv": (16, 16),
        "wo": (16, 16),
    }
    return network(f"(float[n,l,16] x) => (float[n,l,16] y{outputs})", body, opset, **weights, **constants)


def tokens(batch, length):
    return normal(batch, length, 16) + F(0.5)


@pytest.mark.parametrize("options", [{}, {"activations": "int8"}, {"target": "onnxruntime"}])
@pytest.mark.parametrize("opset", [13, 18])
def test_short_samples_calibrate_for_long_ones(opset, options):
    model, x = head(opset=opset), tokens(1, 1000)
    quantized, expected = quantize(model, tokens(64, 8), **options), in_onnxruntime(model, x)
    assert steps(quantized)["attention"] == 1
    assert error(in_quantkit(quantized, x), expected) < 0.04
    assert error(in_onnxruntime(quantized, x), expected) < 0.04


def test_onnxruntime_multiplies_only_integers(tmp_path):
    ort, model = onnxruntime(), quantize(head(), tokens(8, 8), target="onnxruntime")
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    ort.InferenceSession(model.to_onnx().SerializeToString(), options, ["CPUExecutionProvider"])
    kinds = [node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node]
    assert kinds.count("QLinearMatMul") + kinds.count("MatMulIntegerToFloat") == 6


@pytest.mark.parametrize(
    ("low", "step"), [(np.finfo(F).min, "attention"), (-np.inf, "attention"), (-1e9, "softmax")]
)
@pytest.mark.parametrize(
    "fill",
    [
        "m = Where(seen, s, low)",
        "a = Not(seen) size = Shape(s) b = Expand(a, size) hidden = Cast<to=9>(b) m = Where(hidden, low, s)",
    ],
    ids=["where", "expand_as"],
)
def test_a_masked_fill_stays_on_the_kernels(fill, low, step):
    model = head(f"seen = Greater(keys, zero) {fill} p = Softmax(m)", low=F(low), zero=0.0)
    model.graph.input.append(
        onnx.helper.make_tensor_value_info("keys", onnx.TensorProto.FLOAT, ["n", 1, "l"])
    )
    keys = np.tri(8, 9, dtype=F)[:, None]
    keys[0] = np.isinf(low)  # A row that is wholly hidden attends to all keys alike.
    quantized = quantize_faithfully(model, {"x": tokens(8, 9), "keys": keys})
    assert {step.backend for step in qk.explain(quantized)} == {"native"}
    assert steps(quantized)[step] == 1


def test_probabilities_that_are_an_output_stay_in_float():
    model = head(outputs=", float[n,l,l] p")
    quantized = quantize_faithfully(model, tokens(8, 40))
    assert steps(quantized)["matmul"] == 2
    np.testing.assert_allclose(in_quantkit(quantized, tokens(1, 600))[1].sum(-1), 1, rtol=1e-5)


def test_a_row_of_zeros_gives_zeros():
    seen = np.tri(6, k=-1, dtype=bool)
    model = head("all = Softmax(s) p = Where(seen, all, zero)", seen=seen, zero=0.0)
    quantized = quantize_faithfully(model, tokens(16, 6))
    assert not in_quantkit(quantized, tokens(1, 6))[0][0, 0].any()


def test_negative_values_among_the_probabilities_are_kept():
    model = head("all = Softmax(s) p = Where(seen, all, low)", seen=np.tri(6, dtype=bool), low=-1.0)
    quantize_faithfully(model, tokens(16, 6))


@pytest.mark.parametrize("zero", [0.0, [0.0]], ids=["dynamo", "TorchScript"])
@pytest.mark.parametrize(("diagonal", "guards"), [(0, 0), (-1, 1)])
def test_a_guard_against_nan_does_not_come_between_its_steps(diagonal, guards, zero):
    middle = "m = Add(s, mask) all = Softmax(m) nan = IsNaN(all) p = Where(nan, zero, all)"
    mask = np.where(np.tri(6, k=diagonal), 0, -np.inf).astype(F)
    quantized = quantize_faithfully(head(middle, mask=mask, zero=zero), tokens(16, 6))
    assert steps(quantized)["attention"] == 1
    assert [node.op_type for node in quantized.to_onnx().graph.node].count("IsNaN") == guards


def test_rotary_embeddings():
    rotated = """{x}0 = MatMul(x, w{x}) {x}1, {x}2 = Split<axis=2>({x}0) {x}3 = Neg({x}2)
        {x}4 = Concat<axis=2>({x}3, {x}1) {x}5 = Mul({x}0, cos) {x}6 = Mul({x}4, sin)
        {x} = Add({x}5, {x}6) """
    angles = np.tile(np.outer(np.arange(12), np.geomspace(1, 1e-3, 8)), 2).astype(F)
    model = head(before=rotated.format(x="q") + rotated.format(x="k"), cos=np.cos(angles), sin=np.sin(angles))
    quantized = quantize_faithfully(model, tokens(16, 12))
    assert [step.dtype for step in qk.explain(quantized) if step.op == "attention"] == ["uint8"]


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("mask", ["", ", seen", ", added"])
@pytest.mark.parametrize("groups", [4, 2])
@pytest.mark.parametrize("packed", [False, True])
def test_the_attention_operator(packed, groups, mask, causal):
    """There are more keys than queries, and `seen` hides all of them from the first."""
    x, z = ((6, 16), (7, 16)) if packed else ((4, 6, 16), (groups, 7, 16))
    heads = f", q_num_heads=4, kv_num_heads={groups}" * packed
    body = f"""q = MatMul(x, wq) k = MatMul(z, wk) v = MatMul(z, wv)
        a = Attention<is_causal={causal}{heads}>(q, k, v{mask}) y = MatMul(a, wq)"""
    shapes = [f"float[n,{','.join(map(str, shape))}]" for shape in (x, z)]
    width = 4 * groups if packed else 16
    model = network(
        "({0} x, {1} z) => ({0} y)".format(*shapes), body, 23, wq=(16, 16), wk=(16, width), wv=(16, width),
        seen=np.tri(6, 7, -1, bool), added=np.where(np.tri(6, 7, 2), 0, -1e9).astype(F)[None, None],
    )  # fmt: skip
    quantized = quantize_faithfully(model, {"x": normal(16, *x), "z": normal(16, *z, seed=2)})
    assert (steps(quantized)["attention"], quantized.report.int8_share) == (1, 1)


@pytest.mark.parametrize("opset", [21, 23])
def test_onnxruntime_opens_dynamic_int8_attention_at_a_late_opset(opset):
    body = """q = MatMul(x, wq) k = MatMul(x, wk) t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t)
        p = Softmax(s) y = MatMul(p, x)"""
    model = network("(float[n,2,l,16] x) => (float[n,2,l,16] y)", body, opset, wq=(16, 16), wk=(16, 16))
    quantized, x = quantize(model, mode="dynamic", activations="int8"), normal(3, 2, 8, 16) / 2
    assert steps(quantized)["attention"] == 1
    assert error(in_onnxruntime(quantized, x, optimize=True), in_quantkit(quantized, x)) < 0.01
