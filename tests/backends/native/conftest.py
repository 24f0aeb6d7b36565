import pytest

from tests.backends.native.recording import Replayer


@pytest.fixture
def replay_in(monkeypatch, missing):
    """From the call on, the native backend's compiled code is that of the given build."""
    replayers = []

    def start(build):
        if obstacle := build.obstacle():
            missing(build.name, obstacle)
        monkeypatch.delenv("QUANTKIT_MAX_ISA", raising=False)
        replayers.append(Replayer(build.command()))
        replayers[-1].stand_in(monkeypatch)
        return replayers[-1]

    yield start
    for replayer in replayers:
        replayer.close()
