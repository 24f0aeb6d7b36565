"""Lowers float nodes between kernels to float32 ops, so that a model need not leave its backend."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from quantkit.backends import operators as ops
from quantkit.backends.encoding import FLOAT, NO_CLIP
from quantkit.graph.attributes import along_last_axis, clip_of
from quantkit.graph.model import Node
from quantkit.patterns.activation import float_activation_ending_at
from quantkit.patterns.attention import is_last_axis_softmax, scaled_matmul, softmax_of_peaks
from quantkit.patterns.families import DYNAMIC_QUANTIZE, QUANTIZE, QUANTIZERS, SHAPE_READERS
from quantkit.patterns.group_norm import group_norm_ending_at
from quantkit.patterns.mask import mask_applier, nan_guarded
from quantkit.patterns.movement import read_expand
from quantkit.patterns.norm import norm_ending_at
from quantkit.runtime.lowering import decoding
from quantkit.runtime.lowering.context import Context, Fused
from quantkit.runtime.lowering.selections import moved, selections
from quantkit.runtime.lowering.weighted import quantized_linear

_ARITHMETIC = {
    "Add": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide", "Min": "minimum", "Max": "maximum",
    "Abs": "absolute", "Round": "rint", "Sqrt": "sqrt",
}  # fmt: skip
_REDUCTIONS = {"ReduceMin": "minimum", "ReduceMax": "maximum"}


def lower_float_op(last: Node, context: Context) -> list[Fused] | None:
    """The longest pattern that ends at this node, next to other kernels."""
    if context.graph.type_of(last.outputs[0]).dtype != np.float32:
        return None
    for pattern in _PATTERNS:
        steps = pattern(last, context)
        if steps and any(_joins_kernels(step, context) or _ends_a_detour(step, context) for step in steps):
            return [replace(step, optional=True) for step in steps]
    return None


def _joins_kernels(step: Fused, context: Context) -> bool:
    """Whether it reads what a kernel wrote, or is one of the ops with which a quantized decoder begins."""
    graph, source = context.graph, step.inputs[0]
    if isinstance(step.op, ops.Sinusoid | ops.Take):
        return context.is_weight_only
    if (
        isinstance(step.op, ops.RmsNorm)
        and source in graph.inputs
        and graph.type_of(source).dtype == np.float32
    ):
        return any(node.kind in (QUANTIZE, DYNAMIC_QUANTIZE) for node in graph.nodes)
    return not context.from_kernels.isdisjoint(step.operands)


def _ends_a_detour(step: Fused, context: Context) -> bool:
    """A norm between the float engine and a Q, as after a class token is prepended."""
    readers = context.graph.consumers(step.output)
    return (
        isinstance(step.op, ops.Norm)
        and step.inputs[0] in context.after_quantizers
        and any(node.kind in QUANTIZERS for node in readers)
        and all(node.kind in (*QUANTIZERS, *SHAPE_READERS) for node in readers)
    )


def _norm(last: Node, context: Context) -> list[Fused] | None:
    """Whatever else reads the inner tensors of a decomposed one computes them anew."""
    norm = norm_ending_at(last, context.graph)
    if not (norm and norm.is_exact):
        return None
    features = (context.graph.type_of(norm.source).shape or (None,))[-1]
    if not isinstance(features, int):
        features = norm.gain.size if norm.gain is not None and norm.gain.size > 1 else 0
    gain = np.ones(features, np.float32) if norm.gain is None else norm.gain
    shift = np.zeros(features, np.float32) if norm.shift is None else norm.shift
    if not features or not gain.shape == shift.shape == (features,):
        return None
    op: ops.Norm
    if norm.centered:
        op = ops.LayerNorm(gain=gain, shift=shift, epsilon=norm.epsilon)
    elif norm.shift is None:
        op = ops.RmsNorm(gain=gain, epsilon=norm.epsilon)
    else:
        return None  # The Add is a step of its own.
    return [Fused(op, (norm.source,), last.outputs[0], norm.nodes)]


def _activation(last: Node, context: Context) -> list[Fused] | None:
    """Takes nothing away from an integer op: a lookup, or a conv or fc that can fuse the activation alone."""
    graph, found = context.graph, context.chains.activation_ending_at(last, context.from_kernels)
    if found is None or context.stored_chain(found.chain.nodes[-1]):
        return None
    source = found.chain.source
    producer = graph.producer(source)
    if found.activation.gain.size > 1 and producer and (linear := quantized_linear(producer, context)):
        # Weights have the rank of a conv's result, and an fc's have two axes.
        channel_axis = 1 - (graph.type_of(linear.node.inputs[1]).rank or 2)
        if not linear.residual and found.axis != channel_axis:
            return None
    return [Fused(ops.Gated(gate=found.activation, axis=found.axis), (source,), last.outputs[0], found.nodes)]


def _other_activation(last: Node, context: Context) -> list[Fused] | None:
    found = float_activation_ending_at(last, context.graph)
    if found is None or last not in context.before_quantizers or _reads_nothing(last, context):
        return None
    op, nodes = found
    return [Fused(op, nodes[0].inputs[:1], last.outputs[0], nodes)]


def _group_norm(last: Node, context: Context) -> list[Fused] | None:
    found = group_norm_ending_at(last, context.graph)
    if found is None or last not in context.before_quantizers or _reads_nothing(last, context):
        return None
    return [Fused(found.op, (found.source,), last.outputs[0], found.nodes)]


def _softmax(node: Node, context: Context) -> list[Fused] | None:
    """Over the last axis, with the Add of a mask before it. A bias or an activation's shift is no mask."""
    if not is_last_axis_softmax(node, context.graph):
        return None
    add = mask_applier(node, context.graph) if context.graph.sole_consumer(node.inputs[0]) else None
    steps = context.float_ops.get(add) if add else None
    if add and steps and isinstance(steps[0].op, ops.Arithmetic) and not quantized_linear(add, context):
        scores, mask = sorted(add.inputs, key=lambda name: name not in context.from_kernels)
        return [Fused(ops.Softmax(masked=True), (scores, mask), node.outputs[0], (node, add))]
    return [_alone(ops.Softmax(), node)]


