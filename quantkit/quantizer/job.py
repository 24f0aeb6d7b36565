"""`Job`: the state that the steps of the pipeline share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from quantkit.backends.encoding import Encoding
from quantkit.data.feeds import Feed
from quantkit.graph.decoder import LOGITS
from quantkit.graph.float_engine import FloatEngine
from quantkit.graph.model import Graph
from quantkit.graph.randomness import seeded
from quantkit.progress import Progress, tracked
from quantkit.quantizer.calibration.constraints import constrained
from quantkit.quantizer.calibration.observers import Channels
from quantkit.quantizer.calibration.probe import Observer, Probe
from quantkit.quantizer.calibration.text import some_positions, text_decoder
from quantkit.quantizer.calibration.workload import Workload
from quantkit.quantizer.equalization.rescaling import Scaled
from quantkit.quantizer.export.qdq import write_qdq
from quantkit.quantizer.options import Options
from quantkit.quantizer.placement.layers import Layer, Placement
from quantkit.quantizer.precision.budget import Budget
from quantkit.quantizer.precision.evaluator import Evaluator, Verdict
from quantkit.quantizer.precision.records import Promotions
from quantkit.quantizer.spec import QuantSpec
from quantkit.quantizer.target import Target
from quantkit.quantizer.weights.awq import ChannelScales
from quantkit.quantizer.weights.nearest import IntegerWeights
from quantkit.report.output_error import Part
from quantkit.report.outputs import Incomparable
from quantkit.report.padding import Padding
from quantkit.runtime.session import Session


@dataclass(frozen=True)
class Job:
    """A step returns a changed copy, so that alternatives can be tried side by side."""

    graph: Graph
    """The float model, as the steps so far have rewritten it."""
    data: Any
    options: Options
    target: Target
    budget: Budget | None
    progress: Progress
    files: ExitStack
    """Closes the temporary files at the end."""
    reload: Callable[[], Graph] | None
    """Gives the user's model again, which is not kept, or its weights would be in memory twice."""
    defaults: Feed
    """Of the inputs that have one and that the data feeds. They are ordinary inputs until the end."""

    samples: Sequence[Feed] = ()
    sample_count: int = 0
    """0 if the `samples` are made up."""
    padding: Padding = field(default_factory=Padding)
    incomparable: Incomparable = field(default_factory=Incomparable)
    expected: Sequence[Feed] = ()
    """The outputs of the user's own model on the first few `samples`."""
    undone: tuple[str, ...] = ()
    """The graph passes that changed those outputs."""
    evaluator: Evaluator | None = None
    placement: Placement = field(default_factory=Placement)
    channels: dict[str, Channels] = field(default_factory=dict)
    encodings: dict[str, Encoding] = field(default_factory=dict)
    weights: dict[str, IntegerWeights] = field(default_factory=dict)
    rescaled: dict[str, Scaled] = field(default_factory=dict)
    channel_scales: tuple[ChannelScales, ...] = ()
    """Of weight-only mode. They are folded in at export, so that `graph` needs no new weights."""
    smoothed: frozenset[str] = frozenset()
    """The tensors whose channels have been made to fit one range, so that it need clip nothing."""
    recipe: dict[str, str] = field(default_factory=dict)
    promotions: Promotions = field(default_factory=Promotions)
    verdict: Verdict | None = None

    result: Graph | None = None
    output_errors: dict[str, float] = field(default_factory=dict)
    worst_parts: dict[str, Part] = field(default_factory=dict)
    """Of the measured outputs, and of the tensors that others are picked from."""
    held_out_error: float = 0.0
    kl: float | None = None
    unmeasured: dict[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    work: Workload = field(default_factory=Workload)

    @property
    def held_out(self) -> int:
        """How many of the first batches are kept from fitting weights and promotions, to check them on."""
        return min(len(self.samples) // 6, len(self.expected) // (1 if self.is_text else 2))

    @property
    def activations(self) -> str:
        """Their type in the file."""
        return "float32" if self.options.mode == "weight_only" else self.target.activations.dtype

    @property
    def is_text(self) -> bool:
        """Whether the samples are a decoder's text, on which its logits alone are measured."""
        return self.options.mode == "weight_only" and text_decoder(self.graph) is not None

    @property
    def output_error(self) -> float | None:
        return max(self.output_errors.values(), default=None)

    @property
    def worst_error(self) -> float:
        """What `max_error` limits: on all the measured batches, and on the held-out ones alone."""
        return max([self.held_out_error, *(part.limited for part in self.worst_parts.values())])

    def noting(self, **choices: str) -> Job:
        return replace(self, recipe=self.recipe | choices)

    def warning(self, message: str) -> Job:
        return replace(self, warnings=tuple(dict.fromkeys([*self.warnings, message])))

    def feeds(self, stage: str, part: slice = slice(None)) -> Iterator[Feed]:
        return tracked(self.samples[part], stage, self.progress)

    def probe(self, observers: Sequence[tuple[str, Observer]]) -> Probe:
        fcs = [layer for layer in self.placement.weighted if layer.linear and layer.linear.channel_axis == -1]
        tokens = {name for layer in fcs for name in (*layer.inputs, layer.output)}
        return Probe(self.graph, observers, tokens, self.padding)

    def outputs_of(
        self, graph: Graph, feeds: Iterable[Feed], *, optimize: bool = True, on_kernels: bool = False
    ) -> Iterator[Feed]:
        """On each batch, without padding tokens, and with the tensors that outputs are picked from."""
        inner = (x for x in self.incomparable.candidates if graph.producer(x) and x not in self.rescaled)
        names = [LOGITS] if self.is_text else list(dict.fromkeys([*graph.outputs, *inner]))
        run: Callable[[Feed], Feed]
        if on_kernels:
            run = Session(_with_outputs(seeded(graph), names), fallback="ignore").run
        else:
            run = FloatEngine(seeded(graph), names, optimize=optimize).by_name
        if self.is_text:
            return ({LOGITS: some_positions(run(feed)[LOGITS])} for feed in feeds)
        return (self.padding.remove(run(feed), feed) for feed in feeds)

    def trial_outputs(self, batches: int) -> Iterator[Feed]:
        """Of the model as it stands: those that show how near it is to `expected`."""
        for outputs in self.outputs_of(self.to_qdq(), self.samples[:batches]):
            yield {name: x for name, x in outputs.items() if name not in self.incomparable.picked}

    def spec_of(self, tensor: str) -> QuantSpec:
        """The form of a quantized activation: the target's, unless it has been given more bits."""
        encoding = self.encodings.get(self.placement.quantized[tensor])
        return replace(self.target.activations, dtype=encoding.dtype) if encoding else self.target.activations

    def input_encoding(self, layer: Layer) -> Encoding:
        return self.encodings[self.placement.quantized[layer.inputs[0]]]

    def to_qdq(self) -> Graph:
        """The model with the encodings and the integer weights chosen so far."""
        encodings = constrained(self.encodings, self.channels, self.graph, self.placement, self.target)
        return write_qdq(self.graph, self.placement, encodings, self.weights, self.target)


def _with_outputs(graph: Graph, names: Sequence[str]) -> Graph:
    graph = graph.copy()
    graph.shell.graph.output.extend(
        graph.type_of(x).to_value_info(x) for x in names if x not in graph.outputs
    )
    return graph
