"""Measures the three PP-OCR models on rendered text. docs/accuracy.md and docs/speed.md have the figures."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import harness
import numpy as np
import ocr_pictures
import onnx
from harness import Options, run_times, table, time_table
from models import Model, fetched, first_outputs
from peers import FLOAT, OURS, as_batches

import quantkit as qk

TEXT_THRESHOLD = 0.3
"""The probability from which PP-OCR takes a pixel for text."""

PEER = "ONNX Runtime, min-max"


class Task(NamedTuple):
    """`answer` is what a user takes from one picture's output, and each score compares two lists of those."""

    pictures: Callable[[int, str], Any]
    calibration: int
    evaluation: int
    answer: Callable[[Any], Any]
    scores: dict[str, Callable[[list[Any], list[Any]], float]]


def reading(scores: Any) -> str:
    """Greedy CTC decoding, with a stand-in for each letter. Class 0 is a blank, and the last a space."""
    letters = (letter for letter, _ in itertools.groupby(scores.argmax(-1)) if letter)
    return "".join(" " if letter == scores.shape[-1] - 1 else chr(0x4E00 + letter) for letter in letters)


def agreement(expected: list[Any], actual: list[Any]) -> float:
    return float(np.mean([a == b for a, b in zip(expected, actual, strict=True)]))


def trimmed_agreement(expected: list[str], actual: list[str]) -> float:
    """Over a line's margin, a blank and a space are so near a tie that float reads either."""
    return agreement(*([text.strip() for text in texts] for texts in (expected, actual)))


def overlap(expected: list[Any], actual: list[Any]) -> float:
    return float(np.logical_and(expected, actual).sum() / np.logical_or(expected, actual).sum())


def lines(count: int, seed: str) -> Any:
    return ocr_pictures.lines(count, seed)[0]


def turned_lines(count: int, seed: str) -> Any:
    return np.ascontiguousarray(ocr_pictures.lines(count, seed, upside_down=0.5)[0][..., :192])


TASKS = {
    "ppocr_det": Task(ocr_pictures.pages, 24, 40, lambda p: p > TEXT_THRESHOLD, {"mask IoU": overlap}),
    "ppocr_cls": Task(turned_lines, 128, 500, np.argmax, {"same direction": agreement}),
    "ppocr_rec": Task(lines, 128, 500, reading, {"same reading": agreement, "trimmed": trimmed_agreement}),
}


def ppocr(name: str, options: Options) -> Model:
    def read(part: str) -> tuple[Any, None]:
        count = getattr(TASKS[name], part)
        seed = options.split if part == "evaluation" else part
        return {"x": TASKS[name].pictures(min(count, options.samples or count), seed)}, None

    return Model(name, fetched(f"{name}.onnx", options), read, options)


def by_tool(model: Model) -> dict[str, Model]:
    """The peer finds no weights in Constant nodes, and needs opset 13 to scale them by channel."""
    if not model.options.peers:
        return {OURS: model, FLOAT: model}
    proto = onnx.version_converter.convert_version(onnx.load(model.source), 13)
    for node in [node for node in proto.graph.node if node.op_type == "Constant"]:
        proto.graph.initializer.append(node.attribute[0].t)
        proto.graph.initializer[-1].name = node.output[0]
        proto.graph.node.remove(node)
    onnx.save(proto, prepared := model.options.cache / f"{model.name}.prepared.onnx")
    return {OURS: model, PEER: replace(model, source=prepared), FLOAT: model}


def answers(model: Model, outputs: Iterable[Any]) -> list[Any]:
    return [TASKS[model.name].answer(y) for (y,) in outputs]


def accuracy(model: Model, _: Options) -> None:
    tools, scores = by_tool(model), TASKS[model.name].scores
    # The nodes after a layer that is promoted to float may fall back.
    found = {tool: answers(model, each.outputs(tool, "warn")) for tool, each in tools.items()}
    rows = (
        (
            tool,
            *(f"{f(found[FLOAT], found[tool]):.3f}" for f in scores.values()),
            f"{each.size(tool) / 1e6:.2f}",
        )
        for tool, each in tools.items()
    )
    table((f"{model.name}, {len(found[FLOAT])} pictures", *scores, "MB"), rows)


def speed(model: Model, options: Options) -> None:
    tools = by_tool(model)
    for threads in (1, 2):
        jobs = {tool: each.job(tool, model.feeds(), threads) for tool, each in tools.items()}
        time_table(f"{model.name}, threads: {threads}", run_times(jobs, options))


def budget(model: Model, options: Options) -> None:
    """The task's first score as a budget's metric. The table is not of the pictures that the budget sees."""
    task = TASKS[model.name]
    (title, score), *_ = task.scores.items()

    def metric_on(batches: list[Any]) -> Callable[[Any], float]:
        expected = answers(model, first_outputs(qk.Session(model.source).run, batches))
        return lambda run: score(expected, answers(model, first_outputs(run, batches)))

    seen = as_batches({"x": task.pictures(min(200, options.samples or 200), "tuning")})
    limit = qk.Budget(metric=metric_on(seen), max_drop=0.02)
    quantized = qk.quantize(model.source, model.calibration, budget=limit, effort=options.effort)
    print(quantized.report)
    reached = metric_on(model.evaluation[0])(qk.Session(quantized).run)
    row = ("max_drop=0.02", f"{reached:.1%}", f"{quantized.report.int8_share:.0%}")
    table((f"{model.name}, with a budget of", title, "in int8"), [row])


if __name__ == "__main__":
    defaults = {"suites": ["accuracy", "speed"], "rounds": 5, "seconds": 0.15}
    harness.main(__doc__, dict.fromkeys(TASKS, ppocr), (accuracy, speed, budget), **defaults)
