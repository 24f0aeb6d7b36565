"""Decoders in weight-only mode: their text, and the text that they sample themselves."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from onnx import helper, numpy_helper

import quantkit as qk
from quantkit.graph.loading import load
from quantkit.progress import silent
from quantkit.quantizer.calibration import text
from tests.decoders import VOCABULARY, feed, gpt2, llama
from tests.quantizer.networks import error, onnxruntime_session, quantize

IDS = np.random.default_rng(1).integers(VOCABULARY, size=(32, 64))
INT4 = {"mode": "weight_only", "weights": "int4", "effort": "normal"}


@cache
def without_data(make):
    return quantize(make(context=64), **INT4)


def errors(quantized, model):
    """Of the logits and of the cache, after a cache that the float model could have made."""
    given = feed(model, tokens=48, past=4, batch=4, seed=5)
    ours, theirs = (onnxruntime_session(x).run(None, given) for x in (quantized.to_onnx(), model))
    return error(ours[:1], theirs[:1]), error(ours[1:], theirs[1:])


@pytest.mark.parametrize("make", [llama, gpt2])
def test_text_lowers_the_error_and_the_cache_keeps_its_meaning(make):
    model = make(context=64)
    blind, _ = errors(quantize(model, **INT4 | {"effort": "fast"}), model)
    for quantized in (without_data(make), quantize(model, IDS, **INT4)):
        of_logits, of_cache = errors(quantized, model)
        assert of_logits < blind
        assert of_cache < 0.2


@pytest.mark.parametrize("target", ["native", "openvino"])
@pytest.mark.parametrize("data", [IDS[:8], None], ids=["text", "no data"])
def test_huge_constant_channels_do_not_ruin_a_tied_output_layer(data, target):
    model = gpt2(context=64)
    shift = [node for node in model.graph.node if node.op_type == "LayerNormalization"][-1].input[2]
    (tensor,) = (x for x in model.graph.initializer if x.name == shift)
    outliers = np.where(np.arange(tensor.dims[0]) % 32 == 3, 100, numpy_helper.to_array(tensor))
    tensor.CopyFrom(numpy_helper.from_array(outliers, shift))
    quantized = quantize(model, data, mode="weight_only", effort="normal", target=target, max_error=None)
    ours, exact = (qk.Session(x).stream().run(IDS[-4:])["logits"] for x in (quantized, model))
    assert error([ours - exact.mean((0, 1))], [exact - exact.mean((0, 1))]) < 0.03
    assert "float" not in {step.backend for step in qk.explain(quantized)}
    assert (
        sum(x.dims in ([VOCABULARY, 64], [64, VOCABULARY]) for x in quantized.to_onnx().graph.initializer)
        == 1
    )


def test_a_decoder_without_data_samples_the_same_text_on_every_run():
    stages = set()
    again = quantize(llama(context=64), progress=lambda stage, *_: stages.add(stage), **INT4)
    assert again.to_onnx() == without_data(llama).to_onnx()
    assert {"Sampling text", "Fitting layers"} <= stages
    assert "sampled itself" in again.report.recipe
    assert again.report.output_errors.keys() == {"logits"}


def test_the_report_gives_the_divergence_that_compare_finds():
    model, text = llama(context=64), IDS[:2]
    quantized = quantize(model, text, **INT4 | {"effort": "fast"})
    assert quantized.report.kl == pytest.approx(qk.compare(model, quantized, text).kl, rel=0.01)
    assert f"KL divergence of {quantized.report.kl:.3g}" in str(quantized.report)


@pytest.mark.parametrize(
    ("output_error", "kl", "warning"),
    [
        (0.2, 0.07, None),
        (0.2, 0.15, "output error"),
        (0.1, 0.15, None),
        (0.1, 0.3, "KL"),
        (0.2, None, "output error"),
    ],
)
def test_a_decoder_is_judged_by_its_divergence(output_error, kl, warning):
    errors = {"output_error": output_error, "output_errors": {"logits": output_error}, "kl": kl}
    found = [text for text in replace(without_data(llama).report, **errors).warnings if "is large" in text]
    assert [warning in text for text in found] == [True] * bool(warning)


def with_logits(model, op, operand):
    (last,) = (node for node in model.graph.node if "logits" in node.output)
    last.output[0] = "raw"
    model.graph.initializer.append(numpy_helper.from_array(np.float32(operand), "operand"))
    model.graph.node.append(helper.make_node(op, ["raw", "operand"], ["logits"]))
    return model


def test_logits_that_are_not_numbers_have_no_divergence():
    model = with_logits(llama(context=64), "Add", [np.nan] + [0] * (VOCABULARY - 1))
    assert quantize(model, IDS[:2], **INT4 | {"effort": "fast"}).report.kl is None


def test_the_report_says_what_is_int4_and_why_the_rest_is_not():
    report = without_data(llama).report
    nodes = {node.name: node for node in report.nodes}
    assert {node.status for name, node in nodes.items() if name.endswith("_proj")} == {"int4"}
    assert (nodes["lm_head"].status, nodes["embed_tokens"].status) == ("int8", "int8")
    assert nodes["lm_head"].reason in str(report)
    assert report.int4_share / report.int8_share == pytest.approx(2 * 9 * 64 / VOCABULARY)
    assert report.int8_bytes == pytest.approx(without_data(llama).to_onnx().ByteSize(), rel=0.02)
    assert report.activations == "float32"


def test_sampled_text_follows_the_models_odds_whatever_the_batch(monkeypatch):
    graph = load(quantize(llama(context=16), mode="weight_only"))
    decoder = text.text_decoder(graph)
    texts = np.stack(text.sample_text(graph, decoder, 2048, silent))
    monkeypatch.setattr(text, "_MOST_ROWS", 5)
    np.testing.assert_array_equal(text.sample_text(graph, decoder, 256, silent), texts[:16])
    logits = qk.Session(graph).stream().run(texts)["logits"][:, :-1]
    logs = logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))
    surprise = -np.take_along_axis(logs, texts[:, 1:, None], axis=-1).mean()
    assert surprise == pytest.approx(-(np.exp(logs) * logs).sum(axis=-1).mean(), rel=0.06)


def test_text_that_is_all_padding_is_refused():
    with pytest.raises(qk.DataError, match="all padding"):
        qk.quantize(llama(), {"input_ids": IDS, "attention_mask": 0 * IDS}, **INT4)


def test_text_is_cut_at_the_context_length_and_loses_its_padding():
    decoder, mask = text.text_decoder(load(gpt2(context=40))), np.ones((2, 64), int)
    mask[0, :10] = 0
    windows = text.read_text([decoder.first_run(IDS[:2], mask)], decoder, "int4")
    rows = [row.tolist() for window in windows for row in window["input_ids"]]
    expected = IDS[0, 10:50], IDS[0, 50:], IDS[1, :40], IDS[1, 40:]
    assert sorted(rows) == sorted(row.tolist() for row in expected)


@pytest.mark.parametrize(
    "options", [{"cache": False}, {"tied": False, "mask": False, "positions": False}], ids=str
)
def test_other_interfaces(options):
    model = llama(context=64, layers=1, **options)
    given = {name: x for name, x in feed(model, 64, batch=16).items() if x.size}
    quantized = quantize(model, given, **INT4 | {"weights": "int8"})
    assert quantized.report.output_error < 0.03
    assert ("sampled itself" in quantized.report.recipe) == ("cache" not in options)


def test_a_token_past_the_vocabulary_is_a_clear_error():
    with pytest.raises(qk.DataError):
        quantize(llama(layers=1), IDS + VOCABULARY, **INT4)


def test_a_context_length_that_the_model_does_not_state_is_found():
    model = gpt2(layers=1, context=24, positions=False)
    del model.metadata_props[:]
    report = quantize(model, **INT4).report
    assert "sampled itself" in report.recipe


def test_the_measured_logits_lose_an_offset_that_changes_no_probability():
    logits = np.random.default_rng(0).standard_normal((2, 300, 16), np.float32)
    shifted = text.some_positions(logits + 100 * logits[..., :1])
    assert shifted.shape == (1, 150, 16)
    np.testing.assert_allclose(shifted, text.some_positions(logits), atol=1e-3)


@pytest.mark.parametrize("mask", [-1000, -1e4, -1e9, np.finfo(np.float32).min, -np.inf])
def test_barred_tokens_do_not_swamp_the_measured_logits(mask):
    logits = np.random.default_rng(0).standard_normal((1, 8, 16), np.float32)
    measured = text.some_positions(np.pad(logits, [(0, 0), (0, 0), (0, 4)], constant_values=mask))
    np.testing.assert_allclose(measured[..., :16], text.some_positions(logits), atol=1e-6)
    assert np.isneginf(measured[..., 16:]).all()
