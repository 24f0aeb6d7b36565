"""Spells out, in other nodes, what ONNX allows and ONNX Runtime refuses or ignores.

Nodes are replaced by copies, because the graph may be a part of another that shares them.
"""

from __future__ import annotations

import numpy as np
import onnx

from quantkit.graph.builder import Builder
from quantkit.graph.model import Graph, Node

_FLOAT = onnx.TensorProto.FLOAT


def pad_short_masks(graph: Graph) -> None:
    """From opset 24, an Attention's mask may end before the keys do, and then hides the rest."""
    for node in graph if graph.opset >= 24 else ():
        mask = graph.type_of(node.input(3))
        if node.kind != "Attention" or not mask.shape or mask.dtype is None:
            continue
        keys = (graph.type_of(node.inputs[1]).shape or (None, None))[-2]
        if not isinstance(mask.shape[-1], int) or (mask.shape[-1] == keys and not node.input(4)):
            continue
        build, name = Builder(graph, node), f"{node.name}.mask"
        missing: str | np.ndarray = np.array([-mask.shape[-1]])
        for source in filter(None, (node.inputs[1], node.input(4))):
            missing = build.add("Add", name, [missing, build.add("Shape", name, [source], start=-2, end=-1)])
        pads = build.add("Concat", name, [np.array([0]), missing], axis=0)
        hidden = np.array(-np.inf if mask.dtype.kind == "f" else 0, mask.dtype)
        padded = build.add("Pad", name, [node.inputs[3], pads, hidden, np.array([-1])])
        graph.set_input(own_copy(node, graph), 3, padded)


def spell_out_precision(graph: Graph) -> None:
    """A QuantizeLinear may ask for its division in a narrower type than float32."""
    for node in graph:
        if node.kind != "QuantizeLinear" or node.get("precision", 0) in (0, _FLOAT) or node.get("block_size"):
            continue
        build, (x, scale), name = Builder(graph, node), node.inputs[:2], f"{node.name}.precision"
        divisor, rank = _narrowed(scale, node, build), graph.type_of(x).rank
        if graph.type_of(scale).rank == 1 and rank:
            trailing = rank - 1 - node.get("axis", 1) % rank
            divisor = build.add("Reshape", name, [divisor, np.array([-1] + [1] * trailing)])
        steps = _narrowed(build.add("Div", name, [_narrowed(x, node, build), divisor]), node, build)
        ones = build.add("Expand", name, [np.float32(1), build.add("Shape", name, [scale])])
        graph.rewire(node := own_copy(node, graph), inputs=[steps, ones, *node.inputs[2:]])
        node.set(precision=None)


def _narrowed(x: str, node: Node, build: Builder) -> str:
    narrow = build.add("Cast", f"{x}.narrow", [x], to=node.get("precision"))
    return build.add("Cast", f"{x}.narrowed", [narrow], to=_FLOAT)


def own_copy(node: Node, graph: Graph) -> Node:
    """Puts a copy in the node's place, and returns it."""
    graph.insert_before(node, copy := node.copy())
    graph.remove(node)
    return copy
