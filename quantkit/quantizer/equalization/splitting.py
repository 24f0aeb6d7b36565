"""Outlier channel splitting (Zhao et al. 2019) for the hidden layer of a feed-forward block.

A transformer has a few hidden channels whose values and weights are both huge, so that no scale can hide one
in the other. Such a channel is computed several times, and each copy takes a share of the weights.
"""

from __future__ import annotations

import numpy as np

from quantkit.graph.model import Graph
from quantkit.patterns.linear import Floats, Linear
from quantkit.quantizer.equalization.groups import Ids
from quantkit.quantizer.placement.layers import Layer

_EXTRA_CHANNELS = 32  # Whole tiles of the kernels.
_FEWEST_CHANNELS = 16 * _EXTRA_CHANNELS
_LEAST_GAIN = 2


def copies_needed(weights: Floats, ranges: Floats) -> Ids:
    """Of each channel that these weights read. All 1, unless more would halve the weights' noise."""
    ones = np.ones(len(ranges), np.intp)
    if len(ranges) < _FEWEST_CHANNELS:
        return ones
    sizes, copies = np.abs(weights) * ranges.astype(np.float32), ones.copy()
    peaks = sizes.max(axis=0)
    for _ in range(_EXTRA_CHANNELS):
        copies[np.argmax(peaks / copies)] += 1
    before, after = (np.square(x.max(axis=1), dtype=np.float64).sum() for x in (sizes, sizes / copies))
    return copies if before > _LEAST_GAIN * after else ones


def split_channels(graph: Graph, writer: Layer, reader: Linear, copies: Ids) -> None:
    """Copies are neighbours, so that GPTQ can make up for one's error in the next."""
    linear = writer.linear
    assert linear
    linear.replace(graph, linear.weights(graph).repeat(copies, axis=0), linear.bias(graph).repeat(copies))
    for node in writer.nodes[len(linear.nodes) :]:
        for index, name in enumerate(node.inputs):
            if (values := graph.constants.get(name)) is not None and values.size > 1:
                graph.set_input(node, index, graph.add_constant(name, values.repeat(copies, axis=-1)))
    shares = np.divide(reader.weights(graph), copies, dtype=np.float32)
    reader.replace(graph, shares.repeat(copies, axis=1), reader.bias(graph))
