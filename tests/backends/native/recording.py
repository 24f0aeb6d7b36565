"""Stands in for the compiled extension, and has another process do its work.

That process (replay/replay.cpp) may be built with sanitizers, or for another CPU. It knows no kernel by
name, so a new kernel needs nothing here.
"""

import ctypes
import struct
import subprocess
import tempfile
from functools import partial

import numpy as np
from numpy.lib.array_utils import byte_bounds

from quantkit.backends.native import _core


def _numbers(*values):
    return struct.pack(f"<{len(values)}q", *values)


def _counted(items):
    items = list(items)
    return _numbers(len(items)) + b"".join(items)


def _block(data):
    return _numbers(len(data)) + data


def _indices(values):
    return _numbers(len(values), *values)


def _attributes(values):
    numbers, arrays = [], []
    for name, value in values.items():
        if isinstance(value, np.ndarray):
            arrays.append(_block(name.encode()) + _block(value.tobytes()))
        else:
            numbers.append(_block(name.encode()) + struct.pack("<d", value))
    return _counted(numbers) + _counted(arrays)


def _array(array):
    low, high = byte_bounds(array)
    return _numbers(array.ctypes.data - low, array.flags.writeable) + _block(
        ctypes.string_at(low, high - low)
    )


def _prepare(name, isa, attributes, store):
    return _block(name.encode()) + _block(isa.encode()) + _attributes(attributes)


class _Plan:
    arena_size = 0

    def __init__(self, replayer, samples, slice_size, strides, threads):
        self._replayer = replayer
        self._head = _numbers(samples, slice_size) + _indices(strides) + _numbers(threads)
        self._steps = []

    def add(self, kernel, operands, attributes):
        views = (
            _numbers(*place) + _indices(shape) + _indices(strides) for *place, shape, strides in operands
        )
        self._steps.append(kernel + _counted(views) + _attributes(attributes))

    def run(self, arrays, arena, timed):
        self._replayer.send(self._head + _counted(self._steps) + _counted(map(_array, arrays)))
        for array in arrays:
            after = self._replayer.receive()
            if array.flags.writeable:
                ctypes.memmove(byte_bounds(array)[0], after, len(after))
        return []


class Replayer:
    """The other process. Whatever ends it, such as a sanitizer's finding, becomes an `AssertionError`."""

    def __init__(self, command):
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors}
        self._process = subprocess.Popen(command, **pipes)
        self.isas = self.receive().decode().split()

    def stand_in(self, monkeypatch):
        monkeypatch.setattr(_core, "supported_isas", lambda: self.isas)
        monkeypatch.setattr(_core, "prepare", _prepare)
        monkeypatch.setattr(_core, "Plan", partial(_Plan, self))

    def send(self, message):
        try:
            self._process.stdin.write(message)
            self._process.stdin.flush()
        except BrokenPipeError:
            self._check_exit()
            raise

    def receive(self):
        return self._read(*struct.unpack("<q", self._read(8)))

    def close(self):
        """Lets the process end, which is when it looks for leaks."""
        with self._errors:
            if self._process.returncode is None:
                self._check_exit()

    def _read(self, size):
        data = self._process.stdout.read(size)
        if len(data) < size:
            self._check_exit()
            raise EOFError
        return data

    def _check_exit(self):
        self._process.communicate()
        self._errors.seek(0)
        assert self._process.returncode == 0, self._errors.read(4000).decode(errors="replace")
