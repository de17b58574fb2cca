"""Copying elements within a device, to it and from it. Callers have made the shapes equal."""

from __future__ import annotations

import math
import sys
from functools import lru_cache
from typing import Any

import numpy as np

from .. import dtypes
from ..core import hooks, pytorch, scope, views
from ..core.array import Array
from ..core.backend import Backend
from ..core.layout import (
    Layout,
    Window,
    address_of,
    extent,
    intern,
    repeats_elements,
    windows_overlap,
)
from ..core.memory import ALIGNMENT
from ..core.queue import HOST, Command, Host, Queue
from ..launch.launcher import CompilingBackend

# Up to this many bytes are uploaded from a snapshot, so that the call need not wait.
SMALL = 1 << 18
_WORDS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


def window(array: Array | Host) -> Window:
    return array.dtype.itemsize, array.shape, array.strides


def address(array: Array | Host) -> int:
    return array.stored().address if isinstance(array, Array) else address_of(array)


def overlap(a: Array | Host, b: Array | Host) -> bool:
    """Whether two arrays share a byte."""
    if type(a) is Array and type(b) is Array:
        if a.node is not None or b.node is not None:
            a, b = a.stored(), b.stored()
        if not (a.low < b.high and b.low < a.high):
            return False
        distance = b.address - a.address
    else:
        distance = address(b) - address(a)
        (low, high), (start, stop) = (extent(x.shape, x.strides, x.dtype.itemsize) for x in (a, b))
        if not (low < high and start < stop and low < stop + distance and start + distance < high):
            return False
    return windows_overlap(window(a), window(b), distance)


def require_writable(array: Array | Host, what: str) -> None:
    if type(array) is Array and array.layout.kind.assignable:
        return
    if repeats_elements(window(array)):
        raise ValueError(f"{what} is written, so it cannot be a broadcast or repeat its elements")
    if not (array.layout.writable if isinstance(array, Array) else array.flags.writeable):
        # Of the memory that gk owns, only elements and views of them are read-only.
        own = isinstance(array, Array) and array.stored().block.peer is None
        advice = "; `a[k]` is a value, so write to the view `a[k, ...]`" * (own or not array.shape)
        raise ValueError(f"{what} is written, but the array is read-only{advice}")


def _offset(array: Array) -> int:
    return array.address - array.block.address


def allocate(backend: Backend, dtype: dtypes.DType, shape: tuple[int, ...]) -> Array:
    return scope.runner(backend).allocate(dtype, shape)


def _in_place(backend: Backend, host: Host, first: int) -> Layout | None:
    """The layout of `host`, whose address is `first`, if the device's kernels can work on it."""
    dtype = dtypes.natural(host.dtype)
    if not backend.shares_host or not host.size or host.dtype != dtype:
        return None
    layout = intern(backend, dtype, host.shape, host.strides, first % 16, host.flags.writeable)
    fits = layout.high - layout.low + 2 * ALIGNMENT <= (backend.allocation_limit or math.inf)
    return layout if fits and layout.aligned else None


def shareable(backend: Backend, host: Host) -> bool:
    """Whether the device's kernels can work on `host` where it lies."""
    return _in_place(backend, host, address_of(host)) is not None


