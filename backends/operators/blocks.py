"""The fully connected layer of weight-only mode."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from quantkit.backends.operators.base import Facts, Shape, hollow
from quantkit.backends.operators.float_ops import Real
from quantkit.errors import DataError

BLOCK_WEIGHTS = ("int4", "uint4", "int8", "uint8")

GROUP = 32
"""The most features of a row that are quantized with one scale."""


def block_layout(features: int, block_size: int) -> str:
    """Whether a filter is a single block, is several whole ones, or ends in a short one."""
    return "single" if features == block_size else "short" if features % block_size else "whole"


@dataclass(frozen=True, eq=False, kw_only=True)
class BlockFc(Real):
    """`x @ weights`, for (features, filters) weights of one of `BLOCK_WEIGHTS`. `x` is quantized on the way.

    `scales` and `zero_points` are (blocks, filters), and the last block may be short.
    """

    name = "block_fc"
    weights: NDArray[Any]
    scales: NDArray[np.float32]
    zero_points: NDArray[Any] | None = None
    block_size: int

    @property
    def bits(self) -> int:
        return 4 if self.weights.dtype.name.endswith("4") else 8

    @property
    def is_signed(self) -> bool:
        return self.weights.dtype.name.startswith("int")

    @property
    def groups(self) -> list[range]:
        """The features that share a scale of the input. No group reaches into a second block."""
        features = range(len(self.weights))
        blocks = (features[at : at + self.block_size] for at in features[:: self.block_size])
        return [block[at : at + GROUP] for block in blocks for at in range(0, len(block), GROUP)]

    def output_shape(self, *shapes: Shape) -> Shape:
        features, filters = self.weights.shape
        if shapes[0][-1:] != (features,):
            raise DataError(f"expected {features} features on the last axis, but got shape {shapes[0]}")
        return (*shapes[0][:-1], filters)

    def facts(self) -> Facts:
        return {
            "blocks": block_layout(len(self.weights), self.block_size),
            "weights": self.weights.dtype.name,
            "weight_zero_point": self.zero_points is not None,
            "block_size": self.block_size,
        }

    def multiply_adds(self, *shapes: Shape) -> int:
        return math.prod(shapes[0][:-1]) * self.weights.size

    def without_weights(self) -> Self:
        zero_points = None if self.zero_points is None else hollow(self.zero_points)
        return replace(
            self, weights=hollow(self.weights), scales=hollow(self.scales), zero_points=zero_points
        )
