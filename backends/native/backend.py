"""The kernels that the native backend has, and those that this CPU runs."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import cache

from quantkit.backends.cores import available_cores
from quantkit.backends.interface import Backend, Segment
from quantkit.backends.native import _core
from quantkit.backends.native.lowering import FAMILIES
from quantkit.backends.native.program import NativeProgram
from quantkit.errors import one_of, warn

# Each instruction set, with those that a cap at it still allows.
_ALLOWED = {
    "portable": {"portable"},
    "avx2": {"portable", "avx2"},
    "avx512": {"portable", "avx2", "avx512"},
    "avx_vnni": {"portable", "avx2", "avx_vnni"},
    "avx512_vnni": {"portable", "avx2", "avx512", "avx_vnni", "avx512_vnni"},
    "amx": {"portable", "avx2", "avx512", "avx_vnni", "avx512_vnni", "amx"},
    "neon_dot": {"portable", "neon_dot"},
    "neon_i8mm": {"portable", "neon_dot", "neon_i8mm"},
}
_MATRIX_ISAS = ("amx", "neon_i8mm")
_UNPROVEN = ("neon_dot", "neon_i8mm")
"""Those that are compiled and emulated, but have not run on their hardware."""
_VERDICTS: dict[str, bool] = {}

_MATRIX_FAMILIES = ("conv", "conv_transpose", "fc", "matmul", "attention")
# Made of the planner's own copies, which always take the best there is.
_COPY_FAMILIES = ("pad", "slice", "cache_append")
# Too little work for vectors to matter.
_SMALL_FAMILIES = ("from_shapes", "pointwise", "take", "cumsum", "sinusoid", "rotary")
# AVX-VNNI adds only a dot product to AVX2, and plain loops have no use for it.
_LOOP_ISAS = ("portable", "avx2", "avx512", "avx512_vnni", "neon_dot")


def _isas_of(family: str) -> Iterable[str]:
    if family in _MATRIX_FAMILIES:
        return _ALLOWED
    if family == "winograd":  # Elsewhere, products of 16 bits cost four times those of 8.
        return "avx2", "avx512", "avx_vnni", "avx512_vnni"
    if family == "block_fc":
        return _ALLOWED.keys() - {"neon_i8mm"}
    if family == "depthwise":
        return _ALLOWED.keys() - _MATRIX_ISAS
    return ("portable",) if family in _COPY_FAMILIES + _SMALL_FAMILIES else _LOOP_ISAS


def _offered() -> frozenset[str]:
    found = frozenset(_core.supported_isas())
    if cap := os.environ.get("QUANTKIT_MAX_ISA"):
        return found & _ALLOWED[one_of("QUANTKIT_MAX_ISA", cap, tuple(_ALLOWED))]
    return found


@cache
def _may_use_amx() -> bool:
    if not (granted := _core.request_tiles()):
        warn(
            "Linux refuses this process the use of AMX, so slower kernels take its place. The usual cause is "
            "a small sigaltstack. Enlarge it, or set QUANTKIT_MAX_ISA=avx512_vnni to do without."
        )
    return granted


class NativeBackend(Backend):
    name = "native"

    def features(self) -> frozenset[str]:
        found = _offered()
        if "amx" in found and not _may_use_amx():
            found -= {"amx"}
        for isa in _UNPROVEN:
            if isa in found and not self._passes(isa):
                found = frozenset(other for other in found if isa not in _ALLOWED[other])
        return found

    def _passes(self, isa: str) -> bool:
        if isa not in _VERDICTS:
            from quantkit.backends.native.self_test import first_difference

            found = first_difference(self, isa)
            if isa not in _VERDICTS:  # Another thread may have tested it meanwhile, and warned.
                _VERDICTS[isa] = not found
                if found:
                    warn(
                        f"The {isa} kernels differ from the portable ones on this CPU ({found}), so slower "
                        "kernels take their place. Results are still right. Please report this, with the "
                        "name of the CPU."
                    )
        return _VERDICTS[isa]

    def kernel_ids(self) -> frozenset[str]:
        return frozenset(f"native.{family}.{isa}" for family in FAMILIES for isa in _isas_of(family))

    def compile(self, segment: Segment, threads: int) -> NativeProgram:
        fastest = [isa for isa in _LOOP_ISAS if isa in _offered() and _VERDICTS.get(isa, True)][-1]
        # Threads that share a core only get in each other's way.
        return NativeProgram(segment, min(threads, available_cores()) if threads > 1 else 1, fastest)
