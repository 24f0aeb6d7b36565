"""conv, fc and matmul with 16-bit tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from quantkit.backends import operators as ops
from quantkit.backends.cuda import matmul as narrow
from quantkit.backends.cuda.builder import Builder, Prepare, Step
from quantkit.backends.cuda.device import Device, Entry
from quantkit.backends.cuda.elementwise import along_axis
from quantkit.backends.cuda.plan import constant
from quantkit.backends.cuda.structs import Curve
from quantkit.backends.cuda.tensors import Tensor
from quantkit.backends.cuda.walk import Operand, Walk
from quantkit.backends.cuda.wide.elementwise import rounded
from quantkit.backends.cuda.wide.structs import WideDecoder, WideEncoder, by_runs
from quantkit.backends.encoding import FLOAT, INT32, NO_CLIP, Encoding
from quantkit.backends.operators import Shape
from quantkit.backends.planning.strided import channels_last
from quantkit.backends.window import Window

_RESCALE, _KEEP_ACCUMULATOR, _ADD, _ACTIVATE = range(4)


class SplitArguments(NamedTuple):
    walk: Walk
    low: Operand
    high: Operand
    x: Operand
    flip: int


class JoinArguments(NamedTuple):
    walk: Walk
    out: Operand
    low: Operand
    high: Operand
    bias: Operand
    multipliers: Operand
    first: Operand
    second: Operand
    high_weight: int
    task: int
    residual_decoder: WideDecoder
    curve: Curve
    encoder: WideEncoder


class WideMatmulArguments(NamedTuple):
    walk: Walk
    out: Operand
    x: Operand
    y: Operand
    rows: narrow.Lines
    columns: narrow.Lines
    depth: int
    multiplier: float
    encoder: WideEncoder
    x_decoder: WideDecoder
    y_decoder: WideDecoder


SPLIT = Entry("wide.cu", "split_bytes", SplitArguments, starts_early=True)
JOIN = Entry("wide.cu", "join_sums", JoinArguments, starts_early=True)
MATMUL = Entry("wide.cu", "matmul_wide", WideMatmulArguments)


def layer(prepare: Prepare, device: Device, op: ops.Conv | ops.Fc) -> Step:
    """The 8-bit kernel gives int32 sums, and a second kernel finishes them."""
    summing = replace(op, out=INT32, clip=NO_CLIP, residual=None, gate=None)
    if op.x.is_wide:
        sums = _sums_of_bytes(prepare, device, summing)
        zero_point = int(op.x.zero_point) + WideDecoder.of(op.x).flip
        bias = op.bias - zero_point * op.weight_totals
    else:
        sums, bias = prepare(device, summing), np.zeros(1)
    tables = [constant(device, bias.astype(np.int64)), constant(device, op.multipliers)]
    if op.gate:
        tables += (constant(device, values) for values in op.gate.in_steps_of(op.out))
    keeps = op.out_dtype == "int32"
    task = _ADD if op.residual else _ACTIVATE if op.gate else _KEEP_ACCUMULATOR if keeps else _RESCALE
    encoder = WideEncoder.of(FLOAT if keeps else op.out, op.clip)
    settings = (
        256 * op.x.is_wide,
        task,
        WideDecoder.to(op.residual or op.x, op.out),
        Curve.of(op.gate),
        encoder,
    )
    axis, wide, dtype = 1 if isinstance(op, ops.Conv) else -1, op.x.is_wide, op.out_dtype

    def step(builder: Builder, inputs: Sequence[Tensor], shape: Shape) -> Tensor:
        low = high = sums(builder, inputs[:1], shape)
        if wide:
            low, high = (low.narrow(0, plane, 1).reshape(shape) for plane in range(2))
        operands = [low, high, *along_axis(tables, low, axis), *inputs[1:]]
        operands += [low] * (6 - len(operands))  # The kernel reads no more than its task needs.
        return by_runs(builder, JOIN, Tensor.new(dtype, shape, low.order), operands, *settings)

    return step


def _sums_of_bytes(prepare: Prepare, device: Device, op: ops.Conv | ops.Fc) -> Step:
    """Gives sum(byte * weight) for the low bytes and for the high ones, along a new first axis.

    They pass the kernel as one batch. It could not pad them with different bytes, so they are padded before.
    """
    flip, window = WideDecoder.of(op.x).flip, op.window if isinstance(op, ops.Conv) else None
    high_zero, low_zero = divmod(int(op.x.zero_point) + flip, 256)
    zeros = constant(device, np.array([low_zero, high_zero], np.uint8))
    op = replace(op, x=Encoding.of("uint8", 1), bias=np.zeros(op.out_channels, np.int32))
    if isinstance(op, ops.Conv):
        inner = op.window
        op = replace(op, window=Window(inner.kernel, inner.strides, inner.dilations, ((0, 0),) * inner.rank))
    multiply = prepare(device, op)

    def step(builder: Builder, inputs: Sequence[Tensor], shape: Shape) -> Tensor:
        x = inputs[0] if inputs[0].rank > 1 else inputs[0].reshape((1, -1))
        axes, (batch, *sizes) = window.place(x.shape) if window else (), x.shape
        sizes[1 : 1 + len(axes)] = (axis.before + axis.size + axis.reach for axis in axes)
        both = middle = Tensor.new("uint8", (2 * batch, *sizes), channels_last(x.rank) if window else None)
        if tuple(sizes) != x.shape[1:]:
            planes = both.reshape((2, batch, *sizes))
            builder.copy(zeros.reshape((2, *(1,) * x.rank)).broadcast(planes.shape), planes)
        for index, axis in enumerate(axes, 2):
            middle = middle.narrow(index, axis.before, axis.size)
        by_runs(builder, SPLIT, middle.narrow(0, 0, batch), [middle.narrow(0, batch, batch), x], flip)
        sums = multiply(builder, [both], (2 * batch, *shape[len(shape) > 1 :]))
        return sums.reshape((2, *shape))

    return step


def matmul(device: Device, op: ops.MatMul) -> Step:
    if op.x.is_float:
        return rounded(lambda device, op: narrow.matmul(narrow.FLOAT, device, op), device, op)
    settings = op.multiplier, WideEncoder.of(op.out, op.clip), WideDecoder.of(op.x), WideDecoder.of(op.y)
    return narrow.in_tiles(MATMUL, op, *settings)
