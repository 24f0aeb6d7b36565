"""Turns each op into compiled kernels and, once shapes are known, into steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from quantkit.backends.native.lowering.elementwise import (
    add,
    compare,
    concat,
    dequantize,
    quantize,
    requantize,
)
from quantkit.backends.native.lowering.layers import conv, depthwise, fc
from quantkit.backends.native.lowering.pools import avg_pool, max_pool
from quantkit.backends.native.lowering.site import Lowered, Prepare

_FUNCTIONS: tuple[Callable[[Any, Prepare], Lowered], ...] = (
    conv, depthwise, fc, max_pool, avg_pool, add, requantize, quantize, dequantize, compare, concat,
)  # fmt: skip
FAMILIES = {function.__name__: function for function in _FUNCTIONS}
"""By the middle word of a kernel's id."""
