"""The ops of weight-only layers and of decoders."""

from __future__ import annotations

import math

import numpy as np

from quantkit.backends import operators as ops
from quantkit.backends.native.builder import Attributes
from quantkit.backends.native.lowering.site import Lowered, Prepare, Site
from quantkit.backends.planning.copies import appending_copies, split_heads
from quantkit.backends.planning.strided import Strided, row_major


def block_fc(op: ops.BlockFc, prepare: Prepare) -> Lowered:
    (features, filters), transposed = op.weights.shape, op.weights.flags.f_contiguous
    spans = np.array(
        [(group.start, len(group), group.start % op.block_size == 0) for group in op.groups], np.int32
    )
    attributes: Attributes = {
        "features": features,
        "filters": filters,
        "groups": len(spans),
        "spans": spans,
        "has_8_bits": op.bits == 8,
        "signed": op.is_signed,
        "transposed": transposed,
        "weights": np.ascontiguousarray(op.weights.T if transposed else op.weights).view(np.uint8),
        "scales": np.ascontiguousarray(op.scales),
        "has_zero_points": op.zero_points is not None,
    }
    if op.zero_points is not None:
        attributes["zero_points"] = np.ascontiguousarray(op.zero_points).view(np.uint8)
    kernel = prepare("block_fc", attributes)

    def emit(site: Site) -> Strided:
        rows, out = math.prod(site.shape[:-1]), site.output(row_major(len(site.shape)))
        x = site.builder.with_dense_rows(site.builder.reshape(site.inputs[0], (rows, features)))
        site.builder.emit(kernel, out.view((rows, filters), (filters, 1)), x)
        return out

    return emit


def sinusoid(op: ops.Sinusoid, prepare: Prepare) -> Lowered:
    kernel = prepare("sinusoid", {"cosine": op.function == "cos"})

    def emit(site: Site) -> Strided:
        order = row_major(len(site.shape))
        out, x = site.output(order), site.builder.arrange(site.inputs[0], order)
        site.builder.emit(kernel, *(each.view((x.size,), (1,)) for each in (out, x)))
        return out

    return emit


def rotary(op: ops.Rotary, prepare: Prepare) -> Lowered:
    kernel = prepare("rotary", {"heads": op.heads, "interleaved": op.interleaved})

    def emit(site: Site) -> Strided:
        out, rows = site.output(row_major(3)), (site.builder.with_dense_rows(x) for x in site.inputs)
        site.builder.emit(kernel, out, *(x.broadcast((*site.shape[:2], x.shape[2])) for x in rows))
        return out

    return emit


def causal_attention(op: ops.CausalAttention, prepare: Prepare) -> Lowered:
    kernel = prepare("causal_attention", {"scale": op.scale, "masked": op.masked})

    def emit(site: Site) -> Strided:
        out = site.output(row_major(3))
        queries, keys, values, *rest = (site.builder.with_dense_rows(x) for x in site.inputs if x.size)
        by_head = [split_heads(x, op.heads) for x in (out, queries)]
        site.builder.emit(kernel, *by_head, *(split_heads(x, op.kv_heads) for x in (keys, values)), *rest)
        return out

    return emit


def cache_append(op: ops.CacheAppend, prepare: Prepare) -> Lowered:
    def emit(site: Site) -> Strided:
        out, (cache, new) = site.output(row_major(4)), site.inputs
        for source, target in appending_copies(cache, new, out):
            site.builder.copy(source, target)
        return out

    return emit
