"""Each row of the `openvino` target runs on integers in OpenVINO, and gives the reference's numbers."""

import platform
import re
from functools import cache

import numpy as np
import pytest

import quantkit as qk
from benchmarks.target_runtimes import in_openvino
from tests.decoders import feed, gpt2, llama
from tests.quantizer.networks import error, in_onnxruntime, in_quantkit, network, normal, quantize
from tests.quantizer.test_encoders import encoder, sentences
from tests.targets.models import block_rows, combined, in_blocks, rows_of, saturating


@pytest.fixture(scope="module")
def openvino(runtime):
    return runtime("openvino", in_openvino)


@pytest.fixture(scope="module")
def outcome(openvino):
    return cache(lambda model: openvino(model.quantized, model.feeds))


def tolerance(subject):
    """OpenVINO fuses an Add into a conv, whose result it then does not round."""
    return 0.02 if subject.kernel == "openvino.Eltwise" else 3e-3


@pytest.mark.parametrize("row", dict(rows_of("openvino")), ids=lambda row: row.id)
def test_a_row_runs_on_integers(row, outcome):
    model = combined("openvino", "uint8")
    outputs, layers = outcome(model)
    for subject in model.subjects_of(row):
        dtypes = {layer.dtype for layer in layers if subject.name in re.split("[,/]", layer.name)}
        assert dtypes & {"u8", "i8"}, subject
        assert model.error(subject, outputs) < tolerance(subject), subject


def test_what_stays_in_float_is_right_too(outcome):
    model = combined("openvino", "uint8")
    assert not any(step.fallback for step in model.steps)
    assert [x for x in model.subjects if model.error(x, outcome(model).outputs) > tolerance(x)] == []


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86")
def test_without_vnni_only_a_reduced_range_keeps_the_sums_exact(runtime):
    openvino, (model, x) = runtime("openvino", in_openvino, ONEDNN_MAX_CPU_ISA="AVX2"), saturating()

    def errors(**options):
        quantized = quantize(model, x, target="openvino", **options)
        pairs = zip(
            openvino(quantized, {"x": x}).outputs, in_quantkit(quantized, x, "reference"), strict=True
        )
        return [error([theirs], [ours]) > 0.01 for theirs, ours in pairs]

    assert errors() == [False] * 4
    assert errors(reduce_range=False) == [True, True, False, True]


@pytest.mark.parametrize(
    ("options", "dtype"),
    [({}, "u8"), ({"mode": "weight_only"}, "i8"), ({"mode": "weight_only", "weights": "int4"}, "i4")],
)
def test_an_encoder(options, dtype, openvino):
    quantized, feeds = quantize(encoder(21), sentences(9), target="openvino", **options), sentences(9, 2)
    outputs, layers = openvino(quantized, feeds)
    assert error(outputs, in_quantkit(quantized, feeds, "reference", "ignore")) < 0.02
    assert [x.dtype for x in layers if x.kind == "FullyConnected"] == [dtype] * 6


def test_a_grouped_3d_conv_that_openvino_would_get_wrong_stays_in_float(openvino):
    body, x = "y = Conv<group=3, pads=[1,1,1,1,1,1]>(x, w)", normal(4, 3, 4, 4, 4)
    model = network("(float[n,3,4,4,4] x) => (float[n,6,4,4,4] y)", body, w=(6, 1, 3, 3, 3))
    outputs, _ = openvino(quantize(model, x, target="openvino"), {"x": x})
    assert error(outputs, in_onnxruntime(model, x)) < 1e-4


@pytest.mark.parametrize("family", [llama, gpt2])
def test_a_decoder_runs_with_a_past_and_left_padding(openvino, family):
    quantized = qk.quantize(family(), mode="weight_only", weights="int4", effort="fast")
    feeds = feed(quantized.to_onnx(), tokens=4, past=3, padding=5)
    outputs, real = openvino(quantized, feeds).outputs, feeds["attention_mask"][:, 3:] == 1
    assert all(np.isfinite(x).all() for x in outputs)
    assert error([outputs[0][real]], [in_onnxruntime(quantized, feeds)[0][real]]) < 0.03


@pytest.mark.parametrize(("weights", "block_size"), [("int4", 32), ("int4", 8), ("int8", 128)])
def test_weights_in_blocks_stay_compressed_and_get_blocks_that_divide_them(weights, block_size, openvino):
    quantized, feeds = in_blocks("openvino", weights, block_size, features=(256, 72, 33))
    outputs, layers = openvino(quantized, feeds)
    assert error(outputs, in_onnxruntime(quantized, feeds)) < 0.015
    nodes = {node.name: node for node in quantized.report.nodes if node.op_type == "MatMul"}
    assert [node.status for node in nodes.values()] == ["int8", weights, weights, "int8"]
    assert "short last block" in nodes["fc33"].reason
    assert len(block_rows(quantized, "openvino")) == 4
    kept = sorted(x.dtype for x in layers if x.kind == "FullyConnected")
    assert kept == sorted(node.status.replace("int", "i") for node in nodes.values())
