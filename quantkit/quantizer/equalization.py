"""Channel equalization: a tensor has one scale, so make its channels fill that range more evenly.

In a transformer this is SmoothQuant (Xiao et al. 2023): the outlying channels that a LayerNorm or GELU
hands to an fc are shrunk by a gain, and the fc's weights grow to match.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from quantkit.graph.model import Graph
from quantkit.quantizer.channels import Channels
from quantkit.quantizer.gains import Gains
from quantkit.quantizer.linear import Floats, Linear, per_row
from quantkit.quantizer.streams import FIXED, Streams

# Up to this spikiness, a channel's peak on the calibration data holds for other data too.
_STEADY = 1.7
# With this few batches, the peaks are so unsure that every channel gets twice the room.
_FEW_BATCHES = 8
# A gain is one more node, so it must give the typical channel at least this much finer steps.
_WORTHWHILE_GAIN = 1.25


class Setting(NamedTuple):
    """At `strength` 1, each channel's room would fill the range. `caution` gives spiky channels more room."""

    strength: float
    caution: float


@dataclass(frozen=True)
class Equalized:
    """The rescaled model, its tensors' statistics, and for the file's metadata what was done to them."""

    graph: Graph
    channels: dict[str, Channels]
    rescaled: list[dict[str, Any]]


def room_needed(channels: Channels, caution: float) -> Floats:
    """The magnitude that each channel may reach on data not yet seen, as a share of the tensor's peak."""
    peaks, spikiness, awake = channels.peaks, channels.spikiness, channels.peaks > 0
    if not awake.any():
        return np.ones_like(peaks)
    # A channel that looks calmer than its fellows may only have missed its moment.
    spikiness = np.maximum(spikiness, np.median(spikiness[awake]))
    room = peaks * np.maximum(spikiness / _STEADY, 1) ** caution * (1 + _FEW_BATCHES / channels.batches)
    typical = np.median(room[awake])
    room = np.where(awake, np.maximum(room, typical / 4), typical)
    return np.asarray(np.clip(room / peaks.max(), 1e-4, 1))


def stream_factors(streams: Streams, channels: Mapping[str, Channels], setting: Setting) -> Floats:
    """What to divide each stream by: at most 1, and never so little that a tensor's peak would grow."""
    shares = np.zeros(streams.count)
    for name, (ids, _) in streams.lanes.items():
        if name in channels:
            np.maximum.at(shares, ids, room_needed(channels[name], setting.caution))
    shares[FIXED] = 1
    factors = np.where(shares > 0, shares, 1) ** setting.strength
    for name in streams.gains:
        ids = streams.lanes[name].ids
        if np.median(factors[ids]) * _WORTHWHILE_GAIN > 1:
            factors[ids] = 1
    # Two digits serve as well, and the file's metadata lists every factor.
    unit = 10.0 ** (np.floor(np.log10(factors)) - 1)
    return np.asarray(np.minimum(np.ceil(factors / unit - 1e-6) * unit, 1))


def equalize(graph: Graph, streams: Streams, channels: Mapping[str, Channels], setting: Setting) -> Equalized:
    """Divide each stream in the layers that write it, and multiply it in those that read it."""
    factors, result = stream_factors(streams, channels, setting).astype(np.float32), graph.copy()
    copies = dict(zip(graph.nodes, result.nodes, strict=True))
    for linear, ids in streams.written.items():
        inputs, outputs = factors[streams.read.get(linear, [FIXED])], factors[ids]
        if (inputs != 1).any() or (outputs != 1).any():
            copy = Linear(copies[linear.node], linear.adder and copies[linear.adder])
            _rescale(copy, result, inputs, outputs)
    statistics, gains, groups = dict(channels), Gains(result), defaultdict(list)
    for name, (ids, trailing) in streams.lanes.items():
        if (factors[ids] == 1).all():
            continue
        scaled = name
        if readers := [copies[node] for node in streams.gains.get(name, ())]:
            gain = (1 / factors[ids]).reshape(-1, *[1] * trailing)
            if not gains.absorb(name, gain, readers):
                scaled = gains.insert(name, gain, readers)
        if name in channels:
            statistics[scaled] = channels[name].divided(factors[ids])
            groups[factors[ids].tobytes(), trailing, name if scaled != name else ""].append(scaled)
    gains.finish()
    return Equalized(result, statistics, [_entry(*key, names) for key, names in groups.items()])


def _rescale(linear: Linear, graph: Graph, inputs: Floats, outputs: Floats) -> None:
    weights = linear.weights(graph)
    grouped = weights.reshape(linear.groups, len(weights) // linear.groups, weights.shape[1], -1)
    columns = inputs.reshape(linear.groups, 1, -1, 1) if inputs.size > 1 else inputs
    weights = (grouped * columns).reshape(weights.shape)
    weights /= per_row(outputs, weights)
    linear.replace(graph, weights, linear.bias(graph) / outputs)


def _entry(factors: bytes, trailing: int, original: str, tensors: list[str]) -> dict[str, Any]:
    values = [float(f"{value:.2g}") for value in np.frombuffer(factors, np.float32)]
    entry = {"tensors": tensors, "axis": -1 - trailing, "factors": values}
    return entry | ({"original": original} if original else {})
