"""Quantizes three classifiers with quantkit and its peers, and measures how close each stays to float.

    python benchmarks/get_models.py FOLDER resnet18 resnet50 lite0 ppocr_rec
    python benchmarks/accuracy.py --models FOLDER --data FOLDER [--suites ...]

docs/accuracy.md has the figures.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from speed_race import Contender, race

import quantkit as qk
from quantkit.data.folder import ImageFolder
from quantkit.graph.float_engine import onnxruntime
from quantkit.report.text import columns, file_size, milliseconds

os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1")

Array = NDArray[Any]

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
NORMALIZATION = {"resnet18": IMAGENET, "resnet50": IMAGENET, "lite0": {"mean": 127 / 255, "std": 128 / 255}}

PEERS = {"ort-minmax": "ONNX Runtime, min-max", "ort-percentile": "ONNX Runtime, percentile", "nncf": "NNCF"}
LABELS = PEERS | {
    "fast": "quantkit, fast",
    "normal": "quantkit",
    "tenfold": "quantkit, ten times the data",
    "for-ort": "quantkit, for ONNX Runtime",
}


class Classifier:
    """Its int8 files and their logits are kept in the cache. Delete a file to make both again."""

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self.name, self.options, self.source = name, options, options.models / f"{name}.onnx"

    def photos(self, part: str) -> ImageFolder:
        folder = self.options.data / "photos" / part
        return qk.data.image_folder(folder, size=224, crop_fraction=0.875, **NORMALIZATION[self.name])

    @cached_property
    def calibration(self) -> Path:
        path = self.options.cache / f"{self.name}.pictures.npy"
        np.save(path, np.concatenate(list(self.photos("calibration"))))
        return path

    def path(self, tool: str) -> Path:
        return self.options.cache / f"{self.name}.{tool}.{'xml' if tool == 'nncf' else 'onnx'}"

    def quantize(self, tool: str) -> tuple[float, int]:
        """Returns the seconds and the peak bytes that it took."""
        print(f"Making {self.path(tool)}", file=sys.stderr)
        worker = Path(__file__).with_name("accuracy_worker.py")
        command = [sys.executable, worker, tool, self.source, self.calibration, self.path(tool)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        return tuple(json.loads(done.stdout.splitlines()[-1]))

    def file(self, tool: str) -> Path:
        if tool != "float" and not self.path(tool).exists():
            self.quantize(tool)
        return self.source if tool == "float" else self.path(tool)

    def logits(self, tool: str) -> Array:
        model, kept = self.file(tool), self.path(tool).with_suffix(".npy")
        if not kept.exists() or kept.stat().st_mtime < model.stat().st_mtime:
            run = runner(tool, model)
            np.save(kept, np.concatenate([run(batch) for batch in self.photos("evaluation")]))
        return np.load(kept)

    def divergence(self, tool: str) -> float:
        """The mean KL divergence of its softmax from the float model's."""
        pair = (self.logits(each).astype(np.float64) for each in ("float", tool))
        p, q = (x - np.logaddexp.reduce(x, axis=1, keepdims=True) for x in pair)
        return float(np.mean(np.sum(np.exp(p) * (p - q), axis=1)))


def runner(tool: str, model: Path) -> Callable[[Array], Array]:
    """Each file runs in the runtime that it was made for."""
    if tool == "nncf":
        import openvino as ov

        compiled = ov.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        return lambda x: compiled(x)[0]
    if tool in ("normal", "fast"):
        session = qk.Session(model, fallback="error")
        return lambda x: session.run(x)["logits"]
    options = onnxruntime().SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    peer = onnxruntime().InferenceSession(model, options, ["CPUExecutionProvider"])
    return lambda x: peer.run(None, {"input": x})[0]


def accuracy(model: Classifier) -> None:
    # A photo's name starts with its class.
    labels = np.array([int(file.name[:3]) for file in model.photos("evaluation").files])
    expected, best = model.logits("float").argmax(1), min(map(model.divergence, PEERS))
    rows = [("float", f"{np.mean(expected == labels):.1%}", "", "", "")]
    for tool in (*PEERS, "fast", "normal"):
        classes, divergence = model.logits(tool).argmax(1), model.divergence(tool)
        shares = (f"{np.mean(classes == other):.1%}" for other in (labels, expected))
        rows.append((LABELS[tool], *shares, f"{divergence:.4f}", f"{divergence / best:.2f}"))
    show((f"{model.name}, {len(labels)} photos", "top-1", "agreement", "KL", "of the best peer's"), rows)


