"""Small float models by op, in each of which the node "subject" is of that op and lies between two layers."""

from functools import cache
from typing import NamedTuple

import numpy as np
import onnx

import quantkit as qk
from tests.qdq_builder import Builder, normal
from tests.quantizer.networks import error, in_quantkit, quantize

TWICE = np.array([1, 1, 2, 2], np.float32)


class Case(NamedTuple):
    model: onnx.ModelProto
    data: np.ndarray

    @property
    def kind(self):
        return next(node.op_type for node in self.model.graph.node if node.name == "subject")


def typed(b, *outputs):
    return onnx.shape_inference.infer_shapes(b.model(*outputs))


def conv(b, x, channels=8):
    return b.node("Conv", x, normal(8, channels, 1, 1, seed=len(b.nodes)) / 3)


def between_convs(op, *constants, activations=1, channels=8, shared=False, **attributes):
    """If its input is `shared` with another reader, the subject cannot become part of the conv before it."""
    b = Builder(opset=20)
    x = b.input(["n", 8, 6, 6])
    operands = [conv(b, x) for _ in range(activations)]
    y = conv(b, b.node(op, *operands, *constants, name="subject", **attributes), channels)
    others = [conv(b, operand) for operand in operands if shared]
    return Case(typed(b, b.node("Concat", y, *others, axis=1) if shared else y), normal(8, 8, 6, 6))


def division():
    """With no layer on either side that could take the divisor into its weights."""
    b = Builder(opset=20)
    x = b.node("Tanh", conv(b, b.input(["n", 8, 6, 6])))
    return Case(typed(b, b.node("Div", x, np.float32(3), name="subject")), normal(8, 8, 6, 6))


def between_layers(op, *constants, shape=(5, 16), width=16, **attributes):
    b = Builder(opset=20)
    x = b.node("MatMul", b.input(["n", *shape]), normal(shape[-1], width))
    y = b.node(op, x, *constants, name="subject", **attributes)
    return Case(typed(b, b.node("MatMul", y, normal(width, 4))), normal(8, *shape))


def embedding():
    b = Builder(opset=20)
    rows = b.node("Gather", normal(500, 16), b.input(["n", 5], dtype="int64"), name="subject")
    return Case(typed(b, b.node("MatMul", rows, normal(16, 4))), np.arange(40).reshape(8, 5))


CASES = {
    "conv": [
        between_convs("Conv", normal(8, 8, 3, 3), normal(8)),
        between_convs("Conv", normal(8, 1, 3, 3), group=8, strides=[2, 2]),
        between_convs("Conv", normal(8, 4, 3, 3), group=2, dilations=[2, 2]),
    ],
    "conv_transpose": [between_convs("ConvTranspose", normal(8, 8, 3, 3), normal(8), strides=[2, 2])],
    "fc": [
        # With VNNI, OpenVINO joins narrower layers into one Subgraph, whose types it does not show.
        between_layers("Gemm", normal(272, 272), normal(272), shape=[16], width=272, transB=1),
        between_layers("MatMul", normal(16, 16, seed=1)),
    ],
    "matmul": [between_convs("MatMul", activations=2)],
    "mul": [between_convs("Mul", activations=2)],
    "add": [between_convs("Add", activations=2, shared=shared) for shared in (False, True)],
    "concat": [between_convs("Concat", activations=2, channels=16, axis=1)],
    "gather": [embedding()],
    "slice": [between_convs("Slice", *np.array([[1], [5], [2]]))],
    "pad": [
        between_convs("Pad", np.array([0, 0, 1, 1] * 2), mode=mode)
        for mode in ("constant", "edge", "reflect")
    ],
    "resize": [between_convs("Resize", "", TWICE, mode=mode) for mode in ("nearest", "linear")],
    "max_pool": [
        between_convs("MaxPool", kernel_shape=[2, 2]),
        between_convs("MaxPool", kernel_shape=[2, 2], dilations=[2, 2]),
        between_convs("GlobalMaxPool"),
    ],
    "avg_pool": [
        between_convs("AveragePool", kernel_shape=[2, 2]),
        between_convs("GlobalAveragePool"),
        between_convs("ReduceMean", np.array([2, 3])),
        between_convs("AveragePool", kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1),
    ],
    "requantize": [
        between_convs("Relu", shared=True),
        between_convs("Clip", np.float32(-1), np.float32(2), shared=True),
    ],
    "lookup": [
        between_convs(kind, shared=kind == "HardSigmoid")
        for kind in ("Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Gelu", "LeakyRelu", "Elu", "Abs", "Neg")
    ],
    "arithmetic": [
        *(between_convs(kind, normal(6, 6)) for kind in ("Add", "Sub", "Mul", "Min", "Max")),
        between_convs("PRelu", normal(8, 1, 1)),
        division(),
        between_convs("Sub", activations=2),
    ],
    "copy": [
        between_convs("DepthToSpace", channels=2, blocksize=2),
        between_convs("SpaceToDepth", channels=32, blocksize=2),
    ],
    "softmax": [between_layers("Softmax")],
    "layer_norm": [between_layers("LayerNormalization", normal(16), normal(16, seed=1))],
}


