"""Histograms agree with NumPy's, on the edges too."""

import gk
import numpy as np
import pytest
from algorithms import SWEPT, small, up
from gk.stdlib.histogram import add_to_histogram, histogram
from harness import assert_same, raises


def test_values_on_edges(device):
    edges = np.linspace(-0.3, 1.1, 50)
    near = np.concatenate([edges, np.nextafter(edges, -9), np.nextafter(edges, 9)])
    x = np.concatenate([np.tile(near, 200), [np.nan, np.inf, -np.inf]])
    assert_same(histogram(up(x, device), 49, -0.3, 1.1), np.histogram(x, 49, (-0.3, 1.1))[0])


def test_a_range_whose_inverse_overflows(device):
    for x in (np.float32(np.arange(10) * 1e-37), np.arange(10) * 1e-307):
        assert_same(histogram(up(x, device), 1000), np.histogram(x, 1000)[0])


def test_the_range_may_be_on_the_device(small_device):
    x = small((300, 70), "f4")[:, ::-1] / 4
    x[0, 0] = 32
    assert_same(histogram(up(x, small_device), 16), np.histogram(x, 16)[0])


def test_the_range_needs_no_wait(real_device):
    x, counts = up(small(999), real_device), gk.zeros(7, "i4", device=real_device)
    high = up(np.int32(50), real_device)
    with gk.record(real_device) as graph:
        add_to_histogram(x, counts, 1, high)
    high[...] = 29
    graph.replay(2)
    assert_same(counts, 2 * np.histogram(small(999), 7, (1, 29))[0].astype("i4"))


@pytest.mark.parametrize("on", SWEPT, ids=str)
def test_odd_ranges(on):
    for x in (np.full(5, 3), np.zeros(0, int), np.arange(2**40, 2**40 + 50)):
        assert_same(histogram(up(x, on), 7), np.histogram(x, 7)[0])
    assert_same(histogram(up(np.arange(9), on), 2, high=4), [2, 3])
    assert_same(histogram(up(np.arange(0), on), 2, low=4), [0, 0])
    with raises(gk.KernelAssertionError, "finite"):
        np.asarray(histogram(up(np.array([1, np.nan]), on), 3))


def test_bad_arguments():
    x = np.ones(3)
    for low, high in [(2, 1), (0, np.inf), (np.nan, 1)]:
        with raises(ValueError, "finite and rise"):
            histogram(x, 3, low, high)
    for low, high in [(0, 1e300), (-3e38, 3e38)]:
        with raises(ValueError, "too wide for float32"):
            histogram(np.float32(x), 3, low, high)
    with raises(ValueError, "one bin"):
        histogram(x, 0, 0, 1)
    with raises(ValueError, "one bin"):
        add_to_histogram(x, np.zeros(0, int), 0, 1)
    with raises(TypeError, "complex128"):
        histogram(x + 0j, 3, 0, 1)
