"""Brings attention into one form: MatMul, scale, mask, Softmax, MatMul."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from quantkit.graph.builder import Builder
from quantkit.graph.inference import infer_types
from quantkit.graph.model import Graph, Node
from quantkit.patterns.affine import affine_of
from quantkit.patterns.attention import is_last_axis_softmax, is_plain_attention, scaled_matmul
from quantkit.patterns.mask import MASK_BOUND, added_masks, mask_applier, nan_guarded
from quantkit.patterns.matching import is_shape_of, private_producer

_SWAMPING = -1e30  # Adding a score to this, or to less, changes nothing in float32.


class _Heads(NamedTuple):
    """`groups` heads of keys and values, each shared by `sharing` heads of queries. Both are 0 if unknown."""

    groups: int
    sharing: int
    size: int
    value_size: int


def decompose_attention(graph: Graph) -> None:
    """ONNX's Attention, so that its two MatMuls can be quantized.

    One with a cache or a soft cap stays as it is.
    """
    candidates = (node for node in graph if is_plain_attention(node) and not node.excluded)
    found = {node: heads for node in candidates if (heads := _heads(node, graph))}
    for node, heads in found.items():
        _decompose(node, graph, heads)
    if found:
        infer_types(graph)


def _heads(node: Node, graph: Graph) -> _Heads | None:
    """None if the node is not of a kind that can be decomposed."""
    query, key, value = (graph.type_of(name) for name in node.inputs[:3])
    if any(node.inputs[4:]) or any(node.outputs[1:]) or query.dtype != np.float32:
        return None
    match query.shape, key.shape, value.shape:
        case (_, int(count), _, int(size)), (_, int(groups), _, _), (_, _, _, int(value_size)):
            pass
        case (_, _, _, int(size)), (_, _, _, _), (_, _, _, int(value_size)):
            count = groups = 0  # Inference loses them in a Reshape to (batch, length, -1, size).
        case (_, _, int(width)), _, (_, _, int(value_width)):
            count, groups = node.get("q_num_heads", 0), node.get("kv_num_heads", 0)
            size, value_size = width // max(count, 1), value_width // max(groups, 1)
        case _:
            return None
    is_known = bool(count) or query.rank == 3
    if is_known and (not 0 < groups <= count or count % groups):
        return None
    if node.input(3):
        mask = graph.type_of(node.inputs[3])
        same_for_all_heads = mask.shape is not None and mask.shape[-3:-2] in ((), (1,))
        if str(mask.dtype) not in ("bool", "float32") or not (0 < count == groups or same_for_all_heads):
            return None
    return _Heads(groups, count // max(groups, 1), size, value_size)


def _decompose(node: Node, graph: Graph, heads: _Heads) -> None:
    """Grouped heads get an axis of their own, along which the keys and values broadcast with no copy."""
    build, grouped = Builder(graph, node), heads.sharing != 1

    def op(op_type: str, *inputs: Any, **attributes: Any) -> str:
        return build.add(op_type, f"{node.name}.{op_type}", inputs, **attributes)

    def split(name: str, sharing: int, size: int) -> str:
        axes = [heads.groups, sharing] if grouped else [heads.groups]
        if packed:
            apart = op("Reshape", name, np.array([0, 0, *axes, size]))
            return op("Transpose", apart, perm=[0, *range(2, last), 1, last])
        if not heads.groups:
            return op("Reshape", name, joined([0], size_of(key, 1), [-1], size_of(name, 2), [size]))
        return op("Reshape", name, np.array([0, *axes, -1, size])) if grouped else name

    def size_of(name: str, axis: int) -> str:
        return op("Gather", op("Shape", name), np.array([axis]))

    def joined(*parts: str | list[int]) -> str:
        return op("Concat", *(part if isinstance(part, str) else np.array(part) for part in parts), axis=0)

    def positions(name: str) -> str:
        length = op("Gather", op("Shape", name), np.array(1 if packed else 2))
        return op("Range", np.array(0), length, np.array(1))

    def hiding(visible: str) -> str:
        return op("Where", visible, np.float32(0), np.float32(-np.inf))

    query, key, value = node.inputs[:3]
    packed, last = graph.type_of(query).rank == 3, 3 + grouped
    masks = []
    if mask := node.input(3):
        given = graph.type_of(mask)
        mask = hiding(mask) if given.dtype == bool else mask
        masks.append(op("Unsqueeze", mask, np.array([-3])) if grouped and (given.rank or 0) > 2 else mask)
    if node.get("is_causal"):
        masks.append(
            hiding(op("LessOrEqual", positions(key), op("Unsqueeze", positions(query), np.array([1]))))
        )
    keys = op("Transpose", split(key, 1, heads.size), perm=[*range(last - 1), last, last - 1])
    scores = op("MatMul", split(query, heads.sharing, heads.size), keys, node_name=node.name)
    scores = op("Mul", scores, np.float32(node.get("scale", heads.size**-0.5)))
    if masks:
        scores = op("Add", scores, op("Add", *masks) if masks[1:] else masks[0])
    weights = op("Softmax", scores)
    if mask:
        weights = op("Where", op("IsNaN", weights), np.float32(0), weights)  # A wholly hidden row.
    result = op("MatMul", weights, split(value, 1, heads.value_size))
    if packed:
        op(
            "Reshape",
            op("Transpose", result, perm=[0, last - 1, *range(1, last - 1), last]),
            np.array([0, 0, -1]),
        )
    elif not heads.groups:
        op("Reshape", result, joined([0, -1], size_of(query, 2), [heads.value_size]))
    elif grouped:
        op("Reshape", result, np.array([0, heads.groups * heads.sharing, -1, heads.value_size]))
    build.replace(node)


def masked_fills_as_adds(graph: Graph) -> None:
    """A Where that puts the lowest float into attention's scores, as an Add, which the softmax absorbs."""
    changed = False
    for softmax in graph:
        fill = mask_applier(softmax, graph)
        if not fill or fill.kind != "Where" or fill.excluded:
            continue
        condition, *sides = fill.inputs
        for scores, low in (sides, sides[::-1]):
            value, maker = graph.constants.get(low, np.empty(0)), graph.producer(scores)
            swamps = value.dtype == np.float32 and value.size == 1 and value.item() <= _SWAMPING
            if swamps and maker and (maker.kind == "MatMul" or scaled_matmul(maker, graph)):
                build, addends = Builder(graph, fill), (low if x == low else np.float32(0) for x in sides)
                mask = build.add(
                    "Where", f"{fill.name}.mask", [_unexpanded(condition, scores, graph), *addends]
                )
                fill.op_type = "Add"
                graph.rewire(fill, inputs=[scores, mask])
                changed = True
    if changed:
        infer_types(graph)


