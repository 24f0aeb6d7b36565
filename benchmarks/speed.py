"""Times the native backend beside ONNX Runtime and OpenVINO. docs/speed.md has the method and figures."""

from __future__ import annotations

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import harness
import numpy as np
import onnx
import peers
from harness import Job, Options, run_times, table, time_table
from models import TIMED, Model, small
from peers import FLOAT, OURS, Feeds

import quantkit as qk
from quantkit.backends.native import _core

SETTINGS = {"1x1": (1, 1), "1x2": (1, 2), "16x2": (16, 2)}
"""Batch and threads."""

CAPS = {"avx2": "AVX2", "avx512_vnni": "AVX512_CORE_VNNI"}
"""quantkit's name for an instruction set, and that of oneDNN, which OpenVINO obeys too."""


def our_jobs(model: Model, feeds: Feeds, threads: int) -> dict[str, Job]:
    backends = {OURS: "native"} | {f"{OURS}, {name}": name for name in model.options.backends}
    return {label: model.job(OURS, feeds, threads, backend=name) for label, name in backends.items()}


def peer_jobs(model: Model, feeds: Feeds, threads: int, streams: bool = False) -> dict[str, Job]:
    if not model.options.peers:
        return {}
    text = model.reads_text
    ort, nncf = (
        ("ONNX Runtime, optimized", "NNCF, transformer mode") if text else ("ONNX Runtime, min-max", "NNCF")
    )
    jobs = {"ONNX Runtime": model.job(ort, feeds, threads)}
    # The optimized file holds ONNX Runtime's own operators.
    for maker, tool in ({"NNCF": nncf} | ({} if text else {"ONNX Runtime": ort})).items():
        for mode in sorted({False, streams}):
            label = f"OpenVINO, {maker}'s file{', streams' * mode}"
            jobs[label] = model.job(tool, feeds, threads, peers.openvino, streams=mode)
    return jobs


def peak_job() -> Job:
    """One core that does nothing but the widest dot product."""
    features = qk.capabilities().backend("native").features()
    isa = [isa for isa in _core.supported_isas() if isa in features][-1]
    return Job(peers.dot_products, {"isa": isa, "rounds": 200_000}, {})


def runtimes(model: Model, options: Options) -> None:
    """Beside every peer, and beside the core's peak."""
    spin = peak_job()
    operations = sum(count for _, _, count in peers.quantkit_steps(model.file(OURS))(model.feeds()))
    record = options.cache / "speed.json"
    for setting in options.settings:
        batch, threads = SETTINGS[setting]
        feeds = model.feeds(batch)
        theirs = peer_jobs(model, feeds, threads, streams=batch > 1)
        if batch == 1 or not theirs:
            theirs[FLOAT] = model.job(FLOAT, feeds, threads)
        ours = our_jobs(model, feeds, threads) | {"peak": spin}
        seconds = run_times(ours | theirs, options)
        peak = 2 * peers.dot_products(**spin.arguments)({}) / seconds.pop("peak")
        time_table(f"{model.name}, batch {batch}, threads: {threads}", seconds)
        lead = min(seconds[label] for label in theirs) / seconds[OURS]
        share = operations * batch / seconds[OURS] / threads / peak
        print(
            f"\n{lead:.2f} times the fastest peer, at {share:.0%} of a peak of {peak / 1e9:.0f} GOPS a core"
        )

        results = json.loads(record.read_text()) if record.exists() else {}
        results.setdefault(setting, {})[model.name] = seconds
        record.write_text(json.dumps(results, indent=1))
        if options.chart:
            draw(results, options.chart)


def load(model: Model, options: Options) -> None:
    jobs = {OURS: model.job(OURS, model.feeds(), 2)} | peer_jobs(model, model.feeds(), 2)
    harness.load_table(f"{model.name}, 2 threads", jobs, options)


def scaling(model: Model, options: Options) -> None:
    """Of pictures. serving.py has text of changing lengths."""
    if model.reads_text:
        return
    any_size = onnx.load(model.file(OURS))
    for dimension, name in zip(any_size.graph.input[0].type.tensor_type.shape.dim[2:], "hw", strict=True):
        dimension.dim_param = name
    del any_size.graph.value_info[:]
    onnx.save(any_size, path := options.cache / f"{model.name}.any-size.onnx")
    cores = os.cpu_count() or 1
    pairs = {  # Batch, side and threads.
        "for each image": ((16, 224, 2), (160, 224, 2)),
        "for each pixel": ((1, 224, 2), (1, 704, 2)),
        "with more threads than cores": ((1, 224, cores), (1, 224, 4 * cores)),
    }
    for title, pair in pairs.items():
        jobs = {
            f"batch {n}, {side} square, {threads} threads": model.job(
                OURS, model.feeds(n, side), threads, path=path
            )
            for n, side, threads in pair
        }
        time_table(model.name, seconds := run_times(jobs, options))
        first, second = np.divide(list(seconds.values()), [n * side**2 for n, side, _ in pair])
        print(f"\n{second / first:.2f} times the time {title}")


