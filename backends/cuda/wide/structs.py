"""The structs of kernels/wide.cuh, and the launch that most of its kernels share."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from quantkit.backends.cuda.builder import Builder
from quantkit.backends.cuda.device import Entry
from quantkit.backends.cuda.structs import Encoder, flip_of
from quantkit.backends.cuda.tensors import Tensor
from quantkit.backends.cuda.walk import walk
from quantkit.backends.encoding import NO_CLIP, Clip, Encoding
from quantkit.backends.planning.strided import item_size

RUN = 8


class WideDecoder(NamedTuple):
    size: int
    flip: int
    zero_point: int
    multiplier: float

    @staticmethod
    def of(encoding: Encoding, multiplier: float = 1) -> WideDecoder:
        return WideDecoder(
            item_size(encoding.dtype), flip_of(encoding.dtype), int(encoding.zero_point), multiplier
        )

    @staticmethod
    def to(encoding: Encoding, out: Encoding) -> WideDecoder:
        return WideDecoder.of(encoding, encoding.multiplier_to(out))


class WideEncoder(NamedTuple):
    wide: int
    encoder: Encoder

    @staticmethod
    def of(out: Encoding, clip: Clip = NO_CLIP) -> WideEncoder:
        return WideEncoder(out.is_wide, Encoder.of(out, clip))


def by_runs(
    builder: Builder, entry: Entry, out: Tensor, others: Sequence[Tensor], *settings: object
) -> Tensor:
    """Launches an elementwise kernel, whose other tensors are broadcast to `out`."""
    builder.launches += walk(entry, [out, *others], settings, RUN, Fraction(1, entry.threads))
    return out
