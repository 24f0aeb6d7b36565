"""Quantizes three transformers, and measures how close each stays to float. The peers do DistilBERT too.

    python benchmarks/get_models.py MODELS distilbert minilm sst2-tokens --data DATA
    python benchmarks/encoders.py --models MODELS --data DATA

docs/transformers.md has the figures. speed.py times DistilBERT.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import quantkit as qk
from quantkit.graph.float_engine import onnxruntime
from quantkit.report.text import columns

os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1")

Array = NDArray[Any]
Feed = dict[str, Array]
Run = Callable[[Feed], Array]

VIT = "google/vit-base-patch16-224"
CALIBRATION_SENTENCES = 128


def sentences(options: argparse.Namespace) -> tuple[list[Feed], list[Feed], Array]:
    """SST-2's calibration batches, its evaluation batches, and the labels of those."""
    rows = json.loads((options.models / "sst2-tokens.json").read_text())
    calibration, evaluation = rows[:CALIBRATION_SENTENCES], rows[CALIBRATION_SENTENCES:]
    if options.split == "tuning":
        calibration, evaluation = calibration[::2], calibration[1::2]
    evaluation.sort(key=lambda row: len(row["input_ids"]))
    return list(padded(calibration)), list(padded(evaluation)), np.array([row["label"] for row in evaluation])


def padded(rows: list[dict[str, Any]], size: int = 8) -> Iterator[Feed]:
    for start in range(0, len(rows), size):
        tokens = [row["input_ids"] for row in rows[start : start + size]]
        ids = np.array([row + [0] * (max(map(len, tokens)) - len(row)) for row in tokens], np.int64)
        yield {"input_ids": ids, "attention_mask": (ids != 0).astype(np.int64)}


def cached(options: argparse.Namespace, name: str, make: Callable[[Path], object]) -> Path:
    if not (path := options.cache / name).exists():
        print(f"Making {path}", file=sys.stderr)
        make(path)
    return path


def ours(options: argparse.Namespace, name: str, source: Any, data: Any, mode: str) -> tuple[Run, Path]:
    def make(path: Path) -> None:
        model = qk.quantize(source, data, mode=mode, effort=options.effort)
        print(model.report, file=sys.stderr)
        model.save(path)

    path = cached(options, f"{name}.{mode}.{options.split}.onnx", make)
    session = qk.Session(path, fallback="error")
    return lambda feed: next(iter(session.run(feed).values())), path


def in_onnxruntime(path: Path) -> tuple[Run, Path]:
    session = onnxruntime().InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed)[0], path


