"""Each reference op against an oracle that is not quantkit: ONNX Runtime, SciPy, or float64 NumPy."""

import math
from fractions import Fraction

import numpy as np
import pytest
from onnx import helper
from scipy import special

import quantkit as qk
from quantkit.backends import operators as ops
from quantkit.backends.activation import CURVES
from quantkit.backends.reference.arithmetic import fma
from quantkit.backends.samples import cases
from tests.qdq_builder import Builder, literal_run

pytestmark = pytest.mark.backend("reference")

TABLES = qk.capabilities().tables

ACTIVATIONS = {
    "hard_swish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "gelu": lambda x: x * special.ndtr(x),
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}


def real(x, encoding):
    along = [1] * x.ndim
    if encoding.axis is not None:
        along[encoding.axis] = -1
    return (x.astype(np.float64) - encoding.zero_point.reshape(along)) * encoding.scale.reshape(along)


def steps(x, encoding):
    """Real values in steps of a per-tensor encoding, saturated but not rounded. NaN is the lowest."""
    limits = np.iinfo(encoding.dtype)
    return np.fmin(np.fmax(x / encoding.scale + encoding.zero_point, limits.min), limits.max)


def exactly(kind, *inputs, opset=21, **attributes):
    """One node in ONNX Runtime, on inputs of their own types."""
    b = Builder(opset=opset)
    node = b.node(kind, *(np.array(x, order="C") for x in inputs), **attributes)
    return literal_run(b.model(node), {})[node]


def onnx_op(kind, *inputs, **attributes):
    b = Builder(opset=19)
    operands = [x if isinstance(x, str) else np.ascontiguousarray(x, np.float32) for x in inputs]
    (result,) = literal_run(b.model(b.node(kind, *operands, **attributes)), {}).values()
    return result.astype(np.float64)


def geometry(window, pads):
    flat = [int(pair[side]) for side in (0, 1) for pair in pads]
    return {"strides": window.strides, "dilations": window.dilations, "pads": flat}


def weighted(op, x, residual=None):
    x, w = real(x, op.x), real(op.weights, op.w)
    if isinstance(op, ops.Fc):
        y, channels = x @ w.T, (-1,)
    elif isinstance(op, ops.Conv):
        pads = [(axis.before, axis.after) for axis in op.window.place(x.shape)]
        y = onnx_op("Conv", x, w, group=op.groups, **geometry(op.window, pads))
        channels = (-1,) + (1,) * op.window.rank
    else:
        by_input = w.reshape(op.groups, -1, *w.shape[1:]).swapaxes(1, 2).reshape(x.shape[1], -1, *w.shape[2:])
        pads = np.array(op.window.pads)
        y = onnx_op("ConvTranspose", x, by_input, group=op.groups, **geometry(op.window, 0 * pads))
        y = np.pad(y, [(0, 0), (0, 0), *np.maximum(-pads, 0)])
        y = y[..., *(slice(before, -after or None) for before, after in np.maximum(pads, 0))]
        channels = (-1,) + (1,) * op.window.rank
    step = (float(op.x.scale) * op.w.scale.astype(np.float64)).reshape(channels)
    y = y + op.bias.reshape(channels) * step
    if op.out.dtype == "int32":
        return y / step
    if op.gate:
        return gate(op.gate, y, channels)
    return y if residual is None else y + real(residual, op.residual)


def gate(function, x, channels):
    curve = ACTIVATIONS[function.curve](x)
    shape = channels if function.gain.size > 1 else ()
    return curve * function.gain.reshape(shape) + function.shift.reshape(shape)


def pool(kind, op, x, **attributes):
    if op.window.whole:
        return onnx_op(f"Global{kind}", x)
    attributes |= geometry(op.window, [(axis.before, axis.after) for axis in op.window.place(x.shape)])
    return onnx_op(kind, x, kernel_shape=op.window.kernel, ceil_mode=op.window.ceil_mode, **attributes)


