"""The examples that need no network."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_quickstart(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / "quickstart.py"))
    assert float(re.search(r"accuracy: ([\d.]+)%", capsys.readouterr().out)[1]) >= 90


def test_skipping_by_the_matrix():
    command = [sys.executable, "-m", "pytest", "-rA", str(EXAMPLES / "test_skip_by_matrix.py")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert re.search(r"PASSED .*\[2-native\]", done.stdout)
    assert re.search(r"SKIPPED .*max_pool on onednn: \w", done.stdout)


def test_the_example_of_single_operators():
    names = {}
    exec(
        re.search(r"```python\n(.*?)```", (EXAMPLES.parent / "docs/operators.md").read_text(), re.S)[1], names
    )
    assert names["y"].data.strides[1] == 1
    assert names["small"].max() < 2
