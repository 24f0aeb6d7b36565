"""Times each step on native and on oneDNN, which decides the order of backend="auto". See docs/onednn.md.

python benchmarks/auto_order.py --data FOLDER
QUANTKIT_MAX_ISA=avx2 ONEDNN_MAX_CPU_ISA=AVX2 python benchmarks/auto_order.py --data FOLDER
"""

from __future__ import annotations

import argparse
import os
import statistics
import time
from collections import defaultdict
from pathlib import Path

import speed_models
from speed_models import TITLES, Model

import quantkit as qk
from quantkit.report.text import columns

BACKENDS = ("native", "onednn")
WHOLE = "whole model"


def measure(model: Model, threads: int, rounds: int) -> dict[str, list[tuple[float, float]]]:
    """For each family of kernels, the median seconds of each of its steps on native and on oneDNN."""
    path, feeds = model.quantized("quantkit"), model.feeds(1)
    sessions = {name: qk.Session(path, backend=name, fallback="ignore", threads=threads) for name in BACKENDS}
    samples: dict[tuple[str, object], list[float]] = defaultdict(list)
    for _ in range(rounds):
        for name, session in sessions.items():
            session.run(feeds)  # Brings its weights back into the cache, and outlasts the other's spinning.
            start = time.perf_counter()
            session.run(feeds)
            samples[name, WHOLE].append(time.perf_counter() - start)
            for step, seconds, _ in session._profile(feeds):
                if step.backend == name:
                    samples[name, (step.op, step.nodes)].append(seconds)

    def medians(key: object) -> tuple[float, float]:
        return statistics.median(samples["native", key]), statistics.median(samples["onednn", key])

    families = defaultdict(list, {WHOLE: [medians(WHOLE)]})
    for step in sessions["native"].explain():
        if step.kernel.startswith("native.") and ("onednn", key := (step.op, step.nodes)) in samples:
            families[step.kernel.split(".")[1]].append(medians(key))
    return families


def table(title: str, families: dict[str, list[tuple[float, float]]]) -> str:
    headings = (title, "steps", "native, ms", "oneDNN / native", "oneDNN wins", "by, ms")
    rows = []
    for family, steps in families.items():
        if not all(ours for ours, _ in steps):
            continue  # Native ran them inside other steps, as in attention, so their times do not compare.
        native, onednn = map(sum, zip(*steps, strict=True))
        gains = [ours - theirs for ours, theirs in steps if theirs < ours]
        ratio = f"{onednn / native:.2f}"
        rows.append(
            (
                family,
                str(len(steps)),
                f"{native * 1e3:.3f}",
                ratio,
                str(len(gains)),
                f"{sum(gains) * 1e3:.3f}",
            )
        )
    return columns(headings, rows, right=headings[1:])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, variable = parser.add_argument, os.environ.get
    add("--models", type=Path, default=variable("QUANTKIT_MODELS", "build/models"), help="of float models")
    add("--data", type=Path, default=variable("QUANTKIT_DATA"), help="as for speed.py")
    add("--cache", type=Path, default="build/speed", help="where quantized files are kept")
    add("--only", nargs="+", choices=TITLES, default=list(TITLES))
    add("--threads", nargs="+", type=int, default=[1, 2])
    add("--rounds", type=int, default=15)
    options = parser.parse_args()
    if options.data is None:
        parser.error("give a folder of photos with --data or QUANTKIT_DATA")
    options.cache.mkdir(parents=True, exist_ok=True)
    for name in options.only:
        model = speed_models.pretrained(name, options.models, options.data, options.cache)
        for threads in options.threads:
            print(
                f"\n{table(f'{name}, threads: {threads}', measure(model, threads, options.rounds))}",
                flush=True,
            )


if __name__ == "__main__":
    main()
