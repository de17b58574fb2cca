"""Sorting, and the searches that go with it."""

import gk
import gk.array_api as xp
import numpy as np
import pytest
from agreement import agree, everywhere, sample
from harness import assert_same

SPECIAL = np.array([np.nan, 0.0, 2, -np.inf, -0.0, -np.nan, 0.0, np.inf, -1], "f4")


@everywhere
@pytest.mark.parametrize("name", ["sort", "argsort"])
@pytest.mark.parametrize("descending", [False, True])
def test_each_axis(on, name, descending):
    for shape, axis in [((3, 30, 2), 1), ((30, 2), -2), ((2, 300), -1), ((0, 3), 1), ((3, 0), 1)]:
        options = {"axis": axis, "descending": descending}
        agree(on, lambda xp, x, o=options: getattr(xp, name)(x, **o), sample(shape, "i1"))


@everywhere
def test_nans_are_greatest_and_zeros_tie(on):
    agree(on, lambda xp, x: xp.sort(x), SPECIAL, roundings=0)
    x = xp.asarray(SPECIAL, device=on)
    assert_same(xp.argsort(x), [3, 8, 1, 4, 6, 2, 7, 0, 5])
    assert_same(xp.argsort(x, descending=True), [0, 5, 7, 2, 1, 4, 6, 8, 3])


def test_more_lines_take_no_more_launches(real_device):
    def launches(lines):
        x = xp.asarray(sample((20, lines), "f4"), device=real_device)
        with gk.profile() as profile:
            result = xp.sort(x, axis=0)
        assert_same(result, np.sort(np.asarray(x), axis=0))
        return sum(timing.launches for timing in profile.kernels.values())

    assert launches(50) == launches(3) > 0


@everywhere
@pytest.mark.parametrize("side", ["left", "right"])
def test_searchsorted(on, side):
    def search(xp, line, values, sorter=None):
        return xp.searchsorted(line, values, side=side, sorter=sorter)

    agree(on, search, np.sort(SPECIAL), SPECIAL.reshape(3, 3))
    line = sample((40,), "i2")
    agree(on, search, line, 2 * sample((30,), "i4"), np.argsort(line))
    agree(on, lambda xp, line: search(xp, line, 3), np.sort(line))
    agree(on, search, line[:0], line)
    agree(on, search, np.sort(line), line[:0])


def test_searchsorted_on_each_driver(real_device):
    line = np.sort(np.tile(SPECIAL, 50))
    agree(real_device, lambda xp, a, b: xp.searchsorted(a, b, side="right"), line, SPECIAL)


@everywhere
def test_nonzero(on):
    for x in (sample((3, 4, 5), "?"), SPECIAL, np.array([[0, 1j], [0, 2]]), np.ones((2, 0))):
        agree(on, lambda xp, x: xp.nonzero(x), x)
    agree(on, lambda xp, x: xp.nonzero(x.T), sample((3, 4), "u1") // 5)
    agree(on, lambda xp, x: xp.nonzero(x), np.zeros((2, 3)))


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda a: xp.sort(a * 1j), TypeError, "complex128"),
        (lambda a: xp.argsort(a, axis=2), ValueError, "axis 2"),
        (lambda a: xp.nonzero(a[0, 0]), ValueError, "at least one axis"),
        (lambda a: xp.searchsorted(a, a), ValueError, "vector"),
        (lambda a: xp.searchsorted(a[0], a, side="top"), ValueError, "'top'"),
        (lambda a: xp.searchsorted(a[0], a, sorter=a[0]), TypeError, "sorter"),
        (lambda a: xp.searchsorted(a[0], a, sorter=xp.argsort(a[:, 0])), ValueError, "sorter"),
    ],
)
def test_mistakes(call, error, text):
    with pytest.raises(error, match=text):
        call(xp.ones((2, 3), device="reference"))
