"""The keys and types of a matrix file, checked with pydantic."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NotRequired, TypeVar

from pydantic import ConfigDict, Field, StringConstraints, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict  # pydantic takes the standard one only from Python 3.12.

from quantkit.capabilities.rows import FactValue, MatrixError

T = TypeVar("T")

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Names = Annotated[list[Text], Field(min_length=1)]

# Strict, because YAML reads `no` and `on` as booleans, and a bool is an int. Nested dicts inherit this.
_exact = with_config(ConfigDict(extra="forbid", strict=True))

Test = TypedDict(  # In this form because `in` is a keyword.
    "Test",
    {
        "reason": Text,
        "in": NotRequired[list[FactValue]],
        "min": NotRequired[int],
        "max": NotRequired[int],
        "multiple_of": NotRequired[Annotated[int, Field(gt=0)]],
    },
)


class Kernel(TypedDict):
    id: Annotated[str, StringConstraints(pattern=r"^[\w-]+(\.[\w-]+)+$")]
    op: Text
    dtypes: Names
    isas: NotRequired[Names]
    requires: NotRequired[list[Text]]
    where: NotRequired[dict[str, Test]]
    max_error: NotRequired[Annotated[int, Field(ge=0)]]
    reason: NotRequired[Text]
    tolerance: NotRequired[Annotated[float, Field(ge=0)]]
    note: NotRequired[Text]


class Gap(TypedDict):
    backend: Text
    op: Text | Names
    dtypes: Names
    reason: Text


class Limit(TypedDict):
    reason: Text
    backend: NotRequired[Text]
    ops: NotRequired[Names]
    max: NotRequired[int]


class Backend(TypedDict):
    device: Literal["cpu", "cuda"]
    summary: Text


@_exact
class Guest(TypedDict):
    """A plug-in."""

    kernels: list[Kernel]
    default_gap: Text
    summary: NotRequired[Text]
    gaps: NotRequired[list[Gap]]


@_exact
class TargetKernel(Kernel):
    nodes: NotRequired[Names]


@_exact
class Rules(TypedDict, total=False):
    modes: Annotated[list[Literal["static", "dynamic", "weight_only"]], Field(min_length=1)]
    activations: Names
    symmetric: bool
    reduce_range: list[Literal["dense", "depthwise", "grouped"]]
    dynamic_weights: Literal["int8"]
    bias: Literal["int32", "float32"]
    placement: Literal["needed", "everywhere"]
    bare_integers: bool
    filters_first: bool
    second_operand: Literal["uint8"]
    min_opset: Literal[13, 21]
    max_opset: Annotated[int, Field(ge=13)]
    min_range: Annotated[float, Field(ge=0)]
    fixed_ranges: dict[str, Annotated[list[float], Field(min_length=2, max_length=2)]]


@_exact
class Target(TypedDict):
    summary: Text
    proof: Text
    default_gap: Text
    rules: Rules
    kernels: list[TargetKernel]
    gaps: NotRequired[list[Gap]]


@_exact
class MatrixFile(TypedDict):
    dtypes: Names
    ops: dict[str, dict[str, Literal["number"] | list[FactValue]]]
    op_dtypes: NotRequired[dict[str, Names]]
    backends: dict[str, Backend]
    auto: list[Text]
    kernels: list[Kernel]
    gaps: list[Gap]
    limits: NotRequired[dict[str, Limit]]
    targets: NotRequired[dict[str, Target]]


_TYPES = {"dict_type": "dict", "list_type": "list", "string_type": "str", "int_type": "int"}
_MESSAGES = {
    "missing": "{parent} lacks {key}",
    "extra_forbidden": "{parent}: key {key!r} is unknown",
    "literal_error": "{parent}: {key} {input!r} is unknown; use {expected}",
    "string_too_short": "{parent}: {key} is empty",
    "string_pattern_mismatch": "{parent}: write the id as backend.name",
    "too_short": "{parent}: list at least one {key}",
    "greater_than": "{parent}: {key} must be positive",
} | {kind: f"{{parent}}: {{key}} must be of type {name}, but is {{input!r}}" for kind, name in _TYPES.items()}


def checked(content: Any, kind: type[T], name: str) -> T:
    """`content` as a `kind`, or a `MatrixError` that names each fault by its place in the file."""
    try:
        return TypeAdapter(kind).validate_python(content)
    except ValidationError as error:
        raise MatrixError(" ".join(_explained(fault, content, name) for fault in error.errors())) from None


def _explained(fault: Mapping[str, Any], content: Any, name: str) -> str:
    path: list[Any] = list(fault["loc"] or ["its content"])
    key = path.pop()
    if path[:1] == ["kernels"] and len(path) > 1 and "id" in (row := content["kernels"][path[1]]):
        path[:2] = [f"kernel {row['id']}"]
    key = f"entry {key}" if isinstance(key, int) else key
    key = key.removesuffix("s") if fault["type"] == "too_short" else key
    words = {**fault, **fault.get("ctx", {}), "parent": ", ".join(map(str, (name, *path))), "key": key}
    return _MESSAGES.get(fault["type"], "{parent}: {key} is {input!r}. {msg}").format_map(words) + "."
