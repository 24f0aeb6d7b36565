"""Spells out ONNX's RotaryEmbedding, so that it runs on the float kernels between attention's int8 steps."""

from __future__ import annotations

import numpy as np

from quantkit.graph.expansion import Expansion
from quantkit.graph.inference import infer_types
from quantkit.graph.model import Graph


def decompose_rotary_embeddings(graph: Graph) -> None:
    """One whose heads have no known size stays as it is."""
    nodes = [node for node in graph if node.kind == "RotaryEmbedding" and not node.excluded]
    for node in nodes:
        op, x = Expansion(node, graph), graph.type_of(node.inputs[0])
        width = x.shape[-1] if x.shape and x.dtype == np.float32 else None
        heads = node.get("num_heads", 0) if x.rank == 3 else 1
        if isinstance(width, int) and x.rank in (3, 4) and heads > 0 and width % (2 * heads) == 0:
            op.finish([_rotated(op, width // heads, heads if x.rank == 3 else None)])
    if nodes:
        infer_types(graph)


def _rotated(op: Expansion, size: int, packed_heads: int | None) -> str:
    """`packed_heads` lie side by side along the last axis of an input of rank 3."""
    node = op.node
    x, cos, sin = node.inputs[:3]
    turned, interleaved = node.get("rotary_embedding_dim") or size, node.get("interleaved")

    def part(x: str, start: int, end: int, step: int = 1) -> str:
        return op("Slice", x, *(np.array([number]) for number in (start, end, -1, step)))

    def for_each_head(table: str) -> str:
        table = op("Gather", table, node.inputs[3]) if node.input(3) else table
        return op.along("Unsqueeze", table, [2 if packed_heads else 1])

    if packed_heads:
        x = op.reshaped(x, 0, 0, packed_heads, size)
    if interleaved:
        first, second = part(x, 0, turned, 2), part(x, 1, turned, 2)
    else:
        first, second = part(x, 0, turned // 2), part(x, turned // 2, turned)
    cos, sin = for_each_head(cos), for_each_head(sin)
    parts = [
        op.main("Sub", op("Mul", first, cos), op("Mul", second, sin)),
        op("Add", op("Mul", second, cos), op("Mul", first, sin)),
    ]
    if interleaved:
        pairs = op("Concat", *(op.along("Unsqueeze", each, [-1]) for each in parts), axis=-1)
        parts = [op.reshaped(pairs, 0, 0, 0, turned)]
    if turned < size:
        parts.append(part(x, turned, size))
    y = op("Concat", *parts, axis=-1) if parts[1:] else parts[0]
    return op.reshaped(y, 0, 0, packed_heads * size) if packed_heads else y
