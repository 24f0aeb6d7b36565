"""Files that must be refused. Each maker writes into a folder, and its docstring is what the error says."""

import os

import numpy as np
import onnx
from onnx import TensorProto, helper

from tests.qdq_builder import Builder, normal

MAKERS = {}


def bad(make):
    """A maker returns the model or the bytes for model.onnx, or writes that itself."""
    MAKERS[make.__name__] = make
    return make


def write(name, folder):
    folder.mkdir(parents=True)
    path, made = folder / "model.onnx", MAKERS[name](folder)
    if made is not None:
        path.write_bytes(made if isinstance(made, bytes) else made.SerializeToString())
    return path


def sound(**attributes):
    b = Builder()
    return b.model(b.node("Conv", b.input(["n", 2, 4, 4]), normal(2, 2, 3, 3), name="conv", **attributes))


def external(folder, location="weights.bin", content=bytes(144), **entries):
    """A sound model, but for what is passed."""
    (folder / "weights.bin").write_bytes(content)
    model = sound()
    (weights,) = model.graph.initializer
    weights.ClearField("raw_data")
    weights.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        weights.external_data.add(key=key, value=str(value))
    return model


def with_dims(*dims):
    model = sound()
    model.graph.initializer[0].dims[:] = dims
    return model


def with_nodes(*nodes, **model_fields):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 2, 4, 4]) for name in "xy")
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]
    graph = helper.make_graph(nodes, "bad", [x], [y])
    return helper.make_model(graph, opset_imports=opsets, ir_version=10, **model_fields)


def function(name, *callees):
    names = ["x", *(f"t{index}" for index in range(len(callees) - 1)), "y"]
    nodes = [
        helper.make_node(
            callee, [names[index]], [names[index + 1]], domain="" if callee == "Neg" else "local"
        )
        for index, callee in enumerate(callees)
    ]
    return helper.make_function("local", name, ["x"], ["y"], nodes, with_nodes().opset_import)


def nested(depth):
    node = helper.make_node("Neg", ["x"], ["v0"])
    for level in range(depth):
        then = helper.make_graph([node], "then", [], [onnx.ValueInfoProto(name=f"v{level}")])
        other = helper.make_node("Identity", ["x"], [f"w{level}"])
        otherwise = helper.make_graph([other], "else", [], [onnx.ValueInfoProto(name=f"w{level}")])
        node = helper.make_node("If", ["yes"], [f"v{level + 1}"], then_branch=then, else_branch=otherwise)
    yes = helper.make_node("Constant", [], ["yes"], value=onnx.numpy_helper.from_array(np.array(True)))
    return with_nodes(yes, node, helper.make_node("Identity", [f"v{depth}"], ["y"]))


_LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 144\n"


@bad
def absent(folder):
    """No such file"""


@bad
def a_folder(folder):
    """not a file"""
    (folder / "model.onnx").mkdir()


@bad
def a_pipe(folder):
    """not a file"""
    os.mkfifo(folder / "model.onnx")


@bad
def empty(folder):
    """is empty"""
    return b""


@bad
def truncated(folder):
    """truncated"""
    return sound().SerializeToString()[:100]


@bad
def lfs_pointer(folder):
    """git lfs pull"""
    return _LFS


@bad
def web_page(folder):
    """web page"""
    return b"<!doctype html><title>404</title>"


@bad
def checkpoint(folder):
    """PyTorch checkpoint"""
    return b"PK\x03\x04" + bytes(60)


@bad
def over_two_gigabytes(folder):
    """external data"""
    with (folder / "model.onnx").open("wb") as file:
        file.truncate(1 << 33)


@bad
def damaged_name(folder):
    """UTF-8"""
    return sound().SerializeToString().replace(b"conv_out", b"conv\xff\xfeut")


@bad
def missing_data(folder):
    """'gone.bin', which is missing"""
    return external(folder, "gone.bin")


@bad
def data_is_lfs_pointer(folder):
    """git lfs pull"""
    return external(folder, content=_LFS, length=144)


