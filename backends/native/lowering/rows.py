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


def _contiguous_rows(builder: Builder, x: Tensor) -> Tensor:
    return x if x.is_contiguous_along(-1) else builder.dense(x, row_major(len(x.shape)))


def matmul(op: ops.MatMul, prepare: Prepare) -> Lowered:
    flags = {"real_inputs": op.x.is_float, "clips": not op.out.is_float or op.clip != NO_CLIP}
    kernel = prepare("matmul", product_attributes(op) | flags)

    def emit(site: Site) -> Tensor:
        builder, (x, y), rank = site.builder, site.inputs, len(site.shape)
        x = _contiguous_rows(builder, x)
        y = y if y.is_contiguous_along(-2) else _contiguous_rows(builder, y)
        x, y = (side.broadcast(site.shape[:-2] + side.shape[-2:]) for side in (x, y))
        # Where `y` is attention's values, this lays the heads side by side again, so joining them is free.
        out = site.output(y.order if y.order[-1] == rank - 1 else row_major(rank))
        builder.emit(kernel, out, x, y)
        return out

    return emit


def _along_rows(kernel: _core.Kernel, *, reduces: bool = False) -> Lowered:
    def emit(site: Site) -> Tensor:
        shape = site.inputs[0].shape if reduces else site.shape
        inputs = [_contiguous_rows(site.builder, x.broadcast(x.shape[:-1] + shape[-1:])) for x in site.inputs]
        out = site.output(row_major(len(shape)))
        site.builder.emit(kernel, out, *(x.broadcast(shape) for x in inputs))
        return out

    return emit


def softmax(op: ops.Softmax, prepare: Prepare) -> Lowered:
    total = float(np.float32(1) / op.out.scale)
    return _along_rows(prepare("softmax", storing(op.out) | {"masked": op.masked, "total": total}))


def layer_norm(op: ops.LayerNorm, prepare: Prepare) -> Lowered:
    gain, shift = (np.ascontiguousarray(values, np.float32) for values in (op.gain, op.shift))
    constants: Attributes = {"width": gain.size, "gain": gain, "shift": shift, "epsilon": float(op.epsilon)}
    return _along_rows(prepare("layer_norm", constants))


def reduce(op: ops.Reduce, prepare: Prepare) -> Lowered:
    return _along_rows(prepare("reduce", {"maximum": op.function == "maximum"}), reduces=True)
