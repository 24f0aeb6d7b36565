"""Let the capability matrix skip what a backend cannot do, in your own test suite.

`pytest -rs examples/test_skip_by_matrix.py` lists each skip with its reason.
"""

import numpy as np
import pytest

import quantkit as qk


def require(op, backend, dtype, **facts):
    support = qk.capabilities().supports(op, backend, dtype, **facts)
    if not support:
        pytest.skip(f"{op} on {backend}: {support.reason}")
    if not support.available:
        pytest.skip(f"{op} on {backend}: supported, but not on this machine")


@pytest.mark.parametrize("backend", ["reference", "native", "onednn", "cuda"])
@pytest.mark.parametrize("dilation", [1, 2])
def test_max_pool_finds_the_brightest_pixel(backend, dilation):
    require("max_pool", backend, "uint8", dilated=dilation > 1)
    image = np.zeros((1, 1, 4, 4), np.float32)
    image[0, 0, 0, 0] = 1
    q = qk.ops.quantize(image, 1 / 255, 0, "uint8")

    pooled = qk.ops.max_pool(q, 2, dilation=dilation, backend=backend, fallback="error")

    assert pooled.to(device="cpu").data[0, 0, 0, 0] == 255