def resize(op, x, *measured):
    b = Builder(opset=13)
    target = (
        [np.array([1, 1, *op.scales], np.float32)]
        if op.scales
        else ["", np.array(op.output_shape(x.shape, *(m.shape for m in measured)))]
    )
    attributes = {"coordinate_transformation_mode": op.coordinates, "nearest_mode": op.rounding}
    result = b.node("Resize", real(x, op.x).astype(np.float32), "", *target, mode=op.mode, **attributes)
    return literal_run(b.model(result), {})[result].astype(np.float64)


def softmax(op, x, mask=None):
    return special.softmax((x if mask is None else x + mask).astype(np.float64), axis=-1)


def unnormalized_softmax(op, *inputs):
    probabilities = softmax(op, *inputs)
    return probabilities / probabilities.max(-1, keepdims=True)


def matmul(op, x, y):
    return real(x, op.x) @ real(y, op.y) * op.alpha


def by_rows(x, count, axis=-1):
    step = np.maximum(np.abs(x.astype(np.float64)).max(axis, keepdims=True), 1e-30) / count
    return np.rint(x / step), step


def dynamic_attention(op, queries, keys, values, mask):
    queries, keys = np.multiply(*by_rows(queries, 127)), np.multiply(*by_rows(keys, 127, -2))
    weights = special.softmax(queries @ keys * op.scores.alpha * 127**2 + mask, axis=-1)
    values, step = by_rows(values, 127)
    return np.multiply(*by_rows(weights * step.swapaxes(-1, -2), 255)) @ values


def attention(op, queries, keys, values, mask=0.0):
    if op.is_dynamic:
        return dynamic_attention(op, queries, keys, values, mask)
    weights, stored = special.softmax(matmul(op.scores, queries, keys) + mask, axis=-1), op.softmax.out
    peaks = 1 if op.softmax.normalizes else weights.max(-1, keepdims=True)
    weights = weights / peaks
    context = matmul(op.context, weights if stored.is_float else np.rint(steps(weights, stored)), values)
    return (context * peaks).clip(*op.context.clip)


def layer_norm(op, x):
    x = x.astype(np.float64)
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(
        x.var(-1, keepdims=True) + op.epsilon
    ) * op.gain + op.shift


def rms_norm(op, x):
    x = x.astype(np.float64)
    return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + op.epsilon) * op.gain


def group_norm(op, x):
    groups = x.astype(np.float64).reshape(len(x), op.groups, -1)
    normal = (groups - groups.mean(-1, keepdims=True)) / np.sqrt(groups.var(-1, keepdims=True) + op.epsilon)
    return (normal.reshape(x.shape).T * op.gain[:, None] + op.shift[:, None]).T


def activation(op, x):
    x = x.astype(np.float64)
    alpha = op.alpha.reshape(-1, *[1] * (x.ndim - 1 - op.axis % x.ndim)) if op.alpha.size > 1 else op.alpha[0]
    return {
        "sigmoid": special.expit(x),
        "silu": x * special.expit(alpha * x),
        "tanh": np.tanh(x),
        "hard_sigmoid": np.clip(alpha * x + op.beta, 0, 1),
        "leaky_relu": np.where(x < 0, alpha * x, x),
        "elu": op.beta * np.where(x < 0, alpha * np.expm1(x), x),
        "softplus": np.logaddexp(0, x),
        "mish": x * np.tanh(np.logaddexp(0, x)),
    }[op.function]


def convert(kind, op, x):
    encoding = op.encoding
    return exactly(
        kind, x, encoding.scale, encoding.zero_point.astype(encoding.dtype), axis=encoding.axis or 0
    )


def compare(op, x, y):
    kind = {"less_equal": "LessOrEqual", "greater_equal": "GreaterOrEqual", "not_equal": "Equal"}
    answer = exactly(kind.get(op.relation, op.relation.title()), convert("DequantizeLinear", op, x), y)
    return answer ^ (op.relation == "not_equal")


