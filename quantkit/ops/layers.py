"""Operators on quantized tensors. Arguments that are not about quantization are torch.nn.functional's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from quantkit.backends.encoding import Encoding
from quantkit.backends.operators import Add, AvgPool, Concat, Conv, Fc, MaxPool
from quantkit.errors import DataError, OptionError
from quantkit.ops.arguments import checked_encoding, window_from
from quantkit.ops.calling import as_array, call, moved
from quantkit.ops.formats import PRESERVE
from quantkit.ops.tensor import QTensor, encoding_of, real_values, wrap
from quantkit.runtime.dispatch import AUTO

Sizes = int | Sequence[int]


def conv(
    x: QTensor,
    w: QTensor,
    bias: Any = None,
    *,
    out_scale: float,
    out_zero_point: int,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    backend: str = AUTO,
    fallback: str | None = None,
    memory_format: str = PRESERVE,
) -> QTensor:
    """`w` is (out channels, in channels / groups, *kernel). `bias` is real, or int32 accumulator steps."""
    fields = _weighted(x, w, bias, out_scale, out_zero_point)
    if len(w.shape) != len(x.shape):
        raise DataError(f"x and w need as many axes as each other, but have shapes {x.shape} and {w.shape}.")
    if not isinstance(groups, int | np.integer) or groups < 1 or w.shape[0] % groups:
        raise OptionError(f"groups is {groups!r}; it must divide the {w.shape[0]} output channels.")
    op = Conv(
        **fields, window=window_from(x.shape, w.shape[2:], stride, padding, dilation), groups=int(groups)
    )
    return wrap(call(op, [x.data], backend, fallback, memory_format), op.out)


def fc(
    x: QTensor,
    w: QTensor,
    bias: Any = None,
    *,
    out_scale: float,
    out_zero_point: int,
    backend: str = AUTO,
    fallback: str | None = None,
    memory_format: str = PRESERVE,
) -> QTensor:
    """x @ w.T + bias, on the last axis. `bias` is real, or int32 accumulator steps."""
    op = Fc(**_weighted(x, w, bias, out_scale, out_zero_point))
    if len(w.shape) != 2:
        raise DataError(f"w must be (out features, in features), but has shape {w.shape}.")
    return wrap(call(op, [x.data], backend, fallback, memory_format), op.out)


def max_pool(
    x: QTensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    *,
    backend: str = AUTO,
    fallback: str | None = None,
    memory_format: str = PRESERVE,
) -> QTensor:
    """The result keeps the input's encoding, which may differ by sample or by channel."""
    encoding = encoding_of(x, "x")
    if encoding.axis not in (None, 0, 1):
        raise DataError(f"x has scales along axis {encoding.axis}, which pooling would mix; requantize it.")
    window = window_from(
        x.shape, kernel_size, kernel_size if stride is None else stride, padding, dilation, ceil_mode
    )
    op = MaxPool(element=encoding.dtype, window=window)
    return wrap(call(op, [x.data], backend, fallback, memory_format), encoding)


def avg_pool(
    x: QTensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    out_scale: float | None = None,
    out_zero_point: int | None = None,
    backend: str = AUTO,
    fallback: str | None = None,
    memory_format: str = PRESERVE,
) -> QTensor:
    """The result keeps the input's scale and zero point unless others are given."""
    encoding = encoding_of(x, "x", per_tensor=True)
    window = window_from(
        x.shape, kernel_size, kernel_size if stride is None else stride, padding, 1, ceil_mode
    )
    out = _output(encoding, out_scale, out_zero_point)
    op = AvgPool(x=encoding, out=out, window=window, count_pads=bool(count_include_pad))
    return wrap(call(op, [x.data], backend, fallback, memory_format), out)


def add(
    x: QTensor,
    y: QTensor,
    *,
    out_scale: float,
    out_zero_point: int,
    backend: str = AUTO,
    fallback: str | None = None,
    memory_format: str = PRESERVE,
) -> QTensor:
    """x + y, broadcast as in NumPy."""
    first, second = encoding_of(x, "x", per_tensor=True), encoding_of(y, "y", per_tensor=True)
    op = Add(x=first, y=second, out=_output(first, out_scale, out_zero_point))
    return wrap(call(op, [x.data, y.data], backend, fallback, memory_format), op.out)


def concat(
    tensors: Sequence[QTensor],
    axis: int = 0,
    *,
    out_scale: float | None = None,
    out_zero_point: int | None = None,
    backend: str = AUTO,
    fallback: str | None = None,
    memory_format: str = PRESERVE,
) -> QTensor:
    """Tensors that share a scale and zero point keep them; any others need the output's."""
    if not isinstance(tensors, Sequence) or not tensors or not isinstance(axis, int | np.integer):
        raise DataError("concat takes a list of at least one QTensor, and a whole number for its axis.")
    parts = [encoding_of(q, "each tensor", per_tensor=True) for q in tensors]
    if None in (out_scale, out_zero_point) and not all(part.same_as(parts[0]) for part in parts):
        raise DataError("The tensors differ in scale, zero point or type; give out_scale and out_zero_point.")
    out = _output(parts[0], out_scale, out_zero_point)
    Concat(parts=tuple(parts), out=out, axis=axis).output_shape(*(q.shape for q in tensors))
    filled = [q for q in tensors if q.data.size] or tensors  # Kernels take no empty input.
    op = Concat(parts=tuple(encoding_of(q, "each tensor") for q in filled), out=out, axis=int(axis))
    return wrap(call(op, [q.data for q in filled], backend, fallback, memory_format), out)


def _output(x: Encoding, scale: float | None, zero_point: int | None) -> Encoding:
    stated = (x.scale if scale is None else scale, x.zero_point if zero_point is None else zero_point)
    return checked_encoding(x.dtype, *stated, None, ())


def _weighted(x: QTensor, w: QTensor, bias: Any, out_scale: float, out_zero_point: int) -> dict[str, Any]:
    x_encoding, w_encoding = encoding_of(x, "x", per_tensor=True), encoding_of(w, "w")
    if w.axis not in (None, 0) or len(w.shape) < 2 or 0 in w.shape:
        raise DataError(
            f"w needs output channels, and any scales, on axis 0; got {w.shape} with axis={w.axis}."
        )
    channels = w.shape[0]
    w_encoding = Encoding.of(w_encoding.dtype, np.broadcast_to(w.scale, channels), w.zero_point, axis=0)
    steps = np.zeros(channels, np.int32) if bias is None else bias
    if isinstance(steps, QTensor) or (steps := moved(as_array(steps, "bias"), "cpu")).dtype != np.int32:
        steps = moved(real_values(steps, "bias", AUTO, None), "cpu")
    if steps.shape != (channels,):
        raise DataError(f"bias needs one value for each of {channels} channels, but has shape {steps.shape}.")
    if steps.dtype != np.int32:
        steps = np.rint(steps / (float(x.scale) * w_encoding.scale.astype(np.float64)))
        if not np.abs(steps).max() < 1 << 31:
            raise DataError("bias is not finite, or overflows int32 at these scales; give w a larger scale.")
    return {
        "x": x_encoding,
        "weights": np.ascontiguousarray(moved(w.data, "cpu")),
        "w": w_encoding,
        "bias": steps.astype(np.int32),
        "out": _output(x_encoding, out_scale, out_zero_point),
    }
