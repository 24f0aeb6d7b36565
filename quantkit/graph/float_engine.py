"""Runs float nodes in ONNX Runtime: for calibration, and for the nodes that no kernel takes."""

from __future__ import annotations

import ctypes
import os
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from types import ModuleType
from typing import Any

import numpy as np
import onnx

from quantkit.backends.cores import default_threads
from quantkit.backends.high_water import HighWater
from quantkit.errors import DataError, KernelError, ModelError
from quantkit.graph.bodies import all_nodes
from quantkit.graph.model import Graph, Node, bodies
from quantkit.graph.saving import assemble, external_tensor, split_by_size
from quantkit.graph.stages import Stage, run_in_stages, split_in_stages
from quantkit.graph.tensors import TensorType
from quantkit.graph.workarounds.padding import drop_idle_ceil_modes, spell_out_dilated_padding
from quantkit.graph.workarounds.saturation import INTEGER_PRODUCTS, make_operands_unsigned, saturation_probe
from quantkit.graph.workarounds.unsupported import pad_short_masks, spell_out_precision

_QUICK_SECONDS = 0.1

# Heavier weights are lent as arrays. A proto would copy them three times, and holds only 2 GB.
_EMBEDDED_BYTES = 4 << 20

# The engine's optimizer takes quadratic time. A session repays that; one pass over calibration data does not.
_NODES_WORTH_OPTIMIZING = 4000

_SETTINGS = {
    "session.intra_op.allow_spinning": "0",  # Its idle threads would take the cores from our kernels.
    # Its own int8 rewrites round in another way, and may drop a Q that the file has.
    "session.disable_quant_qdq": "1",
    "session.disable_double_qdq_remover": "1",
}

# They repeat a Q before a Transpose, even where the Transpose's input is an output.
_TRANSPOSE_PASSES = "TransposeOptimizer;TransposeOptimizer_CPUExecutionProvider"

_reopening: dict[int, threading.Lock] = {}  # By process, so that a fork inherits no lock that is held.


@cache
def onnxruntime() -> ModuleType:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime  # type: ignore[no-any-return]


def _ort_session(model: bytes, options: Any) -> Any:
    """A program may have put ours in the place of `onnxruntime.InferenceSession`."""
    original = onnxruntime().capi.onnxruntime_inference_collection.InferenceSession
    return original(model, options, ["CPUExecutionProvider"])


@cache
def _saturates() -> bool:
    model, feed, exact = saturation_probe()
    options = onnxruntime().SessionOptions()
    options.intra_op_num_threads = 1
    (sums,) = _ort_session(model, options).run(None, feed)
    return bool(sums.item() != exact)


def float_part(graph: Graph, outputs: Sequence[str], nodes: Sequence[Node]) -> Graph:
    """The nodes as a model of their own, in forms that ONNX Runtime gets right."""
    made = {name for node in nodes for name in node.outputs}
    reads = dict.fromkeys([*(name for node in nodes for name in node.reads), *outputs])
    opsets, declared = graph.shell.opset_import, graph.signature.inputs
    needed = onnx.helper.find_min_ir_version_for(list(opsets), ignore_unknown=True)
    shell = onnx.ModelProto(ir_version=max(needed, 7), opset_import=opsets)
    shell.graph.name = "float"
    for name in reads:
        if name not in made and name not in graph.constants:
            # Inferred sizes are only hints, and the engine would enforce them.
            kind = declared.get(name, graph.type_of(name).without_sizes())
            shell.graph.input.append(kind.to_value_info(name))
    shell.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    constants = {name: graph.constants[name] for name in reads if name in graph.constants}
    part = Graph(nodes, constants, shell, graph.types)
    for spell_out in (spell_out_dilated_padding, drop_idle_ceil_modes, pad_short_masks, spell_out_precision):
        spell_out(part)
    return part


def _has_loop(op_type: str, attributes: Iterable[onnx.AttributeProto]) -> bool:
    inner = (node for body in bodies(attributes) for node in body.node)
    return op_type in ("Loop", "Scan") or any(_has_loop(node.op_type, node.attribute) for node in inner)


