"""Automatic mixed precision."""

import json

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node, make_tensor_value_info

import quantkit as qk
from quantkit.errors import OptionError, QuantkitWarning
from quantkit.quantizer.precision import search
from quantkit.quantizer.precision.ranking import Harm
from tests.quantizer.networks import (
    error,
    float_nodes,
    in_onnxruntime,
    in_quantkit,
    network,
    normal,
    quantize,
)

SIGNATURE = "(float[n,8] x) => (float[n,8] y)"
DATA, FRESH = normal(96, 8), normal(200, 8, seed=2)


def lifted(layers, lift):
    """A chain of layers. One tensor lies far from zero, and so has few steps for what varies in it."""
    turns = {f"w{i}": np.linalg.qr(normal(8, 8, seed=i))[0] for i in range(layers)}
    turns["w2"] = np.eye(8, dtype="f")
    body = " ".join(f"h{i + 1} = Gemm(h{i}, w{i}, b{i})" for i in range(layers))
    biases = {f"b{i}": np.full(8, {1: lift, 2: -lift}.get(i, 0), "f") for i in range(layers)}
    return network(SIGNATURE, body.replace("h0", "x").replace(f"h{layers} ", "y "), **turns, **biases)


def true_error(quantized, model):
    return error(in_quantkit(quantized, FRESH), in_onnxruntime(model, FRESH))


def promoted(quantized):
    return [(entry.name, entry.dtype) for entry in quantized.report.promoted]


@pytest.mark.parametrize(("activations", "wide"), [("uint8", "uint16"), ("int8", "int16")])
def test_only_the_harmful_tensor_gets_16_bits(activations, wide):
    model = lifted(5, 300)
    plain = quantize(model, DATA, activations=activations, max_error=None)
    assert not plain.report.promoted
    assert true_error(plain, model) > 0.2
    mixed = quantize(model, DATA, activations=activations)
    assert promoted(mixed) == [("h2", wide)]
    assert true_error(mixed, model) < 0.05
    report = mixed.report
    assert (report.int8_share, report.warnings) == (1, ())
    assert report.unpromoted_error == plain.report.output_error
    assert report.promotion_cost == report.promoted[0].cost > 0
    assert "1 tensor in 16 bits" in str(report)
    assert json.loads(json.dumps(report.to_dict()))["promoted"][0]["kind"] == "tensor"


def test_a_target_without_16_bit_kernels_gets_float():
    mixed = quantize(model := lifted(5, 300), DATA, target="onednn")
    assert promoted(mixed) == [("h3", "float32")]
    assert "max_error" in float_nodes(mixed)["h3"]
    assert mixed.to_onnx().opset_import[0].version < 21
    assert true_error(mixed, model) < 0.05


def test_float_where_16_bits_are_not_enough():
    mixed = quantize(model := lifted(5, 1e5), DATA)
    assert ("h3", "float32") in promoted(mixed)
    assert true_error(mixed, model) < 0.1


def test_a_lower_limit_promotes_more():
    model = lifted(6, 0)
    loose, tight = quantize(model, DATA), quantize(model, DATA, max_error=0.015)
    assert not loose.report.promoted
    assert tight.report.output_error <= 0.015 < loose.report.output_error
    assert true_error(tight, model) < true_error(loose, model)


@pytest.mark.parametrize(("effort", "expected"), [("normal", [("h2", "uint16")]), ("fast", [])])
def test_a_cheap_gain_is_taken_below_the_limit(effort, expected):
    mixed = quantize(lifted(26, 70), DATA[:32], effort=effort, max_error=0.15, method="minmax")
    assert promoted(mixed) == expected


@pytest.mark.parametrize(("suspect", "expected"), [("h2", [("h2", "uint16")]), ("h9", [])])
def test_a_trial_decides_a_near_miss(monkeypatch, suspect, expected):
    """Only the first does harm, and far more than the estimate says."""
    monkeypatch.setattr(search, "measure_harm", lambda job, *_, **__: Harm(job.worst_error, {suspect: 0.07}))
    mixed = quantize(lifted(26, 70), DATA[:32], effort="normal", max_error=0.15, method="minmax")
    assert promoted(mixed) == expected


def test_a_limit_that_cannot_be_met_is_a_warning():
    with pytest.warns(QuantkitWarning, match=r"max_error=1e-05 cannot be met.*always stays in int8"):
        mixed = quantize(lifted(3, 0), DATA, max_error=1e-5)
    assert mixed.report.int8_share > 0


def test_quiet_bands_survive_a_logarithm():
    body = "c = MatMul(x, u) p = Mul(c, c) m = MatMul(p, bands) l = Log(m) y = MatMul(l, v)"
    model = network(SIGNATURE, body, u=(8, 16), bands=np.eye(8, dtype="f").repeat(2, axis=0), v=(8, 8))
    x = DATA * np.logspace(-4, 0, len(DATA), dtype="f")[:, None]
    assert error(in_quantkit(quantize(model, x), x, fallback="ignore"), in_onnxruntime(model, x)) < 0.1


