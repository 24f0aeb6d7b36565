import json
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

import quantkit as qk
from quantkit.cli import main
from quantkit.data import demo


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def quantkit(capfd):
    """Runs a command in this process, where a traceback fails the test, and checks its exit status."""

    def call(*arguments, status=0):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        outcome = Outcome(stop.value.code, *capfd.readouterr())
        assert outcome.status == status, outcome.err
        return outcome

    return call


@pytest.fixture(scope="session")
def images():
    return demo.load()


@pytest.fixture(scope="session")
def int8_model(tmp_path_factory, images):
    path = tmp_path_factory.mktemp("models") / "int8.onnx"
    qk.quantize(demo.MODEL, images.calibration[:64], effort="fast").save(path)
    return path


@pytest.fixture
def samples(tmp_path, images):
    np.save(tmp_path / "samples.npy", images.test[:40])
    return tmp_path / "samples.npy"


@pytest.fixture
def photos(tmp_path, images):
    """The same samples as pictures, in a folder per class."""
    for index, (image, label) in enumerate(zip(images.test[:40], images.labels, strict=False)):
        (folder := tmp_path / "photos" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.rint(image[0] * 255).astype(np.uint8)).save(folder / f"{index:02}.png")
    return tmp_path / "photos"
