"""The 16-bit ops in which each output depends on one value of each input, and those made of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from quantkit.backends import operators as ops
from quantkit.backends.cuda import masks
from quantkit.backends.cuda.builder import Builder, Prepare, Step
from quantkit.backends.cuda.device import Device, Entry
from quantkit.backends.cuda.elementwise import laid_out_like
from quantkit.backends.cuda.plan import constant
from quantkit.backends.cuda.tensors import Tensor
from quantkit.backends.cuda.walk import Operand, Walk
from quantkit.backends.cuda.wide.structs import WideDecoder, WideEncoder, by_runs
from quantkit.backends.encoding import FLOAT, NO_CLIP, Encoding
from quantkit.backends.operators import Shape

_REQUANTIZE, _ADD, _MULTIPLY = range(3)


class RescaleArguments(NamedTuple):
    walk: Walk
    out: Operand
    x: Operand
    y: Operand
    function: int
    x_decoder: WideDecoder
    y_decoder: WideDecoder
    encoder: WideEncoder


class WideLookupArguments(NamedTuple):
    walk: Walk
    out: Operand
    x: Operand
    table: Tensor
    entry_size: int
    decoder: WideDecoder


RESCALE = Entry("wide.cu", "rescale_wide", RescaleArguments, starts_early=True)
LOOKUP = Entry("wide.cu", "lookup_wide", WideLookupArguments)


def _rescaling(op: ops.Rescaling, function: int, x: WideDecoder, y: WideDecoder) -> Step:
    def step(builder: Builder, inputs: Sequence[Tensor], shape: Shape) -> Tensor:
        out, encoder = laid_out_like(inputs, shape, op.out_dtype), WideEncoder.of(op.out, op.clip)
        return by_runs(builder, RESCALE, out, [inputs[0], inputs[-1]], function, x, y, encoder)

    return step


def requantize(device: Device, op: ops.Requantize) -> Step:
    return _rescaling(op, _REQUANTIZE, *[WideDecoder.to(op.x, op.out)] * 2)


def add(device: Device, op: ops.Add) -> Step:
    return _rescaling(op, _ADD, WideDecoder.to(op.x, op.out), WideDecoder.to(op.y, op.out))


def mul(device: Device, op: ops.Mul) -> Step:
    return _rescaling(op, _MULTIPLY, WideDecoder.of(op.x, op.multiplier), WideDecoder.of(op.y))


def requantize_into(builder: Builder, target: Tensor, x: Tensor, encoding: Encoding, out: Encoding) -> Tensor:
    decoder = WideDecoder.to(encoding, out)
    return by_runs(builder, RESCALE, target, [x, x], _REQUANTIZE, decoder, decoder, WideEncoder.of(out))


def lookup(device: Device, op: ops.Lookup) -> Step:
    settings = constant(device, op.table), op.table.itemsize, WideDecoder.of(Encoding.of(op.dtype, 1))
    return lambda builder, inputs, shape: by_runs(
        builder, LOOKUP, laid_out_like(inputs, shape, op.out_dtype), inputs, *settings
    )


def rounded(prepare: Prepare, device: Device, op: ops.Softmax | ops.Gated | ops.MatMul) -> Step:
    """A float op's own kernel gives steps of the output, and a second rounds them."""
    unrounded: dict[str, Any] = {"out": Encoding.of("float32", op.out.scale)}
    encoder = WideEncoder.of(op.out)
    if isinstance(op, ops.MatMul):
        unrounded["clip"], encoder = NO_CLIP, WideEncoder.of(op.out, op.clip)
    in_steps = prepare(device, replace(op, **unrounded))

    def step(builder: Builder, inputs: Sequence[Tensor], shape: Shape) -> Tensor:
        x, decoder = in_steps(builder, inputs, shape), WideDecoder.of(FLOAT)
        target = laid_out_like([x], shape, op.out_dtype)
        return by_runs(builder, RESCALE, target, [x, x], _REQUANTIZE, decoder, decoder, encoder)

    return step


def gather(device: Device, op: ops.Gather) -> Step:
    """Such tables are rare, so the card holds their real values."""
    scale, zero_point = op.encoding.broadcast(2)
    table = constant(device, (op.table - zero_point).astype(np.float32) * scale)
    take = masks.take(
        device, ops.Take(element="float32", index_type=op.index_type), op.without_weights().out_of_range
    )
    return lambda builder, inputs, shape: take(builder, [table, inputs[0]], shape)
