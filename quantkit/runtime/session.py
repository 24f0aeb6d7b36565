"""The front door of the runtime."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from copy import copy
from functools import partial
from typing import Any

import numpy as np

from quantkit.backends.cores import available_cores
from quantkit.backends.interface import Array
from quantkit.errors import DataError, OptionError, QuantkitError
from quantkit.graph.loading import ModelSource
from quantkit.runtime.arrays import as_host_array, device_of
from quantkit.runtime.background import Worker
from quantkit.runtime.dispatch import AUTO, Dispatcher
from quantkit.runtime.execution import Executable, Timing
from quantkit.runtime.fallback import FallbackPolicy
from quantkit.runtime.lowering import FloatTask, KernelTask
from quantkit.runtime.planning import make_plan
from quantkit.runtime.steps import Explanation

MAX_THREADS = 1024

Tensors = dict[str, Array]


class Session:
    """A model, ready to run. One session may serve many threads at once.

    `backend` is "auto" (the best CPU kernel for each step), "native", "onednn", "cuda", "reference" or a
    plug-in's name. `fallback` is "warn", "error" or "ignore"; None reads QUANTKIT_FALLBACK, then warns.
    `threads` defaults to the cores that this process may use.
    """

    def __init__(
        self,
        model: ModelSource,
        *,
        backend: str = AUTO,
        fallback: str | None = None,
        threads: int | None = None,
    ) -> None:
        self._policy, threads = FallbackPolicy(fallback), _thread_count(threads)
        self._dispatcher = Dispatcher(backend)
        plan = make_plan(model, self._dispatcher)
        for found in plan.fallbacks:
            self._policy.report(found)
        self._signature, self._explanation = plan.graph.signature, plan.explain()
        tasks = [task for stretch in plan.stretches for task in stretch.tasks]
        self._rounds = any(isinstance(task, KernelTask) and task.row for task in tasks)
        computed = {name for task in tasks if isinstance(task, FloatTask) or task.row for name in task.writes}
        # Any other output may be an input, a constant or a view of one, and so not the caller's to keep.
        self._is_fresh = {name: name in computed for name in plan.graph.outputs}
        self._executable = Executable(plan, self._dispatcher, threads)
        self._worker = Worker()

    def run(self, inputs: Any) -> Tensors:
        """Run on one array, or on a mapping by input name. Returns outputs by name, in order."""
        return self._run(self._feeds(inputs))

    def submit(
        self, inputs: Any, on_complete: Callable[[Tensors | None, QuantkitError | None], object] | None = None
    ) -> Future[Tensors]:
        """Run in the background, on a copy of the inputs. Calls `on_complete(outputs, error)` once."""
        if on_complete is not None and not callable(on_complete):
            raise OptionError(f"on_complete is {on_complete!r}; give a function of (outputs, error).")
        try:
            feeds = {name: copy(value) for name, value in self._feeds(inputs).items()}
        except QuantkitError as error:
            return self._worker.submit(partial(_raise, error), on_complete)
        return self._worker.submit(partial(self._run, feeds), on_complete)

    def explain(self) -> Explanation:
        """The steps that each run takes."""
        return self._explanation

    def _profile(self, inputs: Any) -> list[Timing]:
        timings: list[Timing] = []
        self._executable.run(self._feeds(inputs), timings)
        return timings

    def _run(self, feeds: Tensors) -> Tensors:
        gpu = self._executable.gpu
        values = self._executable.run(feeds)
        if gpu is not None:
            on_device = any(device_of(value) != "cpu" for value in feeds.values())
            for name in self._is_fresh:
                if on_device or device_of(values[name]) != "cpu":
                    values[name] = gpu.to_device(values[name]) if on_device else gpu.to_host(values[name])
        return {name: _owned(values[name], fresh) for name, fresh in self._is_fresh.items()}

    def _feeds(self, inputs: Any) -> Tensors:
        wanted = self._signature.inputs
        if not isinstance(inputs, Mapping):
            if len(wanted) != 1:
                raise DataError(f"The model takes {self._signature or 'nothing'}; pass a dict by input name.")
            inputs = dict.fromkeys(wanted, inputs)
        for name in wanted:
            if name not in inputs:
                raise DataError(
                    f"Input {name!r} is missing: got {list(inputs)}; the model takes {self._signature}."
                )
        return {name: self._feed(name, inputs[name]) for name in wanted}

    def _feed(self, name: str, value: Any) -> Array:
        if self._signature.inputs[name].container is not None:
            return value
        if device_of(value) == "cpu":
            array = as_host_array(value, f"input {name!r}", self._dispatcher.asked, self._policy)
        else:
            cuda = self._dispatcher.matrix.backend("cuda")
            array = cuda.to_device(value) if self._executable.gpu else cuda.to_host(cuda.to_device(value))
        self._signature.check(name, array)
        if self._rounds:
            if array.size == 0:
                raise DataError(f"Input {name!r} is empty (shape {array.shape}); pass at least one sample.")
            # Rounding would turn NaN into an ordinary number. Looking at a device array would stall it.
            if array.dtype.kind == "f" and device_of(array) == "cpu" and not np.isfinite(array).all():
                raise DataError(
                    f"Input {name!r} holds NaN or infinity, which int8 cannot; check the preprocessing."
                )
        return array


def _owned(value: Any, fresh: bool) -> Any:
    if not hasattr(value, "strides"):
        return value  # A sequence or a map, from the float engine.
    return value if fresh and value.flags.c_contiguous else value.copy(order="C")


def _raise(error: QuantkitError) -> Tensors:
    raise error


def _thread_count(threads: int | None) -> int:
    if threads is None:
        return available_cores()
    if isinstance(threads, bool) or not hasattr(threads, "__index__") or not 1 <= threads <= MAX_THREADS:
        raise OptionError(f"threads is {threads!r}; use a whole number from 1 to {MAX_THREADS}, or None.")
    return operator.index(threads)
