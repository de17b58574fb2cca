"""Sorts and compaction."""

import gk
import numpy as np
import pytest
from algorithms import KEYS, SWEPT, maps, random, small, up
from gk.stdlib.compact import compact, compact_into, flatnonzero
from gk.stdlib.sort import argsort, sort, sort_pairs
from harness import assert_same, raises


@pytest.mark.parametrize("on", SWEPT, ids=str)
@pytest.mark.parametrize("dtype", KEYS)
def test_every_key_type(dtype, on):
    for n in (200, 2100, 2200):
        x = random(n, dtype)
        assert_same(argsort(up(x, on)), np.argsort(x, stable=True))


@pytest.mark.parametrize("on", SWEPT, ids=str)
@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "f2"])
def test_the_filling_of_a_tile_stays_last_when_descending(dtype, on):
    for n in (300, 2200):
        x = random(n, dtype)
        want = n - 1 - np.argsort(x[::-1], stable=True)[::-1]
        assert_same(argsort(up(x, on), descending=True), want)


def test_keys(device):
    for n in (0, 1, 256, 257, 4224, 4225, 3 * 4224):
        x = random(n, np.float32)
        assert_same(sort(up(x, device)), np.sort(x, stable=True))


def test_several_runs_of_tiles(real_device):
    x = random((2, 100_000), np.int64)
    assert_same(argsort(up(x, real_device)), np.argsort(x, stable=True))


@pytest.mark.parametrize(("name", "dtype"), [("sort", "f4"), ("argsort", "f8")])
def test_a_thread_updates_its_counters_without_compare_and_swap(name, dtype):
    kernel = getattr(gk.compile(f"from std.sort import {name}\n"), name)
    source = kernel.dump(np.zeros(10, dtype), target="cuda")
    assert "counters" in source
    assert "atomic_cas" not in source


def test_pairs_with_tiny_limits(small_device):
    keys, values = random((2, 4 * 2048 + 7), np.int8), maps((2, 4 * 2048 + 7))
    order = np.argsort(keys, stable=True)
    want = tuple(np.take_along_axis(a, order, 1) for a in (keys, values))
    assert_same(sort_pairs(up(keys, small_device), up(values, small_device)), want)


@pytest.mark.parametrize("on", SWEPT, ids=str)
def test_axes_and_descending(on):
    for shape in [(3, 300, 2), (4, 9, 5), (0, 300, 2), (2, 0, 2)]:
        x = small(shape, "u1")
        assert_same(argsort(up(x, on), 1, descending=True), np.argsort(~x, 1, stable=True))
    x = np.array([0.0, np.nan, -0.0, -np.inf, 2], "f2")
    assert_same(sort(up(x, on), descending=True), x[[1, 4, 0, 2, 3]])


def test_in_place_and_on_the_host():
    x = random(5000, np.float32)
    want = x.copy()
    want[::2].sort(stable=True)
    sort(x[::2], out=x[::2])
    assert_same(x, want)
    assert isinstance(sort(x), np.ndarray)


def test_from_a_kernel():
    m = gk.compile("""
from std.compact import compact
from std.sort import sort

kernel distinct(x: u8[n]) -> u8[k]:
    ordered = sort(x // 2)
    return compact(ordered, (arange(n) == 0) | (ordered != roll(ordered, 1)))
""")
    for n in (3000, 5000):
        x = small(n, "u1")
        assert_same(m.distinct(x), np.unique(x // 2))


def test_the_sanitizer_finds_nothing():
    m = gk.compile("from std.sort import argsort\nfrom std.compact import compact\n", sanitize=True)
    for x in (small(2200, "u2"), small(2100, "u1")):
        assert_same(m.argsort(x), np.argsort(x, stable=True))
    assert_same(m.compact(x, x > 9), x[x > 9])


def test_compact(device):
    for n, share in [(0, 1), (5000, 0), (5000, 0.3), (2 * 1920, 1)]:
        x, keep = maps(n), np.random.default_rng(0).random(n) < share
        assert_same(compact(up(x, device), keep), x[keep])


def test_compact_into_what_fits(small_device):
    x = small((90, 101)).T
    for room in (10_000, 77):
        out = gk.full(room, -1, "i4", device=small_device)
        assert_same(compact_into(up(x, small_device), x > 30, out), np.sum(x > 30))
        assert_same(out, np.append(x[x > 30], np.full(room, -1, "i4"))[:room])


def test_flatnonzero():
    x = small((70, 50), "f4") // 50
    assert_same(flatnonzero(x.T), np.flatnonzero(x.T))


def test_bad_arguments():
    x = np.ones(4)
    with raises(TypeError, "sort", "complex128"):
        sort(x + 0j)
    with raises(ValueError, "axis"):
        sort(x[0])
    with raises(ValueError, "(4,)", "(3,)"):
        sort_pairs(x, x[1:])
    with raises(ValueError, "(4,)", "(2, 2)"):
        compact(x, x.reshape(2, 2) > 0)
    with raises(TypeError, "keep", "bool"):
        compact(x, x)
    m = gk.compile("from std.compact import compact\n")
    for keep in (np.ones((3, 2), bool), np.ones(6, bool)):
        with raises(ValueError, "shape"):
            m.compact(np.ones((2, 3)), keep)
