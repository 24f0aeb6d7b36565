"""Proves kernels against the reference in a child process, which is replaced when one crashes or hangs."""

from __future__ import annotations

import multiprocessing
import os
import signal
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from quantkit.backends.samples import cases, proof
from quantkit.capabilities.matrix import capabilities
from quantkit.capabilities.rows import KernelRow

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

PATIENCE_SECONDS = 120.0
"""For one kernel's samples. They take under a second, but a GPU kernel may have to be compiled first."""


@dataclass(frozen=True)
class Verdict:
    """`status` is passed, failed or skipped."""

    kernel: str
    dtype: str
    status: str
    detail: str


def verify(claims: Iterable[tuple[KernelRow, str]]) -> Iterator[Verdict]:
    child = None
    try:
        for row, dtype in claims:
            if obstacle := capabilities().obstacle(row):
                yield Verdict(row.id, dtype, "skipped", obstacle)
                continue
            child = child or _Child()
            verdict = child.prove(row, dtype)
            if verdict.status == "failed":
                # Even a kernel that returned may have damaged memory, for which the next would be blamed.
                child.stop()
                child = None
            yield verdict
    finally:
        if child:
            child.stop()


class _Child:
    def __init__(self) -> None:
        # Not fork: neither CUDA nor OpenMP survives it.
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end,))
        self._process.start()
        far_end.close()

    def prove(self, row: KernelRow, dtype: str) -> Verdict:
        try:
            self._pipe.send((row, dtype))
            self._pipe.recv()  # The child's own start does not count against the kernel.
            if not self._pipe.poll(PATIENCE_SECONDS):
                return Verdict(row.id, dtype, "failed", f"hung: no answer in {PATIENCE_SECONDS:g} s")
            verdict: Verdict = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(PATIENCE_SECONDS)
            code = self._process.exitcode or 0
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            return Verdict(row.id, dtype, "failed", f"crashed: {cause}")
        return verdict

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _serve(pipe: Connection) -> None:
    os.dup2(2, 1)  # What a kernel prints must not end up in the report.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    while True:
        try:
            row, dtype = pipe.recv()
        except EOFError:
            return
        pipe.send("started")
        pipe.send(Verdict(row.id, dtype, *_prove(row, dtype)))


def _prove(row: KernelRow, dtype: str) -> tuple[str, str]:
    accepted = [case for case in cases(row.op, dtype) if not row.broken(case.op.facts())]
    if not accepted:
        return "skipped", "no sample meets this kernel's conditions"
    for case in accepted:
        try:
            fault = proof.fault(capabilities().backend(row.backend), row.id, case, max_error=row.max_error)
        except Exception as error:
            fault = f"{case.label}: {type(error).__name__}: {error}"
        if fault:
            return "failed", fault
    return "passed", f"{len(accepted)} samples"
