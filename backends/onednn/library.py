"""Finds oneDNN 3 and binds the part of its C API that the backend uses."""

from __future__ import annotations

import ctypes
import os
import platform
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_void_p
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from quantkit.backends.onednn.openmp import OpenMP
from quantkit.errors import BackendUnavailableError

_SONAME = "libdnnl.so.3"
_CPU_ENGINE = 1
_UNIMPLEMENTED = 3
_AVX2, _AVX512_BF16 = 0x7, 0xE7
_CPU_INFO = Path("/proc/cpuinfo")

# Each returns a status. The arguments are p for a pointer, i for an int, f for a float and z for a size_t.
_ARGUMENT_TYPES = {"p": c_void_p, "i": c_int, "f": c_float, "z": c_size_t}
_SIGNATURES = {
    "engine_create": "piz",
    "stream_create": "ppi",
    "memory_create": "pppp",
    "memory_desc_clone": "pp",
    "memory_desc_create_with_strides": "pipip",
    "memory_desc_create_with_tag": "pipii",
    "post_ops_create": "p",
    "post_ops_append_binary": "pip",
    "post_ops_append_eltwise": "piff",
    "post_ops_append_sum": "pfii",
    "primitive_attr_create": "p",
    "primitive_attr_set_post_ops": "pp",
    "primitive_attr_set_scratchpad_mode": "pi",
    "primitive_attr_set_zero_points_mask": "pii",
    "binary_primitive_desc_create": "ppipppp",
    "convolution_forward_primitive_desc_create": "ppiippppppppp",
    "layer_normalization_forward_primitive_desc_create": "ppipppfip",
    "matmul_primitive_desc_create": "ppppppp",
    "pooling_forward_primitive_desc_create": "ppiipppppppp",
    "reorder_primitive_desc_create": "pppppp",
    "primitive_desc_next_impl": "p",
    "primitive_desc_query": "piip",
    "primitive_create": "pp",
    "primitive_execute": "ppip",
}
_KINDS = (
    "engine",
    "stream",
    "memory",
    "memory_desc",
    "post_ops",
    "primitive_attr",
    "primitive_desc",
    "primitive",
)


class StatusError(RuntimeError):
    """A call into oneDNN failed."""


class UnimplementedError(StatusError):
    """oneDNN has no code for the primitive, or only its reference code."""


class Handle:
    """Owns one oneDNN object. ctypes takes it wherever a pointer is due."""

    def __init__(self, pointer: c_void_p, destroy: Callable[[c_void_p], object]) -> None:
        self._as_parameter_ = pointer
        self.address = pointer.value
        # At exit, another thread may still be using the object.
        weakref.finalize(self, destroy, pointer).atexit = False


class Library:
    """`planning` is held while primitives are made, so that no fork copies oneDNN's caches mid-change."""

    def __init__(self, dll: ctypes.CDLL, openmp: OpenMP) -> None:
        self.dll, self.openmp = dll, openmp
        for name, letters in (_SIGNATURES | {f"{kind}_destroy": "p" for kind in _KINDS}).items():
            self._function(name).argtypes = [_ARGUMENT_TYPES[letter] for letter in letters]
        for name, result, arguments in (
            ("status2str", c_char_p, [c_int]),
            ("memory_desc_equal", c_int, [c_void_p, c_void_p]),
            ("memory_desc_get_size", c_size_t, [c_void_p]),
            ("primitive_desc_query_md", c_void_p, [c_void_p, c_int, c_int]),
        ):
            self._function(name).restype, self._function(name).argtypes = result, arguments
        self.engine = self.create("engine", "engine_create", _CPU_ENGINE, 0)
        self.planning = threading.RLock()
        release = self.planning.release
        os.register_at_fork(before=self.planning.acquire, after_in_parent=release, after_in_child=release)

    def call(self, name: str, *arguments: object) -> None:
        if status := self._function(name)(*arguments):
            raise self.error(name, status)

    def create(self, kind: str, name: str, *arguments: object) -> Handle:
        """Call a function that returns a new object of this kind through its first argument."""
        pointer = c_void_p()
        self.call(name, byref(pointer), *arguments)
        return Handle(pointer, self._function(f"{kind}_destroy"))

    def error(self, name: str, status: int) -> StatusError:
        kind = UnimplementedError if status == _UNIMPLEMENTED else StatusError
        return kind(f"dnnl_{name} returned {self.dll.dnnl_status2str(status).decode()}")

    def _function(self, name: str) -> Any:
        return getattr(self.dll, f"dnnl_{name}")


@cache
def library() -> Library:
    """The process's one copy of oneDNN, or a `BackendUnavailableError`."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise _unavailable('its package, from pip install ".[onednn]", exists only for Linux on x86-64')
    try:
        openmp = OpenMP()
    except (OSError, AttributeError) as error:
        remedy = 'Install libgomp 9 or later (libgomp1 on Debian), and oneDNN with pip install ".[onednn]"'
        raise _unavailable(f"{error}. {remedy}") from error
    try:
        dll = ctypes.CDLL(next(_installed_copies(), _SONAME))
        _keep_off_amx(dll)
        loaded = Library(dll, openmp)
    except (OSError, AttributeError, StatusError) as error:
        raise _unavailable(f'{error}. Install oneDNN with pip install ".[onednn]"') from error
    if loaded.dll.dnnl_get_effective_cpu_isa() & _AVX2 != _AVX2:
        raise _unavailable("exact results need AVX2, which this CPU lacks or ONEDNN_MAX_CPU_ISA rules out")
    return loaded


def _keep_off_amx(dll: ctypes.CDLL) -> None:
    """oneDNN 3.2's AMX kernels miscompute some dilated convolutions, and write out of bounds in others."""
    chosen = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA")
    with suppress(OSError):
        if not chosen and "amx_int8" in _CPU_INFO.read_text().split():
            dll.dnnl_set_max_cpu_isa(_AVX512_BF16)


def _installed_copies() -> Iterator[str]:
    """The wheel's copy, then the environment's. The dynamic loader would find neither by name."""
    paths: list[Path] = []
    with suppress(metadata.PackageNotFoundError):
        files = metadata.files("onednn-cpu-gomp") or ()
        paths += (Path(file.locate()) for file in files if file.name.startswith(f"{_SONAME}."))
    paths.append(Path(sys.prefix, "lib", _SONAME))
    return (str(path) for path in paths if path.exists())


def _unavailable(reason: str) -> BackendUnavailableError:
    return BackendUnavailableError(f"The onednn backend is unavailable: {reason}.", backend="onednn")
