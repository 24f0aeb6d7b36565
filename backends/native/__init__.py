"""quantkit's own CPU kernels. docs/native.md describes how they work."""

from __future__ import annotations

from importlib import import_module
from pathlib import Path

from quantkit.backends.interface import Backend
from quantkit.errors import BackendUnavailableError


def load() -> Backend:
    try:
        import_module(f"{__name__}._core")
    except ImportError as error:
        raise BackendUnavailableError(
            f"The native backend's compiled extension cannot be imported from {Path(__file__).parent} "
            f"({error}). Python started inside a clone imports the source tree, even after `pip install .`: "
            "start it in another folder, or build in place with `pip install -e .`.",
            backend="native",
        ) from error

    from quantkit.backends.native.backend import NativeBackend

    return NativeBackend()
