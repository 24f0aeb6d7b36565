"""From a QDQ graph to tasks: fused ops with their kernels, and the nodes that stay in float.

A forward pass finds the float tensors that are only a reading of an integer one, and the float nodes
that follow a kernel. A backward pass then makes each tensor that is needed, by the longest pattern that ends
there. A DQ that every reader has absorbed is never needed, and so disappears; a Q always has its effect.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from quantkit.backends import operators as ops
from quantkit.backends.encoding import FLOAT, INTEGER_RANGES, Encoding
from quantkit.backends.planning.views import View
from quantkit.graph.metadata import excluded_nodes, float_reasons
from quantkit.graph.model import Graph, Node
from quantkit.patterns.blocks import weights_reader
from quantkit.patterns.families import ALIASES, DEQUANTIZE, DYNAMIC_QUANTIZE, QLINEAR, QUANTIZE, SHAPE_READERS
from quantkit.patterns.qdq import Unlowerable, dequantized_weights, read_encoding, stored_dtype
from quantkit.patterns.single_node import SingleNode, real_operands
from quantkit.patterns.unweighted import operands
from quantkit.runtime.dispatch import Dispatcher
from quantkit.runtime.fallback import Fallback
from quantkit.runtime.lowering.attention import fuse_attention
from quantkit.runtime.lowering.computations import computation, starts_from_integers
from quantkit.runtime.lowering.context import Context, Fused, Stored
from quantkit.runtime.lowering.decoding import is_block_layer, lower_block_layer
from quantkit.runtime.lowering.dynamic import (
    dynamic_attention,
    dynamic_quantize,
    integer_linear_ending_at,
    lower_integer_linear,
)
from quantkit.runtime.lowering.float_ops import lower_float_op
from quantkit.runtime.lowering.masks import lower_masks
from quantkit.runtime.lowering.qlinear import lower_qlinear
from quantkit.runtime.lowering.refusals import describe_inputs, detour_fallback, float_fallback, is_quantized
from quantkit.runtime.lowering.selections import selection, selections
from quantkit.runtime.lowering.tasks import FloatTask, KernelTask, Task, between
from quantkit.runtime.lowering.weighted import lower_embedding


def lower(graph: Graph, dispatcher: Dispatcher) -> list[Task]:
    """The tasks that compute the graph's outputs, in a valid order."""
    for node in graph:
        node.excluded = ""  # A model in memory runs as its file would.
    return _Lowering(graph, dispatcher).tasks()