def show_costs(model: Classifier, tools: tuple[str, ...]) -> None:
    costs = {LABELS[tool]: model.quantize(tool) for tool in tools}
    rows = [(label, f"{seconds:.1f} s", file_size(memory)) for label, (seconds, memory) in costs.items()]
    show((f"Quantizing {model.name}", "time", "peak memory"), rows)


def cost(model: Classifier) -> None:
    show_costs(model, ("ort-minmax", "nncf", "fast", "normal"))


def memory(model: Classifier) -> None:
    show_costs(model, ("normal", "tenfold"))


def portable(model: Classifier) -> None:
    tools, feeds = ("ort-minmax", "for-ort"), {"input": next(iter(model.photos("calibration")))[:1]}
    times = [
        race({tool: Contender("onnxruntime", model.file(tool), feeds, threads) for tool in tools}, 7, 0.15)
        for threads in (1, 2)
    ]
    rows = [
        (LABELS[tool], f"{model.divergence(tool):.4f}", *(milliseconds(each[tool]) for each in times))
        for tool in tools
    ]
    show((f"{model.name} in ONNX Runtime", "KL", "1 thread", "2 threads"), rows)


def budget(options: argparse.Namespace) -> None:
    """The text recogniser, whose spaces int8 changes. The table is not of the lines that the budget sees."""
    from ocr import TASKS, agreement, reading

    task, source = TASKS["ppocr_rec"], options.models / "ppocr_rec.onnx"
    lines = {part: task.pictures(count, part) for part, count in (("tuning", 200), ("evaluation", 500))}

    def read(run: Any, part: str) -> list[Any]:
        return [reading(*next(iter(run(x[None]).values()))) for x in lines[part]]

    expected = {part: read(qk.Session(source).run, part) for part in lines}
    limit = qk.Budget(metric=lambda run: agreement(expected["tuning"], read(run, "tuning")), max_drop=0.02)
    rows = []
    for label, chosen in (("none", None), ("max_drop=0.02", limit)):
        model = qk.quantize(source, task.pictures(task.calibration, "calibration"), budget=chosen)
        print(model.report, file=sys.stderr)
        score = agreement(expected["evaluation"], read(qk.Session(model).run, "evaluation"))
        rows.append((label, f"{score:.1%}", f"{model.report.int8_share:.0%}"))
    show(("ppocr_rec, with a budget of", "same reading", "in int8"), rows)


def show(headings: tuple[str, ...], rows: list[Any]) -> None:
    print(f"\n{columns(headings, rows, right=headings[1:])}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, suites = parser.add_argument, {suite.__name__: suite for suite in (accuracy, cost, memory, portable)}
    add("--models", type=Path, default=os.environ.get("QUANTKIT_MODELS", "build/models"), help="float models")
    add("--data", type=Path, default=os.environ.get("QUANTKIT_DATA"), help="holds photos/")
    add("--cache", type=Path, default="build/accuracy", help="keeps quantized files and their logits")
    add("--only", nargs="+", choices=NORMALIZATION, default=list(NORMALIZATION))
    add("--suites", nargs="+", choices=[*suites, "budget"], default=["accuracy"])
    options = parser.parse_args()
    chosen = [suites[name] for name in options.suites if name in suites]
    needed = [*(options.only if chosen else ()), *(["ppocr_rec"] if "budget" in options.suites else ())]
    if missing := [name for name in needed if not (options.models / f"{name}.onnx").exists()]:
        parser.error(f"{options.models} lacks {', '.join(missing)}; fetch them with benchmarks/get_models.py")
    if chosen and options.data is None:
        parser.error("give the folder of photos/{calibration,evaluation} with --data or QUANTKIT_DATA")
    options.cache.mkdir(parents=True, exist_ok=True)
    for name in options.only:
        model = Classifier(name, options)
        for suite in chosen:
            suite(model)
    if "budget" in options.suites:
        budget(options)


if __name__ == "__main__":
    main()
