"""Static mode: every range is fixed now, from calibration data."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from quantkit.data.folder import ImageFolder
from quantkit.errors import DataError, OptionError
from quantkit.graph.float_engine import FloatEngine
from quantkit.quantizer.job import Job
from quantkit.quantizer.model import QuantizedModel
from quantkit.quantizer.pipeline import STEPS
from quantkit.quantizer.placement import place
from quantkit.quantizer.request import Request
from quantkit.quantizer.samples import Spool, read_samples
from quantkit.quantizer.workload import multiply_adds


def quantize_static(request: Request, calibration: Any) -> QuantizedModel:
    if request.budget is not None:
        raise OptionError("This release has no accuracy budget.")
    if calibration is None:
        raise DataError("There is no calibration data; give some typical inputs, about 100 samples.")
    graph = request.graph
    with ExitStack() as files:
        engine = FloatEngine(graph, graph.outputs)
        samples, count = read_samples(calibration, graph.signature, engine, files, request.progress)
        expected = Spool(files, (dict(zip(graph.outputs, engine(f), strict=True)) for f in samples[:8]))
        plan = place(graph, request.target, request.excluded)
        job = Job(
            options=request.options,
            target=request.target,
            progress=request.progress,
            graph=graph,
            samples=samples,
            expected=expected,
            plan=plan,
        )
        for step in STEPS[request.options.effort]:
            step(job)
        result = job.write()
        errors = job.output_errors(result, "Checking")
        work = multiply_adds(graph, samples[0])
    if isinstance(calibration, ImageFolder):
        job.metadata["preprocessing"] = calibration.preprocessing.to_dict()
    return request.answer(
        result,
        plan,
        job.metadata,
        int8_share=sum(work.get(layer.name, 0) for layer in plan.layers) / max(sum(work.values()), 1),
        output_error=max(errors.values(), default=0.0),
        samples=count,
        recipe=", ".join(job.recipe),
    )
