"""Spells a window's padding in ways that ONNX Runtime neither refuses nor misplaces."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from quantkit.backends.window import Window
from quantkit.graph.attributes import window_of
from quantkit.graph.model import Graph, Node
from quantkit.graph.tensors import Dim
from quantkit.graph.workarounds.unsupported import own_copy

_POOLS = ("MaxPool", "AveragePool", "LpPool")


def spell_out_dilated_padding(graph: Graph) -> None:
    """SAME padding becomes explicit, in copies of the nodes: another graph may share them."""
    for node in filter(_affected, graph):
        _make_explicit(own_copy(node, graph), graph)


def drop_idle_ceil_modes(graph: Graph) -> None:
    """A window that would start past the input is never computed, but before opset 22 onnx counts it.

    ONNX Runtime may then refuse the nodes after it. Along such an axis, the pool rounds down instead.
    """
    for node in graph:
        if node.kind not in _POOLS or not node.get("ceil_mode") or not (window := window_of(node)).ceil_mode:
            continue
        shape = graph.type_of(node.inputs[0]).shape or ()
        sizes = shape[2:] if len(shape) == window.rank + 2 else (None,) * window.rank
        idle = [_is_idle(window, axis, size) for axis, size in enumerate(sizes)]
        if all(idle):
            own_copy(node, graph).set(ceil_mode=None)
        elif any(map(partial(_starts_past, window), range(window.rank), sizes)) and len(node.outputs) == 1:
            _separate(own_copy(node, graph), window, idle, graph)


def _is_idle(window: Window, axis: int, size: Dim) -> bool:
    """Whether rounding up adds no window along this axis."""
    stride, (before, after) = window.strides[axis], window.pads[axis]
    reach = (window.kernel[axis] - 1) * window.dilations[axis]
    fits = isinstance(size, int) and (before + size + after - reach - 1) % stride == 0
    return stride == 1 or reach <= after or fits or _starts_past(window, axis, size)


def _starts_past(window: Window, axis: int, size: Dim) -> bool:
    """Whether the window that rounding up adds would start past the input."""
    if not isinstance(size, int):
        return False
    stride, (before, after) = window.strides[axis], window.pads[axis]
    room = before + size + after - (window.kernel[axis] - 1) * window.dilations[axis] - 1
    return room % stride > 0 and room - room % stride + stride >= before + size


def _separate(node: Node, window: Window, idle: list[bool], graph: Graph) -> None:
    """Pools are separable: this one keeps the axes that round up, and a new one takes the rest first."""
    name = graph.fresh_name(f"{node.name}.floor")
    graph.insert_before(node, first := replace(node.copy(), name=name, outputs=(name,), absorbed=()))
    graph.set_input(node, 0, name)
    first.set(ceil_mode=None)
    for pool, taken in ((first, np.array(idle)), (node, ~np.array(idle))):
        kernel, strides, dilations = np.where(taken, [window.kernel, window.strides, window.dilations], 1)
        pads = (np.transpose(window.pads) * taken).ravel()
        pool.set(auto_pad=None, kernel_shape=kernel.tolist(), strides=strides.tolist(), pads=pads.tolist())
        pool.set(dilations=dilations.tolist() if dilations.max() > 1 else None)


def _affected(node: Node) -> bool:
    return (
        node.kind in ("Conv", "MaxPool", "AveragePool")
        and node.get("auto_pad", "").startswith("SAME")
        and max(node.get("dilations", ()), default=1) > 1
    )


def _make_explicit(node: Node, graph: Graph) -> None:
    weight_shape = graph.type_of(node.inputs[1]).shape if node.kind == "Conv" else None
    if node.kind == "Conv" and not (weight_shape and all(isinstance(size, int) for size in weight_shape)):
        return
    window = window_of(node, weight_shape)  # type: ignore[arg-type]
    declared = (graph.type_of(node.inputs[0]).shape or (None,) * (window.rank + 2))[2:]
    # At stride 1 the padding is the same for every size.
    sizes = [1 if stride == 1 else size for size, stride in zip(declared, window.strides, strict=False)]
    fixed = [size for size in sizes if isinstance(size, int)]
    if len(fixed) == window.rank:
        axes = window.place((1, 1, *fixed))
        node.set(auto_pad=None, ceil_mode=None, pads=[a.before for a in axes] + [a.after for a in axes])
    elif (weights := graph.constants.get(node.input(1))) is not None:
        spans = [(size - 1) * step + 1 for size, step in zip(window.kernel, window.dilations, strict=True)]
        spread = np.zeros((*weights.shape[:2], *spans), weights.dtype)
        spread[:, :, *(slice(None, None, step) for step in window.dilations)] = weights
        graph.set_input(node, 1, graph.add_constant(f"{node.inputs[1]}_spread", spread))
        node.set(dilations=None, kernel_shape=spans)
