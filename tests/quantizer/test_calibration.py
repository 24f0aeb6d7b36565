import tempfile
import tracemalloc
from collections import defaultdict

import numpy as np
import onnx
import pytest

import quantkit as qk
from quantkit.quantizer.calibration.ranges import METHODS
from tests.quantizer.networks import error, in_onnxruntime, in_quantkit, network, normal, quantize

EFFORTS = pytest.mark.parametrize("effort", ["fast", "normal"])

CNN = network(
    "(float[n,3,h,w] x) => (float[n,8,h,w] y)",
    """a = Conv<pads=[1,1,1,1]>(x, w1, b) r = Relu(a) c = Conv<pads=[1,1,1,1]>(r, w2, b)
       s = Add(c, r) t = Relu(s) y = Conv(t, w3)""",
    w1=(8, 3, 3, 3), w2=(8, 8, 3, 3), w3=(8, 8, 1, 1), b=(8,),
)  # fmt: skip


def pointwise(weights, bias):
    return network(
        "(float[n,1,1,2] x) => (float[n,2,1,2] y)", "y = Conv(x, w, b)",
        w=np.float32(weights).reshape(2, 1, 1, 1), b=np.float32(bias),
    )  # fmt: skip


def stored(model):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.to_onnx().graph.initializer}


def contents(model):
    return model.to_onnx().SerializeToString(deterministic=True)


@EFFORTS
@pytest.mark.parametrize("method", [None, *METHODS])
def test_every_method_is_faithful_on_new_data(effort, method):
    model, x = quantize(CNN, normal(32, 3, 8, 8), effort=effort, method=method), normal(8, 3, 8, 8, seed=2)
    assert error(in_quantkit(model, x), in_onnxruntime(CNN, x)) < (0.1 if method == "entropy" else 0.04)
    assert not method or method in model.report.recipe


@EFFORTS
@pytest.mark.parametrize(
    ("weights", "bias", "expected"),
    [([1e-9, 1], [5, -4.5], [5, 5, -5.5, -3.5]), ([0, 1], [0.5, 0], [0.5, 0.5, -1, 1])],
    ids=["bias overflow", "dead channel"],
)
def test_a_channel_that_is_all_bias(cpu_backend, effort, weights, bias, expected):
    x = np.float32([-1, 1]).reshape(1, 1, 1, 2)
    model = quantize(pointwise(weights, bias), x, effort=effort)
    (y,) = in_quantkit(model, x, cpu_backend, fallback="ignore")
    np.testing.assert_allclose(y.ravel(), expected, atol=0.02)


@EFFORTS
def test_an_activation_that_is_always_zero(effort):
    dead = network(
        "(float[n,4] x) => (float[n,2] y)", "a = Gemm(x, w1, low) r = Relu(a) y = Gemm(r, w2, b)",
        w1=(4, 3), low=[-100.0] * 3, w2=(3, 2), b=[0.5, -1.0],
    )  # fmt: skip
    model = quantize(dead, normal(32, 4), effort=effort)
    scales = np.concatenate([value.ravel() for name, value in stored(model).items() if "scale" in name])
    assert ((scales > 0) & (scales < np.inf)).all()
    np.testing.assert_allclose(in_quantkit(model, normal(1, 4))[0], [[0.5, -1]], atol=1e-3)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_data_that_is_not_finite_is_named(bad):
    batches = list(normal(3, 2, 3, 4, 4))
    batches[2][1, 0, 0, 0] = bad
    with pytest.raises(qk.DataError, match=r"(?is)(?=.*'x')(?=.*batch 2)"):
        qk.quantize(CNN, batches)


@EFFORTS
def test_an_activation_that_is_not_finite_is_named(effort):
    model = network("(float[n,4] x) => (float[n,2] y)", "log = Log(x) y = Gemm(log, w)", w=(4, 2))
    with pytest.raises(qk.DataError, match="'log' is not finite"):
        qk.quantize(model, normal(8, 4), effort=effort)


