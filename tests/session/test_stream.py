"""`Session.stream`: a decoder's cache, and any other state."""

import copy
import pickle
from functools import cache
from itertools import pairwise

import numpy as np
import pytest
from onnx import helper

import quantkit as qk
from quantkit.errors import OptionError
from tests import decoders
from tests.qdq_builder import Builder, literal_run, needs_opset, normal
from tests.quantizer.networks import network
from tests.tiny_llama import tiny_llama

FAMILIES = {"llama": decoders.llama, "gpt2": decoders.gpt2}


@cache
def quantized(family="llama", **options):
    needs_opset(23)
    return qk.quantize(FAMILIES[family](**options), mode="weight_only", weights="int4").to_onnx()


@cache
def session(family="llama", **options):
    return qk.Session(quantized(family, **options), fallback="error")


def tokens(batch, length, seed=0):
    return np.random.default_rng(seed).integers(decoders.VOCABULARY, size=(batch, length))


def logits(stream, ids, cuts=()):
    parts = (ids[:, start:end] for start, end in pairwise([0, *cuts, ids.shape[1]]))
    return np.concatenate([stream.run(part)["logits"] for part in parts], axis=1)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_token_is_one_compiled_call(family, monkeypatch):
    from quantkit.backends.native.program import NativeProgram

    assert {step.backend for step in session(family).explain()} == {"native"}
    calls, run, stream = [], NativeProgram.__call__, session(family).stream()
    monkeypatch.setattr(NativeProgram, "__call__", lambda *args: calls.append(1) or run(*args))
    assert [list(stream.run(tokens(1, count))) for count in (5, 1, 1)] == [["logits"]] * 3
    assert len(calls) == 3


@pytest.mark.parametrize("options", [{}, {"mask": False}, {"positions": False}], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_do_not_depend_on_how_the_prompt_was_split(family, options):
    ids, stream = tokens(2, 90), session(family, **options).stream()
    whole = logits(stream, ids)
    for cuts in [1], [70, 71, 72], range(1, 90):
        stream.reset()
        np.testing.assert_array_equal(logits(stream, ids, cuts), whole)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_do_not_depend_on_the_batch_or_its_padding(family):
    ids, mask = tokens(3, 40), np.ones((3, 40), np.int64)
    mask[0, :7] = mask[1, 30:37] = 0
    stream = session(family).stream()
    together = np.hstack(
        [
            stream.run({"input_ids": ids[:, at], "attention_mask": mask[:, at]})["logits"]
            for at in np.s_[:37, 37:]
        ]
    )
    for row, kept in enumerate(mask == 1):
        np.testing.assert_array_equal(
            logits(session(family).stream(), ids[row, kept][None])[0], together[row, kept]
        )


@pytest.mark.parametrize("family", FAMILIES)
def test_a_stream_gives_what_the_file_means(family):
    model = quantized(family)
    feed = decoders.feed(model, tokens=12)
    whole, literal = session(family).run(feed), literal_run(model, feed)
    np.testing.assert_array_equal(logits(session(family).stream(), feed["input_ids"], [5]), whole["logits"])
    for name, expected in literal.items():
        assert np.linalg.norm(whole[name] - expected) < 0.03 * np.linalg.norm(expected), name


@pytest.mark.parametrize("family", FAMILIES)
def test_every_backend_gives_the_same_bytes(family, backend):
    ids, other = tokens(2, 9), qk.Session(quantized(family), backend=backend, fallback="ignore")
    np.testing.assert_array_equal(logits(other.stream(), ids, [7, 8]), logits(session(family).stream(), ids))


def test_the_cache_grows_past_its_first_capacity():
    ids, long = tokens(1, 260), session(context=1024, layers=1)
    np.testing.assert_array_equal(logits(long.stream(), ids, [3, 127, 128, 129]), logits(long.stream(), ids))


@pytest.mark.parametrize("model", [quantized, decoders.llama], ids=["quantized", "float"])
def test_last_only(model):
    ids, running = tokens(2, 9), qk.Session(model())
    stream, expected = running.stream(last_only=True), logits(running.stream(), ids, [6])
    np.testing.assert_array_equal(logits(stream, ids, [6]), expected[:, [5, 8]])


@pytest.mark.parametrize("model", [quantized, decoders.llama], ids=["quantized", "float"])
def test_last_only_skips_padding_on_the_right(model):
    running, mask = qk.Session(model()), np.array([[1, 1, 1, 1], [0, 1, 0, 0], [1, 0, 1, 0], [0, 0, 0, 0]])
    last, whole = running.stream(last_only=True), running.stream()
    for seed in range(2):
        given = {"input_ids": tokens(4, 4, seed=seed), "attention_mask": mask}
        expected = whole.run(given)["logits"][range(4), [3, 1, 2, 3]]
        np.testing.assert_array_equal(last.run(given)["logits"], expected[:, None], strict=True)


def test_streams_of_one_session_are_apart():
    ids, (first, second) = tokens(1, 8), (session().stream() for _ in range(2))
    start = logits(first, ids[:, :5])
    logits(second, tokens(3, 4, seed=1))
    np.testing.assert_array_equal(
        np.hstack([start, logits(first, ids[:, 5:])]), logits(session().stream(), ids)
    )


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (tokens(1, decoders.CONTEXT - 4), "129 tokens long, and the model's limit is 128"),
        (tokens(2, 1), "batch of 1"),
        (tokens(1, 0), "at least one token"),
        (np.array([[decoders.VOCABULARY]]), "range|outside"),
        (np.ones((1, 1), np.float32), "int64"),
        ({"input_ids": tokens(1, 2), "attention_mask": np.ones((1, 3), np.int64)}, "attention_mask"),
        ({"input_ids": tokens(1, 2), "past_key_values.0.key": 0}, "carried inside"),
        ({"ids": tokens(1, 2)}, "takes 'input_ids'"),
    ],
)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_refused_run_leaves_the_stream_as_it_was(family, bad, cause):
    ids, stream = tokens(1, 8), session(family).stream()
    stream.run(ids[:, :5])
    with pytest.raises(qk.DataError, match=cause):
        stream.run(bad)
    np.testing.assert_array_equal(logits(stream, ids[:, 5:]), logits(session(family).stream(), ids)[:, 5:])


