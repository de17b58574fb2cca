"""Compaction: keeping some elements of an array, in their row-major order."""

from __future__ import annotations

from typing import Any

from . import _call
from ._load import load

__all__ = ["compact", "compact_into", "flatnonzero"]


def _pair(x: Any, keep: Any) -> tuple[_call.AnyArray, _call.AnyArray]:
    x, keep = _call.array(x), _call.array(keep)
    if x.shape != keep.shape:
        raise ValueError(f"the array has shape {x.shape}, but keep has shape {keep.shape}")
    return x, keep


def compact(x: Any, keep: Any, /) -> Any:
    """NumPy's `x[keep]`, for bools of the same shape. It waits to learn the length."""
    return load("compact").compact(*_pair(x, keep))


def compact_into(x: Any, keep: Any, out: Any, /) -> Any:
    """Writes as much of `x[keep]` as fits to `out`. Returns its full length, without waiting."""
    return load("compact").compact_into(*_pair(x, keep), out)


def flatnonzero(x: Any, /) -> Any:
    """The row-major positions of the elements that are not zero. It waits to learn how many."""
    x = _call.array(x)
    _call.require(x.dtype, _call.NUMBERS, "flatnonzero")
    return load("compact").flatnonzero(x)
