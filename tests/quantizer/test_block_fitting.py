"""What data buys in weight-only mode: GPTQ, channel scales, and the fit toward the float model."""

import numpy as np
import pytest

import quantkit as qk
from quantkit.graph.loading import load
from quantkit.graph.metadata import read_metadata
from quantkit.quantizer.spec import QuantSpec
from quantkit.quantizer.weights import fitting
from quantkit.quantizer.weights.blocks import Feedback, dequantized, round_blocks, round_blocks_with_gptq
from tests.quantizer.networks import error, in_onnxruntime, in_quantkit, network, normal, quantize

INT4 = QuantSpec("int4", symmetric=True, axis=1, block_size=32)
UNEVEN = np.exp(normal(64, 1, seed=5))


def correlated(rows, features=64, seed=1):
    return (
        normal(rows, 8, seed=seed) @ normal(8, features, seed=0) / 3
        + normal(rows, features, seed=seed + 9) / 8
    )


def fitted(model, data, **options):
    return quantize(model, data, **{"mode": "weight_only", "weights": "int4", "effort": "normal"} | options)


def true_error(quantized, model, x):
    return error(in_onnxruntime(quantized, x), in_onnxruntime(model, x))


def rescaled(quantized):
    return {name for group in read_metadata(load(quantized)).get("rescaled", []) for name in group["tensors"]}


@pytest.mark.parametrize("dtype", ["int4", "int8"])
def test_searched_scales_beat_the_peaks(dtype):
    weights, spec = normal(80, 200), QuantSpec(dtype, symmetric=True, axis=1, block_size=32)
    plain, searched = (dequantized(*round_blocks(weights, spec, search=x), 32) for x in (False, True))
    assert error([searched], [weights]) < 0.96 * error([plain], [weights])


def test_gptq_on_uncorrelated_inputs_rounds_to_nearest():
    weights = normal(80, 20)
    ours = round_blocks_with_gptq(weights, INT4, Feedback.of(np.eye(80), 32))
    for one, other in zip(ours, round_blocks(weights, INT4, search=True), strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-6)


def test_the_fit_undoes_an_error_of_the_input_and_of_the_residual():
    z, weights, moments = normal(4000, 64), normal(64, 16, seed=2), fitting.Moments(64, 32, 16)
    x, s = z + np.roll(z, 1, axis=1) / 4, 8 * normal(4000, 16, seed=3)
    r = s + z[:, :16]
    moments.add((x, z), (r, s))
    spec, spans = QuantSpec("int8", True, 1, 32), moments.solve(moments.sizes(), np.ones(64, "f"), 32)
    result, wanted = dequantized(*fitting.round_fitted(weights, spec, spans), 32), x @ weights + r
    assert error([z @ result + s], [wanted]) < 0.25 * error([z @ weights + s], [wanted])


@pytest.mark.parametrize(("features", "width"), [(64, 3072), (75, 3072), (20, 3072), (150, 64)])
@pytest.mark.parametrize("weights", ["int4", "int8"])
def test_data_lowers_the_error_on_other_data(features, width, weights, monkeypatch):
    monkeypatch.setattr(fitting, "_WIDTH", width)
    monkeypatch.setattr(fitting, "_FILTERS", 40)
    model = network(
        f"(float[N, {features}] x) => (float[N, 24] y)",
        "h = Gemm<transB=1>(x, a, b) t = Tanh(h) y = MatMul(t, c)",
        21, a=normal(48, features) / 16, b=(48,), c=(48, 24),
    )  # fmt: skip
    blind, taught = (fitted(model, x, weights=weights) for x in (None, correlated(600, features)))
    x = correlated(200, features, seed=2)
    assert true_error(taught, model, x) < 0.7 * true_error(blind, model, x)
    actual = error(in_quantkit(taught, x), in_onnxruntime(model, x))
    assert taught.report.output_error == pytest.approx(actual, rel=0.25)


@pytest.mark.parametrize("data", [normal(2, 64), normal(12, 64), np.zeros((8, 64), "f")], ids=len)
def test_a_few_samples_do_little_harm(data):
    model = network(
        "(float[N, 64] x) => (float[N, 64] y)",
        "h = MatMul(x, a) y = MatMul(h, b)",
        21,
        a=(64, 64),
        b=(64, 64),
    )
    x = normal(200, 64, seed=7)
    assert true_error(fitted(model, data), model, x) < 1.1 * true_error(fitted(model, None), model, x)


