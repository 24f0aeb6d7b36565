import json
import math
import re

import numpy as np
import onnx
import pytest

import quantkit as qk
from quantkit.data import demo
from quantkit.report.metrics import Classes, Noise
from tests.qdq_builder import Builder, normal
from tests.quantizer.networks import network, quantize
from tests.quantizer.test_encoders import encoder, sentences

IMAGES = demo.load()
X, LABELS = IMAGES.test[:100], IMAGES.labels[:100]


@pytest.fixture(scope="module")
def int8():
    return qk.quantize(demo.MODEL, IMAGES.calibration[:64])


@pytest.fixture(scope="module")
def result(int8):
    one_shot = ((X[start : start + 30], LABELS[start : start + 30]) for start in range(0, 100, 30))
    return qk.compare(demo.MODEL, int8, one_shot, metric=lambda run: run(X)["logits"].max())


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)


def test_the_figures_equal_a_direct_computation(int8, result):
    exact, rounded = (qk.Session(m).run(X)["logits"].astype(np.float64) for m in (demo.MODEL, int8))
    p, q = softmax(exact), softmax(rounded)
    assert result.samples == 100
    assert result.agreement == np.mean(exact.argmax(1) == rounded.argmax(1))
    assert result.kl == pytest.approx((p * np.log(p / q)).sum(1).mean(), rel=1e-3)
    sqnr = 20 * np.log10(np.linalg.norm(exact) / np.linalg.norm(exact - rounded))
    assert result.sqnr == {"logits": pytest.approx(sqnr, abs=0.01)}
    assert [result.float_top1, result.int8_top1] == [np.mean(y.argmax(1) == LABELS) for y in (exact, rounded)]
    assert [result.float_metric, result.int8_metric] == pytest.approx([exact.max(), rounded.max()])
    assert result.int8_bytes == int8.to_onnx().ByteSize()
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["layers"][0]["op"] == "input"


def test_every_conv_and_fc_is_a_layer_that_matches_its_float_tensor(result):
    weighted = {node.name for node in onnx.load(demo.MODEL).graph.node if node.op_type in ("Conv", "Gemm")}
    assert weighted <= {layer.node for layer in result.layers}
    assert min(min(layer.own_sqnr, layer.accumulated_sqnr) for layer in result.layers) > 20


def test_a_damaged_layer_is_blamed_and_those_after_it_only_inherit(int8):
    model = int8.to_onnx()
    conv = next(node for node in model.graph.node if node.name == "/widen/widen.0/Conv")
    weights = next(node for node in model.graph.node if node.output[0] == conv.input[1]).input[0]
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == weights)
    tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) // 32 * 32, weights))
    result = qk.compare(demo.MODEL, model, X)
    assert [layer.node for layer in result.layers if layer.own_sqnr < 20] == [conv.name]
    assert result.layers[-1].accumulated_sqnr < 20
    assert max(result.layers, key=lambda layer: layer.layer_harm).node == conv.name
    assert any(line.endswith(f"--exclude {conv.name}") for line in result.advice)


def test_data_unlike_the_calibration_shows_as_clipping(int8):
    result = qk.compare(demo.MODEL, int8, X[:32] * 3)
    first = result.layers[0]
    assert first.clipped == pytest.approx(np.mean(X[:32] * 3 > first.range[1]), abs=0.005)
    assert any("outside the range" in line for line in result.advice)


def test_a_fixed_batch_size_counts_no_sample_twice(int8, result):
    models = [onnx.load(demo.MODEL), int8.to_onnx()]
    for model in models:
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 8
    fixed = qk.compare(*models, X, LABELS)
    assert (fixed.samples, fixed.int8_top1) == (100, result.int8_top1)
    assert fixed.sqnr == pytest.approx(result.sqnr, abs=0.01)


