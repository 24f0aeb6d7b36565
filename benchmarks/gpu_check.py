"""Proves the CUDA backend on a real GPU: the tests, compute-sanitizer, and then the benchmark.

Needs quantkit's dev extra and a cuda extra, torch with CUDA, g++, and the CUDA toolkit's compute-sanitizer.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import quantkit as qk
from quantkit.backends.cuda.compiler import source_hash

ROOT = Path(__file__).resolve().parents[1]
PYTEST = ["-m", "pytest", "-q", "--backend", "cuda"]
KERNEL_TESTS = ["tests/matrix/test_kernels.py", "tests/backends/cuda/test_kernels.py"]

# CuPy's pool would hide a stray access inside one of its own large blocks.
_PYTEST_WITHOUT_POOL = "import sys, cupy, pytest; cupy.cuda.set_allocator(None); sys.exit(pytest.main())"


def stages() -> dict[str, list[str]]:
    # No initcheck: padding channels are read unwritten, and multiplied by zero.
    unpooled = [sys.executable, "-c", _PYTEST_WITHOUT_POOL, *PYTEST[2:], *KERNEL_TESTS]
    sanitized = {
        tool: ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *unpooled]
        for tool in ("memcheck", "racecheck", "synccheck")
    }
    return {
        "tests": [sys.executable, *PYTEST],
        **sanitized,
        "benchmark": [sys.executable, "benchmarks/gpu.py"],
    }


def obstacles() -> list[str]:
    found = []
    try:
        qk.capabilities().backend("cuda")  # Or the tests would pass on the emulator.
    except qk.BackendUnavailableError as error:
        found.append(error.message)
    if not shutil.which("compute-sanitizer"):
        found.append("compute-sanitizer is not on PATH; it comes with the CUDA toolkit.")
    if not find_spec("torch"):
        found.append("The benchmark needs torch, built with CUDA.")
    return found


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if found := obstacles():
        print(*found, sep="\n", file=sys.stderr)
        return 1
    import cupy

    card = cupy.cuda.Device()
    name = cupy.cuda.runtime.getDeviceProperties(card.id)["name"].decode()
    environment = os.environ | {"QUANTKIT_TEST_REQUIRE": "cuda,nvrtc,gpu"}
    for stage, command in stages().items():
        print(f"== {stage}", flush=True)
        if subprocess.run(command, cwd=ROOT, env=environment).returncode:
            print(f"Failed at {stage}.", file=sys.stderr)
            return 1
    print(f"Passed on {name} (sm_{card.compute_capability}) with kernel sources {source_hash()}.")
    matrix = qk.capabilities()
    for row in matrix.tables.kernels:
        if row.backend == "cuda" and (obstacle := matrix.obstacle(row)):
            print(f"Not run: {obstacle}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
