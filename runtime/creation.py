"""Making arrays, and copying between them."""

from __future__ import annotations

import math
import os
import struct
import weakref
from typing import Any

import numpy as np

from ..dsl.types import BOOL, Struct, Type, is_integer
from . import dtypes, nested, values
from .arrays import exchange, transfer
from .arrays.streams import Event
from .core import pytorch, scope, views
from .core.array import Array
from .core.backend import Backend, Device
from .core.queue import Host
from .device import backend_for
from .lazy.nodes import conversion
from .lazy.pending import backlog, pending_layout
from .structs import StructValue

_MOST_AXES = 64  # NumPy's limit
_MOST_HOST_PARTS = 8  # of a nested sequence that are sent one by one

_SINGLE = (int, float, complex, np.generic, StructValue, dict)
# By a dtype and a number's class, the conversions that need no help from NumPy.
_PACKERS = {
    (np.dtype(code), kind): struct.Struct(f"={code}").pack
    for kind, codes in ((float, "fd"), (int, "bBhHiIqQd"))
    for code in codes
}

DeviceLike = Device | str | None


def shape_and_dtype(shape: Any, dtype: Any) -> tuple[tuple[int, ...], dtypes.DType]:
    natural = dtypes.natural(dtype)
    lengths = values.as_shape(shape) + natural.shape
    if min(lengths, default=0) < 0 or len(lengths) > _MOST_AXES:
        raise ValueError(f"{lengths} is not a shape: it has a negative length or too many axes")
    return lengths, natural.base


def empty(shape: Any, dtype: Any = np.float64, *, device: DeviceLike = None) -> Array:
    """An array whose elements are whatever its memory held."""
    lengths, element = shape_and_dtype(shape, dtype)
    return transfer.allocate(backend_for(device), element, lengths)


def zeros(shape: Any, dtype: Any = np.float64, *, device: DeviceLike = None) -> Array:
    """An array of zeros."""
    array = empty(shape, dtype, device=device)
    transfer.clear(array)
    return array


def full(shape: Any, fill_value: Any, dtype: Any = None, *, device: DeviceLike = None) -> Array:
    """An array of one value. The dtype is that which NumPy would give the value."""
    if isinstance(fill_value, Array):
        device = fill_value.device if device is None else device
        dtype = fill_value.dtype if dtype is None else dtype
    array = empty(shape, np.asarray(fill_value).dtype if dtype is None else dtype, device=device)
    assign(array, fill_value)
    return array


def pinned_empty(shape: Any, dtype: Any = np.float64, *, device: DeviceLike = None) -> Host:
    """A page-locked NumPy array, which a GPU transfers faster, and while it computes."""
    element, lengths = np.dtype(dtype), values.as_shape(shape)
    shape_and_dtype(lengths, element)
    count = math.prod(lengths)
    # Go through a memoryview. Otherwise `may_hide_data` would take the array for a view of some
    # fields of a larger one.
    memory = backend_for(device).pinned(max(count * element.itemsize, 1)).data
    return np.frombuffer(memory, element, count).reshape(lengths + element.shape)


def host_array(obj: Any, dtype: Any) -> Host:
    """Like `np.asarray`, but dropping imaginary parts is an error and not a warning."""
    if dtype is not None and np.dtype(dtype).kind in "iuf" and np.iscomplexobj(obj):
        raise TypeError(f"storing complex numbers as {np.dtype(dtype)} would drop imaginary parts")
    return np.asarray(obj, dtype)


def _from_host(host: Host, dtype: Any, backend: Backend, copy: bool | None) -> Array:
    wanted = dtypes.natural(host.dtype if dtype is None else dtype)
    if wanted.names or host.dtype.names or (host.dtype.kind == "c" and wanted.kind != "b"):
        require_convertible(host.dtype, wanted)
    if copy is not False or not host.size:
        return transfer.from_numpy(backend, host, wanted)
    shared = transfer.share(backend, host) if wanted == host.dtype else None
    if shared is None:
        reason = "this dtype or alignment" if backend.shares_host else "the host's memory"
        raise ValueError(f"copy=False was given, but {backend.spec} cannot use {reason} in place")
    scope.not_recording("using a host array")
    return shared


def _from_nested(obj: Any, dtype: Any, device: DeviceLike) -> Array:
    """Joins nested sequences of arrays and numbers on the device. The dtype is as in NumPy."""
    backend, shape = backend_for(device), nested.shape_of(obj)
    on_device, on_host = [], []
    for index, item in nested.parts(obj):
        if isinstance(item, Array):
            on_device.append((index, item))
        elif (host := host_array(item, dtype)).size or host is item:  # `[]` has no dtype
            on_host.append((index, host))
    if dtype is None:
        held = {item.dtype for _, item in on_device}
        dtype = np.result_type(*held, *{item.dtype for _, item in on_host})
        if not backend.target.f64 and dtype not in held:
            dtype = {"d": np.float32, "D": np.complex64}.get(dtype.char, dtype)
    out = empty(shape, dtype, device=backend.device)
    if len(on_host) > _MOST_HOST_PARTS:
        host = np.zeros(shape, out.dtype)
        for index, item in on_host:
            host[index] = item
        transfer.upload(out, host)
    else:
        for index, item in on_host:
            assign(out[*index, ...], item.astype(out.dtype)[()])
    for index, item in on_device:
        if item.device is not out.device or item.dtype != out.dtype:
            item = asarray(item, out.dtype, device=out.device)
        assign(out[*index, ...], item)
    return out


