"""Lists the nodes that a run executes, with their shapes, from ONNX Runtime's profile.

Nothing else sees which branch an If takes, or how often a Loop turns.
"""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from quantkit.graph.float_engine import FloatEngine
from quantkit.graph.model import Graph, Node, bodies
from quantkit.graph.stages import Stage, run_in_stages, split_in_stages

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Execution:
    """One run of a node. The shapes are those of its tensors, without any that are omitted."""

    node: Node
    inputs: list[Shape]
    outputs: list[Shape]


def trace(graph: Graph, feeds: Iterable[Mapping[str, Any]]) -> Iterator[Execution]:
    """An op for which the engine has no kernel appears as the nodes of its function."""
    numbered, nodes = graph.copy(), dict[str, Node]()
    for original, node in zip(graph, numbered, strict=True):
        node.name = str(len(nodes))
        nodes[node.name] = original
        for name, attribute in node.attributes.items():
            if any(bodies([attribute])):
                node.attributes[name] = onnx.AttributeProto.FromString(attribute.SerializeToString())
                _number_bodies([node.attributes[name]], nodes)
    events: list[Any] = []
    if stages := split_in_stages(numbered, numbered.nodes, numbered.outputs):

        def run(stage: Stage, values: Mapping[str, Any]) -> dict[str, Any]:
            return _profile(numbered, stage, [values], events)

        for feed in feeds:
            run_in_stages(numbered, stages, run, feed, ())
    else:
        _profile(numbered, Stage(numbered.ancestors(numbered.outputs), numbered.outputs), feeds, events)
    for event in events:
        if (name := event["name"].removesuffix("_kernel_time")) != event["name"]:
            facts = event["args"]
            inputs, outputs = (
                [tuple(shape) for typed in facts[f"{side}_type_shape"] for shape in typed.values()]
                for side in ("input", "output")
            )
            yield Execution(nodes.get(name) or Node(facts["op_name"], name, (), ()), inputs, outputs)


def _number_bodies(attributes: Iterable[onnx.AttributeProto], nodes: dict[str, Node]) -> None:
    for body in bodies(attributes):
        for proto in body.node:
            own = {attribute.name: attribute for attribute in proto.attribute}
            node = Node(proto.op_type, proto.name or proto.output[0], (), (), own, proto.domain)
            proto.name = str(len(nodes))
            nodes[proto.name] = node
            _number_bodies(proto.attribute, nodes)


def _profile(
    graph: Graph, stage: Stage, feeds: Iterable[Mapping[str, Any]], events: list[Any]
) -> dict[str, Any]:
    """Adds to `events`, and gives the last outputs."""
    outputs: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder:
        engine = _ProfiledEngine(graph, stage, Path(folder))
        engine.tell_types(graph)
        for feed in feeds:
            outputs = engine.by_name(feed)
        events += engine.events()
    return outputs


class _ProfiledEngine(FloatEngine):
    def __init__(self, graph: Graph, stage: Stage, folder: Path) -> None:
        self._folder = folder
        # Unoptimized, so that every node runs, and no weights are packed, which would hide their shapes.
        super().__init__(graph, stage.outputs, stage.nodes, optimize=False)

    def _options(self, optimize: bool) -> Any:
        options = super()._options(optimize)
        options.enable_profiling, options.profile_file_prefix = True, str(self._folder / "profile")
        return options

    def events(self) -> Any:
        return json.loads(Path(self._session.end_profiling()).read_bytes())
