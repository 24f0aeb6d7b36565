"""Tiny causal language models with random weights, spelled as PyTorch's exporter spells them.

`llama()` and `gpt2()` give a ModelProto. `canonical(model)` is what the weight-only passes make of one.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper

from quantkit.graph.builder import Builder
from quantkit.graph.decoder import positions_of
from quantkit.graph.loading import load
from quantkit.graph.model import Graph
from quantkit.graph.saving import to_proto
from quantkit.quantizer.passes.sequence import run_passes, weight_only_passes

VOCABULARY, CONTEXT = 96, 128


class _Writer:
    """At opset 23, norms, rotations and attention are single nodes. At 18, they are spelled out.

    `window` limits how far back a token sees, and `slope` adds a penalty for distance, as ALiBi does.
    """

    def __init__(
        self, *, layers=2, heads=4, kv_heads=None, size=16, opset=23, cache=True, mask=True, positions=True,
        tied=True, vocabulary=VOCABULARY, context=CONTEXT, window=None, slope=None, causal=True, seed=0,
    ):  # fmt: skip
        self.layers, self.heads, self.kv_heads, self.size = layers, heads, kv_heads or heads, size
        self.width, self.fused, self.cache, self.tied = heads * size, opset >= 23, cache, tied
        self.context, self.rng = context, np.random.default_rng(seed)
        info, by_token = helper.make_tensor_value_info, ["batch", "tokens"]
        inputs = [info("input_ids", TensorProto.INT64, by_token)]
        inputs += [info("attention_mask", TensorProto.INT64, ["batch", "total"])] * mask
        inputs += [info("position_ids", TensorProto.INT64, by_token)] * positions
        outputs = [info("logits", TensorProto.FLOAT, [*by_token, vocabulary])]
        for part in (f"{layer}.{kind}" for layer in range(layers * cache) for kind in ("key", "value")):
            for values, name, length in ((inputs, "past_key_values", "past"), (outputs, "present", "total")):
                values.append(
                    info(f"{name}.{part}", TensorProto.FLOAT, ["batch", self.kv_heads, length, size])
                )
        shell = helper.make_model(
            helper.make_graph([], "decoder", inputs, outputs),
            opset_imports=[helper.make_opsetid("", opset)],
            ir_version=11,
        )
        helper.set_model_props(shell, {"context_length": str(context)} if context else {})
        self.graph = Graph([], {}, shell)
        self.table = self.random(vocabulary, self.width) * np.float32(0.3)
        op = self.op
        self.batch, self.tokens = (op("Shape", "input_ids", start=axis, end=axis + 1) for axis in (0, 1))
        past = op("Shape", "past_key_values.0.key", start=2, end=3) if cache else np.array([0])
        self.total = op("Add", past, self.tokens)
        rows = op("Range", op("Squeeze", past), op("Squeeze", self.total), np.int64(1))
        self.positions = "position_ids" if positions else op("Unsqueeze", rows, [0])
        columns = op("Range", np.int64(0), op("Squeeze", self.total), np.int64(1))
        distance = op("Sub", op("Unsqueeze", rows, [1]), columns)
        seen = op("GreaterOrEqual", distance, np.int64(0 if causal else -CONTEXT))
        if window:
            seen = op("And", seen, op("Less", distance, np.int64(window)))
        if mask:
            seen = op("And", seen, op("Unsqueeze", op("Cast", "attention_mask", to=TensorProto.BOOL), [1, 2]))
        self.mask = op("Expand", seen, self.shape(self.batch, 1, self.tokens, self.total))
        if slope or not self.fused:
            bias = op("Mul", op("Cast", distance, to=TensorProto.FLOAT), -slope) if slope else 0.0
            self.mask = op("Where", self.mask, bias, float(np.finfo(np.float32).min))

    def op(self, op_type, *inputs, name=None, **attributes):
        inputs = [
            np.float32(x) if isinstance(x, float) else np.array(x) if isinstance(x, list) else x
            for x in inputs
        ]
        return Builder(self.graph).add(op_type, name or op_type.lower(), inputs, **attributes)

    def random(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def shape(self, *sizes):
        return self.op("Concat", *(x if isinstance(x, str) else [x] for x in sizes), axis=0)

    def weights(self, features, filters):
        return self.random(features, filters) / np.float32(np.sqrt(features))

    def gain(self, size):
        return 1 + self.random(size) / 8

    def linear(self, x, features, filters, name, bias=False):
        y = self.op("MatMul", x, self.weights(features, filters), name=name)
        return self.op("Add", y, self.random(filters) / 8) if bias else y

    def conv1d(self, x, features, filters, name):
        rows = self.op("Reshape", x, [-1, features])
        y = self.op("Gemm", rows, self.weights(features, filters), self.random(filters) / 8, name=name)
        return self.op("Reshape", y, self.shape(self.batch, self.tokens, filters))

    def rms_norm(self, x, size):
        op, gain = self.op, self.gain(size)
        if self.fused:
            return op("RMSNormalization", x, gain, epsilon=1e-5)
        root = op("Sqrt", op("Add", op("ReduceMean", op("Pow", x, 2.0), [-1]), 1e-5))
        return op("Mul", gain, op("Mul", x, op("Reciprocal", root)))

    def layer_norm(self, x):
        return self.op("LayerNormalization", x, self.gain(self.width), self.random(self.width) / 8)

    def split(self, x, normed=False):
        x = self.op("Reshape", x, self.shape(self.batch, self.tokens, -1, self.size))
        return self.op("Transpose", self.rms_norm(x, self.size) if normed else x, perm=[0, 2, 1, 3])

    def joint_heads(self, x, name):
        """Each head's query, key and value side by side, cut apart at bounds that the graph computes."""
        op, shape = self.op, self.shape(self.batch, self.tokens, -1, 3 * self.size)
        x = op("Reshape", self.linear(x, self.width, 3 * self.width, name), shape)
        x = op("Transpose", x, perm=[0, 2, 1, 3])
        size = op("Div", op("Shape", x, start=3), [3])
        return [op("Slice", x, op("Mul", size, [at]), op("Mul", size, [at + 1]), [-1]) for at in range(3)]

    def rotate(self, x, cos, sin, turned, interleaved):
        op = self.op
        if self.fused:
            return op("RotaryEmbedding", x, cos, sin, interleaved=interleaved, rotary_embedding_dim=turned)
        assert not interleaved
        cos, sin = (op("Unsqueeze", op("Concat", table, table, axis=-1), [1]) for table in (cos, sin))
        bounds = (0, turned // 2), (turned // 2, turned), (0, turned), (turned, self.size)
        first, second, both, rest = (op("Slice", x, [start], [end], [3]) for start, end in bounds)
        y = op("Add", op("Mul", both, cos), op("Mul", op("Concat", op("Neg", second), first, axis=-1), sin))
        return op("Concat", y, rest, axis=-1) if turned < self.size else y

    def remembered(self, x, part):
        op, sharing = self.op, self.heads // self.kv_heads
        if self.cache:
            x = op("Concat", f"past_key_values.{part}", x, axis=-2, output=f"present.{part}")
        if sharing > 1:
            shape = self.shape(self.batch, self.kv_heads, sharing, self.total, self.size)
            x = op("Expand", op("Unsqueeze", x, [2]), shape)
            x = op("Reshape", x, self.shape(self.batch, self.heads, self.total, self.size))
        return x

    def attend(self, q, k, v, layer):
        op, scale = self.op, self.size**-0.5
        k, v = self.remembered(k, f"{layer}.key"), self.remembered(v, f"{layer}.value")
        if self.fused:
            y = op("Attention", q, k, v, self.mask, scale=scale)
        else:
            k = op("Transpose", k, perm=[0, 1, 3, 2])
            scores = op("MatMul", op("Mul", q, scale**0.5), op("Mul", k, scale**0.5))
            y = op("MatMul", op("Softmax", op("Add", scores, self.mask), axis=-1), v)
        return op("Reshape", op("Transpose", y, perm=[0, 2, 1, 3]), self.shape(self.batch, self.tokens, -1))

    def finish(self, x):
        head = self.table.T.copy() if self.tied else self.weights(self.width, len(self.table))
        self.op("MatMul", x, head, name="lm_head", output="logits")
        self.graph.prune()
        return to_proto(self.graph)


def llama(
    *, biases=False, head_norms=False, joint=False, turned=None, interleaved=0, magnitude=None, **options
):
    """`biases` are Qwen2's, `head_norms` Qwen3's, `joint` GPT-NeoX's, `magnitude` YaRN's. See `_Writer`."""
    w = _Writer(**{"kv_heads": 2} | options)
    op, width, turned = w.op, w.width, turned or w.size
    positions = op("Expand", w.positions, w.shape(w.batch, 1))
    frequencies = 1e4 ** -np.linspace(0, 1, turned // 2, endpoint=False, dtype=np.float32)
    angles = op("Mul", op("Cast", op("Unsqueeze", positions, [2]), to=TensorProto.FLOAT), frequencies)
    tables = [
        op("Mul", op(kind, angles), magnitude) if magnitude else op(kind, angles) for kind in ("Cos", "Sin")
    ]
    x = op("Gather", w.table, "input_ids", name="embed_tokens")
    for layer in range(w.layers):
        name, normed = f"layers.{layer}", w.rms_norm(x, width)
        q, k, v = (
            w.split(w.linear(normed, width, count * w.size, f"{name}.{part}_proj", biases), is_normed)
            for part, count, is_normed in zip(
                "qkv", (w.heads, w.kv_heads, w.kv_heads), (head_norms, head_norms, False), strict=True
            )
        )
        q, k, v = w.joint_heads(normed, f"{name}.qkv_proj") if joint else (q, k, v)
        q, k = (w.rotate(each, *tables, turned, interleaved) for each in (q, k))
        x = op("Add", x, w.linear(w.attend(q, k, v, layer), width, width, f"{name}.o_proj"))
        normed = w.rms_norm(x, width)
        gate, up = (w.linear(normed, width, 2 * width, f"{name}.{part}_proj") for part in ("gate", "up"))
        hidden = op("Mul", op("Mul", gate, op("Sigmoid", gate)), up)
        x = op("Add", x, w.linear(hidden, 2 * width, width, f"{name}.down_proj"))
    return w.finish(w.rms_norm(x, width))


def gpt2(**options):
    """See `_Writer` for the options."""
    w = _Writer(**options)
    op, width = w.op, w.width
    places = op("Gather", w.random(w.context or CONTEXT, width) / 8, w.positions, name="wpe")
    x = op("Add", op("Gather", w.table, "input_ids", name="wte"), places)
    for layer in range(w.layers):
        name, parts = f"h.{layer}", [f"{part}{layer}" for part in "qkv"]
        joint = op(
            "Split", w.conv1d(w.layer_norm(x), width, 3 * width, f"{name}.c_attn"), axis=2, num_outputs=3
        )
        w.graph.rewire(w.graph.producer(joint), outputs=parts)
        x = op("Add", w.conv1d(w.attend(*map(w.split, parts), layer), width, width, f"{name}.c_proj"), x)
        h = w.conv1d(w.layer_norm(x), width, 2 * width, f"{name}.c_fc")
        inner = op("Mul", op("Add", h, op("Mul", op("Pow", h, 3.0), 0.044715)), (2 / np.pi) ** 0.5)
        h = op("Mul", op("Mul", h, 0.5), op("Add", op("Tanh", inner), 1.0))
        x = op("Add", x, w.conv1d(h, 2 * width, width, f"{name}.mlp.c_proj"))
    return w.finish(w.layer_norm(x))


def canonical(model: onnx.ModelProto) -> onnx.ModelProto:
    graph = load(model)
    run_passes(graph, weight_only_passes())
    return to_proto(graph)


def feed(model, tokens=5, past=0, batch=2, padding=0, seed=0):
    """Random tokens and a random cache. The first row starts with so much `padding`."""
    rng, mask = np.random.default_rng(seed), np.ones((batch, past + tokens), np.int64)
    mask[0, :padding] = 0
    vocabulary = model.graph.output[0].type.tensor_type.shape.dim[2].dim_value
    given = {
        "input_ids": rng.integers(vocabulary, size=(batch, tokens)),
        "attention_mask": mask,
        "position_ids": positions_of(mask)[:, past:].copy(),
    }
    for value in model.graph.input:
        if value.name not in given:
            _, heads, _, size = (dim.dim_value for dim in value.type.tensor_type.shape.dim)
            given[value.name] = rng.standard_normal((batch, heads, past, size), np.float32)
    return {value.name: given[value.name] for value in model.graph.input}


def with_sizes(model, only=lambda name: True, **sizes):
    """Fixes the axes with these names, in the inputs and outputs that `only` accepts."""
    for value in (*model.graph.input, *model.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in sizes and only(value.name):
                dim.dim_value = sizes[dim.dim_param]
    return model


def with_window(model, size):
    """Each Attention node then sees so many earlier tokens."""
    model.opset_import[0].version = 25
    for node in model.graph.node:
        if node.op_type == "Attention":
            node.attribute.append(helper.make_attribute("left_window_size", size))
    return model
