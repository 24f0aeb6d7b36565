"""Rehearses benchmarks/gpu_check.py with no card and no network, so that it wastes no GPU time."""

import os
import subprocess
import sys

import pytest

from benchmarks import gpu_check
from benchmarks.gpu_check import Stage

# Every Python process of the rehearsal starts with this.
_SITE = """
import importlib.util
import sys
from types import SimpleNamespace

def refuse_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise OSError(f"no network for {arguments}")

sys.addaudithook(refuse_network)
import quantkit.backends.cuda
from tests.backends.cuda import emulated

quantkit.backends.cuda.load = emulated.load
if not importlib.util.find_spec("cupy"):
    sys.modules["cupy"] = SimpleNamespace(cuda=SimpleNamespace(set_allocator=print))
"""


@pytest.mark.usefixtures("emulator", "torch")
def test_the_whole_check_passes_on_the_emulator(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(_SITE)
    sanitizer = tmp_path / "compute-sanitizer"
    sanitizer.write_text('#!/bin/sh\nshift 4\nexec "$@"\n')
    sanitizer.chmod(0o755)
    variables = {
        "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(tmp_path),
        "PYTEST_ADDOPTS": "-k cuda.add",
        "PYTEST_XDIST_AUTO_NUM_WORKERS": "1",
    }
    command = [
        "make",
        "gpu-check",
        f"PYTHON={sys.executable}",
        f"GPU_CHECK_ARGS=--small --out {tmp_path}/logs",
    ]
    done = subprocess.run(
        command, cwd=gpu_check.ROOT, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr

    summary = (tmp_path / "logs" / "summary.md").read_text()
    sanitizers = "memcheck", "racecheck", "synccheck"
    for job in ("build", "card", "exact", "speed", "cpu", "stream", "tests", *sanitizers):
        assert f"| {job} | passed |" in summary
    assert summary.count(" 4 passed") == 4  # One test for each type, in the tests and each sanitizer.
    assert all(summary.count(f"| {network} ") == 6 for network in gpu_check.NETWORKS)
    assert f"| {gpu_check.DECODER} " in summary


def test_each_stage_runs_whatever_failed_before(tmp_path):
    def python(source):
        return [sys.executable, "-c", source]

    stages = [
        Stage(
            60,
            {"wrong": [python("exit('no good')"), python("print('never')")], "absent": [["no-such-program"]]},
        ),
        Stage(1, {"slow": [python("import time; time.sleep(600)")]}),
        Stage(60, {"last": [python("print('a table')")]}, quoted=True),
    ]
    assert not gpu_check.check(stages, tmp_path, seconds=120)
    summary = (tmp_path / "summary.md").read_text()
    results = [row.split(" | ")[1::2] for row in summary.splitlines()[4:8]]
    assert results == [
        ["FAILED", "no good |"],
        ["FAILED", "Cannot start no-such-program: No such file or directory. |"],
        ["OUT OF TIME", " |"],
        ["passed", " |"],
    ]
    assert summary.endswith("## last\n\na table\n")


def test_the_check_as_a_whole_has_a_limit(tmp_path):
    stages = [Stage(600, {name: [["sleep", "600"]]}) for name in ("first", "second")]
    assert not gpu_check.check(stages, tmp_path, seconds=0.2)
    assert (tmp_path / "summary.md").read_text().count("OUT OF TIME") == 2
