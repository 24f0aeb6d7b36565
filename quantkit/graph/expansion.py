"""Writes the standard nodes that stand for one node, in the forms of the graph's opset."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from quantkit.graph.builder import Builder
from quantkit.graph.inference import infer_types
from quantkit.graph.model import Graph, Node
from quantkit.graph.tensors import TensorType

_AXES_AS_INPUT_SINCE = {"ReduceMean": 18, "ReduceSum": 13, "Squeeze": 13, "Unsqueeze": 13}


class Expansion:
    """Calling it adds a node in front of `node`, and gives that node's output.

    `shared` has the tensors that one expansion leaves for later ones to use.
    """

    def __init__(self, node: Node, graph: Graph, shared: dict[Hashable, str] | None = None) -> None:
        self.node, self.graph, self._build = node, graph, Builder(graph, node)
        self.shared = {} if shared is None else shared

    def __call__(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        return self._build.add(op_type, f"{self.node.name}.{op_type}", inputs, **attributes)

    def main(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        """The node that takes over the name, and so speaks for the whole in the report."""
        return self(op_type, *inputs, node_name=self.node.name, **attributes)

    def several(self, first: str, count: int) -> list[str]:
        """Gives the new node whose output is `first` so many outputs."""
        node, outputs = self.graph.producer(first), [self.graph.fresh_name(first) for _ in range(count - 1)]
        assert node
        self.graph.rewire(node, outputs=[first, *outputs])
        return [first, *outputs]

    def along(self, op_type: str, x: str, axes: Sequence[int], **attributes: Any) -> str:
        if self.graph.opset < _AXES_AS_INPUT_SINCE[op_type]:
            return self(op_type, x, axes=axes, **attributes)
        return self(op_type, x, np.array(axes, np.int64), **attributes)

    def transposed(self, x: str, perm: Sequence[int]) -> str:
        return x if list(perm) == sorted(perm) else self("Transpose", x, perm=perm)

    def reshaped(self, x: str, *shape: int) -> str:
        return self("Reshape", x, np.array(shape, np.int64))

    def positions(self, x: str) -> str:
        """0, 1, 2 and so on along the second axis of `x`."""
        return self("Range", np.int64(0), self("Gather", self("Shape", x), np.int64(1)), np.int64(1))

    def type_of(self, name: str) -> TensorType:
        """Inference stops at an op that onnx does not know, and goes further once that is expanded."""
        if self.graph.type_of(name).shape is None:
            infer_types(self.graph)
        return self.graph.type_of(name)

    def finish(self, results: Sequence[str]) -> None:
        """Remove the node. Each result takes over the name of the output in its place."""
        self.graph.remove(self.node)
        for result, output in zip(results, self.node.outputs, strict=False):
            if result and output:
                self.graph.rename(result, output)
