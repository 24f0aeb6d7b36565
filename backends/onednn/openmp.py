"""libgomp, the thread pool that oneDNN runs on. Other libraries in the process, such as torch, share it."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

_SONAME = "libgomp.so.1"
_PAUSE_HARD = 2

# How often an idle thread polls before it sleeps. This bridges the gap between two steps, whereas
# libgomp's own 300,000 would hold a core for milliseconds after the work has moved to another pool.
_SPIN_COUNT = 4000


class OpenMP:
    """Create it before oneDNN is loaded: libgomp reads its settings once, as it enters the process."""

    def __init__(self) -> None:
        chosen_by_user = "GOMP_SPINCOUNT" in os.environ or "OMP_WAIT_POLICY" in os.environ
        if not chosen_by_user:
            os.environ["GOMP_SPINCOUNT"] = str(_SPIN_COUNT)
        try:
            self._gomp = ctypes.CDLL(_SONAME)
        finally:
            if not chosen_by_user:
                del os.environ["GOMP_SPINCOUNT"]
        # A child inherits the record of the forking thread's team but not the team, and would wait for it.
        os.register_at_fork(before=partial(self._gomp.omp_pause_resource_all, _PAUSE_HARD))

    @contextmanager
    def team(self, threads: int) -> Iterator[None]:
        """Inside, parallel work that this thread starts has `threads` threads."""
        before = self._gomp.omp_get_max_threads()
        try:
            self._gomp.omp_set_num_threads(threads)
            yield
        finally:
            self._gomp.omp_set_num_threads(before)
