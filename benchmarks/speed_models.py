"""The models of speed.py: their inputs, and each tool's int8 file of them."""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from speed_race import WORKER, Feeds

import quantkit as qk
from quantkit.data import demo

SAMPLES = 32
"""For calibration. Speed does not depend on how good the ranges are."""
TOKENS = 128

_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_PHOTOS = {"resnet18": _IMAGENET, "resnet50": _IMAGENET, "lite0": {"mean": 127 / 255, "std": 128 / 255}}
TITLES = {
    "resnet18": "ResNet-18",
    "resnet50": "ResNet-50",
    "lite0": "EfficientNet-Lite0",
    "distilbert": "DistilBERT",
}


@dataclass(frozen=True)
class Model:
    """Quantized files are made once, and then found in the `cache` folder."""

    name: str
    source: Path
    read_samples: Callable[[], list[Any]]
    cache: Path
    transformer: bool = False

    @cached_property
    def samples(self) -> Feeds:
        names = [value.name for value in onnx.load(self.source).graph.input]
        return dict(zip(names, self.read_samples(), strict=True))

    def feeds(self, batch: int, side: int | None = None) -> Feeds:
        """Samples are repeated to fill the batch, and pictures to fill a square of this side."""

        def tiled(x: Any) -> Any:
            for axis, size in {2: side, 3: side, 0: batch}.items():
                x = np.take(x[:batch], range(size), axis, mode="wrap") if size else x
            return x

        return {name: tiled(x) for name, x in self.samples.items()}

    def quantized(self, tool: str) -> Path:
        target = self.cache / f"{self.name}.{tool}.{'xml' if tool == 'nncf' else 'onnx'}"
        if not target.exists():
            print(f"Quantizing {self.name} with {tool}", file=sys.stderr)
            np.savez(samples := self.cache / f"{self.name}.npz", **self.samples)
            arguments = [self.source, samples, target, "transformer" if self.transformer else "cnn"]
            command = [sys.executable, WORKER, f"quantize_with_{tool}", *arguments]
            subprocess.run(command, check=True, stdout=sys.stderr)
        return target

    def of_any_size(self) -> Path:
        """quantkit's file, with the height and width of its input set free."""
        model = onnx.load(self.quantized("quantkit"))
        for dimension, name in zip(model.graph.input[0].type.tensor_type.shape.dim[2:], "hw", strict=True):
            dimension.dim_param = name
        del model.graph.value_info[:]
        onnx.save(model, target := self.cache / f"{self.name}.any-size.onnx")
        return target

    def operations(self) -> int:
        """Two for each multiplication in the convs and matrix products of one sample, padding included."""
        timings = qk.Session(self.quantized("quantkit"), backend="native")._profile(self.feeds(1))
        return sum(operations for _, _, operations in timings)


def pretrained(name: str, models: Path, data: Path, cache: Path) -> Model:
    """Fetches the model if the `models` folder lacks it."""
    text = name not in _PHOTOS
    files = [f"{name}.onnx", *["sst2-tokens.json"] * text]
    if not all((models / file).exists() for file in files):
        script = Path(__file__).with_name("get_models.py")
        subprocess.run([sys.executable, script, models, *files, "--data", data], check=True)
    read = partial(_sentences, models / files[-1]) if text else partial(_photos, data, _PHOTOS[name])
    return Model(name, models / files[0], read, cache, transformer=text)


def small(cache: Path) -> list[Model]:
    """A model with almost no work in it, which shows what a call costs, and that of `quantkit demo`."""
    tiny = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]> tiny (float[n, 3, 8, 8] x) => (float[n, 4, 8, 8] y)
        <float[4, 3, 1, 1] w = {1, 2, 3, -1, 0, 2, 3, 1, -2, 2, 2, 1}> { y = Conv(x, w) }""")
    onnx.save(tiny, cache / "tiny.onnx")
    noise = np.random.default_rng(0).normal(size=(SAMPLES, 3, 8, 8)).astype(np.float32)
    return [
        Model("tiny", cache / "tiny.onnx", lambda: [noise], cache),
        Model("demo", demo.MODEL, lambda: [demo.load().calibration[:SAMPLES]], cache),
    ]


def _photos(data: Path, preprocessing: dict[str, Any]) -> list[Any]:
    folder = data / "photos" / "calibration"
    batches = qk.data.image_folder(
        folder if folder.is_dir() else data, size=224, batch_size=SAMPLES, **preprocessing
    )
    return [next(iter(batches))]


def _sentences(path: Path) -> list[Any]:
    """Sentences end to end, cut into rows of equal length."""
    tokens = [token for sample in json.loads(path.read_text()) for token in sample["input_ids"]]
    ids = np.resize(np.array(tokens, np.int64), (SAMPLES, TOKENS))
    return [ids, np.ones_like(ids)]
