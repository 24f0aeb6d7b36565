"""Attention in which each token sees itself and the earlier ones that are not padding, and no others."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.errors import QuantkitError
from quantkit.graph.decoder import MASK, cache_pairs
from quantkit.graph.model import Graph, Node
from quantkit.patterns.attention import is_plain_attention
from quantkit.patterns.decoder.heads import Heads, Region, heads_of, region_before, repeated_cache
from quantkit.patterns.decoder.trials import Trial, Trials
from quantkit.patterns.evaluation import Values
from quantkit.patterns.families import ALIASES, SHAPE_READERS
from quantkit.patterns.mask import nan_guarded

_HIDDEN = -9e3  # The first exporters added -10,000 to a score to hide it.

_UNKNOWN_SHAPES = "its shapes or its mask do not follow from the tokens, their mask and the cache's length"
_OTHER_SCORES = "its scores are more than scaled and masked, as with ALiBi or a soft cap"
_OTHER_HEADS = "its heads are more than split, repeated and rotated at fixed frequencies"
_OTHER_CACHE = "its cache is not (batch, heads, tokens, size), with the new tokens appended"


@dataclass(frozen=True)
class CausalAttention:
    """`last` gives the result, with each token's heads side by side. `cache` has the Concats that append.

    The queries and keys have the same rotation, which also multiplies them by `magnitude`.
    """

    main: Node
    last: Node
    query: Heads
    key: Heads
    value: Heads
    scale: float
    magnitude: float
    is_padded: bool
    cache: tuple[Node, ...]


@dataclass(frozen=True)
class _Core:
    """From the heads to their weighted sums. `logits` gives what the softmax sees if every score is alike."""

    operands: Sequence[str]
    transposed: bool
    logits: Callable[[Trial, float], Values]
    masking: Sequence[Node]


class _Unlike(Exception):
    """Says how an attention differs from a `CausalAttention`."""


def causal_attention_at(node: Node, trials: Trials) -> CausalAttention | str | None:
    """Of an Attention, or of the MatMul of a Softmax with the values. A text says why it is not one."""
    softmax = _softmax_before(node, trials.graph)
    if not (softmax or node.kind == "Attention"):
        return None
    try:
        return _match(
            node, _decomposed(node, softmax, trials) if softmax else _single_node(node, trials), trials
        )
    except _Unlike as reason:
        return str(reason)
    except QuantkitError:  # Its nodes cannot take a trial.
        return _UNKNOWN_SHAPES


def is_attention(node: Node, graph: Graph) -> bool:
    return node.kind == "Attention" or bool(_softmax_before(node, graph))


def _softmax_before(node: Node, graph: Graph) -> Node | None:
    softmax = graph.producer(node.inputs[0]) if node.kind == "MatMul" else None
    if softmax and softmax.kind in ALIASES:
        softmax = graph.producer(softmax.inputs[0])
    if softmax and nan_guarded(softmax, graph):
        softmax = graph.producer(softmax.inputs[2])
    return softmax if softmax and softmax.kind == "Softmax" and softmax.get("axis", -1) in (-1, 3) else None


def _single_node(node: Node, trials: Trials) -> _Core:
    mask, dims = node.input(3), trials.dims(node.inputs[0])
    if not is_plain_attention(node):
        raise _Unlike("it has a sliding window or a soft cap")
    if any(node.inputs[4:]) or any(node.outputs[1:]):
        raise _Unlike("it has a cache of its own, or more outputs")
    if len(dims) != 4 or not isinstance(size := dims[3], int) or (mask and not trials.is_known(mask)):
        raise _Unlike(_UNKNOWN_SHAPES)

    def logits(trial: Trial, score: float) -> Values:
        given, scaled = trial.value(mask), np.float32(score * node.get("scale", size**-0.5))
        result = np.asarray(scaled)
        if given is not None:
            result = np.where(given, scaled, -np.inf) if given.dtype == bool else given + scaled
        if node.get("is_causal"):
            result = np.where(np.tri(trial.tokens, trial.real.shape[1], dtype=bool), result, -np.inf)
        return result

    return _Core(node.inputs[:3], False, logits, [node])


def _decomposed(node: Node, softmax: Node, trials: Trials) -> _Core:
    graph = trials.graph
    if not trials.dims(softmax.inputs[0]):
        raise _Unlike(_UNKNOWN_SHAPES)
    region = region_before(softmax.inputs[0], trials, lambda x: x.kind in ("Add", "Div", "Mul", "Where"))
    is_reshaped = graph.producer(node.inputs[0], *ALIASES)
    if is_reshaped or not (region and (product := graph.producer(region.source, "MatMul"))):
        raise _Unlike(_OTHER_SCORES)
    return _Core(
        [*product.inputs, node.inputs[1]],
        True,
        lambda trial, score: region(trial, np.array(score, np.float32)),
        region.nodes,
    )


def _match(node: Node, core: _Core, trials: Trials) -> CausalAttention:
    masked, last = _causal_scale(core, trials), _merged(node.outputs[0], trials)
    query = heads_of(core.operands[0], trials)
    keys = _through_cache(core.operands[1], trials, core.transposed)
    values = _through_cache(core.operands[2], trials, False)
    if not (query and keys and values and last):
        raise _Unlike(_OTHER_HEADS)
    (key, key_gain, key_cache), (value, value_gain, value_cache) = keys, values
    if value.size != key.size:
        raise _Unlike("its values have another size than its keys")
    # The cache must keep its values, so a factor in front of it has to be the rotation's.
    magnitude = key.gain if key_cache else 1.0
    turns_whole = key.rotation and 2 * len(key.rotation.frequencies) == key.size
    if (
        (query.rotation, value.rotation, value.gain, value_gain) != (key.rotation, None, 1, 1)
        or (key.count, key.size, len(key_cache)) != (value.count, query.size, len(value_cache))
        or query.count % key.count
        or trials.features(last.outputs[0]) != (query.count * value.size,)
        or (magnitude != 1 and not turns_whole)
        or (key_cache and key_cache == value_cache)
    ):
        raise _Unlike(_OTHER_HEADS)
    scale = masked[0] * query.gain * key.gain * key_gain / magnitude**2
    if not 0 < scale < math.inf:
        raise _Unlike(_OTHER_SCORES)
    return CausalAttention(
        node, last, query, key, value, scale, magnitude, masked[1], key_cache + value_cache
    )


def _causal_scale(core: _Core, trials: Trials) -> tuple[float, bool]:
    """The factor of the scores, and whether padding is hidden."""
    graph = trials.graph
    numbers = (graph.constants.get(name, np.empty(0)) for name in trials.origins(core.masking))
    if any(x.size == 1 and x.dtype.kind == "i" and abs(x.item()) in trials.unreached for x in numbers):
        raise _Unlike("its mask may have a sliding window")
    scale = float(core.logits(trials.plain, 1).flat[0])

    def fits(trial: Trial, is_padded: bool) -> bool:
        seen = np.tri(trial.tokens, trial.real.shape[1], trial.past, dtype=bool)
        seen = seen & trial.real[:, None, None] if is_padded else seen
        # Exporters differ in what padding itself sees.
        ignored = ~trial.real[:, None, trial.past :, None] & is_padded
        for score in (0, 1):
            logits = core.logits(trial, score)
            if logits.ndim > 4 or logits.shape[-1:] not in ((), (1,), seen.shape[-1:]):
                return False
            if not (np.where(seen, logits == np.float32(score * scale), logits < _HIDDEN) | ignored).all():
                return False
        return True

    for is_padded in (True, False) if MASK in graph.inputs else (False,):
        if all(fits(trial, is_padded) for trial in trials.all):
            return scale, is_padded
        if all(fits(trial, is_padded) for trial in trials.short):
            raise _Unlike("it has a sliding window that is shorter than the context")
    raise _Unlike("its mask is not the causal one, or adds a bias as ALiBi does")


def _through_cache(
    name: str, trials: Trials, transposed: bool
) -> tuple[Heads, float, tuple[Node, ...]] | None:
    """The new heads, their factor after the cache, and the Concat that appends them to it if there is one."""
    graph = trials.graph
    if not (pairs := cache_pairs(graph)):
        heads = heads_of(name, trials, transposed=transposed)
        return (heads, 1.0, ()) if heads else None
    if other := {str(graph.signature.inputs[past].dtype) for past in pairs.values()} - {"float32"}:
        raise _Unlike(f"its cache is {min(other)}, and the kernels take a model exported in float32")
    if not (found := repeated_cache(name, set(pairs), trials, transposed=transposed)):
        raise _Unlike(_OTHER_CACHE)
    present, gain = found
    concat = graph.producer(present, "Concat")
    if not (concat and concat.get("axis") in (2, -2) and concat.inputs[:-1] == (pairs[present],)):
        raise _Unlike(_OTHER_CACHE)
    heads = heads_of(concat.inputs[1], trials)
    return (heads, gain, (concat,)) if heads and heads.count == trials.dims(present)[1] else None


def _merged(result: str, trials: Trials) -> Node | None:
    """The last of the nodes that put each token's heads side by side."""
    graph: Graph = trials.graph
    name, nodes = result, list[Node]()
    while len(trials.features(name)) != 1:
        node = graph.sole_consumer(name, SHAPE_READERS)
        if not (node and node.kind in ALIASES and all(map(trials.is_known, node.reads[1:]))):
            return None
        name, nodes = node.outputs[0], [*nodes, node]
    region = Region(result, tuple(nodes))
    for trial in trials.short:
        x = region.sample(trial)
        if x.ndim != 4 or not np.array_equal(region(trial, x).reshape(-1), x.swapaxes(1, 2).reshape(-1)):
            return None
    return nodes[-1]
