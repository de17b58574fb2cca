"""Stream ordering: an in-order queue of device work, and how queues keep out of each other's way.

A queue's work is cut into stretches, each named by a `Mark`. Closing a mark records a driver's
event and opens the next mark. Each block of memory lists its unfinished uses: a mark, whether it
writes, and a range of addresses. Before a queue touches an array, it waits for every other queue's
listed mark that overlaps the array, unless both only read. Then it lists its own use.

Take queues A and B, whose open marks are A1 and B1, and an array x that neither has used:

    A writes x   x's block lists (A1, write), and x.write_mark = A1.
    A writes x   x.write_mark is still A's open mark, so there is nothing to do.
    B reads x    (A1, write) conflicts. A1 is closed with an event, B waits for that event on the
                 device, and the block lists (B1, read).
    A writes x   A's open mark is now A2, so A looks at the list again, and waits for B1.

The second line is the usual launch, which pays one comparison for each array. It is safe because
no other queue can come into conflict with an open mark without closing it. While only one queue
has used a block, it lists the whole block and notes the mark there, which serves every view.

`Queue.using` does all this. It also starts lazy work that must come first, orders the call against
other libraries (`Peer`, and foreign.py), and passes on the blame for failures (see faults.py).
"""

from __future__ import annotations

import contextlib
import ctypes
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count, filterfalse
from typing import TYPE_CHECKING, Any

import numpy as np

from ...dsl.errors import Error
from ..dtypes import DType
from . import faults, hooks, pytorch
from .array import Array
from .faults import NO_CAUSES, Causes, FailureTable, FaultRecord, caller
from .layout import Shape, dense
from .memory import WRITTEN, Block

if TYPE_CHECKING:
    from .backend import Backend
    from .foreign import ForeignStream

Host = np.ndarray[Any, Any]
Step = Callable[["Queue"], object]  # a piece of device work whose arguments are fixed
Arrays = Sequence[Array]
Args = tuple[Any, ...]

_MOST_USES = 16  # once a block lists more, a queue merges its own uses into one range
_MOST_WATCHED = 64  # fault records
_watches = count()


class Command(partial[object]):
    """A step that only gives the driver one command, so that any queue can run it."""


class Mark:
    """The work between two of a queue's events. `event` is None until the mark is closed."""

    __slots__ = ("event", "number", "queue")

    def __init__(self, queue: Queue, number: int) -> None:
        self.queue, self.number = queue, number
        self.event: Any = None

    @property
    def done(self) -> bool:
        return self.number <= self.queue.finished

    def has_ended(self) -> bool:
        """Like `done`, but it asks the driver too."""
        return self.done or (self.event is not None and self.queue.backend.has_ended(self.event))


class Peer:
    """Another user of some memory, whose work must be ordered around each of gk's uses."""

    def before(self, queue: Queue) -> None:
        """Makes the queue wait for the other user's work so far."""

    def after(self, queue: Queue) -> None:
        """Makes the other user's later work wait for the queue's work so far."""

    def stream(self) -> ForeignStream | None:
        """The stream that all of the other user's next work would go to, if gk may launch there."""
        return None

    def bytes_to_hold(self, lease: Any) -> int:
        """For a direct view's lease, the size of the allocation that must outlive the call.

        It is 0 if the other user will see to that itself.
        """
        raise NotImplementedError

    def note_write(self, array: Array) -> None:
        """Tells the other user that a call writes the array."""
        pytorch.note_write(array.block.owner)


class HostPeer(Peer):
    """The host, which may read or write the memory as soon as a call returns."""

    def after(self, queue: Queue) -> None:
        queue.wait()


HOST = HostPeer()
# Stands in as the peer of memory that only a recording writes, until the first replay. Using such
# memory is an error, and only arrays with a peer are examined at every use.
UNREPLAYED = Peer()


def set_peer(block: Block, peer: Peer) -> None:
    """Gives a block that is in use a peer. The caller holds the backend's lock."""
    block.peer = peer
    for user in {mark.queue for mark, _ in block.uses}:
        user.close()  # so that no view's next launch skips the peer


