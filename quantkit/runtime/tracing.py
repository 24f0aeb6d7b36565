"""What lowering knows about the tensors of a QDQ graph."""

from __future__ import annotations

from dataclasses import dataclass

from quantkit.backends.encoding import Encoding
from quantkit.backends.operators import Op
from quantkit.graph.metadata import float_reasons
from quantkit.graph.model import Graph, Node


@dataclass(frozen=True)
class Stored:
    """A float tensor of the file that is only a reading of the integer tensor `name`, through `reader`."""

    name: str
    encoding: Encoding
    reader: Node


@dataclass(frozen=True)
class Fused:
    """One op that does the work of `nodes`, the first of which names it."""

    op: Op
    inputs: tuple[str, ...]
    output: str
    nodes: tuple[Node, ...]


class Trace:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.producers = graph.producers()
        self.consumers = graph.consumers()
        self.outputs = set(graph.outputs)
        self.kept_in_float = float_reasons(graph)
        self.stored: dict[str, Stored] = {}
        """The float tensors that have a per-tensor integer form."""
        self.unstored: dict[str, str] = {}
        """For every other result of a DQ, why it has none."""
        shapes = (kind.shape or () for kind in graph.signature.inputs.values())
        self.input_dims = {dim for shape in shapes for dim in shape if isinstance(dim, str)}

    def private_producer(self, name: str) -> Node | None:
        """The node that makes a tensor which one reader alone sees, so that the two may fuse."""
        node = self.producers.get(name)
        private = len(self.consumers[name]) == 1 and name not in self.outputs
        return node if node and private and node.name not in self.kept_in_float else None

    def is_weight(self, node: Node) -> bool:
        return node.kind == "DequantizeLinear" and all(name in self.graph.constants for name in node.reads)

    def is_dequantized(self, name: str) -> bool:
        node = self.producers.get(name)
        if node is not None and node.kind == "Transpose" and name not in self.stored:
            node = self.producers.get(node.inputs[0])
        return name in self.stored or (node is not None and node.op_type == "DequantizeLinear")