def _unexpanded(condition: str, scores: str, graph: Graph) -> str:
    """Without an Expand to the shape of the scores, which would have to be stored to be measured."""
    cast = graph.producer(condition, "Cast")
    expand = graph.producer(cast.inputs[0] if cast else condition, "Expand")
    if expand is None or graph.type_of(expand.inputs[0]).dtype != bool:
        return condition
    return expand.inputs[0] if is_shape_of(expand.inputs[1], scores, graph) else condition


def drop_nan_guards(graph: Graph) -> None:
    """PyTorch zeroes attention's NaNs, which arise only where a mask of minus infinity hides a whole row.

    A guard that may be needed moves behind the MatMul with the values, out of attention's way.
    """

    def hides_no_row(name: str) -> bool:
        if choice := graph.producer(name, "Where"):
            sides = (graph.constants.get(side, np.inf) for side in choice.inputs[1:])
            return all(np.isfinite(side).all() for side in sides)
        if (values := graph.constants.get(name)) is not None:
            return bool(np.isfinite(np.atleast_1d(values).max(axis=-1, initial=-np.inf)).all())
        node = graph.producer(name)
        return bool(node and (node.kind == "MatMul" or scaled_matmul(node, graph)))

    for node in graph:
        if not (nan_guarded(node, graph) and (softmax := graph.producer(node.inputs[2], "Softmax"))):
            continue
        if graph.type_of(node.inputs[1]).shape not in ((), (1,)) or not is_last_axis_softmax(softmax, graph):
            continue
        masked = graph.producer(softmax.inputs[0], "Add")
        if all(map(hides_no_row, (masked or softmax).inputs)) or _guard_product(node, graph):
            node.op_type = "Identity"
            graph.rewire(node, inputs=softmax.outputs)


