import numpy as np
import pytest

import quantkit as qk
from quantkit.graph.float_engine import FloatEngine, TensorProbe
from quantkit.graph.loading import load
from quantkit.graph.metadata import read_metadata
from quantkit.quantizer import pipeline
from quantkit.quantizer.equalization.channel_ranges import balanced_ranges
from quantkit.report.counterparts import counterparts
from tests.quantizer.networks import (
    error,
    float_nodes,
    in_onnxruntime,
    in_quantkit,
    network,
    normal,
    quantize,
)

WIDTH, HIDDEN, TOKENS = 32, 512, 128
DATA, NEW = normal(8, TOKENS, WIDTH), normal(2, TOKENS, WIDTH, seed=2)
FIRST = np.arange(WIDTH) == 0

# One channel of the norm, of the keys and of the values is far off center. One hidden channel is massive.
CONSTANTS = {
    "gain": np.ones(WIDTH, "f"), "shift": np.float32(8) * FIRST, "off": np.float32(30) * FIRST,
    "wq": (WIDTH, WIDTH), "wk": (WIDTH, WIDTH), "wv": (WIDTH, WIDTH), "wo": (WIDTH, WIDTH), "bias": (WIDTH,),
    "wide": (WIDTH, 3 * WIDTH), "offs": np.outer(np.float32([0, 30, 30]), FIRST).ravel(),
    "narrow_k": (WIDTH, 8), "narrow_v": (WIDTH, 8), "narrow_off": np.float32(30) * FIRST[:8],
    "up": (WIDTH, HIDDEN), "massive": np.float32(60) * (np.arange(HIDDEN) == 7),
    "down": normal(HIDDEN, WIDTH) / 20 * np.where(np.arange(HIDDEN) == 7, 30, 1).astype("f")[:, None],
    "heads": [0, 0, -1, 8], "merged": [0, 0, WIDTH], "root": 8.0, "sqrt2": 2**0.5, "unit": 1.0, "half": 0.5,
    "mask": (TOKENS, TOKENS), "others": [0, 1], "firsts": [0, 1, 2, 3], "four": [4],
}  # fmt: skip
NORM = "n = LayerNormalization(x, gain, shift)"
QUERIES = "q0 = MatMul(n, wq) q = Add(q0, bias)"
PROJECTIONS = {
    "apart": f"{QUERIES} k0 = MatMul(n, wk) k = Add(k0, off) v0 = MatMul(n, wv) v = Add(v0, off)",
    "fused": "a0 = MatMul(n, wide) a = Add(a0, offs) q, k, v = Split<axis=2, num_outputs=3>(a)",
    "grouped": f"{QUERIES} k0 = MatMul(n, narrow_k) k = Add(k0, narrow_off) v0 = MatMul(n, narrow_v) "
    "v = Add(v0, narrow_off)",
    "no biases": "q = MatMul(n, wq) k = MatMul(n, wk) v = MatMul(n, wv)",
    "keys turned": f"{QUERIES} k0 = MatMul(n, wk) k = Sin(k0) v0 = MatMul(n, wv) v = Add(v0, off)",
}
ATTENTION = """
    q1 = Reshape(q, heads) q2 = Transpose<perm=[0,2,1,3]>(q1) k1 = Reshape(k, heads)
    k2 = Transpose<perm=[0,2,3,1]>(k1) v1 = Reshape(v, heads) v2 = Transpose<perm=[0,2,1,3]>(v1)
    s = MatMul(q2, k2) t = Div(s, root) p = Softmax(t) c = MatMul(p, v2) c1 = Transpose<perm=[0,2,1,3]>(c)
    c2 = Reshape(c1, merged) o = MatMul(c2, wo) o1 = Add(o, bias) y = Add(o1, n)"""


def block(body, outputs="float[b,t,c] y"):
    body = f"{NORM} {body}"
    constants = {name: value for name, value in CONSTANTS.items() if f" {name}" in body}
    return network(f"(float[b,{TOKENS},{WIDTH}] x) => ({outputs})", body, 20, **constants)


ACTIVATIONS = {
    "Gelu": "h = Gelu(h1)",
    "Relu": "h = Relu(h1)",
    "Erf": "g0 = Div(h1, sqrt2) g1 = Erf(g0) g2 = Add(g1, unit) g3 = Mul(h1, g2) h = Mul(g3, half)",
}


def feed_forward(activation):
    return block(f"h0 = MatMul(n, up) h1 = Add(h0, massive) {activation} o = MatMul(h, down) "
                 "o1 = Add(o, bias) y = Add(o1, n)")  # fmt: skip


MODELS = {name: block(body + ATTENTION) for name, body in PROJECTIONS.items()}
MODELS |= {name: feed_forward(body) for name, body in ACTIVATIONS.items()}


def smoothed(model, monkeypatch):
    """The quantized model, and the job as smoothing left it."""
    jobs, step = [], pipeline.smooth_tokens
    monkeypatch.setattr(pipeline, "smooth_tokens", lambda job: jobs.append(step(job)) or jobs[0])
    return quantize(model, DATA, max_error=None), jobs[0]


