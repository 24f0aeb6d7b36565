"""The last resort for a single op: its real values, through the float engine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from quantkit.backends import operators as ops
from quantkit.backends.encoding import Encoding
from quantkit.backends.window import Window
from quantkit.graph.float_engine import FloatEngine
from quantkit.graph.model import Graph, Node
from quantkit.graph.tensors import TensorType

_COMPARISONS = {
    "less": "Less",
    "less_equal": "LessOrEqual",
    "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
    "equal": "Equal",
    "not_equal": "Equal",
}


def run_in_float(op: ops.Op, inputs: Sequence[NDArray[Any]]) -> NDArray[Any]:
    shell = onnx.ModelProto(opset_import=[onnx.helper.make_opsetid("", 19)])
    graph = Graph([], {}, shell)
    feeds = {f"input{index}": np.array(array, order="C") for index, array in enumerate(inputs)}
    graph.types = {name: TensorType(array.dtype) for name, array in feeds.items()}
    output = _Writer(graph).write(op, list(feeds), inputs[0].shape)
    return np.asarray(FloatEngine(graph, [output])(feeds)[0])


class _Writer:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def write(self, op: ops.Op, inputs: list[str], shape: ops.Shape) -> str:
        x, *others = inputs
        match op:
            case ops.Quantize():
                return self.convert("QuantizeLinear", x, op.encoding)
            case ops.Dequantize():
                return self.real(x, op.encoding)
            case ops.Compare():
                result = self.node(_COMPARISONS[op.relation], self.real(x, op.encoding), *others)
                return self.node("Not", result) if op.relation == "not_equal" else result
            case ops.MaxPool():
                return self.node("MaxPool", x, **_placed(op.window, shape), ceil_mode=op.window.ceil_mode)
            case ops.Concat():
                joined = self.node("Concat", *map(self.real, inputs, op.parts), axis=op.axis)
                return self.convert("QuantizeLinear", joined, op.out)
        assert isinstance(op, ops.Rescaling)
        y = self.real(x, op.x)
        if isinstance(op, ops.Weighted):
            weights, bias = (
                self.real(op.weights, op.w),
                (op.bias * op.w.scale * op.x.scale).astype(np.float32),
            )
            if isinstance(op, ops.Conv):
                y = self.node("Conv", y, weights, bias, group=op.groups, **_placed(op.window, shape))
            else:
                y = self.node("Add", self.node("MatMul", y, self.node("Transpose", weights)), bias)
        elif isinstance(op, ops.AvgPool):
            modes = {"ceil_mode": op.window.ceil_mode, "count_include_pad": op.count_pads}
            y = self.node("AveragePool", y, **_placed(op.window, shape), **modes)
        elif isinstance(op, ops.Add):
            y = self.node("Add", y, self.real(others[0], op.y))
        return self.convert("QuantizeLinear", y, op.out)

    def real(self, x: str | NDArray[Any], encoding: Encoding) -> str:
        return self.convert("DequantizeLinear", x, encoding)

    def convert(self, op_type: str, x: str | NDArray[Any], encoding: Encoding) -> str:
        zero_point = encoding.zero_point.astype(encoding.dtype)
        return self.node(op_type, x, encoding.scale, zero_point, axis=encoding.axis)

    def node(self, op_type: str, *inputs: str | NDArray[Any], **attributes: Any) -> str:
        names = [x if isinstance(x, str) else self.graph.add_constant("constant", x) for x in inputs]
        output = self.graph.fresh_name(op_type)
        self.graph.nodes.append(Node.make(op_type, output, names, [output], **attributes))
        return output


def _placed(window: Window, shape: ops.Shape) -> dict[str, Any]:
    _, kernel, strides, dilations, before, after, _ = zip(*window.place(shape), strict=True)
    return {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": before + after}
