"""Finds equalization groups: the channels that can be rescaled without changing what the model computes.

A group is one channel on its way from the layers that write it to those that read it, through ReLU, pooling,
residual adds, concatenation and the like. Dividing it in its writers and multiplying it in its readers
cancels out. Where no weights write a tensor, a per-channel Mul can be put in to do so.
"""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantkit.graph.attributes import clip_of
from quantkit.graph.model import Graph, Node
from quantkit.patterns.families import POOLS, RESHAPES, SHAPE_READERS
from quantkit.patterns.linear import Floats, Linear
from quantkit.quantizer.placement.layers import Layer, Placement
from quantkit.quantizer.weights.ties import Ties

Ids = NDArray[np.intp]

FIXED = 0
"""The group of all channels that must keep their values."""

_ELEMENTWISE = ("Relu", "LeakyRelu", "PRelu")


class ChannelGroups(NamedTuple):
    """The group of each of a tensor's channels, and the number of axes after the channels."""

    ids: Ids
    trailing: int


@dataclass
class Groups:
    """`through_mul` gives the nodes that would read a tensor via a Mul; `tensors` is as they see it."""

    count: int = 1
    tensors: dict[str, ChannelGroups] = field(default_factory=dict)
    written: dict[Linear, Ids] = field(default_factory=dict)
    read: dict[Linear, Ids] = field(default_factory=dict)
    through_mul: dict[str, list[Node]] = field(default_factory=dict)
    starts: list[int] = field(default_factory=lambda: [FIXED])
    """The first group of each tensor that opened some. They tell the branches of a Concat apart."""
    clipped: set[str] = field(default_factory=set)
    """The tensors that a Clip bounds, so that their range cannot grow."""
    input_weights: dict[int, Floats] = field(default_factory=dict)
    """For a model's input, by its first group: the norm of the weights that read each channel."""


def find_groups(graph: Graph, placement: Placement, settled: Set[str] = frozenset()) -> Groups:
    """The channels of the `settled` tensors are fixed."""
    return _Tracer(graph, placement, settled).trace()


