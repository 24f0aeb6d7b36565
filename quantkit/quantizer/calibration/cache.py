"""The calibration cache: the data, read once and kept on disk in an order that its content alone decides."""

from __future__ import annotations

import hashlib
import itertools
import pickle
import tempfile
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from quantkit.data.batches import counted_batches, fixed_batch_size
from quantkit.data.feeds import Feed
from quantkit.errors import DataError, KernelError
from quantkit.graph.float_engine import FloatEngine
from quantkit.graph.model import Graph
from quantkit.patterns.non_finite import tolerant_inputs
from quantkit.progress import Progress
from quantkit.quantizer.calibration.workload import measure_workload
from quantkit.report.metrics import as_array

# Every activation of a batch is in memory at once, so only small samples of a small model share one.
_BATCH_VALUES = 160_000
_BATCH_WORK = 4_000_000
_FEWEST_BATCHES = 16
_ROUNDING = 1e-6  # Of a Sigmoid, which is all that a detector gives on a picture of nothing.


class FeedCache(Sequence[Feed]):
    """A list of dicts of arrays in a temporary file, which lasts as long as `files`. Slices share it."""

    def __init__(self, files: ExitStack, feeds: Iterable[Feed] = ()) -> None:
        with _disk_errors():
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        files.callback(self.close)
        self._offsets = array("q")
        for feed in feeds:
            self.append(feed)

    def append(self, feed: Feed) -> None:
        content = memoryview(pickle.dumps(feed, pickle.HIGHEST_PROTOCOL))
        with _disk_errors():
            self._offsets.append(self._file.seek(0, 2))
            while content:
                content = content[self._file.write(content) :]

    def close(self) -> None:
        self._file.close()

    def __len__(self) -> int:
        return len(self._offsets)

    @overload
    def __getitem__(self, index: int) -> Feed: ...
    @overload
    def __getitem__(self, index: slice) -> FeedCache: ...
    def __getitem__(self, index: int | slice) -> Feed | FeedCache:
        if isinstance(index, slice):
            part = object.__new__(FeedCache)
            part._file, part._offsets = self._file, self._offsets[index]
            return part
        self._file.seek(self._offsets[index])
        feed: Feed = pickle.load(self._file)
        return feed


@contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(
            f"Cannot keep the calibration data in a temporary file: {error.strerror or error}. "
            "Free some space, or set TMPDIR to a folder that has it."
        ) from error


def read_samples(
    data: Any, graph: Graph, model: FloatEngine, files: ExitStack, progress: Progress, most: int | None = None
) -> tuple[FeedCache, int]:
    """Batches of `data`, of which at `most` so many are read, and the number of samples in them.

    The samples are sorted by a hash, so that neither the user's order nor their batch sizes can change the
    result, and any slice is a fair draw. Batches stay whole if their rows are not independent samples.
    """
    signature = graph.signature
    with ExitStack() as scratch:
        given, count, divisible = FeedCache(scratch), 0, not fixed_batch_size(signature)
        for batch in itertools.islice(counted_batches(data, signature, tolerant_inputs(graph)), most):
            given.append(batch.feed)
            divisible = divisible and len(batch.per_sample) == len(batch.feed)
            progress("Reading data", count := count + batch.samples, None)
        progress("Reading data", count, count)
        if divisible and _rows_are_independent(given, model):
            rows = FeedCache(scratch, (row for feed in given for row in _rows(feed)))
            given.close()
            return FeedCache(files, _regrouped(rows, graph)), count
        return FeedCache(files, (given[index] for index in hash_order(given))), count


def _rows(feed: Feed) -> Iterator[Feed]:
    count = len(next(iter(feed.values())))
    return ({name: x[row : row + 1] for name, x in feed.items()} for row in range(count))


def _joined(feeds: Sequence[Feed]) -> Feed:
    return {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}


def _shapes(feed: Feed) -> list[tuple[int, ...]]:
    return [x.shape for x in feed.values()]


def _rows_are_independent(given: FeedCache, model: FloatEngine) -> bool:
    """Whether two rows give the same outputs together as apart."""
    pair = list(itertools.islice((row for feed in given for row in _rows(feed)), 2))
    if _shapes(pair[0]) != _shapes(pair[-1]):
        pair = [pair[0], pair[0]]
    with suppress(DataError, KernelError, ValueError, TypeError):
        *singles, together = (list(map(as_array, model(feed))) for feed in (*pair, _joined(pair)))
        return all(map(_agree, together, map(np.concatenate, zip(*singles, strict=True))))
    return False


def _agree(one: NDArray[Any], other: NDArray[Any]) -> bool:
    if one.shape != other.shape or one.dtype.kind in "OU":
        return np.array_equal(one, other)
    size = np.abs(one[np.isfinite(one)] * 1.0).max(initial=0)  # A masked score may be infinite.
    return np.allclose(one * 1.0, other * 1.0, rtol=0, atol=1e-3 * size + _ROUNDING, equal_nan=True)


def hash_order(feeds: Sequence[Feed]) -> list[int]:
    def digest(feed: Feed) -> int:
        state = hashlib.sha256()
        for x in feed.values():
            plain = isinstance(x, np.ndarray) and x.dtype != object
            state.update(x.tobytes() if plain else repr(x).encode())
        return int.from_bytes(state.digest()[:8])

    order: list[int] = np.argsort(np.fromiter(map(digest, feeds), np.uint64), kind="stable").tolist()
    return order


def _regrouped(rows: FeedCache, graph: Graph) -> Iterator[Feed]:
    order, most_rows = hash_order(rows), len(rows) // _FEWEST_BATCHES
    most_values, sample = _BATCH_VALUES, rows[order[0]]
    if most_rows > 1 and 2 * _values(sample) <= most_values:
        work = measure_workload(graph, [sample]).counts.total()
        most_values = min(most_values, _BATCH_WORK * _values(sample) // max(work, 1))
    for _, alike in itertools.groupby((rows[index] for index in order), _shapes):
        for first in alike:
            size = max(1, min(most_values // _values(first), most_rows))
            yield _joined([first, *itertools.islice(alike, size - 1)])  # noqa: B031


def _values(feed: Feed) -> int:
    return max(sum(int(x.size) for x in feed.values()), 1)
