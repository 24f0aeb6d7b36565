"""Loads an ONNX model into a `Graph`, and checks it."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol, TypeVar, runtime_checkable

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import Message
from numpy.typing import NDArray

from quantkit.errors import ModelError
from quantkit.graph.attributes import WINDOWED, check_window
from quantkit.graph.decoder import declare_head_sizes
from quantkit.graph.files.limits import check_extent
from quantkit.graph.files.mapping import MappedFiles
from quantkit.graph.files.reading import TensorReader, check_shape, read_bytes, read_file
from quantkit.graph.files.wire import Raw
from quantkit.graph.model import Graph, Node, bodies
from quantkit.graph.ordering import topological_runs

MIN_OPSET = 7
KNOWN_OPSET = 28
"""The patterns allow for each attribute that their ops have up to here. Go through them before raising it."""

_DAMAGED_NAME = "A name in the model is not valid UTF-8: the file is damaged. Export it again."

M = TypeVar("M", bound=Message)


@runtime_checkable
class HasOnnx(Protocol):
    def to_onnx(self) -> onnx.ModelProto: ...


ModelSource = str | os.PathLike[str] | bytes | onnx.ModelProto | HasOnnx | Graph


def load(source: ModelSource, *, mapped: bool = False) -> Graph:
    """Read and check a model, which is left as it is. Every node gets a name of its own.

    If a file is `mapped`, its large weights stay in it, and it must not change while they are in use.
    """
    if isinstance(source, str | os.PathLike | bytes):
        try:
            if isinstance(source, bytes):
                model, weights = read_bytes(source)
                return from_proto(model, None, weights)
            files = MappedFiles() if mapped else None
            model, weights = read_file(source, files)
            return from_proto(model, Path(source).absolute(), weights, files)
        except UnicodeError as error:
            raise ModelError(_DAMAGED_NAME) from error
        except MemoryError as error:
            name = "The model" if isinstance(source, bytes) else source
            raise ModelError(f"{name} does not fit in memory; free some, or raise the limit.") from error
    if isinstance(source, onnx.ModelProto):
        return from_proto(source)
    # A model over 2 GB has no proto, so our own models lend their graph.
    if isinstance(graph := getattr(source, "_graph", source), Graph):
        graph = graph.copy()
        if not mapped:
            graph.detach()
        return graph
    if isinstance(source, HasOnnx):
        return from_proto(source.to_onnx())
    raise ModelError(
        f"A model is a path, its bytes, an onnx.ModelProto or a QuantizedModel, not {type(source).__name__}."
    )


def from_proto(
    model: onnx.ModelProto,
    path: Path | None = None,
    weights: dict[int, Raw] | None = None,
    mapped: MappedFiles | None = None,
) -> Graph:
    """`path` is the model's file, beside which its external data lies, and `weights` are `read_file`'s."""
    if not model.graph.output:
        raise ModelError(
            "The model has no graph or no outputs: it is truncated, or not ONNX. Export it again."
        )
    check_extent(model)
    reader, weights = TensorReader(path, mapped), weights or {}
    constants = {
        tensor.name: reader.array(tensor, weights.get(position))
        for position, tensor in enumerate(model.graph.initializer)
    }
    if model.functions:
        model = _inlined(model)
    graph = Graph([], constants, _shell(model))
    _check_names([*graph.inputs, *graph.outputs, *graph.constants, *(e.domain for e in model.opset_import)])
    if 0 < graph.opset < MIN_OPSET:
        raise ModelError(f"The model has opset {graph.opset}; convert it to {MIN_OPSET} or later first.")
    context = onnx.checker.C.CheckerContext()
    context.ir_version = onnx.IR_VERSION
    context.opset_imports = {entry.domain: entry.version for entry in graph.shell.opset_import}
    sparse = (
        onnx.helper.make_node("Constant", [], [tensor.values.name], sparse_value=tensor)
        for tensor in model.graph.sparse_initializer
    )
    for proto in (*sparse, *model.graph.node):
        if (value := _constant_value(proto, reader)) is not None and proto.output[0] not in graph.constants:
            graph.constants[proto.output[0]] = value
        else:
            graph.insert_before(None, _node(proto, reader, context))
    _name_nodes(graph)
    _check_definitions(graph)
    _sort(graph)
    graph.prune()
    declare_head_sizes(graph)
    graph.files, graph.mapped = reader.files, mapped
    if model.ir_version >= 4:  # Before that, every weight had to be listed, and none could be fed.
        graph.defaults = {x.name: _detached(x) for x in model.graph.input if x.name in graph.constants}
    return graph


def _inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    try:
        return onnx.inliner.inline_local_functions(model, convert_version=True)
    except Exception as error:
        raise ModelError(f"The model's local functions cannot be inlined: {error}") from error


def _detached(message: M) -> M:
    """A copy, because any part of a proto keeps the whole of it, weights included, in memory."""
    return type(message).FromString(message.SerializeToString())


def _copy_fields(source: Message, target: Message, skip: Iterable[str]) -> None:
    kept = {field.name: value for field, value in source.ListFields() if field.name not in skip}
    target.MergeFrom(type(source)(**kept))


def _shell(model: onnx.ModelProto) -> onnx.ModelProto:
    shell = onnx.ModelProto()
    _copy_fields(model, shell, skip=("graph", "training_info"))
    _copy_fields(
        model.graph, shell.graph, ("node", "initializer", "sparse_initializer", "input", "value_info")
    )
    # Old exporters list every weight as an input too.
    weights = {tensor.name for tensor in model.graph.initializer}
    shell.graph.input.extend(value for value in model.graph.input if value.name not in weights)
    shell.graph.name = shell.graph.name or "main"
    shell.ir_version = max(shell.ir_version, 4)
    for entry in shell.opset_import:
        entry.domain = _domain(entry.domain)
    return shell


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _constant_value(proto: onnx.NodeProto, reader: TensorReader) -> NDArray[Any] | None:
    if (
        proto.op_type != "Constant"
        or _domain(proto.domain)
        or (len(proto.attribute), len(proto.output)) != (1, 1)
    ):
        return None
    match attribute := proto.attribute[0]:
        case onnx.AttributeProto(type=onnx.AttributeProto.TENSOR):
            return reader.array(attribute.t)
        case onnx.AttributeProto(type=onnx.AttributeProto.INT | onnx.AttributeProto.INTS):
            return np.array(onnx.helper.get_attribute_value(attribute), np.int64)
        case onnx.AttributeProto(type=onnx.AttributeProto.FLOAT | onnx.AttributeProto.FLOATS):
            return np.array(onnx.helper.get_attribute_value(attribute), np.float32)
    return None


def _node(source: onnx.NodeProto, reader: TensorReader, context: Any) -> Node:
    proto = _detached(source)
    proto.domain = _domain(proto.domain)
    _embed_external_data(proto, reader)
    _drop_omitted_inputs(proto)
    node = Node.from_proto(proto)
    _check_names([node.op_type, node.name, *node.inputs, *node.outputs, *node.attributes])
    # A body cannot be checked without its scope, and the float engine checks what it runs.
    if not (
        node.domain or any(bodies(proto.attribute)) or is_unofficial(node, context.opset_imports.get("", 0))
    ):
        try:
            onnx.checker.check_node(proto, context)
        except (onnx.checker.ValidationError, ValueError) as error:
            problem = str(error).partition("\n")[0]
            raise ModelError(
                f"Node {node.name!r} ({node.op_type}) is invalid: {problem}", node=node.name
            ) from error
    if node.kind in WINDOWED:
        check_window(node)
    if context.opset_imports.get("", 0) > KNOWN_OPSET and onnx.defs.has(node.kind, KNOWN_OPSET):
        known = onnx.defs.get_schema(node.kind, KNOWN_OPSET).attributes
        node.unknown_attributes = tuple(name for name in node.attributes if name not in known)
    return node


def is_unofficial(node: Node, opset: int) -> bool:
    """ONNX Runtime's optimisers put two norms of their own into the default domain."""
    return node.kind == "SimplifiedLayerNormalization" or (node.kind == "LayerNormalization" and opset < 17)


