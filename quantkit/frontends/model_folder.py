"""Opens a model that is given by name: an ONNX file, a Hugging Face folder, or hf:OWNER/NAME."""

from __future__ import annotations

import os
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from quantkit.data import hub
from quantkit.data.listing import some
from quantkit.data.text_tokenizer import VOCABULARIES
from quantkit.errors import ModelError
from quantkit.graph.decoder import Decoder, limit_context
from quantkit.graph.loading import load
from quantkit.graph.model import Graph
from quantkit.progress import Progress, silent

_ONNX_FILES = ("model.onnx", "onnx/model.onnx")


@dataclass(frozen=True)
class OpenedModel:
    """`folder` has the model's tokenizer and preprocessing. A plain ONNX file has none."""

    source: Path | Graph
    folder: Path | None = None


def open_model(path: Path, progress: Progress = silent, *, with_cache: bool = False) -> OpenedModel:
    """A folder's own ONNX file is preferred, which needs neither PyTorch nor an export.

    `with_cache` asks for the key-value cache of a causal language model, and for its context length.
    """
    name = str(path)
    if name.startswith(hub.PREFIX):
        path = hub.download(name, ["*.json", *VOCABULARIES, *(f"{file}*" for file in _ONNX_FILES)])
        if not _onnx_file(path):
            path = hub.download(name, ["*.json", "model.safetensors", "model-*.safetensors"])
    elif not os.path.isdir(path):  # noqa: PTH112 (never raises)
        return OpenedModel(path)
    if file := _onnx_file(path) or _only_onnx_file(path):
        return OpenedModel(_with_context_length(file, path) if with_cache else file, path)
    if not (path / "config.json").is_file():
        files = sorted(file.name for file in path.glob("*.onnx"))
        raise ModelError(
            f"{name!r} is not a file, nor a Hugging Face folder (it has no config.json); "
            f"give an .onnx file{f', such as {some(files)}' if files else ''}."
        )
    if not (find_spec("transformers") and find_spec("torch")):
        raise ModelError(f'{name!r} has no ONNX file; to export one, run pip install ".[hub]".')
    progress("Exporting to ONNX", 0, None)
    from quantkit.frontends.transformers_export import export_folder

    return OpenedModel(export_folder(path, picture_options(path).get("size"), with_cache), path)


def _with_context_length(file: Path, folder: Path) -> Graph:
    graph, config = load(file, mapped=True), hub.read_config(folder / "config.json")
    if Decoder.of(graph):
        limit_context(graph, config.get("max_position_embeddings", config.get("n_positions")))
    return graph


def picture_options(folder: Path) -> dict[str, Any]:
    """What preprocessor_config.json states, as arguments of `image_folder`."""
    path = folder / "preprocessor_config.json"
    config, options = hub.read_config(path), dict[str, Any]()
    if "size" not in config:
        return options
    if config.get("do_normalize", True) and "image_mean" in config and "image_std" in config:
        options |= {"mean": config["image_mean"], "std": config["image_std"]}
    try:
        size, crop = _sides(config["size"]), config.get("do_center_crop") and config.get("crop_size")
        if crop:
            return options | {"size": _sides(crop), "crop_fraction": min(1, min(_sides(crop)) / min(size))}
        if "crop_pct" in config:  # ConvNeXt's processor, which ResNets use too, crops only below this size.
            cropped = {"crop_fraction": config["crop_pct"]} if size[0] < 384 else {"resize": "stretch"}
            return options | {"size": size} | cropped
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        return options  # The flags must then give the size.
    keeps_proportions = isinstance(config["size"], dict) and "shortest_edge" in config["size"]
    return options | {"size": size, "resize": "crop" if keeps_proportions else "stretch"}


def _sides(size: Any) -> tuple[int, int]:
    side = size.get("shortest_edge") if isinstance(size, dict) else size
    return (int(side), int(side)) if side else (int(size["height"]), int(size["width"]))


def _onnx_file(folder: Path) -> Path | None:
    return next((folder / file for file in _ONNX_FILES if (folder / file).is_file()), None)


def _only_onnx_file(folder: Path) -> Path | None:
    """Beside PyTorch weights, a file of another name may well be an earlier result."""
    files = list(folder.glob("*.onnx"))
    has_weights = any(folder.glob("*.safetensors")) or any(folder.glob("*.bin"))
    return files[0] if len(files) == 1 and (folder / "config.json").is_file() and not has_weights else None
