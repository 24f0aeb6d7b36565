"""Reads matrix files, and refuses anything in them that is unknown, repeated or unexplained."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import yaml

from quantkit.capabilities.rows import BackendRow, Condition, FactDomain, Gap, KernelRow, Tables
from quantkit.errors import QuantkitError

T = TypeVar("T")


class MatrixError(QuantkitError):
    code = "bad_matrix"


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
    required = {"dtypes", "ops", "backends", "auto", "kernels", "gaps"}
    top = _fields(_load(text), "the matrix", required, {"op_dtypes", "targets"})
    ops = {name: _facts(name, facts) for name, facts in _typed(top["ops"], dict, "ops").items()}
    backends = {name: _backend(name, row) for name, row in _typed(top["backends"], dict, "backends").items()}
    own_dtypes = {
        _member(op, ops, "op_dtypes: op"): _names(dtypes, f"op_dtypes.{op}")
        for op, dtypes in _typed(top.get("op_dtypes", {}), dict, "op_dtypes").items()
    }
    tables = Tables(
        _names(top["dtypes"], "dtypes"), ops, backends, _names(top["auto"], "auto"), (), (), own_dtypes
    )
    tables = _with_rows(tables, top, backends)
    automatic = (row for row in tables.kernels if any(fnmatchcase(row.id, glob) for glob in tables.auto))
    for row in automatic:
        if row.max_error or backends[row.backend].device != "cpu":
            raise MatrixError(f"auto may choose only exact CPU kernels, and {row.id} is not one.")
    targets = _typed(top.get("targets", {}), dict, "targets")
    return replace(tables, targets={name: _with_guest(tables, name, rows) for name, rows in targets.items()})


def add_plugin(tables: Tables, name: str, text: str) -> Tables:
    """`tables` with one more backend, from the YAML that a plug-in supplies."""
    return _with_guest(tables, name, _load(text))


def _with_guest(tables: Tables, name: str, rows: object) -> Tables:
    top = _fields(rows, f"the matrix of {name}", {"kernels", "default_gap"}, {"summary", "gaps"})
    summary = _text(top.get("summary", "a plug-in"), "summary")
    backend = BackendRow(name, summary, default_gap=_text(top["default_gap"], "default_gap"))
    return _with_rows(replace(tables, backends={**tables.backends, name: backend}), top, [name])


def _with_rows(tables: Tables, top: Mapping[str, Any], owners: Collection[str]) -> Tables:
    kernels = tuple(_kernel(row, tables, owners) for row in _typed(top["kernels"], list, "kernels"))
    gaps = tuple(_gap(row, tables, owners) for row in _typed(top.get("gaps", []), list, "gaps"))
    _refuse_repeats([row.id for row in kernels], "kernel")
    filled = {(row.backend, row.op, dtype) for row in kernels for dtype in row.dtypes}
    empty = [(gap.backend, gap.op, dtype) for gap in gaps for dtype in gap.dtypes]
    _refuse_repeats([*filled, *empty], "a gap for cell")
    return replace(tables, kernels=tables.kernels + kernels, gaps=tables.gaps + gaps)


def _facts(op: str, facts: object) -> dict[str, FactDomain]:
    return {
        name: None if values == "number" else tuple(_typed(values, list, f"ops.{op}.{name}"))
        for name, values in _typed(facts, dict, f"ops.{op}").items()
    }


def _backend(name: str, row: object) -> BackendRow:
    fields = _fields(row, f"backend {name}", {"summary", "device"})
    device = _member(fields["device"], ("cpu", "cuda"), f"backend {name}: device")
    return BackendRow(name, _text(fields["summary"], f"backend {name}: summary"), device)


def _kernel(row: object, tables: Tables, owners: Collection[str]) -> KernelRow:
    where = f"kernel {_typed(row, dict, 'a kernel').get('id')}"
    fields = _fields(
        row, where, {"id", "op", "dtypes"}, {"requires", "where", "max_error", "reason", "tolerance"}
    )
    if not re.fullmatch(r"[\w-]+(\.[\w-]+)+", _text(fields["id"], f"{where}: id")):
        raise MatrixError(f"{where}: write the id as backend.name.")
    _member(fields["id"].partition(".")[0], owners, f"{where}: backend")
    op, dtypes = _cell(fields, tables, where)
    max_error = _typed(fields.get("max_error", 0), int, f"{where}: max_error")
    if max_error < 0 or bool(max_error) != ("reason" in fields):
        raise MatrixError(f"{where}: a max_error above 0 and a reason go together.")
    conditions = tuple(
        _condition(_member(fact, tables.ops[op], f"{where}: fact"), limits, tables.ops[op][fact], where)
        for fact, limits in _typed(fields.get("where", {}), dict, f"{where}: where").items()
    )
    requires = frozenset(_names(fields.get("requires", []), f"{where}: requires"))
    reason = _text(fields["reason"], f"{where}: reason") if max_error else ""
    tolerance = _typed(fields.get("tolerance", 0.0), float, f"{where}: tolerance")
    if not tolerance >= 0 or (tolerance and "float32" not in dtypes):
        raise MatrixError(f"{where}: only a float32 kernel has a tolerance, and it is never negative.")
    return KernelRow(fields["id"], op, dtypes, requires, conditions, max_error, reason, tolerance)


def _condition(fact: str, limits: object, domain: FactDomain, where: str) -> Condition:
    where = f"{where}: {fact}"
    tests = {"in", "min", "max", "multiple_of"} if domain is None else {"in"}
    fields = dict(_fields(limits, where, {"reason"}, tests))
    reason = _text(fields.pop("reason"), f"{where}: reason")
    if not fields:
        raise MatrixError(f"{where}: state a limit, with {' or '.join(sorted(tests))}.")
    one_of = tuple(_typed(fields.pop("in"), list, f"{where}: in")) if "in" in fields else None
    for value in one_of or ():
        _typed(value, int, where) if domain is None else _member(value, domain, where)
    numbers = {test: _typed(limit, int, f"{where}: {test}") for test, limit in fields.items()}
    if numbers.get("multiple_of", 1) < 1:
        raise MatrixError(f"{where}: multiple_of must be positive.")
    return Condition(fact, reason, one_of, **numbers)


def _gap(row: object, tables: Tables, owners: Collection[str]) -> Gap:
    fields = _fields(row, "a gap", {"backend", "op", "dtypes", "reason"})
    where = f"the gap for {fields['op']} on {fields['backend']}"
    backend = _member(fields["backend"], owners, f"{where}: backend")
    return Gap(backend, *_cell(fields, tables, where), _text(fields["reason"], f"{where}: reason"))


def _cell(fields: Mapping[str, Any], tables: Tables, where: str) -> tuple[str, tuple[str, ...]]:
    dtypes = _names(fields["dtypes"], f"{where}: dtypes")
    if not dtypes:
        raise MatrixError(f"{where}: list at least one dtype.")
    op = _member(fields["op"], tables.ops, f"{where}: op")
    for dtype in dtypes:
        _member(dtype, tables.dtypes_of(op), f"{where}: dtype")
    return op, dtypes


def _load(text: str) -> object:
    try:
        return yaml.load(text, _UniqueKeyLoader)
    except yaml.YAMLError as error:
        raise MatrixError(f"The matrix is not valid YAML: {error}") from error


def _fields(
    value: object, where: str, required: Collection[str], optional: Collection[str] = ()
) -> Mapping[str, Any]:
    fields = _typed(value, dict, where)
    for key in fields:
        _member(key, sorted([*required, *optional]), f"{where}: key")
    if missing := sorted(set(required) - set(fields)):
        raise MatrixError(f"{where} lacks {', '.join(missing)}.")
    return fields


def _typed(value: object, kind: type[T], where: str) -> T:
    # Not isinstance: YAML reads `no` and `on` as booleans, and a bool is an int.
    if type(value) is not kind:
        raise MatrixError(f"{where} must be of type {kind.__name__}, but is {value!r}.")
    return value


def _text(value: object, where: str) -> str:
    if text := _typed(value, str, where).strip():
        return text
    raise MatrixError(f"{where} is empty.")


def _names(value: object, where: str) -> tuple[str, ...]:
    names = tuple(_text(name, where) for name in _typed(value, list, where))
    _refuse_repeats(names, f"{where}: entry")
    return names


def _member(value: T, choices: Collection[object], where: str) -> T:
    if value not in list(choices):
        raise MatrixError(f"{where} {value!r} is unknown; use one of {', '.join(map(str, choices))}.")
    return value


def _refuse_repeats(values: Collection[Hashable], what: str) -> None:
    for value, count in Counter(values).items():
        if count > 1:
            raise MatrixError(f"{what} {value!r} is stated twice; keep one.")
