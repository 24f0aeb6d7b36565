"""Runs work on another thread, and brings back its result or its one structured error."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

from quantkit.errors import KernelError, QuantkitError

T = TypeVar("T")


class CancelledRunError(QuantkitError):
    """What the callback of a cancelled run receives."""

    code = "cancelled"


class Worker:
    """One thread, started on demand: each run already uses every core, so runs take turns."""

    def __init__(self) -> None:
        self._executors: dict[int, ThreadPoolExecutor] = {}

    def submit(
        self, work: Callable[[], T], on_complete: Callable[[T | None, QuantkitError | None], object] | None
    ) -> Future[T]:
        job = _Job(work, on_complete)
        # A forked child inherits the executor but not its thread.
        executor = self._executors.get(os.getpid()) or self._executors.setdefault(
            os.getpid(), ThreadPoolExecutor(1, "quantkit")
        )
        future = executor.submit(job.run)
        future.add_done_callback(job.report_cancellation)
        return future


class _Job(Generic[T]):
    def __init__(
        self, work: Callable[[], T], on_complete: Callable[[T | None, QuantkitError | None], object] | None
    ) -> None:
        self._work: Callable[[], T] | None = work
        self._on_complete = on_complete

    def run(self) -> T:
        """The callback comes first, so that whoever waits on the future sees its effects."""
        work, self._work = self._work, None  # The future outlives the run, and must not hold its inputs.
        assert work is not None
        try:
            result = work()
        except QuantkitError as error:
            self._complete(None, error)
            raise
        except BaseException as cause:
            failure = KernelError(f"The run failed: {cause!r}")
            failure.__cause__ = cause
            self._complete(None, failure)
            raise failure from cause
        self._complete(result, None)
        return result

    def report_cancellation(self, future: Future[T]) -> None:
        if future.cancelled():
            self._work = None
            self._complete(None, CancelledRunError("The run was cancelled before it started."))

    def _complete(self, result: T | None, error: QuantkitError | None) -> None:
        try:
            if self._on_complete is not None:
                self._on_complete(result, error)
        except BaseException:
            logging.getLogger("quantkit").exception("on_complete raised; the future is not affected")
