"""Many calls in one plan: layouts, views, reused memory and slices of a batch."""

from dataclasses import replace

import numpy as np
import pytest

import quantkit as qk
from quantkit.backends import native
from quantkit.backends.native.batching import slice_size
from tests.backends.native.builds import ARM, SANITIZED
from tests.backends.native.networks import (
    assert_equal,
    assert_exact,
    detector,
    encoder,
    expected,
    image,
    sentences,
)

LAYOUTS = {
    "row-major": lambda x: x,
    "channels last": lambda x: np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1),
    "column-major": np.asfortranarray,
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "spread out": lambda x: np.repeat(x, 3, axis=-1)[..., 1::3],
    "one sample repeated": lambda x: np.broadcast_to(x[:1], x.shape),
    "misaligned": lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_networks_take_any_layout(dtype, layout):
    assert_exact(detector(dtype), [LAYOUTS[layout](image(2))])
    assert_exact(encoder(dtype), [LAYOUTS[layout](x) for x in sentences(2)])


@pytest.mark.parametrize(
    "isa", ["portable", "avx2", "avx512", "avx_vnni", "avx512_vnni", "amx", "neon_dot", "neon_i8mm"]
)
@pytest.mark.parametrize("threads", [1, 2])
def test_networks_large_enough_to_share_between_threads(monkeypatch, isa, threads):
    monkeypatch.setenv("QUANTKIT_MAX_ISA", isa)
    if isa not in native.load().features():
        pytest.skip(f"this CPU lacks {isa}")
    assert_exact(detector(), [image(1, 132, 156)], threads)
    assert_exact(encoder(), sentences(1, 203), threads)


@pytest.mark.parametrize("build", [SANITIZED, ARM], ids=lambda build: build.name)
def test_networks_in_other_builds(replay_in, build):
    replay_in(build)
    assert_exact(detector(), [image(1, 132, 156)])
    assert_exact(detector("int8", slices=False), [image(5, 96, 128)])
    assert_exact(encoder(), sentences(2, 77))


@pytest.mark.parametrize("network", [detector, encoder])
def test_any_tensor_can_be_an_output(network):
    segment, inputs = network(), [image()] if network is detector else sentences()
    assert_exact(replace(segment, outputs=tuple(call.output for call in segment.calls)), inputs)
    for call in segment.calls:
        assert_exact(replace(segment, outputs=(call.output, *segment.outputs[:1])), inputs)


@pytest.mark.parametrize(("batch", "threads"), [(3, 1), (2, 2), (5, 2)])
def test_a_batch_in_slices_equals_the_whole(monkeypatch, batch, threads):
    monkeypatch.setattr("quantkit.backends.native.batching._CACHED_BYTES", 1 << 19)
    segment, x = detector(slices=False), image(batch, 96, 128)
    assert slice_size(segment, segment.shapes([x.shape]), threads) < batch
    assert_exact(segment, [x[::-1] if batch == 3 else x], threads)


def test_one_program_takes_shape_after_shape():
    segment = encoder()
    program = native.load().compile(segment, 2)
    runs = [sentences(batch, tokens) for batch, tokens in [(1, 40), (3, 1), (2, 65), (1, 40), (1, 7)]]
    results = [program(inputs) for inputs in runs]
    for inputs, result in zip(runs, results, strict=True):
        assert_equal(result, expected(segment, inputs))


def test_joining_the_heads_of_attention_takes_no_copy(replay_in):
    replayer = replay_in(SANITIZED)
    assert_exact(encoder(), sentences(2))
    assert "copy" not in [step.name for step in replayer.last_steps]


@pytest.mark.parametrize("index", [100, -101, 2**40, -(2**63)])
def test_an_index_outside_the_table_is_refused_and_does_no_harm(index):
    segment, (indices, mask) = encoder(), sentences(2, 200)
    program, wrong = native.load().compile(segment, 2), indices.copy()
    wrong[-1, -1] = index
    with pytest.raises(qk.DataError, match="outside a table of 100 rows"):
        program([wrong, mask])
    assert_equal(program([indices, mask]), expected(segment, [indices, mask]))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_value_that_is_not_finite_is_found_anywhere(layout, value):
    program = native.load().compile(detector(), 2)
    assert program.refuse_non_finite({"image"}) == {"image"}
    for place in (0, 1000, 3 * 68 * 52 - 1):
        x = image(2, 68, 52)
        x.flat[place] = value
        with pytest.raises(qk.DataError, match="NaN or infinity"):
            program([LAYOUTS[layout](x)])


def test_memory_stays_bounded_over_many_shapes(python):
    growth = python("""
        import resource, sys
        from quantkit.backends import native
        from quantkit.backends.native import plan_cache
        from tests.backends.native.networks import detector, image

        def peak_after(shapes):
            for height, width in shapes:
                program([image(1, height, width)])
            unit = 1 if sys.platform == "darwin" else 1024
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit

        plan_cache.BUDGET //= 4  # So that fewer shapes fill it.
        program = native.load().compile(detector(), 2)
        shapes = [(height, width) for height in range(256, 176, -4) for width in range(256, 176, -4)]
        early = peak_after(shapes[:150])
        print(peak_after(shapes[150:]) - early)
    """)
    assert int(growth) < 4 << 20
