"""Lists the graph passes, and runs them. Each should keep the float function, and absorb no excluded node."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial

from quantkit.errors import ModelError, QuantkitError
from quantkit.graph.constants import fold_constants
from quantkit.graph.fused.table import expand_fused_decoder, expand_fused_ops
from quantkit.graph.inference import infer_types
from quantkit.graph.model import Graph
from quantkit.graph.opsets import BASE_OPSET, WIDE_OPSET, cap_opset, lower_opset, upgrade_opset
from quantkit.graph.workarounds.padding import drop_idle_ceil_modes, spell_out_dilated_padding
from quantkit.graph.workarounds.unsupported import pad_short_masks
from quantkit.quantizer.passes import affine, attention, canonicalize, compose, decoder, eliminate, padding
from quantkit.quantizer.passes.dequantize import dequantize_weights
from quantkit.quantizer.passes.einsum import einsums_as_matmuls
from quantkit.quantizer.passes.float16 import widen_float16
from quantkit.quantizer.passes.rotary import decompose_rotary_embeddings

Pass = Callable[[Graph], None]


def graph_passes(
    *,
    depthwise_norms: bool = False,
    convolutions: bool = True,
    min_opset: int = BASE_OPSET,
    max_opset: int | None = None,
    single_nodes: Collection[str] = (),
) -> list[Pass]:
    """`depthwise_norms` suits only weights with a scale for each channel, which store a factor exactly.

    A target may ask for other opsets, and for the op types in `single_nodes` not to be spelled out.
    """
    composing = (compose.compose_activations, compose.compose_layer_norms) if single_nodes else ()
    return [
        expand_fused_ops,
        upgrade_opset,
        fold_constants,
        partial(dequantize_weights, convolutions=convolutions),
        lower_opset,
        widen_float16,
        einsums_as_matmuls,
        pad_short_masks,
        decompose_rotary_embeddings,
        attention.decompose_attention,
        eliminate.fold_known_sizes,
        spell_out_dilated_padding,
        drop_idle_ceil_modes,
        eliminate.unflatten_softmax,
        attention.masked_fills_as_adds,
        attention.drop_nan_guards,
        canonicalize.sums_as_adds,
        eliminate.drop_identities,
        padding.fold_pads,
        canonicalize.normalize_gemms,
        canonicalize.gathers_as_slices,
        canonicalize.merge_gated_shortcuts,
        *([partial(upgrade_opset, opset=min_opset)] if min_opset > BASE_OPSET else []),
        *(partial(rewrite, kinds=single_nodes) for rewrite in composing),
        affine.fold_backwards,
        *((canonicalize.batch_norms_as_convolutions, affine.fold_backwards) if depthwise_norms else ()),
        affine.fold_forwards,
        attention.scale_after_matmuls,
        *([partial(compose.split_clips, kinds=single_nodes)] if single_nodes else []),
        *([attention.bound_masks] if "Softmax" in single_nodes else []),
        canonicalize.isolate_unusual_average_pools,
        *([partial(cap_opset, opset=max_opset)] if max_opset else []),
    ]


def weight_only_passes() -> list[Pass]:
    """What lays the weights bare, and gives a decoder its one form. The rest is for runtimes to fuse."""
    return [
        expand_fused_decoder,
        expand_fused_ops,
        partial(upgrade_opset, opset=WIDE_OPSET),
        canonicalize.transposes_as_views,
        fold_constants,
        partial(dequantize_weights, convolutions=False),
        widen_float16,
        einsums_as_matmuls,
        decoder.simplify_decoder_layers,
        decoder.fuse_causal_attention,
        drop_idle_ceil_modes,
        partial(lower_opset, least=WIDE_OPSET),
    ]


def run_passes(graph: Graph, passes: Iterable[Pass] | None = None) -> None:
    for rewrite in graph_passes() if passes is None else passes:
        rewrite(graph)
        graph.prune()
    infer_types(graph)


def run_checked(
    graph: Graph, passes: Sequence[Pass], keeps_function: Callable[[Graph], bool], reload: Callable[[], Graph]
) -> tuple[Graph, tuple[str, ...]]:
    """The rewritten graph, and the names of the passes that were undone.

    All of them run in place and are checked once. Only if that fails is each tried alone, on a copy.
    """

    def succeeds(graph: Graph, passes: Iterable[Pass]) -> bool:
        with suppress(QuantkitError):
            run_passes(graph, passes)
            return keeps_function(graph)
        return False

    if succeeds(graph, passes):
        return graph, ()
    graph.constants = {}  # The caller still holds this graph.
    graph, undone = reload(), []
    infer_types(graph)
    for rewrite in passes:
        if succeeds(trial := graph.copy(), [rewrite]):
            graph = trial
        elif rewrite is upgrade_opset and graph.opset < BASE_OPSET:
            upgrade_opset(graph.copy())  # It may have a reason of its own to give.
            raise ModelError(
                f"The model's results change when it is converted from opset {graph.opset} to {BASE_OPSET}; "
                f"export it at opset {BASE_OPSET} or later."
            )
        else:
            undone.append(getattr(rewrite, "func", rewrite).__name__)
    return graph, tuple(dict.fromkeys(undone))
