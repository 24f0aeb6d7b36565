"""Turns a segment into a plan for each layout of its inputs."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from quantkit.backends.cuda.builder import Builder, Step
from quantkit.backends.cuda.device import Device, kernel_error
from quantkit.backends.cuda.plan import Launch, Plan, constant
from quantkit.backends.cuda.tensors import Tensor
from quantkit.backends.cuda.transfer import Transfers
from quantkit.backends.interface import Call, Segment, blame
from quantkit.backends.operators import CausalAttention, Shape
from quantkit.backends.planning.batching import is_samplewise
from quantkit.backends.planning.strided import order_of
from quantkit.errors import DataError

Layout = tuple[Shape, tuple[int, ...], np.dtype[Any]]
"""The shape, strides and type of an input."""

Target = tuple[int, tuple[int, ...]]
"""The index of an output, and the strides of the caller's array for it."""


class Planner:
    """`steps` has one for each call of the segment, with its weights on the card."""

    def __init__(self, device: Device, segment: Segment, steps: Sequence[Step]) -> None:
        self._device, self._segment, self._steps = device, segment.without_weights(), steps
        self._constants = {name: constant(device, values) for name, values in segment.constants.items()}
        self._finite: set[str] = set()
        self.caches = _caches(segment)

    def refuse_non_finite(self, names: Collection[str]) -> set[str]:
        reads = (
            pair for call in self._segment.calls for pair in zip(call.inputs, call.op.in_dtypes, strict=False)
        )
        floats = {name for name, dtype in reads if dtype == "float32"}
        self._finite = floats.intersection(names, self._segment.inputs)
        return set(self._finite)

    def is_separable(self, shapes: Sequence[Shape], size: int) -> bool:
        """Whether inputs of these shapes may run `size` samples at a time."""
        segment, samples = self._segment, shapes[0][0]
        whole = segment.shapes(shapes)
        if segment.constants or not is_samplewise(segment, whole):
            return False
        try:
            parts = {
                n: segment.shapes([(n, *shape[1:]) for shape in shapes])
                for n in (size, samples % size or size)
            }
        except DataError:
            return False
        return all(part[name] == (n, *whole[name][1:]) for n, part in parts.items() for name in whole)

    def plan(self, layouts: Sequence[Layout], borrowed: Collection[int], targets: Sequence[Target]) -> Plan:
        """`borrowed` are those of the `caches` that are on the card."""
        segment, device = self._segment, self._device
        shapes = segment.shapes([shape for shape, _, _ in layouts])
        transfers = Transfers(device, len(segment.inputs) + len(segment.outputs))
        tensors, unread = dict(self._constants), {}
        for index, (name, (shape, strides, dtype)) in enumerate(zip(segment.inputs, layouts, strict=True)):
            if name not in tensors:
                x = tensors[name] = Tensor.new(dtype.name, shape, order_of(shape, strides))
                if x.size and index in borrowed and x.is_contiguous_along(-1) and name not in self._finite:
                    tensors[name] = transfers.borrow(index, x)
                elif x.size:
                    unread[name] = index

        orders = {index: order_of(shapes[segment.outputs[index]], strides) for index, strides in targets}
        launches, made = [(segment.calls[0], transfers.fetch)], dict[Hashable, Any]()
        with device.working():
            for call, step in zip(segment.calls, self._steps, strict=True):
                with _building(call, launches, Builder(made)) as builder:
                    for name in call.inputs[: len(call.op.in_dtypes)]:
                        if name in unread:
                            finite = name in self._finite
                            builder.launches.append(
                                transfers.inward(unread.pop(name), tensors[name], name, finite)
                            )
                    out = step(builder, [tensors[name] for name in call.inputs], shapes[call.output])
                    tensors[call.output] = out
                    if call.output in segment.outputs:
                        index = segment.outputs.index(call.output)
                        dense = builder.arrange(out, orders.get(index, out.order))
                        builder.launches.append(transfers.outward(index, dense))
        return Plan(launches, transfers.inputs, sorted(transfers.outputs, key=lambda port: port.index))


def _caches(segment: Segment) -> list[int]:
    """The inputs that only attention reads, as earlier keys or values."""
    cached, others = set[str](), set[str]()
    for call in segment.calls:
        for at, name in enumerate(call.inputs[: len(call.op.in_dtypes)]):
            is_cache = isinstance(call.op, CausalAttention) and call.op.cached and at in (3, 4)
            (cached if is_cache else others).add(name)
    return [index for index, name in enumerate(segment.inputs) if name in cached and name not in others]


@contextmanager
def _building(call: Call, launches: list[tuple[Call, Launch]], builder: Builder) -> Iterator[Builder]:
    with blame(call, "cuda"):
        try:
            yield builder
        except MemoryError as error:  # Some steps upload a table for each shape.
            raise kernel_error("run the model", error) from error
    launches += ((call, launch) for launch in builder.launches)
