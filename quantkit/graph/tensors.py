"""Tensor types and shapes, and the check of a user's arrays against a model's inputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from quantkit.errors import DataError, ModelError

Dim = int | str | None
"""A fixed size, the name of a free one, or a free one with no name."""


@dataclass(frozen=True)
class TensorType:
    """None stands for unknown. A sequence, map or optional has only `container`."""

    dtype: np.dtype[Any] | None = None
    shape: tuple[Dim, ...] | None = None
    container: onnx.TypeProto | None = None

    @staticmethod
    def from_proto(proto: onnx.TypeProto) -> TensorType:
        if proto.WhichOneof("value") not in (None, "tensor_type"):
            return TensorType(container=onnx.TypeProto.FromString(proto.SerializeToString()))
        tensor = proto.tensor_type
        shape = tuple(map(_dim, tensor.shape.dim)) if tensor.HasField("shape") else None
        return TensorType(numpy_dtype(tensor.elem_type) if tensor.elem_type else None, shape)

    def to_value_info(self, name: str) -> onnx.ValueInfoProto:
        if self.container is not None:
            return onnx.helper.make_value_info(name, self.container)
        if self.dtype is None:
            return onnx.ValueInfoProto(name=name)
        element = onnx.helper.np_dtype_to_tensor_dtype(self.dtype)
        return onnx.helper.make_tensor_value_info(name, element, self.shape)

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    def without_sizes(self) -> TensorType:
        return TensorType(self.dtype, self.shape and (None,) * len(self.shape), self.container)

    def fits(self, shape: tuple[int, ...]) -> bool:
        return self.shape is None or (
            len(shape) == len(self.shape)
            and all(
                size == dim or not isinstance(dim, int) for size, dim in zip(shape, self.shape, strict=True)
            )
        )

    def __str__(self) -> str:
        dims = (
            "..." if self.shape is None else ", ".join("?" if dim is None else str(dim) for dim in self.shape)
        )
        return f"{self.dtype}[{dims}]"


class TensorInfo(NamedTuple):
    """An input or output of a model. None stands for unknown, and for what is not a tensor."""

    name: str
    shape: tuple[Dim, ...] | None
    dtype: np.dtype[Any] | None

    @staticmethod
    def of(value: onnx.ValueInfoProto, inferred: TensorType) -> TensorInfo:
        declared = TensorType.from_proto(value.type)
        dtype = inferred.dtype if declared.dtype is None else declared.dtype
        return TensorInfo(value.name, inferred.shape if declared.shape is None else declared.shape, dtype)


def unpack_nibbles(packed: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Each byte's low four bits and then its high ones, along a new last axis."""
    return np.stack([packed & 15, packed >> 4], axis=-1)


def numpy_dtype(element: int) -> np.dtype[Any]:
    try:
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element))
    except KeyError:
        raise ModelError(f"The model uses element type {element}, which onnx does not know.") from None


def _dim(dim: onnx.TensorShapeProto.Dimension) -> Dim:
    # Exporters also write a free size as -1 or "?".
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return dim.dim_param if isinstance(dim.dim_param, str) and dim.dim_param not in ("", "?") else None


@dataclass(frozen=True)
class Signature:
    """A model's inputs, in order."""

    inputs: Mapping[str, TensorType]

    def check(self, name: str, array: Any, where: str = "") -> None:
        """Raise a `DataError` unless `array` has the input's dtype and a shape that it allows.

        `where` places the array in the message, as in " in batch 3".
        """
        wanted, shape = self.inputs[name], tuple(array.shape)
        subject = f"Input {name!r}{where}"
        if wanted.dtype is not None and array.dtype != wanted.dtype and wanted.dtype.kind != "O":
            remedy = f"convert it with .astype(np.{wanted.dtype})"
            if array.dtype == np.uint8 and wanted.dtype.kind == "f":
                remedy = "these look like raw pixels: scale and normalise them as in training"
            elif array.dtype.kind in "US" and wanted.dtype.kind in "iu":
                remedy = "give the ids that the model's tokenizer makes of the text"
            raise DataError(f"{subject} is {array.dtype}, but the model takes {wanted}; {remedy}.")
        if not wanted.fits(shape):
            hint = _shape_hint(wanted, shape)
            raise DataError(f"{subject} has shape {shape}, but the model takes {wanted}{hint}.")

    def __str__(self) -> str:
        return ", ".join(f"{name!r} {kind}" for name, kind in self.inputs.items())


def _shape_hint(wanted: TensorType, shape: tuple[int, ...]) -> str:
    if wanted.fits((1, *shape)):
        return "; add a batch axis with x[None]"
    if len(shape) == 4 and wanted.fits((shape[0], shape[3], shape[1], shape[2])):
        return "; this looks like NHWC data for an NCHW model: use x.transpose(0, 3, 1, 2)"
    if len(shape) == 4 and wanted.fits((shape[0], shape[2], shape[3], shape[1])):
        return "; this looks like NCHW data for an NHWC model: use x.transpose(0, 2, 3, 1)"
    return ""
