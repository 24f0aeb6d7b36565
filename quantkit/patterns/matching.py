"""Helpers for patterns: constant operands, and producers that can fuse with their consumer."""

from __future__ import annotations

from collections.abc import Callable, Container

import numpy as np
from numpy.typing import NDArray

from quantkit.graph.model import Graph, Node
from quantkit.patterns.families import SHAPE_READERS

Fusable = Callable[[Node], bool]
"""Whether a node may become part of a pattern."""


def not_excluded(node: Node) -> bool:
    return not node.excluded


def private_producer(name: str, graph: Graph, fusable: Fusable = not_excluded) -> Node | None:
    """The producer of a tensor that is read just once, so that it can fuse with its consumer."""
    node = graph.producer(name)
    return node if node and graph.sole_consumer(name) and fusable(node) else None


def constant_operand(node: Node | None, graph: Graph, *kinds: str) -> tuple[str, NDArray[np.float32]] | None:
    """The variable and the float32 constant of a binary node of one of `kinds`. Add and Mul may swap them."""
    if node is None or node.kind not in kinds:
        return None
    orders = [node.inputs, node.inputs[::-1]] if node.kind in ("Add", "Mul") else [node.inputs]
    for variable, constant in orders:
        values = graph.constants.get(constant)
        if values is not None and values.dtype == np.float32 and variable not in graph.constants:
            return variable, values
    return None


def other_input(node: Node, known: str) -> str:
    return node.inputs[1 - node.inputs.index(known)]


def is_read_only_by(name: str, nodes: Container[Node], graph: Graph) -> bool:
    value = graph.value(name)
    return not value.is_output and all(consumer in nodes for consumer in value.consumers)


def is_shape_of(name: str, tensor: str, graph: Graph) -> bool:
    node = graph.producer(name, "Shape")
    return bool(node and node.inputs[0] == tensor and not node.get("start") and node.get("end") is None)


def dependent_tensors(graph: Graph, is_source: Callable[[Node], bool]) -> set[str]:
    """What the sources write, and the tensors that depend on its values, not only on its shape."""
    found = set[str]()
    for node in graph:
        if (node.kind not in SHAPE_READERS and not found.isdisjoint(node.reads)) or is_source(node):
            found.update(node.outputs)
    return found
