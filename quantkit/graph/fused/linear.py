"""Expands FusedConv, FusedGemm and FusedMatMul."""

from __future__ import annotations

from typing import Any

import numpy as np

from quantkit.graph.expansion import Expansion
from quantkit.graph.model import Node

# Each with its parameters, in the order of FusedConv's `activation_params`.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}
_CLIP_LIMITS_AS_INPUTS_OPSET = 11


def conv(op: Expansion) -> list[str] | None:
    node, activation = op.node, op.node.get("activation")
    names, values = _ACTIVATIONS.get(activation or "Relu"), node.get("activation_params", [])
    dtype = op.type_of(node.inputs[1]).dtype
    if names is None or len(values) < len(names) or dtype is None:
        return None
    y = op.main("Conv", *filter(None, node.inputs[:3]), **_own_attributes(node))
    if node.input(3):
        y = op("Add", y, node.inputs[3])
    if activation == "Clip" and op.graph.opset >= _CLIP_LIMITS_AS_INPUTS_OPSET:
        return [op("Clip", y, *np.array(values[:2], dtype))]
    return [op(activation, y, **dict(zip(names, values, strict=False))) if activation else y]


def gemm(op: Expansion) -> list[str] | None:
    node, activation = op.node, op.node.get("activation")
    parameters = {name: node.get(f"activation_{name}") for name in _ACTIVATIONS.get(activation, ())}
    if activation not in _ACTIVATIONS or None in parameters.values():
        return None
    return [op(activation, op.main("Gemm", *node.inputs, **_own_attributes(node)), **parameters)]


def _own_attributes(node: Node) -> dict[str, Any]:
    return {name: node.get(name) for name in node.attributes if not name.startswith("activation")}


def matmul(op: Expansion) -> list[str] | None:
    node, alpha = op.node, op.node.get("alpha", 1.0)
    perms = [_permutation(op, side, name) for side, name in zip("AB", node.inputs, strict=True)]
    dtype = op.graph.type_of(node.inputs[1]).dtype or op.type_of(node.inputs[0]).dtype
    if None in perms or dtype is None:
        return None
    y = op.main("MatMul", *(op.transposed(x, perm or ()) for x, perm in zip(node.inputs, perms, strict=True)))
    return [y if alpha == 1 else op("Mul", y, np.array(alpha, dtype))]


def _permutation(op: Expansion, side: str, name: str) -> list[int] | None:
    """What brings an operand into MatMul's order; None if that takes a rank that is not known."""
    swapped, rows_first = op.node.get(f"trans{side}"), op.node.get(f"transBatch{side}")
    if not (swapped or rows_first):
        return []
    if (rank := op.type_of(name).rank) is None:
        return None
    perm = [*range(1, rank - 1), 0, rank - 1] if rows_first and rank > 1 else list(range(rank))
    return perm[:-2] + perm[:-3:-1] if swapped else perm
