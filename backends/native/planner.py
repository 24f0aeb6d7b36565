"""Plans a segment for inputs of given shapes and strides: layouts, copies, and places in the arena.

The sizes may be symbols (`planning/symbols.py`), here and in every lowering and `output_shape`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantkit.backends import operators as ops
from quantkit.backends.interface import Call, Segment, blame, describe
from quantkit.backends.native import _core
from quantkit.backends.native.batching import slice_size
from quantkit.backends.native.builder import Attributes, Builder
from quantkit.backends.native.fusion import Work, fused
from quantkit.backends.native.layouts import feeding_windows, output_order
from quantkit.backends.native.lowering import FAMILIES
from quantkit.backends.native.lowering.site import Lowered, Site, stored_offset
from quantkit.backends.planning.strided import (
    Buffer,
    Order,
    Strided,
    channels_last,
    inverse,
    item_size,
    row_major,
)
from quantkit.backends.planning.symbols import cached_by_shape, example
from quantkit.backends.planning.views import View
from quantkit.errors import DataError

_BYTES_PER_STEP = 1500
_BYTES_PER_PIXEL = 12
"""A conv with a window lists its tiles."""


class Input(NamedTuple):
    shape: ops.Shape
    strides: tuple[int, ...]
    dtype: np.dtype[Any]


class Output(NamedTuple):
    """Allocated row-major in `stored_shape`, and handed over transposed by `axes`, if there are any."""

    stored_shape: ops.Shape
    dtype: str
    axes: Order | None


class Frame(NamedTuple):
    """A plan without its steps. The arrays of a run are the inputs, the outputs, and then the constants."""

    batching: tuple[int, int, Sequence[int]]
    """The samples, how many to take at a time, and each array's bytes from one sample to the next."""
    outputs: Sequence[Output]
    constants: Sequence[NDArray[Any]]
    call_of_step: Sequence[int]
    largest_call: int
    """The one to name when memory runs out."""
    table_bytes: int
    """Roughly what the compiled steps take."""


PlacedStep = tuple[_core.Kernel, list[tuple[int, int, int, ops.Shape, ops.Shape]], Attributes]
"""A kernel, its operands (array, offset, item size, shape and strides, in bytes), and its attributes."""


