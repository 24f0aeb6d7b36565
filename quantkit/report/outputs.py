"""What a model's outputs are, as far as its graph tells: random, picked by score, or class scores."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.graph.bodies import all_nodes
from quantkit.graph.model import Graph, Node
from quantkit.graph.randomness import is_random
from quantkit.patterns.embedding import gathers_from_constant
from quantkit.patterns.families import ALIASES, LINEAR, POOLS, SHAPE_READERS, SOFTMAXES
from quantkit.patterns.mask import learned_tensors
from quantkit.patterns.norm import norm_ending_at

VARYING_LENGTH = "its length depends on the values"
_LABEL = "it is the label of scores that are measured instead"

_FILTERS = ("NonMaxSuppression", "NonZero", "Compress", "Unique")
_COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "And", "Or", "Not", "Cast", *ALIASES)


@dataclass(frozen=True)
class Incomparable:
    """The outputs that cannot be compared value by value, with the reasons.

    The least change can add or reorder what is `picked`, so the `candidates` that it is picked from stand in.
    The scores behind any other labels are candidates too.
    """

    random: dict[str, str] = field(default_factory=dict)
    picked: dict[str, str] = field(default_factory=dict)
    candidates: tuple[str, ...] = ()

    @property
    def reasons(self) -> dict[str, str]:
        return self.picked | self.random


def incomparable_outputs(graph: Graph) -> Incomparable:
    learned, random, filtered, ranked = (
        learned_tensors(graph),
        dict[str, str](),
        dict[str, str](),
        dict[str, str](),
    )
    candidates, labels = list[str](), dict[str, str]()
    for node in graph:
        inner = list(all_nodes([node]))
        _pass_on(
            random, node, next((f"it is random, by {n.op_type}" for n in inner if is_random(n, graph)), "")
        )
        by_value = not learned.isdisjoint(node.reads)
        picker = next((n.op_type for n in inner if by_value and n.kind in _FILTERS), "")
        if (picker or (by_value and node.kind == "TopK")) and filtered.keys().isdisjoint(node.reads):
            candidates += (x for x in _scores(node, graph) if x in learned and x not in ranked)
        _pass_on(filtered, node, picker and f"{VARYING_LENGTH}, by {picker}")
        if (
            node.kind not in LINEAR
        ):  # Layers after a TopK, as in a mixture of experts, must not go unmeasured.
            _pass_on(ranked, node, "")
        if by_value and node.kind == "TopK":
            ranked[node.outputs[1]] = "its order depends on the values, by TopK"
        if not any(_is_float(name, graph) for name in node.outputs):
            is_label = node.kind == "ArgMax" and _is_returned(node.inputs[0], graph)
            _pass_on(labels, node, _LABEL if is_label else "")
    random, picked = (
        {name: found[name] for name in graph.outputs if name in found}
        for found in (random, labels | ranked | filtered)
    )
    candidates = candidates if picked else []
    alone = [name for name in graph.outputs if _is_discrete(name, graph) and name not in random | picked]
    candidates += (name for name in scores_behind(alone, graph) if name in learned)
    return Incomparable(random, picked, tuple(dict.fromkeys(candidates)))


def scores_behind(names: Collection[str], graph: Graph) -> Iterator[str]:
    """The nearest float tensors, at or before these. A label does not move with a little noise, or jumps."""
    wanted = set(names)
    for node in reversed(graph.nodes):
        for name in filter(wanted.__contains__, node.outputs):
            if _is_float(name, graph):
                yield name
            elif node.kind not in SHAPE_READERS:
                wanted.update(node.reads)


def _pass_on(marked: dict[str, str], node: Node, own: str) -> None:
    inherited = (marked[name] for name in node.reads if name in marked and node.kind not in SHAPE_READERS)
    if reason := next(inherited, own):
        marked.update(dict.fromkeys(node.outputs, reason))


def _is_float(name: str, graph: Graph) -> bool:
    dtype = graph.type_of(name).dtype
    return dtype is not None and dtype.kind == "f"


def _is_discrete(name: str, graph: Graph) -> bool:
    return graph.type_of(name).dtype is not None and not _is_float(name, graph)


def _is_returned(scores: str, graph: Graph) -> bool:
    """Whether an output holds them, or their probabilities."""
    readers = (x for x in graph.consumers(scores) if x.kind in (*ALIASES, *SOFTMAXES, "ai.onnx.ml.ZipMap"))
    return scores in graph.outputs or any(_is_returned(x.outputs[0], graph) for x in readers)


def _scores(node: Node, graph: Graph) -> Iterator[str]:
    """What a node picks by, from before any threshold."""
    for name in node.reads:
        before = graph.producer(name, *_COMPARISONS)
        found = list(_scores(before, graph)) if before else []
        thresholded = before and (before.kind not in ("Cast", *ALIASES) or found != before.reads)
        yield from found if thresholded else [name]


_KEEPS_MEANING = (*ALIASES, *POOLS, "Cast", "Slice", "Gather", "ReduceMean", "Resize", "Dropout")
_NO_SCORES = ("Concat", "Tanh", "LpNormalization", "ReduceL2", "Sqrt", "LSTM", "GRU", "RNN", *SHAPE_READERS)
_OTHER_NAMES = re.compile("embed|feature|hidden|pooler|box|coord|landmark|keypoint", re.IGNORECASE)
_SURE_MARGIN = 10
_FEWEST_ROWS = 8


def may_hold_predictions(output: str, graph: Graph) -> bool:
    """False for embeddings, hidden states, detections, sizes and the input with something added."""
    if holds_probabilities(output, graph):
        return not _OTHER_NAMES.search(output)
    for node in _origins(output, graph):
        if not node or node.kind in _NO_SCORES or node.op_type.endswith("LayerNormalization"):
            return False
        if norm_ending_at(node, graph) or gathers_from_constant(node, graph):
            return False
    return not _OTHER_NAMES.search(output)


def holds_probabilities(output: str, graph: Graph) -> bool:
    return all(node and node.kind in (*SOFTMAXES, "Sigmoid") for node in _origins(output, graph))


def _origins(output: str, graph: Graph) -> Iterator[Node | None]:
    """The nodes that give the output its meaning, behind views, pools and arithmetic. None is an input."""
    names, seen = [output], {output}
    while names:
        node = graph.producer(names.pop())
        if not node or norm_ending_at(node, graph) or gathers_from_constant(node, graph):
            yield node
        elif node.kind in (*_KEEPS_MEANING, "Add", "Sub", "Mul", "Div", "Sum", "Mean"):
            operands = node.inputs[:1] if node.kind in _KEEPS_MEANING else node.inputs
            names += (fresh := {name for name in operands if name not in graph.constants} - seen)
            seen |= fresh
        else:
            yield node


class Leads:
    """Watches for one column of scores that always leads by more than a classifier's would.

    So it is with a regression's targets, or a box's sides, and then the highest of them says nothing.
    """

    def __init__(self) -> None:
        self._leaders, self._rows, self._least = set[int](), 0, np.inf

    def add(self, scores: NDArray[Any]) -> None:
        second, first = np.partition(scores, -2, axis=-1)[..., -2:].reshape(-1, 2).T
        self._leaders.update(np.unique(scores.argmax(axis=-1)).tolist())
        self._rows += len(first)
        self._least = (first - second).min(initial=self._least)

    @property
    def are_unlike_quantities(self) -> bool:
        return len(self._leaders) == 1 and self._rows >= _FEWEST_ROWS and self._least > _SURE_MARGIN
