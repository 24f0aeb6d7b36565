"""Small models on which other quantizers have gone wrong, each with the right answer."""

import numpy as np
import pytest

import quantkit as qk
from tests.quantizer.networks import error, in_onnxruntime, in_quantkit, network, normal, quantize


@pytest.fixture
def check(backend):
    def run(model, x, expected, tolerance=0.01, **options):
        quantized = quantize(model, np.array(x, "f"), target=backend, method="minmax", **options)
        assert any(node.status == "int8" for node in quantized.report.nodes)
        assert backend in {step.backend for step in qk.explain(quantized, backend=backend)}
        x = np.array(x, "f")
        for (y,) in (in_quantkit(quantized, x, backend, "ignore"), in_onnxruntime(quantized, x)):
            np.testing.assert_allclose(y.ravel(), np.ravel(expected), tolerance, atol=1e-6)

    return run


def test_padding_is_a_real_zero_whatever_the_zero_point(check):
    model = network(
        "(float[n,1,3,3] x) => (float[n,1,3,3] y)", "y = Conv<pads=[1,1,1,1]>(x, w)", w=[[[[1.0] * 3] * 3]]
    )
    sums = np.array([[4, 6, 4], [6, 9, 6], [4, 6, 4]])
    check(model, [np.ones((1, 3, 3)), -np.ones((1, 3, 3))], [sums, -sums])


def test_uneven_padding(check):
    model = network("(float[n,1,64] x) => (float[n,1,65] y)", "y = Conv<pads=[1,2]>(x, w)", w=[[[1.0] * 3]])
    sums = np.array([2, *[3] * 62, 2, 1])
    check(model, [np.ones((1, 64)), -np.ones((1, 64))], [sums, -sums])


def test_the_overhang_of_a_pool_does_not_count(check):
    body = "y = AveragePool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1, count_include_pad=1>(x)"
    check(
        network("(float[n,1,3,3] x) => (float[n,1,2,2] y)", body, 19), np.full((1, 1, 3, 3), 100), [100] * 4
    )


@pytest.mark.parametrize(
    ("attributes", "c", "expected"),
    [
        ("alpha=2.0", [10.0, 20.0, 30.0], [12, 24, 36]),
        ("alpha=-2.0, beta=0.5", [[10.0, 20.0, 30.0]], [3, 6, 9]),
        ("beta=2.0", 5.0, [11, 12, 13]),
    ],
)
def test_gemm_attributes(check, attributes, c, expected):
    body, w = f"y = Gemm<transB=1, {attributes}>(x, w, c)", [[1.0, 0], [0, 1], [1, 1]]
    check(network("(float[n,2] x) => (float[n,3] y)", body, w=w, c=c), [[1, 2]], expected)


@pytest.mark.parametrize("length", [5, "length"])
def test_same_padding_with_dilation(check, length):
    body = 'y = Conv<auto_pad="SAME_UPPER", dilations=[2]>(x, w)'
    model = network(f"(float[n,1,{length}] x) => (float[n,1,{length}] y)", body, w=[[[1.0] * 3]])
    check(model, np.ones((1, 1, 5)), [2, 2, 3, 2, 2])


def test_an_old_opset_takes_a_scale_for_each_channel(check):
    model = network("(float[n,1,2] x) => (float[n,2,2] y)", "y = Conv(x, w)", 11, w=[[[100.0]], [[0.01]]])
    check(model, [[[1, 2]]], [100, 200, 0.01, 0.02])


def test_boxes_do_not_swamp_scores(check):
    body = "boxes = MatMul(x, w) scores = Sigmoid(x) y = Concat<axis=1>(boxes, scores)"
    model = network("(float[n,2] x) => (float[n,4] y)", body, w=320 * np.eye(2, dtype="f"))
    check(model, [[0, 2]], [0, 640, 0.5, 0.88])


def test_in_dynamic_mode_a_row_does_not_depend_on_its_batch(backend):
    model = network("(float[n,2] x) => (float[n,2] y)", "y = MatMul(x, w)", w=np.eye(2, dtype="f"))
    quantized, rows = quantize(model, mode="dynamic"), np.array([[0.1, 0.2], [1000, 0], [0, 0]], "f")
    for run in (
        lambda x: in_quantkit(quantized, x, backend, fallback="ignore"),
        lambda x: in_onnxruntime(quantized, x),
        lambda x: in_onnxruntime(quantized, x, optimize=True),
    ):
        np.testing.assert_array_equal(run(rows)[0][:1], run(rows[:1])[0])
        np.testing.assert_allclose(run(rows)[0], rows, rtol=0.01)


def test_gemm_with_a_transposed_input_and_a_bias_for_each_row():
    model = network("(float[8,4] x) => (float[4,3] y)", "y = Gemm<transA=1>(x, w, c)", w=(8, 3), c=(4, 1))
    quantized, x = quantize(model, normal(8, 4)), normal(8, 4)
    assert quantized.report.int8_share == 1
    assert error(in_quantkit(quantized, x), in_onnxruntime(model, x)) < 0.03


@pytest.mark.parametrize(
    "pool",
    [
        "MaxPool<kernel_shape=[2,2], pads=[1,1,1,1]",
        "MaxPool<kernel_shape=[2,2], pads=[1,0,1,0]",
        "AveragePool<kernel_shape=[2,2], pads=[1,0,1,0], count_include_pad=1",
    ],
)
@pytest.mark.parametrize("mode", ["static", "dynamic", "weight_only"])
def test_a_window_that_would_start_past_the_input_is_not_counted(pool, mode):
    """onnx counts it, so ONNX Runtime refuses the Gemm. In the last two, one axis rounds up."""
    x, weights = normal(8, 4, 5, 5), normal(4 * 3 * 3, 3, seed=2)
    body = f"p = {pool}, strides=[2,2], ceil_mode=1>(x)"
    (pooled,) = in_onnxruntime(network("(float[n,4,h,w] x) => (float[] p)", body), x)
    model = network(
        "(float[n,4,5,5] x) => (float[n,3] y)", f"{body} f = Flatten(p) y = Gemm(f, w)", w=weights
    )
    expected, quantized = [pooled.reshape(8, -1) @ weights], quantize(model, x, mode=mode)
    assert not quantized.report.undone_passes
    assert error(in_quantkit(model, x), expected) < 1e-6
    for actual in (in_quantkit(quantized, x, fallback="ignore"), in_onnxruntime(quantized, x)):
        assert error(actual, expected) < 0.03
