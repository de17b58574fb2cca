"""Indexing with masks and arrays of integers, and assignment through them.

`gk.Array` calls `select`, `place` and `update` for `x[key]`, `x[key] = value` and `x += y`. That is
why this module's name has no underscore. It is not part of the standard, or of gk's public API.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..dsl.errors import BoundsError
from ..runtime import creation, dtypes
from ..runtime.arrays import transfer
from ..runtime.core import views
from ..runtime.core.array import Array
from ..runtime.core.layout import Shape
from ..runtime.core.queue import Host
from ..stdlib._load import load
from ..stdlib.compact import flatnonzero
from . import _common, _dtypes, _statistics
from ._common import array, axis_of
from ._creation import asarray
from ._elementwise import where
from ._manipulation import broadcast_to, checked_lengths, moveaxis, repeating, reshape


def _kernels() -> Any:
    return _common.kernels("_indexing")


def _positions(indices: Array) -> Array:
    """Widens indices to at least 32 bits, so that fewer kernels have to be compiled."""
    return indices if indices.dtype.itemsize >= 4 else _common.cast(indices, _dtypes.int32)


def _gather(x: Array, axes: slice, indices: Array, shape: Shape) -> Array:
    """Computes `out[i, j, l] = x[i, indices[i, j, l], l]`, and returns it with the shape `shape`.

    For this `x` is viewed with three axes: those before `axes`, `axes` themselves, and those after.
    `indices` has three axes too, and broadcasts along the first and the last.
    """
    out = _common.fresh(_common.backend_of((x, indices), "indexing"), x.dtype, shape)
    outer, n, inner = map(math.prod, (x.shape[: axes.start], x.shape[axes], x.shape[axes.stop :]))
    if out.size and not n:
        raise IndexError(f"an axis of length 0 has no elements to take; the shape is {x.shape}")
    if out.size and outer == inner == 1:
        _kernels().gather_line(reshape(x, (n,)), reshape(indices, (-1,)), out.reshape(-1))
    elif out.size:
        lengths = (outer, indices.shape[1], inner)
        positions = broadcast_to(indices, lengths)
        _kernels().gather(reshape(x, (outer, n, inner)), positions, out.reshape(lengths))
    return _common.result(out)


def _take(x: Array, axes: slice, indices: Array) -> Array:
    shape = x.shape[: axes.start] + indices.shape + x.shape[axes.stop :]
    return _gather(x, axes, reshape(_positions(indices), (1, indices.size, 1)), shape)


def take(x: Array, indices: Array, /, *, axis: int | None = None) -> Array:
    """The slices at these positions of an axis. A bad position is an error at the next wait."""
    if array(x, "take").ndim != 1 and axis is None:
        raise ValueError(f"take needs an axis, since the array has shape {x.shape}")
    k = axis_of(0 if axis is None else axis, x.ndim)
    return _take(x, slice(k, k + 1), array(indices, "take", _dtypes.INTEGER))


def take_along_axis(x: Array, indices: Array, /, *, axis: int = -1) -> Array:
    """From each line along an axis, the elements at that line's own positions."""
    what = "take_along_axis"
    k = axis_of(axis, array(x, what).ndim)
    if array(indices, what, _dtypes.INTEGER).ndim != x.ndim:
        raise ValueError(f"{what} needs arrays of one rank, not {x.shape} and {indices.shape}")
    others = _common.broadcast([a.shape[:k] + a.shape[k + 1 :] for a in (x, indices)], what)
    x, indices = (
        broadcast_to(a, (*others[:k], a.shape[k], *others[k:])) for a in (x, _positions(indices))
    )
    lines = (math.prod(others[:k]), indices.shape[k], math.prod(others[k:]))
    return _gather(x, slice(k, k + 1), reshape(indices, lines), indices.shape)


def _repeated_positions(counts: Array) -> Array:
    """Each position of a vector, as many times as its count says."""
    if counts.size and int(_statistics.min(counts)) < 0:
        raise ValueError("repeat cannot take a negative count")
    ends = _statistics.cumulative_sum(counts, dtype=_dtypes.int64)
    out = _common.fresh(ends.layout.backend, ends.dtype, (int(ends[-1]) if ends.size else 0,))
    if out.size:
        _kernels().owners(ends, out)
    return out


