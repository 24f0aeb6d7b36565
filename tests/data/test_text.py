import json
from importlib.util import find_spec

import numpy as np
import onnx
import pytest

import quantkit as qk
from quantkit.data.batches import batches
from quantkit.graph.loading import load
from tests import text_model
from tests.text_model import SENTENCES, ids

TEXTS = ("the cat, far", '"a" café', "# 'dog'")
QUOTED = ('"the cat, far"', '"""a"" café"', "# 'dog'")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return text_model.write_folder(tmp_path_factory.mktemp("model"))


@pytest.fixture
def read(tmp_path, folder):
    def call(name, content, tokenizer=folder, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return qk.data.text_file(tmp_path / name, tokenizer, **options)

    return call


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
@pytest.mark.parametrize(
    ("name", "lines", "column"),
    [
        ("a.txt", ["", *(f" {text} " for text in TEXTS), " ", ""], None),
        ("a.TXT", ["id\tText", *(f"1\t{text}" for text in TEXTS)], None),
        ("a.csv", ["label,sentence", ",", *(f"1,{text}" for text in QUOTED), "1,", ""], None),
        ("a.csv", ["Exported today, by me", "", "Body;n", *(f"{text};1" for text in QUOTED)], "body"),
        ("a.csv", ["id, text,,", *(f"1, {text},," for text in QUOTED)], None),
        ("a.csv", ["text", *TEXTS], None),
        ("a.csv", ["text", *QUOTED], None),
        ("a.csv", QUOTED, None),
        ("a.csv", ["question,text", *(f"q,{text}" for text in QUOTED)], "text"),
        ("a.tsv", ["sentence\tlabel", *(f"{text}\t0" for text in TEXTS)], None),
        ("a.tsv", ["sentence\tlabel", *(f"{text}\t0" for text in QUOTED)], None),
        ("a.jsonl", [json.dumps({"id": 1, "text": text}) for text in (*TEXTS, None)], None),
        ("a.jsonl", ["", *(json.dumps({"text": "no", "b": text}) for text in TEXTS)], "b"),
        ("a.jsonl", [json.dumps(text, ensure_ascii=False) for text in TEXTS], None),
    ],
)
def test_files_as_people_save_them(read, name, lines, column, encoding, newline):
    assert read(name, newline.join(lines).encode(encoding), column=column).texts == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.csv", 'text,n\n"two\nlines",1', ("two\nlines",)),
        ("a.tsv", 'text\tn\n" opens\t1\ncloses "\t0', ('" opens', 'closes "')),
        ("a.txt", "GGUF is\u2028one line", ("GGUF is\u2028one line",)),
        ("a.txt", "café".encode("cp1252"), ("café",)),
    ],
)
def test_what_belongs_to_a_sample(read, name, content, texts):
    assert read(name, content).texts == texts


@pytest.mark.parametrize(
    ("name", "content", "column", "message"),
    [
        ("a.txt", "", None, "is empty"),
        ("a.txt", "\n \n", None, "holds no text"),
        ("a.csv", "\n \n", None, "holds no text"),
        ("a.csv", "text,label\n", None, "holds no text"),
        ("a.csv", "id,body\n1,cat", None, "columns 'id', 'body'; name the one"),
        ("a.csv", "question,text\na,b", None, "columns 'question', 'text'"),
        ("a.csv", "id;body\n1;cat", "text", "no column 'text', only the columns 'id', 'body'"),
        ("a.csv", "id,text\n1,a cat, far", None, "line 2, has more cells.*double quotes"),
        ("a.csv", 'id,text\n1,"a cat\n2,dog', None, "quote left open"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', None, "line 2, is not JSON"),
        ("a.jsonl", '{"text": "a"}\n{"other": "b"}', None, "line 2, has no column 'text'"),
        ("a.jsonl", '{"text": [1]}', None, "gives list, not text"),
        ("a.txt", b"PAR1\x15\x04", None, "is a Parquet table, not a text file"),
        ("a.txt", b"\x1f\x8b\x08\x00", None, "unpack it"),
        ("a.txt", "cat".encode("utf-16-le"), None, "Save the text as UTF-8"),
    ],
)
def test_a_file_that_is_wrong_or_ambiguous(read, name, content, column, message):
    with pytest.raises(qk.DataError, match=message):
        read(name, content, column=column)


def test_batches_are_padded_to_their_longest_text_and_come_again(read):
    data = read("a.txt", "\n".join(SENTENCES), batch_size=2)
    assert [len(batch["input_ids"]) for batch in data] == [2, 2, 1]
    assert len(data) == 3
    first = next(iter(data))
    assert first["input_ids"].tolist() == [[*ids(SENTENCES[0]), 1, 1, 1], ids(SENTENCES[1])]
    assert first["attention_mask"].tolist() == [[1] * 5 + [0] * 3, [1] * 8]
    assert first["token_type_ids"].dtype == np.int64


def test_the_length_comes_from_the_argument_then_the_folder(read, folder, tmp_path):
    def length(**options):
        return next(iter(read("a.txt", "cat " * 600, **options)))["input_ids"].shape[1]

    alone = text_model.tokenizer()
    alone.enable_padding(length=700)
    alone.save(str(tmp_path / "alone.json"))
    assert (length(max_length=5), length(), length(tokenizer=folder / "tokenizer.json")) == (5, 12, 12)
    assert length(tokenizer=tmp_path / "alone.json") == 512


def test_text_fits_the_names_dtypes_and_sizes_of_a_models_inputs(read):
    model, data = text_model.encoder("4, 6"), read("a.txt", "\n".join(SENTENCES))
    mask = model.graph.input[1]
    mask.name, mask.type.tensor_type.elem_type = "input_mask:0", onnx.TensorProto.FLOAT
    model.graph.input.append(
        onnx.helper.make_tensor_value_info("position_ids", onnx.TensorProto.INT32, [4, 6])
    )
    feed = next(batches(data, load(model).signature))
    assert feed["input_ids"][:2].tolist() == [[*ids(SENTENCES[0]), 1], ids("a dog ran far")]
    assert feed["input_mask:0"][0].tolist() == [1, 1, 1, 1, 1, 0]
    assert feed["position_ids"][1].tolist() == list(range(6))
    mask.name = "boxes"
    with pytest.raises(qk.DataError, match="also takes 'boxes'"):
        next(batches(data, load(model).signature))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokenizer": "missing/tokenizer.json"}, "does not exist"),
        ({"tokenizer": __file__}, "as a tokenizer"),
        ({"tokenizer": "."}, r"has no tokenizer\.json"),
        ({"tokenizer": 3}, "tokenizer is int"),
        ({"max_length": 2}, "from 3"),
        ({"batch_size": 0}, "batch_size"),
        ({"column": 0}, "heading"),
    ],
)
def test_bad_arguments(read, options, message):
    with pytest.raises(qk.QuantkitError, match=message):
        read("a.txt", "cat", **options)


def test_a_folder_with_only_a_vocabulary(read, tmp_path, missing):
    if not find_spec("transformers"):
        missing("transformers", "needs transformers")
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nthe\ncat\n##s\n")
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    (batch,) = read("a.txt", "The cats\ndog", tmp_path)
    assert batch["input_ids"].tolist() == [[2, 5, 6, 7, 3], [2, 1, 3, 0, 0]]
    for config in ('{"model_type": "roberta"}', "{}"):
        (tmp_path / "config.json").write_text(config)
        with pytest.raises(qk.DataError, match=r"vocab\.txt is damaged or does not fit"):
            read("a.txt", "The cats", tmp_path)
