import numpy as np
import pytest

import quantkit as qk
from quantkit.graph.float_engine import FloatEngine
from quantkit.graph.loading import load
from quantkit.graph.metadata import read_metadata
from quantkit.quantizer.calibration.observers import Channels
from quantkit.quantizer.calibration.probe import Probe
from quantkit.quantizer.calibration.trials import clear_winner
from quantkit.quantizer.equalization import steps as equalization
from quantkit.quantizer.equalization.groups import Groups, find_groups
from quantkit.quantizer.equalization.rescaling import rescale
from quantkit.quantizer.equalization.scales import Setting, group_factors, room_needed
from quantkit.quantizer.passes.sequence import run_passes
from quantkit.quantizer.placement.static import place_static
from quantkit.quantizer.target import Target
from tests.quantizer.networks import error, in_onnxruntime, in_quantkit, network, normal, quantize, steps

UNEVEN = np.geomspace(1, 1 / 300, 8, dtype="f")
PICTURES, TOKENS = normal(32, 8, 6, 6), normal(32, 5, 8)

# `uneven` gives its channels very different sizes, and `reader` needs the small ones as much as the large.
CONSTANTS = {
    "uneven": normal(8, 8, 1, 1) * UNEVEN[:, None, None, None] / 3,
    "other": normal(8, 8, 1, 1, seed=3) * UNEVEN[:, None, None, None] / 3,
    "reader": normal(8, 8, 1, 1, seed=2) / UNEVEN[:, None, None] / 3,
    "last": normal(8, 8, 1, 1, seed=4) / UNEVEN[:, None, None] / 3,
    "matrix": normal(8, 8) * UNEVEN / 3,
    "rows": normal(8, 8, seed=2) / UNEVEN[:, None] / 3,
    "wide": (8, 16, 1, 1), "depthwise": (8, 1, 3, 3), "halves": (8, 4, 1, 1), "square": (8, 8, 1, 1),
    "up": (8, 8, 2, 2), "tall": (288, 8), "across": (6, 6), "gain": UNEVEN, "shift": UNEVEN / 2,
    "zero": 0.0, "six": 6.0, "low": -0.01, "twice": [1.0, 1.0, 2.0, 2.0],
}  # fmt: skip


def model_of(body, rank=4):
    signature = "(float[n,8,6,6] x)" if "Conv(x" in body else "(float[n,5,8] x)"
    constants = {name: value for name, value in CONSTANTS.items() if name in body}
    return network(f"{signature} => (float[{','.join('nabc'[:rank])}] y)", body, 20, **constants)


def equalized(model, x):
    """The outputs of the float model after equalization, and the tensors that it rescaled."""
    run_passes(graph := load(model))
    placement = place_static(graph, Target("native", "uint8"))
    groups = find_groups(graph, placement)
    channels = {
        name: Channels(groups.tensors[name].trailing)
        for name in placement.quantized
        if name in groups.tensors
    }
    Probe(graph, list(channels.items())).run({"x": row[None]} for row in x)
    result = rescale(graph, groups, group_factors(groups, channels, Setting(strength=1, caution=0)))
    return FloatEngine(result.graph, graph.outputs)({"x": x}), {t.source for t in result.tensors.values()}


@pytest.mark.parametrize(
    ("middle", "rank"),
    [
        ("t = Relu(a) y = Conv(t, reader)", 4),
        ("t = Clip(a, zero, six) y = Conv(t, reader)", 4),
        ("t = HardSwish(a) y = Conv(t, reader)", 4),
        ("t = MaxPool<kernel_shape=[2,2]>(a) y = Conv(t, reader)", 4),
        ("b = Conv(x, other) s = Add(a, b) t = Relu(s) y = Conv(t, reader)", 4),
        ("b = Conv(x, other) t = Concat<axis=1>(a, b) y = Conv(t, wide)", 4),
        ("t = Relu(a) y = Conv<group=8>(t, depthwise)", 4),
        ("t = Relu(a) y = Conv<group=2>(t, halves)", 4),
        ("t = Relu(a) y = ConvTranspose<strides=[2,2]>(t, up)", 4),
        ('t = Resize(a, "", twice) y = Conv(t, reader)', 4),
        ("p = GlobalAveragePool(a) t = Flatten(p) y = Gemm(t, rows)", 2),
        ("p = GlobalAveragePool(a) e = Conv(p, reader) g = Sigmoid(e) t = Mul(g, a) y = Conv(t, square)", 4),
    ],
)
def test_channels_are_rescaled_and_the_function_is_kept(middle, rank):
    model = model_of(f"a = Conv(x, uneven) {middle}", rank)
    outputs, rescaled = equalized(model, PICTURES)
    assert "t" in rescaled
    assert error(outputs, in_onnxruntime(model, PICTURES)) < 1e-5


