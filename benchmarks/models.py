"""The models, with their data and the int8 file from each tool. get_models.py fetches the float files."""

from __future__ import annotations

import json
import re
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import peers
from harness import Cost, Job, Options
from peers import FLOAT, TOOLS, Data, Feeds, Run, as_batches

import quantkit as qk
from quantkit.data import demo

TOKENS = 128
"""In a row of text that is timed."""

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225), "crop_fraction": 0.875}
_LITE = {"mean": 127 / 255, "std": 128 / 255, "crop_fraction": 0.875}
_LAST_EDIT = max(file.stat().st_mtime for file in Path(qk.__file__).parent.rglob("*.py"))


@dataclass(frozen=True)
class Model:
    """`read` gives the samples of "calibration" or "evaluation", with their labels if they have any."""

    name: str
    source: Any
    read: Callable[[str], tuple[Data, Any]]
    options: Options

    @cached_property
    def calibration(self) -> Data:
        return self.read("calibration")[0]

    @cached_property
    def evaluation(self) -> tuple[list[Feeds], Any]:
        data, labels = self.read("evaluation")
        return as_batches(data), labels

    @property
    def reads_text(self) -> bool:
        return "input_ids" in as_batches(self.calibration)[0]

    def feeds(self, batch: int = 1, side: int | None = None) -> Feeds:
        """An input to time. Samples are repeated to fill the batch, and pictures a square of this side."""
        batches = as_batches(self.calibration)
        if self.reads_text:
            tokens = np.concatenate([each["input_ids"][each["attention_mask"] > 0] for each in batches])
            ids = np.resize(tokens, (batch, TOKENS))
            return {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        (name,) = batches[0]
        x = np.concatenate([each[name] for each in batches[:batch]])
        for axis, size in {2: side, 3: side, 0: batch}.items():
            x = np.take(x, range(size), axis, mode="wrap") if size else x
        return {name: x}

    def _path(self, tool: str) -> Path:
        suffix = "xml" if TOOLS[tool][0] is peers.nncf_int8 else "onnx"
        return self.options.cache / f"{self.name}.{re.sub('[, ]+', '-', tool.lower())}.{suffix}"

    def quantize(self, tool: str) -> Cost:
        print(f"Making {self._path(tool)}", file=sys.stderr)
        quantizer, options, _ = TOOLS[tool]
        effort = {"effort": self.options.effort} if quantizer is peers.quantkit_int8 else {}
        files = {"source": self.source, "data": self.calibration, "output": self._path(tool)}
        return Job(quantizer, files | effort | options).cost()

    def file(self, tool: str) -> Path:
        """From the cache, unless it is quantkit's and older than quantkit's source."""
        if tool == FLOAT:
            return self.source
        path, ours = self._path(tool), TOOLS[tool][0] is peers.quantkit_int8
        if not path.exists() or (ours and not self.options.reuse and path.stat().st_mtime < _LAST_EDIT):
            self.quantize(tool)
        return path

    def size(self, tool: str) -> int:
        path = self.file(tool)
        return (path.with_suffix(".bin") if path.suffix == ".xml" else path).stat().st_size

    def job(self, tool: str, feeds: Feeds, threads: int = 1, runtime: Any = None, **options: Any) -> Job:
        """The tool's file, by default in the runtime that it was made for."""
        runtime = runtime or _runtime(tool)
        if runtime is peers.openvino:
            options["shapes"] = {name: x.shape for name, x in feeds.items()}
        return Job(runtime, {"path": self.file(tool), "threads": threads} | options, feeds)

    def runner(self, tool: str, fallback: str = "error") -> Run:
        """The tool's file, in the runtime that it was made for."""
        runtime = _runtime(tool)
        return runtime(self.file(tool), **({"fallback": fallback} if runtime is peers.quantkit else {}))

    def outputs(self, tool: str, fallback: str = "error") -> Iterator[Any]:
        """The first output for each evaluation batch."""
        return first_outputs(self.runner(tool, fallback), self.evaluation[0])


def _runtime(tool: str) -> Callable[..., Run]:
    return peers.onnxruntime if tool == FLOAT else TOOLS[tool][2]


def first_outputs(run: Run, batches: Iterable[Feeds]) -> Iterator[Any]:
    return (np.array(peers.first_output(run(feeds))) for feeds in batches)


def divergence(expected: Any, logits: Any) -> float:
    """The mean KL divergence of the softmax from the float model's."""
    p, q = (x - np.logaddexp.reduce(x, axis=1, keepdims=True, dtype=np.float64) for x in (expected, logits))
    return float(np.mean(np.sum(np.exp(p) * (p - q), axis=1)))


def scores(expected: Any, logits: Any, labels: Any) -> tuple[str, str, str]:
    """Top-1, agreement with the float model, and KL."""
    top1, agreement = (f"{np.mean(logits.argmax(1) == other):.1%}" for other in (labels, expected.argmax(1)))
    return top1, agreement, f"{divergence(expected, logits):.4f}"


def fetched(file: str, options: Options) -> Path:
    if not (path := options.models / file).exists():
        data = ["--data", options.data] if options.data else []
        script = Path(__file__).with_name("get_models.py")
        subprocess.run([sys.executable, script, options.models, file, *data], check=True)
    return path


def _split(calibration: Any, evaluation: Any, part: str, options: Options) -> Any:
    if options.split == "tuning":
        calibration, evaluation = calibration[::2], calibration[1::2]
    return (calibration if part == "calibration" else evaluation)[: options.samples]


def photos(name: str, preprocessing: dict[str, Any], options: Options, part: str) -> tuple[Data, Any]:
    """A photo's name starts with its class. A plain folder of photos serves to calibrate."""
    if options.data is None:
        sys.exit("Give the folder that holds photos/{calibration,evaluation} with --data or QUANTKIT_DATA.")
    folder = options.data / "photos" / ("calibration" if options.split == "tuning" else part)
    folder = options.data if part == "calibration" and not folder.is_dir() else folder
    pictures = qk.data.image_folder(folder, size=224, batch_size=1, **preprocessing)
    rows = range(len(pictures))
    rows = _split(rows, rows, part, options)
    batches = [{name: x} for row, x in zip(range(rows[-1] + 1), pictures, strict=False) if row in rows]
    return batches, [int(pictures.files[row].name[:3]) for row in rows] if part == "evaluation" else None


def sst2(file: str, part: str, options: Options) -> list[Any]:
    """The first 128 sentences calibrate."""
    rows = json.loads(fetched(file, options).read_text())
    return _split(rows[:128], rows[128:], part, options)


def padded(rows: list[Any], token_types: bool) -> Feeds:
    tokens = [row["input_ids"] for row in rows]
    ids = np.array([row + [0] * (max(map(len, tokens)) - len(row)) for row in tokens], np.int64)
    types = {"token_type_ids": 0 * ids} if token_types else {}
    return {"input_ids": ids, "attention_mask": (ids != 0).astype(np.int64)} | types


def _sentences(options: Options, token_types: bool, part: str) -> tuple[Data, Any]:
    rows = sst2("sst2-tokens.json", part, options)
    if part == "evaluation":
        rows.sort(key=lambda row: len(row["input_ids"]))
    batches = [padded(rows[start : start + 8], token_types) for start in range(0, len(rows), 8)]
    return batches, [row["label"] for row in rows]


def classifier(name: str, options: Options) -> Model:
    read = partial(photos, "input", _LITE if name == "lite0" else IMAGENET, options)
    return Model(name, fetched(f"{name}.onnx", options), read, options)


def encoder(name: str, options: Options) -> Model:
    """MiniLM has DistilBERT's vocabulary, so the same tokens serve."""
    return Model(
        name, fetched(f"{name}.onnx", options), partial(_sentences, options, name == "minilm"), options
    )


def small(name: str, options: Options) -> Model:
    """That of `quantkit demo`, or a tiny one with almost no work in it, which shows what a call costs."""
    import onnx

    if name == "demo":
        feeds = {onnx.load(demo.MODEL).graph.input[0].name: demo.load().calibration[:32]}
        return Model(name, demo.MODEL, lambda _: (feeds, None), options)
    tiny = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]> tiny (float[n, 3, 8, 8] x) => (float[n, 4, 8, 8] y)
        <float[4, 3, 1, 1] w = {1, 2, 3, -1, 0, 2, 3, 1, -2, 2, 2, 1}> { y = Conv(x, w) }""")
    onnx.save(tiny, path := options.cache / "tiny.onnx")
    noise = np.random.default_rng(0).normal(size=(32, 3, 8, 8)).astype(np.float32)
    return Model(name, path, lambda _: ({"x": noise}, None), options)


CLASSIFIERS = dict.fromkeys(("resnet18", "resnet50", "lite0"), classifier)
TIMED = CLASSIFIERS | {"distilbert": encoder}
