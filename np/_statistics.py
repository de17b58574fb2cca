"""Averages, quantiles, covariances and histograms."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy

from .. import array_api as xp
from ..array_api import extras
from ..runtime.core.array import Array
from ..stdlib.histogram import histogram as _equal_bins
from ._arguments import (
    NUMBERS,
    array,
    arrays,
    axes_of,
    cast,
    deliver,
    doubles,
    flat,
    floats,
    integers,
    one_of,
    require_cast,
    value,
)
from ._creation import linspace
from ._shapes import atleast_2d

# fmt: off
__all__ = [
    "average", "bincount", "corrcoef", "cov", "digitize", "histogram", "histogram2d",
    "histogram_bin_edges", "histogramdd", "median", "nanmedian", "nanpercentile", "nanquantile",
    "percentile", "quantile",
]
# fmt: on


def average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    """The mean, or the weighted mean. With weights it waits, since they must not sum to zero."""
    x = array(a)
    axes = axes_of(axis, x.ndim)
    if weights is None:
        mean = xp.mean(x, axis=axes, keepdims=keepdims)
        count = math.prod(x.shape[k] for k in axes)
        return (mean, value(xp.full_like(mean, count))) if returned else mean
    w = array(weights, x)
    if w.shape != x.shape:
        if axis is None:
            raise TypeError("average needs an axis, since the weights have another shape")
        if w.shape != tuple(x.shape[k] for k in axes):
            raise ValueError(f"weights of shape {w.shape} do not fit axis {axis} of {x.shape}")
        w = xp.moveaxis(w[(..., *[None] * (x.ndim - w.ndim))], tuple(range(w.ndim)), axes)
    w = cast(w, xp.result_type(floats(x), w))
    total = xp.sum(w, axis=axes, keepdims=keepdims)
    if xp.any(total == 0):
        raise ZeroDivisionError("the weights of average sum to zero")
    mean = xp.sum(x * w, axis=axes, keepdims=keepdims) / total
    return (mean, value(xp.full(mean.shape, total))) if returned else mean


class _Sorted:
    """The sorted elements over some axes, as the last axis of `lines`.

    `count` is how many of each line are in play, and broadcasts against it.
    """

    def __init__(self, x: Array, axis: Any, keepdims: bool, *, skip_nan: bool) -> None:
        axes = axes_of(axis, x.ndim)
        self.shape = tuple(
            1 if k in axes else n for k, n in enumerate(x.shape) if keepdims or k not in axes
        )
        lines = extras.as_rows(
            xp.moveaxis(x, axes, tuple(range(-len(axes), 0))), x.ndim - len(axes)
        )
        if not lines.shape[1]:
            lines = xp.full((len(lines), 1), math.nan, dtype=floats(x).dtype, device=x.device)
        self.lines = xp.sort(lines)
        self.count: Any = self.lines.shape[1]
        if skip_nan and x.dtype.kind == "f":
            self.count = xp.count_nonzero(~xp.isnan(self.lines), axis=1, keepdims=True)
        self._spoils = not skip_nan and x.dtype.kind == "f"

    def at(self, places: Array) -> Array:
        """For each line, the elements at some places, which are clipped to those in play."""
        inside = xp.maximum(xp.minimum(cast(places, xp.int64), self.count - 1), 0)
        return xp.take_along_axis(self.lines, atleast_2d(inside), axis=1)

    def finish(self, found: Array, leading: tuple[int, ...]) -> Array:
        if self._spoils:  # NaN sorts last
            found = xp.where(xp.isnan(self.lines[:, -1:]), math.nan, found)
        return value(xp.reshape(found.T, leading + self.shape))


def _median(a: Any, axis: Any, out: Any, keepdims: bool, *, skip_nan: bool) -> Array:
    x = array(a)
    data = _Sorted(x, axis, keepdims, skip_nan=skip_nan)
    middle = floats(data.at((xp.arange(-1, 1, device=x.device) + data.count) // 2))
    mean = xp.where(array(data.count % 2, x), middle[:, :1], xp.mean(middle, axis=1, keepdims=True))
    return deliver(data.finish(mean, ()), out, "unsafe")


def median(
    a: Any, axis: Any = None, out: Any = None, overwrite_input: bool = False, keepdims: bool = False
) -> Array:
    """The middle element, or the mean of the middle two. It never needs to overwrite its input."""
    return _median(a, axis, out, keepdims, skip_nan=False)


def nanmedian(
    a: Any, axis: Any = None, out: Any = None, overwrite_input: bool = False, keepdims: bool = False
) -> Array:
    """`median`, skipping NaN."""
    return _median(a, axis, out, keepdims, skip_nan=True)


# Hyndman and Fan's two parameters, for the methods that interpolate between neighbours.
_PLOTTING = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (0.5, 0.5),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
_ROUNDING = {"lower": xp.floor, "higher": xp.ceil, "nearest": xp.round}
_METHODS = ("linear", "midpoint", "inverted_cdf", "averaged_inverted_cdf", *_ROUNDING, *_PLOTTING)


def _fractions(q: Any, beside: Array, scale: int) -> Array:
    """`q / scale`, which must lie from 0 to 1. Host values are checked without a wait."""
    given = q if type(q) is Array else numpy.asarray(q)
    if not ((given >= 0) & (given <= scale)).all():
        raise ValueError(f"q must lie from 0 to {scale}")
    fractions = given / scale
    # Python's floats become the device's default float, where NumPy's would stay float64.
    is_double = type(given) is not Array and fractions.dtype == xp.float64
    return array(fractions.tolist() if is_double else fractions, beside)


def _is_whole(q: Any) -> bool:
    return (q if type(q) is Array else numpy.asarray(q)).dtype.kind in "iu"


def _quantile(
    a: Any, q: Any, scale: int, axis: Any, out: Any, method: str, keepdims: bool, skip_nan: bool
) -> Array:
    one_of(method, _METHODS, "method")
    x = array(a)
    fractions = _fractions(q, x, scale)
    data = _Sorted(x, axis, keepdims, skip_nan=skip_nan)
    p, n = flat(fractions), data.count
    if method == "linear" and scale == 1 and _is_whole(q):
        method = "lower"  # at 0 and 1 nothing is interpolated, and NumPy keeps the dtype
    if method in _ROUNDING:
        found = data.at(_ROUNDING[method]((n - 1) * p))
    elif method == "inverted_cdf":
        found = data.at(xp.ceil(n * p - 1))
    else:
        if method in _PLOTTING:
            alpha, beta = _PLOTTING[method]
            place = n * p + (alpha + p * (1 - alpha - beta)) - 1
        else:
            place = n * p - 1 if method == "averaged_inverted_cdf" else (n - 1) * p
        below = xp.floor(place)
        share = place - below
        if method == "midpoint":
            share = xp.ceil(share) / 2
        elif method == "averaged_inverted_cdf":
            share = xp.ceil(share) / 2 + 0.5
        low, high = data.at(below), data.at(below + 1)
        if type(q) in (int, float):  # a Python number adapts to the array's dtype
            share = cast(share, floats(low).dtype)
        if low.dtype.kind == "i":  # so that the gap cannot overflow
            low, high = (cast(z, xp.result_type(z, share)) for z in (low, high))
        gap = high - low
        found = xp.where(share < 0.5, low + gap * share, high - gap * (1 - share))
    return deliver(data.finish(found, fractions.shape), out)


def quantile(
    a: Any,
    q: Any,
    axis: Any = None,
    out: Any = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
) -> Array:
    """The values below which the fractions `q` of the elements lie. The axes of `q` come first."""
    return _quantile(a, q, 1, axis, out, method, keepdims, False)


def percentile(
    a: Any,
    q: Any,
    axis: Any = None,
    out: Any = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
) -> Array:
    """`quantile`, with `q` from 0 to 100."""
    return _quantile(a, q, 100, axis, out, method, keepdims, False)


def nanquantile(
    a: Any,
    q: Any,
    axis: Any = None,
    out: Any = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
) -> Array:
    """`quantile`, skipping NaN."""
    return _quantile(a, q, 1, axis, out, method, keepdims, True)


def nanpercentile(
    a: Any,
    q: Any,
    axis: Any = None,
    out: Any = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
) -> Array:
    """`percentile`, skipping NaN."""
    return _quantile(a, q, 100, axis, out, method, keepdims, True)


def _observation_weights(given: Any, x: Array, what: str) -> Array:
    w = doubles(array(given, x))
    if w.shape != x.shape[1:]:
        raise ValueError(f"{what} has shape {w.shape}, but there are {x.shape[1]} observations")
    if xp.any(w < 0) or (what == "fweights" and xp.any(w != xp.round(w))):
        raise ValueError(
            f"{what} must be {'whole numbers and ' * (what == 'fweights')}not negative"
        )
    return w


def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Array:
    """The covariance matrix. Each row is a variable, or with `rowvar=False` each column."""
    given = arrays(m) if y is None else arrays(m, y)
    if any(x.ndim > 2 for x in given):
        raise ValueError("cov takes arrays of at most two axes")
    parts = [atleast_2d(x) if rowvar or x.ndim < 2 else x.T for x in given]
    if y is not None and not rowvar and given[1].shape[:1] == (1,):
        parts[1] = atleast_2d(given[1])  # as in NumPy, a single row stays a variable
    x = parts[0] if y is None else xp.concat(parts)
    x = doubles(x) if dtype is None else cast(x, dtype)
    ddof = int(not bias) if ddof is None else ddof
    freedom: Any
    if fweights is None and aweights is None:
        x = x - xp.mean(x, axis=1, keepdims=True)
        weighted, freedom = x, max(x.shape[1] - ddof, 0)
    else:
        counts, sure = (
            1.0 if w is None else _observation_weights(w, x, what)
            for w, what in ((fweights, "fweights"), (aweights, "aweights"))
        )
        w: Any = counts * sure
        mean, total = average(x, 1, w, True, keepdims=True)
        x, total = cast(x - mean, x.dtype), total[0, 0].real
        weighted, freedom = x * w, xp.maximum(total - ddof * xp.sum(w * sure) / total, 0)
    result: Array = xp.matmul(x, weighted.conj().T) / freedom
    return result[0, 0, ...] if len(result) == 1 else result


def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Array:
    """Pearson's correlation coefficients, for the variables that `cov` would take."""
    c = cov(x, y, rowvar, dtype=dtype)
    if not c.ndim:
        return c / c
    spread = xp.sqrt(extras.diagonal(c, 0).real)
    c = c / spread[:, None] / spread
    for part in (c.real, c.imag) if c.dtype.kind == "c" else (c,):
        part[...] = xp.clip(part, -1, 1)
    return c


