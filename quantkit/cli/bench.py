"""`quantkit bench`: times a model on each backend, against float."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import quantkit as qk
from quantkit.backends.cores import default_threads
from quantkit.cli.options import (
    DATA_HELP,
    DataFlags,
    Format,
    FormatOption,
    ModelArgument,
    ThreadsOption,
    numbers,
    opened,
    with_data_flags,
)
from quantkit.cli.support import absence, built_in
from quantkit.cli.terminal import progress_bar, show, show_json
from quantkit.data.batches import batches
from quantkit.data.feeds import Feed
from quantkit.data.listing import counted
from quantkit.errors import DataError, OptionError
from quantkit.graph.decoder import cache_pairs
from quantkit.graph.loading import load
from quantkit.graph.model import Graph
from quantkit.graph.saving import fits_in_proto, to_proto
from quantkit.graph.tensors import Signature
from quantkit.patterns.non_finite import tolerant_inputs
from quantkit.report.text import columns, milliseconds
from quantkit.report.timing import StepTime, cause_of_slowness, median_seconds, step_name, step_times
from quantkit.report.unquantized import without_quantization

_MAX_INPUT_VALUES = 1 << 31


@with_data_flags
def bench(
    model: ModelArgument,
    flags: DataFlags,
    backend: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="A backend to time. Repeatable. Default: native, onednn and cuda, if available.",
        ),
    ] = None,
    original: Annotated[
        Path | None,
        typer.Option("--float", help="The float baseline. Default: MODEL, dequantized."),
    ] = None,
    data: Annotated[Path | None, typer.Option(help=f"{DATA_HELP} Its first batch is used.")] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="[NAME=]1x3x224x224", help="The shape of a random input. Repeatable."),
    ] = None,
    threads: ThreadsOption = None,
    seconds: Annotated[
        float, typer.Option(min=0, max=3600, metavar="S", help="How long to time each backend.")
    ] = 1.0,
    profile: Annotated[bool, typer.Option("--profile", help="Also show each step's time and GOPS.")] = False,
    form: FormatOption = Format.table,
) -> None:
    """Time a model on each backend, against float."""
    timed = opened(model)
    graph = load(timed.source)
    baseline = opened(original, with_cache=bool(cache_pairs(graph))) if original else None
    if data and shape:
        raise OptionError("--data and --shape both set the input; give one of them.")
    if math.isnan(seconds):
        raise OptionError("--seconds is nan; give a number.")
    if data:
        folder = timed.folder or (baseline.folder if baseline else None)
        feed = next(batches(flags.open(data, graph, folder), graph.signature, tolerant_inputs(graph)))
    else:
        feed = _random_feed(graph.signature, shape or [], flags)
    threads = threads or default_threads()
    sessions = _sessions(
        timed.source, graph, baseline.source if baseline else None, backend or _fast_backends(), threads
    )
    with progress_bar() as progress:
        times = median_seconds(sessions, feed, seconds, progress)

    results = [_result(name, session, times, feed) for name, session in sessions.items()]
    profiles = {name: step_times(session, feed) for name, session in sessions.items() if profile}
    shapes = {name: list(np.shape(x)) for name, x in feed.items()}
    if form == "json":
        for result in results if profile else ():
            result["steps"] = [
                vars(step) | {"seconds": taken, "operations": operations}
                for step, taken, operations in profiles[result["backend"]]
            ]
        show_json({"threads": threads, "inputs": shapes, "results": results})
        return
    for name, steps in profiles.items():
        if name != "float" or len(profiles) == 1:
            show(f"{name}, each step timed alone:\n{_profile_table(steps)}\n")
    inputs = ", ".join(f"{name!r} {dims}" for name, dims in shapes.items())
    show(f"Median time of a run on {counted(threads, 'thread')}, for {inputs}:")
    _show_results(results)


def _fast_backends() -> list[str]:
    return [name for name in built_in() if name != "reference" and not absence(name)]


def _sessions(
    model: Path | Graph, graph: Graph, original: Path | Graph | None, backends: Sequence[str], threads: int
) -> dict[str, qk.Session]:
    """Fallbacks are counted in the table instead of warned about."""
    sessions = {
        name: qk.Session(model, backend=name, fallback="ignore", threads=threads)
        for name in backends or ["auto"]
    }
    plans = [step for session in sessions.values() for step in session.explain()]
    if not original and all(step.backend == "float" and not step.fallback for step in plans):
        return {"float": next(iter(sessions.values()))}
    twin = None if original else without_quantization(graph)
    baseline = to_proto(twin) if twin and fits_in_proto(twin.constants) else original
    return ({"float": qk.Session(baseline, threads=threads)} if baseline else {}) | sessions


def _random_feed(signature: Signature, shapes: Sequence[str], flags: DataFlags) -> Feed:
    if flags != DataFlags(batch_size=flags.batch_size):
        raise OptionError("The flags for pictures and text need --data; size a random input with --shape.")
    given = {}
    for entry in shapes:
        name, _, dims = entry.rpartition("=")
        name = name or next(iter(signature.inputs), "")
        if name not in signature.inputs:
            raise OptionError(f"--shape names {name!r}, but the model takes {signature}.")
        given[name] = numbers("--shape", dims, int)
    # An axis that has a name has the same size in every input, as the ids and the mask of a text do.
    named = {
        dim: size
        for name, sizes in given.items()
        for dim, size in zip(signature.inputs[name].shape or (), sizes, strict=False)
        if isinstance(dim, str)
    }
    rng, feed = np.random.default_rng(0), {}
    for name, kind in signature.inputs.items():
        shape: Any = given.get(name, kind.shape and tuple(named.get(str(dim), dim) for dim in kind.shape))
        if shape and name not in given and (flags.batch_size is not None or not isinstance(shape[0], int)):
            shape = (1 if flags.batch_size is None else flags.batch_size, *shape[1:])
        if kind.dtype is None or shape is None or not all(isinstance(dim, int) for dim in shape):
            raise DataError(
                f"Input {name!r} is {kind}; give its sizes with --shape, or real inputs with --data."
            )
        if min(shape, default=1) < 1 or math.prod(shape) > _MAX_INPUT_VALUES:
            raise OptionError(
                f"Input {name!r} would have shape {shape}; use from 1 to {_MAX_INPUT_VALUES:,} values."
            )
        # Ones are valid as token ids and as masks alike.
        values = rng.random(shape, np.float32) if kind.dtype.kind == "f" else np.ones(shape, np.uint8)
        feed[name] = np.asarray(values, kind.dtype)
    return feed


def _result(name: str, session: qk.Session, times: dict[str, float], feed: Feed) -> dict[str, Any]:
    speedup = times["float"] / times[name] if "float" in times else None
    cause = None
    if speedup is not None and speedup < 1:
        oracle = "it is plain NumPy, written to check the other backends."
        cause = oracle if name == "reference" else cause_of_slowness(step_times(session, feed))
    fallbacks = sum(step.fallback for step in session.explain())
    return {
        "backend": name,
        "seconds": times[name],
        "speedup": speedup,
        "fallbacks": fallbacks,
        "cause": cause,
    }


def _show_results(results: Sequence[dict[str, Any]]) -> None:
    headings = ["backend", "time", "vs float", "fallbacks"]
    rows = [
        [
            r["backend"],
            milliseconds(r["seconds"]),
            f"{r['speedup']:.2f}x" if r["speedup"] else "",
            r["fallbacks"],
        ]
        for r in results
    ]
    show(columns(headings, rows, right=headings[1:]))
    for result in results:
        if result["cause"]:
            show(f"\n{result['backend']} is slower than float: {result['cause']}")
    if results[0]["backend"] != "float":
        show("\nTo see the gain over float, give the original model with --float.")
    elif len(results) == 1:
        show("\nThe model has no int8 steps; `quantkit quantize` makes them.")


def _profile_table(profile: Sequence[StepTime]) -> str:
    total = sum(entry.seconds for entry in profile) or 1
    rows = [
        [
            milliseconds(entry.seconds),
            f"{entry.seconds / total:.1%}",
            f"{entry.gops:,.1f}" if entry.operations else "",
            entry.step.kernel or f"{entry.step.op} ({entry.step.backend})",
            step_name(entry.step),
        ]
        for entry in profile
    ]
    return columns(["time", "share", "GOPS", "kernel", "node"], rows, right=["time", "share", "GOPS"])
