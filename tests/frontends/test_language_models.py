"""In weight-only mode, a causal language model comes with its cache and its context length."""

import json

import numpy as np
import onnx
import pytest

import quantkit as qk
from quantkit.frontends.model_folder import open_model
from tests.decoders import llama

TOKENS = np.random.default_rng(0).integers(32, size=(2, 7))


def test_a_module_needs_no_data_and_streams_on_kernels_alone(torch, missing):
    try:
        import transformers
    except ImportError:
        missing("transformers", "needs transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 32}
    config = transformers.LlamaConfig(
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=16,
        initializer_range=0.2,
        attention_dropout=0.5,
        **sizes,
    )
    module = transformers.LlamaForCausalLM(config)
    module.training = False  # Its layers still train.
    session = qk.Session(qk.quantize(module, mode="weight_only", effort="fast"))
    assert module.model.training
    assert "float" not in {step.backend for step in session.explain()}
    assert session.inputs[-1].shape == ("batch", 1, "past_sequence", 16)
    stream = session.stream()
    logits = np.concatenate([stream.run(part)["logits"] for part in np.split(TOKENS, [6], axis=1)], axis=1)
    expected = module.eval()(torch.tensor(TOKENS)).logits.detach().numpy()
    assert np.linalg.norm(logits - expected) < 0.03 * np.linalg.norm(expected)
    with pytest.raises(qk.DataError, match="limit is 16"):
        stream.run(np.tile(TOKENS, 2))


def test_the_onnx_file_of_a_folder_takes_the_context_length_of_its_configuration(tmp_path):
    onnx.save(llama(layers=1, context=None, window=64), tmp_path / "model.onnx")
    (tmp_path / "config.json").write_text(json.dumps({"max_position_embeddings": 64}))
    quantized = qk.quantize(tmp_path, mode="weight_only", effort="fast")
    assert {x.key: x.value for x in quantized.to_onnx().metadata_props}["context_length"] == "64"
    assert "float" not in {step.backend for step in qk.explain(quantized)}
    assert qk.compare(tmp_path, quantized, TOKENS).kl < 0.01


def test_an_encoder_with_a_decoder_is_refused_with_a_remedy(torch, missing, tmp_path):
    try:
        import transformers
    except ImportError:
        missing("transformers", "needs transformers")
    config = transformers.T5Config(vocab_size=16, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    with pytest.raises(qk.ModelError, match="get_encoder"):
        open_model(tmp_path)
