"""Converts a graph between opsets.

Every release of onnx's own converter changes the results of some of Resize, Upsample, Hardmax, Pad and
BatchNormalization. So the few operators whose form changed between opsets 7 and 21 are converted here.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx

from quantkit.errors import ModelError
from quantkit.graph.bodies import all_nodes, open_bodies, set_body
from quantkit.graph.builder import Builder
from quantkit.graph.inference import infer_types
from quantkit.graph.model import Graph, Node
from quantkit.graph.tensors import TensorType
from quantkit.graph.workarounds.padding import drop_idle_ceil_modes

BASE_OPSET = 13
"""The first with a scale for each channel in QuantizeLinear."""

WIDE_OPSET = 21
"""The first with 16-bit and 4-bit types in QuantizeLinear."""

DECODER_OPSET = 23
"""The first with Attention, RotaryEmbedding and RMSNormalization."""


def upgrade_opset(graph: Graph, opset: int = BASE_OPSET) -> None:
    """Raise the default domain to one of the opsets above, unless it is there already."""
    if graph.opset >= opset:
        return
    if 0 < graph.opset < BASE_OPSET:
        infer_types(graph)
    if graph.opset:
        drop_idle_ceil_modes(graph)
        _convert(graph, graph.opset, opset)
    others = [entry for entry in graph.shell.opset_import if entry.domain]
    standard = onnx.helper.make_opsetid("", opset)
    del graph.shell.opset_import[:]
    graph.shell.opset_import.extend([standard, *others])
    graph.shell.ir_version = max(graph.shell.ir_version, onnx.helper.find_min_ir_version_for([standard]))


def lower_opset(graph: Graph, least: int = BASE_OPSET) -> None:
    """Go down to the oldest opset in which every node is the same operator, but not below `least`.

    Runtimes gain the operators of a new opset one by one, QuantizeLinear among them.
    """
    nodes = list(all_nodes(graph))
    if all(onnx.defs.has(node.kind, graph.opset) for node in nodes):
        needed = max([min(least, graph.opset), *(_version(node, graph.opset) for node in nodes)])
        for entry in graph.shell.opset_import:
            entry.version = entry.version if entry.domain else needed


def cap_opset(graph: Graph, opset: int) -> None:
    """Go down to `opset` if every node can be written there as it is. The caller checks the results."""

    def fits(node: Node) -> bool:
        schema = onnx.defs.get_schema(node.kind, opset) if onnx.defs.has(node.kind, opset) else None
        if schema is None or schema.deprecated:
            return False
        return set(node.attributes) <= set(schema.attributes) and len(node.inputs) <= schema.max_input

    if graph.opset > opset and all(map(fits, all_nodes(graph))):
        for entry in graph.shell.opset_import:
            entry.version = entry.version if entry.domain else opset


def _version(node: Node, opset: int) -> int:
    """ONNX Runtime has no QuantizeLinear at opset 28, where older ops only gained types and attributes."""
    version: int = onnx.defs.get_schema(node.kind, opset).since_version
    if version == 28 and onnx.defs.has(node.kind, 27):
        earlier = onnx.defs.get_schema(node.kind, 27)
        if set(node.attributes) <= set(earlier.attributes):
            version = earlier.since_version
    return version


def _convert(graph: Graph, opset: int, wanted: int) -> None:
    for node in graph:
        for name, body in open_bodies(node).items():
            declared = (*body.shell.graph.input, *body.shell.graph.value_info, *body.shell.graph.output)
            body.types = graph.types | {value.name: TensorType.from_proto(value.type) for value in declared}
            _convert(body, opset, wanted)
            set_body(node, name, body)
        for changes in (_CHANGES, _LATER_CHANGES):
            changed_in, convert = changes.get(node.kind, (0, None))
            if convert and opset < changed_in <= wanted:
                convert(node, graph, opset)


def _as_inputs(node: Node, graph: Graph, dtypes: Mapping[str, Any]) -> None:
    """Move these attributes, in this order, behind the first input."""
    values = {name: node.get(name) for name in dtypes}
    inputs = [
        "" if value is None else graph.add_constant(f"{node.outputs[0]}.{name}", _array(value, dtypes[name]))
        for name, value in values.items()
    ]
    while inputs and not inputs[-1]:
        inputs.pop()
    node.set(**dict.fromkeys(dtypes))
    graph.rewire(node, inputs=[node.inputs[0], *inputs])


def _array(value: Any, dtype: Any) -> Any:
    with np.errstate(over="ignore"):
        return np.array(value, dtype)


def _integer_lists(*names: str) -> Callable[[Node, Graph, int], None]:
    return lambda node, graph, opset: _as_inputs(node, graph, dict.fromkeys(names, np.int64))


def _element(node: Node, graph: Graph) -> Any:
    return graph.type_of(node.inputs[0]).dtype or graph.type_of(node.outputs[0]).dtype or np.float32


def _clip(node: Node, graph: Graph, opset: int) -> None:
    _as_inputs(node, graph, dict.fromkeys(("min", "max"), _element(node, graph)))


def _pad(node: Node, graph: Graph, opset: int) -> None:
    if node.get("mode", "constant") != "constant" or not node.get("value"):
        node.set(value=None)
    _as_inputs(node, graph, {"pads": np.int64, "value": _element(node, graph)})


def _top_k(node: Node, graph: Graph, opset: int) -> None:
    node.set(k=[node.get("k")])
    _as_inputs(node, graph, {"k": np.int64})


def _dropout(node: Node, graph: Graph, opset: int) -> None:
    node.set(ratio=None)  # It matters only in training.


def _scatter(node: Node, graph: Graph, opset: int) -> None:
    node.op_type = "ScatterElements"


def _scan(node: Node, graph: Graph, opset: int) -> None:
    raise ModelError(
        f"Node {node.name!r} is a Scan of opset 8, which later opsets have no form for; "
        "export the model at opset 9 or later.",
        node=node.name,
    )


def _flattening(node: Node, graph: Graph, opset: int) -> None:
    """These took all the axes from `axis` on as one."""
    x, (y,), axis = node.inputs[0], node.outputs, node.get("axis", 1)
    node.set(axis=-1)
    if axis not in (-1, (graph.type_of(x).rank or 0) - 1):
        before, after = Builder(graph, node), Builder.after(graph, node)
        shape = before.add("Shape", f"{y}.shape", [x])
        flat = before.add("Flatten", f"{y}.flat", [x], axis=axis)
        graph.rewire(node, inputs=[flat], outputs=[graph.fresh_name(f"{y}.rows")])
        after.add("Reshape", f"{y}.reshape", [node.outputs[0], shape], output=y)


def _batch_norm(node: Node, graph: Graph, opset: int) -> None:
    """With `spatial` off, each position has statistics of its own."""
    if node.get("spatial", 1):
        node.set(spatial=None)
        return
    build, (x, gain, shift, mean, variance), y = Builder(graph, node), node.inputs, node.outputs[0]
    guarded = build.add(
        "Add", f"{y}.guarded", [variance, _array(node.get("epsilon", 1e-5), _element(node, graph))]
    )
    scale = build.add("Div", f"{y}.scale", [gain, build.add("Sqrt", f"{y}.deviation", [guarded])])
    centered = build.add("Sub", f"{y}.centered", [x, mean])
    build.add("Add", y, [build.add("Mul", f"{y}.scaled", [centered, scale], node_name=node.name), shift])
    build.replace(node)


def _resize(node: Node, graph: Graph, opset: int) -> None:
    if opset < 11:
        _first_resize(node, graph)
    elif node.get("coordinate_transformation_mode") == "tf_half_pixel_for_nn":
        # Opset 13 dropped this mode, whose positions are half a pixel past those of half_pixel.
        roundings = {"floor": "round_prefer_ceil", "round_prefer_floor": "ceil"}
        rounding = roundings.get(node.get("nearest_mode", "round_prefer_floor"))
        if rounding and node.get("mode", "nearest") == "nearest":
            node.set(coordinate_transformation_mode="half_pixel", nearest_mode=rounding)


def _first_resize(node: Node, graph: Graph) -> None:
    """Upsample, and Resize of opset 10. The nearest pixel is rounded up along an axis that shrinks."""
    if "scales" in node.attributes:
        _as_inputs(node, graph, {"scales": np.float32})
    build, (x, scales), y = Builder(graph, node), node.inputs, node.outputs[0]
    known, nearest = graph.constants.get(scales), node.get("mode", "nearest") == "nearest"
    shrinks = node.kind == "Resize" and nearest and (known is None or (known < 1).any())
    grows = known is None or (known > 1).any()
    common: dict[str, Any] = {"coordinate_transformation_mode": "asymmetric"}
    if shrinks and grows:
        down, scales = (build.add(op, f"{y}.{op}", [scales, np.float32(1)]) for op in ("Min", "Max"))
        x = build.add("Resize", f"{y}.shrunk", [x, "", down], nearest_mode="ceil", **common)
    node.op_type = "Resize"
    node.set(nearest_mode=("ceil" if shrinks and not grows else "floor") if nearest else None, **common)
    graph.rewire(node, inputs=[x, "", scales])


def _roi_align(node: Node, graph: Graph, opset: int) -> None:
    node.set(coordinate_transformation_mode="output_half_pixel")


def _equal_split(node: Node, graph: Graph, opset: int) -> None:
    if not node.input(1):
        node.set(num_outputs=len(node.outputs))
        graph.rewire(node, inputs=node.inputs[:1])


def _grid_sample(node: Node, graph: Graph, opset: int) -> None:
    node.set(mode=node.get("mode", "bilinear").removeprefix("bi"))


def _dft(node: Node, graph: Graph, opset: int) -> None:
    axis = graph.add_constant(f"{node.outputs[0]}.axis", np.array(node.get("axis", 1), np.int64))
    node.set(axis=None)
    graph.rewire(node, inputs=[node.inputs[0], node.input(1), axis])


# By op type: the last opset up to 13 in which its form changed, and its conversion.
_CHANGES: dict[str, tuple[int, Callable[[Node, Graph, int], None]]] = {
    "BatchNormalization": (9, _batch_norm),
    "Scan": (9, _scan),
    "Slice": (10, _integer_lists("starts", "ends", "axes")),
    "TopK": (10, _top_k),
    "Clip": (11, _clip),
    "Pad": (11, _pad),
    "Scatter": (11, _scatter),
    "Upsample": (11, _resize),
    "Dropout": (12, _dropout),
    "Resize": (13, _resize),
    "Split": (13, _integer_lists("split")),
    **dict.fromkeys(("ReduceSum", "Squeeze", "Unsqueeze"), (13, _integer_lists("axes"))),
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), (13, _flattening)),
}

# The same from 14 to 21. The first GroupNormalization is deprecated, and so refused on loading.
_LATER_CHANGES: dict[str, tuple[int, Callable[[Node, Graph, int], None]]] = {
    "RoiAlign": (16, _roi_align),
    "Split": (18, _equal_split),
    **{
        f"Reduce{name}": (18, _integer_lists("axes"))
        for name in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
    },
    "DFT": (20, _dft),
    "GridSample": (20, _grid_sample),
}
