"""The algorithms that choose a planned model's numbers, in the order in which they run."""

from __future__ import annotations

from quantkit.quantizer.histogram import Histogram
from quantkit.quantizer.job import Job
from quantkit.quantizer.observation import observe
from quantkit.quantizer.ranges import METHODS, encoding_for
from quantkit.quantizer.weights import round_to_nearest, weight_scale


def calibrate(job: Job) -> None:
    method = job.options.method or "minmax"
    histograms = {name: Histogram() for name in job.plan.observed}
    observe(job.graph, list(histograms.items()), job.feeds("Measuring ranges"))
    for name, values in histograms.items():
        job.encodings[name] = encoding_for(METHODS[method](values), job.options.activations)
    job.recipe.append(f"{method} ranges")


def round_weights(job: Job) -> None:
    for layer in job.plan.weighted:
        assert layer.linear and layer.op
        weights, bias = layer.linear.weights(job.graph), layer.linear.bias(job.graph)
        x, limit = job.encodings[job.plan.rounded[layer.inputs[0]]], job.target.accumulator_limit(layer.op)
        scale = weight_scale(weights, bias, x, job.options.per_channel, limit)
        job.weights[layer.name] = round_to_nearest(weights, bias, scale)


STEPS = {"fast": (calibrate, round_weights), "normal": (calibrate, round_weights)}
