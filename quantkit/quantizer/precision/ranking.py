"""Ranks the possible promotions by the harm that they remove for their price."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from quantkit.quantizer.job import Job
from quantkit.quantizer.precision.costs import Costs
from quantkit.quantizer.precision.promotion import Promotion
from quantkit.quantizer.weights.weight_only import weight_only_nodes
from quantkit.report.counterparts import Pairing, rescaled_tensors
from quantkit.report.own_errors import OwnErrors
from quantkit.report.sensitivity import RUNS, sensitivities

_MOST_BATCHES = 4
_LEFT_BY_16_BITS = 1 / 256
"""Of a tensor's harm. Mostly far less is left, but not where its smallest values matter, as before a Log."""


@dataclass(frozen=True)
class Harm:
    """Shares of the square of the output's `error`: by observed tensor, and by layer for its weights."""

    error: float = 0.0
    tensors: dict[str, float] = field(default_factory=dict)
    layers: dict[str, float] = field(default_factory=dict)


def measure_harm(job: Job, base: Job, fewest_batches: int) -> Harm:
    """In the finished `job`, by the names of `base`, which has no promotions."""
    assert job.result
    layers, separate = job.placement.layers, job.options.mode != "static"
    owners = {x.output: x.name for x in layers if x.linear or x.embedding or x.probabilities or separate}
    owners |= {name: node.name for node in weight_only_nodes(job) for name in node.outputs if name}
    # Attention's probabilities have as many bits as its values.
    values = {
        x.name: base.placement.quantized.get(x.inputs[0]) for x in layers if x.probabilities and x.inputs
    }
    # Equalization changes the float graph too, and AWQ only the file.
    pairs = Pairing(job.graph, job.result, rescaled_tensors(job.result) if job.channel_scales else {})
    pairs.add_float(owners)
    points = pairs.in_running_order()
    observed = {x.tensor: name for x in points if (name := base.placement.quantized.get(x.original))}
    fitted = job.samples[job.held_out :]
    # So that it takes about as many runs as one more pass over the data.
    feeds = fitted[: min(max(len(fitted) // RUNS, fewest_batches), _MOST_BATCHES)]
    job.progress("Measuring sensitivity", 0, len(feeds))
    shares = sensitivities(OwnErrors(job.graph, job.result, points), job.worst_parts, feeds, job.padding)
    job.progress("Measuring sensitivity", len(feeds), len(feeds))
    harm = Harm(job.worst_error)
    for (kind, tensor), share in shares.items():
        owner = owners.get(pairs.found[tensor].original, "")
        if name := observed.get(tensor) if kind == "tensor" else values.get(owner):
            harm.tensors[name] = harm.tensors.get(name, 0) + share
        elif kind == "layer" and owner:
            harm.layers[owner] = harm.layers.get(owner, 0) + share
    return harm


class Ranking:
    """Ever more promotions on top of `done`, the best value first, with the share of the harm `left` by each.

    One conv or fc stays in int8. Without it, a model would hold any limit and be no int8 model.
    """

    def __init__(self, harm: Harm, done: Promotion, costs: Costs, base: Job) -> None:
        self._moves, self.left = [done], [1.0]
        wide, in_float, tensors = set(done.wide), set(done.in_float), dict(harm.tensors)
        weighted = {layer.name for layer in base.placement.weighted} - in_float
        for move in _ranked(harm, done, costs):
            move = Promotion(move.wide - wide, move.in_float - in_float)
            if not move or (weighted and weighted <= move.in_float):
                continue
            removed = sum(harm.layers.get(name, 0) for name in sorted(move.in_float))
            wide |= move.wide
            in_float |= move.in_float
            weighted -= move.in_float
            inputs = (x for name in move.in_float if name in costs.layers for x in costs.layers[name].inputs)
            touched = {*move.wide, *(base.placement.quantized.get(x, "") for x in inputs)}
            for name in sorted(filter(tensors.__contains__, touched)):
                readers = [layer.name in in_float for layer in costs.readers[name] if layer.op]
                rest = harm.tensors[name] * (1 - sum(readers) / max(len(readers), 1))
                rest *= _LEFT_BY_16_BITS if name in wide and name not in done.wide else 1
                removed, tensors[name] = removed + tensors[name] - rest, rest
            self._moves.append(move)
            self.left.append(max(self.left[-1] - removed, 1e-9))

    @property
    def last(self) -> int:
        return len(self._moves) - 1

    def __getitem__(self, index: int) -> Promotion:
        moves = self._moves[: index + 1]
        return Promotion(
            frozenset().union(*(x.wide for x in moves)), frozenset().union(*(x.in_float for x in moves))
        )


def _ranked(harm: Harm, done: Promotion, costs: Costs) -> list[Promotion]:
    gains: defaultdict[Promotion, float] = defaultdict(float)
    for move, gain in _moves(harm, done, costs):
        gains[move] += gain
    return sorted(filter(None, gains), key=lambda move: -gains[move] / (costs.price(move) + 1e-9))


def _moves(harm: Harm, done: Promotion, costs: Costs) -> Iterator[tuple[Promotion, float]]:
    """A tensor gets 16 bits before its readers get float."""
    for name, share in harm.tensors.items():
        if name not in done.wide and costs.may_widen(name):
            yield Promotion(wide=frozenset([name])), share
            share *= _LEFT_BY_16_BITS
        readers = frozenset(layer.name for layer in costs.readers[name] if layer.op) - done.in_float
        yield Promotion(in_float=readers), share
        for reader in sorted(readers) if len(readers) > 1 else ():
            yield Promotion(in_float=frozenset([reader])), share / len(readers) / 2
    for name, share in harm.layers.items():
        yield Promotion(in_float=frozenset([name])), share
