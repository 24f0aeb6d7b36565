"""Whatever the graph, the file is valid and faithful, every backend reads it alike, and the report is true.

QUANTKIT_TEST_GRAPHS=START:STOP chooses the seeds.
"""

import os
from dataclasses import dataclass
from itertools import chain

import numpy as np
import onnx
import pytest
from onnx.helper import make_tensor_value_info, np_dtype_to_tensor_dtype

import quantkit as qk
from quantkit.backends.native import _core
from quantkit.graph.float_engine import _saturates, onnxruntime
from quantkit.graph.loading import load
from quantkit.graph.saving import to_proto
from quantkit.quantizer.passes.sequence import graph_passes, run_passes
from quantkit.report.output_error import OutputErrors
from tests.quantizer.networks import (
    assert_int8_runs_as_int8,
    error,
    in_onnxruntime,
    in_quantkit,
    onnxruntime_session,
    quantize,
)
from tests.quantizer.random_graphs import with_results

CORNERS = (104, 385, 549, 613, 618, 890, 1156, 1380, 3468)
"""Seeds that reach a fault of ONNX Runtime's, or a rare path of the quantizer."""
_CHOSEN = os.environ.get("QUANTKIT_TEST_GRAPHS")
SEEDS = range(*map(int, _CHOSEN.split(":"))) if _CHOSEN else (*range(60), *CORNERS)
OPTIONS = {
    "mode": ("static", "static", "static", "dynamic"),
    "target": ("native", "native", "onnxruntime", "onnxruntime", "onednn", "cuda"),
    "activations": ("uint8", "uint8", "int8"),
    "per_channel": (True, True, True, False),
    "effort": ("fast",) * 7 + ("normal",),
}
WEIGHT_ONLY = {
    "mode": ("weight_only",),
    "target": ("native", "native", "onnxruntime", "openvino", "cuda"),
    "weights": ("int4", "int8"),
    "block_size": (32, 32, 64, 128),
    "effort": ("fast", "normal"),
}


@dataclass
class Case:
    model: onnx.ModelProto
    feeds: list
    options: dict
    quantized: qk.QuantizedModel
    expected: list
    """The float model's outputs for each feed."""
    reference: list
    """The quantized model's, on the reference backend."""


def run(model, feeds, backend):
    session = qk.Session(model, backend=backend, fallback="ignore", threads=1)
    return [list(session.run(feed).values()) for feed in feeds]


def joined(batches):
    """Each output's values from all the batches."""
    return [np.concatenate([x.ravel() for x in output]) for output in zip(*batches, strict=True)]


def make_case(seed, choices=OPTIONS):
    model, feeds, expected = with_results(seed)
    rng = np.random.default_rng([seed, 1])
    options = {name: values[rng.integers(len(values))] for name, values in choices.items()}
    quantized = quantize(model, feeds, **options)
    return Case(model, feeds, options, quantized, expected, run(quantized, feeds, "reference"))


@pytest.fixture(scope="module", params=SEEDS)
def seed(request):
    return request.param


@pytest.fixture(scope="module")
def case(seed):
    return make_case(seed)


def test_the_passes_keep_the_function(case):
    assert not case.quantized.report.undone_passes
    run_passes(graph := load(case.model), graph_passes(depthwise_norms=case.options["per_channel"]))
    session = onnxruntime_session(to_proto(graph))
    for feed, expected in zip(case.feeds, case.expected, strict=True):
        assert error(session.run(None, feed), expected) < 1e-4


def test_the_result_is_near_to_float(case):
    assert error(joined(case.reference), joined(case.expected)) < 0.15


def true_errors(case):
    true, names = OutputErrors(), [value.name for value in case.model.graph.output]
    for batch in zip(case.expected, case.reference, strict=True):
        true.add(*(dict(zip(names, outputs, strict=True)) for outputs in batch))
    return true.by_output()


def test_the_reported_error_is_near_the_true_one(case):
    """The report is measured in ONNX Runtime, where some ties go the other way."""
    assert case.quantized.report.output_errors == pytest.approx(true_errors(case), rel=0.25, abs=1e-3)
    assert (
        case.quantized.report.output_error
        > 0.75 * error(joined(case.reference), joined(case.expected)) - 1e-3
    )


def test_each_node_runs_as_it_is_reported(case):
    assert all(node.reason for node in case.quantized.report.nodes if node.status != "int8")
    if case.options["target"] in ("native", "cuda"):
        assert_int8_runs_as_int8(case.quantized, case.options["target"])


def is_about_as_accurate(case, actual):
    bound = 2 * error(joined(case.reference), joined(case.expected)) + 0.01
    return error(joined(actual), joined(case.expected)) < bound


def test_onnxruntime_runs_the_file_with_its_own_optimizations(case):
    session = onnxruntime_session(case.quantized.to_onnx(), optimize=True)
    actual = [session.run(None, feed) for feed in case.feeds]
    if not is_about_as_accurate(case, actual) and case.options["activations"] == "int8" and _saturates():
        ops = {step.op for step in qk.explain(case.quantized, backend="reference")}
        if ops & {"matmul", "attention"}:
            pytest.skip("without VNNI, ONNX Runtime's MatMul of two int8 activations saturates")
    assert is_about_as_accurate(case, actual)


