"""Proves and times the CUDA backend on this machine's GPU, within nine minutes and without a network.

It uses the Python environment that starts it, and installs nothing. docs/cuda.md lists what that must hold.
Every stage runs, under a time limit, whatever failed before. Logs and summary.md go to one folder.
"""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build" / "gpu-check"
TOTAL_SECONDS = 530
CORES = min(len(os.sched_getaffinity(0)), 16)
"""Each worker of the tests has a context on the card."""
NETWORKS = ("ResNet-50", "MobileNetV2", "BERT-base")
DECODER = "Llama"

Command = Sequence[str | Path]

_running: set[int] = set()

_DESCRIBE_CARD = """
import quantkit as qk
from quantkit.backends.cuda.compiler import source_hash
from quantkit.backends.cuda.registry import ENTRIES
device = qk.capabilities().backend("cuda").device
print(f"{device.name}; {device.toolchain}; kernel sources {source_hash()}")
with device.working():
    for entry in ENTRIES:
        device.load(entry)
"""


class Stage(NamedTuple):
    """Its jobs run side by side, and a job's commands in turn. The summary shows a `quoted` log whole."""

    seconds: int
    jobs: Mapping[str, Sequence[Command]]
    quoted: bool = False


class Outcome(NamedTuple):
    job: str
    status: str
    seconds: float
    last_line: str


def build_commands() -> list[Command]:
    """Compiles the native backend into the checkout, unless an editable install already has it."""
    probe, folder = [sys.executable, "-c", "import quantkit.backends.native._core"], BUILD / "cmake"
    if not folder.exists() and subprocess.run(probe, cwd=ROOT, capture_output=True).returncode == 0:
        return [probe]
    settings = ["-DCMAKE_BUILD_TYPE=Release", f"-DPython_EXECUTABLE={sys.executable}"]
    if (nanobind := find_spec("nanobind")) and nanobind.origin:
        settings.append(f"-Dnanobind_ROOT={Path(nanobind.origin).parent / 'cmake'}")
    return [
        ["cmake", "-S", ROOT, "-B", folder, *settings],
        ["cmake", "--build", folder, "--parallel", str(CORES)],
        ["cmake", "--install", folder, "--prefix", ROOT],
    ]


def stages(options: argparse.Namespace) -> Iterator[Stage]:
    python, models = sys.executable, ["--models", options.out / "models", *["--small"] * options.small]
    brief = ["--rounds=1", "--seconds=0", "--batches", "1", "3"] * options.small
    pytest = [python, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--backend=cuda", "-m", "card"]
    for name in (*NETWORKS, DECODER):  # Or an earlier run's could pass for these.
        (options.out / "models" / f"{name}.onnx").unlink(missing_ok=True)

    yield Stage(100, {"build": build_commands()})
    quantize = [python, "benchmarks/gpu_models.py", *models, "--only"]
    jobs = {f"quantize-{name}": [[*quantize, name]] for name in NETWORKS}
    decoder = [python, "benchmarks/gpu_decoder.py", *models]
    jobs[f"quantize-{DECODER}"] = [[*decoder, "quantize"]]
    yield Stage(130, {"card": [[python, "-c", _DESCRIBE_CARD]], **jobs})
    for suite, seconds in (("exact", 70), ("speed", 80), ("cpu", 40)):
        yield Stage(seconds, {suite: [[python, "benchmarks/gpu.py", suite, *models, *brief]]}, quoted=True)
    yield Stage(40, {"stream": [[*decoder, "stream"]]}, quoted=True)
    folders = ["tests/backends/cuda", "tests/matrix", "tests/ops", "tests/runtime"]
    yield Stage(100, {"tests": [[*pytest, *folders, f"--numprocesses={max(CORES // 2, 1)}"]]})

    # No initcheck: padding channels are read unwritten, and multiplied by zero.
    sanitizer = ["compute-sanitizer", "--error-exitcode=1", "--target-processes=all", "--tool"]
    kernel_tests = ["tests/matrix/test_kernels.py"]
    kernel_tests += (f"tests/backends/cuda/test_{name}.py" for name in ("kernels", "decoding"))
    command = [*pytest, *kernel_tests, "--no-memory-pool", f"--numprocesses={max(CORES // 4, 1)}"]
    tools = ("memcheck", "racecheck", "synccheck")
    yield Stage(240, {tool: [[*sanitizer, tool, *command]] for tool in tools})


def _stop(group: int) -> None:
    _running.discard(group)
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def _interrupt(number: int, frame: object) -> None:
    """Jobs have process groups of their own, which no signal for this one reaches."""
    for group in list(_running):
        _stop(group)
    sys.exit(128 + number)


def run_job(name: str, commands: Sequence[Command], seconds: float, folder: Path) -> Outcome:
    start, status, path = time.monotonic(), "passed", folder / f"{name}.log"
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "QUANTKIT_TEST_REQUIRE": "cuda,gpu",  # Or the tests would pass on the emulator.
    }
    with path.open("w") as log:
        for command in commands:
            try:
                process = subprocess.Popen(
                    command,
                    cwd=ROOT,
                    env=os.environ | variables,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            except OSError as error:
                print(f"Cannot start {command[0]}: {error.strerror}.", file=log)
                status = "FAILED"
                break
            _running.add(process.pid)
            try:
                status = "FAILED" if process.wait(start + seconds - time.monotonic()) else "passed"
            except subprocess.TimeoutExpired:
                status = "OUT OF TIME"
            finally:
                _stop(process.pid)
            if status != "passed":
                break
    lines = path.read_text(errors="replace").strip().splitlines()
    return Outcome(name, status, time.monotonic() - start, lines[-1] if lines else "")


def check(stages: Iterable[Stage], folder: Path, seconds: float) -> bool:
    """Whether all passed. Each stage writes the summary anew, so an interrupted check leaves one."""
    deadline, outcomes, quotes = time.monotonic() + seconds, [], []
    for stage in stages:
        limit = min(stage.seconds, deadline - time.monotonic())
        with ThreadPoolExecutor(len(stage.jobs)) as pool:
            running = [pool.submit(run_job, *job, limit, folder) for job in stage.jobs.items()]
        for outcome in (future.result() for future in running):
            print(f"{outcome.job}: {outcome.status} in {outcome.seconds:.0f} s", flush=True)
            outcomes.append(outcome._replace(last_line="") if stage.quoted else outcome)
            if stage.quoted:
                quotes += (
                    "",
                    f"## {outcome.job}",
                    "",
                    (folder / f"{outcome.job}.log").read_text(errors="replace").strip(),
                )
        rows = (f"| {job} | {status} | {taken:.0f} | {line[:200]} |" for job, status, taken, line in outcomes)
        heading = "# GPU check", "", "| Job | Result | Seconds | Last line of its log |", "|---|---|--:|---|"
        (folder / "summary.md").write_text("\n".join([*heading, *rows, *quotes, ""]))
    return all(outcome.status == "passed" for outcome in outcomes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=lambda name: Path(name).resolve(), default=BUILD, help="for the logs")
    parser.add_argument(
        "--small", action="store_true", help="a few narrow layers of each network, to rehearse"
    )
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    passed = check(stages(options), options.out, TOTAL_SECONDS)
    print(f"\n{(options.out / 'summary.md').read_text()}\nThe logs are in {options.out}.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
