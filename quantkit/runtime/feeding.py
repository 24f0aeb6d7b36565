"""Checks what a caller passes to a session against what the model takes."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from quantkit.backends.interface import Array, device_of, non_finite_input
from quantkit.errors import DataError
from quantkit.graph.float_engine import TensorProbe
from quantkit.graph.model import Graph
from quantkit.patterns.non_finite import exposure
from quantkit.runtime.arrays import as_host_array, gpu_of
from quantkit.runtime.dispatch import Dispatcher
from quantkit.runtime.fallback import FallbackPolicy

Tensors = dict[str, Array]


def quantized_inputs(graph: Graph) -> set[str]:
    """The inputs whose values may reach a Q. A mask stops at its Softmax, and may be infinite."""
    return set(exposure(graph).inputs)


class Feeder:
    """The inputs named in `finite` are refused if their NaN or infinity would reach a Q, which hides it."""

    def __init__(
        self, graph: Graph, dispatcher: Dispatcher, policy: FallbackPolicy, finite: Collection[str]
    ) -> None:
        self._signature, self._dispatcher, self._policy = graph.signature, dispatcher, policy
        self._exposure, self._finite = exposure(graph), finite
        self._before_frontier = _before(self._exposure.frontier, graph)

    def __call__(self, inputs: Any, own: Tensors | None = None) -> Tensors:
        """`own` are further inputs that the runtime made itself, and which need no check."""
        wanted = self._signature.inputs.keys() - own.keys() if own else self._signature.inputs.keys()
        if not isinstance(inputs, Mapping):
            if len(wanted) != 1:
                raise DataError(f"The model takes {self._signature or 'nothing'}; pass a dict by input name.")
            inputs = dict.fromkeys(wanted, inputs)
        for name in wanted:
            if name not in inputs:
                raise DataError(
                    f"Input {name!r} is missing: got {list(inputs)}; the model takes {self._signature}."
                )
        feeds = {name: self._feed(name, inputs[name]) for name in wanted} | (own or {})
        self._refuse_empty_batch(feeds)
        # No kernel checks these, so even a device array is checked here.
        floats = {
            name: feeds[name] for name in (*self._finite, *self._exposure.masks) if _is_float(feeds[name])
        }
        floats = self.downloaded(floats)
        self._refuse_non_finite(feeds | floats, self._finite)
        for name in self._exposure.masks:
            if name in floats and np.isnan(floats[name]).any():
                raise non_finite_input(name)
        return feeds

    def on_host(self, feeds: Tensors) -> Tensors:
        """Feeds for the float engine, which does not check them as a kernel would."""
        on_host = self.downloaded(feeds)
        self._refuse_non_finite(on_host, self._exposure.inputs)
        return on_host

    def read(self, name: str, value: Any) -> Array:
        """One input, checked and on the host."""
        return self.downloaded({name: self._feed(name, value)})[name]

    def _refuse_empty_batch(self, feeds: Tensors) -> None:
        """An empty input beside full ones is a cache."""
        names = self._exposure.inputs
        if names and all(getattr(feeds[name], "shape", ())[:1] == (0,) for name in names):
            name = min(names)
            raise DataError(f"Input {name!r} is empty (shape {feeds[name].shape}); pass at least one sample.")

    def _refuse_non_finite(self, feeds: Tensors, names: Collection[str]) -> None:
        """Finite inputs cost one pass. For others, the float nodes before the first Qs run as a trial."""
        if suspects := [name for name in names if not _is_finite(feeds[name])]:
            tensors = self._probe(self.downloaded(feeds))
            if spoiled := [name for name in self._exposure.frontier if not _is_finite(tensors[name])]:
                sources = {*spoiled, *(x for n in self._before_frontier.ancestors(spoiled) for x in n.reads)}
                raise non_finite_input(min(sources.intersection(suspects) or suspects))

    @cached_property
    def _probe(self) -> TensorProbe:
        return TensorProbe(self._before_frontier, self._exposure.frontier, optimize=False)

    def downloaded(self, feeds: Tensors) -> Tensors:
        return {name: x if device_of(x) == "cpu" else gpu_of(x).to_host(x) for name, x in feeds.items()}

    def _feed(self, name: str, value: Any) -> Array:
        if self._signature.inputs[name].container is not None:
            return value
        if device_of(value) == "cpu":
            array = as_host_array(value, f"input {name!r}", self._dispatcher.asked, self._policy)
        else:
            gpu = self._dispatcher.gpu
            array = gpu.to_device(value) if gpu else gpu_of(value).to_host(value)
        self._signature.check(name, array)
        return array


def _is_float(value: Any) -> bool:
    return hasattr(value, "dtype") and value.dtype.kind == "f"


def _is_finite(value: Any) -> bool:
    return not _is_float(value) or bool(np.isfinite(value).all())


def _before(tensors: Collection[str], graph: Graph) -> Graph:
    """The nodes and the constants that the tensors need, so that the other weights can be freed."""
    nodes = graph.ancestors(tensors)
    read = {name for node in nodes for name in node.reads}
    constants = {name: value for name, value in graph.constants.items() if name in read}
    return Graph(nodes, constants, graph.shell, graph.types)
