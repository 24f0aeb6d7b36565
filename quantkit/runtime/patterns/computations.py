"""The integer op whose result a node gives: what computes, then any clips, then a Q or nothing."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from quantkit.backends import operators as ops
from quantkit.backends.encoding import FLOAT, INTEGER_RANGES, NO_CLIP, Clip, Encoding
from quantkit.backends.gate import Gate
from quantkit.backends.reference.kernels import evaluate
from quantkit.backends.views import Reshape
from quantkit.graph.attributes import clip_of, pooling_window
from quantkit.graph.chains import Chain
from quantkit.graph.model import Node
from quantkit.graph.movement import read_resize
from quantkit.runtime.patterns.selections import moved
from quantkit.runtime.patterns.weighted import find_layer, lower_layer, multiplies_activations
from quantkit.runtime.qdq import QUANTIZE, Refusal, Unlowerable, read_encoding
from quantkit.runtime.tracing import Fused, Trace

_MAX_CLIPS = 8
_AVERAGES = {"AveragePool", "GlobalAveragePool", "ReduceMean"}


@dataclass(frozen=True)
class _Ending:
    """What happens to a result: it is clipped, stored as `out`, and named `output`."""

    out: Encoding
    clip: Clip
    output: str


def computation(last: Node, trace: Trace) -> list[Fused] | None:
    """Raises `Refusal` if the nodes are quantized in a way that no op describes."""
    out = FLOAT
    if last.kind == QUANTIZE:
        out = read_encoding(last, trace.graph)
        if out.axis is not None:
            return _scaled_by_channel(last, trace, out) if out.varies_only_in_scale_along(1) else None
    steps = _clipped(last, trace, out)
    if steps is None and (node := trace.private_producer(last.inputs[0]) if last.kind == QUANTIZE else last):
        chain = stored_chain(node, trace)
        return [_lookup(chain, trace, out, last.outputs[0])] if chain else None
    return steps


def starts_from_integers(node: Node, trace: Trace) -> bool:
    """Whether the node's float result is expected to come from an integer op. This packs no weights."""
    if find_layer(node, trace, may_add_residual=False) or stored_chain(node, trace):
        return True
    return _weightless(node, trace, _Ending(FLOAT, NO_CLIP, node.outputs[0])) is not None


def stored_chain(last: Node, trace: Trace) -> Chain | None:
    chain = next((chain for chain in trace.chains.ending_at(last) if chain.source in trace.stored), None)
    return chain if chain and trace.may_fuse(chain.nodes) else None


def _clipped(last: Node, trace: Trace, out: Encoding) -> list[Fused] | None:
    node, clip, output = last, NO_CLIP, last.outputs[0]
    clips: list[Node] = []
    while node.kind == QUANTIZE or clip_of(node, trace.graph):
        if len(clips) == _MAX_CLIPS:
            return None
        if limits := clip_of(node, trace.graph):
            clips.insert(0, node)
            clip = _then(limits, clip)
        if (stored := trace.stored.get(node.inputs[0])) and not out.is_float:
            op = ops.Requantize(x=stored.encoding, out=out, clip=clip)
            return [_checked(Fused(op, (stored.name,), output, tuple(clips) or (last,)))]
        before = trace.private_producer(node.inputs[0])
        if before is None or before.kind == QUANTIZE:
            return _rounded_glue(last, trace, out) if node is last else None
        node = before
    ending = _Ending(out, clip, output)
    steps = _layer(node, trace, ending) or _weightless(node, trace, ending)
    if steps is None:
        return _rounded_glue(last, trace, out)
    return [_checked(replace(steps[0], nodes=(*steps[0].nodes, *clips))), *steps[1:]]


def _scaled_by_channel(last: Node, trace: Trace, out: Encoding) -> list[Fused] | None:
    """A conv that stores each channel at a scale of its own, by a change to that channel's multiplier."""
    finest = Encoding.of(out.dtype, out.scale.min(), out.zero_point[0])
    fused = next(iter(_clipped(last, trace, finest) or ()), None)
    if (
        fused is None
        or not isinstance(op := fused.op, ops.Conv)
        or op.residual
        or op.out_channels != out.scale.size
    ):
        return None
    if Encoding.of(out.dtype, out.scale.max(), finest.zero_point).bounds(op.clip) != op.bounds:
        return None
    shrink = finest.scale / out.scale
    if op.gate:
        return [
            replace(
                fused,
                op=replace(op, gate=Gate.of(op.gate.curve, op.gate.gain * shrink, op.gate.shift * shrink)),
            )
        ]
    return [replace(fused, op=replace(op, w=replace(op.w, scale=op.w.scale * shrink)))]


def _layer(last: Node, trace: Trace, ending: _Ending) -> list[Fused] | None:
    """A float residual or a gate that the backend cannot fuse gives the same bytes in a step of its own."""
    gated = _glue_op(last, trace, ops.Gated) if ending.clip == NO_CLIP else None
    if gated:
        source = gated.inputs[0]
        private = source not in trace.outputs and set(trace.consumers[source]) <= set(gated.nodes)
        if (
            source not in trace.producers
            or not private
            or not trace.may_fuse([*gated.nodes, trace.producers[source]])
        ):
            return None
        last = trace.producers[source]
    if (layer := find_layer(last, trace, may_add_residual=not gated)) is None:
        return None
    adds_floats = layer.residual is not None and layer.residual[1].is_float
    if adds_floats and not ending.out.is_float:
        return None
    try:
        fused = lower_layer(layer, trace, ending.out, ending.clip, ending.output)
    except Unlowerable as problem:
        if gated or adds_floats:
            return None
        raise Refusal(layer.product, str(problem)) from None
    if gated:
        assert isinstance(fused.op, ops.Weighted) and isinstance(gated.op, ops.Gated)
        op, gate = fused.op, gated.op.gate
        if op.residual:
            return None
        if gate.gain.size > 1 and (gated.op.axis, gate.gain.size) != (1 - op.weights.ndim, op.out_channels):
            return None
        fused = replace(fused, op=replace(op, gate=gate), nodes=(*fused.nodes, *gated.nodes))
    return None if (gated or adds_floats) and not trace.runs_as_asked(fused.op) else [fused]


