"""Decoders as onnxruntime-genai's builder writes them. ONNX Runtime's kernels say what each op means."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import quantkit as qk
from quantkit.graph.float_engine import onnxruntime
from quantkit.graph.fused.table import expand_fused_decoder
from quantkit.graph.loading import load
from quantkit.graph.saving import to_proto

WORDS, WIDTH, CONTEXT = 48, 64, 32
TOKENS = np.random.default_rng(0).integers(WORDS, size=(2, 9))
MS = "com.microsoft."


def genai(embedding="packed", rotation="inside", options="", quantized=True):
    rng = np.random.default_rng(1)
    angles = np.arange(CONTEXT)[:, None] * 100 ** -np.linspace(0, 1, 8)
    floats = {"cos": np.cos(angles), "sin": np.sin(angles), "gain": 1 + rng.random(WIDTH)}
    floats["table"] = rng.standard_normal((WORDS, WIDTH))
    constants = {"one": np.array([1]), "axis": np.array(1), "rows": np.array([WORDS, WIDTH // 2])}
    constants |= {
        "parts": np.array([64, 32, 32]),
        "zeros": rng.integers(256, size=(WORDS, 1), dtype=np.uint8),
    }

    def linear(x, name, filters):
        if not quantized:
            floats[name] = rng.standard_normal((WIDTH, filters)) / 8
            return f"MatMul({x}, {name})"
        constants[name] = rng.integers(256, size=(filters, 2, 16), dtype=np.uint8)
        floats[f"{name}_scales"] = rng.standard_normal((filters, 2)) / 32
        return f"{MS}MatMulNBits<K={WIDTH}, N={filters}, bits=4, block_size=32>({x}, {name}, {name}_scales)"

    tied = f"tied = Reshape(head, rows) x = {MS}GatherBlockQuantized<bits=4, block_size=32>(tied, input_ids"
    embedded = {
        "float": "x = Gather(table, input_ids)",
        "packed": f"{tied}, head_scales)",
        "zero points": f"{tied}, head_scales, zeros)",
    }[embedding]
    rest = '"past_key_values.0.key", "past_key_values.0.value", last32, total32'
    attention = f'y, "present.0.key", "present.0.value" = {MS}GroupQueryAttention<num_heads=4, kv_num_heads=2'
    attended = {
        "inside": f'{attention}, do_rotary=1{options}>(qkv, "", "", {rest}, cos, sin)',
        "before": f"""q, k, v = Split<axis=-1>(qkv, parts)
            rq = {MS}RotaryEmbedding(q, position_ids, cos, sin)
            rk = {MS}RotaryEmbedding(k, position_ids, cos, sin)
            {attention}>(rq, rk, v, {rest})""",
    }[rotation]

    def cache(name, length):
        return ", ".join(f'float[b, 2, {length}, size] "{name}.0.{part}"' for part in ("key", "value"))

    positions = "int64[b, s] position_ids," if rotation == "before" else ""
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        main (int64[b, s] input_ids, int64[b, t] attention_mask, {positions} {cache("past_key_values", "p")})
        => (float[b, s, {WORDS}] logits, {cache("present", "t")}) {{
            count = ReduceSum<keepdims=0>(attention_mask, one)
            last = Sub(count, one)
            last32 = Cast<to=6>(last)
            shape = Shape(attention_mask)
            total = Gather(shape, axis)
            total32 = Cast<to=6>(total)
            {embedded}
            normed = SimplifiedLayerNormalization<epsilon=1e-5>(x, gain)
            qkv = {linear("normed", "w", 128)}
            {attended}
            mixed = {linear("y", "o", WIDTH)}
            final = {MS}SkipSimplifiedLayerNormalization<epsilon=1e-5>(x, mixed, gain)
            logits = {linear("final", "head", WORDS)}
        }}""")
    constants |= {name: x.astype(np.float32) for name, x in floats.items()}
    used = {name for node in model.graph.node for name in node.input}
    model.graph.initializer.extend(
        numpy_helper.from_array(constants[x], x) for x in sorted(used & set(constants))
    )
    return model


def prompt(model):
    feed = {
        "input_ids": TOKENS,
        "attention_mask": np.ones_like(TOKENS),
        "position_ids": np.indices((2, 9))[1],
    }
    return {x.name: feed.get(x.name, np.zeros((2, 2, 0, 16), np.float32)) for x in model.graph.input}


def in_onnxruntime(model):
    return onnxruntime().InferenceSession(model.SerializeToString()).run(None, prompt(model))


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def streamed(session):
    stream = session.stream()
    return np.concatenate([stream.run(part)["logits"] for part in np.split(TOKENS, [5, 6], axis=1)], axis=1)


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"embedding": "float", "rotation": "before"},
        {"embedding": "zero points", "options": ", rotary_interleaved=1, scale=0.1"},
        {"options": f", local_window_size={CONTEXT}, softcap=0.0"},
    ],
    ids=str,
)
def test_a_file_streams_on_kernels_alone(form):
    model = genai(**form)
    expand_fused_decoder(graph := load(model))
    assert {node.op_type for node in graph if node.domain} == {"MatMulNBits"}
    expected = in_onnxruntime(model)
    for actual, wanted in zip(in_onnxruntime(to_proto(graph)), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-4)
    session = qk.Session(model, backend="native", fallback="error")
    assert {step.backend for step in session.explain()} == {"native"}
    assert [x.name for x in session.inputs] == [x.name for x in model.graph.input]
    assert error(streamed(session), expected[0]) < 0.02
    np.testing.assert_equal(session.run(prompt(model))["logits"], streamed(session))


def test_padding_takes_up_no_position_and_the_rotations_limit_the_context():
    session = qk.Session(genai())
    stream, mask = session.stream(), np.array([[0, 0, 1, 0, 1, 1]])
    padded = stream.run({"input_ids": TOKENS[:1, :6], "attention_mask": mask})["logits"]
    np.testing.assert_equal(padded[mask == 1], session.stream().run(TOKENS[:1, [2, 4, 5]])["logits"][0])
    with pytest.raises(qk.DataError, match=f"limit is {CONTEXT}"):
        stream.run(np.ones((1, CONTEXT), np.int64))


@pytest.mark.parametrize("options", [", local_window_size=3", ", softcap=1.0"])
def test_another_attention_runs_on_the_float_engine(options):
    session = qk.Session(model := genai(options=options), fallback="ignore")
    assert any(step.op.endswith("GroupQueryAttention") for step in session.explain())
    assert error(session.stream().run(TOKENS)["logits"], in_onnxruntime(model)[0]) < 0.02


def test_a_float_file_is_quantized_to_standard_ops():
    model = genai(embedding="float", quantized=False)
    quantized = qk.quantize(model, TOKENS, mode="weight_only", effort="fast")
    assert not quantized.report.undone_passes
    assert not any(node.domain for node in quantized.to_onnx().graph.node)
    session = qk.Session(quantized)
    assert "float" not in {step.backend for step in session.explain()}
    assert error(streamed(session), in_onnxruntime(model)[0]) < 0.03
