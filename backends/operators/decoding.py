"""The float32 ops of a language model's decoder. Tokens are (batch, tokens, heads * size)."""

from __future__ import annotations

from dataclasses import dataclass

from quantkit.backends.operators.base import Elementwise, Facts, Samplewise, Shape, ShapeLimitError
from quantkit.backends.operators.float_ops import Real
from quantkit.errors import DataError

MAX_ANGLE = 2.0**31


@dataclass(frozen=True, eq=False, kw_only=True)
class Sinusoid(Elementwise, Real):
    """The "sin" or "cos" of a rotary embedding's angles. Beyond `MAX_ANGLE` it is NaN."""

    name = "sinusoid"
    function: str

    def facts(self) -> Facts:
        return {"function": self.function}


@dataclass(frozen=True, eq=False, kw_only=True)
class Rotary(Samplewise, Real):
    """Turns pairs of each head's first values by the cosines and sines in two more inputs.

    Those are (batch or 1, tokens, pairs). A pair is two neighbours if `interleaved`, or else `pairs` apart.
    """

    name = "rotary"
    heads: int
    interleaved: bool = False

    @property
    def in_dtypes(self) -> tuple[str, ...]:
        return ("float32",) * 3

    def output_shape(self, *shapes: Shape) -> Shape:
        x, cosines, sines = shapes
        batch, tokens, size = _per_head(x, self.heads)
        fits = len(cosines) == 3 and cosines[0] in (1, batch) and cosines[1] == tokens
        if not (fits and cosines == sines and 2 * cosines[2] <= size):
            raise DataError(f"cosines {cosines} and sines {sines} do not fit {self.heads} heads in shape {x}")
        return x

    def parameters(self) -> dict[str, object]:
        return {"heads": self.heads, "interleaved": self.interleaved}


@dataclass(frozen=True, eq=False, kw_only=True)
class CausalAttention(Samplewise, Real):
    """Each query attends to the keys up to its own. Neighbouring heads share one of the `kv_heads`.

    The inputs are the queries, the keys and the values; if `cached`, earlier keys and values as (batch,
    kv_heads, past, size); and if `masked`, bools as (batch, past + tokens) that are false for padding.
    """

    name = "causal_attention"
    heads: int
    kv_heads: int
    scale: float
    cached: bool = False
    masked: bool = False

    @property
    def in_dtypes(self) -> tuple[str, ...]:
        return ("float32",) * (5 if self.cached else 3) + ("bool",) * self.masked

    @property
    def may_be_empty(self) -> tuple[int, ...]:
        return (3, 4) if self.cached else ()

    def output_shape(self, *shapes: Shape) -> Shape:
        queries, keys, values = shapes[:3]
        batch, tokens, size = _per_head(queries, self.heads)
        if not keys == values == (batch, tokens, self.kv_heads * size):
            raise ShapeLimitError("own_keys", f"keys {keys} and values {values} do not fit queries {queries}")
        past = _cache_length(shapes[3], keys, self.kv_heads) if self.cached else 0
        if self.cached and shapes[3] != shapes[4]:
            raise DataError(f"the cache has keys of shape {shapes[3]}, but values of shape {shapes[4]}")
        if self.masked and shapes[-1] != (batch, past + tokens):
            raise ShapeLimitError(
                "own_keys",
                f"the mask has shape {shapes[-1]}, but must have {(batch, past + tokens)}: "
                f"one value for each of the {past} cached tokens and the {tokens} new ones",
            )
        return queries

    def facts(self) -> Facts:
        return {"cached": self.cached, "masked": self.masked}

    def parameters(self) -> dict[str, object]:
        return {"heads": self.heads, "kv_heads": self.kv_heads}

    def multiply_adds(self, *shapes: Shape) -> int:
        batch, tokens, width = shapes[0]
        return batch * tokens * width * (2 * (shapes[3][2] if self.cached else 0) + tokens + 1)


@dataclass(frozen=True, eq=False, kw_only=True)
class CacheAppend(Samplewise, Real):
    """A cache of shape (batch, heads, past, size), with the tokens of the second input after its own."""

    name = "cache_append"
    heads: int

    @property
    def in_dtypes(self) -> tuple[str, ...]:
        return "float32", "float32"

    @property
    def may_be_empty(self) -> tuple[int, ...]:
        return (0,)

    def output_shape(self, *shapes: Shape) -> Shape:
        cache, new = shapes
        batch, tokens, size = _per_head(new, self.heads)
        return batch, self.heads, _cache_length(cache, new, self.heads) + tokens, size


def _per_head(x: Shape, heads: int) -> Shape:
    if len(x) != 3 or x[2] % heads:
        raise DataError(f"expected a batch, tokens and {heads} heads side by side, but got shape {x}")
    return x[0], x[1], x[2] // heads


def _cache_length(cache: Shape, new: Shape, heads: int) -> int:
    if len(cache) != 4 or (cache[0], cache[1], cache[3] * heads) != (new[0], heads, new[2]):
        raise DataError(f"a cache of shape {cache} does not fit {heads} heads in shape {new}")
    return cache[2]
