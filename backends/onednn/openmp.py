"""libgomp, the thread pool that oneDNN runs on. Other libraries in the process, such as torch, share it."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

_SONAME = "libgomp.so.1"
_PAUSE_HARD = 2

# How often an idle thread polls before it sleeps. This bridges the gap between two steps, whereas
# libgomp's own 300,000 would hold a core for milliseconds after the work has moved to another pool.
_SPIN_COUNT = 4000


class OpenMP:
    """Create it before oneDNN is loaded: libgomp reads its settings once, as it enters the process."""

    def __init__(self) -> None:
        chosen_by_user = "GOMP_SPINCOUNT" in os.environ or "OMP_WAIT_POLICY" in os.environ
        self._spins_long = not chosen_by_user and _is_loaded()
        if not chosen_by_user:
            os.environ["GOMP_SPINCOUNT"] = str(_SPIN_COUNT)
        try:
            self._gomp = ctypes.CDLL(_SONAME)
        finally:
            if not chosen_by_user:
                del os.environ["GOMP_SPINCOUNT"]
        # A child inherits the record of the forking thread's team but not the team, and would wait for it.
        self._pause = self._gomp.omp_pause_resource_all
        os.register_at_fork(before=self._end_team)

    @contextmanager
    def team(self, threads: int, *, hands_over: bool = False) -> Iterator[None]:
        """Inside, parallel work that this thread starts has `threads` threads.

        `hands_over` says that another pool is about to need the cores. If it was too late to shorten
        the spin, the only way to free them is to end the team, which the next run then starts again.
        """
        before = self._gomp.omp_get_max_threads()
        try:
            self._gomp.omp_set_num_threads(threads)
            yield
        finally:
            self._gomp.omp_set_num_threads(before)
            if hands_over and self._spins_long:
                self._end_team()

    def _end_team(self) -> None:
        self._pause(_PAUSE_HARD)


def _is_loaded() -> bool:
    try:
        ctypes.CDLL(_SONAME, os.RTLD_NOLOAD)
    except OSError:
        return False
    return True
