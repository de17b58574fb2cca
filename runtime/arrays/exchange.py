"""Other libraries' arrays in gk, and gk's in theirs, with no copy.

Shared memory gets a `Peer`, which orders each later use by gk against the other library's work.
"""

from __future__ import annotations

import sys
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from ..core import pytorch, scope
from ..core.array import Array
from ..core.layout import at_address, intern, row_major
from ..core.memory import Block
from ..core.queue import HOST, Host, Peer, set_peer
from ..device import backend_for
from . import dlpack, transfer
from .dlpack import Description

if TYPE_CHECKING:
    from ..drivers.cuda import Cuda

_LEGACY_STREAM, _NO_STREAM = 1, -1


@lru_cache(maxsize=64)
def _library(kind: type) -> str:
    """Which library's streams work on arrays of this class, or "" if that is unknown.

    JAX never changes an array, so its answer is "none".
    """
    roots = {base.__module__.partition(".")[0] for base in kind.__mro__}
    if roots & {"jax", "jaxlib"}:
        return "none"
    return next((name for name in ("torch", "cupy") if name in roots), "")


def _cuda(ordinal: int) -> Cuda:
    return cast("Cuda", backend_for(f"cuda:{ordinal}"))


def _on_cuda(backend: Cuda, found: Description, owner: object, peer: Peer) -> Array:
    writable = found.writable and peer is not backend.peers["none"]
    layout = intern(backend, found.dtype, found.shape, found.strides, found.address % 16, writable)
    block = Block(None, found.address + layout.low, layout.high - layout.low, owner=owner)
    block.peer = peer
    return Array.over(layout, block, found.address, None)


def _borrow(obj: Any, library: str, stream: int | None) -> tuple[Description, object]:
    """An exporter's memory, and the owner that keeps it."""
    if library != "torch":
        capsule = dlpack.request(obj, stream)
        return dlpack.read(capsule), capsule
    if not pytorch.is_plain(obj):
        capsule = dlpack.request(pytorch.resolved(obj), stream)
        return replace(dlpack.read(capsule), writable=False), capsule  # a write would be lost
    capsule = dlpack.request(obj.detach() if obj.requires_grad else obj, stream)
    return dlpack.read(capsule), pytorch.Borrowed(capsule, obj)


def _from_dlpack(obj: Any) -> Array | Host:
    kind, ordinal = map(int, obj.__dlpack_device__())
    library = _library(obj.__class__)
    if kind in (dlpack.CPU, dlpack.CUDA_HOST):
        found, owner = _borrow(obj, library, None)
        writable = found.writable and library != "none"
        return at_address(found.address, found.dtype, found.shape, found.strides, owner, writable)
    if kind not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
        raise TypeError(f"gk cannot use {type(obj).__name__}'s memory (DLPack device type {kind})")
    backend = _cuda(ordinal)
    queue: Any = scope.plain(backend)
    with backend.current():
        found, owner = _borrow(obj, library, queue.handle)
    # An unknown library's stream is unknown too, so gk's work must end before each call returns.
    peer = backend.peers.get(library, HOST)
    array = _on_cuda(backend, found, owner, peer)
    queue.note((), (array,))  # only this queue has waited for the exporter, so others follow it
    return array


def _from_cuda_interface(obj: Any, interface: dict[str, Any]) -> Array:
    from ..drivers.cuda import ordinal_of
    from ..drivers.cuda_peers import StreamPeer

    if interface.get("mask") is not None:
        raise TypeError("gk cannot use a masked array")
    dtype = np.dtype(interface["typestr"])
    if dtype.kind == "V":
        known = getattr(obj, "dtype", None)
        described = np.lib.format.descr_to_dtype
        dtype = known if isinstance(known, np.dtype) else described(interface["descr"])
    if not dtype.isnative:
        raise TypeError(f"a device array must have the native byte order, not {dtype}")
    shape, (address, read_only) = tuple(map(int, interface["shape"])), interface["data"]
    strides = tuple(map(int, interface.get("strides") or row_major(shape, dtype.itemsize)))
    library, stream = _library(obj.__class__), interface.get("stream")
    backend = _cuda(obj.device.id if library == "cupy" else ordinal_of(address))
    peer: Peer = backend.peers.get(library, HOST)
    if stream is not None and peer is HOST:
        peer = StreamPeer(backend, lambda: {stream})
    return _on_cuda(backend, Description(address, dtype, shape, strides, not read_only), obj, peer)


