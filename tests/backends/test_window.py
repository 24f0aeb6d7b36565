import itertools

from quantkit.backends.window import Window
from quantkit.errors import DataError


def test_the_quick_check_for_blind_windows_agrees_with_counting():
    blind = 0
    for size, kernel, stride, gap, before, after in itertools.product(*[range(1, 4)] * 4, range(5), range(5)):
        try:
            (axis,) = Window((kernel,), (stride,), (gap,), ((before, after),)).place((1, 1, size))
        except DataError:
            continue
        assert axis.always_sees_input == axis.taps(count_pads=False).all(), axis
        blind += not axis.always_sees_input
    assert blind > 100
