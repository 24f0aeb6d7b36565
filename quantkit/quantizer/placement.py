"""Which nodes become int8, and where values are rounded."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from quantkit.backends import operators as ops
from quantkit.graph.attributes import clip_of
from quantkit.graph.model import Graph, Node
from quantkit.quantizer.layers import Layer, candidate
from quantkit.quantizer.linear import other_input, pinned_tensors, sole_readers
from quantkit.quantizer.target import Target


@dataclass(frozen=True)
class Plan:
    """`rounded` maps each tensor that gets a Q to the tensor whose values decide its encoding.

    A `sealed` tensor exists only in int8, so that float nodes, too, read its rounded values.
    """

    layers: list[Layer]
    rounded: dict[str, str]
    sealed: set[str]
    float_nodes: dict[str, str]

    @cached_property
    def observed(self) -> list[str]:
        return list(dict.fromkeys(self.rounded.values()))

    @cached_property
    def weighted(self) -> list[Layer]:
        return [layer for layer in self.layers if layer.linear]


def place(graph: Graph, target: Target, excluded: Mapping[str, str]) -> Plan:
    """`excluded` gives the reason for each node that must stay in float."""
    return _Placer(graph, target, excluded).plan()


def shape_arithmetic(graph: Graph) -> set[Node]:
    """The nodes that compute with sizes alone, and so are neither int8 nor float."""
    sizes, nodes = set(graph.constants), set()
    for node in graph.nodes:
        integral = all((dtype := graph.type_of(name).dtype) and dtype.kind in "iu" for name in node.outputs)
        if node.kind in ("Shape", "Size") or (integral and sizes.issuperset(node.reads)):
            sizes.update(node.outputs)
            nodes.add(node)
    return nodes


class _Placer:
    def __init__(self, graph: Graph, target: Target, excluded: Mapping[str, str]) -> None:
        self.graph, self.target, self.excluded = graph, target, excluded
        self.sole_reader, self.pinned = sole_readers(graph), pinned_tensors(graph)
        self.layers: list[Layer] = []
        self.reasons: dict[str, str] = {}

    def plan(self) -> Plan:
        self._find_candidates()
        self._drop_those_fed_in_float()
        self._drop_those_read_in_float()
        self._fuse()
        sealed = [layer.output for layer in self.layers if not self._can_end_in_float(layer)]
        rounded = [*(name for layer in self.layers for name in layer.inputs), *sealed]
        return Plan(self.layers, self._share_encodings(rounded), set(sealed), self.reasons)

    def _find_candidates(self) -> None:
        taken, x = shape_arithmetic(self.graph), self.target.placeholder
        no_entry = self.target.objection(ops.Quantize(encoding=x))
        no_exit = self.target.objection(ops.Dequantize(encoding=x))
        for node in self.graph.nodes:
            if node in taken:
                continue
            layer = self.excluded.get(node.name) or candidate(
                node, self.graph, self.target, self.sole_reader, self.excluded
            )
            if isinstance(layer, str):
                self.reasons[node.name] = layer
                continue
            taken.update(layer.nodes)
            # A clip that is fused needs no kernel, so those left over are judged last.
            judged = None if isinstance(layer.op, ops.Requantize) else layer.op
            if self._keep(layer, (judged and self.target.objection(judged)) or no_entry or no_exit):
                self.layers.append(layer)

    def _keep(self, layer: Layer, objection: str | None) -> bool:
        if objection:
            self.reasons |= {node.name: objection for node in layer.nodes}
        return not objection

    def _drop_those_fed_in_float(self) -> None:
        """A layer without weights is too cheap to be worth the error of rounding its inputs."""
        inputs, kept = set(self.graph.inputs), []
        integer: set[str] = set()
        rounded_anyway = {layer.inputs[0] for layer in self.layers if layer.linear}
        for layer in self.layers:
            if isinstance(layer.op, ops.Add):
                # Anything else that is added may be a mask, whose range would swamp the sum.
                fed = all(name in integer or name in rounded_anyway for name in layer.inputs)
            else:
                fed = bool(layer.linear) or any(name in integer or name in inputs for name in layer.inputs)
            if self._keep(layer, None if fed else "its input is computed in float"):
                kept.append(layer)
                integer.add(layer.output)
        self.layers = kept

    def _drop_those_read_in_float(self) -> None:
        """Nor is it worth rounding a value only to move it, least of all into a model's output."""
        makers = {layer.output: layer for layer in self.layers}
        inputs, kept = set(self.graph.inputs), []
        wanted: set[str] = set()
        for layer in reversed(self.layers):
            if isinstance(layer.op, ops.Add):
                worthwhile = layer.output in wanted or all(n in makers or n in inputs for n in layer.inputs)
            elif not layer.only_moves_values or self._fusable_clip(layer, makers.get(layer.inputs[0])):
                worthwhile = True
            else:
                shrinks = isinstance(layer.op, ops.MaxPool)
                worthwhile = layer.output not in self.pinned and (shrinks or layer.output in wanted)
            if self._keep(layer, None if worthwhile else "its result is needed in float"):
                kept.append(layer)
                if layer.output in wanted or not isinstance(layer.op, ops.Requantize):
                    wanted.update(layer.inputs)
        self.layers = kept[::-1]

    def _fusable_clip(self, layer: Layer, maker: Layer | None) -> bool:
        return (
            isinstance(layer.op, ops.Requantize)
            and layer.inputs[0] in self.sole_reader
            and maker is not None
            and isinstance(maker.op, ops.Weighted | ops.Add)
        )

    def _fuse(self) -> None:
        """Join each conv or fc to its residual add, and both to the clip that follows."""
        makers: dict[str, Layer] = {}
        kept = []
        for layer in self.layers:
            if host := self._host(layer, makers):
                del makers[host.output]
                host.inputs += [name for name in layer.inputs if name != host.output]
                host.nodes += layer.nodes
                makers[host.output] = host
            elif not isinstance(layer.op, ops.Requantize) or self._keep(
                layer, self._lone_clip(layer, makers)
            ):
                makers[layer.output] = layer
                kept.append(layer)
        position = {node: index for index, node in enumerate(self.graph.nodes)}
        self.layers = sorted(kept, key=lambda layer: position[layer.nodes[-1]])

    def _lone_clip(self, layer: Layer, makers: Mapping[str, Layer]) -> str | None:
        assert layer.op is not None
        if layer.inputs[0] not in makers or layer.output in self.pinned:
            return "its input is computed in float"
        return self.target.objection(layer.op)

    def _host(self, layer: Layer, makers: Mapping[str, Layer]) -> Layer | None:
        hosts = [makers[name] for name in layer.inputs if name in makers and name in self.sole_reader]
        hosts = [host for host in hosts if not clip_of(host.nodes[-1], self.graph)]
        if isinstance(layer.op, ops.Add):
            # Of two convs, the one with the shorter path from the fork is the shortcut.
            hosts = [
                host for host in hosts if self._takes_residual(host, other_input(layer.inputs, host.output))
            ]
            return max(hosts, key=lambda host: host.inputs[0] in self.sole_reader, default=None)
        return next((host for host in hosts if self._fusable_clip(layer, host)), None)

    def _takes_residual(self, host: Layer, residual: str) -> bool:
        if not isinstance(host.op, ops.Weighted) or len(host.inputs) > 1:
            return False
        own, other = (self.graph.type_of(name).shape or () for name in (host.output, residual))
        sizes = zip(reversed(own), reversed(other), strict=False)
        is_broadcast = 0 < len(own) < len(other) or any(mine == 1 != theirs for mine, theirs in sizes)
        return not is_broadcast and not self.target.objection(host.op, residual=self.target.activations)

    def _can_end_in_float(self, layer: Layer) -> bool:
        if layer.only_moves_values or layer.op is None:
            return False
        residual = {"residual": self.target.activations} if layer.linear and layer.inputs[1:] else {}
        return not self.target.objection(layer.op, output="float32", **residual)

    def _share_encodings(self, tensors: list[str]) -> dict[str, str]:
        """Layers that only move values are plain copies if both sides have one encoding."""
        source = {name: name for name in tensors}
        private = set(source)  # Tensors whose encoding matters to no reader but their own.
        for layer in self.layers:
            if layer.keeps_encoding:
                source[layer.output] = source[layer.inputs[0]]
                if layer.inputs[0] not in private or layer.inputs[0] not in self.sole_reader:
                    private.discard(layer.output)
        joined: dict[str, str] = {}
        for layer in reversed(self.layers):
            if isinstance(layer.op, ops.Concat):
                parts = (name for name in layer.inputs if name in private and name in self.sole_reader)
                joined |= {source[name]: joined.get(layer.output, layer.output) for name in parts}
        return {name: joined.get(origin, origin) for name, origin in source.items()}
