"""Expands the ops of onnxruntime-genai: attention with a cache, rotations and packed embeddings."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from quantkit.graph.decoder import MASK, TOKENS, head_size, limit_context
from quantkit.graph.expansion import Expansion
from quantkit.graph.model import Graph
from quantkit.graph.tensors import unpack_nibbles

_END = np.iinfo(np.int64).max


def group_query(op: Expansion) -> list[str] | None:
    """The op takes the number of real tokens, where the standard one takes the mask that they are counted in.

    So padding may be anywhere, and keeps its place in the cache.
    """
    node, graph = op.node, op.graph
    heads, kv_heads = node.get("num_heads", 0), node.get("kv_num_heads", 0)
    counts = [heads] if node.inputs[1] else [heads, kv_heads, kv_heads]
    if min(heads, kv_heads) < 1 or not (size := head_size(op.type_of(node.inputs[0]), sum(counts))):
        return None
    cos = graph.constants.get(node.input(7)) if node.get("do_rotary") else None
    if node.get("do_rotary") and (cos is None or cos.ndim != 2):
        return None
    window = node.get("local_window_size", -1)
    is_whole = window == -1 or (cos is not None and window >= len(cos))
    is_plain = is_whole and not node.get("softcap") and node.get("smooth_softmax", 0) < 1
    if not (is_plain and all(node.inputs[3:5]) and _counts_mask(node.inputs[5], graph)):
        return None
    q, k, v = node.inputs[:3]
    if not k:
        q, k, v = op.several(op("Split", q, np.array(counts) * size, axis=2), 3)
    if cos is not None:
        limit_context(graph, len(cos))
        angles = *node.inputs[7:9], node.input(9) or _count_positions(op)
        form = {"interleaved": node.get("rotary_interleaved"), "rotary_embedding_dim": 2 * cos.shape[1]}
        q, k = (
            op("RotaryEmbedding", x, *angles, num_heads=n, **form) for x, n in ((q, heads), (k, kv_heads))
        )
    form = {"q_num_heads": heads, "kv_num_heads": kv_heads, "scale": node.get("scale") or None}
    y = op.main("Attention", q, k, v, padding_mask(op), *node.inputs[3:5], is_causal=1, **form)
    return op.several(y, 3)


def _counts_mask(last_positions: str, graph: Graph) -> bool:
    """Whether it is one less than the sum of each row of the model's mask."""
    nodes = [node for node in graph.ancestors([last_positions]) if node.kind not in ("Cast", "Squeeze")]
    if [node.kind for node in nodes] != ["ReduceSum", "Sub"] or not {TOKENS, MASK} <= set(graph.inputs):
        return False
    one = graph.constants.get(nodes[1].inputs[1])
    return nodes[0].inputs[0] == MASK and one is not None and bool((one == 1).all())


def padding_mask(op: Expansion) -> str:
    """ONNX Runtime refuses a mask that it would have to broadcast over the tokens."""
    if MASK not in op.shared:
        real = op.along("Unsqueeze", op("Cast", MASK, to=onnx.TensorProto.BOOL), [1, 2])
        shape = op("Concat", np.array([1, 1]), op("Shape", TOKENS, start=1), np.array([1]), axis=0)
        op.shared[MASK] = op("Expand", real, shape)
    return op.shared[MASK]


def _count_positions(op: Expansion) -> str:
    """For each new token, the number of real ones before it."""
    if "positions" not in op.shared:
        before = op("CumSum", op("Cast", MASK, to=onnx.TensorProto.INT64), np.int64(1), exclusive=1)
        start = op("Neg", op("Shape", TOKENS, start=1))
        op.shared["positions"] = op("Slice", before, start, np.array([_END]), np.array([1]))
    return op.shared["positions"]


