"""Saves a `Graph` as ONNX."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from quantkit.errors import ModelError
from quantkit.graph.files.wire import join_weights
from quantkit.graph.files.writing import atomic_write, check_output
from quantkit.graph.model import Graph, Node

MAX_EMBEDDED_BYTES = 2_000_000_000
"""Protobuf stops at 2 GiB; this leaves room for the nodes."""

_SMALL_TENSOR = 1024


def split_by_size(
    constants: Mapping[str, NDArray[Any]], *, any_type: bool = False
) -> tuple[dict[str, NDArray[Any]], dict[str, NDArray[Any]]]:
    """The small constants, whose values may decide shapes, and the large ones, by default of plain types."""
    large = {
        name: value
        for name, value in constants.items()
        if value.size > _SMALL_TENSOR
        and (any_type or (value.dtype.kind in "fiub" and value.dtype.isbuiltin == 1))
    }
    return {name: value for name, value in constants.items() if name not in large}, large


def fits_in_proto(constants: Mapping[str, NDArray[Any]]) -> bool:
    return sum(value.nbytes for value in constants.values()) <= MAX_EMBEDDED_BYTES


def assemble(
    shell: onnx.ModelProto, nodes: Iterable[Node], constants: Mapping[str, NDArray[Any]]
) -> onnx.ModelProto:
    model = onnx.ModelProto()
    model.CopyFrom(shell)
    for node in nodes:
        model.graph.node.add(
            op_type=node.op_type,
            name=node.name,
            input=node.inputs,
            output=node.outputs,
            attribute=node.attributes.values(),
            domain=node.domain or None,
        )
    model.graph.initializer.extend(_initializers(constants))
    return model


def _initializers(constants: Mapping[str, NDArray[Any]]) -> Iterator[onnx.TensorProto]:
    return (onnx.numpy_helper.from_array(value, name) for name, value in constants.items())


def external_tensor(name: str, value: NDArray[Any], location: str, offset: int = 0) -> onnx.TensorProto:
    tensor = onnx.TensorProto(
        name=name,
        dims=value.shape,
        data_type=onnx.helper.np_dtype_to_tensor_dtype(value.dtype),
        data_location=onnx.TensorProto.EXTERNAL,
    )
    for key, entry in (("location", location), ("offset", offset), ("length", value.nbytes)):
        tensor.external_data.add(key=key, value=str(entry))
    return tensor


def to_proto(graph: Graph) -> onnx.ModelProto:
    if not fits_in_proto(graph.constants):
        raise ModelError("The model is over the 2 GB that one ModelProto holds; save it to a file instead.")
    return _whole_model(graph, graph.constants)


def _whole_model(graph: Graph, constants: Mapping[str, NDArray[Any]]) -> onnx.ModelProto:
    model = assemble(graph.shell, graph.nodes, constants)
    model.graph.input.extend(value for name, value in graph.defaults.items() if name in graph.constants)
    return model


def save(graph: Graph, path: str | os.PathLike[str]) -> None:
    """Write the model atomically. Over 2 GB, the large weights go into a second file beside it."""
    check_output(path, graph.files, ModelError)
    if fits_in_proto(graph.constants):
        with atomic_write(path) as file:
            file.writelines(join_weights(_whole_model(graph, {}), partial(_initializers, graph.constants)))
    else:
        _save_with_data_file(graph, Path(path))


def _save_with_data_file(graph: Graph, path: Path) -> None:
    small, large = split_by_size(graph.constants)
    model = _whole_model(graph, small)
    # Two files cannot be replaced at once. Named by its content, the data never harms an earlier model's.
    digest = hashlib.sha256()
    for value in large.values():
        digest.update(np.ascontiguousarray(value).data)
    data = path.with_name(f"{path.name}.{digest.hexdigest()[:12]}.data")
    existed = os.path.lexists(data)
    with atomic_write(data) as file:
        for name, value in large.items():
            model.graph.initializer.append(external_tensor(name, value, data.name, file.tell()))
            file.write(np.ascontiguousarray(value).data)
    try:
        with atomic_write(path) as file:
            file.write(model.SerializeToString(deterministic=True))
    except BaseException:
        if not existed:
            data.unlink()
        raise