def _totals(bins: Array, count: int, weights: Array | None) -> Array:
    """For each of `count` bins, how many of `bins` name it, or the sum of their weights."""
    if weights is None:  # 32-bit atomics are much quicker
        weights = xp.ones((), dtype=xp.int32 if bins.size < 2**31 else xp.int64, device=bins.device)
        return cast(_totals(bins, count, weights), xp.int64)
    working = xp.float32 if weights.dtype == xp.float16 else weights.dtype
    totals = xp.zeros((count, 1), dtype=working, device=bins.device)
    extras.combine_at("add", totals, bins, weights[..., None])
    return cast(totals[:, 0], weights.dtype)


def bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> Array:
    """How often each integer from 0 up occurs, or the sum of its weights. It waits."""
    bins = integers(x, weights if type(weights) is Array else None, "the elements of bincount")
    if bins.ndim != 1 or operator.index(minlength) < 0:
        raise ValueError("bincount needs a vector, and a minlength that is not negative")
    if weights is not None:
        weights = array(weights, bins)
        require_cast(weights.dtype, xp.float64, "same_kind", "bincount")
        if weights.shape != bins.shape:
            raise ValueError(f"the weights have shape {weights.shape}, not {bins.shape}")
        weights = doubles(weights)
    least, greatest = _ends(bins) if bins.size else (0, -1)
    if least < 0:
        raise ValueError(f"bincount cannot count the negative number {least}")
    return _totals(bins, max(int(greatest) + 1, minlength), weights)


