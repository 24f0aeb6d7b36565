"""`Session`: loads a model, prepares it for a backend, and runs it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from copy import copy
from functools import partial
from typing import Any

import numpy as np

from quantkit.backends.cores import default_threads
from quantkit.backends.interface import device_of
from quantkit.backends.operators import Shape
from quantkit.errors import OptionError, QuantkitError
from quantkit.graph.decoder import MASK, TOKENS, Decoder, cache_pairs
from quantkit.graph.loading import ModelSource
from quantkit.graph.tensors import TensorInfo
from quantkit.runtime.background import Worker
from quantkit.runtime.decoding import ALL_POSITIONS, KEPT_POSITIONS, LAST_POSITION
from quantkit.runtime.dispatch import AUTO, Dispatcher
from quantkit.runtime.execution import Executable, Timing
from quantkit.runtime.fallback import FallbackPolicy
from quantkit.runtime.feeding import Feeder, Tensors, quantized_inputs
from quantkit.runtime.key_value_cache import DeviceCache, HostCache
from quantkit.runtime.lowering.tasks import FloatTask
from quantkit.runtime.overrides import Overrides
from quantkit.runtime.partition import make_plan
from quantkit.runtime.retained import RetainedModel
from quantkit.runtime.shape_fallback import ShapeFallback, UnsupportedShape
from quantkit.runtime.state import CarriedOutputs, Interface, State
from quantkit.runtime.steps import Explanation
from quantkit.runtime.stream import Stream

MAX_THREADS = 1024


class Session:
    """A model, ready to run. One session may serve many threads at once.

    `backend` is "auto" (the best CPU kernel for each step), "native", "onednn", "cuda" ("cuda:1" for the
    second card), "reference" or a plug-in's name. `fallback` is "warn", "error" or "ignore"; None reads
    QUANTKIT_FALLBACK, then warns. `threads` defaults to the physical cores that this process may use.
    """

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]

    def __init__(
        self,
        model: ModelSource,
        *,
        backend: str = AUTO,
        fallback: str | None = None,
        threads: int | None = None,
    ) -> None:
        self._policy = FallbackPolicy(fallback)
        self._arguments: dict[str, Any] = {
            "backend": backend,
            "fallback": self._policy.setting,
            "threads": threads,
        }
        threads = _thread_count(threads)
        self._dispatcher = Dispatcher(backend)
        plan = make_plan(model, self._dispatcher)
        for found in plan.fallbacks:
            self._policy.report(found)
        self._explanation = plan.explain()
        tasks = [task for partition in plan.partitions for task in partition.tasks]
        computed = {name for task in tasks if isinstance(task, FloatTask) or task.row for name in task.writes}
        # Any other output may be an input, a constant or a view of one, and so not the caller's to keep.
        self._is_fresh = {name: name in computed for name in plan.graph.outputs}
        self._executable = Executable(plan, self._dispatcher, threads)
        quantized = quantized_inputs(plan.graph)
        unchecked = quantized - self._executable.refuse_non_finite(quantized)
        self._feeds = Feeder(plan.graph, self._dispatcher, self._policy, finite=unchecked)
        self._model, self._shell = RetainedModel(model, plan.graph), plan.graph.shell
        self._defaults = tuple(plan.graph.defaults.values())
        self._overrides = Overrides(plan.graph, self._model, partial(Session, **self._arguments))
        self._shape_fallback = ShapeFallback(self._model, backend, self._policy, threads)
        self.inputs, self.outputs = (
            tuple(TensorInfo.of(value, plan.graph.type_of(value.name)) for value in declared)
            for declared in (self._shell.graph.input, self._shell.graph.output)
        )
        self._decoder, self._carry = Decoder.of(plan.graph), cache_pairs(plan.graph)
        self._cache = None if self._overrides.names else plan.cache
        self._worker = Worker()
        self._sole_program = (
            None if unchecked or not all(self._is_fresh.values()) else self._executable.sole_program()
        )
        self._input_names = plan.graph.inputs
        self._last_checked: tuple[type, Shape, np.dtype[Any]] | None = None

    def run(self, inputs: Any) -> Tensors:
        """Run on one array, or on a mapping by input name. Returns outputs by name, in order."""
        if self._overrides.names and (other := self._overrides.session_for(inputs)):
            return other.run(inputs)
        if self._sole_program is None:
            return self._run(self._feeds(inputs))
        # The general path takes longer than a tiny model does.
        x: Any = inputs.get(self._input_names[0]) if type(inputs) is dict else inputs
        if (type(x), getattr(x, "shape", None), getattr(x, "dtype", None)) != self._last_checked:
            (x,) = self._feeds(inputs).values()
            if not x.size:  # No program runs, so its result would not be on the input's device.
                return self._run({self._input_names[0]: x})
            self._last_checked = type(x), x.shape, x.dtype
        try:
            return self._sole_program(x)
        except UnsupportedShape:
            return self._run(self._feeds(inputs))

    def submit(
        self, inputs: Any, on_complete: Callable[[Tensors | None, QuantkitError | None], object] | None = None
    ) -> Future[Tensors]:
        """Run in the background, on a copy of the inputs. Calls `on_complete(outputs, error)` once."""
        if on_complete is not None and not callable(on_complete):
            raise OptionError(f"on_complete is {on_complete!r}; give a function of (outputs, error).")
        try:
            session = self._overrides.session_for(inputs) or self
            feeds = {name: self._copied(value) for name, value in session._feeds(inputs).items()}
        except QuantkitError as error:
            return self._worker.submit(partial(_raise, error), on_complete)
        return self._worker.submit(partial(session._run, feeds), on_complete)

    def stream(self, *, carry: Mapping[str, str] | None = None, last_only: bool = False) -> Stream:
        """Runs that follow each other. `carry` maps outputs to the inputs that they feed on the next run.

        By default that is a decoder's cache. With `last_only`, the logits are each row's last.
        """
        carry = self._carry if carry is None else dict(carry) if isinstance(carry, Mapping) else {}
        decodes = self._carry.items() <= carry.items() and TOKENS not in carry.values()
        interface = Interface(self.inputs, self.outputs, carry, self._decoder if decodes else None)
        new_state: Callable[[], State] = partial(CarriedOutputs, self.run, interface)
        if self._cache and carry == self._carry:
            executable, gpu = self._executable.without_last_stage(), self._dispatcher.gpu
            run = partial(self._run_on_cache, executable, last_only)
            cache = partial(DeviceCache, gpu) if gpu and executable.ends_on_device else HostCache
            new_state = partial(cache, run, self._cache, interface)
        return Stream(new_state, self._feeds.read, last_only=last_only)

    def explain(self) -> Explanation:
        """The steps that each run takes."""
        return self._explanation

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the model and the arguments. Kernels are prepared where it is loaded."""
        return partial(Session, **self._arguments), (self._model.portable(),)

    def _profile(self, inputs: Any) -> list[Timing]:
        timings: list[Timing] = []
        self._executable.run(self._feeds(inputs), timings=timings)
        return timings

    def _run(self, feeds: Tensors) -> Tensors:
        gpu = self._dispatcher.gpu
        on_device = gpu is not None and any(device_of(value) != "cpu" for value in feeds.values())
        try:
            values = self._executable.run(feeds, to_host=not on_device)
        except UnsupportedShape as unsupported:
            values = self._shape_fallback(self._feeds.on_host(feeds), unsupported)
        if gpu is not None:
            for name in self._is_fresh:
                if on_device != (device_of(values[name]) != "cpu"):
                    values[name] = gpu.to_device(values[name]) if on_device else gpu.to_host(values[name])
        return {name: self._owned(values[name], fresh) for name, fresh in self._is_fresh.items()}

    def _run_on_cache(
        self, executable: Executable, last_only: bool, given: Tensors, cache: Tensors, into: Tensors
    ) -> tuple[Tensors, Tensors]:
        # After padding on the right, the last real token is elsewhere in each row.
        kept = (
            LAST_POSITION if last_only and (MASK not in given or given[MASK][:, -1].all()) else ALL_POSITIONS
        )
        values = executable.run(self._feeds(given, cache) | {KEPT_POSITIONS: kept}, to_host=True, into=into)
        if self._dispatcher.gpu and not into:
            values = self._feeds.downloaded(values)
        outputs = (name for name in self._is_fresh if name not in self._carry)
        owned = {name: self._owned(values[name], self._is_fresh[name]) for name in outputs}
        return self._feeds.downloaded(owned), values

    def _copied(self, value: Any) -> Any:
        gpu = self._dispatcher.gpu
        return gpu.copy(value) if gpu and device_of(value) != "cpu" else copy(value)

    def _owned(self, value: Any, fresh: bool) -> Any:
        if not hasattr(value, "strides") or (fresh and value.flags.c_contiguous):
            return value  # What has no strides is a sequence or a map, from the float engine.
        return value.copy(order="C") if device_of(value) == "cpu" else self._copied(value)


def _raise(error: QuantkitError) -> Tensors:
    raise error


def _thread_count(threads: int | None) -> int:
    if threads is None:
        return default_threads()
    if isinstance(threads, bool) or not hasattr(threads, "__index__") or not 1 <= threads <= MAX_THREADS:
        raise OptionError(f"threads is {threads!r}; use a whole number from 1 to {MAX_THREADS}, or None.")
    return operator.index(threads)