def test_a_model_without_class_scores(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        g (float[n, 1, 6, 6] x) => (float[n, 1, 6, 6] y) <float[1, 1, 1, 1] w = {2}> { y = Conv(x, w) }""")
    x = X[:, :, 10:16, 10:16]
    result = qk.compare(model, model, x)
    assert (result.agreement, result.kl, result.int8_top1, result.sqnr) == (None, None, None, {"y": math.inf})
    assert result.to_dict()["sqnr"] == {"y": None}
    result.save_html(tmp_path / "page.html")
    with pytest.raises(qk.DataError, match="class scores"):
        qk.compare(model, model, x, LABELS)
    with pytest.raises(qk.ModelError, match="made from"):
        qk.compare(demo.MODEL, model, x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": LABELS[:9]}, "9 labels for 8 samples"),
        ({"labels": LABELS[:8] + 1}, "A label is 10"),
        ({"output": "scores"}, "'logits'"),
        ({"metric": "top1"}, "function"),
    ],
)
def test_bad_arguments(int8, options, message):
    with pytest.raises(qk.QuantkitError, match=message):
        qk.compare(demo.MODEL, int8, X[:8], **options)


def test_swapped_models_are_refused(int8):
    with pytest.raises(qk.ModelError, match="float model first"):
        qk.compare(int8, demo.MODEL, X)


def test_the_page_is_whole_and_needs_nothing_else(result, tmp_path):
    result.save_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert not re.search(r'src=|href="[^#]|url\(|@import|<script', page)
    assert page.count('class="histogram"') == sum(layer.range is not None for layer in result.layers)
    assert all(node in page for step in result.steps for node in step.nodes)
    assert f"{result.agreement:.1%}" in page
    assert result.verdict.startswith("Good")
    assert page.index('class="verdict">Good') < page.index("<table") < page.index("<dt>SQNR")


def test_probabilities_and_logits_give_the_same_divergence():
    logits = np.random.default_rng(0).normal(size=(2, 5, 4))
    of_logits, of_probabilities = Classes(), Classes()
    of_logits.add(*logits)
    of_probabilities.add(*map(softmax, logits))
    assert of_probabilities.divergence == pytest.approx(of_logits.divergence)


def test_a_shared_infinity_is_no_error_but_another_shape_is_not_comparable():
    noise = Noise()
    noise.add(np.array([10, -np.inf]), np.array([9, -np.inf]))
    assert noise.sqnr == pytest.approx(20)
    noise.add(np.ones(2), np.ones(3))
    assert math.isnan(noise.sqnr)


def test_a_dynamic_model_has_a_layer_for_each_fc_and_blames_the_right_one():
    b = Builder()
    x = b.input(["n", 5, 64])
    for seed, name in enumerate(["first", "outliers", "last"]):
        weights = normal(64, 64, seed=seed) / 8
        if name == "outliers":  # One huge weight, for an input that is always 0, coarsens all the others.
            weights[0] = 100
        bias = normal(64) - np.float32(1000) * (np.arange(64) == 0)
        x = b.node("Relu", b.node("Add", b.node("MatMul", x, weights, name=name), bias.astype(np.float32)))
    model = b.model(x)
    int8 = qk.quantize(model, mode="dynamic", effort="fast")
    result = qk.compare(model, int8, normal(4, 5, 64))
    assert [layer.node for layer in result.layers[:3]] == ["first", "outliers", "last"]
    assert min(result.layers, key=lambda layer: layer.own_sqnr).node == "outliers"
    assert not any("--min-agreement" in line for line in result.advice)
    with pytest.raises(qk.ModelError, match="float model first"):
        qk.compare(int8, model, normal(4, 5, 64))


def test_a_tensor_that_the_quantizer_rescales_in_a_node_of_its_own_keeps_its_row():
    b, gains = Builder(), np.where(np.arange(32) == 0, 60, 1).astype(np.float32)
    normed = b.node("LayerNormalization", b.input(["n", 5, 32]), gains, np.zeros(32, np.float32), name="norm")
    product = b.node("MatMul", normed, normal(32, 32) / gains[:, None], name="fc")
    model = b.model(product, b.node("Neg", normed))
    int8 = qk.quantize(model, normal(64, 5, 32))
    assert '"original"' in int8.to_onnx().metadata_props[0].value
    layers = {layer.node: layer for layer in qk.compare(model, int8, normal(8, 5, 32, seed=1)).layers}
    assert layers["norm"].range
    assert min(layers["norm"].own_sqnr, layers["fc"].own_sqnr) > 30


def test_embeddings_get_a_cosine_and_a_recall():
    b = Builder()
    model, x = (
        b.model(b.node("Tanh", b.node("MatMul", b.input(["n", 32]), normal(32, 32) / 4))),
        normal(60, 32),
    )
    int8 = qk.quantize(model, x, effort="fast")
    pair = [next(iter(qk.Session(m).run(x).values())).astype(np.float64) for m in (model, int8)]
    exact, rounded = (y / np.linalg.norm(y, axis=1, keepdims=True) for y in pair)
    nearest = [np.argsort(-y @ y.T)[:, 1:11] for y in (exact, rounded)]
    result = qk.compare(model, int8, x)
    assert result.cosine == pytest.approx((exact * rounded).sum(1).mean(), abs=1e-6)
    assert result.recall_at_10 == pytest.approx(
        np.mean([len({*a} & {*b}) / 10 for a, b in zip(*nearest, strict=True)])
    )
    assert result.agreement is None


@pytest.mark.parametrize("side", [1, -1], ids=["right", "left"])
def test_padding_counts_for_nothing(side):
    model, padded = encoder(), {name: x[:, ::side] for name, x in sentences(9).items()}
    model.graph.output.append(onnx.helper.make_tensor_value_info("p", onnx.TensorProto.FLOAT, [None] * 4))
    quantized = quantize(model, mode="weight_only", weights="int4")
    real = padded["mask"] > 0
    alone = [{name: x[row, real[row]][None] for name, x in padded.items()} for row in range(len(real))]
    found, expected = (qk.compare(model, quantized, data) for data in (padded, alone))
    assert found.sqnr["y"] == pytest.approx(expected.sqnr["y"], rel=1e-3)
    assert found.cosine == pytest.approx(expected.cosine, rel=1e-5)
    assert found.output_errors["y"] == pytest.approx(expected.output_errors["y"], rel=1e-3)
    assert "the quantized model" in found.verdict


def test_a_tied_output_layer_that_was_centered_is_not_blamed():
    table, shift = normal(50, 32), np.where(np.arange(32) == 3, 50, 0).astype("f")
    model = network(
        "(int64[n,t] ids) => (float[n,t,50] y)",
        "e = Gather(table, ids) h = LayerNormalization(e, gain, shift) p = MatMul(h, head) y = Add(p, bias)",
        table=table, head=table.T, gain=np.ones(32, "f"), shift=shift, bias=(50,),
    )  # fmt: skip
    ids = np.random.default_rng(0).integers(50, size=(16, 8))
    quantized = quantize(model, ids, mode="weight_only")
    assert "p" not in {name for node in quantized.to_onnx().graph.node for name in node.output}
    assert min(layer.own_sqnr for layer in qk.compare(model, quantized, ids).layers) > 40


def test_a_single_score_has_no_cosine():
    model, x = network("(float[n,8] x) => (float[n,1] y)", "y = MatMul(x, w)", w=(8, 1)), normal(32, 8)
    assert qk.compare(model, quantize(model, x), x).cosine is None


def test_class_scores_have_no_recall(result):
    assert result.recall_at_10 is None
