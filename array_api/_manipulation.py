"""Rearranging arrays. Each function returns a view where it can."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ..runtime import values
from ..runtime.arrays import transfer
from ..runtime.core import views
from ..runtime.core.array import Array
from ..runtime.core.layout import Shape
from ..runtime.lazy.pending import backlog
from ..runtime.lazy.windows import is_large
from . import _common, _dtypes
from ._common import Axes, along, array, axes_of, axis_of


def checked_lengths(shape: Any, what: str) -> Shape:
    lengths = values.as_shape(shape)
    if min(lengths, default=0) < 0:
        raise ValueError(f"{what} cannot take {lengths}, which has a negative number")
    return lengths


def broadcast_shapes(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    """The shape that these broadcast to."""
    what = "broadcast_shapes"
    return _common.broadcast([checked_lengths(s, what) for s in shapes], what)


def broadcast_to(x: Array, /, shape: tuple[int, ...]) -> Array:
    """A view that repeats the elements to fill `shape`."""
    lengths = checked_lengths(shape, "broadcast_to")
    if array(x, "broadcast_to").ndim > len(lengths):
        raise ValueError(f"an array of shape {x.shape} cannot be broadcast to {lengths}")
    return transfer.stretched(x, lengths)


def broadcast_arrays(*arrays: Array) -> tuple[Array, ...]:
    """Views of the arrays in the shape that they broadcast to."""
    shapes = [array(x, "broadcast_arrays").shape for x in arrays]
    shape = _common.broadcast(shapes, "broadcast_arrays")
    return tuple(transfer.stretched(x, shape) for x in arrays)


def reshape(x: Array, /, shape: tuple[int, ...], *, copy: bool | None = None) -> Array:
    """The elements in another shape, in row-major order. One length may be -1."""
    to = views.resolve(array(x, "reshape").shape, values.as_shape(shape))
    if not copy:
        if to == x.shape:
            return x
        strides = views.reshaped(x.shape, x.strides, to, x.dtype.itemsize)
        if strides is not None:
            return x.restrided(to, strides)
        if copy is False:
            raise ValueError(f"copy=False was given, but no view of shape {to} has these elements")
    return _common.copied(x).reshape(to)


def permute_dims(x: Array, /, axes: tuple[int, ...]) -> Array:
    """A view whose axis `k` is the array's axis `axes[k]`."""
    order = axes_of(tuple(axes), array(x, "permute_dims").ndim)
    if len(order) != x.ndim:
        raise ValueError(f"permute_dims needs all {x.ndim} axes, but was given {axes}")
    return x.restrided(tuple(x.shape[k] for k in order), tuple(x.strides[k] for k in order))


def moveaxis(
    x: Array, source: int | tuple[int, ...], destination: int | tuple[int, ...], /
) -> Array:
    """A view with some axes in new places, and the others in their order."""
    rank = array(x, "moveaxis").ndim
    sources, targets = axes_of(source, rank), axes_of(destination, rank)
    if len(sources) != len(targets):
        raise ValueError("moveaxis needs as many destinations as sources")
    if sources == targets:
        return x
    moved = dict(zip(targets, sources, strict=True))
    others = (k for k in range(rank) if k not in sources)
    return permute_dims(x, tuple(moved[k] if k in moved else next(others) for k in range(rank)))


def expand_dims(x: Array, /, axis: int | tuple[int, ...] = 0) -> Array:
    """A view with new axes of length 1, at these positions of the result."""
    rank = array(x, "expand_dims").ndim + len(values.as_shape(axis))
    try:
        new = axes_of(axis, rank)
    except ValueError as error:
        raise IndexError(f"expand_dims: {error}") from None
    return x[*(None if k in new else slice(None) for k in range(rank)), ...]


def squeeze(x: Array, /, axis: int | tuple[int, ...]) -> Array:
    """A view without these axes, which must have length 1."""
    gone = axes_of(axis, array(x, "squeeze").ndim)
    if any(x.shape[k] != 1 for k in gone):
        raise ValueError(f"only an axis of length 1 can be squeezed, not {axis} of shape {x.shape}")
    return x[*(0 if k in gone else slice(None) for k in range(x.ndim)), ...]


def flip(x: Array, /, *, axis: Axes = None) -> Array:
    """A view with these axes, or all, reversed."""
    if array(x, "flip").ndim == 1 and axis is None:
        return x[::-1]
    axes = axes_of(axis, x.ndim)
    return x[*(slice(None, None, -1 if k in axes else 1) for k in range(x.ndim)), ...]


