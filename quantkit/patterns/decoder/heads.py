"""The nodes between a projection and attention: they split heads, rotate them, repeat them and scale them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from quantkit.graph.decoder import TOKENS
from quantkit.graph.model import Node
from quantkit.patterns.decoder.trials import Trial, Trials
from quantkit.patterns.evaluation import Values
from quantkit.patterns.families import ALIASES

_LINEAR = {
    *ALIASES,
    "Add",
    "Concat",
    "Div",
    "Expand",
    "Mul",
    "Neg",
    "RotaryEmbedding",
    "Slice",
    "Sub",
    "Tile",
}


@dataclass(frozen=True)
class Region:
    """`nodes`, in order, compute a tensor from `source` and from what the trials know."""

    source: str
    nodes: tuple[Node, ...]

    def __call__(self, trial: Trial, x: Values) -> Values:
        return trial.run(self.nodes, self.source, x)

    def sample(self, trial: Trial) -> Values:
        return np.random.default_rng(0).random(trial.shape(self.source) or (), np.float32) - np.float32(0.5)


def region_before(name: str, trials: Trials, takes: Callable[[Node], bool]) -> Region | None:
    """Reaches back as far as `takes` allows. None if that ends in several tensors."""
    graph, nodes, sources, pending = trials.graph, set[Node](), set[str](), [name]
    while pending:
        node = graph.producer(name := pending.pop())
        if node is None or not takes(node) or not _is_affine(node, trials):
            sources.add(name)
        elif node not in nodes:
            nodes.add(node)
            pending += [x for x in node.reads if not trials.is_known(x)]
    return Region(sources.pop(), tuple(sorted(nodes, key=graph.position))) if len(sources) == 1 else None


def _is_affine(node: Node, trials: Trials) -> bool:
    known = [trials.is_known(name) for name in node.reads]
    if node.kind == "Mul":
        return any(known)
    return known[0] if node.kind == "Where" else node.kind in ("Add", "Sub", "Concat") or all(known[1:])


@dataclass(frozen=True)
class Rotation:
    """Pairs of a head's first features turn by `positions` times their frequency."""

    positions: str
    frequencies: tuple[float, ...]
    interleaved: bool

    def __call__(self, trial: Trial, heads: Values) -> Values:
        positions = np.reshape(trial.values[self.positions], (-1, 1, trial.tokens, 1))
        angles = positions.astype(np.float32) * np.array(self.frequencies, np.float32)
        first, second = _pairs(len(self.frequencies), self.interleaved)
        cos, sin, turned = np.cos(angles), np.sin(angles), heads.copy()
        turned[..., first] = heads[..., first] * cos - heads[..., second] * sin
        turned[..., second] = heads[..., second] * cos + heads[..., first] * sin
        return turned


def _pairs(count: int, interleaved: bool) -> tuple[slice, slice]:
    if interleaved:
        return slice(0, 2 * count, 2), slice(1, 2 * count, 2)
    return slice(count), slice(count, 2 * count)


@dataclass(frozen=True)
class Heads:
    """`source` has `count` heads of `size` for each token. They are rotated, and multiplied by `gain`.

    If `is_head_major`, its tokens are on the third axis, as after a norm or a Split of separate heads.
    """

    source: str
    count: int
    size: int
    gain: float
    rotation: Rotation | None
    is_head_major: bool


