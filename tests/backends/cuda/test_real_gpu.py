"""What only a real card can show. benchmarks/gpu_check.py runs these; elsewhere they skip."""

from itertools import product

import numpy as np
import pytest

import quantkit as qk
from quantkit.backends.cuda.self_test import faults
from tests.qdq_builder import Builder, normal

SHAPE = (8, 16, 32, 32)


@pytest.fixture
def gpu(missing):
    try:
        return qk.capabilities().backend("cuda")
    except qk.BackendUnavailableError as error:
        missing("gpu", error.message)


@pytest.fixture
def model():
    graph = Builder()
    return graph.model(graph.conv(graph.round(graph.input(list(SHAPE))), 16, 16))


@pytest.mark.parametrize("submit", [False, True])
def test_a_torch_tensor_that_is_still_being_written_on_a_side_stream(gpu, model, submit):
    torch = pytest.importorskip("torch")
    session, x = qk.Session(model, backend="cuda"), normal(*SHAPE)
    (expected,) = session.run(x).values()
    source, tensor = torch.from_numpy(x).cuda(), torch.zeros(SHAPE, device="cuda")
    ballast = torch.ones(4096, 4096, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(20):
            ballast = ballast @ ballast
        tensor.copy_(source)
        (actual,) = (session.submit(tensor).result() if submit else session.run(tensor)).values()
        np.testing.assert_array_equal(torch.from_dlpack(actual).cpu().numpy(), expected)


def test_running_out_of_real_memory(gpu, model):
    import cupy

    session, x, pool = qk.Session(model, backend="cuda"), normal(*SHAPE), cupy.cuda.MemoryPool()
    pool.set_limit(size=1024)
    with (
        cupy.cuda.using_allocator(pool.malloc),
        pytest.raises(qk.KernelError, match="too little free memory"),
    ):
        session.run(x)
    assert session.run(x)


EIGHT_BIT = ["cuda.conv.mma", "cuda.conv.dp4a", "cuda.matmul.mma", "cuda.attention.mma"]


@pytest.mark.parametrize(
    ("kernel", "dtype"), [*product(EIGHT_BIT, ["uint8", "int8"]), ("cuda.block_fc.mma", "float32")]
)
def test_turings_code_runs_on_this_card(gpu, kernel, dtype):
    if gpu.device.architecture < 75:
        pytest.skip("the card is older than Turing")
    assert not any(faults(type(gpu.device)(architecture=75), kernel, dtype))
