import pytest

from lowtide.ir import Sliding, dims
from lowtide.ir.dims import Symbol

HEIGHT, WIDTH = Symbol("height", 3, 100), Symbol("width", 3, 100)


def test_dimensions_are_equal_when_their_values_are():
    assert (HEIGHT + 1) // 2 == HEIGHT - HEIGHT // 2
    assert hash(HEIGHT * WIDTH) == hash(WIDTH * HEIGHT)
    assert HEIGHT != WIDTH
    assert HEIGHT // 2 * 2 != HEIGHT
    assert dims.larger(HEIGHT, 4) != HEIGHT


def test_a_dimension_that_never_varies_is_an_integer():
    assert type(HEIGHT * 6 // HEIGHT) is int
    assert dims.smaller(HEIGHT, 3) == 3
    assert Sliding(3, pad=(1, 1)).output_size(HEIGHT) == HEIGHT


def test_bounds_and_binding():
    area = (HEIGHT - 1) * (WIDTH // 3)
    assert (dims.lower_bound(area), dims.upper_bound(area)) == (2, 99 * 33)
    assert dims.symbols_of(area) == [HEIGHT, WIDTH]
    assert dims.bind(area, {"height": 11, "width": 7}) == 20
    with pytest.raises(TypeError, match="dynamic"):
        dims.static(area)
