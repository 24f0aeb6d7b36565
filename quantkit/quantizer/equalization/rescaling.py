"""Applies equalization: divides each group in the layers that write it, and multiplies it in its readers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from quantkit.graph.builder import Builder
from quantkit.graph.model import Graph, Node
from quantkit.patterns.families import SHAPE_READERS
from quantkit.patterns.linear import Floats, Linear, per_row
from quantkit.patterns.matching import constant_operand
from quantkit.quantizer.equalization.groups import FIXED, Groups, Ids


class Scaled(NamedTuple):
    """A tensor that, times `factors` along `axis` plus any `offsets`, is `source` in the graph before.

    Factors with several axes tile the tensor. With `copies`, each of the source's channels is there so often.
    """

    source: str
    factors: Floats
    axis: int
    offsets: Floats | None = None
    copies: Ids | None = None

    def after(self, earlier: Scaled | None) -> Scaled:
        return Scaled(earlier.source, earlier.factors * self.factors, self.axis) if earlier else self


@dataclass(frozen=True)
class Rescaled:
    graph: Graph
    tensors: dict[str, Scaled]


def two_digits(factors: Floats) -> Floats:
    """Rounded up. They serve as well, and the file's metadata lists every factor."""
    unit = 10.0 ** (np.floor(np.log10(factors)) - 1)
    return np.asarray(np.ceil(factors / unit - 1e-6) * unit, np.float32)


def few_digits(offsets: Floats) -> Floats:
    """To about a thousandth of the largest, for the same reason."""
    unit = 10.0 ** (np.ceil(np.log10(np.abs(offsets).max() or 1)) - 3)
    return np.asarray(np.rint(offsets / unit) * unit, np.float32)


def rescale(graph: Graph, groups: Groups, factors: Floats) -> Rescaled:
    """A new graph with the same function. `factors` has one entry for each group."""
    result = graph.copy()
    copies = dict(zip(graph.nodes, result.nodes, strict=True))
    for linear, ids in groups.written.items():
        inputs, outputs = factors[groups.read.get(linear, [FIXED])], factors[ids]
        if (inputs != 1).any() or (outputs != 1).any():
            copy = Linear(copies[linear.node], linear.bias_add and copies[linear.bias_add])
            _rescale_weights(copy, result, inputs, outputs)
    tensors, successors = {}, {node: result.successor(node) for node in result}
    for name, (ids, trailing) in groups.tensors.items():
        if (factors[ids] == 1).all():
            continue
        scaled = name
        if readers := [copies[node] for node in groups.through_mul.get(name, ())]:
            multiplier, producer = (1 / factors[ids]).reshape(-1, *[1] * trailing), result.producer(name)
            if not _fold_multiplier(name, multiplier, readers, result):
                build = Builder(result, successors[producer] if producer else next(iter(result)))
                constant = build.constant(f"{name}_gain", multiplier)
                scaled = build.add("Mul", f"{name}_equalized", [name, constant])
                result.types[scaled] = result.type_of(name)
                result.replace_uses(name, scaled, readers)
        tensors[scaled] = Scaled(name, factors[ids], -1 - trailing)
    result.prune()
    return Rescaled(result, tensors)


def _rescale_weights(linear: Linear, graph: Graph, inputs: Floats, outputs: Floats) -> None:
    weights = linear.weights(graph)
    grouped = weights.reshape(linear.groups, len(weights) // linear.groups, weights.shape[1], -1)
    columns = inputs.reshape(linear.groups, 1, -1, 1) if inputs.size > 1 else inputs
    weights = (grouped * columns).reshape(weights.shape)
    weights /= per_row(outputs, weights)
    linear.replace(graph, weights, linear.bias(graph) / outputs)


def _fold_multiplier(name: str, multiplier: Floats, readers: Sequence[Node], graph: Graph) -> bool:
    """Scale the constants that end a LayerNorm or an activation, if only `readers` would see it."""
    slots = _affine_slots(name, readers, graph)
    constants = [graph.constants.get(node.inputs[index]) for node, index in slots]
    if not slots or any(x is None or x.shape[-multiplier.ndim :] != multiplier.shape for x in constants):
        return False
    for node, index in slots:
        old = node.inputs[index]
        graph.set_input(node, index, graph.add_constant(old, graph.constants[old] * multiplier))
    return True


def _affine_slots(name: str, readers: Sequence[Node], graph: Graph) -> list[tuple[Node, int]]:
    """The inputs that, all multiplied, multiply the tensor."""
    value = graph.value(name)
    private = all(other in readers or other.kind in SHAPE_READERS for other in value.consumers)
    if not (node := value.producer) or not private or value.is_pinned or name != node.outputs[0]:
        return []
    if node.kind == "LayerNormalization":
        return [(node, index) for index in (1, 2) if node.input(index)]
    if not (found := constant_operand(node, graph, "Mul", "Add")):
        return []
    own = [(node, 1 - node.inputs.index(found[0]))]
    if node.kind == "Mul":
        return own
    scales = _affine_slots(found[0], [node], graph) if graph.producer(found[0], "Mul") else []
    return scales and [*scales, *own]


def as_metadata(tensors: Mapping[str, Scaled]) -> list[dict[str, Any]]:
    """What `compare` needs to pair the tensors with the float model's. Alike ones share an entry."""
    entries: dict[str, dict[str, Any]] = {}
    for name, (source, factors, axis, offsets, copies) in tensors.items():
        fields: dict[str, Any] = {"axis": axis, "factors": _listed(factors)}
        if source != name:
            fields["original"] = source
        if offsets is not None and offsets.any():
            fields["offsets"] = _listed(offsets)
        if copies is not None:
            fields["copies"] = [[int(at), int(copies[at])] for at in np.flatnonzero(copies > 1)]
        entry = entries.setdefault(repr(fields), {"tensors": [], **fields})
        entry["tensors"].append(name)
        if factors.ndim > 1:
            entry.setdefault("shapes", {})[name] = factors.shape
    return list(entries.values())


def _listed(values: Floats) -> list[float]:
    return [float(f"{x:.5g}") for x in values.flat]
