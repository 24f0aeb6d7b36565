"""Samples of weight-only layers, and of a decoder's other ops."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import ml_dtypes  # noqa: F401  It teaches NumPy the names of the 4-bit types.
import numpy as np

from quantkit.backends import operators as ops
from quantkit.backends.operators.decoding import MAX_ANGLE
from quantkit.backends.samples.sampler import Case, Sampler, Tensor


def _limits(dtype: str) -> tuple[int, int]:
    count = 1 << int(dtype[-1])
    return (0, count - 1) if dtype.startswith("u") else (-count // 2, count // 2 - 1)


def _layer(
    sample: Sampler, dtype: str, shape: ops.Shape, block_size: int, *, zero_points: bool = False
) -> ops.BlockFc:
    blocks = -(-shape[0] // block_size), shape[1]

    def integers(shape: ops.Shape) -> Tensor:
        return sample.rng.integers(*_limits(dtype), shape, endpoint=True).astype(dtype)

    return ops.BlockFc(
        weights=integers(shape),
        scales=sample.rng.normal(0, 0.01, blocks).astype(np.float16).astype(np.float32),
        zero_points=integers(blocks) if zero_points else None,
        block_size=block_size,
    )


def block_fc(sample: Sampler) -> Iterator[Case]:
    for dtype in ops.BLOCK_WEIGHTS:
        for rows, filters in ((1, 1), (2, 7), (3, 33), (65, 64), (130, 9)):
            op = _layer(sample, dtype, (64, filters), 32, zero_points=dtype.startswith("u") == (rows != 2))
            yield Case(f"{dtype}, {rows} by {filters}", op, (sample.tensor((rows, 64)),))
        op = _layer(sample, dtype, (64, 3), 32)
        x = np.repeat(np.array([[1], [-1]] * 4, np.float32), 64, axis=1)
        for extreme in _limits(dtype):
            yield Case(f"{dtype}, all {extreme}", replace(op, weights=np.full((64, 3), extreme, dtype)), (x,))
    for dtype in ("int4", "int8"):
        for features, block_size in ((5, 32), (70, 8), (70, 16), (100, 48), (161, 64), (130, 130)):
            op = _layer(sample, dtype, (features, 20), block_size, zero_points=features == 100)
            yield Case(
                f"{dtype}, {features} in {block_size}s", op, (sample.tensor((2, 1 + features % 9, features)),)
            )
        op, x = _layer(sample, dtype, (96, 40), 32), sample.tensor((9, 96))
        yield Case(f"{dtype}, transposed", replace(op, weights=np.asfortranarray(op.weights)), (x,))
        yield Case(f"{dtype}, float32 scales", replace(op, scales=op.scales / np.float32(3)), (x,))
        for scale in (0, 2.0**-24, 63, 65504):
            yield Case(f"{dtype}, scale {scale}", replace(op, scales=np.full_like(op.scales, scale)), (x,))
    yield Case("a vector", op, (sample.tensor((96,)),))
    yield Case("ties", op, (np.resize(np.array([127, 0.5, 1.5, -2.5], np.float32), (1, 96)),))
    x = np.array(x)
    x[0], x[1, :32], x[2, 40], x[3, 95] = 0, 1e-35, np.nan, np.inf
    yield Case("zero, tiny and not finite", op, (x,))
    yield Case("shared by threads", _layer(sample, "int4", (256, 1100), 32), (sample.tensor((1, 256)),))


def sinusoid(sample: Sampler) -> Iterator[Case]:
    sizes = np.concatenate([np.linspace(0, 20, 401), np.geomspace(1e-30, MAX_ANGLE, 300)], dtype=np.float32)
    for function in ("sin", "cos"):
        op = ops.Sinusoid(function=function)
        yield Case(f"{function}, sweep", op, (np.concatenate([-sizes, sizes]),))
        yield Case(f"{function}, too large", op, (np.array([1, 3e9, -3e38, np.inf, np.nan], np.float32),))
        for shape in ((), (3, 17), (2, 300, 32)):
            yield Case(f"{function} {shape}", op, (sample.tensor(shape),))


def rotary(sample: Sampler) -> Iterator[Case]:
    for interleaved in (False, True):
        for batch, tokens, heads, size, pairs in ((1, 1, 3, 64, 32), (2, 5, 2, 10, 5), (2, 70, 9, 33, 7)):
            op, x = (
                ops.Rotary(heads=heads, interleaved=interleaved),
                sample.tensor((batch, tokens, heads * size)),
            )
            for rows in sorted({1, batch}):
                angles = sample.tensor((rows, tokens, pairs))
                label = f"{x.shape} by {angles.shape}, interleaved {interleaved}"
                yield Case(label, op, (x, sample.any_layout(np.cos(angles)), np.sin(angles)))


def causal_attention(sample: Sampler) -> Iterator[Case]:
    # Batch, heads, key-value heads, size, cached tokens and new ones.
    sizes = (
        (1, 1, 1, 1, None, 1), (2, 2, 2, 17, None, 9), (1, 2, 1, 8, None, 70), (2, 4, 2, 16, 0, 5),
        (1, 9, 3, 64, 130, 1), (3, 5, 1, 65, 63, 3), (1, 7, 1, 4, 20, 30),
    )  # fmt: skip
    for batch, heads, kv_heads, size, past, tokens in sizes:
        op = ops.CausalAttention(
            heads=heads, kv_heads=kv_heads, scale=size**-0.5 / 4, cached=past is not None
        )
        inputs = [sample.tensor((batch, tokens, count * size)) for count in (heads, kv_heads, kv_heads)]
        if past is not None:
            inputs += [sample.tensor((batch, kv_heads, past, size)) for _ in range(2)]
        label, total = f"{tokens} after {past}, {heads} heads of {size}", (past or 0) + tokens
        yield Case(label, op, tuple(inputs))
        mask = sample.rng.random((batch, total)) < 0.9
        mask[0, : total // 2 + 1] = False
        yield Case(f"{label}, masked", replace(op, masked=True), (*inputs, sample.any_layout(mask)))
    queries, keys, values, *cache = (np.array(x) for x in inputs)
    values[:, -1] = cache[0][:, :, 0] = cache[1][:, :, 0] = np.nan
    yield Case("NaN out of sight", replace(op, masked=True), (queries, keys, values, *cache, mask))


def cache_append(sample: Sampler) -> Iterator[Case]:
    for batch, heads, past, tokens, size in (
        (1, 1, 1, 1, 1),
        (2, 3, 0, 4, 8),
        (2, 3, 70, 1, 17),
        (1, 2, 5, 9, 64),
    ):
        inputs = sample.tensor((batch, heads, past, size)), sample.tensor((batch, tokens, heads * size))
        yield Case(f"{tokens} after {past}", ops.CacheAppend(heads=heads), inputs)
