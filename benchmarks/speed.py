"""Times the native backend beside ONNX Runtime and OpenVINO. docs/speed.md has the method and figures.

pip install ".[bench]"
python benchmarks/speed.py --data FOLDER
"""

from __future__ import annotations

import argparse
import json
import os
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import speed_models
from speed_models import TITLES, TOKENS, Model
from speed_race import Contender, race, race_to_start

import quantkit as qk
from quantkit.backends.cores import available_cores
from quantkit.backends.native import _core
from quantkit.report.text import columns, file_size

SETTINGS = {"1x1": (1, 1), "1x2": (1, 2), "16x2": (16, 2)}
"""Batch and threads."""

OURS, FLOAT, PEAK = "quantkit", "ONNX Runtime, float", "peak"
Options = argparse.Namespace


def spinning(ours: Contender) -> tuple[Contender, int]:
    """One core that does nothing but the widest dot product, and the operations of each of its runs."""
    features = qk.capabilities().backend("native").features()
    isa, rounds = [isa for isa in _core.supported_isas() if isa in features][-1], 200_000
    return replace(ours, runtime=f"spin:{isa}:{rounds}"), 2 * _core.spin(isa, rounds)


def native(model: Model, batch: int = 1, threads: int = 1) -> Contender:
    return Contender("quantkit:native", model.quantized("quantkit"), model.feeds(batch), threads)


def peers_of(ours: Contender, model: Model) -> dict[str, Contender]:
    theirs = replace(ours, model=model.quantized("onnxruntime"))
    peers = {
        "ONNX Runtime": replace(theirs, runtime="onnxruntime"),
        "OpenVINO, NNCF's file": replace(ours, runtime="openvino", model=model.quantized("nncf")),
    }
    if not model.transformer:  # That file holds ONNX Runtime's own operators.
        peers["OpenVINO, ONNX Runtime's file"] = replace(theirs, runtime="openvino")
    return peers


def against_peers(model: Model, options: Options) -> None:
    operations = model.operations()
    record = options.cache / "results.json"
    for setting in options.settings:
        batch, threads = SETTINGS[setting]
        ours = native(model, batch, threads)
        peers = peers_of(ours, model)
        if batch > 1:
            streams = {
                f"{label}, streams": each for label, each in peers.items() if each.runtime == "openvino"
            }
            peers |= {label: replace(each, runtime="openvino:streams") for label, each in streams.items()}
        else:
            peers[FLOAT] = replace(ours, runtime="onnxruntime", model=model.source)
        others = {f"{OURS}, {name}": replace(ours, runtime=f"quantkit:{name}") for name in options.backends}
        title = f"{model.name}, batch {batch}, {threads} thread{'s' * (threads > 1)}"
        spinner, spun = spinning(ours)
        seconds = race({OURS: ours, PEAK: spinner} | others | peers, options.rounds, options.seconds)
        peak = spun / seconds.pop(PEAK)
        show(title, seconds)
        lead = min(seconds[label] for label in peers) / seconds[OURS]
        share = operations * batch / seconds[OURS] / threads / peak
        print(f"{lead:.2f} times the fastest peer, at {share:.0%} of a peak of {peak / 1e9:.0f} GOPS a core")

        results = json.loads(record.read_text()) if record.exists() else {}
        results.setdefault(model.name, {})[setting] = seconds
        record.write_text(json.dumps(results, indent=1))


def loading(model: Model, options: Options) -> None:
    ours = native(model, threads=2)
    starts = race_to_start({OURS: ours} | peers_of(ours, model), options.rounds)
    headings = (f"{model.name}, 2 threads", "load and first run", "peak memory")
    rows = ((label, f"{seconds:.3f} s", file_size(memory)) for label, (seconds, memory) in starts.items())
    print(f"\n{columns(headings, rows, right=headings[1:])}", flush=True)


def scaling(model: Model, options: Options) -> None:
    (new_lengths if model.transformer else larger_inputs)(model, options)