SOURCES = {
    "a layer norm": ("h = LayerNormalization(x, gain, bias)", {"h"}),
    "a norm that is spelled out": ("t = Tanh(x) m = Mul(t, gain) h = Add(m, bias)", {"m", "h"}),
    "a Gemm and a ReLU": ("g = Gemm<transB=1>(x, a, bias) h = Relu(g)", {"g", "h"}),
    "a gated unit": ("u = MatMul(x, a) s = Sigmoid(x) h = Mul(s, u)", {"u", "h"}),
    "a GELU": ("g = MatMul(x, a) h = Gelu(g)", set()),
    "a bias of one number": ("g = MatMul(x, a) h = Add(g, one)", set()),
    "a square": ("g = MatMul(x, a) h = Mul(g, g)", set()),
}


def reading(source, outputs=""):
    return network(
        f"(float[N, 64] x) => (float[N, 32] y{outputs})",
        f"{source} y = MatMul(h, w)",
        21, w=normal(64, 32) * UNEVEN, a=(64, 64), gain=(64,), bias=(64,), one=1.0,
    )  # fmt: skip


@pytest.mark.parametrize("name", SOURCES)
def test_channel_scales_are_folded_into_what_can_take_them(name):
    source, tensors = SOURCES[name]
    quantized = fitted(model := reading(source), normal(64, 64), weights="int8")
    assert rescaled(quantized) == tensors
    assert true_error(quantized, model, normal(64, 64, seed=2)) < 0.015


def test_channel_scales_leave_an_output_and_an_excluded_node_alone():
    source, x = SOURCES["a Gemm and a ReLU"][0], normal(64, 64)
    assert not rescaled(fitted(reading(source, ", float[N, 64] h"), x))
    assert not rescaled(fitted(reading(source), x, exclude=["g"]))


@pytest.mark.parametrize("large", ["a", "b"])
def test_a_layer_that_max_error_keeps_in_float_gets_the_channel_scales_too(large):
    weights = {"a": normal(64, 64), "b": normal(64, 64, seed=2) * UNEVEN}
    x = normal(64, 64)
    model = network(
        "(float[N, 64] x) => (float[N, 64] y)",
        "g = Gemm<transB=1>(x, a) h = Relu(g) y = Gemm<transB=1>(h, b)",
        21, **weights | {large: weights[large] ** 3},
    )  # fmt: skip
    limit = 0.95 * fitted(model, x).report.output_error
    quantized = fitted(model, x, max_error=limit)
    assert len(quantized.report.promoted) == 1
    assert rescaled(quantized)
    assert true_error(quantized, model, x) < limit


def test_compare_allows_for_the_channel_scales():
    model, x = reading(SOURCES["a gated unit"][0]), normal(64, 64)
    layers = qk.compare(model, fitted(model, x, weights="int8"), x).layers
    assert len(layers) == 2
    assert min(layer.accumulated_sqnr for layer in layers) > 35


def test_rows_that_the_two_models_pick_differently_are_not_fitted_to_each_other():
    model = network(
        "(float[N, 64] x) => (float[M, 32] y)",
        """
        h = MatMul(x, a)
        first = Gather<axis=1>(h, zero)
        positive = Greater(first, limit)
        kept = Compress<axis=0>(x, positive)
        y = MatMul(kept, b)
        """,
        21, a=(64, 64), b=(64, 32), zero=0, limit=0.0,
    )  # fmt: skip
    quantized, x = (
        fitted(model, normal(2000, 64)),
        np.sign(load(model).constants["a"][:, :1].T) + normal(50, 64) / 2,
    )
    assert true_error(quantized, model, x) < 1.2 * true_error(fitted(model, None), model, x)


def test_the_reported_error_is_not_that_of_the_samples_that_were_fitted():
    model = network("(float[N, 256] x) => (float[N, 64] y)", "y = MatMul(x, a)", 21, a=(256, 64))
    quantized, x = fitted(model, normal(48, 256)), normal(200, 256, seed=2)
    assert quantized.report.output_error == pytest.approx(true_error(quantized, model, x), rel=0.1)
    assert not quantized.report.warnings
    assert "fitted weights come from only 4" in fitted(model, normal(4, 256)).report.warnings[0]
