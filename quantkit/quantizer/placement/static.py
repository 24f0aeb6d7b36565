"""Placement in static mode: which nodes become integer ops, and which tensors are quantized.

Convolutions and MatMuls are what integers are for. Any other layer is kept only where it saves a trip to
float and back.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from quantkit.backends import operators as ops
from quantkit.graph.model import Graph, Node
from quantkit.patterns.attention import probabilities, score_matmuls
from quantkit.patterns.families import ALIASES, SHAPE_READERS
from quantkit.patterns.functions import FUNCTIONS
from quantkit.patterns.group_norm import group_norm_ending_at
from quantkit.quantizer.placement.candidates import Candidates
from quantkit.quantizer.placement.everywhere import place_everywhere
from quantkit.quantizer.placement.fusion import Fuser
from quantkit.quantizer.placement.layers import Layer, Placement
from quantkit.quantizer.target import Target

_MOVES = (*ALIASES, "Concat", "Slice", "Split")
_SMALL_TABLES = 0.01
"""Embeddings stay in float, the smallest first, up to this share of the model's weights."""


def place_static(graph: Graph, target: Target) -> Placement:
    return place_everywhere(graph, target) if target.quantizes_everywhere else _Placer(graph, target).run()


def _normalized_images(graph: Graph) -> set[str]:
    """The results of group norms, and of activations and sums of those. Their range suits quantization."""
    names = set[str]()
    for node in graph:
        reads = [name for name in node.reads if name not in graph.constants]
        follows = node.kind in FUNCTIONS and reads and names.issuperset(reads)
        if follows or group_norm_ending_at(node, graph):
            names.update(node.outputs)
    return names


