"""An in-order queue of device work, and how queues keep out of each other's way.

A queue's work is cut into stretches, each named by a `Mark`. A block lists the marks that use it,
and a queue waits for another's mark before it touches the same bytes, unless both only read. An
array remembers the mark under which it was last listed, so the usual launch pays one comparison for
all this. Waiting for an open mark closes it, which sends the other queue's next use through the
full check again.
"""

from __future__ import annotations

import contextlib
import ctypes
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

from .array import Array
from .dtypes import DType
from .faults import FailureTable, FaultRecord
from .layout import Shape, dense
from .lazy.graph import graph
from .memory import Block

if TYPE_CHECKING:
    from .backend import Backend
    from .sites import SiteState

T = TypeVar("T")
Host = np.ndarray[Any, Any]
Step = Callable[["Queue"], object]  # device work whose arguments are fixed

_MOST_USES = 16


class Command(partial[object]):
    """A step that gives the driver one command, and leaves the queue's own state alone."""


class Mark:
    """The work between two of a queue's events. `event` ends it, once it is closed."""

    __slots__ = ("event", "number", "queue")

    def __init__(self, queue: Queue, number: int) -> None:
        self.queue, self.number = queue, number
        self.event: Any = None

    @property
    def done(self) -> bool:
        return self.number <= self.queue.finished


class Peer(Protocol):
    """Another user of some memory, whose work must be ordered around each of gk's uses."""

    def before(self, queue: Queue) -> None: ...

    def after(self, queue: Queue) -> None: ...


class HostPeer:
    """The host may read or write the memory as soon as a call returns."""

    def before(self, queue: Queue) -> None:
        pass

    def after(self, queue: Queue) -> None:
        queue.synchronize()


HOST = HostPeer()


class Runner(ABC):
    """What a host program drives: a queue, or something that records, times or counts its work."""

    backend: Backend
    faults: FaultRecord

    @abstractmethod
    def allocate(self, dtype: DType, shape: Shape) -> Array:
        """New row-major storage."""

    def temporary(self, dtype: DType, shape: Shape) -> Array:
        """New storage that only the work which follows will write."""
        return self.allocate(dtype, shape)

    @abstractmethod
    def constant(self, host: Host) -> Array:
        """A small row-major array's present value, with no wait."""

    @abstractmethod
    def fetch(self, cell: Array) -> bytes:
        """Waits, raises any failure, and reads one element."""

    @abstractmethod
    def submit(self, step: Step, name: str) -> None: ...

    def launch(self, site: SiteState, inputs: tuple[Any, ...]) -> None:
        """Starts a site's work. A queue has a faster way."""
        site.submit(self, inputs)

    @abstractmethod
    def expect(self, table: FailureTable, prints: bool) -> None:
        """Notes that submitted work may report these failures, and whether it prints."""

    @abstractmethod
    def using(self, reads: Sequence[Array], writes: Sequence[Array], work: Callable[[], T]) -> T:
        """Calls `work`, which starts device work on these arrays, after their other uses."""