def _unnormalized_softmax(node: Node, context: Context) -> list[Fused] | None:
    """A softmax over the largest probability of each row."""
    softmax = softmax_of_peaks(node.inputs[1], context.graph) if node.kind == "Div" else None
    if not softmax or node.inputs[0] not in softmax.outputs or softmax not in context.float_ops:
        return None
    (step,) = context.float_ops[softmax]
    assert isinstance(step.op, ops.Softmax)
    op = ops.UnnormalizedSoftmax(masked=step.op.masked)
    return [Fused(op, step.inputs, node.outputs[0], (node, *step.nodes))]


def _reduction(node: Node, context: Context) -> list[Fused] | None:
    if node.kind not in _REDUCTIONS or not along_last_axis(node, context.graph):
        return None
    return [_alone(ops.Reduce(function=_REDUCTIONS[node.kind]), node)]


def _arithmetic(node: Node, context: Context) -> list[Fused] | None:
    if node.kind not in _ARITHMETIC or _reads_nothing(node, context):
        return None
    op = ops.Arithmetic(function=_ARITHMETIC[node.kind])
    return [_alone(op, node)] if len(node.inputs) == len(op.in_dtypes) else None


def _negation(node: Node, context: Context) -> list[Fused] | None:
    if node.kind != "Neg" or _reads_nothing(node, context):
        return None
    factor = context.graph.add_constant(f"{node.name}_factor", np.array(-1, np.float32))
    return [Fused(ops.Arithmetic(function="multiply"), (node.inputs[0], factor), node.outputs[0], (node,))]


