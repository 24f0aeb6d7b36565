"""From a user's file or proto to a ModelProto and its tensors, with a plain error for each way that fails."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from quantkit.errors import ModelError
from quantkit.graph.tensors import numpy_dtype

MAX_PROTO_BYTES = (1 << 31) - 1
MAX_TENSOR_ELEMENTS = 1 << 35

_OTHER_FORMATS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the model; run `git lfs pull`",
    b"PK\x03\x04": "is a zip archive, such as a PyTorch checkpoint; export the model to ONNX",
    b"<!DOCTYPE": "is a web page; download the raw file",
}


def read_file(path: str | os.PathLike[str]) -> onnx.ModelProto:
    """The proto alone; `read_tensor` fetches external data."""
    try:
        if Path(path).exists() and not Path(path).is_file():
            raise ModelError(f"{path} is not a file; give the path of an .onnx file.")
        if Path(path).stat().st_size > MAX_PROTO_BYTES:
            raise ModelError(f"{path} is over ONNX's limit of 2 GB; save its weights as external data.")
        content = Path(path).read_bytes()
    except (OSError, ValueError) as error:
        raise ModelError(
            f"Cannot read {path}: {getattr(error, 'strerror', error)}. Check the path."
        ) from error
    if not content:
        raise ModelError(f"{path} is empty; export or download the model again.")
    for start, problem in _OTHER_FORMATS.items():
        if content.startswith(start):
            raise ModelError(f"{path} {problem}.")
    try:
        return onnx.ModelProto.FromString(content)
    except DecodeError as error:
        raise ModelError(
            f"{path} is truncated, damaged, nested too deeply or not ONNX; export or download it again."
        ) from error


def read_tensor(tensor: onnx.TensorProto, folder: Path | None) -> NDArray[Any]:
    """A read-only array. `folder` holds the model, or is None if the model came as a proto."""
    shape, dtype = tuple(tensor.dims), numpy_dtype(tensor.data_type)
    if min(shape, default=0) < 0 or math.prod(shape) > MAX_TENSOR_ELEMENTS:
        raise ModelError(f"Tensor {tensor.name!r} has shape {shape}; the limit is 2^35 elements.")
    try:
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            array = onnx.numpy_helper.to_array(tensor)
        elif dtype.isbuiltin == 1:
            array = np.frombuffer(external_bytes(tensor, folder), dtype.newbyteorder("<")).reshape(shape)
        else:  # Types under a byte wide are packed, and onnx knows how.
            raw = external_bytes(tensor, folder)
            array = onnx.numpy_helper.to_array(
                onnx.TensorProto(dims=shape, data_type=tensor.data_type, raw_data=raw)
            )
    except (ValueError, TypeError, OverflowError) as error:
        raise ModelError(
            f"Tensor {tensor.name!r} is declared as {dtype}{list(shape)}, but its data disagrees ({error}); "
            "export the model again."
        ) from error
    array.flags.writeable = False
    return array


def external_bytes(tensor: onnx.TensorProto, folder: Path | None) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    subject = f"The data of tensor {tensor.name!r} is in {location!r}"
    if folder is None:
        raise ModelError(f"{subject}, but the model came without a folder; pass its path instead.")
    file = Path(os.path.realpath(folder / location))
    # Model hubs' caches link a model and its data, side by side, into one folder of blobs.
    linked = {Path(os.path.realpath(model)).parent for model in folder.glob("*.onnx") if model.is_symlink()}
    inside = not Path(location).is_absolute() and ".." not in Path(location).parts
    if not (inside and (file.is_relative_to(os.path.realpath(folder)) or file.parent in linked)):
        raise ModelError(f"{subject}, which leaves the model's folder; keep the data beside the model.")
    if not file.is_file():
        raise ModelError(f"{subject}, which is missing; copy that file into {folder} too.")
    offset = int(entries.get("offset", 0))
    available = file.stat().st_size - offset
    length = int(entries.get("length", available))
    if offset < 0 or not 0 <= length <= available:
        raise ModelError(f"{subject}, which is shorter than the model says; download it again.")
    try:
        with file.open("rb") as stream:
            stream.seek(offset)
            return stream.read(length)
    except OSError as error:
        raise ModelError(f"{subject}, which cannot be read: {error.strerror}.") from error