def digitize(x: Any, bins: Any, right: bool = False) -> Array:
    """The bin that each element is in. The edges may rise or fall, and it waits to see which."""
    values, edges = arrays(x, bins)
    side: Any = "left" if right else "right"
    if edges.ndim == 1 and not xp.any(edges[1:] < edges[:-1]):
        return xp.searchsorted(edges, values, side=side)
    if edges.ndim != 1 or xp.any(edges[1:] > edges[:-1]):
        raise ValueError("the bins of digitize must be a vector that rises or falls")
    return len(edges) - xp.searchsorted(edges[::-1], values, side=side)


def _ends(x: Array) -> tuple[Any, Any]:
    """Waits for the least and the greatest element, as NumPy scalars."""
    least, greatest = xp.stack([xp.min(x), xp.max(x)]).tolist()
    return x.dtype.type(least), x.dtype.type(greatest)


def _width(rule: str, x: Array) -> float:
    """The width of a bin by one of the usual rules."""
    one_of(rule, ("auto", "fd", "rice", "scott", "sqrt", "sturges"), "bins")
    least, greatest = map(float, _ends(x))
    n, extent = x.size, greatest - least
    if rule == "scott":
        return float((24 * math.sqrt(math.pi) / n) ** (1 / 3) * float(xp.std(x)))
    if rule == "fd":
        low, high = quantile(x, [0.25, 0.75]).tolist()
        return float(2 * (high - low) * n ** (-1 / 3))
    if rule == "auto":
        return min(max(_width("fd", x), _width("sqrt", x) / 2), _width("sturges", x))
    counts = {"sqrt": math.sqrt(n), "sturges": math.log2(n) + 1, "rice": 2 * n ** (1 / 3)}
    return float(extent / counts[rule])


