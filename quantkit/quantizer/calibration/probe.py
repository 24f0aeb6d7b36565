"""Runs the float model on the calibration data and shows its tensors to observers."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from quantkit.data.feeds import Feed
from quantkit.errors import DataError
from quantkit.graph.float_engine import TensorProbe
from quantkit.graph.model import Graph
from quantkit.quantizer.calibration.observers import Channels, Extent
from quantkit.report.padding import Padding, without_padding


class Observer(Protocol):
    def add(self, x: NDArray[Any]) -> None: ...


class Probe:
    """Shows each observer the tensor that it is paired with. `tokens` are those with a row for each token."""

    def __init__(
        self,
        graph: Graph,
        observers: Sequence[tuple[str, Observer]],
        tokens: Collection[str] = (),
        padding: Padding | None = None,
    ) -> None:
        self._observers, self._tokens, self._padding = observers, tokens, padding or Padding()
        self._tensors = TensorProbe(graph, (name for name, _ in observers))

    def run(self, feeds: Iterable[Feed]) -> None:
        for feed in feeds if self._observers else ():
            tensors, real = self._tensors(feed), self._padding.real_tokens(feed)
            for name, observer in self._observers:
                with np.errstate(all="ignore"):
                    observer.add(without_padding(tensors[name], real if name in self._tokens else None))
                if isinstance(observer, Extent | Channels) and not np.isfinite(observer.high - observer.low):
                    raise DataError(
                        f"On the calibration data, the model's tensor {name!r} is not finite. "
                        "Check the preprocessing, or exclude the nodes that read it."
                    )
