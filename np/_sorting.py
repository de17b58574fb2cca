"""Sorting, searching and sets. Every sort is stable, which suits each `kind` that NumPy has."""

from __future__ import annotations

from typing import Any

from .. import array_api as xp
from ..array_api import extras
from ..runtime.core.array import Array
from ._arguments import (
    NUMBERS,
    array,
    arrays,
    axis_of,
    flat,
    flat_unless,
    lengths,
    one_of,
    operands,
)

# fmt: off
__all__ = [
    "argpartition", "argsort", "intersect1d", "isin", "lexsort", "partition", "searchsorted",
    "setdiff1d", "setxor1d", "sort", "union1d", "unique", "unique_all", "unique_counts",
    "unique_inverse", "unique_values",
]
# fmt: on

_KINDS = (None, "quicksort", "mergesort", "heapsort", "stable")


def sort(a: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Array:
    """The elements in order along an axis. NaN comes last."""
    one_of(kind, _KINDS, "kind")
    x, k = flat_unless(array(a), axis)
    return (
        xp.take_along_axis(x, argsort(x, k), axis=k) if x.dtype.kind == "c" else xp.sort(x, axis=k)
    )


def argsort(a: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Array:
    """The indices along an axis that put it in order."""
    one_of(kind, _KINDS, "kind")
    x = array(a)
    x, k = flat_unless(x, axis if x.ndim else None)
    if x.dtype.kind == "c":  # by the real and then the imaginary part, and anything with NaN last
        return lexsort((x.imag, x.real, xp.isnan(x.real) * 2 + xp.isnan(x.imag)), k)
    return xp.argsort(x, axis=k)


def lexsort(keys: Any, axis: int = -1) -> Array:
    """The indices that sort by the last key, with ties broken by the keys before it."""
    found = arrays(*keys)
    if len({x.shape for x in found}) != 1:
        raise ValueError("lexsort needs one or more keys of one shape")
    order = argsort(found[0], axis)
    for key in found[1:]:
        inner = argsort(xp.take_along_axis(key, order, axis=axis), axis)
        order = xp.take_along_axis(order, inner, axis=axis)
    return order


def _check_places(a: Any, kth: Any, axis: int | None) -> Array:
    x = array(a)
    n = x.size if axis is None else x.shape[axis_of(axis, x.ndim)]
    if x.size and not all(-n <= k < n for k in lengths(kth)):
        raise ValueError(f"kth is {kth}, which is out of bounds for a length of {n}")
    return x


def partition(a: Any, kth: Any, axis: int | None = -1) -> Array:
    """The elements with those at `kth` in their sorted places. It sorts all the others too."""
    return sort(_check_places(a, kth, axis), axis)


def argpartition(a: Any, kth: Any, axis: int | None = -1) -> Array:
    """The indices that give `partition`."""
    return argsort(_check_places(a, kth, axis), axis)


def searchsorted(a: Any, v: Any, side: Any = "left", sorter: Any = None) -> Array:
    """Where each element of `v` would go in the sorted vector `a`."""
    # NumPy makes an array of a Python float, so here it does not adapt to the dtype of `a`.
    line, values = operands(a, v) if type(v) is int else arrays(a, v)
    return xp.searchsorted(
        line, values, side=side, sorter=sorter if sorter is None else array(sorter, line)
    )


def _distinct_rows(x: Array, axis: int) -> Array:
    """A number for each slice along an axis. They sort as the slices do, and equal ones tie."""
    rows = extras.as_rows(xp.moveaxis(x, axis, 0), 1)
    numbers = xp.zeros(len(rows), dtype=xp.int64, device=x.device)
    if rows.size:
        order = lexsort(rows.T[::-1])
        ordered = rows[order]
        changes = xp.any(ordered[1:] != ordered[:-1], axis=1)
        numbers[order] = xp.cumulative_sum(changes, include_initial=True)
    return numbers


def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    """The distinct elements or slices, always sorted. It waits to learn how many."""
    x = array(ar)
    k = None if axis is None else axis_of(axis, x.ndim)
    first: Any = None
    inverse: Any = None
    counts: Any = None
    if k is not None and x.ndim > 1:
        _, first, inverse, counts = xp.unique_all(_distinct_rows(x, k))
        values = xp.take(x, first, axis=k)
    else:
        if equal_nan and x.dtype.kind == "c":  # so that all that have a NaN sort last
            x = xp.where(xp.isnan(x), complex(xp.nan, 0), x)
        if return_index or return_inverse:
            values, first, inverse, counts = xp.unique_all(x)
        elif return_counts:
            values, counts = xp.unique_counts(x)
        else:
            values = xp.unique_values(x)
        nans = int(xp.count_nonzero(xp.isnan(values))) if equal_nan and x.dtype.kind in "fc" else 0
        if nans > 1:  # the standard counts each NaN as distinct
            n = values.size - nans + 1
            values = values[:n]
            if first is not None:
                first, inverse = first[:n], xp.minimum(inverse, n - 1)
            if counts is not None:
                counts = counts[:n]
                counts[-1] = nans
    wanted = (True, return_index, return_inverse, return_counts)
    results = tuple(x for x, on in zip((values, first, inverse, counts), wanted, strict=True) if on)
    return results if len(results) > 1 else values


def unique_all(x: Any) -> Any:
    """The distinct elements, where each first occurs, which each element is, and their counts."""
    return xp.unique_all(array(x))


def unique_counts(x: Any) -> Any:
    """The distinct elements, and how often each occurs."""
    return xp.unique_counts(array(x))


def unique_inverse(x: Any) -> Any:
    """The distinct elements, and which of them each element is."""
    return xp.unique_inverse(array(x))


def unique_values(x: Any) -> Array:
    """The distinct elements. Here each NaN is distinct."""
    return xp.unique_values(array(x))


def isin(
    element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False
) -> Array:
    """Whether each element equals one of `test_elements`; or with `invert`, none."""
    if isinstance(test_elements, NUMBERS):
        test_elements = [test_elements]
    return xp.isin(*arrays(element, test_elements), invert=invert)


def union1d(ar1: Any, ar2: Any) -> Array:
    """The sorted, distinct elements that are in either."""
    values: Array = unique(xp.concat(arrays(ar1, ar2), axis=None))
    return values


def intersect1d(
    ar1: Any, ar2: Any, assume_unique: bool = False, return_indices: bool = False
) -> Any:
    """The sorted, distinct elements that are in both, and if asked where each first occurs."""
    x, y = arrays(ar1, ar2)
    (left, here), (right, there) = (unique(z, True) for z in (x, y))
    kept = xp.isin(left, right)
    common = xp.astype(left[kept], xp.result_type(x, y), copy=False)
    return (common, here[kept], there[xp.isin(right, left)]) if return_indices else common


def setdiff1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Array:
    """The distinct elements of `ar1` that are not in `ar2`: sorted, unless `assume_unique`."""
    x, y = arrays(ar1, ar2)
    x = flat(x) if assume_unique else unique(x)
    return x[xp.isin(x, y, invert=True)]


def setxor1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Array:
    """The sorted, distinct elements that are in exactly one."""
    x, y = arrays(ar1, ar2)
    return sort(xp.concat([setdiff1d(x, y), setdiff1d(y, x)]))
