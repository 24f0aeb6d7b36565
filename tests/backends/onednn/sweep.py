"""Random layers and the standard samples, against the reference."""

import math
from contextlib import suppress
from dataclasses import replace
from itertools import islice

import numpy as np

import quantkit as qk
from quantkit.backends.activation import Activation
from quantkit.backends.encoding import FLOAT, INT32, NO_CLIP, Encoding
from quantkit.backends.interface import Call, Segment
from quantkit.backends.onednn.primitives import Primitive
from quantkit.backends.operators import (
    AvgPool,
    Concat,
    Conv,
    ConvTranspose,
    Dequantize,
    Fc,
    MatMul,
    MaxPool,
    Quantize,
    Slice,
)
from quantkit.backends.samples import cases
from quantkit.backends.samples.proof import fault
from quantkit.backends.samples.sampler import WIDTHS, Case, Sampler, window
from quantkit.backends.window import Window

MATRIX = qk.capabilities()


def weighted(sample, kind, shape, weights, **changes):
    """A layer with random weights whose outputs seldom saturate. `weights` is a shape or an array."""
    weights = np.array(sample.tensor(weights, "int8")) if isinstance(weights, tuple) else weights
    channels = len(weights)
    fields = {
        "x": sample.encoding(),
        "weights": weights,
        "w": Encoding.of("int8", sample.rng.uniform(0.005, 0.015, channels), axis=0),
        "bias": sample.rng.integers(-5000, 5000, channels).astype(np.int32),
        "out": sample.encoding(0.07 * math.sqrt(weights[0].size)),
    }
    op = kind(**fields | changes)
    residual = [sample.tensor(op.output_shape(shape), op.residual.dtype)] if op.residual else []
    label = f"{op.name} {shape} by {weights.shape} {getattr(op, 'window', '')}"
    return Case(label, op, (sample.tensor(shape), *residual))


def _pick(sample, *choices):
    return choices[sample.rng.integers(len(choices))]


def _window(sample, rank, dilations):
    def each(*choices):
        return tuple(_pick(sample, *choices) for _ in range(rank))

    pads = tuple(zip(each(0, 0, 1, 1, 2, 4), each(0, 0, 1, 1, 2, 3), strict=True))
    return Window(each(1, 1, 2, 3, 3, 5, 7), each(1, 1, 2, 3), each(*dilations), pads)


def _image(sample, channels):
    rank = _pick(sample, 1, 2, 2, 2, 2, 3)
    return (_pick(sample, 1, 1, 2), channels, *sample.rng.integers(1, (90, 24, 7)[rank - 1], rank).tolist())


def _epilogue(sample, channels, residuals=True):
    x = _pick(sample, sample.encoding(), sample.exact(0.03, 0), sample.exact(0.03, 0))
    stored = {"clip": _pick(sample, NO_CLIP, (0, math.inf), (0, 6))}
    stored |= _pick(sample, {}, {}, {"out": FLOAT}, {"out": sample.exact(0.2, 0)})
    gate = Activation.of("hard_swish", *sample.rng.uniform(-2, 2, (2, _pick(sample, 1, channels))))
    choices = [stored, stored | {"gate": gate}]
    if residuals:
        added = (sample.encoding(0.1), sample.exact(0.1, 0), FLOAT)
        choices += [{"out": INT32}, *(stored | {"residual": residual} for residual in added)]
    return {"x": x} | _pick(sample, *choices)


