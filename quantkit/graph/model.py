"""The graph: ONNX nodes in topological order, with use-def links and with constants as NumPy arrays.

A tensor goes by its name, as it does in the file and in a backend. The links belong to the graph, and nothing
points back at it, so a graph and its weights are freed as soon as they are dropped.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Final

import onnx
from numpy.typing import NDArray

from quantkit.graph.files.mapping import MappedFiles
from quantkit.graph.tensors import Signature, TensorType


@dataclass(eq=False, slots=True)
class Node:
    """An omitted optional input or output is "". Change inputs and outputs with `Graph.rewire`."""

    op_type: str
    name: str
    inputs: Final[tuple[str, ...]]
    outputs: Final[tuple[str, ...]]
    attributes: dict[str, onnx.AttributeProto] = field(default_factory=dict)
    domain: str = ""
    captured: tuple[str, ...] = ()
    """The outer tensors that the bodies of an If, Loop or Scan read."""
    absorbed: tuple[str, ...] = ()
    """The names of the user's nodes that were folded into this one."""
    excluded: str = ""
    """Why the user or a budget keeps the node in float, if one does. No pass or pattern may absorb it."""
    unknown_attributes: tuple[str, ...] = ()
    """Those that ONNX added after the patterns were written."""

    @staticmethod
    def make(
        op_type: str, name: str, inputs: Sequence[str], outputs: Sequence[str], **attributes: Any
    ) -> Node:
        node = Node(op_type, name, tuple(inputs), tuple(outputs))
        node.set(**attributes)
        return node

    @staticmethod
    def from_proto(proto: onnx.NodeProto) -> Node:
        attributes = {attribute.name: attribute for attribute in proto.attribute}
        captured = tuple(dict.fromkeys(captured_names(proto.attribute)))
        inputs, outputs = tuple(proto.input), tuple(proto.output)
        return Node(proto.op_type, proto.name, inputs, outputs, attributes, proto.domain, captured)

    @property
    def kind(self) -> str:
        """The op type, qualified by any domain or unknown attributes so that no pattern matches it."""
        if self.unknown_attributes:
            return f"{self.op_type} with {', '.join(self.unknown_attributes)}"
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

    @property
    def reads(self) -> list[str]:
        return [name for name in (*self.inputs, *self.captured) if name]

    def copy(self) -> Node:
        return replace(self, attributes=dict(self.attributes))


def bodies(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.GraphProto]:
    for attribute in attributes:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def captured_names(attributes: Iterable[onnx.AttributeProto]) -> Iterator[str]:
    """The names that the bodies among these attributes read from an outer scope."""
    for body in bodies(attributes):
        local = {"", *(value.name for value in body.input), *(tensor.name for tensor in body.initializer)}
        local.update(name for node in body.node for name in node.output)
        for node in body.node:
            yield from (name for name in (*node.input, *captured_names(node.attribute)) if name not in local)
        yield from (value.name for value in body.output if value.name not in local)


@dataclass(eq=False, slots=True)
class Value:
    """A tensor's links. `consumers` has a node once for each time that it reads the tensor, in any order."""

    producer: Node | None = None
    consumers: list[Node] = field(default_factory=list)
    captures: int = 0
    is_output: bool = False

    @property
    def is_pinned(self) -> bool:
        """Whether the tensor must keep its name and its values, for the model's user or for a subgraph."""
        return self.is_output or self.captures > 0

    @property
    def is_used(self) -> bool:
        return self.is_output or bool(self.consumers)


_UNLINKED = Value()