class _Tracer:
    def __init__(self, graph: Graph, placement: Placement, settled: Set[str]) -> None:
        self.graph, self.placement, self.settled, self.found = graph, placement, settled, Groups()
        self.sharing = Ties(graph, placement).linears
        self.layer_of = {node: layer for layer in placement.layers for node in layer.nodes}
        self.joins: list[NDArray[Any]] = [np.zeros((2, 0), np.intp)]

    def trace(self) -> Groups:
        for name in self.graph.inputs:
            self._offer_mul(name, None)
        for node in self.graph.nodes:
            layer = self.layer_of.get(node)
            if layer and layer.linear and node in layer.linear.nodes:
                if node is layer.linear.node:
                    self._through_weights(layer.linear)
            elif node.kind not in SHAPE_READERS:
                self._through(node)
            for name in node.outputs:
                self._offer_mul(name, layer)
        for name in (self.graph.pinned() - self.found.through_mul.keys()) | self.settled:
            self._fix(self.found.tensors.get(name))
        self._merge()
        self._weigh_inputs()
        return self.found

    def _open(self, name: str, channels: int, trailing: int) -> Ids:
        ids = np.arange(self.found.count, self.found.count + channels)
        self.found.starts.append(self.found.count)
        self.found.count += channels
        self.found.tensors[name] = ChannelGroups(ids, trailing)
        return ids

    def _fix(self, channels: ChannelGroups | None) -> None:
        if channels:
            self.joins.append(np.stack([channels.ids, np.full_like(channels.ids, FIXED)]))

    def _seen_by(self, node: Node, name: str) -> ChannelGroups | None:
        return self.found.tensors.get(name) if node in self.found.through_mul.get(name, [node]) else None

    def _through_weights(self, linear: Linear) -> None:
        seen, trailing = self._seen_by(linear.node, linear.input), linear.trailing_axes(self.graph)
        if seen and (len(seen.ids), seen.trailing) == (linear.input_channels(self.graph), trailing):
            self.found.read[linear] = seen.ids
        else:
            self._fix(seen)
        self.found.written[linear] = self._open(linear.output, len(linear.weights(self.graph)), trailing)
        if linear in self.sharing:
            self._fix(seen)
            self._fix(self.found.tensors[linear.output])

    def _offer_mul(self, name: str, producer: Layer | None) -> None:
        """A Mul costs next to nothing at the end of an activation, or in front of a Q of a float tensor."""
        if name not in self.placement.quantized or (not producer and name in self.placement.integer_only):
            return
        if name in self.settled:
            return
        readers = {node: self.layer_of.get(node) for node in self.graph.consumers(name)}
        quantizing = {node: layer for node, layer in readers.items() if layer and name in layer.inputs}
        layout = self._layout(name, quantizing)
        if not producer and layout and all(layer.float_residual != name for layer in quantizing.values()):
            self._fix(self.found.tensors.get(name))
            self._open(name, *layout)
            self.found.through_mul[name] = list(quantizing)
        elif producer and producer.linear and producer.has_activation and name not in self.graph.outputs:
            if any(node not in quantizing and node.kind not in SHAPE_READERS for node in readers):
                return
            linear = producer.linear
            self._open(name, len(linear.weights(self.graph)), linear.trailing_axes(self.graph))
            self.found.through_mul[name] = list(readers)

    def _layout(self, name: str, readers: dict[Node, Layer]) -> tuple[int, int] | None:
        """The number of channels and of axes after them, as a conv or fc sees them, or else a Concat."""
        for linear in (layer.linear for layer in readers.values()):
            if linear and linear.input == name:
                return linear.input_channels(self.graph), linear.trailing_axes(self.graph)
        return next((self._branch_layout(name, node) for node in readers if node.kind == "Concat"), None)

    def _branch_layout(self, name: str, concat: Node) -> tuple[int, int] | None:
        shape = self.graph.type_of(name).shape
        if shape and isinstance(size := shape[axis := concat.get("axis") % len(shape)], int) and size:
            return size, len(shape) - 1 - axis
        return None

    def _through(self, node: Node) -> None:
        seen = [self._seen_by(node, name) for name in node.inputs]
        result, carried = self._result(node, seen) if any(seen) else (None, [])
        for index, channels in enumerate(seen):
            if not result or index not in carried:
                self._fix(channels)
        if result:
            self.found.tensors[node.outputs[0]] = result

    def _result(self, node: Node, seen: list[ChannelGroups | None]) -> tuple[ChannelGroups | None, list[int]]:
        """The groups of the node's output, and the inputs that they come from."""
        layer = self.layer_of.get(node)
        if layer and layer.has_activation:
            return None, []
        if node.kind in ("Add", "Sub"):
            return self._summed(*seen), [0, 1]
        if node.kind == "Concat":
            return self._concatenated(node, seen), list(range(len(seen)))
        if node.kind == "Mul":
            # One operand can carry its scale through. In squeeze-and-excite, let that be the picture.
            shapes = [self.graph.type_of(name).shape or () for name in node.inputs]
            index = max((0, 1), key=lambda i: (seen[i] is not None, -shapes[i].count(1)))
            return self._if_same_channels(node, seen[index]), [index]
        return seen[0] and self._moved(node, seen[0]), [0]

    def _summed(self, x: ChannelGroups | None, y: ChannelGroups | None) -> ChannelGroups | None:
        if not x or not y or (len(x.ids), x.trailing) != (len(y.ids), y.trailing):
            return None
        self.joins.append(np.stack([x.ids, y.ids]))
        return x

    def _concatenated(self, node: Node, seen: list[ChannelGroups | None]) -> ChannelGroups | None:
        parts, rank = list[ChannelGroups](), self.graph.type_of(node.outputs[0]).rank
        for name, channels in zip(node.inputs, seen, strict=True):
            if channels:
                parts.append(channels)
            elif layout := self._branch_layout(name, node):  # The others can still be scaled to match it.
                parts.append(ChannelGroups(np.full(layout[0], FIXED), layout[1]))
        if len(parts) < len(seen) or not rank:
            return None
        trailing = rank - 1 - node.get("axis") % rank
        if any(channels.trailing != trailing for channels in parts):
            return None
        return ChannelGroups(np.concatenate([channels.ids for channels in parts]), trailing)

    def _moved(self, node: Node, x: ChannelGroups) -> ChannelGroups | None:
        before, after = (self.graph.type_of(name).shape or () for name in (node.inputs[0], node.outputs[0]))
        if node.kind in _ELEMENTWISE:
            return x
        if clip := clip_of(node, self.graph):
            # No channel is stretched past the range of a quantized tensor, so for one that is stretched,
            # a bound such as ReLU6's is met only where the Q would saturate anyway.
            harmless = clip[0] in (0, -clip[1]) and node.outputs[0] in self.placement.quantized
            if harmless and clip[1] < np.inf:
                self.found.clipped.add(node.outputs[0])
            return x if harmless or clip == (0, np.inf) else None
        if node.kind in POOLS:
            return x if len(before) == x.trailing + 2 and not any(node.outputs[1:]) else None
        if node.kind == "Resize":
            nothing_added = node.get("coordinate_transformation_mode") != "tf_crop_and_resize"
            return self._if_same_channels(node, x) if nothing_added else None
        if node.kind in RESHAPES and len(before) == x.trailing + 2 and len(after) > 1:
            return _reshaped(x, before[2:], after[1:])
        return None

    def _if_same_channels(self, node: Node, x: ChannelGroups | None) -> ChannelGroups | None:
        shape = self.graph.type_of(node.outputs[0]).shape or ()
        return x if x and len(shape) > x.trailing and shape[-1 - x.trailing] == len(x.ids) else None

    def _merge(self) -> None:
        """Give the channels that were joined the lowest of their ids."""
        labels, pairs = np.arange(self.found.count), np.concatenate(self.joins, axis=1)
        while (ends := labels[pairs]).size and (ends[0] != ends[1]).any():
            np.minimum.at(labels, ends.max(axis=0), ends.min(axis=0))
            while (labels != labels[labels]).any():
                labels = labels[labels]
        found = self.found
        found.tensors = {name: x._replace(ids=labels[x.ids]) for name, x in found.tensors.items()}
        found.written = {linear: labels[ids] for linear, ids in found.written.items()}
        found.read = {linear: labels[ids] for linear, ids in found.read.items()}

    def _weigh_inputs(self) -> None:
        found = self.found
        for name in found.through_mul.keys() & set(self.graph.inputs):
            ids, squares = found.tensors[name].ids, np.zeros(found.count)
            for linear, read in found.read.items():
                if np.isin(read, ids[ids != FIXED]).any():
                    weights = linear.weights(self.graph)
                    grouped = weights.reshape(linear.groups, -1, weights.shape[1], weights[0, 0].size)
                    np.add.at(squares, read, np.square(grouped, dtype=np.float64).sum(axis=(1, 3)).ravel())
            # An Add may have joined it to an earlier input, whose groups it then has.
            if squares[ids].any() and ids[0] in found.starts[1:] and (np.diff(ids) == 1).all():
                found.input_weights[int(ids[0])] = np.sqrt(squares[ids])


def _reshaped(x: ChannelGroups, positions: tuple[Any, ...], sample: tuple[Any, ...]) -> ChannelGroups | None:
    """Follows a reshape that only adds or drops axes of size 1 after the channels."""
    if set(positions) <= {1} and set(sample[1:]) <= {1} and sample[0] == len(x.ids):
        return ChannelGroups(x.ids, len(sample) - 1)
    return None
