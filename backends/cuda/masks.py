"""Launches of kernels/masks.cu: the exact ops on masks and indices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from quantkit.backends import operators as ops
from quantkit.backends.cuda.builder import Builder, Step
from quantkit.backends.cuda.device import Device, Entry
from quantkit.backends.cuda.plan import Alarm, constant
from quantkit.backends.cuda.tensors import Tensor
from quantkit.backends.cuda.walk import Operand, Walk, by_values
from quantkit.backends.operators import Shape
from quantkit.backends.operators.masks import ELEMENTS, POINTWISE
from quantkit.backends.planning.masks import (
    distinct_values,
    take_operands,
    with_axis_last,
    with_repeats,
    without_repeats,
)


class PointwiseArguments(NamedTuple):
    walk: Walk
    out: Operand
    first: Operand
    x: Operand
    y: Operand
    function: int
    element: int
    output: int


class TakeArguments(NamedTuple):
    walk: Walk
    out: Operand
    rows: Operand
    indices: Operand
    length: int
    stride: int
    itemsize: int
    long_indices: int
    out_of_range: Tensor


class CumSumArguments(NamedTuple):
    walk: Walk
    out: Operand
    x: Operand
    length: int
    out_stride: int
    x_stride: int
    itemsize: int


APPLY = Entry("masks.cu", "pointwise", PointwiseArguments)
TAKE = Entry("masks.cu", "take", TakeArguments)
CUMSUM = Entry("masks.cu", "cumsum", CumSumArguments)


def from_shapes(device: Device, op: ops.FromShapes) -> Step:
    def step(builder: Builder, inputs: Sequence[Tensor], shape: Shape) -> Tensor:
        values = op.rule(tuple(x.shape for x in inputs))
        return with_repeats(constant(device, distinct_values(values)), shape)

    return step


def pointwise(device: Device, op: ops.Pointwise) -> Step:
    settings = POINTWISE.index(op.function), ELEMENTS.index(op.element), ELEMENTS.index(op.out_dtype)

    def step(builder: Builder, inputs: Sequence[Tensor], shape: Shape) -> Tensor:
        operands = without_repeats([*[inputs[0]] * (3 - len(inputs)), *inputs], shape)
        out = Tensor.new(op.out_dtype, operands[0].shape)
        builder.launches += by_values(APPLY, [out, *operands], *settings)
        return out.broadcast(shape)

    return step


def take(device: Device, op: ops.Take, error: Callable[[], Exception] | None = None) -> Step:
    def step(builder: Builder, inputs: Sequence[Tensor], shape: Shape) -> Tensor:
        (x, indices), out, alarm = inputs, Tensor.new(op.dtype, shape), Alarm.of(error or op.out_of_range)
        row = x.shape[op.axis], x.strides[op.axis]
        rows, indices = take_operands(op, x.narrow(op.axis, 0, 1), indices, shape)
        settings = *row, x.itemsize, indices.dtype == "int64", alarm.flag
        picks = by_values(TAKE, [out, _starts(rows), indices], *settings)
        builder.launches += (launch._replace(alarm=alarm) for launch in picks)
        return out

    return step


def cumsum(device: Device, op: ops.CumSum) -> Step:
    def step(builder: Builder, inputs: Sequence[Tensor], shape: Shape) -> Tensor:
        out = Tensor.new(op.dtype, shape)
        rows = [with_axis_last(x, op.axis) for x in (out, inputs[0])]
        settings = shape[op.axis], *(x.strides[-1] for x in rows), out.itemsize
        builder.launches += by_values(CUMSUM, [*map(_starts, rows)], *settings)
        return out

    return step


def _starts(rows: Tensor) -> Tensor:
    return rows.view(rows.shape[:-1], rows.strides[:-1])
