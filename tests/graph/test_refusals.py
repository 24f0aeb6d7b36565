"""Bad files get a typed error that names the cause, in little memory."""

import io
import json
import struct
import sys
import zipfile
import zlib

import numpy as np
import pytest

import quantkit as qk
from quantkit.graph.loading import load
from tests.graph import bad_models
from tests.qdq_builder import Builder, normal

UNDER_A_CAP = """
    import contextlib, io, json, resource, sys
    from pathlib import Path
    import quantkit as qk
    from quantkit.cli import main

    def outcome(arguments):
        with contextlib.redirect_stderr(io.StringIO()) as said, contextlib.redirect_stdout(io.StringIO()):
            try:
                main(arguments)
            except SystemExit as stop:
                return stop.code, said.getvalue()

    warm_up, *commands = json.loads(sys.argv[1])
    assert outcome(warm_up)[0] == 0
    cap = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + (512 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    print(json.dumps([outcome(command) for command in commands]))
"""


@pytest.fixture
def refuses_under_a_cap(python, tmp_path):
    """Runs `quantkit quantize` on each (model, data), with 512 MB to spare. None stands for a sound file."""
    if sys.platform != "linux":
        pytest.skip("only Linux enforces a cap on memory")
    model, data, output = tmp_path / "sound.onnx", tmp_path / "sound.npy", tmp_path / "out.onnx"
    model.write_bytes(bad_models.sound().SerializeToString())
    np.save(data, normal(4, 2, 4, 4))

    def check(cases):
        pairs = [(None, None), *cases]
        commands = [["quantize", str(m or model), f"--data={d or data}", f"-o{output}"] for m, d in pairs]
        commands[0][-1] += ".earlier"
        outcomes = json.loads(python(UNDER_A_CAP, json.dumps(commands), MALLOC_ARENA_MAX="1"))
        for (files, words), (status, said) in zip(cases.items(), outcomes, strict=True):
            assert status == 1, files
            assert words in said, files
            assert "Out of memory" not in said, files
        assert not output.exists()

    return check


def test_bad_models(refuses_under_a_cap, tmp_path):
    makers = bad_models.MAKERS.items()
    refuses_under_a_cap({(bad_models.write(n, tmp_path / n / "in"), None): m.__doc__ for n, m in makers})


def npy_header(shape):
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return stream.getvalue()


def png_header(side):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT" + zlib.compress(bytes(99))) + chunk(b"IEND")


def test_bad_data(refuses_under_a_cap, tmp_path):
    np.save(tmp_path / "pickled.npy", np.array([{}]), allow_pickle=True)
    (tmp_path / "boastful.npy").write_bytes(npy_header((1 << 35, 2, 4, 4)))
    with zipfile.ZipFile(tmp_path / "boastful.npz", "w") as archive:
        archive.writestr("x.npy", npy_header((1 << 35, 2, 4, 4)))
    (tmp_path / "vast.png").write_bytes(png_header(13_000))
    b, pictures = Builder(), tmp_path / "pictures.onnx"
    pictures.write_bytes(
        b.model(b.node("Conv", b.input([1, 3, 4, 4]), normal(2, 3, 1, 1))).SerializeToString()
    )
    refuses_under_a_cap(
        {
            (None, tmp_path / "pickled.npy"): "pickled",
            (None, tmp_path / "boastful.npy"): "truncated",
            (None, tmp_path / "boastful.npz"): "truncated",
            (pictures, tmp_path / "vast.png"): "160,000,000 pixels",
        }
    )


@pytest.mark.parametrize("door", [qk.Session, qk.explain, lambda model: qk.quantize(model, normal(1))])
def test_every_door_raises_a_model_error(door, tmp_path):
    for model in (bad_models.cycle(tmp_path), bad_models.write("truncated", tmp_path / "in"), 7, "a\0b"):
        with pytest.raises(qk.ModelError):
            door(model)


def test_nesting_up_to_the_limit_runs():
    x = normal(1, 2, 4, 4)
    np.testing.assert_array_equal(qk.Session(bad_models.nested(24)).run(x)["y"], -x)


def test_a_proto_has_no_folder_to_take_data_from(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(qk.ModelError, match="pass its path"):
        load(bad_models.external(tmp_path))


@pytest.mark.parametrize("seed", range(4))
def test_a_damaged_file_runs_or_gets_a_typed_error(seed, tmp_path):
    b, rng, path = Builder(), np.random.default_rng(seed), tmp_path / "damaged.onnx"
    x = b.round(b.conv(b.round(b.input(["n", 1, 4, 4])), 1, 2, (1, 1)))
    x = b.node("Flatten", b.round(b.node("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])))
    content = np.frombuffer(b.model(b.node("Softmax", x, axis=1)).SerializeToString(), np.uint8)
    outcomes = set()
    for _ in range(150):
        damaged = content.copy()
        damaged[rng.integers(len(content))] = rng.choice([0, 1, 2, 7, 127, 255, rng.integers(256)])
        path.write_bytes(damaged.tobytes())
        try:
            qk.Session(path, fallback="ignore", threads=1).run(normal(1, 1, 4, 4))
            outcomes.add("ran")
        except qk.QuantkitError:
            outcomes.add("refused")
    assert outcomes == {"ran", "refused"}