class FloatEngine:
    """Computes `outputs` with some of a graph's nodes: by default, all that those depend on.

    `inputs` lists what the nodes read from elsewhere; `graph.types` must know their dtypes. A large model
    whose weights are mapped is opened anew in each run, a stage at a time.
    """

    def __init__(
        self,
        graph: Graph,
        outputs: Sequence[str],
        nodes: Sequence[Node] | None = None,
        *,
        threads: int | None = None,
        optimize: bool = True,
    ) -> None:
        chosen = list(graph.ancestors(outputs) if nodes is None else nodes)
        self._part = float_part(graph, outputs, chosen)
        self.inputs, self.outputs = tuple(self._part.inputs), tuple(outputs)
        self._declared = set(graph.inputs)
        self._threads = threads or default_threads()
        self._optimize = optimize and (nodes is not None or len(chosen) <= _NODES_WORTH_OPTIMIZING)
        self._quick_up_to = -1
        # How long a loop takes depends on the values of its inputs, not on their size.
        loops = any(_has_loop(node.op_type, node.attributes.values()) for node in chosen)
        self._quick_seconds = 0 if loops else _QUICK_SECONDS
        self._high_water = HighWater()
        self._stages: list[Stage] = []
        if nodes is None and graph.mapped:
            self._graph = graph.copy()  # Its nodes may be rewritten before the last run.
            self._stages = split_in_stages(self._graph, self._graph.ancestors(outputs), outputs)
        for stage in self._stages:
            self._open_stage(stage).tell_types(self._graph)
            graph.release()
        if not self._stages:
            self._open()

    def __call__(self, feeds: Mapping[str, Any]) -> list[Any]:
        return self.run_within(None, feeds)

    def run_within(self, seconds: float | None, feeds: Mapping[str, Any]) -> list[Any]:
        """Raises a TimeoutError after `seconds`."""
        if self._stages:
            return run_in_stages(
                self._graph, self._stages, partial(self._run_stage, seconds), feeds, self.outputs
            )
        if self._process != os.getpid():
            self._reopen()
        inputs = {name: feeds[name] for name in self.inputs}
        size, start = sum(getattr(value, "size", 0) for value in inputs.values()), time.monotonic()
        options = None
        if self._high_water.has_receded(size):
            options = onnxruntime().RunOptions()
            options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        try:
            is_main = threading.current_thread() is threading.main_thread()
            if seconds is None and (size <= self._quick_up_to or not is_main):
                results = self._session.run(self.outputs, inputs, options)
            else:
                results = self._run_interruptibly(inputs, seconds, options)
        except TimeoutError:
            raise
        except Exception as error:
            if type(error).__name__ == "InvalidArgument" or "shape" in str(error).lower():
                raise DataError(f"The inputs do not fit the model: {error}", backend="float") from error
            raise KernelError(f"The float engine failed: {error}", backend="float") from error
        quick = time.monotonic() - start < self._quick_seconds
        # Twice the size, or inputs that keep growing, as sentences may, would each start a thread.
        self._quick_up_to = max(2 * size, self._quick_up_to) if quick else min(size - 1, self._quick_up_to)
        return list(results)

    def by_name(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        return dict(zip(self.outputs, self(feeds), strict=True))

    def output_types(self) -> dict[str, TensorType]:
        """The dtypes of the tensor outputs, which the engine knows even for ops that onnx does not."""
        elements = {f"tensor({name.lower()})": code for name, code in onnx.TensorProto.DataType.items()}
        return {
            output.name: TensorType(np.dtype(onnx.helper.tensor_dtype_to_np_dtype(elements[output.type])))
            for output in self._session.get_outputs()
            if output.type in elements
        }

    def tell_types(self, graph: Graph) -> None:
        """Fill in the dtypes that `graph.types` lacks, for an engine that is to read these outputs."""
        found = self.output_types().items()
        graph.types.update((name, kind) for name, kind in found if graph.type_of(name).dtype is None)

    def _open_stage(self, stage: Stage) -> FloatEngine:
        return FloatEngine(self._graph, stage.outputs, stage.nodes, threads=self._threads, optimize=False)

    def _run_stage(self, seconds: float | None, stage: Stage, values: Mapping[str, Any]) -> dict[str, Any]:
        return dict(zip(stage.outputs, self._open_stage(stage).run_within(seconds, values), strict=True))

    def _run_interruptibly(self, inputs: Mapping[str, Any], seconds: float | None, options: Any) -> Any:
        """Python sees Ctrl-C only between its own instructions, so wait here while another thread runs."""
        options = options or onnxruntime().RunOptions()
        with ThreadPoolExecutor(1) as worker:
            try:
                return worker.submit(self._session.run, self.outputs, inputs, options).result(seconds)
            finally:
                options.terminate = True

    def _open(self) -> None:
        shell, nodes, constants = self._part.shell, self._part.nodes, self._part.constants
        heavy = sum(value.nbytes for value in constants.values()) > _EMBEDDED_BYTES
        embedded, lent = split_by_size(constants) if heavy else (constants, {})
        model = assemble(shell, nodes, embedded)
        model.graph.initializer.extend(external_tensor(name, array, "lent") for name, array in lent.items())
        if any(n.op_type in INTEGER_PRODUCTS or any(bodies(n.attributes.values())) for n in nodes):
            self._avoid_saturation(model.graph)
        wrap = onnxruntime().OrtValue.ortvalue_from_numpy
        self._lent = {name: wrap(np.require(array, requirements=["C", "A"])) for name, array in lent.items()}
        try:
            self._session = self._new_session(model)
        except ModelError:
            # onnx infers wrong sizes after some ops, as Resize and Attention, from a rank without sizes.
            inner = [value for value in model.graph.input if value.name not in self._declared]
            if not (ranked := [value for value in inner if value.type.tensor_type.HasField("shape")]):
                raise
            for value in ranked:
                value.type.tensor_type.ClearField("shape")
            self._session = self._new_session(model)
        self._process = os.getpid()

    def _new_session(self, model: onnx.ModelProto) -> Any:
        def attempt(optimize: bool) -> Any:
            return _ort_session(model.SerializeToString(), self._options(optimize))

        if self._optimize:
            with suppress(Exception):  # The optimizer fails on some valid models.
                return attempt(True)
        try:
            return attempt(False)
        except Exception as error:
            raise ModelError(
                f"ONNX Runtime, which runs the float nodes, refuses the model: {error}"
            ) from error

    def _avoid_saturation(self, graph: onnx.GraphProto) -> None:
        if _saturates():
            signed = (name for name, kind in self._part.types.items() if kind.dtype == np.int8)
            make_operands_unsigned(graph, dict.fromkeys(signed, onnx.TensorProto.INT8))

    def _options(self, optimize: bool) -> Any:
        ort = onnxruntime()
        options = ort.SessionOptions()
        options.intra_op_num_threads = self._threads
        options.log_severity_level = 4
        if not optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.add_session_config_entry("session.disable_prepacking", "1")  # It copies the weights.
        elif any(node.op_type == "QuantizeLinear" for node in all_nodes(self._part)):
            options.add_session_config_entry("optimization.disable_specified_optimizers", _TRANSPOSE_PASSES)
        for key, value in _SETTINGS.items():
            options.add_session_config_entry(key, value)
        if self._lent:
            options.add_external_initializers(list(self._lent), list(self._lent.values()))
        return options

    def _reopen(self) -> None:
        """Once, though all of a forked worker's threads may get here together."""
        with _reopening.setdefault(os.getpid(), threading.Lock()):
            if self._process != os.getpid():
                self._abandon()
                self._open()

    def _abandon(self) -> None:
        """After a fork the session's threads are gone, and freeing it would wait for them for ever."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._session))

    def __del__(self) -> None:
        if getattr(self, "_process", os.getpid()) != os.getpid():
            self._abandon()


class TensorProbe:
    """Gives a feed back with some of the graph's inner tensors added."""

    def __init__(self, graph: Graph, names: Iterable[str], *, optimize: bool = True) -> None:
        inputs = set(graph.inputs)
        computed = [name for name in dict.fromkeys(names) if name not in inputs]
        self._engine = FloatEngine(graph, computed, optimize=optimize) if computed else None

    def __call__(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        return {**feed, **(self._engine.by_name(feed) if self._engine else {})}
