"""A size that overflows 64 bits is an error that names it."""

import gk
import numpy as np
import pytest
from harness import assert_same, raises

SOURCE = """
kernel square(k: int, y: mut int[n]):
    for i, j in parallel(k, k):
        y[0] += 1

kernel whole(k: int, y: mut int[n]):
    y[0] = sum(ones((k, k), int))

kernel inner(k: int, y: mut int[n]):
    for i in parallel(n):
        s = 0
        for a, b in parallel(k, k):
            s += 1
        y[i] = s

kernel private(k: int, y: mut int[n]):
    for i in parallel(n):
        t = zeros((k, k), int)
        t[y[i], y[i]] = k * k
        y[i] = t[0, y[i]]

kernel ragged(k: int, y: mut int[n]):
    for i in parallel(n):
        t = zeros((k + i % 2, k + i % 2), int)
        t[y[i], y[i]] = k * k
        y[i] = t[0, y[i]]

kernel untaken(k: int, y: mut int[n]):
    for i in parallel(n):
        if k < 100:
            t = ones((k, k), int)
            t[y[i], y[i]] = 1
            y[i] = sum(t)

kernel around(k: int, y: mut int[n]):
    for i in parallel(range(-k, k)):
        y[0] += 1

kernel literal(y: mut int[n]):
    for i, j in parallel(4294967296, 4294967297):
        y[0] += 1
"""


@pytest.fixture(scope="module")
def m():
    return gk.compile(SOURCE)


def good(kernel, device, k):
    y = gk.zeros(1, np.int64, device=device)
    kernel(k, y)
    assert_same(y, [k * k])


@pytest.mark.parametrize("name", ["square", "whole", "inner"])
def test_too_many_iterations(m, device, name):
    kernel, y = getattr(m, name), gk.zeros(1, np.int64, device=device)
    for k in (2**32, 2**62 + 1):  # first with no variant, and then with one
        with raises(ValueError, f"{k} x {k} iterations", "<source>:"):
            kernel(k, y)
        good(kernel, device, 3)


def test_a_size_in_a_branch_that_is_not_taken_may_be_anything(m, device):
    y = gk.zeros(1, np.int64, device=device)
    m.untaken(2**62, y)
    assert_same(y, [0])
    good(m.untaken, device, 3)


def test_a_range_whose_length_wraps(m, device):
    y = gk.zeros(1, np.int64, device=device)
    with raises(ValueError, f"from {-(2**62) - 5} to {2**62 + 5}"):
        m.around(2**62 + 5, y)
    m.around(3, y), m.around(-3, y)
    assert_same(y, [6])


def test_sizes_that_are_constants(m, device):
    with raises(ValueError, "4294967296 x 4294967297 iterations"):
        m.literal(gk.zeros(1, np.int64, device=device))


@pytest.mark.parametrize("name", ["private", "ragged"])
def test_too_large_an_array_in_an_iteration(m, device, name):
    kernel, y = getattr(m, name), gk.zeros(1, np.int64, device=device)
    for _ in range(2):
        with pytest.raises((gk.OutOfMemoryError, ValueError), match=f"{2**32}|{8 * 2**64}"):
            kernel(2**32, y)
        good(kernel, device, 3)


def test_explain_and_record_say_so_too(m, real_device):
    y = gk.zeros(1, np.int64, device=real_device)
    for kernel in (m.square, m.ragged):
        with raises(ValueError, str(2**32)):
            kernel.explain(2**32, y)
    with raises(ValueError, str(2**32)), gk.record(real_device):
        m.square(2**32, y)


def test_a_reshape_whose_size_wraps_to_that_of_the_array(device):
    source = "kernel f(k: int, y: int[n]) -> int:\n    return reshape(y[:0], (k, k))[5, 5]"
    with raises(ValueError, "cannot reshape", str(2**32)):
        gk.compile(source, device=device).f(2**32, np.zeros(1, np.int64))
