"""Launches of kernels/resize.cuh."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from quantkit.backends.cuda.builder import Builder, Step
from quantkit.backends.cuda.device import Device, Entry
from quantkit.backends.cuda.plan import Launch, constant
from quantkit.backends.cuda.structs import Decoder, Encoder, Geometry, ceil_div
from quantkit.backends.cuda.tensors import Tensor
from quantkit.backends.operators import Resize, Shape
from quantkit.backends.planning.strided import channels_last
from quantkit.backends.window import Axis

_THREAD_CHANNELS = 16
_ONLY_PLACE = np.zeros((1, 2), np.int32)


class Resampling(NamedTuple):
    x: Tensor
    out: Tensor
    z_places: Tensor
    y_places: Tensor
    x_places: Tensor
    geometry: Geometry


class ResizeArguments(NamedTuple):
    images: Resampling
    decoder: Decoder
    encoder: Encoder


RESIZE = Entry("resize.cu", "resize", ResizeArguments)


def resize(device: Device, op: Resize) -> Step:
    return resample(
        RESIZE, device, op, _THREAD_CHANNELS, Decoder.of(op.x, op.out), Encoder.of(op.out, op.clip)
    )


def resample(entry: Entry, device: Device, op: Resize, thread_channels: int, *coders: object) -> Step:
    def step(builder: Builder, inputs: Sequence[Tensor], shape: Shape) -> Tensor:
        x, order = inputs[0], channels_last(len(shape))
        tables = [np.column_stack([low, weight.view(np.int32)]) for low, _, weight in op.taps(x.shape, shape)]
        along_z, along_y, along_x = (
            constant(device, table) for table in [_ONLY_PLACE] * (3 - op.rank) + tables
        )
        axes = [Axis(size, 1, 1, 1, 0, 0, out) for size, out in zip(x.shape[2:], shape[2:], strict=True)]
        geometry, out = (
            Geometry.of(axes, batch=shape[0], channels=shape[1]),
            Tensor.new(op.out_dtype, shape, order),
        )
        images = Resampling(builder.arrange(x, order), out, along_z, along_y, along_x, geometry)
        blocks = ceil_div(geometry.pixels * ceil_div(shape[1], thread_channels), entry.threads)
        builder.launches.append(Launch(entry, blocks, entry.arguments(images, *coders)))
        return out

    return step