@bad
def short_data(folder):
    """shorter than the model says"""
    return external(folder, content=bytes(100), length=144)


@bad
def data_longer_than_its_tensor(folder):
    """for a tensor of 144"""
    model = external(folder, length=1 << 33)
    os.truncate(folder / "weights.bin", 1 << 33)
    return model


@bad
def data_larger_than_memory(folder):
    """does not fit in memory"""
    model = external(folder)
    model.graph.initializer[0].dims[:] = [1 << 31]
    os.truncate(folder / "weights.bin", 1 << 33)
    return model


@bad
def wordy_offset(folder):
    """makes no sense"""
    return external(folder, offset="start")


@bad
def data_above(folder):
    """leaves the model's folder"""
    (folder.parent / "outside.bin").write_bytes(bytes(144))
    return external(folder, "../outside.bin")


@bad
def data_by_absolute_path(folder):
    """leaves the model's folder"""
    return external(folder, folder / "weights.bin")


@bad
def data_through_a_link(folder):
    """leaves the model's folder"""
    (folder.parent / "outside.bin").write_bytes(bytes(144))
    for link in ("link.bin", "decoy.onnx"):
        (folder / link).symlink_to(folder.parent / "outside.bin")
    return external(folder, "link.bin")


@bad
def data_above_in_a_body(folder):
    """leaves the model's folder"""
    model = nested(1)
    model.graph.node[1].attribute[0].g.initializer.extend(data_above(folder).graph.initializer)
    return model


@bad
def data_above_in_a_sparse_tensor(folder):
    """leaves the model's folder"""
    model = with_nodes(helper.make_node("Add", ["x", "c0"], ["y"]))
    model.graph.sparse_initializer.add(values=data_above(folder).graph.initializer[0], dims=[4])
    return model


@bad
def sizes_disagree(folder):
    """its data disagrees"""
    return with_dims(1 << 30, 2, 3, 3)


@bad
def negative_size(folder):
    """the limit is from 0"""
    return with_dims(-1, 2, 3, 3)


@bad
def huge_sparse_tensor(folder):
    """the limit is from 0"""
    model = with_nodes(helper.make_node("Add", ["x", "s"], ["y"]))
    values, indices = (onnx.numpy_helper.from_array(x, "s") for x in (normal(1), np.array([0])))
    model.graph.sparse_initializer.add(values=values, indices=indices, dims=[1 << 40])
    return model


@bad
def zero_stride(folder):
    """strides [0, 0]"""
    return sound(strides=[0, 0])


@bad
def cycle(folder):
    """cycle"""
    return with_nodes(helper.make_node("Add", ["x", "y"], ["t"]), helper.make_node("Neg", ["t"], ["y"]))


@bad
def dangling_input(folder):
    """nothing produces it"""
    return with_nodes(helper.make_node("Neg", ["nowhere"], ["y"]))


@bad
def defined_twice(folder):
    """defined twice"""
    return with_nodes(*[helper.make_node("Neg", ["x"], ["y"])] * 2)


@bad
def unknown_op(folder):
    """Frobnicate"""
    return with_nodes(helper.make_node("Frobnicate", ["x"], ["y"]))


@bad
def too_deep(folder):
    """more than 24 deep"""
    return nested(25)


@bad
def too_many_nodes(folder):
    """1,000,000 nodes"""
    # Concatenated protos merge, and this is an empty node, so the file is quick to make.
    body = b"\x0a\x00" * 1000
    more = onnx.ModelProto(graph=onnx.GraphProto.FromString(body)).SerializeToString()
    return sound().SerializeToString() + more * 1000


@bad
def functions_that_multiply(folder):
    """1,000,000 nodes"""
    functions = [function("f0", "Neg"), *(function(f"f{n + 1}", *[f"f{n}"] * 10) for n in range(12))]
    return with_nodes(helper.make_node("f12", ["x"], ["y"], domain="local"), functions=functions)


@bad
def function_that_calls_itself(folder):
    """calls itself"""
    return with_nodes(helper.make_node("f", ["x"], ["y"], domain="local"), functions=[function("f", "f")])
