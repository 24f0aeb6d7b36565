"""Placement in weight-only mode: the weights of fc layers in blocks, and embeddings with a scale a row."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from quantkit.errors import ModelError
from quantkit.graph.model import Graph, Node
from quantkit.patterns.embedding import gathers_from_constant
from quantkit.patterns.families import CONVOLUTIONS, LINEAR
from quantkit.patterns.linear import obstacle, with_bias
from quantkit.quantizer.placement.dynamic import place_separately
from quantkit.quantizer.placement.layers import Layer, Placement
from quantkit.quantizer.placement.prototypes import embedding_layer
from quantkit.quantizer.spec import QuantSpec
from quantkit.quantizer.target import Target
from quantkit.quantizer.weights.ties import Ties


def place_blocks(graph: Graph, target: Target) -> Placement:
    """An output layer that is tied to an embedding takes its form, so that the file has the table once."""
    if graph.opset < 21:
        raise ModelError(
            f"Weights in blocks need opset 21, and the model has {graph.opset}; export it again."
        )
    placement = place_separately(graph, lambda node: _layer(node, graph, target))
    heads = Ties(graph, placement).heads
    graph.release()
    tied = _unless_int8("it shares an embedding's table", target)
    layers = [
        replace(x, stored=target.embeddings, reason=tied) if x in heads else x for x in placement.layers
    ]
    return replace(placement, layers=layers)


def _layer(node: Node, graph: Graph, target: Target) -> Layer | str:
    graph.release()
    if gathers_from_constant(node, graph):
        found = embedding_layer(node, graph, target)
        reason = _unless_int8("ONNX cannot gather rows of int4", target)
        return found if isinstance(found, str) else replace(found, stored=target.embeddings, reason=reason)
    if node.kind in CONVOLUTIONS:
        return "weight-only mode does not quantize convolutions; use mode='static'"
    if node.kind not in LINEAR or node.inputs[1] not in graph.constants:
        return "weight-only mode quantizes only the weights of fully connected layers and embeddings"
    if problem := obstacle(node, graph):
        return problem
    linear = with_bias(node, graph)
    layer, asked, features = (
        Layer(linear.nodes, [], None, linear),
        target.block_weights,
        linear.input_channels(graph),
    )
    if not (objection := target.block_objection(asked, features)):
        return replace(layer, stored=asked)
    for spec in _other_forms(features, target):
        if not target.block_objection(spec, features):
            form = f"blocks of {spec.block_size}" if spec.block_size else "one scale for each filter"
            return replace(layer, stored=spec, reason=f"its {features} features have {form}: {objection}")
    return objection


def _other_forms(features: int, target: Target) -> Iterator[QuantSpec]:
    """Smaller blocks that divide the features, and then int8 with a scale for each filter."""
    asked = target.block_weights
    sizes = range(min(asked.block_size or features, features), 0, -1)
    yield from (replace(asked, block_size=size) for size in sizes if features % size == 0)
    yield target.embeddings


def _unless_int8(reason: str, target: Target) -> str | None:
    return None if target.block_weights.dtype == "int8" else reason
