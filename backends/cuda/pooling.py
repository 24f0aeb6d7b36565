"""Launches of kernels/pooling.cuh."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from quantkit.backends.cuda.builder import Builder, Step
from quantkit.backends.cuda.device import Device, Entry
from quantkit.backends.cuda.plan import Launch
from quantkit.backends.cuda.structs import Decoder, Encoder, Geometry, Point, ceil_div, flip_of
from quantkit.backends.cuda.tensors import VECTOR_BYTES, Tensor
from quantkit.backends.encoding import FLOAT
from quantkit.backends.operators import AvgPool, MaxPool, Shape
from quantkit.backends.planning.strided import channels_last


class PoolWindows(NamedTuple):
    x: Tensor
    out: Tensor
    geometry: Geometry
    kernel: Point
    dilation: Point
    counted_from: Point
    counted_to: Point


class PoolArguments(NamedTuple):
    windows: PoolWindows
    decoder: Decoder
    encoder: Encoder


class Variants(NamedTuple):
    by_thread: Entry
    by_block: Entry

    @staticmethod
    def of(source: str, name: str, arguments: type) -> Variants:
        return Variants(
            *(Entry(source, f"{name}_{way}", arguments, starts_early=True) for way in Variants._fields)
        )


MAX_POOL, AVG_POOL = (Variants.of("pooling.cu", name, PoolArguments) for name in ("max_pool", "avg_pool"))

_BLOCK_CHANNELS, _BLOCK_ROWS = 32, 32


def max_pool(device: Device, op: MaxPool) -> Step:
    return pool(MAX_POOL, op, 1, Decoder(flip_of(op.dtype), 0, 1), Encoder.of(FLOAT))


def avg_pool(device: Device, op: AvgPool) -> Step:
    return pool(AVG_POOL, op, 1, Decoder.of(op.x, op.out), Encoder.of(op.out, op.clip))


def pool(variants: Variants, op: MaxPool | AvgPool, itemsize: int, *coders: object) -> Step:
    """`itemsize` is that of the widest values that the kernels take."""
    count_pads = isinstance(op, AvgPool) and op.count_pads
    thread_channels, most_taps_in_int32 = VECTOR_BYTES // itemsize, 1 << 31 - 8 * itemsize

    def step(builder: Builder, inputs: Sequence[Tensor], shape: Shape) -> Tensor:
        order, axes = channels_last(len(shape)), op.window.place(inputs[0].shape)
        geometry = Geometry.of(axes, batch=shape[0], channels=shape[1])
        windows = PoolWindows(
            builder.arrange(inputs[0], order),
            Tensor.new(op.out_dtype, shape, order),
            geometry,
            Point.of([axis.kernel for axis in axes], 1),
            Point.of([axis.dilation for axis in axes], 1),
            Point.of([-axis.before if count_pads else 0 for axis in axes], 0),
            Point.of([axis.size + (axis.after if count_pads else 0) for axis in axes], 1),
        )
        # A block shares a window that has work for all its rows, if there are more taps than windows.
        if math.prod(windows.kernel) >= min(max(_BLOCK_ROWS, math.prod(geometry.out)), most_taps_in_int32):
            entry, blocks = variants.by_block, geometry.pixels * ceil_div(shape[1], _BLOCK_CHANNELS)
        else:
            entry = variants.by_thread
            blocks = ceil_div(geometry.pixels * ceil_div(shape[1], thread_channels), entry.threads)
        builder.launches.append(Launch(entry, blocks, entry.arguments(windows, *coders)))
        return windows.out

    return step
