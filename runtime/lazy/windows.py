"""Chooses a fused loop's axes, and the views of its arrays (windows) that the kernel takes.

A small loop takes every array with all the axes, so that many loops share a kernel. A large loop
shows the compiler what it can exploit: which axes an array lacks, and which arrays are shifts of
one another. So for `u[2:] + u[:-2]` the kernel takes one window, all of `u`, with a halo of 2, and
slices it twice. The compiler then sees a stencil, and can reuse its loads.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..core import views
from ..core.array import Array
from ..core.layout import Layout, Shape, extent, intern, repeats_elements

_FARTHEST = 8  # elements between neighbours in a stencil


class Window(NamedTuple):
    """One argument of the kernel, which starts `offset` bytes from array number `array`.

    It has these `axes` of the loop, each longer than the loop by its `halo`.
    """

    array: int
    layout: Layout
    offset: int
    axes: Shape
    halo: Shape


@dataclass(frozen=True)
class Loop:
    """A loop of `rank` axes, of which the last `reduced` are reduced.

    For each array, `places` has the number of its window, and the array's start in that window.
    """

    rank: int
    reduced: int
    windows: list[Window]
    places: list[tuple[int, Shape]]

    @property
    def outline(self) -> tuple[object, ...]:
        """All that the kernel's text and its check of the arguments depend on."""
        windows = [(w.array, w.layout.kind, w.axes, w.halo) for w in self.windows]
        return self.rank, self.reduced, *windows, *self.places


def is_large(layout: Layout, shape: Shape) -> bool:
    return math.prod(shape) >= layout.backend.target.tuned_from


def spanned(lengths: Shape, shape: Shape) -> Shape:
    """The axes of a loop along which an array is not broadcast. None of `shape` may be 1."""
    if lengths == shape:
        return tuple(range(len(shape)))
    return tuple([k for k, n in enumerate(lengths, len(shape) - len(lengths)) if n != 1])


def squeezed(array: Array) -> Array:
    """The array, or a view of it without its axes of length 1."""
    shape, strides = array.layout.shape, array.layout.strides
    if 1 not in shape:
        return array
    kept = [k for k, n in enumerate(shape) if n != 1]
    return array.restrided(tuple([shape[k] for k in kept]), tuple([strides[k] for k in kept]))


def as_they_are(rank: int, arrays: Sequence[Array], axes: Sequence[Shape]) -> Loop:
    """A loop whose windows are the arrays themselves, each of which has these axes of the loop."""
    windows = [
        Window(k, array.layout, 0, own, (0,) * len(own))
        for k, (array, own) in enumerate(zip(arrays, axes, strict=True))
    ]
    return Loop(rank, 0, windows, [(k, window.halo) for k, window in enumerate(windows)])


def _merged(shape: Shape, strides: list[Shape], axes: Sequence[int]) -> tuple[Shape, ...]:
    """The lengths and each array's strides along `axes`, merged to as few axes as can be, at least
    1.
    """
    lengths, *loop_strides = views.merged(
        *(tuple(row[k] for k in axes) for row in (shape, *strides))
    )
    return (lengths, *loop_strides) if lengths else ((1,), *[(0,)] * len(strides))


def _shift(distance: int, strides: Shape) -> Shape | None:
    """How many elements along each axis cover `distance` bytes. None if there is no near answer."""
    counts = [0] * len(strides)
    for axis in sorted(range(len(strides)), key=lambda k: -strides[k]):
        counts[axis] = round(distance / strides[axis])
        distance -= counts[axis] * strides[axis]
    return None if distance or max(map(abs, counts)) > _FARTHEST else tuple(counts)


def _hull(
    number: int, array: Array, shape: Shape, strides: Shape, start: Shape, halo: Shape
) -> Window | None:
    """A window that has the array at `start`.

    None if it would reach outside the array's block, or hold an element twice.
    """
    old, block = array.layout, array.block
    lengths = tuple(n + more for n, more in zip(shape, halo, strict=True))
    offset = -sum(k * stride for k, stride in zip(start, strides, strict=True))
    start_address = array.address + offset
    low, high = (start_address + end for end in extent(lengths, strides, old.dtype.itemsize))
    if low < block.address or high > block.address + block.size:
        return None
    if repeats_elements((old.dtype.itemsize, lengths, strides)):
        return None
    misalignment = (old.misalignment + offset) % 16
    layout = intern(old.backend, old.dtype, lengths, strides, misalignment, old.writable)
    return Window(number, layout, offset, tuple(range(len(shape))), halo)


