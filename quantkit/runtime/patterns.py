"""The groups of ONNX nodes that are one op."""

from __future__ import annotations

import math
from dataclasses import replace

from quantkit.backends import operators as ops
from quantkit.backends.encoding import FLOAT, NO_CLIP, Clip, Encoding
from quantkit.backends.views import Reshape, Transpose
from quantkit.graph.attributes import clip_of, invalid, pooling_window
from quantkit.graph.model import Node
from quantkit.runtime.qdq import QUANTIZE, Unlowerable, read_encoding
from quantkit.runtime.reshapes import RESHAPES, read_reshaping
from quantkit.runtime.tracing import Fused, Trace
from quantkit.runtime.weighted import find_layer, lower_layer

VIEWS = RESHAPES | {"Transpose"}
AVERAGES = {"AveragePool", "GlobalAveragePool", "ReduceMean"}

_ELEMENTS = ("float32", "uint8", "int8")


class Refusal(Exception):
    """`node` is quantized in the file, but must run in float."""

    def __init__(self, node: Node, reason: str) -> None:
        self.node, self.reason = node, reason


def view(node: Node, trace: Trace, element: str, source: str, output: str) -> Fused | None:
    """A reshaping or transposing node, applied to `source` in place of its own input."""
    if element not in _ELEMENTS:
        return None
    if node.kind == "Transpose":
        rank = trace.graph.type_of(node.inputs[0]).rank
        perm = tuple(node.get("perm", range(rank or 0)[::-1]))
        if sorted(perm) != list(range(len(perm))):
            raise invalid(node, f"has {list(perm)} for a permutation")
        return Fused(Transpose(element=element, perm=perm), (source,), output, (node,)) if perm else None
    if (reshaping := read_reshaping(node, trace.graph, trace.producers)) is None:
        return None
    if any(str(trace.graph.type_of(name).dtype) not in _ELEMENTS for name in reshaping.sources):
        return None
    measured = (trace.stored[name].name if name in trace.stored else name for name in reshaping.sources)
    op = Reshape(element=element, rule=reshaping.rule)
    return Fused(op, (source, *measured), output, (node, *reshaping.arithmetic))


def selection(node: Node, trace: Trace, element: str, sources: tuple[str, ...], output: str) -> Fused | None:
    """A node that only picks or moves values, applied to integer tensors that share an encoding."""
    if node.kind in VIEWS:
        return view(node, trace, element, sources[0], output)
    if node.kind == "Concat":
        same = Encoding.of(element, 1.0)
        op = ops.Concat(parts=(same,) * len(sources), out=same, axis=node.get("axis"))
        return Fused(op, sources, output, (node,))
    wants_indices = any(trace.consumers[name] or name in trace.outputs for name in node.outputs[1:] if name)
    if node.kind in ("MaxPool", "GlobalMaxPool") and not wants_indices:
        window = pooling_window(node, trace.graph)
        if window is not None:
            return Fused(ops.MaxPool(element=element, window=window), sources, output, (node,))
    return None


def computation(last: Node, trace: Trace) -> list[Fused] | None:
    """The op whose result `last` gives: a computing node, then any clips, then a Q or nothing.

    A view may follow it. Raises `Refusal` if the nodes are quantized in a way that no op describes.
    """
    out, node, output = FLOAT, last, last.outputs[0]
    clips: list[Node] = []
    clip = NO_CLIP
    if last.kind == QUANTIZE:
        out = read_encoding(last, trace.graph)
        if out.axis is not None:
            return None
    while node.kind == QUANTIZE or clip_of(node, trace.graph):
        if limits := clip_of(node, trace.graph):
            clips.insert(0, node)
            clip = _then(limits, clip)
        if (stored := trace.stored.get(node.inputs[0])) and not out.is_float:
            op = ops.Requantize(x=stored.encoding, out=out, clip=clip)
            return [
                _checked(Fused(op, (stored.name,), output, tuple(clips) or (last,)), [stored.encoding], out)
            ]
        before = trace.private_producer(node.inputs[0])
        if before is None or before.kind == QUANTIZE:
            return None
        node = before
    try:
        steps = _head(node, trace, out, clip, output)
    except Unlowerable as problem:
        layer = find_layer(node, trace)
        raise Refusal(layer.product if layer else node, str(problem)) from None
    return steps and [replace(steps[0], nodes=(*steps[0].nodes, *clips)), *steps[1:]]


def _head(node: Node, trace: Trace, out: Encoding, clip: Clip, output: str) -> list[Fused] | None:
    if layer := find_layer(node, trace):
        return [
            _checked(
                lower_layer(layer, trace, out, clip, output),
                [layer.residual.encoding] if layer.residual else [],
                out,
            )
        ]
    operands = node.inputs[:1] if node.kind in AVERAGES else node.inputs
    if not operands or not all(name in trace.stored for name in operands):
        return None
    encodings = [trace.stored[name].encoding for name in operands]
    inputs = tuple(trace.stored[name].name for name in operands)
    op: ops.Op
    if node.kind == "Add":
        op = ops.Add(x=encodings[0], y=encodings[1], out=out, clip=clip)
    elif node.kind == "Concat" and not out.is_float and out.bounds(clip) == out.bounds():
        op = ops.Concat(parts=tuple(encodings), out=out, axis=node.get("axis"))
    elif node.kind in AVERAGES and (window := pooling_window(node, trace.graph)):
        count_pads = bool(node.get("count_include_pad"))
        op = ops.AvgPool(x=encodings[0], out=out, clip=clip, window=window, count_pads=count_pads)
    else:
        return None
    fused = _checked(Fused(op, inputs, output, (node,)), encodings, out)
    if node.get("keepdims", 1):
        return [fused]
    pooled = trace.graph.fresh_name(f"{output}_pooled")
    drop_axes = Reshape(element=out.dtype, rule=lambda shapes: shapes[0][:2])
    return [replace(fused, output=pooled), Fused(drop_axes, (pooled,), output, (node,))]


def _then(first: Clip, second: Clip) -> Clip:
    low, high = (min(max(limit, second[0]), second[1]) for limit in first)
    return low, high


def _checked(fused: Fused, rescaled: list[Encoding], out: Encoding) -> Fused:
    if any(float(encoding.scale) / float(out.scale) > math.ldexp(1, 100) for encoding in rescaled):
        raise Refusal(fused.nodes[0], "the ratio of its scales overflows float32")
    return fused
