"""The parts of attention: scaled scores, and the probabilities that a softmax makes of them."""

from __future__ import annotations

import math
from typing import NamedTuple

from quantkit.graph.attributes import along_last_axis, is_last_axis
from quantkit.graph.model import Graph, Node
from quantkit.patterns.families import VIEWS
from quantkit.patterns.mask import mask_applier
from quantkit.patterns.matching import constant_operand, private_producer

_PLAIN = {"scale", "is_causal", "q_num_heads", "kv_num_heads", "softmax_precision", "qk_matmul_output_mode"}
_NEUTRAL = {"softcap": 0, "left_window_size": -1, "right_window_size": -1}


def is_plain_attention(node: Node) -> bool:
    """Whether it is ONNX's Attention, with no soft cap, no window, and no option of a later opset."""
    options = node.attributes.keys() - _PLAIN
    return node.kind == "Attention" and all(node.get(name) == _NEUTRAL.get(name) for name in options)


def scaled_matmul(last: Node, graph: Graph) -> tuple[Node, float] | None:
    """The MatMul whose result the node multiplies or divides by one positive constant, and the factor."""
    if last.excluded or not (found := constant_operand(last, graph, "Mul", "Div")):
        return None
    scores, constant = found
    matmul = private_producer(scores, graph)
    # A constant with more axes than the scores would change their shape.
    is_scalar = constant.size == 1 and constant.ndim <= max(graph.type_of(scores).rank or 0, 2)
    if not (matmul and matmul.kind == "MatMul" and is_scalar and 0 < constant.item() < math.inf):
        return None
    return matmul, constant.item() if last.kind == "Mul" else 1 / constant.item()


class AttentionNodes(NamedTuple):
    """`scores` are a MatMul and any scaling of it by `alpha`. `add` applies a mask."""

    scores: tuple[Node, ...]
    alpha: float
    add: Node | None
    softmax: Node
    context: Node


def attention_ending_at(context: Node, graph: Graph) -> AttentionNodes | None:
    """Only if nothing else reads its scores or its probabilities."""
    softmax = private_producer(context.inputs[0], graph) if context.kind == "MatMul" else None
    if not (softmax and is_last_axis_softmax(softmax, graph)):
        return None
    add = graph.producer(softmax.inputs[0], "Add")
    for last in filter(None, (private_producer(name, graph) for name in (add or softmax).inputs)):
        matmul, alpha = scaled_matmul(last, graph) or (last, 1.0)
        if matmul.kind == "MatMul":
            return AttentionNodes(tuple(dict.fromkeys((matmul, last))), alpha, add, softmax, context)
    return None


def probabilities(graph: Graph) -> set[str]:
    """The tensors that hold a softmax's results, which lie between 0 and 1 whatever the mask was."""
    found = set[str]()

    def is_bounded(name: str) -> bool:
        values = graph.constants.get(name)
        return name in found if values is None else bool(((values >= 0) & (values <= 1)).all())

    for node in graph:
        sources = node.inputs[1:] if node.kind == "Where" else node.inputs[:1] if node.kind in VIEWS else ()
        if node.kind == "Softmax" or (not found.isdisjoint(sources) and all(map(is_bounded, sources))):
            found.add(node.outputs[0])
    return found


def score_matmuls(graph: Graph) -> set[Node]:
    """The MatMuls whose results, perhaps scaled and masked, go into a softmax."""
    found = set[Node]()
    for softmax in (node for node in graph if node.kind == "Softmax"):
        for node in filter(None, map(graph.producer, (mask_applier(softmax, graph) or softmax).inputs)):
            scaled = scaled_matmul(node, graph)
            if scaled or node.kind == "MatMul":
                found.add(scaled[0] if scaled else node)
    return found


def softmax_of_peaks(name: str, graph: Graph) -> Node | None:
    """The Softmax, if the tensor holds the largest probability of each of its rows.

    That is the reciprocal of the softmax's sum, so the probabilities over it are exp(x - max).
    """
    peaks = graph.producer(name, "ReduceMax")
    softmax = graph.producer(peaks.inputs[0]) if peaks and along_last_axis(peaks, graph) else None
    return softmax if softmax and is_last_axis_softmax(softmax, graph) else None


def is_last_axis_softmax(node: Node, graph: Graph) -> bool:
    default = -1 if graph.opset >= 13 else 1
    return node.kind == "Softmax" and is_last_axis(node.get("axis", default), node, graph)
