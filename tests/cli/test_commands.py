import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

import quantkit as qk
from quantkit.data import demo
from quantkit.graph.loading import load
from quantkit.graph.metadata import read_metadata
from tests.qdq_builder import Builder, normal


def test_the_demo_keeps_its_accuracy_on_every_backend(quantkit):
    rows = [line.split() for line in quantkit("demo").out.splitlines() if line.startswith(("float", "int8"))]
    accuracy = {row[1]: float(next(cell for cell in row if "%" in cell)[:-1]) for row in rows}
    assert accuracy["ONNX"] >= 90
    assert accuracy["native"] == accuracy["reference"] >= accuracy["ONNX"] - 1


def test_the_demo_files_stay_small():
    assert sum(file.stat().st_size for file in demo.MODEL.parent.glob("*.*")) < 2e6


def test_quantize_prints_its_preprocessing_and_later_commands_reuse_it(quantkit, photos, tmp_path):
    (photos / "notes.txt").touch()
    output = tmp_path / "out.onnx"
    made = quantkit("quantize", demo.MODEL, "--data", photos, "-o", output, "--mean=0.1", "--effort=fast")
    used = "40 pictures: crop to 28x28, grey, NCHW, pixels / 255, mean 0.1, std 1"
    assert used in made.err
    assert "Size" in made.out
    onnx.checker.check_model(output)
    assert used in quantkit("run", output, "--data", photos).err
    assert "mean 0.1, std 2" in quantkit("run", output, "--data", photos, "--std", 2).err


def test_quantize_passes_its_options_on(quantkit, samples, tmp_path):
    options = ["--effort=fast", "--exclude=Gemm", "--activations=int8", "--max-error=none", "--format=json"]
    report = quantkit("quantize", demo.MODEL, "--data", samples, "-o", tmp_path / "out.onnx", *options).json
    assert [node["status"] for node in report["nodes"] if node["op_type"] == "Gemm"] == ["float"]
    assert {step.dtype for step in qk.explain(tmp_path / "out.onnx") if step.op == "conv"} == {"int8"}
    assert read_metadata(load(tmp_path / "out.onnx"))["options"]["max_error"] is None


def test_max_error_may_be_a_percentage(quantkit, samples, tmp_path):
    options = ["--mode=dynamic", "--max-error=5%"]
    quantkit("quantize", demo.MODEL, "--data", samples, "-o", tmp_path / "out.onnx", *options)
    assert read_metadata(load(tmp_path / "out.onnx"))["options"]["max_error"] == 0.05


@pytest.mark.parametrize("victim", ["model.onnx", "weights.bin", "samples.npy", "link"])
def test_an_output_never_replaces_an_input(quantkit, samples, tmp_path, victim):
    model = tmp_path / "model.onnx"
    onnx.save(onnx.load(demo.MODEL), model, save_as_external_data=True, location="weights.bin")
    (tmp_path / "link").symlink_to(model)
    before = (tmp_path / victim).read_bytes()
    for command in (["quantize", model, "-o"], ["run", model, "-o"], ["compare", model, model, "--html"]):
        assert "is the input" in quantkit(*command, tmp_path / victim, "--data", samples, status=1).err
    assert (tmp_path / victim).read_bytes() == before


def test_a_failure_leaves_the_earlier_output(quantkit, tmp_path):
    np.save(tmp_path / "nan.npy", np.full((2, 1, 28, 28), np.nan))
    (tmp_path / "out").write_text("earlier")
    for command in ("quantize", "run"):
        failed = quantkit(
            command, demo.MODEL, "--data", tmp_path / "nan.npy", "-o", tmp_path / "out", status=1
        )
        assert "NaN" in failed.err
    assert (tmp_path / "out").read_text() == "earlier"


def test_run_saves_what_a_session_returns(quantkit, int8_model, samples, tmp_path):
    expected = qk.Session(int8_model).run(np.load(samples))["logits"]
    for name in ("out.npz", "out.npy"):
        quantkit("run", int8_model, "--data", samples, "-o", tmp_path / name)
    with np.load(tmp_path / "out.npz") as saved:
        np.testing.assert_array_equal(saved["logits"], expected)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), expected)


