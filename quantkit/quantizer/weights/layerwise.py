"""The pipeline's steps that round the weights in weight-only mode, a layer at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from quantkit.graph.model import Graph, Node
from quantkit.graph.tensors import numpy_dtype
from quantkit.patterns.families import SHAPE_READERS
from quantkit.patterns.linear import Floats
from quantkit.patterns.matching import other_input
from quantkit.progress import tracked
from quantkit.quantizer.calibration.stepwise import StepwiseRun
from quantkit.quantizer.equalization.rescaling import Scaled
from quantkit.quantizer.job import Job
from quantkit.quantizer.placement.layers import Layer, Placement
from quantkit.quantizer.spec import MIN_SCALE
from quantkit.quantizer.weights.awq import ChannelScales, choose_factors, source_of
from quantkit.quantizer.weights.blocks import dequantized, round_blocks
from quantkit.quantizer.weights.fitting import Moments, round_fitted
from quantkit.quantizer.weights.nearest import IntegerWeights, round_rows
from quantkit.quantizer.weights.ties import Ties
from quantkit.report.padding import without_padding

_MOST_BATCHES = 128


def round_weights_in_blocks(job: Job) -> Job:
    if job.sample_count and job.options.effort == "normal":
        return _Fit(job).run()
    layers = tracked(job.placement.weighted, "Rounding weights", job.progress)
    weights = round_without_data(job.graph, job.placement, layers, search=True)
    return replace(job, weights=weights).noting(weights="nearest rounding with searched scales")


def round_without_data(
    graph: Graph, placement: Placement, layers: Iterable[Layer], *, search: bool
) -> dict[str, IntegerWeights]:
    """Layers with equal weights get the same object."""
    ties, weights = Ties(graph, placement), dict[str, IntegerWeights]()
    for layer in layers:
        assert layer.linear
        real, spec = layer.linear.weights(graph), layer.stored
        assert spec
        if twin := next((x for x in ties.twins(layer) if x.name in weights and x.stored == spec), None):
            weights[layer.name] = weights[twin.name]
        elif spec.block_size:
            weights[layer.name] = _stored(layer, graph, *round_blocks(real.T, spec, search=search))
        else:
            values, scales = round_rows(real, spec, MIN_SCALE)
            weights[layer.name] = _stored(layer, graph, values.T, scales.ravel())
        graph.release()
    return weights


def _stored(layer: Layer, graph: Graph, values: NDArray[Any], scales: Floats) -> IntegerWeights:
    assert layer.linear and layer.stored
    dtype = numpy_dtype(getattr(onnx.TensorProto, layer.stored.dtype.upper()))
    return IntegerWeights(values.astype(dtype, copy=False).T, scales.T, np.array(layer.linear.bias(graph)))


class _Fit:
    """Runs the float model and the quantized one side by side, up to each input of some layers in turn."""

    def __init__(self, job: Job) -> None:
        self._job, graph = job, job.graph
        self._layers = {layer.name: layer for layer in job.placement.weighted}
        ties = Ties(graph, job.placement)
        self._shared = {x.name for x in self._layers.values() if x in ties.heads or ties.twins(x)}
        self._feeds = job.samples[job.held_out :][: None if job.is_text else _MOST_BATCHES]
        self._real_tokens = [job.padding.real_tokens(feed) for feed in self._feeds]
        self._float = StepwiseRun(graph, self._feeds, job.files)
        self._quantized = StepwiseRun(graph, self._feeds, job.files, self._dequantized)
        self._weights: dict[str, IntegerWeights] = {}
        self._scales: list[ChannelScales] = []

    def run(self) -> Job:
        job, groups, unfitted = self._job, defaultdict[object, list[Layer]](list), list[Layer]()
        for layer in self._layers.values():
            assert layer.stored
            fits = layer.stored.block_size and layer.name not in self._shared
            (groups[layer.nodes[0].inputs[0], layer.stored] if fits else unfitted).append(layer)
        self._weights = round_without_data(job.graph, job.placement, unfitted, search=True)
        for layers in tracked(list(groups.values()), "Fitting layers", job.progress):
            self._round(layers)
            job.graph.release()
        rescaled = {x: Scaled(x, each.factors, -1) for each in self._scales for x in each.source.tensors}
        job = replace(job, weights=self._weights, channel_scales=tuple(self._scales), rescaled=rescaled)
        job = job.noting(
            weights="GPTQ with searched scales" if groups else "nearest rounding with searched scales"
        )
        return job.noting(channels="AWQ's channel scales") if self._scales else job

    def _round(self, layers: Sequence[Layer]) -> None:
        """They read one input."""
        graph, nodes, spec = self._job.graph, [layer.nodes[0] for layer in layers], layers[0].stored
        assert spec and spec.block_size
        matrices = [layer.linear.weights(graph).T for layer in layers if layer.linear]
        name, (features, filters) = nodes[0].inputs[0], matrices[0].shape
        residual = _residual(layers[0], graph) if len(layers) == 1 else None
        moments = Moments(features, spec.block_size, filters if residual else 0)
        self._observe(moments, [name, residual] if residual else [name])
        if (sizes := moments.sizes()) is None:
            self._weights |= round_without_data(graph, self._job.placement, layers, search=True)
            return
        factors: Floats = np.ones(features, np.float32)
        source = source_of(name, nodes, features, graph)
        if source and self._shared.isdisjoint(node for node, _ in source.constants):
            factors = choose_factors(sizes, matrices, spec)
            self._scales.append(ChannelScales(source, tuple(node.name for node in nodes), factors))
        spans = moments.solve(sizes, factors, spec.block_size)
        for layer, matrix in zip(layers, matrices, strict=True):
            self._weights[layer.name] = _stored(layer, graph, *round_fitted(matrix, spec, spans))

    def _observe(self, moments: Moments, names: Sequence[str]) -> None:
        runs = self._float.advance(names), self._quantized.advance(names)
        for exact, quantized, real in zip(*runs, self._real_tokens, strict=True):
            moments.add(
                *((without_padding(exact[x], real), without_padding(quantized[x], real)) for x in names)
            )

    def _dequantized(self, node: Node) -> Floats | None:
        """For the input as the float model has it: the channel scales are folded in only at the end."""
        if not (rounded := self._weights.get(node.name)):
            return None
        spec, values = self._layers[node.name].stored, rounded.values.T
        assert spec
        real = dequantized(values, np.atleast_2d(rounded.scale.T), spec.block_size or len(values))
        for each in self._scales:
            if node.name in each.readers:
                real /= each.factors[:, None]
        return real


def _residual(layer: Layer, graph: Graph) -> str | None:
    """The tensor that the layer's result is added to, if that is made before the layer."""
    add = graph.sole_consumer(layer.output, SHAPE_READERS)
    if not add or add.kind != "Add" or not (maker := graph.producer(name := other_input(add, layer.output))):
        return None
    return name if graph.position(maker) < graph.position(layer.nodes[0]) else None
