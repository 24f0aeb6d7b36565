"""Smooths attention's queries, keys, values and results, through the weights of its four projections.

A factor on a key's channel is undone on the query's. A constant added to all keys moves a row of scores
alike, which a softmax ignores. A value's factor and offset come out unchanged, since probabilities sum to 1.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from quantkit.data.feeds import Feed
from quantkit.errors import QuantkitError
from quantkit.graph.builder import Builder
from quantkit.graph.float_engine import TensorProbe
from quantkit.graph.model import Graph, Node
from quantkit.patterns.attention import AttentionNodes, attention_ending_at
from quantkit.patterns.families import ALIASES, SHAPE_READERS
from quantkit.patterns.linear import Floats, Linear
from quantkit.quantizer.calibration.observers import Channels
from quantkit.quantizer.equalization.centering import mean_output
from quantkit.quantizer.equalization.channel_ranges import balanced_ranges, least_ranges
from quantkit.quantizer.equalization.groups import Ids
from quantkit.quantizer.equalization.rescaling import Scaled, few_digits, two_digits
from quantkit.quantizer.placement.layers import Placement
from quantkit.quantizer.weights.ties import Ties

_MOVES = (*ALIASES, "Expand", "Slice", "Split")
_MANY_KEYS = 128
"""Among so many, small probabilities round to zero, and centered values lose less by that. Among few, an idle
head attends to a token whose values are near zero, and those should stay exact."""


@dataclass(frozen=True)
class Projections:
    """`writers` give the values and then, unless more than moves lie between, the queries and the keys."""

    nodes: AttentionNodes
    writers: tuple[Linear, ...]
    reader: Linear
    tensors: tuple[str, ...]
    """All that hold the writers' channels, as far as the reader's input."""

    @property
    def operands(self) -> list[str]:
        return [self.nodes.context.inputs[1], *self.nodes.scores[0].inputs][: len(self.writers)]

    @property
    def observed(self) -> list[str]:
        return [*dict.fromkeys(linear.output for linear in self.writers), self.reader.input]

    def first_ids(self, graph: Graph) -> dict[Linear, int]:
        """The writers' channels are numbered in one run. One fc may write all three operands."""
        linears = list(dict.fromkeys(self.writers))
        sizes = [len(linear.weights(graph)) for linear in linears]
        return {linear: sum(sizes[:at]) for at, linear in enumerate(linears)}


class _Moved(NamedTuple):
    """The tensors that hold one tensor's values, and the other nodes that read any of them."""

    tensors: list[str]
    readers: list[tuple[Node | None, int]]


def _moved(name: str, graph: Graph) -> _Moved:
    found = _Moved([name], [])
    for tensor in found.tensors:
        if graph.value(tensor).is_pinned:
            found.readers.append((None, 0))
        for node in dict.fromkeys(graph.consumers(tensor)):
            # Indices that come from the data could pick another channel in each run.
            if node.kind in _MOVES or (node.kind == "Gather" and node.inputs[1] in graph.constants):
                found.tensors.extend(filter(None, node.outputs))
            elif node.kind not in SHAPE_READERS:
                found.readers.extend((node, at) for at, x in enumerate(node.inputs) if x == tensor)
    return found


def find_projections(graph: Graph, placement: Placement) -> Iterator[Projections]:
    """Of each quantized attention whose values and results nothing else reads."""
    tied = Ties(graph, placement).linears
    linears = [x.linear for x in placement.weighted if x.linear and x.linear.channel_axis == -1]
    fcs = {linear.node: linear for linear in linears if linear not in tied}
    moves = {linear: _moved(linear.output, graph) for linear in fcs.values()}
    writers = {reader: linear for linear, moved in moves.items() for reader in moved.readers}
    for layer in placement.layers:
        if not (layer.probabilities and (nodes := attention_ending_at(layer.nodes[0], graph))):
            continue
        result = _moved(nodes.context.outputs[0], graph)
        reader = next((fcs.get(node) for node, at in result.readers if node and at == 0), None)
        slots = [(nodes.context, 1), (nodes.scores[0], 0), (nodes.scores[0], 1)]
        if not graph.sole_consumer(nodes.softmax.inputs[0]):  # Only a softmax ignores the keys' offsets.
            slots = slots[:1]
        for used in (slots, slots[:1]) if reader and len(result.readers) == 1 else ():
            found = [writers[slot] for slot in used if slot in writers]
            if reader and len(found) == len(used) and all(set(moves[x].readers) <= set(used) for x in found):
                tensors = dict.fromkeys(name for x in found for name in moves[x].tensors)
                yield Projections(nodes, tuple(found), reader, (*tensors, *result.tensors))
                break


