"""Attention masks: the nodes that compute them and apply them to a softmax's scores."""

from __future__ import annotations

from quantkit.graph.attributes import clip_of
from quantkit.graph.model import Graph, Node
from quantkit.patterns.embedding import gathers_from_constant
from quantkit.patterns.families import LINEAR, SHAPE_READERS, SOFTMAXES
from quantkit.patterns.matching import dependent_tensors

HUGE = 1e4
"""A constant as large as this is meant to hide or to outweigh, and is no weight."""
MASK_BOUND = -128.0
"""Hides a score from a softmax as well as minus infinity does, and leaves 16 bits enough for the others."""

_UNMASKING = (*LINEAR, *SHAPE_READERS, *SOFTMAXES, "Clip")


def mask_applier(softmax: Node, graph: Graph) -> Node | None:
    """The Add or Where in front of a softmax, through which a mask would reach it."""
    return graph.producer(softmax.inputs[0], "Add", "Where") if softmax.kind == "Softmax" else None


def nan_guarded(node: Node, graph: Graph) -> Node | None:
    """The IsNaN of `Where(IsNaN(x), y, x)`, with which exporters clear a softmax's fully masked rows."""
    test = graph.producer(node.inputs[0], "IsNaN") if node.kind == "Where" else None
    return test if test and test.inputs[0] == node.inputs[2] else None


def learned_tensors(graph: Graph) -> set[str]:
    """The tensors in whose values some weights have a part."""
    return dependent_tensors(graph, lambda node: node.kind in LINEAR or gathers_from_constant(node, graph))


def hiding_tensors(graph: Graph) -> set[str]:
    """The tensors that may hold a hugely negative constant, as masks and masked scores do."""
    floats = ((name, x) for name, x in graph.constants.items() if x.dtype.kind == "f")
    found = {name for name, x in floats if x.min(initial=0) <= -HUGE}
    for node in graph:
        if node.kind not in _UNMASKING and not found.isdisjoint(node.reads):
            found.update(node.outputs)
    return found


def added_masks(graph: Graph) -> dict[Node, str]:
    """For each Add that masks a softmax's scores, the mask."""
    learned, hiding, found = learned_tensors(graph), hiding_tensors(graph), {}
    for applier in filter(None, (mask_applier(node, graph) for node in graph)):
        bounded = (name for name in applier.inputs if is_bounded_mask(name, graph))
        given = (name for name in applier.inputs if name not in learned and name not in graph.constants)
        masks = {*bounded, *given, *hiding.intersection(applier.inputs)}
        if applier.kind == "Add" and len(masks) == 1:
            found[applier] = masks.pop()
    return found


def is_bounded_mask(name: str, graph: Graph) -> bool:
    if (values := graph.constants.get(name)) is not None:
        return bool(values.min(initial=0) == MASK_BOUND)
    return bool((clip := graph.producer(name, "Clip")) and (clip_of(clip, graph) or (0,))[0] == MASK_BOUND)


def attention_mask_inputs(graph: Graph) -> set[str]:
    """The inputs of the model that reach a softmax's scores, or an attention op's, past all weights.

    On the way, a mask may be added to a learned bias for each position, as in T5.
    """
    learned, masks = learned_tensors(graph), set[str]()
    for node in reversed(graph.nodes):
        if node.op_type.endswith("Attention"):
            masks.update(node.inputs[3:])
        elif (applier := mask_applier(node, graph)) and applier.outputs[0] in learned:
            masks.update(applier.inputs)
        elif node.kind in (*LINEAR, *SHAPE_READERS) or gathers_from_constant(node, graph):
            continue
        elif not masks.isdisjoint(node.outputs):
            masks.update(node.reads)
    return masks.intersection(graph.inputs)


def mask_nodes(graph: Graph) -> list[Node]:
    """The nodes that put something into a softmax's scores in which no weights have a part."""
    learned, found, masks = learned_tensors(graph), [], set[str]()
    for node in reversed(graph.nodes):
        if applier := mask_applier(node, graph):
            given = [name for name in applier.inputs if name not in learned and name not in graph.constants]
            if given and applier.outputs[0] in learned:
                found.append(applier)
                masks.update(given)
        elif node.kind not in SHAPE_READERS and not masks.isdisjoint(node.outputs):
            found.append(node)
            masks.update(node.reads)
    return found
