"""Each row of the `onnxruntime` target is an integer node in the graph that ONNX Runtime runs."""

from functools import cache

import onnx
import pytest

from quantkit.graph.float_engine import _saturates, onnxruntime
from tests.quantizer.networks import error, in_onnxruntime, in_quantkit, quantize
from tests.targets.models import CASES, block_rows, combined, in_blocks, rows_of, saturating

FLOAT = {
    "linear Resize": CASES["resize"][1],
    "GlobalMaxPool": CASES["max_pool"][2],
    "ReduceMean": CASES["avg_pool"][2],
}


def session(quantized, folder=None):
    """With its default options. Given a folder, it saves the graph before its layouts change."""
    ort = onnxruntime()
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    if folder:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(folder / "optimized.onnx")
    return ort.InferenceSession(quantized.to_onnx().SerializeToString(), options, ["CPUExecutionProvider"])


def optimized(quantized, folder):
    """The types of the nodes that ONNX Runtime runs on 8-bit tensors, and of those that it runs on floats."""
    session(quantized, folder)
    graph = onnx.load(folder / "optimized.onnx").graph
    integers = {x.name for x in graph.initializer if x.data_type in (x.INT8, x.UINT8)}
    on_integers, on_floats = set(), set()
    for node in graph.node:
        kind = node.op_type
        if kind == "QuantizeLinear" or node.input[2 if kind == "QLinearConcat" else 0] in integers:
            on_integers.add(kind)
            if kind not in ("DequantizeLinear", "Cast", "MatMulIntegerToFloat"):
                integers.update(node.output)
        else:
            on_floats.add(kind)
    return on_integers, on_floats


def run_for(case, folder):
    result = quantize(*case, target="onnxruntime")
    (subject,) = (node for node in result.report.nodes if node.name == "subject")
    return subject, *optimized(result, folder)


@cache
def outputs(model):
    return session(model.quantized).run(None, model.feeds)


@pytest.mark.parametrize("row", dict(rows_of("onnxruntime")), ids=lambda row: row.id)
def test_a_row_runs_on_integers(row, tmp_path):
    seen = set()
    for case in CASES.get(row.op, CASES["conv"])[: 1 if row.op == "add" else None]:
        if not any(case is other for other in FLOAT.values()):
            subject, kinds, in_float = run_for(case, tmp_path)
            # The integer rows of an embedding are multiplied by their scales, which are gathered too.
            assert (subject.status, in_float) == ("int8", {"Gather", "Mul"} if row.op == "gather" else set())
            seen |= kinds
    assert row.id.partition(".")[2] in seen


@pytest.mark.parametrize(("row", "dtype"), rows_of("onnxruntime"), ids=lambda x: getattr(x, "id", x))
def test_a_row_gives_the_references_numbers(row, dtype):
    model = combined("onnxruntime", dtype)
    assert max(model.error(subject, outputs(model)) for subject in model.subjects_of(row)) < 5e-3
    assert not any(step.fallback for step in model.steps)


@pytest.mark.parametrize("name", FLOAT)
def test_what_it_runs_in_float_is_reported_so(name, tmp_path):
    subject, _, in_float = run_for(FLOAT[name], tmp_path)
    assert subject.status == "float"
    assert "ONNX Runtime" in subject.reason
    assert subject.op_type in in_float


@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_without_vnni_only_a_reduced_range_keeps_the_sums_exact(mode):
    model, x = saturating()

    def errors(**options):
        quantized = quantize(model, x, target="onnxruntime", mode=mode, **options)
        pairs = zip(
            session(quantized).run(None, {"x": x}), in_quantkit(quantized, x, "reference"), strict=True
        )
        return [error([theirs], [ours]) > 0.01 for theirs, ours in pairs]

    assert errors() == [False] * 4
    in_convs = _saturates() and mode == "static"
    assert errors(reduce_range=False) == [in_convs, in_convs, False, _saturates()]


@pytest.mark.parametrize("weights", ["int4", "int8"])
@pytest.mark.parametrize("block_size", [16, 32, 64, 128, 256])
def test_weights_in_blocks_are_fused(weights, block_size, tmp_path):
    quantized, feeds = in_blocks("onnxruntime", weights, block_size, features=(512, 72, 33))
    assert error(session(quantized, tmp_path).run(None, feeds), in_onnxruntime(quantized, feeds)) < 0.015
    kinds = [node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node]
    assert kinds.count("MatMulNBits") == len(block_rows(quantized, "onnxruntime")) == 4
