"""Work grows in step with the number of nodes. It is counted in calls, which no other load changes."""

import cProfile

import pytest

import quantkit as qk
from tests.qdq_builder import Builder, normal


def chain(blocks):
    """Residual blocks of five unnamed nodes with shared weights, one of which stays in float."""
    b = Builder()
    x, weights = b.input(["n", 4, 2, 2]), b.constant(normal(4, 4, 1, 1) / 4)
    for _ in range(blocks):
        y = b.node("Conv", b.node("Relu", b.node("Conv", x, weights)), weights)
        x = b.node("LpNormalization", b.node("Add", x, y), axis=1)
    for node in b.nodes:
        node.name = ""
    return b.model(x)


def calls(blocks, effort):
    model, x = chain(blocks), normal(2, 4, 2, 2)
    with cProfile.Profile() as profile:
        qk.Session(qk.quantize(model, x, effort=effort), threads=1).run(x)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("effort", ["fast", "normal"])
def test_ten_times_the_nodes_take_about_ten_times_the_calls(effort):
    calls(1, effort)  # Imports.
    assert calls(60, effort) < 12 * calls(6, effort)
