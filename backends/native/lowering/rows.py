"""The ops along the last axes: matmul, softmax, attention, the norms and reduce."""

from __future__ import annotations

import numpy as np

from quantkit.backends import operators as ops
from quantkit.backends.encoding import NO_CLIP
from quantkit.backends.native import _core
from quantkit.backends.native.builder import Attributes
from quantkit.backends.native.lowering.elementwise import multiply_attributes
from quantkit.backends.native.lowering.site import Lowered, Prepare, Site, storing
from quantkit.backends.planning.strided import Strided, row_major


def _widened(site: Site, x: Strided, width: int) -> Strided:
    return site.builder.with_dense_rows(x.broadcast((*x.shape[:-1], width)))


def _left_side(site: Site, x: Strided, matrix: ops.Shape) -> Strided:
    """With contiguous rows, broadcast to the result's batch of matrices of this shape."""
    return _widened(site, x, matrix[1]).broadcast(site.shape[:-2] + matrix)


def _right_side(site: Site, y: Strided, matrix: ops.Shape) -> Strided:
    """Contiguous columns will do as well."""
    return y.broadcast(site.shape[:-2] + matrix) if y.is_contiguous_along(-2) else _left_side(site, y, matrix)


def _turned(x: Strided) -> Strided:
    return x.transpose((*range(x.rank - 2), x.rank - 1, x.rank - 2))


def _matmul_output(site: Site, y: Strided) -> Strided:
    """Where `y` is attention's values, this lays the heads side by side again, so joining them is free."""
    rank = len(site.shape)
    return site.output(y.order if y.order[-1] == rank - 1 else row_major(rank))


def _matmul_attributes(op: ops.MatMul) -> Attributes:
    return multiply_attributes(op) | {"clips": not op.out.is_float or op.clip != NO_CLIP}


def matmul(op: ops.MatMul, prepare: Prepare) -> Lowered:
    kernel = prepare("matmul", _matmul_attributes(op))

    def emit(site: Site) -> Strided:
        x, y = site.inputs
        x, y = _left_side(site, x, x.shape[-2:]), _right_side(site, y, y.shape[-2:])
        out = _matmul_output(site, y)
        site.builder.emit(kernel, out, x, y)
        return out

    return emit


def _along_rows(kernel: _core.Kernel, *, reduces: bool = False) -> Lowered:
    def emit(site: Site) -> Strided:
        shape = site.inputs[0].shape if reduces else site.shape
        inputs = [_widened(site, x, shape[-1]) for x in site.inputs]
        out = site.output(row_major(len(shape)))
        site.builder.emit(kernel, out, *(x.broadcast(shape) for x in inputs))
        return out

    return emit


def _softmax_attributes(op: ops.Softmax) -> Attributes:
    return storing(op.out) | {"masked": op.masked, "total": float(np.float32(1) / op.out.scale)}


def softmax(op: ops.Softmax, prepare: Prepare) -> Lowered:
    return _along_rows(prepare("softmax", _softmax_attributes(op)))


def unnormalized_softmax(op: ops.UnnormalizedSoftmax, prepare: Prepare) -> Lowered:
    return _along_rows(prepare("unnormalized_softmax", _softmax_attributes(op)))


def attention(op: ops.Attention, prepare: Prepare) -> Lowered:
    """The scores grow with the square of the sequence. Here they stay in cache, and out of the arena."""
    constants = _softmax_attributes(op.softmax) | {"dynamic": op.is_dynamic}
    if op.is_dynamic:
        constants["total"] = ops.PROBABILITY_STEPS
    for prefix, part in (("scoring", op.scores), ("mixing", op.context)):
        constants |= {f"{prefix}_{name}": value for name, value in _matmul_attributes(part).items()}
    kernel = prepare("attention" if op.softmax.normalizes else "unnormalized_attention", constants)

    def emit(site: Site) -> Strided:
        queries, keys, values, *masks = site.inputs
        height, width = site.shape[-2], values.shape[-2]  # A mask may be larger than the scores.
        queries = _left_side(site, queries, (height, queries.shape[-1]))
        if op.is_dynamic:  # Each key and each value is quantized as a row.
            keys = _turned(_left_side(site, _turned(keys), (width, keys.shape[-2])))
            values = _left_side(site, values, values.shape[-2:])
        else:
            keys = _right_side(site, keys, (keys.shape[-2], width))
            values = _right_side(site, values, values.shape[-2:])
        masks = [_left_side(site, mask, (height, width)) for mask in masks]
        out = _matmul_output(site, values)
        site.builder.emit(kernel, out, queries, keys, values, *masks)
        return out

    return emit


def _norm_attributes(op: ops.Norm) -> Attributes:
    gain = np.ascontiguousarray(op.gain, np.float32)
    return {"width": gain.size, "gain": gain, "epsilon": float(op.epsilon)}


def layer_norm(op: ops.LayerNorm, prepare: Prepare) -> Lowered:
    shift = np.ascontiguousarray(op.shift, np.float32)
    return _along_rows(prepare("layer_norm", _norm_attributes(op) | {"shift": shift}))


def rms_norm(op: ops.RmsNorm, prepare: Prepare) -> Lowered:
    return _along_rows(prepare("rms_norm", _norm_attributes(op)))


def reduce(op: ops.Reduce, prepare: Prepare) -> Lowered:
    function = ("minimum", "maximum", "magnitude").index(op.function)
    return _along_rows(prepare("reduce", {"function": function}), reduces=True)
