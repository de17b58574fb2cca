"""The primitive operations on real scalars: the types that each takes, and its meaning in NumPy.

The interpreter and constant folding both use this table. Everything else (complex arithmetic, float
`//` and `%`, integer powers) is written in gk on top of it. An operation on f16 is done in f32, and
the result is rounded to f16.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..types import BOOL, F16, Scalar

Values = NDArray[Any]

_INTEGER = ("int", "uint")
_FLOAT = ("float",)
_NUMBER = _INTEGER + _FLOAT
_BITS = ("bool", *_INTEGER)
_ANY = ("bool", *_NUMBER)

BIN_MASK = 31  # the low bits of an operand of `add_binned`, which name its bin


@dataclass(frozen=True)
class Operation:
    """All operands have one type, whose kind is in `kinds`.

    The result has that type too, except that a `test` gives a bool.
    """

    arity: int
    kinds: tuple[str, ...]
    meaning: Callable[..., Any]
    test: bool = False
    vendor: bool = False  # the last bits differ between devices, so it is never folded


def _extreme(pick: Callable[..., Any], join_signs: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `min` or `max` treat -0 as less than +0, where NumPy may pick either.

    Equal floats differ at most in the sign bit, so `join_signs` on their bits picks the right one.
    """

    def meaning(a: Values, b: Values) -> Any:
        if a.dtype.kind != "f":
            return pick(a, b)
        bits = f"u{a.dtype.itemsize}"
        return np.where(a == b, join_signs(a.view(bits), b.view(bits)).view(a.dtype), pick(a, b))

    return meaning


