"""Weight-only mode: weights in blocks, in a spelling that other runtimes fuse."""

import numpy as np
import onnx
import pytest

from quantkit.cli import main
from quantkit.errors import OptionError
from quantkit.graph.float_engine import onnxruntime
from quantkit.graph.loading import load
from tests.decoders import llama
from tests.quantizer.networks import error, in_onnxruntime, in_quantkit, network, normal, quantize
from tests.quantizer.random_graphs import opsets


def tied_model(opset=21):
    return network(
        "(int64[N, T] ids) => (float[N, T, 96] y)",
        """
        x = Gather(table, ids)
        h = MatMul(x, w)
        head = Transpose(table)
        y = MatMul(h, head)
        """,
        opset,
        table=(96, 64),
        w=(64, 64),
    )


def fused_in_onnxruntime(quantized, tmp_path):
    options = onnxruntime().SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 4
    onnxruntime().InferenceSession(quantized.to_onnx().SerializeToString(), options)
    return [node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node].count("MatMulNBits")


@pytest.mark.parametrize(("weights", "most"), [("int4", 0.11), ("int8", 0.015)])
def test_a_tied_table_is_stored_once_and_every_product_is_fused(weights, most, tmp_path):
    model, ids = tied_model(), np.arange(24).reshape(2, 12)
    quantized = quantize(model, mode="weight_only", weights=weights)
    stored = sorted(tuple(x.dims) for x in quantized.to_onnx().graph.initializer)
    assert stored == [(2, 64), (64, 64), (96,), (96, 1), (96, 64)]
    assert fused_in_onnxruntime(quantized, tmp_path) == 2
    assert error(in_onnxruntime(quantized, ids), in_onnxruntime(model, ids)) < most


def test_a_gemm_becomes_a_matmul(tmp_path):
    model = network(
        "(float[N, 64] x) => (float[N, 8] y)", "y = Gemm<transB=1>(x, w, b)", 21, w=(8, 64), b=(8,)
    )
    quantized, x = quantize(model, mode="weight_only", weights="int4"), normal(16, 64)
    assert fused_in_onnxruntime(quantized, tmp_path) == 1
    assert error(in_onnxruntime(quantized, x), in_onnxruntime(model, x)) < 0.11


@pytest.mark.parametrize("first", ["MatMul(x, w)", "Gemm(x, w, b)"])
def test_a_layer_before_a_relu_is_fused_too(first, tmp_path):
    body, x = f"h = {first} r = Relu(h) y = MatMul(r, v)", normal(16, 64)
    model = network("(float[N, 64] x) => (float[N, 8] y)", body, 21, w=(64, 64), b=(64,), v=(64, 8))
    quantized = quantize(model, mode="weight_only")
    assert fused_in_onnxruntime(quantized, tmp_path) == 2
    assert error(in_quantkit(quantized, x), in_onnxruntime(model, x)) < 0.02


def test_a_model_of_an_older_opset_is_converted():
    quantized = quantize(tied_model(opset=17), mode="weight_only")
    assert quantized.to_onnx().opset_import[0].version == 21
    assert quantized.report.size_ratio < 0.5


def layer(features, filters=16, weights=None):
    signature = f"(float[N, {features}] x) => (float[N, {filters}] y)"
    return network(signature, "y = MatMul(x, w)", 21, w=(features, filters) if weights is None else weights)


@pytest.mark.parametrize("effort", ["fast", "normal"])
@pytest.mark.parametrize(("features", "block_size"), [(72, 32), (33, 32), (5, 32), (100, 48), (64, 4096)])
def test_a_short_last_block_runs_on_the_kernels(features, block_size, effort):
    model, x = layer(features), normal(64, features)
    quantized = quantize(model, x, mode="weight_only", weights="int4", block_size=block_size, effort=effort)
    assert error(in_quantkit(quantized, x), in_onnxruntime(quantized, x)) < 0.01
    assert error(in_onnxruntime(quantized, x), in_onnxruntime(model, x)) < 0.11
    assert not quantized.report.warnings


@pytest.mark.parametrize("weights", ["int4", "int8"])
@pytest.mark.parametrize(
    ("size", "dtype"), [(0.0, "float16"), (1e-3, "float16"), (1e-9, "float32"), (1e9, "float32")]
)
def test_scales_are_float16_only_if_that_holds_them(size, dtype, weights):
    values, x = normal(64, 16), normal(32, 64, seed=2)
    values[:, 0] *= size
    quantized = quantize(
        model := layer(64, weights=values), x, mode="weight_only", weights=weights, max_error=None
    )
    assert {x.dtype.name for x in load(quantized).constants.values()} == {weights, dtype}
    (ours,), (theirs,) = in_onnxruntime(quantized, x), in_onnxruntime(model, x)
    assert np.linalg.norm(ours[:, 0] - theirs[:, 0]) <= 0.15 * np.linalg.norm(theirs[:, 0])


