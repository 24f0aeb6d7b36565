from importlib import import_module

import pytest

import quantkit as qk
from quantkit.backends.cuda.backend import CudaBackend
from tests.backends.cuda.emulated import EmulatedDevice


@pytest.fixture(scope="session")
def cupy(missing):
    """CuPy with NVRTC, neither of which needs a GPU."""
    try:
        module = import_module("cupy")
        module.cuda.nvrtc.getVersion()
    except Exception as error:
        missing("nvrtc", f"needs cupy-cuda13x and nvidia-cuda-nvrtc: {error}")
    return module


@pytest.fixture
def cuda(load_backend):
    """The backend on a GPU if there is one, and otherwise on the emulator."""
    return load_backend("cuda")


@pytest.fixture
def emulator(monkeypatch, missing):
    """A fresh emulated backend that stands in as `cuda`, whether or not there is a GPU."""
    try:
        backend = CudaBackend(EmulatedDevice())
    except qk.BackendUnavailableError as error:
        missing("cuda", error.message)
    monkeypatch.setitem(qk.capabilities().loaded, "cuda", backend)
    return backend
