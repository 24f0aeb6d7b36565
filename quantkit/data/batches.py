"""Splits data into batches, and validates them against the model's inputs."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.data.feeds import Feed, chunks
from quantkit.data.prompts import BATCH_TOKENS, completed
from quantkit.errors import DataError
from quantkit.graph.decoder import TOKENS
from quantkit.graph.tensors import Dim, Signature, TensorType

# Activations take some hundred times the input's memory. This is eight ImageNet pictures.
_BATCH_VALUES = 1_250_000
_BATCH_SAMPLES = 64


@dataclass(frozen=True)
class Batch:
    """A model with a fixed batch size may get more rows than `samples`: the rest are repeats.

    `per_sample` names the inputs that have one row for each sample.
    """

    feed: Feed
    samples: int
    per_sample: tuple[str, ...]
    labels: NDArray[Any] | None
    origin: str

    @property
    def rows(self) -> int:
        return len(self.feed[self.per_sample[0]]) if self.per_sample else 1

    def take(self, rows: slice) -> Batch:
        feed = {name: x[rows] if name in self.per_sample else x for name, x in self.feed.items()}
        labels = None if self.labels is None else self.labels[rows]
        return replace(self, feed=feed, samples=len(range(self.samples)[rows]), labels=labels)

    def without_repeats(self, output: NDArray[Any]) -> NDArray[Any]:
        return output[: self.samples] if output.shape[:1] == (self.rows,) else output


def batches(data: Any, signature: Signature, tolerant: Collection[str] = ()) -> Iterator[Feed]:
    """Reads `data` once, a batch at a time. docs/data.md lists the forms that it can have."""
    return (batch.feed for batch in counted_batches(data, signature, tolerant))


def counted_batches(data: Any, signature: Signature, tolerant: Collection[str] = ()) -> Iterator[Batch]:
    """Only the `tolerant` inputs may hold NaN or infinity."""
    checked = (
        _checked(batch, index, signature, tolerant) for index, batch in enumerate(_split(data, signature))
    )
    fixed = fixed_batch_size(signature)
    empty = True
    for batch in _padded(checked, fixed) if fixed else checked:
        empty = False
        yield batch
    if empty:
        raise DataError("The data is empty: it gave no batch. If it is a generator, was it used up before?")


def fixed_batch_size(signature: Signature) -> int | None:
    size = _batch_dim(signature)
    return size if isinstance(size, int) else None


def _batch_dim(signature: Signature) -> Dim:
    """The first axis of the inputs that have any; a free one counts before a fixed one."""
    shapes = [kind.shape for kind in signature.inputs.values() if kind.shape]
    free = [shape[0] for shape in shapes if not isinstance(shape[0], int)]
    # A lone fixed axis holds features, which must never be padded with repeats.
    fixed = [shape[0] for shape in shapes if len(shape) > 1]
    return next(iter(free + fixed), None)


def _split(data: Any, signature: Signature) -> Iterator[Batch]:
    fixed = fixed_batch_size(signature)
    for chunk in chunks(data, signature):
        given = Signature({name: signature.inputs[name] for name in chunk.feed})
        are_prompts = len(given.inputs) < len(signature.inputs)
        for feed in _with_declared_ranks(chunk.feed, given):
            per_sample = _per_sample(feed, given)
            samples = len(feed[per_sample[0]]) if per_sample else 1
            whole = Batch(feed, samples, per_sample, _labels(chunk.labels, samples), chunk.origin)
            step = fixed or (_default_batch_size(whole, signature) if chunk.divisible else samples)
            if are_prompts and not fixed:
                step = min(step, max(1, BATCH_TOKENS // max(feed[TOKENS].size // max(samples, 1), 1)))
            for start in range(0, max(samples, 1), max(step, 1)):
                batch = whole.take(slice(start, start + step))
                yield _with_implied_inputs(batch, signature) if are_prompts else batch


def _with_implied_inputs(batch: Batch, signature: Signature) -> Batch:
    feed = completed(batch.feed, signature)
    per_sample = tuple(name for name in feed if name in batch.per_sample or name not in batch.feed)
    return replace(batch, feed=feed, per_sample=per_sample)


def _with_declared_ranks(feed: Feed, signature: Signature) -> Iterator[Feed]:
    """Gives a lone sample its batch axis, and takes apart a stack of whole inputs."""
    kinds = {name: kind for name, kind in signature.inputs.items() if kind.shape is not None}
    stacked = [name for name, kind in kinds.items() if _is_stack(feed[name], kind)]
    if not stacked:
        yield {
            name: x[None] if name in kinds and _lacks_batch_axis(x, kinds[name]) else x
            for name, x in feed.items()
        }
        return
    count = len(feed[stacked[0]])
    if any(len(feed[name]) != count for name in stacked):
        raise _uneven(feed, stacked)
    rows = [name for name in _per_sample(feed, signature) if len(feed[name]) == count]
    for at in range(count):
        yield (
            feed
            | {name: feed[name][at : at + 1] for name in rows}
            | {name: feed[name][at, ...] for name in stacked}
        )


def _is_stack(x: NDArray[Any], kind: TensorType) -> bool:
    any_batch = replace(kind, shape=kind.shape and (None, *kind.shape[1:]))
    return x.ndim > 0 and any_batch.fits(x.shape[1:])


def _lacks_batch_axis(x: NDArray[Any], kind: TensorType) -> bool:
    sample = replace(kind, shape=(kind.shape or ())[1:])
    # A picture with its channels last gets the axis too, so that the error can name that mistake.
    fits = sample.fits(x.shape) or (x.ndim == 3 and sample.fits((x.shape[2], *x.shape[:2])))
    return bool(kind.shape) and fits


def _per_sample(feed: Feed, signature: Signature) -> tuple[str, ...]:
    """The others, such as a threshold or a table of anchors, go whole into every batch."""
    batch = _batch_dim(signature)

    def follows_the_batch(name: str, kind: TensorType) -> bool:
        if kind.container or not feed[name].ndim or (kind.rank or 0) not in (0, feed[name].ndim):
            return False
        first = kind.shape[0] if kind.shape else None
        return kind.rank != 0 and (first == batch or not (isinstance(first, int) or isinstance(batch, int)))

    names = [name for name, kind in signature.inputs.items() if follows_the_batch(name, kind)]
    tied = [
        name for name in names if batch is not None and (signature.inputs[name].shape or ())[:1] == (batch,)
    ]
    if len({len(feed[name]) for name in tied}) > 1:
        raise _uneven(feed, tied)
    return tuple(name for name in names if len(feed[name]) == len(feed[(tied or names)[0]]))


def _uneven(feed: Feed, names: list[str]) -> DataError:
    counts = ", ".join(f"{name!r} has {len(feed[name])}" for name in names)
    return DataError(f"The inputs differ in their number of samples: {counts}. Give each the same number.")


def _default_batch_size(whole: Batch, signature: Signature) -> int:
    batch = _batch_dim(signature)
    if batch is not None and any(batch in (kind.shape or ())[1:] for kind in signature.inputs.values()):
        return whole.samples  # As in an n x n matrix: the rows are not independent samples.
    values = sum(whole.feed[name][:1].size for name in whole.per_sample)
    return min(_BATCH_SAMPLES, max(1, _BATCH_VALUES // max(values, 1)))


def _labels(labels: Any, samples: int) -> NDArray[Any] | None:
    """Only class indices are of use. A detector's boxes, say, are dropped."""
    try:
        array = np.asarray(labels)
    except (TypeError, ValueError, RuntimeError):
        return None
    return array.ravel() if array.dtype.kind in "iu" and array.size == samples else None


