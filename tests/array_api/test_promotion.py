"""Where the standard leaves a dtype or a value open, the result is NumPy's."""

import itertools
import operator
import warnings

import gk.array_api as xp
import numpy as np
import pytest
from agreement import everywhere
from harness import assert_same, near, raises

DTYPES = [np.dtype(code) for code in "?bhilBHILefdFD"]
NUMBERS = [True, 3, 300, -1, 2**63, -(2**70), 2.5, 1j]
SCALARS = NUMBERS + [dtype.type(3) for dtype in DTYPES]
COMPARISONS = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
BINARY = [
    *COMPARISONS,
    *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "pow", "maximum"),
    *("minimum", "atan2", "copysign", "hypot", "logaddexp", "nextafter", "logical_and"),
    *("logical_or", "logical_xor", "bitwise_and", "bitwise_or", "bitwise_xor"),
    *("bitwise_left_shift", "bitwise_right_shift"),
]
UNARY = [
    *("abs", "negative", "positive", "sign", "square", "reciprocal", "conj", "real", "imag"),
    *("ceil", "floor", "trunc", "round", "isfinite", "isinf", "isnan", "signbit", "sqrt", "exp"),
    *("log1p", "sin", "atanh", "bitwise_invert", "logical_not"),
]
# The standard gives complex numbers no order.
ORDERING = {*COMPARISONS[2:], "maximum", "minimum", "clip", "searchsorted"}


def edges(dtype):
    """Values that a narrower dtype would wrap, round or overflow."""
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        wanted = [low, -1, 1, 100, 2049, 100000, 2**24 + 1, 2**53 + 1, 2**63 - 1, high]
        return np.array([min(max(k, low), high) for k in wanted], dtype)
    with np.errstate(over="ignore"):
        return np.array([-3, -1, 0, 0.5, 100, 1000, 2048, 2**24, 2**53, 2**63]).astype(dtype)


def outcome(function, *operands):
    try:
        with warnings.catch_warnings(action="ignore"):
            return function(*operands)
    except (TypeError, OverflowError, ValueError) as error:
        return error


def check(function, *operands, on="reference", values=True):
    """`function(namespace, *operands)` gives what it gives on NumPy, or both refuse."""
    ours = [xp.asarray(x, device=on) if isinstance(x, np.ndarray) else x for x in operands]
    theirs = [x.copy() if isinstance(x, np.ndarray) else x for x in operands]
    got, want = outcome(function, xp, *ours), outcome(function, np, *theirs)
    where = [x.dtype if isinstance(x, np.ndarray) else x for x in operands]
    assert isinstance(got, Exception) == isinstance(want, Exception), (where, got, want)
    if not isinstance(want, Exception):
        assert got.dtype == want.dtype, where
        if values:
            assert_same(got, want, str(where))


def call(name):
    return lambda namespace, *operands: getattr(namespace, name)(*operands)


def allowed(name, *operands):
    return name not in ORDERING or not any(map(np.iscomplexobj, operands))


@pytest.mark.parametrize("name", BINARY)
def test_the_dtype_of_every_pair(name):
    arrays = [np.ones(1, dtype) for dtype in DTYPES]
    scalars = [x for x in SCALARS if "logical" not in name or abs(x.real) < 1000]
    for x, y in itertools.product(arrays, arrays + scalars):
        # NumPy compares a bool with an int64, but any integer has an answer.
        if name in COMPARISONS and x.dtype == bool and type(y) is int and abs(y) >= 2**63:
            continue
        if allowed(name, x, y):
            check(call(name), x, y, values=False)
            check(call(name), y, x, values=False)


@pytest.mark.parametrize("name", UNARY)
def test_functions_of_integers_and_bools(name):
    for dtype in DTYPES:
        if name == "positive" and dtype.kind == "b":  # NumPy 2.6 takes it, but not the standard
            with raises(TypeError, "not bool"):
                xp.positive(xp.asarray([True], device="reference"))
            continue
        exact = dtype.kind in "biu" and name not in ("exp", "log1p", "sin", "atanh")
        check(call(name), np.array([1, -1, 2, 100]).astype(dtype), values=exact)


@pytest.mark.parametrize("name", ["add", "divide", "equal", "less"])
def test_the_values_of_every_pair(name):
    for a, b in itertools.combinations_with_replacement(DTYPES[:-2], 2):
        check(call(name), edges(a)[:, None], edges(b))


def test_the_cases_that_lost_digits(device):
    for name, x, y in [
        ("multiply", np.uint8([200]), np.int64(2)),
        ("multiply", np.int32([100000]), np.int64(100000)),
        ("multiply", np.float32([0.1]), np.float64(0.1)),
        ("divide", np.float16([1000]), np.int64([100000])),
        ("equal", np.int64([2**24 + 1]), np.float32([2**24])),
        ("less", np.uint8([0, 255]), 256),
        ("less", np.int64([-1, 2**63 - 1, 5]), np.uint64([2**64 - 1, 2**63, 5])),
        ("multiply", np.array([True, False]), np.array([True, True])),
    ]:
        check(call(name), x, y, on=device)


@pytest.mark.parametrize("name", COMPARISONS)
def test_integers_compare_exactly(name):
    signed, unsigned = edges(np.dtype("i8")), edges(np.dtype("u8"))
    pairs = [(signed[:, None], unsigned), (signed, np.uint64(2**63)), (unsigned, np.int8(-1))]
    pairs += [(np.uint8([0, 255]), k) for k in (255, 256, -1, 2**70)]
    for x, y in pairs:
        check(call(name), x, y)
        check(call(name), y, x)


