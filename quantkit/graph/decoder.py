"""The inputs and outputs of a language model's decoder, under the names that exporters give them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.graph.model import Graph
from quantkit.graph.tensors import TensorType

TOKENS, MASK, POSITIONS, LOGITS = "input_ids", "attention_mask", "position_ids", "logits"
PAST, PRESENT = "past_key_values.", "present."
CONTEXT_LENGTH = "context_length"
"""The entry of a model's metadata that has the most tokens that it takes, those in its cache included."""

GROUP_QUERY = "com.microsoft.GroupQueryAttention"

_POSITION_TABLES = {"Gather": 0, "RotaryEmbedding": 1, "com.microsoft.RotaryEmbedding": 2, GROUP_QUERY: 7}
"""The input of each op that has an entry for each position."""


def cache_pairs(graph: Graph) -> dict[str, str]:
    """For each output of the key-value cache, the input that it feeds on the next run."""
    inputs = set(graph.inputs)
    fed = {name: PAST + name.removeprefix(PRESENT) for name in graph.outputs if name.startswith(PRESENT)}
    return {present: past for present, past in fed.items() if past in inputs}


def is_language_model(graph: Graph) -> bool:
    """Whether it takes (batch, tokens) ids, and has a cache or gives logits for each token."""
    logits = (TensorType.from_proto(value.type) for value in graph.shell.graph.output if value.name == LOGITS)
    takes_tokens = graph.signature.inputs.get(TOKENS, TensorType()).rank == 2
    return takes_tokens and (bool(cache_pairs(graph)) or any(kind.rank == 3 for kind in logits))


def needs_only_tokens(graph: Graph) -> bool:
    """Whether every other input follows from them: the mask, the positions and the cache."""
    return {TOKENS, MASK, POSITIONS, *cache_pairs(graph).values()}.issuperset(graph.inputs)


def head_size(kind: TensorType, heads: int) -> int | None:
    """Of a (batch, tokens, features) tensor that has so many heads side by side."""
    shape = kind.shape or ()
    return shape[2] // heads if len(shape) == 3 and isinstance(shape[2], int) and heads > 0 else None


def context_length(graph: Graph) -> int | None:
    stated = (entry.value for entry in graph.shell.metadata_props if entry.key == CONTEXT_LENGTH)
    return next((int(text) or None for text in stated if text.isdecimal() and len(text) < 19), None)


def limit_context(graph: Graph, length: object) -> None:
    """Records a length, if it is a number and the model states none."""
    entries = graph.shell.metadata_props
    if isinstance(length, int) and length > 0 and all(entry.key != CONTEXT_LENGTH for entry in entries):
        entries.add(key=CONTEXT_LENGTH, value=str(length))


def declare_head_sizes(graph: Graph) -> None:
    """onnxruntime-genai leaves them free, but an empty cache needs them. The next layer's weights tell."""
    sizes: dict[str, int] = {}
    for node in (node for node in graph.nodes if node.kind == GROUP_QUERY and node.outputs):
        heads = node.get("num_heads")
        for layer in graph.consumers(node.outputs[0]):
            weights = graph.type_of(layer.input(1)).shape if layer.kind == "MatMul" else None
            width = weights[0] if weights and len(weights) == 2 else layer.get("K")
            if isinstance(width, int) and isinstance(heads, int) and 0 < heads <= width:
                sizes |= dict.fromkeys((*node.inputs[3:5], *node.outputs[1:3]), width // heads)
    for value in (*graph.shell.graph.input, *graph.shell.graph.output):
        dims = value.type.tensor_type.shape.dim
        if value.name in sizes and len(dims) == 4 and not dims[3].dim_value:
            dims[3].dim_value = sizes[value.name]


def initial_state(kind: TensorType, batch: int | None) -> NDArray[Any]:
    """Zeros. The first free axis is the batch, unless that is None, and any other starts empty."""
    assert kind.shape is not None
    free = iter(() if batch is None else (batch,))
    return np.zeros([size if isinstance(size, int) else next(free, 0) for size in kind.shape], kind.dtype)


def positions_of(mask: NDArray[Any]) -> NDArray[np.int64]:
    """Padding takes up no position."""
    return np.maximum(np.cumsum(mask != 0, axis=-1, dtype=np.int64) - 1, 0)


@dataclass(frozen=True)
class Decoder:
    """A model that takes token ids and a cache."""

    inputs: Mapping[str, TensorType]
    cache: Mapping[str, str]
    context_length: int | None = None

    @staticmethod
    def of(graph: Graph) -> Decoder | None:
        inputs, cache = graph.signature.inputs, cache_pairs(graph)
        is_decoder = TOKENS in inputs and cache and all(inputs[past].shape for past in cache.values())
        return Decoder(inputs, cache, longest_context(graph)) if is_decoder else None

    @property
    def has_fixed_batch(self) -> bool:
        return isinstance((self.inputs[TOKENS].shape or (None,))[0], int)

    def first_run(self, tokens: NDArray[Any], mask: NDArray[Any] | None = None) -> dict[str, NDArray[Any]]:
        """The inputs for a batch of prompts, with an empty cache."""
        mask = np.ones_like(tokens) if mask is None else mask
        given = {TOKENS: tokens, MASK: mask, POSITIONS: positions_of(mask)}
        feed = {name: x.astype(self.inputs[name].dtype) for name, x in given.items() if name in self.inputs}
        return feed | self.empty_cache(len(tokens))

    def empty_cache(self, batch: int) -> dict[str, NDArray[Any]]:
        """An export may fix the batch of the tokens and not that of the cache, or the reverse."""
        is_free = not self.has_fixed_batch

        def empty(kind: TensorType) -> NDArray[Any]:
            free = [axis for axis, size in enumerate(kind.shape or ()) if not isinstance(size, int)]
            return initial_state(kind, batch if free[1:] or (is_free and free == [0]) else None)

        return {past: empty(self.inputs[past]) for past in self.cache.values()}


def longest_context(graph: Graph) -> int | None:
    """What the metadata says, or the length of a table of learned positions or of rotations."""
    limits = [context_length(graph)]
    for node in graph.nodes:
        if node.kind in _POSITION_TABLES and (node.kind == GROUP_QUERY or POSITIONS in node.inputs):
            table, axis = graph.constants.get(node.input(_POSITION_TABLES[node.kind])), node.get("axis", 0)
            if table is not None and -table.ndim <= axis < table.ndim:
                limits.append(table.shape[axis])
    return min(filter(None, limits), default=None)
