"""Loads a Hugging Face tokenizer, and turns texts into a model's inputs."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.data import hub
from quantkit.errors import DataError, OptionError

FILE = "tokenizer.json"
VOCABULARIES = ("vocab.txt", "merges.txt")
"""What older models have instead, and transformers converts."""

_USUAL_LENGTH = 512
_LONGEST = 1 << 24  # transformers writes 1e30 for a length that it does not know.


@dataclass(frozen=True)
class Tokenizer:
    """`definition` is the text of a tokenizer.json. `max_length` counts the special tokens."""

    definition: str
    max_length: int
    pad_token: str | None
    pad_side: str

    def encoder(self, fixed_length: int | None = None) -> Any:
        """A `tokenizers.Tokenizer` that pads to `fixed_length`, or else to a batch's longest text."""
        encoder = _parsed(self.definition)
        pad_tokens = filter(None, (self.pad_token, "[PAD]", "<pad>"))
        # A decoder's tokenizer may have none. The mask hides whatever stands in for it.
        pad_id = next((found for found in map(encoder.token_to_id, pad_tokens) if found is not None), 0)
        encoder.enable_padding(direction=self.pad_side, pad_id=pad_id, length=fixed_length)
        encoder.enable_truncation(min(self.max_length, fixed_length or self.max_length))
        return encoder


def encode(encoder: Any, texts: Sequence[str]) -> dict[str, NDArray[Any]]:
    try:
        encodings = encoder.encode_batch(list(texts))
    except Exception as error:  # The library has no class of its own.
        raise DataError(f"The tokenizer fails on the text: {error}") from error
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {
        name: np.array([getattr(e, field) for e in encodings], np.int64) for name, field in fields.items()
    }


def load_tokenizer(source: str | os.PathLike[str], max_length: int | None) -> Tokenizer:
    """The files beside the tokenizer say how long a text may be, and how to pad it."""
    file = _located(source)
    converted = None if file.exists() else _converted(file.parent)
    try:
        definition = converted or file.read_text("utf-8-sig")
        parsed = _parsed(definition)
    except ImportError as error:
        raise DataError('Text needs the tokenizers library; run pip install ".[text]".') from error
    except Exception as error:
        raise DataError(
            f"Cannot read {str(file)!r} as a tokenizer ({error}); give a model's {FILE}."
        ) from error
    config, padding = hub.read_config(file.parent / "tokenizer_config.json"), parsed.padding or {}
    if max_length is None:
        stated = (
            hub.read_config(file.parent / "sentence_bert_config.json").get("max_seq_length"),
            config.get("model_max_length"),
            (parsed.truncation or {}).get("max_length"),
        )
        max_length = next((n for n in stated if isinstance(n, int) and 0 < n <= _LONGEST), _USUAL_LENGTH)
    shortest = parsed.num_special_tokens_to_add(False) + 1
    if not isinstance(max_length, int | np.integer) or not shortest <= max_length <= _LONGEST:
        raise OptionError(
            f"max_length is {max_length!r}; use a whole number from {shortest} to {_LONGEST:,}."
        )
    pad_token = config.get("pad_token") or padding.get("pad_token")
    pad_token = pad_token.get("content") if isinstance(pad_token, dict) else pad_token
    pad_side = "left" if config.get("padding_side", padding.get("direction")) == "left" else "right"
    return Tokenizer(definition, int(max_length), pad_token if isinstance(pad_token, str) else None, pad_side)


def _parsed(definition: str) -> Any:
    import tokenizers

    return tokenizers.Tokenizer.from_str(definition)


def _converted(folder: Path) -> str:
    """The definition that transformers makes of the folder's vocabulary."""
    remedy = f"as the tokenizer (--tokenizer), give a {FILE}, its folder, or a name on the Hugging Face hub"
    problem = f"{str(folder)!r} has no {FILE}"
    if not (file := next((folder / name for name in VOCABULARIES if (folder / name).is_file()), None)):
        raise DataError(f"{problem}; {remedy}.")
    if not find_spec("transformers"):
        raise DataError(f'{problem}; to convert its {file.name}, run pip install ".[hub]".')
    from transformers import AutoTokenizer

    unfit = f"{problem}, and its {file.name} is damaged or does not fit a config.json there; {remedy}."
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        definition = str(tokenizer.backend_tokenizer.to_str())
    except Exception as error:  # The library has no class of its own.
        raise DataError(unfit) from error
    # A class that expects other files silently makes do with its special tokens.
    if len(tokenizer) < len(set(file.read_bytes().splitlines())) - 1:
        raise DataError(unfit)
    return definition


def _located(source: str | os.PathLike[str]) -> Path:
    wanted = f"give a {FILE}, its folder, or a name on the Hugging Face hub"
    if not isinstance(source, str | os.PathLike):
        raise OptionError(f"tokenizer is {type(source).__name__}; {wanted}.")
    path = Path(source)
    if not os.path.exists(path):  # noqa: PTH110 (never raises)
        if not isinstance(source, str) or not hub.could_be_name(source):
            raise DataError(f"The tokenizer {str(source)!r} does not exist; {wanted}.")
        path = hub.download(source, ["*.json", *VOCABULARIES], DataError)
    return path / FILE if path.is_dir() else path
