"""The interface between the runtime and a backend."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from quantkit.backends.operators import Op, Shape, ShapeLimitError
from quantkit.capabilities.rows import Limit
from quantkit.errors import BackendUnavailableError, DataError, KernelError, QuantkitError

Array = Any
"""A NumPy array, or a device array with the same `shape`, `dtype`, `strides`, `transpose` and `reshape`."""

_MAX_ELEMENTS = 1 << 50
_DLPACK_CUDA = (2, 13)  # Device memory, and managed memory.

Allocator = Callable[[Shape, str], NDArray[Any]]


@dataclass(frozen=True)
class Call:
    """One op bound to one row of the matrix. `kernel` is None for a view; `node` is for messages."""

    op: Op
    kernel: str | None
    inputs: tuple[str, ...]
    output: str
    node: str
    limits: tuple[Limit, ...] = ()
    """Those of its row."""

    def output_shape(self, *shapes: Shape) -> Shape:
        """The op's, or a `DataError`, which is a `ShapeLimitError` if the shapes break a limit."""
        shape = self.op.output_shape(*shapes)
        for limit in self.limits:
            if limit.max is not None and (size := self.op.extents(*shapes).get(limit.name, 0)) > limit.max:
                message = f"its {limit.name} of {size} is above {limit.max}: {limit.reason}"
                raise ShapeLimitError(limit.name, message)
        return shape


@dataclass(frozen=True)
class Segment:
    """Consecutive calls for one backend. Tensors that are not among `outputs` never leave it.

    `constants` are those of the inputs that are the same in every run, so that a backend may keep them.
    """

    calls: tuple[Call, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    constants: Mapping[str, NDArray[Any]] = field(default_factory=dict)

    def shapes(self, input_shapes: Sequence[Shape]) -> dict[str, Shape]:
        """The shape of every tensor, or a `DataError` that names the first node that does not fit."""
        shapes = dict(zip(self.inputs, input_shapes, strict=True))
        for call in self.calls:
            try:
                shapes[call.output] = call.output_shape(*(shapes[name] for name in call.inputs))
                if math.prod(shapes[call.output]) > _MAX_ELEMENTS:
                    raise DataError(f"a result of shape {shapes[call.output]} is too large to allocate")
            except DataError as error:
                raise DataError(f"At {describe(call)}: {error.message}.", node=call.node or None) from None
        return shapes

    def without_weights(self) -> Segment:
        """A copy that still knows its shapes, to keep once the weights are packed."""
        return replace(self, calls=tuple(replace(call, op=call.op.without_weights()) for call in self.calls))


class Program(Protocol):
    """A prepared segment, safe to call from many threads at once.

    Inputs have any strides, may be read-only, and are left as they are. They are never empty, unless they
    only lend their shapes or the op's `may_be_empty` names them.
    Outputs have the strides that suit the backend, and no later call changes them. A CPU
    kernel that writes an output takes its memory from `empty`, through which the tests put guard
    bytes round it.
    """

    def __call__(self, inputs: Sequence[Array], empty: Allocator = np.empty) -> list[Array]: ...


class DeviceProgram(Program, Protocol):
    """The program of a GPU backend. Each input may be on either side, and the outputs are on the device."""

    def run_to_host(self, inputs: Sequence[Array], into: Mapping[int, Array] | None = None) -> list[Array]:
        """The same outputs as NumPy arrays, with no wait between computing and copying them.

        Only a backend with `cache_append` gets `into`: by their index, outputs that are written to these
        device arrays instead, which have no gaps.
        """


class Backend(ABC):
    """A loaded backend. Its constructor raises `BackendUnavailableError` if it cannot work here."""

    name: str

    @abstractmethod
    def features(self) -> frozenset[str]:
        """What this machine offers, in the words of the matrix's `requires`."""

    @abstractmethod
    def kernel_ids(self) -> frozenset[str]:
        """Every kernel in the code, whether or not this machine can run it."""

    @abstractmethod
    def compile(self, segment: Segment, threads: int) -> Program:
        """Do the work that needs no input shape, such as packing weights."""

    def on_device(self, index: int) -> Backend:
        """The same backend on another card."""
        raise BackendUnavailableError(
            f"Only a GPU backend takes a number; use {self.name!r}.", backend=self.name
        )

    def to_device(self, array: Array) -> Array:
        """A host or device array, as this backend's programs take it."""
        return array

    def to_host(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)

    def copy(self, array: Array) -> Array:
        """A row-major copy, on the same device."""
        return array.copy(order="C")

    def zeros(self, shape: Shape, dtype: Any) -> Array:
        return self.to_device(np.zeros(shape, dtype))

    def assign(self, target: Array, source: Array) -> None:
        """Copies a host or device array into one of this backend's."""
        target[...] = self.to_device(source)


def device_of(array: Any) -> str:
    if type(array) is np.ndarray or not hasattr(array, "__dlpack_device__"):
        return "cpu"
    try:
        return "cuda" if array.__dlpack_device__()[0] in _DLPACK_CUDA else "cpu"
    except (BufferError, ValueError, RuntimeError):
        return "cpu"


def non_finite_input(name: str) -> DataError:
    return DataError(
        f"Input {name!r} holds NaN or infinity, which int8 cannot represent; check the preprocessing."
    )


def describe(call: Call) -> str:
    return f"node {call.node!r} ({call.op.name})" if call.node else call.op.name


@contextmanager
def blame(call: Call, backend: str) -> Iterator[None]:
    """Turn any failure inside into a typed error that names the node and the backend."""
    try:
        yield
    except QuantkitError as error:
        error.node, error.backend = error.node or call.node or None, error.backend or backend
        raise
    except Exception as error:
        raise KernelError(
            f"{call.kernel or backend} failed at {describe(call)}: {str(error) or type(error).__name__}",
            node=call.node or None,
            backend=backend,
        ) from error
