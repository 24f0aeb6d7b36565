"""Single operators, through the same dispatch as models. docs/operators.md describes them."""

from quantkit.ops.conversions import dequantize, quantize, requantize
from quantkit.ops.layers import add, avg_pool, concat, conv, fc, max_pool
from quantkit.ops.tensor import compare

__all__ = [
    "add",
    "avg_pool",
    "compare",
    "concat",
    "conv",
    "dequantize",
    "fc",
    "max_pool",
    "quantize",
    "requantize",
]
