"""`compare` judges a causal language model by its predictions of each next token."""

import numpy as np
import pytest

import quantkit as qk
from quantkit.graph.decoder import Decoder, cache_pairs
from quantkit.graph.loading import load
from quantkit.report import language
from tests.decoders import CONTEXT, VOCABULARY, gpt2, llama

TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=(3, 40))


def int4(model):
    return qk.quantize(model, mode="weight_only", weights="int4", effort="fast")


@pytest.fixture(scope="module")
def pair():
    return (model := llama(layers=1)), int4(model)


def log_probabilities(model):
    graph = load(model)
    feed = Decoder(graph.signature.inputs, cache_pairs(graph)).first_run(TOKENS)
    logits = qk.Session(model).run(feed)["logits"].astype(np.float64)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def figures(result):
    return result.float_perplexity, result.int8_perplexity, result.kl, result.agreement


@pytest.mark.parametrize("cache", [True, False])
def test_the_figures_are_those_of_whole_runs(cache, monkeypatch):
    monkeypatch.setattr(language.Reader.logits, "__defaults__", (16,))
    model = gpt2(layers=1, cache=cache, mask=cache, positions=cache)
    quantized = int4(model)
    result = qk.compare(model, quantized, TOKENS)
    p, q = log_probabilities(model), log_probabilities(quantized)
    perplexities = (np.exp(-np.take_along_axis(x[:, :-1], TOKENS[:, 1:, None], 2).mean()) for x in (p, q))
    expected = *perplexities, (np.exp(p) * (p - q)).sum(-1).mean(), (p.argmax(-1) == q.argmax(-1)).mean()
    assert figures(result) == pytest.approx(expected, rel=1e-3)
    assert (result.samples, result.tokens, list(result.sqnr)) == (3, 120, ["logits"])


def test_padding_counts_for_nothing(pair):
    mask = np.ones_like(TOKENS)
    mask[0, :7] = mask[1, 30:] = mask[2] = 0
    padded = qk.compare(*pair, {"input_ids": TOKENS, "attention_mask": mask})
    assert figures(padded) == figures(qk.compare(*pair, [TOKENS[:1, 7:], TOKENS[1:2, :30]]))


def test_a_text_past_the_context_is_read_in_windows(pair):
    text = np.resize(TOKENS, (1, 2 * CONTEXT))
    assert figures(qk.compare(*pair, text)) == figures(qk.compare(*pair, text.reshape(2, -1)))


def test_the_table_and_the_page_show_perplexity(pair, tmp_path):
    result = qk.compare(*pair, TOKENS)
    result.save_html(tmp_path / "page.html")
    for text in (str(result), (tmp_path / "page.html").read_text("utf-8")):
        assert f"{result.int8_perplexity:,.2f}" in text
        assert "KL divergence is" in text
    assert result.to_dict()["float_perplexity"] == result.float_perplexity


def test_a_model_that_is_not_in_blocks_has_its_layers_measured():
    model = llama(layers=1)
    result = qk.compare(model, qk.quantize(model, mode="dynamic"), TOKENS)
    assert result.verdict.startswith("Good")
    assert "layers.0.down_proj" in [layer.node for layer in result.layers]


def test_an_encoder_has_no_perplexity():
    model = llama(layers=1, cache=False, causal=False, mask=False, positions=False, opset=18)
    assert qk.compare(model, int4(model), TOKENS).float_perplexity is None


def test_what_cannot_be_compared_is_refused(pair):
    with pytest.raises(qk.DataError, match="second token"):
        qk.compare(*pair, TOKENS[:, :1])
    with pytest.raises(qk.ModelError, match="the one that it was made from"):
        qk.compare(llama(layers=1, vocabulary=VOCABULARY + 1), pair[1], TOKENS)
