"""`quantkit compare`: measures a quantized model against its float model."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from quantkit.cli.options import (
    MODEL_HELP,
    DataFlags,
    DataOption,
    Format,
    FormatOption,
    opened,
    with_data_flags,
)
from quantkit.cli.terminal import note, progress_bar, show, show_json
from quantkit.graph.decoder import cache_pairs
from quantkit.graph.files.writing import check_output
from quantkit.graph.loading import load
from quantkit.report.measure import measure


@with_data_flags
def compare(
    float_model: Annotated[Path, typer.Argument(metavar="FLOAT", help=f"The float model. {MODEL_HELP}")],
    quantized: Annotated[Path, typer.Argument(metavar="INT8", help="The quantized ONNX file.")],
    data: DataOption,
    flags: DataFlags,
    labels: Annotated[
        Path | None,
        typer.Option(help="Labels for top-1: a CSV, an .npy, or a folder with a folder per class."),
    ] = None,
    output_name: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The output with the class scores, if there are several."),
    ] = None,
    html: Annotated[Path | None, typer.Option(help="Also write an HTML report.")] = None,
    form: FormatOption = Format.table,
) -> None:
    """Measure an int8 model against float, layer by layer."""
    graph = load(quantized)
    original = opened(float_model, with_cache=bool(cache_pairs(graph)))
    source = flags.open(data, graph, original.folder)
    if html:
        check_output(html, [*load(original.source).files, *graph.files, *source.files, labels or data])
    with progress_bar() as progress:
        result = measure(original.source, quantized, source, labels, output_name, None, progress)
    if form == "json":
        show_json(result.to_dict())
    else:
        show(result)
    if html:
        result.save_html(html)
        note(f"Wrote {html}")
