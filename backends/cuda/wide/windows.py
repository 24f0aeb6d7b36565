"""Pooling and resizing with 16-bit tensors."""

from __future__ import annotations

from typing import NamedTuple

from quantkit.backends import operators as ops
from quantkit.backends.cuda.builder import Step
from quantkit.backends.cuda.device import Device, Entry
from quantkit.backends.cuda.pooling import PoolWindows, Variants, pool
from quantkit.backends.cuda.resize import Resampling, resample
from quantkit.backends.cuda.wide.structs import RUN, WideDecoder, WideEncoder
from quantkit.backends.encoding import Encoding


class WidePoolArguments(NamedTuple):
    windows: PoolWindows
    decoder: WideDecoder
    encoder: WideEncoder


class WideResizeArguments(NamedTuple):
    images: Resampling
    decoder: WideDecoder
    encoder: WideEncoder


MAX_POOL, AVG_POOL = (
    Variants.of("wide.cu", f"{kind}_pool_wide", WidePoolArguments) for kind in ("max", "avg")
)
RESIZE = Entry("wide.cu", "resize_wide", WideResizeArguments)


def max_pool(device: Device, op: ops.MaxPool) -> Step:
    stored = Encoding.of(op.dtype, 1)
    return pool(MAX_POOL, op, 2, WideDecoder.of(stored), WideEncoder.of(stored))


def avg_pool(device: Device, op: ops.AvgPool) -> Step:
    return pool(AVG_POOL, op, 2, WideDecoder.to(op.x, op.out), WideEncoder.of(op.out, op.clip))


def resize(device: Device, op: ops.Resize) -> Step:
    return resample(RESIZE, device, op, RUN, WideDecoder.to(op.x, op.out), WideEncoder.of(op.out, op.clip))
