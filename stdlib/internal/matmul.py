"""Chooses the kernel of `matmul.gk` for a product.

The order of the additions follows from the shapes alone, so every device gives the same bits. Only
the tiles depend on the device.
"""

from __future__ import annotations

import math
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from ...codegen.target import Target
from ...dsl.ir.order import ENOUGH_TILES, FEW_ELEMENTS, LEAST_STRETCH, LEAST_TILED, SHORT_SUM
from ...runtime.arrays import transfer
from ...runtime.core import views
from ...runtime.core.array import Array
from ...runtime.core.layout import Layout, dense, intern
from .._call import DType, Shape, regrouped
from .._load import load


class Tile(NamedTuple):
    """A group computes `rows` by `columns` of the result, `depth` terms at a time.

    Each of its threads computes `tall` by `wide` of those elements.
    """

    rows: int
    columns: int
    depth: int
    tall: int
    wide: int


# The key is the size in bytes of the type that products are added in.
# `benchmarks/matmul.py --sweep` times other tiles.
LARGE = {4: Tile(128, 128, 8, 8, 8), 8: Tile(128, 64, 8, 8, 8), 16: Tile(64, 64, 8, 4, 4)}
MEDIUM = {4: Tile(64, 64, 16, 8, 4), 8: Tile(64, 64, 8, 4, 4), 16: Tile(32, 32, 8, 4, 4)}
NARROW = {4: Tile(128, 16, 16, 4, 4), 8: Tile(64, 16, 8, 4, 4), 16: Tile(64, 16, 8, 4, 4)}
ON_CPU = {4: Tile(96, 128, 128, 6, 16), 8: Tile(60, 64, 128, 6, 8)}
COMPLEX_ON_CPU = {8: Tile(64, 64, 128, 4, 8), 16: Tile(64, 64, 64, 2, 8)}


# A kernel's name, the layouts in which it takes the two operands and the result, and its other
# arguments. If the result's layout has several parts, `join` has to add them up.
Call = tuple[str, Layout, Layout, Layout, tuple[object, ...]]