class Planner:
    """Packs the weights at once, and keeps only their shapes."""

    def __init__(self, segment: Segment, threads: int, copy_isa: str) -> None:
        store = _core.WeightStore(sum(map(_packed_size, segment.calls)))
        self._lowered = [
            (work.number, work.call.inputs, work.call.output, _lower(work, store, threads))
            for work in fused(segment)
        ]
        self.segment = segment.without_weights()
        self.finite: set[str] = set()
        """The inputs that `quantize` checks for NaN and infinity."""
        self.threads = threads
        self._feeds_window = feeding_windows(segment)
        self._dtypes = lru_cache(1)(partial(_dtypes, self.segment))
        self._tiled = [call.output for call in segment.calls if _lists_tiles(call.op)]
        self._copy_kernel = cache(
            lambda size, flip: _core.prepare(
                "copy", copy_isa, {"item_size": size, "flip": flip}, _core.WeightStore(0)
            )
        )

    def draft(self, inputs: Sequence[Input]) -> tuple[Frame, list[PlacedStep]]:
        segment = self.segment
        whole_shapes = segment.shapes([x.shape for x in inputs])
        dtypes = self._dtypes(*(x.dtype for x in inputs))
        size = slice_size(segment, whole_shapes, self.threads)
        shapes = {name: (size, *shape[1:]) if size else shape for name, shape in whole_shapes.items()}

        builder = Builder(self._copy_kernel, first_free_slot=len(inputs) + len(segment.outputs))
        with self._blaming(builder):
            tensors = self._emit(builder, inputs, shapes, dtypes)

        outputs, sample_strides = [], [x.strides[0] if size else 0 for x in inputs]
        for slot, name in enumerate(segment.outputs, len(inputs)):
            tensor = tensors[name]
            order = output_order(tensor, batch_first=size is not None)
            _deliver(builder, tensor, order, slot, flip=stored_offset(dtypes[name]) > 0)
            axes = None if order == row_major(tensor.rank) else inverse(order)
            outputs.append(Output(tuple(whole_shapes[name][axis] for axis in order), dtypes[name], axes))
            sample_strides.append(tensor.itemsize * math.prod(tensor.shape[1:]) if size else 0)

        samples, steps = inputs[0].shape[0] if size else 1, builder.steps
        largest = max(steps, key=lambda step: example(step.operands[0].buffer.size)).call if steps else 0
        pixels = sum(math.prod(shapes[name]) // shapes[name][1] for name in self._tiled)
        frame = Frame(
            batching=(samples, size or 1, sample_strides + [0] * len(builder.constants)),
            outputs=outputs,
            constants=builder.constants,
            call_of_step=[step.call for step in steps],
            largest_call=largest,
            table_bytes=_BYTES_PER_STEP * (1 + len(steps)) + _BYTES_PER_PIXEL * pixels,
        )
        return frame, list(self._placed(builder))

    def _emit(
        self,
        builder: Builder,
        inputs: Sequence[Input],
        shapes: Mapping[str, ops.Shape],
        dtypes: Mapping[str, str],
    ) -> dict[str, Strided]:
        tensors = {}
        for slot, (name, x) in enumerate(zip(self.segment.inputs, inputs, strict=True)):
            strides = tuple([stride // x.dtype.itemsize for stride in x.strides])
            tensor = Strided(Buffer(0), dtypes[name], shapes[name], strides)
            builder.slots[tensor.buffer] = slot
            if stored_offset(dtypes[name]):
                order = self._layout(name, tensor.shape) or tensor.order
                tensor = builder.copy(tensor, Strided.new(tensor.dtype, tensor.shape, order), flip=True)
            tensors[name] = tensor
        for builder.call, reads, name, lowered in self._lowered:
            shape, operands = shapes[name], [tensors[x] for x in reads]
            site = Site(builder, operands, shape, dtypes[name], self._layout(name, shape))
            tensors[name] = lowered(site)
        return tensors

    @contextmanager
    def _blaming(self, builder: Builder) -> Iterator[None]:
        """Like `blame` round each call, at no cost until one fails."""
        try:
            yield
        except Exception:
            with blame(self.segment.calls[builder.call], "native"):
                raise

    def _layout(self, name: str, shape: ops.Shape) -> Order | None:
        return channels_last(len(shape)) if name in self._feeds_window else None

    def _placed(self, builder: Builder) -> Iterator[PlacedStep]:
        homes = {buffer: (0, offset) for buffer, offset in builder.arena_offsets().items()}
        homes |= {buffer: (1 + slot, 0) for buffer, slot in builder.slots.items()}
        for step in builder.steps:
            views = []
            for x in step.operands:
                (array, start), (size, strides) = homes[x.buffer], _in_bytes(x.dtype, x.strides)
                views += [(array, start + size * x.offset, size, x.shape, strides)]
            call = self.segment.calls[step.call]
            checks = call.inputs[0] in self.finite and isinstance(call.op, ops.Quantize)
            yield step.kernel, views, step.attributes | {"check_finite": True} if checks else step.attributes


@cached_by_shape
def _in_bytes(dtype: str, strides: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
    return item_size(dtype), tuple(item_size(dtype) * stride for stride in strides)


def _lower(work: Work, store: _core.WeightStore, threads: int) -> Lowered:
    call = work.call
    if isinstance(view := call.op, View):
        return lambda site: view.apply(site.inputs[0], site.shape, site.builder.reshape)
    assert call.kernel is not None
    with blame(call, "native"):
        _, family, isa = call.kernel.split(".")
        return (work.lower or FAMILIES[family])(
            call.op, lambda name, given: _core.prepare(name, isa, given | {"threads": threads}, store)
        )


def _packed_size(call: Call) -> int:
    """A generous guess, which costs nothing: pages that stay untouched take no memory."""
    op = call.op
    if isinstance(op, ops.Weighted):
        return (op.weights.size // op.out_channels + 128) * (op.out_channels + 16)
    if isinstance(op, ops.BlockFc):
        return 40 * len(op.groups) * (len(op.weights.T) + 32)
    return op.table.nbytes if isinstance(op, ops.Gather) else 0


def _lists_tiles(op: ops.Op) -> bool:
    if not isinstance(op, ops.Windowed) or op.grouping == "depthwise":
        return False
    return max(*op.window.kernel, *op.window.strides) > 1


def _dtypes(segment: Segment, *inputs: np.dtype[Any]) -> dict[str, str]:
    """The type of every tensor, or a `DataError` if a kernel would misread one."""
    dtypes = {name: str(dtype) for name, dtype in zip(segment.inputs, inputs, strict=True)}
    for call in segment.calls:
        for name, expected in zip(call.inputs, call.op.in_dtypes, strict=False):
            if dtypes[name] != expected:
                message = f"At {describe(call)}: expected {expected} values, but got {dtypes[name]}."
                raise DataError(message, node=call.node or None, backend="native")
        dtypes[call.output] = call.op.out_dtype
    return dtypes


def _deliver(builder: Builder, tensor: Strided, order: Order, slot: int, *, flip: bool) -> None:
    """Has the producer write straight into the caller's array if it can, and otherwise copies."""
    target = Strided.new(tensor.dtype, tensor.shape, order)
    fits = tensor.dense(order) and tensor.buffer.size == target.buffer.size
    if flip or not fits or tensor.buffer in builder.slots:
        tensor = builder.copy(tensor, target, flip=flip)
    builder.slots[tensor.buffer] = slot