@pytest.mark.parametrize(
    ("middle", "rank"),
    [
        ("t = Clip(a, low, six) y = Conv(t, reader)", 4),
        ("t = Add(a, x) y = Conv(t, reader)", 4),
        ("t = Mul(a, a) y = Conv(t, reader)", 4),
        ("t = Tanh(a) y = Conv(t, reader)", 4),
        ("b = Conv(x, other) t = Concat<axis=2>(a, b) y = Conv(t, reader)", 4),
        ("t = Relu(a) c = Conv(t, reader) s = Softmax<axis=1>(t) y = Add(c, s)", 4),
        ("t = Relu(a) y = MatMul(t, across)", 4),
        ("t = Flatten(a) y = Gemm(t, tall)", 2),
        ("t = Conv(a, square) y = Conv(t, square)", 4),
        ("y = Relu(a) unused = Conv(y, reader)", 4),
    ],
)
def test_channels_whose_values_matter_are_left_alone(middle, rank):
    model = model_of(f"a = Conv(x, uneven) {middle}", rank)
    outputs, rescaled = equalized(model, PICTURES)
    assert not rescaled
    assert error(outputs, in_onnxruntime(model, PICTURES)) < 1e-5


@pytest.mark.parametrize(
    ("body", "extra_steps"),
    [
        ("t = LayerNormalization(x, gain, shift) y = MatMul(t, rows)", 0),
        ("t = LayerNormalization(x, gain, shift) m = MatMul(t, rows) s = Erf(t) y = Concat<axis=2>(m, s)", 1),
        ("a = MatMul(x, matrix) t = Gelu(a) y = MatMul(t, rows)", 0),
    ],
    ids=["into the norm", "beside a float reader", "into the gate"],
)
def test_a_transformers_outliers_move_into_the_weights(body, extra_steps):
    model, x = model_of(body, rank=3), normal(16, 5, 8, seed=5)
    quantized = quantize(model, TOKENS, effort="normal")
    assert error(in_quantkit(quantized, x), in_onnxruntime(model, x)) < 0.05
    assert steps(quantized)["Mul"] + steps(quantized)["arithmetic"] == extra_steps


def test_a_residual_path_with_uneven_channels_gains_from_it(monkeypatch):
    body = """a = Conv(x, uneven) r = Relu(a) b = Conv(r, reader) c = Conv(b, other)
              s = Add(c, r) t = Relu(s) y = Conv(t, last)"""
    model = model_of(body)
    quantized, x = quantize(model, PICTURES, effort="normal", max_error=None), normal(8, 8, 6, 6, seed=5)
    monkeypatch.setattr(equalization, "find_groups", lambda *_: Groups())
    plain, expected = quantize(model, PICTURES, effort="normal", max_error=None), in_onnxruntime(model, x)
    assert error(in_quantkit(quantized, x), expected) < error(in_quantkit(plain, x), expected) / 5
    assert any({"r", "t"} <= set(entry["tensors"]) for entry in read_metadata(load(quantized))["rescaled"])
    assert min(layer.accumulated_sqnr for layer in qk.compare(model, quantized, x).layers) > 20


def error_on_new_data(model, feed, **options):
    """The first half of the samples calibrate."""
    seen, unseen = ({name: np.split(x, 2)[half] for name, x in feed.items()} for half in (0, 1))
    quantized = quantize(model, seen, **options)
    assert min(layer.accumulated_sqnr for layer in qk.compare(model, quantized, unseen).layers) > 20
    return error(in_quantkit(quantized, unseen), in_onnxruntime(model, unseen))


@pytest.mark.parametrize("effort", ["fast", "normal"])
@pytest.mark.parametrize(
    "units",
    [np.logspace(-2, 5, 16), [1e5] + [1] * 15, [1e-4] * 2 + [1] * 14],
    ids=["all differ", "one is large", "two are small"],
)
def test_a_models_features_may_come_in_any_units(units, effort):
    units, body = np.float32(units), "h = Gemm(x, first) r = Relu(h) y = Gemm(r, second)"
    first = normal(16, 32, seed=2) / units[:, None]
    model = network("(float[n,16] x) => (float[n,4] y)", body, first=first, second=(32, 4))
    assert error_on_new_data(model, {"x": normal(512, 16) * units}, effort=effort) < 0.035


