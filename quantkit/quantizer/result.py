"""What `quantize` returns: the `QuantizedModel`, and the `Report` of what was done and measured."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import onnx
from numpy.typing import NDArray

from quantkit.capabilities.matrix import capabilities
from quantkit.data.listing import some
from quantkit.errors import OptionError
from quantkit.graph.model import Graph
from quantkit.graph.saving import save, to_proto
from quantkit.quantizer.job import Job
from quantkit.quantizer.placement.layers import Placement
from quantkit.quantizer.precision.records import Promoted, Promotions
from quantkit.quantizer.weights.weight_only import WEIGHT_ONLY_REASON
from quantkit.report.metrics import GOOD_KL, LARGE_ERROR, POOR_KL
from quantkit.report.text import file_size, plain

_LISTED_REASONS = 5
_FOLDED = "folded into"


@dataclass(frozen=True)
class NodeReport:
    """A node of the user's model. `status` is "int8", "int4", "float", or "folded" if it is gone."""

    name: str
    op_type: str
    status: str
    reason: str | None = None


@dataclass(frozen=True, kw_only=True)
class Report:
    """`int8_share` counts multiply-adds. `output_error` is that of the worst output that is measured.

    In weight-only mode, a layer counts by the type of its weights.
    """

    nodes: tuple[NodeReport, ...]
    int8_share: float
    float_bytes: int
    int8_bytes: int
    output_error: float | None
    samples: int
    recipe: str
    int4_share: float = 0.0
    budget: str | None = None
    uncounted: tuple[str, ...] = ()
    """The nodes that `int8_share` leaves out, because their work is unknown."""
    output_errors: dict[str, float] = field(default_factory=dict)
    unmeasured: dict[str, str] = field(default_factory=dict)
    """By output, why its error is not measured."""
    kl: float | None = None
    """Of a decoder in weight-only mode: the KL divergence of its next token from the float model's."""
    undone_passes: tuple[str, ...] = ()
    promoted: tuple[Promoted, ...] = ()
    promotion_cost: float = 0.0
    """The estimated share of time that they add together."""
    unpromoted_error: float | None = None
    """The output error without them, if there are any."""
    target: str = "native"
    activations: str = "uint8"
    _notices: tuple[str, ...] = ()

    @property
    def size_ratio(self) -> float:
        return self.int8_bytes / self.float_bytes

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(self._warnings())

    def _warnings(self) -> Iterator[str]:
        yield from self._notices
        if self.uncounted:
            yield f"The share in int8 leaves out {some(self.uncounted)}, whose multiply-adds are unknown."
        if not any(
            node.status in ("int8", "int4") or node.reason == WEIGHT_ONLY_REASON for node in self.nodes
        ):
            yield "Nothing was quantized; see the reasons for the nodes left in float."
        elif loss := self._large_loss():
            remedy = "use int8 weights or smaller blocks" if self.int4_share else "set a lower max_error"
            data = "preprocessing" if self.kl is None else "tokenizer"
            yield f"{loss} Check the {data}, find the cause with `quantkit compare`, or {remedy}."

    def _large_loss(self) -> str | None:
        # Most of the error in a language model's logits is in words that it would never pick.
        if self.kl is not None and self.kl <= GOOD_KL:
            return None
        if large := [name for name, error in self.output_errors.items() if error > LARGE_ERROR]:
            return f"The output error of {self.output_error:.0%} is large, in {some(large)}."
        return f"The KL divergence of {self.kl:.3g} is large." if self.kl and self.kl > POOR_KL else None

    def to_dict(self) -> dict[str, Any]:
        nodes = [asdict(node) for node in self.nodes]
        fields = vars(self) | {"nodes": nodes, "size_ratio": self.size_ratio, "warnings": self.warnings}
        fields["promoted"] = [asdict(entry) for entry in self.promoted]
        del fields["_notices"]
        return {name: list(value) if isinstance(value, tuple) else value for name, value in fields.items()}

    def __str__(self) -> str:
        sizes = (
            f"{file_size(self.float_bytes)} -> {file_size(self.int8_bytes)} ({self.size_ratio:.2f} of float)"
        )
        rows = [
            *((("" if index else "Target"), line) for index, line in enumerate(self._target_lines())),
            ("Size", sizes),
            *(
                (("" if index else f"In {x}"), line)
                for x in ("int4", "int8")
                for index, line in enumerate(self._share_lines(x))
            ),
            ("Calibration", f"{self.samples:,} samples; {self.recipe}" if self.samples else self.recipe),
            *((("" if index else "Output error"), line) for index, line in enumerate(self._error_lines())),
            *((("" if index else "Promoted"), line) for index, line in enumerate(self._promotion_lines())),
            *(("Undone", f"{name}, a graph pass that changed the results") for name in self.undone_passes),
            *([("Budget", self.budget)] if self.budget else []),
            *(
                (("" if index else "In float"), line)
                for index, line in enumerate(self._reason_lines("float"))
            ),
            *(("Warning", warning) for warning in self.warnings),
        ]
        return "\n".join(f"{label:<14}{plain(text)}" for label, text in rows)

    __repr__ = __str__

    def _target_lines(self) -> Iterator[str]:
        tables = capabilities().tables
        if self.target in tables.targets:
            row = tables.targets[self.target].backends[self.target]
            yield f"{self.target}: {row.summary}, with {self.activations} activations; {row.proof}"
        else:
            yield f"{self.target}: quantkit's own runtime. Elsewhere the file may be slow, wrong or refused"
        others = ", ".join(name for name in ("native", *tables.targets) if name != self.target)
        yield f"for another runtime, quantize again with --target or target=: {others}"

    def _error_lines(self) -> Iterator[str]:
        if self.output_error is not None:
            yield f"{self.output_error:.1%} of the float output, on calibration data"
            if self.kl is not None:
                yield f"a KL divergence of {self.kl:.3g} in the next token"
        elif not self.unmeasured:
            yield "not measured; give some data to see it"
        for reason in dict.fromkeys(self.unmeasured.values()):
            names = [name for name, why in self.unmeasured.items() if why == reason]
            yield f"not measured for {some(names)}: {reason}"

    def _promotion_lines(self) -> Iterator[str]:
        if not self.promoted:
            return
        before = "" if self.unpromoted_error is None else f"; the error was {self.unpromoted_error:.1%}"
        summary = Promotions(self.promoted).summary
        yield f"{summary}, for an estimated {self.promotion_cost:.1%} more time{before}"
        for entry in sorted(self.promoted, key=lambda entry: -entry.cost)[:_LISTED_REASONS]:
            yield f"{entry.name}: {entry.dtype}, {entry.cost:.1%}"
        if len(self.promoted) > _LISTED_REASONS:
            yield f"and {len(self.promoted) - _LISTED_REASONS} more, in report.promoted"

    def _share_lines(self, dtype: str) -> Iterator[str]:
        if dtype == "int8" or any(node.status == dtype for node in self.nodes):
            share, weight_only = getattr(self, f"{dtype}_share"), self.activations == "float32"
            yield f"{'the weights of ' * weight_only}{share:.1%} of the multiply-adds"
            yield from self._reason_lines(dtype)

    def _reason_lines(self, status: str) -> list[str]:
        names = defaultdict(list)
        for node in self.nodes:
            if node.status == status and node.reason and not node.reason.startswith(_FOLDED):
                names[node.reason].append(node.name)
        lines = [
            f"{first}{f' and {len(others)} more' if others else ''}: {reason}"
            for reason, (first, *others) in names.items()
        ]
        hidden = len(lines) - _LISTED_REASONS
        return (
            [*lines[:_LISTED_REASONS], f"and {hidden} more reasons, in report.nodes"] if hidden > 1 else lines
        )


