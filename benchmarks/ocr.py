"""Quantizes the three PP-OCR models, and measures them on rendered text beside ONNX Runtime's int8.

    python benchmarks/get_models.py FOLDER ppocr_det ppocr_cls ppocr_rec
    python benchmarks/ocr.py --models FOLDER

docs/quantization.md has the figures.
"""

from __future__ import annotations

import argparse
import itertools
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import ocr_pictures
import onnx
from numpy.typing import NDArray
from speed_race import Contender, race
from speed_worker import quantize_with_onnxruntime

import quantkit as qk
from quantkit.graph.float_engine import onnxruntime
from quantkit.report.text import columns, file_size, milliseconds

Array = NDArray[Any]

TEXT_THRESHOLD = 0.3
"""The probability from which PP-OCR takes a pixel for text."""

OURS, PEER, FLOAT = "quantkit", "ONNX Runtime, int8", "ONNX Runtime, float"


@dataclass(frozen=True)
class Task:
    """`answer` is what a user takes from one picture's output, and `score` compares two lists of those."""

    pictures: Callable[[int, str], Array]
    calibration: int
    evaluation: int
    measure: str
    answer: Callable[[Array], Any]
    score: Callable[[list[Any], list[Any]], float]


def reading(scores: Array) -> str:
    """Greedy CTC decoding, with a stand-in for each letter. Class 0 is a blank, and the last a space."""
    letters = (letter for letter, _ in itertools.groupby(scores.argmax(-1)) if letter)
    return "".join(" " if letter == scores.shape[-1] - 1 else chr(0x4E00 + letter) for letter in letters)


def agreement(expected: list[Any], actual: list[Any]) -> float:
    return float(np.mean([a == b for a, b in zip(expected, actual, strict=True)]))


def trimmed_agreement(expected: list[str], actual: list[str]) -> float:
    """Over a line's margin, a blank and a space are so near a tie that float reads either."""
    return agreement(*([text.strip() for text in texts] for texts in (expected, actual)))


def overlap(expected: list[Array], actual: list[Array]) -> float:
    return float(np.logical_and(expected, actual).sum() / np.logical_or(expected, actual).sum())


def turned_lines(count: int, seed: str) -> Array:
    return np.ascontiguousarray(ocr_pictures.lines(count, seed, upside_down=0.5)[0][..., :192])


TASKS = {
    "ppocr_det": Task(ocr_pictures.pages, 24, 40, "mask IoU", lambda p: p > TEXT_THRESHOLD, overlap),
    "ppocr_cls": Task(turned_lines, 128, 500, "same direction", np.argmax, agreement),
    "ppocr_rec": Task(lambda *a: ocr_pictures.lines(*a)[0], 128, 500, "same reading", reading, agreement),
}


def make_files(name: str, options: argparse.Namespace) -> dict[str, Path]:
    """Each tool's file. Those in the cache are kept; delete one to make it again."""
    source, task = options.models / f"{name}.onnx", TASKS[name]
    files = {
        FLOAT: source,
        PEER: options.cache / f"{name}.ort.onnx",
        OURS: options.cache / f"{name}.int8.onnx",
    }
    if not files[OURS].exists():
        model = qk.quantize(source, task.pictures(task.calibration, "calibration"), effort=options.effort)
        print(f"{name}\n{model.report}", file=sys.stderr)
        model.save(files[OURS])
    if options.peers and not files[PEER].exists():
        # Its quantizer finds no weights in Constant nodes, and needs opset 13 to scale them by channel.
        prepared = options.cache / f"{name}.prepared.onnx"
        onnx.save(with_initializers(onnx.version_converter.convert_version(onnx.load(source), 13)), prepared)
        samples = {"x": task.pictures(task.calibration, "calibration")}
        quantize_with_onnxruntime(str(prepared), samples, str(files[PEER]), "cnn")
    return files if options.peers else {label: path for label, path in files.items() if label != PEER}


def with_initializers(model: onnx.ModelProto) -> onnx.ModelProto:
    for node in [node for node in model.graph.node if node.op_type == "Constant"]:
        model.graph.initializer.append(node.attribute[0].t)
        model.graph.initializer[-1].name = node.output[0]
        model.graph.node.remove(node)
    return model


def answers(label: str, path: Path, task: Task, pictures: Array) -> list[Any]:
    if label == OURS:
        session = qk.Session(path, fallback="error")
        return [task.answer(*next(iter(session.run(x[None]).values()))) for x in pictures]
    peer = onnxruntime().InferenceSession(path, providers=["CPUExecutionProvider"])
    return [task.answer(*peer.run(None, {"x": x[None]})[0]) for x in pictures]


def show_accuracy(name: str, files: dict[str, Path], options: argparse.Namespace) -> None:
    task = TASKS[name]
    pictures = task.pictures(task.evaluation, options.split)
    found = {label: answers(label, path, task, pictures) for label, path in files.items()}
    scores = {task.measure: task.score} | (
        {"once trimmed": trimmed_agreement} if task.answer is reading else {}
    )
    headings = (f"{name}, {len(pictures)} pictures", *scores, "size")
    rows = (
        (
            label,
            *(f"{f(found[FLOAT], found[label]):.3f}" for f in scores.values()),
            file_size(path.stat().st_size),
        )
        for label, path in files.items()
    )
    print(f"\n{columns(headings, rows, right=headings[1:])}", flush=True)


def show_speed(name: str, files: dict[str, Path], options: argparse.Namespace) -> None:
    feeds = {"x": TASKS[name].pictures(1, options.split)}
    for threads in (1, 2):
        contenders = {
            label: Contender("quantkit:native" if label == OURS else "onnxruntime", path, feeds, threads)
            for label, path in files.items()
        }
        times = race(contenders, options.rounds, 0.15)
        headings = (f"{name}, {threads} thread{'s' * (threads > 1)}", "run", "ratio")
        rows = ((label, milliseconds(time), f"{time / times[OURS]:.2f}") for label, time in times.items())
        print(f"\n{columns(headings, rows, right=headings[1:])}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, suites = parser.add_argument, {"accuracy": show_accuracy, "speed": show_speed}
    add("--models", type=Path, default=os.environ.get("QUANTKIT_MODELS", "build/models"), help="float models")
    add("--cache", type=Path, default="build/ocr", help="where quantized files are kept")
    add("--only", nargs="+", choices=TASKS, default=list(TASKS))
    add("--suites", nargs="*", choices=suites, default=list(suites))
    add("--split", choices=("evaluation", "tuning"), default="evaluation", help="develop against tuning only")
    add("--effort", choices=("fast", "normal"), default="normal")
    add("--peers", action=argparse.BooleanOptionalAction, default=True)
    add("--rounds", type=int, default=5)
    options = parser.parse_args()
    if missing := [name for name in options.only if not (options.models / f"{name}.onnx").exists()]:
        parser.error(f"{options.models} lacks {', '.join(missing)}; fetch them with benchmarks/get_models.py")
    options.cache.mkdir(parents=True, exist_ok=True)
    for name in options.only:
        files = make_files(name, options)
        for suite in options.suites:
            suites[suite](name, files, options)


if __name__ == "__main__":
    main()
