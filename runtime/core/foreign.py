"""Calls on another library's arrays, which run on that library's own stream and so need no events.

Say that x is a PyTorch tensor. On one of gk's streams, a call on x needs an event before it and
another after it (see `Peer`), and those cost far more than the launch. On PyTorch's current stream,
the call is in order by itself. So gk wraps that stream in a `Queue`, which orders gk's own arrays,
temporaries and failures as any other queue does.

To the user, these calls are still on gk's default stream. Three rules keep that true:

- **They take turns.** Only one of the default queue and the foreign queues uses shared memory at a
  time. When another takes over, it first waits for the last one. So two calls on x run in order,
  even if PyTorch's current stream changed between them.
- **A wait for the default queue covers them**, and raises their failures.
- **Their memory is held until they end.** If x was allocated for another stream, then PyTorch would
  reuse its memory there as soon as x is dropped. One event serves many calls.

The usual call takes no lock. A thread that takes the turn away, or that releases the held memory,
closes the queue's mark. A call that finds a new mark after its launches claims everything again.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from .faults import Causes
from .queue import Args, Arrays, Mark, Queue, Runner

if TYPE_CHECKING:
    from .backend import Backend

# Past either, an event is recorded, so that the memory can be released when the work so far ends.
MOST_HELD, MOST_HELD_BYTES = 64, 64 << 20

Held = dict[int, object]  # objects that keep memory allocated, by their `id`


class ForeignStream(Runner):
    """Runs calls on a `queue` over another library's stream. `runner_for` says which it may run."""

    def __init__(self, queue: Queue) -> None:
        self.backend, self.queue = queue.backend, queue
        self._streams = queue.backend.foreign
        self._streams.queues.append(queue)
        self._open: tuple[Mark | None, Held] = None, {}  # what is held for the work under a mark
        self._held_bytes = 0

    def _begin(self) -> tuple[Mark, Held]:
        """Takes the turn, and starts to hold memory for the queue's open mark."""
        self.backend.check()
        with self.backend.lock:
            self._streams.take_turn(self.queue)
            mark = self.queue.mark
            if self._open[0] is mark:  # another thread came first
                return mark, self._open[1]
            held: Held = {}
            self._streams.held.append((mark, held))
            self._open, self._held_bytes = (mark, held), 0
            return mark, held

    def _admit(self, reads: Arrays, writes: Arrays) -> Mark:
        """Claims and holds the arrays, so that `Queue.using` finds them ready and asks no peer."""
        queue = self.queue
        mark, held = self._open
        if mark is not queue.mark or self._streams.last is not queue:
            mark, held = self._begin()
        lasting = False
        for array in (*reads, *writes):
            lease = array.lease
            if type(lease) is not tuple:
                lasting = True
                continue
            # A direct view (see arrays/direct.py). Taking turns and its peer order all its uses.
            array.read_mark = array.write_mark = mark
            if id(lease[0]) not in held:
                if size := array.block.peer.bytes_to_hold(lease):  # type: ignore[union-attr]
                    held[id(lease[0])] = lease[0]
                    self._held_bytes += size
        if lasting:
            self._claim(reads, False, mark, held)
            self._claim(writes, True, mark, held)
        return mark

    def _claim(self, arrays: Arrays, written: bool, mark: Mark, held: Held) -> None:
        for array in arrays:
            if (array.write_mark if written else array.read_mark) is not mark:
                block = array.block
                with self.backend.lock:
                    self.queue.claim((array,), written)
                if block.home is None and id(block) not in held:  # it is not from gk's pool
                    held[id(block)] = block
                    self._held_bytes += block.size
                array.read_mark = mark
                if written:
                    array.write_mark = mark

    def using[T](
        self, reads: Arrays, writes: Arrays, work: Callable[..., T], args: Args = ()
    ) -> tuple[T, Causes]:
        queue = self.queue
        mark, ready = queue.mark, True
        for array in reads:
            if array.read_mark is not mark:
                ready = False
        for array in writes:
            if array.write_mark is not mark:
                ready = False
        if not ready:
            mark = self._admit(reads, writes)
        try:
            outcome = queue.using(reads, writes, work, args)
        finally:
            for array in writes:
                if (peer := array.block.peer) is not None:
                    peer.note_write(array)
            if queue.mark is not mark:
                self._admit(reads, writes)
            if len(self._streams.held) > 1:
                with self.backend.lock:
                    self._streams.let_go()
            if not ready and (self._held_bytes > MOST_HELD_BYTES or len(self._open[1]) > MOST_HELD):
                queue.close()
        if outcome[1] and any(array.block.peer for array in writes):
            queue.check(writes)  # the other library reads them without asking gk
        return outcome


class ForeignStreams:
    """A device's queues over other libraries' streams, which stand in for its default queue."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.queues: list[Queue] = []
        self.last: Queue | None = backend.queue  # whose turn it is; None while that changes
        self.held: deque[tuple[Mark, Held]] = deque()  # oldest first

    def runner_for(self, reads: Arrays, writes: Arrays) -> Runner:
        """The runner for a call that the user has given no stream.

        It is the foreign stream that all the arrays' peers are on, or else the default queue.
        """
        found = peer = None
        for array in (*reads, *writes):
            other = array.block.peer
            if other is not peer and other is not None:
                stream = other.stream()
                if stream is None or (found is not None and stream is not found):
                    return self._backend.queue
                found, peer = stream, other
        return found or self._backend.queue

    def siblings(self, queue: Queue) -> list[Queue]:
        """All the queues that the user sees as one stream with this one."""
        queues = [self._backend.queue, *self.queues]
        return queues if queue in queues else [queue]

    def take_turn(self, queue: Queue) -> None:
        """Orders `queue` after the last one to use shared memory, unless it is a `gk.Stream`'s."""
        if self.last is queue or not (queue is self._backend.queue or queue in self.queues):
            return
        with self._backend.lock:
            last = self.last
            assert last is not None
            try:
                self.last = None
                queue.follow(last.mark)
                last = queue
            finally:
                self.last = last

    def let_go(self) -> None:
        """Releases the memory that was held for work that has ended. The caller holds the lock."""
        held = self.held
        while held and held[0][0].has_ended():
            held.popleft()[1].clear()

    def drain(self) -> None:
        """Waits for the calls on foreign streams so far."""
        for queue in {mark.queue for mark, _ in list(self.held)}:
            queue.drain()
