"""Turns each Einsum that is a matrix product into a MatMul between Transposes and Reshapes."""

from __future__ import annotations

import math

import numpy as np

from quantkit.graph.expansion import Expansion
from quantkit.graph.inference import infer_types
from quantkit.graph.model import Graph, Node

_ELLIPSIS_LABELS = "0123456789"


def einsums_as_matmuls(graph: Graph) -> None:
    """One of more than two operands, or with a diagonal or a sum over one operand alone, stays as it is."""
    found = {node: labels for node in graph if (labels := _product_labels(node, graph))}
    for node, (left, right, result) in found.items():
        op, (a, b) = Expansion(node, graph), node.inputs
        if a in graph.constants:
            a, b, left, right = b, a, right, left
        is_layer = b in graph.constants and set(left).isdisjoint(set(right) & set(result))
        y, order = (_by_weights if is_layer else _of_activations)(op, a, left, b, right, result)
        op.finish([_ordered(op, y, order, result)])
    if found:
        infer_types(graph)


def _product_labels(node: Node, graph: Graph) -> tuple[str, str, str] | None:
    """A label for each axis of the two operands and of the result."""
    if node.kind != "Einsum" or node.excluded or len(node.inputs) != 2:
        return None
    equation, arrow, result = node.get("equation").replace(" ", "").partition("->")
    terms, kinds = equation.split(","), [graph.type_of(name) for name in node.inputs]
    if len(terms) != 2 or any(kind.dtype != np.float32 or kind.shape is None for kind in kinds):
        return None
    if not arrow:
        result = "..." + "".join(sorted(c for c in equation if c.isalpha() and equation.count(c) == 1))
    shapes = [kind.shape or () for kind in kinds]
    spans = [
        len(shape) - len(term) + 3 if "..." in term else 0 for shape, term in zip(shapes, terms, strict=True)
    ]
    left, right, result = (
        term.replace("...", _ELLIPSIS_LABELS[:span][::-1])
        for term, span in zip([*terms, result], [*spans, max(spans)], strict=True)
    )
    if [len(left), len(right)] != list(map(len, shapes)) or any(
        len(set(x)) < len(x) for x in (left, right, result)
    ):
        return None
    summed = set(left + right) - set(result)
    if not summed or not summed <= set(left) & set(right) or not set(result) <= set(left + right):
        return None
    pairs = ((shapes[0][left.index(label)], shapes[1][right.index(label)]) for label in summed)
    broadcasts = any(1 in pair and pair != (1, 1) for pair in pairs)
    return None if broadcasts else (left, right, result)


def _among(labels: str, others: str, *, present: bool = True) -> str:
    return "".join(label for label in labels if (label in others) == present)


def _ordered(op: Expansion, x: str, labels: str, wanted: str) -> str:
    return op.transposed(x, [labels.index(label) for label in wanted])


def _by_weights(op: Expansion, x: str, left: str, name: str, right: str, result: str) -> tuple[str, str]:
    """The weights become one matrix, as fc takes them. Gives the product and its labels."""
    rows, summed, columns = _among(left, result), _among(left, right), _among(result, right)
    weights = op.graph.constants[name].transpose([right.index(label) for label in summed + columns])
    depth, widths = math.prod(weights.shape[: len(summed)]), weights.shape[len(summed) :]
    x, kept = _ordered(op, x, left, rows + summed), (0,) * len(rows)
    if len(summed) > 1:
        x = op.reshaped(x, *kept, depth)
    y = op.main("MatMul", x, weights.reshape(depth, math.prod(widths)))
    return y if len(columns) == 1 else op.reshaped(y, *kept, *widths), rows + columns


def _of_activations(op: Expansion, a: str, left: str, b: str, right: str, result: str) -> tuple[str, str]:
    """Each operand's last free axis is that of its matrices. Its others broadcast, as batch axes do."""
    summed = _among(left, result, present=False)
    row = _among(result, right, present=False)[-1:] or "<"
    column = _among(result, left, present=False)[-1:] or ">"
    batch = _among(result, row + column, present=False)

    def matrices(x: str, labels: str, wanted: str) -> str:
        x = _ordered(op, x, labels, _among(wanted, labels))
        missing = [axis for axis, label in enumerate(wanted) if label not in labels]
        return op.along("Unsqueeze", x, missing) if missing else x

    if len(summed) == 1:
        a, b = matrices(a, left, batch + row + summed), matrices(b, right, batch + summed + column)
    else:
        a, b = matrices(a, left, batch + row + summed), matrices(b, right, batch + column + summed)
        a, b = (op.reshaped(x, *(0,) * (len(batch) + 1), -1) for x in (a, b))
        b = _ordered(op, b, batch + column + summed[0], batch + summed[0] + column)
    y, labels = op.main("MatMul", a, b), batch + row + column
    added = [axis for axis, label in enumerate(labels) if label not in result]
    return op.along("Squeeze", y, added) if added else y, _among(labels, result)
