"""Launches of kernels/rows.cu: the ops over a last axis."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantkit.backends import operators as ops
from quantkit.backends.cuda.builder import Builder, Step
from quantkit.backends.cuda.device import Device, Entry
from quantkit.backends.cuda.plan import Alarm, Launch, constant
from quantkit.backends.cuda.structs import Encoder, ceil_div, flip_of
from quantkit.backends.cuda.tensors import Tensor
from quantkit.backends.cuda.walk import Operand, Walk, walk
from quantkit.backends.operators import Shape

_ROW_LANES, _WARP_LANES = 16, 32
_LONGEST_REDUCTION = 1024


class SoftmaxArguments(NamedTuple):
    walk: Walk
    out: Operand
    x: Operand
    mask: Operand
    length: int
    x_stride: int
    mask_stride: int
    masked: int
    normalizes: int
    steps_in_one: float
    encoder: Encoder


class NormArguments(NamedTuple):
    walk: Walk
    out: Operand
    x: Operand
    length: int
    gain: Tensor
    shift: Tensor | None
    epsilon: float


class ReduceArguments(NamedTuple):
    walk: Walk
    out: Operand
    x: Operand
    length: int
    x_stride: int
    maximum: int


class PerCell(NamedTuple):
    data: Tensor
    row_stride: int
    column_stride: int


class GatherArguments(NamedTuple):
    walk: Walk
    out: Operand
    indices: Operand
    long_indices: int
    rows: int
    length: int
    flip: int
    table: Tensor
    scale: PerCell
    zero_point: PerCell
    out_of_range: Tensor


SOFTMAX = Entry("rows.cu", "softmax", SoftmaxArguments)
LAYER_NORM = Entry("rows.cu", "layer_norm", NormArguments, starts_early=True)
RMS_NORM = Entry("rows.cu", "rms_norm", NormArguments, starts_early=True)
REDUCE = Entry("rows.cu", "reduce", ReduceArguments)
GATHER = Entry("rows.cu", "gather", GatherArguments)


def softmax(device: Device, op: ops.Softmax) -> Step:
    settings = (op.masked, op.normalizes, np.float32(1) / op.out.scale, Encoder.of(op.out))

    def step(builder: Builder, inputs: Sequence[Tensor], shape: Shape) -> Tensor:
        out, x, mask = (
            Tensor.new(op.out_dtype, shape),
            inputs[0].broadcast(shape),
            inputs[-1].broadcast(shape),
        )
        builder.launches += _by_rows(
            SOFTMAX, [out, x, mask], shape[-1], x.strides[-1], mask.strides[-1], *settings
        )
        return out

    return step


def norm(device: Device, op: ops.Norm) -> Step:
    def in_runs(values: NDArray[np.float32]) -> Tensor:
        return constant(device, np.pad(np.asarray(values, np.float32), (0, -values.size % 4)))

    gain = in_runs(op.gain)
    shift = in_runs(op.shift) if isinstance(op, ops.LayerNorm) else None
    entry = LAYER_NORM if shift else RMS_NORM

    def step(builder: Builder, inputs: Sequence[Tensor], shape: Shape) -> Tensor:
        out, x = Tensor.new("float32", shape), builder.with_dense_rows(inputs[0])
        builder.launches += _by_rows(entry, [out, x], shape[-1], gain, shift, op.epsilon, lanes=_WARP_LANES)
        return out

    return step


def reduce(device: Device, op: ops.Reduce) -> Step:
    def launch(out: Tensor, x: Tensor) -> list[Launch]:
        return _by_rows(REDUCE, [out, x], x.shape[-1], x.strides[-1], op.function == "maximum")

    def step(builder: Builder, inputs: Sequence[Tensor], shape: Shape) -> Tensor:
        (x,), outer, piece = inputs, shape[:-1], _LONGEST_REDUCTION
        # A long row would keep only sixteen threads busy, so it goes in pieces. The last overlaps the others.
        while (length := x.shape[-1]) > piece:
            whole = ceil_div(length, piece) - 1
            extremes = Tensor.new("float32", (*outer, whole + 1))
            pieces = x.narrow(-1, 0, whole * piece).reshape((*outer, whole, piece))
            builder.launches += launch(extremes.narrow(-1, 0, whole).reshape((*outer, whole, 1)), pieces)
            builder.launches += launch(extremes.narrow(-1, whole, 1), x.narrow(-1, length - piece, piece))
            x = extremes
        out = Tensor.new("float32", shape)
        builder.launches += launch(out, x)
        return out

    return step


def gather(device: Device, op: ops.Gather) -> Step:
    def per_cell(values: NDArray[Any]) -> PerCell:
        cells = constant(device, values).broadcast(table.shape)
        return PerCell(cells, *cells.strides)

    table, error = constant(device, op.table), op.without_weights().out_of_range
    settings = (*table.shape, flip_of(op.dtype), table, *map(per_cell, op.encoding.broadcast(2)))

    def step(builder: Builder, inputs: Sequence[Tensor], shape: Shape) -> Tensor:
        out, indices = Tensor.new("float32", shape), inputs[0].reshape((*shape[:-1], 1))
        alarm = Alarm.of(error)
        lookups = _by_rows(GATHER, [out, indices], indices.dtype == "int64", *settings, alarm.flag)
        builder.launches += (launch._replace(alarm=alarm) for launch in lookups)
        return out

    return step


def _by_rows(
    entry: Entry, tensors: Sequence[Tensor], *settings: object, lanes: int = _ROW_LANES
) -> list[Launch]:
    starts = [tensor.narrow(-1, 0, 1) for tensor in tensors]
    return walk(entry, starts, settings, run=1, blocks_per_run=Fraction(lanes, entry.threads))