def test_learned_positions_limit_the_context():
    with pytest.raises(qk.DataError, match="limit is 128"):
        qk.Session(decoders.gpt2(context=None)).stream().run(tokens(1, 129))


def test_a_table_of_rotations_limits_the_context():
    needs_opset(23)
    with pytest.raises(qk.DataError, match="limit is 8"):
        qk.Session(tiny_llama(layers=1, context=8)).stream().run(tokens(1, 9))


def test_positions_may_be_on_any_axis_of_their_table():
    model = network(
        """(int64[N, T] input_ids, int64[N, T] position_ids, int64[N, P] "past_key_values.0")
        => (float[1, N, T] logits, int64[N, S] "present.0")""",
        """logits = Gather<axis=1>(table, position_ids)
        "present.0" = Concat<axis=1>("past_key_values.0", input_ids)""",
        table=(1, 8),
    )
    stream = qk.Session(model).stream()
    stream.run(tokens(1, 8))
    with pytest.raises(qk.DataError, match="limit is 8"):
        stream.run(tokens(1, 1))


def test_a_mask_of_all_tokens_may_hide_earlier_ones():
    feed, stream = decoders.feed(quantized(), tokens=8), session().stream()
    first = session().run(feed)
    stream.run(feed["input_ids"])
    step = decoders.feed(quantized(), tokens=1, past=8, padding=3)
    step |= {name.replace("present", "past_key_values"): x for name, x in first.items() if name != "logits"}
    found = stream.run({name: step[name] for name in ("input_ids", "attention_mask")})
    np.testing.assert_array_equal(found["logits"], session().run(step)["logits"])


