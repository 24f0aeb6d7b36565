"""The kernels of decoders at the edges of their tiles, and a stream whose cache stays on the card."""

import numpy as np
import onnx
import pytest

import quantkit as qk
from quantkit.backends import operators as ops
from quantkit.backends.cuda import block_fc, decoding
from quantkit.backends.interface import Call, Segment
from quantkit.backends.samples import cases
from quantkit.backends.samples.proof import answer
from quantkit.backends.samples.sampler import Case, Sampler
from quantkit.runtime import key_value_cache
from tests import decoders
from tests.session.test_stream import FAMILIES, logits, quantized, session, tokens


def assert_same_bytes(cuda, kernel, case):
    """The matrix's tests take -0 for 0."""
    actual, expected = (np.where(x == x, x, np.nan) for x in (answer(cuda, kernel, case), case.expected))
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32), err_msg=case.label)


@pytest.fixture
def tensor_cores(cuda):
    if "sm_75" not in cuda.features():
        pytest.skip("the card has no tensor cores")


@pytest.mark.usefixtures("tensor_cores")
def test_tensor_cores_take_the_samples_of_few_rows_too(cuda, monkeypatch):
    monkeypatch.setattr(block_fc, "MOST_GEMV_ROWS", 0)
    for case in cases("block_fc", "float32"):
        assert_same_bytes(cuda, "cuda.block_fc.mma", case)


@pytest.mark.usefixtures("tensor_cores")
@pytest.mark.parametrize(("dtype", "low", "high"), [("uint4", 0, 16), ("int8", -128, 128)])
def test_block_fc_round_a_pass_and_a_tile(cuda, dtype, low, high):
    sample = Sampler("float32")
    for rows, features, filters in (
        (1, 1024, 32),
        (2, 1025, 33),
        (1, 2100, 31),
        (17, 160, 129),
        (33, 1030, 8),
    ):
        weights, zero_points = (
            sample.rng.integers(low, high, (count, filters)).astype(dtype)
            for count in (features, -(-features // 64))
        )
        scales = np.array(sample.tensor(zero_points.shape))
        op = ops.BlockFc(weights=weights, scales=scales, zero_points=zero_points, block_size=64)
        case = Case(f"{rows} x {features} x {filters}", op, (sample.tensor((rows, features)),))
        assert_same_bytes(cuda, "cuda.block_fc.mma", case)


def attention_case(size, past, new):
    sample = Sampler("float32")
    op = ops.CausalAttention(heads=3, kv_heads=1, scale=0.1 / size, cached=True, masked=True)
    inputs = [sample.tensor((2, new, heads * size)) for heads in (3, 1, 1)]
    inputs += [sample.tensor((2, 1, past, size)) for _ in range(2)]
    mask = sample.rng.random((2, past + new)) < [[1], [0.7]]
    return Case(f"{new} after {past}, of {size}", op, (*inputs, mask))


@pytest.mark.parametrize(("size", "past", "new"), [(4, 254, 4), (33, 520, 1), (132, 9, 3)])
def test_attention_round_a_tile_of_keys_and_of_columns(cuda, size, past, new):
    assert_same_bytes(cuda, "cuda.causal_attention", attention_case(size, past, new))


def test_a_long_prompt_goes_in_parts(cuda, monkeypatch):
    monkeypatch.setattr(decoding, "MOST_SCORES", 2 * 3 * 16 * 4)
    assert_same_bytes(cuda, "cuda.causal_attention", attention_case(8, 5, 11))


def test_a_cache_may_be_on_the_host_or_at_an_odd_address(cuda):
    case, names = attention_case(8, 5, 2), tuple("abcdef")
    call = Call(case.op, "cuda.causal_attention", names, "y", "")
    program, inputs = cuda.compile(Segment((call,), names, ("y",)), 1), list(case.inputs)
    inputs[3] = cuda.to_device(np.append(np.float32(0), inputs[3]))[1:].reshape(inputs[3].shape)
    np.testing.assert_array_equal(program.run_to_host(inputs)[0], case.expected)


@pytest.mark.parametrize("op", ["activation", "sinusoid"])
def test_the_sign_of_zero(cuda, op):
    for case in cases(op, "float32"):
        if case.label.endswith("sweep"):
            assert_same_bytes(cuda, f"cuda.{op}", case)


@pytest.fixture
def small_cache(monkeypatch):
    monkeypatch.setattr(key_value_cache, "_LEAST_CAPACITY", 16)


def on_card(model):
    return qk.Session(model, backend="cuda", fallback="error")


@pytest.mark.usefixtures("cuda", "small_cache")
@pytest.mark.parametrize("options", [{}, {"mask": False}, {"positions": False}], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_stream_gives_natives_bytes_as_its_cache_grows(family, options):
    ids, running = tokens(2, 18), on_card(quantized(family, layers=1, **options))
    assert {step.backend for step in running.explain()} == {"cuda"}
    expected = logits(session(family, layers=1, **options).stream(), ids)
    assert logits(running.stream(), ids, [14, 16, 17]).tobytes() == expected.tobytes()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_token_replays_one_graph_and_moves_no_cache(emulator, monkeypatch, family):
    ids, device, sent = tokens(1, 6), emulator.device, []
    stream, upload = on_card(quantized(family)).stream(), device.upload_async
    logits(stream, ids[:, :4], [3])
    for name in ("capture", "allocate", "upload", "download"):
        monkeypatch.setattr(device, name, None)
    monkeypatch.setattr(device, "upload_async", lambda *copy: sent.append(copy[2]) or upload(*copy))
    device.launched.clear()
    actual = logits(stream, ids[:, 4:], [1])
    np.testing.assert_array_equal(actual, logits(session(family).stream(), ids)[:, 4:])

    assert sorted(sent) == [8] * 4 + [8 * 129] * 2  # The id and its position, and the mask.
    launched = [entry.name for entry in device.launched]
    assert launched.count("fetch_addresses") == launched.count("list_keys") == 2
    assert launched.count("transfer") == 2 * (3 + 1 + 4)  # With the logits, and two layers' new rows.


@pytest.mark.usefixtures("cuda")
def test_a_run_that_the_card_refuses_leaves_the_cache_as_it_was():
    ids, stream = tokens(1, 5), on_card(quantized(layers=1)).stream(last_only=True)
    stream.run(ids[:, :4])
    with pytest.raises(qk.DataError, match="outside"):
        stream.run(np.full((1, 3), decoders.VOCABULARY))
    np.testing.assert_array_equal(logits(stream, ids[:, 4:]), logits(session(layers=1).stream(), ids)[:, 4:])


@pytest.mark.usefixtures("cuda")
def test_a_float_node_may_lie_between_the_cache_and_the_logits():
    model = onnx.ModelProto()
    model.CopyFrom(quantized(layers=1))
    last = next(node for node in model.graph.node if "logits" in node.output)
    last.output[0] = "scores"
    model.graph.node.append(onnx.helper.make_node("Erf", ["scores"], ["logits"]))
    actual, expected = (
        logits(qk.Session(model, backend=backend, fallback="ignore").stream(), tokens(2, 5), [3, 4])
        for backend in ("cuda", "native")
    )
    np.testing.assert_array_equal(actual, expected)


def test_a_session_takes_and_gives_the_whole_cache(cuda):
    model = quantized(layers=1)
    for past in (0, 3):
        feed = decoders.feed(model, tokens=2, past=past, padding=1)
        actual = on_card(model).run({name: cuda.to_device(x) for name, x in feed.items()})
        np.testing.assert_equal(
            {name: cuda.to_host(x) for name, x in actual.items()}, session(layers=1).run(feed)
        )
