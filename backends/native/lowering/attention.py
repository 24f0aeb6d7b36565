"""matmul, softmax and matmul again as one step, wherever nothing else reads what lies between them.

The scores grow with the square of the sequence. This way they take no room in the arena, and stay in cache.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from quantkit.backends import operators as ops
from quantkit.backends.interface import Segment
from quantkit.backends.native import _core
from quantkit.backends.native.lowering import rows
from quantkit.backends.native.lowering.site import Lowered, Site
from quantkit.backends.native.tensor import Storage, Tensor


@dataclass(eq=False)
class _Postponed(Storage):
    """A result that no step writes. It hands its call's inputs on to the step that does the work."""

    inputs: Sequence[Tensor] = ()


def _postpone(site: Site) -> Tensor:
    return Tensor(_Postponed(0, inputs=site.inputs), site.item_size, site.shape, ())


def _inputs_of(x: Tensor) -> Sequence[Tensor]:
    assert isinstance(x.storage, _Postponed)
    return x.storage.inputs


def fused(segment: Segment) -> Iterator[tuple[int, Lowered]]:
    """The indices of the calls that take part, each with the lowering that replaces its own."""
    calls = segment.calls
    readers = Counter([*segment.outputs, *(name for call in calls for name in call.inputs)])
    producer = {call.output: index for index, call in enumerate(calls) if readers[call.output] == 1}
    taken = set()
    for last, call in enumerate(calls):
        if not isinstance(call.op, ops.MatMul) or (middle := producer.get(call.inputs[0])) is None:
            continue
        softmax = calls[middle].op
        if not isinstance(softmax, ops.Softmax) or (first := producer.get(calls[middle].inputs[0])) is None:
            continue
        if isinstance(scoring := calls[first].op, ops.MatMul) and first not in taken and call.kernel:
            taken.add(last)
            isa = call.kernel.rpartition(".")[2]
            yield from (
                (first, _postpone),
                (middle, _postpone),
                (last, _attention(scoring, softmax, call.op, isa)),
            )


def _attention(scoring: ops.MatMul, softmax: ops.Softmax, mixing: ops.MatMul, isa: str) -> Lowered:
    constants = rows.softmax_attributes(softmax)
    for prefix, op in (("scoring", scoring), ("mixing", mixing)):
        constants |= {f"{prefix}_{name}": value for name, value in rows.matmul_attributes(op).items()}
    kernel = _core.prepare("attention", isa, constants, _core.WeightStore(0))

    def emit(site: Site) -> Tensor:
        shares, values = site.inputs
        scores, *masks = _inputs_of(shares)
        queries, keys = _inputs_of(scores)
        height, width = shares.shape[-2:]  # A mask may be larger than the scores.
        operands = [
            rows.left_side(site, queries, (height, queries.shape[-1])),
            rows.right_side(site, keys, (keys.shape[-2], width)),
            values := rows.right_side(site, values, values.shape[-2:]),
            *(rows.left_side(site, mask, (height, width)) for mask in masks),
        ]
        out = rows.product_output(site, values)
        site.builder.emit(kernel, out, *operands)
        return out

    return emit
