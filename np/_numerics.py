"""Rounding, comparing, differences, interpolation, polynomials, windows and bits."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy

from .. import array_api as xp
from ..runtime.core.array import Array
from . import linalg
from ._arguments import (
    NUMBERS,
    along,
    array,
    arrays,
    axes_of,
    axis_of,
    cast,
    deliver,
    doubles,
    first_array,
    flat,
    flat_unless,
    floats,
    integers,
    one_of,
    operands,
    value,
)
from ._creation import vander

# fmt: off
__all__ = [
    "allclose", "angle", "around", "array_equal", "array_equiv", "bartlett", "blackman", "clip",
    "diff", "ediff1d", "gradient", "hamming", "hanning", "imag", "interp", "isclose", "iscomplex",
    "isneginf", "isposinf", "isreal", "nan_to_num", "packbits", "piecewise", "polyfit", "polyval",
    "real", "round", "sinc", "trapezoid", "unpackbits", "unwrap",
]
# fmt: on


def clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Any:
    """Each element moved to within the bounds, of which either may be None."""
    if (min is not None or max is not None) and (a_min is not None or a_max is not None):
        raise ValueError("clip takes a_min and a_max, or min and max, but not both pairs")
    bounds = (min, max) if a_min is a_max is None else (a_min, a_max)
    if out is None and all(x is None or isinstance(x, NUMBERS) for x in (a, *bounds)):
        return numpy.clip(a, *bounds)  # there is no array, as in `sqrt(2)`
    x = array(a, first_array((*bounds, out)))
    low, high = (b if b is None or isinstance(b, NUMBERS) else array(b, x) for b in bounds)
    return deliver(value(xp.clip(x, low, high)), out)


def round(a: Any, decimals: int = 0, out: Any = None) -> Any:
    """The nearest number with so many decimal places. A tie goes to the even one."""
    if out is None and isinstance(a, NUMBERS):
        return numpy.round(a, decimals)
    x, places = array(a), operator.index(decimals)
    if not places or (places > 0 and x.dtype.kind in "iu"):
        return deliver(xp.round(x), out)
    if x.dtype.kind == "c":
        result = xp.empty_like(x)
        result.real, result.imag = round(x.real, places), round(x.imag, places)
        return deliver(value(result), out)
    scale = 10.0 ** abs(places)
    result = xp.round(x * scale) / scale if places > 0 else xp.round(x / scale) * scale
    return deliver(cast(result, x.dtype), out)


around = round


def real(val: Any) -> Any:
    """A view of the real parts."""
    return val.real if isinstance(val, NUMBERS) else array(val).real


def imag(val: Any) -> Any:
    """A view of the imaginary parts; or for a real dtype, new zeros."""
    return val.imag if isinstance(val, NUMBERS) else array(val).imag


def angle(z: Any, deg: bool = False) -> Array:
    """The angle of each complex number."""
    x = array(z)
    radians = xp.atan2(xp.imag(x), xp.real(x)) if x.dtype.kind == "c" else xp.atan2(0, x)
    return radians * (180 / math.pi) if deg else radians


def isreal(x: Any) -> Array:
    """Whether each imaginary part is zero."""
    return xp.equal(xp.imag(array(x)), 0)


def iscomplex(x: Any) -> Array:
    """Whether each imaginary part is not zero."""
    return ~isreal(x)


def isposinf(x: Any, out: Any = None) -> Array:
    """Whether each element is positive infinity."""
    a = array(x)
    return deliver(xp.isinf(a) & (a > 0), out)


def isneginf(x: Any, out: Any = None) -> Array:
    """Whether each element is negative infinity."""
    a = array(x)
    return deliver(xp.isinf(a) & (a < 0), out)


def nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Array:
    """NaN and the infinities replaced: by default with 0 and the dtype's greatest magnitude."""
    result = xp.asarray(x, copy=True if copy else None)
    if result.dtype.kind in "fc":
        most = xp.finfo(result).max
        new = (nan, most if posinf is None else posinf, -most if neginf is None else neginf)
        for part in (result.real, result.imag) if result.dtype.kind == "c" else (result,):
            zero, high, low = (xp.asarray(z, dtype=part.dtype, device=part.device) for z in new)
            finite = xp.where(part == math.inf, high, xp.where(part == -math.inf, low, part))
            part[...] = xp.where(xp.isnan(part), zero, finite)
    return value(result)