class Runner:
    """What a host program drives: a queue, or something that records, times or counts its work.

    A subclass overrides what it does differently, and the rest goes to its `queue`.
    """

    backend: Backend
    queue: Queue  # a queue's own is itself

    def fault_cell(self) -> Array:
        """The array in which the kernels that are submitted now report failures."""
        return self.queue.fault_cell()

    def allocate(self, dtype: DType, shape: Shape) -> Array:
        """New row-major storage."""
        return self.queue.allocate(dtype, shape)

    def temporary(self, dtype: DType, shape: Shape) -> Array:
        """New storage that only the following work writes, so that a recording can reuse it."""
        return self.allocate(dtype, shape)

    def constant(self, host: Host) -> Array:
        """Uploads a snapshot of a small row-major array, without waiting."""
        return self.queue.constant(host)

    def fetch(self, cell: Array) -> bytes:
        """Waits, raises any failure, and reads one element."""
        return self.queue.fetch(cell)

    def submit(self, step: Step, name: str) -> None:
        """Starts a step. A profile lists its time under `name`."""
        step(self.queue)

    def expect(self, table: FailureTable, prints: bool) -> None:
        """Notes that the submitted work may report these failures, and whether it prints."""
        self.queue.expect(table, prints)

    def using[T](
        self, reads: Arrays, writes: Arrays, work: Callable[..., T], args: Args = ()
    ) -> tuple[T, Causes]:
        """Calls `work(*args)`, which starts device work on these arrays, after their other uses.

        Returns the result, and the launches whose failure would make the work's outputs wrong.
        """
        return self.queue.using(reads, writes, work, args)


