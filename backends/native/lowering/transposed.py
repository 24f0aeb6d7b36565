"""conv_transpose, as plain convs.

Outputs a stride apart use the same taps, and make up a phase. Each phase is a conv of stride 1, and a copy
then deals the phases out. A dense layer computes all of them in one conv, as more output channels.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantkit.backends import operators as ops
from quantkit.backends.encoding import Encoding
from quantkit.backends.gate import Gate
from quantkit.backends.native.lowering import layers
from quantkit.backends.native.lowering.site import Lowered, Prepare, Site
from quantkit.backends.native.tensor import Tensor, channels_last
from quantkit.backends.window import Window

Phase = tuple[int, ...]


class _Axis(NamedTuple):
    """The conv along one axis. Its output i in phase p belongs at i * stride + p - crop."""

    stride: int
    crop: int
    kernel: int
    dilation: int
    pads: tuple[int, int]
    phase_of_tap: NDArray[np.int64]
    place_of_tap: NDArray[np.int64]

    @staticmethod
    def of(taps: int, stride: int, dilation: int, pads: tuple[int, int]) -> _Axis:
        lags, phases = np.divmod(np.arange(taps) * dilation, stride)
        longest, gap = int(lags[-1]), math.gcd(*lags) or 1
        first = min(pads[0] // stride, longest)
        after = max(((taps - 1) * dilation - pads[1]) // stride, 0)
        crop, places = pads[0] - first * stride, (longest - lags) // gap
        return _Axis(stride, crop, longest // gap + 1, gap, (longest - first, after), phases, places)


def _conv_of(op: ops.ConvTranspose, axes: Sequence[_Axis], phases: Sequence[Phase]) -> ops.Conv:
    """Its output channels are those of each phase in turn."""
    weights = np.empty(
        (len(phases), *op.weights.shape[:2], *(axis.kernel for axis in axes)), op.weights.dtype
    )
    weights[:] = op.w.zero_point.reshape(-1, 1, *(1,) * len(axes))
    channels = [range(size) for size in op.weights.shape[:2]]
    for filters, phase in zip(weights, phases, strict=True):
        taps = [np.flatnonzero(axis.phase_of_tap == p) for axis, p in zip(axes, phase, strict=True)]
        places = [axis.place_of_tap[own] for axis, own in zip(axes, taps, strict=True)]
        filters[np.ix_(*channels, *places)] = op.weights[np.ix_(*channels, *taps)]

    def repeated(values: NDArray[Any]) -> NDArray[Any]:
        return np.resize(values, len(phases) * op.out_channels)

    kernel, dilations, pads = zip(*((axis.kernel, axis.dilation, axis.pads) for axis in axes), strict=True)
    changes: dict[str, Any] = {
        "weights": weights.reshape(-1, *weights.shape[2:]),
        "w": Encoding(op.w.dtype, repeated(op.w.scale), repeated(op.w.zero_point), axis=0),
        "bias": repeated(op.bias),
        "gate": op.gate and Gate(op.gate.curve, repeated(op.gate.gain), repeated(op.gate.shift)),
        "window": Window(kernel, (1,) * len(axes), dilations, pads),
    }
    return ops.Conv(**{field.name: getattr(op, field.name) for field in fields(op)} | changes)


def _pairs(
    axes: Sequence[_Axis], phases: Sequence[Phase], stacked: Tensor, whole: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """Views of the same values in the conv's result and in the op's."""
    if not any(axis.crop for axis in axes) and math.prod(stacked.shape) == math.prod(whole.shape):
        sizes = zip(axes, stacked.shape[2:], whole.shape[2:], strict=True)
        if all(axis.stride * steps == size for axis, steps, size in sizes):
            yield _every_phase([axis.stride for axis in axes], stacked, whole)
            return
    channels = whole.shape[1]
    for index, phase in enumerate(phases):
        part, spread = stacked.sliced(1, index * channels, channels), whole
        for at, (axis, p) in enumerate(zip(axes, phase, strict=True), 2):
            places = range((p - axis.crop) % axis.stride, whole.shape[at], axis.stride)
            part = part.sliced(at, (places.start + axis.crop) // axis.stride, len(places))
            spread = spread.sliced(at, places.start, len(places), axis.stride)
        if all(part.shape):
            yield part, spread


def _every_phase(strides: Sequence[int], stacked: Tensor, whole: Tensor) -> tuple[Tensor, Tensor]:
    """Both as (batch, phase y, phase x, channel, y, x), which takes just one copy."""
    for size in (whole.shape[1], *reversed(strides[1:])):
        stacked = stacked.split(1, size)
    for at, stride in reversed(list(enumerate(strides, 2))):
        whole = whole.split(at, stride)
    rank = len(whole.shape)
    return stacked, whole.transposed((0, *range(3, rank, 2), 1, *range(2, rank, 2)))


def conv_transpose(op: ops.ConvTranspose, prepare: Prepare) -> Lowered:
    window = op.window
    axes = list(map(_Axis.of, window.kernel, window.strides, window.dilations, window.pads))
    every_phase = list(itertools.product(*map(range, window.strides)))
    lower = layers.depthwise if op.grouping == "depthwise" else layers.conv
    convs = []
    for phases in [every_phase] if op.groups == 1 else [[phase] for phase in every_phase]:
        conv = _conv_of(op, axes, phases)
        convs.append((phases, conv.without_weights(), lower(conv, prepare)))

    def emit(site: Site) -> Tensor:
        builder, (x, *residuals), order = site.builder, site.inputs, channels_last(len(site.shape))
        out = site.output(order)
        for phases, conv, lowered in convs:
            shape = conv.output_shape(x.shape)
            addends = [Tensor.dense(shape, residual.item_size, order) for residual in residuals]
            for addend, residual in zip(addends, residuals, strict=True):
                for part, spread in _pairs(axes, phases, addend, residual.broadcast(site.shape)):
                    builder.copy(spread, part)
            stacked = lowered(replace(site, inputs=[x, *addends], shape=shape, layout=None))
            for part, spread in _pairs(axes, phases, stacked, out):
                builder.copy(part, spread)
        return out

    return emit
