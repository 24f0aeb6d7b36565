"""Quantize ONNX models to int8 and run them, with the same bytes on every backend."""

from importlib import import_module
from typing import TYPE_CHECKING

from quantkit.capabilities.matrix import capabilities
from quantkit.errors import (
    BackendUnavailableError,
    BudgetError,
    DataError,
    FallbackWarning,
    KernelError,
    ModelError,
    QuantkitError,
    QuantkitWarning,
    UnsupportedOperatorError,
)

if TYPE_CHECKING:
    from quantkit import data, ops
    from quantkit.ops.tensor import QTensor
    from quantkit.quantizer import Budget, QuantizedModel, quantize
    from quantkit.report.measure import compare
    from quantkit.runtime.explanation import explain
    from quantkit.runtime.inference_session import InferenceSession
    from quantkit.runtime.session import Session
    from quantkit.runtime.stream import Stream

__all__ = [
    "BackendUnavailableError",
    "Budget",
    "BudgetError",
    "DataError",
    "FallbackWarning",
    "InferenceSession",
    "KernelError",
    "ModelError",
    "QTensor",
    "QuantizedModel",
    "QuantkitError",
    "QuantkitWarning",
    "Session",
    "Stream",
    "UnsupportedOperatorError",
    "capabilities",
    "compare",
    "data",
    "explain",
    "ops",
    "quantize",
]

# Loaded on first use, so that a program that only runs models does not pay for the quantizer.
_HOMES = {
    "Budget": "quantizer",
    "InferenceSession": "runtime.inference_session",
    "QTensor": "ops.tensor",
    "QuantizedModel": "quantizer",
    "Session": "runtime.session",
    "Stream": "runtime.stream",
    "compare": "report.measure",
    "explain": "runtime.explanation",
    "quantize": "quantizer",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _HOMES:
            return getattr(import_module(f"quantkit.{_HOMES[name]}"), name)
        if name in __all__:
            return import_module(f"quantkit.{name}")
        raise AttributeError(f"module 'quantkit' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
