"""Choosing, gathering and setting elements; diagonals and triangles; and arrays of indices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy

from .. import array_api as xp
from ..array_api import extras
from ..runtime.core.array import Array
from ._arguments import (
    NUMBERS,
    PLAIN,
    along,
    array,
    arrays,
    axes_of,
    cast,
    deliver,
    first_array,
    flat,
    flat_unless,
    integers,
    lengths,
    one_of,
    operands,
    value,
    writable,
)
from ._shapes import resize

# fmt: off
__all__ = [
    "argwhere", "choose", "compress", "diag", "diag_indices", "diag_indices_from", "diagflat",
    "diagonal", "extract", "fill_diagonal", "flatnonzero", "ix_", "nonzero", "place", "put",
    "put_along_axis", "putmask", "ravel_multi_index", "select", "take", "take_along_axis", "trace",
    "tril", "tril_indices", "tril_indices_from", "triu", "triu_indices", "triu_indices_from",
    "unravel_index", "where",
]
# fmt: on


def where(condition: Any, x: Any = None, y: Any = None, /) -> Any:
    """`x` where the condition is true and `y` elsewhere; or with neither, `nonzero(condition)`."""
    if x is None or y is None:
        if x is not y:
            raise ValueError("where takes both x and y, or neither")
        return nonzero(condition)
    if type(condition) is Array and type(x) in PLAIN and type(y) in PLAIN:
        return xp.where(condition, x, y)
    beside = first_array((condition, x, y))
    x, y = (z if isinstance(z, NUMBERS) else array(z, beside) for z in (x, y))
    return xp.where(array(condition, beside), x, y)


def nonzero(a: Any) -> tuple[Array, ...]:
    """For each axis, the indices of the elements that are not zero. It waits to learn how many."""
    return xp.nonzero(array(a))


def flatnonzero(a: Any) -> Array:
    """The row-major positions of the elements that are not zero. It waits."""
    return xp.nonzero(flat(array(a)))[0]


def argwhere(a: Any) -> Array:
    """A row of indices for each element that is not zero. It waits."""
    x = array(a)
    return xp.stack(xp.nonzero(x), axis=1) if x.ndim else argwhere(flat(x))[:, :0]


def select(condlist: Any, choicelist: Any, default: Any = 0) -> Array:
    """For each element, the choice whose condition is the first to be true."""
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ValueError("select needs as many conditions as choices, and at least one")
    *choices, rest = operands(*arrays(*condlist), *choicelist, default)
    conditions, choices = choices[: len(condlist)], choices[len(condlist) :]
    if any(condition.dtype.kind != "b" for condition in conditions):
        raise TypeError("the conditions of select must be bools")
    typed = [x for x in (*choices, rest) if hasattr(x, "dtype")]
    dtype = xp.result_type(*choices, rest) if typed else array([*choices, rest]).dtype
    result = xp.asarray(rest, dtype=dtype, device=conditions[0].device)
    for condition, choice in zip(conditions[::-1], choices[::-1], strict=True):
        result = xp.where(condition, choice, result)
    return result


def _positions(indices: Any, beside: Array, n: int, mode: str) -> Any:
    """Positions along an axis of length `n`, for indexing, which checks them."""
    one_of(mode, ("raise", "wrap", "clip"), "mode")
    if mode == "raise" and type(indices) is not Array:
        host = numpy.asarray(indices)  # these are checked at the call, and not at the next wait
        if host.dtype.kind in "iu" and host.ndim:
            return host
    found = integers(indices, beside, "indices")
    if mode == "raise":
        return found
    return cast(found, xp.int64) % n if mode == "wrap" else xp.clip(found, 0, n - 1)


def take(
    a: Any, indices: Any, axis: int | None = None, out: Any = None, mode: str = "raise"
) -> Array:
    """The slices at some positions of an axis, or by default the elements at row-major ones."""
    x, k = flat_unless(array(a), axis)
    if isinstance(indices, int | numpy.integer) and mode == "raise":
        return deliver(x[along(k, int(indices))].copy(), out)
    found = _positions(indices, x, x.shape[k], mode)
    return deliver(xp.take(x, found, axis=k) if type(found) is Array else x[along(k, found)], out)


def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Array:
    """From each line along an axis, the elements at that line's own positions."""
    x, positions = arrays(arr, indices)
    x, k = flat_unless(x, axis)
    return xp.take_along_axis(x, positions, axis=k)


def _stored_as(values: Any, x: Array) -> Array:
    return xp.asarray(values, dtype=x.dtype, device=x.device)