def _drop_omitted_inputs(node: onnx.NodeProto) -> None:
    """ONNX Runtime's optimizer can crash on a last input that is "". A Loop must spell out its first two."""
    while len(node.input) > 2 * (node.op_type == "Loop") and not node.input[-1]:
        node.input.pop()
    for body in bodies(node.attribute):
        for inner in body.node:
            _drop_omitted_inputs(inner)


def _check_names(names: Iterable[str | bytes]) -> None:
    if not all(isinstance(name, str) for name in names):
        raise ModelError(_DAMAGED_NAME)


def _embed_external_data(node: onnx.NodeProto, reader: TensorReader) -> None:
    tensors = [tensor for attribute in node.attribute for tensor in (attribute.t, *attribute.tensors)]
    sparse = [attribute.sparse_tensor for attribute in node.attribute]
    for body in bodies(node.attribute):
        tensors.extend(body.initializer)
        sparse.extend(body.sparse_initializer)
        for inner in body.node:
            _embed_external_data(inner, reader)
    for whole in sparse:
        check_shape(whole.values.name, whole.dims)
    for tensor in (*tensors, *(part for whole in sparse for part in (whole.values, whole.indices))):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.raw_data = bytes(reader.external_bytes(tensor))
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")


def _name_nodes(graph: Graph) -> None:
    seen = {""}
    for node in graph.nodes:
        if node.name in seen:
            node.name = graph.fresh_name(f"{node.name or node.op_type}_{next(iter(node.outputs), '')}")
        seen.add(node.name)


def _check_definitions(graph: Graph) -> None:
    defined = {*graph.inputs, *graph.constants}
    for node in graph:
        if twice := defined.intersection(node.outputs):
            raise ModelError(
                f"Tensor {min(twice)!r} is defined twice; export the model again.", node=node.name
            )
        defined.update(filter(None, node.outputs))
    for name in (*graph.outputs, *(name for node in graph for name in node.reads)):
        if name not in defined:
            raise ModelError(f"Tensor {name!r} is used but nothing produces it; export the model again.")


def _sort(graph: Graph) -> None:
    """The file's own order is kept wherever it is a valid one."""
    nodes = graph.nodes
    order = next(topological_runs(nodes, lambda node: node.reads, lambda node: node.outputs), [])
    if stuck := set(nodes).difference(order):
        name = min(stuck, key=graph.position).name
        raise ModelError(f"The graph has a cycle at or before node {name!r}; export it again.", node=name)
    if tuple(order) != nodes:
        graph.reset(order)