def test_onnxruntime_agrees_from_each_rounding_to_the_next(case):
    """It computes in float, so a tie may go the other way. Giving it our integers stops that spreading."""
    graph, feed = (proto := case.quantized.to_onnx()).graph, case.feeds[0]
    roundings = [node for node in graph.node if node.op_type == "QuantizeLinear"]
    element = {tensor.name: tensor.data_type for tensor in graph.initializer}
    count = len(graph.output)
    graph.output.extend(make_tensor_value_info(q.output[0], element[q.input[2]], None) for q in roundings)
    ours = in_quantkit(proto, feed, "reference", "ignore")[count:]
    for node, value, integers in zip(roundings, graph.output[count:], ours, strict=True):
        graph.input.append(value)
        feed = feed | {value.name: integers}
        node.output[0] = value.name = f"{value.name}_theirs"
    theirs = in_onnxruntime(proto, feed)
    assert error(theirs[:count], case.reference[0]) < 1e-3
    for mine, other in zip(ours, theirs[count:], strict=True):
        assert np.abs(mine.astype(int) - other).max() <= 1


def cut_at(proto, nodes, feed):
    """Gives the readers of these nodes the reference's values. The nodes' own become the last outputs."""
    graph, count = proto.graph, len(proto.graph.output)
    nodes = [node for node in graph.node if node.name in nodes]
    graph.output.extend(onnx.ValueInfoProto(name=node.output[0]) for node in nodes)
    values = qk.Session(proto, backend="reference", fallback="ignore", threads=1).run(feed)
    for node, output in zip(nodes, graph.output[count:], strict=True):
        name, x = output.name, values[output.name]
        graph.input.append(make_tensor_value_info(name, np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim))
        feed = feed | {name: x}
        node.output[0] = output.name = f"{name}_own"
    return proto, feed


def assert_the_references_bytes(case, backend):
    """Kernels promise them. A layer that has none on this backend runs in float, and need only be near."""
    actual, count = run(case.quantized, case.feeds, backend), len(case.model.graph.output)
    if error(joined(actual), joined(case.reference)) == 0:
        assert_equal(chain(*actual), chain(*case.reference))
        return
    assert is_about_as_accurate(case, actual)
    nodes = in_float(case, backend) - in_float(case, "reference")
    assert nodes, "the same nodes run on kernels, and give other bytes"
    for feed in case.feeds:
        proto, feed = cut_at(case.quantized.to_onnx(), nodes, feed)
        ours, expected = (in_quantkit(proto, feed, name, "ignore") for name in (backend, "reference"))
        assert_equal(ours[:count], expected[:count])
        assert error(ours[count:], expected[count:]) < 1e-4


def in_float(case, backend):
    steps = qk.explain(case.quantized, backend=backend)
    return {name for step in steps if step.backend == "float" for name in step.nodes}


def assert_equal(actual, expected):
    for ours, wanted in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(ours, wanted, strict=True)


@pytest.mark.parametrize("backend", ["native", "onednn"], indirect=True)
def test_a_cpu_backend_gives_the_references_bytes(case, backend):
    assert_the_references_bytes(case, backend)


@pytest.mark.parametrize("backend", ["native"], indirect=True)
def test_the_other_instruction_sets_give_them_in_turn(case, seed, backend, monkeypatch):
    others = _core.supported_isas()[:-1] or ["portable"]
    monkeypatch.setenv("QUANTKIT_MAX_ISA", others[seed % len(others)])
    assert_the_references_bytes(case, backend)


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
@pytest.mark.parametrize("seed", SEEDS[::20], scope="module")
def test_cuda_gives_the_references_bytes(seed, backend):
    """On fewer graphs, because the emulator is slow."""
    assert_the_references_bytes(make_case(seed), backend)


@pytest.fixture(scope="module")
def weight_only(seed):
    return make_case(seed, WEIGHT_ONLY)


def test_weights_in_blocks_keep_the_function_and_report_their_error(weight_only):
    """After a fit, the report gives the error of a few held-out samples where that is larger."""
    report, most = weight_only.quantized.report, {"fast": 1.25, "normal": 2}[weight_only.options["effort"]]
    assert not report.undone_passes
    for name, true in true_errors(weight_only).items():
        assert 0.75 * true - 1e-3 <= report.output_errors[name] <= most * true + 1e-3
    if weight_only.options["weights"] == "int8":
        assert error(joined(weight_only.reference), joined(weight_only.expected)) < 0.05


def test_onnxruntime_runs_weights_in_blocks_with_its_default_options(weight_only):
    session = onnxruntime().InferenceSession(weight_only.quantized.to_onnx().SerializeToString())
    assert is_about_as_accurate(weight_only, [session.run(None, feed) for feed in weight_only.feeds])


@pytest.mark.parametrize("backend", ["native"], indirect=True)
def test_weights_in_blocks_give_the_references_bytes(weight_only, backend):
    if weight_only.options["target"] in ("native", "cuda"):
        quantized = {
            node.name for node in weight_only.quantized.report.nodes if node.status in ("int4", "int8")
        }
        assert not quantized & in_float(weight_only, backend)
    assert_the_references_bytes(weight_only, backend)