def _guard_product(guard: Node, graph: Graph) -> bool:
    """A row of NaNs gives a row of NaNs, and a row of zeros gives zeros."""
    matmul, zero = graph.sole_consumer(guard.outputs[0]), guard.inputs[1]
    if not (matmul and matmul.kind == "MatMul" and graph.constants.get(zero) == 0):
        return False
    if guard.excluded or matmul.inputs[1] in (*guard.outputs, *graph.constants):
        return False
    build, result, raw = (
        Builder.after(graph, matmul),
        matmul.outputs[0],
        graph.fresh_name(f"{matmul.name}.unguarded"),
    )
    graph.rewire(matmul, outputs=[raw])
    build.add(
        "Where",
        f"{matmul.name}.guard",
        [build.add("IsNaN", f"{matmul.name}.hidden", [raw]), zero, raw],
        output=result,
    )
    graph.types[raw] = graph.type_of(result)
    return True


def bound_masks(graph: Graph) -> None:
    """Clip what is added to a softmax's scores, so that the sum can be quantized."""
    bounded: dict[str, str] = {}
    for add, mask in added_masks(graph).items():
        if add.excluded or graph.type_of(mask).dtype != np.float32:
            continue
        if mask not in bounded:
            build, name, least = Builder(graph, add), f"{mask}_bounded", np.float32(MASK_BOUND)
            if mask in graph.constants:
                bounded[mask] = build.constant(name, np.maximum(graph.constants[mask], least))
            else:
                bounded[mask] = build.add("Clip", name, [mask, least])
                graph.types[bounded[mask]] = graph.type_of(mask)
        graph.replace_uses(mask, bounded[mask], [add])


def scale_after_matmuls(graph: Graph) -> None:
    """(a * s) @ b is (a @ b) * s, where the scale costs nothing and needs no quantization of its own."""
    moved = set[Node]()
    for node in graph:
        if node.kind != "MatMul" or any(name in graph.constants for name in node.inputs):
            continue
        before = [private_producer(name, graph) for name in node.inputs]
        around = filter(None, [*before, graph.sole_consumer(node.outputs[0])])
        affines = {n: affine_of(n, graph) for n in around if not n.excluded and n not in moved}
        scalings = {other: affine for other, affine in affines.items() if affine and not affine.shift.any()}
        factor = math.prod(float(affine.scale[0]) for affine in scalings.values())
        if scalings.keys().isdisjoint(before) or not 2.0**-20 < factor < 2.0**20:
            continue
        *others, last = scalings
        sources = {scaling.outputs[0]: affine.source for scaling, affine in scalings.items()}
        result = (node if last in before else last).outputs
        unscaled = graph.fresh_name(f"{node.name}.unscaled")
        graph.rewire(node, inputs=[sources.get(name, name) for name in node.inputs], outputs=[unscaled])
        graph.remove(*scalings)
        graph.insert_before(graph.successor(node), last)
        constant = graph.add_constant(f"{last.name}.scale", np.array(factor, np.float32))
        graph.rewire(last, inputs=[unscaled, constant], outputs=result)
        last.op_type, last.absorbed = "Mul", (*last.absorbed, *(other.name for other in others))
        moved.add(last)
