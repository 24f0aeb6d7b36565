"""A segment, ready to run on a card."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.backends.cuda.device import Device, kernel_error
from quantkit.backends.cuda.plan import Plan
from quantkit.backends.cuda.planner import Planner
from quantkit.backends.cuda.workspace import Workspace
from quantkit.backends.interface import Allocator, Array
from quantkit.backends.planning.memory import CACHED_SHAPES
from quantkit.errors import QuantkitError

PART_BYTES = 4 << 20
MOST_PARTS = 4


class CudaProgram:
    def __init__(self, device: Device, planner: Planner, threads: int) -> None:
        self._device, self._planner = device, planner
        self._plan_for = lru_cache(CACHED_SHAPES)(planner.plan)
        self._is_separable = lru_cache(CACHED_SHAPES)(planner.is_separable)
        self._threads = threads
        self._idle: list[Workspace] = []

    def __call__(self, inputs: Sequence[Array], empty: Allocator = np.empty) -> list[Array]:
        return self._run([inputs], {}, to_host=False)

    def run_to_host(self, inputs: Sequence[Array], into: Mapping[int, Array] | None = None) -> list[Array]:
        return self._run([inputs] if into else self._split(inputs), into or {}, to_host=True)

    def refuse_non_finite(self, names: Collection[str]) -> set[str]:
        """From now on, raises `DataError` for NaN or infinity in these inputs. Returns those it can check."""
        self._plan_for.cache_clear()
        return self._planner.refuse_non_finite(names)

    def _split(self, inputs: Sequence[Array]) -> list[Sequence[Array]]:
        """A large batch from the host goes in parts, so that the card computes one while the next is sent."""
        count = min(sum([x.nbytes for x in inputs if isinstance(x, np.ndarray)]) // PART_BYTES, MOST_PARTS)
        if count < 2 or not all(isinstance(x, np.ndarray) and x.ndim for x in inputs):
            return [inputs]
        samples = len(inputs[0])
        size = -(-samples // count)
        if not self._is_separable(tuple(x.shape for x in inputs), size):
            return [inputs]
        return [[x[start : start + size] for x in inputs] for start in range(0, samples, size)]

    def _run(self, parts: Sequence[Sequence[Array]], into: Mapping[int, Array], to_host: bool) -> list[Array]:
        taken: list[Workspace] = []
        try:
            with self._device.selected:
                try:
                    for inputs in parts:
                        plan = self._plan(inputs, into)
                        taken.append(self._take_workspace())
                        taken[-1].start(plan, inputs, into, to_host)
                finally:
                    _wait_for(taken)
            if not to_host:
                return taken[0].finish()
            pieces = zip(*[workspace.finish() for workspace in taken], strict=True)
            return [into[index] if index in into else _joined(same) for index, same in enumerate(pieces)]
        except QuantkitError:
            raise
        except Exception as error:
            raise kernel_error("run the model", error) from error
        finally:
            self._idle += reversed(taken)

    def _plan(self, inputs: Sequence[Array], into: Mapping[int, Array]) -> Plan:
        return self._plan_for(
            tuple([(x.shape, x.strides, x.dtype) for x in inputs]),
            tuple([index for index in self._planner.caches if not isinstance(inputs[index], np.ndarray)]),
            tuple([(index, x.strides) for index, x in into.items()]),
        )

    def _take_workspace(self) -> Workspace:
        try:
            return self._idle.pop()
        except IndexError:
            return Workspace(self._device, self._threads)


def _joined(pieces: Sequence[NDArray[Any]]) -> NDArray[Any]:
    return np.concatenate(pieces) if len(pieces) > 1 else pieces[0].copy(order="K")


def _wait_for(workspaces: Sequence[Workspace]) -> None:
    """Also for the others if one wait fails or is interrupted, since the next run will take them."""
    try:
        for workspace in workspaces:
            workspace.wait()
    except BaseException:
        for workspace in workspaces:
            with suppress(Exception):
                workspace.wait()
        raise
