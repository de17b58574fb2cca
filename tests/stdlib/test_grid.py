"""Sampling a field on a lattice."""

import gk
import numpy as np
import pytest
from gk.stdlib.grid import sample
from harness import assert_same, near, raises

# A domain, and a lattice that reaches past it on both sides.
CASES = [
    (gk.Domain(-0.3, 0.7, 7), (-0.5,), (0.6,), (23,)),
    (gk.Domain((1, -2), (3, 0.5), (6, 10)), (0.5, -2.1), (4.5, -1.4), (9, 14)),
    (gk.Domain((0, 1, 2), (1, 2, 3), (3, 4, 5)), (-0.2, 3.3, 1.5), (1.2, 0.8, 5.5), (6, 5, 7)),
]
RANKS = pytest.mark.parametrize(("d", "lo", "hi", "shape"), CASES, ids=["1d", "2d", "3d"])


def lattice(lo, hi, shape):
    return [a + (b - a) * (np.arange(n) + 0.5) / n for a, b, n in zip(lo, hi, shape, strict=True)]


def by_points(field, d, lo, hi, shape):
    out, axes = np.full(shape, np.nan, field.dtype), lattice(lo, hi, shape)
    for index in np.ndindex(shape):
        cell = field[d.point([axis[i] for axis, i in zip(axes, index, strict=True)])]
        if cell.size:
            out[index] = cell.item()
    return out


def by_interp(field, d, lo, hi, shape):
    ends = np.add(d.origin, d.size)
    centres = lattice(d.origin, ends, d.shape)
    for axis, x in enumerate(lattice(lo, hi, shape)):
        x = np.where((d.origin[axis] <= x) & (x < ends[axis]), x, np.nan)
        field = np.apply_along_axis(lambda y, *xs: np.interp(*xs, y), axis, field, x, centres[axis])
    return field


@RANKS
def test_both_methods_match_numpy(device, d, lo, hi, shape):
    field = np.random.default_rng(0).random(d.shape, np.float32)
    there = gk.asarray(field, device=device)
    nearest = sample(there, d, lo, hi, shape)
    assert nearest.device is device and 0 < np.isnan(nearest).sum() < nearest.size
    assert_same(nearest, by_points(field, d, lo, hi, shape))
    linear = sample(there, d, lo, hi, shape, method="linear")
    assert_same(linear, near(by_interp(field, d, lo, hi, shape), 0, 3e-7))


def test_a_sample_on_an_edge_is_in_the_cell_that_point_gives():
    rng = np.random.default_rng(1)
    for origin, size in [(0, 1), (0.1, 0.7), (-1e6, 0.3), *rng.random((20, 2))]:
        d, field = gk.Domain(origin, size, 60), np.arange(60.0)
        for margin, count in [(0, 30), (size / 120, 61)]:
            box = (origin - margin,), (origin + size + margin,), (count,)
            assert_same(sample(field, d, *box), by_points(field, d, *box))


def test_the_domain_includes_only_its_lower_edge():
    d, field = gk.Domain(0, 1, 4), np.float32([1, 2, 3, 4])
    for method, middle in [("nearest", 3), ("linear", 2.5)]:
        for x, want in [(-1e-9, np.nan), (0, 1), (0.5, middle), (1 - 1e-12, 4), (1, np.nan)]:
            assert_same(sample(field, d, x, x, 1, method=method), [want])


def test_a_cell_that_has_no_weight_is_not_read(device):
    d, field = gk.Domain(0, 1, 4), np.float32([1, np.nan, -0.0, np.inf])
    assert_same(sample(gk.asarray(field, device=device), d, 0, 1, 4, method="linear"), field)


def test_infinite_and_huge_neighbours(device):
    field = np.float32([-np.inf, 1, -np.inf, -np.inf, np.inf, 3e38, -3e38])
    got = sample(gk.asarray(field, device=device), gk.Domain(0, 7, 7), 0.5, 6.5, 6, "linear")
    assert_same(got, np.float32([-np.inf, -np.inf, -np.inf, np.nan, np.inf, 0]))


@pytest.mark.parametrize(
    ("dtype", "result"),
    [("?", "f4"), ("u1", "f4"), ("i8", "f8"), ("f2", "f4"), (">f8", "f8"), ("c8", "c8")],
)
def test_the_result_is_of_a_type_that_has_nan(dtype, result):
    field = np.array([0, 1], dtype)
    got = sample(field, gk.Domain(0, 2, 2), 0.5, 2.5, 4, method="linear")
    assert isinstance(got, np.ndarray)
    assert_same(got, np.array([0.25, 0.75, 1, np.nan], result))


def test_a_plane_of_a_strided_field_in_double(real_device):
    d, lo, hi, shape = CASES[2][0], (0, 2.2, 2), (1, 2.2, 5), (4, 1, 9)
    whole = np.random.default_rng(2).random((10, 4, 3))
    got = sample(gk.asarray(whole, device=real_device)[::-2].T, d, lo, hi, shape, method="linear")
    assert_same(got, near(by_interp(whole[::-2].T, d, lo, hi, shape), 0, 1e-14))


def test_an_empty_lattice():
    d, lo, hi, _ = CASES[1]
    assert sample(np.zeros(d.shape), d, lo, hi, (0, 3)).shape == (0, 3)


def test_bad_arguments_are_named():
    d, lo, hi, shape = CASES[1]
    good = {"field": np.zeros(d.shape), "d": d, "lo": lo, "hi": hi, "shape": shape}
    for error, name, value, text in [
        (ValueError, "field", np.zeros((10, 6)), "(6, 10)"),
        (TypeError, "field", [[0.0]], "list"),
        (TypeError, "field", np.zeros(d.shape, "f4,f4"), "numbers"),
        (TypeError, "d", d.shape, "gk.Domain"),
        (ValueError, "lo", (0, 0, 0), "2 coordinates"),
        (ValueError, "hi", (np.nan, 0), "finite"),
        (ValueError, "shape", 4, "2 lengths"),
        (ValueError, "shape", (4, -1), "0 or more"),
        (TypeError, "shape", (4, 1.5), "integers"),
        (ValueError, "method", "cubic", "'linear'"),
    ]:
        with raises(error, name, text):
            sample(**good | {name: value})
