"""Compiles the partitions of an execution plan, and runs them."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np

from quantkit.backends.interface import Array, Call, DeviceProgram, Segment, device_of
from quantkit.backends.operators import Shape
from quantkit.backends.planning.memory import last_uses
from quantkit.graph.decoder import MASK, TOKENS, positions_of
from quantkit.graph.model import Graph
from quantkit.graph.tensors import TensorType
from quantkit.runtime.decoding import ALL_POSITIONS, KEPT_POSITIONS
from quantkit.runtime.dispatch import FLOAT_ENGINE, Dispatcher
from quantkit.runtime.float_partitions import FloatPartitions
from quantkit.runtime.lowering.tasks import FloatTask, KernelTask
from quantkit.runtime.partition import ExecutionPlan, Partition
from quantkit.runtime.shape_fallback import guarded
from quantkit.runtime.steps import Step

Timing = tuple[Step, float, int]
"""A step, its seconds, and its multiplications and additions."""

_Run = Callable[[Sequence[Array]], list[Array]]


@dataclass(frozen=True)
class _Stage:
    program: _Run
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    on_device: bool
    measured: frozenset[str]
    steps: list[Step]
    segment: Segment | None = None

    @property
    def to_host(self) -> _Run:
        return cast(DeviceProgram, self.program).run_to_host if self.on_device else self.program

    def writing(self, into: Mapping[str, Array]) -> _Run:
        """`to_host`, but for the outputs that have a device array here."""
        by_index = {index: into[name] for index, name in enumerate(self.outputs) if name in into}
        return partial(cast(DeviceProgram, self.program).run_to_host, into=by_index)


class Executable:
    """Runs the partitions of a plan in turn."""

    def __init__(self, plan: ExecutionPlan, dispatcher: Dispatcher, threads: int) -> None:
        graph, self._gpu = plan.graph, dispatcher.gpu
        floats = FloatPartitions(graph, threads)
        self._stages = [
            _float_stage(partition, floats)
            if partition.backend == FLOAT_ENGINE
            else _kernel_stage(partition, graph, dispatcher, threads)
            for partition in plan.partitions
        ]
        floats.open()
        self._inputs, self._outputs, self._positions = graph.inputs, graph.outputs, plan.positions
        self._finished = last_uses([stage.inputs for stage in self._stages], keep=graph.outputs)
        read = {*graph.outputs, *(name for stage in self._stages for name in stage.inputs)}
        known = graph.constants | {KEPT_POSITIONS: ALL_POSITIONS}
        self._constants = {name: value for name, value in known.items() if name in read}

    def without_last_stage(self) -> Executable:
        """One that shares these programs, and leaves that stage's inputs among its results."""
        shorter = copy(self)
        shorter._stages, shorter._finished = self._stages[:-1], self._finished[:-1]
        return shorter

    @property
    def ends_on_device(self) -> bool:
        return self._stages[-1].on_device

    def run(
        self,
        inputs: dict[str, Array],
        *,
        to_host: bool = False,
        into: Mapping[str, Array] | None = None,
        timings: list[Timing] | None = None,
    ) -> dict[str, Array]:
        """The tensors that are left at the end, the graph's outputs among them.

        With `to_host`, the last stage brings its results to the host. If it is on a GPU, it writes those
        that `into` names to their device arrays instead.
        """
        values = self._constants | inputs
        if self._positions:
            mask = values[MASK]
            positions = positions_of(
                self._gpu.to_host(mask) if self._gpu and device_of(mask) != "cpu" else mask
            )
            values[self._positions] = positions[:, positions.shape[1] - values[TOKENS].shape[1] :].copy()
        for stage, finished in zip(self._stages, self._finished, strict=True):
            arrays = [values[name] for name in stage.inputs]
            if self._gpu is not None and not stage.on_device:
                arrays = [self._on_host(*pair, stage) for pair in zip(stage.inputs, arrays, strict=True)]
            program = stage.program
            if to_host and stage is self._stages[-1]:
                program = stage.writing(into) if into and stage.on_device else stage.to_host
            if timings is not None:
                program = partial(_timed, stage, timings)
            results = program(arrays) if stage.segment is None else guarded(program, stage.segment, arrays)
            values.update(zip(stage.outputs, results, strict=True))
            for name in finished:
                del values[name]
        return values

    def refuse_non_finite(self, names: Collection[str]) -> set[str]:
        """Those of the inputs that a kernel will check as it reads them, which saves a pass."""
        refusers = (getattr(stage.program, "refuse_non_finite", None) for stage in self._stages)
        return {name for refuse in refusers if refuse for name in refuse(names)}

    def sole_program(self) -> Callable[[Array], dict[str, Array]] | None:
        """All of `run` as one lean call, for a model of one input, one output and one backend."""
        if not len(self._stages) == len(self._inputs) == len(self._outputs) == 1:
            return None
        (stage,) = self._stages
        if stage.segment is None or [*stage.inputs, *stage.outputs] != self._inputs + self._outputs:
            return None
        program, to_host, segment, (name,) = stage.program, stage.to_host, stage.segment, self._outputs
        gpu = self._gpu

        def row_major(x: Array) -> Array:
            return gpu.copy(x) if gpu and device_of(x) != "cpu" else x.copy()

        def run(x: Array) -> dict[str, Array]:
            (result,) = guarded(to_host if isinstance(x, np.ndarray) else program, segment, [x])
            return {name: result if result.flags.c_contiguous else row_major(result)}

        return run

    def _on_host(self, name: str, array: Array, stage: _Stage) -> Array:
        assert self._gpu is not None
        if device_of(array) == "cpu":
            return array
        return np.zeros(array.shape, array.dtype) if name in stage.measured else self._gpu.to_host(array)