@pytest.mark.parametrize("of_cache", [False, True])
def test_the_batch_may_be_fixed_in_only_some_inputs(of_cache):
    free, ids = decoders.gpt2(layers=1, opset=18, mask=False), tokens(2, 6)
    fixed = decoders.with_sizes(copy.deepcopy(free), lambda name: ("." in name) == of_cache, batch=2)
    found, expected = (logits(qk.Session(model).stream(), ids, [4]) for model in (fixed, free))
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_decoder_may_carry_its_next_token():
    model = decoders.with_sizes(decoders.llama(), batch=1, tokens=1)
    model.graph.node.append(helper.make_node("ArgMax", ["logits"], ["next"], axis=-1, keepdims=0))
    model.graph.output.append(helper.make_tensor_value_info("next", helper.TensorProto.INT64, [1, 1]))
    session = qk.Session(model, fallback="ignore")
    carry = {
        y.name: y.name.replace("present", "past_key_values") for y in session.outputs if "present" in y.name
    }
    given = {"attention_mask": np.ones((1, 1), int), "position_ids": np.zeros((1, 1), int)}
    logits = session.stream(carry=carry | {"next": "input_ids"}).run(given)["logits"]
    np.testing.assert_array_equal(logits, session.stream().run(np.zeros((1, 1), int))["logits"])


def test_a_decoder_may_carry_more_than_its_cache():
    model, ids = decoders.gpt2(layers=1, opset=18), tokens(2, 6)
    expected = logits(qk.Session(model).stream(), ids, [4])
    model.graph.node.append(helper.make_node("Neg", ["state"], ["next"]))
    for values, name in (model.graph.input, "state"), (model.graph.output, "next"):
        values.append(helper.make_tensor_value_info(name, 1, ["batch"]))
    carry = {f"present.0.{part}": f"past_key_values.0.{part}" for part in ("key", "value")}
    stream = qk.Session(model).stream(carry=carry | {"next": "state"})
    np.testing.assert_array_equal(logits(stream, ids, [4]), expected)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_a_stream_has_no_copy_that_would_share_its_cache(duplicate):
    with pytest.raises(TypeError, match="call stream"):
        duplicate(session().stream())


def test_an_attention_with_a_window_keeps_it():
    needs_opset(25)
    model = decoders.with_window(copy.deepcopy(quantized()), 2)
    feed = decoders.feed(model, tokens=12)
    found, expected = logits(qk.Session(model).stream(), feed["input_ids"], [5]), literal_run(model, feed)
    assert np.linalg.norm(found - expected["logits"]) < 0.03 * np.linalg.norm(found)


def test_values_may_be_wider_than_keys():
    needs_opset(23)
    model = network(
        """(int64[N, T] input_ids,
        float[N, 2, P, 16] "past_key_values.k", float[N, 2, P, 32] "past_key_values.v")
        => (float[N, T, 96] logits, float[N, 2, S, 16] "present.k", float[N, 2, S, 32] "present.v")""",
        """x = Gather(table, input_ids) k = MatMul(x, wk) v = MatMul(x, wv) logits = MatMul(y, head)
        y, "present.k", "present.v" = Attention<q_num_heads=2, kv_num_heads=2, is_causal=1>(
            k, k, v, , "past_key_values.k", "past_key_values.v")""",
        23,
        table=normal(96, 32),
        wk=(32, 32),
        wv=(32, 64),
        head=(64, 96),
    )
    ids, int8 = tokens(2, 6), qk.Session(qk.quantize(model, mode="weight_only"), fallback="error")
    assert [step.op for step in int8.explain()].count("block_fc") == 3
    found, expected = (logits(each.stream(), ids, [4]) for each in (int8, qk.Session(model)))
    assert np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)


def recurrent():
    """Its state has the batch on the second axis, as an LSTM's has."""
    b = Builder()
    x, state = b.input(["batch", 4]), b.input([2, "batch", 4], "state")
    total = b.node("Add", state, x, name="next")
    return qk.Session(b.model(b.node("ReduceMax", total, axes=[0], keepdims=0, name="y"), total))


def test_a_recurrent_state_starts_at_zero_and_stays_inside():
    stream, x = recurrent().stream(carry={"next_out": "state"}), normal(3, 4)
    assert [list(stream.run(x)) for _ in range(2)] == [["y_out"]] * 2
    np.testing.assert_array_equal(stream.run({"x": x})["y_out"], x + x + x)
    stream.reset()
    np.testing.assert_array_equal(stream.run(x[:1])["y_out"], x[:1])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "nothing to carry"),
        ({"carry": ["state"]}, "nothing to carry"),
        ({"carry": {"state": "next_out"}}, "goes from an output"),
        ({"carry": {"next_out": "state", "y_out": "state"}}, "several outputs"),
        ({"carry": {"next_out": "state"}, "last_only": True}, "last_only"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(OptionError, match=cause):
        recurrent().stream(**options)