def counted_positions(graph: Graph) -> str | None:
    """The tensor that `_count_positions` wrote, here or before the graph was saved."""

    def is_list(name: str, *values: int) -> bool:
        return name in graph.constants and graph.constants[name].reshape(-1).tolist() == list(values)

    for last in (node for node in graph if node.kind == "Slice" and len(node.inputs) == 4):
        count, start = graph.producer(last.inputs[0], "CumSum"), graph.producer(last.inputs[1], "Neg")
        if not (count and start and is_list(last.inputs[2], _END) and is_list(last.inputs[3], 1)):
            continue
        cast, length = graph.producer(count.inputs[0], "Cast"), graph.producer(start.inputs[0], "Shape")
        mask, is_before = (cast or count).inputs[0], count.get("exclusive") and not count.get("reverse")
        is_by_token = length and (length.inputs[0], length.get("start"), length.get("end")) == (
            TOKENS,
            1,
            None,
        )
        is_angle = all(node.kind == "RotaryEmbedding" for node in graph.consumers(last.outputs[0]))
        if mask == MASK and is_before and is_list(count.inputs[1], 1) and is_by_token and is_angle:
            return last.outputs[0]
    return None


def rotary(op: Expansion) -> list[str] | None:
    node = op.node
    x, positions, cos, sin = node.inputs
    table, rank = op.graph.constants.get(cos), op.type_of(x).rank
    is_plain = node.get("scale", 1) == 1 and not node.get("is_packed_batching")
    if not is_plain or table is None or table.ndim != 2 or op.type_of(positions).rank != 2:
        return None
    turned = 2 * table.shape[1]
    heads = node.get("num_heads") or head_size(op.type_of(x), turned) if rank == 3 and turned else None
    if not (heads or rank == 4) or node.get("rotary_embedding_dim", 0) not in (0, turned):
        return None
    limit_context(op.graph, len(table))
    form = {"num_heads": heads, "interleaved": node.get("interleaved"), "rotary_embedding_dim": turned}
    return [op.main("RotaryEmbedding", x, cos, sin, positions, **form)]


def block_gather(op: Expansion) -> list[str] | None:
    """Rows of int8, which are then scaled block by block. Gather takes no narrower type."""
    node, graph = op.node, op.graph
    table, scales, zero_points = (_constant(node.input(index), graph) for index in (0, 2, 3))
    indices, block, bits = node.inputs[1], node.get("block_size", 128), node.get("bits", 4)
    rank = op.type_of(indices).rank
    is_by_row = node.get("gather_axis", 0) in (0, -2) and node.get("quantize_axis", 1) in (1, -1)
    if table is None or scales is None or rank is None or not (is_by_row and table.ndim == scales.ndim == 2):
        return None
    if bits not in (4, 8) or (node.input(3) and (zero_points is None or bits == 8)):
        return None
    values, (rows, blocks) = _unpacked(table, bits), scales.shape
    if values.shape != (rows, blocks * block):
        return None
    zeros: Any = np.uint8(1 << (bits - 1) if table.dtype == np.uint8 else 0)
    if zero_points is not None:
        zeros = _unpacked(zero_points, bits).reshape(rows, -1)[:, :blocks, None]
    centered = (values.reshape(rows, blocks, block) - zeros).view(np.int8).reshape(rows, -1)
    kept = [0] * rank
    picked = op(
        "Cast", op.main("Gather", centered, indices), to=onnx.helper.np_dtype_to_tensor_dtype(scales.dtype)
    )
    picked = op("Mul", picked, scales.dtype.type(1))  # Kernels know an embedding by its scale.
    factors = op.reshaped(op("Gather", scales, indices), *kept, blocks, 1)
    scaled = op("Mul", op.reshaped(picked, *kept, blocks, block), factors)
    return [op.reshaped(scaled, *kept, blocks * block)]


def _constant(name: str, graph: Graph) -> NDArray[Any] | None:
    """A tied table is the output layer's weights, reshaped."""
    if not (reshape := graph.producer(name, "Reshape")):
        return graph.constants.get(name)
    values, shape = map(graph.constants.get, reshape.inputs)
    fits = values is not None and shape is not None and shape.min() > 0 and shape.prod() == values.size
    return np.reshape(values, shape) if fits else None  # type: ignore[arg-type]


def _unpacked(values: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """A byte for each value, in two's complement. In uint8, values of 4 bits are packed low bits first."""
    if values.dtype != np.uint8:
        return values.astype(np.int8).view(np.uint8)
    return values if bits == 8 else unpack_nibbles(values).reshape(len(values), -1)
