"""Launches of kernels/elementwise.cu, in which each output depends on one value of each input."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from quantkit.backends import operators as ops
from quantkit.backends.cuda.builder import WIDTHS, Builder, Step
from quantkit.backends.cuda.device import Device, Entry
from quantkit.backends.cuda.plan import constant
from quantkit.backends.cuda.structs import Curve, Decoder, Encoder, flip_of
from quantkit.backends.cuda.tensors import Tensor
from quantkit.backends.cuda.walk import Operand, Walk
from quantkit.backends.encoding import Encoding
from quantkit.backends.operators import Shape
from quantkit.backends.planning.strided import item_size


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


class MulArguments(NamedTuple):
    walk: Walk
    out: Operand
    x: Operand
    y: Operand
    x_decoder: Decoder
    y_decoder: Decoder
    multiplier: float
    encoder: Encoder


class LookupArguments(NamedTuple):
    walk: Walk
    out: Operand
    x: Operand
    table: Tensor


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


class ArithmeticArguments(NamedTuple):
    walk: Walk
    out: Operand
    x: Operand
    y: Operand
    function: int


class GateArguments(NamedTuple):
    walk: Walk
    out: Operand
    x: Operand
    gain: Operand
    shift: Operand
    curve: Curve
    encoder: Encoder


class ActivationArguments(NamedTuple):
    walk: Walk
    out: Operand
    x: Operand
    alpha: Operand
    beta: float
    function: int


def _by_size(name: str, arguments: type, *sizes: int, starts_early: bool = False) -> dict[int, Entry]:
    return {
        size: Entry("elementwise.cu", f"{name}_{WIDTHS[size]}", arguments, starts_early=starts_early)
        for size in sizes
    }


LOOKUP = _by_size("lookup", LookupArguments, 1, 4)
REQUANTIZE = Entry("elementwise.cu", "requantize", RequantizeArguments)
ADD = Entry("elementwise.cu", "add", AddArguments)
MUL = Entry("elementwise.cu", "mul", MulArguments)
QUANTIZE = _by_size("quantize", QuantizeArguments, 1, 2, starts_early=True)
DEQUANTIZE = _by_size("dequantize", DequantizeArguments, 1, 2)
COMPARE = _by_size("compare", CompareArguments, 1, 2)
ARITHMETIC = Entry("elementwise.cu", "arithmetic", ArithmeticArguments, starts_early=True)
GATE = Entry("elementwise.cu", "gate", GateArguments)
ACTIVATION = Entry("elementwise.cu", "activation", ActivationArguments, starts_early=True)

FUNCTIONS = ("add", "subtract", "multiply", "divide", "minimum", "maximum", "absolute", "rint", "sqrt")

_LESS, _EQUAL, _GREATER, _UNORDERED = 1, 2, 4, 8
ANSWERS = {
    "less": _LESS,
    "less_equal": _LESS | _EQUAL,
    "greater": _GREATER,
    "greater_equal": _GREATER | _EQUAL,
    "equal": _EQUAL,
    "not_equal": _LESS | _GREATER | _UNORDERED,
}


def laid_out_like(inputs: Sequence[Tensor], shape: Shape, dtype: str) -> Tensor:
    """A new tensor in the order of the largest input, so that the two are walked together."""
    model = max(inputs, key=lambda x: x.size)
    return Tensor.new(dtype, shape, model.order if model.rank == len(shape) else None)


def along_axis(tables: Sequence[Tensor], x: Tensor, axis: int | None) -> list[Tensor]:
    """Each table has one value, or one for each position on this axis of `x`."""
    inner = 0 if axis is None or not x.rank else x.rank - 1 - axis % x.rank
    return [table.reshape((-1, *(1,) * inner) if table.size > 1 else ()) for table in tables]


def requantize(device: Device, op: ops.Requantize) -> Step:
    return _step(REQUANTIZE, op, Decoder.of(op.x, op.out), Encoder.of(op.out, op.clip))


def add(device: Device, op: ops.Add) -> Step:
    return _step(ADD, op, Decoder.of(op.x, op.out), Decoder.of(op.y, op.out), Encoder.of(op.out, op.clip))


def mul(device: Device, op: ops.Mul) -> Step:
    decoders = (Decoder.of(encoding, encoding) for encoding in (op.x, op.y))
    return _step(MUL, op, *decoders, op.multiplier, Encoder.of(op.out, op.clip))


def lookup(device: Device, op: ops.Lookup) -> Step:
    return _step(LOOKUP[op.table.itemsize], op, constant(device, np.roll(op.table, flip_of(op.dtype))))


def quantize(device: Device, op: ops.Quantize) -> Step:
    return _converting(device, QUANTIZE, op, Encoder.of(Encoding.of(op.dtype, 1)))


def dequantize(device: Device, op: ops.Dequantize) -> Step:
    return _converting(device, DEQUANTIZE, op, flip_of(op.dtype))


def compare(device: Device, op: ops.Compare) -> Step:
    return _converting(device, COMPARE, op, flip_of(op.dtype), ANSWERS[op.relation])


def arithmetic(device: Device, op: ops.Arithmetic) -> Step:
    step = _step(ARITHMETIC, op, FUNCTIONS.index(op.function))
    return lambda builder, inputs, shape: step(builder, [inputs[0], inputs[-1]], shape)


def gate(device: Device, op: ops.Gated) -> Step:
    tables = [constant(device, table) for table in op.gate.in_steps_of(op.out)]
    return _with_tables(GATE, op, tables, op.axis, Curve.of(op.gate), Encoder.of(op.out))


def activation(device: Device, op: ops.FloatActivation) -> Step:
    function = ops.ACTIVATIONS.index(op.function)
    return _with_tables(ACTIVATION, op, [constant(device, op.alpha)], op.axis, op.beta, function)


def _step(entry: Entry, op: ops.Op, *settings: object) -> Step:
    return _with_tables(entry, op, (), None, *settings)


def _converting(device: Device, entries: Mapping[int, Entry], op: ops.Converting, *settings: object) -> Step:
    tables = [constant(device, table) for table in (op.encoding.scale, op.encoding.zero_point)]
    return _with_tables(entries[item_size(op.dtype)], op, tables, op.encoding.axis, *settings)


def _with_tables(
    entry: Entry, op: ops.Op, tables: Sequence[Tensor], axis: int | None, *settings: object
) -> Step:
    """The kernel's operands are the first input, `tables` that run along its `axis`, and any other inputs."""

    def step(builder: Builder, inputs: Sequence[Tensor], shape: Shape) -> Tensor:
        x, *others = inputs
        out = laid_out_like(inputs, shape, op.out_dtype)
        return builder.map(entry, out, [x, *along_axis(tables, x, axis), *others], *settings)

    return step
