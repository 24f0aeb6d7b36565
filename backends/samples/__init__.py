"""Sample calls of every op: what the matrix tests and `capability-report --verify` run."""

from __future__ import annotations

from functools import cache

from quantkit.backends.encoding import WIDE
from quantkit.backends.samples import (
    attention,
    decoding,
    elementwise,
    float_ops,
    masks,
    matmul,
    movement,
    pooling,
    weighted,
    wide,
)
from quantkit.backends.samples.sampler import Case, Sampler

_GENERATORS = {
    "conv": weighted.conv,
    "fc": weighted.fc,
    "max_pool": pooling.max_pool,
    "avg_pool": pooling.avg_pool,
    "add": elementwise.add,
    "concat": elementwise.concat,
    "quantize": elementwise.quantize,
    "dequantize": elementwise.dequantize,
    "requantize": elementwise.requantize,
    "compare": elementwise.compare,
    "conv_transpose": weighted.conv_transpose,
    "matmul": matmul.matmul,
    "attention": attention.attention,
    "mul": elementwise.mul,
    "lookup": elementwise.lookup,
    "resize": movement.resize,
    "pad": movement.pad,
    "slice": movement.slices,
    "copy": movement.copy,
    "gather": movement.gather,
    "softmax": float_ops.softmax,
    "unnormalized_softmax": float_ops.unnormalized_softmax,
    "layer_norm": float_ops.layer_norm,
    "rms_norm": float_ops.rms_norm,
    "gate": float_ops.gate,
    "activation": float_ops.activation,
    "group_norm": float_ops.group_norm,
    "arithmetic": float_ops.arithmetic,
    "reduce": float_ops.reduce,
    "from_shapes": masks.from_shapes,
    "pointwise": masks.pointwise,
    "take": masks.take,
    "cumsum": masks.cumsum,
    "block_fc": decoding.block_fc,
    "sinusoid": decoding.sinusoid,
    "rotary": decoding.rotary,
    "causal_attention": decoding.causal_attention,
    "cache_append": decoding.cache_append,
}


@cache
def cases(op: str, dtype: str) -> tuple[Case, ...]:
    """The same cases on every machine."""
    if dtype in WIDE:
        return tuple(wide.cases(Sampler(dtype), cases(op, wide.narrow_dtype(op, dtype))))
    return tuple(_GENERATORS[op](Sampler(dtype)))
