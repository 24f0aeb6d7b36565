"""From a QDQ graph to tasks: fused ops with their kernels, and the nodes that stay in float.

A forward pass finds the float tensors that are only a reading of an integer one. A backward pass then
makes each tensor that is needed, by the longest pattern that ends there. A DQ that every reader has
absorbed is never needed, and so disappears; a Q always has its effect.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from quantkit.backends import operators as ops
from quantkit.backends.encoding import INTEGER_RANGES
from quantkit.backends.views import View
from quantkit.capabilities.rows import KernelRow
from quantkit.graph.model import Graph, Node
from quantkit.runtime import patterns
from quantkit.runtime.dispatch import Dispatcher
from quantkit.runtime.fallback import Fallback
from quantkit.runtime.qdq import DEQUANTIZE, QUANTIZE, Unlowerable, read_encoding
from quantkit.runtime.qlinear import QLINEAR, lower_qlinear
from quantkit.runtime.refusals import describe_inputs, float_fallback
from quantkit.runtime.tracing import Fused, Stored, Trace
from quantkit.runtime.weighted import PRODUCTS


@dataclass(frozen=True, eq=False)
class KernelTask:
    """`row` is None for a view."""

    fused: Fused
    row: KernelRow | None
    fallback: Fallback | None = None

    @property
    def reads(self) -> tuple[str, ...]:
        return self.fused.inputs

    @property
    def writes(self) -> tuple[str, ...]:
        return (self.fused.output,)


@dataclass(frozen=True, eq=False)
class FloatTask:
    """`weights` are the DQ nodes of constants that the node reads, which the float engine folds."""

    node: Node
    weights: tuple[Node, ...]
    dtype: str
    reason: str
    fallback: Fallback | None = None

    @property
    def reads(self) -> tuple[str, ...]:
        folded = {weight.outputs[0] for weight in self.weights}
        return tuple(name for name in self.node.reads if name not in folded)

    @property
    def writes(self) -> tuple[str, ...]:
        return tuple(filter(None, self.node.outputs))


Task = KernelTask | FloatTask


def lower(graph: Graph, dispatcher: Dispatcher) -> list[Task]:
    """The tasks that compute the graph's outputs, in a valid order."""
    return _Lowering(graph, dispatcher).tasks()