def _stencils(
    shape: Shape, arrays: Sequence[Array], strides: list[Shape], written: int | None
) -> dict[int, tuple[Window, Shape]]:
    """One window for each set of neighbouring views, so that the compiler can reuse their loads."""
    families: dict[object, list[int]] = {}
    blocks = [array.block for array in arrays]
    target = None if written is None else blocks[written]
    for k, array in enumerate(arrays):
        if min(strides[k]) > 0 and (blocks[k] is not target or blocks.count(target) == 1):
            families.setdefault((blocks[k], array.dtype, strides[k]), []).append(k)
    found: dict[int, tuple[Window, Shape]] = {}
    for first, *others in families.values():
        shifts = {first: (0,) * len(shape)}
        for k in others:
            if shift := _shift(arrays[k].address - arrays[first].address, strides[k]):
                shifts[k] = shift
        lows = [min(column) for column in zip(*shifts.values(), strict=True)]
        starts = {k: tuple(a - b for a, b in zip(s, lows, strict=True)) for k, s in shifts.items()}
        halo = tuple(map(max, zip(*starts.values(), strict=True)))
        if any(halo):
            if window := _hull(first, arrays[first], shape, strides[first], starts[first], halo):
                found.update({k: (window, start) for k, start in starts.items()})
    if found:
        # The GPU schedule loads 16-byte packs only from an aligned array, and the interior of a
        # grid is not aligned. So widen its window back to an aligned start.
        halo = next(iter(found.values()))[0].halo
        for k, *others in families.values():
            layout = arrays[k].layout
            if not others and layout.misalignment and strides[k][-1] == layout.dtype.itemsize:
                lead = layout.misalignment // layout.dtype.itemsize
                start = (0,) * (len(shape) - 1) + (lead,)
                for wide in ((*start[:-1], max(lead, halo[-1])), start):
                    if window := _hull(k, arrays[k], shape, strides[k], start, wide):
                        found[k] = window, start
                        break
    return found


def arrange(
    shape: Shape, reduced: Shape, arrays: Sequence[Array], inputs: int, written: int | None
) -> Loop:
    """Chooses the loop over `shape`, and a window for each array.

    `reduced` lists the axes of a reduction that keeps some others, and is otherwise empty. The
    first `inputs` arrays are read, and `written` is the number of an assignment's target. Reduced
    axes stay in row-major order, so no choice made here changes a bit of any result.
    """
    strides = [views.broadcast(array.shape, array.strides, shape) for array in arrays]
    large = is_large(arrays[0].layout, shape)
    kept = [k for k in range(len(shape)) if k not in reduced]
    stencils = {}
    if large and not reduced and len({array.block for array in arrays}) < len(arrays):
        long = [k for k in kept if shape[k] > 1]
        lengths, *loop_strides = (tuple(row[k] for k in long) for row in (shape, *strides))
        stencils = _stencils(lengths, arrays, loop_strides, written) if long else {}
    if not stencils:
        lengths, *loop_strides = _merged(shape, strides, kept)
    count = len(lengths)
    if reduced:
        inner = _merged(shape, strides, reduced)
        lengths, *loop_strides = (
            a + b for a, b in zip((lengths, *loop_strides), inner, strict=True)
        )
    rank = len(lengths)
    # A reduction finds its lengths in what it reads, so some input must have each axis.
    covered = {axis for row in loop_strides[:inputs] for axis in range(rank) if row[axis]}
    windows: list[Window] = []
    places = []
    for k, array in enumerate(arrays):
        if k in stencils:
            window, start = stencils[k]
        else:
            old = array.layout
            axes = tuple(
                a for a in range(rank) if loop_strides[k][a] or not large or a not in covered
            )
            start = (0,) * len(axes)
            # Any stride will do for an axis of one element, and this one is the most common.
            own = tuple(loop_strides[k][a] if lengths[a] > 1 else old.dtype.itemsize for a in axes)
            sizes = tuple(lengths[a] for a in axes)
            layout = intern(old.backend, old.dtype, sizes, own, old.misalignment, old.writable)
            window = Window(k, layout, 0, axes, start)
        if window not in windows:
            windows.append(window)
        places.append((windows.index(window), start))
    return Loop(rank, rank - count, windows, places)