def _concat(node: Node, context: Context) -> list[Fused] | None:
    """Only if each part has a fixed length. Another may turn out empty, as a decoder's cache is at first."""
    if node.kind != "Concat" or not context.from_kernels.issuperset(node.inputs):
        return None
    axis, shapes = node.get("axis"), (context.graph.type_of(name).shape or () for name in node.inputs)
    lengths = (shape[axis] if -len(shape) <= axis < len(shape) else None for shape in shapes)
    if not all(isinstance(length, int) and length for length in lengths):
        return None
    return [_alone(ops.Concat(parts=(FLOAT,) * len(node.inputs), out=FLOAT, axis=axis), node)]


def _expand(node: Node, context: Context) -> list[Fused] | None:
    """As grouped-query attention repeats its keys and values."""
    if node.kind != "Expand" or node.inputs[0] not in context.from_kernels or _reads_nothing(node, context):
        return None
    return moved(
        node, context, read_expand(node, context.from_shapes, "float32"), node.inputs[:1], node.outputs[0]
    )


def _nan_guard(node: Node, context: Context) -> list[Fused] | None:
    if not (test := nan_guarded(node, context.graph)) or node.inputs[2] not in context.from_kernels:
        return None
    op = ops.Pointwise(element="float32", function="fill_nan")
    return [Fused(op, (node.inputs[2], node.inputs[1]), node.outputs[0], (node, test))]


def _where(node: Node, context: Context) -> list[Fused] | None:
    if node.kind != "Where" or node not in context.before_quantizers or _reads_nothing(node, context):
        return None
    return [_alone(ops.Pointwise(element="float32", function="where"), node)]


def _matmul(last: Node, context: Context) -> list[Fused] | None:
    """Of two activations, with any scale. Float weights suit the float engine, which packs them once."""
    graph = context.graph
    node, alpha = scaled_matmul(last, graph) or (last, 1.0)
    if last.kind == "Div" and math.frexp(alpha)[0] != 0.5:
        return None  # Only by a power of two is dividing the same as multiplying.
    if (
        node.kind != "MatMul"
        or not context.from_kernels.issuperset(node.inputs)
        or _reads_nothing(node, context)
    ):
        return None
    if any((graph.type_of(name).rank or 0) < 2 for name in node.inputs):
        return None
    op = ops.MatMul(x=FLOAT, y=FLOAT, out=FLOAT, alpha=alpha)
    return [Fused(op, node.inputs, last.outputs[0], tuple(dict.fromkeys((node, last))))]


def _clip(node: Node, context: Context) -> list[Fused] | None:
    graph, source, steps = context.graph, node.input(0), []
    if source not in context.from_kernels or not (limits := clip_of(node, graph)):
        return None
    for function, limit, idle in zip(("maximum", "minimum"), limits, NO_CLIP, strict=True):
        if limit != idle:
            bound = graph.add_constant(f"{node.name}_limit", np.array(limit, np.float32))
            result = graph.fresh_name(f"{node.name}_{function}")
            steps.append(Fused(ops.Arithmetic(function=function), (source, bound), result, (node,)))
            source = result
    return [*steps[:-1], replace(steps[-1], output=node.outputs[0])] if steps else None


def _selections(node: Node, context: Context) -> list[Fused] | None:
    return selections(node, context, FLOAT, node.outputs) if node.input(0) in context.from_kernels else None


def _alone(op: ops.Op, node: Node) -> Fused:
    return Fused(op, tuple(node.inputs[: len(op.in_dtypes)]), node.outputs[0], (node,))


def _reads_nothing(node: Node, context: Context) -> bool:
    """Whether an input is known to be empty, which kernels do not take."""
    return any(0 in (context.graph.type_of(name).shape or ()) for name in node.inputs)


_PATTERNS = (
    _norm,
    _group_norm,
    _activation,
    _other_activation,
    _softmax,
    _unnormalized_softmax,
    _reduction,
    _matmul,
    _arithmetic,
    _negation,
    _concat,
    _expand,
    _nan_guard,
    _where,
    _clip,
    _selections,
    decoding.float_embedding,
    decoding.sinusoid,
    decoding.rotary,
    decoding.causal_attention,
)
