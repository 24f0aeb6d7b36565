"""Tries a remedy before it is advised: runs the int8 model without the error of some sources."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from quantkit.data.feeds import Feed
from quantkit.graph.float_engine import TensorProbe
from quantkit.graph.model import Graph
from quantkit.patterns.families import ALIASES, QUANTIZE, SHAPE_READERS
from quantkit.report.output_error import OutputErrors
from quantkit.report.own_errors import OwnErrors, Source, severed
from quantkit.report.padding import Padding

_MOST_SUSPECTS = 4
_ENOUGH_HARM, _LEAST_HARM = 0.9, 0.05


@dataclass(frozen=True)
class Suspect:
    """`name` is the float model's, for a tensor or a layer. Excluding `nodes` removes its error."""

    kind: str
    name: str
    harm: float
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class Remedy:
    """The output error on the same few samples, with the suspects' error and without."""

    suspects: tuple[Suspect, ...]
    before: float
    after: float


def try_remedy(
    own: OwnErrors,
    harms: Mapping[Source, float],
    outputs: Collection[str],
    feeds: Sequence[Feed],
    padding: Padding,
) -> Remedy | None:
    """For the few sources that do most harm."""
    worst = list[Source]()
    for source in sorted(harms, key=lambda source: -harms[source])[:_MOST_SUSPECTS]:
        if not worst or (harms[source] >= _LEAST_HARM and sum(map(harms.__getitem__, worst)) < _ENOUGH_HARM):
            worst.append(source)
    if not (worst and outputs and feeds):
        return None
    exact = TensorProbe(own.original, outputs, optimize=False)
    expected = [{name: tensors[name] for name in outputs} for tensors in map(exact, feeds)]
    before, after = (_error(_Patched(own, sources), feeds, expected, padding) for sources in ([], worst))
    return Remedy(tuple(_suspect(own, source, harms[source]) for source in worst), before, after)


def _error(model: _Patched, feeds: Sequence[Feed], expected: Sequence[Feed], padding: Padding) -> float:
    errors = OutputErrors()
    for feed, wanted in zip(feeds, expected, strict=True):
        errors.add(padding.remove(wanted, feed), padding.remove(model(feed), feed))
    return max(errors.by_output().values(), default=1.0)


def _suspect(own: OwnErrors, source: Source, harm: float) -> Suspect:
    point = own.points[source.tensor]
    if source.kind == "layer":
        return Suspect("layer", point.node, harm, (point.node,))
    users = {node.name for node in own.original}
    names = (name for x in own.carriers(source.tensor) for name in own.points[x].read_as)
    readers = (node for name in names for node in own.quantized.consumers(name))
    nodes = (
        x.name for x in readers if x.name in users and x.kind not in (*ALIASES, *SHAPE_READERS, QUANTIZE)
    )
    return Suspect("tensor", point.original, harm, tuple(dict.fromkeys(nodes)))


class _Patched:
    """The int8 model, with some tensors not quantized and some layers computed by the float model."""

    def __init__(self, own: OwnErrors, sources: Sequence[Source]) -> None:
        self._points, graph = own.points, own.quantized.copy()
        self._outputs = {name: name for name in graph.outputs}
        for tensor in (x for kind, name in sources if kind == "tensor" for x in own.carriers(name)):
            _skip_quantization(graph, tensor, own.points[tensor].read_as, self._outputs)
        graph, self._given = severed(graph, (name for kind, name in sources if kind == "layer"))
        inner = own.points if self._given else ()
        self._int8 = TensorProbe(graph, [*inner, *self._outputs.values()], optimize=False)
        layers, self._inputs = severed(own.original, (point.original for point in own.points.values()))
        ends = [own.points[name].original for name in self._given]
        self._float, self._exact = (TensorProbe(x, ends, optimize=False) for x in (layers, own.original))

    def __call__(self, feed: Feed) -> Feed:
        """Each round settles one more of the float layers, which may feed each other."""
        tensors = self._with(self._exact(feed), feed)
        for _ in self._given:
            inputs = {self._inputs[x.original]: x.to_float_model(tensors[n]) for n, x in self._points.items()}
            tensors = self._with(self._float(feed | inputs), feed)
        return {name: tensors[tensor] for name, tensor in self._outputs.items()}

    def _with(self, results: Feed, feed: Feed) -> Feed:
        """The int8 model's tensors, given the float layers' results."""
        ends = {name: (x := self._points[name]).to_int8_model(results[x.original]) for name in self._given}
        return self._int8(feed | {self._given[name]: x for name, x in ends.items()}) | ends


def _skip_quantization(graph: Graph, tensor: str, read_as: Sequence[str], outputs: dict[str, str]) -> None:
    for name in read_as:
        graph.replace_uses(name, tensor)
        if name in outputs:
            outputs[name] = tensor