def _set_flat(x: Array, key: Any, values: Array) -> None:
    line = flat(x.stored())
    line[key] = values
    if line.stored().block is not x.block:
        x[...] = xp.reshape(line, x.shape)


def put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    """Sets the elements at row-major positions. The values are repeated if there are too few."""
    x = writable(a, "the first argument of put")
    positions, values = _positions(ind, x, x.size, mode).reshape(-1), flat(_stored_as(v, x))
    if values.size:
        _set_flat(x, positions, values if values.size == 1 else resize(values, positions.size))


def put_along_axis(arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    """In each line along an axis, sets the elements at that line's own positions."""
    x = writable(arr, "the first argument of put_along_axis")
    positions, new = integers(indices, x, "indices"), _stored_as(values, x)
    if positions.ndim != (1 if axis is None else x.ndim):
        raise ValueError(f"indices of shape {positions.shape} do not fit shape {x.shape}")
    if axis is None:
        _set_flat(x, positions, new)
        return
    key = list(ix_(*(xp.arange(n, device=x.device) for n in x.shape)))
    key[axes_of(axis, x.ndim)[0]] = positions
    x[tuple(key)] = new


def _mask_for(x: Array, mask: Any) -> Array:
    found = cast(array(mask, x), xp.bool)
    if found.size != x.size:
        raise ValueError(f"a mask of {found.size} elements does not fit an array of {x.size}")
    return xp.reshape(found, x.shape)


def putmask(a: Any, /, mask: Any, values: Any) -> None:
    """Sets the elements where a mask is true, each to the value at its own row-major position."""
    x = writable(a, "the first argument of putmask")
    kept, new = _mask_for(x, mask), _stored_as(values, x)
    if new.size:
        x[...] = xp.where(kept, resize(new, x.shape), x)


def place(arr: Any, mask: Any, vals: Any) -> None:
    """Sets the elements where a mask is true to the values, in order. It waits."""
    x = writable(arr, "the first argument of place")
    positions = flatnonzero(_mask_for(x, mask))
    if positions.size and not array(vals, x).size:
        raise ValueError("place has no values to put in")
    put(x, positions, vals)


def choose(a: Any, choices: Any, out: Any = None, mode: str = "raise") -> Array:
    """For each element, the choice that it numbers. With `mode="raise"` it waits."""
    which, *options = operands(array(a, first_array(choices)), *choices)
    which = _positions(which, which, len(options), mode)
    if mode == "raise" and xp.any((which < 0) | (which >= len(options))):
        raise ValueError(f"an element does not number one of the {len(options)} choices")
    return deliver(select([which == k for k in range(len(options))], options, options[0]), out)


def compress(condition: Any, a: Any, axis: int | None = None, out: Any = None) -> Array:
    """The slices along an axis at which a vector is true. It waits."""
    mask, x = arrays(condition, a)
    if mask.ndim != 1:
        raise ValueError(f"the condition must be a vector, not of shape {mask.shape}")
    return take(x, flatnonzero(mask), axis, out)


def extract(condition: Any, arr: Any) -> Array:
    """The elements at which a condition is true, in row-major order. It waits."""
    mask, x = arrays(condition, arr)
    return compress(flat(mask), x)


def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """A view of the diagonal of two axes, which becomes the last axis."""
    return extras.diagonal(xp.moveaxis(array(a), (axis1, axis2), (-2, -1)), offset)


def trace(
    a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None
) -> Array:
    """The sum along a diagonal."""
    return deliver(xp.sum(diagonal(a, offset, axis1, axis2), axis=-1, dtype=dtype), out, "unsafe")


def diag(v: Any, k: int = 0) -> Array:
    """A view of a matrix's diagonal, or a new matrix that has a vector on its diagonal."""
    x = array(v)
    if x.ndim not in (1, 2):
        raise ValueError(f"diag takes a vector or a matrix, not an array of shape {x.shape}")
    return diagonal(x, k) if x.ndim == 2 else diagflat(x, k)


def diagflat(v: Any, k: int = 0) -> Array:
    """A matrix that has all the elements on its diagonal."""
    x = flat(array(v))
    out = xp.zeros((x.size + abs(k),) * 2, dtype=x.dtype, device=x.device)
    extras.diagonal(out, k)[...] = x
    return out


def fill_diagonal(a: Any, val: Any) -> None:
    """Sets the elements whose indices are all equal. The values are repeated if there are few."""
    x = writable(a, "the first argument of fill_diagonal")
    if x.ndim < 2 or (x.ndim > 2 and len(set(x.shape)) > 1):
        raise ValueError(f"fill_diagonal needs a matrix or equal lengths, not shape {x.shape}")
    line, values = x.restrided((min(x.shape),), (sum(x.strides),)), _stored_as(val, x)
    if values.size:
        line[...] = resize(values, line.shape) if values.ndim else values


def _square(m: Any) -> Array:
    x = array(m)
    return xp.broadcast_to(x, x.shape * 2) if x.ndim == 1 else x


def tril(m: Any, k: int = 0) -> Array:
    """The matrices with zeros above their diagonal `k`."""
    return xp.tril(_square(m), k=k)


def triu(m: Any, k: int = 0) -> Array:
    """The matrices with zeros below their diagonal `k`."""
    return xp.triu(_square(m), k=k)


def tril_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Array, ...]:
    """The indices of an `n` by `m` matrix's lower triangle."""
    return xp.nonzero(xp.tril(xp.ones((n, n if m is None else m), dtype=xp.bool), k=k))


