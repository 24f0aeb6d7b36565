"""Ops that multiply two activations."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from quantkit.backends.encoding import Encoding
from quantkit.backends.operators.base import (
    Rescaling,
    Shape,
    broadcast_shapes,
)
from quantkit.errors import DataError

MAX_DEPTH = (2**31 - 1) // 255**2
"""The longest sum of 8-bit products that always fits an int32."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Product(Rescaling):
    """`alpha` is a positive constant factor, such as that of attention scores."""

    y: Encoding
    alpha: float = 1.0

    @property
    def in_dtypes(self) -> tuple[str, ...]:
        return self.x.dtype, self.y.dtype

    @property
    def multiplier(self) -> float:
        return float(
            np.float32(float(self.x.scale) * float(self.y.scale) * self.alpha / float(self.out.scale))
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class MatMul(Product):
    """Over the last two axes, with the others broadcast. `x` and `y` are both integers, or both FLOAT."""

    name = "matmul"

    def output_shape(self, *shapes: Shape) -> Shape:
        x, y = shapes
        if min(len(x), len(y)) < 2 or x[-1] != y[-2]:
            raise DataError(f"shapes {x} and {y} are not matrices that can be multiplied")
        if x[-1] > MAX_DEPTH and not self.x.is_float:
            raise DataError(f"a sum of {x[-1]} products could overflow int32; keep this node in float")
        return (*broadcast_shapes(x[:-2], y[:-2]), x[-2], y[-1])
