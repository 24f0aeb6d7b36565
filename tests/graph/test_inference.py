import numpy as np
import pytest

from quantkit.graph.inference import infer_types
from quantkit.graph.loading import load
from tests.qdq_builder import Builder


@pytest.mark.parametrize("opset", [9, 11, 13, 17])
def test_a_computed_reshape_keeps_its_rank_and_invents_no_size(opset):
    b = Builder(opset=opset)
    x = b.input(["n", 4, 6])
    batch = b.node("Gather", b.node("Shape", x), np.array([0]))
    y = b.node("Relu", b.node("Reshape", x, b.node("Concat", batch, np.array([-1, 0, 2]), axis=0)))
    graph = load(b.model(y))
    infer_types(graph)
    assert graph.type_of(y).dtype == np.float32
    assert graph.type_of(y).rank == 4
    assert graph.type_of(y).fits((5, 2, 6, 2))