def _is_count(bins: Any) -> bool:
    return isinstance(bins, NUMBERS) or getattr(bins, "shape", None) == ()


def _equal_edges(x: Array, bins: Any, span: Any) -> tuple[Any, Any, int]:
    """The two ends and the number of bins. It waits unless `span` and a number are given."""
    if span is None:
        low, high = _ends(x) if x.size else (0, 1)
    else:
        low, high = (end.dtype.type(end.item()) if type(end) is Array else end for end in span)
    if not (math.isfinite(low) and math.isfinite(high) and low <= high):
        raise ValueError(f"a histogram's range must be finite and rise, but it is {low} to {high}")
    if low == high:
        low, high = low - 0.5, high + 0.5
    if isinstance(bins, str):
        inside = x[(x >= low) & (x <= high)]
        width = _width(bins, inside) if inside.size else 0
        width = max(width, 1) if width and x.dtype.kind in "iu" else width
        bins = math.ceil((float(high) - float(low)) / width) if width else 1
    if operator.index(bins) < 1:
        raise ValueError(f"a histogram needs at least one bin, not {bins}")
    return low, high, operator.index(bins)


def _edges(x: Array, bins: Any, span: Any) -> tuple[Array, tuple[Any, Any] | None]:
    """The edges of the bins, and the two ends if the bins are of equal width."""
    if isinstance(bins, str) or _is_count(bins):
        low, high, count = _equal_edges(x, bins, span)
        dtype = numpy.result_type(low, high, x.dtype)
        dtype = dtype if dtype.kind == "f" else extras.floating(x)
        start, stop = (
            end if isinstance(end, numpy.floating) else float(end) for end in (low, high)
        )
        return linspace(start, stop, count + 1, dtype=dtype, device=x.device), (low, high)
    edges = array(bins, x)
    if edges.ndim != 1 or not edges.size or xp.any(edges[1:] < edges[:-1]):
        raise ValueError("the edges of a histogram's bins must be a vector that rises")
    return edges, None


