"""Loading the library, and living beside the rest of the process."""

import ctypes
import textwrap

import pytest

from tests.backends.onednn import network

RUN = """
import ctypes, os, signal, time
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


def test_a_missing_library_gives_the_install_line(child):
    hide = (
        "from importlib import import_module as m; m('quantkit.backends.onednn.library')._SONAME = 'absent'"
    )
    assert 'pip install ".[onednn]"' in child(hide + LOAD)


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


def test_no_thread_is_left_to_spin_if_another_library_loaded_libgomp_first(onednn, child):
    wait = """
        signal.alarm(30)
        while thread_count() > alone:
            time.sleep(0.01)
        print((program([x])[0] == first).all())
    """
    assert child("import ctypes; ctypes.CDLL('libgomp.so.1')" + RUN + textwrap.dedent(wait)) == "True"
