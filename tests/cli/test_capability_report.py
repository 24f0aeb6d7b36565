import subprocess
import sys
from json import loads
from pathlib import Path

import pytest

import quantkit as qk

MATRIX = qk.capabilities()

FAULTY_PLUGIN = '''
import ctypes, time
import numpy as np

print("loading")
api_version = 1
matrix = """
summary: one kernel of each fault
default_gap: not written
kernels:
  - {id: faulty.crashes, op: dequantize, dtypes: [uint8]}
  - {id: faulty.hangs, op: dequantize, dtypes: [uint8]}
  - {id: faulty.raises, op: dequantize, dtypes: [uint8]}
  - {id: faulty.errs, op: dequantize, dtypes: [uint8]}
  - {id: faulty.absent, op: dequantize, dtypes: [uint8], requires: [abacus]}
  - {id: faulty.works, op: dequantize, dtypes: [uint8]}
"""
probe = lambda: []

def works(op):
    from quantkit.backends.reference.kernels import evaluate
    return lambda inputs, done: evaluate(op, *inputs)

kernels = {
    "faulty.crashes": lambda op: ctypes.string_at(0),
    "faulty.hangs": lambda op: time.sleep(1000),
    "faulty.raises": lambda op: 1 / 0,
    "faulty.errs": lambda op: lambda inputs, done: np.full(inputs[0].shape, 12345, np.float32),
    "faulty.absent": works,
    "faulty.works": works,
}
'''


@pytest.fixture
def with_plugins(tmp_path):
    """Runs the report in a process that has one faulty plug-in and one that cannot be imported."""
    (tmp_path / "faulty.py").write_text(FAULTY_PLUGIN)
    (package := tmp_path / "faulty-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: faulty\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[quantkit.backends]\nfaulty = faulty\nbroken = not_a_module\n")

    def report(*arguments):
        start = "from quantkit.cli import main, verify; verify.PATIENCE_SECONDS = 4; main()"
        command = [sys.executable, "-c", start, "capability-report", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return report


def test_the_table_in_the_docs_is_current(quantkit):
    page = Path(__file__).parents[2] / "docs/support.md"
    assert page.read_text("utf-8") == quantkit("capability-report", "--format=markdown").out, (
        "run `make docs`"
    )


def test_every_cell_says_what_the_matrix_says(quantkit):
    cells = quantkit("capability-report", "--format=json").json["cells"]
    per_backend = sum(len(MATRIX.tables.dtypes_of(op)) for op in MATRIX.tables.ops)
    assert len(cells) == len(MATRIX.backend_names()) * per_backend
    for cell in cells:
        support = MATRIX.supports(cell["op"], cell["backend"], cell["dtype"])
        assert set(cell) == {"backend", "op", "dtype", "status", "reason", "kernels", "conditions"}
        assert cell["status"] == (
            "supported" if support.available else "unavailable" if support else "unsupported"
        )
        assert bool(cell["reason"]) != support.available
        assert bool(cell["kernels"]) == bool(support)
        assert [limit["reason"] for limit in cell["conditions"]] == [c.reason for c in support.conditions]


def test_the_table_has_summaries_and_reasons(quantkit):
    text = quantkit("capability-report", "--op=compare").out
    assert all(row.summary in text for row in MATRIX.tables.backends.values())
    assert MATRIX.supports("compare", "onednn", "uint8").reason in text


def test_verify_passes_sound_kernels(quantkit):
    text = quantkit("capability-report", "--verify", "--backend=native", "--op=add").out
    assert "passed, 0 failed" in text
    assert " 0 passed" not in text


def test_verify_survives_every_kind_of_fault(with_plugins):
    done = with_plugins("--verify", "--backend=faulty", "--format=json")
    assert done.returncode == 1
    found = {v["kernel"]: f"{v['status']}: {v['detail']}" for v in loads(done.stdout)["verified"]}
    assert found["faulty.crashes"].startswith("failed: crashed")
    assert found["faulty.hangs"].startswith("failed: hung")
    assert "division by zero" in found["faulty.raises"]
    assert "values differ" in found["faulty.errs"]
    assert found["faulty.absent"].startswith("skipped")
    assert found["faulty.works"].startswith("passed")


def test_a_plugin_that_does_not_load_breaks_nothing_else(with_plugins):
    cells = loads(with_plugins("--op=dequantize", "--format=json").stdout)["cells"]
    by_backend = {cell["backend"]: cell for cell in cells if cell["dtype"] == "uint8"}
    assert by_backend["broken"]["status"] == "unavailable"
    assert "not_a_module" in by_backend["broken"]["reason"]
    assert by_backend["faulty"]["status"] == by_backend["native"]["status"] == "supported"
    assert "one kernel of each fault" in with_plugins().stdout
    assert "faulty" not in with_plugins("--format=markdown").stdout
