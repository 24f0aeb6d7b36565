"""Brings a causal language model to one form, whoever exported it. docs/language-models.md has the form."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
import onnx

from quantkit.graph.decoder import (
    GROUP_QUERY,
    TOKENS,
    cache_pairs,
    is_language_model,
    limit_context,
    longest_context,
)
from quantkit.graph.expansion import Expansion
from quantkit.graph.fused.decoder import padding_mask
from quantkit.graph.model import Graph, Node
from quantkit.graph.opsets import DECODER_OPSET, upgrade_opset
from quantkit.graph.tensors import TensorType
from quantkit.patterns.decoder.attention import CausalAttention, causal_attention_at, is_attention
from quantkit.patterns.decoder.heads import Heads, Rotation
from quantkit.patterns.decoder.trials import Trials
from quantkit.patterns.families import SHAPE_READERS
from quantkit.quantizer.passes.compose import compose_activations, compose_layer_norms
from quantkit.quantizer.passes.eliminate import drop_identities

_COMPOSED = ("Gelu", "LayerNormalization", "RMSNormalization")
_OTHER_GROUPS = "it has a sliding window, a soft cap, or another option that ONNX's Attention is not given"


def simplify_decoder_layers(graph: Graph) -> None:
    """Norms and GELUs become single nodes, and fc layers keep the axes of batch and tokens."""
    # Without a cache, an encoder that labels tokens has the same interface.
    if not (is_language_model(graph) and (cache_pairs(graph) or _causal_attentions(Trials(graph)))):
        return
    upgrade_opset(graph, DECODER_OPSET)
    limit_context(graph, longest_context(graph))
    trials = Trials(graph)
    for name, kind in trials.plain.types.items():  # onnx's inference loses sizes at a computed Reshape.
        if dims := trials.dims(name):
            graph.types[name] = TensorType(kind.dtype, tuple(x if isinstance(x, int) else None for x in dims))
    for node in graph:
        if node.kind == "Gemm":
            _unflatten(node, trials)
        elif node.kind == "Reshape":
            _fix_shape(node, trials)
        elif node.kind == "Slice":
            _fix_bounds(node, trials)
    drop_identities(graph)
    graph.prune()
    compose_layer_norms(graph, _COMPOSED)
    compose_activations(graph, _COMPOSED)


def _fix_shape(reshape: Node, trials: Trials) -> None:
    """A Reshape that only regroups each token's features needs no computed shape."""
    graph, x, y = trials.graph, reshape.inputs[0], reshape.outputs[0]
    if trials.dims(x) and all(trial.shape(x) == trial.shape(y) for trial in trials.all):
        reshape.op_type, reshape.attributes = "Identity", {}
        graph.rewire(reshape, inputs=[x])
    elif trials.features(x) and trials.features(y):
        reshape.set(allowzero=None)
        graph.set_input(reshape, 1, graph.add_constant(f"{y}.shape", np.array([0, 0, *trials.features(y)])))
    elif trials.features(y) and reshape.inputs[1] not in graph.constants:
        # Exporters may read the batch from the cache, which a stream could then not keep longer than it is.
        op = Expansion(reshape, graph)
        graph.set_input(reshape, 1, op("Concat", op("Shape", TOKENS), np.array(trials.features(y)), axis=0))


def _fix_bounds(cut: Node, trials: Trials) -> None:
    """Nor does a Slice of each token's features need computed bounds."""
    graph, x = trials.graph, cut.inputs[0]
    axes = graph.constants.get(cut.input(3), np.empty(0)).tolist()
    is_by_token = trials.features(x) or trials.features(x, head_major=True)
    if not (is_by_token and axes in ([-1], [len(trials.dims(x)) - 1])):
        return
    for index, name in enumerate(cut.inputs[1:3], 1):
        first, *others = (trial.values.get(name) for trial in trials.all)
        if first is not None and all(other is not None and (other == first).all() for other in others):
            graph.set_input(cut, index, graph.add_constant(name, first))


def _unflatten(gemm: Node, trials: Trials) -> None:
    """GPT-2 has each layer as a Gemm between two Reshapes."""
    graph, weights = trials.graph, trials.graph.constants.get(gemm.inputs[1])
    before = graph.producer(gemm.inputs[0], "Reshape")
    after = graph.sole_consumer(gemm.outputs[0], SHAPE_READERS)
    is_plain = (gemm.get("alpha", 1), gemm.get("beta", 1), gemm.get("transA", 0)) == (1, 1, 0)
    if not (is_plain and weights is not None and before and after and after.kind == "Reshape"):
        return
    weights, x, bias = weights.T if gemm.get("transB") else weights, before.inputs[0], gemm.input(2)
    features = trials.features(x)
    if not features or (np.prod(features), *trials.features(after.outputs[0])) != weights.shape:
        return
    if bias and len(trials.dims(bias)) != 1:
        return
    op = Expansion(gemm, graph)
    x = op.reshaped(x, 0, 0, len(weights)) if features[1:] else x
    y = op.main("MatMul", x, weights if gemm.get("transB") else gemm.inputs[1])
    matmul = graph.producer(y)
    assert matmul
    matmul.excluded = gemm.excluded
    after.op_type, after.attributes = "Identity", {}
    graph.rewire(after, inputs=[op("Add", y, bias) if bias else y])
    graph.types[after.inputs[0]] = graph.type_of(after.outputs[0])