def _samples(a: Any, weights: Any, what: str) -> tuple[Array, Array | None]:
    x, *rest = arrays(a) if weights is None else arrays(a, weights)
    if rest and rest[0].shape != x.shape:
        raise ValueError(f"the weights of {what} have shape {rest[0].shape}, not {x.shape}")
    return flat(cast(x, xp.uint8) if x.dtype.kind == "b" else x), flat(rest[0]) if rest else None


def _bins_of(x: Array, edges: Array) -> Array:
    """Each element's bin, counted from 1. 0 and `len(edges)` are outside."""
    return xp.subtract(xp.searchsorted(edges, x, side="right"), x == edges[-1])


def histogram_bin_edges(a: Any, bins: Any = 10, range: Any = None) -> Array:
    """The edges that `histogram` would use."""
    return _edges(_samples(a, None, "histogram_bin_edges")[0], bins, range)[0]


def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None
) -> tuple[Array, Array]:
    """The count or total weight in each bin, and the edges. It waits unless it is given a range."""
    x, w = _samples(a, weights, "histogram")
    if w is not None and isinstance(bins, str):
        raise TypeError("with weights, a histogram needs a number of bins or their edges")
    edges, ends = _edges(x, bins, range)
    if ends and w is None and x.size and floats(x).dtype == edges.dtype == xp.float64:
        counts = _equal_bins(x, len(edges) - 1, *map(float, ends))
    else:
        counts = _totals(_bins_of(x, edges), len(edges) + 1, w)[1:-1]
    if density:
        counts = doubles(counts) / doubles(xp.diff(edges)) / doubles(xp.sum(counts))
    return counts, edges


def histogramdd(
    sample: Any, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None
) -> tuple[Array, list[Array]]:
    """The histogram of the points in a matrix's rows, or in a sequence of coordinate vectors."""
    is_matrix = getattr(sample, "ndim", None) == 2
    points = array(sample).T if is_matrix else atleast_2d(array(sample))
    each = [bins] * len(points) if _is_count(bins) else list(bins)
    spans = [None] * len(points) if range is None else list(range)
    if not len(each) == len(spans) == len(points):
        raise ValueError(
            f"histogramdd needs bins and a range for each of {len(points)} coordinates"
        )
    w = _samples(points[0], weights, "histogramdd")[1]
    place, all_edges = xp.zeros(points.shape[1], dtype=xp.int64, device=points.device), []
    for x, given, span in zip(points, each, spans, strict=True):
        all_edges.append(_edges(x if span is None and x.size else doubles(x), given, span)[0])
        place = place * (len(all_edges[-1]) + 1) + _bins_of(x, all_edges[-1])
    shape = tuple(len(edges) + 1 for edges in all_edges)
    totals = _totals(place, math.prod(shape), None if w is None else doubles(w))
    counts = doubles(xp.reshape(totals, shape)[(slice(1, -1),) * len(shape)])
    if density:
        total = xp.sum(counts)
        for k, edges in enumerate(all_edges):
            counts = counts / xp.diff(edges)[(..., *[None] * (len(shape) - 1 - k))]
        counts = counts / total
    return counts, all_edges


def histogram2d(
    x: Any,
    y: Any,
    bins: Any = 10,
    range: Any = None,
    density: bool | None = None,
    weights: Any = None,
) -> tuple[Array, Array, Array]:
    """The histogram of the points `(x, y)`, and the edges along each axis."""
    each = bins if _is_count(bins) or len(bins) == 2 else [bins, bins]
    counts, (rows, columns) = histogramdd(
        xp.stack(arrays(x, y), axis=1), each, range, density, weights
    )
    return counts, rows, columns