def _rounded_glue(last: Node, trace: Trace, out: Encoding) -> list[Fused] | None:
    """A Q that a softmax or a gate does itself. A gate on stored values is left to a table."""
    source = last.input(0)
    if last.kind != QUANTIZE or len(trace.consumers[source]) > 1 or source in trace.outputs:
        return None
    fused = _glue_op(trace.producers.get(source), trace, ops.Softmax, ops.Gated)
    if fused is None or (isinstance(fused.op, ops.Gated) and fused.inputs[0] in trace.stored):
        return None
    assert isinstance(fused.op, ops.Softmax | ops.Gated)
    return [replace(fused, op=replace(fused.op, out=out), output=last.outputs[0])]


def _glue_op(node: Node | None, trace: Trace, *kinds: type[ops.Op]) -> Fused | None:
    steps = trace.glue.get(node, []) if node else []
    return steps[0] if len(steps) == 1 and isinstance(steps[0].op, kinds) else None


def _weightless(node: Node, trace: Trace, ending: _Ending) -> list[Fused] | None:
    if product := _product(node, trace, ending):
        return [product]
    operands = node.inputs if node.kind in ("Add", "Concat") else node.inputs[:1]
    if not operands or not all(name in trace.stored for name in operands):
        return None
    encodings = [trace.stored[name].encoding for name in operands]
    inputs = tuple(trace.stored[name].name for name in operands)
    x, out, clip, output = encodings[0], ending.out, ending.clip, ending.output
    op: ops.Op
    if node.kind == "Add":
        op = ops.Add(x=x, y=encodings[1], out=out, clip=clip)
    elif node.kind == "Concat" and not out.is_float and out.bounds(clip) == out.bounds():
        op = ops.Concat(parts=tuple(encodings), out=out, axis=node.get("axis"))
    elif node.kind in _AVERAGES and (window := pooling_window(node, trace.graph)):
        op = ops.AvgPool(
            x=x, out=out, clip=clip, window=window, count_pads=bool(node.get("count_include_pad"))
        )
    elif node.kind == "Resize":
        resized = moved(
            node, trace, read_resize(node, trace.graph, trace.producers, x, out, clip), inputs, output
        )
        return [replace(resized, optional=out.is_float)] if resized else None
    else:
        return None
    fused = Fused(op, inputs, output, (node,), optional=out.is_float)
    if node.get("keepdims", 1):
        return [fused]
    pooled = trace.graph.fresh_name(f"{output}_pooled")
    drop_axes = Reshape(element=out.dtype, rule=lambda shapes: shapes[0][:2])
    return [replace(fused, output=pooled), Fused(drop_axes, (pooled,), output, (node,))]


def _product(last: Node, trace: Trace, ending: _Ending) -> Fused | None:
    """A Mul or MatMul of two stored tensors, and then perhaps a positive constant factor."""
    nodes, alpha = [last], 1.0
    if last.kind in ("Mul", "Div") and (scaled := trace.with_constant(last)):
        before, factor = trace.private_producer(scaled[0]), scaled[1]
        if (
            before is None
            or before.kind != "MatMul"
            or factor.size > 1
            or factor.ndim > 2
            or not 0 < factor.item() < math.inf
        ):
            return None
        nodes, alpha = [before, last], factor.item() if last.kind == "Mul" else 1 / factor.item()
    node = nodes[0]
    matrices = multiplies_activations(node, trace) and all(
        trace.graph.type_of(name).rank != 1 for name in node.inputs
    )
    if not matrices and not (node.kind == "Mul" and all(name in trace.stored for name in node.inputs)):
        return None
    x, y = (trace.stored[name] for name in node.inputs)
    op = (ops.MatMul if matrices else ops.Mul)(
        x=x.encoding, y=y.encoding, out=ending.out, clip=ending.clip, alpha=alpha
    )
    return Fused(op, (x.name, y.name), ending.output, tuple(nodes), optional=ending.out.is_float)


def _lookup(chain: Chain, trace: Trace, out: Encoding, output: str) -> Fused:
    x = trace.stored[chain.source]
    low, high = INTEGER_RANGES[x.encoding.dtype]
    table = chain(evaluate(ops.Dequantize(encoding=x.encoding), np.arange(low, high + 1)))
    op = ops.Lookup(
        element=x.encoding.dtype, table=table if out.is_float else evaluate(ops.Quantize(encoding=out), table)
    )
    return Fused(op, (x.name,), output, chain.nodes, optional=out.is_float)


def _then(first: Clip, second: Clip) -> Clip:
    low, high = (min(max(limit, second[0]), second[1]) for limit in first)
    return low, high


def _checked(fused: Fused) -> Fused:
    op = fused.op
    assert isinstance(op, ops.Rescaling | ops.Concat)
    match op:
        case ops.Concat(parts=parts):
            steps = [float(part.scale) for part in parts]
        case ops.Product():
            steps = [float(op.x.scale) * float(op.y.scale) * op.alpha]
        case ops.Add(y=second) | ops.Weighted(residual=second) if second:
            steps = [float(op.x.scale), float(second.scale)]
        case _:
            steps = [float(op.x.scale)]
    if max(steps) / float(op.out.scale) > math.ldexp(1, 100):
        raise Refusal(fused.nodes[0], "the ratio of its scales overflows float32")
    return fused
