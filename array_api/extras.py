"""What `gk.np` needs and the standard lacks. It is not part of the namespace, or of the public API.

Whatever can be composed of the standard's functions is in `gk.np` itself.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..runtime.arrays import transfer
from ..runtime.core.array import Array
from ..runtime.dtypes import DType
from . import _common, _dtypes, _statistics
from ._common import Axes
from ._dtypes import FLOATING, INTEGER, ORDERED, REAL, REAL_FLOATING
from ._manipulation import broadcast_to, reshape
from ._operations import binary, unary

exp2 = unary("exp2", "`2 ** x`.", REAL_FLOATING)
fabs = unary("fabs", "The magnitude, as a float.", REAL_FLOATING, "abs({0})")
rint = unary("rint", "The nearest whole number, as a float.", FLOATING, "round({0})")
fmod = binary(
    "fmod",
    "The remainder that has the sign of `x1`.",
    REAL,
    on_integers="({0} % {1} - {1} * {T}((({0} < 0) != ({1} < 0)) & ({0} % {1} != 0)))",
)
fmax = binary(
    "fmax", "The greater of each pair. It skips NaN.", ORDERED, on_integers="max({0}, {1})"
)
fmin = binary(
    "fmin", "The lesser of each pair. It skips NaN.", ORDERED, on_integers="min({0}, {1})"
)
float_power = binary("float_power", "`x1 ** x2`, in double precision.", FLOATING, "**")


def _kernels() -> Any:
    return _common.kernels("_extras")


def _helper(name: str, kinds: str) -> Callable[..., Array]:
    """A `def` of _extras.gk, with its operands converted as NumPy's ufunc of that name does."""

    def function(*given: Any) -> Array:
        backend, operands = _common.operands(given, name)
        converted = []
        for x, dtype in zip(
            operands, _dtypes.loop(getattr(np, name), operands, backend), strict=True
        ):
            _dtypes.require(dtype, kinds, name)
            converted.append(_common.cast(x, dtype) if isinstance(x, Array) else dtype.type(x))
        return _common.result(getattr(_kernels(), name)(*converted))

    return function


cbrt = _helper("cbrt", REAL_FLOATING)
deg2rad = _helper("deg2rad", REAL_FLOATING)
rad2deg = _helper("rad2deg", REAL_FLOATING)
heaviside = _helper("heaviside", REAL_FLOATING)
logaddexp2 = _helper("logaddexp2", REAL_FLOATING)
ldexp = _helper("ldexp", REAL)
gcd = _helper("gcd", INTEGER)
lcm = _helper("lcm", INTEGER)
bitwise_count = _helper("bitwise_count", INTEGER)


def floating(x: Array) -> DType:
    """The dtype of `x`, or for integers and bools its device's default float."""
    return _dtypes.floating(x.dtype, x.layout.backend)


def diagonal(x: Array, offset: int) -> Array:
    """A view of a diagonal of the last two axes, for any dtype."""
    return _common.diagonal(x, offset, "diagonal")


def reduce(op: str, x: Array, axis: Axes, keepdims: bool, identity: Any) -> Array:
    """A reduction with an operator that the language's `reduce` takes, such as "bitwise_or"."""
    text = f"reduce({op}, {{0}}, axis={{axis}})"
    return _statistics.reduction(op, x, axis, keepdims, x.dtype, identity, text)


def accumulate(op: str, x: Array, axis: int) -> Array:
    """The running results of an operator of `gk.stdlib.scan`, in the dtype of `x`."""
    if x.dtype.kind == "b":
        return _common.cast(accumulate(op, _common.cast(x, _dtypes.uint8), axis), x.dtype)
    return _statistics.running("accumulate", op, x, axis, x.dtype, None)


def combine_at(op: str, x: Array, positions: Array, values: Array) -> None:
    """Combines `values[j]` into the row `x[positions[j]]` for every `j`, repeated positions too.

    `x` is a matrix, and `values` broadcasts. A negative position counts from the end.
    """
    transfer.require_writable(x, "the array")
    _common.backend_of((x, positions, values), f"{op}.at")
    if not (positions.size and x.shape[1]):
        return
    if not x.size:
        raise IndexError("an axis of length 0 has no elements to update")
    positions, values = (
        _common.copied(a) if transfer.overlap(a.stored(), x.stored()) else a
        for a in (positions, _common.cast(values, x.dtype))
    )
    spread = broadcast_to(values, (positions.size, x.shape[1]))
    _kernels().combine_at(COMBINERS.index(op), x, positions, spread)


# In the order in which `combine_at` of _extras.gk numbers them.
COMBINERS = (
    *("add", "subtract", "multiply", "divide", "minimum", "maximum", "fmin", "fmax"),
    *("bitwise_and", "bitwise_or", "bitwise_xor"),
)


def sliding_dots(x: Array, weights: Array, before: int, count: int) -> Array:
    """`count` sums, of `x[i - before + j] * weights[j]` over each `j` that falls inside `x`.

    Both are vectors of one dtype, which is not bool.
    """
    out = _common.fresh(x.layout.backend, x.dtype, (count,))
    inside = x.size - weights.size + 1
    # Most sums take all the weights. Their loop has one length, which lets threads share loads.
    _kernels().sliding_dots(x, weights, out[before : before + inside])
    if count > inside:
        _kernels().partial_dots(x, weights, before, out)
    return out


def as_rows(x: Array, axes: int) -> Array:
    """`x` as a matrix whose rows are numbered by the first `axes` axes. It may be a copy."""
    return reshape(x, (math.prod(x.shape[:axes]), math.prod(x.shape[axes:])))
