"""`Context`: what lowering knows about the tensors of a QDQ graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from quantkit.backends.encoding import NO_CLIP, Clip, Encoding
from quantkit.backends.operators import Op
from quantkit.graph.model import Graph, Node
from quantkit.patterns.activation import Chain, Chains
from quantkit.patterns.blocks import has_block_weights
from quantkit.patterns.families import ALIASES, DEQUANTIZE, QUANTIZERS
from quantkit.patterns.matching import dependent_tensors
from quantkit.patterns.sizes import ShapeTensors


@dataclass(frozen=True)
class Stored:
    """A float tensor of the file that is only a reading of the integer tensor `name`, through `reader`."""

    name: str
    encoding: Encoding
    reader: Node


@dataclass(frozen=True)
class Fused:
    """One op that does the work of `nodes`, the first of which names it.

    An `optional` op stands for nodes that are float in the file, which "auto" may leave to the float engine.
    """

    op: Op
    inputs: tuple[str, ...]
    output: str
    nodes: tuple[Node, ...]
    optional: bool = False

    @property
    def operands(self) -> tuple[str, ...]:
        """The inputs without those of which only the shape matters."""
        return self.inputs[: len(self.op.in_dtypes)]


@dataclass(frozen=True)
class Ending:
    """What becomes of an op's real result: it is clipped, stored as `out`, and named `output`."""

    output: str
    out: Encoding
    clip: Clip = NO_CLIP


class Context:
    """`runs_as_asked` tells whether the backend that was asked for takes an op."""

    def __init__(self, graph: Graph, runs_as_asked: Callable[[Op], bool]) -> None:
        self.graph, self.runs_as_asked = graph, runs_as_asked
        self.chains, self.from_shapes = Chains(graph), ShapeTensors(graph)
        self.from_kernels: set[str] = set()
        """The float tensors that a kernel is expected to write."""
        self.float_ops: dict[Node, list[Fused]] = {}
        """For a float node that follows a kernel, the float32 ops that give its result."""
        self.stored: dict[str, Stored] = {}
        """The float tensors that have a per-tensor integer form."""
        self.unstored: dict[str, str] = {}
        """For every other result of a DQ, why it has none."""

    @cached_property
    def is_weight_only(self) -> bool:
        layers = (node for node in self.graph if has_block_weights(node, self.graph))
        return not all(self.is_dequantized(node.inputs[0]) for node in layers)

    @cached_property
    def before_quantizers(self) -> set[Node]:
        """The nodes whose results reach a Q, or a weight-only layer, which quantizes them itself.

        After the last of those, a visit to the float engine splits nothing.
        """
        ends = (node for node in self.graph if node.kind in QUANTIZERS or has_block_weights(node, self.graph))
        return set(self.graph.ancestors([node.outputs[0] for node in ends]))

    @cached_property
    def after_quantizers(self) -> set[str]:
        """The tensors whose values depend on what a Q wrote."""
        return dependent_tensors(self.graph, lambda node: node.kind in QUANTIZERS)

    def is_dequantized(self, name: str) -> bool:
        """Whether a DQ makes the tensor, perhaps through a view."""
        node = self.graph.producer(name)
        if node is not None and node.kind in ALIASES:
            node = self.graph.producer(node.inputs[0])
        return name in self.stored or (node is not None and node.op_type == DEQUANTIZE)

    def stored_chain(self, last: Node) -> Chain | None:
        """The elementwise nodes that end here and start from a stored tensor, which one lookup can do."""
        return next((chain for chain in self.chains.ending_at(last) if chain.source in self.stored), None)

    def all_stored(self, names: Sequence[str]) -> list[Stored]:
        """All of these tensors as integers, or none."""
        return [self.stored[name] for name in names] if all(name in self.stored for name in names) else []
