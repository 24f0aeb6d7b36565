"""Expands Gelu, BiasGelu, FastGelu and QuickGelu."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from quantkit.graph.expansion import Expansion

Number = Callable[[float], Any]


def gelu(op: Expansion) -> list[str] | None:
    def gate(x: str, number: Number) -> str:
        return op.main("Erf", op("Div", x, number(math.sqrt(2))))

    return _gated(op, gate)


def fast_gelu(op: Expansion) -> list[str] | None:
    def gate(x: str, number: Number) -> str:
        cubic = op("Add", x, op("Mul", op("Pow", x, number(3)), number(0.044715)))
        return op.main("Tanh", op("Mul", cubic, number(math.sqrt(2 / math.pi))))

    return _gated(op, gate)


def _gated(op: Expansion, gate: Callable[[str, Number], str]) -> list[str] | None:
    """x * (1 + gate(x)) / 2, after any bias."""
    inputs = op.node.inputs
    if (dtype := op.type_of(inputs[-1]).dtype) is None:
        return None
    x, number = op("Add", *inputs) if inputs[1:] else inputs[0], dtype.type
    return [op("Mul", op("Mul", x, op("Add", gate(x, number), number(1))), number(0.5))]


def quick_gelu(op: Expansion) -> list[str] | None:
    x, alpha = op.node.inputs[0], op.node.get("alpha", 1.702)
    if alpha == 1:  # SiLU.
        return [op("Mul", x, op.main("Sigmoid", x))]
    if (dtype := op.type_of(x).dtype) is None:
        return None
    return [op("Mul", x, op.main("Sigmoid", op("Mul", x, dtype.type(alpha))))]
