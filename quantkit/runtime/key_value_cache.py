"""A stream's key-value cache, which grows in place: on the host, or on a GPU."""

from __future__ import annotations

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from quantkit.backends.interface import Backend
from quantkit.graph.decoder import MASK, TOKENS
from quantkit.runtime.decoding import InPlaceCache
from quantkit.runtime.feeding import Tensors
from quantkit.runtime.state import Interface, State

CachedRun = Callable[[Tensors, Tensors, Tensors], tuple[Tensors, Tensors]]
"""Takes the other inputs, the cache, and device arrays for tensors of the plan, by name.

Gives the other outputs, and the tensors that are left at the end of the run.
"""

_LEAST_CAPACITY = 128


class KeyValueCache(State):
    """What a failed run has written lies past the length, where nothing looks."""

    def __init__(self, run: CachedRun, plan: InPlaceCache, interface: Interface) -> None:
        super().__init__(interface)
        self._run, self._plan = run, plan
        self._length = self._capacity = 0

    def run(self, given: Tensors) -> Tensors:
        start, end = self._length, self._length + given[TOKENS].shape[1]
        if not start or end > self._capacity:
            capacity = max(_LEAST_CAPACITY, 1 << (end - 1).bit_length())
            self._values = self._grown(self._values if start else self._initial(given), capacity)
            self._capacity = capacity
        if self._plan.has_room:
            mask, cache = given[MASK], self._values
            room = np.zeros((len(mask), self._capacity - start), mask.dtype)
            given = given | {MASK: np.concatenate([mask[:, :start], room, mask[:, start:]], axis=1)}
        else:
            cache = {name: x[:, :, :start] for name, x in self._values.items()}
        outputs = self._run_and_append(given, cache, slice(start, end))
        self._length = end
        return outputs

    @abstractmethod
    def _grown(self, cache: Tensors, capacity: int) -> Tensors:
        """Copies of the (batch, heads, tokens, size) arrays, with room for so many tokens."""

    @abstractmethod
    def _run_and_append(self, given: Tensors, cache: Tensors, places: slice) -> Tensors: ...


class HostCache(KeyValueCache):
    """Layers of one shape share an array. It is then on huge pages, and one copy appends to them all."""

    _stacks: list[tuple[list[str], Any]]

    def _grown(self, cache: Tensors, capacity: int) -> Tensors:
        alike = defaultdict[tuple[int, ...], list[str]](list)
        for name, x in cache.items():
            alike[x.shape].append(name)
        grown, stacks = {}, []
        for (batch, heads, _, size), names in alike.items():
            stack = np.zeros((len(names), batch, heads, capacity, size), np.float32)
            stacks.append(([self._plan.new[name] for name in names], stack))
            for name, layer in zip(names, stack, strict=True):
                layer[:, :, : self._length] = cache[name][:, :, : self._length]
                grown[name] = layer
        self._stacks = stacks
        return grown

    def _run_and_append(self, given: Tensors, cache: Tensors, places: slice) -> Tensors:
        outputs, values = self._run(given, cache, {})
        for sources, stack in self._stacks:
            slots = stack[:, :, :, places].swapaxes(2, 3)
            slots[...] = np.concatenate([values[source] for source in sources]).reshape(slots.shape)
        return outputs


class DeviceCache(KeyValueCache):
    """The program writes new tokens straight into it. They lie outermost in memory, so a slot has no gaps."""

    _by_token: Tensors

    def __init__(self, gpu: Backend, run: CachedRun, plan: InPlaceCache, interface: Interface) -> None:
        super().__init__(run, plan, interface)
        self._gpu = gpu

    def _grown(self, cache: Tensors, capacity: int) -> Tensors:
        grown, by_token = {}, {}
        for name, x in cache.items():
            batch, heads, _, size = x.shape
            stored = self._gpu.zeros((capacity, batch, heads, size), x.dtype)
            grown[name] = stored.transpose(1, 2, 0, 3)
            by_token[name] = stored.reshape(capacity, batch, -1).transpose(1, 0, 2)
            if self._length:
                self._gpu.assign(grown[name][:, :, : self._length], x[:, :, : self._length])
        self._by_token = by_token
        return grown

    def _run_and_append(self, given: Tensors, cache: Tensors, places: slice) -> Tensors:
        slots = [(self._plan.new[name], x[:, places]) for name, x in self._by_token.items()]
        outputs, values = self._run(given, cache, dict(slots))
        for source, slot in slots:
            if values[source] is not slot:  # An earlier partition made it.
                self._gpu.assign(slot, values[source])
        return outputs
