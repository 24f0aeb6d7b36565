"""Pairs the tensors of an int8 model with those of the float model that it was made from."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.backends.encoding import INTEGER_RANGES
from quantkit.errors import ModelError
from quantkit.graph.metadata import read_metadata
from quantkit.graph.model import Graph, Node
from quantkit.patterns.families import DEQUANTIZE, LINEAR, QUANTIZE
from quantkit.patterns.qdq import dequantized_weights

_LAYER_DEPTH = 8


@dataclass(frozen=True)
class FakeQuantize:
    """A Q and its DQ."""

    scale: float
    zero_point: int
    dtype: str

    @property
    def steps(self) -> int:
        low, high = INTEGER_RANGES[self.dtype]
        return high - low

    @property
    def range(self) -> tuple[float, float]:
        low, high = INTEGER_RANGES[self.dtype]
        return (low - self.zero_point) * self.scale, (high - self.zero_point) * self.scale

    def __call__(self, x: NDArray[Any]) -> NDArray[Any]:
        scale = np.float32(self.scale)
        rounded: NDArray[Any] = np.rint(np.clip(x, *self.range) / scale) * scale
        return rounded


@dataclass(frozen=True)
class Factors:
    """The quantizer's rescaling of a tensor's channels. `original` is its float name, if that is another.

    Values with several axes tile the tensor. `copies` says how often each float channel is repeated.
    """

    values: NDArray[np.float32]
    axis: int
    original: str = ""
    offsets: NDArray[np.float32] | None = None
    copies: NDArray[np.intp] | None = None

    def undo(self, x: NDArray[Any]) -> NDArray[Any]:
        x = x * self._against(self.values, x)
        if self.copies is not None:
            x = np.add.reduceat(x, self.copies.cumsum() - self.copies, -1) / self.copies.astype(x.dtype)
        elif self.offsets is not None:
            x = x + self._against(self.offsets, x)
        return np.asarray(x)

    def apply(self, x: NDArray[Any]) -> NDArray[Any]:
        if self.copies is not None and x.shape[-1:] == self.copies.shape:
            x = x.repeat(self.copies, axis=-1)
        elif self.offsets is not None:
            x = x - self._against(self.offsets, x)
        return np.asarray(x / self._against(self.values, x))

    def _against(self, values: NDArray[np.float32], x: NDArray[Any]) -> NDArray[np.float32]:
        if values.ndim == 1 and -x.ndim <= self.axis < x.ndim and x.shape[self.axis] == values.size:
            return values.reshape([-1 if axis == self.axis % x.ndim else 1 for axis in range(x.ndim)])
        if 1 < values.ndim == x.ndim and not np.mod(x.shape, values.shape).any():
            return np.tile(
                values, [n // m if m > 1 else 1 for n, m in zip(x.shape, values.shape, strict=True)]
            )
        raise ModelError("The models' channels differ; compare a model with the one that it was made from.")


@dataclass(frozen=True)
class Counterpart:
    """Where a layer ends. But for error, `original` in the float model is `tensor` times `factors`.

    `read_as` are the tensors through which later layers read it once it is quantized. The nodes named in
    `float_readers` read it before that.
    """

    node: str
    op: str
    tensor: str
    original: str
    factors: Factors | None
    quantizer: FakeQuantize | None
    read_as: tuple[str, ...]
    float_readers: tuple[str, ...]

    def to_float_model(self, x: NDArray[Any]) -> NDArray[Any]:
        return x if self.factors is None else self.factors.undo(x)

    def to_int8_model(self, x: NDArray[Any]) -> NDArray[Any]:
        return x if self.factors is None else self.factors.apply(x)


def counterparts(original: Graph, quantized: Graph) -> list[Counterpart]:
    """Every quantized activation, residual sum and output that the float model has too."""
    pairs = Pairing(original, quantized, rescaled_tensors(quantized))
    if pairs.found:
        pairs.add_float(_residual_sums(quantized))
    else:  # A dynamic model quantizes inside its layers, so these end where the float model's do.
        ends = dict(_ends_of_linear_layers(original, quantized))
        pairs.add_float(ends)
        for name in ends.keys() & pairs.found.keys():
            pairs.found[name] = replace(pairs.found[name], node=ends[name].name, op=ends[name].op_type)
    pairs.add_float(quantized.outputs)
    return pairs.in_running_order()


class Pairing:
    """Starts with the quantized activations. `found` is by their names in the quantized model."""

    def __init__(self, original: Graph, quantized: Graph, rescaled: Mapping[str, Factors]) -> None:
        self._original, self._quantized, self._rescaled = original, quantized, rescaled
        self._users_nodes = {node.name for node in original}
        self._known = {*original.inputs, *(name for node in original for name in node.outputs)}
        self.found: dict[str, Counterpart] = {}
        for node in quantized:
            if node.kind == QUANTIZE and (quantizer := _fake_quantize(node, quantized)):
                readers = quantized.consumers(node.outputs[0])
                self._add(node.inputs[0], quantizer, [x.outputs[0] for x in readers if x.kind == DEQUANTIZE])

    def add_float(self, names: Iterable[str]) -> None:
        """Those of these tensors that both models compute, and that are not quantized."""
        covered = {name for point in self.found.values() for name in (point.tensor, *point.read_as)}
        for name in names:
            kind = self._quantized.type_of(name)
            is_float = kind.dtype.kind == "f" if kind.dtype is not None else kind.container is None
            if self._quantized.producer(name) and name not in covered and is_float:
                self._add(name, None, ())

    def in_running_order(self) -> list[Counterpart]:
        graph = self._quantized
        return sorted(
            self.found.values(), key=lambda x: graph.position(n) if (n := graph.producer(x.tensor)) else -1
        )

    def _add(self, tensor: str, quantizer: FakeQuantize | None, read_as: Sequence[str]) -> None:
        graph, factors = self._quantized, self._rescaled.get(tensor)
        # Some quantizers give the float tensor's name to what comes out of the DQ.
        names = (tensor, *read_as, factors.original if factors else "")
        name = next((name for name in names if name in self._known), "")
        if not name or tensor in graph.constants:
            return
        if earlier := self.found.get(tensor):
            self.found[tensor] = replace(earlier, read_as=(*earlier.read_as, *read_as))
            return
        layer = _layer(tensor, graph)
        if layer[0] not in self._users_nodes and (own := self._original.producer(name)):
            layer = own.name, own.op_type  # The quantizer made the other up.
        readers = () if name in read_as else (node.name for node in graph.consumers(name))
        in_float = tuple(filter(self._users_nodes.__contains__, readers))
        self.found[tensor] = Counterpart(*layer, tensor, name, factors, quantizer, tuple(read_as), in_float)


def _residual_sums(graph: Graph) -> Iterator[str]:
    """A transformer's stay in float, and would carry one layer's error into the next one's own."""
    for node in graph:
        biases = (x for x in node.inputs if x in graph.constants or dequantized_weights(x, graph))
        if node.kind == "Add" and not any(biases):
            is_fork = len(graph.consumers(node.outputs[0])) > 1
            if is_fork and _layer(node.outputs[0], graph)[1] in LINEAR:
                yield node.outputs[0]


