"""Text as --data, a Hugging Face folder or hub name as MODEL, and files of the wrong kind."""

import json
import shutil
import zipfile
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

import quantkit as qk
from quantkit.frontends.model_folder import open_model, picture_options
from quantkit.graph.saving import to_proto
from tests import text_model
from tests.text_model import SENTENCES, WIDTH, ids


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """A working folder, and a hub whose models are the folders in hub/."""

    def snapshot_download(name, allow_patterns):
        source, cache = Path("hub", name), Path("cache", name)
        if not source.is_dir():
            raise OSError("404 Client Error.\nRepository Not Found")
        for file in (file.relative_to(source) for file in source.rglob("*") if file.is_file()):
            if any(fnmatch(str(file), pattern) for pattern in allow_patterns):
                (cache / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source / file, cache / file)
        return str(cache)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    text_model.write_folder(Path("hub/org/tiny"))
    Path("hub/org/tiny/model.safetensors").write_bytes(b'\x20\0\0\0\0\0\0\0{"__metadata__":{}}')
    Path("a.txt").write_text("\n".join(SENTENCES), "utf-8")


def test_every_command_reads_text(quantkit):
    Path("a.csv").write_text("id;body\n" + "".join(f"1;{text}\n" for text in SENTENCES), "utf-8")
    model, text = (
        "hub/org/tiny/onnx/model.onnx",
        ["--data", "a.csv", "--column", "body", "--tokenizer", "org/tiny"],
    )
    assert "5 texts, cut at 12 tokens" in quantkit("quantize", model, "-o", "q.onnx", *text).err
    assert quantkit("compare", model, "q.onnx", *text, "--format", "json").json["samples"] == 5
    timed = quantkit("bench", "q.onnx", *text, "--batch-size", 2, "--seconds", 0, "--format", "json")
    assert timed.json["inputs"]["input_ids"] == [2, 8]
    quantkit("run", "q.onnx", *text, "--max-length", 5, "-o", "y.npy")
    tokens = np.array([ids(SENTENCES[0])])
    feed = {"input_ids": tokens, "attention_mask": 0 * tokens + 1, "token_type_ids": 0 * tokens}
    assert np.load("y.npy").shape == (5, 5, WIDTH)
    np.testing.assert_equal(np.load("y.npy")[:1], qk.Session("q.onnx").run(feed)["last_hidden_state"])


@pytest.mark.parametrize("model", ["hub/org/tiny", "hf:org/tiny"])
def test_a_folder_brings_its_tokenizer(quantkit, model):
    quantkit("quantize", model, "--data", "a.txt", "-o", "q.onnx")
    assert quantkit("compare", model, "q.onnx", "--data", "a.txt", "--format", "json").json["samples"] == 5
    quantkit("bench", "q.onnx", "--float", model, "--data", "a.txt", "--seconds", 0)
    assert "last_hidden_state" in quantkit("run", model, "--data", "a.txt").out
    assert not Path("cache/org/tiny/model.safetensors").exists()


def test_pytorch_weights_are_exported(torch, missing):
    try:
        import transformers
    except ImportError:
        missing("transformers", "needs transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(text_model.WORDS), initializer_range=0.5, **sizes)
    module = transformers.BertModel(config, add_pooling_layer=False).eval()
    shutil.rmtree("hub/org/tiny/onnx")
    module.save_pretrained("hub/org/tiny")
    opened = open_model(Path("hf:org/tiny"))
    session = qk.Session(to_proto(opened.source))
    assert [output.name for output in session.outputs] == ["last_hidden_state"]
    (batch,) = qk.data.text_file("a.txt", opened.folder)
    with torch.no_grad():
        expected = module(**{name: torch.tensor(x) for name, x in batch.items()}).last_hidden_state
    np.testing.assert_allclose(session.run(batch)["last_hidden_state"], expected, atol=1e-4)

    config.architectures = ["BertForMaskedLM"]
    config.save_pretrained("hub/org/tiny")
    Path("hub/org/tiny/modules.json").write_text("[]")
    session = qk.Session(to_proto(open_model(Path("hub/org/tiny")).source))
    np.testing.assert_allclose(session.run(batch)["last_hidden_state"], expected, atol=1e-4)

    config.architectures = ["BertForSequenceClassification"]
    config.save_pretrained("hub/org/tiny")
    with pytest.raises(qk.ModelError, match=r"lacks the weights .*classifier"):
        open_model(Path("hub/org/tiny"))


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({"size": 224, "crop_pct": 0.875}, {"size": (224, 224), "crop_fraction": 0.875}),
        ({"size": {"height": 32, "width": 48}}, {"size": (32, 48), "resize": "stretch"}),
        (
            {
                "size": {"shortest_edge": 256},
                "do_center_crop": True,
                "crop_size": {"height": 224, "width": 224},
            },
            {"size": (224, 224), "crop_fraction": 0.875},
        ),
        ({"size": {"longest_edge": 9}}, {}),
    ],
)
def test_a_folder_brings_its_preprocessing(config, options):
    Path("preprocessor_config.json").write_text(
        json.dumps(config | {"image_mean": [0.5], "image_std": [0.2]})
    )
    assert picture_options(Path()) == options | {"mean": [0.5], "std": [0.2]}


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("run hub/org/tiny/onnx/model.onnx --data a.txt", 2, "give the model's tokenizer with --tokenizer"),
        ("run hub/org/tiny --data a.txt --mean 0.5", 2, "picture flags: --mean"),
        ("run hf:org/other --data a.txt", 1, "Cannot download 'org/other'"),
        ("run hub --data a.txt", 1, "no config.json"),
        (
            "run hub/org/tiny/model.safetensors --data a.txt",
            1,
            "a safetensors file, which holds weights but no",
        ),
        ("run a.txt --data a.txt", 1, "is text, not an ONNX model"),
        ("run hub/org/tiny --data hub/org/tiny/onnx/model.onnx", 1, "is an ONNX model, not NumPy data"),
        ("run hub/org/tiny --data a.wav", 1, "is audio, not NumPy data; prepare it"),
        ("run hub/org/tiny --data a.xlsx", 1, "a spreadsheet, not NumPy data"),
        ("run hub/org/tiny --data a.xlsx --column b", 1, "save the text as CSV"),
        ("quantize hub/org/tiny --data a.txt -o a.txt", 1, "would be lost"),
    ],
)
def test_a_mistake_is_named(quantkit, command, status, message):
    Path("a.wav").write_bytes(b"RIFF\0\0\0\0WAVEfmt ")
    with zipfile.ZipFile("a.xlsx", "w") as archive:
        archive.writestr("xl/workbook.xml", "")
    error = quantkit(*command.split(), status=status).err
    assert message in error
    assert "damaged" not in error