class Queue(Runner, ABC):
    """A driver's stream, and what gk knows of the work in it."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.queue = backend, self
        self.mark = Mark(self, 1)
        self.finished = 0  # the number of the last mark that is known to be done
        self.printed = False  # some kernel has printed since the last wait
        self.records: dict[threading.Thread, FaultRecord] = {}  # where each thread's kernels report
        # Oldest first, the records that must be read, or that hold a failure not yet raised. Each
        # has a number that gives this order across queues.
        self.watched: dict[FaultRecord, int] = {}
        self.reports = 0  # counts the launches that can fail, so a call can tell if it made any
        self._kept: deque[tuple[Mark, object]] = deque()
        backend.queues.add(self)

    # What a driver provides. Transfers do not wait; what they return must live until they end.

    @abstractmethod
    def finish(self) -> None:
        """Waits on the host for all the work so far."""

    @abstractmethod
    def record_event(self, timed: bool) -> Any: ...

    @abstractmethod
    def wait_event(self, event: Any) -> None:
        """Makes later work wait for the event. The host does not wait."""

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
        """Ends the open mark with an event, returns it, and opens the next."""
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

    def claim(self, arrays: Arrays, writes: bool) -> None:
        """Waits for other queues' conflicting work, and lists this queue's use."""
        for array in arrays:
            if (array.write_mark if writes else array.read_mark) is self.mark:
                continue
            mark, block = self.mark, array.block
            if (block.write_mark if writes else block.read_mark) is mark:
                continue
            if block.sole_user is self and block.peer is None:
                # Only this queue's uses are listed. The new one covers all but an earlier write.
                span, written = (block.address, block.address + block.size), block.write_mark
                if writes or written is None or written.number <= self.finished:
                    block.uses = {(mark, writes): span}
                else:
                    block.uses = {(written, True): span, (mark, False): span}
                block.read_mark = mark
                if writes:
                    block.write_mark = mark
                continue
            low, high, uses, block.sole_user = array.low, array.high, block.uses, None
            for (other, wrote), (start, stop) in list(uses.items()):
                if other.number <= other.queue.finished:
                    del uses[other, wrote]
                elif other.queue is not self:
                    if (writes or wrote) and low < stop and start < high:
                        self.follow(other)
                elif wrote == writes and (len(uses) > _MOST_USES or low <= start <= stop <= high):
                    del uses[other, wrote]  # this later use covers the earlier one
                    low, high = min(low, start), max(high, stop)
            if low < high:
                start, stop = uses.get((mark, writes), (low, high))
                uses[mark, writes] = (min(low, start), max(high, stop))
            if block.peer is None:  # memory with a peer must take the full path at every use
                array.read_mark = mark
                if writes:
                    array.write_mark = mark

    def note(self, reads: Arrays, writes: Arrays) -> None:
        """Orders this queue after other queues' uses of the arrays, and lists its own."""
        with self.backend.lock:
            self.claim(reads, False)
            self.claim(writes, True)

    def _admit(self, reads: Arrays, writes: Arrays) -> list[Peer]:
        """Orders this queue after lazy work and other libraries' work on the arrays.

        Returns the peers, which must be told when gk's work has been started.
        """
        self.backend.check()
        hooks.lazy.start_before(reads, writes)
        peers = {a.block.peer: None for a in (*reads, *writes) if a.block.peer is not None}
        if peers and UNREPLAYED in peers:
            raise Error(
                "this array was made inside gk.record, where nothing runs, so it has no value "
                "until the graph is replayed; call graph.replay() first, or make the array before "
                "the recording"
            )
        for peer in peers:
            self.backend.foreign.take_turn(self)
            peer.before(self)
        return list(peers)

    def using[T](
        self, reads: Arrays, writes: Arrays, work: Callable[..., T], args: Args = ()
    ) -> tuple[T, Causes]:
        # Every launch comes through here, so the usual case makes no call other than `work`.
        mark, peers = self.mark, None
        causes = writes[0].block.causes if writes else NO_CAUSES
        ready = same_causes = not self.backend.closed
        lazy = False
        for array in reads:
            block = array.block
            if block.read_mark is not mark and array.read_mark is not mark:
                ready = False
            if block.lazy == WRITTEN:
                lazy = True
            if block.causes is not causes and block.causes:
                same_causes = False
        for array in writes:
            block = array.block
            if block.write_mark is not mark and array.write_mark is not mark:
                ready = False
            if block.lazy:
                lazy = True
            if block.causes is not causes:
                same_causes = False
        if lazy and ready:
            ready = not hooks.lazy.start_before(reads, writes)
        if not ready:
            peers, same_causes = self._admit(reads, writes), False
            mark = self.mark
            self.note(reads, writes)
        reports = self.reports
        try:
            result = work(*args)
        finally:
            if self.mark is not mark:  # the work outlasted the mark that it was listed under
                self.note(reads, writes)
            if self.reports != reports:
                try:
                    own = self.records[caller.thread].causes
                except (KeyError, AttributeError):  # the launches were another thread's
                    own = NO_CAUSES
                if own is not causes or not same_causes:
                    causes = faults.blame(reads, writes, own)
            elif not same_causes:
                causes = faults.blame(reads, writes, NO_CAUSES)
            if peers:
                for array in writes:
                    if (sharer := array.block.peer) is not None:
                        sharer.note_write(array)
                self.backend.foreign.take_turn(self)  # another thread may have taken it meanwhile
                self.keep((reads, writes))
                for peer in peers:
                    peer.after(self)
        if peers and causes and any(array.block.peer for array in writes):
            self.check(writes)  # the other library reads them without asking gk
        return result, causes

    def keep(self, thing: object) -> Mark:
        """Holds `thing` until the work so far has ended."""
        with self.backend.lock:
            self.let_go()
            mark = self.close()
            self._kept.append((mark, thing))
            self.backend.busy.add(self)
            return mark

    def let_go(self) -> None:
        """Drops what `keep` held for work that has ended. The caller holds the backend's lock."""
        kept = self._kept
        while kept and kept[0][0].has_ended():
            kept.popleft()
        if self.backend.foreign.held:
            self.backend.foreign.let_go()
        if not (kept or self.watched):
            self.backend.busy.discard(self)

    def _reached(self, mark: Mark) -> None:
        with self.backend.lock:
            self.finished = max(self.finished, mark.number)
            self.let_go()

    # Waiting

    def drain(self) -> None:
        """Waits for the work so far. It raises no failure: a later `wait` does."""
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

    def wait(self, arrays: Arrays = (), *, adopting: bool = False) -> None:
        """Waits for the work so far, and raises failures.

        Those are the failures of this thread's launches, and of the launches that `arrays` depend
        on. With `adopting`, they include those of threads that have ended.
        """
        self.backend.check()
        records = self._answerable(adopting)
        for array in arrays:
            if array.block.causes:
                records += [r for r, _ in faults.unsettled(array.block.causes) if r not in records]
        if self.backend.foreign.held and self is self.backend.queue:
            self.backend.foreign.drain()
        if not any(record.queue is self and record.error is None for record in records):
            self.drain()
        for record in records:
            record.read()
        faults.raise_failures(records)

    def synchronize(self) -> None:
        """The wait that a user asks for."""
        self.wait(adopting=True)

    def check(self, arrays: Arrays) -> None:
        """Raises the failures of launches that `arrays` depend on. It waits only if there can be
        any.
        """
        if faults.causes_of(arrays):
            self.wait(arrays)

    def wait_for(self, mark: Mark, causes: Causes) -> None:
        """Waits for a closed mark, but not for later work unless one of `causes` has failed."""
        self.backend.check()
        self.backend.await_event(mark.event)
        self._reached(mark)
        records = [record for record, _ in faults.unsettled(causes) if record.may_have_failed()]
        for record in records:
            record.read()
        faults.raise_failures(records)

    # Failures

    @property
    def faults(self) -> FaultRecord:
        """The calling thread's fault record on this queue."""
        thread = faults.calling_thread()
        record = self.records.get(thread)
        if record is None:
            record = FaultRecord(self, thread, faults.new_cell(self))
            with self.backend.lock:
                for ended in filterfalse(threading.Thread.is_alive, list(self.records)):
                    del self.records[ended]
                self.records[thread] = record
        return record

    def watch(self, record: FaultRecord, tables: set[FailureTable]) -> None:
        """Makes the next wait read `record`."""
        if len(self.watched) >= _MOST_WATCHED and record not in self.watched:
            # Otherwise, threads that never wait would pile up records.
            for other in list(self.watched):
                other.read()
        with self.backend.lock:
            if not record.told:
                self.watched.setdefault(record, next(_watches))
                self.backend.busy.add(self)
            record.suspects |= tables

    def unwatch(self, record: FaultRecord) -> None:
        """Stops waits from reading `record`. The caller holds the backend's lock."""
        self.watched.pop(record, None)
        if not (self._kept or self.watched):
            self.backend.busy.discard(self)

    def defer(self, error: Exception) -> None:
        """Reports a failure that the interpreter found. As on a device, the next wait raises it."""
        record = self.faults
        record.deferred = record.deferred or error
        self.reports += 1
        self.watch(record, set())

    def _answerable(self, adopting: bool) -> list[FaultRecord]:
        """The watched records of this thread, and with `adopting` of threads that have ended."""
        foreign = self.backend.foreign
        if not (self.watched or foreign.queues):
            return []
        thread = threading.current_thread()
        watched: dict[FaultRecord, int] = {}
        for queue in foreign.siblings(self):
            watched |= queue.watched
        return [
            record
            for record in sorted(watched, key=watched.__getitem__)
            if record.thread is thread or (adopting and not record.thread.is_alive())
        ]

    def causes_so_far(self) -> Causes:
        """The launches whose failures `synchronize` would raise."""
        return NO_CAUSES.union(*[record.causes for record in self._answerable(adopting=True)])

    # As a runner

    def fault_cell(self) -> Array:
        return self.faults.cell

    def allocate(self, dtype: DType, shape: Shape) -> Array:
        layout = dense(self.backend, dtype, shape)
        try:
            lease = self.backend.pool.take(layout.nbytes, self)
        except MemoryError:
            if not hooks.lazy.make_room():
                raise
            lease = self.backend.pool.take(layout.nbytes, self)
        array = Array.over(layout, lease.block, lease.block.address, lease)
        array.read_mark = array.write_mark = self.mark
        return array

    temporary = allocate

    def constant(self, host: Host) -> Array:
        array = self.allocate(host.dtype, host.shape)
        if host.nbytes:
            self.keep(self.write(array.block, 0, host.copy()))
        return array

    def fetch(self, cell: Array) -> bytes:
        host = np.empty(cell.layout.dtype.itemsize, np.uint8)
        transfer = None
        try:
            transfer = self.read(host, cell.block, cell.address - cell.block.address)
            if self.backend.busy or self.backend.foreign.held or self.printed or cell.block.causes:
                self.wait((cell,))
            else:
                self.finish()  # the mark stays open, so that no array has to be listed again
        except BaseException:
            self.keep((host, transfer))  # the device may still be writing there
            raise
        return host.tobytes()

    def expect(self, table: FailureTable, prints: bool) -> None:
        self.printed |= prints
        if table.failures:
            self.reports += 1
            self.watch(self.faults, {table})
