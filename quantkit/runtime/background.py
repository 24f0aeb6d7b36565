"""Runs work on another thread, and brings back its result or its one structured error."""

from __future__ import annotations

import logging
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

from quantkit.errors import KernelError, QuantkitError

T = TypeVar("T")

_THREAD_NAME = "quantkit-submit"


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
        future = self._executor().submit(job.run)
        future.add_done_callback(job.report_cancellation)
        return future

    def _executor(self) -> ThreadPoolExecutor:
        if threading.current_thread().name.startswith(_THREAD_NAME):
            # A callback that waited for a run queued behind itself would wait for ever.
            return ThreadPoolExecutor(1, _THREAD_NAME)
        # A forked child inherits the executor but not its thread.
        return self._executors.get(os.getpid()) or self._executors.setdefault(
            os.getpid(), ThreadPoolExecutor(1, _THREAD_NAME)
        )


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
            if _is_exiting_on_ctrl_c():
                raise CancelledRunError("The program was interrupted before the run started.")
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


def _is_exiting_on_ctrl_c() -> bool:
    """Python finishes every queued job before it exits, even then. A prompt outlives the interrupt."""
    return isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1")
