"""Reads a model's large weights straight from its file, and writes them one at a time.

Protobuf would hold each of them three times: in the file's bytes, in the proto, and in the array. So this
walks the few fields on the way to them, and leaves all else to protobuf, errors included.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from typing import BinaryIO

import onnx

LARGE = 16 << 10
_MAX_FIELDS = 100_000
"""In one message. Past that, protobuf is the faster."""

_VARINT, _SIZED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_GRAPH, _INITIALIZER, _RAW_DATA = (
    number << 3 | _SIZED
    for number in (
        onnx.ModelProto.GRAPH_FIELD_NUMBER,
        onnx.GraphProto.INITIALIZER_FIELD_NUMBER,
        onnx.TensorProto.RAW_DATA_FIELD_NUMBER,
    )
)


Raw = bytes | memoryview


def split_weights(stream: BinaryIO, mapped: memoryview | None = None) -> tuple[bytes, dict[int, Raw]]:
    """The file without the `raw_data` of large initializers, and that data by each initializer's position.

    Given the file `mapped`, the data are views of that.
    """
    weights: dict[int, Raw] = {}
    initializers = 0

    def copy(size: int, way: tuple[int, ...]) -> bytes:
        nonlocal initializers
        parts = []
        for key, head, length in _fields(stream, size):
            if key != way[0]:
                parts += [head, stream.read(length)]
            elif key == _RAW_DATA and mapped:
                weights[initializers - 1] = mapped[stream.tell() : stream.seek(length, io.SEEK_CUR)]
            elif key == _RAW_DATA:
                weights[initializers - 1] = stream.read(length)
            else:
                initializers += key == _INITIALIZER
                small = key == _INITIALIZER and length < LARGE
                inner = stream.read(length) if small else copy(length, way[1:])
                parts += [_encoded(key), _encoded(len(inner)), inner]
        return b"".join(parts)

    size = stream.seek(0, io.SEEK_END)
    stream.seek(0)
    try:
        return copy(size, (_GRAPH, _INITIALIZER, _RAW_DATA)), weights
    except ValueError:
        weights.clear()
        stream.seek(0)
        return stream.read(), {}


def join_weights(
    model: onnx.ModelProto, weights: Callable[[], Iterator[onnx.TensorProto]]
) -> Iterator[bytes]:
    """In pieces, the bytes that the model would have with these initializers."""
    before, after = _around(model.SerializeToString(deterministic=True), _GRAPH)
    first, last = _around(model.graph.SerializeToString(deterministic=True), _INITIALIZER)

    def graph() -> Iterator[bytes]:
        yield first
        for tensor in weights():
            content = tensor.SerializeToString(deterministic=True)
            yield from (_encoded(_INITIALIZER), _encoded(len(content)), content)
        yield last

    yield before + _encoded(_GRAPH) + _encoded(sum(map(len, graph())))
    yield from graph()
    yield after


def _around(message: bytes, key: int) -> tuple[bytes, bytes]:
    """The fields that come before this one, and those after it."""
    stream, before, after = io.BytesIO(message), list[bytes](), list[bytes]()
    for other, head, length in _fields(stream, len(message), most=len(message) + 1):
        content = head + stream.read(length)
        if other != key:
            (before if other < key else after).append(content)
    return b"".join(before), b"".join(after)


def _fields(stream: BinaryIO, size: int, most: int = _MAX_FIELDS) -> Iterator[tuple[int, bytes, int]]:
    """Each field's key, the bytes read of it so far, and how many the caller must still read."""
    for _ in range(most):
        if size == 0:
            return
        key, head = _varint(stream)
        if key & 7 in (_VARINT, _SIZED):
            value, more = _varint(stream)
            head, length = head + more, value if key & 7 == _SIZED else 0
        else:
            length = _FIXED_SIZES.get(key & 7, size)
        if (size := size - len(head) - length) < 0:
            raise ValueError("a field runs past its message")
        yield key, head, length
    raise ValueError("too many fields")


def _varint(stream: BinaryIO) -> tuple[int, bytes]:
    value, read = 0, b""
    while len(read) < 10 and (byte := stream.read(1)):
        value, read = value | (byte[0] & 0x7F) << 7 * len(read), read + byte
        if byte[0] < 0x80:
            return value, read
    raise ValueError("a number is cut off")


def _encoded(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encoded(value >> 7)
