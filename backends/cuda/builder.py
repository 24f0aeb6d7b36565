"""Collects the launches of a call, and makes the strided copies that any call may need."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, TypeVar, cast

from quantkit.backends.cuda.device import Device, Entry
from quantkit.backends.cuda.plan import Launch
from quantkit.backends.cuda.tensors import VECTOR_BYTES, Tensor
from quantkit.backends.cuda.walk import Operand, Walk, innermost_size, walk
from quantkit.backends.operators import Shape
from quantkit.backends.planning.copies import Copier

T = TypeVar("T")


class CopyArguments(NamedTuple):
    walk: Walk
    out: Operand
    x: Operand


WIDTHS = {1: "bytes", 2: "shorts", 4: "words", 8: "longs"}
COPY = {
    size: Entry("elementwise.cu", f"copy_{name}", CopyArguments, starts_early=True)
    for size, name in WIDTHS.items()
}
COPY_FEW_BYTES = COPY[1]._replace(name="copy_few_bytes")
_FEW = 4


class Builder(Copier[Tensor]):
    """The calls of one plan share `made`."""

    def __init__(self, made: dict[Hashable, Any]) -> None:
        self.launches: list[Launch] = []
        self._made = made

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` computes, unless an earlier call of the plan has done the same."""
        if key not in self._made:
            self._made[key] = make()
        return cast(T, self._made[key])

    def map(self, entry: Entry, out: Tensor, inputs: Sequence[Tensor], *settings: object) -> Tensor:
        """Launches an elementwise kernel, whose inputs are broadcast to `out`."""
        run = VECTOR_BYTES // max(x.itemsize for x in inputs)
        self.launches += walk(entry, [out, *inputs], settings, run, blocks_per_run=Fraction(1, entry.threads))
        return out

    def copy(self, source: Tensor, target: Tensor) -> Tensor:
        if source.itemsize == 1 and innermost_size([target, source]) <= _FEW:
            self.launches += walk(
                COPY_FEW_BYTES, [target, source], (), _FEW, Fraction(1, COPY_FEW_BYTES.threads)
            )
            return target
        return self.map(COPY[source.itemsize], target, [source])


Step = Callable[[Builder, Sequence[Tensor], Shape], Tensor]
"""Adds the launches that compute an output of the given shape from the inputs, and returns it."""

Prepare = Callable[[Device, Any], Step]
"""Uploads the constants of an op."""