def make_report(job: Job, original: Sequence[tuple[str, str]], float_bytes: int) -> Report:
    """`original` has the name and the op type of each node of the user's model."""
    assert job.result
    names = {dtype: [x.name for x in job.placement.layers if x.dtype == dtype] for dtype in ("int8", "int4")}
    return Report(
        nodes=_node_reports(original, job.graph, job.placement),
        int8_share=job.work.share(names["int8"]),
        int4_share=job.work.share(names["int4"]) - job.work.share([]),
        uncounted=job.work.unknown,
        float_bytes=float_bytes,
        int8_bytes=stored_bytes(job.result),
        output_error=job.output_error,
        output_errors=job.output_errors,
        unmeasured=job.unmeasured,
        kl=job.kl,
        undone_passes=job.undone,
        promoted=job.promotions.entries,
        promotion_cost=job.promotions.cost,
        unpromoted_error=job.promotions.error_without,
        target=job.target.name,
        activations=job.activations,
        _notices=job.warnings,
        samples=job.sample_count,
        recipe=", ".join(job.recipe.values()),
        budget=job.verdict.summary if job.verdict else None,
    )


def _node_reports(
    original: Sequence[tuple[str, str]], folded: Graph, placement: Placement
) -> tuple[NodeReport, ...]:
    """A node that was folded into another shares its fate."""
    hosts = {name: node.name for node in folded.nodes for name in node.absorbed}
    hosts |= {node.name: node.name for node in folded.nodes}
    integer = {node.name: layer for layer in placement.layers for node in layer.nodes}

    def fate(name: str) -> tuple[str, str | None]:
        host = hosts.get(name, "")
        note = f"{_FOLDED} {host}" if host not in ("", name) else None
        if host in integer:
            return integer[host].dtype, note or integer[host].reason
        if host in placement.float_nodes:
            return "float", placement.float_nodes[host]
        return "folded", "it computes only with shapes" if host else "it is constant or changes nothing"

    return tuple(NodeReport(name, op_type, *fate(name)) for name, op_type in original)


def stored_bytes(graph: Graph) -> int:
    """The size of the graph's file, to within a few bytes a tensor, without writing it."""
    nodes = sum(
        sum(len(text) + 2 for text in (node.op_type, node.name, *node.inputs, *node.outputs))
        + sum(attribute.ByteSize() + 2 for attribute in node.attributes.values())
        + 3
        for node in graph.nodes
    )
    tensors = sum(
        _packed_bytes(value) + len(name) + 2 * value.ndim + 9 for name, value in graph.constants.items()
    )
    return graph.shell.ByteSize() + nodes + tensors


def _packed_bytes(value: NDArray[Any]) -> int:
    """NumPy gives a whole byte to four bits."""
    return (value.size + 1) // 2 if value.dtype.name.endswith("int4") else value.nbytes


class QuantizedModel:
    """A standard int8 ONNX model, with the `report` of how it was made. `Session` takes it as it is."""

    def __init__(self, graph: Graph, report: Report) -> None:
        self._graph = graph
        self.report = report

    def to_onnx(self) -> onnx.ModelProto:
        """A new ModelProto."""
        return to_proto(self._graph)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model. An earlier file survives a failure, and the float model's files are refused."""
        if not isinstance(path, str | os.PathLike):
            raise OptionError(f"path is {path!r}; give the name of a file.")
        save(self._graph, path)
