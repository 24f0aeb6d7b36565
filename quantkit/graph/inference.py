"""The onnx package's shape inference, run without the weights."""

from __future__ import annotations

import onnx

from quantkit.errors import ModelError
from quantkit.graph.attributes import window_of
from quantkit.graph.model import Graph
from quantkit.graph.saving import assemble, split_by_size
from quantkit.graph.tensors import TensorType


def infer_types(graph: Graph) -> None:
    """Fill `graph.types` from the inputs alone: the shapes that a file declares elsewhere are often stale."""
    skeleton = _skeleton(graph)
    declared = {value.name: TensorType.from_proto(value.type) for value in skeleton.graph.output}
    del skeleton.graph.output[:]
    _follow_preprocessing(skeleton, graph)
    _follow_packed_matmuls(skeleton, graph)
    _round_pools_down(skeleton, graph)
    _follow_computed_reshapes(skeleton, graph)
    try:
        inferred = onnx.shape_inference.infer_shapes(skeleton, data_prop=True).graph
    except Exception as error:
        raise ModelError(f"The model's shapes or types are inconsistent: {error}") from error
    values = (*inferred.input, *inferred.value_info)
    graph.types = {value.name: TensorType.from_proto(value.type) for value in values}
    for name, kind in declared.items():
        if graph.type_of(name) == TensorType():
            graph.types[name] = kind


def _follow_preprocessing(skeleton: onnx.ModelProto, graph: Graph) -> None:
    """onnx infers nothing for scikit-learn's preprocessing ops, which keep their input's shape."""
    for node, proto in zip(graph.nodes, skeleton.graph.node, strict=True):
        if node.kind == "ai.onnx.ml.Imputer" and graph.opset:
            proto.CopyFrom(onnx.helper.make_node("Identity", node.inputs, node.outputs))
        elif node.kind in ("ai.onnx.ml.Scaler", "ai.onnx.ml.Normalizer") and graph.opset:
            proto.CopyFrom(
                onnx.helper.make_node("Cast", node.inputs, node.outputs, to=onnx.TensorProto.FLOAT)
            )


def _follow_packed_matmuls(skeleton: onnx.ModelProto, graph: Graph) -> None:
    """Nor does it know ONNX Runtime's MatMulNBits, whose result has the shape of a MatMul's."""
    for node, proto in zip(graph.nodes, skeleton.graph.node, strict=True):
        if node.kind == "com.microsoft.MatMulNBits" and graph.opset and node.get("K") and node.get("N"):
            weights = f"{node.outputs[0]}\0weights"
            kind = TensorType(graph.type_of(node.input(2)).dtype, (node.get("K"), node.get("N")))
            skeleton.graph.input.append(kind.to_value_info(weights))
            proto.CopyFrom(onnx.helper.make_node("MatMul", [node.input(0), weights], node.outputs))


def _round_pools_down(skeleton: onnx.ModelProto, graph: Graph) -> None:
    """Before opset 22, onnx counts a last window that starts in the padding, which no runtime computes."""
    for node, proto in zip(graph.nodes, skeleton.graph.node, strict=True):
        if node.kind in ("MaxPool", "AveragePool", "LpPool") and node.get("ceil_mode"):
            window, same = window_of(node), node.copy()
            same.set(ceil_mode=None)
            if window.ceil_mode:
                befores, afters = zip(*window.pads, strict=True)
                axes = zip(afters, window.strides, window.kernel, window.dilations, strict=True)
                ends = [min(after + stride - 1, (size - 1) * step) for after, stride, size, step in axes]
                same.set(auto_pad=None, pads=[*befores, *ends])
            del proto.attribute[:]
            proto.attribute.extend(same.attributes.values())


def _follow_computed_reshapes(skeleton: onnx.ModelProto, graph: Graph) -> None:
    """Before opset 14, onnx loses even the rank at a Reshape whose shape is computed."""
    trains = any(node.kind == "BatchNormalization" and len(node.outputs) > 1 for node in graph.nodes)
    if graph.opset == 13 and not trains:  # Nothing else changed in 14.
        for entry in skeleton.opset_import:
            entry.version += not entry.domain
    elif 8 <= graph.opset < 14:
        make, nodes = onnx.helper.make_node, []
        for node, proto in zip(graph.nodes, skeleton.graph.node, strict=True):
            if node.kind != "Reshape" or node.inputs[1] in graph.constants:
                nodes.append(proto)
                continue
            # A scalar, expanded to sizes that inference cannot see, has the right type and rank.
            scalar, sizes = (f"{node.outputs[0]}\0{part}" for part in ("scalar", "sizes"))
            nodes += [
                make("ReduceMax", node.inputs[:1], [scalar], keepdims=0),
                make("Abs", node.inputs[1:], [sizes]),
                make("Expand", [scalar, sizes], node.outputs),
            ]
        del skeleton.graph.node[:]
        skeleton.graph.node.extend(nodes)


def _skeleton(graph: Graph) -> onnx.ModelProto:
    """The model with its large weights as inputs, so that its size does not matter."""
    small, large = split_by_size(graph.constants, any_type=True)
    model = assemble(graph.shell, graph.nodes, small)
    types = {**graph.signature.inputs, **{name: graph.type_of(name) for name in large}}
    del model.graph.input[:]
    model.graph.input.extend(kind.to_value_info(name) for name, kind in types.items())
    for output in model.graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    return model
