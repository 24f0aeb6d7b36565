"""Files that earlier releases wrote. Add a folder for each format version, and never change one."""

from pathlib import Path

import numpy as np
import pytest

import quantkit as qk
from quantkit.graph.loading import load
from quantkit.graph.metadata import VERSION, read_metadata

SAVED = Path(__file__).parent / "saved"


def test_the_current_format_has_saved_files():
    assert any((SAVED / f"v{VERSION}").glob("*.onnx"))


@pytest.mark.parametrize(
    "path", sorted(SAVED.glob("*/*.onnx")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_a_saved_model_opens_whole_and_answers_as_it_did(path):
    assert read_metadata(load(path))["options"]["target"] == "native"
    tensors = dict(np.load(path.with_suffix(".npz")))
    for name, actual in qk.Session(path, fallback="error").run(tensors).items():
        np.testing.assert_array_equal(actual, tensors[name], strict=True)
