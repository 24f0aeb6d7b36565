"""Turns ONNX's reshaping nodes, and the shape arithmetic before them, into rules over input shapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.backends.operators import Shape, ShapeRule, normalize_axis
from quantkit.errors import DataError
from quantkit.graph.attributes import integers
from quantkit.graph.model import Graph, Node
from quantkit.graph.tensors import numpy_dtype

RESHAPES = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"}

_MAX_ARITHMETIC_NODES = 256

Values = NDArray[Any]


def _slice(node: Node, x: Values, *bounds: Values | None) -> Values:
    # Sizes form a vector, so there is one axis to slice.
    starts, ends, _, steps = (
        (*bounds, None, None)[:4] if bounds else (node.get("starts"), node.get("ends"), 0, None)
    )
    assert starts is not None and ends is not None  # noqa: PT018
    return x[int(starts[0]) : int(ends[0]) : 1 if steps is None else int(steps[0])]


def _axes(node: Node, axes: Values | None) -> tuple[int, ...]:
    return tuple(node.get("axes", ()) if axes is None else axes.reshape(-1).tolist())


def _divide(node: Node, a: Values, b: Values) -> Any:
    return a / b if a.dtype.kind == "f" else np.trunc(a / b).astype(a.dtype)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": lambda node, a, b: a + b,
    "Cast": lambda node, x: x.astype(numpy_dtype(node.get("to"))),
    "Ceil": lambda node, x: np.ceil(x),
    "Concat": lambda node, *parts: np.concatenate(parts, node.get("axis")),
    "Div": _divide,
    "Floor": lambda node, x: np.floor(x),
    "Gather": lambda node, x, indices: np.take(x, indices, node.get("axis", 0)),
    "Identity": lambda node, x: x,
    "Mul": lambda node, a, b: a * b,
    "Reshape": lambda node, x, shape: x.reshape(shape),
    "Slice": _slice,
    "Squeeze": lambda node, x, axes=None: np.squeeze(x, _axes(node, axes) or None),
    "Sub": lambda node, a, b: a - b,
    "Unsqueeze": lambda node, x, axes=None: np.expand_dims(x, _axes(node, axes)),
}


@dataclass(frozen=True)
class Reshaping:
    """`rule` takes the shapes of the node's input and of `sources`. It stands for `arithmetic` too."""

    rule: ShapeRule
    sources: tuple[str, ...] = ()
    arithmetic: tuple[Node, ...] = ()


def read_reshaping(node: Node, graph: Graph, producers: Mapping[str, Node]) -> Reshaping | None:
    """None if the new shape depends on more than the shapes of tensors."""
    if node.kind == "Reshape":
        return _reshape(node, graph, producers)
    if node.kind == "Flatten":
        axis = node.get("axis", 1)
        return Reshaping(lambda shapes: (math.prod(shapes[0][:axis]), math.prod(shapes[0][axis:])))
    if node.kind == "Identity":
        return Reshaping(lambda shapes: shapes[0])
    if (axes := integers(node, graph, "axes", 1)) is None:
        return None
    change = _squeezed if node.kind == "Squeeze" else _unsqueezed
    return Reshaping(lambda shapes: change(shapes[0], axes))


def _squeezed(shape: Shape, axes: tuple[int, ...]) -> Shape:
    gone = {normalize_axis(axis, shape) for axis in axes} or {i for i, size in enumerate(shape) if size == 1}
    return tuple(size for axis, size in enumerate(shape) if axis not in gone)


def _unsqueezed(shape: Shape, axes: tuple[int, ...]) -> Shape:
    result = list(shape)
    for axis in sorted(normalize_axis(axis, shape + (1,) * len(axes)) for axis in axes):
        result.insert(axis, 1)
    return tuple(result)


def _reshape(node: Node, graph: Graph, producers: Mapping[str, Node]) -> Reshaping | None:
    arithmetic: dict[Node, None] = {}
    constants: dict[str, Values] = {}
    visited: set[Node] = set()

    def trace(name: str) -> bool:
        if name in graph.constants:
            constants[name] = graph.constants[name]
            return constants[name].ndim <= 1
        maker = producers.get(name)
        if maker is None or maker in visited or len(visited) > _MAX_ARITHMETIC_NODES:
            return maker in arithmetic
        visited.add(maker)
        if maker.kind != "Shape" and not (maker.kind in _ARITHMETIC and all(map(trace, maker.reads))):
            return False
        arithmetic[maker] = None
        return True

    if not trace(target := node.inputs[1]):
        return None
    sources = tuple(dict.fromkeys(step.inputs[0] for step in arithmetic if step.kind == "Shape"))
    zero_copies = not node.get("allowzero")

    def rule(shapes: Sequence[Shape]) -> Shape:
        values, measured = dict(constants), dict(zip(sources, shapes[1:], strict=True))
        try:
            for step in arithmetic:
                if step.kind == "Shape":
                    result = np.array(measured[step.inputs[0]][step.get("start") : step.get("end")], np.int64)
                else:
                    result = _ARITHMETIC[step.kind](step, *(values.get(name) for name in step.inputs))
                values[step.outputs[0]] = np.asarray(result)
            sizes = enumerate(values[target].tolist())
            return tuple(shapes[0][axis] if size == 0 and zero_copies else size for axis, size in sizes)
        except (IndexError, TypeError, ValueError) as error:
            raise DataError(f"the new shape cannot be computed from {list(shapes)}: {error}") from error

    return Reshaping(rule, sources, tuple(arithmetic))