def _checked(batch: Batch, index: int, signature: Signature, tolerant: Collection[str]) -> Batch:
    where = f" in batch {index}{batch.origin}"
    feed = dict(batch.feed)
    for name, kind in signature.inputs.items():
        if kind.container:
            continue
        x = feed[name] = _converted(feed[name], kind)
        # An empty input beside full ones is a cache.
        if not x.size and not (batch.samples and any(getattr(other, "size", 1) for other in feed.values())):
            raise DataError(f"Input {name!r}{where} is empty: its shape is {x.shape}. Give real samples.")
        # A short batch is padded later, so it is checked with the shape that it will have then.
        rows = fixed_batch_size(signature) if name in batch.per_sample else None
        signature.check(name, np.broadcast_to(x[:1], (rows, *x.shape[1:])) if rows else x, where)
        if x.dtype.kind == "f" and name not in tolerant and not np.isfinite(x).all():
            cause = "NaN" if np.isnan(x).any() else f"Inf, or a value too large for {x.dtype}"
            raise DataError(
                f"Input {name!r}{where} is not finite: it holds {cause}. Fix or drop that sample."
            )
    return replace(batch, feed=feed)


def _converted(x: NDArray[Any], kind: TensorType) -> NDArray[Any]:
    """Floats become the model's floats, and integers its integers where no value changes."""
    if kind.dtype is not None and x.dtype != kind.dtype:
        if x.dtype.kind == kind.dtype.kind == "f":
            with np.errstate(over="ignore"):
                x = x.astype(kind.dtype)
        elif x.dtype.kind in "iub" and kind.dtype.kind in "iub" and np.array_equal(x.astype(kind.dtype), x):
            x = x.astype(kind.dtype)
    return np.asarray(x, order="C")


def _padded(source: Iterator[Batch], size: int) -> Iterator[Batch]:
    """Joins short batches to the size that the model demands, and pads the last with repeats."""
    held: Batch | None = None
    for batch in source:
        if held and not _joinable(held, batch):
            yield _repeated(held, size)
        elif held:
            batch = _joined(held, batch)
        held = None
        if batch.samples >= size or not batch.per_sample:
            yield batch.take(slice(size))
            batch = batch.take(slice(size, None))
        if batch.samples:
            # A copy, because a generator may fill the same buffer again.
            held = replace(batch, feed={name: x.copy() for name, x in batch.feed.items()})
    if held:
        yield _repeated(held, size)


def _joinable(a: Batch, b: Batch) -> bool:
    return all(name in a.per_sample and x.shape[1:] == b.feed[name].shape[1:] for name, x in a.feed.items())


def _joined(a: Batch, b: Batch) -> Batch:
    feed = {name: np.concatenate([x, b.feed[name]]) for name, x in a.feed.items()}
    labels = None if a.labels is None or b.labels is None else np.concatenate([a.labels, b.labels])
    return replace(a, feed=feed, samples=a.samples + b.samples, labels=labels)


def _repeated(batch: Batch, size: int) -> Batch:
    rows = np.arange(size) % batch.samples
    return replace(batch, feed=batch.feed | {name: batch.feed[name][rows] for name in batch.per_sample})
