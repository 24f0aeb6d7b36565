"""Launches of kernels/transfer.cu, which brings inputs into a run's own memory and takes outputs out."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from quantkit.backends.cuda.device import Device, Entry
from quantkit.backends.cuda.plan import Alarm, Launch, Port
from quantkit.backends.cuda.structs import ceil_div
from quantkit.backends.cuda.tensors import VECTOR_BYTES, Buffer, Memory, Tensor
from quantkit.backends.interface import non_finite_input

_THREAD_BYTES = 4 * VECTOR_BYTES
_BLOCKS_PER_MULTIPROCESSOR = 4


class FetchArguments(NamedTuple):
    pinned: Tensor
    copy: Tensor
    size: int


class TransferArguments(NamedTuple):
    theirs: Tensor
    ours: Tensor
    non_finite: Tensor | None
    size: int
    itemsize: int
    outward: int


FETCH = Entry("transfer.cu", "fetch_addresses", FetchArguments)
TRANSFER = Entry("transfer.cu", "transfer", TransferArguments, starts_early=True)


class Transfers:
    """Makes the ports of one plan, which has at most `count` of them. `fetch` must be its first launch."""

    def __init__(self, device: Device, count: int) -> None:
        self.inputs: list[Port] = []
        self.outputs: list[Port] = []
        self._most_blocks = _BLOCKS_PER_MULTIPROCESSOR * device.multiprocessors
        self._pinned, self._copy = (
            Tensor.new("int64", (count,), memory=m) for m in (Memory.PINNED, Memory.ARENA)
        )
        self.fetch = Launch(
            FETCH, ceil_div(count, FETCH.threads), FetchArguments(self._pinned, self._copy, count)
        )

    def inward(self, index: int, x: Tensor, name: str, must_be_finite: bool) -> Launch:
        alarm = Alarm.of(partial(non_finite_input, name)) if must_be_finite else None
        return self._add(self.inputs, index, x, alarm)

    def outward(self, index: int, x: Tensor) -> Launch:
        return self._add(self.outputs, index, x, None)

    def borrow(self, index: int, x: Tensor) -> Tensor:
        """An input that is read where the caller has it on the card, and never copied."""
        pinned, theirs = self._next_words()
        borrowed = replace(x, buffer=Buffer(address=theirs))
        self.inputs.append(Port(index, borrowed, pinned))
        return borrowed

    def _next_words(self) -> tuple[Tensor, Tensor]:
        slot = len(self.inputs) + len(self.outputs)
        return self._pinned.narrow(0, slot, 1), self._copy.narrow(0, slot, 1)

    def _add(self, ports: list[Port], index: int, x: Tensor, alarm: Alarm | None) -> Launch:
        (pinned, theirs), flag = self._next_words(), alarm.flag if alarm else None
        ports.append(port := Port(index, x, pinned))
        arguments = TransferArguments(theirs, x, flag, x.size, x.itemsize, outward=ports is self.outputs)
        blocks = min(ceil_div(port.nbytes, TRANSFER.threads * _THREAD_BYTES), self._most_blocks)
        return Launch(TRANSFER, blocks, arguments, alarm)