def rows_of(target):
    """Each row with each of its types, but for those of weight-only mode."""
    rows = (row for row in qk.capabilities().tables.targets[target].kernels if row.op != "block_fc")
    return [(row, dtype) for row in rows for dtype in row.dtypes]


def in_blocks(target, weights, block_size, features):
    """A layer for each number of `features`, after an embedding and its tied output layer; and feeds."""
    b, table = Builder(opset=21), normal(96, 80)
    feeds = {"ids": np.arange(8).reshape(2, 4)} | {f"x{n}": normal(5, n) for n in features}
    names = {name: b.input(list(x.shape), dtype=x.dtype.name, name=name) for name, x in feeds.items()}
    head = b.node("MatMul", b.node("Gather", table, names["ids"]), table.T.copy(), name="head")
    layers = (b.node("MatMul", names[f"x{n}"], normal(n, 32, seed=n), name=f"fc{n}") for n in features)
    options = {"mode": "weight_only", "weights": weights, "block_size": block_size, "target": target}
    return quantize(typed(b, head, *layers), **options), feeds


def block_rows(quantized, target):
    """The rows that `explain` names for its MatMuls, which must be all that the target has for them."""
    used = [step.kernel for step in qk.explain(quantized, target) if step.op == "block_fc"]
    assert set(used) == {x.id for x in qk.capabilities().tables.targets[target].kernels if x.op == "block_fc"}
    return used


class Subject(NamedTuple):
    """`kernel` is the row that `explain` names, and `index` the place of the case's output."""

    name: str
    kind: str
    index: int
    kernel: str


class Combined:
    """Every case side by side in one quantized model, because a runtime takes long to open each."""

    def __init__(self, target, dtype):
        cases = [case for each in CASES.values() for case in each]
        model, data = Builder(opset=20).model(), {}
        for index, case in enumerate(cases):
            part = onnx.compose.add_prefix_graph(case.model.graph, f"case{index}_")
            for field in ("node", "initializer", "input", "output"):
                getattr(model.graph, field).extend(getattr(part, field))
            data[part.input[0].name] = case.data
        self.quantized = quantize(model, data, target=target, activations=dtype, max_error=None)
        self.feeds = {name: x[:2] for name, x in data.items()}
        self.steps = qk.explain(self.quantized, target)
        self.reports = {node.name: node for node in self.quantized.report.nodes}
        kernels = {step.nodes[0]: step.kernel for step in self.steps}
        names = (f"case{index}_subject" for index in range(len(cases)))
        self.subjects = [Subject(x, cases[at].kind, at, kernels.get(x)) for at, x in enumerate(names)]
        self._expected = in_quantkit(self.quantized, self.feeds, "reference", "ignore")

    def subjects_of(self, row):
        """Those that the report and `explain` both say run on the row. Every case has a Q and a DQ."""
        if row.op in ("quantize", "dequantize"):
            return self.subjects[:1]
        found = [x for x in self.subjects if x.kernel == row.id or x.kind in row.nodes]
        assert {self.reports[subject.name].status for subject in found} == {"int8"}
        return found

    def error(self, subject, outputs):
        """Of a runtime's outputs, from the reference backend's."""
        return error([outputs[subject.index]], [self._expected[subject.index]])


combined = cache(Combined)


def saturating():
    """Dense, grouped and depthwise convs and an fc, whose products are as large as they can be."""
    b, data = Builder(), np.concatenate([np.ones((2, 32, 4, 4), "f"), abs(normal(6, 32, 4, 4)).clip(0, 1)])
    x = b.input(["n", 32, 4, 4])
    convs = (
        b.node("Conv", x, np.ones((32, 32 // n, 2, 2), "f"), group=n, name=f"conv{n}") for n in (1, 2, 32)
    )
    return typed(b, *convs, b.node("MatMul", b.node("Flatten", x), np.ones((512, 8), "f"), name="fc")), data
