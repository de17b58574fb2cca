"""Rearranging, joining and splitting arrays. A function gives a view wherever NumPy's does."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy

from .. import array_api as xp
from ..runtime.core.array import Array
from ._arguments import (
    along,
    array,
    arrays,
    axes_of,
    axis_of,
    cast,
    deliver,
    flat,
    flat_unless,
    integers,
    lengths,
    one_of,
    require_cast,
    value,
)

# fmt: off
__all__ = [
    "append", "apply_along_axis", "array_split", "atleast_1d", "atleast_2d", "atleast_3d", "block",
    "broadcast_arrays", "broadcast_shapes", "broadcast_to", "column_stack", "concat", "concatenate",
    "delete", "dsplit", "dstack", "expand_dims", "flip", "fliplr", "flipud", "hsplit", "hstack",
    "insert", "matrix_transpose", "moveaxis", "permute_dims", "ravel", "repeat", "reshape",
    "resize", "roll", "rollaxis", "rot90", "split", "squeeze", "stack", "swapaxes", "tile",
    "transpose", "trim_zeros", "unstack", "vsplit", "vstack",
]
# fmt: on


def reshape(a: Any, /, shape: Any, order: str = "C", *, copy: bool | None = None) -> Array:
    """The elements in another shape: a view if the strides allow, and otherwise a copy."""
    if order != "C":
        one_of(order, ("C", "F"), "order")
        return reshape(array(a).T, lengths(shape)[::-1], copy=copy).T
    x = array(a)
    if x.is_scalar:  # a value has no views
        x = xp.asarray(x)
    return xp.reshape(x, shape if type(shape) is tuple else lengths(shape), copy=copy)


def ravel(a: Any, order: str = "C") -> Array:
    """The elements as a contiguous vector: a view if they already lie so, and otherwise a copy."""
    one_of(order, ("C", "F"), "order")
    x = array(a).T if order == "F" else array(a)
    return reshape(x, (-1,), copy=None if x.flags.c_contiguous else True)


def transpose(a: Any, axes: Any = None) -> Array:
    """A view with the axes reversed, or in the order `axes`."""
    return array(a).T if axes is None else xp.permute_dims(array(a), lengths(axes))


permute_dims = transpose


def matrix_transpose(x: Any, /) -> Array:
    """A view with the last two axes swapped."""
    return xp.matrix_transpose(array(x))


def swapaxes(a: Any, axis1: int, axis2: int) -> Array:
    """A view with two axes swapped."""
    x = array(a)
    i, j = axis_of(axis1, x.ndim), axis_of(axis2, x.ndim)
    return xp.permute_dims(x, tuple({i: j, j: i}.get(k, k) for k in range(x.ndim)))


def moveaxis(a: Any, source: Any, destination: Any) -> Array:
    """A view with some axes in new places, and the others in their order."""
    return xp.moveaxis(array(a), source, destination)


def rollaxis(a: Any, axis: int, start: int = 0) -> Array:
    """A view with one axis moved to just before the axis `start`."""
    x = array(a)
    k = axis_of(axis, x.ndim)
    place = start if start == x.ndim else axis_of(start, x.ndim)
    return xp.moveaxis(x, k, place - (k < place))


def expand_dims(a: Any, axis: Any) -> Array:
    """A view with new axes of length 1, at these positions of the result."""
    return xp.expand_dims(xp.asarray(a), lengths(axis))


def squeeze(a: Any, axis: Any = None) -> Array:
    """A view without some axes of length 1, or by default without all of them."""
    x = array(a)
    return xp.squeeze(
        x, tuple(k for k, n in enumerate(x.shape) if n == 1) if axis is None else axis
    )


def _with_axes(given: Sequence[Any], keys: Sequence[Any]) -> list[Array]:
    """Gives each array of too few axes more. `keys` has the index for each such number of axes."""
    return [xp.asarray(x)[keys[x.ndim]] if x.ndim < len(keys) else x for x in arrays(*given)]


_VECTOR = (None,)
_ROWS = ((None, None), None)
_COLUMNS = ((None, None), (..., None))
_LAYERS = ((None, None, None), (None, ..., None), (..., None))


def _one_or_all(found: list[Array]) -> Any:
    return found[0] if len(found) == 1 else tuple(found)


def atleast_1d(*arys: Any) -> Any:
    """Views with at least one axis."""
    return _one_or_all(_with_axes(arys, _VECTOR))


def atleast_2d(*arys: Any) -> Any:
    """Views with at least two axes. A vector becomes a row."""
    return _one_or_all(_with_axes(arys, _ROWS))


def atleast_3d(*arys: Any) -> Any:
    """Views with at least three axes."""
    return _one_or_all(_with_axes(arys, _LAYERS))


def broadcast_to(array: Any, shape: Any) -> Array:
    """A view that repeats the elements to fill `shape`."""
    return xp.broadcast_to(xp.asarray(array), lengths(shape))


def broadcast_arrays(*args: Any) -> tuple[Array, ...]:
    """Views of the arrays in the shape that they broadcast to."""
    return xp.broadcast_arrays(*arrays(*args))


def broadcast_shapes(*args: Any) -> tuple[int, ...]:
    """The shape that these broadcast to."""
    return xp.broadcast_shapes(*map(lengths, args))


def flip(m: Any, axis: Any = None) -> Array:
    """A view with some axes reversed, or by default all."""
    x = array(m)
    return x[::-1] if x.ndim == 1 and axis is None else value(xp.flip(x, axis=axis))


def flipud(m: Any) -> Array:
    """A view with the first axis reversed."""
    return flip(m, 0)


def fliplr(m: Any) -> Array:
    """A view with the second axis reversed."""
    return flip(m, 1)


def rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Array:
    """A view that is turned by `k` right angles, from the first of two axes towards the second."""
    x = array(m)
    first, second = axes_of(tuple(axes), x.ndim)
    for _ in range(operator.index(k) % 4):
        x = swapaxes(flip(x, second), first, second)
    return x


def roll(a: Any, shift: Any, axis: Any = None) -> Array:
    """The elements moved along axes, with those that leave one end coming in at the other."""
    shifts, axes = lengths(shift), None if axis is None else lengths(axis)
    return xp.roll(array(a), shifts, axis=axes * len(shifts) if axes and len(axes) == 1 else axes)


def tile(A: Any, reps: Any) -> Array:
    """The whole array, repeated along each axis."""
    return xp.tile(array(A), lengths(reps))


def repeat(a: Any, repeats: Any, axis: int | None = None) -> Array:
    """Each element repeated. With an array of counts, it waits to learn the length."""
    x = array(a)
    counts = repeats if isinstance(repeats, int) else integers(repeats, x, "repeats")
    return xp.repeat(x, counts, axis=axis)


def resize(a: Any, new_shape: Any) -> Array:
    """A new array that is filled with the elements of `a`, over and over."""
    x, out = (
        flat(array(a)),
        xp.zeros(lengths(new_shape), dtype=array(a).dtype, device=array(a).device),
    )
    if not x.size:
        return out
    return xp.reshape(xp.tile(x, (-(-out.size // x.size),))[: out.size], out.shape)


def _parts(given: Any, out: Any, dtype: Any, casting: str, what: str) -> list[Array]:
    if out is not None and dtype is not None:
        raise TypeError(f"{what} takes out or dtype, but not both")
    parts = arrays(*given)
    dtype = dtype if out is None else out.dtype
    if parts and (dtype is not None or casting != "same_kind"):
        dtype = xp.result_type(*parts) if dtype is None else dtype
        for x in parts:
            require_cast(x.dtype, dtype, casting, what)
    return [cast(x, dtype) for x in parts]


def concatenate(
    arrays: Any,
    /,
    axis: int | None = 0,
    out: Any = None,
    *,
    dtype: Any = None,
    casting: str = "same_kind",
) -> Array:
    """The arrays joined along an axis; or with None, all their elements in a row."""
    return deliver(xp.concat(_parts(arrays, out, dtype, casting, "concatenate"), axis=axis), out)


concat = concatenate


def stack(
    arrays: Any, axis: int = 0, out: Any = None, *, dtype: Any = None, casting: str = "same_kind"
) -> Array:
    """Arrays of one shape, joined along a new axis."""
    return deliver(xp.stack(_parts(arrays, out, dtype, casting, "stack"), axis=axis), out)


def hstack(tup: Any, *, dtype: Any = None, casting: str = "same_kind") -> Array:
    """Vectors joined end to end, or other arrays along their second axis."""
    parts = _with_axes(tup, _VECTOR)
    return concatenate(parts, int(bool(parts) and parts[0].ndim > 1), dtype=dtype, casting=casting)


def vstack(tup: Any, *, dtype: Any = None, casting: str = "same_kind") -> Array:
    """The arrays joined along their first axis. A vector is a row."""
    return concatenate(_with_axes(tup, _ROWS), dtype=dtype, casting=casting)


def dstack(tup: Any) -> Array:
    """The arrays joined along their third axis."""
    return concatenate(_with_axes(tup, _LAYERS), 2)


def column_stack(tup: Any) -> Array:
    """The arrays joined along their second axis. A vector is a column."""
    return concatenate(_with_axes(tup, _COLUMNS), 1)


def block(arrays: Any) -> Array:
    """Nested lists of blocks, joined. The innermost lists run along the last axis."""

    def depth(item: Any) -> int:
        if isinstance(item, tuple):
            raise TypeError("block takes nested lists, and a tuple would be ambiguous")
        if not isinstance(item, list):
            return 0
        depths = set(map(depth, item))
        if len(depths) != 1:
            raise ValueError("the lists of block must be equally deep, and none may be empty")
        return depths.pop() + 1

    def leaves(item: Any) -> list[Any]:
        return [x for inner in item for x in leaves(inner)] if isinstance(item, list) else [item]

    levels, blocks = depth(arrays), _with_axes(leaves(arrays), ())
    rank, rest = max(levels, *(x.ndim for x in blocks)), iter(blocks)

    def joined(item: Any, level: int) -> Array:
        if level:
            return xp.concat([joined(inner, level - 1) for inner in item], axis=-level)
        x = next(rest)
        return x[*[None] * (rank - x.ndim), ...]

    return joined(arrays, levels) if levels else xp.asarray(blocks[0], copy=True)


def append(arr: Any, values: Any, axis: int | None = None) -> Array:
    """A new array, with `values` after `arr`."""
    return concatenate((arr, values), axis)


def unstack(x: Any, /, *, axis: int = 0) -> tuple[Array, ...]:
    """A view of each slice along an axis."""
    return xp.unstack(array(x), axis=axis)


def _is_count(x: Any) -> bool:
    return not isinstance(x, Sequence) and not getattr(x, "ndim", 0)


def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    """Views of the parts between some indices, or of a number of nearly equal parts."""
    x = array(ary)
    k = axis_of(axis, x.ndim)
    if _is_count(indices_or_sections):
        if (count := int(indices_or_sections)) < 1:
            raise ValueError(f"an array cannot be split into {count} parts")
        each, longer = divmod(x.shape[k], count)
        cuts = tuple(j * each + min(j, longer) for j in range(1, count))
    else:
        cuts = lengths(indices_or_sections)
    return [x[along(k, slice(*ends))] for ends in itertools.pairwise((0, *cuts, None))]


def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    """As `array_split`, but a number of parts must divide the length."""
    parts = array_split(ary, indices_or_sections, axis)
    if _is_count(indices_or_sections) and parts[0].shape != parts[-1].shape:
        raise ValueError(f"the axis does not split into {len(parts)} equal parts; use array_split")
    return parts


def hsplit(ary: Any, indices_or_sections: Any) -> list[Array]:
    """`split` along the second axis, or along a vector."""
    x = array(ary)
    return split(x, indices_or_sections, int(x.ndim > 1))


def vsplit(ary: Any, indices_or_sections: Any) -> list[Array]:
    """`split` along the first of two or more axes."""
    x = array(ary)
    axis_of(1, x.ndim)
    return split(x, indices_or_sections)


def dsplit(ary: Any, indices_or_sections: Any) -> list[Array]:
    """`split` along the third axis."""
    return split(ary, indices_or_sections, 2)


def delete(arr: Any, obj: Any, axis: int | None = None) -> Array:
    """A new array without the slices that an index picks along an axis."""
    x, k = flat_unless(array(arr), axis)
    kept = xp.ones(x.shape[k], dtype=xp.bool, device=x.device)
    kept[list(obj) if isinstance(obj, tuple) else obj] = False
    return x[along(k, kept)]


def insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Array:
    """A new array with `values` put in before some positions along an axis. It waits."""
    x, k = flat_unless(array(arr), axis)
    n, new = x.shape[k], xp.asarray(values, dtype=x.dtype, device=x.device)
    given = array(range(n)[obj] if isinstance(obj, slice) else obj, x)
    if given.ndim > 1:
        raise ValueError(f"insert takes a vector of positions, not shape {given.shape}")
    if given.dtype.kind == "b":
        given = xp.nonzero(given)[0]
    places = flat(cast(integers(given, x, "positions") if given.size else given, xp.int64))
    if xp.any((places < -n) | (places > n)):
        raise IndexError(f"a position to insert at is out of bounds for a length of {n}")
    places = xp.where(places < 0, places + n, places)
    if places.size == 1:  # all the values go in at one place
        new = new[*[None] * (x.ndim - new.ndim), ...]
        new = new if given.ndim else xp.moveaxis(new, 0, k)
        places = xp.broadcast_to(places, (new.shape[k],))
    # Each new slice also moves past those that go in before it.
    places = places + xp.argsort(xp.argsort(places))
    shape = (*x.shape[:k], n + places.size, *x.shape[k + 1 :])
    out, old = (
        xp.empty(shape, dtype=x.dtype, device=x.device),
        xp.ones(shape[k], dtype=xp.bool, device=x.device),
    )
    old[places] = False
    out[along(k, places)] = new
    out[along(k, old)] = x
    return out


def trim_zeros(filt: Any, trim: str = "fb") -> Array:
    """A view of a vector without the zeros at its front ("f") or back ("b"). It waits."""
    x, sides = array(filt), trim.lower()
    one_of(sides, ("fb", "bf", "f", "b"), "trim")
    if x.ndim != 1:
        raise ValueError(f"gk.np's trim_zeros takes a vector, not shape {x.shape}")
    (places,) = xp.nonzero(x)
    if not places.size:
        return x[:0]
    return x[int(places[0]) if "f" in sides else 0 : int(places[-1]) + 1 if "b" in sides else None]


def apply_along_axis(
    func1d: Callable[..., Any], axis: int, arr: Any, *args: Any, **kwargs: Any
) -> Array:
    """Calls a function for each line along an axis, with a view of that line on the device."""
    x = array(arr)
    k = axis_of(axis, x.ndim)
    lines = xp.moveaxis(x, k, -1)
    results = [
        array(func1d(lines[at], *args, **kwargs), x) for at in numpy.ndindex(lines.shape[:-1])
    ]
    if not results:
        raise ValueError(f"apply_along_axis has no lines to work on in shape {x.shape}")
    first = results[0]
    joined = xp.reshape(cast(xp.stack(results), first.dtype), lines.shape[:-1] + first.shape)
    own = tuple(range(x.ndim - 1, joined.ndim))
    return xp.moveaxis(joined, own, tuple(range(k, k + first.ndim)))
