"""Reads a file of text as batches of tokens."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from quantkit.data.listing import counted
from quantkit.data.prompts import to_be_given
from quantkit.data.text_samples import read_samples
from quantkit.data.text_tokenizer import Tokenizer, encode, load_tokenizer
from quantkit.errors import DataError, OptionError
from quantkit.graph.decoder import positions_of

if TYPE_CHECKING:
    from quantkit.graph.tensors import Signature

BATCH_SIZE = 8

# The names that models from TensorFlow's BERT have.
_SYNONYMS = {"input_mask": "attention_mask", "segment_ids": "token_type_ids"}


@dataclass(frozen=True, repr=False)
class TextFile:
    """Texts are tokenized as the batches are asked for, in the order of `texts`."""

    files: tuple[Path]
    texts: tuple[str, ...]
    tokenizer: Tokenizer
    batch_size: int

    def __iter__(self) -> Iterator[dict[str, NDArray[Any]]]:
        return self._batches(None)

    def __len__(self) -> int:
        return -(-len(self.texts) // self.batch_size)

    def __repr__(self) -> str:
        return f"{counted(len(self.texts), 'text')}, cut at {self.tokenizer.max_length:,} tokens"

    def feeds(self, signature: Signature) -> Iterator[dict[str, NDArray[Any]]]:
        """The batches under a model's input names, and at its length if it fixes one."""
        shapes = [kind.shape for kind in signature.inputs.values() if kind.shape and len(kind.shape) == 2]
        for batch in self._batches(next((n for _, n in shapes if isinstance(n, int)), None)):
            batch["position_ids"] = positions_of(batch["attention_mask"])
            yield {name: _for_input(name, batch, signature) for name in to_be_given(signature, batch)}

    def _batches(self, length: int | None) -> Iterator[dict[str, NDArray[Any]]]:
        encoder = self.tokenizer.encoder(length)
        for start in range(0, len(self.texts), self.batch_size):
            yield encode(encoder, self.texts[start : start + self.batch_size])


def text_file(
    path: str | os.PathLike[str],
    tokenizer: str | os.PathLike[str],
    *,
    column: str | None = None,
    max_length: int | None = None,
    batch_size: int = BATCH_SIZE,
) -> TextFile:
    """The texts in a file, as re-iterable batches of `input_ids`, `attention_mask` and `token_type_ids`.

    `path` is a .txt with a sample on each line, or a .csv, .tsv or .jsonl whose `column` holds the text.
    `tokenizer` is a tokenizer.json, its folder, or a name on the Hugging Face hub. Texts are cut at
    `max_length` tokens, by default the tokenizer's own limit.
    """
    if not isinstance(batch_size, int | np.integer) or batch_size < 1:
        raise OptionError(f"batch_size is {batch_size!r}; use a whole number from 1.")
    if not isinstance(column, str | None):
        raise OptionError(f"column is {column!r}; give the column's heading.")
    if not isinstance(path, str | os.PathLike) or not os.path.isfile(path):  # noqa: PTH113 (never raises)
        raise DataError(f"{str(path)!r} is not a file; give a .txt, .csv, .tsv or .jsonl file.")
    texts = tuple(read_samples(Path(path), column))
    return TextFile((Path(path),), texts, load_tokenizer(tokenizer, max_length), batch_size)


def _for_input(name: str, batch: dict[str, NDArray[Any]], signature: Signature) -> NDArray[Any]:
    kind, stem = signature.inputs[name], name.partition(":")[0]
    holds_ids = len(signature.inputs) == 1 and kind.dtype is not None and kind.dtype.kind in "iu"
    key = "input_ids" if holds_ids else _SYNONYMS.get(stem, stem)
    if key not in batch:
        raise DataError(
            f"The tokenizer provides {', '.join(batch)}, but the model also takes {name!r} {kind}; "
            "prepare arrays for it instead."
        )
    return batch[key].astype(kind.dtype) if key == "attention_mask" and kind.dtype else batch[key]