def sinc(x: Any) -> Array:
    """`sin(pi * x) / (pi * x)`, which is 1 at 0."""
    turned = math.pi * array(x)
    return xp.where(turned == 0, 1, xp.sin(turned) / turned)


def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Array:
    """Whether `abs(a - b) <= atol + rtol * abs(b)`, for each pair."""
    x, y = operands(a, b)
    y = floats(y) if type(y) is Array else y * 1.0
    x, y, rtol, atol = operands(x, y, rtol, atol)
    finite = xp.isfinite(y) if type(y) is Array else numpy.isfinite(y)
    close: Array = ((abs(x - y) <= atol + rtol * abs(y)) & finite) | (x == y)
    return close | ((x != x) & (y != y)) if equal_nan else close


def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> bool:
    """Whether every pair `isclose`. It waits."""
    return bool(xp.all(isclose(a, b, rtol, atol, equal_nan)))


def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> bool:
    """Whether the shapes and all the elements are equal. It waits."""
    x, y = arrays(a1, a2)
    if x.shape != y.shape:
        return False
    return bool(xp.all((x == y) | (xp.isnan(x) & xp.isnan(y)) if equal_nan else x == y))


def array_equiv(a1: Any, a2: Any) -> bool:
    """Whether the shapes broadcast and all the elements are equal. It waits."""
    x, y = arrays(a1, a2)
    pairs = zip(x.shape[::-1], y.shape[::-1], strict=False)
    return all(n == m or 1 in (n, m) for n, m in pairs) and bool(xp.all(x == y))


def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Array:
    """The differences between neighbours along an axis, taken `n` times."""
    x = array(a)
    if not n:
        return x
    k = axis_of(axis, x.ndim)

    def end(given: Any) -> Array | None:
        part = None if given is None else array(given, x)
        if part is None or part.ndim:
            return part
        return xp.broadcast_to(part, (*x.shape[:k], 1, *x.shape[k + 1 :]))

    return xp.diff(x, axis=k, n=n, prepend=end(prepend), append=end(append))


def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Array:
    """The differences between neighbours in row-major order, with other numbers at either end."""
    x = flat(array(ary))
    parts = [array(z, x) for z in (to_begin, x[1:] - x[:-1], to_end) if z is not None]
    if not all(numpy.can_cast(z.dtype, x.dtype, "same_kind") for z in parts):
        raise TypeError(f"to_begin and to_end must be of the same kind as {x.dtype}")
    return xp.concat([cast(z, x.dtype) for z in parts], axis=None)


def _slopes(f: Array, spacing: Any, order: int) -> Array:
    """The derivative along the first axis. `spacing` is one distance, or the coordinates."""
    if len(f) <= order:
        raise ValueError(f"gradient needs at least {order + 1} elements along each of its axes")
    out = xp.empty_like(f)
    if isinstance(spacing, NUMBERS) or not spacing.ndim:
        out[1:-1] = (f[2:] - f[:-2]) / (2.0 * spacing)
        first = second = last_but_one = last = spacing
    else:
        if spacing.shape != f.shape[:1]:
            raise ValueError(
                f"coordinates of shape {spacing.shape} do not fit a length of {len(f)}"
            )
        gaps = xp.diff(floats(spacing))[(..., *[None] * (f.ndim - 1))]
        p, q = gaps[:-1], gaps[1:]
        out[1:-1] = (
            -q / (p * (p + q)) * f[:-2] + (q - p) / (p * q) * f[1:-1] + p / (q * (p + q)) * f[2:]
        )
        first, second, last_but_one, last = (gaps[k % len(gaps)] for k in (0, 1, -2, -1))
    if order == 1:
        out[0], out[-1] = (f[1] - f[0]) / first, (f[-1] - f[-2]) / last
        return out
    # The far end is the near end of the reversed axis, along which the distances are negative.
    for to, line, p, q in ((out, f, first, second), (out[::-1], f[::-1], -last, -last_but_one)):
        weights = -(2 * p + q) / (p * (p + q)), (p + q) / (p * q), -p / (q * (p + q))
        to[0] = weights[0] * line[0] + weights[1] * line[1] + weights[2] * line[2]
    return out


