"""The thread pool, as a process sees it."""

import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

from quantkit.backends import native
from quantkit.backends.cores import available_cores
from tests.backends.native.networks import assert_equal, detector, expected, image

PRELUDE = """
import os, time
from quantkit.backends import native
from tests.backends.native.networks import assert_equal, detector, image

def threads():
    return set(map(int, os.listdir("/proc/self/task")))

def mask_at_rest(worker):
    # A run does not wait for a worker that is on its way to another core.
    while "State:\\tS" not in open(f"/proc/self/task/{worker}/status").read():
        time.sleep(0.001)
    return os.sched_getaffinity(worker)

def run(count):
    return native.load().compile(segment, count)([image(1, 128, 128)])

segment, others = detector(), threads()
"""


@pytest.fixture
def process(python):
    """Runs source after the prelude, in a process that has no workers yet."""
    if sys.platform != "linux" or available_cores() < 2:
        pytest.skip("needs Linux and two cores")
    return lambda source: python(PRELUDE + textwrap.dedent(source), OPENBLAS_NUM_THREADS="1")


def test_workers_are_hired_on_demand_shared_and_limited_to_the_cores(process):
    counts = process("""
        for count in (1, 2, 2, 1000):
            run(count)
            print(len(threads() - others))
    """)
    assert list(map(int, counts.split())) == [0, 1, 1, available_cores() - 1]


def test_workers_keep_to_the_affinity_mask(process):
    process("""
        first, second, *_ = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {first})
        run(8)
        assert threads() == others
        os.sched_setaffinity(0, {first, second})
        run(8)
        (worker,) = threads() - others
        assert os.sched_getaffinity(worker) <= {first, second}
        assert mask_at_rest(worker) == {first, second}
    """)


def test_a_mask_set_while_a_worker_changes_cores_stands(process):
    process("""
        import subprocess

        first, second, *_ = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {first, second})
        program, x = native.load().compile(segment, 2), image(1, 128, 128)
        program([x])
        (worker,) = threads() - others

        os.sched_setaffinity(0, {second})  # Where the worker will have to wait.
        rival = subprocess.Popen("exec >&- 2>&-; while kill -0 $PPID; do :; done", shell=True)
        os.sched_setaffinity(0, {first})
        stood, end = [], time.monotonic() + 1
        while time.monotonic() < end:
            program([x])
            if os.sched_getaffinity(worker) == {second}:
                os.sched_setaffinity(worker, {first})
                stood.append(mask_at_rest(worker) == {first})
                os.sched_setaffinity(worker, {first, second})
        rival.kill()
        # No system call compares and sets a mask at once, so a rare one may be lost.
        assert stood.count(False) <= 1 + stood.count(True)
    """)


def test_idle_workers_sleep(process):
    process("""
        run(2)
        (worker,) = threads() - others

        def activity():
            lines = open(f"/proc/self/task/{worker}/status").readlines()
            return [line.split()[1] for line in lines if line.startswith("State") or "ctxt_switches" in line]

        for _ in range(100):
            before = activity()
            time.sleep(0.2)
            if before[0] == "S" and activity() == before:
                break
        else:
            raise AssertionError("the worker stays awake")
    """)


def test_a_child_forked_during_a_run_hires_its_own_workers(process):
    process("""
        import threading

        program, x = native.load().compile(segment, 2), image(1, 128, 128)
        wanted, done = program([x]), threading.Event()

        def keep_running():
            while not done.is_set():
                program([x])

        runner = threading.Thread(target=keep_running, daemon=True)
        runner.start()
        for _ in range(10):
            if not (child := os.fork()):
                status = 1
                try:
                    assert_equal(program([x]), wanted)
                    status = 0 if len(threads()) == 2 else 2
                finally:
                    os._exit(status)
            assert os.waitpid(child, 0)[1] == 0
        done.set()
        runner.join()
    """)


def test_python_may_exit_while_a_daemon_thread_is_in_a_run(process):
    process("""
        import threading

        program, x, running = native.load().compile(segment, 2), image(1, 128, 128), threading.Event()

        def keep_running():
            while program([x]):
                running.set()

        threading.Thread(target=keep_running, daemon=True).start()
        running.wait()
    """)


def test_concurrent_callers_get_their_own_results():
    segment = detector()
    program = native.load().compile(segment, 2)
    inputs = [[image(batch, side, side)] for batch, side in [(1, 64), (2, 32), (1, 96), (3, 16)]]
    wanted = [expected(segment, x) for x in inputs]
    with ThreadPoolExecutor(6) as pool:
        for index, result in enumerate(pool.map(program, inputs * 50)):
            assert_equal(result, wanted[index % len(inputs)])