def unstack(x: Array, /, *, axis: int = 0) -> tuple[Array, ...]:
    """A view of each slice along an axis; or of a vector, each element's value."""
    return tuple(moveaxis(x, axis, 0))


def _parts(arrays: Sequence[Array], what: str) -> list[Array]:
    parts = [array(x, what) for x in arrays]
    if not parts:
        raise ValueError(f"{what} needs at least one array")
    return parts


def _room(parts: list[Array], shape: Shape, what: str) -> Array:
    dtypes = {x.dtype for x in parts}
    dtype = dtypes.pop() if len(dtypes) == 1 else _dtypes.common(*parts)
    backend = _common.backend_of(parts, what)
    return _common.fresh(backend, _dtypes.supported(backend, dtype) if dtypes else dtype, shape)


def concat(arrays: Sequence[Array], /, *, axis: int | None = 0) -> Array:
    """The arrays joined along an axis; or with None, all their elements in a row."""
    parts = _parts(arrays, "concat")
    if axis is None:
        parts, axis = [reshape(x, (-1,)) for x in parts], 0
    first = parts[0].shape
    k = axis_of(axis, len(first))
    for x in parts:
        if x.ndim != len(first) or (x.shape[:k], x.shape[k + 1 :]) != (first[:k], first[k + 1 :]):
            raise ValueError(f"concat cannot join the shapes {first} and {x.shape} along axis {k}")
    out = _room(parts, (*first[:k], sum(x.shape[k] for x in parts), *first[k + 1 :]), "concat")
    start = 0
    for x in parts:
        out[along(k, slice(start, start + x.shape[k]))] = x
        start += x.shape[k]
    return out


def stack(arrays: Sequence[Array], /, *, axis: int = 0) -> Array:
    """Arrays of one shape, joined along a new axis."""
    parts = _parts(arrays, "stack")
    first = parts[0].shape
    k = axis_of(axis, len(first) + 1)
    for x in parts:
        if x.shape != first:
            raise ValueError(f"stack needs arrays of one shape, not {first} and {x.shape}")
    out = _room(parts, (*first[:k], len(parts), *first[k:]), "stack")
    places = [out[*along(k, j), ...] for j in range(len(parts))]
    if math.prod(first[k:]) == 1 and is_large(out.layout, out.shape) and not out.dtype.names:
        if out.size and all(x.layout.aligned for x in parts):
            # Write the parts together. They are interleaved, so a separate loop for each part
            # would touch every cache line of the result.
            backlog.fill(places, parts)
            return out
    for place, x in zip(places, parts, strict=True):
        place[...] = x
    return out


def roll(x: Array, /, shift: int | tuple[int, ...], *, axis: Axes = None) -> Array:
    """The elements moved along axes, with those that leave one end coming in at the other."""
    shifts = values.as_shape(shift)
    if axis is None:
        return reshape(roll(reshape(x, (-1,)), sum(shifts), axis=0), x.shape)
    axes = [axis_of(k, array(x, "roll").ndim) for k in values.as_shape(axis)]
    shifts = shifts * len(axes) if len(shifts) == 1 else shifts
    if len(shifts) != len(axes):
        raise ValueError(f"roll needs one shift or one for each axis, not {shift} for {axis}")
    out = x
    for k, amount in zip(axes, shifts, strict=True):
        if cut := -amount % max(x.shape[k], 1):
            out = concat([out[along(k, slice(cut, None))], out[along(k, slice(cut))]], axis=k)
    return _common.copied(x) if out is x else out


def repeating(x: Array, shape: Shape, strides: Shape, to: Shape) -> Array:
    """A copy, in the shape `to`, of a view that repeats elements."""
    lengths, steps = views.merged(shape, strides)
    return _common.copied(x.restrided(lengths, steps)).reshape(to)


def tile(x: Array, repetitions: tuple[int, ...], /) -> Array:
    """The whole array, repeated along each axis."""
    counts = checked_lengths(repetitions, "tile")
    x = array(x, "tile")[(None,) * (len(counts) - x.ndim)]
    pairs = list(zip((1,) * (x.ndim - len(counts)) + counts, x.shape, strict=True))
    strides = tuple(step for stride in x.strides for step in (0, stride))
    return repeating(x, sum(pairs, ()), strides, tuple(count * n for count, n in pairs))