def triu_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Array, ...]:
    """The indices of an `n` by `m` matrix's upper triangle."""
    return xp.nonzero(xp.triu(xp.ones((n, n if m is None else m), dtype=xp.bool), k=k))


def _matrix(arr: Any) -> Array:
    x = array(arr)
    if x.ndim != 2:
        raise ValueError(f"the array must be a matrix, but it has shape {x.shape}")
    return x


def tril_indices_from(arr: Any, k: int = 0) -> tuple[Array, ...]:
    """The indices of this matrix's lower triangle."""
    return xp.nonzero(xp.tril(xp.ones_like(_matrix(arr), dtype=xp.bool), k=k))


def triu_indices_from(arr: Any, k: int = 0) -> tuple[Array, ...]:
    """The indices of this matrix's upper triangle."""
    return xp.nonzero(xp.triu(xp.ones_like(_matrix(arr), dtype=xp.bool), k=k))


def diag_indices(n: int, ndim: int = 2) -> tuple[Array, ...]:
    """The indices of the main diagonal."""
    return (xp.arange(n),) * ndim


def diag_indices_from(arr: Any) -> tuple[Array, ...]:
    """The indices of this array's main diagonal."""
    x = array(arr)
    if x.ndim < 2 or len(set(x.shape)) > 1:
        raise ValueError(f"the array needs two or more axes of one length, not shape {x.shape}")
    return (xp.arange(len(x), device=x.device),) * x.ndim


def ix_(*args: Any) -> tuple[Array, ...]:
    """Index arrays that broadcast to every combination of these vectors' positions."""
    lines = []
    for k, x in enumerate(arrays(*args)):
        if x.ndim != 1:
            raise ValueError(f"ix_ takes vectors, not an array of shape {x.shape}")
        if x.dtype.kind == "b" or (x.dtype.kind == "f" and not x.size):  # a mask, or `[]`
            x = flatnonzero(x)
        lines.append(x[tuple(slice(None) if j == k else None for j in range(len(args)))])
    return tuple(lines)


def unravel_index(indices: Any, shape: Any, order: str = "C") -> tuple[Array, ...]:
    """For each axis, the index that a flat position stands for. It waits, to check them."""
    one_of(order, ("C", "F"), "order")
    left, sizes = cast(integers(indices, None, "indices"), xp.int64), lengths(shape)
    if xp.any((left < 0) | (left >= math.prod(sizes))):
        raise ValueError(f"a position is out of bounds for the shape {sizes}")
    step, found = -1 if order == "C" else 1, []
    for n in sizes[::step]:
        found.append(left % n)
        left = left // n
    return tuple(found[::step])


def ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise", order: str = "C") -> Array:
    """The flat position that an index for each axis stands for. With `mode="raise"` it waits."""
    one_of(order, ("C", "F"), "order")
    sizes, parts = lengths(dims), arrays(*multi_index)
    modes: Sequence[str] = [mode] * len(sizes) if isinstance(mode, str) else mode
    if not len(parts) == len(sizes) == len(modes):
        raise ValueError(f"ravel_multi_index needs an index and a mode for each axis of {sizes}")
    total: Any = 0
    for part, n, own in list(zip(parts, sizes, modes, strict=True))[:: 1 if order == "C" else -1]:
        index = cast(_positions(part, part, n, own), xp.int64)
        if own == "raise" and xp.any((index < 0) | (index >= n)):
            raise ValueError(f"an index is out of bounds for the shape {sizes}")
        total = total * n + index
    return value(array(total))