def adopt(obj: Any) -> Array | Host | None:
    """A view of any library's array: a `gk.Array` on a device, a NumPy array on the host."""
    if isinstance(obj, Array):
        return obj.stored()
    if isinstance(obj, np.ndarray | np.generic):
        if type(obj).__name__ == "MaskedArray":
            raise TypeError("gk would ignore this array's mask; pass a.filled(...) or a.data")
        host = np.asarray(obj)
        if isinstance(obj, np.number | np.bool_):
            host.flags.writeable = False  # it is a copy, so a write would be lost
        return host
    if "pyopencl.array" in sys.modules and isinstance(obj, sys.modules["pyopencl.array"].Array):
        from ..drivers.opencl import from_pyopencl

        return from_pyopencl(obj)
    # CuPy's DLPack has no records, and takes negative strides for huge ones.
    if hasattr(obj, "__dlpack__") and _library(obj.__class__) != "cupy":
        return _from_dlpack(obj)
    interface = getattr(obj, "__cuda_array_interface__", None)
    return None if interface is None else _from_cuda_interface(obj, interface)


def dlpack_device(array: Array) -> tuple[int, int]:
    backend = array.layout.backend
    if backend.kind == "cuda":
        return dlpack.CUDA, cast("Cuda", backend).ordinal
    return (dlpack.CPU if array.block.on_host else dlpack.OPENCL), 0


def _lend(array: Array, peer: Peer) -> Any:
    """Prepares an array for export to `peer`.

    Returns the present queue, which is now ordered after all of gk's work on the array.
    """
    queue = scope.queue(array.layout.backend, "exporting an array")
    queue.using((), (array,), lambda: None)
    queue.check((array,))  # the other library reads it without asking gk
    with queue.backend.lock:
        if array.block.peer is None:
            set_peer(array.block, peer)
    return queue


def export_dlpack(
    array: Array,
    stream: Any,
    max_version: tuple[int, int] | None,
    to: tuple[int, int] | None,
    copy: bool | None,
) -> object:
    here = dlpack_device(array)
    to = here if to is None else (int(to[0]), int(to[1]))
    if to == (dlpack.CPU, 0) != here and copy is not False:
        return dlpack.make(transfer.to_numpy(array), to, max_version, copied=True)
    if to != here or here[0] == dlpack.OPENCL:
        raise BufferError(
            f"an array on {array.device} can only be exported there or copied to the CPU"
        )
    if copy:
        array = transfer.compact(array)
    if here[0] == dlpack.CPU:
        if stream is not None:
            raise ValueError("the host has no streams, so stream must be None")
        capsule = dlpack.make(array.host_view(), here, max_version, copied=bool(copy))
        _lend(array, HOST).wait()
        return capsule
    capsule = dlpack.make(array.host_view(), here, max_version, copied=bool(copy))
    backend = cast("Cuda", array.layout.backend)
    queue = _lend(array, backend.peers["any"])
    if stream != _NO_STREAM:
        backend.link(queue.handle, stream or _LEGACY_STREAM)
    return capsule


def export_cuda_interface(array: Array) -> dict[str, Any]:
    layout = array.layout
    if layout.backend.kind != "cuda":
        raise AttributeError(f"an array on {array.device} has no __cuda_array_interface__")
    peer = cast("Cuda", layout.backend).peers["any"]
    queue = _lend(array.stored(), peer)
    peer.after(queue)  # PyTorch ignores the stream named below
    # The interface names the default stream, because that lives as long as the array does.
    lasting: Any = layout.backend.queue
    lasting.follow(queue.mark)
    return {
        "version": 3,
        "shape": layout.shape,
        "typestr": layout.dtype.str,
        "descr": layout.dtype.descr,
        "data": (array.address if layout.nbytes else 0, not layout.writable),
        "strides": None if layout.contiguous else layout.strides,
        "stream": lasting.handle,
    }
