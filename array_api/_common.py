"""What the namespace's functions share: checking arguments, and recording operations."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ..runtime import creation, module
from ..runtime.arrays import transfer
from ..runtime.core import views
from ..runtime.core.array import Array
from ..runtime.core.backend import Backend
from ..runtime.core.layout import Shape
from ..runtime.dtypes import DType
from ..runtime.lazy.nodes import conversion
from ..runtime.lazy.pending import backlog, pending_layout
from . import _dtypes
from ._dtypes import Scalar

Axes = int | tuple[int, ...] | None

broadcast = views.common_shape
fresh = transfer.allocate


@cache
def kernels(name: str) -> Any:
    """The module of the file `NAME.gk` in this folder."""
    return module.load_builtin(Path(__file__).with_name(f"{name}.gk"))


def array(x: Any, what: str, kinds: str | None = None) -> Array:
    """Returns `x`. TypeError unless it is a gk.Array whose NumPy kind letter is in `kinds`."""
    if not isinstance(x, Array):
        raise TypeError(f"{what} takes a gk.Array, not {type(x).__name__}; make one with asarray")
    if kinds is not None:
        _dtypes.require(x.dtype, kinds, what)
    return x


def matrices(x: Array, what: str, kinds: str | None = None) -> Array:
    if array(x, what, kinds).ndim < 2:
        raise ValueError(f"{what} needs at least two axes, but the array has shape {x.shape}")
    return x


def diagonal(x: Array, offset: int, what: str) -> Array:
    k = operator.index(offset)
    corner = matrices(x, what)[..., max(-k, 0) :, max(k, 0) :]
    shape = (*x.shape[:-2], min(corner.shape[-2:]))
    return corner.restrided(shape, (*corner.strides[:-2], sum(corner.strides[-2:])))


def backend_of(operands: Sequence[Any], what: str) -> Backend:
    """The backend of the arrays among `operands`. They must all be on one device."""
    backends = list({x.layout.backend: None for x in operands if isinstance(x, Array)})
    if not backends:
        given = " and ".join(type(x).__name__ for x in operands) or "nothing"
        raise TypeError(f"{what} needs a gk.Array, but was given {given}; make one with asarray")
    if len(backends) > 1:
        raise ValueError(
            f"{what} was given arrays on {backends[0].spec} and on {backends[1].spec}; "
            "move one with to_device"
        )
    return backends[0]


def operands(given: Sequence[Any], what: str) -> tuple[Backend, list[Any]]:
    """Arrays on one device, and scalars. A NumPy array is copied to that device."""
    backend = backend_of(given, what)
    return backend, [
        x
        if isinstance(x, Array)
        else creation.asarray(x, device=backend.device)
        if isinstance(x, np.ndarray)
        else _dtypes.scalar(x, what)
        for x in given
    ]


def axis_of(axis: int, rank: int) -> int:
    """The axis, counted from 0. A bad one raises AxisError, a ValueError and an IndexError."""
    return normalize_axis_index(operator.index(axis), rank)


def axes_of(axis: Axes, rank: int) -> Shape:
    return tuple(range(rank)) if axis is None else normalize_axis_tuple(axis, rank)


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """The key that applies `index` to one axis."""
    return (*[slice(None)] * axis, index)


def _as_array(x: Array) -> Array:
    x.is_scalar = False
    return x


def result(x: Array) -> Array:
    """Marks a function's 0-d result as a scalar: a value that `+=` rebinds and does not change."""
    x.is_scalar = not x.shape
    return x


def constant(backend: Backend, dtype: DType, shape: Shape, value: Scalar) -> Array:
    """An array of one value, which takes no memory as long as only operations read it."""
    element = _dtypes.converter(_dtypes.supported(backend, dtype))(value)
    if 0 in shape:
        return fresh(backend, dtype, shape)
    layout = pending_layout(backend, dtype, shape)
    return _as_array(backlog.record(conversion(dtype, dtype), (element,), layout))


def copied(x: Array, dtype: DType | None = None) -> Array:
    """A new row-major array with the same elements."""
    backend, dtype = x.layout.backend, x.dtype if dtype is None else dtype
    if x.dtype.names or not x.size or (x.node is None and dtype == x.dtype):
        return creation.asarray(x, dtype, copy=True)
    layout = pending_layout(backend, _dtypes.supported(backend, dtype), x.shape)
    return _as_array(backlog.record(conversion(x.dtype, dtype), (x,), layout))


def cast(x: Array, dtype: DType) -> Array:
    if x.dtype == dtype:
        return x
    return result(copied(x, dtype)) if x.is_scalar else copied(x, dtype)
