"""A language model's data needs only `input_ids`."""

import numpy as np
import pytest

import quantkit as qk
from quantkit.data.batches import batches
from quantkit.graph.loading import load
from tests import text_model
from tests.tiny_llama import prompts, tiny_llama

MODEL, IDS = tiny_llama(layers=1), prompts(4, 6)
SIGNATURE = load(MODEL).signature

FORMS = {
    "array": IDS,
    "int32": IDS.astype(np.int32),
    "mapping": {"input_ids": IDS, "labels": IDS},
    "batches": [IDS[:1], IDS[1:]],
    "lone samples": list(IDS),
    "mappings": [{"input_ids": IDS[:3]}, {"input_ids": IDS[3:], "attention_mask": np.ones((1, 6), int)}],
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("batch", ["N", 1, 2])
def test_the_other_inputs_are_filled_in(form, batch):
    signature = load(tiny_llama(layers=1, batch=batch)).signature
    feeds = list(batches(FORMS[form], signature))
    joined = {name: np.concatenate([feed[name] for feed in feeds]) for name in signature.inputs}
    assert np.array_equal(joined["input_ids"], IDS)
    assert np.array_equal(joined["attention_mask"], np.ones((4, 6)))
    assert np.array_equal(joined["position_ids"], np.tile(np.arange(6), (4, 1)))
    assert joined["past_key_values.0.key"].shape == (4, 2, 0, 16)


def test_padding_takes_up_no_position():
    (feed,) = batches({"input_ids": IDS[:1], "attention_mask": np.array([[0, 0, 1, 1, 1, 1]])}, SIGNATURE)
    assert feed["position_ids"].tolist() == [[0, 0, 0, 1, 2, 3]]


def test_a_batch_has_few_enough_tokens_for_its_logits():
    assert [len(feed["input_ids"]) for feed in batches([prompts(5, 200)], SIGNATURE)] == [2, 2, 1]


def test_a_file_of_text_is_enough(tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(text_model.SENTENCES))
    text = qk.data.text_file(tmp_path / "text.txt", text_model.write_folder(tmp_path / "model"))
    (feed,) = batches(text, SIGNATURE)
    assert list(feed) == list(SIGNATURE.inputs)
    assert feed["input_ids"][1].tolist() == text_model.ids(text_model.SENTENCES[1])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"tokens": IDS}, "'input_ids' is missing"),
        ({"input_ids": IDS, "past_key_values.0.key": np.zeros((4, 2, 3, 16))}, "'attention_mask'.* missing"),
        ({"input_ids": IDS, "attention_mask": np.ones((4, 7), int)}, "of one shape"),
        (np.int64(3), "of one shape"),
        (IDS[:, :0], "is empty"),
        (IDS * 0.5, "is float64"),
    ],
)
def test_bad_prompts_are_named(data, message):
    with pytest.raises(qk.DataError, match=message):
        list(batches(data, SIGNATURE))


@pytest.mark.parametrize("mode", ["static", "dynamic", "weight_only"])
def test_every_mode_and_compare_take_them(mode):
    quantized = qk.quantize(MODEL, IDS, mode=mode, effort="fast", max_error=None)
    assert quantized.report.samples == 4
    assert quantized.report.output_errors["logits"] < 0.2
    if mode == "dynamic":
        assert qk.compare(MODEL, quantized, IDS).output_errors["logits"] < 0.2