def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    """The derivative along each axis, by central differences. `varargs` are the spacings."""
    one_of(edge_order, (1, 2), "edge_order")
    x, *given = operands(floats(array(f, first_array(varargs))), *varargs)
    axes = axes_of(axis, x.ndim)
    if not given or (len(given) == 1 and not getattr(given[0], "ndim", 0)):
        given = (given or [1.0]) * len(axes)
    if len(given) != len(axes):
        raise TypeError(f"gradient needs one spacing, or one for each of {len(axes)} axes")
    slopes = [
        xp.moveaxis(_slopes(xp.moveaxis(x, k, 0), spacing, edge_order), 0, k)
        for k, spacing in zip(axes, given, strict=True)
    ]
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Array:
    """The integral along an axis, by the trapezoidal rule."""
    f = array(y, first_array([x]))
    k = axis_of(axis, f.ndim)
    if x is not None:
        places = array(x, f)
        dx = xp.diff(places, axis=axis if places.ndim > 1 else 0)
        dx = dx if places.ndim > 1 else dx[(..., *[None] * (f.ndim - 1 - k))]
    return xp.sum(dx * (f[along(k, slice(1, None))] + f[along(k, slice(-1))]) / 2.0, axis=axis)


def unwrap(p: Any, discont: Any = None, axis: int = -1, *, period: Any = 2 * math.pi) -> Array:
    """Adds multiples of `period`, so that no neighbours differ by more than half of it."""
    x = array(p)
    k, dtype = axis_of(axis, x.ndim), xp.result_type(x, period)
    half = period // 2 if dtype.kind in "iu" else period / 2
    steps = xp.diff(x, axis=k)
    wrapped = (steps + half) % period - half
    if 2 * half == period:
        wrapped = xp.where((wrapped == -half) & (steps > 0), half, wrapped)
    jumps = xp.where(
        xp.abs(steps) < (period / 2 if discont is None else discont), 0, wrapped - steps
    )
    result = xp.astype(x, dtype)
    result[along(k, slice(1, None))] += xp.cumulative_sum(jumps, axis=k, dtype=dtype)
    return result


def interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Array:
    """The piecewise linear function through the points `(xp, fp)`, at `x`. `xp` must rise."""
    at, knots, values = map(doubles, arrays(x, xp, fp))
    return _interpolate(at, knots, values, left, right, period)


def _interpolate(x: Array, knots: Array, f: Array, left: Any, right: Any, period: Any) -> Array:
    if knots.ndim != 1 or knots.shape != f.shape or not knots.size:
        raise ValueError(
            f"xp and fp must be vectors of one length, not {knots.shape} and {f.shape}"
        )
    if period is not None:
        if not period:
            raise ValueError("the period of interp cannot be zero")
        period, left, right = abs(period), None, None
        x, order = x % period, xp.argsort(knots % period)
        knots, f = (knots % period)[order], f[order]
        knots = xp.concat([knots[-1:] - period, knots, knots[:1] + period])
        f = xp.concat([f[-1:], f, f[:1]])
    below = xp.maximum(xp.searchsorted(knots, x, side="right") - 1, 0)
    above = xp.minimum(below + 1, len(knots) - 1)
    x0, x1, f0, f1 = (xp.take(z, k) for z in (knots, f) for k in (below, above))
    slope = (f1 - f0) / (x1 - x0)
    inside = slope * (x - x0) + f0
    # With an infinity at one end of a piece, the other end may still give a number.
    inside = xp.where(xp.isnan(inside), slope * (x - x1) + f1, inside)
    inside = xp.where((x == x0) | (xp.isnan(inside) & (f0 == f1)), f0, inside)
    inside = xp.where(x < knots[0], f[0] if left is None else left, inside)
    inside = xp.where(x > knots[-1], f[-1] if right is None else right, inside)
    return xp.where(xp.isnan(x), x, inside) if len(knots) > 1 else inside


def polyval(p: Any, x: Any) -> Array:
    """The polynomial with these coefficients, the highest power's first, at `x`."""
    coefficients, at = arrays(p, x)
    result = xp.zeros_like(at)
    for coefficient in coefficients:
        result = result * at + coefficient
    return result