class _Lowering:
    def __init__(self, graph: Graph, dispatcher: Dispatcher) -> None:
        self.graph, self.dispatcher = graph, dispatcher
        self.context = Context(graph, lambda op: dispatcher.choose(op).objection is None)
        # The metadata says why a node is float, and so whether that is a fallback. It never says how it runs.
        self.reasons, self.excluded = float_reasons(graph), excluded_nodes(graph)
        self.is_dynamic = any(node.kind == "MatMulInteger" for node in graph)
        self.selections: defaultdict[Node, list[KernelTask]] = defaultdict(list)
        """For a node that only selects values, the tasks that do the same to the integers."""
        self.aliases: dict[str, str] = {}
        self.refused: dict[Node, Fallback] = {}
        self.needed = set(graph.outputs)
        self.needed_in_float: set[str] = set()
        self.backwards: list[Task] = []

    def tasks(self) -> list[Task]:
        for node in self.graph.nodes:
            self._follow(node)
        for node in reversed(self.graph.nodes):
            if not self.needed.isdisjoint(node.outputs):
                self._emit(self._make(node))
            self._emit(self.selections.get(node, ()))
        tasks = lower_masks(self.backwards[::-1], self.context, self.dispatcher)
        tasks = fuse_attention(tasks, self.graph.outputs, self.dispatcher)
        # On a GPU, the copies round a detour are its fallback.
        on_cpu = self.dispatcher.device_of(self.dispatcher.home) == "cpu"
        return self._with_detours(tasks) if self.dispatcher.is_named and on_cpu else tasks

    def _emit(self, tasks: Sequence[Task]) -> None:
        for task in reversed(tasks):
            if not self.needed.isdisjoint(task.writes):
                self.backwards.append(task)
                self.needed.update(task.reads)
                if isinstance(task, FloatTask):
                    self.needed_in_float.update(task.reads)

    def _follow(self, node: Node) -> None:
        context = self.context
        if node.kind in (QUANTIZE, DEQUANTIZE):
            self._follow_conversion(node)
            return
        if not node.outputs[0]:
            return
        self._follow_selection(node)
        if node.outputs[0] in context.stored or self._reads_integers(node) or self._is_kept_fc(node):
            context.from_kernels.update(node.outputs)
        if (steps := lower_float_op(node, context)) and self._dispatch(steps):
            context.float_ops[node] = steps
            context.from_kernels.update(node.outputs)

    def _reads_integers(self, node: Node) -> bool:
        try:
            return (
                node.kind == DYNAMIC_QUANTIZE
                or is_block_layer(node, self.context)
                or bool(integer_linear_ending_at(node, self.context) or lower_embedding(node, self.context))
                or starts_from_integers(node, self.context)
            )
        except Unlowerable:
            return False

    def _is_kept_fc(self, node: Node) -> bool:
        """A float fc after a kernel, in dynamic mode. The ops after it stay on the kernels that they had."""
        return (
            self.is_dynamic
            and node.kind in ("Gemm", "MatMul")
            and node.inputs[0] in self.context.from_kernels
            and node.inputs[1] in self.graph.constants
        )

    def _follow_conversion(self, node: Node) -> None:
        source, output = node.inputs[0], node.outputs[0]
        try:
            encoding = read_encoding(node, self.graph)
        except Unlowerable as problem:
            self.context.unstored[output] = str(problem)
            return
        if node.kind == DEQUANTIZE and source not in self.graph.constants:
            self.context.from_kernels.add(output)
        if node.kind == DEQUANTIZE and encoding.axis is None:
            self.context.stored[output] = Stored(self.aliases.get(source, source), encoding, node)
        elif (stored := self.context.stored.get(source)) and stored.encoding.same_as(encoding):
            self.aliases[output] = stored.name  # A Q that undoes a DQ changes nothing.

    def _follow_selection(self, node: Node) -> None:
        stored = self.context.all_stored(operands(node))
        if not stored or any(x.name in self.graph.constants for x in stored):
            return
        encoding, sources = stored[0].encoding, tuple(x.name for x in stored)
        if not all(x.encoding.same_as(encoding) for x in stored):
            return
        for part, output in enumerate(node.outputs):
            integers = self.graph.fresh_name(f"{output}_stored")
            if tasks := self._dispatch(selection(node, self.context, encoding, sources, integers, part)):
                self.selections[node] += tasks
                self.context.stored[output] = replace(stored[0], name=integers)

    def _make(self, node: Node) -> Sequence[Task]:
        """The tasks that give the node's own outputs."""
        attempts = (
            self._fuse,
            self._run_as_it_is,
            self._convert,
            self._apply_to_integers,
            self._apply_in_float,
        )
        for attempt in attempts:
            try:
                if tasks := self._dispatch(attempt(node)):
                    return tasks
            except Unlowerable as problem:
                self._refuse(problem.node or node, str(problem))
        return [self._leave_in_float(node)]

    def _fuse(self, node: Node) -> list[Fused] | None:
        if node.kind in QLINEAR:
            return [lower_qlinear(node, self.graph)]
        if node.kind == DYNAMIC_QUANTIZE:
            return dynamic_quantize(node, self.context)
        if is_block_layer(node, self.context):
            return lower_block_layer(node, self.graph)
        if nodes := integer_linear_ending_at(node, self.context):
            try:
                return lower_integer_linear(nodes, self.context)
            except Unlowerable as problem:
                raise Unlowerable(str(problem), nodes[0]) from None
        if fused := lower_embedding(node, self.context) or dynamic_attention(node, self.context):
            return [fused]
        return None if node.outputs[0] in self.context.stored else computation(node, self.context)

    def _run_as_it_is(self, last: Node) -> list[Fused] | None:
        """A node between DQs and this Q, for which a target has a row."""
        node = self.graph.producer(last.inputs[0]) if last.kind == QUANTIZE else None
        if not (node and (row := self.dispatcher.node_rows.get(node.kind))):
            return None
        sources = {name: self.graph.producer(name, DEQUANTIZE) for name in real_operands(node)}
        if not all(sources.values()):
            return None
        reads = (source.inputs[0] if (source := sources.get(name)) else name for name in node.reads)
        op = SingleNode(name=row.op, dtype=stored_dtype(last, self.graph))
        return [Fused(op, tuple(reads), last.outputs[0], (node,))]

    def _convert(self, node: Node) -> list[Fused] | None:
        """A plain Q or DQ, or the reading of integers that a selection has already made."""
        stored, wanted = self.context.stored, [name for name in node.outputs if name in self.needed]
        if all(name in stored for name in wanted):
            readings = ((name, stored[name]) for name in wanted)
            return [
                Fused(ops.Dequantize(encoding=x.encoding), (x.name,), name, (x.reader,))
                for name, x in readings
            ]
        if node.kind not in (QUANTIZE, DEQUANTIZE):
            return None
        conversion = ops.Quantize if node.kind == QUANTIZE else ops.Dequantize
        op = conversion(encoding=read_encoding(node, self.graph))
        return [Fused(op, (node.inputs[0],), node.outputs[0], (node,))]

    def _apply_to_integers(self, node: Node) -> list[Fused] | None:
        """A selecting node that the file itself applies to integers."""
        element = str(self.graph.type_of(node.input(0)).dtype)
        if element not in INTEGER_RANGES:
            return None
        return selections(node, self.context, Encoding.of(element, 1.0), self.needed)

    def _apply_in_float(self, node: Node) -> list[Fused] | None:
        """A float op after a kernel, or a view that only kernels read."""
        output = node.outputs[0]
        if node in self.context.float_ops:
            return None if node in self.refused else self.context.float_ops[node]
        wanted_in_float = output in self.needed_in_float or self.graph.value(output).is_output
        if node.kind not in ALIASES or wanted_in_float:
            return None
        is_float = self.graph.type_of(output).dtype == np.float32
        return selection(node, self.context, FLOAT, (node.inputs[0],), output) if is_float else None

    def _dispatch(self, steps: list[Fused] | None) -> list[KernelTask]:
        """A task for each step, or none at all."""
        tasks = []
        for fused in steps or ():
            if isinstance(fused.op, View):
                tasks.append(KernelTask(fused, None))
                continue
            choice, node, fallback = self.dispatcher.choose(fused.op), fused.nodes[0], None
            if choice.objection and self._must_run_as_asked(fused):
                inputs = describe_inputs(node, self.context)
                fallback = self.dispatcher.fallback(fused.op, choice, node.name, inputs)
            if choice.row is None:
                if fallback:
                    self.refused[node] = fallback
                return []
            tasks.append(KernelTask(fused, choice.row, fallback))
        return tasks

    def _must_run_as_asked(self, fused: Fused) -> bool:
        """A float op may run elsewhere under `auto`, or if one of its nodes is excluded."""
        if not fused.optional or is_quantized(fused.nodes[0], self.context):
            return True
        return self.dispatcher.is_named and self.excluded.isdisjoint(node.name for node in fused.nodes)

    def _refuse(self, node: Node, reason: str) -> None:
        if fallback := float_fallback(node, self.context, self.dispatcher, reason):
            self.refused[node] = fallback

    def _leave_in_float(self, node: Node) -> FloatTask:
        if node.kind in SHAPE_READERS and (stored := self.context.stored.get(node.inputs[0])):
            # The integers have the same shape, and exist anyway.
            kind = replace(self.graph.type_of(node.inputs[0]), dtype=np.dtype(stored.encoding.dtype))
            self.graph.types.setdefault(stored.name, kind)
            node = replace(node, inputs=(stored.name,))
        found = (dequantized_weights(name, self.graph) for name in dict.fromkeys(node.reads))
        weights = tuple(filter(None, found))
        dtype = str(self.graph.type_of(next(filter(None, node.outputs))).dtype or "unknown")
        reason, fallback = self.reasons.get(node.name), self.refused.get(node)
        if reason is None:
            fallback = fallback or float_fallback(node, self.context, self.dispatcher)
        elif node.name in self.excluded or not self.dispatcher.is_named:
            fallback = None
        if weights_reader(node, self.graph):
            reason = reason or "the model quantizes its weights, and has it compute in float"
        reason = fallback.reason if fallback else reason or "the model does not quantize it"
        return FloatTask(node, weights, dtype, reason, fallback)

    def _with_detours(self, tasks: list[Task]) -> list[Task]:
        """Marks each float node for which a run leaves the kernels and comes back, unless it is excluded."""
        on_the_way = between(tasks, {task for task in tasks if isinstance(task, KernelTask) and task.row})

        def marked(task: FloatTask) -> FloatTask:
            if task.fallback or task.node.name in self.excluded or on_the_way.isdisjoint(task.writes):
                return task
            fallback = detour_fallback(task, self.context, self.dispatcher)
            return replace(task, reason=fallback.reason, fallback=fallback) if fallback else task

        return [marked(task) if isinstance(task, FloatTask) else task for task in tasks]
