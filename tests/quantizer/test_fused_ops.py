"""Files that ONNX Runtime has optimised. Its own kernels say what each fused op means."""

import numpy as np
import onnx
import pytest

import quantkit as qk
from quantkit.graph.float_engine import onnxruntime
from quantkit.graph.fused.table import expand_fused_ops
from quantkit.graph.loading import load
from quantkit.graph.saving import to_proto
from tests.quantizer.networks import error, float_nodes, in_onnxruntime, network, normal, quantize_faithfully

MS = "com.microsoft."
FEED = {
    "image": normal(2, 4, 6, 6),
    "rows": normal(5, 16),
    "x": normal(2, 5, 16),
    "other": normal(2, 5, 16, seed=2),
    "longer": normal(2, 7, 16, seed=3),
    "ids": np.int32([[3, 1, 4, 1, 5], [9, 2, 6, 0, 0]]),
    "mask": np.int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]]),
    "pairs": (normal(2, 5, 5) > -0.5).astype(np.int32),
    "lengths": np.int32([5, 2]),
    "spans": np.int32([5, 4, 1, 0]),
    "relative": normal(1, 2, 5, 5),
    "past": normal(2, 2, 2, 3, 8),
}
CONSTANTS = {
    "filters": (4, 4, 3, 3),
    "b4": (4,),
    "w": (16, 16),
    "gain": normal(16, seed=4),
    "shift": normal(16, seed=5),
    "bias": normal(16, seed=6),
    "qkv": (16, 48),
    "b48": (48,),
    "words": (10, 16),
    "places": (12, 16),
    "kinds": (2, 16),
}
EMBED = "EmbedLayerNormalization(ids, mask, words, places, kinds, gain, shift, mask)"
EXPANDED = [
    'y = FusedConv<activation="Relu", pads=[1,1,1,1]>(image, filters, b4, image)',
    'y = FusedConv<activation="Clip", activation_params=[0.0,0.5], strides=[2,2]>(image, filters)',
    'y = FusedConv<activation="HardSigmoid", activation_params=[0.3,0.4]>(image, filters, b4)',
    'y = FusedConv<activation="LeakyRelu", activation_params=[0.2]>(image, filters)',
    'y = FusedGemm<activation="LeakyRelu", activation_alpha=0.3, transB=1, alpha=2.0>(rows, w, bias)',
    'y = FusedGemm<activation="Tanh">(rows, w)',
    'y = FusedGemm<activation="Selu", activation_alpha=1.5, activation_gamma=1.2>(rows, w)',
    "y = FusedMatMul<alpha=0.5, transB=1>(x, longer)",
    "y = FusedMatMul<transA=1>(x, other)",
    "y = FusedMatMul<transBatchA=1, transBatchB=1, transB=1>(x, other)",
    "y = Gelu(x)",
    "y = BiasGelu(x, bias)",
    "y = FastGelu(x, bias)",
    "g = FastGelu(x) y = QuickGelu(g)",
    "y = QuickGelu<alpha=1.0>(x)",
    "y = SkipLayerNormalization<epsilon=0.1>(x, other, gain, shift, bias)",
    "n, , , s = SkipLayerNormalization(x, other, gain) y = .Add(n, s)",
    "n, , , s = SkipSimplifiedLayerNormalization(x, other, gain, bias) y = .Add(n, s)",
    "y = .SimplifiedLayerNormalization<axis=2, epsilon=0.1>(x, gain)",
    "y = .LayerNormalization<epsilon=0.1>(x, gain, shift)",
    "y, n = EmbedLayerNormalization(ids, , words, places, , gain, shift, , ids)",
    f"e, n, s = {EMBED} a = Attention<num_heads=2>(e, qkv, b48, n) y = .Add(a, s)",
    "a = Attention<num_heads=4>(x, qkv, b48, mask) y = Attention<num_heads=2>(a, qkv, b48, mask)",
    "y = Attention<num_heads=2, scale=0.7, mask_filter_value=-3.0>(x, qkv, b48, pairs)",
    "y = Attention<num_heads=2, qkv_hidden_sizes=[12,12,24]>(x, qkv, b48, lengths)",
    "y = Attention<num_heads=2, unidirectional=1>(x, qkv, b48, mask, , relative)",
    "y = Attention<num_heads=2, unidirectional=1>(x, qkv, b48)",
    "y = MultiHeadAttention<num_heads=2>(x, longer, longer, b48)",
    "y = MultiHeadAttention<num_heads=2>(x, other, x, , mask, relative)",
]
LEFT = [
    'y = FusedGemm<activation="ScaledTanh", activation_alpha=2.0, activation_beta=0.5>(rows, w)',
    "y = Attention<num_heads=2, do_rotary=1>(x, qkv, b48)",
    "y = Attention<num_heads=2>(x, qkv, b48, spans)",
    "y, present = Attention<num_heads=2>(x, qkv, b48, , past)",
    "a, y = Attention<num_heads=2>(x, qkv, b48)",
    "n, y = .SimplifiedLayerNormalization(x, gain)",
]


