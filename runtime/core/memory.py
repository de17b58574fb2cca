"""Device allocations, and the pool that recycles them."""

from __future__ import annotations

import gc
import itertools
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from ...dsl.errors import OutOfMemoryError
from .faults import NO_CAUSES

if TYPE_CHECKING:
    from .backend import Backend
    from .queue import Mark, Peer, Queue

ALIGNMENT = 256
_COARSEST = 32 << 20
_CROWD = 8  # with this many idle blocks of a size, waiting for one beats making another

# Values of `Block.lazy`, besides 0. READ: pending operations may read the block. WRITTEN: the
# deferred assignment writes it.
READ, WRITTEN = 1, 2

_serials = itertools.count()


class Block:
    """One allocation, gk's own or another library's.

    `address` is its place in one address space that covers all devices, so that comparing addresses
    finds overlaps. If `on_host`, it is a real address that the host can use. `handle` is the
    driver's object for the memory, and `owner` keeps borrowed memory alive.

    `uses` maps a mark, and whether its work writes, to the addresses that the work touches (see
    queue.py). `peer` is whoever else may use the memory. `causes` are the launches whose failure
    would make the contents wrong (see faults.py).

    `sole_user` is the queue that took it from the pool, until another queue uses it. That queue
    lists each use as a use of the whole block, so that new views need no listing of their own.
    `read_mark` and `write_mark` are the marks under which it last did so.
    """

    __slots__ = (
        "address",
        "causes",
        "handle",
        "home",
        "lazy",
        "on_host",
        "owner",
        "peer",
        "read_mark",
        "serial",
        "size",
        "sole_user",
        "uses",
        "write_mark",
    )

    def __init__(
        self, handle: Any, address: int, size: int, *, on_host: bool = False, owner: object = None
    ) -> None:
        self.handle, self.address, self.size = handle, address, size
        self.on_host, self.owner = on_host, owner
        self.serial = next(_serials)
        self.uses: dict[tuple[Mark, bool], tuple[int, int]] = {}
        self.peer: Peer | None = None
        self.lazy = 0
        self.causes = NO_CAUSES
        self.home: Queue | None = None  # the queue that took it from the pool
        self.sole_user: Queue | None = None
        self.read_mark: Mark | None = None
        self.write_mark: Mark | None = None


class Lease:
    """All views of a pooled block share one lease. When the last view goes, it frees the block."""

    __slots__ = ("block", "idle", "queue")

    def __init__(self, block: Block, idle: list[Block], queue: Queue) -> None:
        self.block, self.idle, self.queue = block, idle, queue

    def __del__(self) -> None:
        # The garbage collector may run this at any point of any thread, so it takes no lock. The
        # use that it lists makes the next owner wait for the work on the queue so far.
        block = self.block
        if block.write_mark is not self.queue.mark:
            block.uses[self.queue.mark, True] = (block.address, block.address + block.size)
        if block.peer is not None:
            if self.queue.backend.closed:
                return
            block.peer.before(self.queue)
            block.peer = None
        self.idle.append(block)


@lru_cache(maxsize=1024)
def size_class(nbytes: int) -> int:
    """Rounds up by at most an eighth, so that arrays of nearby sizes share blocks."""
    grain = min(max(1 << nbytes.bit_length() >> 4, ALIGNMENT), _COARSEST)
    return max(-(-nbytes // grain) * grain, ALIGNMENT)


class Pool:
    """A device's idle blocks, by size. Reusing one is much quicker than asking the driver."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._idle: dict[int, list[Block]] = {}
        self.reserved = 0

    @property
    def idle_bytes(self) -> int:
        return sum(size * len(blocks) for size, blocks in list(self._idle.items()))

    def take(self, nbytes: int, queue: Queue) -> Lease:
        """A block that `queue` may write at once."""
        size, lock = size_class(nbytes), self._backend.lock
        try:  # `with lock:`, written out to save its call
            lock.acquire()
            idle = self._idle.get(size)
            if idle is None:
                idle = self._idle[size] = []
            if idle and idle[-1].home is queue:
                block = idle.pop()
            else:
                block = self._recycle(idle, queue) or self._create(size, nbytes)
            lease = self._lease(block, idle, queue)
        except BaseException:
            lock.abandon()
            raise
        lock.release()
        return lease

    def retake(self, blocks: Sequence[Block], queue: Queue) -> list[Lease] | None:
        """Takes these very blocks, as a graph needs. It takes none unless all of them are idle."""

        def is_idle(block: Block) -> bool:
            return block in self._idle[block.size]

        def retaken(block: Block) -> Lease:
            idle = self._idle[block.size]
            idle.remove(block)
            return self._lease(block, idle, queue)

        with self._backend.lock:
            return list(map(retaken, blocks)) if all(map(is_idle, blocks)) else None

    @staticmethod
    def _lease(block: Block, idle: list[Block], queue: Queue) -> Lease:
        if block.write_mark is not queue.mark:
            for mark, _ in block.uses:
                queue.follow(mark)
            mark = queue.mark
            block.uses = {(mark, True): (block.address, block.address + block.size)}
            block.read_mark = block.write_mark = mark
        block.home = block.sole_user = queue
        block.lazy, block.causes = 0, NO_CAUSES
        return Lease(block, idle, queue)

    @staticmethod
    def _recycle(idle: list[Block], queue: Queue) -> Block | None:
        """Prefers a block that would not make this queue wait for another."""
        count = len(idle)
        for k in range(count - 1, max(count - _CROWD, 0) - 1, -1):
            block = idle[k]
            if block.home is queue or all(mark.done for mark, _ in block.uses):
                return idle.pop(k)
        return idle.pop(0) if count >= _CROWD else None

    def _create(self, size: int, nbytes: int) -> Block:
        backend = self._backend
        backend.check()
        if self.idle_bytes > backend.idle_limit:
            self.empty()
        block = backend.allocate(size)
        if block is None:
            self.reclaim()
            block = backend.allocate(size)
        if block is None:
            free, total = backend.memory()
            figures = {"free": free, "in all": total, "in gk's arrays": self.reserved}
            known = ", ".join(f"{n:,} {what}" for what, n in figures.items() if n is not None)
            if backend.allocation_limit is not None and size > backend.allocation_limit:
                known += f"; one array may take at most {backend.allocation_limit:,}"
            raise OutOfMemoryError(f"{backend.spec} cannot give {nbytes:,} bytes ({known})")
        self.reserved += size
        return block

    def reclaim(self) -> None:
        """Like `empty`, but it first frees what only garbage or unfinished work holds."""
        self._backend.foreign.drain()
        for queue in list(self._backend.busy):
            queue.drain()
        gc.collect()
        self.empty()

    def empty(self) -> None:
        """Gives all idle blocks back to the driver."""
        with self._backend.lock:
            blocks = []
            for idle in list(self._idle.values()):
                blocks += [idle.pop() for _ in range(len(idle))]
            for queue in {mark.queue for block in blocks for mark, _ in block.uses}:
                queue.drain()
            for block in blocks:
                self.reserved -= block.size
                self._backend.release(block)
