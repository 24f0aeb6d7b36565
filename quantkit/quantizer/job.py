"""The state that the steps of the pipeline share."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from quantkit.backends.encoding import Encoding
from quantkit.data.feeds import Feed
from quantkit.graph.float_engine import FloatEngine
from quantkit.graph.model import Graph
from quantkit.quantizer.fidelity import output_errors
from quantkit.quantizer.options import Options, Progress, tracked
from quantkit.quantizer.placement import Plan
from quantkit.quantizer.samples import Spool
from quantkit.quantizer.target import Target
from quantkit.quantizer.weights import IntegerWeights
from quantkit.quantizer.writer import write_qdq


@dataclass(kw_only=True)
class Job:
    """`graph` is the folded float model, and `expected` its outputs on the first few `samples`."""

    options: Options
    target: Target
    progress: Progress
    graph: Graph
    samples: Spool
    expected: Spool
    plan: Plan
    encodings: dict[str, Encoding] = field(default_factory=dict)
    weights: dict[str, IntegerWeights] = field(default_factory=dict)
    recipe: list[str] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)

    def feeds(self, stage: str, part: slice = slice(None)) -> Iterator[Feed]:
        return tracked(self.samples[part], stage, self.progress)

    def write(self) -> Graph:
        return write_qdq(self.graph, self.plan, self.encodings, self.weights)

    def output_errors(self, graph: Graph, stage: str) -> dict[str, float]:
        engine = FloatEngine(graph, graph.outputs)
        feeds = self.feeds(stage, slice(len(self.expected)))
        return output_errors(self.expected, (dict(zip(graph.outputs, engine(f), strict=True)) for f in feeds))
