import os
import subprocess
import sys
import textwrap

import pytest


@pytest.fixture
def onednn(load_backend):
    return load_backend("onednn")


@pytest.fixture
def child(pytestconfig):
    """Runs Python source in a process of its own, with OpenMP at its defaults, and returns what it prints."""

    def run(source, **variables):
        inherited = {name: value for name, value in os.environ.items() if "OMP_" not in name}
        done = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(source)],
            cwd=pytestconfig.rootpath,
            env=inherited | variables,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run