def test_numpy_scalars_keep_their_dtype_on_either_side_of_an_operator():
    for op in (operator.mul, operator.lt, operator.eq):
        for x, y in [(np.uint8([200]), np.int64(2)), (np.float32([0.1]), np.float64(0.1))]:
            check(lambda _, a, b: op(a, b), x, y)  # noqa: B023
            check(lambda _, a, b: op(b, a), x, y)  # noqa: B023
    assert 256 not in xp.zeros(3, dtype=xp.uint8, device="reference")
    assert xp.full(2, np.float32(1), device="reference").dtype == xp.float32


@pytest.mark.parametrize("op", [operator.iadd, operator.itruediv, operator.iand])
def test_in_place_operators(op):
    arrays = [np.ones(1, dtype) for dtype in DTYPES]
    for x, y in itertools.product(arrays[:2] + arrays[4:6] + arrays[8:11], arrays + SCALARS[:9]):
        check(lambda _, a, b: op(a, b), x, y, values=False)
    check(lambda _, a, b: op(a, b), np.float32([1]), np.int64([2**24 + 1]))


JOINS = {
    "where": lambda xp, x, y: xp.where(x == x, x, y),
    "clip": lambda xp, x, y: xp.clip(x, y, None),
    "concat": lambda xp, x, y: xp.concat([x, y]),
    "stack": lambda xp, x, y: xp.stack([x, y]),
    "matmul": lambda xp, x, y: xp.matmul(x[:0], y[:0]),
    "vecdot": lambda xp, x, y: xp.vecdot(x, y),
    "tensordot": lambda xp, x, y: xp.tensordot(x[:0], y[:0], axes=1),
    "outer": lambda xp, x, y: xp.linalg.outer(x, y),
}


@pytest.mark.parametrize("name", JOINS)
def test_the_dtype_of_functions_of_two_arrays(name):
    length = 0 if name in ("concat", "stack") else 1
    for a, b in itertools.product(DTYPES, DTYPES):
        x, y = np.ones(length, a), np.ones(length, b)
        if allowed(name, x, y):
            check(JOINS[name], x, y, values=False)


def test_result_type_and_can_cast():
    for a, b in itertools.product(DTYPES, DTYPES):
        assert xp.can_cast(a, b) == np.can_cast(a, b)
        for third in (*DTYPES, 300, 2.5, 1j, np.float32(1)):
            assert xp.result_type(a, b, third) == np.result_type(a, b, third)


@everywhere
def test_joining_and_searching_keep_every_digit(on):
    whole, rounded = np.int64([2**24 - 1, 2**24 + 1]), np.float32([2**24, 2**24 - 1])
    for function in (call("isin"), call("searchsorted"), call("matmul"), *JOINS.values()):
        check(function, whole, rounded, on=on)
    check(call("isin"), rounded, whole, on=on)
    flags = np.array([[True, False], [False, False]])
    check(call("matmul"), flags, flags.T, on=on)
    check(call("vecdot"), flags, flags.T, on=on)


@everywhere
def test_integers_are_found_exactly(on):
    signed, unsigned = edges(np.dtype("i8")), edges(np.dtype("u8"))
    narrow = np.uint8([0, 0, 7, 255])
    pairs = [(signed, unsigned), (unsigned, signed), (unsigned, np.int8(-1))]
    for line, values in pairs + [(narrow, k) for k in (-1, 7, 256, 2**70)]:
        # On Python's integers, since NumPy's own searches round these to float64.
        exact = line.astype(object), np.array(np.asarray(values).tolist(), object)
        x, y = (xp.asarray(a, device=on) if np.ndim(a) else a for a in (line, values))
        for side in ("left", "right"):
            assert_same(xp.searchsorted(x, y, side=side), np.searchsorted(*exact, side))
        assert_same(xp.isin(x, y), np.isin(*exact))
        assert_same(xp.isin(y, x, invert=True), np.isin(*exact[::-1], invert=True))


@everywhere
def test_clip_promotes_with_its_bounds(on):
    x = np.uint8([0, 3, 200])
    for bounds in [(-5, 300), (300, None), (0.5, 2.5), (np.int64(300), None), (1, np.int8([2]))]:
        check(call("clip"), x, *bounds, on=on)


def test_an_integer_to_a_negative_power_is_an_error(device):
    k = xp.asarray([2, -3], device=device)
    for exponent in (-1, np.int8(-1)):
        with raises(ValueError, "negative", "-1.0"):
            k**exponent
    assert_same(k**-1.0, near(np.float64([1 / 2, -1 / 3]), 1e-15))
    for work in (lambda: 10**k, lambda: xp.sum(k**k + 1), lambda: 10 ** k[1], lambda: k ** k[1]):
        with raises(ValueError, "negative"):
            np.asarray(work())
    with raises(ValueError, "negative"):
        np.asarray(k ** xp.full(2, -1, device=device))
    with raises(ValueError, "negative"):
        y = xp.asarray([2, 2], device=device)
        y **= k
        np.asarray(y)
    assert_same(10 ** abs(k), [100, 1000])


def test_half_floats_add_in_single_precision(device):
    x = xp.asarray(np.full(70000, 0.5, "f2"), device=device)
    assert_same(xp.sum(x), np.float16(35000))
    assert_same(xp.mean(x), np.float16(0.5))
    assert_same(xp.cumulative_sum(x)[-1], np.float16(35000))
    assert_same(x @ x, np.float16(17500))


@everywhere
def test_statistics_of_large_integers(on):
    for name in ("mean", "var", "std"):
        check(call(name), np.int64([1700000001, 1700000003]), on=on)