@pytest.mark.parametrize("method", [None, *METHODS])
def test_ragged_batches_give_the_file_of_one_batch(method):
    x = normal(7, 3, 4, 4)
    whole, ragged = (qk.quantize(CNN, data, method=method) for data in (x, [x[:4], x[4:]]))
    assert contents(whole) == contents(ragged)
    assert in_quantkit(ragged, x[:5])[0].shape == (5, 8, 4, 4)


@EFFORTS
def test_the_same_samples_in_any_order_give_the_same_file(effort):
    x = normal(40, 3, 6, 6)
    sources = (x, x, (row[None] for row in x[::-1]))
    assert len({contents(qk.quantize(CNN, data, effort=effort)) for data in sources}) == 1


def test_another_process_with_other_threads_gives_the_same_file(python, tmp_path):
    wide = network("(float[n,64,8,8] x) => (float[n,64,6,6] y)", "y = Conv(x, w)", w=(64, 64, 3, 3))
    onnx.save(wide, tmp_path / "float.onnx")
    np.save(tmp_path / "x.npy", x := normal(40, 64, 8, 8).cumsum(axis=1))
    source = """
        import sys, numpy, quantkit
        quantkit.quantize(sys.argv[1], numpy.load(sys.argv[2])).save(sys.argv[3])"""
    paths = (tmp_path / name for name in ("float.onnx", "x.npy", "int8.onnx"))
    python(source, *paths, PYTHONHASHSEED="7", OPENBLAS_NUM_THREADS="1")
    assert (tmp_path / "int8.onnx").read_bytes() == contents(qk.quantize(wide, x))


@pytest.mark.parametrize("method", ["entropy", "percentile"])
@pytest.mark.usefixtures("unequalized")
def test_an_outlier_is_clipped_whatever_the_batches(method):
    model = network("(float[n,73] x) => (float[n,2] y)", "y = Gemm(x, w)", w=(73, 2))
    x = np.append(normal(10_000), np.float32(100)).reshape(137, 73)
    sources = (x, np.array_split(x, 9), np.array_split(x[::-1], 137))
    (scale,) = {float(stored(quantize(model, data, method=method))["x_scale"]) for data in sources}
    assert 255 * scale < 12


def test_pictures_may_differ_in_size():
    model = qk.quantize(CNN, [normal(2, 3, side, side + 1, seed=side) for side in range(1, 12)])
    x = normal(2, 3, 9, 5, seed=0)
    assert error(in_quantkit(model, x), in_onnxruntime(CNN, x)) < 0.04


@pytest.mark.parametrize("method", [None, "entropy"])
def test_memory_does_not_grow_with_the_data(method):
    def peak(count):
        tracemalloc.start()
        try:
            qk.quantize(CNN, (normal(1, 3, 56, 56, seed=seed) for seed in range(count)), method=method)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)  # The first run also imports modules.
    # The 190 batches more are 7 MB, and their activations 40 MB.
    assert peak(200) - peak(10) < 500_000


def test_progress_only_moves_forward_and_each_stage_ends():
    stages = defaultdict(list)
    qk.quantize(CNN, normal(20, 3, 4, 4), progress=lambda stage, *counts: stages[stage].append(counts))
    assert len(stages) > 4
    for counts in stages.values():
        assert [done for done, _ in counts] == sorted(done for done, _ in counts)
        assert counts[-1][0] == counts[-1][1]


def test_no_room_for_the_samples_says_what_to_do(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(qk.DataError, match="TMPDIR"):
        qk.quantize(CNN, normal(2, 3, 4, 4))


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_rows_with_infinite_outputs_are_still_independent():
    body, mask = "h = MatMul(x, w) y = Add(h, mask)", np.float32([0, 0, -np.inf])
    model, x = network("(float[n,8] x) => (float[n,3] y)", body, w=(8, 3), mask=mask), normal(40, 8)
    assert contents(qk.quantize(model, x)) == contents(qk.quantize(model, np.array_split(x[::-1], 3)))
