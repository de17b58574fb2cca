"""The elementwise functions. The language's own have the standard's special cases."""

from __future__ import annotations

import builtins
from typing import Any

from ..runtime.array import Array
from . import _common, _dtypes
from ._dtypes import ANY, BITS, FLOATING, INTEGER, NUMERIC, ORDERED, REAL, REAL_FLOATING
from ._operations import Operation, binary, unary

_SAME = "{0}"
_TEST: dict[str, Any] = {"gives": "bool"}

add = binary("add", "`x1 + x2`.", NUMERIC, "+")
subtract = binary("subtract", "`x1 - x2`.", NUMERIC, "-")
multiply = binary("multiply", "`x1 * x2`.", NUMERIC, "*")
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

equal = binary("equal", "`x1 == x2`.", ANY, "==", **_TEST)
not_equal = binary("not_equal", "`x1 != x2`.", ANY, "!=", **_TEST)
less = binary("less", "`x1 < x2`.", ORDERED, "<", **_TEST)
less_equal = binary("less_equal", "`x1 <= x2`.", ORDERED, "<=", **_TEST)
greater = binary("greater", "`x1 > x2`.", ORDERED, ">", **_TEST)
greater_equal = binary("greater_equal", "`x1 >= x2`.", ORDERED, ">=", **_TEST)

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

abs = unary("abs", "The magnitude.", NUMERIC, gives="real")
negative = unary("negative", "`-x`.", NUMERIC)
positive = unary("positive", "`+x`, which is a copy.", NUMERIC, _SAME)
sign = unary("sign", "-1, 0 or 1; for a complex number, `x / abs(x)`.", NUMERIC)
square = unary("square", "`x * x`.", NUMERIC, "({0} ** 2)")
reciprocal = unary("reciprocal", "`1 / x`.", FLOATING, "(1 / {0})")
conj = unary("conj", "The complex conjugate.", NUMERIC)
real = unary("real", "The real part.", NUMERIC, "{0}.real", gives="real")
imag = unary("imag", "The imaginary part.", NUMERIC, "{0}.imag", gives="real")

ceil = unary("ceil", "The least whole number that is not below.", REAL, on_integers=_SAME)
floor = unary("floor", "The greatest whole number that is not above.", REAL, on_integers=_SAME)
trunc = unary("trunc", "The whole number towards zero.", REAL, on_integers=_SAME)
round = unary("round", "The nearest whole number; of two, the even.", NUMERIC, on_integers=_SAME)

isfinite = unary("isfinite", "Whether it is neither infinite nor NaN.", ANY, **_TEST)
isinf = unary("isinf", "Whether it, or a part of it, is infinite.", ANY, **_TEST)
isnan = unary("isnan", "Whether it, or a part of it, is NaN.", ANY, **_TEST)
signbit = unary("signbit", "Whether the sign bit is set.", REAL_FLOATING, **_TEST)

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
_where = Operation("where", "where({0}, {1}, {2})", ANY, conditions=1)


def pow(x1: Any, x2: Any, /) -> Array:
    """`x1 ** x2`. With the Python number 2 it is `x1 * x1`."""
    if type(x2) in (int, float) and x2 == 2 and type(x1) is Array:
        if x1.dtype.kind in (NUMERIC if type(x2) is int else FLOATING):
            return square(x1)
    return _pow(x1, x2)


def where(condition: Array, x1: Any, x2: Any, /) -> Array:
    """`x1` where the condition is true, and `x2` elsewhere."""
    return _where(condition, x1, x2)


def clip(x: Array, /, min: Any = None, max: Any = None) -> Array:
    """Each element moved to within the bounds, in the dtype of `x`. Any NaN gives NaN."""
    dtype = _common.array(x, "clip", REAL).dtype
    backend, (_, *bounds) = _common.operands(
        [x, *(0 if b is None else b for b in (min, max))], "clip"
    )
    result = x
    for given, bound, limit in zip((min, max), bounds, (maximum, minimum), strict=True):
        if given is None:
            continue
        if dtype.kind in INTEGER and type(bound) is int:
            info = _dtypes.iinfo(dtype)
            bound = builtins.max(info.min, builtins.min(bound, info.max))
        wide = _dtypes.common(dtype, bound, backend=backend)
        if wide.kind not in (INTEGER if dtype.kind in INTEGER else REAL_FLOATING):
            raise TypeError(f"clip keeps the dtype {dtype}, so a bound cannot be {wide}")
        result = limit(result, bound)
    if dtype.kind in INTEGER and result.dtype != dtype:  # or a bound past its range would wrap
        info = _dtypes.iinfo(dtype)
        result = minimum(maximum(result, info.min), info.max)
    return _common.copied(x) if result is x else _common.cast(result, dtype)