def repeat(x: Array, repeats: int | Array, /, *, axis: int | None = None) -> Array:
    """Each element repeated. With an array of counts, it waits to learn the length."""
    if axis is None:
        x, axis = reshape(x, (-1,)), 0
    k = axis_of(axis, array(x, "repeat").ndim)
    if isinstance(repeats, Array) or np.ndim(repeats):
        repeats = array(repeats, "repeat", _dtypes.INTEGER)
        _common.backend_of((x, repeats), "repeat")
        if repeats.size != 1:
            return take(x, _repeated_positions(broadcast_to(repeats, (x.shape[k],))), axis=k)
        repeats = repeats.item()
    (count,) = checked_lengths(operator.index(repeats), "repeat")
    before, after = x.shape[: k + 1], x.shape[k + 1 :]
    strides = (*x.strides[: k + 1], 0, *x.strides[k + 1 :])
    return repeating(x, (*before, count, *after), strides, (*before[:k], before[k] * count, *after))


@dataclass(frozen=True)
class _Pick:
    """An array in an index, and the first of the axes that it stands for."""

    by: Array
    axis: int
    checked: bool  # it came from the host, so its bounds were checked there

    @property
    def is_mask(self) -> bool:
        return self.by.dtype.kind == "b"

    @property
    def axes(self) -> range:
        return range(self.axis, self.axis + (self.by.ndim if self.is_mask else 1))


def _index_array(item: Any, x: Array) -> Array | Host:
    found = item if isinstance(item, Array | np.ndarray) else np.asarray(item)
    if found is not item and not found.size:
        found = np.empty(found.shape, np.int64)
    if found.dtype.kind not in _dtypes.BITS:
        raise IndexError(f"an array in an index must hold integers or bools, not {found.dtype}")
    _common.backend_of((x, found), "indexing")
    return found


def _pick(by: Array | Host, axis: int, view: Array) -> _Pick:
    """Positions on the host are checked at once, so that a bad one stops the whole assignment."""
    if isinstance(by, Array):
        return _Pick(by, axis, False)
    n = view.shape[axis]
    for k in (int(by.min()), int(by.max())) if by.size and by.dtype.kind != "b" else ():
        if not -n <= k < n:
            raise BoundsError(f"index {k} is out of bounds for an axis of length {n}")
    return _Pick(asarray(by, device=view.device), axis, True)


def _parse(x: Array, key: Any) -> tuple[Array, list[_Pick], int]:
    """Splits an index into its basic part and its arrays.

    Returns the view of `x` that the basic part selects, the arrays, and the axis of the result at
    which the arrays' broadcast shape goes.
    """
    arrays = (Array, np.ndarray, list, tuple, range, bool, np.bool_)
    items = [
        _index_array(item, x) if isinstance(item, arrays) else item
        for item in (key if isinstance(key, tuple) else (key,))
    ]
    masks = {
        k
        for k, item in enumerate(items)
        if isinstance(item, Array | np.ndarray) and item.dtype.kind == "b"
    }
    widths = [
        item.ndim if k in masks else int(item is not None and item is not ...)
        for k, item in enumerate(items)
    ]
    basic: list[Any] = []
    found: list[tuple[Array | Host, int]] = []
    places: list[int] = []  # where the integers and arrays stand in the key
    axis = lead = 0
    for k, item in enumerate(items):
        if item is not None and item is not ... and not isinstance(item, slice):
            lead = lead if places else axis
            places.append(k)
        if isinstance(item, Array | np.ndarray):
            # A 0-d mask stands for a new axis, which it keeps or empties.
            basic += [slice(None)] * widths[k] or [None]
            found.append((item if widths[k] else item[None], axis))
            axis += widths[k] or 1
        else:
            basic.append(item)
            axis += x.ndim - sum(widths) if item is ... else item is None or isinstance(item, slice)
    view = x.restrided(*views.index(x.shape, x.strides, tuple(basic)))
    picks = [_pick(by, axis, view) for by, axis in found]
    for pick in picks:
        covered = view.shape[pick.axes.start : pick.axes.stop]
        if pick.is_mask and any(
            m not in (n, 0) for m, n in zip(pick.by.shape, covered, strict=True)
        ):
            raise IndexError(f"a mask of shape {pick.by.shape} does not match the axes {covered}")
    # As in NumPy, the picked axes stay in place if their subscripts are neighbours, else go first.
    return view, picks, lead if places[-1] - places[0] < len(places) else 0


