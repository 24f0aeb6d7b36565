"""The pipeline's step that centers the input of a tied output layer, in weight-only mode.

Such a layer cannot be fitted, since its integers are the embedding's. After a LayerNorm, as in GPT-2, a few
channels of its input are huge and nearly constant. They would magnify the rounding of their weights, and
coarsen the steps of the other channels.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from quantkit.graph.builder import Builder
from quantkit.graph.float_engine import FloatEngine
from quantkit.graph.model import Graph
from quantkit.graph.randomness import seeded
from quantkit.patterns.linear import Floats, Linear
from quantkit.patterns.norm import norm_ending_at
from quantkit.quantizer.equalization.centering import centering_of
from quantkit.quantizer.job import Job
from quantkit.quantizer.placement.modes import place
from quantkit.quantizer.weights.ties import Ties

_BATCHES = 4
_LEAST_SHARE = 0.5
"""Of the input's energy, that its mean must hold to be worth an Add over the whole vocabulary."""


def center_tied_heads(job: Job) -> Job:
    if not job.sample_count:
        return job
    shifted = [x for x in job.placement.weighted if x.linear and _follows_a_shift(x.linear, job.graph)]
    heads = Ties(job.graph, job.placement).heads if shifted else set()
    for head in (layer.linear for layer in shifted if layer in heads and layer.linear):
        if (means := _large_means(head.input, job)) is None:
            continue
        biased = place(replace(job, graph=_with_a_bias(head, job.graph)))
        if centering := centering_of(head.input, biased.graph, biased.placement):
            centering.subtract(biased.graph, means)
            # `compare` pairs tensors by name, and these no longer hold the float model's values.
            for product in (x.node.outputs[0] for x in centering.readers if x.bias_add):
                biased.graph.rename(product, biased.graph.fresh_name(f"{product}_centered"))
            job = biased
    job.graph.release()
    return job


def _follows_a_shift(linear: Linear, graph: Graph) -> bool:
    last = graph.producer(linear.input)
    return bool(last and (norm := norm_ending_at(last, graph)) and norm.shift is not None)


def _large_means(name: str, job: Job) -> Floats | None:
    """Of the tensor's channels, on a few batches from all over the data."""
    feeds, model = job.samples[job.held_out :], FloatEngine(seeded(job.graph), [name], optimize=False)
    seen = (job.padding.remove(model.by_name(x), x)[name] for x in feeds[:: -(-len(feeds) // _BATCHES)])
    rows = np.concatenate([x.reshape(-1, x.shape[-1]) for x in seen], dtype=np.float64)
    if not (rows.size and np.isfinite(rows).all()):
        return None
    means = rows.mean(axis=0)
    return means.astype(np.float32) if np.mean(means**2) > _LEAST_SHARE * np.mean(rows**2) else None


def _with_a_bias(head: Linear, graph: Graph) -> Graph:
    """A copy, in which the layer adds zeros if it added nothing."""
    graph = graph.copy()
    if not head.bias_slot and (node := graph.producer(head.output)):
        product = graph.fresh_name(f"{head.output}_product")
        graph.types[product] = graph.type_of(head.output)
        graph.rewire(node, outputs=[product])
        zeros = np.zeros(len(head.weights(graph)), np.float32)
        Builder.after(graph, node).add("Add", f"{node.name}_bias", [product, zeros], output=head.output)
    return graph
