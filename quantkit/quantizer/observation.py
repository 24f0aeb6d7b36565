"""Runs the float model on the calibration data and shows its tensors to observers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from quantkit.data.feeds import Feed
from quantkit.errors import DataError
from quantkit.graph.float_engine import FloatEngine
from quantkit.graph.model import Graph
from quantkit.quantizer.histogram import Extent


class Observer(Protocol):
    def add(self, x: NDArray[Any]) -> None: ...


def observe(graph: Graph, observers: Sequence[tuple[str, Observer]], feeds: Iterable[Feed]) -> None:
    """Show each observer the tensor that it is paired with, once for each batch."""
    if not observers:
        return
    inputs = set(graph.inputs)
    computed = list(dict.fromkeys(name for name, _ in observers if name not in inputs))
    engine = FloatEngine(graph, computed) if computed else None
    for feed in feeds:
        tensors = feed | dict(zip(computed, engine(feed) if engine else (), strict=True))
        for name, observer in observers:
            with np.errstate(all="ignore"):
                observer.add(tensors[name])
            if isinstance(observer, Extent) and not np.isfinite(observer.high - observer.low):
                raise DataError(
                    f"On the calibration data, the model's tensor {name!r} is not finite. "
                    "Check the preprocessing, or exclude the nodes that read it."
                )
