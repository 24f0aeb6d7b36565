"""Reads a folder of pictures as batches, and checks the preprocessing options."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from quantkit.data import limits
from quantkit.data.listing import counted, list_files, report_skipped, some, with_suffix
from quantkit.data.pictures import LAYOUTS, RESIZE_RULES, SUFFIXES, Depth, Preprocessing
from quantkit.errors import DataError, OptionError, one_of

if TYPE_CHECKING:
    from quantkit.graph.loading import ModelSource
    from quantkit.graph.tensors import Dim, Signature

_BATCH_PIXELS = 8 * 224 * 224


@dataclass(frozen=True, repr=False)
class ImageFolder:
    """Pictures are read as the batches are asked for, in the order of `files`."""

    files: tuple[Path, ...]
    preprocessing: Preprocessing
    batch_size: int

    def __iter__(self) -> Iterator[NDArray[Any]]:
        for start in range(0, len(self.files), self.batch_size):
            files = self.files[start : start + self.batch_size]
            pictures = [self.preprocessing(file, self._depth) for file in files]
            yield np.array(pictures, self.preprocessing.dtype, order="C")

    @cached_property
    def _depth(self) -> Depth:
        return Depth(self.files)

    def __len__(self) -> int:
        return -(-len(self.files) // self.batch_size)

    def __repr__(self) -> str:
        return f"{counted(len(self.files), 'picture')}: {self.preprocessing}"


def image_folder(
    path: str | os.PathLike[str],
    *,
    model: ModelSource | None = None,
    size: int | tuple[int, int] | None = None,
    resize: str = "crop",
    mean: float | Sequence[float] = 0,
    std: float | Sequence[float] = 1,
    batch_size: int | None = None,
    bgr: bool = False,
    layout: str | None = None,
    crop_fraction: float = 1,
) -> ImageFolder:
    """The pictures under `path`, at any depth, as re-iterable batches of (pixels / 255 - mean) / std.

    `model` supplies what it states of size, layout ("nchw" or "nhwc"), channels, dtype and batch size.
    `resize` is "crop" (cover `size`, keep the centre), "stretch" or "letterbox" (fit inside, pad with grey).
    With "crop", `crop_fraction=0.875` gives ImageNet's usual resize to 256 and cut to 224.
    """
    from quantkit.graph.loading import load

    signature = None if model is None else load(model).signature
    preprocessing = preprocessing_for(
        signature,
        size=size,
        resize=resize,
        mean=mean,
        std=std,
        bgr=bgr,
        layout=layout,
        crop_fraction=crop_fraction,
    )
    if not isinstance(path, str | os.PathLike) or not os.path.isdir(path):  # noqa: PTH112 (never raises)
        raise DataError(f"{str(path)!r} is not a folder; give the folder that holds the pictures.")
    folder = Path(path)
    files = list_files(folder)
    pictures = with_suffix(files, folder, SUFFIXES)
    if not pictures:
        holds = f"only {some([file.name for file in files])}" if files else "no files"
        raise DataError(
            f"There are no pictures in {str(folder)!r}: it holds {holds}. Give JPEG, PNG or the like."
        )
    report_skipped(files, pictures, folder, "a picture")
    return batched(pictures, preprocessing, signature, batch_size)


def batched(
    files: Sequence[Path], preprocessing: Preprocessing, signature: Signature | None, size: int | None = None
) -> ImageFolder:
    if size is None:
        height, width = preprocessing.size
        fixed = _picture_input(signature)[0][0]
        size = fixed if isinstance(fixed, int) else min(64, max(1, _BATCH_PIXELS // (height * width)))
    if not isinstance(size, int | np.integer) or size < 1:
        raise OptionError(f"batch_size is {size!r}; use a whole number from 1.")
    return ImageFolder(tuple(files), preprocessing, size)


def preprocessing_for(
    signature: Signature | None,
    *,
    size: Any = None,
    resize: str = "crop",
    mean: Any = 0,
    std: Any = 1,
    bgr: bool = False,
    layout: str | None = None,
    crop_fraction: float = 1,
) -> Preprocessing:
    """Checks the options, and completes them from the model."""
    shape, dtype = _picture_input(signature)
    if layout is None:
        layout = "nhwc" if shape[3] in (1, 3) and shape[1] not in (1, 3) else "nchw"
    nchw = one_of("layout", layout.lower() if isinstance(layout, str) else layout, LAYOUTS) == "nchw"
    stated, sides = (shape[1], shape[2:]) if nchw else (shape[3], shape[1:3])
    channels = stated if isinstance(stated, int) else 3
    if channels not in (1, 3):
        raise DataError(
            f"The model takes {signature}, which as {layout.upper()} has {channels} channels; "
            "pictures have 1 or 3. Check the layout, or pass arrays."
        )
    one_of("resize", resize, RESIZE_RULES)
    if not isinstance(crop_fraction, Real) or not 0.01 <= crop_fraction <= 1:
        raise OptionError(f"crop_fraction is {crop_fraction!r}; use a number from 0.01 to 1.")
    means, stds = _per_channel("mean", mean, channels), _per_channel("std", std, channels)
    if min(stds) <= 0:
        raise OptionError(f"std is {std!r}; use numbers above 0.")
    if min(means) > 2 and min(stds) > 2:
        raise OptionError(f"mean and std apply to pixels / 255; divide {mean} and {std} by 255.")
    if dtype == "uint8" and (any(means) or set(stds) != {1}):
        raise OptionError(
            "The model takes raw uint8 pixels and normalises them itself; leave out mean and std."
        )
    fraction = float(crop_fraction) if resize == "crop" else 1.0
    return Preprocessing(
        _size(size, sides), resize, fraction, means, stds, bool(bgr), layout.lower(), channels, dtype
    )


def states_picture_size(signature: Signature) -> bool:
    shapes = [kind.shape for kind in signature.inputs.values()]
    return all(shape and all(isinstance(dim, int) for dim in shape[1:]) for shape in shapes)


def _picture_input(signature: Signature | None) -> tuple[tuple[Dim, ...], str]:
    if signature is None:
        return (None,) * 4, "float32"
    kinds = list(signature.inputs.values())
    dtype = np.dtype(kinds[0].dtype or object) if len(kinds) == 1 else np.dtype(object)
    if not (dtype.kind == "f" or dtype == np.uint8) or kinds[0].rank not in (4, None):
        raise DataError(
            f"Pictures fill one float or uint8 input of four axes, but the model takes {signature}; "
            "prepare arrays for it instead."
        )
    return kinds[0].shape or (None,) * 4, dtype.name


def _size(size: Any, stated: tuple[Dim, ...]) -> tuple[int, int]:
    described = "x".join(str(side) if isinstance(side, int) else "?" for side in stated)
    if size is None and "?" in described:
        raise DataError("No model states the size of the pictures; give size (--size on the command line).")
    sides = (
        stated if size is None else tuple(size) if isinstance(size, Sequence | np.ndarray) else (size, size)
    )
    if len(sides) != 2 or not all(
        isinstance(n, int | np.integer) and 0 < n <= limits.INPUT_SIDE for n in sides
    ):
        raise OptionError(
            f"size is {sides if size is None else size!r}; "
            f"use a number or (height, width), from 1 to {limits.INPUT_SIDE}."
        )
    height, width = (int(side or 0) for side in sides)
    if any(isinstance(fixed, int) and fixed != side for fixed, side in zip(stated, sides, strict=True)):
        raise DataError(
            f"size is {height}x{width}, but the model takes {described}; use that, or leave size out."
        )
    return height, width


def _per_channel(option: str, given: Any, channels: int) -> tuple[float, ...]:
    try:
        values = np.broadcast_to(np.asarray(given, np.float64).ravel(), channels)
        if np.isfinite(values).all():
            return tuple(values.tolist())
    except (TypeError, ValueError):
        pass
    choices = "one number" if channels == 1 else f"one number, or {channels}"
    raise OptionError(
        f"{option} is {given!r}; the pictures have {counted(channels, 'channel')}, so use {choices}."
    )
