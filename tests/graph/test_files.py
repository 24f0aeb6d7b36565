"""External data, and saving that loses nothing."""

import errno
import os

import numpy as np
import onnx
import pytest

import quantkit as qk
from quantkit.graph import float_engine, saving
from quantkit.graph.loading import load
from tests.qdq_builder import Builder, normal

X = normal(8, 64)


def two_layers():
    b = Builder()
    hidden = b.node("Relu", b.node("MatMul", b.input(["n", 64]), normal(64, 48)))
    model = b.model(b.node("MatMul", hidden, normal(48, 32, seed=1)))
    model.graph.output[0].CopyFrom(
        onnx.helper.make_tensor_value_info(model.graph.output[0].name, 1, ["n", 32])
    )
    return model


@pytest.fixture
def source(tmp_path):
    (tmp_path / "float").mkdir()
    onnx.save(
        two_layers(), path := tmp_path / "float/model.onnx", save_as_external_data=True, location="w.bin"
    )
    return path


@pytest.fixture
def int8(source):
    return qk.quantize(source, X, effort="fast")


@pytest.fixture
def tiny_proto_limit(monkeypatch):
    """Takes the paths of a model over 2 GB."""
    monkeypatch.setattr(saving, "MAX_EMBEDDED_BYTES", 1000)
    monkeypatch.setattr(float_engine, "_EMBEDDED_BYTES", 1000)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_data_is_found_beside_the_model_from_any_folder(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "w.bin").write_bytes(bytes(1 << 16))
    np.testing.assert_equal(qk.Session("float/model.onnx").run(X), qk.Session(two_layers()).run(X))


def test_external_weights_count_as_large(source):
    """Or shape inference and the float engine would try to put them into a proto."""
    small, large = saving.split_by_size(load(source).constants)
    assert (len(small), len(large)) == (0, 2)


def test_a_hubs_cache_of_links_to_blobs(source, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for index, name in enumerate(["model.onnx", "w.bin"]):
        (snapshot / name).symlink_to(source.with_name(name).rename(source.with_name(f"blob{index}")))
    np.testing.assert_equal(qk.Session(snapshot / "model.onnx").run(X), qk.Session(two_layers()).run(X))


def test_a_model_too_large_for_one_proto_loads_quantizes_and_saves(source, tmp_path, request):
    expected = qk.Session(qk.quantize(source, X)).run(X)
    request.getfixturevalue("tiny_proto_limit")
    model = qk.quantize(source, X)
    with pytest.raises(qk.ModelError, match="save it to a file"):
        model.to_onnx()
    model.save(path := tmp_path / "int8.onnx")
    assert len(list(tmp_path.glob("int8.onnx.*.data"))) == 1
    onnx.checker.check_model(path)
    for runnable in (model, path):
        np.testing.assert_equal(qk.Session(runnable, fallback="error").run(X), expected)


@pytest.mark.parametrize("victim", ["float/model.onnx", "float/w.bin", "link", "float/../float/w.bin"])
def test_saving_never_replaces_what_was_read(int8, source, tmp_path, victim):
    (tmp_path / "link").symlink_to(source)
    before = contents(tmp_path)
    with pytest.raises(qk.ModelError, match="name"):
        int8.save(tmp_path / victim)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "words"),
    [("float", "a folder"), ("no/such.onnx", "does not exist"), ("x" * 300, "too long"), ("a\0b", "null")],
    ids=["folder", "no folder", "long", "null"],
)
def test_a_path_that_cannot_be_written(source, tmp_path, name, words):
    with pytest.raises(qk.ModelError, match=words):
        saving.save(load(source), tmp_path / name)


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failure_at_any_point_leaves_the_folder_as_it_was(
    int8, tmp_path, monkeypatch, request, large, failure
):
    if large:
        request.getfixturevalue("tiny_proto_limit")
    (path := tmp_path / "int8.onnx").write_bytes(b"earlier")
    before = contents(tmp_path)
    for successes in range(1 + large):
        outcomes = [failure, *[None] * successes]

        def sync(descriptor, outcomes=outcomes):
            if outcome := outcomes.pop():
                raise outcome

        monkeypatch.setattr(os, "fsync", sync)
        with pytest.raises((qk.ModelError, KeyboardInterrupt), match=r"No space|^$"):
            int8.save(path)
        assert contents(tmp_path) == before


def test_a_write_that_the_system_cuts_short(source, tmp_path, python):
    (path := tmp_path / "int8.onnx").write_bytes(b"earlier")
    before = contents(tmp_path)
    script = """
        import resource, sys, numpy as np, quantkit as qk
        model = qk.quantize(sys.argv[1], np.ones((2, 64), np.float32), effort="fast")
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        try:
            model.save(sys.argv[2])
        except qk.ModelError as error:
            print(error)
    """
    assert "File too large. Any earlier file there is unchanged" in python(script, source, path)
    assert contents(tmp_path) == before


def test_saving_goes_through_a_link_and_keeps_permissions(int8, tmp_path):
    (target := tmp_path / "target.onnx").write_bytes(b"earlier")
    target.chmod(0o640)
    (link := tmp_path / "link.onnx").symlink_to(target)
    int8.save(link)
    assert link.is_symlink()
    assert (onnx.load(target), target.stat().st_mode & 0o777) == (int8.to_onnx(), 0o640)


@pytest.mark.skipif(
    not os.environ.get("QUANTKIT_TEST_LARGE"), reason="set QUANTKIT_TEST_LARGE=1; takes minutes"
)
def test_weights_that_really_are_over_two_gigabytes(tmp_path, monkeypatch):
    b, width, layers = Builder(), 2048, 132
    x, tensors = b.input(["n", width]), []
    (tmp_path / "float").mkdir()
    with (tmp_path / "float/w.bin").open("wb") as file:
        for index in range(layers):
            weights = b.rng.standard_normal((width, width), np.float32) / np.float32(20 * width**0.5)
            tensors.append(saving.external_tensor(f"w{index}", weights, "w.bin", file.tell()))
            file.write(weights.data)
            x = b.node("Add", x, b.node("MatMul", x, f"w{index}"))
        assert file.tell() > 1 << 31
    b.constants += tensors
    (tmp_path / "float/model.onnx").write_bytes(b.model(x).SerializeToString())
    monkeypatch.chdir(tmp_path)
    samples = normal(16, width)

    expected = qk.Session("float/model.onnx").run(samples)[x]
    qk.quantize("float/model.onnx", samples, effort="fast").save("int8.onnx")
    result = qk.Session("int8.onnx", fallback="error").run(samples)[x]
    assert (tmp_path / "int8.onnx").stat().st_size < 0.26 * (tmp_path / "float/w.bin").stat().st_size
    assert np.linalg.norm(result - expected) < 0.2 * np.linalg.norm(expected)
    qk.quantize("float/model.onnx", samples, effort="fast", exclude=["matmul[1-9]*"]).save(
        "mostly_float.onnx"
    )
    assert len(list(tmp_path.glob("mostly_float.onnx.*.data"))) == 1
    np.testing.assert_allclose(qk.Session("mostly_float.onnx").run(samples)[x], expected, atol=0.5)
