"""Operators and elementwise functions: NumPy's, but for the manual's tables of differences."""

import functools
import math
import operator
from fractions import Fraction

import numpy as np

from .scalars import NUMBERS, Fixed, cast, operand


class Unspecified(Exception):
    """The manual leaves the bits of a result open, as it does the order of a scan."""


def _kind(x):
    """The value's `dtype.kind`. An integer literal has none, since it takes any type."""
    return "-" if type(x) is int else "f" if type(x) is float else x.dtype.kind


def _promoted(apply, operands, fractional=False):
    """Applies a function to operands of one type. If `fractional`, integers give a float."""
    operands = [operand(x) for x in operands]
    typed = [x.dtype for x in operands if type(x) not in (int, float)]
    if floats := [dtype for dtype in typed if dtype.kind in "fc"]:
        working = final = functools.reduce(np.promote_types, floats).type
        if final is np.float16 and any(dtype.kind in "iu" for dtype in typed):
            working = np.float32
    elif fractional or float in map(type, operands):
        working, final = np.float64, float
    elif typed:
        working = final = functools.reduce(np.promote_types, typed).type
    else:
        working, final = np.int64, int
    result = apply(*(x if _holds(x, working) else cast(x, working) for x in operands))
    if isinstance(result, np.ndarray):
        fixed = all(type(x) is Fixed for x in operands if isinstance(x, np.ndarray))
        result = result.view(Fixed if fixed else np.ndarray)
    if final is working or result.dtype != working:
        return result
    if final is np.float16:
        return cast(result, final)
    return result if isinstance(result, np.ndarray) else final(result)


def _holds(x, number):
    return isinstance(x, np.ndarray) and x.dtype.type is number


def _function(apply, fractional=False):
    """Wraps `apply` to promote its operands. Scalars of one type, the usual case, skip that."""
    plain = {number for number in NUMBERS if not fractional or issubclass(number, np.inexact)}

    def call(a, *others):
        number = type(a)
        if number in plain and len(others) < 2:
            if not others:
                return apply(a)
            (b,) = others
            if type(b) is number:
                return apply(a, b)
            if type(b) is int or (type(b) is float and issubclass(number, np.floating)):
                return apply(a, number(b))
        return _promoted(apply, (a, *others), fractional)

    return call


def _select(test, a, b):
    return np.where(test, a, b) if isinstance(test, np.ndarray) else a if test else b


def _complex(real, imag):
    result = np.empty(np.shape(real), np.promote_types(real.dtype, np.complex64))
    result.real, result.imag = real, imag
    return result[()]


def _multiply(z, w):
    if z.dtype.kind != "c":
        return z * w
    # NumPy may fuse these products and sums.
    return _complex(z.real * w.real - z.imag * w.imag, z.real * w.imag + z.imag * w.real)


def _divide(z, w):
    if z.dtype.kind != "c":
        return z / w
    x, y, u, v = z.real, z.imag, w.real, w.imag
    wide = abs(u) >= abs(v)
    r = _select(wide, v / u, u / v)
    s = 1 / _select(wide, u + v * r, v + u * r)
    real, imag = _select(wide, x + y * r, x * r + y) * s, _select(wide, y - x * r, y * r - x) * s
    return _complex(_select(w == 0, x / abs(u), real), _select(w == 0, y / abs(u), imag))


