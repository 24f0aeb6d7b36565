"""The state that the steps of the pipeline share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from quantkit.backends.encoding import Encoding
from quantkit.data.feeds import Feed
from quantkit.graph.float_engine import FloatEngine
from quantkit.graph.model import Graph
from quantkit.quantizer.channels import Channels
from quantkit.quantizer.fidelity import output_errors
from quantkit.quantizer.layers import Layer
from quantkit.quantizer.observation import Observer, Probe
from quantkit.quantizer.options import Options, Progress, tracked
from quantkit.quantizer.padding import real_tokens, without_padding
from quantkit.quantizer.placement import Plan
from quantkit.quantizer.ranges import Range, encoding_for
from quantkit.quantizer.samples import Spool
from quantkit.quantizer.target import Target
from quantkit.quantizer.weights import IntegerWeights
from quantkit.quantizer.writer import write_qdq


@dataclass(kw_only=True)
class Job:
    """`graph` is the folded float model, and `expected` its outputs on the first few `samples`."""

    options: Options
    target: Target
    excluded: dict[str, str]
    progress: Progress
    graph: Graph
    plan: Plan
    samples: Spool
    expected: Spool
    channels: dict[str, Channels] = field(default_factory=dict)
    encodings: dict[str, Encoding] = field(default_factory=dict)
    weights: dict[str, IntegerWeights] = field(default_factory=dict)
    rescaled: list[dict[str, Any]] = field(default_factory=list)
    recipe: dict[str, str] = field(default_factory=dict)

    def noting(self, **choices: str) -> Job:
        return replace(self, recipe=self.recipe | choices)

    def feeds(self, stage: str, part: slice = slice(None)) -> Iterator[Feed]:
        return tracked(self.samples[part], stage, self.progress)

    def probe(self, observers: Sequence[tuple[str, Observer]]) -> Probe:
        products = [layer for layer in self.plan.weighted if layer.linear and layer.linear.channel_axis == -1]
        tokens = {name for layer in products for name in (*layer.inputs, layer.output)}
        return Probe(self.graph, observers, tokens)

    def input_encoding(self, layer: Layer) -> Encoding:
        return self.encodings[self.plan.rounded[layer.inputs[0]]]

    def encode(self, spans: Mapping[str, Range]) -> dict[str, Encoding]:
        return {name: encoding_for(span, self.options.activations) for name, span in spans.items()}

    def write(self) -> Graph:
        """The model with the roundings chosen so far."""
        return write_qdq(self.graph, self.plan, self.encodings, self.weights)

    def output_error(self, feeds: Iterable[Feed]) -> float:
        """The relative error of the worst output so far. `feeds` are the first few of the `samples`."""
        actual = outputs_on(self.write(), feeds)
        return max(output_errors(self.expected, actual).values(), default=0.0)


def outputs_on(graph: Graph, feeds: Iterable[Feed]) -> Iterator[Feed]:
    engine = FloatEngine(graph, graph.outputs)
    for feed in feeds:
        real = real_tokens(feed)
        yield {name: without_padding(x, real) for name, x in zip(graph.outputs, engine(feed), strict=True)}
