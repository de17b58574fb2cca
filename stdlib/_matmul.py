"""Chooses the kernel of `matmul.gk` for a product.

The order of the additions follows from the shapes alone, so every device gives the same bits. Only
the tiles depend on the device.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ..codegen.target import Target
from ..dsl.ir.order import ENOUGH_TILES, FEW_ELEMENTS, LEAST_STRETCH, LEAST_TILED, SHORT_SUM
from ..runtime.arrays import transfer
from ..runtime.core import views
from ..runtime.core.array import Array
from ._call import DType, Shape, regrouped
from ._load import load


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


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` for stacks of matrices of one dtype, on one device, whose shapes fit."""
    batch = a.shape[:-2] if b.ndim == 2 else np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    (n, k), m = a.shape[-2:], b.shape[-1]
    result = transfer.allocate(a.layout.backend, a.dtype, (*batch, n, m))
    if not k:
        transfer.clear(result)
    elif result.size and b.size == k * m:  # one `b` for all, so `a` is one tall matrix
        rows = result.size // m
        b = regrouped(b, (1, 1, k, m)).mT
        _multiply(regrouped(a, (1, 1, rows, k)), b, regrouped(result, (1, 1, rows, m)))
    elif result.size:
        a = transfer.stretched(a, (*batch, n, k))
        b = transfer.stretched(b, (*batch, k, m)).mT
        # The kernels have two batch axes. An operand is copied only if its batch axes cannot be
        # merged into those two.
        runs = views.merged(batch, a.strides[:-2], b.strides[:-2])[0]
        two = math.prod(runs[:-1]), math.prod(runs[-1:])
        _multiply(*(regrouped(x, (*two, *x.shape[-2:])) for x in (a, b, result)))
    return result


def _multiply(a: Array, b: Array, c: Array) -> None:
    kernels = load("matmul")
    (p, q, n, m), k = c.shape, a.shape[-1]
    thin = min(n, m) == 1 or n * m <= FEW_ELEMENTS
    if thin and k > SHORT_SUM:
        kernels.dots(*((b, a, regrouped(c, (p, q, 1, n))) if m == 1 else (a, b, c)))
        return
    if thin or c.size * k < LEAST_TILED or (k <= SHORT_SUM and n * m <= FEW_ELEMENTS * 8):
        kernels.plain(a, b, c)
        return
    stretch = _stretch(c.shape, k)
    shape, wide = (p, q, -(-k // stretch), n, m), _wide(c.dtype)
    backend = c.layout.backend
    parts = regrouped(c if stretch >= k else transfer.allocate(backend, wide, shape), shape)
    if (target := backend.target).schedule == "cpu":
        tile = (COMPLEX_ON_CPU if wide.kind == "c" else ON_CPU)[wide.itemsize]
        kernels.blocked(a, b, parts, stretch, tuple(tile))
    else:
        along = tuple(abs(x.strides[-1]) <= abs(x.strides[-2]) for x in (a, b))
        kernels.tiled(a, b, parts, stretch, tuple(_tile(target, shape, wide.itemsize)), along)
    if stretch < k:
        kernels.join(parts, c)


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
