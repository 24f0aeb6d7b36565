"""QUANTKIT_MAX_ISA."""

import pytest

import quantkit as qk
from quantkit.backends import native
from quantkit.backends.native import _core
from tests.backends.native.networks import assert_exact, detector, encoder, image, sentences

X86 = ["portable", "avx2", "avx_vnni", "avx512_vnni"]


@pytest.mark.parametrize(
    ("cpu", "cap", "allowed"),
    [
        (X86, "", X86),
        (X86, "avx512_vnni", X86),
        (X86, "avx_vnni", X86[:3]),
        (X86, "avx2", X86[:2]),
        (X86, "portable", ["portable"]),
        (X86, "neon_dot", ["portable"]),
        (X86[:2], "avx512_vnni", X86[:2]),
        (["portable", "neon_dot"], "avx2", ["portable"]),
    ],
)
def test_a_cap_only_takes_away(monkeypatch, cpu, cap, allowed):
    monkeypatch.setattr(_core, "supported_isas", lambda: cpu)
    monkeypatch.setenv("QUANTKIT_MAX_ISA", cap)
    assert native.load().features() == set(allowed)


def test_a_cap_reaches_every_kernel_and_copy(monkeypatch):
    used, prepare = set(), _core.prepare
    monkeypatch.setattr(_core, "prepare", lambda name, isa, *rest: used.add(isa) or prepare(name, isa, *rest))
    monkeypatch.setenv("QUANTKIT_MAX_ISA", "portable")
    assert_exact(detector("int8"), [image()])
    assert_exact(encoder(), sentences())
    assert used == {"portable"}


def test_an_unknown_cap_names_the_choices(monkeypatch):
    monkeypatch.setenv("QUANTKIT_MAX_ISA", "avx3")
    with pytest.raises(qk.QuantkitError, match=r"QUANTKIT_MAX_ISA.*avx512_vnni"):
        native.load().features()


def test_a_process_that_is_refused_amx_runs_without_it(python):
    """Linux refuses it where a stack for signals could not hold the tiles."""
    if "amx" not in _core.supported_isas():
        pytest.skip("this CPU lacks amx")
    python("""
        import ctypes, pytest, quantkit as qk
        from tests.backends.native.networks import assert_exact, detector, image

        stack = ctypes.create_string_buffer(8192)
        described = (ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack))
        assert ctypes.CDLL(None).sigaltstack(described, None) == 0
        with pytest.warns(qk.QuantkitWarning, match="refuses this process the use of AMX"):
            assert "amx" not in qk.capabilities().backend("native").features()
        assert_exact(detector(), [image()])
    """)
