"""Runs a large mapped model a few nodes at a time, so that its weights are never all resident."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from quantkit.graph.model import Graph, Node
from quantkit.graph.randomness import is_random

# Weights count by their number, since the float engine expands the quantized ones.
MOST_WEIGHTS = 1 << 26
_STAGES_IN_MOST = 4


@dataclass(frozen=True)
class Stage:
    """`outputs` are those that the caller or a later stage needs."""

    nodes: list[Node]
    outputs: list[str]


def split_in_stages(graph: Graph, nodes: Sequence[Node], outputs: Sequence[str]) -> list[Stage]:
    """None at all for a graph that is small, or that is in memory anyway."""
    if not graph.mapped or _weights(graph, nodes) <= MOST_WEIGHTS:
        return []
    needed, stages = set(outputs), list[Stage]()
    for part in reversed(list(_parts(graph, nodes, outputs))):
        made = [name for node in part for name in node.outputs if name]
        stages.append(Stage(part, [name for name in made if name in needed]))
        needed.update(name for node in part for name in node.reads)
        needed.difference_update(made)
    return [stage for stage in reversed(stages) if stage.outputs]


def run_in_stages(
    graph: Graph,
    stages: Sequence[Stage],
    run: Callable[[Stage, Mapping[str, Any]], Mapping[str, Any]],
    feeds: Mapping[str, Any],
    outputs: Sequence[str],
) -> list[Any]:
    """`run` computes a stage's outputs from the tensors so far."""
    last_use = {name: at for at, stage in enumerate(stages) for node in stage.nodes for name in node.reads}
    last_use |= dict.fromkeys(outputs, len(stages))
    values = dict(feeds)
    for at, stage in enumerate(stages):
        values.update(run(stage, values))
        values = {name: x for name, x in values.items() if last_use.get(name, at) > at}
        graph.release()
    return [ChainMap(values, graph.constants)[name] for name in outputs]


def _weights(graph: Graph, nodes: Sequence[Node]) -> int:
    names = {name for node in nodes for name in node.reads}
    return sum(graph.constants[name].size for name in names if name in graph.constants)


def _parts(graph: Graph, nodes: Sequence[Node], outputs: Sequence[str]) -> Iterator[list[Node]]:
    """A node that only prepares weights, as a Transpose may, goes into each part that reads them."""
    preparing: dict[str, list[Node]] = {name: [] for name in graph.constants}
    part, size, wanted = dict[Node, None](), 0, set(outputs)
    for node in nodes:
        unit = [*dict.fromkeys(x for name in node.reads for x in preparing.get(name, ())), node]
        is_constant = all(name in preparing for name in node.reads) and not is_random(node, graph)
        if is_constant and wanted.isdisjoint(node.outputs):
            preparing |= dict.fromkeys(node.outputs, unit)
            continue
        added = _weights(graph, unit)
        if size and added and size + added > MOST_WEIGHTS // _STAGES_IN_MOST:
            yield list(part)
            part, size = {}, 0
        part |= dict.fromkeys(unit)
        size += added
    yield list(part)
