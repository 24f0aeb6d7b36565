"""The backend itself, over any `Device`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.backends.cuda import movement
from quantkit.backends.cuda.builder import Step
from quantkit.backends.cuda.device import Device, kernel_error
from quantkit.backends.cuda.planner import Planner
from quantkit.backends.cuda.program import CudaProgram
from quantkit.backends.cuda.registry import KERNELS, Kernel
from quantkit.backends.interface import Array, Backend, Call, Segment, blame, device_of
from quantkit.backends.operators import Shape
from quantkit.backends.planning.strided import inverse, order_of
from quantkit.backends.planning.views import View
from quantkit.errors import QuantkitError


class CudaBackend(Backend):
    name = "cuda"

    def __init__(self, device: Device, kernels: Mapping[str, Kernel] = KERNELS) -> None:
        self.device, self._kernels = device, kernels
        self._siblings = {device.index: self}

    def on_device(self, index: int) -> CudaBackend:
        if index not in self._siblings:
            sibling = type(self)(self.device.sibling(index))
            sibling._siblings = self._siblings
            self._siblings.setdefault(index, sibling)
        return self._siblings[index]

    def features(self) -> frozenset[str]:
        return frozenset(f"sm_{first}" for first in (75, 80) if self.device.architecture >= first)

    def kernel_ids(self) -> frozenset[str]:
        return frozenset(self._kernels)

    def compile(self, segment: Segment, threads: int) -> CudaProgram:
        with self._working("upload weights"):
            planner = Planner(self.device, segment, [self._prepare(call) for call in segment.calls])
        return CudaProgram(self.device, planner, threads)

    def to_device(self, array: Array) -> Array:
        with self._working("take an input"):
            if device_of(array) != "cpu":
                return self.device.adopt(array)
            # Copies go in memory order, so that neither side transposes and the layout survives.
            host = np.asarray(array)
            order = order_of(host.shape, host.strides)
            return self.device.upload(np.asarray(host.transpose(order), order="C")).transpose(inverse(order))

    def to_host(self, array: Array) -> NDArray[Any]:
        if device_of(array) == "cpu":
            return np.asarray(array)
        with self._working("return a result"):
            array = self.device.adopt(array)
            order = order_of(array.shape, array.strides)
            return self.device.download(array.transpose(order)).transpose(inverse(order))

    def copy(self, array: Array) -> Array:
        with self._working("copy an array"):
            return array.copy(order="C")

    def zeros(self, shape: Shape, dtype: Any) -> Array:
        with self._working("allocate an array"):
            array = self.device.allocate(shape, dtype)
            array[...] = 0
            return array

    def assign(self, target: Array, source: Array) -> None:
        with self._working("copy an array"):
            target[...] = self.to_device(source)

    def _prepare(self, call: Call) -> Step:
        if isinstance(call.op, View):
            return movement.view(call.op)
        assert call.kernel is not None
        with blame(call, self.name):
            return self._kernels[call.kernel].prepare(self.device, call.op)

    @contextmanager
    def _working(self, task: str) -> Iterator[None]:
        try:
            with self.device.working():
                yield
        except QuantkitError:
            raise
        except Exception as error:
            raise kernel_error(task, error) from error
