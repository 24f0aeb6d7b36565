"""Whatever the graph, the file is valid and faithful, and every backend reads it as the standard does.

QUANTKIT_TEST_GRAPHS sets how many graphs there are.
"""

import os
from functools import cache

import numpy as np
import pytest

from tests.quantizer.networks import error, in_onnxruntime, in_quantkit, quantize
from tests.quantizer.random_graphs import random_network

SEEDS = range(int(os.environ.get("QUANTKIT_TEST_GRAPHS", "40")))
VARIANTS = (
    {},
    {"activations": "int8"},
    {"effort": "normal"},
    {"target": "onnxruntime"},
    {"per_channel": False},
    {"mode": "dynamic"},
    {"target": "cuda"},
)


@cache
def case(seed):
    model, x = random_network(seed)
    quantized = quantize(model, x, **VARIANTS[seed % len(VARIANTS)])
    return model, quantized, x, in_quantkit(quantized, x, "reference")


@pytest.mark.parametrize("seed", SEEDS)
def test_the_reference_agrees_with_onnxruntime_and_is_near_to_float(seed):
    model, quantized, x, reference = case(seed)
    assert all(node.reason for node in quantized.report.nodes if node.status != "int8")
    rounding = error(reference, in_onnxruntime(model, x))
    assert rounding < 0.15
    # ONNX Runtime computes in float between the roundings, so a value at a tie may go the other way.
    assert error(reference, in_onnxruntime(quantized, x)) < rounding / 2 + 1e-4


@pytest.mark.parametrize("seed", SEEDS)
def test_every_backend_gives_the_references_bytes(seed, backend):
    _, quantized, x, reference = case(seed)
    actual = in_quantkit(quantized, x, backend, "error" if backend == "native" else "ignore")
    for ours, expected in zip(actual, reference, strict=True):
        np.testing.assert_array_equal(ours, expected)