def _floor_divide(a, b):
    if a.dtype.kind != "f":
        return a // b
    return _select(np.isfinite(a) & np.isfinite(b), a // b, a / b)


def _least(a, b):
    """NaN wins, and -0 is below +0."""
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return np.where((a < b) | (a != a) | (a == b) & np.signbit(a), a, b)
    return a if a < b or a != a or (a == b and math.copysign(1, a) < 0) else b


def _greatest(a, b):
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return np.where((a > b) | (a != a) | (a == b) & np.signbit(b), a, b)
    return a if a > b or a != a or (a == b and math.copysign(1, b) < 0) else b


def _skipping_nan(extreme):
    return _function(lambda a, b: extreme(_select(a != a, b, a), _select(b != b, a, b)))


def _fma(a, b, c):
    """For f32. The product is exact in f64, and a sum rounded to odd there can be rounded again."""
    product, c = cast(a, np.float64) * cast(b, np.float64), cast(c, np.float64)
    total = product + c
    part = total - product
    lost = (product - (total - part)) + (c - part)
    even = np.isfinite(total) & (lost != 0) & (total.view(np.int64) & 1 == 0)
    return cast(_select(even, np.nextafter(total, lost * np.inf), total), np.float32)


def _exact_fma(a, b, c):
    """For f64, which has no wider type to work in."""
    a, b, c = float(a), float(b), float(c)
    if not (math.isfinite(a) and math.isfinite(b) and a and b):
        return a * b + c  # the product is exact
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def fma(a, b, c):
    """On arrays of f32 or of f64."""
    return _fma(a, b, c) if c.dtype == np.float32 else np.vectorize(_exact_fma, "d")(a, b, c)


def _unsigned(x):
    return x.view(f"u{x.itemsize}")


def _clz(x):
    bits = _unsigned(x)
    for power in range(x.itemsize.bit_length() + 2):
        bits = bits | bits >> 2**power
    return np.bitwise_count(~bits)


def _shift(apply):
    def call(x, count):
        x, count = operand(x), operand(count)
        width = 8 * x.itemsize
        return apply(x, cast(_select((count < 0) | (count > width), width, count), x.dtype.type))

    return call


def _comparison(compare):
    usual = _function(compare)

    def call(a, b):
        if type(a) is not type(b) or type(a) not in NUMBERS:
            a, b = operand(a), operand(b)
            if _kind(a) + _kind(b) in ("if", "uf", "fi", "fu"):
                a, b = cast(a, np.float64), cast(b, np.float64)
        return usual(a, b)

    return call


def _unspecified(name):
    def call(*operands):
        raise Unspecified(f"the last bits of `{name}`")

    return call


def _integer_power(x, exponent):
    """NumPy's, which refuses a negative power, except that 1 and -1 have them."""
    return np.power(x, _select((exponent < 0) & (abs(x) == 1), exponent & 1, exponent))


_add, _times, _raised = _function(operator.add), _function(_multiply), _function(_integer_power)
minimum, maximum = _function(_least), _function(_greatest)


def add(a, b):
    return a + b if type(a) is list and type(b) is list else _add(a, b)


def multiply(a, b):
    return a * b if type(a) is list and type(b) is int else _times(a, b)


def power(x, exponent):
    if type(exponent) is int and exponent == 2:
        return multiply(x, x)
    if _kind(operand(x)) in "fc":
        raise Unspecified("the last bits of `**`")
    return _raised(x, exponent)


def where(test, a, b):
    return _promoted(lambda a, b: np.where(test, a, b), (a, b)).view(np.ndarray)


divide = _function(_divide, fractional=True)

# By the names of Python's syntax nodes.
_OPERATORS = {
    "Add": add,
    "Sub": _function(operator.sub),
    "Mult": multiply,
    "Div": divide,
    "FloorDiv": _function(_floor_divide),
    "Mod": _function(operator.mod),
    "Pow": power,
    "LShift": _shift(operator.lshift),
    "RShift": _shift(operator.rshift),
    "BitAnd": _function(operator.and_),
    "BitOr": _function(operator.or_),
    "BitXor": _function(operator.xor),
    "USub": lambda x: -operand(x),
    "Invert": lambda x: ~operand(x),
    "Lt": _comparison(operator.lt),
    "LtE": _comparison(operator.le),
    "Gt": _comparison(operator.gt),
    "GtE": _comparison(operator.ge),
    "Eq": _comparison(operator.eq),
    "NotEq": _comparison(operator.ne),
}
_AS_NUMPY = """
    floor ceil trunc sign conj fmod copysign isnan isinf isfinite
    logical_not logical_and logical_or logical_xor
"""
_TRANSCENDENTAL = """
    exp exp2 expm1 log log1p log2 log10 erf sin cos tan asin acos atan
    sinh cosh tanh asinh acosh atanh pow atan2 hypot
"""
NAMES = {
    **{f"_{name}": function for name, function in _OPERATORS.items()},
    **{name: _function(getattr(np, name)) for name in _AS_NUMPY.split()},
    **{name: _unspecified(name) for name in _TRANSCENDENTAL.split()},
    "add": add,
    "abs": lambda x: abs(operand(x)),
    "round": _function(np.rint),
    "sqrt": _function(np.sqrt, fractional=True),
    "rsqrt": _function(lambda x: 1 / np.sqrt(x), fractional=True),
    "fma": _function(_fma),
    "fmin": _skipping_nan(_least),
    "fmax": _skipping_nan(_greatest),
    "clip": lambda x, low, high: minimum(maximum(x, low), high),
    "where": where,
    "popcount": _function(lambda x: np.bitwise_count(_unsigned(x))),
    "clz": _function(_clz),
    "bitcast": lambda x, type: x.view(type.number),
    "inf": math.inf,
    "nan": math.nan,
    "pi": math.pi,
}
