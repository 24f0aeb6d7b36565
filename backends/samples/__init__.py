"""Sample calls of every op: what the matrix tests and `capability-report --verify` run."""

from __future__ import annotations

from functools import cache

from quantkit.backends.samples import elementwise, pooling, weighted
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
}


@cache
def cases(op: str, dtype: str) -> tuple[Case, ...]:
    """The same cases on every machine; none for an op that no backend implements yet."""
    return tuple(_GENERATORS[op](Sampler(dtype))) if op in _GENERATORS else ()