def _ends_of_linear_layers(original: Graph, quantized: Graph) -> Iterator[tuple[str, Node]]:
    """The first tensor after each conv or MatMul that both models have: a bias may have been folded in."""
    for node in original:
        if node.kind in LINEAR:
            end = node.outputs[0]
            while (
                not quantized.producer(end)
                and (after := original.sole_consumer(end))
                and after.kind not in LINEAR
            ):
                end = after.outputs[0]
            yield end, node


def rescaled_tensors(graph: Graph) -> dict[str, Factors]:
    try:
        entries = read_metadata(graph).get("rescaled", [])
        return {name: _factors(entry, name) for entry in entries for name in entry["tensors"]}
    except (LookupError, AttributeError, TypeError, ValueError, OverflowError) as error:
        raise ModelError("The int8 model's quantkit metadata is damaged; quantize it again.") from error


def _factors(entry: Mapping[str, Any], name: str) -> Factors:
    values = np.array(entry["factors"], np.float32).reshape(entry.get("shapes", {}).get(name, -1))
    offsets = np.array(entry["offsets"], np.float32).reshape(values.shape) if "offsets" in entry else None
    copies = None
    if repeated := dict(entry.get("copies", ())):
        if min(repeated.values()) < 1:
            raise ValueError("A channel has no copy.")
        copies = np.ones(values.size + len(repeated) - sum(repeated.values()), np.intp)
        copies[list(repeated)] = list(repeated.values())
    return Factors(values, int(entry["axis"]), str(entry.get("original", "")), offsets, copies)


def _fake_quantize(node: Node, graph: Graph) -> FakeQuantize | None:
    scale = graph.constants.get(node.inputs[1])
    zero = graph.constants.get(node.input(2)) if node.input(2) else np.zeros((), np.uint8)
    if scale is None or zero is None or scale.size != 1 or zero.dtype.name not in INTEGER_RANGES:
        return None
    return FakeQuantize(float(scale.item()), int(zero.item()), zero.dtype.name) if scale.item() > 0 else None


def _layer(tensor: str, graph: Graph) -> tuple[str, str]:
    """A layer goes by its conv or fc, which is what `exclude` takes, and not by the ReLU after it."""
    if not (producer := graph.producer(tensor)):
        return tensor, "input"
    nodes = [producer]
    for node in nodes:
        if node.kind in LINEAR:
            return node.name, node.op_type
        if len(nodes) < _LAYER_DEPTH and node.kind != DEQUANTIZE:
            nodes += filter(None, map(graph.producer, node.inputs))
    return nodes[0].name, nodes[0].op_type
