"""Making arrays, and copying them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy

from .. import array_api as xp
from ..runtime import creation
from ..runtime.core.array import Array
from . import _arguments
from ._arguments import (
    NUMBERS,
    arrays,
    cast,
    device_of,
    flat,
    floats,
    lengths,
    one_of,
    operands,
    require_cast,
    value,
)

# fmt: off
__all__ = [
    "arange", "array", "asanyarray", "asarray", "ascontiguousarray", "asfortranarray", "astype",
    "c_", "copy", "copyto", "empty", "empty_like", "eye", "from_dlpack", "frombuffer",
    "fromfunction", "fromiter", "full", "full_like", "geomspace", "identity", "indices", "linspace",
    "logspace", "meshgrid", "mgrid", "ogrid", "ones", "ones_like", "r_", "tri", "vander", "zeros",
    "zeros_like",
]
# fmt: on


def _ordered(x: Array, order: str | None, *, copy: bool = False) -> Array:
    """`x` in row-major ("C") or column-major ("F") memory. "K" and "A" take any layout."""
    one_of(order, ("C", "F", "K", "A", None), "order")
    if order == "F":
        return _ordered(x.T, "C", copy=copy).T
    if copy or (order == "C" and not x.flags.c_contiguous):
        return xp.asarray(x, copy=True)
    return x


def array(
    object: Any, dtype: Any = None, *, copy: bool | None = True, order: str = "K", ndmin: int = 0
) -> Array:
    """A new array with the elements of any array, number or nested sequence."""
    x = asarray(object, dtype, order, copy=copy)
    return x[(None,) * (ndmin - x.ndim)] if ndmin > x.ndim else x


def asarray(
    a: Any,
    dtype: Any = None,
    order: str | None = None,
    *,
    device: Any = None,
    copy: bool | None = None,
) -> Array:
    """`a` as an array on the device. A gk.Array is not copied needlessly, but host data is."""
    x = xp.asarray(a, dtype=dtype, device=device, copy=copy)
    if order is None or order == "K":
        return x
    result = _ordered(x, order)
    if copy is False and x.size and result.stored().block is not x.stored().block:
        raise ValueError(f"copy=False was given, but the order {order!r} takes a copy")
    return result


asanyarray = asarray


def ascontiguousarray(a: Any, dtype: Any = None) -> Array:
    """`a` in row-major memory, with at least one axis."""
    return array(a, dtype, copy=None, order="C", ndmin=1)


def asfortranarray(a: Any, dtype: Any = None) -> Array:
    """`a` in column-major memory, with at least one axis."""
    return array(a, dtype, copy=None, order="F", ndmin=1)


def copy(a: Any, order: str = "K") -> Array:
    """A copy."""
    return _ordered(_arguments.array(a), order, copy=True)


def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Array:
    """The elements in another dtype. A float becomes an integer by truncating and saturating."""
    a = _arguments.array(x)
    result = xp.astype(a, numpy.dtype(dtype), copy=copy, device=device)
    return value(result) if a.is_scalar else result


def copyto(dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    """`dst[...] = src`, or only where a mask is true."""
    to = _arguments.writable(dst, "dst")
    weak = type(src) in (int, float, complex)
    source = xp.asarray(src, dtype=xp.result_type(to, src) if weak else None, device=to.device)
    require_cast(source.dtype, to.dtype, casting, "copyto")
    source = cast(source, to.dtype)
    to[...] = source if where is True else xp.where(_arguments.array(where, to), source, to)


def _new(make: Callable[..., Array], shape: Any, dtype: Any, order: str, device: Any) -> Array:
    if order != "C":
        one_of(order, ("C", "F"), "order")
        return _new(make, lengths(shape)[::-1], dtype, "C", device).T
    return make(
        shape if type(shape) in (tuple, int) else lengths(shape), dtype=dtype, device=device
    )


def _is_record(dtype: Any) -> bool:
    return isinstance(dtype, list | numpy.dtype) and numpy.dtype(dtype).names is not None


def empty(shape: Any, dtype: Any = None, order: str = "C", *, device: Any = None) -> Array:
    """An array whose elements are whatever its memory held."""
    return _new(creation.empty if _is_record(dtype) else xp.empty, shape, dtype, order, device)


def zeros(shape: Any, dtype: Any = None, order: str = "C", *, device: Any = None) -> Array:
    """An array of zeros."""
    return _new(creation.zeros if _is_record(dtype) else xp.zeros, shape, dtype, order, device)


def ones(shape: Any, dtype: Any = None, order: str = "C", *, device: Any = None) -> Array:
    """An array of ones."""
    return _new(xp.ones, shape, dtype, order, device)


def full(
    shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", *, device: Any = None
) -> Array:
    """An array of one value, or of an array that is broadcast."""
    one_of(order, ("C", "F"), "order")
    if isinstance(fill_value, numpy.generic) and dtype is not None:
        fill_value = fill_value.astype(dtype)
    elif not isinstance(fill_value, NUMBERS):
        fill_value = xp.asarray(fill_value, dtype=dtype, device=device)
    return _ordered(xp.full(lengths(shape), fill_value, dtype=dtype, device=device), order)


def _like(a: Any, dtype: Any, order: str, shape: Any, device: Any) -> dict[str, Any]:
    one_of(order, ("C", "F", "K", "A"), "order")
    x = a if isinstance(a, numpy.ndarray) else _arguments.array(a)
    return {
        "shape": x.shape if shape is None else shape,
        "dtype": x.dtype if dtype is None else dtype,
        "order": "F" if order == "F" else "C",
        "device": device_of(x) if device is None else device,
    }


def empty_like(
    prototype: Any, /, dtype: Any = None, order: str = "K", *, shape: Any = None, device: Any = None
) -> Array:
    """`empty`, by default with the shape, dtype and device of an array."""
    return empty(**_like(prototype, dtype, order, shape, device))


def zeros_like(
    a: Any, dtype: Any = None, order: str = "K", *, shape: Any = None, device: Any = None
) -> Array:
    """`zeros`, by default with the shape, dtype and device of `a`."""
    return zeros(**_like(a, dtype, order, shape, device))


def ones_like(
    a: Any, dtype: Any = None, order: str = "K", *, shape: Any = None, device: Any = None
) -> Array:
    """`ones`, by default with the shape, dtype and device of `a`."""
    return ones(**_like(a, dtype, order, shape, device))


def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: str = "K",
    *,
    shape: Any = None,
    device: Any = None,
) -> Array:
    """`full`, by default with the shape, dtype and device of `a`."""
    return full(fill_value=fill_value, **_like(a, dtype, order, shape, device))


def _number(x: Any) -> Any:
    return x.item() if isinstance(x, Array | numpy.generic | numpy.ndarray) else x


def arange(
    start: Any = None, stop: Any = None, step: Any = None, dtype: Any = None, *, device: Any = None
) -> Array:
    """The numbers from `start` up to but not including `stop`, `step` apart."""
    device = device_of(start, stop, step) if device is None else device
    if stop is None:
        start, stop = None, start
    first, last = 0 if start is None else _number(start), _number(stop)
    stride = 1 if step is None else _number(step)
    if all(isinstance(x, int) for x in (first, last, stride)) or not stride:
        return xp.arange(first, last, stride, dtype=dtype, device=device)
    # As in NumPy, the step is the distance between the first two elements, once they are rounded.
    count = max(math.ceil((last - first) / stride), 0)
    ramp = xp.arange(0.0, count, dtype=dtype, device=device)
    first, second = ramp.dtype.type(first), ramp.dtype.type(first + stride)
    return xp.add(ramp * (second - first), first)


def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Any:
    """`num` evenly spaced numbers from `start` to `stop`, which may be arrays."""
    gaps = operator.index(num) - bool(endpoint)
    if all(isinstance(x, float | int | complex) for x in (start, stop)):
        _arguments.axis_of(axis, 1)
        result = xp.linspace(start, stop, num, dtype=dtype, device=device, endpoint=endpoint)
        step = numpy.divide(stop - start, gaps) if gaps > 0 else math.nan
        return (result, step) if retstep else result
    if num < 0:
        raise ValueError(f"linspace cannot make {num} numbers")
    first, last = (xp.asarray(x, device=device) for x in _inexact(start, stop))
    step = (last - first) / max(gaps, 1)
    ramp = xp.arange(num, dtype=step.dtype, device=step.device)
    result = ramp[(..., *[None] * step.ndim)] * step + first
    if endpoint and num > 1:
        result[-1] = last
    if dtype is not None and numpy.dtype(dtype).kind in "iu":
        result = xp.floor(result)
    result = xp.moveaxis(cast(result, dtype), 0, axis)
    return (result, step if gaps > 0 else math.nan) if retstep else result


def _inexact(*given: Any) -> list[Array]:
    """Arrays of one floating dtype, to which Python's numbers adapt."""
    beside = _arguments.first_array(given)
    found = [x if type(x) in (int, float, complex) else _arguments.array(x, beside) for x in given]
    found = operands(*found)
    dtype, device = xp.result_type(*found, 1.0), device_of(*found)
    return [xp.asarray(x, dtype=dtype, device=device) for x in found]


def logspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    base: float = 10.0,
    dtype: Any = None,
    axis: int = 0,
) -> Array:
    """`base` to the power of each of `linspace`'s numbers."""
    if not isinstance(base, NUMBERS):
        raise TypeError(f"gk.np's logspace takes a number as its base, not {type(base).__name__}")
    return cast(base ** linspace(start, stop, num, endpoint, axis=axis), dtype)


def geomspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, dtype: Any = None, axis: int = 0
) -> Array:
    """`num` numbers from `start` to `stop`, each a constant multiple of the one before."""
    first, last = xp.broadcast_arrays(*map(_arguments.doubles, _inexact(*arrays(start, stop))))
    if xp.any((first == 0) | (last == 0)):
        raise ValueError("a geometric sequence cannot include zero")
    sign = xp.sign(first)
    result = logspace(xp.log10(first / sign), xp.log10(last / sign), num, endpoint) * sign
    result[:1] = first
    if endpoint and num > 1:
        result[-1] = last
    return xp.moveaxis(cast(result, dtype), 0, axis)


def eye(
    N: int,
    M: int | None = None,
    k: int = 0,
    dtype: Any = None,
    order: str = "C",
    *,
    device: Any = None,
) -> Array:
    """A matrix with ones on the diagonal that is `k` above the main one, and zeros elsewhere."""
    return _ordered(xp.eye(N, M, k=k, dtype=dtype, device=device), order)


