"""The ops along the last axes: matmul, softmax, layer norm and reduce."""

from __future__ import annotations

import numpy as np

from quantkit.backends import operators as ops
from quantkit.backends.encoding import NO_CLIP
from quantkit.backends.native import _core
from quantkit.backends.native.builder import Attributes, Builder
from quantkit.backends.native.lowering.elementwise import product_attributes
from quantkit.backends.native.lowering.site import Lowered, Prepare, Site, storing
from quantkit.backends.native.tensor import Tensor, row_major


def _contiguous_rows(builder: Builder, x: Tensor, width: int) -> Tensor:
    x = x.broadcast((*x.shape[:-1], width))
    return x if x.is_contiguous_along(-1) else builder.dense(x, row_major(len(x.shape)))


def left_side(site: Site, x: Tensor, matrix: ops.Shape) -> Tensor:
    """With contiguous rows, broadcast to the product's batch of matrices of this shape."""
    return _contiguous_rows(site.builder, x, matrix[1]).broadcast(site.shape[:-2] + matrix)


def right_side(site: Site, y: Tensor, matrix: ops.Shape) -> Tensor:
    """Contiguous columns will do as well."""
    return y.broadcast(site.shape[:-2] + matrix) if y.is_contiguous_along(-2) else left_side(site, y, matrix)


def product_output(site: Site, y: Tensor) -> Tensor:
    """Where `y` is attention's values, this lays the heads side by side again, so joining them is free."""
    rank = len(site.shape)
    return site.output(y.order if y.order[-1] == rank - 1 else row_major(rank))


def matmul_attributes(op: ops.MatMul) -> Attributes:
    flags = {"real_inputs": op.x.is_float, "clips": not op.out.is_float or op.clip != NO_CLIP}
    return product_attributes(op) | flags


def matmul(op: ops.MatMul, prepare: Prepare) -> Lowered:
    kernel = prepare("matmul", matmul_attributes(op))

    def emit(site: Site) -> Tensor:
        x, y = site.inputs
        x, y = left_side(site, x, x.shape[-2:]), right_side(site, y, y.shape[-2:])
        out = product_output(site, y)
        site.builder.emit(kernel, out, x, y)
        return out

    return emit


def _along_rows(kernel: _core.Kernel, *, reduces: bool = False) -> Lowered:
    def emit(site: Site) -> Tensor:
        shape = site.inputs[0].shape if reduces else site.shape
        inputs = [_contiguous_rows(site.builder, x, shape[-1]) for x in site.inputs]
        out = site.output(row_major(len(shape)))
        site.builder.emit(kernel, out, *(x.broadcast(shape) for x in inputs))
        return out

    return emit


def softmax_attributes(op: ops.Softmax) -> Attributes:
    return storing(op.out) | {"masked": op.masked, "total": float(np.float32(1) / op.out.scale)}


def softmax(op: ops.Softmax, prepare: Prepare) -> Lowered:
    return _along_rows(prepare("softmax", softmax_attributes(op)))


def layer_norm(op: ops.LayerNorm, prepare: Prepare) -> Lowered:
    gain, shift = (np.ascontiguousarray(values, np.float32) for values in (op.gain, op.shift))
    constants: Attributes = {"width": gain.size, "gain": gain, "shift": shift, "epsilon": float(op.epsilon)}
    return _along_rows(prepare("layer_norm", constants))


def reduce(op: ops.Reduce, prepare: Prepare) -> Lowered:
    return _along_rows(prepare("reduce", {"maximum": op.function == "maximum"}), reduces=True)
