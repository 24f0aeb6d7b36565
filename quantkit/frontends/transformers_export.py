"""From a folder that `transformers` saved to a `Graph`. No code in the folder is ever run."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import transformers

from quantkit.data.listing import some
from quantkit.errors import ModelError
from quantkit.frontends.decoder_export import export_decoder, is_causal_model, is_single_model
from quantkit.frontends.torch_export import export_module
from quantkit.graph.model import Graph


def export_folder(folder: Path, picture_size: tuple[int, int] | None, with_cache: bool) -> Graph:
    module = _load(folder)
    if with_cache and is_causal_model(module):
        graph = export_decoder(module.float())
    else:
        graph, _ = export_module(module, _example(module, picture_size))
    graph.files = tuple(file for file in folder.iterdir() if file.suffix != ".onnx")
    return graph


def _load(folder: Path) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    local = {"local_files_only": True, "trust_remote_code": False}
    try:
        config = transformers.AutoConfig.from_pretrained(folder, **local)
        config.use_cache = False
        kind = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
        module, loading = kind.from_pretrained(folder, config=config, output_loading_info=True, **local)
    except Exception as error:
        problem = str(error).strip().partition("\n")[0].rstrip(".")
        raise ModelError(
            f"transformers cannot load {str(folder)!r}: {problem}. Export the model to ONNX yourself."
        ) from error
    missing = sorted(loading["missing_keys"])
    embeds_sentences = (folder / "modules.json").is_file()
    if embeds_sentences and missing and type(module).__name__.endswith("ForMaskedLM"):
        # Its configuration still names the head that it was pretrained with.
        module, prefix = module.base_model, f"{module.base_model_prefix}."
        missing = [name.removeprefix(prefix) for name in missing if name.startswith(prefix)]
    # sentence-transformers pools the tokens itself, and leaves BERT's pooler untrained or out.
    unpooled = embeds_sentences or any(name.startswith("pooler.") for name in missing)
    if unpooled and hasattr(module, "pooler") and module.main_input_name == "input_ids":
        module.pooler, missing = None, [name for name in missing if not name.startswith("pooler.")]
    if missing:
        raise ModelError(
            f"{str(folder)!r} lacks the weights {some(missing)} of a {type(module).__name__}, which would be "
            "random; check `architectures` in its config.json."
        )
    return module


def _example(module: Any, picture_size: tuple[int, int] | None) -> dict[str, Any]:
    config, takes = module.config, module.main_input_name
    if config.is_encoder_decoder and module.can_generate():
        raise ModelError(
            f"This {type(module).__name__} has an encoder and a decoder, which are quantized one at a time. "
            "Pass module.get_encoder() and a batch of inputs to qk.quantize, or export each to ONNX yourself."
        )
    is_single = is_single_model(config)
    if is_single and takes == "input_ids":
        ones = np.ones((2, 7), np.int64)
        # With nothing to hide, transformers would leave the mask out of the graph.
        example = {"input_ids": ones, "attention_mask": np.tril(ones, 5)}
        return example | ({"token_type_ids": 0 * ones} if getattr(config, "type_vocab_size", 0) > 1 else {})
    if is_single and takes == "pixel_values" and picture_size:
        return {takes: np.zeros((2, getattr(config, "num_channels", 3), *picture_size), np.float32)}
    raise ModelError(
        f"A folder is exported if its model takes only text, or only pictures of a size that "
        f"preprocessor_config.json states, and this {type(module).__name__} does not. Export it to ONNX "
        "yourself, or pass the module and a batch of inputs to qk.quantize."
    )
