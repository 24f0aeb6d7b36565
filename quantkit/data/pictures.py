"""Decodes, resizes and normalises one picture."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from quantkit.data import limits
from quantkit.data.listing import unreadable
from quantkit.errors import DataError, warn_of_data

SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm"}
    | {".tif", ".tiff", ".webp"}
)
RESIZE_RULES = ("crop", "stretch", "letterbox")
LAYOUTS = ("nchw", "nhwc")

# Pillow goes by content, and some of its other formats start outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_LETTERBOX_GREY = 114  # What the YOLO family is trained with.
_DEPTHS = (8, 10, 12, 14, 16)
_PROBED_PICTURES = 64


@dataclass(frozen=True)
class Preprocessing:
    """`mean` and `std` are in the order of the model's channels, so after the swap to BGR."""

    size: tuple[int, int]
    resize: str
    crop_fraction: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    bgr: bool
    layout: str
    channels: int
    dtype: str

    def __call__(self, path: Path, depth: Depth | None = None) -> NDArray[Any]:
        picture = self._fit(read_picture(path, "L" if self.channels == 1 else "RGB", depth or Depth([path])))
        pixels: NDArray[Any] = np.asarray(picture).reshape(*self.size, self.channels)
        if self.bgr:
            pixels = pixels[..., ::-1]
        if self.dtype != "uint8":
            mean, std = np.array([self.mean, self.std], np.float32)
            pixels = (pixels.astype(np.float32) / 255 - mean) / std
        return pixels.transpose(2, 0, 1) if self.layout == "nchw" else pixels

    def _fit(self, picture: Image.Image) -> Image.Image:
        height, width = self.size
        bilinear = Image.Resampling.BILINEAR
        if self.resize == "stretch":
            return picture.resize((width, height), bilinear)
        ratios = (width / picture.width, height / picture.height)
        scale = max(ratios) / self.crop_fraction if self.resize == "crop" else min(ratios)
        across, down = (max(1, round(side * scale)) for side in picture.size)
        if self.resize == "letterbox":
            canvas = Image.new(picture.mode, (width, height), (_LETTERBOX_GREY,) * self.channels)
            corner = ((width - across) // 2, (height - down) // 2)
            canvas.paste(picture.resize((across, down), bilinear), corner)
            return canvas
        # Resizing only the part that is kept gives the same pixels, and a long thin picture stays small.
        left, top = (across - width) // 2, (down - height) // 2
        box = (
            left * picture.width / across,
            top * picture.height / down,
            (left + width) * picture.width / across,
            (top + height) * picture.height / down,
        )
        return picture.resize((width, height), bilinear, box)

    def to_dict(self) -> dict[str, Any]:
        return {
            key: list(value) if isinstance(value, tuple) else value for key, value in asdict(self).items()
        }

    def __str__(self) -> str:
        part = f" (central {self.crop_fraction:.1%})" if self.crop_fraction < 1 else ""
        colours = "grey" if self.channels == 1 else "BGR" if self.bgr else "RGB"
        mean, std = (" ".join(f"{value:g}" for value in values) for values in (self.mean, self.std))
        values = "raw uint8 pixels" if self.dtype == "uint8" else f"pixels / 255, mean {mean}, std {std}"
        height, width = self.size
        return f"{self.resize} to {height}x{width}{part}, {colours}, {self.layout.upper()}, {values}"


class Depth:
    """How many bits the 16-bit pictures among `files` use. Scanners and cameras mostly fill only 10 to 14.

    No file says so, and one picture may just be dark, so it goes by the brightest of many.
    """

    def __init__(self, files: Sequence[Path]) -> None:
        self._files, self._white = files, 0

    def white(self, brightest: float) -> int:
        """For a picture whose highest value is this."""
        self._white = self._white or self._shared_white()
        return max(self._white, _white_above(brightest))

    def _shared_white(self) -> int:
        brightest, path = 0, self._files[0]
        for file in self._files[:: -(-len(self._files) // _PROBED_PICTURES)]:
            with suppress(DataError), _opened(file) as picture:  # Its own turn will report a damaged one.
                if picture.mode.startswith("I") and (value := int(np.asarray(picture).max())) > brightest:
                    brightest, path = value, file
        if (white := _white_above(brightest)) < 65535 and brightest:
            warn_of_data(
                f"The 16-bit pictures seem to use {white.bit_length()} bits, since the highest value seen is "
                f"{brightest}, in {str(path)!r}. White is taken to be {white}; if your model expects another "
                "level, scale the pictures yourself and pass arrays."
            )
        return white if brightest else 65535


def _white_above(value: float) -> int:
    return next((white for bits in _DEPTHS if value <= (white := (1 << bits) - 1)), 65535)


def read_picture(path: Path, mode: str, depth: Depth) -> Image.Image:
    """The picture upright, with 8 bits a channel. Transparency is dropped, as most inference code does."""
    with _opened(path) as picture:
        upright = ImageOps.exif_transpose(picture)
        if upright.mode != "F" and not upright.mode.startswith("I"):
            return upright.convert(mode)
        values = np.asarray(upright, np.float32)
    # Pillow's own conversion of deep grey pictures clips at 255 instead of scaling.
    white = 1 if upright.mode == "F" else depth.white(values.max())
    if not (values.min() >= 0 and values.max() <= white):
        raise DataError(
            f"{str(path)!r} holds values outside 0 to {white}, so its white level is unknown; "
            "scale such pictures yourself and pass arrays."
        )
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8)).convert(mode)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    """Whatever goes wrong in decoding becomes a `DataError`."""
    too_large = DataError(
        f"{str(path)!r} has more than {limits.PICTURE_PIXELS:,} pixels, which is the limit; scale it down."
    )
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    try:
        # Pillow warns of sizes below our limit, and of flaws in metadata that it reads past.
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=formats) as picture:
            if picture.width * picture.height > limits.PICTURE_PIXELS:
                raise too_large
            yield picture
    except DataError:
        raise
    except Image.DecompressionBombError as error:
        raise too_large from error
    except Exception as error:  # Decoders raise anything from SyntaxError to struct.error.
        raise unreadable(path, "a picture", error) from error
