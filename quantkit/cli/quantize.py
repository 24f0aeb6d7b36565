"""`quantkit quantize`: writes a quantized model."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

import quantkit as qk
from quantkit.cli.options import (
    DATA_HELP,
    DataFlags,
    Format,
    FormatOption,
    ModelArgument,
    opened,
    with_data_flags,
)
from quantkit.cli.terminal import note, progress_bar, show, show_json
from quantkit.errors import OptionError
from quantkit.graph.files.writing import check_output
from quantkit.graph.loading import load
from quantkit.quantizer.options import MAX_ERROR


@with_data_flags
def quantize(
    model: ModelArgument,
    output: Annotated[Path, typer.Option("--output", "-o", help="The ONNX file to write.")],
    flags: DataFlags,
    data: Annotated[Path | None, typer.Option(help=f"Calibration samples. {DATA_HELP}")] = None,
    target: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="Where the file will run: in quantkit on native, onednn or cuda; "
            "or in onnxruntime, openvino, tensorrt or qnn.",
        ),
    ] = "native",
    activations: Annotated[
        str | None,
        typer.Option(metavar="TYPE", help="uint8, int8, uint16 or int16. Default: what the target needs."),
    ] = None,
    per_channel: Annotated[
        bool,
        typer.Option(
            "--per-channel/--per-tensor", help="A weight scale for each output channel, or for each layer."
        ),
    ] = True,
    reduce_range: Annotated[
        bool | None,
        typer.Option(
            "--reduce-range/--no-reduce-range",
            help="7-bit weights, which cannot saturate without VNNI. Default: where the target needs them.",
        ),
    ] = None,
    mode: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="static calibrates activation ranges on --data; dynamic finds them at run time; "
            "weight_only quantizes the weights alone, as suits language models.",
        ),
    ] = "static",
    weights: Annotated[
        str, typer.Option(metavar="int8|int4", help="The type of the weights in weight-only mode.")
    ] = "int8",
    block_size: Annotated[
        int, typer.Option(metavar="N", help="How many weights share a scale in weight-only mode.")
    ] = 32,
    effort: Annotated[
        str,
        typer.Option(
            metavar="fast|normal",
            help="normal adds a range search and GPTQ: slower to quantize, more accurate.",
        ),
    ] = "normal",
    method: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Calibration: minmax, percentile, entropy or mse. Default: automatic."
        ),
    ] = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Keep in float: a node name, glob or op type. Repeatable."),
    ] = None,
    max_error: Annotated[
        str | None,
        typer.Option(
            metavar="FRACTION|none",
            help="The most output error to accept, as 0.05 or 5%. The most sensitive tensors get 16 bits, "
            f"or float, until it holds. Default: {MAX_ERROR}.",
        ),
    ] = None,
    min_agreement: Annotated[
        float | None,
        typer.Option(
            metavar="FRACTION",
            help="The least top-1 agreement with the float model, such as 0.99. "
            "It is met in the same way as --max-error.",
        ),
    ] = None,
    budget_data: Annotated[
        Path | None,
        typer.Option(help="Validation samples for --min-agreement. Default: a held-out half of --data."),
    ] = None,
    form: FormatOption = Format.table,
) -> None:
    """Turn a float ONNX model into a standard quantized one."""
    if data is None and mode == "static":
        raise OptionError(f"Give calibration samples with --data. {DATA_HELP}")
    if budget_data and min_agreement is None:
        raise OptionError("--budget-data is for a budget; set one with --min-agreement.")
    original = opened(model, with_cache=mode == "weight_only")
    graph = load(original.source, mapped=mode == "weight_only")
    calibration, held_out = (
        flags.open(path, graph, original.folder) if path else None for path in (data, budget_data)
    )
    budget = None if min_agreement is None else qk.Budget(min_agreement=min_agreement, data=held_out)
    samples = [file for source in (calibration, held_out) if source for file in source.files]
    check_output(output, [*graph.files, *samples])
    del graph  # Or its weights would be in memory twice.
    with progress_bar() as progress:
        quantized = qk.quantize(
            original.source,
            calibration,
            target=target,
            activations=activations,
            per_channel=per_channel,
            reduce_range=reduce_range,
            mode=mode,
            weights=weights,
            block_size=block_size,
            effort=effort,
            method=method,
            exclude=exclude or (),
            max_error=_limit(max_error),
            budget=budget,
            progress=progress,
        )
    quantized.save(output)
    if form == "json":
        show_json(quantized.report.to_dict())
    else:
        show(quantized.report)
    note(f"Wrote {output}")


def _limit(text: str | None) -> float | None:
    if text is None or text.lower() == "none":
        return MAX_ERROR if text is None else None
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        raise OptionError(
            f"--max-error is {text!r}; give a percentage, a share such as 0.1, or none."
        ) from None
