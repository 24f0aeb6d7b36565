"""The fused ops that can be expanded, and the pass that expands them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from quantkit.errors import ModelError
from quantkit.graph.bodies import all_nodes
from quantkit.graph.decoder import GROUP_QUERY
from quantkit.graph.expansion import Expansion
from quantkit.graph.fused import activations, attention, decoder, linear, norms
from quantkit.graph.loading import is_unofficial
from quantkit.graph.model import Graph, Node
from quantkit.graph.opsets import DECODER_OPSET, upgrade_opset

_DOMAIN = "com.microsoft"
_MACHINE_LAYOUTS = ("com.microsoft.nchwc", "com.ms.internal.nhwc")


class _Form(NamedTuple):
    """What `expand` handles. It gives a result for each output, or else None before it adds any node."""

    expand: Callable[[Expansion], Sequence[str] | None]
    inputs: range
    """The allowed numbers of inputs."""
    attributes: str = ""
    outputs: tuple[int, ...] = (0,)
    least_opset: int = 11


_WINDOW = "auto_pad dilations group kernel_shape pads strides"
_PRODUCT = "alpha transA transB"
_HEADS = "num_heads scale mask_filter_value unidirectional"
_GROUPS = "num_heads kv_num_heads scale do_rotary rotary_interleaved local_window_size softcap smooth_softmax"
_ROTATION = "num_heads interleaved rotary_embedding_dim scale is_packed_batching"
_BLOCKS = "bits block_size gather_axis quantize_axis"

_FORMS = {
    "FusedConv": _Form(linear.conv, range(2, 5), f"{_WINDOW} activation activation_params", least_opset=7),
    "FusedGemm": _Form(
        linear.gemm,
        range(2, 4),
        f"{_PRODUCT} beta activation activation_alpha activation_beta activation_gamma",
        least_opset=7,
    ),
    "FusedMatMul": _Form(linear.matmul, range(2, 3), f"{_PRODUCT} transBatchA transBatchB", least_opset=7),
    "TransposeMatMul": _Form(linear.matmul, range(2, 3), _PRODUCT, least_opset=7),
    "Gelu": _Form(activations.gelu, range(1, 2), least_opset=9),
    "BiasGelu": _Form(activations.gelu, range(2, 3), least_opset=9),
    "FastGelu": _Form(activations.fast_gelu, range(1, 3), least_opset=7),
    "QuickGelu": _Form(activations.quick_gelu, range(1, 2), "alpha", least_opset=7),
    "LayerNormalization": _Form(norms.plain, range(2, 4), "axis epsilon stash_type", least_opset=7),
    "SimplifiedLayerNormalization": _Form(norms.plain, range(2, 3), "axis epsilon stash_type", least_opset=7),
    "SkipLayerNormalization": _Form(norms.with_skip, range(3, 6), "epsilon", (0, 3)),
    "SkipSimplifiedLayerNormalization": _Form(norms.with_skip, range(3, 5), "epsilon", (0, 3)),
    "EmbedLayerNormalization": _Form(norms.of_embeddings, range(7, 10), "epsilon mask_index_type", (0, 1, 2)),
    "Attention": _Form(attention.with_projections, range(2, 7), f"{_HEADS} qkv_hidden_sizes"),
    "MultiHeadAttention": _Form(attention.multi_head, range(3, 7), _HEADS),
    "GroupQueryAttention": _Form(decoder.group_query, range(7, 11), _GROUPS, (0, 1, 2), DECODER_OPSET),
    "RotaryEmbedding": _Form(decoder.rotary, range(4, 5), _ROTATION, least_opset=DECODER_OPSET),
    "GatherBlockQuantized": _Form(decoder.block_gather, range(3, 5), _BLOCKS, least_opset=DECODER_OPSET),
}


def refuse_machine_layouts(graph: Graph) -> None:
    if node := next((node for node in all_nodes(graph) if node.domain in _MACHINE_LAYOUTS), None):
        raise ModelError(
            f"ONNX Runtime optimised this model for one kind of CPU: node {node.name!r} is a {node.kind}, "
            "with weights in that CPU's layout (NCHWc or NHWC). Quantize the original model, or one saved "
            "at the level ORT_ENABLE_EXTENDED or below.",
            node=node.name,
        )


def expand_fused_ops(graph: Graph) -> None:
    """A node that is excluded, or has an input, output or attribute that is not handled, stays as it is."""
    shared: dict[Hashable, str] = {}
    for node in graph:
        if (form := _form(node, graph)) and (results := form.expand(op := Expansion(node, graph, shared))):
            op.finish(results)
    imports = graph.shell.opset_import
    if any(entry.domain == _DOMAIN for entry in imports):  # The optimisers list every domain that they know.
        graph.prune()
        used = {"", *(node.domain for node in all_nodes(graph))}
        for entry in [entry for entry in imports if entry.domain not in used]:
            imports.remove(entry)


def expand_fused_decoder(graph: Graph) -> None:
    """As `expand_fused_ops`, at the opset that has a decoder's ops. Any other model stays as it is."""
    if any(node.kind == GROUP_QUERY for node in graph):
        upgrade_opset(graph, DECODER_OPSET)
        expand_fused_ops(graph)


def _form(node: Node, graph: Graph) -> _Form | None:
    form = _FORMS.get(node.op_type) if node.domain == _DOMAIN or is_unofficial(node, graph.opset) else None
    if not form or node.excluded or graph.opset < form.least_opset or len(node.inputs) not in form.inputs:
        return None
    used = {index for index, name in enumerate(node.outputs) if graph.value(name).is_used}
    known = used.issubset(form.outputs) and node.attributes.keys() <= set(form.attributes.split())
    return form if known else None