def heads_of(name: str, trials: Trials, *, transposed: bool = False) -> Heads | None:
    """`name` is (batch, heads, tokens, size), or has the last two swapped. Its heads may be repeated."""

    dims = trials.dims(name)
    size = dims[2 if transposed else 3] if len(dims) == 4 else None

    def takes(node: Node) -> bool:
        made = node.outputs[0]
        # Each head's query, key and value may come side by side.
        picks_head = node.kind == "Slice" and trials.dims(node.inputs[0])[-1:] != trials.dims(made)[-1:] == (
            size,
        )
        return node.kind in _LINEAR and len(trials.features(made)) != 1 and not picks_head

    if not (isinstance(size, int) and size and (region := region_before(name, trials, takes))):
        return None
    is_head_major = not trials.features(region.source)
    if not (features := trials.features(region.source, head_major=is_head_major)):
        return None
    if not (width := int(np.prod(features))) or width % size:
        return None

    def run(trial: Trial, x: Values) -> Values:
        x = np.broadcast_to(x, (trial.batch, trial.tokens, width // size, size))
        x = x.reshape(*x.shape[:2], *features)
        y = region(trial, x.swapaxes(1, 2) if is_head_major else x)
        return y.swapaxes(2, 3) if transposed else y

    def explains(rotation: Rotation | None, trial: Trial) -> bool:
        x = region.sample(trial).reshape(trial.batch, trial.tokens, -1, size)
        split = x.swapaxes(1, 2)
        # An angle is as precise as float32 is at its size.
        slack = 1e-5 + 3e-7 * (trial.past + trial.tokens)
        return _repeats(
            run(trial, x), gain * (rotation(trial, split) if rotation else split), slack * abs(gain)
        )

    def response(features: slice) -> Values:
        """To ones in these features: that of the first head at each position."""
        x = np.zeros(size, np.float32)
        x[features] = 1
        return np.concatenate([run(trial, x)[0, 0] for trial in trials.opening])

    gain = float(response(slice(1))[0, 0])
    for rotation in _rotations(response, region, trials) if gain else ():
        if all(explains(rotation, trial) for trial in trials.all):
            return Heads(region.source, width // size, size, gain, rotation, is_head_major)
    return None


def _rotations(
    response: Callable[[slice], Values], region: Region, trials: Trials
) -> Iterator[Rotation | None]:
    """Candidates. At position 1, each pair has turned by its frequency."""
    first = response(slice(1))
    if len(first) < 2:
        return
    partners = np.flatnonzero(first[1, 1:]) + 1
    if not partners.size:
        yield None
        return
    count, interleaved = int(partners[0]), bool(partners[0] == 1)
    if interleaved:
        count = len(np.trim_zeros(response(slice(0, None, 2))[1, 1::2], "b"))
    if 2 * count > first.shape[1]:
        return
    cosines, sines = _pairs(count, interleaved)
    turned = response(cosines)[1].astype(np.float64) / first[0, 0]
    frequencies, origins = np.arctan2(turned[sines], turned[cosines]), trials.origins(region.nodes)
    for stored in (trials.graph.constants.get(name, np.empty(0)).reshape(-1) for name in origins):
        if stored.size == count and np.allclose(stored, frequencies, rtol=1e-5, atol=0):
            frequencies = stored
    batch, tokens = trials.dims(TOKENS)
    for name in origins:
        if name in trials.plain.values and trials.dims(name) in ((batch, tokens), (1, tokens), (tokens,)):
            yield Rotation(name, tuple(frequencies.astype(np.float32).tolist()), interleaved)


def repeated_cache(
    name: str, present: set[str], trials: Trials, *, transposed: bool = False
) -> tuple[str, float] | None:
    """The one of `present` whose heads `name` repeats, and the factor that they are multiplied by."""
    region = region_before(name, trials, lambda node: node.kind in _LINEAR and node.outputs[0] not in present)
    if not (region and region.source in present and len(trials.dims(name)) == 4):
        return None
    gain = float(region(trials.plain, np.ones_like(region.sample(trials.plain))).flat[0])
    for trial in trials.short:
        y = region(trial, x := region.sample(trial))
        if not _repeats(y.swapaxes(2, 3) if transposed else y, gain * x, 1e-5 * abs(gain)):
            return None
    # A cache that is cut to a window shows it only when it is long.
    is_whole = (trials.long.shape(name) or ())[3 if transposed else 2] == trials.long.real.shape[1]
    return (region.source, gain) if is_whole else None


def _repeats(found: Values, heads: Values, slack: float) -> bool:
    """Whether it has each of the heads, as many times in a row as it takes."""
    repeated = np.repeat(heads, found.shape[1] // heads.shape[1], axis=1)
    return found.shape == repeated.shape and bool((np.abs(found - repeated) <= slack).all())
