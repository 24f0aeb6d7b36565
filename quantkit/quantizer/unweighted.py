"""The integer op for a single node that has no weights."""

from __future__ import annotations

import numpy as np

from quantkit.backends import operators as ops
from quantkit.backends.encoding import Encoding
from quantkit.backends.operators.resizing import COORDINATES
from quantkit.graph.attributes import clip_of, integers, pooling_window
from quantkit.graph.model import Graph, Node

_NORMALISING = ("Softmax", "LogSoftmax", "LayerNormalization", "RMSNormalization")


def unweighted_op(node: Node, graph: Graph, x: Encoding) -> ops.Op | str:
    """With `x` for every encoding; or the reason why there is none."""
    match node.kind:
        case "Add":
            return ops.Add(x=x, y=x, out=x)
        case "Mul":
            return ops.Mul(x=x, y=x, out=x)
        case "Concat":
            return ops.Concat(parts=(x,) * len(node.inputs), out=x, axis=node.get("axis"))
        case "Slice" | "Split":
            return ops.Slice(element=x.dtype, rule=lambda shapes: ())
        case "Pad":
            return _pad(node, graph, x)
        case "Resize":
            return _resize(node, graph, x)
        case kind if kind in _NORMALISING:
            return f"a {kind} needs its input unrounded"
    if clip := clip_of(node, graph):
        return ops.Requantize(x=x, out=x, clip=clip)
    if not (window := pooling_window(node, graph)):
        return f"quantkit has no integer form of this {node.kind}"
    if any(node.outputs[1:]):
        return "it also returns indices"
    if node.kind.endswith("MaxPool"):
        return ops.MaxPool(element=x.dtype, window=window)
    return ops.AvgPool(x=x, out=x, window=window, count_pads=bool(node.get("count_include_pad", 0)))


def _pad(node: Node, graph: Graph, x: Encoding) -> ops.Pad | str:
    amounts, mode = integers(node, graph, "pads", 1), node.get("mode", "constant")
    if amounts is None or min(amounts, default=0) < 0 or integers(node, graph, "axes", 3) is None:
        return "its padding is computed, or negative"
    if mode == "constant" and node.input(2) and graph.constants.get(node.inputs[2], np.ones(())).any():
        return "it pads with another value than zero, which its input's range may lack"
    return ops.Pad(element=x.dtype, pads=(), mode=mode) if mode in ops.PAD_MODES else f"its mode is {mode}"


def _resize(node: Node, graph: Graph, x: Encoding) -> ops.Resize | str:
    mode, rank = node.get("mode", "nearest"), graph.type_of(node.inputs[0]).rank
    coordinates = node.get("coordinate_transformation_mode", "half_pixel")
    if mode not in ("nearest", "linear") or coordinates not in COORDINATES or node.get("antialias"):
        return "quantkit resizes by nearest and linear sampling, without cropping or antialiasing"
    before, after = (graph.type_of(name).shape or () for name in (node.inputs[0], node.outputs[0]))
    pairs = zip(before[:2], after[:2], strict=False)
    if not rank or rank < 3 or any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs):
        return "it resizes more than spatial axes"
    if not node.input(3) and node.input(2) not in graph.constants:
        return "its scales are computed"
    return ops.Resize(x=x, out=x, rank=rank - 2, mode=mode)