def fuse_causal_attention(graph: Graph) -> None:
    """Each becomes an Attention node that has the cache, after RotaryEmbedding nodes if it has a rotation.

    They run in float as their parts did, so this takes excluded nodes too.
    """
    if not is_language_model(graph) or graph.opset < DECODER_OPSET:
        return
    trials, shared = Trials(graph), dict[Hashable, str]()
    for attention in _causal_attentions(trials):
        if all(graph.value(concat.outputs[0]).is_output for concat in attention.cache):  # Or it is taken.
            _fuse(attention, trials, Expansion(attention.last, graph, shared))


def unfused_attention(graph: Graph) -> dict[str, str]:
    """By node name, why an attention of a decoder with a cache was left as it is."""
    nodes = [node for node in graph if is_attention(node, graph) and not node.get("q_num_heads")]
    if not (nodes and cache_pairs(graph) and is_language_model(graph)):
        return {node.name: _OTHER_GROUPS for node in graph if node.kind == GROUP_QUERY}
    trials = Trials(graph)
    found = {node.name: causal_attention_at(node, trials) for node in nodes}
    return {name: reason for name, reason in found.items() if isinstance(reason, str)}


def _causal_attentions(trials: Trials) -> list[CausalAttention]:
    found = (causal_attention_at(node, trials) for node in trials.graph)
    return [attention for attention in found if isinstance(attention, CausalAttention)]


def _fuse(attention: CausalAttention, trials: Trials, op: Expansion) -> None:
    graph, last = op.graph, attention.last
    heads = attention.query, attention.key, attention.value
    inputs = [_packed(each, attention.magnitude, trials, op) for each in heads]
    inputs += [padding_mask(op) if attention.is_padded else "", *(x.inputs[0] for x in attention.cache)]
    outputs = [last.outputs[0], *(concat.outputs[0] for concat in attention.cache)]
    for concat in attention.cache:  # Whatever else reads the cache goes on reading the Concat.
        present, copy = concat.outputs[0], graph.fresh_name(concat.outputs[0])
        graph.rewire(concat, outputs=[copy])
        graph.replace_uses(present, copy)
    fused = Node.make("Attention", attention.main.name, inputs if inputs[-1] else inputs[:3], outputs)
    fused.set(is_causal=1, q_num_heads=heads[0].count, kv_num_heads=heads[1].count, scale=attention.scale)
    graph.insert_before(last, fused)
    graph.remove(last)


def _packed(heads: Heads, magnitude: float, trials: Trials, op: Expansion) -> str:
    x, rotation = heads.source, heads.rotation
    if heads.is_head_major or trials.features(x)[1:]:
        x = op.transposed(x, [0, 2, 1, 3]) if heads.is_head_major else x
        x = op.reshaped(x, 0, 0, heads.count * heads.size)
    if rotation is None:
        return x
    turned = 2 * len(rotation.frequencies)
    return op(
        "RotaryEmbedding",
        x,
        *_cos_and_sin(rotation, magnitude, trials, op),
        num_heads=heads.count,
        interleaved=1 if rotation.interleaved else None,
        rotary_embedding_dim=turned if turned < heads.size else None,
    )


def _cos_and_sin(rotation: Rotation, magnitude: float, trials: Trials, op: Expansion) -> list[str]:
    keys = {kind: (kind, rotation, magnitude) for kind in ("Cos", "Sin")}
    if keys["Cos"] not in op.shared:
        positions = rotation.positions
        if trials.dims(positions) != trials.dims(TOKENS):
            positions = op("Expand", positions, op("Shape", TOKENS))
        column = op.along("Unsqueeze", op("Cast", positions, to=onnx.TensorProto.FLOAT), [-1])
        angles = op("Mul", column, np.array(rotation.frequencies, np.float32))
        for kind, key in keys.items():
            table = op(kind, angles)
            op.shared[key] = table if magnitude == 1 else op("Mul", table, np.float32(magnitude))
    return [op.shared[key] for key in keys.values()]
