import os
import subprocess
import sys
import textwrap
from dataclasses import replace
from fnmatch import fnmatchcase
from importlib import import_module

import pytest

# Before NumPy loads. Idle BLAS threads spin, which slows the reference tenfold when tests share the cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import quantkit as qk

BUILT_IN = list(qk.capabilities().tables.backends)


def pytest_addoption(parser):
    parser.addoption("--backend", choices=BUILT_IN, help="test only this backend")
    hiding = "CuPy's pool would hide a stray access from a sanitizer"
    parser.addoption("--no-memory-pool", action="store_true", help=hiding)


def pytest_configure(config):
    config.addinivalue_line("markers", "backend(name): the test belongs to this backend")
    config.addinivalue_line("markers", "card: the test runs on the GPU, if there is one")
    if config.getoption("--no-memory-pool"):
        import_module("cupy").cuda.set_allocator(None)


def pytest_itemcollected(item):
    fixtures = set(item.fixturenames)
    if _backend_of(item) == "cuda" and fixtures & {"load_backend", "gpu"} and "emulator" not in fixtures:
        item.add_marker("card")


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
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return params.get("backend", params.get("cpu_backend"))


@pytest.fixture(autouse=True)
def _default_fallback(monkeypatch):
    monkeypatch.delenv("QUANTKIT_FALLBACK", raising=False)


def _is_required(name):
    return name in os.environ.get("QUANTKIT_TEST_REQUIRE", "").split(",")


@pytest.fixture(scope="session")
def missing():
    """Skips the test, or fails it if QUANTKIT_TEST_REQUIRE lists what is missing."""

    def report(name, reason):
        (pytest.fail if _is_required(name) else pytest.skip)(reason)

    return report


@pytest.fixture(scope="session")
def torch(missing):
    try:
        return import_module("torch")
    except ImportError:
        missing("torch", "needs torch")


@pytest.fixture
def load_backend(monkeypatch, missing):
    """Loads a backend or skips the test. Without a GPU, `cuda` is the emulator for the test's duration."""
    matrix = qk.capabilities()

    def load(name):
        try:
            try:
                return matrix.backend(name)
            except qk.BackendUnavailableError:
                if name != "cuda" or _is_required("gpu"):
                    raise
                emulated = import_module("tests.backends.cuda.emulated").load()
                monkeypatch.setitem(matrix.loaded, name, emulated)
                return emulated
        except qk.BackendUnavailableError as error:
            missing(name, error.message)

    return load


@pytest.fixture(params=BUILT_IN)
def backend(request, load_backend):
    """The name of each built-in backend in turn."""
    return load_backend(request.param).name


@pytest.fixture(params=[name for name in BUILT_IN if qk.capabilities().tables.backends[name].device == "cpu"])
def cpu_backend(request, load_backend):
    return load_backend(request.param).name


@pytest.fixture
def python(pytestconfig):
    """Runs Python source in a process of its own, and returns what it prints."""

    def run(source, *arguments, **variables):
        command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
        options = {"cwd": pytestconfig.rootpath, "env": os.environ | variables, "timeout": 300}
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    return run


@pytest.fixture
def remove_rows(monkeypatch):
    """Takes the kernels whose ids match any of the patterns out of the matrix, for the test's duration."""
    matrix = qk.capabilities()

    def remove(*patterns):
        kept = [row for row in matrix.tables.kernels if not any(fnmatchcase(row.id, p) for p in patterns)]
        assert len(kept) < len(matrix.tables.kernels)
        monkeypatch.setattr(matrix, "tables", replace(matrix.tables, kernels=tuple(kept)))

    return remove


@pytest.fixture
def unequalized(monkeypatch):
    """Turns equalization off, so that features of unlike size ruin a model."""
    steps = import_module("quantkit.quantizer.equalization.steps")
    monkeypatch.setattr(steps, "find_groups", lambda *_: steps.Groups())


@pytest.fixture
def arena_sizes(monkeypatch):
    """What native programs allocate from now on. In a shared pool, an earlier test's arena could serve."""
    from quantkit.backends.native import _core, arenas, program

    sizes, memory = [], _core.Memory
    monkeypatch.setattr(_core, "Memory", lambda size: sizes.append(size) or memory(size))
    monkeypatch.setattr(program, "shared_pool", arenas.ArenaPool)
    return sizes
