"""A language model needs only `input_ids`: its mask, positions and empty cache follow from those."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.errors import DataError
from quantkit.graph.decoder import MASK, PAST, POSITIONS, TOKENS, initial_state, positions_of
from quantkit.graph.tensors import Signature

BATCH_TOKENS = 512
"""Each token has a logit for every word of the vocabulary, so these take about 100 MB."""


def to_be_given(signature: Signature, given: Collection[str]) -> list[str]:
    """The inputs to take from data that has the `given` ones. Data with a cache must have them all."""
    cache = {name for name, kind in signature.inputs.items() if name.startswith(PAST) and kind.shape}
    are_prompts = TOKENS in signature.inputs and cache and cache.isdisjoint(given)
    implied = {MASK, POSITIONS, *cache} if are_prompts else ()
    return [name for name in signature.inputs if name in given or name not in implied]


def completed(feed: dict[str, NDArray[Any]], signature: Signature) -> dict[str, NDArray[Any]]:
    """A batch of prompts, with every input of the decoder."""
    tokens = feed[TOKENS]
    mask = feed.get(MASK, np.ones(tokens.shape, np.int64))
    if tokens.ndim != 2 or mask.shape != tokens.shape:
        shapes = ", ".join(f"{name!r} has shape {x.shape}" for name, x in feed.items())
        raise DataError(f"A language model takes (samples, tokens) arrays of one shape, but {shapes}.")
    implied = {MASK: mask, POSITIONS: positions_of(mask)}

    def made(name: str) -> NDArray[Any]:
        kind = signature.inputs[name]
        if name in implied:
            return implied[name].astype(kind.dtype)
        assert kind.shape
        return initial_state(replace(kind, shape=(None, *kind.shape[1:])), len(tokens))

    return {name: feed[name] if name in feed else made(name) for name in signature.inputs}


def texts_of(feed: Mapping[str, NDArray[Any]], longest: int | None) -> list[NDArray[Any]]:
    """Each sample's ids without padding. One that has more than `longest` is cut into several."""
    tokens = feed[TOKENS]
    real = feed.get(MASK, np.ones(tokens.shape)) != 0
    if real.shape != tokens.shape:
        raise DataError(f"Input {MASK!r} has shape {real.shape}; give it that of {TOKENS!r}, {tokens.shape}.")
    rows, step = (row[keep] for row, keep in zip(tokens, real, strict=True)), longest or tokens.size or 1
    return [row[start : start + step] for row in rows for start in range(0, len(row), step)]
