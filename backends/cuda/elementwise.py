"""Launches of kernels/elementwise.cu: add, concat, compare, the quantize family, and copies."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from quantkit.backends import operators as ops
from quantkit.backends.cuda.device import Device, Entry
from quantkit.backends.cuda.plan import Launch, Launches, Step, constant
from quantkit.backends.cuda.structs import Decoder, Encoder, ceil_div, flip_of
from quantkit.backends.cuda.tensors import VECTOR_BYTES, Order, Tensor
from quantkit.backends.operators import Shape

_MAX_RANK = 6
_PerAxis = tuple[int, int, int, int, int, int]


class Walk(NamedTuple):
    sizes: _PerAxis
    rank: int
    threads: int


class Operand(NamedTuple):
    data: Tensor
    strides: _PerAxis


class CopyArguments(NamedTuple):
    walk: Walk
    out: Operand
    x: Operand


class RequantizeArguments(NamedTuple):
    walk: Walk
    out: Operand
    x: Operand
    decoder: Decoder
    encoder: Encoder


class AddArguments(NamedTuple):
    walk: Walk
    out: Operand
    x: Operand
    y: Operand
    x_decoder: Decoder
    y_decoder: Decoder
    encoder: Encoder


class QuantizeArguments(NamedTuple):
    walk: Walk
    out: Operand
    x: Operand
    scale: Operand
    zero_point: Operand
    encoder: Encoder


class DequantizeArguments(NamedTuple):
    walk: Walk
    out: Operand
    x: Operand
    scale: Operand
    zero_point: Operand
    flip: int


class CompareArguments(NamedTuple):
    walk: Walk
    out: Operand
    x: Operand
    scale: Operand
    zero_point: Operand
    y: Operand
    flip: int
    answers: int


COPY_BYTES = Entry("elementwise.cu", "copy_bytes", CopyArguments)
COPY_WORDS = Entry("elementwise.cu", "copy_words", CopyArguments)
REQUANTIZE = Entry("elementwise.cu", "requantize", RequantizeArguments)
ADD = Entry("elementwise.cu", "add", AddArguments)
QUANTIZE = Entry("elementwise.cu", "quantize", QuantizeArguments)
DEQUANTIZE = Entry("elementwise.cu", "dequantize", DequantizeArguments)
COMPARE = Entry("elementwise.cu", "compare", CompareArguments)

_LESS, _EQUAL, _GREATER, _UNORDERED = 1, 2, 4, 8
_ANSWERS = {
    "less": _LESS,
    "less_equal": _LESS | _EQUAL,
    "greater": _GREATER,
    "greater_equal": _GREATER | _EQUAL,
    "equal": _EQUAL,
    "not_equal": _LESS | _GREATER | _UNORDERED,
}


def copy_into(launches: Launches, out: Tensor, x: Tensor) -> Tensor:
    return _map(launches, {1: COPY_BYTES, 4: COPY_WORDS}[x.itemsize], out, [x])


def dense(launches: Launches, x: Tensor, order: Order | None = None) -> Tensor:
    """`x` without gaps in the given order, copied only if it must be."""
    return x if x.is_dense(order) else copy_into(launches, Tensor.empty(x.shape, x.dtype, order), x)


def requantize(device: Device, op: ops.Requantize) -> Step:
    return _step(REQUANTIZE, op, Decoder.of(op.x, op.out), Encoder.of(op.out, op.clip))


def add(device: Device, op: ops.Add) -> Step:
    return _step(ADD, op, Decoder.of(op.x, op.out), Decoder.of(op.y, op.out), Encoder.of(op.out, op.clip))


def quantize(device: Device, op: ops.Quantize) -> Step:
    return _converting(device, QUANTIZE, op, Encoder(False, 0, *op.encoding.bounds()))


def dequantize(device: Device, op: ops.Dequantize) -> Step:
    return _converting(device, DEQUANTIZE, op, flip_of(op.dtype))


def compare(device: Device, op: ops.Compare) -> Step:
    return _converting(device, COMPARE, op, flip_of(op.dtype), _ANSWERS[op.relation])


def concat(device: Device, op: ops.Concat) -> Step:
    def step(launches: Launches, inputs: Sequence[Tensor], shape: Shape) -> Tensor:
        out, axis, start = _result(inputs, shape, op.out_dtype), op.axis % len(shape), 0
        for x, encoding in zip(inputs, op.parts, strict=True):
            part = out.narrow(axis, start, x.shape[axis])
            if encoding.same_as(op.out):
                copy_into(launches, part, x)
            else:
                _map(launches, REQUANTIZE, part, [x], Decoder.of(encoding, op.out), Encoder.of(op.out))
            start += x.shape[axis]
        return out

    return step


def _step(entry: Entry, op: ops.Op, *settings: object) -> Step:
    def step(launches: Launches, inputs: Sequence[Tensor], shape: Shape) -> Tensor:
        return _map(launches, entry, _result(inputs, shape, op.out_dtype), inputs, *settings)

    return step


def _converting(device: Device, entry: Entry, op: ops.Converting, *settings: object) -> Step:
    encoding = op.encoding
    tables = [constant(device, table) for table in (encoding.scale, encoding.zero_point)]

    def step(launches: Launches, inputs: Sequence[Tensor], shape: Shape) -> Tensor:
        x, *others = inputs
        scale, _ = encoding.broadcast(len(x.shape))
        operands = [x, *(table.reshape(scale.shape) for table in tables), *others]
        return _map(launches, entry, _result(inputs, shape, op.out_dtype), operands, *settings)

    return step


def _result(inputs: Sequence[Tensor], shape: Shape, dtype: str) -> Tensor:
    """Laid out like the largest input, so that the two are walked together."""
    model = max(inputs, key=lambda x: x.size)
    return Tensor.empty(shape, dtype, model.order if len(model.shape) == len(shape) else None)


def _map(
    launches: Launches, entry: Entry, out: Tensor, inputs: Sequence[Tensor], *settings: object
) -> Tensor:
    """Runs a kernel whose struct holds a walk, `out`, the inputs and the settings, in that order."""
    tensors = [out, *(x.broadcast_to(out.shape) for x in inputs)]
    axes = _merge_axes(tensors)
    if len(axes) > _MAX_RANK:
        outer = next(axis for axis in out.order if out.shape[axis] > 1)
        for index in range(out.shape[outer]):
            out_slice, *slices = (tensor.narrow(outer, index, 1) for tensor in tensors)
            _map(launches, entry, out_slice, slices, *settings)
        return out

    unused = [_Axis(1, (0,) * len(tensors))] * (_MAX_RANK - len(axes))
    sizes: Any = tuple(axis.size for axis in axes + unused)
    strides = zip(*(axis.strides for axis in axes + unused), strict=True)
    run = VECTOR_BYTES // max(x.itemsize for x in inputs)
    walk = Walk(sizes, len(axes), threads=ceil_div(sizes[0], run) * math.prod(sizes[1:]))
    arguments = entry.arguments(walk, *map(Operand, tensors, strides), *settings)
    launches.append(Launch(entry, ceil_div(walk.threads, entry.threads), arguments))
    return out


class _Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]


def _merge_axes(tensors: Sequence[Tensor]) -> list[_Axis]:
    """The first tensor's axes from the innermost, joined wherever every tensor steps evenly across both."""
    merged: list[_Axis] = []
    for axis in reversed(tensors[0].order):
        size, strides = tensors[0].shape[axis], tuple(tensor.strides[axis] for tensor in tensors)
        if merged and strides == tuple(stride * merged[-1].size for stride in merged[-1].strides):
            merged[-1] = _Axis(merged[-1].size * size, merged[-1].strides)
        elif size > 1:
            merged.append(_Axis(size, strides))
    return merged