def test_inputs_that_are_joined_may_come_in_any_units():
    units, body = np.float32(np.logspace(-2, 3, 8)), "j = Concat<axis=1>(a, b) y = Gemm(j, w)"
    signature = "(float[n,5] a, float[n,3] b) => (float[n,4] y)"
    model = network(signature, body, w=normal(8, 4, seed=2) / units[:, None])
    a, b = np.split(normal(512, 8) * units, [5], axis=1)
    assert error_on_new_data(model, {"a": a, "b": b}, effort="normal") < 0.05


def test_an_even_input_gets_no_mul():
    quantized = quantize(model_of("y = Conv(x, reader)"), PICTURES, effort="normal")
    assert set(steps(quantized)) == {"quantize", "conv"}


def branches(loud, quiet, after="y = Conv(j, mix)"):
    """The second branch is the quieter by far, and matters as much."""
    body = f"a = Conv(x, large) {loud} b = Conv(x, small) {quiet} j = Concat<axis=1>(l, q) {after}"
    mix = normal(8, 16, 1, 1, seed=4) / np.float32([200] * 12 + [1] * 4)[:, None, None]
    return network(
        "(float[n,8,6,6] x) => (float[n,8,6,6] y)", body, mix=mix, other=(8, 4, 1, 1), zero=0.0, six=6.0,
        large=normal(12, 8, 1, 1, seed=2) * 200, small=normal(4, 8, 1, 1, seed=3),
    )  # fmt: skip


@pytest.mark.parametrize(
    "parts",
    [
        ("l = Relu(a)", "q = Relu(b)"),
        ("l = Abs(a)", "q = Relu(b)"),
        ("l = Relu(a)", "q = Relu(b)", "m = Conv(j, mix) o = Conv(q, other) y = Add(m, o)"),
    ],
    ids=["alike", "one cannot be scaled", "one is read elsewhere too"],
)
def test_the_branches_of_a_concat_are_brought_to_one_size(parts):
    assert error_on_new_data(branches(*parts), {"x": normal(64, 8, 6, 6)}, effort="normal") < 0.05


def test_a_branch_is_not_stretched_past_its_clip():
    model = branches("l = Relu(a)", "q = Clip(b, zero, six)")
    assert error(equalized(model, PICTURES)[0], in_onnxruntime(model, PICTURES)) < 1e-5


def test_a_channel_that_seldom_fires_keeps_room_to_spare():
    x = np.ones((64, 6), np.float32) * [100, 1, 1, 0, 1, 1]
    x[1:, 2] = 0
    channels = Channels(trailing=0)
    for row in x:
        channels.add(row[None])
    loud, steady, rare, silent, *_ = room_needed(channels, caution=1)
    assert loud >= 100
    assert rare > 10 * steady
    assert silent >= steady


@pytest.mark.parametrize("activation", ["Relu", "HardSwish"])
def test_a_channel_whose_small_values_a_filter_magnifies_is_stretched(monkeypatch, activation):
    # The first filter answers only to values under a fiftieth of their range.
    filters = np.float32([-10, 0.1]).reshape(2, 1, 1, 1).repeat(3, axis=3)
    model = network(
        "(float[n,2,8,8] x) => (float[n,2,8,6] y)",
        f"w = Pow(x, powers) d = Conv<group=2>(w, filters, bias) e = {activation}(d) y = Conv(e, mix)",
        filters=filters, bias=[4.0, 0.0], mix=(2, 2, 1, 1), powers=[[[4.0]], [[4.0]]],
    )  # fmt: skip
    data, x = (normal(32, 2, 8, 8, seed=seed).clip(-2, 2) for seed in (1, 2))
    stretched = quantize(model, data, effort="normal", max_error=None)
    monkeypatch.setattr(equalization, "stretch_factors", lambda job, groups: np.ones(groups.count))
    plain, expected = quantize(model, data, effort="normal", max_error=None), in_onnxruntime(model, x)
    assert error(in_quantkit(stretched, x), expected) < error(in_quantkit(plain, x), expected) / 2


def test_only_a_steady_gain_displaces_the_default():
    default = [0.1, 0.2, 0.1, 0.9, 0.15, 0.1]
    lucky, steady = [0.11, 0.2, 0.1, 0.1, 0.16, 0.1], [0.09, 0.17, 0.08, 0.85, 0.13, 0.09]
    assert clear_winner([default, lucky]) == clear_winner([default, default]) == 0
    assert clear_winner([default, lucky, steady]) == 2