def _flat(view: Array, picks: list[_Pick]) -> Array:
    """Combines the index arrays into one, of row-major positions within the axes they pick from."""
    backend = view.layout.backend
    parts = [
        _positions(pick.by)
        if not pick.is_mask
        else flatnonzero(reshape(pick.by, (-1,)))
        if pick.by.size
        else _common.fresh(backend, _dtypes.int64, (0,))
        for pick in picks
    ]
    if len(parts) == 1:
        return parts[0]
    try:
        shape = _common.broadcast([part.shape for part in parts], "the arrays in an index")
    except ValueError as error:
        raise IndexError(str(error)) from None
    flat = creation.zeros(shape, _dtypes.int64, device=backend.device)
    for pick, part in zip(picks, parts, strict=True) if flat.size else ():
        length = math.prod(view.shape[k] for k in pick.axes)
        arguments = flat.reshape(-1), reshape(broadcast_to(part, shape), (-1,)), length
        _kernels().combine(*arguments)
        if not (pick.is_mask or pick.checked):
            _kernels().report(*arguments)
    return flat


def _gathered(view: Array, picks: list[_Pick], lead: int) -> tuple[Array, slice]:
    """Moves the picked axes together, starting at `lead`. Returns that view and those axes."""
    axes = tuple(k for pick in picks for k in pick.axes)
    stop = lead + len(axes)
    return moveaxis(view, axes, tuple(range(lead, stop))), slice(lead, stop)


def _is_whole_mask(x: Array, key: Any) -> bool:
    """Whether the key is a mask on the same device, with a flag for each of some elements."""
    if type(key) is not Array:
        return False
    ours, mask = x.layout, key.layout
    is_alike = mask.shape == ours.shape and mask.backend is ours.backend
    return is_alike and mask.dtype.kind == "b" and bool(mask.shape and mask.nbytes)


def _is_line_of_positions(x: Array, key: Any) -> bool:
    """Whether both are vectors that `gather_line` takes as they are."""
    if type(key) is not Array:
        return False
    ours, by = x.layout, key.layout
    are_lines = len(ours.shape) == len(by.shape) == 1 and by.backend is ours.backend
    is_wide = by.dtype.kind in _dtypes.INTEGER and by.dtype.itemsize >= 4
    return are_lines and is_wide and bool(ours.nbytes and by.nbytes)


