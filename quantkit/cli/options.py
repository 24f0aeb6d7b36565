"""Arguments and flags that several commands share."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from quantkit.cli.terminal import note
from quantkit.errors import OptionError

if TYPE_CHECKING:
    from quantkit.data.paths import FileData
    from quantkit.frontends.model_folder import OpenedModel
    from quantkit.graph.model import Graph

Format = StrEnum("Format", ["table", "json"])

DATA_HELP = "Pictures or .npy/.npz arrays (a file or a folder), or a text file."
MODEL_HELP = "An ONNX file, a Hugging Face model folder, or hf:OWNER/NAME."

ModelArgument = Annotated[Path, typer.Argument(metavar="MODEL", help=MODEL_HELP, readable=False)]
DataOption = Annotated[Path, typer.Option("--data", help=DATA_HELP, readable=False)]
FormatOption = Annotated[Format, typer.Option("--format", help="The format of the printed result.")]
BackendOption = Annotated[
    str,
    typer.Option(
        metavar="NAME", help="auto (the best CPU kernels), native, onednn, cuda, reference or a plug-in."
    ),
]
ThreadsOption = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Threads for one run. Default: the physical cores.")
]

_PRESETS = {
    "imagenet": {
        "resize": "crop",
        "crop_fraction": 0.875,
        "mean": (0.485, 0.456, 0.406),
        "std": (0.229, 0.224, 0.225),
    }
}
_PRESET_SIZE = 224
_TEXT_FLAGS = {"tokenizer", "column", "max_length"}

Preset = StrEnum("Preset", ["imagenet"])


def opened(model: Path, *, with_cache: bool = False) -> OpenedModel:
    from quantkit.frontends.model_folder import open_model

    return open_model(model, lambda stage, *_: note(f"{stage} ..."), with_cache=with_cache)


def _flag(metavar: str, text: str, of: str = "Pictures") -> Any:
    return typer.Option(metavar=metavar, help=f"{of}: {text}")


@dataclass(frozen=True)
class DataFlags:
    """They mirror `image_folder` and `text_file`. None is a flag that was not given."""

    preset: Annotated[Preset | None, _flag("imagenet", "ImageNet's usual crop, mean and std.")] = None
    size: Annotated[str | None, _flag("N|HxW", "their size. Default: the model's.")] = None
    resize: Annotated[str | None, _flag("RULE", "crop (the default), stretch or letterbox.")] = None
    crop_fraction: Annotated[float | None, _flag("F", "the fraction that the centre crop keeps.")] = None
    mean: Annotated[str | None, _flag("M|R,G,B", "subtracted from pixels / 255.")] = None
    std: Annotated[str | None, _flag("S|R,G,B", "the divisor, after subtracting the mean.")] = None
    bgr: Annotated[bool | None, typer.Option("--bgr/--rgb", help="Pictures: the order of channels.")] = None
    layout: Annotated[str | None, _flag("nchw|nhwc", "the order of axes. Default: the model's.")] = None
    batch_size: Annotated[int | None, _flag("N", "samples per batch.", "Pictures and text")] = None
    tokenizer: Annotated[
        str | None, _flag("T", "a tokenizer.json, its folder, or a hub name. Default: the model's.", "Text")
    ] = None
    column: Annotated[str | None, _flag("NAME", "its column in a .csv, .tsv or .jsonl.", "Text")] = None
    max_length: Annotated[
        int | None, _flag("N", "truncate to N tokens. Default: the tokenizer's limit.", "Text")
    ] = None

    def open(self, path: Path, graph: Graph, folder: Path | None) -> FileData:
        """`folder` is the model's Hugging Face folder, which supplies defaults."""
        from quantkit.data.text_samples import SUFFIXES

        given = {name: value for name, value in asdict(self).items() if value is not None}
        if path.suffix.lower() in SUFFIXES or _TEXT_FLAGS & set(given):
            return self._open_text(path, given, folder)
        return self._open_pictures_or_arrays(path, given, graph, folder)

    def _open_text(self, path: Path, given: dict[str, Any], folder: Path | None) -> FileData:
        from quantkit.data.text import text_file

        if others := [name for name in given if name not in (*_TEXT_FLAGS, "batch_size")]:
            raise OptionError(
                f"{str(path)!r} is read as text; leave out the picture flags: {_flags(others)}."
            )
        if not (self.tokenizer or folder):
            raise OptionError(
                f"To read {str(path)!r} as text, give the model's tokenizer with --tokenizer: "
                "a tokenizer.json, its folder, or a name on the Hugging Face hub. "
                "If it holds numbers, save them with np.save."
            )
        given.setdefault("tokenizer", folder)
        data = text_file(path, **given)
        note(f"Reading {data}")
        return data

    def _open_pictures_or_arrays(
        self, path: Path, given: dict[str, Any], graph: Graph, folder: Path | None
    ) -> FileData:
        """In rising priority: the model's folder, what it was calibrated with, the preset, the flags."""
        from quantkit.data.folder import ImageFolder, states_picture_size
        from quantkit.data.paths import open_data
        from quantkit.frontends.model_folder import picture_options

        options = (picture_options(folder) if folder else {}) | _recorded_preprocessing(graph)
        if self.preset:
            options |= _PRESETS[self.preset]
            if not states_picture_size(graph.signature):
                options.setdefault("size", _PRESET_SIZE)
        for name, value in given.items():
            if name in ("size", "mean", "std"):
                values = numbers(f"--{name}", value, int if name == "size" else float)
                value = values[0] if len(values) == 1 else values
            options[name] = value
        options.pop("preset", None)
        data = open_data(path, graph.signature, options)
        if given and not isinstance(data, ImageFolder):
            raise OptionError(
                f"Arrays are used as they are, so leave out the picture flags: {_flags(given)}."
            )
        note(f"Reading {data}")
        raw = not isinstance(data, ImageFolder) or data.preprocessing.dtype == "uint8"
        if not raw and not {"mean", "std"} & set(options):
            note(
                "If the model was trained on normalised pixels, give --preset imagenet, or --mean and --std."
            )
        return data


def _flags(names: Iterable[str]) -> str:
    return ", ".join(f"--{name.replace('_', '-')}" for name in names)


def _recorded_preprocessing(graph: Graph) -> dict[str, Any]:
    from quantkit.graph.metadata import read_metadata

    recorded = read_metadata(graph).get("preprocessing")
    fields = recorded.items() if isinstance(recorded, dict) else ()
    return {name: value for name, value in fields if name in DataFlags.__annotations__.keys() - _TEXT_FLAGS}


def with_data_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of `DataFlags` in place of the command's `flags` parameter."""
    own = dict(inspect.signature(command, eval_str=True).parameters)
    del own["flags"]
    flags = inspect.signature(DataFlags, eval_str=True).parameters
    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own.values(), *flags.values())]

    @functools.wraps(command)
    def expanded(**values: Any) -> None:
        given = DataFlags(**{name: values.pop(name) for name in flags})
        command(flags=given, **values)

    vars(expanded)["__signature__"] = inspect.Signature(parameters)
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded


def numbers(flag: str, text: str, kind: type[int] | type[float]) -> tuple[Any, ...]:
    try:
        return tuple(map(kind, re.split(r"\s*[,x\s]\s*", text.strip())))
    except ValueError:
        example = "224 or 48x320" if kind is int else "0.5 or 0.485,0.456,0.406"
        raise OptionError(f"{flag} is {text!r}; write it like {example}.") from None
