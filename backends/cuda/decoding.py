"""Launches of kernels/decoding.cu: rotary embeddings and causal attention."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from quantkit.backends import operators as ops
from quantkit.backends.cuda.builder import Builder, Step
from quantkit.backends.cuda.device import Device, Entry
from quantkit.backends.cuda.elementwise import laid_out_like
from quantkit.backends.cuda.plan import Launch
from quantkit.backends.cuda.structs import ceil_div
from quantkit.backends.cuda.tensors import Tensor
from quantkit.backends.cuda.walk import Operand, Walk, by_values
from quantkit.backends.operators import Shape
from quantkit.backends.planning.copies import appending_copies, split_heads
from quantkit.backends.planning.strided import row_major

MOST_SCORES = 1 << 24
"""A prompt that has more goes in parts, so that memory is linear in its length."""

_TILE_QUERIES, _TILE_KEYS, _TILE_COLUMNS = 8, 256, 32
_RUN = 4


class SinusoidArguments(NamedTuple):
    walk: Walk
    out: Operand
    x: Operand
    lead: float


class Heads(NamedTuple):
    data: Tensor | None
    borrowed: Tensor | None
    sample_stride: int
    head_stride: int
    token_stride: int

    @staticmethod
    def of(x: Tensor) -> Heads:
        return Heads(None if x.buffer.address else x, x.buffer.address, *x.strides[:3])


class RotaryArguments(NamedTuple):
    out: Tensor
    x: Heads
    cosines: Heads
    sines: Heads
    values: int
    tokens: int
    heads: int
    size: int
    pairs: int
    interleaved: int


class KeyListArguments(NamedTuple):
    mask: Tensor | None
    positions: Tensor
    counts: Tensor
    past: int
    total: int


class CausalArguments(NamedTuple):
    out: Heads
    queries: Heads
    keys: Heads
    values: Heads
    cached_keys: Heads
    cached_values: Heads
    positions: Tensor
    counts: Tensor
    scores: Tensor
    tokens: int
    kv_heads: int
    sharing: int
    size: int
    past: int
    total: int
    scale: float


SINUSOID = Entry("decoding.cu", "sinusoid", SinusoidArguments)
ROTARY = Entry("decoding.cu", "rotary", RotaryArguments, starts_early=True)
LIST_KEYS = Entry("decoding.cu", "list_keys", KeyListArguments)
SCORES, MIX = (
    {
        run: Entry("decoding.cu", f"causal_{part}_{run}", CausalArguments, starts_early=True)
        for run in (1, _RUN)
    }
    for part in ("scores", "mix")
)
ATTENTION = (LIST_KEYS, *SCORES.values(), *MIX.values())


def sinusoid(device: Device, op: ops.Sinusoid) -> Step:
    def step(builder: Builder, inputs: Sequence[Tensor], shape: Shape) -> Tensor:
        out = laid_out_like(inputs, shape, "float32")
        builder.launches += by_values(SINUSOID, [out, *inputs], 0.5 * (op.function == "cos"))
        return out

    return step


def rotary(device: Device, op: ops.Rotary) -> Step:
    def step(builder: Builder, inputs: Sequence[Tensor], shape: Shape) -> Tensor:
        out, (x, *angles) = Tensor.new("float32", shape), map(builder.with_dense_rows, inputs)
        (batch, tokens, width), pairs = shape, angles[0].shape[2]
        by_head = (
            split_heads(x, op.heads),
            *(split_heads(a.broadcast((batch, tokens, pairs)), 1) for a in angles),
        )
        sizes = out.size, tokens, op.heads, width // op.heads, pairs
        arguments = RotaryArguments._make((out, *map(Heads.of, by_head), *sizes, op.interleaved))
        builder.launches.append(Launch(ROTARY, ceil_div(out.size, ROTARY.threads), arguments))
        return out

    return step


def causal_attention(device: Device, op: ops.CausalAttention) -> Step:
    sharing = op.heads // op.kv_heads

    def step(builder: Builder, inputs: Sequence[Tensor], shape: Shape) -> Tensor:
        result, past = Tensor.new("float32", shape), inputs[3].shape[2] if op.cached else 0
        out, queries = (split_heads(builder.with_dense_rows(x), op.heads) for x in (result, inputs[0]))
        new = [split_heads(builder.with_dense_rows(x), op.kv_heads) for x in inputs[1:3]]
        cached = [builder.with_dense_rows(x) for x in inputs[3:5]] if past else new
        (batch, _, tokens, size), total = out.shape, past + shape[1]
        listing = inputs[-1] if op.masked else None, batch, past, total
        positions, counts = builder.once((LIST_KEYS, listing), partial(_list_keys, builder, *listing))

        run = _RUN if all(map(_has_aligned_rows, (*new, *cached))) else 1
        most = max(MOST_SCORES // (batch * op.heads * total), 1)
        for first in range(0, tokens, most):
            count = min(most, tokens - first)
            operands = (*(x.narrow(2, first, count) for x in (out, queries)), *new, *cached)
            scratch = Tensor.new("float32", (batch, op.heads, count, total))
            lists = positions, counts.narrow(1, first, count)
            sizes = count, op.kv_heads, sharing, size, past, total
            arguments = CausalArguments._make((*map(Heads.of, operands), *lists, scratch, *sizes, op.scale))
            tiles = batch * op.kv_heads * ceil_div(count * sharing, _TILE_QUERIES)
            builder.launches += (
                Launch(SCORES[run], tiles * ceil_div(total, _TILE_KEYS), arguments),
                Launch(MIX[run], tiles * ceil_div(size, _TILE_COLUMNS), arguments),
            )
        return result

    return step


def _list_keys(
    builder: Builder, mask: Tensor | None, batch: int, past: int, total: int
) -> tuple[Tensor, Tensor]:
    positions, counts = (Tensor.new("int32", (batch, length)) for length in (total, total - past))
    dense = builder.arrange(mask, row_major(2)) if mask else None
    builder.launches.append(Launch(LIST_KEYS, batch, KeyListArguments(dense, positions, counts, past, total)))
    return positions, counts


def _has_aligned_rows(x: Tensor) -> bool:
    steps = (stride for size, stride in zip(x.shape[:3], x.strides, strict=False) if size > 1)
    return not any(number % _RUN for number in (x.offset, x.shape[3], *steps))


def cache_append(device: Device, op: ops.CacheAppend) -> Step:
    def step(builder: Builder, inputs: Sequence[Tensor], shape: Shape) -> Tensor:
        out = Tensor.new("float32", shape)
        for source, target in appending_copies(inputs[0], inputs[1], out):
            builder.copy(source, target)
        return out

    return step
