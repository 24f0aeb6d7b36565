"""`Stream`: runs of one session that follow each other, with the state between them kept inside."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np

from quantkit.errors import DataError, OptionError
from quantkit.graph.decoder import LOGITS, MASK, POSITIONS, TOKENS, Decoder, positions_of
from quantkit.runtime.feeding import Tensors
from quantkit.runtime.state import State


class Stream:
    """Made by `Session.stream`. It serves one thread at a time, and a run that fails leaves it as it was."""

    def __init__(
        self, new_state: Callable[[], State], read: Callable[[str, Any], Any], *, last_only: bool
    ) -> None:
        self._new_state, self._read, self._last_only = new_state, read, last_only
        self.reset()
        self._decoder = self._state.decoder
        if last_only and LOGITS not in self._state.outputs:
            raise OptionError(
                f"last_only is for a model with an output {LOGITS!r}; leave it out for this one."
            )

    def reset(self) -> None:
        """Forget every run so far. The next may have another batch size."""
        self._state = self._new_state()
        self._mask: Any = None

    def run(self, inputs: Any) -> Tensors:
        """Run on one array, or on a mapping by input name. Returns the outputs that are not carried."""
        given = self._by_name(inputs)
        mask = self._fill_in(given, self._decoder) if self._decoder else None
        outputs = self._state.run(given)
        self._mask = mask
        if self._last_only and outputs[LOGITS].ndim == 3 and outputs[LOGITS].shape[1] > 1:
            outputs[LOGITS] = _of_last_tokens(outputs[LOGITS], mask)  # No kernel could leave the others out.
        return outputs

    def __reduce__(self) -> NoReturn:
        """A shallow copy would write to the same cache."""
        raise TypeError("A Stream cannot be copied or pickled; call stream() on its session for another.")

    def _by_name(self, inputs: Any) -> Tensors:
        wanted = [name for name in self._state.inputs if not (self._decoder and name in (MASK, POSITIONS))]
        if not isinstance(inputs, Mapping) and len(wanted) == 1:
            return dict.fromkeys(wanted, inputs)
        if not isinstance(inputs, Mapping) or not all(name in inputs for name in wanted):
            raise DataError(f"The stream takes {', '.join(map(repr, wanted))}; pass a dict by input name.")
        if carried := [name for name in self._state.carry.values() if name in inputs]:
            raise DataError(f"Input {carried[0]!r} is carried inside the stream; leave it out.")
        return dict(inputs)

    def _fill_in(self, given: Tensors, decoder: Decoder) -> Any:
        """Adds a decoder's mask and positions to `given`, and returns the mask of all tokens so far."""
        tokens = given[TOKENS] = self._read(TOKENS, given[TOKENS])
        if tokens.ndim != 2 or not tokens.size:
            raise DataError(f"Input {TOKENS!r} has shape {tokens.shape}; give a batch of at least one token.")
        before = np.zeros((len(tokens), 0), bool) if self._mask is None else self._mask
        if len(before) != len(tokens):
            raise DataError(
                f"The stream has a batch of {len(before)}, and {TOKENS!r} has {len(tokens)}; "
                "keep the batch, or call reset() first."
            )
        mask = self._whole_mask(before, given.pop(MASK, None), tokens.shape, decoder)
        if decoder.context_length and (longest := mask.sum(axis=1).max()) > decoder.context_length:
            raise DataError(
                f"This run would make the context {longest} tokens long, and the model's limit is "
                f"{decoder.context_length}. Call reset(), and go on from a shorter text."
            )
        filled = {MASK: mask, POSITIONS: positions_of(mask)[:, -tokens.shape[1] :]}
        for name in filled.keys() & decoder.inputs.keys():
            given.setdefault(name, filled[name].astype(decoder.inputs[name].dtype))
        return mask

    def _whole_mask(self, before: Any, given: Any, shape: tuple[int, ...], decoder: Decoder) -> Any:
        """`given` may be of the new tokens, or of all so far."""
        if given is None:
            return np.hstack([before, np.ones(shape, bool)])
        mask = self._read(MASK, given) if MASK in decoder.inputs else np.asarray(given)
        if mask.shape not in (shape, (shape[0], before.shape[1] + shape[1])):
            raise DataError(f"Input {MASK!r} has shape {mask.shape}; give it that of {TOKENS!r}, {shape}.")
        if MASK not in decoder.inputs and not mask.all():
            raise DataError(f"The model has no input {MASK!r}, so it cannot skip padding; leave that out.")
        return np.hstack([before, mask != 0]) if mask.shape == shape else mask != 0


def _of_last_tokens(logits: Any, mask: Any) -> Any:
    """Of each row's last real token among the new ones, or of its last position if it has none."""
    rows, tokens = logits.shape[:2]
    padding = np.zeros(rows, int) if mask is None else mask[:, ::-1][:, :tokens].argmax(axis=1)
    return logits[np.arange(rows), tokens - 1 - padding][:, None]