def larger_inputs(model: Model, options: Options) -> None:
    path, cores = model.of_any_size(), available_cores()
    pairs = {  # Batch, side and threads.
        "for each image": ((16, 224, 2), (160, 224, 2)),
        "for each pixel": ((1, 224, 2), (1, 704, 2)),
        "with more threads than cores": ((1, 224, cores), (1, 224, 4 * cores)),
    }
    for title, pair in pairs.items():
        contenders = {
            f"batch {batch}, {side} square, {threads} threads": Contender(
                "quantkit:native", path, model.feeds(batch, side), threads
            )
            for batch, side, threads in pair
        }
        seconds = timed(model.name, contenders, options).values()
        first, second = (
            each / (batch * side**2) for each, (batch, side, _) in zip(seconds, pair, strict=True)
        )
        print(f"{second / first:.2f} times the time {title}")


def new_lengths(model: Model, _: Options) -> None:
    session, feeds = qk.Session(model.quantized("quantkit"), backend="native", threads=2), model.feeds(1)

    def run(length: int) -> float:
        start = time.perf_counter()
        session.run({name: x[:, :length] for name, x in feeds.items()})
        return time.perf_counter() - start

    run(TOKENS)
    first, again = np.transpose([(run(length), run(length)) for length in range(8, TOKENS)]) * 1e3
    extra = np.median(first - again)
    print(f"\n{model.name}: a new length adds {extra:.2f} ms to a run of {np.median(again):.2f} ms")


def on_avx2(model: Model, options: Options) -> None:
    ours = replace(native(model), environment={"QUANTKIT_MAX_ISA": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"})
    contenders = {"native": ours, "onednn": replace(ours, runtime="quantkit:onednn")}
    timed(f"{model.name}, capped to AVX2", contenders, options)


def overhead(model: Model, options: Options) -> None:
    ours = native(model)
    peer = replace(ours, runtime="onnxruntime", model=model.quantized("onnxruntime"))
    contenders = {OURS: ours, "ONNX Runtime": peer, FLOAT: replace(peer, model=model.source)}
    timed(f"{model.name}, batch 1, 1 thread", contenders, options)


def timed(title: str, contenders: dict[str, Contender], options: Options) -> dict[str, float]:
    seconds = race(contenders, options.rounds, options.seconds)
    show(title, seconds)
    return seconds


def show(title: str, seconds: dict[str, float]) -> None:
    first = next(iter(seconds.values()))
    rows = ((label, f"{each * 1e3:.4g}", f"{each / first:.2f}") for label, each in seconds.items())
    print(f"\n{columns((title, 'ms', 'ratio'), rows, right=('ms', 'ratio'))}", flush=True)


SUITES = {"peers": against_peers, "load": loading, "scaling": scaling, "avx2": on_avx2, "overhead": overhead}


def parse_options() -> Options:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, variable = parser.add_argument, os.environ.get
    add("--models", type=Path, default=variable("QUANTKIT_MODELS", "build/models"), help="of float models")
    add(
        "--data", type=Path, default=variable("QUANTKIT_DATA"), help="photos, and sst2-dev.tsv for DistilBERT"
    )
    add("--cache", type=Path, default="build/speed", help="where quantized files and results.json are kept")
    add("--only", nargs="+", choices=TITLES, default=list(TITLES))
    add("--suites", nargs="+", choices=SUITES, default=["peers"])
    add("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS), help="batch x threads")
    add("--backends", nargs="+", choices=("onednn", "auto"), default=[], help="to time beside native")
    add("--rounds", type=int, default=9)
    add("--seconds", type=float, default=0.2, help="for each runtime in each round")
    options = parser.parse_args()
    if options.data is None:
        parser.error("give a folder of photos with --data or QUANTKIT_DATA")
    if "onednn" in options.backends or "avx2" in options.suites:
        try:
            qk.capabilities().backend("onednn")
        except qk.BackendUnavailableError as error:
            print(f"Leaving out oneDNN: {error}")
            options.backends = [name for name in options.backends if name != "onednn"]
            options.suites = [name for name in options.suites if name != "avx2"]
    return options


def main() -> None:
    options = parse_options()
    options.cache.mkdir(parents=True, exist_ok=True)
    models = [
        speed_models.pretrained(name, options.models, options.data, options.cache) for name in options.only
    ]
    for suite in options.suites:
        for model in speed_models.small(options.cache) if suite == "overhead" else models:
            SUITES[suite](model, options)


if __name__ == "__main__":
    main()
