"""Lowers weight-only layers, and ONNX's Attention and RotaryEmbedding as decoders use them."""

from __future__ import annotations

import numpy as np

from quantkit.backends import operators as ops
from quantkit.graph.attributes import integers
from quantkit.graph.decoder import head_size
from quantkit.graph.model import Graph, Node
from quantkit.patterns.attention import is_plain_attention
from quantkit.patterns.blocks import PACKED_MATMUL, block_layer, weights_reader
from quantkit.patterns.embedding import gathers_from_constant
from quantkit.runtime.lowering.context import Context, Fused


def is_block_layer(node: Node, context: Context) -> bool:
    """In a model with weights in blocks, those with a scale for each filter count too, as a tied head has.

    In any other model, their float input was meant to stay exact. No input is quantized a second time.
    """
    if context.is_weight_only and weights_reader(node, context.graph):
        return not context.is_dequantized(node.inputs[0])
    return node.kind == PACKED_MATMUL


def lower_block_layer(node: Node, graph: Graph) -> list[Fused]:
    layer, output = block_layer(node, graph), node.outputs[0]
    product = graph.fresh_name(f"{output}_product") if layer.bias else output
    steps = [Fused(layer.op, node.inputs[:1], product, (node,))]
    if layer.bias:
        steps.append(Fused(ops.Arithmetic(function="add"), (product, layer.bias), output, (node,)))
    return steps


def float_embedding(node: Node, context: Context) -> list[Fused] | None:
    """Other quantizers leave a table in float unless the output layer shares it."""
    graph = context.graph
    if not (context.is_weight_only and gathers_from_constant(node, graph)) or node.get("axis"):
        return None
    if not graph.constants[node.inputs[0]].size or graph.type_of(node.inputs[1]).dtype != np.int64:
        return None
    return [Fused(ops.Take(element="float32"), node.inputs, node.outputs[0], (node,))]


def sinusoid(node: Node, context: Context) -> list[Fused] | None:
    """Only of a rotary embedding's angles, which are never near the op's limit."""
    if node.kind not in ("Sin", "Cos") or not _feeds_rotary(node, context.graph):
        return None
    return [Fused(ops.Sinusoid(function=node.kind.lower()), node.inputs, node.outputs[0], (node,))]


def _feeds_rotary(node: Node, graph: Graph) -> bool:
    readers = graph.consumers(node.outputs[0])
    if len(readers) == 1 and readers[0].kind == "Mul":
        readers = graph.consumers(readers[0].outputs[0])
    return bool(readers) and all(reader.kind == "RotaryEmbedding" for reader in readers)


def rotary(node: Node, context: Context) -> list[Fused] | None:
    graph, heads = context.graph, node.get("num_heads", 0)
    if node.kind != "RotaryEmbedding" or heads < 1 or graph.type_of(node.inputs[0]).rank != 3:
        return None
    x, *angles = node.inputs[:3]
    rotated = node.get("rotary_embedding_dim") or head_size(graph.type_of(x), heads)
    pairs = (graph.type_of(angles[0]).shape or (None,))[-1]
    if not isinstance(pairs, int) or 2 * pairs != rotated:
        return None
    steps = []
    if positions := node.input(3):
        lookup = ops.Take(element="float32")
        steps = [Fused(lookup, (table, positions), graph.fresh_name(table), (node,)) for table in angles]
        angles = [step.output for step in steps]
    op = ops.Rotary(heads=heads, interleaved=bool(node.get("interleaved")))
    return [*steps, Fused(op, (x, *angles), node.outputs[0], (node,))]


def causal_attention(node: Node, context: Context) -> list[Fused] | None:
    """With its heads side by side, and a mask that only hides padding."""
    if not (is_plain_attention(node) and node.get("is_causal")):
        return None
    graph, heads, kv_heads = context.graph, node.get("q_num_heads", 0), node.get("kv_num_heads", 0)
    cache, mask = tuple(filter(None, node.inputs[4:6])), node.input(3) and _padding(node.input(3), graph)
    size = head_size(graph.type_of(node.inputs[0]), heads)
    if not size or kv_heads < 1 or heads % kv_heads or mask is None or len(cache) == 1:
        return None
    if head_size(graph.type_of(node.inputs[2]), kv_heads) not in (None, size):
        return None
    if any(node.inputs[6:]) or any(node.outputs[3 if cache else 1 :]):
        return None
    scale = node.get("scale", size**-0.5)
    op = ops.CausalAttention(
        heads=heads, kv_heads=kv_heads, scale=scale, cached=bool(cache), masked=bool(mask)
    )
    inputs = (*node.inputs[:3], *cache, *filter(None, [mask]))
    appends = zip(cache, node.inputs[1:3], node.outputs[1:], strict=False)
    return [
        Fused(op, inputs, node.outputs[0], (node,)),
        *(
            Fused(ops.CacheAppend(heads=kv_heads), (past, new), out, (node,))
            for past, new, out in appends
            if out
        ),
    ]


def _padding(mask: str, graph: Graph) -> str | None:
    """The (batch, keys) bools that the mask repeats for every head and query."""
    expand = graph.producer(mask, "Expand")
    unsqueeze = graph.producer(expand.inputs[0] if expand else mask, "Unsqueeze")
    if not unsqueeze or sorted(integers(unsqueeze, graph, "axes", 1) or ()) != [1, 2]:
        return None
    kind = graph.type_of(unsqueeze.inputs[0])
    return unsqueeze.inputs[0] if kind.rank == 2 and kind.dtype == bool else None
