"""Exports a model that is a torch module or a folder, without importing torch for any other."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

from quantkit.frontends.model_folder import open_model
from quantkit.graph.loading import ModelSource


def exported(model: Any, data: Any, *, with_cache: bool = False) -> tuple[ModelSource, Any]:
    """The model and its data, of which an export may look at one batch.

    `with_cache` asks for the key-value cache of a causal language model.
    """
    if isinstance(model, str | os.PathLike):
        return open_model(Path(model), with_cache=with_cache).source, data
    # Whoever has a module has imported torch, and likewise transformers.
    is_module = isinstance(model, getattr(sys.modules.get("torch.nn"), "Module", ()))
    if not is_module:
        return model, data
    from quantkit.frontends.torch_export import export_module, unwrapped

    if with_cache and "transformers" in sys.modules:
        from quantkit.frontends.decoder_export import export_decoder, is_causal_model

        if is_causal_model(module := unwrapped(model)):
            return export_decoder(module), data
    return export_module(model, data)
