"""Keeps in float the layers whose inputs the data does not show well enough.

A state that is always zero, or a cache that is always empty, says nothing of the range that it will need.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from quantkit.data.feeds import Feed
from quantkit.data.listing import counted, some
from quantkit.graph.float_engine import TensorProbe
from quantkit.graph.model import Graph
from quantkit.graph.randomness import is_random
from quantkit.patterns.families import ALIASES
from quantkit.quantizer.job import Job
from quantkit.quantizer.placement.modes import place

# What they give is as wide as their widest operand.
_JOINS = (*ALIASES, "Add", "Sub", "Sum", "Concat", "Slice", "Split")

# A feature whose weights are this much smaller than another's is left with a few steps of them, or none.
_UNLIKE_WEIGHTS = 100

_FEWEST_SAMPLES = 8


def warn_of_few_samples(job: Job) -> Job:
    subject = "ranges" if job.options.mode == "static" else "fitted weights"
    calibrated = job.placement.quantized if job.options.mode == "static" else job.weights
    if not 0 < job.sample_count < _FEWEST_SAMPLES or not calibrated or job.is_text:
        return job
    return job.warning(
        f"The {subject} come from only {counted(job.sample_count, 'calibration sample')}, and so does the "
        "output error, which may be far larger on new data. Give about 100 typical samples."
    )


def keep_unexercised_in_float(job: Job) -> Job:
    same = _same_in_every_sample(job.samples) if job.sample_count > 1 else set()
    flat = _single_valued(job.graph.inputs, job)
    if same and same | flat == set(job.graph.inputs):
        job = job.warning(
            "Every calibration sample is the same, so the ranges will fit no other input. Give real samples."
        )
        same = set()
    idle, named, checked = _computed_only_from(flat | same, job.graph), list[str](), set[str]()
    states = _joined_with(
        [name for name in job.graph.inputs if name in flat and _is_state(name, job)], job.graph
    )
    idle |= states.keys()
    while fresh := [name for name in job.placement.quantized if name not in checked]:
        checked.update(fresh)
        idle |= _single_valued([name for name in fresh if name not in idle], job)
        layers = {
            x: states.get(name, name) for x in job.placement.layers for name in x.inputs if name in idle
        }
        for layer, name in layers.items():
            named.append(name)
            for node in layer.nodes:
                node.excluded = f"the calibration data never varies its input {name!r}, so no range is known"
        if layers:
            job = place(job)
    if not named:
        return job
    return job.warning(
        f"The calibration data never varies {some(list(dict.fromkeys(named)))}, so the layers that read it "
        "stay in float. Calibrate on typical values, such as the states of a real run."
    )


def keep_raw_features_in_float(job: Job) -> Job:
    """For want of any data. A first layer's weights show whether its features come in unlike units."""
    graph, raw = job.graph, list[str]()
    for layer in job.placement.weighted:
        assert layer.linear
        name = layer.linear.input
        while view := graph.producer(name, *ALIASES, "Cast", "Concat"):
            name = view.inputs[0]
        if name in graph.inputs:
            sizes = np.abs(layer.linear.weights(graph)).max(axis=0)
            if sizes.any() and sizes.max() > _UNLIKE_WEIGHTS * sizes[sizes > 0].min():
                raw.append(name)
                for node in layer.nodes:
                    node.excluded = f"its weights suggest that the features of {name!r} come in unlike units"
    if not raw:
        return job
    return place(job).warning(
        f"The features of {some(list(dict.fromkeys(raw)))} seem to come in unlike units, which one scale "
        "would not suit, so the layers that read them stay in float. Give some samples to have that measured."
    )


def _single_valued(names: Collection[str], job: Job) -> set[str]:
    """The tensors that never hold two different values. The first batch usually clears them all.

    A lone sample cannot vary much, and gives a range unless it is all zeros.
    """
    suspects, first = set(names), dict[str, object].fromkeys(names if job.sample_count == 1 else (), 0)
    probe = TensorProbe(job.graph, names, optimize=False)
    for feed in job.samples if suspects else ():
        tensors = probe(feed)
        for name in list(suspects):
            x = tensors[name]
            if not isinstance(x, np.ndarray) or (x.size and (x != first.setdefault(name, x.flat[0])).any()):
                suspects.remove(name)
        if not suspects:
            break
    return suspects


def _same_in_every_sample(samples: Sequence[Feed]) -> set[str]:
    """The inputs whose rows are all alike, as a learned first state's are."""
    first = {name: x[:1] for name, x in samples[0].items() if isinstance(x, np.ndarray) and x.ndim > 1}
    for feed in samples:
        first = {
            name: row
            for name, row in first.items()
            if feed[name].shape[1:] == row.shape[1:] and len(row) and (feed[name] == row).all()
        }
        if not first:
            break
    return {name for name, row in first.items() if len(np.unique(row)) > 1}


def _computed_only_from(inputs: set[str], graph: Graph) -> set[str]:
    """These inputs, and the tensors whose values no other input has a part in."""
    idle, live = set(inputs), set(graph.inputs) - inputs
    for node in graph:
        if not live.isdisjoint(node.reads) or is_random(node, graph):
            live.update(node.outputs)
        elif not idle.isdisjoint(node.reads):
            idle.update(node.outputs)
    return idle


def _is_state(name: str, job: Job) -> bool:
    """An empty cache is none: it will hold what it is joined to."""
    x = job.samples[0][name]
    return isinstance(x, np.ndarray) and x.dtype.kind == "f" and x.size > 0


def _joined_with(inputs: Collection[str], graph: Graph) -> dict[str, str]:
    """The tensors to which one of these inputs is added or concatenated, each with that input."""
    found = {name: name for name in inputs}
    for node in graph:
        if node.kind in _JOINS and (source := next(filter(None, map(found.get, node.inputs)), None)):
            found.update(dict.fromkeys(node.outputs, source))
    return found
