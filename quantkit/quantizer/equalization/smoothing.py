"""Smooths tensors with a row for each token, as SmoothQuant does (Xiao et al. 2023).

Their largest values are no accidents. A class token or a separator has them in every sample, and the output
depends on that token most. So nothing is clipped: each channel is centered and scaled to fit the range.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from quantkit.graph.inference import infer_types
from quantkit.graph.model import Graph
from quantkit.patterns.linear import Floats, Linear
from quantkit.quantizer.calibration.observers import Channels
from quantkit.quantizer.equalization.attention import find_projections, smooth_attention, trace_channels
from quantkit.quantizer.equalization.centering import centering_of
from quantkit.quantizer.equalization.channel_ranges import balanced_ranges, least_ranges
from quantkit.quantizer.equalization.groups import FIXED, find_groups
from quantkit.quantizer.equalization.rescaling import Scaled, few_digits, rescale, two_digits
from quantkit.quantizer.equalization.splitting import copies_needed, split_channels
from quantkit.quantizer.job import Job
from quantkit.quantizer.placement.layers import Layer, Placement
from quantkit.quantizer.placement.static import place_static

_FEWEST_ROWS = 512
"""With fewer, a channel's peak says too little."""


def smooth_tokens(job: Job) -> Job:
    if job.target.quantizes_everywhere or job.target.activations.is_wide or not job.options.per_channel:
        return job
    attentions = list(find_projections(job.graph, job.placement))
    results = {found.reader.input for found in attentions}
    inputs = [name for name in _fc_inputs(job.graph, job.placement) if name not in results]
    seen = _observe(job, [*inputs, *(name for found in attentions for name in found.observed)])
    if not seen:
        return job

    graph = job.graph.copy()
    placement = place_static(graph, job.target)
    attentions = [x for x in find_projections(graph, placement) if seen.keys() >= set(x.observed)]
    # A single token would fit any layout.
    longest = max(job.samples[:8], key=lambda feed: sum(map(np.size, feed.values())))
    ids = trace_channels(graph, attentions, longest) if attentions else {}
    changes = {name: _center_and_split(name, seen[name], graph, placement) for name in inputs if name in seen}
    rescaled: dict[str, Scaled] = {}
    for found in attentions:
        rescaled |= smooth_attention(graph, found, ids, seen, job.sample_count)
    graph.prune()
    infer_types(graph)

    graph, scaled = _scale(graph, place_static(graph, job.target), changes)
    placement = place_static(graph, job.target)
    rescaled = {name: x for name, x in (rescaled | scaled).items() if name in placement.quantized}
    # A Mul that the target cannot fuse would change what is quantized.
    if {rescaled[x].source if x in rescaled else x for x in placement.quantized} != set(
        job.placement.quantized
    ):
        return job
    job = replace(job, graph=graph, placement=placement, rescaled=rescaled, smoothed=frozenset(rescaled))
    return job.noting(equalization="equalized channels") if rescaled else job


def _fc_inputs(graph: Graph, placement: Placement) -> Iterator[str]:
    """The tensors that only fcs read, and whose channels can be scaled without touching another's."""
    groups = find_groups(graph, placement)
    ids = {
        name: x.ids for name, x in groups.tensors.items() if name in placement.quantized and not x.trailing
    }
    uses = Counter(group for each in ids.values() for group in each.tolist())
    for name, own in ids.items():
        layers = placement.readers[placement.quantized[name]]
        only_fcs = layers and all(x.linear in groups.read and x.inputs == [name] for x in layers)
        is_private = FIXED not in own and all(uses[group] == 1 for group in own.tolist())
        if only_fcs and is_private and name not in graph.inputs and name not in groups.clipped:
            yield name


def _observe(job: Job, names: list[str]) -> dict[str, Channels]:
    """Those of the tensors that have several rows for each sample, and enough in all."""
    seen = {name: Channels(trailing=0) for name in names}
    probe = job.probe(list(seen.items()))
    probe.run(job.samples[:1])
    if all(x.count * len(job.samples) < 2 * job.sample_count for x in seen.values()):
        return {}
    probe.run(job.feeds("Measuring tokens", slice(1, None)))
    return {name: x for name, x in seen.items() if x.count >= max(_FEWEST_ROWS, 2 * job.sample_count)}


def _center_and_split(name: str, seen: Channels, graph: Graph, placement: Placement) -> Scaled:
    """Does those two in the graph, and returns them with the factors that are still to be applied."""
    readers = [layer.linear for layer in placement.readers[name] if layer.linear]
    weights, offsets = np.concatenate([linear.weights(graph) for linear in readers]), None
    if centering := centering_of(name, graph, placement):
        centering.subtract(graph, offsets := few_digits(seen.middles))
    peaks, copies = seen.peaks if offsets is None else seen.peaks_about(offsets), np.ones(1, np.intp)
    if writer := _hidden_layer(name, readers, graph, placement):
        copies = copies_needed(weights, least_ranges(peaks))
    ranges = balanced_ranges(peaks, seen.variances, weights, copies.astype(np.float32))
    if not (writer and copies.max() > 1):
        return Scaled(name, _factors(ranges), -1, offsets)
    split_channels(graph, writer, readers[0], copies)
    # Copies with unlike steps round apart, so that their errors average out.
    turns = np.concatenate([np.arange(count) / count for count in copies])
    return Scaled(name, _factors(ranges.repeat(copies) * (1 + turns / 4)), -1, None, copies)


def _hidden_layer(name: str, readers: list[Linear], graph: Graph, placement: Placement) -> Layer | None:
    """The fc that writes the tensor, if one other fc alone reads it."""
    writer = next(iter(placement.writers[name]), None)
    if not (writer and writer.linear and writer.output == name and len(writer.inputs) == 1):
        return None
    return writer if not writer.float_residual and graph.sole_consumer(name) is readers[0].node else None


def _factors(ranges: Floats) -> Floats:
    return two_digits(ranges / ranges.max())


def _scale(
    graph: Graph, placement: Placement, changes: Mapping[str, Scaled]
) -> tuple[Graph, dict[str, Scaled]]:
    """The changes come back by the names that their tensors then have."""
    groups = find_groups(graph, placement)
    factors = np.ones(groups.count, np.float32)
    for name, change in changes.items():
        factors[groups.tensors[name].ids] = change.factors
    result = rescale(graph, groups, factors)
    names = {scaled.source: name for name, scaled in result.tensors.items()}
    return result.graph, {names.get(name, name): change for name, change in changes.items()}
