"""Loading the library, and living beside the rest of the process."""

import ctypes
import textwrap

import pytest

from tests.backends.onednn import network

RUN = """
import ctypes, os, signal
from quantkit.backends import onednn
from tests.backends.onednn import network

def thread_count():
    return len(os.listdir("/proc/self/task"))

x = network.image((2, 3, 96, 96))
program = onednn.load().compile(network.segment(outputs=("flat",)), 2)
alone = thread_count()
(first,) = program([x])
"""

LOAD = """
import quantkit as qk
try:
    qk.capabilities().backend("onednn")
except qk.BackendUnavailableError as error:
    print(error)
"""

HIDE = "from importlib import import_module as m; m('quantkit.backends.onednn.library')._SONAME = 'absent'"

AUTO = """
import numpy as np, quantkit as qk
from tests.qdq_builder import Builder

graph, shape = Builder(), [1, 4, *[5] * {rank}]
pooled = graph.node("MaxPool", graph.round(graph.input(shape)), kernel_shape=[2] * {rank})
session = qk.Session(graph.model(graph.round(pooled)), fallback="ignore")
session.run(np.ones(shape, np.float32))
pools = {{step.backend for step in session.explain() if step.op in ("max_pool", "MaxPool")}}
print(pools, "libdnnl" in open("/proc/self/maps").read())
"""


def test_a_missing_library_gives_the_install_line(child):
    assert 'pip install ".[onednn]"' in child(HIDE + LOAD)


def test_an_instruction_set_without_fused_multiply_add_is_refused(onednn, child):
    assert "need AVX2" in child(LOAD, ONEDNN_MAX_CPU_ISA="SSE41")


def test_the_callers_thread_count_is_restored(onednn):
    gomp = ctypes.CDLL("libgomp.so.1")
    before = gomp.omp_get_max_threads()
    gomp.omp_set_num_threads(5)
    try:
        onednn.compile(network.segment(), 2)([network.image()])
        assert gomp.omp_get_max_threads() == 5
    finally:
        gomp.omp_set_num_threads(before)


def test_a_run_uses_the_threads_asked_for_and_leaves_the_environment_alone(onednn, child):
    source = RUN + "print(thread_count() - alone, 'GOMP_SPINCOUNT' in os.environ)"
    assert child(source, OMP_NUM_THREADS="7") == "1 False"


def test_a_child_forked_after_a_threaded_run_gets_the_same_bytes(onednn, child):
    fork = """
        if os.fork() == 0:
            signal.alarm(30)
            same = (program([x])[0] == first).all() and (program([x[:1]])[0] == first[:1]).all()
            os._exit(0 if same else 1)
        print(os.wait()[1], (program([x])[0] == first).all())
    """
    assert child(RUN + textwrap.dedent(fork)) == "0 True"


@pytest.mark.parametrize(("variables", "spins"), [({}, "4000"), ({"GOMP_SPINCOUNT": "77"}, "77")])
def test_idle_threads_spin_briefly_unless_the_user_chose(onednn, child, variables, spins):
    source = "import os; os.dup2(1, 2)" + LOAD
    assert f"GOMP_SPINCOUNT = '{spins}'" in child(source, OMP_DISPLAY_ENV="verbose", **variables)


def test_auto_loads_onednn_only_for_what_native_lacks(onednn, child):
    assert child(AUTO.format(rank=2)) == "{'native'} False"
    assert child(AUTO.format(rank=3)) == "{'onednn'} True"


def test_auto_works_without_the_library(child):
    assert child(HIDE + AUTO.format(rank=2)) == "{'native'} False"
    assert child(HIDE + AUTO.format(rank=3)) == "{'float'} False"
