"""Runs a language model without its weights, on made-up inputs.

That gives every tensor's shape, and the values of masks, positions and sizes. Exporters spell those in too
many ways to match node by node.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache

import numpy as np
import onnx

from quantkit.errors import QuantkitError
from quantkit.graph.decoder import MASK, POSITIONS, TOKENS, cache_pairs, longest_context, positions_of
from quantkit.graph.float_engine import FloatEngine
from quantkit.graph.model import Graph, Node
from quantkit.graph.randomness import RANDOM
from quantkit.graph.tensors import Dim, TensorType
from quantkit.patterns import evaluation, functions
from quantkit.patterns.evaluation import Values

BATCH, LENGTH, ROWS = "batch", "tokens", "batch * tokens"

# The longest sequence to try. Without a cache, its mask is a square.
_LONGEST_CACHED, _LONGEST_WHOLE = (1 << 17) + 8, (1 << 10) + 8
_MOST_SIZES = 16


class Trial:
    """`values` has what depends on neither the token ids nor the cache's contents."""

    def __init__(self, graph: Graph, real: Values, tokens: int, positions: Values) -> None:
        self.graph, self.real, self.tokens = graph, real, tokens
        self.batch, self.past = len(real), real.shape[1] - tokens
        inputs, given = graph.signature.inputs, {MASK: real, POSITIONS: positions}
        self.values = {name: x.astype(inputs[name].dtype) for name, x in given.items() if name in inputs}
        self.types = {name: TensorType(x.dtype, x.shape) for name, x in self.values.items()}
        self.types[TOKENS] = TensorType(inputs[TOKENS].dtype, (self.batch, tokens))
        for name in cache_pairs(graph).values():
            match inputs[name].shape:
                case (_, int(heads), str() | None, int(size)):
                    self.types[name] = TensorType(inputs[name].dtype, (self.batch, heads, self.past, size))
        self._known = ChainMap(self.values, graph.constants)
        for node in graph:
            if not (node.domain or node.captured) and all(self._type(name).dtype for name in node.reads):
                self._visit(node)

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self._type(name).shape  # type: ignore[return-value]

    def value(self, name: str) -> Values | None:
        return self._known.get(name)

    def run(self, nodes: Sequence[Node], source: str, x: Values) -> Values:
        """The result of the last node, if the one tensor that the nodes need and the trial lacks is `x`."""
        known = self._known.new_child({source: x})
        for node in nodes:
            known[node.outputs[0]] = x = self._compute(node, known)
        return x

    def _type(self, name: str) -> TensorType:
        is_constant = name in self.graph.constants
        return self.graph.type_of(name) if is_constant else self.types.get(name, TensorType())

    def _visit(self, node: Node) -> None:
        value = None
        if node.kind == "Shape":
            value = np.array(self.shape(node.inputs[0]), np.int64)[node.get("start") : node.get("end")]
        elif len(node.outputs) == 1 and node.kind not in RANDOM and self._is_known(node):
            with suppress(QuantkitError):
                value = self._compute(node, self._known)
        if value is None:
            self.types.update(self._infer(node))
        else:
            self.values[node.outputs[0]] = value
            self.types[node.outputs[0]] = TensorType(value.dtype, value.shape)

    def _is_known(self, node: Node) -> bool:
        """A node of constants alone, which was not folded, makes weights."""
        return all(x in self._known for x in node.reads) and any(x in self.values for x in node.reads)

    def _compute(self, node: Node, known: Mapping[str, Values]) -> Values:
        inputs = [known[name] if name else None for name in node.inputs]
        with np.errstate(all="ignore"):
            if node.kind in evaluation.FUNCTIONS and not node.get("batch_dims"):
                return evaluation.evaluate(node, *inputs)
            if node.kind in ("Cos", "Sin", "Sqrt"):
                return np.asarray(functions.FUNCTIONS[node.kind](node, *inputs))
        alone = Graph([node], {name: np.array(known[name]) for name in node.reads}, self.graph.shell)
        return np.asarray(FloatEngine(alone, node.outputs[:1], threads=1, optimize=False)({})[0])

    def _infer(self, node: Node) -> Iterable[tuple[str, TensorType]]:
        def sizes(x: Values | None) -> tuple[int, ...] | None:
            is_small = x is not None and x.dtype == np.int64 and x.size <= _MOST_SIZES
            return tuple(x.reshape(-1).tolist()) if x is not None and is_small else None

        kinds = _output_types(
            node.op_type,
            self.graph.opset,
            tuple(attribute.SerializeToString() for attribute in node.attributes.values()),
            tuple((self._type(name), sizes(self.value(name))) if name else None for name in node.inputs),
            len(node.outputs),
        )
        return ((name, kind) for name, kind in zip(node.outputs, kinds, strict=False) if _is_exact(kind))


def _is_exact(kind: TensorType) -> bool:
    return kind.shape is not None and all(isinstance(size, int) for size in kind.shape)