@pytest.mark.parametrize("effort", ["fast", "normal"])
def test_layers_that_share_weights_share_the_integers(effort):
    body = "h = MatMul(x, w) r = Relu(h) g = MatMul(r, other) t = Relu(g) y = MatMul(t, w)"
    model = network("(float[N, 64] x) => (float[N, 64] y)", body, 21, w=(64, 64), other=(64, 64))
    quantized = quantize(model, x := normal(64, 64), mode="weight_only", weights="int4", effort=effort)
    assert [x.dtype.name for x in load(quantized).constants.values()].count("int4") == 2
    assert error(in_onnxruntime(quantized, x), in_onnxruntime(model, x)) < 0.2


@pytest.mark.parametrize("target", ["native", "onnxruntime"])
def test_the_reported_error_includes_the_kernels_rounding_of_the_input(target):
    units = np.tile(np.float32([1, 1000]), 32)
    model, x = layer(64, weights=normal(64, 16) / units[:, None] ** 0.5), normal(64, 64) * units**0.5
    quantized = quantize(model, x, mode="weight_only", target=target, max_error=None)
    on_kernels = error(in_quantkit(quantized, x), in_onnxruntime(model, x))
    assert on_kernels > 1.2 * error(in_onnxruntime(quantized, x), in_onnxruntime(model, x))
    assert quantized.report.output_error == pytest.approx(on_kernels, rel=0.1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"weights": "int3"}, "'int4'"),
        ({"block_size": 0}, "whole number"),
        ({"block_size": 2**70}, "whole number"),
        ({"block_size": 8}, "block_size is 8"),
        ({"block_size": 48, "target": "onnxruntime"}, "blocks of 16, 32"),
        ({"block_size": 21, "target": "openvino"}, "odd"),
        ({"target": "onednn"}, "4-bit"),
        ({"target": "qnn"}, "use 'static'"),
        ({"activations": "int8"}, "leave activations out"),
    ],
    ids=str,
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(OptionError, match=words):
        quantize(layer(64), mode="weight_only", **options)


@pytest.mark.parametrize("with_data", [False, True])
def test_the_command_line(with_data, tmp_path, capsys):
    onnx.save(llama(layers=1, context=16), model := tmp_path / "float.onnx")
    np.save(data := tmp_path / "ids.npy", np.arange(96).reshape(4, 24))
    flags = ["--mode=weight_only", "--weights=int4", "--block-size=64", *[f"--data={data}"] * with_data]
    with pytest.raises(SystemExit, match="0"):
        main(["quantize", str(model), "-o", str(output := tmp_path / "int4.onnx"), *flags])
    printed = capsys.readouterr()
    assert "In int4" in printed.out
    assert "Fitting layers" in printed.err
    assert {node.get("block_size") for node in load(output)} == {None, 64}


def test_a_model_of_the_newest_opsets_is_lowered_to_one_that_runtimes_can_dequantize_in():
    model, ids = tied_model(max(opsets())), np.arange(24).reshape(2, 12)
    quantized = quantize(model, ids, mode="weight_only", weights="int4")
    assert load(quantized).opset < 28
    assert error(in_onnxruntime(quantized, ids), in_onnxruntime(model, ids)) < 0.11


@pytest.mark.parametrize("weights", ["int4", "int8"])
def test_an_output_layer_keeps_its_integers_when_its_embedding_is_promoted(weights):
    ids = np.arange(96).reshape(8, 12)
    body = "x = Gather(table, ids) d = Sub(x, offset) head = Transpose(table) y = MatMul(x, head) z = Neg(d)"
    signature = "(int64[N, T] ids) => (float[N, T, 96] y, float[N, T, 64] z)"
    model = network(signature, body, 21, table=normal(96, 64) + 20, offset=20.0)
    quantized = quantize(model, ids, mode="weight_only", weights=weights, max_error=0.02)
    assert [entry.name for entry in quantized.report.promoted] == ["x"]
    assert quantized.report.int8_share == 1
    assert error(in_quantkit(quantized, ids), in_onnxruntime(model, ids)) < 0.02
