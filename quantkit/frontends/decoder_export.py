"""Exports a causal language model of `transformers` with its key-value cache, under Optimum's names."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from quantkit.frontends.torch_export import Tensors, export_to_file, graph_of, inference_copy
from quantkit.graph.decoder import LOGITS, MASK, PAST, POSITIONS, PRESENT, TOKENS, limit_context
from quantkit.graph.model import Graph
from quantkit.graph.opsets import DECODER_OPSET

# The example's sizes differ from each other and from 1, so that the exporter leaves them free.
_BATCH, _NEW, _CACHED = 2, 3, 5


def is_single_model(config: Any) -> bool:
    """Whether it is neither an encoder with a decoder, nor a text model with a vision model."""
    return not config.is_encoder_decoder and not hasattr(config, "vision_config")


def is_causal_model(module: torch.nn.Module) -> bool:
    if not (isinstance(module, transformers.PreTrainedModel) and module.can_generate()):
        return False
    return is_single_model(module.config) and module.main_input_name == TOKENS


def export_decoder(module: Any) -> Graph:
    graph = graph_of(partial(_export, module), f"{type(module).__name__} cannot be exported with its cache")
    for value in (*graph.shell.graph.input, *graph.shell.graph.output):
        is_cache = value.name.startswith((PAST, PRESENT))
        lengths = {PAST: "past_sequence", PRESENT: "total_sequence", MASK: "total_sequence"}
        length = next((name for start, name in lengths.items() if value.name.startswith(start)), "sequence")
        dims = value.type.tensor_type.shape.dim
        dims[0].dim_param, dims[2 if is_cache else 1].dim_param = "batch", length
    limit_context(graph, getattr(module.config, "max_position_embeddings", None))
    return graph


class _Step(torch.nn.Module):
    """Takes and gives the cache as the keys and values of each layer in turn."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module, self.training = module, False

    def forward(self, *inputs: torch.Tensor) -> Tensors:
        tokens, mask, positions, *past = inputs
        for x in past:  # The exporter is much quicker with fewer unknown sizes.
            for size, same in ((x.shape[0], tokens.shape[0]), (x.shape[2], past[0].shape[2])):
                torch._check(size == same)  # type: ignore[no-untyped-call, unused-ignore]
        # Without the model's configuration, no layer drops what has left its sliding window.
        cache = transformers.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        given = {TOKENS: tokens, MASK: mask, POSITIONS: positions}
        result = self.module(**given, past_key_values=cache, use_cache=True, return_dict=True)
        return result.logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def _export(module: Any, path: Path) -> None:
    # A copy would double the memory that a large model takes.
    is_ready = all(x.dtype == torch.float32 and x.is_cpu for x in module.parameters())
    is_training = any(part.training for part in module.modules())
    step = _Step(module if is_ready and not is_training else inference_copy(module))

    def prompt(new: int, cached: int) -> Tensors:
        tokens, mask = (torch.ones(_BATCH, length, dtype=torch.int64) for length in (new, cached + new))
        return tokens, mask, torch.arange(cached, cached + new).repeat(_BATCH, 1)

    with torch.no_grad():
        past = [x.contiguous() for x in step(*prompt(_CACHED, 0))[1:]]
    if not past:
        raise ValueError("It keeps no keys and values.")
    parts = [f"{layer}.{part}" for layer in range(len(past) // 2) for part in ("key", "value")]
    export_to_file(
        step,
        (*prompt(_NEW, _CACHED), *past),
        [(0, 1)] * 3 + [(0, 2)] * len(past),
        path,
        input_names=[TOKENS, MASK, POSITIONS, *(PAST + part for part in parts)],
        output_names=[LOGITS, *(PRESENT + part for part in parts)],
        opset_version=DECODER_OPSET,
    )