def test_run_prints_the_best_classes_of_a_picture(quantkit, int8_model, photos):
    line = quantkit("run", int8_model, "--data", photos / "9/00.png").out.splitlines()[2]
    assert line.split()[:2] == [str(photos / "9/00.png"), "9:"]


def test_explain(quantkit, int8_model):
    steps = quantkit("explain", int8_model, "--backend=native", "--strict", "--format=json").json["steps"]
    assert set(steps[0]) == {"nodes", "op", "backend", "kernel", "dtype", "fallback", "reason"}
    assert [step["kernel"] for step in steps] == [step.kernel for step in qk.explain(int8_model, "native")]


@pytest.fixture
def falls_back(tmp_path):
    """A model with 4-bit activations, which no backend takes."""
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        g (float[1, 2, 4, 4] x) => (float[1, 2, 4, 4] y) <float s = {0.01}, int4 z = {0}> {
            q = QuantizeLinear(x, s, z)
            y = DequantizeLinear(q, s, z)
        }""")
    onnx.save(model, tmp_path / "wide.onnx")
    np.save(tmp_path / "x.npy", np.ones((1, 2, 4, 4)))
    return tmp_path / "wide.onnx"


@pytest.mark.filterwarnings("default::quantkit.errors.FallbackWarning")
def test_a_fallback_is_shown_and_can_be_forbidden(quantkit, falls_back, tmp_path):
    assert "int4" in quantkit("explain", falls_back).out
    assert "--strict" in quantkit("explain", falls_back, "--strict", status=1).err
    assert "warning: " in quantkit("run", falls_back, "--data", tmp_path / "x.npy").err
    assert (
        "int4" in quantkit("run", falls_back, "--data", tmp_path / "x.npy", "--fallback=error", status=1).err
    )


def test_bench_times_each_backend_against_float(quantkit, int8_model):
    backends = ["--backend=native", "--backend=reference"]
    report = quantkit("bench", int8_model, *backends, "--seconds=0", "--profile", "--format=json").json
    assert report["inputs"] == {"images": [1, 1, 28, 28]}
    assert [result["backend"] for result in report["results"]] == ["float", "native", "reference"]
    for result in report["results"]:
        assert (result["cause"] is not None) == (result["speedup"] < 1)
    first_conv = next(step for step in report["results"][1]["steps"] if step["op"] == "conv")
    assert first_conv["operations"] == 2 * 28 * 28 * 32 * 9


def test_bench_as_text(quantkit, int8_model, samples):
    text = quantkit(
        "bench", int8_model, "--float", demo.MODEL, "--data", samples, "--seconds=0", "--profile"
    ).out
    assert "[40, 1, 28, 28]" in text
    assert "GOPS" in text
    assert "no int8 steps" in quantkit("bench", demo.MODEL, "--shape=2x1x28x28", "--seconds=0").out


def test_compare_gives_one_result_for_every_form_of_labels(
    quantkit, int8_model, images, photos, samples, tmp_path
):
    rows = [f"{index:02}.PNG;{label}" for index, label in enumerate(images.labels[:40])]
    (tmp_path / "labels.csv").write_text("\r\n".join(["Test set", "File;Label", *rows]), "utf-8-sig")
    np.save(tmp_path / "labels.npy", images.labels[:40])
    right = qk.Session(int8_model).run(images.test[:40])["logits"].argmax(1) == images.labels[:40]
    for data, labels in [(photos, photos), (photos, "labels.csv"), (samples, "labels.npy")]:
        options = ["--data", data, "--labels", tmp_path / labels, "--format=json"]
        assert quantkit("compare", demo.MODEL, int8_model, *options).json["int8_top1"] == right.mean()


def test_names_from_the_model_stay_plain_text(quantkit, samples, tmp_path):
    model, int8, page = (tmp_path / name for name in ("model.onnx", "int8.onnx", "page.html"))
    proto = onnx.load(demo.MODEL)
    for index, node in enumerate(proto.graph.node):
        node.name = f"[/bold]\x1b[2J\u202e<script>{index}"
    onnx.save(proto, model)
    for command in (
        ["quantize", model, "--data", samples, "-o", int8, "--effort=fast", "--exclude=Gemm"],
        ["explain", int8],
        ["bench", int8, "--profile", "--seconds=0"],
        ["compare", model, int8, "--data", samples, "--html", page],
    ):
        _, out, err = quantkit(*command)
        assert r"[/bold]\x1b[2J\u202e<script>" in out
        assert not {"\x1b", "\u202e"} & set(out + err)
    assert r"\u202e&lt;script&gt;" in page.read_text("utf-8")
    assert "<script" not in page.read_text("utf-8")


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("quantise", 2, "No such command"),
        ("quantize MODEL -o out", 2, "--data"),
        ("quantize MODEL -o out --data samples.npy --effort most", 2, "'fast', 'normal'"),
        ("quantize MODEL -o out --data samples.npy --preset imagenet", 2, "Arrays are used as they are"),
        ("quantize MODEL -o out --data samples.npy --min-agreement 99", 2, "up to 1"),
        ("quantize MODEL -o out --data samples.npy --max-error tiny", 2, "such as 0.1, or none"),
        ("quantize MODEL -o out --data samples.npy --budget-data samples.npy", 2, "--min-agreement"),
        ("quantize MODEL -o out --data photos --size big", 2, "like 224"),
        ("quantize MODEL -o out --data photos --size 32", 1, "the model takes 28x28"),
        ("quantize MODEL -o absent/out --data photos", 1, "folder does not exist"),
        ("quantize MODEL -o photos --data photos", 1, "is a folder"),
        ("quantize MODEL -o out --data absent", 1, "does not exist"),
        ("quantize samples.npy -o out --data photos", 1, "is a NumPy array, not an ONNX model"),
        ("explain absent.onnx", 1, "absent.onnx"),
        ("run MODEL --data photos --backend tpu", 1, "native"),
        ("run MODEL --data photos --threads 0", 2, "--threads"),
        ("bench MODEL --shape 1x3x28x28", 1, "the model takes"),
        ("bench MODEL --shape x=1", 2, "'images'"),
        ("bench MODEL --shape 99999x99999x28x28", 2, "values"),
        ("bench MODEL --size 28", 2, "--shape"),
        ("compare MODEL MODEL --data photos --labels absent.csv", 1, "absent.csv"),
        ("capability-report --op fft", 2, "'conv'"),
    ],
)
def test_a_mistake_gets_a_message(quantkit, samples, photos, monkeypatch, command, status, message):
    monkeypatch.chdir(samples.parent)
    shutil.copy(demo.MODEL, "MODEL")
    outcome = quantkit(*command.split(), status=status)
    assert message in outcome.err
    assert not outcome.out


def test_as_a_program_in_an_ascii_terminal(tmp_path):
    command = [sys.executable, "-m", "quantkit", "explain", str(tmp_path / "模型.onnx")]
    done = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, done.stdout) == (1, b"")
    assert done.stderr.startswith(b"error: Cannot read")


def test_help_lists_every_command(quantkit):
    assert {"demo", "quantize", "compare", "explain", "run", "bench"} <= set(quantkit("--help").out.split())


def test_bench_gives_axes_of_one_name_one_size(quantkit, tmp_path):
    b = Builder()
    total = b.node("Add", *(b.input(["batch", "length"], name, "int64") for name in ("ids", "mask")))
    onnx.save(b.model(total), path := tmp_path / "text.onnx")
    inputs = quantkit("bench", path, "--shape=2x7", "--seconds=0", "--format=json").json["inputs"]
    assert inputs == {"ids": [2, 7], "mask": [2, 7]}


@pytest.mark.parametrize("between", ["Relu", "LpNormalization"])
def test_small_convs_are_not_slower_than_float_or_bench_says_why(quantkit, tmp_path, between):
    b = Builder()
    x = b.input([1, 16, 8, 8])
    for seed in range(5):
        x = b.node(between, b.node("Conv", x, normal(16, 16, 3, 3, seed=seed) / 12, pads=[1] * 4))
    qk.quantize(b.model(x), normal(4, 16, 8, 8), effort="fast").save(path := tmp_path / "small.onnx")
    baseline, *others = quantkit("bench", path, "--seconds=0.02", "--format=json").json["results"]
    assert baseline["backend"] == "float"
    assert others
    for result in others:
        assert (result["speedup"] < 1) == bool(result["cause"])