SIZES = np.logspace(-2, 4, 8, dtype="f")
RAW = network(
    SIGNATURE,
    "first = MatMul(x, u) r = Relu(first) y = MatMul(r, v)",
    21,
    u=normal(8, 32) / SIZES[:, None],
    v=(32, 8),
)


@pytest.mark.parametrize("mode", ["dynamic", "weight_only"])
@pytest.mark.parametrize("limits", [{}, {"max_error": None, "budget": qk.Budget(min_agreement=0.9)}])
def test_every_mode_has_the_search(mode, limits):
    mixed, x = quantize(RAW, DATA * SIZES, mode=mode, **limits), FRESH * SIZES
    assert promoted(mixed) == [("first", "float32")]
    assert error(in_quantkit(mixed, x, fallback="ignore"), in_onnxruntime(RAW, x)) < 0.05


def test_without_data_raw_features_are_known_by_their_weights():
    mixed, x = quantize(RAW, mode="dynamic"), FRESH * SIZES
    assert "unlike units" in mixed.report.warnings[0]
    assert error(in_quantkit(mixed, x), in_onnxruntime(RAW, x)) < 0.05


def test_compare_blames_the_same_tensor_and_its_advice_works():
    model = lifted(5, 300)
    result = qk.compare(model, quantize(model, DATA, max_error=None), FRESH)
    assert result.verdict.startswith("Poor")
    assert [layer.tensor for layer in result.layers if layer.tensor_harm > 0.9] == ["h2"]
    assert any(line.endswith(": --exclude h3") for line in result.advice)
    assert true_error(quantize(model, DATA, max_error=None, exclude=["h3"]), model) < 0.05


@pytest.mark.parametrize("limit", [0, -1, float("nan"), "0.1", True])
def test_a_limit_that_means_nothing_is_refused(limit):
    with pytest.raises(OptionError, match="max_error"):
        qk.quantize(RAW, DATA, max_error=limit)


def test_a_limit_without_data_is_refused():
    model = network("(float[n,8] x) => (float[n,8] y)", "y = MatMul(x, w)", w=(8, 8))
    with pytest.raises(OptionError, match="max_error needs samples"):
        qk.quantize(model, mode="dynamic", max_error=0.01)


def test_dynamic_mode_sees_more_than_the_first_batches():
    weights = normal(32, 8)
    weights[0] /= 1000
    model = network("(float[n,32] x) => (float[n,8] y)", "y = MatMul(x, w)", w=weights)
    batches = [{"x": normal(4, 32, seed=seed)} for seed in range(48)]
    for batch in batches[8:]:
        batch["x"][:, 0] *= 300
    assert qk.quantize(model, batches, mode="dynamic", max_error=None).report.output_error > 0.1


@pytest.mark.parametrize("limit", [1e-300, 5e-324])
def test_the_least_limit_is_only_out_of_reach(limit):
    assert "cannot be met" in quantize(lifted(3, 0), DATA[:16], max_error=limit).report.warnings[0]


def test_a_limit_that_looks_like_a_percentage_gets_a_warning():
    (warning,) = quantize(lifted(3, 0), DATA[:16], max_error=5).report.warnings
    assert warning == "max_error=5 accepts an error of 500%. For 5%, give 0.05."


@pytest.mark.parametrize(
    ("samples", "mode", "count"), [(3, "static", 1), (8, "static", 0), (3, "dynamic", 0)]
)
def test_ranges_from_few_samples_get_a_warning(samples, mode, count):
    warnings = quantize(lifted(3, 0), DATA[:samples], mode=mode).report.warnings
    assert ["only 3 calibration samples" in warning for warning in warnings] == [True] * count


def labelling(model):
    model.graph.node.append(make_node("ArgMax", ["y"], ["label"], axis=1, keepdims=0))
    model.graph.output[0].CopyFrom(make_tensor_value_info("label", TensorProto.INT64, ["n"]))
    return model


def test_a_near_tie_among_labels_promotes_nothing():
    report = quantize(labelling(lifted(5, 0)), DATA).report
    assert report.output_error > 0.1, "some label must change"
    assert not report.promoted
    assert not any("cannot be met" in warning for warning in report.warnings)


def test_labels_get_the_promotions_that_their_scores_need():
    assert promoted(quantize(labelling(lifted(5, 300)), DATA)) == [("h2", "uint16")]


def test_what_follows_a_promoted_fc_stays_on_kernels():
    body = "a = MatMul(x, e) b = Mul(a, sizes) h = MatMul(b, u) i = Add(h, c) g = Gelu(i) y = MatMul(g, v)"
    weights = {"e": (8, 8), "u": normal(8, 32) / SIZES[:, None], "c": (32,), "v": (32, 8)}
    mixed = quantize(model := network(SIGNATURE, body, 20, sizes=SIZES, **weights), DATA, mode="dynamic")
    assert promoted(mixed) == [("h", "float32")]
    assert [step.nodes for step in qk.explain(mixed, backend="native") if step.fallback] == []
    assert error(in_quantkit(mixed, FRESH, "native"), in_onnxruntime(model, FRESH)) < 0.05