class Queue(Runner):
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.mark = Mark(self, 1)
        self.finished = 0  # the number of the last mark known to be done
        self.printed = False
        self.deferred: Exception | None = None  # a failure that is already known on the host
        self.records: set[FaultRecord] = set()  # those that its work may have reported in
        self._kept: deque[tuple[Mark, object]] = deque()
        self._collecting = threading.RLock()
        backend.queues.add(self)

    # What a driver provides. Transfers do not wait; what they return must live until they end.

    @abstractmethod
    def finish(self) -> None: ...

    @abstractmethod
    def record_event(self, timed: bool) -> Any: ...

    @abstractmethod
    def wait_event(self, event: Any) -> None: ...

    @abstractmethod
    def write(self, block: Block, offset: int, host: Host) -> object: ...

    @abstractmethod
    def read(self, host: Host, block: Block, offset: int) -> object: ...

    @abstractmethod
    def move(self, to: Block, to_offset: int, source: Block, offset: int, size: int) -> object: ...

    @abstractmethod
    def clear(self, block: Block, offset: int, size: int) -> object: ...

    def timed(self, step: Step) -> tuple[Any, Any]:
        """Runs `step` and gives the events for `Backend.seconds`."""
        start = self.record_event(True)
        step(self)
        return start, self.record_event(True)

    # Order

    def close(self, *, timed: bool = False) -> Mark:
        """Ends the present mark with an event."""
        self.backend.check()
        with self.backend.lock:
            mark = self.mark
            self.mark = Mark(self, mark.number + 1)
            mark.event = self.record_event(timed)
            return mark

    def follow(self, mark: Mark) -> None:
        """Makes later work wait for `mark`."""
        if mark.queue is not self and not mark.done:
            event = mark.event
            self.wait_event(mark.queue.close().event if event is None else event)

    def claim(self, arrays: Sequence[Array], writes: bool) -> None:
        """Waits for other queues' conflicting work, and lists this queue's use."""
        for array in arrays:
            mark, block = self.mark, array._block
            if (array._written if writes else array._read) is mark:
                continue
            low, high = array._low, array._high
            uses = block.uses
            for (other, wrote), (start, stop) in list(uses.items()):
                # A write that may have failed stays, for whoever reads the block on the host.
                if other.number <= other.queue.finished and not (wrote and other.queue.suspect):
                    del uses[other, wrote]
                elif other.queue is not self:
                    if (writes or wrote) and low < stop and start < high:
                        self.follow(other)
                elif wrote == writes and (len(uses) > _MOST_USES or low <= start <= stop <= high):
                    del uses[other, wrote]  # this use stands for it
                    low, high = min(low, start), max(high, stop)
            if low < high:
                start, stop = uses.get((mark, writes), (low, high))
                uses[mark, writes] = (min(low, start), max(high, stop))
            if block.peer is None:
                array._read = mark
                if writes:
                    array._written = mark

    def note(self, reads: Sequence[Array], writes: Sequence[Array]) -> None:
        with self.backend.lock:
            self.claim(reads, False)
            self.claim(writes, True)

    def using(self, reads: Sequence[Array], writes: Sequence[Array], work: Callable[[], T]) -> T:
        self.backend.check()
        graph.before(reads, writes)
        peers = {a._block.peer: None for a in (*reads, *writes) if a._block.peer is not None}
        for peer in peers:
            peer.before(self)
        mark = self.mark
        self.note(reads, writes)
        try:
            return work()
        finally:
            if self.mark is not mark:  # the work outlasted the mark that it was listed under
                self.note(reads, writes)
            if peers:
                self.keep((reads, writes))
                for peer in peers:
                    peer.after(self)

    def keep(self, thing: object) -> Mark:
        """Holds `thing` until the work so far has ended."""
        with self.backend.lock:
            self.let_go()
            mark = self.close()
            self._kept.append((mark, thing))
            self.backend.busy.add(self)
            return mark

    def let_go(self) -> None:
        """Drops what was held for work that has ended. The caller has the backend's lock."""
        kept = self._kept
        while kept and (kept[0][0].done or self.backend.has_ended(kept[0][0].event)):
            kept.popleft()
        if not (kept or self.suspect):
            self.backend.busy.discard(self)

    def _reached(self, mark: Mark) -> None:
        with self.backend.lock:
            self.finished = max(self.finished, mark.number)
            self.let_go()

    # Waiting

    def drain(self) -> None:
        """Waits for the work so far, and leaves failures for `synchronize`."""
        backend = self.backend
        backend.check()
        with backend.lock:
            mark = self.mark
            self.mark = Mark(self, mark.number + 1)
        self.finish()
        self._reached(mark)
        if self.printed:
            self.printed = False
            with contextlib.suppress(OSError, TypeError):
                ctypes.CDLL(None).fflush(None)  # drivers print through C's buffer

    @property
    def suspect(self) -> bool:
        return self.deferred is not None or any(r.suspects for r in tuple(self.records))

    def synchronize(self) -> None:
        """Waits for the work so far, and raises its first failure, once."""
        self.backend.check()
        with self._collecting:
            suspects = [record for record in tuple(self.records) if record.suspects]
            errors = [record.collect(self) for record in suspects]
            errors.insert(0, self.deferred)
            self.deferred = None
            with self.backend.lock:
                self.records = {record for record in self.records if record.suspects}
        if not suspects:
            self.drain()
        for error in errors:
            if error is not None:
                raise error

    def wait_for(self, mark: Mark) -> None:
        """Waits for a closed mark, but not for later work unless something has failed."""
        self.backend.check()
        self.backend.await_event(mark.event)
        self._reached(mark)
        records = [record for record in tuple(self.records) if record.suspects]
        if self.deferred or any(record.peek(self.backend.side_queue)[0] for record in records):
            self.synchronize()

    # As a runner

    @cached_property
    def faults(self) -> FaultRecord:  # type: ignore[override]
        return FaultRecord(self)

    def allocate(self, dtype: DType, shape: Shape) -> Array:
        layout = dense(self.backend, dtype, shape)
        try:
            lease = self.backend.pool.take(layout.nbytes, self)
        except MemoryError:
            if not graph.make_room():
                raise
            lease = self.backend.pool.take(layout.nbytes, self)
        array = Array._over(layout, lease.block, lease.block.address, lease)
        array._read = array._written = self.mark
        return array

    temporary = allocate

    def constant(self, host: Host) -> Array:
        array = self.allocate(host.dtype, host.shape)
        if host.nbytes:
            self.keep(self.write(array._block, 0, host.copy()))
        return array

    def fetch(self, cell: Array) -> bytes:
        host = np.empty(cell._layout.dtype.itemsize, np.uint8)
        self.keep(self.read(host, cell._block, cell._address - cell._block.address))
        self.synchronize()
        return host.tobytes()

    def submit(self, step: Step, name: str) -> None:
        step(self)

    def expect(self, table: FailureTable, prints: bool) -> None:
        self.printed |= prints
        if table.failures:
            self.watch(self.faults, {table})

    def watch(self, record: FaultRecord, tables: set[FailureTable]) -> None:
        """Makes the next wait read `record`."""
        with self.backend.lock:
            self.records.add(record)
            record.suspects |= tables
            self.backend.busy.add(self)
