"""A segment's launches for one layout of its inputs, with addresses as offsets into regions of memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantkit.backends.cuda.device import Device, Entry
from quantkit.backends.cuda.structs import pack
from quantkit.backends.cuda.tensors import Buffer, Memory, Tensor
from quantkit.backends.interface import Call
from quantkit.backends.planning.memory import place_buffers
from quantkit.backends.planning.strided import dense_strides, inverse


class Alarm(NamedTuple):
    """How a kernel refuses its data: it sets `flag`, and the run then raises `error()`."""

    flag: Tensor
    error: Callable[[], Exception]

    @staticmethod
    def of(error: Callable[[], Exception]) -> Alarm:
        return Alarm(Tensor.new("int32", (), memory=Memory.PINNED), error)


class Launch(NamedTuple):
    entry: Entry
    blocks: int
    arguments: Any
    alarm: Alarm | None = None


def constant(device: Device, array: NDArray[Any]) -> Tensor:
    """Uploads now, and keeps the copy for as long as the tensor lives."""
    buffer = Buffer(constant=device.upload(np.asarray(array, order="C")))
    return Tensor(buffer, array.dtype.name, array.shape, dense_strides(array.shape))


class Port:
    """A dense input or output, and the pinned word that tells its transfer where the caller's array is."""

    def __init__(self, index: int, tensor: Tensor, address: Tensor) -> None:
        self.index, self.tensor, self.address = index, tensor, address
        self.dtype, self.nbytes = np.dtype(tensor.dtype), tensor.size * tensor.itemsize
        self.order, self.is_borrowed = tensor.order, tensor.buffer.address is not None
        self.stored_shape = tensor.transpose(self.order).shape
        self.axes = None if self.order == tuple(range(tensor.rank)) else inverse(self.order)
        """What turns the stored array into the tensor, if they differ."""


Region = Memory | int
"""One allocation: all the buffers of a kind of memory, or the buffer of one port."""


class Plan:
    """It never changes, so threads can share it. `sizes` has the bytes that it needs of each region."""

    def __init__(
        self, launches: Sequence[tuple[Call, Launch]], inputs: Sequence[Port], outputs: Sequence[Port]
    ) -> None:
        self.launches, self.inputs, self.outputs = launches, inputs, outputs
        self.alarms = [(call, launch.alarm) for call, launch in launches if launch.alarm]
        self._structs = [pack(launch.arguments) for _, launch in launches]
        uses = [
            [x.buffer for x in pointers.values() if x.buffer.constant is None]
            for _, pointers in self._structs
        ]

        self.sizes: dict[Region, int] = {}
        self._homes: dict[Buffer, tuple[Region, int]] = {}
        for region, port in enumerate([*inputs, *outputs]):
            if (buffer := port.tensor.buffer).constant is None and buffer not in self._homes:
                self._homes[buffer], self.sizes[region] = (region, 0), buffer.size
        for memory in Memory:
            steps = [[b for b in buffers if b.memory is memory and b not in self._homes] for buffers in uses]
            # The host uses all pinned memory, before the first launch and after the last.
            if memory is Memory.PINNED:
                steps = [[buffer for buffers in steps for buffer in buffers]]
            offsets, self.sizes[memory] = place_buffers(steps)
            self._homes |= {buffer: (memory, offset) for buffer, offset in offsets.items()}

    def address(self, tensor: Tensor, bases: Mapping[Region, int]) -> int:
        if tensor.buffer.constant is not None:
            start: int = tensor.buffer.constant.data.ptr
        else:
            region, offset = self._homes[tensor.buffer]
            start = bases[region] + offset
        return start + tensor.offset * tensor.itemsize

    def bind(self, bases: Mapping[Region, int]) -> Iterator[tuple[Call, Launch, NDArray[np.void]]]:
        """Each launch with the bytes of its struct, given where the regions are."""
        for (call, launch), (struct, pointers) in zip(self.launches, self._structs, strict=True):
            assert isinstance(launch.arguments, launch.entry.arguments)
            words = struct.copy()
            for index, tensor in pointers.items():
                words[index] = self.address(tensor, bases)
            yield call, launch, words.view(np.dtype((np.void, words.nbytes)))
