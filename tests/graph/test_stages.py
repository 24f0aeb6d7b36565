"""A mapped model keeps its weights in its files, and a large one runs in stages."""

import resource
from pathlib import Path

import numpy as np
import onnx
import pytest

import quantkit as qk
from quantkit.graph import stages
from quantkit.graph.float_engine import FloatEngine
from quantkit.graph.inference import infer_types
from quantkit.graph.loading import load
from quantkit.graph.tracing import trace
from tests.decoders import llama
from tests.quantizer.networks import network, normal


def saved(model, path, external=False):
    onnx.save(model, path, save_as_external_data=external, location="weights")
    return path


def deep():
    return network(
        "(float[N, 128] x) => (float[N, 128] y, float[N, 128] early, float[128, 128] shown)",
        """
        turned = Transpose(a)
        shown = Transpose(b)
        early = MatMul(x, turned)
        gelu = com.microsoft.Gelu(early)
        listed = SequenceConstruct(x, early)
        second = MatMul(gelu, b)
        third = MatMul(second, turned)
        first = SequenceAt(listed, zero)
        y = Add(third, first)
        """,
        a=(128, 128),
        b=(128, 128),
        zero=0,
    )


@pytest.mark.parametrize("external", [False, True])
def test_stages_give_what_the_whole_gives(external, tmp_path, monkeypatch):
    monkeypatch.setattr(stages, "MOST_WEIGHTS", 1000)
    whole, feed = load(deep()), {"x": normal(3, 128)}
    graph = load(saved(deep(), tmp_path / "model.onnx", external), mapped=True)
    infer_types(graph)
    assert len(stages.split_in_stages(graph, graph.nodes, graph.outputs)) > 3
    ours, theirs = (FloatEngine(x, x.outputs, optimize=False)(feed) for x in (graph, whole))
    np.testing.assert_equal(ours, theirs)
    assert {x.node.name for x in trace(graph, [feed])} == {x.node.name for x in trace(whole, [feed])}


@pytest.mark.parametrize("external", [False, True])
def test_a_quantized_model_outlives_the_files_that_it_came_from(external, tmp_path, monkeypatch):
    options = {"mode": "weight_only", "effort": "fast", "exclude": ["layers.0.up_proj"]}
    expected = qk.quantize(llama(), **options).to_onnx()
    monkeypatch.setattr(stages, "MOST_WEIGHTS", 40_000)
    quantized = qk.quantize(saved(llama(), tmp_path / "model.onnx", external), **options)
    for file in tmp_path.iterdir():
        file.write_bytes(bytes(file.stat().st_size))
    assert quantized.to_onnx() == expected


def test_so_does_the_default_of_an_input_that_the_data_feeds(tmp_path):
    signature, prompt = "(float[1, 64] x, float[128, 64] prompt) => (float[128, 64] y)", normal(128, 64)
    model = network(signature, "s = Add(x, prompt) y = MatMul(s, w)", 21, prompt=prompt, w=(64, 64))
    file, data = saved(model, tmp_path / "model.onnx"), [{"x": normal(1, 64), "prompt": -prompt}]
    quantized = qk.quantize(file, data, mode="weight_only", effort="fast")
    file.write_bytes(bytes(file.stat().st_size))
    np.testing.assert_array_equal(load(quantized).constants["prompt"], prompt)


def test_a_model_may_have_more_files_than_a_process_may_hold_open(tmp_path):
    limits, most = resource.getrlimit(resource.RLIMIT_NOFILE), 2 * len([*Path("/dev/fd").iterdir()]) + 32
    weights = {f"w{at}": normal(64, 64, seed=at) for at in range(most)}
    model = network("(float[64, 64] x) => (float[64, 64] y)", f"y = Sum(x, {', '.join(weights)})", **weights)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, limits[1]))
    try:
        graph = load(tmp_path / "model.onnx", mapped=True)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    np.testing.assert_equal(graph.constants, weights)


def test_a_model_that_is_saved_a_tensor_at_a_time_has_the_bytes_of_its_proto(tmp_path):
    quantized = qk.quantize(deep(), mode="weight_only", weights="int4")
    quantized.save(path := tmp_path / "model.onnx")
    assert path.read_bytes() == quantized.to_onnx().SerializeToString(deterministic=True)
