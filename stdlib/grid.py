"""Reading fields that are placed in space by a `gk.Domain`."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ..runtime.arrays import exchange
from ..runtime.regions import Domain, point_in
from ._load import load

__all__ = ["sample"]


def sample(
    field: Any,
    d: Domain,
    lo: Sequence[float] | float,
    hi: Sequence[float] | float,
    shape: Sequence[int] | int,
    method: Literal["nearest", "linear"] = "nearest",
) -> Any:
    """Reads `field` on a lattice whose sample `i` lies at `lo + (hi - lo) * (i + 0.5) / shape`.

    A sample is the value of the cell that holds it, or with `method="linear"` is interpolated
    between cell centres. Outside the domain it is NaN.
    """
    if not isinstance(d, Domain):
        raise TypeError(f"d must be a gk.Domain, but it is {type(d).__name__}")
    if method not in ("nearest", "linear"):
        raise ValueError(f"method is {method!r}, but it must be 'nearest' or 'linear'")
    array = exchange.adopt(field)
    if array is None or array.dtype.kind not in "biufc":
        given = type(field).__name__ if array is None else f"an array of {array.dtype}"
        raise TypeError(f"field must be an array of numbers, but it is {given}")
    if array.shape != d.shape:
        raise ValueError(f"field has shape {array.shape}, but the domain has shape {d.shape}")
    lows, highs = point_in(d, lo, "lo"), point_in(d, hi, "hi")
    if not np.isfinite(lows + highs).all():
        raise ValueError(f"lo and hi must be finite, but they are {lows} and {highs}")
    try:
        counts = tuple(map(operator.index, np.ravel(shape)))
    except TypeError:
        raise TypeError(f"shape must hold integers, but it is {shape!r}") from None
    if len(counts) != len(d.shape) or min(counts) < 0:
        raise ValueError(f"shape is {counts}, but it must be {len(d.shape)} lengths of 0 or more")

    module, result = load("grid"), np.result_type(array.dtype, np.float32)
    tables = []
    for axis, (low, high, count) in enumerate(zip(lows, highs, counts, strict=True)):
        table = np.zeros(count, module.Tap[np.finfo(result).dtype].dtype)
        _place(table, d, axis, low + (high - low) * (np.arange(count) + 0.5) / count, method)
        tables.append(table)
    return getattr(module, f"sample{len(counts)}")(array, *tables, result)


def _place(table: NDArray[Any], d: Domain, axis: int, x: NDArray[Any], method: str) -> None:
    """Fills in the cell and the weight of each sample along an axis.

    This runs on the host: agreeing with `d.point` takes f64, which a device may lack.
    """
    origin, size, n = d.origin[axis], d.size[axis], d.shape[axis]
    inside = (origin <= x) & (x < origin + size)
    x = np.where(inside, x, origin)
    place = (x - origin) / size * n
    if method == "linear":
        table["weight"], cell = np.modf(np.clip(place - 0.5, 0, n - 1))
    else:
        # Rounding can put a sample that lies on an edge one cell off.
        cell = np.floor(place)
        cell += origin + size * (cell + 1) / n <= x
        cell -= origin + size * cell / n > x
    table["cell"] = np.where(inside, np.minimum(cell, n - 1), -1)
