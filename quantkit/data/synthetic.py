"""Makes up inputs for a model that came without data."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.data.feeds import Feed
from quantkit.data.prompts import completed, to_be_given
from quantkit.errors import DataError, KernelError
from quantkit.graph.float_engine import FloatEngine
from quantkit.graph.tensors import Signature, TensorType

# A model does not say what its free axes need, so these are tried in turn.
_FREE_SIZES = (16, 64, 224, 1, 512)
_MOST_VALUES = 1 << 22
# A loop may never end on values that it was not made for.
_PATIENCE_SECONDS = 20


def synthetic_feeds(signature: Signature, model: FloatEngine) -> list[Feed]:
    """Two feeds that the model runs on, with each flag set in one of them; none if no attempt runs."""
    if any(kind.dtype is None or kind.dtype.kind not in "fiub" for kind in signature.inputs.values()):
        return []
    needed = {name: signature.inputs[name] for name in to_be_given(signature, ())}
    for attempt in _attempts(needed):
        try:
            with suppress(DataError, KernelError):
                feeds = attempt if needed == signature.inputs else [completed(x, signature) for x in attempt]
                for feed in feeds:
                    model.run_within(_PATIENCE_SECONDS, feed)
                return feeds
        except TimeoutError:
            break
    return []


def _attempts(inputs: Mapping[str, TensorType]) -> Iterator[list[Feed]]:
    rng, tried = np.random.default_rng(0), []
    for integer, size in itertools.product((1, 0), _FREE_SIZES):
        shapes = {name: _shape(kind, size) for name, kind in inputs.items()}
        modest = size == 1 or all(math.prod(shape) <= _MOST_VALUES for shape in shapes.values())
        if modest and (integer, shapes) not in tried:
            tried.append((integer, shapes))
            yield [
                {name: _values(kind, shapes[name], integer, flag, rng) for name, kind in inputs.items()}
                for flag in (True, False)
            ]


def _shape(kind: TensorType, size: int) -> tuple[int, ...]:
    """A free first axis is taken for the batch."""
    dims = (None, None) if kind.shape is None else kind.shape
    batch = {dim for dim in dims[:1] if isinstance(dim, str)}
    return tuple(
        dim if isinstance(dim, int) else 1 if axis == 0 or dim in batch else size
        for axis, dim in enumerate(dims)
    )


def _values(
    kind: TensorType, shape: tuple[int, ...], integer: int, flag: bool, rng: np.random.Generator
) -> NDArray[Any]:
    assert kind.dtype is not None
    if kind.dtype.kind == "f":
        return np.asarray(rng.standard_normal(shape), kind.dtype)
    is_flag = kind.dtype.kind == "b" and math.prod(shape) == 1
    return np.full(shape, flag if is_flag else integer, kind.dtype)
