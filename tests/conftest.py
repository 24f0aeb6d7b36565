import os
from importlib import import_module

import pytest

import quantkit as qk


def pytest_addoption(parser):
    parser.addoption("--backend", choices=list(qk.capabilities().tables.backends), help="test only this backend")


def pytest_configure(config):
    config.addinivalue_line("markers", "backend(name): the test belongs to this backend")


def pytest_collection_modifyitems(config, items):
    if chosen := config.getoption("--backend"):
        kept = {item: None for item in items if _backend_of(item) == chosen}
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = kept


def _backend_of(item):
    if marker := item.get_closest_marker("backend"):
        return marker.args[0]
    if item.path.parent.parent.name == "backends":
        return item.path.parent.name
    return item.callspec.params.get("backend") if hasattr(item, "callspec") else None


@pytest.fixture
def load_backend(monkeypatch):
    """Loads a backend or skips the test. Without a GPU, `cuda` is the emulator for the test's duration.

    QUANTKIT_TEST_REQUIRE lists the backends whose absence is a failure.
    """
    matrix = qk.capabilities()

    def load(name):
        try:
            try:
                return matrix.backend(name)
            except qk.BackendUnavailableError:
                if name != "cuda":
                    raise
                emulated = import_module("tests.backends.cuda.emulated").load()
                monkeypatch.setitem(matrix.loaded, name, emulated)
                return emulated
        except qk.BackendUnavailableError as error:
            if name in os.environ.get("QUANTKIT_TEST_REQUIRE", "").split(","):
                raise
            pytest.skip(error.message)

    return load


@pytest.fixture(params=qk.capabilities().tables.backends)
def backend(request, load_backend):
    """The name of each built-in backend in turn."""
    return load_backend(request.param).name
