"""Stands in for the compiled extension, and has another process do its work.

That process (replay/replay.cpp) may be built with sanitizers, or for another CPU. It knows no kernel by
name, so a new kernel needs nothing here.
"""

import ctypes
import struct
import subprocess
import tempfile
from contextlib import suppress
from functools import partial
from typing import NamedTuple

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


class Step(NamedTuple):
    """All that the compiled code is told about one step: the arguments of `prepare`, then of `Plan.add`."""

    name: str
    isa: str
    constants: dict
    operands: list
    attributes: dict

    def encoded(self):
        kernel = _block(self.name.encode()) + _block(self.isa.encode()) + _attributes(self.constants)
        views = (_numbers(*at) + _indices(shape) + _indices(strides) for *at, shape, strides in self.operands)
        return kernel + _counted(views) + _attributes(self.attributes)


class RefusedError(Exception):
    """The compiled code threw an exception."""


class _Plan:
    arena_size = 0

    def __init__(self, replayer, samples, slice_size, strides, threads):
        self._run = partial(replayer.run, batching=(samples, slice_size, strides), threads=threads)
        self._steps = []

    def add(self, kernel, operands, attributes):
        self._steps.append(Step(*kernel, operands, attributes))

    def run(self, arrays, arena, timed):
        self._run(self._steps, arrays)
        return []


class Replayer:
    """The other process. Whatever ends it, such as a sanitizer's finding, becomes an `AssertionError`."""

    def __init__(self, command):
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors}
        self._process = subprocess.Popen(command, **pipes)
        self.isas = self._receive().decode().split()
        self.last_steps = []

    def stand_in(self, monkeypatch):
        monkeypatch.setattr(_core, "supported_isas", lambda: self.isas)
        monkeypatch.setattr(_core, "prepare", lambda name, isa, constants, store: (name, isa, constants))
        monkeypatch.setattr(_core, "Plan", partial(_Plan, self))

    def run(self, steps, arrays, batching=None, threads=2):
        self.last_steps = steps
        samples, slice_size, strides = batching or (1, 1, [0] * len(arrays))
        head = _numbers(samples, slice_size) + _indices(strides) + _numbers(threads)
        self._send(head + _counted(step.encoded() for step in steps) + _counted(map(_array, arrays)))
        if refusal := self._receive():
            raise RefusedError(refusal.decode())
        for array in arrays:
            after = self._receive()
            if array.flags.writeable:
                ctypes.memmove(byte_bounds(array)[0], after, len(after))

    def close(self):
        """Lets the process end, which is when it looks for leaks."""
        with self._errors:
            if self._process.returncode is None:
                self._check_exit()

    def _send(self, request):
        with suppress(BrokenPipeError):  # Reading the answer will say why.
            self._process.stdin.write(_block(request))
            self._process.stdin.flush()

    def _receive(self):
        return self._read(*struct.unpack("<q", self._read(8)))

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
