"""Checks the options of `quantize`, and marks the nodes that `exclude` names."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from numbers import Real
from typing import Any

import numpy as np

from quantkit.backends.encoding import INTEGER_RANGES, WIDE
from quantkit.errors import OptionError, one_of
from quantkit.graph.model import Node
from quantkit.quantizer.calibration.ranges import METHODS
from quantkit.report.metrics import DEFAULT_MAX_ERROR


class _Default(float):
    """Equal to a number that the user gives, but not the same object."""


MAX_ERROR = _Default(DEFAULT_MAX_ERROR)


@dataclass(frozen=True, kw_only=True)
class Options:
    target: str
    activations: str | None
    """None leaves the choice to the target."""
    per_channel: bool
    mode: str
    effort: str
    method: str | None
    exclude: tuple[str, ...]
    weights: str = "int8"
    block_size: int = 32
    max_error: float | None = None
    reduce_range: bool | None = None

    def __post_init__(self) -> None:
        if self.activations is not None:
            one_of("activations", self.activations, tuple(INTEGER_RANGES))
        one_of("effort", self.effort, ("fast", "normal"))
        one_of("mode", self.mode, ("static", "dynamic", "weight_only"))
        self._check_weights()
        if self.activations in WIDE and self.mode != "static":
            raise OptionError(f"activations={self.activations!r} needs mode='static', and calibration data.")
        if self.method is not None:
            one_of("method", self.method, tuple(METHODS))
            if self.mode != "static":
                raise OptionError(
                    f"method chooses calibrated ranges, and {self.mode} mode has none; leave it out."
                )
        if not isinstance(self.per_channel, bool | np.bool_):
            raise OptionError(f"per_channel is {self.per_channel!r}; use True or False.")
        limit: object = self.max_error
        if limit is not None and (
            isinstance(limit, bool) or not (isinstance(limit, Real) and 0 < float(limit) < math.inf)
        ):
            raise OptionError(
                f"max_error is {limit!r}; use a share above 0, such as 0.1, or None for no limit."
            )
        if not isinstance(self.reduce_range, bool | None):
            raise OptionError(f"reduce_range is {self.reduce_range!r}; use True, False or None.")

    def _check_weights(self) -> None:
        one_of("weights", self.weights, ("int8", "int4"))
        if type(self.block_size) is not int or not 2 <= self.block_size < 1 << 31:
            raise OptionError(
                f"block_size is {self.block_size!r}; give a whole number of weights, such as 32."
            )
        if self.mode != "weight_only" and (self.weights, self.block_size) != ("int8", 32):
            raise OptionError("weights and block_size are for mode='weight_only'; set it, or leave them out.")
        if self.mode == "weight_only" and not self.per_channel:
            raise OptionError("Weight-only mode has a scale for each block; leave per_channel out.")
        if self.mode == "weight_only" and self.activations:
            raise OptionError("Weight-only mode keeps activations in float; leave activations out.")
        if self.mode == "weight_only" and self.reduce_range:
            raise OptionError(
                "Weight-only mode computes in float, so nothing saturates; leave reduce_range out."
            )

    def excludes(self, node: Node) -> bool:
        """For a node inside a body, which keeps no mark."""
        return any(x in (node.name, node.op_type) or fnmatchcase(node.name, x) for x in self.exclude)

    def to_dict(self) -> dict[str, Any]:
        unused = () if self.mode == "weight_only" else ("weights", "block_size")
        fields = {name: value for name, value in asdict(self).items() if name not in unused}
        fields["max_error"] = self.max_error and float(self.max_error)
        return fields | {"per_channel": bool(self.per_channel), "exclude": list(self.exclude)}


def as_patterns(exclude: object) -> tuple[str, ...]:
    patterns = (
        tuple(exclude) if isinstance(exclude, Iterable) and not isinstance(exclude, str) else (exclude,)
    )
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise OptionError(f"exclude is {exclude!r}; give a list of node names, globs or op types.")
    return tuple(sorted(map(str, patterns)))


def mark_excluded(nodes: Sequence[Node], patterns: Iterable[str]) -> None:
    for pattern in patterns:
        # A name such as "layer[0]" means itself before it means a glob.
        matches = [node for node in nodes if pattern in (node.name, node.op_type)]
        matches = matches or [node for node in nodes if fnmatchcase(node.name, pattern)]
        if not matches:
            examples = ", ".join(repr(node.name) for node in nodes[:3])
            raise OptionError(
                f"exclude has {pattern!r}, which matches no node; "
                f"use an op type, a glob, or a node's name such as {examples}."
            )
        for node in matches:
            node.excluded = f"excluded by {pattern!r}"
