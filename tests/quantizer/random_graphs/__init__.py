"""Seeded random models: any opset, free axes, forks, odd sizes, float ops and several outputs.

A step is a function of a `Builder` and a tensor, which adds a few nodes and returns their result.
"""

from contextlib import suppress
from functools import cache

import numpy as np
import onnx

from tests.qdq_builder import runs_opset
from tests.quantizer.networks import error
from tests.quantizer.random_graphs import elementwise, layers, movement
from tests.quantizer.random_graphs.builder import PAST_A_TILE, Builder, Tensor, Unfit, require

STEPS = (*layers.STEPS, *elementwise.STEPS, *movement.STEPS)
MOST_NOISE = 0.04


@cache
def opsets():
    return range(7, next(filter(runs_opset, range(onnx.defs.onnx_opset_version(), 0, -1))) + 1)


def random_network(seed):
    """A model, and two batches for it that differ in size along each free axis."""
    return with_results(seed)[:2]


def with_results(seed):
    """Also each batch's outputs, found node by node: ONNX Runtime refuses a few of the models as a whole."""
    b = Builder(seed, opsets())
    inputs = _inputs(b)
    first = _grow(b, layers.LINEAR) or _grow(b, STEPS)
    for _ in range(b.pick(2, 5, 8)):
        _grow(b, STEPS)
    _grow(b, b.pick(layers.LINEAR, STEPS))
    made = b.activations[b.activations.index(first) :]
    outputs = dict.fromkeys([made[-1], b.pick(made[-1], made[-1], made[-2], b.pick(made))])
    model = b.model(b.nodes, list(inputs.values()), [_output(b, y) for y in outputs])
    feeds = [{x.name: x.batches[at] for x in inputs} for at in range(2)]
    return model, feeds, [[y.batches[at] for y in outputs] for at in range(2)]


def _inputs(b):
    """Each input's tensor, and its declaration. One axis at most is long, which keeps a seed quick."""
    rank = b.pick(2, 3, 3, 4, 4, 4, 4, 5)
    shape = [b.pick(1, 3, 4, 8), *b.each(rank - 2, 4, 5, 7, 8)] if rank > 2 else [b.width()]
    if b.chance(0.4) and rank < 5:
        shape[b.pick(range(rank - 1))] = b.pick(PAST_A_TILE[: 3 if rank == 4 else None])
    shape = [16 if rank == 2 else 3, *shape]
    free = {0: "n"} if b.chance(0.8) else {}
    if rank > 2 and b.chance(0.4):
        free[b.pick(1, 2) if rank == 3 else 2] = "length"
    other = [size + {"n": -2, "length": 6}.get(free.get(axis), 0) for axis, size in enumerate(shape)]
    inputs = {}
    for name in b.pick(["x"], ["x"], ["x", "z"]):
        size, offset = b.pick(1, 1, 0.2, 3), b.pick(0, 0, 1)
        batches = [(b.rng.normal(offset, size=sizes) * size).astype("f") for sizes in (shape, other)]
        (x := Tensor(name, batches, batches[0])).add_noise()
        inputs[x] = x.declared([free.get(axis, size) for axis, size in enumerate(shape)])
        b.activations.append(x)
    return inputs


def _output(b, y):
    return y.declared(y.shape if b.chance() else [None] * y.rank)


def _grow(b, steps):
    """Adds the first step that fits a recent tensor, and whose result varies and bears rounding."""
    for _ in range(50):
        counts = len(b.nodes), len(b.activations)
        with suppress(Unfit):
            y = b.pick(steps)(b, b.pick(b.activations[-1:] * 4 + b.activations[-2:]))
            require(np.isfinite(y.values).all() and y.values.std() > 0.1 * y.rms and 0.01 < y.rms < 100)
            y.add_noise()
            require(error([y.noisy], y.batches[:1]) < MOST_NOISE)
            b.activations.append(y)
            return y
        del b.nodes[counts[0] :], b.activations[counts[1] :]
    return None
