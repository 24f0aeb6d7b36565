"""What `Session.run` takes, gives and refuses."""

import pickle

import numpy as np
import pytest

import quantkit as qk
from tests.qdq_builder import Builder, literal_run, normal, small_cnn

X = normal(2, 3, 8, 8)


@pytest.fixture
def session(cpu_backend):
    return qk.Session(small_cnn(), backend=cpu_backend, fallback="error")


def with_value(value):
    x = X.copy()
    x[-1, -1, -1, -1] = value
    return x


BAD_INPUTS = {
    "float64": (X.astype(np.float64), "astype"),
    "raw pixels": (X.astype(np.uint8), "raw pixels"),
    "NHWC": (X.transpose(0, 2, 3, 1), "NHWC data"),
    "no batch axis": (X[0], "batch axis"),
    "channels": (X[:, :2], r"shape \(2, 2, 8, 8\)"),
    "too small": (X[..., :1], "'pool'.*does not fit"),
    "empty": (X[:0], "empty"),
    "NaN": (with_value(np.nan), "NaN"),
    "infinity": (with_value(-np.inf), "infinity"),
    "wrong name": ({"image": X}, "'x' is missing"),
    "ragged": ([[1.0], [1.0, 2.0]], "as an array"),
    "None": (None, "Input 'x'"),
    "a path": ("photo.jpg", "Input 'x'"),
}


@pytest.mark.parametrize("kind", BAD_INPUTS)
def test_bad_input_is_a_data_error_and_the_session_goes_on(session, kind):
    inputs, words = BAD_INPUTS[kind]
    before = session.run(X)
    with pytest.raises(qk.DataError, match=words):
        session.run(inputs)
    np.testing.assert_equal(session.run(X), before)


def test_strides_do_not_matter(session):
    unaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape)
    views = [
        np.asfortranarray(X),
        X[::-1, :, ::-1],
        normal(2, 3, 16, 16)[..., ::2, 1::2],
        np.broadcast_to(X[:1, :1], X.shape),
        X.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2),
        unaligned,
    ]
    for view in views:
        np.testing.assert_equal(session.run(view), session.run(view.copy()))


def test_torch_tensors_are_inputs_too(session, torch):
    tensor = torch.tensor(X, requires_grad=True).to(memory_format=torch.channels_last)
    np.testing.assert_equal(session.run(tensor), session.run(X))
    negated_lazily = torch.complex(torch.zeros(X.shape), torch.tensor(-X)).conj().imag
    np.testing.assert_equal(session.run(negated_lazily), session.run(X))
    with pytest.raises(qk.DataError, match="input 'x'"):
        session.run(tensor.to("meta"))


def test_results_are_the_callers_own(cpu_backend):
    b = Builder()
    x = b.input([2, 3, 8, 8])
    conv = b.round(b.conv(b.round(x), 3, 4))
    model = b.model(b.node("Identity", x), conv, b.node("Flatten", conv), b.node("Identity", np.ones(3)))
    session, expected = qk.Session(model, backend=cpu_backend), literal_run(model, X)
    given = X.copy()
    first = session.run(given)
    assert list(first) == [output.name for output in model.graph.output]
    for name, value in first.items():
        np.testing.assert_array_equal(value, expected[name])
        value[...] = 7  # If two shared memory, the later would now differ.
    np.testing.assert_array_equal(given, X)
    np.testing.assert_equal(session.run(given), expected)
    assert all((value == 7).all() for value in first.values())


def test_several_inputs_need_their_names():
    b = Builder()
    session = qk.Session(b.model(b.node("Add", b.input([1], "a"), b.input([1], "b"))))
    with pytest.raises(qk.DataError, match="dict by input name"):
        session.run(normal(1))


@pytest.mark.parametrize(
    "options",
    [{"threads": 0}, {"threads": 1.5}, {"threads": True}, {"fallback": "raise"}, {"backend": None}],
    ids=str,
)
def test_a_meaningless_option_is_named(options):
    with pytest.raises(qk.QuantkitError, match=f"{next(iter(options))} is") as raised:
        qk.Session(small_cnn(), **options)
    assert isinstance(raised.value, ValueError)


@pytest.mark.parametrize("fallback", ["warn", "ignore"])
def test_an_unknown_backend_is_never_a_fallback(fallback):
    with pytest.raises(qk.BackendUnavailableError, match=r"'tpu'.*native") as raised:
        qk.Session(small_cnn(), backend="tpu", fallback=fallback)
    assert raised.value.backend == "tpu"


@pytest.mark.parametrize(
    "error",
    [
        qk.UnsupportedOperatorError("m", op="conv", backend="native", dtype="int16", reason="r", node="n"),
        qk.BackendUnavailableError("m", backend="cuda"),
        qk.ModelError("m", node="n"),
        qk.DataError("m"),
        qk.KernelError("m", node="n", backend="native"),
        qk.BudgetError("m", model=None, achieved=0.5),
    ],
    ids=lambda error: error.code,
)
def test_errors_survive_pickling(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), "m", vars(error))