class Graph:
    """Constants are shared between copies, so replace one rather than writing to it.

    `shell` is the model without nodes and weights: opsets, metadata, and the inputs and outputs as declared.
    `files` are those that it was read from, which saving never replaces. Constants may view those `mapped`.
    `defaults` are the declarations of the inputs that are among the constants, because they have a default.
    """

    def __init__(
        self,
        nodes: Iterable[Node],
        constants: dict[str, NDArray[Any]],
        shell: onnx.ModelProto,
        types: dict[str, TensorType] | None = None,
        files: tuple[Path, ...] = (),
    ) -> None:
        self.constants, self.shell, self.files = constants, shell, files
        self.types = {} if types is None else types
        self.defaults: dict[str, onnx.ValueInfoProto] = {}
        self.mapped: MappedFiles | None = None
        self._suffixes = Counter[str]()
        self.reset(nodes)

    def reset(self, nodes: Iterable[Node]) -> None:
        """Start again from these nodes, in this order."""
        self._links: defaultdict[str, Value] | None = None
        # A ring of the nodes, closed by None.
        self._next: dict[Node | None, Node | None] = {None: None}
        self._previous: dict[Node | None, Node | None] = {None: None}
        self._positions: dict[Node, int] | None = None
        self._taken: set[str] = set()
        for node in nodes:
            self.insert_before(None, node)

    def __iter__(self) -> Iterator[Node]:
        """Safe during edits: it leaves out the nodes that are inserted or removed on the way."""
        return (node for node in self.nodes if node in self._next)

    @property
    def nodes(self) -> tuple[Node, ...]:
        nodes, node = [], self._next[None]
        while node:
            nodes.append(node)
            node = self._next[node]
        return tuple(nodes)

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

    @property
    def _values(self) -> defaultdict[str, Value]:
        """Linked on first use, so that a graph that is only run or saved pays nothing for it."""
        if self._links is None:
            self._links = defaultdict(Value, {name: Value(is_output=True) for name in self.outputs})
            for node in self.nodes:
                self._link(node)
        return self._links

    def value(self, name: str) -> Value:
        return self._values.get(name, _UNLINKED)

    def producer(self, name: str, *kinds: str) -> Node | None:
        """The node that writes the tensor, provided that it is of one of `kinds` if any are given."""
        node = self.value(name).producer
        return node if node and (not kinds or node.kind in kinds) else None

    def consumers(self, name: str) -> Sequence[Node]:
        return tuple(self.value(name).consumers)

    def sole_consumer(self, name: str, ignoring: Collection[str] = ()) -> Node | None:
        """The node that reads the tensor once, if nothing else needs it but the kinds in `ignoring`."""
        value = self.value(name)
        nodes = [n for n in value.consumers if n.kind not in ignoring] if ignoring else value.consumers
        return nodes[0] if len(nodes) == 1 and not value.is_pinned else None

    def pinned(self) -> set[str]:
        return {name for name, value in self._values.items() if value.is_pinned}

    def position(self, node: Node) -> int:
        """A sort key for topological order. The first call after an insertion numbers all the nodes."""
        if self._positions is None:
            self._positions = {node: index for index, node in enumerate(self.nodes)}
        return self._positions[node]

    def successor(self, node: Node) -> Node | None:
        return self._next[node]

    def insert_before(self, anchor: Node | None, node: Node) -> None:
        """With no anchor, append."""
        previous = self._previous[anchor]
        self._next[previous] = self._previous[anchor] = node
        self._previous[node], self._next[node], self._positions = previous, anchor, None
        self._link(node)

    def remove(self, *nodes: Node) -> None:
        """Their consumers go on reading the same names, which the caller must produce in another way."""
        for node in nodes:
            previous, following = self._previous.pop(node), self._next.pop(node)
            self._next[previous], self._previous[following] = following, previous
            self._unlink(node)

    def rewire(
        self, node: Node, *, inputs: Iterable[str] | None = None, outputs: Iterable[str] | None = None
    ) -> None:
        inputs = node.inputs if inputs is None else tuple(inputs)
        outputs = node.outputs if outputs is None else tuple(outputs)
        if (inputs, outputs) != (node.inputs, node.outputs):
            self._unlink(node)
            node.inputs, node.outputs = inputs, outputs  # type: ignore[misc]
            self._link(node)

    def set_input(self, node: Node, index: int, name: str) -> None:
        """`index` may be one past the last input."""
        self.rewire(node, inputs=(*node.inputs[:index], name, *node.inputs[index + 1 :]))

    def replace_uses(self, old: str, new: str, consumers: Iterable[Node] | None = None) -> None:
        """Make these consumers of `old`, or else all of them, read `new`."""
        for node in self.consumers(old) if consumers is None else consumers:
            self.rewire(node, inputs=(new if name == old else name for name in node.inputs))

    def rename(self, old: str, new: str) -> None:
        """Rename a node's output that is not pinned."""
        node = self._values[old].producer
        assert node and not self._values[old].is_pinned
        self.rewire(node, outputs=(new if name == old else name for name in node.outputs))
        self.replace_uses(old, new)

    def _link(self, node: Node) -> None:
        if (links := self._links) is None:
            return
        for name in node.reads:
            links[name].consumers.append(node)
        for name in node.captured:
            links[name].captures += 1
        for name in filter(None, node.outputs):
            links[name].producer = node

    def _unlink(self, node: Node) -> None:
        if (links := self._links) is None:
            return
        for name in node.reads:
            links[name].consumers.remove(node)
        for name in node.captured:
            links[name].captures -= 1
        for name in node.outputs:
            if self.value(name).producer is node:  # Its replacement may have taken over already.
                links[name].producer = None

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

    def add_constant(self, wanted: str, value: NDArray[Any]) -> str:
        name = self.fresh_name(wanted)
        self.constants[name] = value
        return name

    def ancestors(self, names: Iterable[str]) -> list[Node]:
        """The nodes that these tensors depend on, in topological order."""
        needed, kept = set(names), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.reads)
                kept.append(node)
        return kept[::-1]

    def prune(self) -> None:
        """Drop the nodes and constants that no output depends on."""
        for node in reversed(self.nodes):
            if not any(self.value(name).is_used for name in node.outputs):
                self.remove(node)
        self.constants = {name: array for name, array in self.constants.items() if self.value(name).is_used}
        for name in [name for name, value in self._values.items() if not (value.producer or value.is_used)]:
            del self._values[name]

    def copy(self) -> Graph:
        shell = onnx.ModelProto.FromString(self.shell.SerializeToString())
        nodes = [node.copy() for node in self.nodes]
        graph = Graph(nodes, dict(self.constants), shell, dict(self.types), self.files)
        graph.defaults.update(self.defaults)
        graph.mapped = self.mapped
        return graph

    def release(self) -> None:
        """Free the memory of the mapped weights that have been read. Call it between layers."""
        if self.mapped:
            self.mapped.release()

    def detach(self) -> None:
        """Stop depending on the mapped files."""
        if self.mapped:
            self.constants = {name: self.mapped.detached(x) for name, x in self.constants.items()}
            self.mapped = None


def _inner_names(attributes: Iterable[onnx.AttributeProto]) -> Iterator[str]:
    for body in bodies(attributes):
        yield from (value.name for value in body.input)
        yield from (tensor.name for tensor in body.initializer)
        for node in body.node:
            yield from (*node.output, *_inner_names(node.attribute))