def asarray(
    obj: Any, dtype: Any = None, *, device: DeviceLike = None, copy: bool | None = None
) -> Array:
    """`obj` as a `gk.Array`.

    Host data is copied unless `copy=False`, which a CPU device can honour. A device array, gk's or
    another library's, is used in place unless `copy=True` or another dtype or device is asked for.
    """
    if copy is False:
        pytorch.require_plain(obj)
    source = obj if isinstance(obj, Array) else exchange.adopt(obj)
    if source is None:
        if copy is not False and (first := nested.first_array(obj)) is not None:
            return _from_nested(obj, dtype, first.device if device is None else device)
        source = np.asarray(obj, copy=False) if copy is False else host_array(obj, dtype)
    if not isinstance(source, Array):
        return _from_host(source, dtype, backend_for(device), copy)
    backend = source.layout.backend if device is None else backend_for(device)
    wanted = source.dtype if dtype is None else dtypes.natural(dtype)
    if backend is source.layout.backend and wanted == source.dtype and not copy:
        if copy is None and source.is_scalar:  # a value, which NumPy too would copy into an array
            layout = pending_layout(backend, wanted, ())
            source = backlog.record(conversion(wanted, wanted), (source,), layout)
            source.is_scalar = False
        return source
    if copy is False:
        raise ValueError("copy=False was given, but another dtype or device takes a copy")
    if wanted.names or source.dtype.names or source.dtype.kind == "c":
        require_convertible(source.dtype, wanted)
    if backend is not source.layout.backend:
        source = transfer.from_numpy(
            backend, transfer.to_numpy(source), dtypes.natural(source.dtype)
        )
        if wanted == source.dtype:
            return source
    return transfer.compact(source.stored(), dtypes.natural(wanted))


def from_dlpack(x: Any, /, *, device: DeviceLike = None, copy: bool | None = None) -> Array:
    """Any DLPack exporter's array. Its memory is shared wherever the device can use it."""
    if not hasattr(x, "__dlpack__"):
        raise TypeError(f"{type(x).__name__} does not export DLPack")
    if copy is False:
        pytorch.require_plain(x)
    source = exchange.adopt(x)
    if isinstance(source, np.ndarray) and not copy:
        if transfer.shareable(backend_for(device), source):
            copy = False
        elif copy is False and source.size:
            raise BufferError(f"{backend_for(device).spec} cannot use this host memory in place")
    return asarray(source, device=device, copy=copy)


def require_convertible(source: dtypes.DType, to: dtypes.DType) -> None:
    have, want = dtypes.type_of(source), dtypes.type_of(to)
    if not dtypes.converts(have, want):
        advice = "; convert it with astype" * (source.kind in "iuf" and to.kind in "biu")
        raise TypeError(
            f"{dtypes.describe(have)} cannot be stored as {dtypes.describe(want)}{advice}"
        )


def element(type: Type, value: Any) -> Host:
    """Converts one value as an assignment does, to a 0-d NumPy array."""
    if isinstance(type, Struct) and isinstance(value, tuple):
        if len(value) != len(type.fields):
            raise ValueError(
                f"the value has {len(value)} items, but it must have one for each field of "
                f"{dtypes.describe(type)}"
            )
        value = dict(zip(dict(type.fields), value, strict=True))
    # As in NumPy, 1 fills an array of bools and 2.0 one of integers.
    if type is BOOL and isinstance(value, int | float) and value in (0, 1):
        value = bool(value)
    elif is_integer(type) and isinstance(value, float) and value.is_integer():
        value = int(value)
    return values.to_numpy(type, values.convert(type, value, "the value"))


def element_bytes(dtype: dtypes.DType, value: Any) -> bytes:
    """Converts one value as an assignment does, to the bytes of an element."""
    if pack := _PACKERS.get((dtype, type(value))):
        try:
            return pack(value)
        except (OverflowError, struct.error):
            pass  # `element` rounds it to infinity, or says why it does not fit
    converted = element(dtypes.type_of(dtype), value)
    return (converted if converted.dtype == dtype else dtypes.packed(converted, dtype)).tobytes()


