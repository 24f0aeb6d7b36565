"""The examples that need no network."""

import importlib.util
import io
import json
import re
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import numpy as np

import quantkit as qk
from tests import decoders, text_model
from tests.qdq_builder import needs_opset

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_quickstart(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / "quickstart.py"))
    assert float(re.search(r"accuracy: ([\d.]+)%", capsys.readouterr().out)[1]) >= 90


def test_skipping_by_the_matrix():
    command = [sys.executable, "-m", "pytest", "-rA", str(EXAMPLES / "test_skip_by_matrix.py")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert re.search(r"PASSED .*\[2-native\]", done.stdout)
    assert re.search(r"SKIPPED .*max_pool on onednn: \w", done.stdout)


def test_the_example_of_single_operators():
    names = {}
    exec(
        re.search(r"```python\n(.*?)```", (EXAMPLES.parent / "docs/operators.md").read_text(), re.S)[1], names
    )
    assert names["y"].data.strides[1] == 1
    assert names["small"].max() < 2


def test_the_embedding_server(tmp_path):
    folder, texts = text_model.write_folder(tmp_path), text_model.SENTENCES
    (folder / "a.txt").write_text("\n".join(texts), "utf-8")
    qk.quantize(text_model.encoder(), qk.data.text_file(folder / "a.txt", folder)).save(folder / "int8.onnx")

    def post(body):
        with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request("POST", "/embed", json.dumps(body))
            response = connection.getresponse()
            return response.status, json.load(response)

    command = [sys.executable, EXAMPLES / "embedding_server.py", "int8.onnx", "tokenizer.json", "--port", "0"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as server:
        try:
            port = int(server.stdout.readline().rpartition(":")[2])
            for bad in [], {"texts": []}, {"texts": "cat"}, {"texts": [1]}, {"texts": ["a"] * 65}:
                assert post(bad)[0] == 400
            with ThreadPoolExecutor(4) as pool:
                alone = [
                    reply["embeddings"][0] for _, reply in pool.map(post, ({"texts": [t]} for t in texts))
                ]
            together = post({"texts": texts})[1]["embeddings"]
        finally:
            server.terminate()
    np.testing.assert_allclose(together, alone, atol=1e-6)
    (batch,) = qk.data.text_file(folder / "a.txt", folder)
    tokens = qk.Session(text_model.encoder()).run(batch)["last_hidden_state"]
    expected = (tokens * batch["attention_mask"][..., None]).sum(1)
    assert ((expected * together).sum(1) / np.linalg.norm(expected, axis=1)).min() > 0.999


def test_the_chat(tmp_path, monkeypatch, capsys, missing):
    if not importlib.util.find_spec("transformers"):
        missing("transformers", "needs transformers")
    needs_opset(23)
    text_model.tokenizer().save(str(tmp_path / "tokenizer.json"))
    config = {"chat_template": "{% for message in messages %}{{ message.content }} # {% endfor %}"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    model = qk.quantize(decoders.llama(vocabulary=len(text_model.WORDS), context=20), mode="weight_only")
    model.save(tmp_path / "model.onnx")

    def reply(conversation):
        ids = text_model.ids(conversation)[1:-1]
        for _ in range(3):
            ids.append(qk.Session(model).stream().run(np.array([ids]))["logits"][0, -1].argmax())
        return " ".join(text_model.WORDS[each] for each in ids[-3:])

    options = [str(tmp_path / "model.onnx"), str(tmp_path), "--temperature", "0", "--max-tokens", "3"]
    monkeypatch.setattr(sys, "argv", ["chat.py", *options])
    monkeypatch.setattr(sys, "stdin", io.StringIO("the cat\na dog\n" + "far " * 20 + "\nthe cat\n"))
    runpy.run_path(str(EXAMPLES / "chat.py"))
    first, printed = reply("the cat #"), capsys.readouterr()
    expected = ["", first, reply(f"the cat # {first} # a dog #"), "", first, ""]
    assert [line.strip() for line in printed.out.split(">")] == expected
    assert "limit is 20" in printed.err
