"""Which layout the consumers of a tensor would like, and in which an output is handed over."""

from __future__ import annotations

from quantkit.backends import operators as ops
from quantkit.backends.interface import Segment
from quantkit.backends.native.tensor import Order, Tensor

_WINDOWED = (ops.Conv, ops.ConvTranspose, ops.MaxPool, ops.AvgPool, ops.Resize)
_ANY_LAYOUT = (
    ops.Add, ops.Mul, ops.Lookup, ops.Requantize, ops.Converting, ops.Gated, ops.Arithmetic,
    ops.Concat, ops.Pad, ops.Slice,
)  # fmt: skip


def feeding_windows(segment: Segment) -> set[str]:
    """The tensors that a window slides over, directly or through ops that keep the layout."""
    names: set[str] = set()
    for call in reversed(segment.calls):
        if isinstance(call.op, _WINDOWED) or (call.output in names and isinstance(call.op, _ANY_LAYOUT)):
            names.update(call.inputs[: len(call.op.in_dtypes)])  # Further inputs lend only their shapes.
    return names


def output_order(tensor: Tensor, *, batch_first: bool) -> Order:
    order = tuple(range(len(tensor.shape)))
    if not tensor.is_dense(order):
        order = tensor.order
    return (0, *(axis for axis in order if axis != 0)) if batch_first else order
