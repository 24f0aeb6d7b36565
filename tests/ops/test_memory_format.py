"""Channels-last in, channels-last out, whatever else the strides are."""

import numpy as np
import pytest

import quantkit as qk
from quantkit import QTensor, ops
from tests.ops.calls import CALLS, IDS, OUT, SHAPE, qtensor, weights
from tests.qdq_builder import normal

FORMATS = ["contiguous", "channels_last"]


def laid_out(x, memory_format):
    if memory_format == "contiguous":
        return x.copy()
    return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)


def assert_format(result, memory_format):
    """Down to the strides of axes that have one value."""
    data = result.data if isinstance(result, QTensor) else result
    assert data.strides == laid_out(data, memory_format).strides


@pytest.mark.parametrize("call", CALLS, ids=IDS)
def test_operators_keep_the_format_unless_told_otherwise(call):
    for given, other in (FORMATS, FORMATS[::-1]):
        x = qtensor().to(memory_format=given)
        kept, changed = call(x), call(x, memory_format=other)
        assert_format(kept, given)
        assert_format(changed, other)
        assert (kept == changed).all()


@pytest.mark.parametrize("memory_format", FORMATS)
@pytest.mark.parametrize(
    "shape", [SHAPE, (2, 3, 5), (2, 3, 2, 4, 5), (2, 1, 4, 5), (2, 3, 1, 1), (1, 3, 1, 4)]
)
def test_conversions_keep_the_format_even_where_only_strides_tell_it(shape, memory_format, cpu_backend):
    q = ops.quantize(
        laid_out(normal(*shape).astype(float), memory_format), 0.1, 0, "int8", backend=cpu_backend
    )
    for result in (q, ops.dequantize(q, backend=cpu_backend), q.copy(), q.to("uint8"), q < 0):
        assert_format(result, memory_format)


@pytest.mark.parametrize("memory_format", FORMATS)
def test_a_format_survives_a_step_with_one_channel_or_one_pixel(memory_format):
    x = qtensor().to(memory_format=memory_format)
    grey = ops.conv(x, weights(1, 4, 1, 1), **OUT)
    assert_format(ops.conv(grey, weights(3, 1, 1, 1), **OUT), memory_format)
    assert_format(ops.resize(ops.avg_pool(x, 6), 2), memory_format)


def test_a_single_value_per_sample_counts_as_contiguous():
    x = qtensor((2, 1, 1, 1)).to(memory_format="channels_last")
    assert_format(ops.conv(x, weights(3, 1, 1, 1), padding=1, **OUT), "contiguous")


def read_only(x):
    x.flags.writeable = False
    return x


VIEWS = {
    "sliced": lambda x: x[:, 1:, ::2, 1:5],
    "few channels": lambda x: x[:, :2, :, ::3],
    "reversed": lambda x: x[::-1, ::-1, :, ::-1],
    "broadcast over the batch": lambda x: np.broadcast_to(x[:1], x.shape),
    "broadcast over rows": lambda x: np.broadcast_to(x[:, :, :1], x.shape),
    "read-only": read_only,
}


@pytest.mark.parametrize("memory_format", FORMATS)
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_gives_a_dense_result_in_the_format_of_its_base(view, memory_format, cpu_backend):
    x = VIEWS[view](laid_out(normal(*SHAPE), memory_format))
    q = QTensor(VIEWS[view](laid_out(qtensor().data, memory_format)), 0.1)
    before = x.copy(), q.data.copy()
    results = (
        (ops.quantize(x, 0.125, 0, "int8", backend=cpu_backend).data, np.rint(x * 8)),
        (ops.dequantize(q, backend=cpu_backend), q.data * np.float32(0.1)),
        (ops.max_pool(q, 1, backend=cpu_backend).data, q.data),
        (q.copy().data, q.data),
    )
    for result, expected in results:
        np.testing.assert_array_equal(result, expected)
        assert_format(result, memory_format)
        assert result.flags.writeable
        assert not np.shares_memory(result, q.data)
    np.testing.assert_equal((x, q.data), before)


def test_broadcast_channels_say_nothing_so_the_result_is_contiguous():
    q = QTensor(np.broadcast_to(laid_out(qtensor().data, "channels_last")[:, :1], SHAPE), 1)
    assert_format(q.copy(), "contiguous")


@pytest.mark.parametrize("call", CALLS, ids=IDS)
def test_an_empty_batch_gives_an_empty_result(call):
    full = call(qtensor())
    if call.op == "concat":
        call = call._replace(arguments=(call.arguments[0][:0],))
    empty = call(qtensor()[:0])
    assert (empty.shape, empty.dtype) == ((0, *full.shape[1:]), full.dtype)


def test_empty_parts_and_slices():
    q = qtensor(axis=1)
    assert ops.slice(q, 1, 3, 1).shape == (2, 0, 6, 6)
    assert (ops.concat([qtensor()[:, :0], qtensor()], 1) == qtensor()).all()


def test_to_with_nothing_to_change_is_the_same_object():
    q = qtensor().to(memory_format="channels_last")
    assert q.to() is q.to("uint8", device="cpu", memory_format="channels_last") is q
    sliced = q[..., ::2]
    assert sliced.to() is sliced
    assert_format(sliced.to(memory_format="channels_last"), "channels_last")
    both = qtensor((2, 1, 4, 4))
    assert both.to(memory_format="channels_last") is both


def test_formats_that_mean_nothing_are_refused():
    with pytest.raises(qk.DataError, match="spatial axes"):
        qtensor((2, 3)).to(memory_format="channels_last")
    with pytest.raises(qk.QuantkitError, match="memory_format is 'nhwc'"):
        qtensor().copy(memory_format="nhwc")


def test_torch_tensors_come_in_without_a_copy_and_keep_their_format(torch):
    tensor = torch.from_numpy(qtensor().data).to(memory_format=torch.channels_last)
    q = QTensor(tensor, 0.1)
    assert q.data.ctypes.data == tensor.data_ptr()
    requantized = ops.quantize(tensor.float().requires_grad_(), 1, 0, torch.uint8)
    assert torch.from_numpy(requantized.data).is_contiguous(memory_format=torch.channels_last)
    np.testing.assert_array_equal(requantized.data, q.data)