@pytest.mark.parametrize("name", MODELS)
def test_the_function_is_kept_and_the_metadata_leads_back_to_the_float_tensors(name, monkeypatch):
    quantized, job = smoothed(model := MODELS[name], monkeypatch)
    expected = {"h"} if name in ACTIVATIONS else {"c2"} if name == "keys turned" else {"q2", "k2", "c2"}
    assert {"n", *expected} <= {scaled.source for scaled in job.rescaled.values()}
    assert error(FloatEngine(job.graph, ["y"])({"x": NEW}), in_onnxruntime(model, NEW)) < 1e-5

    points = [x for x in counterparts(load(model), load(quantized)) if x.quantizer]
    before = TensorProbe(load(model), [x.original for x in points])({"x": NEW})
    after = TensorProbe(job.graph, [x.tensor for x in points])({"x": NEW})
    for x in points:
        assert error([x.to_float_model(after[x.tensor])], [before[x.original]]) < 1e-3, x.tensor
        assert error([x.to_int8_model(before[x.original])], [after[x.tensor]]) < 1e-3, x.tensor


@pytest.mark.parametrize("name", ["apart", "fused", "Gelu"])
def test_smoothing_at_least_halves_the_error_that_outliers_cause(name, monkeypatch):
    expected = in_onnxruntime(MODELS[name], NEW)
    with_it = error(in_quantkit(quantize(MODELS[name], DATA, max_error=None), NEW), expected)
    monkeypatch.setattr(pipeline, "smooth_tokens", lambda job: job)
    assert with_it < error(in_quantkit(quantize(MODELS[name], DATA, max_error=None), NEW), expected) / 2


@pytest.mark.parametrize("name", ["Gelu", "Erf"])
def test_a_massive_channel_is_split_and_compare_still_pairs_its_tensor(name):
    quantized = quantize(MODELS[name], DATA, max_error=None)
    (entry,) = (x for x in read_metadata(load(quantized))["rescaled"] if "copies" in x)
    assert len(entry["factors"]) == HIDDEN + 32
    assert max(entry["copies"], key=lambda x: x[1])[0] == 7
    assert all(layer.accumulated_sqnr > 25 for layer in qk.compare(MODELS[name], quantized, NEW).layers)


@pytest.mark.parametrize("shown", ["n", "k1", "v1", "c"])
def test_a_tensor_that_leaves_the_model_keeps_its_values(shown, monkeypatch):
    shape = "b,t,c" if shown == "n" else "b,i,j,d"
    model = block(PROJECTIONS["apart"] + ATTENTION, f"float[b,t,c] y, float[{shape}] {shown}")
    _, job = smoothed(model, monkeypatch)
    assert error(FloatEngine(job.graph, ["y", shown])({"x": NEW}), in_onnxruntime(model, NEW)) < 1e-5


def test_a_quiet_outlier_is_not_moved_wholly_into_the_weights():
    peaks, weights = np.where(FIRST, 100.0, 1.0), normal(64, WIDTH)
    ranges = balanced_ranges(peaks, np.full(WIDTH, 0.1), weights)
    assert ranges[0] == 100
    assert 2 < ranges[1] < 50


def test_an_embedding_that_is_a_small_part_of_the_model_stays_in_float():
    body = "w = Gather(words, ids) p = Gather(places, at) e = Add(w, p) y = MatMul(e, head)"
    signature = "(int64[n,8] ids, int64[n,8] at) => (float[n,8,16] y)"
    model = network(signature, body, words=(1024, 16), places=(8, 16), head=(16, 16))
    ids = np.random.default_rng(0).integers(1024, size=(16, 8))
    reasons = float_nodes(quantize(model, {"ids": ids, "at": ids % 8}))
    assert "too small a part" in reasons["p"]
    assert "w" not in reasons


def test_masked_scores_that_leave_the_model_keep_their_values(monkeypatch):
    body = PROJECTIONS["apart"] + ATTENTION.replace("p = Softmax(t)", "m = Add(t, mask) p = Softmax(m)")
    model = block(body, "float[b,t,c] y, float[b,h,i,j] m")
    _, job = smoothed(model, monkeypatch)
    assert "v2" in job.smoothed
    assert error(FloatEngine(job.graph, ["y", "m"])({"x": NEW}), in_onnxruntime(model, NEW)) < 1e-5


def test_heads_that_the_data_picks_are_not_smoothed(monkeypatch):
    picking = """z = ReduceSum<keepdims=0>(x, others) few = Gather(z, firsts) best, order = TopK(few, four)
        q3 = Gather<axis=1>(q2, order) s = MatMul(q3,"""
    model = block(PROJECTIONS["apart"] + ATTENTION.replace("s = MatMul(q2,", picking))
    assert "k2" not in smoothed(model, monkeypatch)[1].smoothed
