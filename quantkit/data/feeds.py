"""Converts arrays, dicts, iterables and data readers to arrays by input name."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantkit.data.arrays import Archive, ArrayFiles, read_arrays
from quantkit.data.listing import counted, some
from quantkit.data.prompts import to_be_given
from quantkit.data.text import TextFile
from quantkit.errors import DataError
from quantkit.graph.tensors import Signature

Feed = dict[str, NDArray[Any]]


class Chunk(NamedTuple):
    """A batch that the user made, or, if `divisible`, a dataset to split into batches."""

    feed: Feed
    labels: Any
    divisible: bool
    origin: str = ""


def chunks(data: Any, signature: Signature) -> Iterator[Chunk]:
    if isinstance(data, ArrayFiles):
        for path in data.files:
            where = f" in {str(path)!r}"
            yield Chunk(*_by_name(read_arrays(path), signature, where), True, f" of {str(path)!r}")
    elif isinstance(data, TextFile):
        yield from (Chunk(feed, None, False, f" of {str(data.files[0])!r}") for feed in data.feeds(signature))
    elif _is_array(data) or isinstance(data, Mapping):
        yield Chunk(*_by_name(data, signature, ""), True)
    else:
        for index, batch in enumerate(_iterate(data)):
            yield Chunk(*_by_name(batch, signature, f" in batch {index}"), False)


def fed_names(data: Any) -> tuple[Any, list[str]]:
    """The data, with nothing of it used up, and the input names by which its first batch is keyed."""
    first = data
    if isinstance(data, ArrayFiles):
        first = read_arrays(data.files[0])
    elif not (data is None or _is_array(data) or isinstance(data, Mapping) or hasattr(data, "files")):
        rest = _iterate(data)
        head = list(itertools.islice(rest, 1))
        data, first = itertools.chain(head, rest), next(iter(head), None)
    if _is_sequence_of_inputs(first) and first:
        first = first[0]
    return data, list(first) if isinstance(first, Mapping) else []


def _iterate(data: Any) -> Iterator[Any]:
    if isinstance(data, str | bytes | os.PathLike):
        raise DataError(
            f"The data is the path {data!r}; read pictures with qk.data.image_folder, text with "
            "qk.data.text_file and arrays with np.load."
        )
    if hasattr(data, "get_next"):  # ONNX Runtime's CalibrationDataReader
        return iter(lambda: data.get_next() or None, None)
    if isinstance(data, Iterable) or hasattr(data, "__getitem__"):
        batches: Iterator[Any] = iter(data)
        return batches
    raise DataError(f"The data is {type(data).__name__}; give an array of samples or an iterable of batches.")


def _by_name(batch: Any, signature: Signature, where: str) -> tuple[Feed, Any]:
    names, labels = list(signature.inputs), None
    if _is_sequence_of_inputs(batch) and len(batch) == 2 and isinstance(batch[0], Mapping):
        batch, labels = batch
    if isinstance(batch, Archive) and not any(name in batch for name in names):
        # np.savez calls arrays without a name arr_0, arr_1, ..., and a lone array needs none.
        keys = list(batch)
        if len(keys) == 1 or keys == [f"arr_{index}" for index in range(len(keys))]:
            batch = tuple(batch.values())
    if isinstance(batch, Mapping):
        names = to_be_given(signature, batch)
        if missing := [name for name in names if name not in batch]:
            given = some([str(key) for key in batch], 8) or "nothing"
            raise DataError(
                f"Input {some(missing)} is missing{where}: the data has {given}. Key it by input name."
            )
        values = [batch[name] for name in names]
    else:
        values = list(batch) if _is_sequence_of_inputs(batch) else [batch]
        if len(values) == 1:
            names = to_be_given(signature, ())
        if len(values) == len(names) + 1:
            labels = values.pop()
        if len(values) != len(names):
            raise DataError(
                f"The data has {counted(len(values), 'array')}{where}, but the model takes {signature}; "
                "give one for each input, by name or in that order."
            )
    feed = {
        name: value if signature.inputs[name].container else _to_numpy(value, f"Input {name!r}{where}")
        for name, value in zip(names, values, strict=True)
    }
    return feed, labels


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__")


def _is_sequence_of_inputs(batch: Any) -> bool:
    """A DataLoader's batch is a list of tensors; a list of plain numbers is one array."""
    if isinstance(batch, list):
        return any(isinstance(item, Mapping) or (_is_array(item) and not np.isscalar(item)) for item in batch)
    return isinstance(batch, tuple)


def _to_numpy(value: Any, subject: str) -> NDArray[Any]:
    try:
        if hasattr(value, "detach"):  # A torch tensor, perhaps with a gradient or on a GPU.
            value = value.detach().cpu()
            value = value.float() if "bfloat16" in str(value.dtype) else value
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"{subject} cannot be made an array: {error}") from error
    if array.dtype.kind == "O" and array.ndim == 0:
        raise DataError(f"{subject} is {type(value).__name__}; give a dense NumPy array or a torch tensor.")
    return array
