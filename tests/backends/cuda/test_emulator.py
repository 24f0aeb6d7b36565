"""The emulator must catch what it claims to: each test here gives it a fault to find."""

from typing import NamedTuple

import numpy as np
import pytest

import quantkit as qk
from quantkit.backends.cuda.backend import CudaBackend
from quantkit.backends.cuda.compiler import sources
from quantkit.backends.cuda.device import Entry
from quantkit.backends.cuda.plan import constant
from quantkit.backends.cuda.structs import pack
from quantkit.backends.cuda.tensors import Tensor
from quantkit.backends.cuda.weighted import MMA
from quantkit.backends.samples.proof import fault
from quantkit.backends.samples.sampler import Sampler, window
from tests.backends.cuda.build import library
from tests.backends.cuda.emulated import EmulatedDevice
from tests.backends.cuda.test_kernels import conv_case

pytestmark = pytest.mark.usefixtures("emulator")


class Probe(NamedTuple):
    data: Tensor
    number: int


_PROBES = {
    "probes.cu": """
struct Probe { int* data; int number; };
extern "C" __global__ void write_at(Probe args) { args.data[args.number] = 1; }
extern "C" __global__ void skip_barrier(Probe) { if (threadIdx.x > 0) __syncthreads(); }
extern "C" __global__ void split_warp(Probe args) {
  if (threadIdx.x > 0) load_matrices(reinterpret_cast<Run<u32, 4>*>(args.data));
}
extern "C" __global__ void one_mma(Probe args) {
  int* mine = args.data + 10 * threadIdx.x;
  mma<true>({{u32(mine[0]), u32(mine[1]), u32(mine[2]), u32(mine[3])}}, mine[4], mine[5], mine + 6, mine + 8);
}
"""
}
PROBES = {
    name: Entry("probes.cu", name, Probe, 32)
    for name in ("write_at", "skip_barrier", "split_warp", "one_mma")
}


def probe(entry, data, number=0, blocks=1):
    device = EmulatedDevice(library(PROBES.values(), _PROBES))
    with device.working():
        tensor = constant(device, data)
        words, _ = pack(Probe(tensor, number))
        words[0] = tensor.buffer.constant.data.ptr
        device.launch(entry, blocks, words.view(f"V{words.nbytes}"))
        return device.download(tensor.buffer.constant)


@pytest.mark.parametrize(
    ("entry", "changes", "message"),
    [
        (PROBES["write_at"], {"number": 4}, "outside its output"),
        (PROBES["write_at"], {"number": -1}, "outside its output"),
        (PROBES["write_at"], {"blocks": 0}, "invalid configuration"),
        (PROBES["write_at"], {"blocks": 1 << 31}, "invalid configuration"),
        (PROBES["write_at"]._replace(threads=1056), {}, "invalid configuration"),
        (PROBES["skip_barrier"], {}, "diverged at a barrier"),
        (PROBES["split_warp"], {}, "warp diverged"),
    ],
)
def test_a_bad_launch_fails(entry, changes, message):
    with pytest.raises(RuntimeError, match=message):
        probe(entry, np.zeros(4, np.int32), **changes)
    assert probe(PROBES["write_at"], np.zeros(4, np.int32), 3).tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize(("number", "error"), [(1.0, TypeError), (1 << 31, OverflowError)])
def test_an_argument_is_never_converted_in_silence(number, error):
    with pytest.raises(error):
        probe(PROBES["write_at"], np.zeros(4, np.int32), number)


def test_a_struct_that_differs_from_the_kernels_does_not_build():
    changed = {"probes.cu": _PROBES["probes.cu"].replace("int number", "unsigned number")}
    with pytest.raises(RuntimeError, match=r"assertion failed: .*Probe::number"):
        library(PROBES.values(), changed)


def _places(lane_strides, value_shape, value_strides):
    """For each lane and each of its values, the index into a column-major matrix."""

    def offsets(shape, strides):
        return np.dot(strides, np.unravel_index(np.arange(np.prod(shape)), shape, order="F"))

    return offsets((4, 8), lane_strides)[:, None] + offsets(value_shape, value_strides)


def test_mma_has_the_layout_that_cutlass_states():
    # The emulator follows the PTX manual. These are the numbers of a second source: CuTe's traits for
    # SM80_16x8x32_S32S8S8S32_TN, in which B is stored as N x K.
    in_a = _places((64, 1), (4, 2, 2), (16, 8, 256))
    in_b = _places((32, 1), (4, 2), (8, 128))
    in_c = _places((32, 1), (2, 2), (16, 8))
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-128, 128, shape, np.int32) for shape in ((16, 32), (8, 32), (16, 8)))
    fragments = [m.ravel("F").astype(np.int8)[at].view(np.int32) for m, at in ((a, in_a), (b, in_b))]
    registers = probe(PROBES["one_mma"], np.hstack([*fragments, c.ravel("F")[in_c]]))
    np.testing.assert_array_equal(registers[:, 6:], (a @ b.T + c).ravel("F")[in_c])


@pytest.mark.parametrize(
    ("right", "wrong"),
    [("__syncthreads();", ""), ("await_copies<kStages - 2>", "await_copies<kStages - 1>")],
    ids=["no barrier", "short wait"],
)
def test_a_race_in_the_pipeline_changes_the_result(emulator, right, wrong):
    sample = Sampler("uint8")
    case = conv_case(sample, (1, 256, 1), 64, window((1,)))
    assert fault(emulator, "cuda.conv.mma", case) is None
    mutant = {"gemm_mma.cu": sources()["gemm_mma.cu"].replace(right, wrong)}
    broken = CudaBackend(EmulatedDevice(library([MMA["uint8", 64, 16]], mutant)))
    assert "values differ" in fault(broken, "cuda.conv.mma", case)


def test_a_kernel_that_is_missing_from_the_module_is_a_kernel_error():
    backend = CudaBackend(EmulatedDevice(library(PROBES.values(), _PROBES)))
    with pytest.raises(qk.KernelError, match="gemm_mma_uint8"):
        fault(backend, "cuda.conv.mma", conv_case(Sampler("uint8"), (1, 16, 1), 8, window((1,))))
