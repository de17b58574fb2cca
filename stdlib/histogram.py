"""Histograms with bins of equal width."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from . import _call
from ._load import load
from .stats import minmax

__all__ = ["add_to_histogram", "histogram"]


def _ends(x: _call.AnyArray, low: Any, high: Any) -> tuple[Any, Any]:
    """Checks the range. A host value gets the kernel's float type, so it is not rounded twice."""
    narrow = _call.require(x.dtype, _call.REAL, "a histogram") in (np.float16, np.float32)
    number = np.float32 if narrow else np.float64
    ends = [_call.array(end) for end in (low, high)]
    for end in ends:
        _call.require(end.dtype, _call.REAL, "a histogram's range")
        if end.ndim:
            raise TypeError(f"an end of a histogram's range is one number, not shape {end.shape}")
    known = [float(end) for end in ends if isinstance(end, np.ndarray)]
    if not all(map(math.isfinite, known)) or known != sorted(known):
        raise ValueError(f"a histogram's range must be finite and rise, but it has {known}")
    with np.errstate(over="ignore", invalid="ignore"):
        if known and not np.isfinite(number(known[-1]) - number(known[0])):
            raise ValueError(
                f"a histogram's range has {known}, which is too wide for {number.__name__}"
            )
    first, last = (number(end) if isinstance(end, np.ndarray) else end for end in ends)
    return first, last


def histogram(x: Any, /, bins: int, low: Any = None, high: Any = None) -> Any:
    """How many elements lie in each of `bins` bins from `low` to `high`, as int64.

    A bin includes its lower edge, and the last one `high` too. NaN and what lies outside are left
    out. Each end is a number or a 0-d device array; by default, the least or greatest element.
    """
    x, bins = _call.array(x), operator.index(bins)
    if bins < 1:
        raise ValueError(f"a histogram needs at least one bin, not {bins}")
    if low is None or high is None:
        least, greatest = minmax(x) if x.size else (low or high or 0, high or low or 0)
        low, high = least if low is None else low, greatest if high is None else high
    return load("histogram").histogram(x, bins, *_ends(x, low, high))


def add_to_histogram(x: Any, counts: Any, low: Any, high: Any, /) -> None:
    """Adds the histogram of `x` to `counts`, whose length is the number of bins."""
    x = _call.array(x)
    load("histogram").add_to_histogram(x, counts, *_ends(x, low, high))
