"""The elementwise functions. gk's built-ins already follow the standard's special cases."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from ..runtime.core.array import Array
from . import _common, _dtypes
from ._dtypes import ANY, BITS, FLOATING, INTEGER, NUMERIC, ORDERED, REAL, REAL_FLOATING
from ._operations import Operation, binary, comparison, unary

_SAME = "{0}"
_WHOLE: dict[str, Any] = {"on_integers": _SAME, "ufunc": False}

add = binary("add", "`x1 + x2`.", ANY, "+", on_bools="({0} | {1})")
subtract = binary("subtract", "`x1 - x2`.", NUMERIC, "-")
multiply = binary("multiply", "`x1 * x2`.", ANY, "*", on_bools="({0} & {1})")
divide = binary("divide", "`x1 / x2`.", FLOATING, "/")
floor_divide = binary("floor_divide", "`x1 // x2`. An integer divided by zero gives 0.", REAL, "//")
remainder = binary("remainder", "`x1 % x2`, which has the sign of `x2`.", REAL, "%")
maximum = binary("maximum", "The greater of each pair, or NaN if either is.", ORDERED)
minimum = binary("minimum", "The lesser of each pair, or NaN if either is.", ORDERED)
atan2 = binary("atan2", "The angle of the point `(x2, x1)`.", REAL_FLOATING)
copysign = binary("copysign", "The magnitude of `x1` with the sign of `x2`.", REAL_FLOATING)
hypot = binary("hypot", "`sqrt(x1**2 + x2**2)`, with no overflow on the way.", REAL_FLOATING)
logaddexp = binary("logaddexp", "`log(exp(x1) + exp(x2))`, with no overflow.", REAL_FLOATING)
nextafter = binary("nextafter", "The next float after `x1` towards `x2`.", REAL_FLOATING)

equal = comparison("equal", ANY, "==", operator.eq)
not_equal = comparison("not_equal", ANY, "!=", operator.ne)
less = comparison("less", ORDERED, "<", operator.lt)
less_equal = comparison("less_equal", ORDERED, "<=", operator.le)
greater = comparison("greater", ORDERED, ">", operator.gt)
greater_equal = comparison("greater_equal", ORDERED, ">=", operator.ge)

bitwise_and = binary("bitwise_and", "`x1 & x2`.", BITS, "&")
bitwise_or = binary("bitwise_or", "`x1 | x2`.", BITS, "|")
bitwise_xor = binary("bitwise_xor", "`x1 ^ x2`.", BITS, "^")
bitwise_left_shift = binary("bitwise_left_shift", "`x1 << x2`.", INTEGER, "<<")
bitwise_right_shift = binary("bitwise_right_shift", "`x1 >> x2`.", INTEGER, ">>")
bitwise_invert = unary("bitwise_invert", "`~x`.", BITS)
logical_and = binary("logical_and", "Whether both are true.", ANY, conditions=2)
logical_or = binary("logical_or", "Whether either is true.", ANY, conditions=2)
logical_xor = binary("logical_xor", "Whether exactly one is true.", ANY, conditions=2)
logical_not = unary("logical_not", "Whether it is false.", ANY, conditions=1)

abs = unary("abs", "The magnitude.", ANY, gives="real", on_bools=_SAME)
negative = unary("negative", "`-x`.", NUMERIC)
positive = unary("positive", "`+x`, which is a copy.", NUMERIC, _SAME)
sign = unary("sign", "-1, 0 or 1; for a complex number, `x / abs(x)`.", NUMERIC)
square = unary("square", "`x * x`.", NUMERIC, "({0} ** 2)")
reciprocal = unary(
    "reciprocal",
    "`1 / x`. For integers it is truncated, as in NumPy.",
    NUMERIC,
    "({T}(1) / {0})",
    on_integers="({0} * {T}(abs({0}) == 1))",
)
conj = unary("conj", "The complex conjugate.", NUMERIC)
real = unary("real", "The real part.", ANY, "{0}.real", gives="real", **_WHOLE)
imag = unary(
    "imag",
    "The imaginary part.",
    ANY,
    "{0}.imag",
    gives="real",
    ufunc=False,
    on_bools="({0} & False)",
)

ceil = unary("ceil", "The least whole number that is not below.", ORDERED, **_WHOLE)
floor = unary("floor", "The greatest whole number that is not above.", ORDERED, **_WHOLE)
trunc = unary("trunc", "The whole number towards zero.", ORDERED, **_WHOLE)

isfinite = unary("isfinite", "Whether it is neither infinite nor NaN.", ANY, gives="bool")
isinf = unary("isinf", "Whether it, or a part of it, is infinite.", ANY, gives="bool")
isnan = unary("isnan", "Whether it, or a part of it, is NaN.", ANY, gives="bool")
signbit = unary("signbit", "Whether the sign bit is set.", REAL_FLOATING, gives="bool")

sqrt = unary("sqrt", "The principal square root.", FLOATING)
exp = unary("exp", "`e ** x`.", FLOATING)
expm1 = unary("expm1", "`exp(x) - 1`, accurate near zero.", FLOATING)
log = unary("log", "The natural logarithm.", FLOATING)
log1p = unary("log1p", "`log(1 + x)`, accurate near zero.", FLOATING)
log2 = unary("log2", "The logarithm to base 2.", FLOATING)
log10 = unary("log10", "The logarithm to base 10.", FLOATING)
sin = unary("sin", "The sine.", FLOATING)
cos = unary("cos", "The cosine.", FLOATING)
tan = unary("tan", "The tangent.", FLOATING)
asin = unary("asin", "The inverse sine.", FLOATING)
acos = unary("acos", "The inverse cosine.", FLOATING)
atan = unary("atan", "The inverse tangent.", FLOATING)
sinh = unary("sinh", "The hyperbolic sine.", FLOATING)
cosh = unary("cosh", "The hyperbolic cosine.", FLOATING)
tanh = unary("tanh", "The hyperbolic tangent.", FLOATING)
asinh = unary("asinh", "The inverse hyperbolic sine.", FLOATING)
acosh = unary("acosh", "The inverse hyperbolic cosine.", FLOATING)
atanh = unary("atanh", "The inverse hyperbolic tangent.", FLOATING)

_pow = binary("pow", "", NUMERIC, "**")
_round = unary("round", "", NUMERIC, **_WHOLE)
_where = Operation("where", "where({0}, {1}, {2})", ANY, conditions=1)


def pow(x1: Any, x2: Any, /) -> Array:
    """`x1 ** x2`. With the Python number 2 it is `x1 * x1`.

    An integer to a negative integer power is a ValueError: at once for a scalar exponent, and
    otherwise when the result is waited for.
    """
    if type(x1) is Array and type(x2) is not Array:
        if type(x2) in (int, float) and x2 == 2:
            if x1.dtype.kind in (NUMERIC if type(x2) is int else FLOATING):
                return square(x1)
        elif isinstance(x2, int | np.integer) and x2 < 0 and _dtypes.common(x1, x2).kind in BITS:
            raise ValueError(
                f"an integer cannot be raised to the negative integer power {x2}; "
                f"write {x2}.0 for a float result"
            )
    return _pow(x1, x2)


def round(x: Array, /) -> Array:
    """The nearest whole number. A tie goes to the even one."""
    if _common.array(x, "round").dtype.kind == "b":
        x = _common.cast(x, _dtypes.float16)
    return _round(x)


def where(condition: Array, x1: Any, x2: Any, /) -> Array:
    """`x1` where the condition is true, and `x2` elsewhere."""
    return _where(condition, x1, x2)


def clip(x: Array, /, min: Any = None, max: Any = None) -> Array:
    """Each element moved to within the bounds, with which it is promoted. Any NaN gives NaN."""
    if _common.array(x, "clip", ORDERED).dtype.kind in INTEGER:
        # A Python integer that limits nothing need not fit the dtype.
        info = _dtypes.iinfo(x)
        min = None if type(min) is int and min <= info.min else min
        max = None if type(max) is int and max >= info.max else max
    limits = [(f, bound) for f, bound in ((maximum, min), (minimum, max)) if bound is not None]
    if not limits:
        return _common.copied(x)
    backend, (_, *bounds) = _common.operands([x, *(bound for _, bound in limits)], "clip")
    dtype = _dtypes.require(_dtypes.common(x, *bounds, backend=backend), ORDERED, "clip")
    result = _common.cast(x, dtype)
    for (limit, _), bound in zip(limits, bounds, strict=True):
        result = limit(result, bound)
    return result
