"""Prepares a decoder's tasks for a stream, so that it and `Session.run` share one program and its weights.

The cache is appended to in a last partition, which a stream leaves out. A slice before the output layer
keeps all positions, or the last one if a stream asks for that.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantkit.backends import operators as ops
from quantkit.backends.operators.base import Elementwise
from quantkit.graph.decoder import LOGITS, MASK, Decoder
from quantkit.graph.model import Graph
from quantkit.runtime.dispatch import Dispatcher
from quantkit.runtime.lowering.context import Fused
from quantkit.runtime.lowering.tasks import KernelTask, Task

KEPT_POSITIONS = "quantkit.kept_positions"
ALL_POSITIONS, LAST_POSITION = np.zeros((), bool), np.zeros(1, bool)
"""The values of that input. A plan depends on shapes alone, so they differ in rank."""


@dataclass(frozen=True)
class InPlaceCache:
    """`new` names, for each input of the cache, the tensor that is appended to it.

    If `has_room`, only masked attention reads the cache and the mask. The cache may then be longer than its
    tokens, and so keep its shape from one token to the next.
    """

    appends: tuple[KernelTask, ...]
    new: Mapping[str, str]
    has_room: bool


def in_place_cache(tasks: Sequence[Task], graph: Graph) -> InPlaceCache | None:
    """Of a decoder whose whole cache is appended to by kernels."""
    if (decoder := Decoder.of(graph)) is None:
        return None
    readers = _readers(tasks)
    appends = tuple(
        task
        for task in tasks
        if isinstance(task, KernelTask) and isinstance(task.fused.op, ops.CacheAppend)
        if decoder.cache.get(task.fused.output) == task.reads[0] and not readers[task.fused.output]
    )
    if len(appends) != len(decoder.cache):
        return None
    casts = (task for task in readers[MASK] if isinstance(op := _op(task), ops.Pointwise) and op.to)
    masks = {MASK, *(task.writes[0] for task in casts)}

    def is_masked_attention(task: Task) -> bool:
        op = _op(task)
        return isinstance(op, ops.CausalAttention) and op.cached and op.masked and task.reads[-1] in masks

    has_room = masks.isdisjoint(graph.outputs) and all(
        is_masked_attention(task) or task in appends or task.writes[0] in masks
        for name in (*decoder.cache.values(), *masks)
        for task in readers[name]
    )
    return InPlaceCache(appends, {task.reads[0]: task.reads[1] for task in appends}, has_room)


def without_making(name: str, tasks: list[Task], graph: Graph) -> list[Task]:
    """The tasks that are still needed if this tensor is given."""
    needed, kept = set(graph.outputs), []
    for task in reversed(tasks):
        if not needed.isdisjoint(task.writes):
            kept.append(task)
            needed |= set(task.reads) - {name}
    return kept[::-1]


def with_kept_positions(tasks: list[Task], graph: Graph, dispatcher: Dispatcher) -> list[Task]:
    """The same tasks, unless the logits come from a weight-only layer, perhaps through elementwise ops."""
    makers, readers = {name: task for task in tasks for name in task.writes}, _readers(tasks)
    head = makers.get(LOGITS) if not readers[LOGITS] else None
    while head and isinstance(_op(head), Elementwise):
        wide = [name for name in head.reads if graph.type_of(name).rank not in (0, 1)]
        is_private = len(wide) == 1 and readers[wide[0]] == [head] and wide[0] not in graph.outputs
        head = makers.get(wide[0]) if is_private else None
    if not (isinstance(head, KernelTask) and isinstance(head.fused.op, ops.BlockFc)):
        return tasks
    cut = ops.Slice(element="float32", rule=_kept)
    if graph.type_of(head.reads[0]).rank != 3 or not (row := dispatcher.choose(cut).row):
        return tasks
    kept, at = graph.fresh_name(f"{LOGITS}_kept"), tasks.index(head)
    cutting = KernelTask(Fused(cut, (head.reads[0], KEPT_POSITIONS), kept, head.fused.nodes[:1]), row)
    return [*tasks[:at], cutting, replace(head, fused=replace(head.fused, inputs=(kept,))), *tasks[at + 1 :]]


def _kept(shapes: Sequence[ops.Shape]) -> list[slice]:
    return [slice(None), slice(-1 if shapes[1] else None, None), slice(None)]


def _op(task: Task) -> ops.Op | None:
    return task.fused.op if isinstance(task, KernelTask) else None


def _readers(tasks: Sequence[Task]) -> defaultdict[str, list[Task]]:
    readers = defaultdict[str, list[Task]](list)
    for task in tasks:
        for name in task.reads:
            readers[name].append(task)
    return readers
