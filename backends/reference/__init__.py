"""Plain NumPy: the oracle that every other backend must equal, byte for byte."""

from __future__ import annotations

from collections.abc import Sequence

from quantkit.backends.interface import Allocator, Array
from quantkit.backends.operators import Op, Shape
from quantkit.backends.reference.kernels import KERNELS, evaluate
from quantkit.backends.stepwise import Kernel, StepwiseBackend


class ReferenceBackend(StepwiseBackend):
    name = "reference"

    def features(self) -> frozenset[str]:
        return frozenset()

    def kernel_ids(self) -> frozenset[str]:
        return frozenset(f"reference.{op}" for op in KERNELS)

    def prepare(self, kernel: str, op: Op, threads: int) -> Kernel:
        def run(inputs: Sequence[Array], shape: Shape, empty: Allocator) -> Array:
            out = empty(shape, op.out_dtype)
            out[...] = evaluate(op, *inputs)
            return out

        return run


def load() -> ReferenceBackend:
    return ReferenceBackend()
