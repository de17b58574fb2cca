"""Making arrays, and changing their dtype."""

from __future__ import annotations

import cmath
import math
import operator
from functools import partial
from typing import Any, Literal

import numpy as np

from ..runtime import creation, nested
from ..runtime.core.array import Array
from ..runtime.core.backend import Backend
from ..runtime.core.layout import Shape
from ..runtime.creation import DeviceLike
from ..runtime.device import backend_for
from ..runtime.dtypes import DType
from . import _common, _dtypes
from ._elementwise import where
from ._manipulation import broadcast_arrays, reshape

Lengths = int | tuple[int, ...]


def _shape(shape: Any) -> Shape:
    return creation.shape_and_dtype(shape, _dtypes.bool_)[0]


def _chosen(dtype: Any, kind: str, backend: Backend, what: str) -> DType:
    return _dtypes.default(kind, backend) if dtype is None else _dtypes.as_dtype(dtype, what)


def asarray(
    obj: Any, /, *, dtype: Any = None, device: DeviceLike = None, copy: bool | None = None
) -> Array:
    """`obj` as an array: any library's array, a buffer, a number, or nested sequences of them.

    Host data is copied unless `copy=False`, which a CPU device can honour.
    """
    if isinstance(obj, Array):
        if copy is not False and not obj.dtype.names:
            wanted = obj.dtype if dtype is None else dtype
            return astype(obj, wanted, copy=bool(copy) or obj.is_scalar, device=device)
    elif isinstance(obj, bool | int | float | complex | list | tuple | range):
        if copy is False:
            raise ValueError(f"copy=False was given, but a {type(obj).__name__} must be copied")
        if nested.first_array(obj) is not None:
            return creation.asarray(obj, dtype, device=device)
        backend, host = backend_for(device), creation.host_array(obj, dtype)
        if dtype is None and not _dtypes.supports(backend, host.dtype):
            host = host.astype(_dtypes.default(host.dtype.kind, backend))
        if host.ndim == 0 and host.dtype.kind in _dtypes.ANY:
            return full((), host.item(), dtype=host.dtype, device=device)
        obj = host
    elif isinstance(obj, bytes):
        obj = memoryview(obj)  # or NumPy would take it for text
    return creation.asarray(obj, dtype, device=device, copy=copy)


def astype(x: Array, dtype: Any, /, *, copy: bool = True, device: DeviceLike = None) -> Array:
    """The elements in another dtype. A float becomes an integer by truncating and saturating."""
    _common.array(x, "astype", _dtypes.ANY)
    wanted = _dtypes.as_dtype(dtype, "astype")
    if x.dtype.kind == "c" and wanted.kind not in "bc":
        raise TypeError(f"converting {x.dtype} to {wanted} would drop imaginary parts; use real")
    if device is not None and backend_for(device) is not x.layout.backend:
        x, copy = creation.asarray(x, device=device), False
    return _common.copied(x, wanted) if copy else _common.cast(x, wanted)


def from_dlpack(x: Any, /, *, device: DeviceLike = None, copy: bool | None = None) -> Array:
    """Any DLPack exporter's array. Its memory is shared wherever the device can use it."""
    if not hasattr(x, "__dlpack__"):
        raise AttributeError(f"{type(x).__name__} does not export DLPack")
    return creation.from_dlpack(x, device=device, copy=copy)


def empty(shape: Lengths, *, dtype: Any = None, device: DeviceLike = None) -> Array:
    """An array whose elements are whatever its memory held."""
    backend = backend_for(device)
    return _common.fresh(backend, _chosen(dtype, "f", backend, "empty"), _shape(shape))


def full(shape: Lengths, fill_value: Any, *, dtype: Any = None, device: DeviceLike = None) -> Array:
    """An array of one value, which is a number or a 0-d array."""
    if isinstance(fill_value, Array):
        value = asarray(fill_value, dtype=dtype, device=device)
        return creation.full(_shape(shape), value)
    backend, number = backend_for(device), _dtypes.number(fill_value, "full")
    if dtype is None and isinstance(fill_value, np.generic):
        dtype = fill_value.dtype
    chosen = _chosen(dtype, _dtypes.kind_of(number), backend, "full")
    return _common.constant(backend, chosen, _shape(shape), number)


def zeros(shape: Lengths, *, dtype: Any = None, device: DeviceLike = None) -> Array:
    """An array of zeros."""
    return full(shape, 0.0, dtype=dtype, device=device)


def ones(shape: Lengths, *, dtype: Any = None, device: DeviceLike = None) -> Array:
    """An array of ones."""
    return full(shape, 1.0, dtype=dtype, device=device)


def _like(x: Array, dtype: Any, device: DeviceLike, what: str) -> dict[str, Any]:
    return {
        "shape": _common.array(x, what).shape,
        "dtype": x.dtype if dtype is None else dtype,
        "device": x.device if device is None else device,
    }


def empty_like(x: Array, /, *, dtype: Any = None, device: DeviceLike = None) -> Array:
    """`empty`, with the shape of `x`, and by default its dtype and device."""
    return empty(**_like(x, dtype, device, "empty_like"))


def full_like(
    x: Array, /, fill_value: Any, *, dtype: Any = None, device: DeviceLike = None
) -> Array:
    """`full`, with the shape of `x`, and by default its dtype and device."""
    return full(fill_value=fill_value, **_like(x, dtype, device, "full_like"))


def zeros_like(x: Array, /, *, dtype: Any = None, device: DeviceLike = None) -> Array:
    """`zeros`, with the shape of `x`, and by default its dtype and device."""
    return zeros(**_like(x, dtype, device, "zeros_like"))


