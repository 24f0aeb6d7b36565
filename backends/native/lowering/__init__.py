"""Turns each op into compiled kernels and, once shapes are known, into steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from quantkit.backends.native.lowering import (
    decoding,
    elementwise,
    group_norm,
    layers,
    masks,
    movement,
    pools,
    rows,
    transposed,
)
from quantkit.backends.native.lowering.site import Lowered, Prepare

_FUNCTIONS: tuple[Callable[[Any, Prepare], Lowered], ...] = (
    layers.conv, layers.depthwise, layers.winograd, layers.fc, transposed.conv_transpose,
    pools.max_pool, pools.avg_pool,
    elementwise.add, elementwise.mul, elementwise.lookup, elementwise.gate, elementwise.arithmetic,
    elementwise.requantize, elementwise.quantize, elementwise.dequantize, elementwise.compare,
    movement.concat, movement.slice_, movement.copy, movement.pad, movement.resize, movement.gather,
    rows.matmul, rows.softmax, rows.unnormalized_softmax, rows.attention,
    rows.layer_norm, rows.rms_norm, rows.reduce,
    elementwise.activation, group_norm.group_norm,
    masks.from_shapes, masks.pointwise, masks.take, masks.cumsum,
    decoding.block_fc, decoding.sinusoid, decoding.rotary, decoding.causal_attention, decoding.cache_append,
)  # fmt: skip
FAMILIES = {function.__name__.rstrip("_"): function for function in _FUNCTIONS}
"""By the middle word of a kernel's id."""
