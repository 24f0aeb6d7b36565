import sys
from importlib.metadata import EntryPoint
from types import SimpleNamespace

import pytest

import quantkit as qk
from quantkit.backends.reference.kernels import evaluate
from quantkit.capabilities import plugins
from tests.qdq_builder import Builder

GUEST_MATRIX = """
default_gap: the guest only pools
kernels:
  - {id: guest.max_pool, op: max_pool, dtypes: [uint8]}
"""


@pytest.fixture
def pool_model():
    b = Builder()
    x = b.round(b.input(["n", 4, "h", "w"]))
    return b.model(b.round(b.node("MaxPool", x, kernel_shape=[2, 2], name="pool")))


@pytest.fixture
def install(monkeypatch):
    """Installs a sound plug-in called guest, with any of its attributes, or its kernel's `run`, replaced."""
    matrix = qk.capabilities()
    monkeypatch.setattr(matrix, "tables", matrix.tables)
    monkeypatch.setattr(matrix, "loaded", matrix.loaded.copy())
    monkeypatch.setattr(matrix, "_failures", {})

    def add(run=lambda op, inputs, done: evaluate(op, *inputs), name="guest", target="guest", **changes):
        kernels = {"guest.max_pool": lambda op: lambda inputs, done: run(op, inputs, done)}
        sound = {"api_version": 1, "matrix": GUEST_MATRIX, "probe": list, "kernels": kernels}
        monkeypatch.setitem(sys.modules, "guest", SimpleNamespace(**sound | changes))
        monkeypatch.setattr(plugins, "entry_points", lambda group: [EntryPoint(name, target, group)])

    return add


@pytest.fixture
def guest_session(install, pool_model):
    """Makes a session whose pooling is `run(op, inputs, done)`."""

    def make(*run, **changes):
        install(*run, **changes)
        return qk.Session(pool_model, backend="guest", fallback="ignore")

    return make