@cache
def _kernels() -> Any:
    return load("matmul")


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` for vectors, matrices or two stacks of them.

    They have one dtype, lie on one device, and have shapes that fit.
    """
    if a.node is not None or b.node is not None:
        a, b = a.stored(), b.stored()
    left, right = a.layout, b.layout
    if len(left.shape) == 1 or len(right.shape) == 1:
        return _with_vector(a, b)
    if len(left.shape) == len(right.shape) == 2 and left.nbytes and right.nbytes:
        result = transfer.allocate(left.backend, left.dtype, (left.shape[0], right.shape[1]))
        _multiply(_call_for_matrices(left, right, result.layout), a, b, result)
        return result
    return _of_stacks(a, b)


def _with_vector(a: Array, b: Array) -> Array:
    kernels, left, right = _kernels(), a.layout, b.layout
    shape = left.shape[:-1] + right.shape[1:]
    result = transfer.allocate(left.backend, left.dtype, shape)
    if not shape:
        kernels.vector_vector(a, b, result, SHORT_SUM)
        result.is_scalar = True
    elif len(right.shape) == 1:
        kernels.matrix_vector(a, b, result, SHORT_SUM)
    else:
        kernels.vector_matrix(a, b, result, SHORT_SUM)
    return result


def _of_stacks(a: Array, b: Array) -> Array:
    batch = a.shape[:-2] if b.ndim == 2 else np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    (n, k), m = a.shape[-2:], b.shape[-1]
    result = transfer.allocate(a.layout.backend, a.dtype, (*batch, n, m))
    if not k:
        transfer.clear(result)
    elif result.size and b.size == k * m:  # one `b` for all, so `a` is one tall matrix
        rows = result.size // m
        a, b = regrouped(a, (1, 1, rows, k)), regrouped(b, (1, 1, k, m)).mT
        c = regrouped(result, (1, 1, rows, m))
        _multiply(_call(a.layout, b.layout, c.layout), a, b, c)
    elif result.size:
        a = transfer.stretched(a, (*batch, n, k))
        b = transfer.stretched(b, (*batch, k, m)).mT
        # The kernels have two batch axes. An operand is copied only if its batch axes cannot be
        # merged into those two.
        runs = views.merged(batch, a.strides[:-2], b.strides[:-2])[0]
        two = math.prod(runs[:-1]), math.prod(runs[-1:])
        a, b, c = (regrouped(x, (*two, *x.shape[-2:])) for x in (a, b, result))
        _multiply(_call(a.layout, b.layout, c.layout), a, b, c)
    return result


def _multiply(call: Call, a: Array, b: Array, c: Array) -> None:
    kernels, (name, left, right, out, more) = _kernels(), call
    is_split = len(out.shape) == 5 and out.shape[2] > 1
    parts = transfer.allocate(out.backend, out.dtype, out.shape) if is_split else c
    a, b = (
        Array.over(left, a.block, a.address, a.lease),
        Array.over(right, b.block, b.address, b.lease),
    )
    parts = Array.over(out, parts.block, parts.address, parts.lease)
    if name == "dots" and right.shape[2] == 1:
        a, b = b, a
    getattr(kernels, name)(a, b, parts, *more)
    if is_split:
        kernels.join(parts, regrouped(c, out.shape[:2] + out.shape[3:]))


def _viewed(old: Layout, shape: Shape, strides: Shape) -> Layout:
    """As in `regrouped`, an axis of length one gets stride 0."""
    steps = tuple([step if n > 1 else 0 for n, step in zip(shape, strides, strict=True)])
    return intern(old.backend, old.dtype, shape, steps, old.misalignment, old.writable)


@lru_cache(maxsize=1024)
def _call_for_matrices(a: Layout, b: Layout, c: Layout) -> Call:
    return _call(
        _viewed(a, (1, 1, *a.shape), (0, 0, *a.strides)),
        _viewed(b, (1, 1, *b.shape[::-1]), (0, 0, *b.strides[::-1])),
        _viewed(c, (1, 1, *c.shape), (0, 0, *c.strides)),
    )


@lru_cache(maxsize=1024)
def _call(a: Layout, b: Layout, c: Layout) -> Call:
    """The call for `c = a @ b.mT`, over two batch axes. `c` is row-major."""
    (p, q, n, m), k = c.shape, a.shape[-1]
    thin = min(n, m) == 1 or n * m <= FEW_ELEMENTS
    if thin and k > SHORT_SUM:
        row = _viewed(c, (p, q, 1, n), (*c.strides[:2], 0, c.strides[2]))
        return "dots", a, b, row if m == 1 else c, ()
    small = math.prod(c.shape) * k < LEAST_TILED
    if thin or small or (k <= SHORT_SUM and n * m <= FEW_ELEMENTS * 8):
        return "plain", a, b, c, ()
    stretch = _stretch(c.shape, k)
    shape, wide = (p, q, -(-k // stretch), n, m), _wide(c.dtype)
    parts = dense(c.backend, c.dtype if stretch >= k else wide, shape)
    parts = _viewed(parts, shape, parts.strides)
    if (target := c.backend.target).schedule == "cpu":
        tile = (COMPLEX_ON_CPU if wide.kind == "c" else ON_CPU)[wide.itemsize]
        return "blocked", a, b, parts, (stretch, tuple(tile))
    along = tuple(abs(x.strides[-1]) <= abs(x.strides[-2]) for x in (a, b))
    return "tiled", a, b, parts, (stretch, tuple(_tile(target, shape, wide.itemsize)), along)


def _wide(dtype: DType) -> DType:
    """As `_wide` in `matmul.gk`."""
    return dtype if dtype.itemsize >= 4 else np.dtype("f4" if dtype.kind == "f" else "i4")


def _tiles(shape: Shape, rows: int, columns: int) -> int:
    return math.prod(shape[:-2]) * -(-shape[-2] // rows) * -(-shape[-1] // columns)


def _stretch(shape: Shape, k: int) -> int:
    """How many of the `k` terms one group adds.

    A small result has too few tiles to fill the device, so its terms are split between groups.
    """
    parts = max(1, min(ENOUGH_TILES // _tiles(shape, 64, 64), k // LEAST_STRETCH))
    return -(-k // (16 * parts)) * 16


def _tile(target: Target, shape: Shape, size: int) -> Tile:
    n, m = shape[-2:]
    large, narrow = LARGE[size], NARROW[size]
    if size == 4 and target.dialect == "opencl" and target.tuning == "nvidia":
        large = large._replace(depth=16)  # NVIDIA's OpenCL is slow with a depth of 8
    if m <= narrow.columns:
        return narrow
    if n <= narrow.columns:
        return narrow._replace(rows=narrow.columns, columns=narrow.rows)
    shared = 2 * large.depth * (large.rows + large.columns + 8) * size
    if shared > target.shared_limit * 7 // 8:
        return MEDIUM[size]
    count = _tiles(shape, large.rows, large.columns)
    filled = math.prod(shape) / (count * large.rows * large.columns)
    return large if count >= 1.5 * target.units and filled > 0.7 else MEDIUM[size]
