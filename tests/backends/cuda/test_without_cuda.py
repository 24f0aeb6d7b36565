"""What must work, in a fresh process, on a machine that has no CUDA."""

import quantkit as qk
from quantkit.backends.cuda.compiler import source_hash

_PRELUDE = """
import sys
import quantkit as qk
from quantkit.data import demo
"""
_PLAN_FOR_CUDA = """
images = demo.load().calibration[:4]
model = qk.quantize(demo.MODEL, images, target="cuda", effort="fast")
assert {step.backend for step in qk.explain(model, backend="cuda")} == {"cuda"}
assert qk.capabilities().supports("conv", "cuda", "uint8")
"""


def test_planning_needs_no_cupy_and_running_says_that_it_does(python):
    attempt = """
try:
    qk.Session(model, backend="cuda")
except qk.BackendUnavailableError as error:
    print(error)
"""
    assert "needs CuPy, which is not installed" in python(
        _PRELUDE + "sys.modules['cupy'] = None" + _PLAN_FOR_CUDA + attempt
    )


def test_importing_quantizing_and_running_on_the_cpu_never_touch_cuda(python):
    script = """
[getattr(qk, name) for name in qk.__all__]
images = demo.load().calibration[:4]
qk.Session(qk.quantize(demo.MODEL, images, target="cuda", effort="fast")).run(images)
print([name for name in sys.modules if name.startswith(("cupy", "cuda", "quantkit.backends.cuda"))])
"""
    assert python(_PRELUDE + script) == "[]"


def test_the_matrix_claims_a_gpu_only_for_the_sources_that_ran_on_one():
    summary = qk.capabilities().tables.backends["cuda"].summary
    assert "compiled and emulated, not run on a GPU" in summary or source_hash() in summary
