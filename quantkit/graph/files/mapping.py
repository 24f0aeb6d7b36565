"""Maps a model's files into memory, so that only the weights in use need to be resident."""

from __future__ import annotations

import mmap
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray


class MappedFiles:
    """A file stays mapped while any array views it. Touching one that has been cut short ends the process."""

    def __init__(self) -> None:
        self._maps: dict[Path, mmap.mmap] = {}

    def view(self, path: Path) -> memoryview | None:
        """None if the file cannot be mapped, as an empty one cannot."""
        if path not in self._maps:
            # Each map holds a file descriptor, and torch gives each tensor of a large model its own file.
            if len(self._maps) >= os.sysconf("SC_OPEN_MAX") // 4:
                return None
            try:
                with path.open("rb") as file:
                    self._maps[path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            except (OSError, ValueError):
                return None
        return memoryview(self._maps[path])

    def release(self) -> None:
        """Hands back the pages read so far. They come from the file again when they are next touched."""
        for mapped in self._maps.values():
            mapped.madvise(mmap.MADV_DONTNEED)

    def detached(self, array: NDArray[Any]) -> NDArray[Any]:
        """The array, or a copy if it views one of the files."""
        files = (np.frombuffer(mapped, np.uint8) for mapped in self._maps.values())
        if any(np.may_share_memory(array, file) for file in files):
            array = array.copy()
            self.release()
        return array