def pad(op, x, value=None):
    """Index arithmetic, since the reference is `numpy.pad`."""
    for axis, (before, after) in enumerate(op.pads):
        size = x.shape[axis]
        at, period = np.arange(-before, size + after), max(2 * size - 2, 1)
        sources = {"wrap": at % size, "reflect": np.minimum(at % period, -at % period)}
        x = x.take(sources.get(op.mode, at.clip(0, size - 1)), axis)
        if op.mode == "constant":
            np.moveaxis(x, axis, 0)[(at < 0) | (at >= size)] = op.value if value is None else value
    return x


def pointwise(op, *operands):
    x, y = operands[0], operands[-1]
    if op.function == "cast":
        cast = exactly("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(op.to)))
        if x.dtype.kind == "f" and cast.dtype.kind == "i":  # ONNX leaves open what does not fit.
            limits = np.iinfo(cast.dtype)
            return np.where((x >= np.float32(limits.min)) & (x < -np.float32(limits.min)), cast, limits.min)
        return cast
    # ONNX Runtime has few kernels for bool.
    a, b = (v.astype(np.int32) if v.dtype == bool else v for v in (operands[-2], y))
    if op.function in ("where", "fill_nan"):
        picked = (x, a, b) if op.function == "where" else (exactly("Equal", a, a), a, b)
        return exactly("Where", *picked).astype(op.out_dtype)
    kinds = {"subtract": "Sub", "multiply": "Mul", "not_equal": "Equal", "less_equal": "LessOrEqual"}
    result = exactly(kinds.get(op.function, op.function.title()), a, b).astype(op.out_dtype)
    return ~result if op.function == "not_equal" else result


def block_fc(op, x):
    """Each input is quantized by the rule; a tie falls alike only if its product is a float32."""
    inputs = np.empty(x.shape)
    for group in op.groups:
        part = x[..., group]
        largest = np.abs(part).max(-1, keepdims=True).clip(min=2.0**-100)
        inputs[..., group] = np.rint(part * (127 / largest)) * largest.astype(np.float64) / 127
    by_feature = np.arange(len(op.weights)) // op.block_size
    zero_points = 0 if op.zero_points is None else op.zero_points.astype(int)[by_feature]
    return np.where(np.isfinite(x).all(-1, keepdims=True), 1, np.inf) * (
        np.nan_to_num(inputs) @ ((op.weights.astype(int) - zero_points) * op.scales[by_feature])
    )


def rotary(op, x, *angles):
    pairs = angles[0].shape[-1]
    angles = (np.broadcast_to(each, (*x.shape[:2], pairs)) for each in angles)
    attributes = {
        "num_heads": op.heads,
        "interleaved": int(op.interleaved),
        "rotary_embedding_dim": 2 * pairs,
    }
    return exactly("RotaryEmbedding", x, *angles, opset=23, **attributes).astype(np.float64)


def by_head(x, heads):
    return np.stack(np.split(x, heads, axis=2), axis=1)


def causal_attention(op, queries, keys, values, *rest):
    keys, values = by_head(keys, op.kv_heads), by_head(values, op.kv_heads)
    if op.cached:
        keys, values = np.concatenate([rest[0], keys], 2), np.concatenate([rest[1], values], 2)
    keys, values = (x.astype(np.float64).repeat(op.heads // op.kv_heads, 1) for x in (keys, values))
    tokens, total = queries.shape[1], keys.shape[2]
    seen = np.tri(tokens, total, total - tokens, bool) & (rest[-1][:, None, None] if op.masked else True)
    scores = np.where(seen, by_head(queries, op.heads) @ keys.swapaxes(2, 3) * op.scale, -np.inf)
    terms = np.where(seen[..., None], special.softmax(scores, -1)[..., None] * values[:, :, None], 0)
    return np.concatenate(list(terms.sum(3).swapaxes(0, 1)), axis=2)


# Ops that round nothing, or round as ONNX does, and so must give these very values.
EXACT = {
    "max_pool": lambda op, x: pool("MaxPool", op, x),
    "lookup": lambda op, x: np.roll(op.table, np.iinfo(x.dtype).min)[x],
    "pad": pad,
    "slice": lambda op, x, *others: x[tuple(op.rule([y.shape for y in (x, *others)]))],
    "copy": lambda op, x: x,
    # ONNX leaves open what NaN becomes.
    "quantize": lambda op, x: convert("QuantizeLinear", op, np.fmax(x, -np.inf)),
    "dequantize": lambda op, x: convert("DequantizeLinear", op, x),
    "compare": compare,
    "from_shapes": lambda op, *measured: op.rule(tuple(x.shape for x in measured)),
    "pointwise": pointwise,
    "take": lambda op, *inputs: exactly("GatherElements" if op.elements else "Gather", *inputs, axis=op.axis),
    "cache_append": lambda op, cache, new: exactly("Concat", cache, by_head(new, op.heads), axis=2),
    "cumsum": lambda op, x: exactly("CumSum", x, op.axis),
    "reduce": lambda op, x: np.take_along_axis(x, getattr(x, f"arg{op.function[:3]}")(-1, keepdims=True), -1),
}

# The real results of the others.
MEANINGS = {
    "conv": weighted,
    "conv_transpose": weighted,
    "fc": weighted,
    "matmul": matmul,
    "attention": attention,
    "avg_pool": lambda op, x: pool("AveragePool", op, real(x, op.x), count_include_pad=op.count_pads),
    "add": lambda op, x, y: real(x, op.x) + real(y, op.y),
    "mul": lambda op, x, y: real(x, op.x) * real(y, op.y) * op.alpha,
    "resize": resize,
    "requantize": lambda op, x: real(x, op.x),
    "concat": lambda op, *parts: np.concatenate(list(map(real, parts, op.parts)), op.axis),
    "gather": lambda op, indices: real(op.table, op.encoding)[indices],
    "softmax": softmax,
    "unnormalized_softmax": unnormalized_softmax,
    "layer_norm": layer_norm,
    "rms_norm": rms_norm,
    "block_fc": block_fc,
    "sinusoid": lambda op, x: getattr(np, op.function)(
        np.where(abs(x) <= 2**31, x.astype(np.float64), np.nan)
    ),
    "rotary": rotary,
    "causal_attention": causal_attention,
    "group_norm": group_norm,
    "activation": activation,
    "gate": lambda op, x: gate(
        op.gate, x.astype(np.float64), (-1,) + (1,) * (x.ndim - 1 - op.axis % max(x.ndim, 1))
    ),
    "arithmetic": lambda op, *operands: getattr(np, op.function)(*(x.astype(np.float64) for x in operands)),
}


def cells(names):
    return [(name, dtype) for name in names for dtype in TABLES.dtypes_of(name)]


def within_reach(name, dtype):
    """The samples, less those whose sums overflow or that have more spatial axes than ONNX Runtime takes."""
    limits = {"accumulator_bound": 2**31 - 1, "spatial_dims": 3}
    found = [
        c for c in cases(name, dtype) if all(c.op.facts().get(fact, 0) <= limits[fact] for fact in limits)
    ]
    assert len(found) >= min(10, len(cases(name, dtype)))
    return found


def test_every_op_has_an_oracle():
    assert sorted([*EXACT, *MEANINGS]) == sorted(TABLES.ops)


@pytest.mark.parametrize(("name", "dtype"), cells(EXACT))
def test_exact_results_are_the_oracles(name, dtype):
    for case in within_reach(name, dtype):
        wanted = np.asarray(EXACT[name](case.op, *case.inputs))
        assert case.expected.shape == wanted.shape, case.label
        np.testing.assert_array_equal(case.expected, wanted, case.label)


@pytest.mark.parametrize(("name", "dtype"), cells(MEANINGS))
def test_other_results_are_the_real_ones_rounded(name, dtype):
    for case in within_reach(name, dtype):
        last = case.op.context if name == "attention" else case.op
        with np.errstate(all="ignore"):
            exact = MEANINGS[name](case.op, *case.inputs)
            exact = np.asarray(np.clip(exact, *getattr(last, "clip", (-math.inf, math.inf))))
        assert case.expected.shape == exact.shape, case.label
        if last.out_dtype == "int32" and case.op.x.is_wide:  # It holds the accumulator modulo 2^32.
            exact = exact - np.rint((exact - case.expected) / 2**32) * 2**32
        if last.out_dtype in TABLES.dtypes:
            # ONNX Runtime's float32 sums are noise where the output scale is tiny.
            error = np.abs(case.expected - steps(exact, last.out)).max()
            # Steps of 16 bits also show GELU's polynomial, and a probability that rounds the other way.
            approximate = name == "attention" or getattr(last, "gate", None)
            noise = 0.01 if last.out_dtype in ("uint8", "int8") else 1 if approximate else 0.25
            assert error <= 0.5 + noise or last.out.scale < 1e-6, case.label
        else:
            finite = np.abs(exact) < 3e38
            slack = 2e-4 * np.abs(exact[finite]).max(initial=0)
            np.testing.assert_allclose(case.expected[finite], exact[finite], atol=slack, err_msg=case.label)
            assert np.isnan(case.expected[np.isnan(exact)]).all(), case.label


@pytest.mark.parametrize("name", [name for name in MEANINGS if "float32" in TABLES.dtypes_of(name)])
def test_float_kernels_keep_the_tolerance_that_they_state(name):
    tolerance = min(row.tolerance for row in TABLES.kernels if row.op == name and "float32" in row.dtypes)
    for case in cases(name, "float32"):
        if case.op.out_dtype == "float32":
            with np.errstate(all="ignore"):
                exact = np.asarray(MEANINGS[name](case.op, *case.inputs))
            finite = np.abs(exact) < 3e38
            error = np.abs(case.expected[finite] - exact[finite]).max(initial=0)
            assert error <= tolerance * np.abs(exact[finite]).max(initial=1), case.label


@pytest.mark.parametrize("curve", CURVES)
def test_a_gate_is_close_everywhere_and_exact_past_its_limit(curve):
    (case,) = (case for case in cases("gate", "float32") if case.label == f"{curve}, sweep")
    (x,) = case.inputs
    outside = np.abs(x) >= CURVES[curve].limit
    np.testing.assert_array_equal(case.expected[outside], np.maximum(x[outside], 0))
    assert np.abs(case.expected - ACTIVATIONS[curve](x.astype(np.float64))).max() < 1e-4


@pytest.mark.parametrize("function", ["sigmoid", "tanh", "elu", "softplus", "mish"])
def test_an_activation_keeps_its_precision_where_it_is_small(function):
    (case,) = (case for case in cases("activation", "float32") if case.label == f"{function}, sweep")
    np.testing.assert_allclose(case.expected, activation(case.op, *case.inputs), rtol=1e-6, atol=2e-33)


def test_fma_rounds_once():
    # The exact sum lies just past a float32 tie, onto which float64 would round it.
    a, b, c = np.float32(1 + 2**-12), np.float32(1 + 2**-12), np.float32(2**-60)
    assert Fraction(float(a)) * Fraction(float(b)) == 1 + Fraction(1, 2**11) + Fraction(1, 2**24)
    assert fma(np.array([a]), b, np.array([c])) == np.float32(1 + 2**-11 + 2**-23)
    assert fma(np.array([a]), b, np.array([-c])) == np.float32(1 + 2**-11)
