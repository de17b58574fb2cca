"""How a check that failed on a device becomes an exception on the host."""

from __future__ import annotations

import threading
import weakref
from typing import TYPE_CHECKING

import numpy as np

from ..codegen.plan import FAULT_WORDS
from ..dsl import ir
from ..dsl.errors import DeviceError

if TYPE_CHECKING:
    from .array import Array
    from .queue import Queue

_lock = threading.Lock()
_next_number = 0
_tables: weakref.WeakValueDictionary[int, FailureTable] = weakref.WeakValueDictionary()


class FailureTable:
    """A variant's failures, numbered from `first`."""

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
    """Device memory that kernels report their first failure in.

    `suspects` holds the tables of the kernels launched since it was last read. While it is empty
    there is nothing to read.
    """

    def __init__(self, queue: Queue) -> None:
        self.cell: Array = queue.constant(np.zeros(FAULT_WORDS, np.int64))
        self.suspects: set[FailureTable] = set()

    def peek(self, queue: Queue) -> list[int]:
        """The record once `queue` has done its work."""
        words = np.empty(FAULT_WORDS, np.int64)
        transfer = queue.read(words, self.cell._block, 0)
        queue.drain()
        del transfer
        result: list[int] = words.tolist()
        return result

    def collect(self, queue: Queue) -> Exception | None:
        """Waits for `queue`, and takes the failure out of the record."""
        seen = self.suspects.copy()
        self.suspects -= seen
        try:
            queue.note((), (self.cell,))  # other streams may be replaying the graph that has it
            words = self.peek(queue)
        except BaseException:
            self.suspects |= seen
            raise
        if not words[0]:
            return None
        queue.clear(self.cell._block, 0, 8 * FAULT_WORDS)
        queue.drain()
        return _decode(words)
