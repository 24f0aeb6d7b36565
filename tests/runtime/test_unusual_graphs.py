"""Valid graphs that few exporters write mean here what they mean elsewhere."""

import numpy as np
import onnx
import pytest
from onnx import helper

import quantkit as qk
from tests.qdq_builder import Builder, literal_run, normal

F = np.float32


def assert_literal(model, feeds, **options):
    actual, expected = qk.Session(model, **options).run(feeds), literal_run(model, feeds)
    for name, values in expected.items():
        assert type(actual[name]) is np.ndarray
        np.testing.assert_allclose(actual[name], values, atol=1e-6, strict=True)


def test_an_omitted_last_input_that_is_spelled_out():
    b = Builder()
    x = b.input([2, 4])
    result = [helper.make_tensor_value_info("inner", onnx.TensorProto.FLOAT, None)]
    body = helper.make_graph([helper.make_node("Neg", [x], ["inner"])], "body", [], result)
    chosen = b.node("If", np.array(True), then_branch=body, else_branch=body)
    assert_literal(b.model(b.node("LayerNormalization", chosen, b.bias(4), "")), normal(2, 4))


def test_a_resize_whose_sizes_are_an_empty_tensor():
    b = Builder()
    y = b.node("Resize", b.round(b.input([1, 2, 3, 3])), "", F([1, 1, 2, 2]), np.int64([]), name="y")
    assert qk.Session(b.model(y), fallback="error").run(normal(1, 2, 3, 3))["y_out"].shape == (1, 2, 6, 6)


def test_sizes_that_pass_through_a_matrix():
    b = Builder()
    x = b.input(["a", "b", "c", "d"])
    pairs = b.node("Reshape", b.node("Shape", x), np.array([2, 2]))
    swapped = b.node("Slice", pairs, *np.array([[-1], [-9], [1], [-1]]))
    y = b.node("Reshape", b.round(x), b.node("Reshape", swapped, np.array([-1])))
    assert_literal(b.model(y), normal(2, 3, 4, 5), fallback="error")


def test_a_power_of_an_integer_is_an_integer():
    b = Builder()
    assert_literal(b.model(b.node("Pow", np.int32(2), b.round(b.input([9])))), normal(9) + F(2))


def test_kernels_between_operators_that_onnx_does_not_know():
    b = Builder()
    x = b.round(b.node("Gelu", b.input([1, 4, 5, 5]), domain="com.microsoft"))
    y = b.round(b.conv(x, 4, 4))
    model = b.model(b.node("Sin", y), b.node("Sin", b.node("Reshape", x, b.node("Shape", y))))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    assert_literal(model, normal(1, 4, 5, 5), fallback="error")


@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize("rounded", [False, True])
def test_a_float_bias_finer_than_the_accumulator_is_not_rounded_away(separate, rounded):
    b = Builder()
    x = b.round(b.input([3, 4]), 1 / 2)
    ternary, bias = b.node("DequantizeLinear", np.eye(4, dtype=np.int8), F(1)), F([0.125, -0.1875, 0.3125, 0])
    y = b.node("Add", b.node("MatMul", x, ternary), bias) if separate else b.node("Gemm", x, ternary, bias)
    assert_literal(b.model(b.round(y) if rounded else y), normal(3, 4), fallback="error")


def test_weights_reshaped_across_their_scales_fall_back_visibly():
    b = Builder()
    weights = b.node("Reshape", b.weights((2, 6)), np.array([4, 3]))
    with pytest.warns(qk.FallbackWarning, match="weights are rearranged"):
        assert_literal(b.model(b.node("MatMul", b.round(b.input([2, 4])), weights)), normal(2, 4))


def test_a_scalar_stays_an_array(cpu_backend):
    b = Builder()
    x = b.round(b.input([]))
    model = b.model(b.node("Add", b.node("Sigmoid", x), x))
    assert_literal(model, np.array(0.7, F), backend=cpu_backend, fallback="ignore")


def test_a_slice_of_an_input_is_the_callers_own(cpu_backend):
    b, x = Builder(), np.arange(12, dtype=np.uint8).reshape(3, 4)
    model = b.model(b.node("Slice", b.input([3, 4], dtype="uint8"), np.array([1]), np.array([3]), name="y"))
    assert not np.shares_memory(qk.Session(model, backend=cpu_backend, fallback="ignore").run(x)["y_out"], x)


def test_a_misaligned_array_after_one_of_the_same_shape(cpu_backend):
    b, x = Builder(), normal(1, 4, 5, 5)
    session = qk.Session(b.model(b.conv(b.round(b.input(x.shape)), 4, 4, name="y")), backend=cpu_backend)
    shifted = np.frombuffer(b"\0" + x.tobytes(), F, offset=1).reshape(x.shape)
    np.testing.assert_array_equal(session.run(x)["y_out"], session.run(shifted)["y_out"])


def test_a_split_whose_computed_part_is_always_empty():
    b = Builder()
    x = b.round(b.input(["n", 8]))
    width = b.node("Shape", x, start=1)
    sizes = b.node("Concat", width, b.node("Sub", width, width), axis=0)
    rotated, rest = b.parts(2, "Split", x, sizes, axis=1)
    model = b.model(b.node("Concat", b.node("Neg", rotated), rest, axis=1))
    assert_literal(model, normal(3, 8), fallback="error")


def with_a_cache():
    b = Builder()
    both = b.node("Concat", b.round(b.input([1, "p", 4], "past")), b.round(b.input([1, 2, 4])), axis=1)
    return b.model(b.round(both)), {"past": normal(1, 0, 4), "x": normal(1, 2, 4)}


def with_a_layer_that_turns_out_to_broadcast():
    b = Builder()
    y = b.node("MatMul", b.round(b.input([2, None, 4])), b.weights((4, 4), axis=1))
    model = b.model(b.node("Add", y, b.input([2, None, 4], "keys")))
    return model, {"x": normal(2, 1, 4), "keys": normal(2, 5, 4)}


def with_a_slice_that_leaves_nothing():
    b = Builder()
    return b.model(b.node("Slice", b.round(b.input([2, "t"])), *np.array([[1], [99], [1]]))), normal(2, 1)


@pytest.mark.parametrize(
    "case", [with_a_cache, with_a_layer_that_turns_out_to_broadcast, with_a_slice_that_leaves_nothing]
)
def test_shapes_that_no_kernel_takes_fall_back_visibly(case):
    with pytest.warns(qk.FallbackWarning, match="whole model on the float engine"):
        assert_literal(*case())
    model, feeds = case()
    with pytest.raises(qk.UnsupportedOperatorError, match="does not take the shapes"):
        qk.Session(model, fallback="error").run(feeds)


def test_such_a_fallback_still_refuses_what_is_not_finite():
    model, feeds = with_a_cache()
    with pytest.raises(qk.DataError, match="NaN or infinity"):
        qk.Session(model).run(feeds | {"x": feeds["x"] * np.nan})


def test_such_a_fallback_never_runs_a_file_that_has_changed(tmp_path):
    (model, feeds), path = with_a_cache(), tmp_path / "model.onnx"
    onnx.save(model, path)
    early, late = (qk.Session(path, fallback="ignore") for _ in range(2))
    assert early.run(feeds).keys() == literal_run(model, feeds).keys()
    model.doc_string = "another model"
    onnx.save(model, path)
    with pytest.raises(qk.DataError, match="'past' is empty"):
        late.run(feeds)
