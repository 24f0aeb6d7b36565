"""Reads an ONNX file and its tensors, with a plain error for each way that this fails."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from quantkit.errors import ModelError
from quantkit.file_kinds import HEAD_BYTES, ONNX, file_kind, misplaced
from quantkit.graph.files.mapping import MappedFiles
from quantkit.graph.files.wire import LARGE, Raw, split_weights
from quantkit.graph.tensors import numpy_dtype

MAX_PROTO_BYTES = (1 << 31) - 1
MAX_TENSOR_ELEMENTS = 1 << 35

_LFS_POINTER = b"version https://git-lfs"


def read_file(
    path: str | os.PathLike[str], mapped: MappedFiles | None = None
) -> tuple[onnx.ModelProto, dict[int, Raw]]:
    """The proto, and by position the data taken out of its large initializers. External data stays unread."""
    try:
        if Path(path).exists() and not Path(path).is_file():
            raise ModelError(f"{path} is not a file; give the path of an .onnx file.")
        if Path(path).stat().st_size > MAX_PROTO_BYTES:
            with Path(path).open("rb") as stream:
                _refuse_other_kinds(stream.read(HEAD_BYTES), str(path))
            raise ModelError(f"{path} is over ONNX's limit of 2 GB; save its weights as external data.")
        with Path(path).open("rb") as stream:
            content, weights = split_weights(stream, mapped.view(Path(path)) if mapped else None)
    except (OSError, ValueError) as error:
        raise ModelError(
            f"Cannot read {path}: {getattr(error, 'strerror', error)}. Check the path."
        ) from error
    return _parsed(content, str(path)), weights


def read_bytes(model: bytes) -> tuple[onnx.ModelProto, dict[int, Raw]]:
    """As `read_file`, for a file's content."""
    content, weights = split_weights(io.BytesIO(model))
    return _parsed(content, "The bytes object"), weights


def _parsed(content: bytes, subject: str) -> onnx.ModelProto:
    if not content:
        raise ModelError(f"{subject} is empty; export or download the model again.")
    try:
        model = onnx.ModelProto.FromString(content)
    except DecodeError as error:
        _refuse_other_kinds(content, subject)
        raise ModelError(
            f"{subject} is truncated, damaged, nested too deeply or not ONNX; export or download it again."
        ) from error
    if not model.HasField("graph"):  # Other files may parse by chance.
        _refuse_other_kinds(content, subject)
    return model


def _refuse_other_kinds(content: bytes, subject: str) -> None:
    if (kind := file_kind(content)) and kind is not ONNX:
        remedy = "give an .onnx file, and check the order of the arguments"
        raise ModelError(f"{subject} {misplaced(kind, 'an ONNX model', 'model', remedy)}.")


class TensorReader:
    """Reads the tensors of the model at `path`, which is None if the model came as a proto."""

    def __init__(self, path: Path | None, mapped: MappedFiles | None = None) -> None:
        self._path, self._mapped = path, mapped
        self._data_files: dict[str, Path] = {}

    @property
    def files(self) -> tuple[Path, ...]:
        """The model's own file, and each one that data was read from."""
        return (self._path, *self._data_files.values()) if self._path else ()

    def array(self, tensor: onnx.TensorProto, raw: Raw | None = None) -> NDArray[Any]:
        """A read-only array. `raw` is data that `read_file` took out of the tensor."""
        shape, dtype = tuple(tensor.dims), numpy_dtype(tensor.data_type)
        check_shape(tensor.name, shape)
        try:
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                raw = self.external_bytes(tensor)
            if raw is None:
                array = onnx.numpy_helper.to_array(tensor)
            elif dtype.isbuiltin == 1:
                array = np.frombuffer(raw, dtype).reshape(shape)
            else:  # Types under a byte wide are packed, and onnx knows how.
                array = onnx.numpy_helper.to_array(
                    onnx.TensorProto(dims=shape, data_type=tensor.data_type, raw_data=bytes(raw))
                )
        except (ValueError, TypeError, OverflowError) as error:
            raise ModelError(
                f"Tensor {tensor.name!r} is declared as {dtype}{list(shape)}, but its data disagrees "
                f"({error}); export the model again."
            ) from error
        array.flags.writeable = False
        return array

    def external_bytes(self, tensor: onnx.TensorProto) -> Raw:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        subject = f"The data of tensor {tensor.name!r} is in {location!r}"
        declared = math.prod(tensor.dims) * numpy_dtype(tensor.data_type).itemsize
        try:
            with (file := self._data_file(location, subject)).open("rb") as stream:
                offset = int(entries.get("offset", 0))
                available = stream.seek(0, os.SEEK_END) - offset
                length = int(entries.get("length", min(declared, available)))
                if offset < 0 or not 0 <= length <= available:
                    raise ModelError(f"{subject}, which is shorter than the model says; download it again.")
                if length > declared:
                    raise ValueError(f"{length:,} bytes for a tensor of {declared:,}")
                if self._mapped and length >= LARGE and (view := self._mapped.view(file)):
                    return view[offset : offset + length]
                stream.seek(offset)
                return stream.read(length)
        except OSError as error:
            raise ModelError(f"{subject}, which cannot be read: {error.strerror}.") from error
        except (ValueError, TypeError) as error:
            raise ModelError(
                f"{subject}, at a place that makes no sense ({error}); export it again."
            ) from error

    def _data_file(self, location: str, subject: str) -> Path:
        if location in self._data_files:
            return self._data_files[location]
        if self._path is None:
            raise ModelError(f"{subject}, but the model came without a folder; pass its path instead.")
        folder = self._path.parent
        file, model = (Path(os.path.realpath(path)) for path in (folder / location, self._path))
        inside = not Path(location).is_absolute() and ".." not in Path(location).parts
        # Model hubs' caches link a model and its data, side by side, into one folder of blobs.
        if not (inside and (file.is_relative_to(os.path.realpath(folder)) or file.parent == model.parent)):
            raise ModelError(f"{subject}, which leaves the model's folder; keep the data beside the model.")
        if not file.is_file():
            raise ModelError(f"{subject}, which is missing; copy that file into {folder} too.")
        with file.open("rb") as stream:
            if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise ModelError(f"{subject}, which is a Git LFS pointer; run `git lfs pull`.")
        return self._data_files.setdefault(location, file)


def check_shape(name: str, shape: Sequence[int]) -> None:
    if min(shape, default=0) < 0 or math.prod(shape) > MAX_TENSOR_ELEMENTS:
        raise ModelError(f"Tensor {name!r} has shape {tuple(shape)}; the limit is from 0 to 2^35 elements.")
