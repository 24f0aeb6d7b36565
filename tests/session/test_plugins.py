"""Backends from other packages, sound and broken."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import quantkit as qk
from quantkit.backends.reference.kernels import evaluate
from tests.qdq_builder import literal_run, normal
from tests.session.conftest import GUEST_MATRIX

X = normal(2, 4, 5, 5)


def later(work):
    return lambda op, inputs, done: threading.Thread(target=work, args=(op, inputs, done)).start()


def reuses_its_buffer(op, inputs, done):
    buffer = evaluate(op, *inputs).copy()
    done(buffer)
    buffer[...] = 0
    done(error="and only the first answer counts")


def dies_in_a_pool(op, inputs, done):
    ThreadPoolExecutor(1).submit(lambda: done(1 / 0))


def loses_the_callback_in_a_cycle(op, inputs, done):
    cycle = [done]
    cycle.append(cycle)


SOUND = {
    "returns": lambda op, inputs, done: evaluate(op, *inputs),
    "calls back at once": lambda op, inputs, done: done(evaluate(op, *inputs)),
    "calls back later": later(lambda op, inputs, done: done(evaluate(op, *inputs))),
    "reuses its buffer": reuses_its_buffer,
}
FAULTY = {
    "raises": (lambda op, inputs, done: 1 / 0, "division by zero"),
    "reports an exception": (later(lambda op, inputs, done: done(error=OSError("bus reset"))), "bus reset"),
    "reports words": (later(lambda op, inputs, done: done(error="too hot")), "too hot"),
    "reports nothing": (lambda op, inputs, done: done(), "neither"),
    "reports no array": (later(lambda op, inputs, done: done([[1], [1, 2]])), "inhomogeneous"),
    "forgets to answer": (lambda op, inputs, done: None, "dropped"),
    "dies in a pool": (dies_in_a_pool, "dropped"),
    "loses the callback": (loses_the_callback_in_a_cycle, "dropped"),
    "wrong shape": (lambda op, inputs, done: inputs[0], r"gave uint8(2, 4, 5, 5)"),
    "wrong dtype": (lambda op, inputs, done: evaluate(op, *inputs).astype(np.int32), "gave int32"),
    "writes to its input": (lambda op, inputs, done: inputs[0].fill(0), "read-only"),
}


@pytest.mark.parametrize("manner", SOUND)
def test_a_plugin_runs_what_it_claims_and_native_the_rest(guest_session, pool_model, manner):
    session = guest_session(SOUND[manner])
    assert [step.backend for step in session.explain()] == ["native", "guest", "native"]
    assert session.explain()[0].reason == "the guest only pools"
    np.testing.assert_equal(session.run(X), literal_run(pool_model, X))


@pytest.mark.parametrize("fault", FAULTY)
def test_a_faulty_kernel_gives_one_structured_error(guest_session, pool_model, fault):
    faulty, words = FAULTY[fault]
    kernels, calls = [SOUND["returns"], faulty], []
    session = guest_session(lambda *arguments: kernels.pop()(*arguments))
    error = session.submit(X, lambda *outcome: calls.append(outcome)).exception(120)
    assert (error.code, error.node, error.backend) == ("kernel_failed", "pool", "guest")
    assert words in error.message
    assert words in str(error.cause)
    assert calls == [(None, error)]
    np.testing.assert_equal(session.run(X), literal_run(pool_model, X))


def test_a_kernel_that_cannot_be_prepared_fails_the_session(guest_session):
    with pytest.raises(qk.KernelError, match=r"guest\.max_pool failed at node 'pool'"):
        guest_session(kernels={"guest.max_pool": lambda op: 1 / 0})


def exits():
    raise SystemExit("no licence")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"target": "no_such_module"}, "no_such_module"),
        ({"target": "os"}, "api_version"),
        ({"api_version": 2}, "api_version 2"),
        ({"kernels": {}}, "claims guest.max_pool"),
        ({"kernels": {"guest.max_pool": None}}, "claims guest.max_pool"),
        ({"matrix": "kernels: ["}, "YAML"),
        ({"matrix": None}, "YAML text"),
        ({"matrix": GUEST_MATRIX.replace("guest.", "native.")}, "'native' is unknown"),
        ({"probe": lambda: 1 / 0}, "division by zero"),
        ({"probe": lambda: "avx2"}, "names of features"),
        ({"probe": exits}, "no licence"),
    ],
)
def test_a_plugin_that_does_not_load_is_unavailable_and_breaks_nothing(install, pool_model, changes, words):
    install(**changes)
    with pytest.raises(qk.BackendUnavailableError, match=words):
        qk.Session(pool_model, backend="guest")
    assert not qk.capabilities().supports("max_pool", "guest", "uint8").available
    np.testing.assert_equal(qk.Session(pool_model).run(X), literal_run(pool_model, X))


def test_a_plugin_is_not_imported_until_it_is_named(install, pool_model):
    probes = []
    install(probe=lambda: probes.append(1) or [])
    qk.Session(pool_model).run(X)
    assert not probes
    assert qk.capabilities().supports("max_pool", "guest", "uint8").available
    assert "guest" not in {step.backend for step in qk.explain(pool_model)}


def test_a_plugin_cannot_take_a_built_in_name(install):
    install(name="native")
    assert qk.capabilities().backend_names().count("native") == 1
    assert "guest.max_pool" not in qk.capabilities().backend("native").kernel_ids()


@pytest.mark.parametrize(("features", "runner"), [([], "native"), (["abacus"], "guest")])
def test_a_row_needs_the_features_that_it_requires(guest_session, features, runner):
    matrix = GUEST_MATRIX.replace("[uint8]", "[uint8], requires: [abacus]")
    assert guest_session(matrix=matrix, probe=lambda: features).explain()[1].backend == runner


def test_the_installed_example_passes_verification(python, missing):
    if "tabled" not in qk.capabilities().backend_names():
        missing("plugin", "needs `pip install ./examples/plugin`")
    arguments = ["capability-report", "--backend=tabled", "--verify", "--format=json"]
    report = json.loads(python("from quantkit.cli import main; main()", *arguments))
    assert [verdict["status"] for verdict in report["verified"]] == ["passed"] * 4