def trace_channels(graph: Graph, attentions: Sequence[Projections], feed: Feed) -> dict[str, Ids]:
    """The channel of each value in their tensors, from a run in which the fcs write channel numbers."""
    graph, names = graph.copy(), [name for found in attentions for name in found.tensors]
    for found in attentions:
        for linear, first in found.first_ids(graph).items():
            name, last = linear.output, graph.producer(linear.output)
            assert last
            graph.rewire(last, outputs=[graph.fresh_name(name)])
            build, ids = Builder.after(graph, last), first + np.arange(len(linear.weights(graph)))
            shape = build.add("Shape", f"{name}_shape", last.outputs)
            build.add("Expand", f"{name}_ids", [ids.astype(np.float32), shape], output=name)
    try:
        values = TensorProbe(graph, names, optimize=False)(feed)
    except QuantkitError:
        return {}
    usable = (name for name in names if values[name].size and np.isfinite(values[name]).all())
    return {name: _one_period(np.rint(values[name]).astype(np.intp)) for name in usable}


def _one_period(ids: Ids) -> Ids:
    """The least part of the array of which it is a tiling. Samples and tokens shrink to one."""
    for axis, size in enumerate(ids.shape):
        for period in (n for n in range(1, size) if size % n == 0):
            tiles = ids.reshape(*ids.shape[:axis], -1, period, *ids.shape[axis + 1 :])
            if (tiles == tiles.take([0], axis)).all():
                ids = ids.take(range(period), axis)
                break
    return ids


def smooth_attention(
    graph: Graph, found: Projections, ids: Mapping[str, Ids], seen: Mapping[str, Channels], samples: int
) -> dict[str, Scaled]:
    """Rewrites the projections, if the channels are laid out as attention has them."""
    if not (set(found.tensors) <= ids.keys() and _is_usual(found, ids)):
        return {}
    firsts, reader = found.first_ids(graph), found.reader
    written = Channels.joined([seen[linear.output] for linear in firsts])
    movable = np.concatenate([np.full(len(x.weights(graph)), bool(x.bias_slot)) for x in firsts])
    factors, offsets, peak = np.ones(len(movable)), np.zeros(len(movable), np.float32), 0.0
    if len(found.writers) > 1:
        queries, keys = _pairs(found, ids)
        offsets[keys] = few_digits(written.middles * movable)[keys]
        peaks = written.peaks_about(offsets)
        of_queries, of_keys = least_ranges(_largest(keys, peaks[queries])), least_ranges(peaks[keys])
        factors[keys] = two_digits(np.sqrt(of_keys / of_queries))
        factors[queries], peak = 1 / factors[keys], np.sqrt(of_keys * of_queries).max()

    values = np.resize(ids[reader.input], reader.input_channels(graph))
    if reader.bias_slot and seen[found.writers[0].output].count >= _MANY_KEYS * samples:
        offsets[values] = few_digits(written.means * movable)[values]
    result, weights = seen[reader.input], reader.weights(graph)
    before, after = written.peaks_about(offsets)[values], result.peaks_about(offsets[values])
    ranges = _largest(values, balanced_ranges(np.sqrt(before * after), result.variances, weights))
    # Slices of one fc's result share a range, so the values are brought to that of the keys.
    factors[values] = two_digits(ranges * ((before / ranges).max() or 1) / (peak or before.max() or 1))

    for linear, first in firsts.items():
        own = slice(first, first + len(linear.weights(graph)))
        scaled = np.divide(linear.weights(graph), factors[own, None], dtype=np.float32)
        linear.replace(graph, scaled, (linear.bias(graph) - offsets[own]) / factors[own])
    bias = reader.bias(graph) + mean_output(weights, offsets[values])
    reader.replace(graph, np.multiply(weights, factors[values], dtype=np.float32), bias)
    return {name: Scaled(name, factors[ids[name]], -1, offsets[ids[name]]) for name in found.tensors}


def _is_usual(found: Projections, ids: Mapping[str, Ids]) -> bool:
    """Whether each channel has one role, the same for every token, and each query's meets one key's."""
    operands = [ids[name] for name in found.operands]
    roles = np.concatenate([np.unique(x) for x in operands])
    by_token = (x.ndim < 2 or x.shape[axis] > 1 for x, axis in zip(operands, (-2, -2, -1), strict=False))
    result = ids[found.reader.input]
    if any(by_token) or result.size > result.shape[-1] or len(np.unique(roles)) < len(roles):
        return False
    if set(result.flat) != set(operands[0].flat):
        return False
    return len(operands) == 1 or len(set(zip(*_pairs(found, ids), strict=True))) == len(
        np.unique(operands[1])
    )


def _pairs(found: Projections, ids: Mapping[str, Ids]) -> tuple[Ids, Ids]:
    """The channels of the queries, and those of the keys that they are multiplied by."""
    queries, keys = ids[found.operands[1]], ids[found.operands[2]].swapaxes(-1, -2)
    queries, keys = np.array(queries, ndmin=keys.ndim), np.array(keys, ndmin=queries.ndim)
    shape = np.lcm(queries.shape, keys.shape)
    return np.tile(queries, shape // queries.shape).ravel(), np.tile(keys, shape // keys.shape).ravel()


def _largest(ids: Ids, values: Floats) -> Floats:
    """For each entry, the largest value with its id. Grouped heads use a channel several times."""
    largest = np.zeros(ids.max() + 1)
    np.maximum.at(largest, ids, values)
    return largest[ids]
