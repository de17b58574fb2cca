"""Other libraries' CUDA streams: which one each is using, and whether gk may launch on it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cached_property
from typing import Any, Protocol

from ...dsl.errors import Error
from ..core import pytorch
from ..core.array import Array
from ..core.foreign import ForeignStream
from ..core.locks import Lock
from ..core.queue import Peer, Queue

_MOST_STREAMS = 256  # that gk launches on. Calls on any others are ordered with events.
_LARGE = 1 << 20  # bytes
_DEFAULT, _PER_THREAD = 0, 2  # handles that CUDA gives a special meaning


class Streams(Protocol):
    """What peers need from the driver. A stream is its raw handle."""

    ordinal: int
    lock: Lock

    def link(self, earlier: int, later: int) -> None: ...

    def is_capturing(self, stream: int) -> bool: ...

    def queue_on(self, stream: int, owner: object) -> Queue: ...


class StreamPeer(Peer):
    """Other libraries' streams. `streams` gives those that their next work would go to."""

    def __init__(self, backend: Streams, streams: Callable[[], set[int]]) -> None:
        self._backend, self.streams = backend, streams

    def before(self, queue: Any) -> None:
        for stream in self.streams():
            self._backend.link(stream, queue.handle)

    def after(self, queue: Any) -> None:
        for stream in self.streams():
            self._backend.link(queue.handle, stream)


class _Library(StreamPeer):
    """A library that has a current stream. All of a device's libraries share `known`."""

    name: str

    def __init__(self, backend: Streams, known: dict[int, ForeignStream]) -> None:
        super().__init__(backend, lambda: {self.handle()})
        self._known, self._ordinal = known, backend.ordinal

    def handle(self) -> int:
        """The calling thread's current stream."""
        raise NotImplementedError

    def _owner(self) -> object:
        """An object that keeps the current stream from being destroyed, or None."""
        raise NotImplementedError

    def stream(self) -> ForeignStream | None:
        handle = self.handle()
        if handle and self._backend.is_capturing(handle):
            # Each replay would write to temporaries that have gone back to gk's pool.
            raise Error(
                f"{self.name} is capturing a CUDA graph, which cannot hold a call of a gk kernel; "
                "call it outside the capture, or make a graph with gk.record"
            )
        return self._known.get(handle) or self._adopt(handle)

    def _adopt(self, handle: int) -> ForeignStream | None:
        """gk may record an event on a queue's stream at any later time, so the stream must last."""
        known, owner = self._known, None
        if handle != _DEFAULT and (len(known) >= _MOST_STREAMS or (owner := self._owner()) is None):
            return None
        with self._backend.lock:
            if handle not in known:
                known[handle] = ForeignStream(self._backend.queue_on(handle, owner))
            return known[handle]


class _PyTorch(_Library):
    name = "PyTorch"

    def __init__(self, backend: Streams, known: dict[int, ForeignStream]) -> None:
        super().__init__(backend, known)
        self._streams: dict[int, object] = {}  # PyTorch's object for some of the known handles

    @cached_property
    def _has_own_allocator(self) -> bool:
        return bool(sys.modules["torch"].cuda.get_allocator_backend() == "native")

    @cached_property
    def _raw_stream(self) -> Callable[[int], int]:
        # The public `torch.cuda.current_stream` takes as long as a launch.
        return sys.modules["torch"]._C._cuda_getCurrentRawStream  # type: ignore[no-any-return]

    def handle(self) -> int:
        return self._raw_stream(self._ordinal)

    def _owner(self) -> object:
        # PyTorch never destroys its own streams. The id of an `ExternalStream` is its handle.
        stream = sys.modules["torch"].cuda.current_stream(self._ordinal)
        return None if stream.stream_id == stream.cuda_stream else stream

    def bytes_to_hold(self, lease: Any) -> int:
        # Holding a large tensor would keep PyTorch from reusing it for as long as the host is ahead
        # of the device. So its allocator is told of the stream, if that allocator made it.
        storage, tensor = lease
        size: int = storage.nbytes()
        if size < _LARGE or not (self._has_own_allocator and storage.resizable()):
            return size
        handle = self.handle()
        if handle not in self._streams:
            self._streams[handle] = sys.modules["torch"].cuda.current_stream(self._ordinal)
        tensor.record_stream(self._streams[handle])
        return 0

    def note_write(self, array: Array) -> None:
        if type(lease := array.lease) is tuple:
            pytorch.increment_version()(lease[1:])
        else:
            pytorch.note_write(array.block.owner)


class _CuPy(_Library):
    name = "CuPy"

    def __init__(self, backend: Streams, known: dict[int, ForeignStream], cuda: Any) -> None:
        super().__init__(backend, known)
        self._current, self._own_class = cuda.get_current_stream, cuda.Stream

    def handle(self) -> int:
        return self._current(self._ordinal).ptr  # type: ignore[no-any-return]

    def _owner(self) -> object:
        stream = self._current(self._ordinal)
        # `Stream.from_external` wraps a stream that someone else may destroy.
        is_own = type(stream) is self._own_class and vars(stream).get("_foreign_stream_ref") is None
        return stream if is_own and stream.ptr > _PER_THREAD else None

    def bytes_to_hold(self, lease: Any) -> int:
        return lease[0].size  # type: ignore[no-any-return]

    def note_write(self, array: Array) -> None:
        pass


class _Either(StreamPeer):
    """For an array that gk has exported, and that CuPy or PyTorch may now hold."""

    def __init__(self, backend: Streams, cupy: _CuPy, torch: _PyTorch) -> None:
        super().__init__(backend, lambda: {library.handle() for library in self._libraries()})
        self._cupy, self._torch = cupy, torch

    def _libraries(self) -> list[_Library]:
        torch: Any = sys.modules.get("torch")
        if torch is None or not torch.cuda.is_initialized():
            return [self._cupy]
        return [self._cupy, self._torch]

    def stream(self) -> ForeignStream | None:
        streams = {library.stream() for library in self._libraries()}
        return streams.pop() if len(streams) == 1 else None


def peers(backend: Streams, cuda: Any) -> dict[str, StreamPeer]:
    """A device's peers, by the library that owns an array. `cuda` is `cupy.cuda`."""
    known: dict[int, ForeignStream] = {}
    cupy, torch = _CuPy(backend, known, cuda), _PyTorch(backend, known)
    either, nobody = _Either(backend, cupy, torch), StreamPeer(backend, set)
    return {"cupy": cupy, "torch": torch, "any": either, "none": nobody}