@lru_cache(1024)  # Every layer asks the same.
def _output_types(
    op_type: str,
    opset: int,
    attributes: tuple[bytes, ...],
    inputs: tuple[tuple[TensorType, tuple[int, ...] | None] | None, ...],
    outputs: int,
) -> list[TensorType]:
    names = [f"x{index}" if given else "" for index, given in enumerate(inputs)]
    proto = onnx.helper.make_node(op_type, names, [f"y{index}" for index in range(outputs)])
    proto.attribute.extend(map(onnx.AttributeProto.FromString, attributes))
    types, data = {"": onnx.TypeProto()}, {}
    for name, (kind, sizes) in zip(filter(None, names), filter(None, inputs), strict=True):
        types[name] = kind.to_value_info(name).type
        if sizes is not None:
            data[name] = onnx.helper.make_tensor(name, onnx.TensorProto.INT64, kind.shape, sizes)  # type: ignore[arg-type]
    try:
        schema = onnx.defs.get_schema(op_type, opset)
        found = onnx.shape_inference.infer_node_outputs(schema, proto, types, data)
    except Exception:
        return []
    kinds = [TensorType.from_proto(found.get(name, onnx.TypeProto())) for name in proto.output]
    # onnx infers these through their function bodies, which it does not do for a single node.
    keeps_shape = op_type in ("RMSNormalization", "RotaryEmbedding", "Gelu") and inputs[0]
    return [keeps_shape[0]] if keeps_shape else kinds


class Trials:
    """`plain` is a prompt with positions from 0, `padded` has gaps and a past, and `long` fills the context.

    Those in `opening` have the first positions in turn, which takes two if a run has only one token.
    `unreached` are the lengths that the model may be given and that no trial has.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, cached = graph, bool(cache_pairs(graph))
        fixed = [size if isinstance(size, int) else 0 for size in graph.signature.inputs[TOKENS].shape or ()]
        limit = longest_context(graph) or 1 << 30
        longest = min(limit, _LONGEST_CACHED if cached else _LONGEST_WHOLE)
        self.unreached = range(0) if fixed[1] and not cached else range(longest, limit)

        def trial(batch: int, tokens: int, past: int, *, padded: bool = False) -> Trial:
            tokens = fixed[1] or (tokens if cached else tokens + past)
            real = np.ones((fixed[0] or batch, tokens + past * cached), bool)
            if padded and MASK in graph.inputs:
                real[0, :2] = real[-1, 3:4] = real[1:, -1] = False
            # A model may count positions itself, and the given ones must be told from those.
            positions = positions_of(real)[:, -tokens:]
            return Trial(graph, real, tokens, positions[:, ::-1] if padded else positions)

        self.plain, self.padded = trial(3, 5, 0), trial(2, 4, 3, padded=True)
        self.long = trial(1, 1, longest - 1)
        self.opening = (self.plain, trial(1, 1, 1)) if cached and fixed[1] == 1 else (self.plain,)
        self.short, self.all = (self.plain, self.padded), (self.plain, self.padded, self.long)

    def dims(self, name: str) -> tuple[Dim, ...]:
        """Each is a size that all the trials share, `BATCH`, `LENGTH`, `ROWS` or None. () if unknown."""
        shapes = [trial.shape(name) or () for trial in self.all]
        named: dict[tuple[int, ...], Dim] = {
            tuple(trial.batch * trial.tokens for trial in self.all): ROWS,
            tuple(trial.tokens for trial in self.all): LENGTH,
            tuple(trial.batch for trial in self.all): BATCH,
        }
        axes = zip(*shapes, strict=True) if len(set(map(len, shapes))) == 1 else ()
        return tuple(sizes[0] if len(set(sizes)) == 1 else named.get(sizes) for sizes in axes)

    def features(self, name: str, *, head_major: bool = False) -> tuple[int, ...]:
        """The fixed sizes after the axes of batch and tokens, if the tensor has that form.

        With `head_major`, it has four axes, of which the middle two are swapped first.
        """
        dims = self.dims(name)
        if head_major:
            dims = (dims[0], dims[2], dims[1], dims[3]) if len(dims) == 4 else ()
        sizes = dims[2:]
        is_by_token = dims[:2] == self.dims(TOKENS) and all(isinstance(size, int) for size in sizes)
        return sizes if is_by_token else ()  # type: ignore[return-value]

    def is_known(self, name: str) -> bool:
        return all(trial.value(name) is not None for trial in self.all)

    def origins(self, nodes: Iterable[Node]) -> list[str]:
        """The known tensors that the nodes read, and those whose values they come from. Deepest first."""
        found: dict[str, None] = {}
        pending = [name for node in nodes for name in node.reads if self.is_known(name)]
        while pending:
            if (name := pending.pop()) not in found:
                found[name], node = None, self.graph.producer(name)
                pending += node.reads if node and node.kind != "Shape" else []
        return list(found)[::-1]
