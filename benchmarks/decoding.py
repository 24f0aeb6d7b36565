"""Times a language model's prompt and its decoding, beside llama.cpp. docs/streams.md has the method.

python benchmarks/decoding.py smollm2.int4.onnx --llama-bench build/bin/llama-bench --gguf Q4_0.gguf
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import harness
import numpy as np

import quantkit as qk


class Task(NamedTuple):
    """`tokens` are timed, `at_once` at a time, after `cached` others."""

    tokens: int
    at_once: int
    cached: int = 0


TASKS = {
    "prompt of 512": Task(512, 512),
    "decoding 128": Task(128, 1),
    "decoding 128 after 1,024": Task(128, 1, 1024),
}


def ours(session: qk.Session, task: Task) -> float:
    """Tokens a second. As in llama-bench, they are random, and a first run is not timed."""
    ids = np.random.default_rng(0).integers(1000, size=(1, task.cached + task.tokens))
    stream = session.stream(last_only=True)
    stream.run(ids[:, : task.at_once])
    stream.reset()
    if task.cached:
        stream.run(ids[:, : task.cached])
    start = time.perf_counter()
    for at in range(task.cached, ids.size, task.at_once):
        stream.run(ids[:, at : at + task.at_once])
    return task.tokens / (time.perf_counter() - start)


def llama_cpp(program: Path, gguf: Path, threads: int, task: Task) -> float:
    prompt, generated = (task.tokens, 0) if task.at_once > 1 else (0, task.tokens)
    flags = {
        "-m": gguf,
        "-t": threads,
        "-p": prompt,
        "-n": generated,
        "-d": task.cached,
        "-r": 1,
        "-o": "json",
    }
    command = [program, *(str(part) for flag in flags.items() for part in flag)]
    (result,) = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return float(result["avg_ts"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path, help="quantkit's weight-only file")
    parser.add_argument("--llama-bench", type=Path, required=True, help="llama.cpp's, built for this CPU")
    parser.add_argument("--gguf", type=Path, required=True, help="llama.cpp's file of the same model")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(harness.machine(), flush=True)
    for threads in options.threads:
        session, rows = qk.Session(options.model, threads=threads, fallback="error"), []
        runtimes = partial(ours, session), partial(llama_cpp, options.llama_bench, options.gguf, threads)
        for name, task in TASKS.items():
            rounds = [[run(task) for run in runtimes] for _ in range(options.rounds)]
            own, peer = map(statistics.median, zip(*rounds, strict=True))
            rows.append((name, f"{own:.0f}", f"{peer:.0f}", f"{own / peer:.2f}"))
        harness.table((f"Tokens a second, threads: {threads}", "quantkit", "llama.cpp", "ratio"), rows)


if __name__ == "__main__":
    main()
