"""The structs that several kernels take, and how a struct becomes bytes.

Each named tuple that goes to a kernel mirrors the C++ struct of the same name, field by field: `int` and
`float` have 32 bits, and a `Tensor` is a pointer.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

import numpy as np
from numpy.typing import NDArray

from quantkit.backends.activation import CURVES, Activation
from quantkit.backends.cuda.tensors import Tensor
from quantkit.backends.encoding import INTEGER_RANGES, NO_CLIP, Clip, Encoding
from quantkit.backends.window import Axis

POINTER = np.dtype(np.int64)

_BYTES, _CLIPPED_FLOATS, _FLOATS = range(3)
_CURVE_TERMS = 9


class Decoder(NamedTuple):
    flip: int
    zero_point: int
    multiplier: float

    @staticmethod
    def of(encoding: Encoding, out: Encoding) -> Decoder:
        return Decoder(flip_of(encoding.dtype), int(encoding.zero_point), encoding.multiplier_to(out))


class Encoder(NamedTuple):
    storage: int
    zero_point: int
    low: float
    high: float

    @staticmethod
    def of(out: Encoding, clip: Clip = NO_CLIP) -> Encoder:
        storage = _BYTES if not out.is_float else _FLOATS if clip == NO_CLIP else _CLIPPED_FLOATS
        return Encoder(storage, int(out.zero_point), *out.bounds(clip))


class Curve(NamedTuple):
    limit: float
    coefficients: tuple[float, float, float, float, float, float, float, float, float]

    @staticmethod
    def of(activation: Activation | None) -> Curve:
        limit, coefficients = CURVES[activation.curve] if activation else (0, ())
        padded: Any = (*(0,) * (_CURVE_TERMS - len(coefficients)), *coefficients)
        return Curve(limit, padded)


class Divisor(NamedTuple):
    value: int
    multiplier: int
    shift: int

    @staticmethod
    def of(value: int) -> Divisor:
        shift = 31 + (value - 1).bit_length()
        return Divisor(value, as_int32(ceil_div(1 << shift, value)), shift)


class Point(NamedTuple):
    z: int
    y: int
    x: int

    @staticmethod
    def of(values: Sequence[int], missing: int) -> Point:
        return Point(*(missing,) * (3 - len(values)), *values)


class Geometry(NamedTuple):
    size: Point
    out: Point
    stride: Point
    before: Point
    channels: int
    pixels: int

    @staticmethod
    def of(axes: Sequence[Axis], batch: int, channels: int) -> Geometry:
        out = Point.of([axis.out for axis in axes], 1)
        return Geometry(
            size=Point.of([axis.size for axis in axes], 1),
            out=out,
            stride=Point.of([axis.stride for axis in axes], 1),
            before=Point.of([axis.before for axis in axes], 0),
            channels=channels,
            pixels=batch * math.prod(out),
        )


def flip_of(dtype: str) -> int:
    """The top bit of a signed type."""
    return -INTEGER_RANGES[dtype][0] if dtype in INTEGER_RANGES else 0


def as_int32(bits: int) -> int:
    """The int that a kernel reads as this unsigned number."""
    return bits - (bits >> 31 << 32)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@cache
def layout(kind: Any) -> np.dtype[Any]:
    """How C lays out a value with this annotation."""
    if kind in (int, float):
        return np.dtype(np.int32 if kind is int else np.float32)
    if kind in (Tensor, Tensor | None):
        return POINTER
    if get_origin(kind) is tuple:
        return np.dtype((layout(get_args(kind)[0]), len(get_args(kind))))
    return np.dtype([(name, layout(hint)) for name, hint in get_type_hints(kind).items()], align=True)


def pack(struct: Any) -> tuple[NDArray[np.int64], dict[int, Tensor]]:
    """The struct as 64-bit words, and which of them, null for now, must point to which tensor."""
    struct_type: Any = type(struct)
    dtype = layout(struct_type)
    raw, pointers = np.zeros(dtype.itemsize, np.uint8), {}
    for offset, kind, value in _leaves(struct, dtype, 0):
        if kind != POINTER:
            number = operator.index(value) if kind == np.int32 else value
            raw[offset : offset + kind.itemsize].view(kind)[0] = number  # Raises if it does not fit.
        elif value is not None:
            pointers[offset // POINTER.itemsize] = value
    return raw.view(np.int64), pointers


def _leaves(value: Any, dtype: np.dtype[Any], offset: int) -> Iterator[tuple[int, np.dtype[Any], Any]]:
    if dtype.fields:
        for name, (field, start, *_) in dtype.fields.items():
            yield from _leaves(getattr(value, name), field, offset + start)
    elif dtype.shape:
        for start, item in zip(range(0, dtype.itemsize, dtype.base.itemsize), value, strict=True):
            yield from _leaves(item, dtype.base, offset + start)
    else:
        yield offset, dtype, value
