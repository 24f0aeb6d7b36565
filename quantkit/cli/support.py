"""The capability matrix laid out as ops by backends: as text, as Markdown and as JSON."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass
from typing import Any

from quantkit.capabilities.matrix import capabilities
from quantkit.capabilities.rows import KernelRow, Limit
from quantkit.errors import BackendUnavailableError
from quantkit.report.text import columns, plain

_GENERATED = "<!-- Generated from capability_matrix.yaml by `make docs`. -->"


def built_in() -> list[str]:
    """Only plug-ins have a default gap."""
    return [row.name for row in capabilities().tables.backends.values() if not row.default_gap]


def targets() -> list[str]:
    return list(capabilities().tables.targets)


def absence(backend: str) -> str | None:
    """Why the backend does not work on this machine, or None if it does. A target need not."""
    if backend in targets():
        return None
    try:
        with redirect_stdout(sys.stderr):  # A plug-in may print as it loads.
            capabilities().backend(backend)
    except BackendUnavailableError as error:
        return error.message
    return None


@dataclass(frozen=True)
class Cell:
    backend: str
    op: str
    dtype: str

    @property
    def rows(self) -> tuple[KernelRow, ...]:
        return capabilities().holding(self.backend).rows(self.op, self.backend, self.dtype)

    def status(self, *, here: bool = True) -> tuple[str, str | None]:
        """With its reason. Unless `here`, this machine is not asked."""
        matrix, here = capabilities().holding(self.backend), here and self.backend not in targets()
        if here and self.backend not in built_in() and (reason := absence(self.backend)):
            return "unavailable", reason  # What a broken plug-in claims is unknown.
        if not self.rows:
            return "unsupported", matrix.objection(self.op, self.backend, self.dtype, {})
        obstacles = [matrix.obstacle(row) if here else None for row in self.rows]
        return ("unavailable", obstacles[-1]) if all(obstacles) else ("supported", None)

    def limits(self) -> list[str]:
        support = capabilities().supports(self.op, self.backend, self.dtype)
        inexact = (f"may be {row.max_error} off: {row.error_reason}" for row in self.rows if row.max_error)
        approximate = (
            f"within {row.tolerance:g} of exact arithmetic, as a share of the largest result"
            for row in self.rows
            if row.tolerance and self.dtype == "float32"
        )
        nodes = (f"only for {', '.join(row.nodes)}" for row in self.rows if row.nodes)
        notes = (row.note for row in self.rows if row.note)
        return [*map(str, support.conditions), *notes, *inexact, *approximate, *nodes]

    def to_dict(self) -> dict[str, Any]:
        status, reason = self.status()
        conditions = capabilities().supports(self.op, self.backend, self.dtype).conditions
        return vars(self) | {
            "status": status,
            "reason": reason,
            "kernels": [row.id for row in self.rows],
            "conditions": [{"fact": c.fact, "rule": c.rule, "reason": c.reason} for c in conditions],
        }


@dataclass(frozen=True)
class Grid:
    backends: Sequence[str]
    ops: Sequence[str]

    def __post_init__(self) -> None:
        for name in self.backends:
            if name not in built_in():
                absence(name)  # Loading a plug-in adds its rows to the matrix.

    def cells(self) -> list[Cell]:
        dtypes = {name: capabilities().holding(name).tables.dtypes_of for name in self.backends}
        return [Cell(name, op, dtype) for name in dtypes for op in self.ops for dtype in dtypes[name](op)]

    def claims(self) -> list[tuple[KernelRow, str]]:
        return [(row, cell.dtype) for cell in self.cells() for row in cell.rows]

    def shape_limits(self) -> list[Limit]:
        met = {limit for row, _ in self.claims() for limit in row.limits}
        return [limit for limit in capabilities().tables.limits.values() if limit in met]

    def to_dict(self) -> dict[str, Any]:
        backends = [
            {"name": name, "summary": _summary(name), "available": not absence(name), "reason": absence(name)}
            for name in self.backends
        ]
        cells = [cell.to_dict() for cell in self.cells()]
        return {"backends": backends, "cells": cells, "limits": list(map(asdict, self.shape_limits()))}

    def __str__(self) -> str:
        return "\n".join(self._text())

    def _text(self) -> Iterator[str]:
        for name in self.backends:
            yield plain(f"{name}: {_summary(name)}")
            if reason := absence(name):
                yield plain(f"  unavailable here: {reason}")
            elif name not in targets() and (features := capabilities().backend(name).features()):
                yield plain(f"  here: {', '.join(sorted(features))}")
        rows, notes = self._rows(here=True)
        yield "\n" + columns(["op", *self.backends], rows) + "\n"
        yield from (plain(f"[{number}] {note}") for number, note in enumerate(notes, 1))
        if limits := self.shape_limits():
            yield "\nLimits on shapes:"
            yield from (f"- {limit}" for limit in limits)

    def to_markdown(self) -> str:
        kernels = [
            [f"`{row.id}`", ", ".join(sorted(row.requires)), "; ".join(c.rule for c in row.conditions)]
            for row in dict.fromkeys(row for row, _ in self.claims())
        ]
        parts = [
            f"{_GENERATED}\n# Supported ops",
            "What each backend can run, by the dtype of the activations. `quantkit capability-report` shows\n"
            "what of this works on your machine.",
            *self._markdown_cells("##"),
            "## Limits on shapes",
            "Only a run shows that one of these is broken. Unless its reason says otherwise, that run falls\n"
            "back to the float engine.",
            "\n".join(f"- {limit}" for limit in self.shape_limits()),
            "## Kernels",
            "Within a backend, the first kernel that the machine and the op allow is the one that runs.",
            _markdown_table(["Kernel", "Needs", "Only where"], kernels),
        ]
        return "\n\n".join(parts)

    def targets_to_markdown(self) -> str:
        heading = "What each runtime that `quantize` can [write for](targets.md) keeps in integers."
        return "\n\n".join(["## Targets", heading, *self._markdown_cells("###")])

    def _markdown_cells(self, level: str) -> list[str]:
        rows, notes = self._rows(here=False)
        return [
            "\n".join(f"- `{name}`: {_summary(name)}" for name in self.backends),
            _markdown_table(["Op", *self.backends], rows),
            f"{level} Conditions and gaps",
            "\n".join(f"{number}. {note}" for number, note in enumerate(notes, 1)),
        ]

    def _rows(self, *, here: bool) -> tuple[list[list[str]], list[str]]:
        """The table's text, and the notes that it refers to by number."""
        notes: dict[str, int] = {}

        def entry(backend: str, op: str) -> str:
            dtypes: dict[str, list[str]] = {"supported": [], "unavailable": [], "unsupported": []}
            numbers = set()
            for cell in Grid([backend], [op]).cells():
                status, reason = cell.status(here=here)
                dtypes[status].append(cell.dtype)
                # The reason for a backend that is missing altogether stands once, above the table.
                told = status == "unavailable" and reason == absence(backend)
                remarks = ([reason] if reason and not told else []) + cell.limits()
                numbers |= {notes.setdefault(remark, len(notes) + 1) for remark in remarks}
            text = " ".join(dtypes["supported"]) or ("unavailable" if dtypes["unavailable"] else "no")
            return f"{text} [{','.join(map(str, sorted(numbers)))}]" if numbers else text

        by_backend = [[entry(backend, op) for op in self.ops] for backend in self.backends]
        return [list(row) for row in zip(self.ops, *by_backend, strict=True)], list(notes)


def _summary(backend: str) -> str:
    row = capabilities().holding(backend).tables.backends[backend]
    return f"{row.summary}; {row.proof}" if row.proof else row.summary


def _markdown_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)
