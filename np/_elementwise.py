"""The ufuncs."""

from __future__ import annotations

from typing import Any

from .. import array_api as xp
from ..array_api import extras
from ..runtime.core.array import Array
from ._ufunc import ufunc

# fmt: off
__all__ = [
    "abs", "absolute", "acos", "acosh", "add", "arccos", "arccosh", "arcsin", "arcsinh", "arctan",
    "arctan2", "arctanh", "asin", "asinh", "atan", "atan2", "atanh", "bitwise_and", "bitwise_count",
    "bitwise_invert", "bitwise_left_shift", "bitwise_not", "bitwise_or", "bitwise_right_shift",
    "bitwise_xor", "cbrt", "ceil", "conj", "conjugate", "copysign", "cos", "cosh", "deg2rad",
    "degrees", "divide", "divmod", "equal", "exp", "exp2", "expm1", "fabs", "float_power", "floor",
    "floor_divide", "fmax", "fmin", "fmod", "gcd", "greater", "greater_equal", "heaviside", "hypot",
    "invert", "isfinite", "isinf", "isnan", "lcm", "ldexp", "left_shift", "less", "less_equal",
    "log", "log1p", "log2", "log10", "logaddexp", "logaddexp2", "logical_and", "logical_not",
    "logical_or", "logical_xor", "maximum", "minimum", "mod", "modf", "multiply", "negative",
    "nextafter", "not_equal", "positive", "pow", "power", "rad2deg", "radians", "reciprocal",
    "remainder", "right_shift", "rint", "sign", "signbit", "sin", "sinh", "sqrt", "square",
    "subtract", "tan", "tanh", "true_divide", "trunc", "ufunc",
]
# fmt: on

absolute = abs = ufunc("absolute", xp.abs)
arccos = acos = ufunc("arccos", xp.acos)
arccosh = acosh = ufunc("arccosh", xp.acosh)
add = ufunc("add", xp.add)
arcsin = asin = ufunc("arcsin", xp.asin)
arcsinh = asinh = ufunc("arcsinh", xp.asinh)
arctan = atan = ufunc("arctan", xp.atan)
arctan2 = atan2 = ufunc("arctan2", xp.atan2)
arctanh = atanh = ufunc("arctanh", xp.atanh)
bitwise_and = ufunc("bitwise_and", xp.bitwise_and)
invert = bitwise_invert = bitwise_not = ufunc("invert", xp.bitwise_invert)
left_shift = bitwise_left_shift = ufunc("left_shift", xp.bitwise_left_shift)
bitwise_or = ufunc("bitwise_or", xp.bitwise_or)
right_shift = bitwise_right_shift = ufunc("right_shift", xp.bitwise_right_shift)
bitwise_xor = ufunc("bitwise_xor", xp.bitwise_xor)
ceil = ufunc("ceil", xp.ceil)
conjugate = conj = ufunc("conjugate", xp.conj)
copysign = ufunc("copysign", xp.copysign)
cos = ufunc("cos", xp.cos)
cosh = ufunc("cosh", xp.cosh)
divide = true_divide = ufunc("divide", xp.divide)
equal = ufunc("equal", xp.equal)
exp = ufunc("exp", xp.exp)
expm1 = ufunc("expm1", xp.expm1)
floor = ufunc("floor", xp.floor)
floor_divide = ufunc("floor_divide", xp.floor_divide)
greater = ufunc("greater", xp.greater)
greater_equal = ufunc("greater_equal", xp.greater_equal)
hypot = ufunc("hypot", xp.hypot)
isfinite = ufunc("isfinite", xp.isfinite)
isinf = ufunc("isinf", xp.isinf)
isnan = ufunc("isnan", xp.isnan)
less = ufunc("less", xp.less)
less_equal = ufunc("less_equal", xp.less_equal)
log = ufunc("log", xp.log)
log1p = ufunc("log1p", xp.log1p)
log2 = ufunc("log2", xp.log2)
log10 = ufunc("log10", xp.log10)
logaddexp = ufunc("logaddexp", xp.logaddexp)
logical_and = ufunc("logical_and", xp.logical_and)
logical_not = ufunc("logical_not", xp.logical_not)
logical_or = ufunc("logical_or", xp.logical_or)
logical_xor = ufunc("logical_xor", xp.logical_xor)
maximum = ufunc("maximum", xp.maximum)
minimum = ufunc("minimum", xp.minimum)
multiply = ufunc("multiply", xp.multiply)
negative = ufunc("negative", xp.negative)
nextafter = ufunc("nextafter", xp.nextafter)
not_equal = ufunc("not_equal", xp.not_equal)
positive = ufunc("positive", xp.positive)
power = pow = ufunc("power", xp.pow)
reciprocal = ufunc("reciprocal", xp.reciprocal)
remainder = mod = ufunc("remainder", xp.remainder)
sign = ufunc("sign", xp.sign)
signbit = ufunc("signbit", xp.signbit)
sin = ufunc("sin", xp.sin)
sinh = ufunc("sinh", xp.sinh)
sqrt = ufunc("sqrt", xp.sqrt)
square = ufunc("square", xp.square)
subtract = ufunc("subtract", xp.subtract)
tan = ufunc("tan", xp.tan)
tanh = ufunc("tanh", xp.tanh)
trunc = ufunc("trunc", xp.trunc)

bitwise_count = ufunc("bitwise_count", extras.bitwise_count)
cbrt = ufunc("cbrt", extras.cbrt)
deg2rad = ufunc("deg2rad", extras.deg2rad)
exp2 = ufunc("exp2", extras.exp2)
fabs = ufunc("fabs", extras.fabs)
float_power = ufunc("float_power", extras.float_power)
fmax = ufunc("fmax", extras.fmax)
fmin = ufunc("fmin", extras.fmin)
fmod = ufunc("fmod", extras.fmod)
gcd = ufunc("gcd", extras.gcd)
heaviside = ufunc("heaviside", extras.heaviside)
lcm = ufunc("lcm", extras.lcm)
ldexp = ufunc("ldexp", extras.ldexp)
logaddexp2 = ufunc("logaddexp2", extras.logaddexp2)
rad2deg = ufunc("rad2deg", extras.rad2deg)
rint = ufunc("rint", extras.rint)
degrees = ufunc("degrees", extras.rad2deg)
radians = ufunc("radians", extras.deg2rad)


def _divmod(x1: Any, x2: Any) -> tuple[Array, Array]:
    """`x1 // x2` and `x1 % x2`."""
    return xp.floor_divide(x1, x2), xp.remainder(x1, x2)


def _modf(x: Array) -> tuple[Array, Array]:
    """The fractional and the whole part, both with the sign of `x`."""
    x = xp.copysign(x, x)  # which makes floats of integers
    whole = xp.trunc(x)
    return xp.copysign(xp.where(xp.isinf(x), 0, x - whole), x), whole


divmod = ufunc("divmod", _divmod)
modf = ufunc("modf", _modf)
