"""Group norms and activations between quantized layers run on kernels, however they are spelled."""

import numpy as np
import pytest

import quantkit as qk
from tests.qdq_builder import Builder, literal_run, needs_opset
from tests.quantizer.networks import in_quantkit, network, normal, quantize_faithfully, steps

F = np.float32
GAIN, SHIFT = np.linspace(0.5, 2, 8, dtype=F), np.linspace(-1, 1, 8, dtype=F)


def before_a_quantizer(layer, opset=17, shape=("n", 8, "h", "w")):
    """The steps of a model that shows the layer's float result, which must be what the file says."""
    needs_opset(opset)
    b, x = Builder(opset=opset), 2 * normal(2, 8, 8, 8)
    y = layer(b, b.conv(b.round(b.input(shape)), 8, 8))
    model = b.model(y, b.round(y))
    np.testing.assert_allclose(qk.Session(model).run(x)[y], literal_run(model, x)[y], rtol=2e-5, atol=2e-5)
    return steps(model)


@pytest.mark.parametrize(
    ("kind", "attributes", "opset"),
    [
        *(
            (kind, {}, 17)
            for kind in ("Sigmoid", "Tanh", "Softplus", "HardSigmoid", "LeakyRelu", "Elu", "Selu")
        ),
        ("HardSigmoid", {"alpha": 0.4, "beta": 0.1}, 17),
        ("LeakyRelu", {"alpha": -0.3}, 17),
        ("Elu", {"alpha": 2.0}, 17),
        ("Selu", {"alpha": 2.0, "gamma": 3.0}, 17),
        ("Mish", {}, 18),
        ("Swish", {"alpha": 1.7}, 24),
    ],
)
def test_an_activation_is_one_step(kind, attributes, opset):
    assert before_a_quantizer(lambda b, x: b.node(kind, x, **attributes), opset)["activation"] == 1


@pytest.mark.parametrize(
    ("layer", "activations", "products"),
    [
        (lambda b, x: b.node("Mul", b.node("Sigmoid", x), x), 1, 0),
        (lambda b, x: b.node("Mul", b.node("Tanh", x), b.node("Sigmoid", x)), 2, 1),
        (lambda b, x: b.node("PRelu", x, F(0.2)), 1, 0),
        (lambda b, x: b.node("PRelu", x, SHIFT[:, None, None]), 1, 0),
        (lambda b, x: b.node("PRelu", x, SHIFT), 1, 0),
        (lambda b, x: b.node("PRelu", x, np.outer(GAIN, SHIFT)), 0, 0),
    ],
)
def test_silu_and_prelu(layer, activations, products):
    found = before_a_quantizer(layer)
    assert (found["activation"], found["arithmetic"]) == (activations, products)


def exported(b, x, there=(0, 2, -1), back=None, gain=GAIN[:, None, None]):
    """PyTorch's GroupNorm."""
    norm = b.node("InstanceNormalization", b.node("Reshape", x, np.array(there)), GAIN[:2], SHIFT[:2])
    norm = b.node("Reshape", norm, np.array(back) if back else b.node("Shape", x))
    return b.node("Add", b.node("Mul", norm, gain), SHIFT[:, None, None])


@pytest.mark.parametrize(
    ("layer", "options", "left"),
    [
        (lambda b, x: b.node("InstanceNormalization", x, GAIN, SHIFT, epsilon=0.5), {}, 0),
        (lambda b, x: b.node("GroupNormalization", x, GAIN, SHIFT, num_groups=4), {"opset": 21}, 0),
        (exported, {}, 0),
        (lambda b, x: exported(b, x, (2, 2, 256), (2, 8, 8, 8)), {"shape": (2, 8, 8, 8)}, 0),
        (lambda b, x: exported(b, x, gain=GAIN), {}, 2),
        (lambda b, x: exported(b, x, there=(1, 2, -1)), {}, 4),
        (lambda b, x: exported(b, x, back=(1, 8, 16, 8)), {}, 4),
    ],
)
def test_a_group_norm_absorbs_only_what_belongs_to_it(layer, options, left):
    found = before_a_quantizer(layer, **options)
    assert (found["group_norm"], found["reshape"] + found["arithmetic"]) == (1, left)


def test_after_the_last_quantizer_no_backend_falls_back(backend):
    b = Builder()
    y = b.node("InstanceNormalization", b.conv(b.round(b.input((1, 8, 4, 4))), 8, 8), GAIN, SHIFT)
    assert not any(step.fallback for step in qk.explain(b.model(b.node("Sigmoid", y)), backend=backend))


@pytest.fixture(scope="module")
def unet():
    body = """
        a = Conv(x, first) b = InstanceNormalization(a, gain, shift) c = Relu(b)
        d = Pad<mode="reflect">(c, pads) e = Conv(d, middle) f = InstanceNormalization(e, gain, shift)
        skip = LeakyRelu(f) g = MaxPool<kernel_shape=[2,2], strides=[2,2]>(skip)
        h = Conv<pads=[1,1,1,1]>(g, middle) i = InstanceNormalization(h, gain, shift)
        j = Resize<mode="linear">(i, , scales) k = Concat<axis=1>(j, skip) y = Conv(k, last)"""
    model = network(
        "(float[n,3,u,v] x) => (float[n,2,u,v] y)", body,
        first=(8, 3, 1, 1), middle=(8, 8, 3, 3), last=(2, 16, 1, 1), gain=GAIN, shift=SHIFT,
        pads=[0, 0, 1, 1] * 2, scales=[1.0, 1, 2, 2],
    )  # fmt: skip
    return quantize_faithfully(model, normal(8, 3, 12, 12))


def test_a_network_of_norms_is_one_partition(unet):
    assert {step.backend for step in qk.explain(unet)} == {"native"}
    assert any(step.nodes[:2] == ("b", "c") for step in qk.explain(unet))


def test_every_backend_gives_the_same_bytes(unet, backend):
    x = normal(2, 3, 20, 14)
    np.testing.assert_equal(*(in_quantkit(unet, x, name, "ignore") for name in (backend, "reference")))


def test_the_norm_after_a_class_token_runs_on_a_kernel(backend):
    body = """
        a = MatMul(x, first) rows = Shape<end=1>(a) size = Concat<axis=0>(rows, ones) b = Expand(token, size)
        c = Concat<axis=1>(b, a) d = Add(c, positions) e = LayerNormalization(d, gain, shift)
        f = MatMul(e, last) y = Add(f, d)"""
    model = network(
        "(float[n,4,8] x) => (float[n,5,8] y)", body,
        first=(8, 8), last=(8, 8), token=(1, 1, 8), positions=(1, 5, 8), ones=[1, 1], gain=GAIN, shift=SHIFT,
    )  # fmt: skip
    quantized = quantize_faithfully(model, x := normal(8, 4, 8))
    assert steps(quantized)["layer_norm"] == 1
    found = in_quantkit(quantized, x, backend, "ignore")
    np.testing.assert_equal(found, in_quantkit(quantized, x, "reference", "error"))
