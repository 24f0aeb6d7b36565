"""Launches of kernels/block_fc.cu, and the packing of its weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantkit.backends.cuda.builder import Builder, Step
from quantkit.backends.cuda.device import Device, Entry
from quantkit.backends.cuda.packing import pad_to_multiple
from quantkit.backends.cuda.plan import Launch, constant
from quantkit.backends.cuda.structs import Divisor, ceil_div
from quantkit.backends.cuda.tensors import Tensor
from quantkit.backends.operators import BlockFc, Shape
from quantkit.backends.operators.blocks import GROUP

MOST_GEMV_ROWS = 16
"""The GEMV reads the weights again for each row, and tensor cores walk the groups one after another."""

_PANEL, _WARP_ROWS = 32, 32
_TILE_ROWS, _TILE_COLUMNS = 64, 128
_QUANTIZED_GROUP_BYTES = _WARP_ROWS * (GROUP + 8)


class GroupedRows(NamedTuple):
    data: Tensor
    rows: int
    stride: int
    features: int
    block_size: int
    groups: int
    block_groups: Divisor


class BlockWeights(NamedTuple):
    chunks: Tensor
    scales: Tensor
    zero_points: Tensor | None
    filters: int
    columns: int


class BlockFcArguments(NamedTuple):
    x: GroupedRows
    quantized: Tensor | None
    weights: BlockWeights
    out: Tensor | None


def _entry(name: str) -> Entry:
    return Entry("block_fc.cu", name, BlockFcArguments, starts_early=True)


GEMV = {bits: _entry(f"block_gemv_int{bits}") for bits in (4, 8)}
GEMM = {bits: _entry(f"block_gemm_int{bits}") for bits in (4, 8)}
QUANTIZE = _entry("quantize_groups")
ENTRIES = (*GEMV.values(), *GEMM.values(), QUANTIZE)


def block_fc(device: Device, op: BlockFc, *, tensor_cores: bool) -> Step:
    weights, bits, features = _upload(device, op), op.bits, len(op.weights)
    block_size, groups = min(op.block_size, features), len(op.groups)
    grouping = features, block_size, groups, Divisor.of(ceil_div(block_size, GROUP))

    def step(builder: Builder, inputs: Sequence[Tensor], shape: Shape) -> Tensor:
        out, count = Tensor.new("float32", shape), inputs[0].size // features
        x = builder.with_dense_rows(builder.reshape(inputs[0], (count, features)))
        rows = GroupedRows(x, count, x.strides[0], *grouping)

        def quantize() -> Tensor:
            blocks = ceil_div(count, _WARP_ROWS) * groups
            made = Tensor.new("uint8", (blocks, _QUANTIZED_GROUP_BYTES))
            builder.launches.append(Launch(QUANTIZE, blocks, BlockFcArguments(rows, made, weights, None)))
            return made

        if tensor_cores and count > MOST_GEMV_ROWS:
            entry, quantized = GEMM[bits], builder.once((QUANTIZE, rows), quantize)
            blocks = ceil_div(count, _TILE_ROWS) * ceil_div(weights.columns, _TILE_COLUMNS)
        else:
            entry, quantized, blocks = GEMV[bits], None, count * weights.columns // _PANEL
        builder.launches.append(Launch(entry, blocks, BlockFcArguments(rows, quantized, weights, out)))
        return out

    return step


def _upload(device: Device, op: BlockFc) -> BlockWeights:
    stated = np.zeros(op.scales.shape, np.int8) if op.zero_points is None else op.zero_points
    zero_points, scales = _signed(op, stated) << (8 - op.bits), pad_to_multiple(op.scales, 1, _PANEL)
    return BlockWeights(
        chunks=constant(device, _chunks(op)),
        scales=constant(device, scales),
        zero_points=constant(device, pad_to_multiple(zero_points, 1, _PANEL)) if zero_points.any() else None,
        filters=op.scales.shape[1],
        columns=scales.shape[1],
    )


def _signed(op: BlockFc, stored: NDArray[Any]) -> NDArray[np.int8]:
    """Weights and zero points move down together, which leaves their difference as it is."""
    values = stored.astype(np.int8)
    return values if op.is_signed else values + np.int8(-1 << op.bits - 1)


def _chunks(op: BlockFc) -> NDArray[np.int8]:
    """As [panels][groups][planes][filters][16]. A short group goes on with weights that meet only zeros."""
    features = np.array([group.start for group in op.groups])[:, None] + np.arange(GROUP)
    grouped = pad_to_multiple(_signed(op, op.weights), 1, _PANEL).take(features, axis=0, mode="clip")
    planes = grouped.reshape(len(grouped), 2, GROUP // 2, -1)
    if op.bits == 4:
        planes = planes[:, :1] & 15 | planes[:, 1:] << 4
    # Filter 8t + 2j + i of a panel goes to place 8j + 2t + i.
    return np.asarray(planes.reshape(*planes.shape[:3], -1, 4, 4, 2).transpose(3, 0, 1, 5, 4, 6, 2))
