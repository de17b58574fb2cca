"""The shapes and strides of views."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from .layout import Shape, row_major


def plain_index(shape: Shape, strides: Shape, key: Any) -> tuple[Shape, Shape, int] | None:
    """A quick `index` for a valid key of integers, slices and None. None for any other key."""
    # Vectors and matrices are written out, because the loop below costs as much as half a launch.
    if type(key) is tuple:
        if len(key) == len(shape) == 2:
            (i, j), (n, m), (down, across) = key, shape, strides
            if type(i) is int and -n <= i < n:
                if type(j) is int and -m <= j < m:
                    return (), (), i % n * down + j % m * across
                if type(j) is slice and j.step is None:
                    left, right, _ = j.indices(m)
                    if left < right:
                        return (right - left,), (across,), i % n * down + left * across
            elif type(i) is slice and i.step is None:
                top, bottom, _ = i.indices(n)
                if type(j) is int and -m <= j < m and top < bottom:
                    return (bottom - top,), (down,), top * down + j % m * across
                if type(j) is slice and j.step is None:
                    left, right, _ = j.indices(m)
                    if top < bottom and left < right:
                        return (bottom - top, right - left), strides, top * down + left * across
    elif len(shape) == 1:
        (n,), (stride,) = shape, strides
        if type(key) is int and -n <= key < n:
            return (), (), key % n * stride
        if type(key) is slice and key.step is None:
            start, stop, _ = key.indices(n)
            return (
                ((stop - start,), strides, start * stride) if start < stop else ((0,), strides, 0)
            )
    lengths: Shape = ()
    kept: Shape = ()
    axis = offset = 0
    for item in key if type(key) is tuple else (key,):
        if item is None:
            lengths += (1,)
            kept += (0,)
            continue
        try:
            n, stride = shape[axis], strides[axis]
        except IndexError:
            return None
        if type(item) is slice:
            start, stop, step = item.indices(n)
            offset += start * stride
            if step == 1:
                n = stop - start if start < stop else 0
            elif (n := len(range(start, stop, step))) > 1:
                stride *= step
            lengths += (n,)
            kept += (stride,)
        elif type(item) is int and -n <= item < n:
            offset += item % n * stride
        elif isinstance(item, np.integer) and -n <= item < n:
            offset += operator.index(item) % n * stride
        else:
            return None
        axis += 1
    if axis < len(shape):
        lengths += shape[axis:]
        kept += strides[axis:]
    return lengths, kept, 0 if 0 in lengths else offset


def index(shape: Shape, strides: Shape, key: Any) -> tuple[Shape, Shape, int]:
    """NumPy's basic indexing: the view's shape, its strides, and its offset in bytes."""
    items = key if isinstance(key, tuple) else (key,)
    ellipses = used = 0
    for item in items:
        ellipses += item is ...
        used += item is not None and item is not ...
    if ellipses > 1:
        raise IndexError("an index can have only one ellipsis")
    if used > len(shape):
        raise IndexError(f"{used} indices are too many for an array of shape {shape}")
    lengths: list[int] = []
    kept: list[int] = []
    axis = offset = 0
    for item in items if ellipses else (*items, ...):
        if item is None:
            lengths.append(1)
            kept.append(0)
        elif item is ...:
            end = axis + len(shape) - used
            lengths += shape[axis:end]
            kept += strides[axis:end]
            axis = end
        elif isinstance(item, slice):
            start, stop, step = item.indices(shape[axis])
            lengths.append(len(range(start, stop, step)))
            kept.append(strides[axis] * (step if lengths[-1] > 1 else 1))
            offset += start * strides[axis]
            axis += 1
        else:
            if (
                isinstance(item, bool | np.bool_)
                or getattr(item, "shape", ()) != ()
                or not hasattr(item, "__index__")
            ):
                raise IndexError(
                    "an index must be an integer, a slice, None, ... or a field's name, "
                    f"not {type(item).__name__}"
                )
            k, n = operator.index(item), shape[axis]
            if not -n <= k < n:
                raise IndexError(f"index {k} is out of bounds for axis {axis} of shape {shape}")
            offset += k % n * strides[axis]
            axis += 1
    return tuple(lengths), tuple(kept), 0 if 0 in lengths else offset


@lru_cache(maxsize=1024)
def broadcast(shape: Shape, strides: Shape, to: Shape) -> Shape:
    """The strides that stretch an array to the shape `to`."""
    pairs = list(zip(shape, strides, strict=True))
    while len(pairs) > len(to) and pairs[0][0] == 1:
        del pairs[0]
    pairs = [(1, 0)] * (len(to) - len(pairs)) + pairs
    if len(pairs) > len(to) or any(n not in (1, m) for (n, _), m in zip(pairs, to, strict=True)):
        raise ValueError(f"an array of shape {shape} cannot be broadcast to {to}")
    return tuple(s if n == m else 0 for (n, s), m in zip(pairs, to, strict=True))


def common_shape(shapes: Sequence[Shape], what: str) -> Shape:
    """The shape that these broadcast to. Errors name `what`."""
    rank = max(map(len, shapes), default=0)
    result = []
    for column in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        lengths = set(column) - {1}
        if len(lengths) > 1:
            raise ValueError(
                f"{what}: the shapes {' and '.join(map(str, shapes))} do not broadcast"
            )
        result.append(lengths.pop() if lengths else 1)
    return tuple(result)


@lru_cache(maxsize=1024)
def merged(shape: Shape, *strides: Shape) -> tuple[Shape, ...]:
    """Merges adjacent axes that are contiguous in every array, and drops axes of length 1.

    Returns the new shape, and then each array's strides. The elements keep their order.
    """
    axes: list[tuple[int, ...]] = []
    for n, *inner in zip(shape, *strides, strict=True):
        if axes and all(outer == n * s for outer, s in zip(axes[-1][1:], inner, strict=True)):
            axes[-1] = (axes[-1][0] * n, *inner)
        elif n != 1:
            axes.append((n, *inner))
    return tuple(tuple(axis[k] for axis in axes) for k in range(len(strides) + 1))


@lru_cache(maxsize=1024)
def resolve(shape: Shape, to: Shape) -> Shape:
    """`to`, with any -1 worked out so that it holds as many elements as `shape`."""
    size, known = math.prod(shape), math.prod(n for n in to if n != -1)
    result = tuple(size // known if n == -1 and known else n for n in to)
    if to.count(-1) > 1 or min(result, default=0) < 0 or math.prod(result) != size:
        raise ValueError(f"an array of shape {shape} cannot be reshaped to {to}")
    return result


@lru_cache(maxsize=1024)
def reshaped(shape: Shape, strides: Shape, to: Shape, itemsize: int) -> Shape | None:
    """The strides of the same elements in another shape, or None if no strides will do."""
    if 0 in shape:
        return row_major(to, itemsize)
    runs = list(zip(*merged(shape, strides), strict=True))
    left, stride, result = 1, itemsize, []
    for n in reversed(to):
        if left == 1 and n != 1:
            left, stride = runs.pop()
        if left % n:
            return None
        result.append(stride)
        left, stride = left // n, stride * n
    return tuple(reversed(result))