def _skipping_nan(extreme: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: np.where(np.isnan(a), b, np.where(np.isnan(b), a, extreme(a, b)))


def fma_once(a: float, b: float, c: float) -> float:
    """`a * b + c`, rounded once."""
    if not (math.isfinite(a) and math.isfinite(b)) or a == 0 or b == 0:
        return a * b + c
    if not math.isfinite(c):
        return c
    (p, q), (r, s), (t, u) = a.as_integer_ratio(), b.as_integer_ratio(), c.as_integer_ratio()
    exact = p * r * u + t * q * s
    try:
        return exact / (q * s * u)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def _exact_sum(a: Values, b: Values) -> tuple[Values, Values]:
    """The rounded sum, and the error of that rounding (Knuth's TwoSum)."""
    total = np.asarray(a + b)
    share = total - a
    return total, (a - (total - share)) + (b - share)


def _odd_sum(a: Values, b: Values) -> Values:
    """An f64 sum rounded to odd, so that rounding it again to fewer bits is still correct."""
    total, error = _exact_sum(a, b)
    nudge = np.isfinite(total) & (error != 0) & (total.view(np.int64) & 1 == 0)
    return np.where(nudge, np.nextafter(total, np.copysign(np.inf, error)), total)


def _halves(a: Values) -> tuple[Values, Values]:
    """Splits an f64 into two parts of 26 bits, whose products are exact (Veltkamp's split)."""
    scaled = a * (2.0**27 + 1)
    high = scaled - (scaled - a)
    return high, a - high


def _fma(a: Values, b: Values, c: Values) -> Any:
    if a.dtype != np.float64:
        return _odd_sum(a.astype(np.float64) * b, c.astype(np.float64))
    # Boldo and Melquiond's emulation, which holds unless something overflows or underflows.
    a, b, c = np.broadcast_arrays(a, b, c)
    product, (a1, a0), (b1, b0) = a * b, _halves(a), _halves(b)
    high, low = _exact_sum(c, product)
    result = high + _odd_sum(low, a1 * b1 - product + a1 * b0 + a0 * b1 + a0 * b0)
    plain = (a == 0) | (b == 0) | ~(np.isfinite(a) & np.isfinite(b))
    result = np.where(plain, high, result)
    hard = ~plain & ~(np.isfinite(result) & (abs(product) > 2.0**-900))
    result[hard] = list(map(fma_once, a[hard].tolist(), b[hard].tolist(), c[hard].tolist()))
    return result


def _add_binned(a: Values, b: Values) -> Any:
    first, second = a & BIN_MASK, b & BIN_MASK
    return np.where(first == second, a + b - second, np.where(first > second, a, b))


def _popcount(a: Values) -> Any:
    return np.bitwise_count(a.view(f"u{a.dtype.itemsize}"))


def _clz(a: Values) -> Any:
    bits, smeared = a.dtype.itemsize * 8, a.view(f"u{a.dtype.itemsize}")
    for k in range(bits.bit_length() - 1):
        smeared = smeared | smeared >> (1 << k)
    return bits - np.bitwise_count(smeared)


def _vendor(function: Callable[..., Any], arity: int = 1) -> Operation:
    """An operation whose last bits vary by device. It runs in f64, so an f32 result is accurate."""
    return Operation(
        arity, _FLOAT, lambda *args: function(*(a.astype(np.float64) for a in args)), vendor=True
    )


_min = _extreme(np.minimum, np.bitwise_or)
_max = _extreme(np.maximum, np.bitwise_and)

OPERATIONS: dict[str, Operation] = {
    "add": Operation(2, _NUMBER, np.add),
    "sub": Operation(2, _NUMBER, np.subtract),
    "mul": Operation(2, _NUMBER, np.multiply),
    "div": Operation(2, _FLOAT, np.divide),
    "floordiv": Operation(2, _INTEGER, np.floor_divide),
    "mod": Operation(2, _INTEGER, np.remainder),
    "neg": Operation(1, _NUMBER, np.negative),
    "abs": Operation(1, _NUMBER, np.abs),
    "min": Operation(2, _ANY, _min),
    "max": Operation(2, _ANY, _max),
    "fmin": Operation(2, _FLOAT, _skipping_nan(_min)),
    "fmax": Operation(2, _FLOAT, _skipping_nan(_max)),
    "and": Operation(2, _BITS, np.bitwise_and),
    "or": Operation(2, _BITS, np.bitwise_or),
    "xor": Operation(2, _BITS, np.bitwise_xor),
    "not": Operation(1, _BITS, np.invert),
    # The checker clips a shift count of a wider type to -1..bits before it converts the count.
    "shl": Operation(2, _INTEGER, np.left_shift),
    "shr": Operation(2, _INTEGER, np.right_shift),
    "popcount": Operation(1, _INTEGER, _popcount),
    "clz": Operation(1, _INTEGER, _clz),
    "eq": Operation(2, _ANY, np.equal, test=True),
    "ne": Operation(2, _ANY, np.not_equal, test=True),
    "lt": Operation(2, _ANY, np.less, test=True),
    "le": Operation(2, _ANY, np.less_equal, test=True),
    "gt": Operation(2, _ANY, np.greater, test=True),
    "ge": Operation(2, _ANY, np.greater_equal, test=True),
    "isnan": Operation(1, _FLOAT, np.isnan, test=True),
    "isinf": Operation(1, _FLOAT, np.isinf, test=True),
    "isfinite": Operation(1, _FLOAT, np.isfinite, test=True),
    "signbit": Operation(1, _FLOAT, np.signbit, test=True),
    "sqrt": Operation(1, _FLOAT, np.sqrt),
    "rsqrt": Operation(1, _FLOAT, lambda a: 1 / np.sqrt(a), vendor=True),
    "fma": Operation(3, _FLOAT, _fma),
    "floor": Operation(1, _FLOAT, np.floor),
    "ceil": Operation(1, _FLOAT, np.ceil),
    "trunc": Operation(1, _FLOAT, np.trunc),
    "round": Operation(1, _FLOAT, np.rint),
    "copysign": Operation(2, _FLOAT, np.copysign),
    "fmod": Operation(2, _FLOAT, np.fmod),
    "nextafter": Operation(2, _FLOAT, np.nextafter),  # not on f16
    "pow": _vendor(np.power, 2),
    "atan2": _vendor(np.arctan2, 2),
    "hypot": _vendor(np.hypot, 2),
    **{n: _vendor(getattr(np, n)) for n in ("exp", "exp2", "expm1")},
    **{n: _vendor(getattr(np, n)) for n in ("log", "log1p", "log2", "log10")},
    **{n: _vendor(getattr(np, n)) for n in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"a{n}": _vendor(getattr(np, f"arc{n}")) for n in ("sin", "cos", "tan")},
    **{f"a{n}": _vendor(getattr(np, f"arc{n}")) for n in ("sinh", "cosh", "tanh")},
    **{n: _vendor(np.vectorize(getattr(math, n), otypes=[np.float64])) for n in ("erf", "erfc")},
    # Adds two binned sums if their low bits name the same bin. Otherwise the higher bin's sum wins.
    "add_binned": Operation(2, ("uint",), _add_binned),
    # spread(i, n): the subscript of an axis of extent n that may be broadcast.
    "spread": Operation(2, ("int",), lambda i, n: np.where(n == 1, 0, i)),
    # unravel(flat, inner, n): one subscript of a reshaped array. No operand is negative.
    "unravel": Operation(3, ("int",), lambda flat, inner, n: flat // inner % n),
}

# These take one operand of any real type, and give the type of their node.
CONVERSIONS = ("cast", "bitcast")


def _cast(a: Values, to: Scalar) -> Any:
    if to is BOOL:
        return a != 0
    if a.dtype.kind != "f" or to.kind == "float":
        return a.astype(to.dtype)
    low, high = to.limits
    wide = np.trunc(a.astype(np.float64))
    inside = np.where((wide >= low) & (wide < float(high + 1)), wide, 0).astype(to.dtype)
    inside = np.where(wide < low, to.dtype.type(low), inside)
    return np.where(wide >= float(high + 1), to.dtype.type(high), inside)


def is_vendors(name: str) -> bool:
    """Whether this is an operation whose last bits differ between devices."""
    return name in OPERATIONS and OPERATIONS[name].vendor


def apply(name: str, result: Scalar, args: Sequence[Values]) -> Values:
    """Runs an operation on arrays that broadcast. The caller silences NumPy's warnings."""
    if name == "cast":
        return np.asarray(_cast(args[0], result))
    if name == "bitcast":
        return args[0].view(result.dtype)
    if args[0].dtype == F16.dtype:
        wide = OPERATIONS[name].meaning(*(a.astype(np.float32) for a in args))
        return np.asarray(wide, np.float32).astype(result.dtype)
    return np.asarray(OPERATIONS[name].meaning(*args)).astype(result.dtype, copy=False)
