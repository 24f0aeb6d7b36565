"""Runs a large batch a few samples at a time, so that tensors stay in cache and memory stays flat."""

from __future__ import annotations

import math
from collections.abc import Mapping

from quantkit.backends import operators as ops
from quantkit.backends.interface import Segment
from quantkit.backends.native import _core
from quantkit.backends.planning.batching import is_samplewise
from quantkit.backends.planning.symbols import maximum, opaque

_CACHED_BYTES = _core.level2_cache_size() // 2
"""What the tensors of one step should add up to."""

_REUSE = 64
"""Multiplications for each weight, below which a slice would wait for its weights to arrive from memory."""

_AMPLE_REUSE = 512
"""Up to this many, layers with few pixels gain more than the others lose by outgrowing the cache."""


def slice_size(segment: Segment, shapes: Mapping[str, ops.Shape], threads: int) -> int | None:
    """How many samples to take at a time, or None to take the tensors whole."""
    if not is_samplewise(segment, shapes):
        return None

    samples = shapes[segment.inputs[0]][0]
    elements = {name: math.prod(shape[1:]) for name, shape in shapes.items()}
    busiest = maximum([1, *(sum(elements[n] for n in (*c.inputs, c.output)) for c in segment.calls)])
    layers = [(c.op, elements[c.output]) for c in segment.calls if isinstance(c.op, ops.Weighted)]
    weights = sum(op.weights.size for op, _ in layers)
    products = sum(op.weights.size // op.out_channels * outputs for op, outputs in layers)
    needed, ample = (math.ceil(reuse * weights / max(products, 1)) for reuse in (_REUSE, _AMPLE_REUSE))
    least = maximum([1, _CACHED_BYTES // busiest, needed])
    return None if least >= samples else opaque(_evenest, least, ample, samples, threads)


def _evenest(least: int, ample: int, samples: int, threads: int) -> int:
    # Each thread keeps a few slices, so that a fast one can take over from a slow one.
    ideal = max(least, min(ample, samples if threads == 1 else samples // (4 * threads)))
    # A last slice that is not full repeats samples, and one that has no partner is shared between threads.
    sizes = range(ideal, ideal // 2, -1)
    return min(sizes, key=lambda size: (-samples % size, math.ceil(samples / size) % threads))
