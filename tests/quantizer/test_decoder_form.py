"""The weight-only passes give a causal decoder one form, and leave any other attention alone."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16

import quantkit as qk
from quantkit.graph.decoder import context_length
from quantkit.graph.loading import load
from quantkit.quantizer.passes import decoder
from tests.decoders import CONTEXT, VOCABULARY, canonical, feed, gpt2, llama, with_sizes, with_window
from tests.qdq_builder import needs_opset

LAYER_KINDS = {"Add", "Attention", "Gather", "MatMul"}
OF_FAMILY = {
    llama: {"Mul", "RMSNormalization", "RotaryEmbedding", "Sigmoid"},
    gpt2: {"Gelu", "LayerNormalization", "Split"},
}


def run(model, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def kinds(model):
    return Counter(node.op_type for node in model.graph.node)


def assert_same_function(model, rewritten):
    names = {value.name for value in model.graph.input}
    past, padding = 3 * ("past_key_values.0.key" in names), 4 * ("attention_mask" in names)
    inputs = feed(model, 6, past, padding=padding)
    real = np.ones((2, past + 6), bool)
    real[0, :padding] = False
    (wanted, *wanted_cache), (got, *cache) = run(model, inputs), run(rewritten, inputs)
    assert np.isfinite(got).all()
    np.testing.assert_allclose(got[real[:, past:]], wanted[real[:, past:]], atol=1e-4)
    for a, b in zip(cache, wanted_cache, strict=True):
        np.testing.assert_allclose(a.swapaxes(1, 2)[real], b.swapaxes(1, 2)[real], atol=1e-4)


@pytest.mark.parametrize("opset", [18, 23])
@pytest.mark.parametrize("family", [llama, gpt2])
def test_each_spelling_gives_the_one_form(family, opset):
    model = family(opset=opset)
    rewritten = canonical(model)
    onnx.checker.check_model(rewritten, full_check=True)
    assert_same_function(model, rewritten)
    graph = load(rewritten)
    assert graph.opset == 23
    learned = set()
    for node in graph:
        if node.kind == "Gather" or not learned.isdisjoint(node.inputs):
            learned.update(node.outputs)
    assert {graph.producer(name).kind for name in learned} == LAYER_KINDS | OF_FAMILY[family]
    attentions = [node for node in graph if node.kind == "Attention"]
    for layer, node in enumerate(attentions):
        assert node.inputs[4:] == (f"past_key_values.{layer}.key", f"past_key_values.{layer}.value")
        assert node.outputs[1:] == (f"present.{layer}.key", f"present.{layer}.value")
        assert all(graph.consumers(past) == (node,) for past in node.inputs[4:])
        assert (node.get("is_causal"), node.get("scale")) == (1, pytest.approx(0.25))
    (mask,) = {node.inputs[3] for node in attentions}
    assert Counter(x.kind for x in graph.ancestors([mask])) == Counter(
        ["Cast", "Unsqueeze", "Shape", "Concat", "Expand"]
    )
    assert kinds(rewritten)["Cos"] == (family is llama)
    assert kinds(canonical(rewritten)) == kinds(rewritten)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (llama, {"biases": True, "head_norms": True, "opset": 18}),
        (llama, {"turned": 8, "opset": 18}),
        (llama, {"turned": 12, "interleaved": 1}),
        (llama, {"magnitude": 1.2, "kv_heads": 1}),
        (llama, {"cache": False, "magnitude": 1.2, "opset": 18}),
        (llama, {"mask": False, "positions": False}),
        (llama, {"window": CONTEXT}),
        (llama, {"context": None}),
        (gpt2, {"cache": False, "mask": False, "positions": False}),
        (gpt2, {"context": None, "window": CONTEXT, "opset": 18}),
    ],
)
def test_variants(family, options):
    model = family(layers=1, **options)
    rewritten = canonical(model)
    (attention,) = (node for node in load(rewritten) if node.kind == "Attention")
    assert attention.get("is_causal")
    assert bool(attention.input(3)) == options.get("mask", True)
    assert not kinds(rewritten)["Transpose"]
    assert_same_function(model, rewritten)


def test_heads_that_are_cut_from_one_projection():
    model = llama(layers=1, joint=True, kv_heads=4, turned=4, opset=18)
    rewritten = canonical(model)
    assert (kinds(rewritten)["Attention"], kinds(rewritten)["Shape"]) == (1, 1)
    assert_same_function(model, rewritten)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"window": CONTEXT - 1}, "has a sliding window"),
        ({"window": 32768, "context": None, "opset": 18}, "has a sliding window"),
        ({"window": 4096, "context": 8192, "cache": False}, None),
        ({"slope": 0.01}, "ALiBi"),
        ({"slope": 0.01, "opset": 18}, "ALiBi"),
    ],
    ids=str,
)
def test_another_mask_stays_and_a_warning_says_why(options, reason):
    model = llama(layers=1, **options)
    rewritten = canonical(model)
    assert not any(node.get("is_causal") for node in load(rewritten))
    assert_same_function(model, rewritten)
    if reason:
        with pytest.warns(qk.QuantkitWarning, match=f"left as the exporter wrote it, because .*{reason}"):
            qk.quantize(model, mode="weight_only", effort="fast")


def test_a_window_of_no_earlier_token_is_a_window():
    needs_opset(25)
    assert not any(node.get("is_causal") for node in load(canonical(with_window(llama(layers=1), 0))))


def test_the_warning_names_a_cache_in_float16():
    with pytest.warns(qk.QuantkitWarning, match="its cache is float16"):
        qk.quantize(convert_float_to_float16(gpt2(layers=1, opset=18)), mode="weight_only", effort="fast")


@pytest.mark.parametrize("family", [llama, gpt2])
def test_a_model_for_one_token_at_a_time(family):
    model = with_sizes(family(layers=1, opset=18), tokens=1)
    rewritten, inputs = canonical(model), feed(model, 1, 9, padding=2)
    assert (kinds(rewritten)["Attention"], kinds(rewritten)["Transpose"]) == (1, 0)
    for found, expected in zip(run(rewritten, inputs), run(model, inputs), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_an_encoder_with_logits_for_each_token_needs_no_newer_opset():
    assert load(canonical(llama(layers=1, cache=False, causal=False, opset=18))).opset == 21


def test_a_table_of_positions_gives_the_context_length():
    assert context_length(load(canonical(gpt2(layers=1, context=None)))) == CONTEXT


def test_a_rewrite_that_is_wrong_only_with_padding_is_undone(monkeypatch):
    monkeypatch.setattr(decoder, "padding_mask", lambda op: "")
    report = qk.quantize(llama(layers=1), mode="weight_only").report
    assert report.undone_passes == ("fuse_causal_attention",)


def test_the_file_has_a_tied_table_once_and_keeps_the_context_length():
    model = qk.quantize(llama(opset=18), mode="weight_only", weights="int4").to_onnx()
    assert kinds(model)["Attention"] == 2
    assert sum(sorted(x.dims) == [64, VOCABULARY] for x in model.graph.initializer) == 1
    assert {x.key: x.value for x in model.metadata_props}["context_length"] == str(CONTEXT)
