"""Measures weight-only language models: size, KL, top-1 and time to quantize. See docs/weight-only.md."""

from __future__ import annotations

import argparse
import inspect
import pickle
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import harness
import numpy as np
import peers
from harness import Cost, Job, Options, table
from tokenizers import Tokenizer

from quantkit import Session
from quantkit.frontends.model_folder import open_model
from quantkit.graph.decoder import LOGITS, TOKENS, Decoder
from quantkit.graph.float_engine import FloatEngine
from quantkit.graph.loading import load
from quantkit.graph.saving import save

HUB = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "gpt2": "openai-community/gpt2",
}
RECIPES: dict[str, dict[str, Any]] = {
    "int4": {"weights": "int4"},
    "int4-no-data": {"weights": "int4", "data": None},
    "int4-fast": {"weights": "int4", "data": None, "effort": "fast"},
    "int8": {"weights": "int8"},
}
WINDOW = 512


class LanguageModel:
    def __init__(self, name: str, options: Options) -> None:
        self.name, self._options, self.source = name, options, options.models / f"{name}.onnx"
        self._tokenizer = Tokenizer.from_pretrained(HUB[name])
        if not self.source.exists():
            options.models.mkdir(parents=True, exist_ok=True)
            save(load(open_model(Path(f"hf:{HUB[name]}"), with_cache=True).source), self.source)

    def _windows(self, text: str, count: int) -> Any:
        ids = np.array(self._tokenizer.encode(text).ids)
        starts = np.linspace(0, len(ids) - WINDOW, min(count, self._options.samples or count)).astype(int)
        return np.stack([ids[start : start + WINDOW] for start in starts])

    def _wiki(self, part: str, count: int) -> Any:
        return self._windows((self._options.data / "text" / f"wiki-{part}.txt").read_text("utf-8"), count)

    @cached_property
    def texts(self) -> dict[str, Any]:
        """The first is of the calibration text's kind. The others come with Python."""
        manual, code = "".join(topics.values()), inspect.getsource(argparse)
        return {
            "wiki": self._wiki("evaluation", 8),
            "manual": self._windows(manual, 4),
            "code": self._windows(code, 4),
        }

    def quantized(self, recipe: str) -> tuple[Path, Cost]:
        path = self._options.cache / f"{self.name}.{recipe}.onnx"
        record = path.with_suffix(".cost")
        if not (self._options.reuse and record.exists()):
            given = {"source": self.source, "data": {TOKENS: self._wiki("calibration", 32)}, "output": path}
            given |= {"mode": "weight_only", "effort": self._options.effort}
            record.write_bytes(pickle.dumps(Job(peers.quantkit_int8, given | RECIPES[recipe]).cost()))
        return path, pickle.loads(record.read_bytes())


def log_probabilities(run: Callable[[Any], Any], feed: Any) -> Any:
    (logits,) = run(feed)[LOGITS]
    logits -= logits.max(axis=-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))


def accuracy(model: LanguageModel, options: Options) -> None:
    """KL from the float model over the whole vocabulary, and top-1 agreement, at every position."""
    runs, costs = {}, {}
    for recipe in options.recipes:
        path, cost = model.quantized(recipe)
        runs[recipe] = Session(path, backend="native").run
        costs[recipe] = f"{path.stat().st_size / 1e6:.1f}", *cost.cells()
        if options.float_activations:  # As the file defines it, where our kernels quantize each input.
            runs[f"{recipe}, float activations"] = FloatEngine(load(path), [LOGITS]).by_name
    graph = load(model.source)
    decoder, exact = Decoder.of(graph), FloatEngine(graph, [LOGITS], optimize=False).by_name
    sums = {label: {text: np.zeros(2) for text in model.texts} for label in runs}
    for text, windows in model.texts.items():
        for feed in map(decoder.first_run, windows[:, None]):
            expected = log_probabilities(exact, feed)
            for label, run in runs.items():
                actual = log_probabilities(run, feed)
                kl, same = (
                    np.vecdot(np.exp(expected), expected - actual),
                    actual.argmax(1) == expected.argmax(1),
                )
                sums[label][text] += np.array([kl.mean(), same.mean()]) / len(windows)
    headings = (model.name, "MB", "time", "peak memory", *(f"{text}: KL, top-1" for text in model.texts))
    rows = (
        (label, *costs.get(label, [""] * 3), *(f"{kl:.4f}, {same:.1%}" for kl, same in by_text.values()))
        for label, by_text in sums.items()
    )
    table(headings, rows)


def more_options(add: Callable[..., Any]) -> None:
    add("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    add("--float-activations", action="store_true", help="also run each file without quantizing inputs")


if __name__ == "__main__":
    harness.main(__doc__, dict.fromkeys(HUB, LanguageModel), [accuracy], more_options)