def identity(n: int, dtype: Any = None) -> Array:
    """The identity matrix."""
    return xp.eye(n, dtype=dtype)


def tri(N: int, M: int | None = None, k: int = 0, dtype: Any = None) -> Array:
    """A matrix with ones on and below its diagonal `k`, and zeros elsewhere."""
    return xp.tril(xp.ones((N, N if M is None else M), dtype=dtype), k=k)


def vander(x: Any, N: int | None = None, increasing: bool = False) -> Array:
    """A matrix whose columns are the powers of a vector."""
    a = _arguments.array(x)
    if a.ndim != 1:
        raise ValueError(f"vander takes a vector, not an array of shape {a.shape}")
    shape = (len(a), len(a) if N is None else N)
    factors = xp.full(shape, cast(a, xp.result_type(a, xp.int64))[:, None])
    factors[:, :1] = 1
    powers = xp.cumulative_prod(factors, axis=1)
    return powers if increasing else copy(powers[:, ::-1])


def meshgrid(
    *xi: Any, copy: bool = True, sparse: bool = False, indexing: Any = "xy"
) -> tuple[Array, ...]:
    """Coordinate arrays for the grid of these vectors. "xy" swaps the first two axes."""
    one_of(indexing, ("xy", "ij"), "indexing")
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    lines = tuple(
        flat(x)[tuple(slice(None) if k == axis else None for k in range(len(xi)))]
        for x, axis in zip(arrays(*xi), axes, strict=True)
    )
    lines = lines if sparse else xp.broadcast_arrays(*lines)
    return tuple(map(array, lines)) if copy else lines


def indices(dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    """For each axis, every element's index along it."""
    shape = lengths(dimensions)
    ramps = [xp.arange(n, dtype=dtype) for n in shape]
    grid = meshgrid(*ramps, copy=False, sparse=sparse, indexing="ij")
    return grid if sparse else xp.stack(grid) if grid else xp.empty((0,), dtype=dtype)


def fromfunction(
    function: Callable[..., Any], shape: Any, *, dtype: Any = float, **kwargs: Any
) -> Any:
    """Calls a function once, with an array of indices for each axis."""
    return function(*indices(shape, dtype), **kwargs)


def fromiter(iter: Iterable[Any], dtype: Any, count: int = -1) -> Array:
    """An array of an iterator's items."""
    return xp.asarray(numpy.fromiter(iter, dtype, count))


def frombuffer(buffer: Any, dtype: Any = float, count: int = -1, offset: int = 0) -> Array:
    """A copy, on the device, of some bytes that are read as a dtype."""
    return xp.asarray(numpy.frombuffer(buffer, dtype, count, offset))


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Array:
    """Any DLPack exporter's array. Its memory is shared wherever the device can use it."""
    return xp.from_dlpack(x, device=device, copy=copy)


def _range(key: slice) -> Array:
    """The numbers that a slice stands for. An imaginary step is a count, with the end included."""
    start, step = 0 if key.start is None else key.start, 1 if key.step is None else key.step
    if isinstance(step, complex):
        return floats(linspace(start, key.stop, int(abs(step))))
    return arange(start, key.stop, step)


class _Grid:
    """`mgrid[0:3, 0:1:5j]` is a stack of coordinate arrays. `ogrid` leaves them to broadcast."""

    def __init__(self, *, sparse: bool) -> None:
        self._sparse = sparse

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return _range(key)
        lines = [_range(item) for item in key]
        dtype = xp.result_type(*lines)
        lines = [cast(line, dtype) for line in lines]
        grid = meshgrid(*lines, copy=False, sparse=self._sparse, indexing="ij")
        return grid if self._sparse else xp.stack(grid)


class _Joiner:
    """`r_[a, 0, 1:4]` joins arrays, numbers and ranges end to end, and `c_` as columns."""

    def __init__(self, *, columns: bool) -> None:
        self._columns = columns

    def __getitem__(self, key: Any) -> Array:
        items = key if isinstance(key, tuple) else (key,)
        if any(isinstance(item, str) for item in items):
            raise TypeError("gk.np's r_ and c_ take no string of options")
        found = operands(*(_range(item) if isinstance(item, slice) else item for item in items))
        dtype, device = xp.result_type(*found), device_of(*found)
        parts = [
            array(xp.asarray(x, dtype=dtype, device=device), copy=None, ndmin=1) for x in found
        ]
        if self._columns:
            return xp.concat([x[:, None] if x.ndim == 1 else x for x in parts], axis=-1)
        return xp.concat(parts)


mgrid, ogrid = _Grid(sparse=False), _Grid(sparse=True)
r_, c_ = _Joiner(columns=False), _Joiner(columns=True)
