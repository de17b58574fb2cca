"""`region=` runs some of a parallel loop's iterations, and a `Domain` picks them by position."""

import gk
import numpy as np
import pytest
from harness import assert_same, raises, sum_in_order
from hypothesis import given, settings
from hypothesis import strategies as st

SOURCE = """
kernel mark(x: f32[n, m], out: mut i32[n, m]) -> f32:
    total = 0.5
    for i, j in parallel(range(1, n - 1), m):
        out[i, j] += 1000 * i + j + 1
        total += x[i - 1, j]
    return total

kernel stepped(out: mut i32[n], start: int, stop: int, step: int):
    for i in parallel(range(start, stop, step)):
        out[i] += 1

kernel cube(out: mut u8[a, b, c]):
    for i, j, k in parallel(a, b, c):
        out[i, j, k] += 1

kernel rows(x: i32[n, m], out: mut i64[n]):
    for i in parallel(n):
        total = 0
        for j in parallel(m):
            total += x[i, j]
        out[i] = total

kernel ahead(x: mut i32[n], y: i32[n]):
    for i in parallel(n):
        x[i] = y[i + 1]

kernel two_loops(out: mut i32[n]):
    for i in parallel(n):
        out[i] = 1
    for i in parallel(n):
        out[i] += 1

kernel no_loop(out: mut i32[n]):
    out[0] = 1
"""


@pytest.fixture
def m(any_device):
    return gk.compile(SOURCE, device=any_device)


REGIONS = [
    np.s_[:, :],
    np.s_[8:16, ::2],
    np.s_[::3, 5:],
    np.s_[0:2, 1:62:7],
    np.s_[30:1000, 60:1000],
    np.s_[7, :],
    (3, 4),
    (np.int64(38), np.int32(63)),
    # These are empty.
    (0, 0),
    (100, 4),
    np.s_[9:9, :],
    np.s_[9:3, :],
]


def test_a_region_is_the_whole_launch_inside_and_nothing_outside(m):
    x = np.random.default_rng(0).standard_normal((40, 64), np.float32)
    i, j = np.indices(x.shape, np.int32)
    for region in REGIONS:
        inside = np.zeros((200, 200), bool)
        inside[region] = True
        inside = inside[:40, :64] & (i >= 1) & (i < 39)
        out = np.zeros(x.shape, np.int32)
        total = m.mark(x, out, region=region)
        assert_same(out, (1000 * i + j + 1) * inside, str(region))
        assert_same(total, 0.5 + sum_in_order(np.roll(x, 1, 0)[inside]), str(region))


@settings(max_examples=40)
@given(
    ends=st.tuples(st.integers(0, 59), st.integers(0, 59)),
    step=st.integers(-6, 6).filter(bool),
    region=st.builds(
        slice,
        st.none() | st.integers(0, 70),
        st.none() | st.integers(0, 70) | st.just(2**63 - 1),
        st.none() | st.integers(1, 9),
    ),
)
def test_a_stepped_region_of_a_stepped_loop(m, ends, step, region):
    out = np.zeros(60, np.int32)
    m.stepped(out, *ends, step, region=region)
    assert_same(out, [int(i in range(*ends, step) and i in range(60)[region]) for i in range(60)])


def test_three_axes(m):
    out, want = np.zeros((2, 6, 7, 40), np.uint8)
    for region in [np.s_[1:5, ::3, 3:35], np.s_[2, 3, 4]]:
        m.cube(out, region=region)
        want[region] += 1
    assert_same(out, want)


def test_a_region_picks_whole_groups(m):
    x, out = np.arange(500, dtype=np.int32).reshape(5, 100), np.zeros(5, np.int64)
    m.rows(x, out, region=np.s_[1::2])
    assert_same(out, x.sum(1) * [0, 1, 0, 1, 0])


def test_only_iterations_in_the_region_can_fail(m):
    x, y = np.zeros(9, np.int32), np.arange(9, dtype=np.int32)
    m.ahead(x, y, region=np.s_[:8])
    assert_same(x, [1, 2, 3, 4, 5, 6, 7, 8, 0])
    with raises(gk.BoundsError, "y", "9"):
        m.ahead(x, y, region=8)


def test_a_point_costs_no_more_than_a_point(device):
    """Testing each of the 2^60 iterations against the region would never end."""
    source = """
kernel where() -> int:
    total = 0
    for i, j in parallel(2**30, 2**30):
        total += i * 2**30 + j
    return total
"""
    assert gk.compile(source, device=device).where(region=(2**29, 5)) == 2**59 + 5


def test_bad_regions_write_nothing(device):
    m = gk.compile(SOURCE, device=device)
    x, out = np.zeros((5, 5), np.float32), np.zeros((5, 5), np.int32)
    bad = [(-1, 0), np.s_[:-1, :], np.s_[-2:, :], np.s_[::-1, :], np.s_[::0, :], 1, (1, 2, 3)]
    for region in bad:
        with raises(ValueError, "region"):
            m.mark(x, out, region=region)
    for region in [(1.5, 2), np.s_[0.5:2, :], "all"]:
        with raises((TypeError, ValueError), "region"):
            m.mark(x, out, region=region)
    for kernel in (m.two_loops, m.no_loop):
        with raises(ValueError, "parallel"):
            kernel(out[0], region=0)
    assert not out.any()


def test_points_and_boxes_of_a_domain(device):
    m = gk.compile(SOURCE, device=device)
    d = gk.Domain(origin=(-1, 0, 10), size=(2, 1, 8), shape=(4, 8, 2))

    def cells(region):
        out = np.zeros((4, 8, 2), np.uint8)
        m.cube(out, region=region)
        return np.argwhere(out).tolist()

    assert cells(d.point(0.6, 0.3, 11)) == [[3, 2, 0]]
    assert cells(d.point(-1, 0, 10)) == [[0, 0, 0]]
    assert cells(d.point(0, 0.125, 14)) == [[2, 1, 1]]
    for outside in [(-1 - 1e-9, 0.5, 11), (0, -1e-9, 11), (1, 0.5, 11), (0, 0.5, 1e300)]:
        assert cells(d.point(*outside)) == []
    assert cells(d.box((-0.3, 0.9, 0), (0.3, 5, 13))) == [[1, 7, 0], [2, 7, 0]]
    assert cells(d.box((-0.2, 0, 10), (0.2, 1, 18))) == []
    assert cells(d.coarsen(1).point(0.6, 0.3, 17)) == [[1, 1, 0]]
