"""Seeded pictures of text for ocr.py, as PP-OCR takes them: NCHW, from -1 to 1."""

from __future__ import annotations

import random
from functools import cache
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter, ImageFont

LINE_HEIGHT, LINE_WIDTH, PAGE_SIDE = 48, 320, 640

_FONTS = (
    "DejaVuSans", "DejaVuSans-Bold", "DejaVuSans-Oblique", "DejaVuSansMono", "DejaVuSerif",
    "DejaVuSerif-Bold", "STIXGeneral", "STIXGeneralBol",
)  # fmt: skip
_WORDS = """
account address amount arrival balance bakery bridge budget cabinet carriage chapter closed coffee copper
customer delivery departure discount eleven engine entrance exit express factory February figure forward
fragile garden gravity harbour height hospital invoice island jacket journey July kitchen label library
market meeting Monday museum network north number office open orange order package parking payment
pharmacy platform quality quarter question receipt return river salary service signal square station
street subject summer table ticket total tunnel update valley vehicle village voltage warning weight
welcome window winter yellow zone and the for with from only next per
""".split()  # noqa: SIM905

Colour = tuple[int, ...]


@cache
def _font(name: str, size: int) -> ImageFont.FreeTypeFont:
    """Matplotlib ships these, so that every machine draws the same letters."""
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", f"{name}.ttf"), size)


def _phrase(chance: random.Random, font: ImageFont.FreeTypeFont, width: float) -> str:
    text = ""
    while True:
        word = chance.choice(_WORDS)
        word = chance.choices(
            [word, word.title(), word.upper(), str(chance.randrange(10_000))], [5, 2, 1, 1]
        )[0]
        if font.getlength(longer := f"{text} {word}".strip()) <= width:
            text = longer
        elif text:
            return text


def _colours(chance: random.Random) -> tuple[Colour, Colour]:
    """Paper and ink. One picture in five is light on dark."""
    light, dark = (tuple(chance.randint(*levels) for _ in range(3)) for levels in ((190, 255), (0, 80)))
    return (light, dark) if chance.random() < 0.8 else (dark, light)


def _scanned(picture: Image.Image, chance: random.Random) -> NDArray[np.float32]:
    pixels = np.asarray(picture.filter(ImageFilter.GaussianBlur(chance.uniform(0, 0.8))), np.float32)
    noise = np.random.default_rng(chance.getrandbits(32)).normal(0, chance.uniform(0, 6), pixels.shape)
    return (np.clip(np.rint(pixels + noise), 0, 255) / 127.5 - 1).transpose(2, 0, 1).astype(np.float32)


def lines(count: int, seed: str, upside_down: float = 0) -> tuple[NDArray[Any], list[str]]:
    """Single lines, cropped as a detector would and padded with zeros on the right, and their texts."""
    chance = random.Random(f"lines {seed}")
    batch, texts = np.zeros((count, 3, LINE_HEIGHT, LINE_WIDTH), np.float32), []
    for row in batch:
        font, (paper, ink) = _font(chance.choice(_FONTS), chance.randint(26, 36)), _colours(chance)
        texts.append(text := _phrase(chance, font, LINE_WIDTH - 16))
        picture = Image.new("RGB", (int(font.getlength(text)) + 16, LINE_HEIGHT), paper)
        ImageDraw.Draw(picture).text((8, LINE_HEIGHT / 2 + chance.randint(-2, 2)), text, ink, font, "lm")
        turned = picture.rotate(180) if chance.random() < upside_down else picture
        row[:, :, : picture.width] = _scanned(turned, chance)
    return batch, texts


def pages(count: int, seed: str) -> NDArray[Any]:
    """Lines of many sizes, scattered down a slightly tilted page."""
    chance, batch = random.Random(f"pages {seed}"), []
    for _ in range(count):
        paper, ink = _colours(chance)
        picture, top = Image.new("RGB", (PAGE_SIDE, PAGE_SIDE), paper), chance.randint(10, 60)
        while top < PAGE_SIDE - 60:
            font, left = (
                _font(chance.choice(_FONTS), chance.randint(14, 40)),
                chance.randint(10, PAGE_SIDE // 2),
            )
            text = _phrase(chance, font, chance.uniform(200, PAGE_SIDE - left - 10))
            ImageDraw.Draw(picture).text((left, top), text, ink, font)
            top += int(font.size * chance.uniform(1.5, 3))
        tilted = picture.rotate(chance.uniform(-3, 3), Image.Resampling.BICUBIC, fillcolor=paper)
        batch.append(_scanned(tilted, chance))
    return np.stack(batch)
