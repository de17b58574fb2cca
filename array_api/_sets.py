"""Distinct elements, in sorted order. Each NaN is distinct, and -0 equals 0."""

from __future__ import annotations

from typing import NamedTuple

from ..runtime.core.array import Array
from . import _common, _dtypes, _elementwise, _statistics
from ._creation import ones_like
from ._manipulation import concat, reshape
from ._searching import nonzero, searchsorted
from ._sorting import argsort, sort
from ._statistics import cumulative_sum, diff
from .indexing import take, unsorted


class UniqueAllResult(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCountsResult(NamedTuple):
    values: Array
    counts: Array


class UniqueInverseResult(NamedTuple):
    values: Array
    inverse_indices: Array


class _Runs:
    """Sorts `x`, and finds the runs of equal elements. `traced` also keeps the sorting order."""

    def __init__(self, x: Array, what: str, *, traced: bool) -> None:
        self.shape = _common.array(x, what, _dtypes.ANY).shape
        flat = reshape(x, (x.size,))
        if x.dtype.kind == "c":
            by_imag = argsort(_elementwise.imag(flat))
            self.order = take(by_imag, argsort(take(_elementwise.real(flat), by_imag)))
        elif traced:
            self.order = argsort(flat)
        self.sorted = take(flat, self.order) if traced or x.dtype.kind == "c" else sort(flat)
        self.first = ones_like(flat, dtype=_dtypes.bool_)
        self.first[1:] = self.sorted[1:] != self.sorted[:-1]

    def starts(self) -> Array:
        return nonzero(self.first)[0]

    def counts(self, starts: Array) -> Array:
        end = _common.constant(starts.layout.backend, starts.dtype, (1,), self.first.size)
        return diff(starts, append=end)

    def inverse(self) -> Array:
        return unsorted(cumulative_sum(self.first) - 1, self.order).reshape(self.shape)


def unique_all(x: Array, /) -> UniqueAllResult:
    """The distinct elements, where each first occurs, which each element is, and their counts."""
    runs = _Runs(x, "unique_all", traced=True)
    starts = runs.starts()
    values, indices = take(runs.sorted, starts), take(runs.order, starts)
    return UniqueAllResult(values, indices, runs.inverse(), runs.counts(starts))


def unique_counts(x: Array, /) -> UniqueCountsResult:
    """The distinct elements, and how often each occurs."""
    runs = _Runs(x, "unique_counts", traced=False)
    starts = runs.starts()
    return UniqueCountsResult(take(runs.sorted, starts), runs.counts(starts))


def unique_inverse(x: Array, /) -> UniqueInverseResult:
    """The distinct elements, and which of them each element is."""
    runs = _Runs(x, "unique_inverse", traced=True)
    return UniqueInverseResult(take(runs.sorted, runs.starts()), runs.inverse())


def unique_values(x: Array, /) -> Array:
    """The distinct elements. Like the other `unique_` functions, it waits to learn how many."""
    runs = _Runs(x, "unique_values", traced=False)
    return take(runs.sorted, runs.starts())


def isin(x1: Array | int, x2: Array | int, /, *, invert: bool = False) -> Array:
    """Whether each element of `x1` equals some element of `x2`; or with `invert`, none."""
    backend, (values, others) = _common.operands((x1, x2), "isin")
    dtype = _dtypes.common(values, others, backend=backend)
    compare = _elementwise.not_equal if invert else _elementwise.equal
    if not isinstance(others, Array):
        return compare(values, others)
    if not isinstance(values, Array):
        return (_statistics.all if invert else _statistics.any)(compare(others, values))
    if not values.size or not others.size:
        return _common.constant(backend, _dtypes.bool_, values.shape, bool(invert))
    if dtype.kind == "c":  # complex numbers have no order, so number the distinct values first
        numbers = _Runs(concat([values, others], axis=None), "isin", traced=True).inverse()
        values, others = reshape(numbers[: values.size], values.shape), numbers[values.size :]
    line = sort(reshape(others, (-1,)))
    return compare(take(line, searchsorted(line[:-1], values)), values)
