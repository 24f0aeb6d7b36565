"""The arithmetic after an accumulator, as post-ops.

oneDNN's scale and zero-point attributes round in another order than docs/numerics.md, so none is used.
"""

from __future__ import annotations

from quantkit.backends.encoding import NO_CLIP, Clip, Encoding
from quantkit.backends.onednn.primitives import Algorithm, Eltwise
from quantkit.backends.onednn.tensors import held_offset

ROUND = Eltwise(Algorithm.ROUND)


def held_zero(encoding: Encoding) -> int:
    return int(encoding.zero_point) + held_offset(encoding.dtype)


def times(factor: float) -> Eltwise:
    return Eltwise(Algorithm.LINEAR, factor, -0.0)  # Adding +0.0 would lose the sign of a zero.


def plus(term: float) -> Eltwise:
    return Eltwise(Algorithm.LINEAR, 1, term)


def store(out: Encoding, clip: Clip = NO_CLIP) -> list[Eltwise]:
    """Round, add the zero point, and clip. Writing a uint8 rounds half to even and saturates by itself."""
    post_ops: list[Eltwise] = []
    if not out.is_float and held_zero(out):
        post_ops += [ROUND, plus(held_zero(out))]
    if out.bounds(clip) != out.bounds():
        low, high = (bound + held_offset(out.dtype) for bound in out.bounds(clip))
        post_ops.append(Eltwise(Algorithm.CLIP, low, high))
    return post_ops
