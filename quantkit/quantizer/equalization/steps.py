"""The pipeline's steps that equalize channels."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from quantkit.patterns.linear import Floats
from quantkit.quantizer.calibration.observers import Channels
from quantkit.quantizer.calibration.ranges import encode, minmax
from quantkit.quantizer.calibration.steps import smoothed_encodings
from quantkit.quantizer.calibration.trials import fit_best
from quantkit.quantizer.equalization.depthwise import stretch_factors
from quantkit.quantizer.equalization.groups import FIXED, Groups, find_groups
from quantkit.quantizer.equalization.rescaling import rescale
from quantkit.quantizer.equalization.scales import Setting, group_factors
from quantkit.quantizer.job import Job
from quantkit.quantizer.placement.static import place_static

_MILD = Setting(strength=0.5, caution=1.5)
_CAREFUL, _BOLD = Setting(strength=0.8, caution=1.5), Setting(strength=0.8, caution=0.75)


def equalize_channels(job: Job) -> Job:
    """Also gives each tensor the range from its lowest to its highest value."""
    groups = find_groups(job.graph, job.placement, job.smoothed)
    linears = (layer.linear for layer in job.placement.layers if layer.linear)
    trailing = {linear.input: linear.trailing_axes(job.graph) for linear in linears}
    trailing |= {name: x.trailing for name, x in groups.tensors.items() if (x.ids != FIXED).any()}
    trailing |= {x.output: 0 for x in job.placement.weighted if x.output in job.smoothed}
    job = replace(job, channels={name: Channels(trailing.get(name)) for name in job.placement.quantized})
    candidates = [partial(_equalized, job, groups, s) for s in (_settings(job) if groups.read else [None])]
    return fit_best(job, "channels", list(job.channels.items()), candidates)


def stretch_depthwise_channels(job: Job) -> Job:
    if job.target.activations.is_wide:
        return job
    groups = find_groups(job.graph, job.placement, job.smoothed)
    return _rescaled(job, groups, stretch_factors(job, groups)) or job


def _settings(job: Job) -> list[Setting | None]:
    """Those to try, the default first. None leaves the channels alone."""
    if job.options.effort == "fast":
        return [_MILD]
    # A sentence has few tokens where a picture has many pixels, so its channels look spikier than they are.
    reads_text = any(layer.embedding for layer in job.placement.layers)
    return [_BOLD, _CAREFUL, None] if reads_text else [_CAREFUL, _BOLD, None]


def _equalized(job: Job, groups: Groups, setting: Setting | None) -> Job:
    if setting and (rescaled := _rescaled(job, groups, group_factors(groups, job.channels, setting))):
        job = rescaled.noting(equalization="equalized channels")
    observed = {name: job.channels[name] for name in job.placement.observed}
    encodings = encode(observed, minmax, job.target.activations) | smoothed_encodings(job)
    return replace(job, encodings=encodings).noting(ranges="minmax ranges")


def _rescaled(job: Job, groups: Groups, factors: Floats) -> Job | None:
    """The same job with its channels rescaled, if that changes anything. Each range stays as it is."""
    if (factors == 1).all():
        return None
    result = rescale(job.graph, groups, factors)
    placement = place_static(result.graph, job.target)
    sources = {x: result.tensors[x].source if x in result.tensors else x for x in placement.quantized}
    # A Mul that the target cannot fuse would change what is quantized.
    if not job.placement.quantized.keys() >= set(sources.values()):
        return None
    channels, rescaled = {}, {}
    for name, source in sources.items():
        channels[name], earlier = job.channels[source], job.rescaled.get(source)
        if scaled := result.tensors.get(name):
            channels[name], rescaled[name] = channels[name].divided(scaled.factors), scaled.after(earlier)
        elif earlier:
            rescaled[name] = earlier
    known = {name: job.placement.quantized[sources[name]] for name in placement.observed}
    encodings = {name: job.encodings[old] for name, old in known.items() if old in job.encodings}
    job = replace(job, graph=result.graph, placement=placement)
    return replace(job, channels=channels, rescaled=rescaled, encodings=encodings)
