"""The check of each kernel on its first use, and Turing's code, which the emulator builds apart."""

import pytest

import quantkit as qk
from quantkit.backends.cuda import self_test
from quantkit.backends.cuda.compiler import sources
from quantkit.backends.cuda.plan import Plan
from quantkit.backends.cuda.registry import KERNELS
from quantkit.backends.cuda.self_test import SelfTestingBackend, faults
from quantkit.backends.encoding import BYTES
from quantkit.backends.interface import Call, Segment
from quantkit.backends.samples import cases
from tests.backends.cuda.emulated import EmulatedDevice

pytestmark = pytest.mark.usefixtures("emulator")

ROWS = {row.id: row for row in qk.capabilities().tables.kernels}
SEGMENT = Segment(
    (Call(cases("max_pool", "uint8")[0].op, "cuda.max_pool", ("x",), "y", "pool"),), ("x",), ("y",)
)


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def launches_to_compile(**changes):
    device = EmulatedDevice()
    vars(device).update(changes)
    SelfTestingBackend(device).compile(SEGMENT, 1)
    return len(device.launched)


def test_a_kind_of_card_is_tested_once(monkeypatch):
    assert launches_to_compile() > 0
    assert launches_to_compile() == 0
    assert launches_to_compile(name="another card") > 0
    assert launches_to_compile(toolchain="another driver") > 0
    monkeypatch.setattr(self_test, "source_hash", lambda: "other sources")
    assert launches_to_compile() > 0


def test_a_kernel_that_differs_is_refused_until_its_result_is_deleted(tmp_path):
    wrong = {"pooling.cuh": sources()["pooling.cuh"].replace("a > b ? a : b", "a < b ? a : b")}
    for device in (EmulatedDevice(texts=wrong), EmulatedDevice()):
        with pytest.raises(
            qk.KernelError, match=r"cuda\.max_pool failed its self-test.*values differ"
        ) as caught:
            SelfTestingBackend(device).compile(SEGMENT, 1)
        assert (caught.value.node, caught.value.backend) == ("pool", "cuda")
    (stored,) = tmp_path.rglob("self-test-*")
    assert str(stored) in caught.value.message
    stored.unlink()
    assert launches_to_compile() > 0


def test_a_failure_of_the_card_is_no_verdict_on_the_kernel():
    with pytest.raises(qk.KernelError, match="too little free memory"):
        launches_to_compile(largest_allocation=0)
    assert launches_to_compile() > 0


def sampled_launches(kernel, monkeypatch, dtypes):
    """What the self-test launches on a large card. Nothing is run, so the verdicts mean nothing."""
    device, launches, bind = EmulatedDevice(), [], Plan.bind
    device.multiprocessors = 132
    monkeypatch.setattr(device, "_execute", lambda *arguments: None)
    monkeypatch.setattr(Plan, "bind", lambda plan, bases: launches.extend(plan.launches) or bind(plan, bases))
    for dtype in dtypes:
        list(faults(device, kernel, dtype))
    return [launch for _, launch in launches if launch.entry in KERNELS[kernel].entries]


@pytest.mark.parametrize("kernel", [name for name, code in KERNELS.items() if len(code.entries) > 1])
def test_the_samples_reach_every_variant_on_a_large_card(kernel, monkeypatch):
    launches = sampled_launches(kernel, monkeypatch, set(ROWS[kernel].dtypes) - {"int16"})
    assert {launch.entry for launch in launches} == set(KERNELS[kernel].entries)


def test_the_samples_reach_every_path_through_a_gemm(monkeypatch):
    launches = [
        (launch.entry.name, launch.arguments)
        for launch in sampled_launches("cuda.conv.mma", monkeypatch, BYTES)
    ]
    aligned = [(name, given) for name, given in launches if given.epilogue.aligned]
    tasks = {(name, given.epilogue.task) for name, given in aligned if "pointwise" in name}
    assert len(tasks) == 2 * 3 * 5  # Types, tiles, tasks.
    assert len({given.epilogue.task for _, given in launches if not given.epilogue.aligned}) == 5

    staged = [(name, given.split) for name, given in aligned if given.epilogue.residual]
    assert {name for name, _ in staged} == {
        e.name for e in KERNELS["cuda.conv.mma"].entries if "gemm" in e.name
    }
    assert any(split.parts.value > 1 for _, split in staged)
    for tile in ("128x128", "128x64", "64x64"):
        assert {split.steps for name, split in staged if tile in name} >= {1, 3, 4}


@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [("cuda.fc.mma", "uint8"), ("cuda.attention.mma", "int8"), ("cuda.block_fc.mma", "float32")],
)
def test_turings_code_gives_the_references_bytes(kernel, dtype):
    assert not any(faults(EmulatedDevice(architecture=75), kernel, dtype))