class _Placer:
    def __init__(self, graph: Graph, target: Target) -> None:
        self.graph, self.target, self.inputs = graph, target, set(graph.inputs)
        self.fuser = Fuser(graph, target)
        found = Candidates(graph, target)
        self.layers, self.reasons = found.layers, found.reasons
        self.bounded = probabilities(graph)
        self.quantized_anyway = {layer.inputs[0] for layer in self.layers if layer.linear}
        self.body = {name for node in graph.ancestors(self.quantized_anyway) for name in node.outputs}

    def run(self) -> Placement:
        x = self.target.placeholder
        conversions = ops.Quantize(encoding=x), ops.Dequantize(encoding=x)
        objection = next(filter(None, map(self.target.objection, conversions)), None)
        self.layers = [layer for layer in self.layers if self._keep(layer, objection)]
        self._drop_small_embeddings()
        self._scale_probabilities_by_row()
        self._drop_those_fed_in_float()
        self._drop_those_read_in_float()
        self._fuse()
        must_quantize = (layer for layer in self.layers if not self._may_end_in_float(layer))
        integer_only = [name for layer in must_quantize for name in layer.outputs]
        quantized = [*(name for layer in self.layers for name in layer.inputs), *integer_only]
        return Placement(self.layers, self.reasons, self._share_encodings(quantized), set(integer_only))

    def _keep(self, layer: Layer, objection: str | None) -> bool:
        if objection:
            self.reasons |= {node.name: objection for node in layer.nodes}
        return not objection

    def _drop_small_embeddings(self) -> None:
        """A table of positions is one, and each of its rows errs alike in every sample."""
        tables = {x.embedding.name: x.embedding.values.size for x in self.layers if x.embedding}
        allowance = _SMALL_TABLES * sum(x.size for x in self.graph.constants.values())
        names = sorted(tables, key=tables.__getitem__)
        totals = itertools.accumulate(map(tables.__getitem__, names))
        spared = {name for name, total in zip(names, totals, strict=True) if total < allowance}
        reason = "its embedding is too small a part of the model to be worth quantizing"
        small = {x for x in self.layers if x.embedding and x.embedding.name in spared}
        self.layers = [
            layer for layer in self.layers if self._keep(layer, reason if layer in small else None)
        ]

    def _scale_probabilities_by_row(self) -> None:
        """With one scale for all rows, most probabilities over a few hundred keys would become 0."""
        for layer in self.layers:
            if (
                isinstance(layer.op, ops.MatMul)
                and layer.inputs[0] in self.bounded
                and self._may_end_in_float(layer)
            ):
                layer.probabilities = layer.inputs.pop(0)

    def _drop_those_fed_in_float(self) -> None:
        """A layer without weights is not worth the error of quantizing its inputs; one may be a mask."""
        integer, kept = set[str](), []
        scores, normalized = score_matmuls(self.graph), _normalized_images(self.graph)
        for layer in self.layers:
            at_hand = [name in integer or name in self.quantized_anyway for name in layer.inputs]
            if isinstance(layer.op, ops.Add | ops.Mul):
                fed = all(at_hand)
            elif isinstance(layer.op, ops.MatMul):
                others = (name for name, known in zip(layer.inputs, at_hand, strict=True) if not known)
                fed = all(name in self.bounded or name in self.inputs for name in others)
                # Attention is worth it: rotary embeddings and caches give it float operands.
                fed = fed or layer.nodes[0] in scores or layer.probabilities is not None
            elif isinstance(layer.op, ops.Lookup | ops.Slice):
                # A model's input may be of a far wider range than these use.
                fed = layer.inputs[0] in integer
            else:
                fed = any(name in integer or name in self.inputs for name in layer.inputs)
                if isinstance(layer.op, ops.MaxPool | ops.AvgPool | ops.Resize | ops.Pad | ops.Concat):
                    fed = fed or (normalized.issuperset(layer.inputs) and layer.output in self.body)
            has_weights = layer.linear or layer.embedding
            if self._keep(layer, None if fed or has_weights else "its input is computed in float"):
                kept.append(layer)
                integer.update(() if layer.embedding else layer.outputs)
        self.layers = kept

    def _drop_those_read_in_float(self) -> None:
        """Nor is it worth quantizing a value for a float reader, least of all into a model's output."""
        producers = {name: layer for layer in self.layers for name in layer.outputs}
        shown, wanted, kept = self._shown(), set[str](), []
        integer = set[Node]()
        for layer in reversed(self.layers):
            is_wanted = wanted.issuperset(layer.outputs) and (
                self._may_end_in_float(layer) or not self._has_float_reader(layer, integer)
            )
            if isinstance(layer.op, ops.Requantize) and self.fuser.takes_clip(producers.get(layer.inputs[0])):
                worthwhile = True
            elif layer.only_moves_values:
                shrinks = isinstance(layer.op, ops.MaxPool) and layer.inputs[0] in producers
                worthwhile = shown.isdisjoint(layer.outputs) and (shrinks or is_wanted)
            else:
                worthwhile = is_wanted or self._is_worthwhile_alone(layer, producers)
            if self._keep(layer, None if worthwhile else "its result is needed in float"):
                kept.append(layer)
                integer.update(layer.nodes)
                if is_wanted or not isinstance(layer.op, ops.Requantize):
                    wanted.update(layer.inputs)
        self.layers = kept[::-1]

    def _has_float_reader(self, layer: Layer, integer: set[Node]) -> bool:
        """Such a node must not get quantized values only because a sibling wants them."""
        readers = (node for name in layer.outputs for node in self.graph.consumers(name))
        is_output = any(self.graph.value(name).is_output for name in layer.outputs)
        return is_output or any(node not in integer and node.kind not in SHAPE_READERS for node in readers)

    def _shown(self) -> set[str]:
        """The tensors whose very values leave the model."""
        shown = self.graph.pinned()
        for node in reversed(self.graph.nodes):
            if node.kind in _MOVES and not shown.isdisjoint(node.outputs):
                shown.update(node.inputs)
        return shown

    def _is_worthwhile_alone(self, layer: Layer, producers: Mapping[str, Layer]) -> bool:
        """For a layer that computes, and that only float nodes read."""
        if isinstance(layer.op, ops.Add):
            # A transformer's residual stream fails this, and stays in float from end to end.
            extra = [n for n in layer.inputs if n not in self.quantized_anyway]
            made = all(name in producers or name in self.inputs for name in layer.inputs)
            fusable = all(
                self.graph.sole_consumer(x) and x in producers and producers[x].linear for x in extra
            )
            return made and fusable and len(extra) < 2 and self._may_end_in_float(layer)
        if isinstance(layer.op, ops.Lookup):
            # An activation inside the network is; one that shapes the output, as a last Sigmoid does, is not.
            producer = producers.get(layer.inputs[0])
            return layer.output in self.body and bool(producer and producer.linear)
        if isinstance(layer.op, ops.AvgPool):
            # A mean over features is a statistic, though it looks like a pool.
            return layer.nodes[0].kind != "ReduceMean" or self.graph.type_of(layer.output).rank != 3
        return isinstance(layer.op, ops.Weighted | ops.MatMul | ops.Gather)

    def _fuse(self) -> None:
        fuser, ends = self.fuser, {layer.nodes[-1]: layer for layer in self.layers}
        made = {name for layer in self.layers for name in layer.outputs}
        for node in self.graph.nodes:
            if layer := ends.get(node):
                if not fuser.join(layer) and self._keep(layer, self._lone_clip(layer, made)):
                    fuser.producers[layer.output] = layer
            elif node.name in self.reasons and not node.excluded and fuser.join_float(node):
                del self.reasons[node.name]
        self.layers = list(fuser.producers.values())

    def _lone_clip(self, layer: Layer, made: set[str]) -> str | None:
        if not isinstance(layer.op, ops.Requantize):
            return None
        if layer.inputs[0] not in made or self.graph.value(layer.output).is_output:
            return "its input is computed in float"
        return self.target.objection(layer.op)

    def _may_end_in_float(self, layer: Layer) -> bool:
        if layer.only_moves_values or layer.op is None:
            return False
        return bool(layer.embedding) or not self.target.objection(layer.op, output="float32")

    def _share_encodings(self, tensors: list[str]) -> dict[str, str]:
        """Layers that only move values are plain copies if both sides have one encoding."""
        source = {name: name for name in tensors}
        private = set(source)  # Tensors whose encoding matters to no reader but their own.
        for layer in self.layers:
            if layer.keeps_encoding:
                source |= dict.fromkeys(layer.outputs, source[layer.inputs[0]])
                whole = not isinstance(layer.op, ops.Slice)
                if not (whole and layer.inputs[0] in private and self.graph.sole_consumer(layer.inputs[0])):
                    private.difference_update(layer.outputs)
        joined: dict[str, str] = {}
        for layer in reversed(self.layers):
            if isinstance(layer.op, ops.Concat):
                parts = (name for name in layer.inputs if name in private and self.graph.sole_consumer(name))
                joined |= {source[name]: joined.get(layer.output, layer.output) for name in parts}
        return {name: joined.get(origin, origin) for name, origin in source.items()}
