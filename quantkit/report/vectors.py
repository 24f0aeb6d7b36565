"""Compares an output as vectors: by their cosine, and for embeddings by their nearest neighbours."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

_NEIGHBOURS = 10
_MOST_EMBEDDINGS = 2048


class Vectors:
    """A sample of (tokens, features) has a vector for each token, and their mean is its embedding."""

    def __init__(self) -> None:
        self._cosines, self._count = 0.0, 0
        self._embeddings: list[NDArray[Any]] = []

    def add(self, exact: NDArray[Any], quantized: NDArray[Any], real: NDArray[np.bool_] | None) -> None:
        """`real` marks the tokens that are not padding."""
        if exact.shape != quantized.shape or not exact.size:
            return
        pair = np.stack([exact, quantized]).astype(np.float32, copy=False)
        if exact.ndim != 3:
            pair = pair.reshape(2, len(exact) if exact.ndim > 1 else 1, 1, -1)
        if pair.shape[-1] == 1:  # The cosine of one value is only its sign.
            return
        counted = np.asarray(np.isfinite(pair[0]).all(axis=-1) & pair[0].any(axis=-1))
        if real is not None and real.shape == counted.shape:
            counted &= real
        with np.errstate(all="ignore"):
            self._cosines += float(np.einsum("stf,stf->st", *_unit(pair))[counted].sum(dtype=np.float64))
            self._count += int(counted.sum())
            if exact.ndim in (2, 3):
                means = _unit(pair.sum(axis=2, where=counted[..., None])).swapaxes(0, 1)
                self._embeddings.extend(means[: _MOST_EMBEDDINGS - len(self._embeddings)])

    @property
    def cosine(self) -> float | None:
        return min(self._cosines / self._count, 1.0) if self._count else None

    @property
    def recall(self) -> float | None:
        """Of each sample's ten nearest others in the float model, the share that are so in int8 too."""
        if len(self._embeddings) <= _NEIGHBOURS + 1 or len({x.shape for x in self._embeddings}) > 1:
            return None
        exact, quantized = (_nearest(vectors) for vectors in np.stack(self._embeddings, axis=1))
        return float((exact[:, :, None] == quantized[:, None, :]).any(axis=2).mean())


def _unit(x: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.nan_to_num(x / np.linalg.norm(x, axis=-1, keepdims=True), posinf=0, neginf=0))


def _nearest(vectors: NDArray[Any]) -> NDArray[np.intp]:
    similarity = vectors.astype(np.float64) @ vectors.T
    np.fill_diagonal(similarity, -np.inf)
    return np.argsort(-similarity, axis=1, kind="stable")[:, :_NEIGHBOURS]