def capped(model: Model, options: Options, isa: str, batch: int, threads: int) -> None:
    """ONNX Runtime is left out, because nothing caps its instruction set."""
    feeds, cap = model.feeds(batch), {"QUANTKIT_MAX_ISA": isa, "ONEDNN_MAX_CPU_ISA": CAPS[isa]}
    theirs = peer_jobs(model, feeds, threads, streams=batch > 1)
    theirs = {label: job for label, job in theirs.items() if job.function is peers.openvino}
    jobs = our_jobs(model, feeds, threads) | theirs
    seconds = run_times({label: replace(job, environment=cap) for label, job in jobs.items()}, options)
    time_table(f"{model.name}, batch {batch}, threads: {threads}, capped to {isa}", seconds)
    if theirs:
        print(f"\n{min(seconds[label] for label in theirs) / seconds[OURS]:.2f} times the fastest peer")


def vnni(model: Model, options: Options) -> None:
    """What a CPU with AMX would do without it."""
    for setting in options.settings:
        capped(model, options, "avx512_vnni", *SETTINGS[setting])


def avx2(model: Model, options: Options) -> None:
    capped(model, options, "avx2", *SETTINGS["1x1"])


def modes(model: Model, options: Options) -> None:
    """The speed of 16-bit activations, and for text of dynamic mode, as a share of the default's."""
    tools = (OURS, "quantkit, 16 bits", *("quantkit, dynamic",) * model.reads_text)
    seconds = run_times({tool: model.job(tool, model.feeds()) for tool in tools}, options)
    rows = ((tool, f"{each * 1e3:.4g}", f"{seconds[OURS] / each:.2f}") for tool, each in seconds.items())
    table((f"{model.name}, batch 1, 1 thread", "ms", "speed"), rows)


def overhead(model: Model, options: Options) -> None:
    jobs = {tool: model.job(tool, model.feeds()) for tool in (OURS, "ONNX Runtime, min-max", FLOAT)}
    time_table(f"{model.name}, batch 1, 1 thread", run_times(jobs, options))


def draw(results: dict[str, dict[str, dict[str, float]]], path: Path) -> None:
    """Each runtime's best int8 time, by setting and model."""
    import matplotlib.pyplot as plt

    titles = dict(zip(TIMED, ("ResNet-18", "ResNet-50", "EfficientNet-Lite0", "DistilBERT"), strict=True))
    colours = {OURS: "#1f6fb2", "OpenVINO": "#8c8c8c", "ONNX Runtime": "#c9c9c9"}
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed", "font.size": 9})
    figure, panels = plt.subplots(1, len(SETTINGS), figsize=(9, 3.2), sharey=True, layout="constrained")
    for panel, (setting, (batch, threads)) in zip(panels, SETTINGS.items(), strict=True):
        rows = [results.get(setting, {}).get(name, {}) for name in titles]
        for place, (runtime, colour) in enumerate(colours.items()):
            times = (
                [t for k, t in row.items() if k.startswith(runtime) and "quantkit," not in k] for row in rows
            )
            speeds = [row[OURS] / min(each) if each else 0 for row, each in zip(rows, times, strict=True)]
            panel.barh(np.arange(len(rows)) + (place - 1) * 0.27, speeds, 0.25, color=colour, label=runtime)
        panel.set(title=f"batch {batch}, {threads} thread{'s' * (threads > 1)}")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(titles)), titles.values())
    panels[0].invert_yaxis()
    figure.supxlabel("int8 speed, relative to quantkit (longer is faster)", fontsize=9)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
    plt.close(figure)


def more_options(add: Any) -> None:
    add("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS), help="batch x threads")
    add("--backends", nargs="+", choices=("onednn", "auto"), default=[], help="to time beside native")
    add("--chart", type=Path, help="draw the results so far into this file")


if __name__ == "__main__":
    suites = (runtimes, load, scaling, vnni, avx2, modes, overhead)
    harness.main(__doc__, TIMED | {"tiny": small, "demo": small}, suites, more_options, only=list(TIMED))
