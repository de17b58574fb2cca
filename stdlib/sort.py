"""Stable radix sorts of bools, integers and floats. As in NumPy, -0 ties with 0 and NaN is last."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from . import _call
from ._load import load

__all__ = ["argsort", "sort", "sort_pairs"]


def _keys(x: Any, axis: int, what: str) -> tuple[_call.AnyArray, int]:
    keys = _call.array(x)
    _call.require(keys.dtype, _call.REAL, what)
    return keys, normalize_axis_index(axis, keys.ndim)


def sort(x: Any, /, axis: int = -1, *, descending: bool = False, out: Any = None) -> Any:
    """The elements in order along an axis. With `out=x` it sorts in place."""
    x, axis = _keys(x, axis, "sort")
    kernel = load("sort").sort
    return _call.deliver(lambda: kernel(x, axis, bool(descending)), out, x.shape, x.dtype)


def argsort(x: Any, /, axis: int = -1, *, descending: bool = False, out: Any = None) -> Any:
    """The indices along an axis that put it in order. Equal elements keep their order."""
    x, axis = _keys(x, axis, "argsort")
    kernel, dtype = load("sort").argsort, np.dtype(np.int64)
    return _call.deliver(lambda: kernel(x, axis, bool(descending)), out, x.shape, dtype)


def sort_pairs(
    keys: Any, values: Any, /, axis: int = -1, *, descending: bool = False
) -> tuple[Any, Any]:
    """The keys in order along an axis, and the values, of any dtype, moved with them."""
    keys, axis = _keys(keys, axis, "sort_pairs")
    values = _call.array(values)
    if keys.shape != values.shape:
        raise ValueError(f"the keys have shape {keys.shape}, but the values have {values.shape}")
    new_keys, new_values = load("sort").sort_pairs(keys, values, axis, bool(descending))
    return new_keys, new_values
