"""Quantize ONNX models to int8 and run them, with the same bytes on every backend."""

from quantkit.capabilities.matrix import capabilities
from quantkit.errors import (
    BackendUnavailableError,
    DataError,
    FallbackWarning,
    KernelError,
    ModelError,
    QuantkitError,
    UnsupportedOperatorError,
)

__all__ = [
    "BackendUnavailableError",
    "DataError",
    "FallbackWarning",
    "KernelError",
    "ModelError",
    "QuantkitError",
    "UnsupportedOperatorError",
    "capabilities",
]
