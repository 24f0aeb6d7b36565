"""Partitions a lowered model by backend, with as few switches between backends as it can."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from quantkit.backends.operators import FromShapes
from quantkit.graph.constants import fold_constants
from quantkit.graph.fused.decoder import counted_positions
from quantkit.graph.fused.table import expand_fused_decoder
from quantkit.graph.loading import ModelSource, load
from quantkit.graph.model import Graph
from quantkit.graph.ordering import topological_runs
from quantkit.patterns.blocks import PACKED_MATMUL
from quantkit.runtime.decoding import InPlaceCache, in_place_cache, with_kept_positions, without_making
from quantkit.runtime.dispatch import FLOAT_ENGINE, Dispatcher
from quantkit.runtime.fallback import Fallback
from quantkit.runtime.lowering.contrib import spell_out_contrib_ops
from quantkit.runtime.lowering.driver import lower
from quantkit.runtime.lowering.scales import make_scales_positive
from quantkit.runtime.lowering.tasks import FloatTask, KernelTask, Task, between
from quantkit.runtime.lowering.weight_views import fold_weight_views
from quantkit.runtime.steps import Explanation, Step


@dataclass(frozen=True)
class Partition:
    """Consecutive tasks on one backend. Of the inputs that are `measured`, they need only the shapes.

    `copies` are the tensors that reach it from another device in the middle of the model.
    """

    backend: str
    tasks: tuple[Task, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    measured: frozenset[str]
    copies: tuple[Fallback, ...]

    @property
    def steps(self) -> list[Step]:
        return [_step(task, self.backend) for task in self.tasks]


@dataclass(frozen=True)
class ExecutionPlan:
    graph: Graph
    partitions: tuple[Partition, ...]
    cache: InPlaceCache | None = None
    """If there is one, its appends are the last partition."""
    positions: str | None = None
    """A tensor that no task makes: the new tokens' positions, for a decoder that counts them in its mask."""

    @property
    def fallbacks(self) -> Iterator[Fallback]:
        # A missing kernel comes first, because it is the cause of the copies around it.
        yield from (task.fallback for part in self.partitions for task in part.tasks if task.fallback)
        yield from (copy for partition in self.partitions for copy in partition.copies)

    def explain(self) -> Explanation:
        steps: list[Step] = []
        for partition in self.partitions:
            steps += (
                Step((c.node,), c.op, c.backend, "copy", c.dtype, True, c.reason) for c in partition.copies
            )
            steps += partition.steps
        return Explanation(steps)


def make_plan(model: ModelSource, dispatcher: Dispatcher) -> ExecutionPlan:
    graph = load(model)
    if any(node.kind == PACKED_MATMUL for node in graph):  # In float, the fused ops are the faster.
        expand_fused_decoder(graph)
    spell_out_contrib_ops(graph)
    fold_constants(graph)
    make_scales_positive(graph)
    fold_weight_views(graph)
    tasks = lower(graph, dispatcher)
    if positions := counted_positions(graph):
        tasks = without_making(positions, tasks, graph)
    if cache := in_place_cache(tasks, graph):
        tasks = with_kept_positions(tasks, graph, dispatcher)
    partitions = _partitions(tasks, cache.appends if cache else (), graph, dispatcher)
    return ExecutionPlan(graph, tuple(partitions), cache, positions)


def _partitions(
    tasks: list[Task], last: Sequence[Task], graph: Graph, dispatcher: Dispatcher
) -> Iterator[Partition]:
    backends, first = _backends(tasks, dispatcher.home), [task for task in tasks if task not in last]
    runs = topological_runs(first, _awaited(first).__getitem__, lambda task: task.writes, backends.get)
    groups = [(backends[group[0]], group) for group in (*runs, last) if group]

    last_read = {
        name: index for index, (_, group) in enumerate(groups) for task in group for name in task.reads
    }
    last_read |= dict.fromkeys(graph.outputs, len(groups))
    on_device = {task for task in tasks if dispatcher.device_of(backends[task]) != "cpu"}
    in_the_middle = between(tasks, on_device)  # Any other copy stands in for that of an input or an output.
    devices: dict[str, set[str]] = {}
    for index, (backend, group) in enumerate(groups):
        made = [name for task in group for name in task.writes]
        readers = {name: task for task in reversed(group) for name in task.reads}
        for name in made:
            readers.pop(name, None)
        device = dispatcher.device_of(backend)
        measured = frozenset(readers).difference(*(task.reads_values for task in group))
        crossing = [
            name for name in readers if name not in measured and device not in devices.get(name, {device})
        ]
        detours = (name for name in crossing if name in in_the_middle)
        copies = tuple(_copy(name, readers[name], device, graph, dispatcher) for name in detours)
        for name in (*made, *crossing):
            devices.setdefault(name, set()).add(device)
        outputs = tuple(name for name in made if last_read.get(name, index) > index)
        yield Partition(backend, tuple(group), tuple(reversed(readers)), outputs, measured, copies)


def _awaited(tasks: list[Task]) -> dict[Task, tuple[str, ...]]:
    """What each task must wait for. A mask made from shapes also waits until its first reader can run.

    As an output of an earlier partition, a causal one would be written out in full.
    """
    masks = {
        task.writes[0]: task
        for task in tasks
        if isinstance(task, KernelTask) and isinstance(task.fused.op, FromShapes)
    }
    awaited = {task: task.reads for task in tasks}
    for task in reversed(tasks):
        for mask in filter(None, map(masks.get, task.reads)):
            awaited[mask] = (*mask.reads, *(name for name in task.reads if name not in masks))
    return awaited


def _backends(tasks: list[Task], home: str) -> dict[Task, str]:
    """A view runs where its input is made, or else where its result is read."""
    backends: dict[Task, str] = {}
    producers: dict[str, str] = {}
    for task in tasks:
        if isinstance(task, FloatTask):
            backends[task] = FLOAT_ENGINE
        elif backend := (task.row.backend if task.row else producers.get(task.reads[0])):
            backends[task] = producers[task.fused.output] = backend
    readers: dict[str, str] = {}
    for task in reversed(tasks):
        if backends.setdefault(task, readers.get(task.writes[0], home)) != FLOAT_ENGINE:
            readers.update(dict.fromkeys(task.reads, backends[task]))
    return backends


def _copy(tensor: str, reader: Task, device: str, graph: Graph, dispatcher: Dispatcher) -> Fallback:
    kind, step = graph.type_of(tensor), _step(reader, "")
    return Fallback(
        "copy",
        str(kind.dtype or step.dtype),
        dispatcher.asked,
        f"tensor {tensor!r} must move to the {device} device in the middle of the model",
        "copies it on every run",
        node=step.nodes[0],
        inputs=str(kind) if kind.dtype else "",
        device=device,
    )


def _step(task: Task, backend: str) -> Step:
    fallback = task.fallback
    if isinstance(task, KernelTask):
        op, nodes = task.fused.op, tuple(node.name for node in task.fused.nodes)
        kernel = task.row.id if task.row else "view"
        return Step(
            nodes,
            op.name,
            backend,
            kernel,
            op.cell_dtype,
            bool(fallback),
            fallback.reason if fallback else None,
        )
    name, dtype = (fallback.op, fallback.dtype) if fallback else (task.node.kind, task.dtype)
    return Step((task.node.name,), name, backend, "onnxruntime", dtype, bool(fallback), task.reason)
