"""Times runtimes against each other for speed.py: a process each, in alternating rounds."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

WORKER = Path(__file__).with_name("speed_worker.py")

_SETTLE = 0.06
"""Seconds for the last contender's threads to stop spinning."""

Feeds = dict[str, Any]


class Start(NamedTuple):
    seconds: float
    """From the model's path to the first result. Importing the runtime is left out."""
    memory: int
    """The process's peak, in bytes."""


@dataclass(frozen=True)
class Contender:
    runtime: str
    model: Path
    feeds: Feeds
    threads: int = 1
    environment: Mapping[str, str] = field(default_factory=dict)

    @contextmanager
    def started(self) -> Iterator[tuple[subprocess.Popen[str], Start]]:
        with tempfile.TemporaryDirectory() as folder:
            np.savez(feeds := Path(folder, "feeds.npz"), **self.feeds)
            with subprocess.Popen(
                [sys.executable, WORKER, "serve", self.runtime, self.model, feeds, str(self.threads)],
                env=os.environ | dict(self.environment),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            ) as worker:
                yield worker, Start(*_answer(worker))


def race(contenders: Mapping[str, Contender], rounds: int, seconds: float) -> dict[str, float]:
    """The seconds of one run: the median over the rounds of each round's median."""
    times: dict[str, list[float]] = {label: [] for label in contenders}
    with ExitStack() as stack:
        workers = {label: stack.enter_context(each.started())[0] for label, each in contenders.items()}
        for _ in range(rounds):
            for label, worker in workers.items():
                time.sleep(_SETTLE)
                print(seconds, file=worker.stdin, flush=True)
                times[label].append(_answer(worker))
    return {label: statistics.median(each) for label, each in times.items()}


def race_to_start(contenders: Mapping[str, Contender], rounds: int) -> dict[str, Start]:
    """Medians over fresh processes."""
    starts: dict[str, list[Start]] = {label: [] for label in contenders}
    for _ in range(rounds):
        for label, contender in contenders.items():
            with contender.started() as (_, start):
                starts[label].append(start)
    return {
        label: Start(*map(statistics.median_low, zip(*each, strict=True))) for label, each in starts.items()
    }


def _answer(worker: subprocess.Popen[str]) -> Any:
    assert worker.stdout is not None
    if line := worker.stdout.readline():
        return json.loads(line)
    sys.exit("A runtime stopped; its error is above.")
