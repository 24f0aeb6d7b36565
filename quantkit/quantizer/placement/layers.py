"""What placement produces: layers, each a few nodes that run as one integer op, and their tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from quantkit.backends import operators as ops
from quantkit.graph.model import Node
from quantkit.patterns.linear import Linear
from quantkit.quantizer.spec import QuantSpec
from quantkit.quantizer.weights.nearest import EmbeddingTable


@dataclass(eq=False)
class Layer:
    """Its `inputs` are quantized, and nothing inside it is; nor is a `float_residual` that it adds.

    `op` describes the step with placeholders for its numbers. A view has none. The `probabilities` that
    a MatMul reads are not among its inputs: each row of them gets a scale as the model runs.
    """

    nodes: list[Node]
    inputs: list[str]
    op: ops.Op | None
    linear: Linear | None = None
    embedding: EmbeddingTable | None = None
    float_residual: str | None = None
    probabilities: str | None = None
    stored: QuantSpec | None = None
    """The form of the weights, in a layer that has nothing else quantized."""
    reason: str | None = None
    """Why that form is not the one that was asked for."""
    constants: list[str] = field(default_factory=list)
    """Operands that are not weights, but are stored as activations are."""
    mask: str | None = None
    """An input that hides scores from a softmax."""

    @property
    def name(self) -> str:
        return self.nodes[0].name

    @property
    def dtype(self) -> str:
        """What the report calls it."""
        return self.stored.dtype if self.stored else "int8"

    @property
    def outputs(self) -> list[str]:
        """Only a Split has several."""
        return [name for name in self.nodes[-1].outputs if name]

    @property
    def output(self) -> str:
        return self.nodes[-1].outputs[0]

    @property
    def has_activation(self) -> bool:
        """Whether a hard-swish or GELU follows the conv or fc."""
        return isinstance(self.op, ops.Weighted) and self.op.gate is not None

    @property
    def keeps_encoding(self) -> bool:
        """Whether the output holds only values that the input's encoding can store."""
        if isinstance(self.op, ops.Resize):
            return self.op.mode == "nearest"
        return self.op is None or isinstance(self.op, ops.Preserving | ops.Requantize)

    @property
    def only_moves_values(self) -> bool:
        return self.keeps_encoding or isinstance(self.op, ops.Concat)


@dataclass(frozen=True)
class Placement:
    """`quantized` maps each tensor that gets a Q to the tensor whose values decide its encoding.

    A `integer_only` tensor has no float form, so that float nodes, too, read its dequantized values.
    `float_nodes` gives the reason for each node that stays in float, by its name.
    """

    layers: list[Layer] = field(default_factory=list)
    float_nodes: dict[str, str] = field(default_factory=dict)
    quantized: dict[str, str] = field(default_factory=dict)
    integer_only: set[str] = field(default_factory=set)

    @cached_property
    def observed(self) -> list[str]:
        return list(dict.fromkeys(self.quantized.values()))

    @cached_property
    def weighted(self) -> list[Layer]:
        return [layer for layer in self.layers if layer.linear]

    @cached_property
    def readers(self) -> defaultdict[str, list[Layer]]:
        """By observed tensor, the layers that read it, or one with its encoding."""
        return self._users(lambda layer: layer.inputs)

    @cached_property
    def writers(self) -> defaultdict[str, list[Layer]]:
        return self._users(lambda layer: layer.outputs)

    def _users(self, tensors: Callable[[Layer], list[str]]) -> defaultdict[str, list[Layer]]:
        users = defaultdict(list)
        for layer in self.layers:
            for name in dict.fromkeys(filter(None, map(self.quantized.get, tensors(layer)))):
                users[name].append(layer)
        return users
