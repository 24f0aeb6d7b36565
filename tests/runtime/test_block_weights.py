"""Weights in blocks, as quantkit and other tools spell them, run as one `block_fc`."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import quantkit as qk
from tests.qdq_builder import Builder, literal_run, normal

FILTERS = 21
TYPES = {"int4": ml_dtypes.int4, "uint4": ml_dtypes.uint4, "int8": np.int8, "uint8": np.uint8}


def integers(b, dtype, *shape):
    limits = ml_dtypes.iinfo(TYPES[dtype])
    return b.rng.integers(limits.min, limits.max + 1, shape).astype(TYPES[dtype])


def scales(b, *shape):
    return b.rng.uniform(-0.1, 0.1, shape).astype(np.float32)


def blocks(b, features, dtype="int4", block_size=32, zero_points=False, transposed=False):
    shape = -(-features // block_size), FILTERS
    parts = [integers(b, dtype, features, FILTERS), scales(b, *shape)]
    parts += [integers(b, dtype, *shape)] * zero_points
    parts = [part.T for part in parts] if transposed else parts
    return b.node("DequantizeLinear", *parts, axis=int(transposed), block_size=block_size)


def packed_model(features=80, bits=4, block_size=32, zero_points=False, bias=False, **attributes):
    b, count = Builder(opset=21), -(-features // block_size)
    inputs = [
        b.input(["batch", "tokens", features]),
        integers(b, "uint8", FILTERS, count, block_size * bits // 8),
        scales(b, FILTERS * count),
        integers(b, "uint8", FILTERS * -(-count * bits // 8)) if zero_points else "",
        *(["", b.bias(FILTERS)] if bias else []),
    ]
    attributes = {"K": features, "N": FILTERS, "bits": bits, "block_size": block_size} | attributes
    model = b.model(b.node("MatMulNBits", *inputs, domain="com.microsoft", **attributes))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def check(model, x, backend="native"):
    """Quantizing the input to 8 bits costs about half a percent."""
    session = qk.Session(model, backend=backend, fallback="error")
    assert [step.op for step in session.explain()].count("block_fc") == 1
    (found,), (expected,) = session.run(x).values(), literal_run(model, x).values()
    assert np.linalg.norm(found - expected) < 0.01 * np.linalg.norm(expected)
    return found


@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("features", "block_size"), [(64, 32), (70, 16), (200, 128), (20, 64)])
def test_dequantized_weights(features, block_size, dtype, zero_points):
    b = Builder(opset=21)
    y = b.node("MatMul", b.input(["n", 3, features]), blocks(b, features, dtype, block_size, zero_points))
    check(b.model(y), normal(2, 3, features))


@pytest.mark.parametrize("attributes", [{}, {"perm": [1, 0]}])
@pytest.mark.parametrize(("op", "twice"), [("MatMul", False), ("Gemm", False), ("Gemm", True)])
def test_weights_behind_a_transpose(op, twice, attributes):
    b = Builder(opset=21)
    weights = b.node("Transpose", blocks(b, 48, zero_points=True, transposed=not twice), **attributes)
    y = b.node(op, b.input(["n", 48]), weights, **({"transB": 1} if twice else {}))
    check(b.model(y), normal(5, 48))


@pytest.mark.parametrize("transposed", [False, True])
def test_a_gemm_with_a_bias(transposed):
    b = Builder(opset=21)
    weights = blocks(b, 48, transposed=transposed)
    y = b.node("Gemm", b.input(["n", 48]), weights, b.bias(FILTERS), transB=int(transposed))
    check(b.model(y), normal(5, 48))


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize("bits", [4, 8])
def test_matmulnbits(bits, zero_points, bias):
    check(packed_model(bits=bits, zero_points=zero_points, bias=bias), normal(2, 3, 80))


def test_every_backend_gives_the_same_bytes(backend):
    model, x = packed_model(zero_points=True, bias=True), normal(2, 3, 80)
    found = qk.Session(model, backend=backend, fallback="ignore").run(x)
    np.testing.assert_equal(*found.values(), check(model, x, "reference"))


def test_a_float_input_stays_exact_where_no_weights_are_in_blocks():
    b = Builder(opset=21)
    model, x = b.model(b.node("MatMul", b.input(["n", 48]), b.weights((48, 8), axis=1))), normal(3, 48)
    found = qk.Session(model, fallback="ignore").run(x)
    np.testing.assert_allclose(*found.values(), *literal_run(model, x).values(), atol=1e-5)
    assert "quantizes its weights" in qk.explain(model)[-1].reason


def test_an_input_that_the_file_quantizes_is_not_quantized_again():
    b = Builder("uint16", opset=21)
    y = b.node("MatMul", b.round(b.input(["n", 64]), 1 / 4096, 32768), blocks(b, 64))
    model, x = b.model(y), normal(3, 64)
    with pytest.warns(qk.FallbackWarning, match="int4|block"):
        found = qk.Session(model).run(x)
    np.testing.assert_allclose(found[y], literal_run(model, x)[y], atol=1e-4)


def test_weights_in_a_layout_for_cuda_are_not_misread():
    with pytest.raises(qk.QuantkitError, match="layout"):
        qk.Session(packed_model(weight_prepacked=1), fallback="error")


@pytest.mark.parametrize(
    ("block_size", "attributes", "cause"), [(8, {}, "32 features"), (32, {"alpha": 2.0}, "alpha")]
)
def test_what_no_kernel_takes_runs_in_float_with_a_warning(block_size, attributes, cause):
    b = Builder(opset=21)
    y = b.node("Gemm", b.input(["n", 64]), blocks(b, 64, block_size=block_size), **attributes)
    model, x = b.model(y), normal(3, 64)
    with pytest.warns(qk.FallbackWarning, match=cause):
        found = qk.Session(model).run(x)
    np.testing.assert_allclose(found[y], literal_run(model, x)[y], atol=1e-4)


@pytest.mark.parametrize("attributes", [{"K": 800}, {"N": 22}, {"N": 0}, {"block_size": 16}])
def test_sizes_that_do_not_fit_the_weights_are_refused(attributes):
    model = packed_model()
    for attribute in model.graph.node[-1].attribute:
        attribute.i = attributes.get(attribute.name, attribute.i)
    with pytest.raises(qk.ModelError, match="block_size"):
        qk.Session(model)