def fused(body, opset):
    """An op is ONNX Runtime's unless it starts with a dot."""
    body = body.replace("= ", f"= {MS}").replace(f"{MS}.", "")
    inputs = (f"{'float' if x.dtype.kind == 'f' else 'int32'}{list(x.shape)} {n}" for n, x in FEED.items())
    model = network(f"({', '.join(inputs)}) => (float y)", body, opset, **CONSTANTS)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("body", EXPANDED)
def test_a_fused_op_becomes_standard_ops_that_compute_the_same(body, opset):
    model = fused(body, opset)
    expand_fused_ops(graph := load(model))
    assert all(not node.domain and onnx.defs.has(node.op_type, opset) for node in graph)
    assert [entry.domain for entry in graph.shell.opset_import] == [""]
    assert error(in_onnxruntime(to_proto(graph), FEED), in_onnxruntime(model, FEED)) < 1e-5


@pytest.mark.parametrize("body", LEFT)
def test_a_form_that_is_not_handled_is_left_as_it_is(body):
    model = fused(body, 17)
    expand_fused_ops(graph := load(model))
    assert [node.op_type for node in graph] == [model.graph.node[0].op_type]


def optimised(model, path):
    ort = onnxruntime()
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return onnx.load(path)


def test_an_optimised_file_quantizes_as_its_original_does(tmp_path):
    plain = network(
        "(float[N,16,6,6] x) => (float[N,8] y)",
        "a = Conv(x, u) b = Relu(a) c = Flatten(b) d = Gemm(c, v) e = Relu(d) y = Gemm(e, w)",
        u=(16, 16, 3, 3), v=(256, 64), w=(64, 8),
    )  # fmt: skip
    model, x = optimised(plain, tmp_path / "fused.onnx"), normal(32, 16, 6, 6)
    assert {"FusedConv", "FusedGemm"} <= {node.op_type for node in model.graph.node}
    ours, theirs = quantize_faithfully(model, x), quantize_faithfully(plain, x)
    assert ours.report.int8_share == 1
    assert not float_nodes(ours)
    assert ours.report.int8_bytes < 1.05 * theirs.report.int8_bytes
    assert "FusedConv" in {n.op_type for n in qk.quantize(model, x, exclude="FusedConv").to_onnx().graph.node}


@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_a_fused_encoder_quantizes(mode):
    model = network(
        "(int32[N,T] ids, int32[N,T] mask) => (float[N,T,16] y)",
        f"""e, n = {MS}{EMBED} a = {MS}Attention<num_heads=2>(e, qkv, b48, n) h = MatMul(a, w)
        s = {MS}SkipLayerNormalization(h, e, gain, shift, bias) u = MatMul(s, w) y = {MS}BiasGelu(u, bias)""",
        **CONSTANTS | {"gain": np.ones(16, "f")},
    )
    feed = {name: FEED[name] for name in ("ids", "mask")}
    quantized = quantize_faithfully(model, feed, mode=mode)
    assert qk.compare(model, quantized, feed).sqnr["y"] > 26
    assert not {"e", "a", "h", "u"} & float_nodes(quantized).keys()


def test_a_file_in_one_cpus_layout_is_refused():
    model = network(
        "(float[1,8,4,4] x) => (float[1,8,4,4] y)", "y = com.microsoft.nchwc.Conv(x, w)", w=(8, 8, 1, 1)
    )
    with pytest.raises(qk.ModelError, match=r"NCHWc.*Quantize the original"):
        qk.quantize(model, normal(1, 8, 4, 4))