def _elements(dtype: dtypes.DType, value: Any) -> Host:
    """Converts a sequence as an assignment does. It refuses what `element` would."""
    try:
        stored = host_array(value, dtype)
    except OverflowError as error:
        raise ValueError(f"the value does not fit {dtype}: {error}") from None
    if dtype.kind in "biu" and not np.array_equal(stored, given := np.asarray(value)):
        require_convertible(given.dtype, dtype)
    return stored


def _require_same_device(to: Array, source: Array) -> None:
    if source.device is not to.device:
        raise ValueError(f"the arrays are on {to.device} and {source.device}; use gk.copy")


def assign(to: Array, value: Any) -> None:
    """`to[...] = value`, with broadcasting and the language's conversions."""
    ours = to.layout
    if not ours.kind.assignable:
        transfer.require_writable(to, "the array")
    if isinstance(value, Array):
        theirs = value.layout
        is_alike = theirs.backend is ours.backend and theirs.dtype == ours.dtype
        if value.node is None:
            if theirs is ours and to.node is None and value.address == to.address:
                return  # as at the end of `x[1:] += y`
            if is_alike:
                transfer.move(to.stored(), transfer.stretched(value, ours.shape))
                return
        elif value is to:
            return
        elif len(theirs.shape) <= len(ours.shape) and ours.aligned and not ours.dtype.names:
            if not is_alike:
                require_convertible(theirs.dtype, ours.dtype)
                _require_same_device(to, value)
            if theirs.shape != ours.shape:
                views.broadcast(theirs.shape, theirs.strides, ours.shape)
            if ours.nbytes:
                backlog.assign(to, value)
            return
    to.stored()
    if isinstance(value, _SINGLE) or (ours.dtype.names and isinstance(value, tuple)):
        transfer.fill(to, element_bytes(ours.dtype, value))
        return
    source = exchange.adopt(value)
    if source is None and nested.first_array(value) is not None:
        for _, item in nested.parts(value):  # each must be one that could be assigned alone
            given = item if isinstance(item, Array) else _elements(to.dtype, item)
            require_convertible(given.dtype, to.dtype)
        source = _from_nested(value, to.dtype, to.device)
    elif source is None:
        source = _elements(to.dtype, value)
    require_convertible(source.dtype, to.dtype)
    if not isinstance(source, Array):
        if source.shape == to.shape:
            transfer.upload(to, source)
            return
        source = transfer.from_numpy(to.layout.backend, source, to.dtype)
    _require_same_device(to, source)
    transfer.move(to, transfer.stretched(source, to.shape))


def copy(dst: Any, src: Any, wait: bool = True) -> Event | None:
    """Copies between arrays of one shape and dtype, each on the host or on any device.

    With `wait=False` it gives an event, and keeps both arrays alive until then. Inside `gk.record`,
    a copy within the device is recorded.
    """
    to, source = exchange.adopt(dst), exchange.adopt(src)
    if to is None or source is None:
        name, given = ("dst", dst) if to is None else ("src", src)
        raise TypeError(f"{name} must be an array, but it is {type(given).__name__}")
    have, want = dtypes.type_of(source.dtype), dtypes.type_of(to.dtype)
    if not dtypes.same_values(have, want):
        raise TypeError(f"dst holds {dtypes.describe(want)}, but src holds {dtypes.describe(have)}")
    if to.shape != source.shape:
        raise ValueError(f"dst has shape {to.shape}, but src has shape {source.shape}")
    transfer.require_writable(to, "dst")
    if isinstance(to, Array):
        backend = to.layout.backend
        if isinstance(source, Array) and source.layout.backend is backend:
            transfer.move(to, source)
            if scope.recording():
                return None
        else:
            host = transfer.to_numpy(source) if isinstance(source, Array) else source
            transfer.upload(to, host, snapshot=False)
    elif isinstance(source, Array):
        backend = source.layout.backend
        transfer.download(to, source, wait=wait)
    else:
        scope.not_recording("using a host array")
        pytorch.note_write(to)
        dtypes.assign(to, source.copy() if transfer.overlap(to, source) else source)
        if wait:
            return None
        backend = backend_for(None)
    queue = scope.queue(backend, "waiting for a copy")
    arrays = [array for array in (to, source) if isinstance(array, Array)]
    if wait:
        queue.wait(arrays)
        return None
    queue.keep((to, source))
    return Event(queue, arrays)


# An unpickled array goes back to its device in the process that pickled it. Anywhere else the same
# spec may mean other hardware or none, so it goes to that process's default device.
_PROCESS = os.urandom(16).hex()
_pickled_from = weakref.WeakValueDictionary[tuple[str, int, int], Device]()


def pickled(array: Array) -> tuple[Any, ...]:
    origin = (_PROCESS, os.getpid(), id(array.device))
    _pickled_from[origin] = array.device
    return _restore, (transfer.to_numpy(array), origin)


def _restore(host: Host, origin: tuple[str, int, int]) -> Array:
    return asarray(host, device=_pickled_from.get(origin))