def peers(options: argparse.Namespace, source: Path, data: list[Feed]) -> dict[str, tuple[Run, Path]]:
    import nncf
    import openvino as ov
    from onnxruntime import quantization

    def with_nncf(path: Path) -> None:
        transformer = nncf.ModelType.TRANSFORMER
        model = nncf.quantize(ov.Core().read_model(source), nncf.Dataset(data), model_type=transformer)
        ov.save_model(model, path, compress_to_fp16=False)

    def with_onnxruntime(path: Path) -> None:
        with tempfile.TemporaryDirectory() as folder:  # It writes a scratch file beside its input.
            (link := Path(folder, source.name)).write_bytes(source.read_bytes())
            quantization.quantize_dynamic(link, path, per_channel=True)

    xml = cached(options, f"{source.stem}.nncf.{options.split}.xml", with_nncf)
    compiled = ov.Core().compile_model(xml, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return {
        "NNCF, transformer mode": (lambda feed: compiled(feed)[0], xml.with_suffix(".bin")),
        "ONNX Runtime, dynamic": in_onnxruntime(cached(options, f"{source.stem}.ort.onnx", with_onnxruntime)),
    }


def closeness(expected: Array, logits: Array) -> tuple[str, str]:
    """Agreement with the float model, and the mean KL divergence from it."""
    p, q = (x - np.logaddexp.reduce(x, axis=1, keepdims=True, dtype=np.float64) for x in (expected, logits))
    return f"{np.mean(p.argmax(1) == q.argmax(1)):.1%}", f"{np.mean(np.sum(np.exp(p) * (p - q), axis=1)):.4f}"


def distilbert(options: argparse.Namespace) -> None:
    source, (calibration, evaluation, labels) = options.models / "distilbert.onnx", sentences(options)
    tools = {"float": in_onnxruntime(source)}
    tools |= {
        f"quantkit, {mode}": ours(options, "distilbert", source, calibration, mode) for mode in options.modes
    }
    tools |= peers(options, source, calibration) if options.peers else {}
    logits = {tool: np.concatenate([run(feed) for feed in evaluation]) for tool, (run, _) in tools.items()}
    rows = [
        (
            tool,
            f"{np.mean(y.argmax(1) == labels):.1%}",
            *closeness(logits["float"], y),
            ratio(tools[tool][1], source),
        )
        for tool, y in logits.items()
    ]
    show((f"DistilBERT, {len(labels)} sentences", "accuracy", "agreement", "KL", "size"), rows)


def minilm(options: argparse.Namespace) -> None:
    """It has DistilBERT's vocabulary, so the same tokens serve."""
    source = options.models / "minilm.onnx"
    calibration, evaluation = (
        [feed | {"token_type_ids": 0 * feed["input_ids"]} for feed in part] for part in sentences(options)[:2]
    )

    def embeddings(run: Run) -> Array:
        sums = np.concatenate([(run(feed) * feed["attention_mask"][..., None]).sum(1) for feed in evaluation])
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    expected, rows = embeddings(in_onnxruntime(source)[0]), []
    tools = {
        f"quantkit, {mode}": ours(options, "minilm", source, calibration, mode) for mode in options.modes
    }
    if options.peers and (published := options.models / "minilm.dynamic-int8.onnx").exists():
        tools["its publisher's int8, in ONNX Runtime"] = in_onnxruntime(published)
    for tool, (run, path) in tools.items():
        cosines = np.sum(embeddings(run) * expected, axis=1)
        rows.append((tool, f"{cosines.mean():.4f}", f"{cosines.min():.4f}", ratio(path, source)))
    show((f"MiniLM, {len(expected)} sentences", "mean cosine", "least cosine", "size"), rows)


def vit(options: argparse.Namespace) -> None:
    import torch
    from transformers import AutoModelForImageClassification

    def photos(part: str) -> Array:
        folder = qk.data.image_folder(options.data / "photos" / part, size=224, mean=0.5, std=0.5)
        return np.concatenate(list(folder))

    calibration = photos("calibration")
    if options.split == "tuning":
        calibration, evaluation = calibration[::2], calibration[1::2]
    else:
        evaluation = photos("evaluation")
    module = AutoModelForImageClassification.from_pretrained(VIT).eval()

    def save_float_logits(path: Path) -> None:
        with torch.no_grad():
            np.save(
                path, torch.cat([module(x).logits for x in torch.from_numpy(evaluation).split(4)]).numpy()
            )

    expected, rows = np.load(cached(options, f"vit.logits.{options.split}.npy", save_float_logits)), []
    float_bytes = sum(parameter.nbytes for parameter in module.parameters())
    for mode in options.modes:
        run, path = ours(options, "vit", module, calibration, mode)
        logits = np.concatenate([run({"pixel_values": x[None]}) for x in evaluation])
        rows.append(
            (f"quantkit, {mode}", *closeness(expected, logits), f"{path.stat().st_size / float_bytes:.3f}")
        )
    show((f"ViT-base, {len(expected)} photos", "agreement", "KL", "size"), rows)


def ratio(path: Path, source: Path) -> str:
    return f"{path.stat().st_size / source.stat().st_size:.3f}"


def show(headings: tuple[str, ...], rows: list[Any]) -> None:
    print(f"\n{columns(headings, rows, right=headings[1:])}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, models = parser.add_argument, {measure.__name__: measure for measure in (distilbert, minilm, vit)}
    add("--models", type=Path, default=os.environ.get("QUANTKIT_MODELS", "build/models"), help="float models")
    add(
        "--data",
        type=Path,
        default=os.environ.get("QUANTKIT_DATA"),
        help="holds photos/{calibration,evaluation}",
    )
    add(
        "--cache",
        type=Path,
        default="build/encoders",
        help="keeps quantized files; delete one to make it again",
    )
    add("--only", nargs="+", choices=models, default=list(models))
    add("--modes", nargs="+", choices=("static", "dynamic"), default=["static", "dynamic"])
    add(
        "--split",
        choices=("evaluation", "tuning"),
        default="evaluation",
        help="tuning halves the calibration data",
    )
    add("--effort", choices=("fast", "normal"), default="normal")
    add("--peers", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    needed = [f"{name}.onnx" for name in options.only if name != "vit"]
    needed += ["sst2-tokens.json"] if needed else []
    if missing := [name for name in needed if not (options.models / name).exists()]:
        parser.error(f"{options.models} lacks {', '.join(missing)}; fetch them with benchmarks/get_models.py")
    if "vit" in options.only and options.data is None:
        parser.error("ViT needs photos; give their folder with --data or QUANTKIT_DATA")
    options.cache.mkdir(parents=True, exist_ok=True)
    for name in options.only:
        models[name](options)


if __name__ == "__main__":
    main()
