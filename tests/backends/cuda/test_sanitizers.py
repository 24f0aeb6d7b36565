"""The kernel tests again, in a process whose emulator is built with ASan and UBSan."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.backends.cuda.build import ENTRIES, library
from tests.backends.cuda.probes import PROBES, SOURCE

ROOT = Path(__file__).parents[3]

# Lets a kernel read past its input, or load a vector from an odd address.
_MISUSE = """
import numpy as np
from tests.backends.cuda.probes import PROBES, probe

probe(PROBES["read_vector"], np.zeros({size}, np.uint8), {start})
"""


@pytest.fixture
def sanitized_python(missing):
    if not shutil.which("g++"):
        missing("sanitizers", "needs g++")
    # libstdc++ is preloaded because ASan looks for its exception hooks at start-up, and Python has none.
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libubsan.so", "libstdc++.so")
    ]
    if not all(Path(path).is_absolute() for path in runtimes):
        missing("sanitizers", "needs g++'s libasan and libubsan")
    # Here, so that the compiler does not run under ASan too.
    for source in {entry.source for entry in ENTRIES}:
        library(source, sanitized=True)
    library("probes.cu", PROBES.values(), {"probes.cu": SOURCE}, sanitized=True)
    environment = os.environ | {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16",
        "CUDA_VISIBLE_DEVICES": "",
        "QUANTKIT_TEST_REQUIRE": "cuda",
    }
    return lambda *arguments: subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )


def test_kernels_and_the_demo_model_are_clean(sanitized_python):
    folder = [f"tests/backends/cuda/test_{name}.py" for name in ("kernels", "backend", "models", "decoding")]
    tests = [
        "tests/matrix/test_kernels.py",
        *folder,
        "-k",
        "not past_int32 and not natives_bytes and not -int16",  # Those of uint16 make the same accesses.
    ]
    result = sanitized_python("-m", "pytest", "-qsx", "-p", "no:cacheprovider", "--backend", "cuda", *tests)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[:3000]


@pytest.mark.parametrize(
    ("size", "start", "finding"), [(15, 0, "AddressSanitizer"), (17, 1, "misaligned address")]
)
def test_the_sanitizers_are_watching(sanitized_python, size, start, finding):
    result = sanitized_python("-c", _MISUSE.format(size=size, start=start))
    assert result.returncode != 0
    assert finding in result.stderr