def polyfit(x: Any, y: Any, deg: int, rcond: float | None = None, *, w: Any = None) -> Array:
    """The coefficients of the least-squares polynomial, the highest power's first."""
    at, values = map(floats, arrays(x, y))
    if deg < 0 or at.ndim != 1 or not at.size or values.ndim > 2 or values.shape[:1] != at.shape:
        raise ValueError(f"polyfit cannot fit degree {deg} to shapes {at.shape} and {values.shape}")
    powers = vander(at, int(deg) + 1)
    if w is not None:
        weights = array(w, at)
        powers, values = powers * weights[:, None], (values.T * weights).T
    scale = xp.linalg.vector_norm(powers, axis=0)  # columns of one length are better conditioned
    limit = len(at) * xp.finfo(at).eps if rcond is None else rcond
    return (linalg.lstsq(powers / scale, values, limit)[0].T / scale).T


def _offsets(count: int) -> Array:
    """`count` numbers from -1 to 1, or only 0."""
    return xp.arange(1 - count, max(count, 1 - count), 2) / max(count - 1, 1)


def bartlett(M: int) -> Array:
    """The triangular window."""
    return 1 - xp.abs(_offsets(M))


def hanning(M: int) -> Array:
    """The Hann window."""
    return 0.5 + 0.5 * xp.cos(math.pi * _offsets(M))


def hamming(M: int) -> Array:
    """The Hamming window."""
    return 0.54 + 0.46 * xp.cos(math.pi * _offsets(M))


def blackman(M: int) -> Array:
    """The Blackman window."""
    turn = math.pi * _offsets(M)
    return 0.42 + 0.5 * xp.cos(turn) + 0.08 * xp.cos(2 * turn)


def piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Array:
    """Each function or number where its condition holds. One more is for everywhere else."""
    at = array(x)
    is_one = not isinstance(condlist, list | tuple) and array(condlist, at).ndim == at.ndim
    masks = [cast(array(mask, at), xp.bool) for mask in ([condlist] if is_one else condlist)]
    if len(funclist) == len(masks) + 1:
        masks.append(~xp.any(xp.stack(masks), axis=0))
    if len(funclist) != len(masks):
        raise ValueError(f"piecewise has {len(masks)} conditions, but {len(funclist)} functions")
    result = xp.zeros_like(at)
    for mask, piece in zip(masks, funclist, strict=True):
        if not callable(piece):
            result[mask] = cast(array(piece, at), at.dtype)
        elif (chosen := at[mask]).size:
            result[mask] = cast(array(piece(chosen, *args, **kw), at), at.dtype)
    return result


def _bit_shifts(bitorder: str, beside: Array) -> Array:
    one_of(bitorder, ("big", "little"), "bitorder")
    shifts = xp.arange(8, dtype=xp.uint8, device=beside.device)
    return 7 - shifts if bitorder == "big" else shifts


def packbits(a: Any, /, axis: int | None = None, bitorder: str = "big") -> Array:
    """A byte for every eight elements along an axis, with a 1 for each that is not zero."""
    x, k = flat_unless(integers(a, None, "the elements of packbits"), axis)
    *outer, n = (lines := xp.moveaxis(x != 0, k, -1)).shape
    bits = xp.zeros((*outer, n + -n % 8), dtype=xp.uint8, device=x.device)
    bits[..., :n] = lines
    shifted = xp.reshape(bits, (*outer, bits.shape[-1] // 8, 8)) << _bit_shifts(bitorder, x)
    return xp.moveaxis(xp.sum(shifted, axis=-1, dtype=xp.uint8), -1, k)


def unpackbits(a: Any, /, axis: int | None = None, *, bitorder: str = "big") -> Array:
    """The eight bits of each byte, along an axis."""
    x, k = flat_unless(array(a), axis)
    if x.dtype != xp.uint8:
        raise TypeError(f"unpackbits takes uint8, not {x.dtype}")
    *outer, n = (lines := xp.moveaxis(x, k, -1)).shape
    bits = (lines[..., None] >> _bit_shifts(bitorder, x)) & 1
    return xp.moveaxis(xp.reshape(bits, (*outer, 8 * n)), -1, k)
