"""Says whether, and why, a node on the float engine is a fallback."""

from __future__ import annotations

from dataclasses import replace

from quantkit.graph.model import Node
from quantkit.patterns.blocks import weights_reader
from quantkit.patterns.families import DEQUANTIZE, DYNAMIC_QUANTIZE, LINEAR, QUANTIZE, is_quantized_op
from quantkit.patterns.qdq import stored_dtype
from quantkit.runtime.dispatch import Dispatcher
from quantkit.runtime.fallback import Fallback
from quantkit.runtime.lowering.context import Context
from quantkit.runtime.lowering.tasks import FloatTask

_OP_NAMES = {
    name: op
    for op, names in {
        "conv": "Conv QLinearConv ConvInteger",
        "conv_transpose": "ConvTranspose",
        "fc": "Gemm QGemm",
        "matmul": "MatMul QLinearMatMul MatMulInteger",
        "max_pool": "MaxPool GlobalMaxPool",
        "avg_pool": "AveragePool GlobalAveragePool",
        "add": "Add",
        "mul": "Mul",
        "concat": "Concat",
        "pad": "Pad",
        "slice": "Slice Split",
        "resize": "Resize Upsample",
        "quantize": "QuantizeLinear DynamicQuantizeLinear",
        "dequantize": "DequantizeLinear",
        "lookup": "Sigmoid HardSigmoid HardSwish Tanh LeakyRelu Elu Erf Gelu Softplus Mish",
    }.items()
    for name in names.split()
}


def float_fallback(
    node: Node, context: Context, dispatcher: Dispatcher, reason: str | None = None
) -> Fallback | None:
    """The fallback that running this node in float is, or None if the file has it in float."""
    if not is_quantized(node, context) and (reason is None or node.kind == DEQUANTIZE):
        return None
    op, dtype, matrix = _op_name(node, context), _dtype(node, context), dispatcher.matrix
    elsewhere: tuple[str, ...] = ()
    if not matrix.rows(op, dispatcher.home, dtype):
        elsewhere = tuple(name for name in matrix.tables.backends if matrix.rows(op, name, dtype))
        gap = dispatcher.objection(op, dtype, {})
        reason = f"{reason}, and {gap}" if reason and dtype in matrix.tables.dtypes_of(op) else reason or gap
    unstored = next((context.unstored[name] for name in node.inputs if name in context.unstored), None)
    reason = reason or unstored or f"no integer kernel takes this form of {node.kind}"
    return replace(_fallback(node, op, dtype, reason, context, dispatcher), supported_on=elsewhere)


def detour_fallback(task: FloatTask, context: Context, dispatcher: Dispatcher) -> Fallback | None:
    """For a float node between kernels. None for a layer that the quantizer chose not to quantize."""
    if _OP_NAMES.get(task.node.kind, "lookup") != "lookup":
        return None
    reason = f"this {task.node.kind} lies between kernels, and has none itself: {task.reason}"
    return _fallback(task.node, task.node.kind, task.dtype, reason, context, dispatcher)


def _fallback(
    node: Node, op: str, dtype: str, reason: str, context: Context, dispatcher: Dispatcher
) -> Fallback:
    return Fallback(
        op,
        dtype,
        dispatcher.asked,
        reason,
        "runs it on the float engine",
        node=node.name,
        inputs=describe_inputs(node, context),
        parameters=", ".join(f"{name}={node.get(name)}" for name in node.attributes if not node.captured),
        device=dispatcher.device_of(dispatcher.home),
    )


def describe_inputs(node: Node, context: Context) -> str:
    """The type, shape and layout in which each variable input reaches the node."""
    described = []
    for name in filter(None, node.inputs):
        source = _integer_source(name, context) or name
        if source not in context.graph.constants:
            kind, stored = context.graph.type_of(name), context.stored.get(name)
            dtype = stored.encoding.dtype if stored else context.graph.type_of(source).dtype
            layout = "channels_last" if stored and (kind.rank or 0) > 2 else "contiguous"
            described.append(f"{dtype}{str(kind).removeprefix(str(kind.dtype))} {layout}")
    return ", ".join(described)


def is_quantized(node: Node, context: Context) -> bool:
    """By the convention of QDQ: all that it reads is dequantized, and all that it writes is quantized."""
    if node.op_type == DEQUANTIZE:
        return node.inputs[0] not in context.graph.constants
    if is_quantized_op(node.op_type):
        return True
    if node.kind in LINEAR:
        return all(map(context.is_dequantized, node.inputs[:2]))
    reads = [name for name in node.reads if name not in context.graph.constants and _is_float(name, context)]
    if not reads or not all(map(context.is_dequantized, reads)):
        return False
    readers = [reader for name in node.outputs if name for reader in context.graph.consumers(name)]
    while len(readers) == 1 and readers[0].kind in ("Relu", "Clip"):
        readers = list(context.graph.consumers(readers[0].outputs[0]))
    return bool(readers) and all(reader.op_type == QUANTIZE for reader in readers)


def _is_float(name: str, context: Context) -> bool:
    dtype = context.graph.type_of(name).dtype
    return dtype is None or dtype.kind == "f"


def _integer_source(name: str, context: Context) -> str | None:
    reader = context.graph.producer(name)
    return reader.inputs[0] if reader and reader.op_type == DEQUANTIZE else None


def _op_name(node: Node, context: Context) -> str:
    op = _OP_NAMES.get(node.op_type, node.kind)
    weights = node.input(3 if node.op_type == "QLinearMatMul" else 1)
    is_fc = op == "matmul" and (_integer_source(weights, context) or weights) in context.graph.constants
    return "fc" if is_fc or weights_reader(node, context.graph) else op


def _dtype(node: Node, context: Context) -> str:
    if node.kind in (QUANTIZE, DEQUANTIZE):
        return stored_dtype(node, context.graph)
    if node.kind == DYNAMIC_QUANTIZE:
        return "uint8"
    first = node.input(0)
    if stored := context.stored.get(first):
        return stored.encoding.dtype
    return str(context.graph.type_of(_integer_source(first, context) or first).dtype)
