"""The graph: ONNX nodes in running order, with constants as NumPy arrays."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
from numpy.typing import NDArray

from quantkit.graph.tensors import Signature, TensorType


@dataclass(eq=False)
class Node:
    """An omitted optional input or output is "". `absorbed` names the user's nodes folded into this one."""

    op_type: str
    name: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, onnx.AttributeProto] = field(default_factory=dict)
    domain: str = ""
    absorbed: tuple[str, ...] = ()

    @staticmethod
    def make(
        op_type: str, name: str, inputs: Sequence[str], outputs: Sequence[str], **attributes: Any
    ) -> Node:
        node = Node(op_type, name, list(inputs), list(outputs))
        node.set(**attributes)
        return node

    @property
    def kind(self) -> str:
        """The op type, qualified outside the default domain so that it never passes for a standard op."""
        return f"{self.domain}.{self.op_type}" if self.domain else self.op_type

    def input(self, index: int) -> str:
        return self.inputs[index] if index < len(self.inputs) else ""

    def get(self, attribute: str, default: Any = None) -> Any:
        if attribute not in self.attributes:
            return default
        value = onnx.helper.get_attribute_value(self.attributes[attribute])
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def set(self, **attributes: Any) -> None:
        """Set attributes; None removes one."""
        for name, value in attributes.items():
            if value is None:
                self.attributes.pop(name, None)
            else:
                self.attributes[name] = onnx.helper.make_attribute(name, value)

    @cached_property
    def captured(self) -> tuple[str, ...]:
        """The outer tensors that the bodies of an If, Loop or Scan read. They cannot be renamed."""
        return tuple(
            dict.fromkeys(name for body in bodies(self.attributes.values()) for name in _free_names(body))
        )

    @property
    def reads(self) -> list[str]:
        return [name for name in (*self.inputs, *self.captured) if name]

    def copy(self) -> Node:
        return replace(
            self, inputs=list(self.inputs), outputs=list(self.outputs), attributes=dict(self.attributes)
        )


def bodies(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.GraphProto]:
    for attribute in attributes:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def _free_names(body: onnx.GraphProto) -> Iterator[str]:
    local = {"", *(value.name for value in body.input), *(tensor.name for tensor in body.initializer)}
    local.update(name for node in body.node for name in node.output)
    for node in body.node:
        nested = (name for inner in bodies(node.attribute) for name in _free_names(inner))
        yield from (name for name in (*node.input, *nested) if name not in local)
    yield from (value.name for value in body.output if value.name not in local)


@dataclass(eq=False)
class Graph:
    """Constants are shared between copies, so replace one rather than writing to it.

    `shell` is the model without nodes and weights: opsets, metadata, and the inputs and outputs as declared.
    `files` are those that it was read from, which saving never replaces.
    """

    nodes: list[Node]
    constants: dict[str, NDArray[Any]]
    shell: onnx.ModelProto
    types: dict[str, TensorType] = field(default_factory=dict)
    files: tuple[Path, ...] = ()
    _taken: set[str] = field(default_factory=set, init=False, repr=False)
    _suffixes: Counter[str] = field(default_factory=Counter, init=False, repr=False)

    @property
    def inputs(self) -> list[str]:
        return [value.name for value in self.shell.graph.input]

    @property
    def outputs(self) -> list[str]:
        return [value.name for value in self.shell.graph.output]

    @property
    def signature(self) -> Signature:
        return Signature({value.name: TensorType.from_proto(value.type) for value in self.shell.graph.input})

    @property
    def opset(self) -> int:
        return max((entry.version for entry in self.shell.opset_import if not entry.domain), default=0)

    def type_of(self, name: str) -> TensorType:
        """As of the last `infer_types`."""
        if name in self.constants:
            return TensorType(self.constants[name].dtype, self.constants[name].shape)
        return self.types.get(name) or TensorType()

    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    def consumers(self) -> defaultdict[str, list[Node]]:
        """The nodes that read each tensor, once for each time that they read it."""
        readers: defaultdict[str, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for name in node.reads:
                readers[name].append(node)
        return readers

    def fresh_name(self, wanted: str) -> str:
        """A name that no node or tensor has, and that this method has not given before."""
        if not self._taken:
            self._taken.update(self.inputs, self.constants)
            for node in self.nodes:
                self._taken.update([node.name, *node.outputs], _inner_names(node.attributes.values()))
        name = wanted
        while name in self._taken:
            self._suffixes[wanted] += 1
            name = f"{wanted}_{self._suffixes[wanted]}"
        self._taken.add(name)
        return name

    def forget_names(self) -> None:
        """Call after adding names that did not come from `fresh_name`."""
        self._taken.clear()

    def add_constant(self, wanted: str, value: NDArray[Any]) -> str:
        name = self.fresh_name(wanted)
        self.constants[name] = value
        return name

    def ancestors(self, names: Iterable[str]) -> list[Node]:
        """The nodes that these tensors depend on, in running order."""
        needed, kept = set(names), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.reads)
                kept.append(node)
        return kept[::-1]

    def prune(self) -> None:
        """Drop the nodes and constants that no output depends on."""
        self.nodes = self.ancestors(self.outputs)
        needed = {*self.outputs, *(name for node in self.nodes for name in node.reads)}
        self.constants = {name: value for name, value in self.constants.items() if name in needed}

    def copy(self) -> Graph:
        shell = onnx.ModelProto.FromString(self.shell.SerializeToString())
        nodes = [node.copy() for node in self.nodes]
        return Graph(nodes, dict(self.constants), shell, dict(self.types), self.files)


def _inner_names(attributes: Iterable[onnx.AttributeProto]) -> Iterator[str]:
    for body in bodies(attributes):
        yield from (value.name for value in body.input)
        yield from (tensor.name for tensor in body.initializer)
        for node in body.node:
            yield from (*node.output, *_inner_names(node.attribute))
