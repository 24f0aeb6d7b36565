"""Arguments and flags that several commands share."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from quantkit.cli.terminal import note
from quantkit.errors import OptionError

if TYPE_CHECKING:
    from quantkit.data.paths import FileData
    from quantkit.graph.model import Graph

Format = StrEnum("Format", ["table", "json"])

DATA_HELP = "A folder of pictures, an .npy or .npz file, or a folder of those."

ModelArgument = Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX file.", readable=False)]
DataOption = Annotated[Path, typer.Option("--data", help=DATA_HELP, readable=False)]
FormatOption = Annotated[Format, typer.Option("--format", help="What goes to stdout.")]
BackendOption = Annotated[
    str, typer.Option(metavar="NAME", help="auto, or one from `quantkit capability-report`.")
]
ThreadsOption = Annotated[int | None, typer.Option(min=1, metavar="N", help="Default: every core available.")]

_PRESETS = {
    "imagenet": {
        "resize": "crop",
        "crop_fraction": 0.875,
        "mean": (0.485, 0.456, 0.406),
        "std": (0.229, 0.224, 0.225),
    }
}
_PRESET_SIZE = 224

Preset = StrEnum("Preset", ["imagenet"])


def _flag(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=f"Pictures: {text}")


@dataclass(frozen=True)
class PictureFlags:
    """They mirror `image_folder`. None is a flag that was not given."""

    preset: Annotated[Preset | None, _flag("imagenet", "that data set's usual crop, mean and std.")] = None
    size: Annotated[str | None, _flag("N|HxW", "their size. Default: the model's.")] = None
    resize: Annotated[str | None, _flag("RULE", "crop (the default), stretch or letterbox.")] = None
    crop_fraction: Annotated[float | None, _flag("F", "the central part that crop keeps.")] = None
    mean: Annotated[str | None, _flag("M|R,G,B", "subtracted from pixels / 255.")] = None
    std: Annotated[str | None, _flag("S|R,G,B", "what they are then divided by.")] = None
    bgr: Annotated[bool | None, typer.Option("--bgr/--rgb", help="Pictures: the order of channels.")] = None
    layout: Annotated[str | None, _flag("nchw|nhwc", "the order of axes. Default: the model's.")] = None
    batch_size: Annotated[int | None, _flag("N", "how many go into a batch.")] = None

    def open(self, path: Path, graph: Graph) -> FileData:
        """Flags win over the preset, and that over the preprocessing that the model was calibrated with."""
        from quantkit.data.folder import ImageFolder, states_picture_size
        from quantkit.data.paths import open_data

        given = {name: value for name, value in asdict(self).items() if value is not None}
        options = _recorded_preprocessing(graph)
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
            flags = ", ".join(f"--{name.replace('_', '-')}" for name in given)
            raise OptionError(f"Arrays are used as they are, so leave out what is for pictures: {flags}.")
        note(f"Reading {data}")
        raw = not isinstance(data, ImageFolder) or data.preprocessing.dtype == "uint8"
        if not raw and not {"mean", "std"} & set(options):
            note(
                "If the model was trained on normalised pixels, give --preset imagenet, or --mean and --std."
            )
        return data


def _recorded_preprocessing(graph: Graph) -> dict[str, Any]:
    from quantkit.graph.metadata import read_metadata

    recorded = read_metadata(graph).get("preprocessing")
    fields = recorded.items() if isinstance(recorded, dict) else ()
    return {name: value for name, value in fields if name in PictureFlags.__annotations__}


def with_picture_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of `PictureFlags` in place of the command's `pictures` parameter."""
    own = dict(inspect.signature(command, eval_str=True).parameters)
    del own["pictures"]
    flags = inspect.signature(PictureFlags, eval_str=True).parameters
    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own.values(), *flags.values())]

    @functools.wraps(command)
    def expanded(**values: Any) -> None:
        pictures = PictureFlags(**{name: values.pop(name) for name in flags})
        command(pictures=pictures, **values)

    vars(expanded)["__signature__"] = inspect.Signature(parameters)
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded


def numbers(flag: str, text: str, kind: type[int] | type[float]) -> tuple[Any, ...]:
    try:
        return tuple(map(kind, re.split(r"\s*[,x\s]\s*", text.strip())))
    except ValueError:
        example = "224 or 48x320" if kind is int else "0.5 or 0.485,0.456,0.406"
        raise OptionError(f"{flag} is {text!r}; write it like {example}.") from None
