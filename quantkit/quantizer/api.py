"""`quantize`: checks the arguments, loads the model and runs the pipeline."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from quantkit.data.feeds import Feed, fed_names
from quantkit.errors import BudgetError, ModelError, OptionError, warn
from quantkit.frontends.modules import exported
from quantkit.graph.bodies import all_nodes
from quantkit.graph.defaults import expose_defaults
from quantkit.graph.fused.table import refuse_machine_layouts
from quantkit.graph.loading import ModelSource, load
from quantkit.graph.model import Graph
from quantkit.patterns.families import QUANTIZERS
from quantkit.progress import Progress, silent
from quantkit.quantizer.job import Job
from quantkit.quantizer.options import MAX_ERROR, Options, as_patterns, mark_excluded
from quantkit.quantizer.pipeline import run_pipeline
from quantkit.quantizer.precision.budget import Budget
from quantkit.quantizer.result import QuantizedModel, make_report, stored_bytes
from quantkit.quantizer.target import Target

if TYPE_CHECKING:
    import torch


def quantize(
    model: ModelSource | torch.nn.Module,
    calibration: Any = None,
    *,
    target: str = "native",
    activations: str | None = None,
    per_channel: bool = True,
    reduce_range: bool | None = None,
    mode: str = "static",
    weights: str = "int8",
    block_size: int = 32,
    effort: str = "normal",
    method: str | None = None,
    exclude: Iterable[str] = (),
    max_error: float | None = MAX_ERROR,
    budget: Budget | None = None,
    progress: Progress | None = None,
) -> QuantizedModel:
    """Turn a float model into a standard int8 ONNX model. docs/quantization.md has the details."""
    options = Options(
        target=target,
        activations=activations,
        per_channel=per_channel,
        reduce_range=reduce_range,
        mode=mode,
        weights=weights,
        block_size=block_size,
        effort=effort,
        method=method,
        exclude=as_patterns(exclude),
        # Four bits are asked for to save room, and are seldom within the default.
        max_error=None if max_error is MAX_ERROR and weights == "int4" else max_error,
    )
    runtime = Target(target, activations, per_channel, weights, block_size, reduce_range)
    if calibration is None and mode != "static" and max_error is not None and max_error is not MAX_ERROR:
        raise OptionError("max_error needs samples to measure on; give some, or leave it out.")
    runtime.require("mode", mode, runtime.rules.modes)
    if mode == "weight_only":
        runtime.require_blocks()
    if budget is not None and not isinstance(budget, Budget):
        raise OptionError(f"budget is {budget!r}; give a Budget, such as Budget(min_agreement=0.99).")
    if progress is not None and not callable(progress):
        raise OptionError(f"progress is {progress!r}; give a function of (stage, done, total).")
    model, calibration = exported(model, calibration, with_cache=mode == "weight_only")
    graph = _load_float(model, options)
    calibration, fed = fed_names(calibration) if graph.defaults else (calibration, [])
    defaults = _prepare(graph, options, fed)

    def reload() -> Graph:
        _prepare(again := _load_float(model, options), options, fed)
        return again

    original, float_bytes = [(node.name, node.op_type) for node in graph], stored_bytes(graph)
    with ExitStack() as files:
        job = run_pipeline(
            Job(graph, calibration, options, runtime, budget, progress or silent, files, reload, defaults)
        )
    assert job.result
    quantized = QuantizedModel(job.result, make_report(job, original, float_bytes))
    for warning in quantized.report.warnings:
        warn(warning)
    if job.verdict and job.verdict.complaint:
        raise BudgetError(job.verdict.complaint, model=quantized, achieved=job.verdict.figure)
    return quantized


def _prepare(graph: Graph, options: Options, fed: Sequence[str]) -> Feed:
    """Returns the defaults of the inputs that are fed."""
    mark_excluded(list(all_nodes(graph)), options.exclude)
    return expose_defaults(graph, fed)


def _load_float(model: Any, options: Options) -> Graph:
    graph = load(model, mapped=options.mode == "weight_only")
    refuse_machine_layouts(graph)
    quantizers = (node for node in graph.nodes if node.op_type in QUANTIZERS)
    if node := next((node for node in quantizers if node.input(0) not in graph.constants), None):
        raise ModelError(
            f"The model is quantized already: it has the {node.op_type} node {node.name!r}. "
            "Run it with Session, or quantize the float model that it came from.",
            node=node.name,
        )
    return graph