def _conv(sample, kind=Conv):
    width, narrow = _pick(sample, *WIDTHS), sample.rng.integers(1, 20, 2).tolist()
    dense = (1, width, _pick(sample, *WIDTHS))
    groups, inputs, outputs = _pick(sample, dense, dense, (width, 1, 1), (_pick(sample, 2, 3, 8), *narrow))
    shape = _image(sample, groups * inputs)
    if kind is ConvTranspose:
        shape = (*shape[:2], *(1 + size // 4 for size in shape[2:4]))
    window = _window(sample, len(shape) - 2, (1, 1, 1, 1, 2, 4))
    weights = (groups * outputs, inputs, *window.kernel)
    epilogue = _epilogue(sample, groups * outputs, residuals=kind is Conv)
    return weighted(sample, kind, shape, weights, window=window, groups=groups, **epilogue)


def _conv_transpose(sample):
    return _conv(sample, ConvTranspose)


def _fc(sample):
    rows, inputs, outputs = (_pick(sample, 1, 300, *WIDTHS) for _ in range(3))
    return weighted(sample, Fc, (rows, inputs), (outputs, inputs), **_epilogue(sample, outputs))


def _matmul(sample):
    rows, columns = (_pick(sample, 1, 197, *WIDTHS) for _ in range(2))
    depth = _pick(sample, 197, 1500, *WIDTHS)
    ends = (sample.exact(0.05, offset) for offset in (0, 128, 255))
    x, y = sample.rng.choice([sample.encoding(), *ends], 2)
    op = MatMul(x=x, y=y, out=_pick(sample, FLOAT, sample.encoding(0.3 * depth**0.5)))
    shapes = ((*_pick(sample, (), (3,), (2, 1)), *matrix) for matrix in ((rows, depth), (depth, columns)))
    inputs = tuple(map(sample.tensor, shapes))
    return Case(f"matmul {inputs[0].shape} by {inputs[1].shape}, {x}, {y}", op, inputs)


def _pool(sample):
    shape = _image(sample, _pick(sample, *WIDTHS))
    window = replace(_window(sample, len(shape) - 2, (1,)), ceil_mode=_pick(sample, False, True))
    mean = AvgPool(x=sample.encoding(), out=sample.encoding(), window=window)
    op = _pick(sample, MaxPool(element=sample.dtype, window=window), mean, replace(mean, count_pads=True))
    return Case(f"{op.name} {shape} {window}", op, (sample.tensor(shape),))


def _per_axis(sample):
    shape = _image(sample, _pick(sample, *WIDTHS))
    axis = int(sample.rng.integers(len(shape)))
    scales = sample.rng.uniform(0.02, 0.08, shape[axis])
    encoding = Encoding.of(sample.dtype, scales, sample.tensor((shape[axis],)), axis)
    floats = sample.any_layout(sample.rng.normal(0, 3, shape).astype(np.float32))
    op, x = _pick(sample, (Quantize, floats), (Dequantize, sample.tensor(shape)))
    return Case(f"{op.name} {shape} on axis {axis}", op(encoding=encoding), (x,))


def random_cases(seed):
    samplers = [Sampler("uint8", seed), Sampler("int8", seed + 1)]
    while True:
        sample = samplers[samplers[0].rng.integers(2)]
        try:
            case = _pick(sample, *[_conv] * 5, _conv_transpose, _fc, _matmul, _pool, _pool, _per_axis)(sample)
            case.op.output_shape(*(x.shape for x in case.inputs))
        except qk.DataError:
            continue  # The window does not fit.
        yield case


def huge_accumulators():
    """Dot products far past 2^24 that count: they reach a float output, or the bias cancels them."""
    sample, depth = Sampler("uint8"), 3000
    weights = sample.rng.integers(60, 128, (19, depth)).astype(np.int8)
    weights[::2] *= -1
    unsigned = sample.exact(0.03, 0)
    cancelling = (-127.5 * weights.sum(axis=1)).astype(np.int32)
    image = {"window": Window((3, 3), (1, 1), (1, 1), ((1, 1), (1, 1)))}
    for rows in (1, 5):
        yield weighted(sample, Fc, (rows, depth), weights, x=unsigned, out=FLOAT)
        yield weighted(sample, Fc, (rows, depth), weights, out=FLOAT, residual=sample.encoding(0.1))
        yield weighted(sample, Fc, (rows, depth), weights, x=unsigned, bias=cancelling)
        yield weighted(sample, Fc, (rows, depth), weights, x=unsigned, residual=FLOAT)
        yield weighted(
            sample, Fc, (rows, depth), weights, x=unsigned, out=FLOAT, gate=Activation.of("hard_swish")
        )
        yield weighted(sample, Fc, (rows, depth), weights, x=unsigned, out=INT32)
    kernels = weights[:18, :2997].reshape(18, 333, 3, 3)
    yield weighted(sample, Conv, (2, 333, 4, 5), kernels, residual=sample.encoding(0.1), **image)
    yield weighted(sample, Conv, (1, 666, 3, 3), kernels, x=unsigned, out=FLOAT, groups=2, **image)


def every_unrolling():
    """oneDNN unrolls over pixels and vectors of channels, and a few such shapes run out of registers."""
    sample = Sampler("uint8")
    for pixels in range(1, 16):
        yield weighted(sample, Fc, (pixels, 8), (192, 8))
        for channels in (8, 16):
            one_each = {"window": window((3,), pad=1), "groups": channels, "residual": sample.encoding()}
            yield weighted(sample, Conv, (1, channels, pixels), (channels, 1, 3), **one_each)


def dilated_and_padded():
    """With AMX, oneDNN miscomputes the first, and corrupts the heap in the second."""
    sample = Sampler("uint8")
    planar = Window((5, 2), (1, 2), (2, 1), ((4, 0), (4, 3)))
    solid = Window((1, 3, 3), (3, 1, 1), (4, 1, 1), ((2, 2), (0, 1), (0, 3)))
    unsigned = sample.exact(0.03, 0)
    yield weighted(sample, Conv, (2, 96, 15, 13), (63, 96, 5, 2), window=planar, x=unsigned, out=INT32)
    for x in (unsigned, sample.encoding()):
        yield weighted(sample, Conv, (1, 130, 6, 5, 6), (48, 130, 1, 3, 3), window=solid, x=x)


def large_copies():
    """Copies into and out of tensors with gaps, at sizes where a reorder splits its loops."""
    sample = Sampler("uint8")
    case = weighted(sample, Conv, (1, 54, 13, 46, 46), (54, 1, 1, 1, 1), window=window((1, 1, 1)), groups=54)
    yield replace(case, inputs=(channels_last(case.inputs[0]),))
    for height, width in ((193, 249), (139, 211), (241, 138), (163, 215), (129, 270), (256, 128)):
        for groups, inputs, outputs in ((3, 1, 2), (2, 3, 1), (1, 1, 4)):
            shape, weights = (1, groups * inputs, height, width), (groups * outputs, inputs, 1, 1)
            case = weighted(sample, Conv, shape, weights, window=window((1, 1)), groups=groups)
            yield replace(case, inputs=(channels_last(case.inputs[0]),))
        x = sample.tensor((height, width))
        product = MatMul(x=sample.encoding(), y=sample.encoding(), out=FLOAT)
        yield Case(f"matmul {x.shape}", product, (x, sample.tensor((width, 3))))
        column = Slice(element="uint8", rule=lambda shapes: np.s_[:, :, 2:3])
        yield Case(f"slice {x.shape}", column, (sample.tensor((height, width, 8)),))
        join = Concat(parts=(product.x,) * 2, out=product.x, axis=2)
        yield Case(f"concat {x.shape}", join, tuple(sample.tensor((height, width, n)) for n in (1, 7)))


def channels_last(x):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)


def whole_windows(batch):
    """Windows as large as their input, for which oneDNN prefers other primitives from some batch size."""
    sample = Sampler("uint8")
    for channels, *size in ((64, 7, 7), (64, 4, 4, 4), (96, 49), (512, 1, 1), (3, 32, 32)):
        shape, whole = (batch, channels, *size), window(tuple(size))
        for changes in ({}, {"out": FLOAT}, {"out": INT32}, {"residual": sample.encoding()}):
            yield weighted(sample, Conv, shape, (64, channels, *size), window=whole, **changes)
        yield weighted(
            sample, ConvTranspose, (batch, channels, *(1 for _ in size)), (2, channels, *size), window=whole
        )
        yield Case(f"max_pool {shape}", MaxPool(element="uint8", window=whole), (sample.tensor(shape),))
        mean = AvgPool(x=sample.encoding(), out=sample.encoding(), window=whole)
        yield Case(f"avg_pool {shape}", mean, (sample.tensor(shape),))


def at_batch_size(selection, batch):
    """Those of the small cases that still make sense with this many samples."""
    for case in selection:
        first = case.inputs[0]
        if not first.ndim or max(x.size for x in (*case.inputs, case.expected)) > 3000 * len(first):
            continue
        picks = np.arange(batch) % len(first)
        inputs = tuple(x[picks] if x.ndim == first.ndim and len(x) == len(first) else x for x in case.inputs)
        with suppress(qk.DataError):
            case.op.output_shape(*(x.shape for x in inputs))
            yield Case(f"{case.label}, batch of {batch}", case.op, inputs)


def standard_cases():
    for row in MATRIX.tables.kernels:
        for dtype in row.dtypes if row.backend == "onednn" else ():
            yield from (case for case in cases(row.op, dtype) if not row.broken(case.op.facts()))


def single(op, inputs=1):
    names = tuple(f"x{index}" for index in range(inputs))
    return Segment((Call(op, f"onednn.{op.name}", names, "y", "the node"),), names, ("y",))


def implementations(case):
    plan = MATRIX.backend("onednn").compile(single(case.op, len(case.inputs)), 2).plan(case.inputs)
    return [step.implementation for _, step in plan.steps if isinstance(step, Primitive)]


def faults(selection):
    for case in selection:
        try:
            if wrong := fault(MATRIX.backend("onednn"), f"onednn.{case.op.name}", case):
                yield wrong
        except qk.KernelError as error:
            yield f"{case.label}: {error}"


def beyond_the_samples(seed, count):
    chosen = [*huge_accumulators(), *every_unrolling(), *dilated_and_padded()]
    return [*chosen, *islice(random_cases(seed), count)]
