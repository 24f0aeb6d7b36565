import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from quantkit.graph import float_engine
from quantkit.graph.loading import load
from tests.qdq_builder import Builder, literal_run, needs_opset, normal


def run(model, x):
    graph = load(model)
    graph.types = dict(graph.signature.inputs)
    return dict(zip(graph.outputs, float_engine.FloatEngine(graph, graph.outputs)({"x": x}), strict=True))


def test_int8_weights_that_two_nodes_share():
    b = Builder()
    x, weights = b.input([2, 8], dtype="uint8"), b.constant(np.full((8, 8), 127, np.int8))
    zero = b.constant(np.int8(0))
    model = b.model(*(b.node("MatMulInteger", x, weights, np.uint8(offset), zero) for offset in (0, 255)))
    sums = run(model, np.full((2, 8), 255, np.uint8)).values()
    assert [np.unique(part).item() for part in sums] == [8 * 255 * 127, 0]


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("op", ["MatMulInteger", "ConvInteger", "QLinearMatMul", "QLinearConv"])
def test_integer_products_do_not_saturate(op, dtype, optimize):
    b, is_conv = Builder(), "Conv" in op
    x = np.full((1, 32, 3, 3) if is_conv else (4, 32), np.iinfo(dtype).max, dtype)
    weights = np.full((16, 32, 1, 1) if is_conv else (32, 16), 127, np.int8)
    name, one, zero = b.input(x.shape, dtype=dtype), np.float32(1), np.zeros((), dtype)
    scaled = (name, one, zero, weights, one, np.int8(0), np.float32(8192), zero)
    model = b.model(b.node(op, *(scaled if "QLinear" in op else (name, weights))))
    graph = load(model)
    (actual,) = float_engine.FloatEngine(graph, graph.outputs, optimize=optimize)({"x": x})
    np.testing.assert_array_equal(actual, *ReferenceEvaluator(model).run(None, {"x": x}))


def test_nor_does_one_inside_a_body():
    b = Builder()
    x, weights = b.input([2, 8], dtype="uint8"), b.constant(np.full((8, 8), 127, np.int8))
    product = onnx.helper.make_node("MatMulInteger", [x, weights], ["inner"])
    body = onnx.helper.make_graph([product], "body", [], [onnx.ValueInfoProto(name="inner")])
    model = b.model(b.node("If", np.True_, then_branch=body, else_branch=body))
    (sums,) = run(model, np.full((2, 8), 255, np.uint8)).values()
    assert (sums == 8 * 255 * 127).all()


@pytest.mark.parametrize("scale", [0.0513, [0.0513, 0.07, 0.11]])
def test_a_quantize_divides_in_the_precision_that_it_asks_for(scale):
    needs_opset(23)
    b, x, scale = Builder(opset=23), 3 * normal(2, 3, 512), np.float32(scale)
    zero, half = np.zeros(scale.shape, np.int8), onnx.TensorProto.FLOAT16
    (y,) = run(b.model(b.node("QuantizeLinear", b.input(x.shape), scale, zero, precision=half)), x).values()
    steps = x.astype(np.float16) / scale.astype(np.float16).reshape(-1, 1)
    np.testing.assert_array_equal(y, np.rint(steps).clip(-128, 127))


def test_lent_weights_serve_as_outputs_and_in_bodies(monkeypatch):
    monkeypatch.setattr(float_engine, "_EMBEDDED_BYTES", 0)
    b = Builder()
    x, weights = b.input([2, 40]), b.constant(normal(40, 40))
    product = onnx.helper.make_node("MatMul", [x, weights], ["inner"])
    body = onnx.helper.make_graph([product], "body", [], [onnx.ValueInfoProto(name="inner")])
    choice = b.node(
        "If", b.node("Less", b.node("ReduceMin", x), np.float32(0)), then_branch=body, else_branch=body
    )
    model = b.model(choice, b.constant(normal(40, 40, seed=1)))
    np.testing.assert_equal(run(model, normal(2, 40)), literal_run(model, normal(2, 40)))


def test_an_omitted_last_input_is_dropped_in_bodies_too_but_a_loop_keeps_its_own():
    b = Builder()
    clip = onnx.helper.make_node("Clip", [b.input([2]), "", ""], ["row"])
    more = onnx.helper.make_node("Identity", ["on"], ["still"])
    names = {"i": onnx.TensorProto.INT64, "on": onnx.TensorProto.BOOL}
    inputs = [onnx.helper.make_tensor_value_info(name, kind, []) for name, kind in names.items()]
    outputs = [onnx.ValueInfoProto(name=name) for name in ("still", "row")]
    body = onnx.helper.make_graph([clip, more], "body", inputs, outputs)
    model = b.model(b.node("Clip", b.node("Loop", np.int64(3), "", body=body), "", ""))
    loop, last = load(model).nodes
    assert [len(loop.inputs), len(loop.get("body").node[0].input), len(last.inputs)] == [2, 1, 1]
    np.testing.assert_array_equal(*run(model, normal(2)).values(), [normal(2)] * 3)


def test_an_output_is_not_rounded_for_a_quantize_after_its_transpose():
    b, x = Builder(), normal(4, 3)
    output = b.node("Neg", b.input(x.shape))
    exact, _ = run(b.model(output, b.round(b.node("Transpose", output), 1 / 8)), x).values()
    np.testing.assert_array_equal(exact, -x)
