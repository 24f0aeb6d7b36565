"""Takes all the batches through a model together, a few nodes at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack

from quantkit.data.feeds import Feed
from quantkit.graph.float_engine import FloatEngine
from quantkit.graph.model import Graph, Node
from quantkit.graph.randomness import seeded
from quantkit.patterns.linear import Floats
from quantkit.quantizer.calibration.cache import FeedCache


class StepwiseRun:
    """Each node runs once. A tensor waits in a temporary file for as long as a node has yet to read it.

    `weights` gives the (features, filters) matrix with which a layer is to run, if not with its own.
    """

    def __init__(
        self,
        graph: Graph,
        feeds: Sequence[Feed],
        files: ExitStack,
        weights: Callable[[Node], Floats | None] = lambda node: None,
    ) -> None:
        self._graph, self._feeds, self._files, self._weights = seeded(graph).copy(), feeds, files, weights
        self._inputs, self._kept = set(graph.inputs), dict[str, FeedCache]()
        self._readers = Counter(name for node in graph for name in node.reads)

    def advance(self, wanted: Sequence[str]) -> Iterator[Feed]:
        """Runs on to these tensors, and yields each batch with them. Take all the batches."""
        nodes = self._nodes_before(wanted)
        self._readers.subtract(name for node in nodes for name in node.reads)
        made = [name for node in nodes for name in node.outputs if name and self._readers[name]]
        engine = self._engine(nodes, made) if nodes else None
        reads = dict.fromkeys([*(engine.inputs if engine else ()), *wanted])
        old = [self._kept[name] for name in reads if name in self._kept]
        old += [] if self._inputs.isdisjoint(reads) else [self._feeds]  # type: ignore[list-item]
        new = {name: FeedCache(self._files) for name in made}
        for at in range(len(self._feeds)):
            values = {name: x for cache in old for name, x in cache[at].items()}
            values |= engine.by_name(values) if engine else {}
            for name, cache in new.items():
                cache.append({name: values[name]})
            yield values
        for name in [name for name in self._kept if not self._readers[name]]:
            self._kept.pop(name).close()
        self._kept |= new

    def _nodes_before(self, wanted: Sequence[str]) -> list[Node]:
        """Takes them out of the graph."""
        nodes = self._graph.ancestors(wanted)
        self._graph.remove(*nodes)
        return nodes

    def _engine(self, nodes: Sequence[Node], outputs: Sequence[str]) -> FloatEngine:
        graph = self._graph
        part = Graph(nodes, dict(graph.constants), graph.shell, graph.types)
        for node in nodes:
            if (weights := self._weights(node)) is not None:
                name = graph.fresh_name(node.inputs[1])
                part.constants[name] = weights.T if node.get("transB") else weights
                part.set_input(node, 1, name)
        engine = FloatEngine(part, outputs, nodes, optimize=False)
        engine.tell_types(graph)
        return engine
