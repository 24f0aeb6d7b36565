"""`Target`: what a file's backend or runtime runs quantized, by the matrix and never by this machine."""

from __future__ import annotations

from copy import copy
from dataclasses import replace

from quantkit.backends.encoding import Encoding
from quantkit.backends.operators import Facts, Op
from quantkit.backends.operators.blocks import block_layout
from quantkit.capabilities.matrix import Support, capabilities
from quantkit.errors import OptionError, one_of
from quantkit.quantizer.spec import QuantSpec

INT32_MAX = 2**31 - 1


class Target:
    """Weights and embeddings have their output channels, or rows, on axis 0."""

    def __init__(
        self,
        name: str,
        activations: str | None = None,
        per_channel: bool = True,
        weights: str = "int8",
        block_size: int = 32,
        reduce_range: bool | None = None,
    ) -> None:
        matrix = capabilities()
        self.name = one_of("target", name, (*matrix.backend_names(), *matrix.tables.targets))
        self._matrix, self._reduce_range = matrix.holding(name), reduce_range
        self._matrix.require_known(name)
        self.rules = rules = self._matrix.rules(name)
        self.node_rows = self._matrix.node_rows(name)
        self.require("activations", activations or rules.activations[0], rules.activations)
        if activations and not (support := self._matrix.supports("dequantize", name, activations)):
            raise OptionError(
                f"activations is {activations!r}, which target {name!r} cannot run: {support.reason}. "
                "Use another type, or target='native'."
            )
        self.activations = QuantSpec(activations or rules.activations[0], rules.symmetric)
        self.weights = QuantSpec("int8", symmetric=True, axis=0 if per_channel else None)
        self.embeddings = QuantSpec("int8", symmetric=True, axis=0)
        self.block_weights = QuantSpec(weights, symmetric=True, axis=1, block_size=block_size)
        """Of fc layers in weight-only mode."""

    @property
    def quantizes_everywhere(self) -> bool:
        return self.rules.placement == "everywhere"

    @property
    def dynamic_weights(self) -> str:
        """The type in which dynamic mode stores weights."""
        return self.rules.dynamic_weights or self.activations.dtype

    @property
    def row_encoding(self) -> Encoding:
        """In dynamic mode, of a row that has been divided by its largest magnitude."""
        return replace(self.activations, symmetric=True).encoding(-1, 1)

    @property
    def placeholder(self) -> Encoding:
        """Stands for an encoding that calibration has yet to choose."""
        return Encoding.of(self.activations.dtype, 1.0)

    def with_activations(self, dtype: str) -> Target:
        changed = copy(self)
        changed.activations = replace(self.activations, dtype=dtype)
        return changed

    def require(self, option: str, value: str, allowed: tuple[str, ...]) -> None:
        if value not in allowed:
            choices = " or ".join(map(repr, allowed))
            raise OptionError(f"{option} is {value!r}, which target {self.name!r} cannot run; use {choices}.")

    def objection(self, op: Op, dtype: str | None = None, **changes: str) -> str | None:
        """Why the target cannot run `op`, in another type or with some facts changed; None if it can."""
        dtype = dtype or op.cell_dtype
        support = self._support(op.name, dtype, op.facts() | changes)
        kind = f"{op.name} (an activation function)" if op.name in ("lookup", "gate") else op.name
        refusal = f"{self.name} cannot run this {kind} in {dtype}"
        return None if support else f"{refusal}: {support.reason}"

    def weights_of(self, op: Op) -> QuantSpec:
        """With a reduced range as the user asks, or else if the op's sums could saturate."""
        asked, saturates = self._reduce_range, op.facts().get("grouping", "dense") in self.rules.reduce_range
        return replace(self.weights, reduce_range=saturates if asked is None else asked)

    def block_objection(self, spec: QuantSpec, features: int) -> str | None:
        """Why the target cannot run a weight-only layer with so many features; None if it can."""
        size = spec.block_size or features
        facts: Facts = {"weights": spec.dtype, "weight_zero_point": False, "block_size": size}
        return self._support("block_fc", "float32", facts | {"blocks": block_layout(features, size)}).reason

    def require_blocks(self) -> None:
        spec = self.block_weights
        assert spec.block_size
        if objection := self.block_objection(spec, 2 * spec.block_size):
            raise OptionError(
                f"Target {self.name!r} cannot run {spec.dtype} weights in blocks of {spec.block_size}: "
                f"{objection}. Use another block_size, or another target."
            )

    def fuses_attention(self, dtype: str) -> bool:
        return bool(self._matrix.supports("attention", self.name, dtype))

    def accumulator_limit(self, op: Op) -> int:
        conditions = self._support(op.name, op.cell_dtype, op.facts()).conditions
        limits = (c.max for c in conditions if c.fact == "accumulator_bound" and c.max is not None)
        return min(limits, default=INT32_MAX)

    def _support(self, op: str, dtype: str, facts: Facts) -> Support:
        # The weights' scales are chosen later, so as to meet `accumulator_limit`.
        known = {name: value for name, value in facts.items() if name != "accumulator_bound"}
        return self._matrix.supports(op, self.name, dtype, **known)