def _line(x: Array) -> Array:
    """The elements as a stored vector, in row-major order."""
    layout = x.stored().layout
    if len(layout.shape) == 1:
        return x
    if layout.contiguous:
        size = layout.dtype.itemsize
        return x.restrided((layout.nbytes // size,), (size,))
    return reshape(x, (-1,))


def _kept(x: Array, mask: Array) -> Array:
    kept: Array = load("compact").compact(_line(x), _line(mask))
    return kept


def select(x: Array, key: Any) -> Array:
    """`x[key]`, which is a copy. With a mask, it waits to learn the length."""
    if _is_whole_mask(x, key):
        return _kept(x, key)
    if _is_line_of_positions(x, key):
        out = _common.fresh(x.layout.backend, x.layout.dtype, key.layout.shape)
        _kernels().gather_line(x.stored(), key.stored(), out)
        return out
    view, picks, lead = _parse(x, key)
    if len(picks) == 1 and _is_whole_mask(view, picks[0].by):
        return _kept(view, picks[0].by)
    return _take(*_gathered(view, picks, lead), _flat(view, picks))


def _value(x: Array, value: Any) -> Array:
    """What is assigned, as an array of the dtype of `x`."""
    if isinstance(value, Array):
        _common.backend_of((x, value), "an assignment")
        creation.require_convertible(value.dtype, x.dtype)
        return _common.cast(value, x.dtype)
    if x.dtype.names:
        return creation.asarray(np.asarray(value, x.dtype), device=x.device)
    if isinstance(value, np.ndarray | list | tuple):
        return _value(x, asarray(value, dtype=getattr(value, "dtype", x.dtype), device=x.device))
    element = creation.element(dtypes.type_of(x.dtype), value)
    return _common.constant(x.layout.backend, x.dtype, (), element.item())


def _is_line_for(x: Array, value: Any) -> bool:
    """Whether the value is a vector of several elements that `x` can take as they are."""
    if type(value) is not Array or not x.layout.contiguous:
        return False
    ours, theirs = x.layout, value.layout
    is_alike = theirs.backend is ours.backend and theirs.dtype == ours.dtype
    return is_alike and len(theirs.shape) == 1 and theirs.shape[0] > 1


def _scatter_by_mask(x: Array, mask: Array, value: Array) -> None:
    positions, line = load("compact").flatnonzero(_line(mask)), _line(x)
    items = transfer.stretched(value, positions.shape)
    items = _common.copied(items) if transfer.overlap(items, line) else items
    _kernels().scatter_line(line, positions, items)


def place(x: Array, key: Any, value: Any) -> None:
    """`x[key] = value`. A position that comes several times takes the last of its values."""
    transfer.require_writable(x, "the array")
    if _is_whole_mask(x, key) and not x.layout.dtype.names:
        if type(value) in (bool, int, float):
            data = creation.element_bytes(x.layout.dtype, value)
            creation.assign(x, where(key, np.frombuffer(data, x.layout.dtype)[0], x))
            return
        if _is_line_for(x, value):
            _scatter_by_mask(x, key, value)
            return
    view, picks, lead = _parse(x, key)
    source, first = _value(x, value), picks[0]
    if len(picks) == 1 and first.is_mask and source.size == 1 and not x.dtype.names:
        # The same value everywhere needs no count of the places, and so no wait.
        if first.by.size:
            mask = first.by[(..., *[None] * (view.ndim - first.axes.stop))]
            view[...] = where(mask, reshape(source, ()), view)
        return
    flat = _flat(view, picks)
    target, axes = _gathered(view, picks, 0)
    rest = target.shape[axes.stop :]
    spread = transfer.stretched(source, rest[:lead] + flat.shape + rest[lead:])
    if not spread.size:
        return
    if not target.size:
        raise IndexError(f"an axis of length 0 has no elements to set; the shape is {x.shape}")
    spread = moveaxis(spread, tuple(range(lead, lead + flat.ndim)), tuple(range(flat.ndim)))
    inputs = reshape(flat, (-1,)), reshape(spread, (flat.size, -1))
    rows = reshape(target, (-1, math.prod(rest)))
    positions, items = (_common.copied(a) if transfer.overlap(a, rows) else a for a in inputs)
    # The order of the writes cannot show if no position repeats, or if all take one value.
    if (len(picks) == 1 and first.is_mask) or not items.strides[0]:
        _kernels().scatter(rows, positions, items)
    else:
        buckets = 1 << (min(len(rows), 2 * flat.size) - 1).bit_length()
        numbering = _dtypes.int32 if flat.size < 2**31 else _dtypes.int64
        _kernels().scatter_last(rows, positions, items, buckets, numbering)
    if rows.block is not target.block:
        target[...] = rows.reshape(target.shape)


def unsorted(items: Array, order: Array) -> Array:
    """The vector `out` for which `out[order]` is `items`. `order` is a permutation."""
    out = _common.fresh(items.layout.backend, items.dtype, items.shape)
    if out.size:
        _kernels().scatter_line(out, order, items)
    return out


def update(x: Array, result: Array) -> Array:
    """Finishes `x += y`: checks that `result`, which is `x + y`, fits `x`, and stores it there."""
    ours, theirs = x.layout, result.layout
    if theirs.shape != ours.shape:
        raise ValueError(
            f"an array of shape {x.shape} cannot take a result of shape {result.shape}"
        )
    if theirs.dtype != ours.dtype and not np.can_cast(theirs.dtype, ours.dtype, "same_kind"):
        raise TypeError(
            f"an array of {x.dtype} cannot take a result of {result.dtype} in place; "
            "write `x = x + y`, or convert the operand with astype"
        )
    creation.assign(x, result)
    return x
