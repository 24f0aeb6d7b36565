"""The code behind each of the matrix's rows for this backend."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

from quantkit.backends.cuda import (
    attention,
    block_fc,
    decoding,
    elementwise,
    masks,
    matmul,
    movement,
    pooling,
    resize,
    rows,
    transfer,
    weighted,
)
from quantkit.backends.cuda.builder import COPY, COPY_FEW_BYTES, Prepare, Step
from quantkit.backends.cuda.device import Device, Entry
from quantkit.backends.cuda.wide import elementwise as wide
from quantkit.backends.cuda.wide import products, windows
from quantkit.backends.encoding import WIDE


class Kernel(NamedTuple):
    """Besides its `entries`, any kernel may launch the `COPIES`.

    Each of `variants` prepares a conv as `prepare` would for some larger input, for the self-test.
    """

    prepare: Prepare
    entries: Collection[Entry]
    variants: Sequence[Prepare] = ()

    def or_wide(self, prepare: Prepare, *entries: Entry) -> Kernel:
        """With another way for the ops that have a 16-bit tensor."""

        def either(device: Device, op: Any) -> Step:
            return (prepare if op.cell_dtype in WIDE else self.prepare)(device, op)

        return Kernel(either, (*self.entries, *entries), self.variants)


def _layer(prepare: Prepare, entries: Collection[Entry]) -> Kernel:
    return Kernel(prepare, entries).or_wide(partial(products.layer, prepare), products.SPLIT, products.JOIN)


def _gemm(entries: weighted.GemmEntries) -> Kernel:
    every = [entry for by_tile in entries.values() for entry in by_tile.values()]
    tiles = dict.fromkeys(tile for by_tile in entries.values() for tile in by_tile)
    variants = [_layer(partial(weighted.gemm, entries, only=tile), ()).prepare for tile in tiles]
    return _layer(partial(weighted.gemm, entries), every)._replace(variants=variants)


def _rounding(prepare: Prepare, entry: Entry) -> Kernel:
    return Kernel(prepare, [entry]).or_wide(partial(wide.rounded, prepare), wide.RESCALE)


COPIES = (*COPY.values(), COPY_FEW_BYTES, transfer.FETCH, transfer.TRANSFER)
_MMA, _DP4A = _gemm(weighted.MMA), _gemm(weighted.DP4A)
KERNELS = {
    "cuda.conv.depthwise": _layer(weighted.depthwise, weighted.DEPTHWISE.values()),
    "cuda.conv.mma": _MMA,
    "cuda.conv.dp4a": _DP4A,
    "cuda.conv_transpose.mma": _MMA._replace(prepare=partial(weighted.conv_transpose, _MMA.prepare)),
    "cuda.conv_transpose.dp4a": _DP4A._replace(prepare=partial(weighted.conv_transpose, _DP4A.prepare)),
    "cuda.fc.mma": _MMA,
    "cuda.fc.dp4a": _DP4A,
    "cuda.matmul.mma": Kernel(partial(matmul.matmul, matmul.MMA), [matmul.MMA]),
    "cuda.matmul.dp4a": Kernel(partial(matmul.matmul, matmul.DP4A), [matmul.DP4A]),
    "cuda.matmul.float": Kernel(partial(matmul.matmul, matmul.FLOAT), [matmul.FLOAT]),
    "cuda.matmul.wide": Kernel(products.matmul, [products.MATMUL, matmul.FLOAT, wide.RESCALE]),
    "cuda.attention.mma": Kernel(attention.attention, [attention.ATTENTION]),
    "cuda.max_pool": Kernel(pooling.max_pool, pooling.MAX_POOL).or_wide(windows.max_pool, *windows.MAX_POOL),
    "cuda.avg_pool": Kernel(pooling.avg_pool, pooling.AVG_POOL).or_wide(windows.avg_pool, *windows.AVG_POOL),
    "cuda.add": Kernel(elementwise.add, [elementwise.ADD]).or_wide(wide.add, wide.RESCALE),
    "cuda.mul": Kernel(elementwise.mul, [elementwise.MUL]).or_wide(wide.mul, wide.RESCALE),
    "cuda.lookup": Kernel(elementwise.lookup, elementwise.LOOKUP.values()).or_wide(wide.lookup, wide.LOOKUP),
    "cuda.resize": Kernel(resize.resize, [resize.RESIZE]).or_wide(windows.resize, windows.RESIZE),
    "cuda.concat": Kernel(movement.concat, [elementwise.REQUANTIZE, wide.RESCALE]),
    "cuda.pad": Kernel(movement.pad, []),
    "cuda.slice": Kernel(movement.slice_, []),
    "cuda.copy": Kernel(movement.copy, []),
    "cuda.gather": Kernel(rows.gather, [rows.GATHER]).or_wide(wide.gather, masks.TAKE),
    "cuda.quantize": Kernel(elementwise.quantize, elementwise.QUANTIZE.values()),
    "cuda.dequantize": Kernel(elementwise.dequantize, elementwise.DEQUANTIZE.values()),
    "cuda.requantize": Kernel(elementwise.requantize, [elementwise.REQUANTIZE]).or_wide(
        wide.requantize, wide.RESCALE
    ),
    "cuda.compare": Kernel(elementwise.compare, elementwise.COMPARE.values()),
    "cuda.softmax": _rounding(rows.softmax, rows.SOFTMAX),
    "cuda.unnormalized_softmax": _rounding(rows.softmax, rows.SOFTMAX),
    "cuda.layer_norm": Kernel(rows.norm, [rows.LAYER_NORM]),
    "cuda.rms_norm": Kernel(rows.norm, [rows.RMS_NORM]),
    "cuda.gate": _rounding(elementwise.gate, elementwise.GATE),
    "cuda.activation": Kernel(elementwise.activation, [elementwise.ACTIVATION]),
    "cuda.arithmetic": Kernel(elementwise.arithmetic, [elementwise.ARITHMETIC]),
    "cuda.reduce": Kernel(rows.reduce, [rows.REDUCE]),
    "cuda.from_shapes": Kernel(masks.from_shapes, []),
    "cuda.pointwise": Kernel(masks.pointwise, [masks.APPLY]),
    "cuda.take": Kernel(masks.take, [masks.TAKE]),
    "cuda.cumsum": Kernel(masks.cumsum, [masks.CUMSUM]),
    "cuda.block_fc.mma": Kernel(partial(block_fc.block_fc, tensor_cores=True), block_fc.ENTRIES),
    "cuda.block_fc.dp4a": Kernel(partial(block_fc.block_fc, tensor_cores=False), block_fc.GEMV.values()),
    "cuda.sinusoid": Kernel(decoding.sinusoid, [decoding.SINUSOID]),
    "cuda.rotary": Kernel(decoding.rotary, [decoding.ROTARY]),
    "cuda.causal_attention": Kernel(decoding.causal_attention, decoding.ATTENTION),
    "cuda.cache_append": Kernel(decoding.cache_append, []),
}

ENTRIES = tuple(dict.fromkeys([*COPIES, *(entry for kernel in KERNELS.values() for entry in kernel.entries)]))
