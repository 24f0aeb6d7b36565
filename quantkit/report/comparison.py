"""The result of `compare`."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from quantkit.data.listing import counted
from quantkit.errors import QuantkitError
from quantkit.graph.files.writing import atomic_write
from quantkit.report.layers import Layer
from quantkit.report.page import render
from quantkit.report.text import columns, decibels, file_size, milliseconds, plain

if TYPE_CHECKING:
    from quantkit.runtime.steps import Step


@dataclass(frozen=True)
class Comparison:
    """docs/compare.md describes the fields. Those that do not apply to a model are None."""

    samples: int
    output: str | None
    sqnr: Mapping[str, float]
    output_errors: Mapping[str, float]
    unmeasured: Mapping[str, str]
    agreement: float | None
    kl: float | None
    float_top1: float | None
    int8_top1: float | None
    float_metric: float | None
    int8_metric: float | None
    float_bytes: int
    int8_bytes: int
    float_seconds: float
    int8_seconds: float
    layers: tuple[Layer, ...] = field(repr=False)
    steps: Sequence[Step] = field(repr=False)
    advice: tuple[str, ...] = field(repr=False)
    _title: str = field(repr=False)
    _method: str = field(repr=False)
    verdict: str = ""
    cosine: float | None = None
    recall_at_10: float | None = None
    tokens: int | None = None
    float_perplexity: float | None = None
    int8_perplexity: float | None = None

    @property
    def _kind(self) -> str:
        """What the second model is called. Weights in blocks, as a language model's, may have fewer bits."""
        return "quantized" if self.tokens or any(step.op == "block_fc" for step in self.steps) else "int8"

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one page that needs no other file and no network."""
        page = render(self, self.layers).encode()
        with atomic_write(path, QuantkitError) as file:
            file.write(page)

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON, so a figure that is not finite is None."""
        lists = {"layers": list(map(_public, self.layers)), "steps": list(map(_public, self.steps))}
        result: dict[str, Any] = _finite(_public(self) | lists)
        return result

    def _rows(self) -> list[tuple[str, str, str, str]]:
        """What is measured, for float, for int8, and the change."""
        rows = []
        if (before := self.float_perplexity) is not None and (after := self.int8_perplexity) is not None:
            rows.append(("Perplexity", f"{before:,.2f}", f"{after:,.2f}", f"{after / before - 1:+.1%}"))
        if self.agreement is not None:
            rows.append(("Agreement with float", "", f"{self.agreement:.1%}", ""))
            rows.append(("KL divergence", "", f"{self.kl:.3g}", ""))
        if (before := self.float_top1) is not None and (after := self.int8_top1) is not None:
            rows.append(("Top-1", f"{before:.1%}", f"{after:.1%}", f"{100 * (after - before):+.1f} points"))
        if (before := self.float_metric) is not None and (after := self.int8_metric) is not None:
            rows.append(("Your metric", f"{before:.4g}", f"{after:.4g}", f"{after - before:+.3g}"))
        if self.cosine is not None:
            rows.append(("Cosine", "", f"{self.cosine:.4f}", ""))
        if self.recall_at_10 is not None:
            rows.append(("Recall at 10", "", f"{self.recall_at_10:.1%}", ""))
        for name, sqnr in self.sqnr.items():
            rows.append(
                (f"SQNR of {name}", "", "not measured" if name in self.unmeasured else decibels(sqnr), "")
            )
        errors = {} if self.tokens else self.output_errors  # Most logits are of words that are never chosen.
        rows += [(f"Error of {name}", "", f"{error:.1%}", "") for name, error in errors.items()]
        sizes, times = (self.float_bytes, self.int8_bytes), (self.float_seconds, self.int8_seconds)
        rows.append(("Size", file_size(sizes[0]), file_size(sizes[1]), f"{sizes[1] / sizes[0]:.2f} of float"))
        rows.append(
            (
                "Time",
                milliseconds(times[0]),
                milliseconds(times[1]),
                f"{times[0] / times[1]:.2f}x as fast",
            )
        )
        return rows

    def __str__(self) -> str:
        headings = [counted(self.samples, "sample"), "float", self._kind, "change"]
        parts = [columns(headings, self._rows(), right=headings[1:])]
        if self.layers:
            headings = ["layer", "op", "own SQNR", "accumulated", "clipped", "tensor harm", "layer harm"]
            rows = [
                [
                    layer.node,
                    layer.op,
                    decibels(layer.own_sqnr),
                    decibels(layer.accumulated_sqnr),
                    "" if layer.clipped is None else f"{layer.clipped:.3%}",
                    f"{layer.tensor_harm:.0%}",
                    f"{layer.layer_harm:.0%}",
                ]
                for layer in self.layers
            ]
            parts.insert(0, columns(headings, rows, right=headings[2:]))
        return "\n\n".join(
            [
                *parts,
                plain(self._method),
                plain(self.verdict),
                "\n".join(f"- {plain(line)}" for line in self.advice),
            ]
        )


def _public(record: object) -> dict[str, Any]:
    return {name: value for name, value in vars(record).items() if not name.startswith("_")}


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
