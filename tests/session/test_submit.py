"""Results and errors come back from work in the background."""

import asyncio
import gc
import threading
import weakref
from concurrent.futures import CancelledError

import numpy as np
import pytest

import quantkit as qk
from quantkit.backends.reference.kernels import evaluate
from tests.qdq_builder import Builder, normal, small_cnn

X, POOLABLE = normal(2, 3, 8, 8), normal(1, 4, 5, 5)
PATIENCE = 120


class Calls(list):
    """A callback that keeps what it is given."""

    def __call__(self, outputs, error):
        self.append((outputs, error))


def failure(session, inputs):
    """The one error that both the future and the callback receive."""
    calls = Calls()
    error = session.submit(inputs, calls).exception(PATIENCE)
    assert isinstance(error, qk.QuantkitError)
    assert calls == [(None, error)]
    return error


@pytest.fixture
def session(cpu_backend):
    return qk.Session(small_cnn(), backend=cpu_backend)


@pytest.fixture
def held(guest_session):
    """A session that is in the middle of a run, that run's future, and the event that lets it go on."""
    started, release = threading.Event(), threading.Event()

    def run(op, inputs, done):
        started.set()
        release.wait(PATIENCE)
        return evaluate(op, *inputs)

    session = guest_session(run)
    running = session.submit(POOLABLE)
    assert started.wait(PATIENCE)
    yield session, running, release
    release.set()


def test_the_future_and_the_callback_get_what_run_returns(session):
    calls = Calls()
    futures = [session.submit(X * scale, calls) for scale in range(5)]
    results = [future.result(PATIENCE) for future in futures]
    np.testing.assert_equal(results, [session.run(X * scale) for scale in range(5)])
    np.testing.assert_equal(list(calls), [(result, None) for result in results])


@pytest.mark.parametrize("inputs", [X[0], X[..., :1], X * np.nan], ids=["rank", "window", "NaN"])
def test_bad_input_arrives_like_any_other_failure(session, inputs):
    assert failure(session, inputs).code == "bad_data"
    np.testing.assert_equal(session.submit(X).result(PATIENCE), session.run(X))


def test_a_kernel_that_fails_names_its_node_backend_and_cause(cpu_backend):
    b = Builder()
    column, row = b.input(["n", 1, 1], "column"), b.input([1, "m", "k"], "row")
    model = b.model(b.round(b.node("Add", b.round(column), b.round(row), name="outer")))
    session = qk.Session(model, backend=cpu_backend)
    # The sum needs more memory than any machine can address.
    error = failure(session, {"column": normal(1 << 24, 1, 1), "row": normal(1, 1 << 12, 1 << 12)})
    assert (error.code, error.backend) == ("kernel_failed", cpu_backend)
    assert error.node in error.message
    assert isinstance(error.cause, Exception)
    (result,) = session.submit({"column": normal(2, 1, 1), "row": normal(1, 3, 4)}).result(PATIENCE).values()
    assert result.shape == (2, 3, 4)


def test_a_failure_in_the_float_engine():
    b = Builder()
    session = qk.Session(b.model(b.node("Gather", normal(4), b.input([1], dtype="int64"))))
    error = failure(session, np.array([9]))
    assert error.backend == "float"
    assert "out of" in str(error.cause)


def test_even_an_exit_in_the_worker_is_a_kernel_error(guest_session):
    def run(op, inputs, done):
        raise SystemExit(3)

    assert isinstance(failure(guest_session(run), POOLABLE).cause, SystemExit)


def test_inputs_may_be_reused_as_soon_as_submit_returns(held):
    session, running, release = held
    buffer = POOLABLE.copy()
    future = session.submit(buffer)
    buffer[...] = 0
    release.set()
    np.testing.assert_equal(future.result(PATIENCE), running.result(PATIENCE))


def test_only_a_run_that_has_not_started_can_be_cancelled(held):
    session, running, release = held
    calls = Calls()
    waiting = session.submit(POOLABLE, calls)
    assert waiting.cancel()
    assert not running.cancel()
    release.set()
    np.testing.assert_equal(session.submit(POOLABLE).result(PATIENCE), running.result())
    with pytest.raises(CancelledError):
        waiting.result()
    assert [(outputs, error.code) for outputs, error in calls] == [(None, "cancelled")]


def test_asyncio_awaits_results_and_errors(session):
    async def both():
        awaited = (asyncio.wrap_future(session.submit(x)) for x in (X, X[0]))
        return await asyncio.gather(*awaited, return_exceptions=True)

    result, error = asyncio.run(both())
    np.testing.assert_equal(result, session.run(X))
    assert isinstance(error, qk.DataError)


def test_an_asyncio_timeout_cancels_a_waiting_run(held):
    future = held[0].submit(POOLABLE)

    async def impatient():
        await asyncio.wait_for(asyncio.wrap_future(future), 0.01)

    with pytest.raises(TimeoutError):
        asyncio.run(impatient())
    assert future.cancelled()


def test_a_callback_that_raises_is_logged_and_harms_nothing(session, caplog):
    future = session.submit(X, lambda outputs, error: 1 / 0)
    np.testing.assert_equal(future.result(PATIENCE), session.run(X))
    assert "ZeroDivisionError" in caplog.text


def test_a_callback_may_wait_for_another_run(session):
    inner = []
    outer = session.submit(X, lambda outputs, error: inner.append(session.submit(X).result(20)))
    np.testing.assert_equal([outer.result(PATIENCE)], inner)


def test_a_callback_must_be_callable(session):
    with pytest.raises(qk.QuantkitError, match="on_complete"):
        session.submit(X, "done")


def test_a_future_keeps_neither_the_session_nor_its_thread_alive():
    session, before = qk.Session(small_cnn()), set(threading.enumerate())
    future = session.submit(X)
    future.result(PATIENCE)
    started, alive = set(threading.enumerate()) - before, weakref.ref(session)
    del session
    gc.collect()
    assert alive() is None
    for thread in started:
        thread.join(PATIENCE)
        assert not thread.is_alive()
