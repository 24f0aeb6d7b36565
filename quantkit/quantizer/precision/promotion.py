"""`Promotion`: which tensors get 16 bits and which layers stay in float; and a job with that done."""

from __future__ import annotations

from dataclasses import dataclass, replace

from quantkit.quantizer.calibration.observers import Extent
from quantkit.quantizer.calibration.ranges import encode, minmax
from quantkit.quantizer.job import Job
from quantkit.quantizer.placement.layers import Layer
from quantkit.quantizer.placement.modes import place
from quantkit.quantizer.precision.widening import widened


@dataclass(frozen=True)
class Promotion:
    """`wide` names observed tensors. `in_float` names layers, or nodes with int8 weights alone."""

    wide: frozenset[str] = frozenset()
    in_float: frozenset[str] = frozenset()

    def __or__(self, other: Promotion) -> Promotion:
        return Promotion(self.wide | other.wide, self.in_float | other.in_float)

    def __sub__(self, other: Promotion) -> Promotion:
        return Promotion(self.wide - other.wide, self.in_float - other.in_float)

    def __bool__(self) -> bool:
        return bool(self.wide or self.in_float)


class Promoter:
    """Promotes parts of one job, whose other layers keep their numbers. `reason` is for those in float."""

    def __init__(self, job: Job, reason: str) -> None:
        self._job, self._reason = job, reason
        self._extents: dict[str, Extent] = {}

    def __call__(self, promotion: Promotion) -> Job:
        job = widened(self._job, promotion.wide) if promotion.wide else self._job
        return self._keeping_in_float(job, promotion.in_float) if promotion.in_float else job

    def _keeping_in_float(self, job: Job, layers: frozenset[str]) -> Job:
        graph = job.graph.copy()
        names = layers | {node.name for x in job.placement.layers if x.name in layers for node in x.nodes}
        for node in graph:
            if node.name in names:
                node.excluded = self._reason
        placement, known = place(replace(job, graph=graph)).placement, job.placement.quantized
        if job.options.mode == "weight_only":  # An output layer keeps its form when its embedding leaves.
            placement = replace(placement, layers=[_in_its_form(x, job) for x in placement.layers])
        # A node that was fused into one of those layers may now stand alone, with tensors of its own.
        fresh = [name for name in placement.observed if name not in known]
        unseen = {name: Extent() for name in fresh if name not in self._extents}
        job.probe(list(unseen.items())).run(job.samples)
        self._extents |= unseen
        encodings = encode({name: self._extents[name] for name in fresh}, minmax, job.target.activations)
        encodings |= {name: job.encodings[known[name]] for name in placement.observed if name in known}
        return replace(job, graph=graph, placement=placement, encodings=encodings)


def _in_its_form(layer: Layer, job: Job) -> Layer:
    before = next((x for x in job.placement.layers if x.name == layer.name), layer)
    return replace(layer, stored=before.stored, reason=before.reason)
