"""The result of `quantize`."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

import onnx

from quantkit.errors import ModelError, OptionError
from quantkit.graph.model import Graph
from quantkit.graph.saving import save, to_proto
from quantkit.quantizer.report import Report


class QuantizedModel:
    """A standard int8 ONNX model, with the `report` of how it was made. `Session` takes it as it is."""

    def __init__(self, graph: Graph, report: Report, source: Path | None = None) -> None:
        self._graph = graph
        self._source = source
        self.report = report

    def to_onnx(self) -> onnx.ModelProto:
        """A new ModelProto."""
        return to_proto(self._graph)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model. If that fails, an earlier file at `path` stays as it was."""
        if not isinstance(path, str | os.PathLike):
            raise OptionError(f"path is {path!r}; give the name of a file.")
        with suppress(OSError):
            if self._source and self._source.samefile(path):
                raise ModelError(f"{path} is the float model itself; save the int8 model under another name.")
        save(self._graph, path)
