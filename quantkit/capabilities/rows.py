"""The records of the matrix."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from quantkit.errors import QuantkitError

FactValue = str | int | bool

FactDomain = tuple[FactValue, ...] | None
"""The values that a fact can take, or None for any whole number."""


class MatrixError(QuantkitError):
    code = "bad_matrix"


@dataclass(frozen=True)
class Condition:
    """A limit on one fact of an op, with the reason that the user reads when it is broken."""

    fact: str
    reason: str
    one_of: tuple[FactValue, ...] | None = None
    min: int | None = None
    max: int | None = None
    multiple_of: int | None = None

    def holds(self, value: Any) -> bool:
        return (
            (self.one_of is None or value in self.one_of)
            and (self.min is None or value >= self.min)
            and (self.max is None or value <= self.max)
            and (self.multiple_of is None or value % self.multiple_of == 0)
        )

    @property
    def rule(self) -> str:
        limits = {
            "is": None if self.one_of is None else " or ".join(str(value).lower() for value in self.one_of),
            "is at least": self.min,
            "is at most": self.max,
            "is a multiple of": self.multiple_of,
        }
        stated = (f"{words} {limit}" for words, limit in limits.items() if limit is not None)
        return f"{self.fact} {' and '.join(stated)}"

    def __str__(self) -> str:
        return f"{self.rule}: {self.reason}"


@dataclass(frozen=True)
class KernelRow:
    id: str
    op: str
    dtypes: tuple[str, ...]
    requires: frozenset[str] = frozenset()
    conditions: tuple[Condition, ...] = ()
    max_error: int = 0
    error_reason: str = ""
    tolerance: float = 0.0
    """How far a float32 kernel may be from exact arithmetic, as a share of its largest result."""
    limits: tuple[Limit, ...] = ()
    nodes: tuple[str, ...] = ()
    """The ONNX op types that a target runs one by one, each between its own DQs and Q."""
    note: str = ""
    """What a user should know of its arithmetic."""

    @property
    def backend(self) -> str:
        return self.id.partition(".")[0]

    def broken(self, facts: Mapping[str, FactValue]) -> tuple[Condition, ...]:
        """The conditions that `facts` break. A fact that is not given breaks none."""
        return tuple(c for c in self.conditions if c.fact in facts and not c.holds(facts[c.fact]))


@dataclass(frozen=True)
class Gap:
    backend: str
    op: str
    dtypes: tuple[str, ...]
    reason: str


@dataclass(frozen=True)
class Limit:
    """A limit on shapes, which only a run knows. With no `backend` or `ops`, it holds for all."""

    name: str
    reason: str
    backend: str | None = None
    ops: tuple[str, ...] = ()
    max: int | None = None

    def applies(self, op: str, backend: str) -> bool:
        return self.backend in (None, backend) and (not self.ops or op in self.ops)

    def __str__(self) -> str:
        scope = ", ".join(self.ops) or "every op"
        scope += f" on {self.backend}" if self.backend else ""
        return f"{self.name}{'' if self.max is None else f' is at most {self.max}'} ({scope}): {self.reason}"


@dataclass(frozen=True)
class FileRules:
    """What a runtime asks of a file, beside its rows. quantkit's own backends have the defaults."""

    modes: tuple[str, ...] = ("static", "dynamic", "weight_only")
    activations: tuple[str, ...] = ("uint8", "int8", "uint16", "int16")
    """The first is the default."""
    symmetric: bool = False
    """Whether activations are. Weights always are."""
    reduce_range: tuple[str, ...] = ()
    """The groupings of layers whose sums can saturate unless their weights keep to 7 bits. An fc is dense."""
    dynamic_weights: str | None = None
    """The type of dynamic mode's weights, if not that of the activations."""
    bias: str = "int32"
    placement: str = "needed"
    """Where Q and DQ go: where integer ops need them, or "everywhere" that the runtime has a row."""
    bare_integers: bool = True
    """Whether a node other than a DQ may read an 8-bit constant."""
    filters_first: bool = False
    """Whether weight-only matrices with a scale for each filter are transposed only after their DQ."""
    second_operand: str | None = None
    """The type of the second of two activations that a MatMul reads, if it is always the same."""
    min_opset: int = 13
    max_opset: int | None = None
    min_range: float = 0.0
    fixed_ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """By op type. The upper end lies one step past the last level."""


@dataclass(frozen=True)
class BackendRow:
    """`default_gap` is a plug-in's reason for every cell that it does not mention."""

    name: str
    summary: str
    device: str = "cpu"
    default_gap: str = ""
    proof: str = ""
    """How a target's rows are tested."""
    rules: FileRules = FileRules()


@dataclass(frozen=True)
class Tables:
    """All that a matrix file states. `auto` holds patterns of kernel ids, the fastest first."""

    dtypes: tuple[str, ...]
    ops: Mapping[str, Mapping[str, FactDomain]]
    backends: Mapping[str, BackendRow]
    auto: tuple[str, ...]
    kernels: tuple[KernelRow, ...]
    gaps: tuple[Gap, ...]
    op_dtypes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    limits: Mapping[str, Limit] = field(default_factory=dict)
    targets: Mapping[str, Tables] = field(default_factory=dict)
    """Other runtimes that the quantizer writes for, each as tables in which it is the only backend."""

    def dtypes_of(self, op: str) -> tuple[str, ...]:
        """The types for which the op has cells."""
        return self.op_dtypes.get(op, self.dtypes)
