"""How a check that failed on a device becomes an exception on the host.

Kernels report failures in a `FaultRecord`, and each thread has its own record on each queue. A wait
reads the records of the waiting thread, so one thread does not get another's failure.

A failure also follows the data. Until a record has been read, whatever its launches wrote may be
wrong, so those blocks list the record among their `causes`. Each call passes the causes of its
arguments on to the arrays that it writes. Reading an array on the host first reads the records
among its causes. So if one thread's kernel fails while writing y, and another thread computes z
from y and downloads z, both threads get the exception.
"""

from __future__ import annotations

import copy
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ...codegen.plan import FAULT_WORDS
from ...dsl import ir
from ...dsl.errors import DeviceError
from .locks import Lock

if TYPE_CHECKING:
    from .array import Array
    from .queue import Queue

# Each item stands for the launches that reported in a record between two readings of it: the
# record, and the number of the reading that covers them.
Causes = frozenset[tuple["FaultRecord", int]]
NO_CAUSES: Causes = frozenset()


# Once set, its `thread` is the `calling_thread`. A subclass could set that by itself, but is twice
# as slow to read, and every checked launch reads it.
caller = threading.local()


def calling_thread() -> threading.Thread:
    """The thread that gets the failures of launches made now.

    It is the present thread, except while this thread starts lazy work that another recorded.
    """
    try:
        thread: threading.Thread = caller.thread
    except AttributeError:
        thread = caller.thread = threading.current_thread()
    return thread


_lock = Lock()
_next_number = 0
_tables: weakref.WeakValueDictionary[int, FailureTable] = weakref.WeakValueDictionary()


class FailureTable:
    """A variant's failures. They are numbered from `first`, so that a number is unique in the
    process.
    """

    def __init__(self, failures: tuple[ir.Failure, ...]) -> None:
        global _next_number
        self.failures = failures
        with _lock:
            self.first = _next_number
            _next_number += max(len(failures), 1)
            _tables[self.first] = self


def _decode(words: list[int]) -> Exception:
    number = (words[0] & 0xFFFFFFFF) - 1
    with _lock:
        tables = list(_tables.values())
    for table in tables:
        if 0 <= number - table.first < len(table.failures):
            failure = table.failures[number - table.first]
            return failure.error(words[1 : len(failure.pieces)])
    return DeviceError("a kernel wrote outside its arrays; load it with checks=True to find where")


class FaultRecord:
    """Device memory, `cell`, in which one thread's kernels on one queue report their first failure.

    A record that is found to hold a failure keeps it, and later launches get a new record.
    """

    def __init__(self, queue: Queue, thread: threading.Thread, cell: Array) -> None:
        self.queue, self.thread, self.cell = queue, thread, cell
        # Those of the kernels launched since the last reading.
        self.suspects: set[FailureTable] = set()
        self.deferred: Exception | None = None  # the interpreter reports here, not in the cell
        self.error: Exception | None = None
        self.told: set[threading.Thread] = set()  # the threads in which `error` has been raised
        self.passed = 0  # the number of the last reading that found nothing
        self._reading = 1
        # The causes that a launch made now gets.
        self.causes: Causes = frozenset({(self, self._reading)})
        self._unread: set[FailureTable] = set()  # keeps earlier suspects alive, to be decoded
        self._moved = False
        self._lock = Lock()

    def _words(self, queue: Queue) -> list[int]:
        """Downloads the cell, after `queue` has done its work."""
        words = np.empty(FAULT_WORDS, np.int64)
        transfer = queue.read(words, self.cell.block, 0)
        queue.drain()
        del transfer
        result: list[int] = words.tolist()
        return result

    def read(self) -> None:
        """Waits for the record's queue, and sets `error` or `passed`."""
        queue = self.queue
        with self._lock:
            if self.error is not None:
                return
            following = frozenset({(self, self._reading + 1)})
            with queue.backend.lock:
                reading = self._reading
                self._unread |= self.suspects
                self._reading, self.causes, self.suspects = reading + 1, following, set()
            words = self._words(queue)
            error = self.deferred or (_decode(words) if words[0] else None)
            with queue.backend.lock:
                if error is None:
                    self.passed = reading
                    if not self.suspects and self.deferred is None:
                        queue.unwatch(self)
                else:
                    if queue.records.get(self.thread) is self:
                        del queue.records[self.thread]
                    self.error = error
            self._unread = set()

    def may_have_failed(self) -> bool:
        """Whether the work that has ended may have failed. This does not wait for the rest."""
        with self._lock:
            if self.error or self.deferred or self._moved:
                return True
            return bool(self._words(self.queue.backend.side_queue)[0])

    def vacate(self) -> None:
        """Copies the record to a new cell, and clears the old cell for another record.

        A graph's launches always report in the same cell, whoever replays them. This does not wait.
        """
        queue, old = self.queue, self.cell
        new = queue.allocate(old.dtype, old.shape)
        with self._lock:
            queue.note((), (old,))
            queue.move(new.block, 0, old.block, 0, old.nbytes)
            self.cell, self._moved = new, True
            queue.clear(old.block, 0, old.nbytes)


def new_cell(queue: Queue) -> Array:
    return queue.constant(np.zeros(FAULT_WORDS, np.int64))


def unsettled(causes: Iterable[tuple[FaultRecord, int]]) -> Causes:
    """Drops the causes that passed, and the failures already raised in their own thread."""
    left = [
        (record, reading)
        for record, reading in causes
        if reading > record.passed and record.thread not in record.told
    ]
    return frozenset(left) if left else NO_CAUSES


def causes_of(arrays: Iterable[Array]) -> Causes:
    return unsettled([cause for array in arrays for cause in array.block.causes])


def blame(reads: Sequence[Array], writes: Sequence[Array], own: Causes) -> Causes:
    """Sets the causes of the arrays that a call wrote, and returns those causes.

    They are the call's `own`, and those of every array that it used. If an existing set holds them
    all, that set is reused, so that later calls can compare sets by identity.
    """
    causes = own
    for arrays in (writes, reads):
        for array in arrays:
            found = array.block.causes
            if found and found is not causes:
                if causes <= found:
                    causes = found
                elif not found <= causes:
                    return _merge(reads, writes, own)
    if causes:
        for record, reading in causes:
            if reading <= record.passed or record.told:
                return _merge(reads, writes, own)
        for array in writes:
            array.block.causes = causes
    return causes


def _merge(reads: Sequence[Array], writes: Sequence[Array], own: Causes) -> Causes:
    """The general case of `blame`: it builds a new set, and drops the causes that are settled."""
    for array in reads:
        found = array.block.causes
        # Another thread may be writing other bytes of the block, and its causes must not be lost.
        if found and (left := unsettled(found)) != found and array.block.causes is found:
            array.block.causes = left
    causes = causes_of((*reads, *writes)) | unsettled(own) or NO_CAUSES
    for array in writes:
        array.block.causes = causes
    return causes


def raise_failures(records: Iterable[FaultRecord]) -> None:
    """Raises the first failure not yet raised in this thread, with the others as its notes."""
    thread, errors = threading.current_thread(), []
    for record in records:
        if record.error is not None and thread not in record.told:
            errors.append(record.error)
            record.told.add(thread)
            with record.queue.backend.lock:
                record.queue.unwatch(record)
    if errors:
        first = copy.copy(errors[0])  # another thread may raise it too
        for other in errors[1:]:
            first.add_note(f"Another kernel failed too: {type(other).__name__}: {other}")
        raise first