def ones_like(x: Array, /, *, dtype: Any = None, device: DeviceLike = None) -> Array:
    """`ones`, with the shape of `x`, and by default its dtype and device."""
    return ones(**_like(x, dtype, device, "ones_like"))


def _ramp(
    backend: Backend, dtype: DType, count: int, start: Any, step: Any, working: DType
) -> Array:
    """`start + k * step`, computed in the dtype `working`."""
    out = _common.fresh(backend, dtype, (count,))
    if count:
        _common.kernels("_creation").ramp(out, working.type(start), working.type(step))
    return out


def _scalar(value: Any, what: str) -> Any:
    return _dtypes.number(value.item() if isinstance(value, Array) else value, what)


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: Any = None,
    device: DeviceLike = None,
) -> Array:
    """The numbers from `start` up to but not including `stop`, `step` apart."""
    backend = backend_for(device)
    bounds = (0, start, step) if stop is None else (start, stop, step)
    first, last, stride = numbers = [_scalar(x, "arange") for x in bounds]
    if any(isinstance(x, complex) for x in numbers):
        raise TypeError("arange takes real numbers")
    if stride == 0:
        raise ValueError("the step of arange cannot be zero")
    whole = all(isinstance(x, int) for x in numbers)
    chosen = _chosen(dtype, "i" if whole else "f", backend, "arange")
    _dtypes.require(chosen, _dtypes.NUMERIC, "arange")
    steps = -((first - last) // stride) if whole else (last - first) / stride
    if not whole and (math.isnan(steps) or steps == math.inf):
        raise ValueError(f"arange from {first} to {last} by {stride} has no length")
    count = math.ceil(max(steps, 0))
    if whole and chosen.kind in _dtypes.INTEGER:
        for end in (first, first + (count - 1) * stride) if count else ():
            _dtypes.converter(chosen)(end)
        # Unsigned arithmetic wraps to the right value, whatever the signs.
        return _ramp(backend, chosen, count, first % 2**64, stride % 2**64, _dtypes.uint64)
    return _ramp(backend, chosen, count, first, stride, _dtypes.default("f", backend))


def linspace(
    start: complex,
    stop: complex,
    /,
    num: int,
    *,
    dtype: Any = None,
    device: DeviceLike = None,
    endpoint: bool = True,
) -> Array:
    """`num` evenly spaced numbers from `start` to `stop`."""
    if isinstance(start, Array) and device is None:
        device = start.device
    backend, count = backend_for(device), operator.index(num)
    if count < 0:
        raise ValueError(f"linspace cannot make {count} numbers")
    first, last = _scalar(start, "linspace"), _scalar(stop, "linspace")
    kind = "c" if isinstance(first, complex) or isinstance(last, complex) else "f"
    chosen = _chosen(dtype, kind, backend, "linspace")
    _dtypes.require(chosen, "c" if kind == "c" else _dtypes.NUMERIC, "linspace")
    step = (last - first) / max(count - bool(endpoint), 1)
    working = _dtypes.default(kind, backend)
    between = partial(linspace, num=count, dtype=working, device=backend.device, endpoint=endpoint)
    if chosen.kind in _dtypes.INTEGER:  # rounded down, as in NumPy
        return _common.cast(between(first, last) // 1, chosen)
    if cmath.isfinite(first) and cmath.isfinite(last) and not cmath.isfinite(step):
        # The distance overflows, and half of it does not.
        return _common.cast(between(first / 2, last / 2) * 2, chosen)
    out = _ramp(backend, chosen, count, first, step, working)
    if count and not cmath.isfinite(step):
        out[:1] = asarray(first, dtype=chosen, device=backend.device)
    if endpoint and count > 1:
        out[-1:] = np.asarray(last).astype(chosen)[()]
    return out


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    *,
    k: int = 0,
    dtype: Any = None,
    device: DeviceLike = None,
) -> Array:
    """A matrix with ones on the diagonal that is `k` above the main one, and zeros elsewhere."""
    out = zeros((n_rows, n_rows if n_cols is None else n_cols), dtype=dtype, device=device)
    _common.diagonal(out, k, "eye")[...] = True
    return out


def _triangle(x: Array, k: int, lower: bool, what: str) -> Array:
    n, m = _common.matrices(x, what, _dtypes.ANY).shape[-2:]
    shift = max(-n, min(operator.index(k), m))
    rows = arange(shift, n + shift, device=x.device)[:, None]
    # Broadcast to the array's shape, so that the comparison fuses with the choice.
    rows, columns, _ = broadcast_arrays(rows, arange(m, device=x.device), x)
    return where(columns <= rows if lower else columns >= rows, x, False)


def tril(x: Array, /, *, k: int = 0) -> Array:
    """The matrices with zeros above their diagonal `k`."""
    return _triangle(x, k, True, "tril")


def triu(x: Array, /, *, k: int = 0) -> Array:
    """The matrices with zeros below their diagonal `k`."""
    return _triangle(x, k, False, "triu")


def meshgrid(*arrays: Array, indexing: Literal["xy", "ij"] = "xy") -> tuple[Array, ...]:
    """Coordinate arrays for the grid of these vectors. "xy" swaps the first two axes."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f"indexing is {indexing!r}, but it must be 'xy' or 'ij'")
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    lines = [
        reshape(
            _common.array(x, "meshgrid"), tuple(-1 if k == axis else 1 for k in range(len(axes)))
        )
        for x, axis in zip(arrays, axes, strict=True)
    ]
    return tuple(map(_common.copied, broadcast_arrays(*lines)))
