"""Reads matrix files, and refuses anything in them that is unknown, repeated or unexplained."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, TypeVar, cast

import yaml

from quantkit.capabilities.rows import (
    BackendRow,
    Condition,
    FactDomain,
    FileRules,
    Gap,
    KernelRow,
    Limit,
    MatrixError,
    Tables,
)

if TYPE_CHECKING:
    from quantkit.capabilities import structure

T = TypeVar("T")

PORTABLE = "portable"
"""The entry of `isas` that needs no feature."""


class _UniqueKeyLoader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """PyYAML would let a repeated key overwrite the first in silence."""

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        # A mapping that others merge is flattened again, by when its overrides look like repeats.
        if not hasattr(node, "checked"):
            vars(node)["checked"] = True
            keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
            _refuse_repeats(keys, f"line {node.start_mark.line + 1}: key")
        super().flatten_mapping(node)


def parse_matrix(text: str) -> Tables:
    from quantkit.capabilities import structure

    return _tables(structure.checked(_load(text), structure.MatrixFile, "the matrix"))


def parse_own_matrix(text: str) -> Tables:
    """For the file that quantkit ships, whose structure the tests check. So no session waits for pydantic."""
    return _tables(_load(text))


def add_plugin(tables: Tables, name: str, text: str) -> Tables:
    """`tables` with one more backend, from the YAML that a plug-in supplies."""
    from quantkit.capabilities import structure

    guest = structure.checked(_load(text), structure.Guest, f"the matrix of {name}")
    backend = BackendRow(name, guest.get("summary", "a plug-in"), default_gap=guest["default_gap"])
    return _with_rows(replace(tables, backends={**tables.backends, name: backend}), guest, [name])


def _tables(file: structure.MatrixFile) -> Tables:
    ops = {
        op: {name: None if values == "number" else tuple(values) for name, values in facts.items()}
        for op, facts in file["ops"].items()
    }
    backends = {name: BackendRow(name, **row) for name, row in file["backends"].items()}
    op_dtypes = {
        _member(op, ops, "op_dtypes: op"): tuple(own) for op, own in file.get("op_dtypes", {}).items()
    }
    tables = Tables(tuple(file["dtypes"]), ops, backends, tuple(file["auto"]), (), (), op_dtypes)
    limits = {name: _limit(name, row, tables) for name, row in file.get("limits", {}).items()}
    tables = _with_rows(replace(tables, limits=limits), file, backends)
    for row in tables.kernels:
        automatic = any(fnmatchcase(row.id, pattern) for pattern in tables.auto)
        if automatic and (row.max_error or backends[row.backend].device != "cpu"):
            raise MatrixError(f"auto may choose only exact CPU kernels, and {row.id} is not one.")
    targets = {name: _target(tables, name, target) for name, target in file.get("targets", {}).items()}
    return replace(tables, targets=targets)


def _target(tables: Tables, name: str, target: structure.Target) -> Tables:
    """Tables in which it is the only backend. Its cells are those of its activations and its rows."""
    stated: dict[str, Any] = {
        key: tuple(x) if isinstance(x, list) else x for key, x in target["rules"].items()
    }
    rules = FileRules(**stated)
    dtypes = tuple(_member(dtype, tables.dtypes, f"target {name}: dtype") for dtype in rules.activations)
    op_dtypes = {}
    for op in tables.ops:
        own = (dtype for row in target["kernels"] if row["op"] == op for dtype in row["dtypes"])
        cells = {*dtypes, *own}
        op_dtypes[op] = tuple(x for x in dict.fromkeys((*tables.dtypes, *tables.dtypes_of(op))) if x in cells)
    backend = BackendRow(name, target["summary"], "cpu", target["default_gap"], target["proof"], rules)
    return _with_rows(Tables(dtypes, tables.ops, {name: backend}, (), (), (), op_dtypes), target, [name])


def _with_rows(
    tables: Tables, file: structure.MatrixFile | structure.Guest | structure.Target, owners: Collection[str]
) -> Tables:
    kernels = tuple(kernel for row in file["kernels"] for kernel in _kernels(row, tables, owners))
    gaps = tuple(gap for row in file.get("gaps", []) for gap in _gaps(row, tables, owners))
    _refuse_repeats([row.id for row in kernels], "kernel")
    filled = {(row.backend, row.op, dtype) for row in kernels for dtype in row.dtypes}
    empty = [(gap.backend, gap.op, dtype) for gap in gaps for dtype in gap.dtypes]
    _refuse_repeats([*filled, *empty], "a gap for cell")
    return replace(tables, kernels=tables.kernels + kernels, gaps=tables.gaps + gaps)


def _kernels(row: structure.Kernel, tables: Tables, owners: Collection[str]) -> Iterator[KernelRow]:
    """One for each of the row's instruction sets, or one in all if it lists none."""
    where = f"kernel {row['id']}"
    backend = _member(row["id"].partition(".")[0], owners, f"{where}: backend")
    op, dtypes = _cell(row["op"], row["dtypes"], tables, where)
    max_error, reason, tolerance = row.get("max_error", 0), row.get("reason", ""), row.get("tolerance", 0.0)
    if bool(max_error) != bool(reason):
        raise MatrixError(f"{where}: a max_error above 0 and a reason go together.")
    if tolerance and "float32" not in dtypes:
        raise MatrixError(f"{where}: only a float32 kernel has a tolerance.")
    conditions = tuple(
        _condition(_member(fact, tables.ops[op], f"{where}: fact"), test, tables.ops[op][fact], where)
        for fact, test in row.get("where", {}).items()
    )
    requires = frozenset(row.get("requires", []))
    limits = tuple(limit for limit in tables.limits.values() if limit.applies(op, backend))
    kernel = KernelRow(row["id"], op, dtypes, requires, conditions, max_error, reason, tolerance, limits)
    nodes = tuple(cast("structure.TargetKernel", row).get("nodes", ()))
    kernel = replace(kernel, nodes=nodes, note=row.get("note", ""))
    if "isas" not in row:
        yield kernel
    for isa in row.get("isas", []):
        yield replace(kernel, id=f"{kernel.id}.{isa}", requires=requires | {isa} - {PORTABLE})