def share(backend: Backend, host: Host) -> Array | None:
    """An array over the host's own memory, or None if that is not `shareable`."""
    first = address_of(host)
    if (layout := _in_place(backend, host, first)) is None:
        return None
    backend.check()
    # Round the ends as the pool's blocks are rounded. That never reaches into another page.
    start = (first + layout.low) // ALIGNMENT * ALIGNMENT
    block = backend.share(start, -(-(first + layout.high - start) // 16) * 16, host)
    block.peer = HOST
    return Array.over(layout, block, first, None)


def clear(array: Array) -> None:
    """Zeroes a contiguous array."""
    block, offset, size = array.block, _offset(array), array.nbytes
    limit = array.layout.backend.target.clear_limit
    if size and limit is not None and offset + size >= limit:
        hooks.builtin_kernel("fill")(_as_words(array), 0)
    elif size:
        runner = scope.runner(array.layout.backend)
        step = Command(lambda queue: queue.clear(block, offset, size))
        runner.using((), (array,), runner.submit, (step, "(clear)"))


@lru_cache(maxsize=1024)
def _in_words(*layouts: Layout) -> list[Layout]:
    """Layouts for the same bytes as unsigned integers, in as few axes as possible.

    This lets a few compiled kernels copy every dtype.
    """
    first = layouts[0]
    size = first.dtype.itemsize
    if len(first.shape) == 1 and first.nbytes > size and size in _WORDS:
        if not any((old.misalignment | old.strides[0]) % size for old in layouts):
            return [  # the same result sooner, for a slice whose length changes at every turn
                intern(x.backend, _WORDS[size], x.shape, x.strides, x.misalignment, x.writable)
                for x in layouts
            ]
    order = sorted(range(len(first.shape)), key=lambda axis: -abs(first.strides[axis]))
    rows = (first.shape, *(layout.strides for layout in layouts))
    shape, *strides = views.merged(*(tuple(row[k] for k in order) for row in rows))
    width = math.gcd(8, size, *(layout.misalignment for layout in layouts), *sum(strides, ()))
    shape, *strides = views.merged((*shape, size // width), *((*s, width) for s in strides))
    return [
        intern(old.backend, _WORDS[width], shape, own, old.misalignment, old.writable)
        for old, own in zip(layouts, strides, strict=True)
    ]


def _as_words(array: Array) -> Array:
    return Array.over(_in_words(array.layout)[0], array.block, array.address, array.lease)


def fill(to: Array, data: bytes) -> None:
    """Sets every element to these bytes."""
    layout = to.layout
    if not layout.nbytes:
        return
    if layout.contiguous and not any(data):
        clear(to)
        return
    words = _as_words(to)
    if words.layout.dtype.itemsize == len(data) and _compiles(layout.backend):
        # The element is one word, which can be the launch's argument.
        hooks.builtin_kernel("fill")(words, int.from_bytes(data, sys.byteorder))
    else:
        element = np.frombuffer(data, layout.dtype).reshape(())
        move(to, stretched(scope.runner(layout.backend).constant(element), layout.shape))


@lru_cache(maxsize=64)
def _compiles(backend: Backend) -> bool:
    """Cached, because `isinstance` is slow for an abstract class."""
    return isinstance(backend, CompilingBackend)


def move(to: Array, source: Array) -> None:
    """Copies within a device, converting scalars and pairing fields by name."""
    if not to.layout.nbytes:
        return
    if overlap(to, source):
        if (to.address, to.layout) == (source.address, source.layout):
            return
        source = compact(source)
    backend, dtype = to.layout.backend, to.layout.dtype
    if not _compiles(backend):

        def step(queue: Queue) -> None:
            dtypes.assign(to.host_view(), source.host_view())

        runner = scope.runner(backend)
        runner.using((source,), (to,), runner.submit, (step, "(copy)"))
    elif dtype == source.layout.dtype:
        _move_words(to, source)
    elif dtype.names:
        for name in dtype.names:
            move(to[name], source[name])
    else:
        hooks.builtin_kernel("convert")(source, to)


def _move_words(to: Array, source: Array) -> None:
    """Copies between arrays of one dtype that do not overlap."""
    ours, theirs = to.layout, source.layout
    if not (ours.contiguous and theirs.contiguous):
        ours, theirs = _in_words(ours, theirs)
    if ours.contiguous and theirs.contiguous:
        span = (to.block, _offset(to), source.block, _offset(source), ours.nbytes)
        runner, command = scope.runner(ours.backend), Command(lambda queue: queue.move(*span))
        runner.using((source,), (to,), runner.submit, (command, "(copy)"))
    else:
        to = Array.over(ours, to.block, to.address, to.lease)
        source = Array.over(theirs, source.block, source.address, source.lease)
        hooks.builtin_kernel("transfer")(source, to)


def compact(array: Array, dtype: dtypes.DType | None = None) -> Array:
    """A row-major copy on the same device."""
    dtype = dtypes.natural(array.dtype) if dtype is None else dtype
    result = allocate(array.layout.backend, dtype, array.shape)
    move(result, array)
    return result


def upload(to: Array, host: Host, *, snapshot: bool = True) -> None:
    """Copies `host` to `to`. With `snapshot`, `host` may be changed as soon as this returns."""
    queue = scope.queue(to.layout.backend, "using a host array")
    if not to.size:
        return
    if not to.layout.contiguous or overlap(to, host):
        move(to, from_numpy(queue.backend, host, to.dtype, spread=True))
        return
    data = dtypes.packed(host, to.dtype)
    if snapshot and data is host and host.nbytes <= SMALL:
        data = host.copy()
    queue.using((), (to,), lambda: queue.keep(queue.write(to.block, _offset(to), data)))
    if host.nbytes > SMALL and (snapshot or data is not host):
        queue.drain()  # `host` is then free to change, and large copies cannot pile up


def from_numpy(backend: Backend, host: Host, dtype: dtypes.DType, *, spread: bool = False) -> Array:
    """A copy on the device. With `spread`, a broadcast axis is sent once and broadcast again."""
    scope.not_recording("using a host array")
    distinct = host
    if spread and 0 in host.strides:
        distinct = host[tuple(slice(None) if stride else slice(1) for stride in host.strides)]
    array = allocate(backend, dtype, distinct.shape)
    upload(array, distinct)
    return array if distinct is host else stretched(array, host.shape)


def stretched(array: Array, shape: tuple[int, ...]) -> Array:
    """A view of `array`, broadcast to `shape`."""
    if shape == array.layout.shape:
        return array
    return array.restrided(shape, views.broadcast(array.shape, array.strides, shape))


def download(host: Host, source: Array, *, wait: bool = True) -> None:
    queue = scope.queue(source.layout.backend, "reading an array on the host")
    pytorch.note_write(host)
    direct = host.flags.c_contiguous and host.dtype == source.dtype and not overlap(host, source)
    direct = direct and not dtypes.may_hide_data(host)
    if source.block.on_host and (wait or not direct):
        queue.using((source,), (), lambda: queue.wait((source,)))
        dtypes.assign(host, source.host_view())
        return
    dense = source if source.layout.contiguous else compact(source, source.dtype)
    data = host if direct else np.empty(source.shape, source.dtype)
    if data.size:
        queue.using((dense,), (), lambda: queue.keep(queue.read(data, dense.block, _offset(dense))))
    if wait or not direct:
        queue.wait((source,))
    if not direct:
        dtypes.assign(host, data)


def read_item(array: Array) -> Any:
    """Waits, and gives the only element of an array as a Python value."""
    layout = array.stored().layout
    if array.block.on_host or layout.dtype.names:
        return to_numpy(array).item()
    queue = scope.queue(layout.backend, "reading an array on the host")
    data, _ = queue.using((array,), (), queue.fetch, (array,))
    return np.frombuffer(data, layout.dtype).item()


def to_numpy(array: Array) -> Host:
    dtype = dtypes.natural(array.dtype)
    host: Host = (np.zeros if dtype.names else np.empty)(array.shape, dtype)
    download(host, array.stored())
    return host
