"""Run-time fallback to the float engine, for shapes that ONNX allows and a kernel does not take.

Only a run shows that a tensor is empty, or that a size is 1 and broadcasts where a fused op cannot.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from quantkit.backends.interface import Array, Call, Segment
from quantkit.backends.operators import FromShapes, ShapeLimitError
from quantkit.backends.planning.views import View
from quantkit.capabilities.matrix import capabilities
from quantkit.errors import DataError, QuantkitError
from quantkit.graph.float_engine import FloatEngine
from quantkit.runtime.fallback import Fallback, FallbackPolicy
from quantkit.runtime.retained import RetainedModel

_REASON = "its kernel does not take the shapes that this run gives it"


class UnsupportedShape(DataError):
    """`call` does not take its shapes, though the nodes that it stands for might."""

    call: Call
    reason: str


def guarded(
    program: Callable[[list[Array]], list[Array]], segment: Segment, arrays: list[Array]
) -> list[Array]:
    """Runs a segment's program, or raises `UnsupportedShape`."""
    for array in arrays:
        if not array.size:
            if _takes_empties(segment, arrays):
                break
            return _nothing(segment, arrays)
    try:
        return program(arrays)
    except DataError as error:
        raise _diagnosed(error, segment, arrays) from error.__cause__


def _takes_empties(segment: Segment, arrays: list[Array]) -> bool:
    """Whether the empty inputs only lend their shapes, or go to ops that take a decoder's first cache."""
    empty = {name for name, array in zip(segment.inputs, arrays, strict=True) if not array.size}
    for call in segment.calls:
        read = len(call.op.in_dtypes) if isinstance(call.op, FromShapes | View) else None
        if any(
            name in empty and at not in call.op.may_be_empty for at, name in enumerate(call.inputs[:read])
        ):
            return False
    return True


def _nothing(segment: Segment, arrays: list[Array]) -> list[Array]:
    """Kernels take no empty tensor, but a model may make one, as a detector does that finds nothing."""
    try:
        shapes = segment.shapes([array.shape for array in arrays])
    except DataError as error:
        raise _diagnosed(error, segment, arrays) from None
    if any(math.prod(shapes[name]) for name in segment.outputs):
        name = next(name for name in segment.inputs if not math.prod(shapes[name]))
        reader = next(call for call in segment.calls if name in call.inputs)
        raise _unsupported(
            f"Tensor {name!r} is empty (shape {shapes[name]}); kernels need at least one value.",
            reader,
            "empty",
        )
    dtypes = {call.output: call.op.out_dtype for call in segment.calls}
    return [np.empty(shapes[name], dtypes[name]) for name in segment.outputs]


def _diagnosed(error: DataError, segment: Segment, arrays: list[Array]) -> DataError:
    shapes = {name: array.shape for name, array in zip(segment.inputs, arrays, strict=True)}
    for call in segment.calls:
        try:
            shapes[call.output] = call.output_shape(*(shapes[name] for name in call.inputs))
        except ShapeLimitError as broken:
            return _unsupported(error.message, call, broken.limit)
        except DataError:
            break
    return error


def _unsupported(message: str, call: Call, limit: str) -> DataError:
    """A plain error, unless the matrix lists the limit for the call's op."""
    stated = capabilities().tables.limits.get(limit)
    if stated is None or not stated.applies(call.op.name, str(call.kernel).partition(".")[0]):
        return DataError(message, node=call.node)
    unsupported = UnsupportedShape(message, node=call.node)
    unsupported.call, unsupported.reason = call, stated.reason
    return unsupported


class ShapeFallback:
    """Runs the whole model in float."""

    def __init__(self, model: RetainedModel, backend: str, policy: FallbackPolicy, threads: int) -> None:
        self._model, self._backend, self._policy, self._threads = model, backend, policy, threads

    def __call__(self, feeds: dict[str, Array], unsupported: UnsupportedShape) -> dict[str, Array]:
        try:
            outputs = self._engine.by_name(feeds)
        except QuantkitError as error:  # The inputs are simply wrong, and the kernel's message says how.
            raise DataError(unsupported.message, node=unsupported.node) from error
        op, instead = unsupported.call.op, "runs the whole model on the float engine for such inputs"
        reason = f"{_REASON} ({unsupported.reason})"
        node = unsupported.call.node
        self._policy.report(Fallback(op.name, op.cell_dtype, self._backend, reason, instead, node))
        return outputs

    @cached_property
    def _engine(self) -> FloatEngine:
        graph = self._model.graph()
        return FloatEngine(graph, list(dict.fromkeys(graph.outputs)), threads=self._threads, optimize=False)
