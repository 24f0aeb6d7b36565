"""The ops that treat each element alike, and concat."""

from __future__ import annotations

import math

import numpy as np

from quantkit.backends import operators as ops
from quantkit.backends.encoding import Encoding
from quantkit.backends.native import _core
from quantkit.backends.native.lowering.site import (
    Lowered,
    Prepare,
    Site,
    reading,
    rescaling,
    stored_offset,
    storing,
)
from quantkit.backends.native.tensor import Tensor


def _elementwise(kernel: _core.Kernel, encoding: Encoding | None = None) -> Lowered:
    """The scale and zero point of an `encoding` become operands, after the first input."""

    def emit(site: Site) -> Tensor:
        first, *others = site.inputs
        constants = []
        if encoding:
            scale, zero_point = encoding.broadcast(len(first.shape))
            constants = [
                site.builder.constant(np.asarray(values, np.float32))
                for values in (scale, zero_point + stored_offset(encoding))
            ]
        out = site.output_like_input()
        site.builder.emit(kernel, out, *(x.broadcast(site.shape) for x in (first, *constants, *others)))
        return out

    return emit


def add(op: ops.Add, prepare: Prepare) -> Lowered:
    return _elementwise(prepare("add", rescaling(op) | reading("y", op.y, op.out)))


def requantize(op: ops.Requantize, prepare: Prepare) -> Lowered:
    return _elementwise(prepare("requantize", rescaling(op)))


def quantize(op: ops.Quantize, prepare: Prepare) -> Lowered:
    return _elementwise(prepare("quantize", {}), op.encoding)


def dequantize(op: ops.Dequantize, prepare: Prepare) -> Lowered:
    return _elementwise(prepare("dequantize", {}), op.encoding)


def compare(op: ops.Compare, prepare: Prepare) -> Lowered:
    # The relation's answer when the left side is less, equal, greater, or not comparable.
    answers = getattr(np, op.relation)(0.0, [1.0, 0.0, -1.0, math.nan])
    outcomes = sum(1 << bit for bit, answer in enumerate(answers) if answer)
    return _elementwise(prepare("compare", {"outcomes": outcomes}), op.encoding)


def concat(op: ops.Concat, prepare: Prepare) -> Lowered:
    kernels = [
        None if part.same_as(op.out) else prepare("requantize", reading("x", part, op.out) | storing(op.out))
        for part in op.parts
    ]

    def emit(site: Site) -> Tensor:
        axis, start = op.axis % len(site.shape), 0
        largest = max(site.inputs, key=lambda x: x.shape[axis])
        out = site.output(site.layout or largest.order)
        for x, kernel in zip(site.inputs, kernels, strict=True):
            part = out.sliced(axis, start, x.shape[axis])
            start += x.shape[axis]
            if kernel:
                site.builder.emit(kernel, part, x)
            else:
                site.builder.copy(x, part)
        return out

    return emit