def _kernel_stage(partition: Partition, graph: Graph, dispatcher: Dispatcher, threads: int) -> _Stage:
    calls = tuple(
        Call(
            task.fused.op,
            task.row.id if task.row else None,
            task.reads,
            task.fused.output,
            task.fused.nodes[0].name,
            task.row.limits if task.row else (),
        )
        for task in partition.tasks
        if isinstance(task, KernelTask)
    )
    for call in calls:  # Inference loses the types after an op that onnx does not know.
        if graph.type_of(call.output).dtype is None:
            graph.types[call.output] = TensorType(np.dtype(call.op.out_dtype))
    constants = {name: graph.constants[name] for name in partition.inputs if name in graph.constants}
    segment = Segment(calls, partition.inputs, partition.outputs, constants)
    program = dispatcher.backend(partition.backend).compile(segment, threads)
    on_device = dispatcher.device_of(partition.backend) != "cpu"
    inputs, outputs, steps = partition.inputs, partition.outputs, partition.steps
    return _Stage(program, inputs, outputs, on_device, partition.measured, steps, segment.without_weights())


def _float_stage(partition: Partition, floats: FloatPartitions) -> _Stage:
    tasks = [task for task in partition.tasks if isinstance(task, FloatTask)]
    nodes = list(dict.fromkeys(node for task in tasks for node in (*task.weights, task.node)))
    inputs, program = floats.add(nodes, partition.outputs)
    return _Stage(program, inputs, partition.outputs, False, partition.measured, partition.steps)


def _operations(call: Call, shapes: Mapping[str, Shape]) -> int:
    return 2 * call.op.multiply_adds(*(shapes[name] for name in call.inputs))


def _timed(stage: _Stage, timings: list[Timing], arrays: list[Array]) -> list[Array]:
    start = time.perf_counter()
    results = stage.program(arrays)
    seconds = time.perf_counter() - start
    operations = [0] * len(stage.steps)
    if stage.segment is not None:
        shapes = stage.segment.shapes([array.shape for array in arrays])
        operations = [_operations(call, shapes) for call in stage.segment.calls]
    if profile := getattr(stage.program, "profile", None):
        timings += zip(stage.steps, profile(arrays), operations, strict=True)
    else:  # The stage can only be timed as a whole.
        nodes = tuple(name for step in stage.steps for name in step.nodes)
        ops = "+".join(dict.fromkeys(step.op for step in stage.steps))
        timings.append((replace(stage.steps[0], nodes=nodes, op=ops), seconds, sum(operations)))
    return results