def _condition(fact: str, test: structure.Test, domain: FactDomain, where: str) -> Condition:
    where, allowed = f"{where}: {fact}", ("in", "min", "max", "multiple_of") if domain is None else ("in",)
    if not [_member(key, allowed, f"{where}: key") for key in test if key != "reason"]:
        raise MatrixError(f"{where}: state a limit, with {' or '.join(allowed)}.")
    for value in test.get("in", []):
        if domain is not None:
            _member(value, domain, where)
        elif type(value) is not int:
            raise MatrixError(f"{where} must be of type int, but is {value!r}.")
    one_of = tuple(test["in"]) if "in" in test else None
    return Condition(fact, test["reason"], one_of, test.get("min"), test.get("max"), test.get("multiple_of"))


def _gaps(row: structure.Gap, tables: Tables, owners: Collection[str]) -> Iterator[Gap]:
    for op in [row["op"]] if isinstance(row["op"], str) else row["op"]:
        where = f"the gap for {op} on {row['backend']}"
        backend = _member(row["backend"], owners, f"{where}: backend")
        yield Gap(backend, *_cell(op, row["dtypes"], tables, where), row["reason"])


def _limit(name: str, row: structure.Limit, tables: Tables) -> Limit:
    where = f"limit {name}"
    backend = _member(row["backend"], tables.backends, f"{where}: backend") if "backend" in row else None
    ops = tuple(_member(op, tables.ops, f"{where}: op") for op in row.get("ops", []))
    return Limit(name, row["reason"], backend, ops, row.get("max"))


def _cell(op: str, dtypes: Collection[str], tables: Tables, where: str) -> tuple[str, tuple[str, ...]]:
    _member(op, tables.ops, f"{where}: op")
    _refuse_repeats(dtypes, f"{where}: dtype")
    return op, tuple(_member(dtype, tables.dtypes_of(op), f"{where}: dtype") for dtype in dtypes)


def _load(text: str) -> Any:
    try:
        return yaml.load(text, _UniqueKeyLoader)
    except yaml.YAMLError as error:
        raise MatrixError(f"The matrix is not valid YAML: {error}") from error


def _member(value: T, choices: Collection[object], where: str) -> T:
    if value not in list(choices):
        raise MatrixError(f"{where} {value!r} is unknown; use one of {', '.join(map(str, choices))}.")
    return value


def _refuse_repeats(values: Collection[Hashable], what: str) -> None:
    for value, count in Counter(values).items():
        if count > 1:
            raise MatrixError(f"{what} {value!r} is stated twice; keep one.")
