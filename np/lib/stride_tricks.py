"""`numpy.lib.stride_tricks`, without `as_strided`, which could reach outside an array."""

from __future__ import annotations

from typing import Any

import numpy

from ... import array_api as xp
from ...runtime.core.array import Array
from .._arguments import axis_of, lacking, lengths

__all__ = ["sliding_window_view"]


def __getattr__(name: str) -> Any:
    lacking(__name__, lambda: numpy.lib.stride_tricks, name)


def sliding_window_view(x: Any, window_shape: Any, axis: Any = None) -> Array:
    """A view of every window of this shape. The windows' own axes come last."""
    a, window = xp.asarray(x), lengths(window_shape)
    axes = range(a.ndim) if axis is None else [axis_of(k, a.ndim) for k in lengths(axis)]
    if len(axes) != len(window):
        raise ValueError(f"a window of shape {window} does not fit {len(axes)} axes")
    shape = list(a.shape)
    for k, n in zip(axes, window, strict=True):
        if not 0 <= n <= shape[k]:
            raise ValueError(f"a window of shape {window} does not fit in shape {a.shape}")
        shape[k] -= n - 1
    return a.restrided((*shape, *window), (*a.strides, *(a.strides[k] for k in axes)))