class _Lowering:
    def __init__(self, graph: Graph, dispatcher: Dispatcher) -> None:
        self.graph, self.dispatcher, self.trace = graph, dispatcher, Trace(graph)
        self.selections: dict[Node, KernelTask] = {}
        """For a node that only selects values, the task that does the same to the integers."""
        self.aliases: dict[str, str] = {}
        self.near_kernels: set[str] = set()
        """Float tensors that a kernel is likely to write, and that a view should not send elsewhere."""
        self.refused: dict[Node, Fallback] = {}
        self.needed = set(graph.outputs)
        self.needed_in_float: set[str] = set()
        self.backwards: list[Task] = []

    def tasks(self) -> list[Task]:
        for node in self.graph.nodes:
            self._follow_integers(node)
        for node in reversed(self.graph.nodes):
            if not self.needed.isdisjoint(node.outputs):
                self._emit(self._make(node))
            if (task := self.selections.get(node)) and task.fused.output in self.needed:
                self._emit([task])
        return self.backwards[::-1]

    def _emit(self, tasks: list[Task]) -> None:
        for task in reversed(tasks):
            self.backwards.append(task)
            self.needed.update(task.reads)
            if isinstance(task, FloatTask):
                self.needed_in_float.update(task.reads)

    def _follow_integers(self, node: Node) -> None:
        trace, output = self.trace, node.outputs[0]
        if node.kind in (QUANTIZE, DEQUANTIZE):
            self._follow_conversion(node)
        elif node.name not in trace.kept_in_float:
            parts = [
                trace.stored.get(name) for name in (node.inputs if node.kind == "Concat" else node.inputs[:1])
            ]
            stored = [part for part in parts if part and part.name not in self.graph.constants]
            if (
                stored
                and len(stored) == len(parts)
                and all(s.encoding.same_as(stored[0].encoding) for s in stored)
            ):
                sources, integers = tuple(s.name for s in stored), self.graph.fresh_name(f"{output}_stored")
                fused = patterns.selection(node, trace, stored[0].encoding.dtype, sources, integers)
                if fused and (task := self._dispatch(fused)):
                    self.selections[node] = task
                    trace.stored[output] = replace(stored[0], name=integers)
            computes = node.kind in PRODUCTS | patterns.AVERAGES | patterns.VIEWS | {"Add", "Relu", "Clip"}
            if computes and (stored or not self.near_kernels.isdisjoint(node.inputs[:2])):
                self.near_kernels.add(output)

    def _follow_conversion(self, node: Node) -> None:
        source, output = node.inputs[0], node.outputs[0]
        try:
            encoding = read_encoding(node, self.graph)
        except Unlowerable as problem:
            self.trace.unstored[output] = str(problem)
            return
        if node.kind == DEQUANTIZE and encoding.axis is None:
            self.trace.stored[output] = Stored(self.aliases.get(source, source), encoding, node)
        elif (stored := self.trace.stored.get(source)) and stored.encoding.same_as(encoding):
            self.aliases[output] = stored.name  # Rounding what is already rounded changes nothing.

    def _make(self, node: Node) -> list[Task]:
        """The tasks that give the node's own outputs."""
        if node.name not in self.trace.kept_in_float or node.kind in (QUANTIZE, DEQUANTIZE):
            for attempt in (self._fuse, self._convert, self._apply_to_integers):
                try:
                    found = attempt(node) or []
                except patterns.Refusal as refusal:
                    self._refuse(refusal.node, refusal.reason)
                except Unlowerable as problem:
                    self._refuse(node, str(problem))
                else:
                    tasks = [self._dispatch(fused) for fused in found]
                    if tasks and all(tasks):
                        return list(filter(None, tasks))
        return [self._leave_in_float(node)]

    def _fuse(self, node: Node) -> list[Fused] | None:
        if node.kind in QLINEAR:
            return [lower_qlinear(node, self.graph)]
        return None if node.outputs[0] in self.trace.stored else patterns.computation(node, self.trace)

    def _convert(self, node: Node) -> list[Fused] | None:
        output = node.outputs[0]
        if stored := self.trace.stored.get(output):
            return [Fused(ops.Dequantize(encoding=stored.encoding), (stored.name,), output, (stored.reader,))]
        if node.kind not in (QUANTIZE, DEQUANTIZE):
            return None
        kind = ops.Quantize if node.kind == QUANTIZE else ops.Dequantize
        return [Fused(kind(encoding=read_encoding(node, self.graph)), (node.inputs[0],), output, (node,))]

    def _apply_to_integers(self, node: Node) -> list[Fused] | None:
        """A selecting node that the file itself applies to integers, or a float view beside a kernel."""
        element, output = str(self.graph.type_of(node.input(0)).dtype), node.outputs[0]
        beside_kernel = output in self.near_kernels or not (
            output in self.needed_in_float or output in self.trace.outputs
        )
        if element in INTEGER_RANGES or (node.kind in patterns.VIEWS and beside_kernel):
            sources = tuple(node.inputs if node.kind == "Concat" else node.inputs[:1])
            if fused := patterns.selection(node, self.trace, element, sources, output):
                return [fused]
        return None

    def _dispatch(self, fused: Fused) -> KernelTask | None:
        if isinstance(fused.op, View):
            return KernelTask(fused, None)
        choice, node = self.dispatcher.choose(fused.op), fused.nodes[0]
        if choice.objection is None:
            return KernelTask(fused, choice.row)
        fallback = self.dispatcher.fallback(fused.op, choice, node.name, describe_inputs(node, self.trace))
        if choice.row is None:
            self.refused[node] = fallback
            return None
        return KernelTask(fused, choice.row, fallback)

    def _refuse(self, node: Node, reason: str) -> None:
        if fallback := float_fallback(node, self.trace, self.dispatcher, reason):
            self.refused[node] = fallback

    def _leave_in_float(self, node: Node) -> FloatTask:
        makers = (self.trace.producers.get(name) for name in dict.fromkeys(node.reads))
        weights = tuple(maker for maker in makers if maker and self.trace.is_weight(maker))
        dtype = str(self.graph.type_of(next(filter(None, node.outputs))).dtype or "unknown")
        if (reason := self.trace.kept_in_float.get(node.name)) is not None:
            return FloatTask(node, weights, dtype, reason)
        fallback = self.refused.get(node) or float_fallback(node, self.trace, self.dispatcher)
        return FloatTask(
            node, weights, dtype, fallback.reason if fallback else "it is float in the file", fallback
        )
