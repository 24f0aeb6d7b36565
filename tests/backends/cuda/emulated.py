"""The real CUDA backend over a device that runs the real kernels on the CPU."""

import ctypes
import math
import os
import threading
import weakref
from contextlib import nullcontext
from functools import cache, partial
from types import SimpleNamespace

import numpy as np

from quantkit.backends.cuda.backend import CudaBackend
from quantkit.backends.cuda.device import Device
from quantkit.backends.cuda.structs import layout
from tests.backends.cuda.build import ENTRIES, library, require_compiler

SANITIZED = "libasan" in os.environ.get("LD_PRELOAD", "")

MAX_BLOCKS, MAX_THREADS, MAX_ARGUMENT_BYTES = (1 << 31) - 1, 1024, 4096

# ASan sees a stray access only if the allocation ends where the array does.
_GUARD = 0 if SANITIZED else 256
_JUNK = 0xA5
_INTACT = bytes([_JUNK]) * _GUARD
_ONE_GRID_AT_A_TIME = threading.Lock()


class DeviceArray:
    """The part of cupy.ndarray that quantkit may use. Like it, it never becomes a NumPy array unasked."""

    def __init__(self, values, card=0):
        self._values = np.asarray(values)
        self.shape, self.dtype, self.strides = self._values.shape, self._values.dtype, self._values.strides
        self.ndim, self.size, self.flags = self._values.ndim, self._values.size, self._values.flags
        self.data = SimpleNamespace(ptr=self._values.ctypes.data, device_id=card)

    def __dlpack_device__(self):
        return 2, self.data.device_id

    def __array__(self, *args, **kwargs):
        raise TypeError("A device array was used as a NumPy array; call to_host.")

    def _like(self, values):
        return DeviceArray(values, self.data.device_id)

    def __getitem__(self, key):
        parts = key if isinstance(key, tuple) else (key,)
        return self._like(self._values[tuple(p._values if isinstance(p, DeviceArray) else p for p in parts)])

    def __setitem__(self, key, source):
        assert not isinstance(source, np.ndarray), "CuPy assigns only scalars and its own arrays."
        self._values[key] = source._values if isinstance(source, DeviceArray) else source

    def transpose(self, *axes):
        return self._like(self._values.transpose(*axes))

    def reshape(self, *shape):
        return self._like(self._values.reshape(*shape))

    def copy(self, order="C"):
        return self._like(self._values.copy(order))

    __copy__ = copy

    def astype(self, dtype):
        return self._like(self._values.astype(dtype))


class Stream:
    """As on a card, nothing is sure to have happened, and no failure shows, until the host waits."""

    def __init__(self, device):
        self._device, self.queue = device, []

    def synchronize(self):
        queue, self.queue = self.queue, []
        for work in queue:
            if failure := work():
                raise RuntimeError(failure)
        if self._device.fault:
            raise RuntimeError(self._device.fault)
        if queue and not self._device.guards_are_intact():
            raise RuntimeError("a kernel wrote outside its output")


class Graph:
    def __init__(self, launches):
        self._launches = launches

    def launch(self, stream):
        stream.queue += self._launches


class EmulatedDevice(Device):
    """Set `largest_allocation` or `fault` to make it fail; `launched` lists the kernels it has run.

    `texts` replace or add source files, whose kernels are then those of `entries`.
    """

    name, toolchain = "emulator", "g++"
    multiprocessors = 4  # Few, so that small tests reach the large tile.
    selected = nullcontext()

    def __init__(self, entries=ENTRIES, texts=None, *, architecture=80, index=0):
        require_compiler()
        self.architecture, self.index = architecture, index
        self.largest_allocation = math.inf
        self.fault = None
        self.launched = []
        build = partial(library, entries=entries, texts=texts, architecture=architecture, sanitized=SANITIZED)
        self._library = cache(lambda source: ctypes.CDLL(build(source)))
        self._functions = {}
        self._guarded = weakref.WeakValueDictionary()
        self._thread = threading.local()

    def sibling(self, index):
        return EmulatedDevice(index=index)

    def current_stream(self):
        return vars(self._thread).setdefault("stream", Stream(self))

    def new_stream(self):
        return Stream(self)

    def guards_are_intact(self):
        with _ONE_GRID_AT_A_TIME:
            blocks = list(self._guarded.values())
        return all(
            block[:_GUARD].tobytes() == block[len(block) - _GUARD :].tobytes() == _INTACT for block in blocks
        )

    def allocate(self, shape, dtype):
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > self.largest_allocation:
            raise MemoryError(f"Out of memory allocating {size} bytes.")
        block = np.full(size + 2 * _GUARD, _JUNK, np.uint8)
        with _ONE_GRID_AT_A_TIME:
            self._guarded[id(block)] = block
        return DeviceArray(block[_GUARD : _GUARD + size].view(dtype).reshape(shape), self.index)

    def allocate_pinned(self, size):
        return self.allocate((size,), np.uint8)._values

    def upload(self, array):
        assert array.flags.c_contiguous
        copy = self.allocate(array.shape, array.dtype)
        copy._values[...] = array
        return copy

    def upload_async(self, target, pinned, size, stream):
        stream.queue.append(lambda: ctypes.memmove(target, pinned, size) and None)

    def download(self, array):
        self.current_stream().synchronize()
        return array._values.copy()

    def adopt(self, array):
        assert isinstance(array, DeviceArray)
        assert array.data.device_id == self.index
        return array

    def load(self, entry):
        function = self._functions[entry.name] = getattr(self._library(entry.source), f"launch_{entry.name}")
        function.restype = ctypes.c_char_p

    def capture(self, record):
        launches = self._thread.captured = []
        try:
            record()
        finally:
            del self._thread.captured
        return Graph(launches)

    def launch(self, entry, blocks, arguments):
        if not (type(blocks) is int and 1 <= blocks <= MAX_BLOCKS and 1 <= entry.threads <= MAX_THREADS):
            raise RuntimeError(f"invalid configuration: {blocks!r} blocks of {entry.threads} threads")
        # The build has checked this layout against the kernel's signature.
        size = layout(entry.arguments).itemsize
        if (arguments.size, arguments.nbytes) != (1, size) or size > MAX_ARGUMENT_BYTES:
            raise TypeError(f"{entry.name} takes one {entry.arguments.__name__}, not {arguments!r}")
        self._thread.captured.append(partial(self._execute, entry, blocks, arguments.tobytes()))

    def _execute(self, entry, blocks, arguments):
        with _ONE_GRID_AT_A_TIME:
            failure = self._functions[entry.name](arguments, blocks, entry.threads)
        self.launched.append(entry)
        return failure and f"{entry.name}: {failure.decode()}"


@cache
def load():
    return CudaBackend(EmulatedDevice())
