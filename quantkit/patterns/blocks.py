"""Weight-only layers: a product of floats with dequantized weights, or ONNX Runtime's MatMulNBits."""

from __future__ import annotations

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from quantkit.backends.operators import BLOCK_WEIGHTS, BlockFc
from quantkit.graph.attributes import invalid
from quantkit.graph.model import Graph, Node
from quantkit.graph.tensors import unpack_nibbles
from quantkit.patterns.qdq import Unlowerable, dequantized_weights

PACKED_MATMUL = "com.microsoft.MatMulNBits"


class BlockLayer(NamedTuple):
    """`bias` is the tensor to add to the op's result, or ""."""

    op: BlockFc
    bias: str


def has_block_weights(node: Node, graph: Graph) -> bool:
    """Whether the node's weights have a form that only weight-only files use."""
    reader = weights_reader(node, graph)
    if reader is None:
        return node.kind == PACKED_MATMUL
    return bool(reader.get("block_size")) or graph.constants[reader.inputs[0]].dtype.name.endswith("int4")


def block_layer(node: Node, graph: Graph) -> BlockLayer:
    """Of a `PACKED_MATMUL`, or a node with a `weights_reader`. A scale for each filter counts as one block.

    Raises `Unlowerable` for a form that no op describes.
    """
    if reader := weights_reader(node, graph):
        layer = BlockLayer(_dequantized(node, reader, graph), node.input(2))
    else:
        layer = BlockLayer(_unpacked(node, graph), node.input(5))
    if layer.op.scales.dtype != np.float32 or graph.type_of(node.inputs[0]).dtype not in (None, np.float32):
        raise Unlowerable("quantkit's kernels multiply weights in blocks by float32 alone")
    if not layer.op.weights.size:
        raise Unlowerable("its weights are empty")
    return layer


def weights_reader(node: Node, graph: Graph) -> Node | None:
    """The DQ that gives a MatMul or Gemm its matrix of weights, directly or through a Transpose."""
    if node.kind not in ("MatMul", "Gemm"):
        return None
    transpose = _weights_transpose(node, graph)
    reader = dequantized_weights(transpose.inputs[0] if transpose else node.inputs[1], graph)
    return reader if reader and graph.constants[reader.inputs[0]].ndim == 2 else None


def _weights_transpose(node: Node, graph: Graph) -> Node | None:
    transpose = graph.producer(node.inputs[1], "Transpose")
    return transpose if transpose and tuple(transpose.get("perm", (1, 0))) == (1, 0) else None


def _dequantized(node: Node, reader: Node, graph: Graph) -> BlockFc:
    if node.get("transA") or node.get("alpha", 1) != 1 or (node.input(2) and node.get("beta", 1) != 1):
        raise Unlowerable("the kernels for weights in blocks take no alpha, beta or transA")
    weights, *per_block = (graph.constants[name] for name in reader.reads)
    if weights.dtype.name not in BLOCK_WEIGHTS:
        raise Unlowerable(f"quantkit's kernels take {', '.join(BLOCK_WEIGHTS)}, not {weights.dtype}")
    features_axis = bool(node.get("transB")) ^ bool(_weights_transpose(node, graph))
    block_size = reader.get("block_size", 0)
    along_features = reader.get("axis", 1) % 2 == features_axis
    if along_features != bool(block_size) and per_block[0].size > 1:
        raise Unlowerable("its weights' scales do not each cover some features of one filter")
    if features_axis:
        weights, per_block = weights.T, [values.T for values in per_block]
    if not (block_size and along_features):
        block_size = len(weights)
        per_block = [np.resize(x, (1, weights.shape[1])) if x.size == 1 else x[None] for x in per_block]
    shape = -(-len(weights) // max(block_size, 1)), weights.shape[1]
    if any(x.shape != shape for x in per_block) or any(x.dtype != weights.dtype for x in per_block[1:]):
        raise invalid(
            reader, f"has scales or zero points that do not fit its {shape[0]} by {shape[1]} blocks"
        )
    zero_points = next((x for x in per_block[1:] if x.view(np.uint8).any()), None)
    return BlockFc(weights=weights, scales=per_block[0], zero_points=zero_points, block_size=block_size)


def _unpacked(node: Node, graph: Graph) -> BlockFc:
    """The node has a row of bytes for each filter, filled up to whole blocks, with the low bits first."""
    features, filters, bits, block_size = (node.get(name, 4) for name in ("K", "N", "bits", "block_size"))
    if bits not in (4, 8) or node.input(4):
        raise Unlowerable("quantkit's kernels take weights of 4 or 8 bits, with no group index")
    if node.get("weight_prepacked"):
        raise Unlowerable("its weights are in the layout of ONNX Runtime's CUDA kernels")
    if not all(name in graph.constants for name in node.inputs[1:4] if name):
        raise Unlowerable("its weights are not constant")
    if min(features, filters, block_size) < 1:
        raise invalid(node, "has a K, N or block_size below 1")
    blocks = -(-features // block_size)

    def columns(index: int, length: int) -> NDArray[Any]:
        values = graph.constants[node.inputs[index]]
        if index != 2 and values.dtype != np.uint8:
            raise Unlowerable(f"quantkit's kernels take packed weights and zero points, not {values.dtype}")
        if index != 2 and bits == 4:
            values = unpack_nibbles(values).view(ml_dtypes.uint4)
        if values.size % filters or values.size < filters * length:
            raise invalid(node, f"has an input {index} that does not fit its K, N and block_size")
        return values.reshape(filters, -1)[:, :length].T

    weights, scales = columns(1, features), columns(2, blocks)
    if node.input(3):
        return BlockFc(weights=weights, scales=scales, zero_points=columns(3, blocks), block_size=block_size)
    # The zero point is then the middle of the range, and flipping the top bit subtracts that.
    signed = (weights.view(np.uint8) ^ np.uint8(1 << (bits - 1))).view(f"int{bits}")
    return BlockFc(weights=signed, scales=scales, block_size=block_size)
