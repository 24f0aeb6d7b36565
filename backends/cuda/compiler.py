"""Compiles kernels/*.cu with NVRTC, which needs no GPU.

`cupy.RawModule` would do it too, but it flushes subnormal numbers to zero, which the reference does not, and
it cannot compile without a card.
"""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib import resources
from pathlib import Path
from typing import NamedTuple

from quantkit.errors import KernelError

OPTIONS = ("--std=c++17", "--device-as-default-execution-space", "--fmad=false", "--ftz=false")


class Compiled(NamedTuple):
    binary: bytes
    ptx: bytes
    log: str


@cache
def sources() -> dict[str, str]:
    files = (resources.files(__package__) / "kernels").iterdir()
    return dict(sorted((f.name, f.read_text("utf-8")) for f in files if f.name.endswith((".cu", ".cuh"))))


def source_hash() -> str:
    """Names one state of the kernels: their text, and the options that they are compiled with."""
    return hashlib.sha256(repr((sources(), OPTIONS)).encode()).hexdigest()[:16]


def compile_source(name: str, target: str, options: Sequence[str] = ()) -> Compiled:
    """The binary is machine code for a target like sm_80, or PTX for one like compute_80."""
    from cupy.cuda import nvrtc

    headers = {
        header.encode(): text.encode() for header, text in sources().items() if header.endswith(".cuh")
    }
    program = nvrtc.createProgram(sources()[name], name, list(headers.values()), list(headers))
    try:
        nvrtc.compileProgram(program, [*OPTIONS, f"--gpu-architecture={target}", *options])
        ptx = nvrtc.getPTX(program)
        binary = nvrtc.getCUBIN(program) if target.startswith("sm_") else ptx
        return Compiled(binary, ptx, nvrtc.getProgramLog(program))
    except nvrtc.NVRTCError as error:
        message = f"NVRTC cannot compile {name} for {target}: {error}\n{nvrtc.getProgramLog(program)}"
        raise KernelError(message, backend="cuda") from error
    finally:
        nvrtc.destroyProgram(program)


def cached_binary(name: str, target: str) -> bytes:
    """Compiles once for each user. A cache that is damaged or cannot be written only costs time."""
    from cupy.cuda import nvrtc

    version = ".".join(map(str, nvrtc.getVersion()))
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "quantkit" / "cuda"
    path = folder / f"{name}-{source_hash()}-{target}-nvrtc{version}"
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    binary = compile_source(name, target).binary
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as draft:
            draft.write(hashlib.sha256(binary).digest() + binary)
        Path(draft.name).replace(path)
    return binary
