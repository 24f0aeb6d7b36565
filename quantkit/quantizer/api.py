"""The front door."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from quantkit.data.folder import ImageFolder
from quantkit.errors import DataError, ModelError, OptionError
from quantkit.graph.float_engine import FloatEngine
from quantkit.graph.loading import ModelSource, load
from quantkit.graph.metadata import write_metadata
from quantkit.graph.model import Graph
from quantkit.quantizer.budget import Budget
from quantkit.quantizer.folding import fold
from quantkit.quantizer.job import Job
from quantkit.quantizer.model import QuantizedModel
from quantkit.quantizer.options import Options, Progress, as_patterns, excluded_nodes
from quantkit.quantizer.pipeline import STEPS
from quantkit.quantizer.placement import place
from quantkit.quantizer.report import Report, node_reports, stored_bytes
from quantkit.quantizer.samples import Spool, read_samples
from quantkit.quantizer.target import Target
from quantkit.quantizer.workload import multiply_adds


def quantize(
    model: ModelSource,
    calibration: Any = None,
    *,
    target: str = "native",
    activations: str = "uint8",
    per_channel: bool = True,
    mode: str = "static",
    effort: str = "normal",
    method: str | None = None,
    exclude: Iterable[str] = (),
    budget: Budget | None = None,
    progress: Progress | None = None,
) -> QuantizedModel:
    """Turn a float model into a standard int8 ONNX model. docs/quantization.md has the details."""
    options = Options(
        target=target,
        activations=activations,
        per_channel=per_channel,
        mode=mode,
        effort=effort,
        method=method,
        exclude=as_patterns(exclude),
    )
    runtime = Target(target, activations)
    if budget is not None:
        raise OptionError("This release has no accuracy budget.")
    if progress is not None and not callable(progress):
        raise OptionError(f"progress is {progress!r}; give a function of (stage, done, total).")
    progress = progress or (lambda stage, done, total: None)
    graph = _load_float(model)
    if calibration is None:
        raise DataError("There is no calibration data; give some typical inputs, about 100 samples.")
    original, float_bytes = [node.copy() for node in graph.nodes], stored_bytes(graph)
    excluded = excluded_nodes(original, options.exclude)
    fold(graph, excluded)
    with ExitStack() as files:
        engine = FloatEngine(graph, graph.outputs)
        samples, count = read_samples(calibration, graph.signature, engine, files, progress)
        expected = Spool(files, (dict(zip(graph.outputs, engine(f), strict=True)) for f in samples[:8]))
        plan = place(graph, runtime, excluded)
        job = Job(
            options=options,
            target=runtime,
            progress=progress,
            graph=graph,
            samples=samples,
            expected=expected,
            plan=plan,
        )
        for step in STEPS[effort]:
            step(job)
        result = job.write()
        errors = job.output_errors(result, "Checking")
        work = multiply_adds(graph, samples[0])
    fields = {"options": options.to_dict(), "float_nodes": plan.float_nodes}
    fields["folded"] = {node.name: node.absorbed for node in graph.nodes if node.absorbed}
    if isinstance(calibration, ImageFolder):
        fields["preprocessing"] = calibration.preprocessing.to_dict()
    write_metadata(result, fields)
    report = Report(
        nodes=node_reports(original, graph, plan),
        int8_share=sum(work[layer.name] for layer in plan.weighted) / max(sum(work.values()), 1),
        float_bytes=float_bytes,
        int8_bytes=stored_bytes(result),
        output_error=max(errors.values(), default=0.0),
        samples=count,
        recipe=", ".join(job.recipe),
    )
    return QuantizedModel(
        result, report, Path(model).absolute() if isinstance(model, str | os.PathLike) else None
    )


def _load_float(model: ModelSource) -> Graph:
    if any(kind.__module__.startswith("torch.nn") for kind in type(model).__mro__):
        raise ModelError(
            "This release takes no torch modules; export the module with torch.onnx.export first."
        )
    graph = load(model)
    if node := next((node for node in graph.nodes if "QuantizeLinear" in node.op_type), None):
        raise ModelError(
            f"The model is quantized already: it has the {node.op_type} node {node.name!r}. "
            "Run it with Session, or quantize the float model that it came from.",
            node=node.name,
        )
    return graph
