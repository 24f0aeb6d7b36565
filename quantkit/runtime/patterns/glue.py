"""Float nodes between kernels, as float32 ops, so that a model need not leave its backend for them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from quantkit.backends import operators as ops
from quantkit.backends.encoding import FLOAT
from quantkit.backends.gate import Gate
from quantkit.graph.attributes import along_last_axis, clip_of
from quantkit.graph.model import Node
from quantkit.runtime.patterns.norms import layer_norm
from quantkit.runtime.patterns.selections import selection
from quantkit.runtime.patterns.weighted import find_layer
from quantkit.runtime.tracing import Fused, Trace

_ARITHMETIC = {
    "Add": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide", "Min": "minimum", "Max": "maximum",
    "Abs": "absolute", "Round": "rint", "Sqrt": "sqrt",
}  # fmt: skip
_REDUCTIONS = {"ReduceMin": "minimum", "ReduceMax": "maximum"}


def glue(last: Node, trace: Trace) -> list[Fused] | None:
    """The longest pattern that ends at this node and reads what a kernel wrote."""
    if last.name in trace.excluded or trace.graph.type_of(last.outputs[0]).dtype != np.float32:
        return None
    for pattern in (layer_norm, _gate, _softmax, _single_op, _clip, _selections):
        found = pattern(last, trace)
        steps = [found] if isinstance(found, Fused) else found
        if steps and not trace.from_kernels.isdisjoint(steps[0].inputs[: len(steps[0].op.in_dtypes)]):
            return [replace(step, optional=True) for step in steps]
    return None


def _gate(last: Node, trace: Trace) -> Fused | None:
    """A hard-swish or GELU, and then perhaps a Mul and an Add by one constant for each channel."""
    node: Node | None = last
    affine: dict[str, NDArray[np.float32]] = {"Add": np.zeros((), np.float32), "Mul": np.ones((), np.float32)}
    after: list[Node] = []
    for kind in affine:
        if node and node.kind == kind and (found := trace.with_constant(node)) and found[1].size > 1:
            affine[kind], after = found[1], [node, *after]
            alone = len(trace.consumers[found[0]]) == 1 and found[0] not in trace.outputs
            node = trace.producers.get(found[0]) if alone else None
    chains = reversed(list(trace.chains.ending_at(node))) if node else ()
    chain = next((c for c in chains if c.source in trace.from_kernels and c.gate), None)
    if chain is None or chain.gate is None:
        return None
    axes = {axis - x.ndim: size for x in affine.values() for axis, size in enumerate(x.shape) if size != 1}
    shape = trace.graph.type_of(chain.source).shape or (None,)
    if len(axes) > 1 or (after and any(x.ndim > len(shape) for x in affine.values())):
        return None
    if any(shape[axis] == 1 for axis in axes):
        return None
    gain, shift = affine["Mul"].reshape(-1), affine["Add"].reshape(-1)
    gate = Gate.of(chain.gate.curve, chain.gate.gain * gain, chain.gate.shift * gain + shift)
    op = ops.Gated(gate=gate, axis=min(axes, default=-1))
    return Fused(op, (chain.source,), last.outputs[0], (*chain.nodes, *after))


def _softmax(node: Node, trace: Trace) -> Fused | None:
    if node.kind != "Softmax":
        return None
    scores, rank = node.inputs[0], trace.graph.type_of(node.inputs[0]).rank
    if node.get("axis", -1 if trace.graph.opset >= 13 else 1) not in (-1, rank and rank - 1):
        return None
    add = trace.maker(scores, "Add")
    private = len(trace.consumers[scores]) == 1 and scores not in trace.outputs
    if add and add in trace.glue and private and not find_layer(add, trace):  # A bias is no mask.
        operands = sorted(add.inputs, key=lambda name: name not in trace.from_kernels)
        return Fused(ops.Softmax(masked=True), tuple(operands), node.outputs[0], (node, add))
    return Fused(ops.Softmax(), (scores,), node.outputs[0], (node,))


def _single_op(node: Node, trace: Trace) -> Fused | None:
    graph = trace.graph
    kinds = [graph.type_of(name) for name in node.inputs]
    op: ops.Op
    if node.kind in _REDUCTIONS and along_last_axis(node, graph):
        return Fused(ops.Reduce(function=_REDUCTIONS[node.kind]), (node.inputs[0],), node.outputs[0], (node,))
    if node.kind in _ARITHMETIC:
        op = ops.Arithmetic(function=_ARITHMETIC[node.kind])
    elif node.kind == "MatMul" and all((kind.rank or 0) > 1 for kind in kinds) and _attends(node, trace):
        op = ops.MatMul(x=FLOAT, y=FLOAT, out=FLOAT)
    else:
        return None
    fits = len(kinds) == len(op.in_dtypes) and not any(0 in (kind.shape or ()) for kind in kinds)
    return Fused(op, tuple(node.inputs), node.outputs[0], (node,)) if fits else None


def _attends(node: Node, trace: Trace) -> bool:
    """The float engine is better at products with float weights, which it packs once."""
    return trace.from_kernels.issuperset(node.inputs)


def _clip(node: Node, trace: Trace) -> list[Fused] | None:
    if node.input(0) not in trace.from_kernels or not (limits := clip_of(node, trace.graph)):
        return None
    graph, source, steps = trace.graph, node.inputs[0], []
    for function, limit in zip(("maximum", "minimum"), limits, strict=True):
        if np.isfinite(limit):
            bound = graph.add_constant(f"{node.name}_limit", np.array(limit, np.float32))
            steps.append(
                Fused(ops.Arithmetic(function=function), (source, bound), graph.fresh_name(source), (node,))
            )
            source = steps[-1].output
    return steps and [*steps[:-1], replace(steps[-1], output=node.outputs[0])]


def _selections(node: Node, trace: Trace) -> list[Fused] | None:
    if node.input(0) not in trace.from_kernels:
        return None
    parts = [
        selection(node, trace, FLOAT, (node.inputs[0],), *pair[::-1]) for pair in enumerate(node.outputs)
    ]
    return [step for part in parts for step in part or ()] if all(parts) else None
