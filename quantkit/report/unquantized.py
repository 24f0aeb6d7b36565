"""A float model with the layers of a QDQ model, to time against when the original is not at hand."""

from __future__ import annotations

from quantkit.graph.float_engine import FloatEngine
from quantkit.graph.model import Graph, Node


def without_rounding(quantized: Graph) -> Graph | None:
    """None unless every integer in the model is made by a Q and read by a DQ, or is a weight."""
    graph = quantized.copy()
    producers = graph.producers()
    weights = []
    for index, node in enumerate(graph.nodes):
        if node.kind != "DequantizeLinear":
            continue
        source = producers.get(node.inputs[0])
        rounded = source if source and source.kind == "QuantizeLinear" else None
        if (rounded or node).inputs[0] in graph.constants:
            weights.append(node.outputs[0])
        elif rounded:
            graph.nodes[index] = Node("Identity", node.name, rounded.inputs[:1], node.outputs)
    if not weights:
        return None
    engine = FloatEngine(graph, weights)
    if engine.inputs:
        return None
    graph.constants.update(zip(weights, engine({}), strict=True))
    graph.nodes = [node for node in graph.nodes if not any(name in graph.constants for name in node.outputs)]
    graph.prune()
    return None if has_integer_nodes(graph) else graph


def has_integer_nodes(graph: Graph) -> bool:
    words = ("QuantizeLinear", "DequantizeLinear", "QLinear", "Integer")
    return any(word in node.op_type for node in graph.nodes for word in words)
