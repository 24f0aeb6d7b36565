"""The memory that runs reuse, and the CUDA graph of each plan on it.

A small layer takes a GPU less time than Python needs to launch it. So the launches are captured once, and a
run only writes the addresses of its inputs and outputs into pinned memory, and replays the graph.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from quantkit.backends.cuda.device import Device, Stream
from quantkit.backends.cuda.plan import Plan, Port, Region
from quantkit.backends.cuda.staging import send
from quantkit.backends.cuda.tensors import VECTOR_BYTES, Memory, Tensor
from quantkit.backends.interface import Array, blame

_GROWTH = 2
"""So that inputs of rising size outgrow a region, and so lose all graphs, only a few times."""


class _Replay:
    """A plan's graph on some regions, and where in the pinned `words` the host meets it."""

    def __init__(self, device: Device, plan: Plan, regions: Mapping[Region, Array]) -> None:
        pinned = regions[Memory.PINNED]
        bases: dict[Region, int] = {
            key: array.ctypes.data if array is pinned else array.data.ptr for key, array in regions.items()
        }

        def word(tensor: Tensor) -> int:
            return (plan.address(tensor, bases) - bases[Memory.PINNED]) // 8

        def record() -> None:
            for call, launch, arguments in plan.bind(bases):
                with blame(call, "cuda"):
                    device.launch(launch.entry, launch.blocks, arguments)

        for call, launch in plan.launches:
            with blame(call, "cuda"):
                device.load(launch.entry)
        self.graph = device.capture(record)
        self.words = memoryview(pinned).cast("q")  # Several times quicker than NumPy for one value.
        self.inputs = [(port, word(port.address), plan.address(port.tensor, bases)) for port in plan.inputs]
        self.outputs = [(port, word(port.address)) for port in plan.outputs]
        self.alarms = [(word(alarm.flag), call, alarm.error) for call, alarm in plan.alarms]


class Workspace:
    """Serves one run at a time: `start`, `wait`, then `finish`. Its regions fit the largest plan so far."""

    def __init__(self, device: Device, threads: int) -> None:
        self._device, self._threads = device, threads
        self._own_stream = device.new_stream()
        self._regions: dict[Region, Array] = {}
        self._staging: dict[tuple[bool, int], NDArray[np.uint8]] = {}
        self._replays: WeakKeyDictionary[Plan, _Replay] = WeakKeyDictionary()
        self._replay: _Replay
        self._stream: Stream | None = None
        self._in_use: list[object] = []
        self._results: list[Array] = []

    def start(self, plan: Plan, inputs: Sequence[Array], into: Mapping[int, Array], to_host: bool) -> None:
        device = self._device
        self._replay = replay = self._replays.get(plan) or self._capture(plan)
        # The caller's stream orders its device arrays. A run that has none is free to overlap with others.
        on_host = to_host and not into and all(isinstance(x, np.ndarray) for x in inputs)
        self._stream = stream = self._own_stream if on_host else device.current_stream()
        self._in_use, self._results, words = [plan], [], replay.words

        for port, word, address in replay.inputs:
            x = inputs[port.index]
            if isinstance(x, np.ndarray):
                pinned = self._pinned(port, outward=False)
                send(device, x.transpose(port.order), pinned, address, stream, self._threads)
                words[word] = address
                continue
            x = device.adopt(x) if port.axes is None else device.adopt(x).transpose(port.order)
            if not x.flags.c_contiguous or (port.is_borrowed and x.data.ptr % VECTOR_BYTES):
                self._in_use.append(x := x.copy(order="C"))
            words[word] = x.data.ptr

        for port, word in replay.outputs:
            if port.index in into:
                self._results.append(into[port.index])
                words[word] = into[port.index].data.ptr
                continue
            if to_host:
                result: Array = self._pinned(port, outward=True).view(port.dtype).reshape(port.stored_shape)
                words[word] = result.ctypes.data
            else:
                result = device.allocate(port.stored_shape, port.dtype)
                words[word] = result.data.ptr
            self._results.append(result if port.axes is None else result.transpose(port.axes))

        for word, _, _ in replay.alarms:
            words[word] = 0
        replay.graph.launch(stream)

    def wait(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()
        self._stream = None
        self._in_use.clear()

    def finish(self) -> list[Array]:
        """The outputs. Those on the host are views of pinned memory, which the next run overwrites."""
        results, self._results = self._results, []
        for word, call, error in self._replay.alarms:
            if self._replay.words[word]:
                with blame(call, "cuda"):
                    raise error()
        return results

    def _capture(self, plan: Plan) -> _Replay:
        with self._device.working():
            for region, size in plan.sizes.items():
                if region in self._regions and self._regions[region].size < size:
                    self._replays.clear()  # Their graphs hold the old address.
                    size = max(size, self._regions.pop(region).size * _GROWTH)
                if region not in self._regions:
                    self._regions[region] = self._allocate(region, size)
            return self._replays.setdefault(plan, _Replay(self._device, plan, self._regions))

    def _allocate(self, region: Region, size: int) -> Array:
        if region is Memory.PINNED:
            return self._device.allocate_pinned(size)
        if region is Memory.ZEROED:
            return self._device.upload(np.zeros(size, np.uint8))
        return self._device.allocate((size,), "uint8")

    def _pinned(self, port: Port, outward: bool) -> NDArray[np.uint8]:
        """Where an array waits that the caller has, or wants, on the host."""
        key = outward, port.index
        if key not in self._staging or self._staging[key].size < port.nbytes:
            self._staging[key] = self._device.allocate_pinned(port.nbytes)
        return self._staging[key][: port.nbytes]
