"""Recording launches once, to replay them cheaply.

Recording only collects steps, so it may allocate and compile freely. The driver's graph is built
from the steps at the end.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import Self

from ...dsl.errors import Error
from ..core import faults, hooks, scope
from ..core.array import Array
from ..core.backend import Backend, Device, in_turn
from ..core.faults import NO_CAUSES, Causes, FailureTable, FaultRecord, blame, new_cell
from ..core.layout import Shape, dense
from ..core.locks import Lock
from ..core.memory import Block, size_class
from ..core.queue import UNREPLAYED, Args, Arrays, Host, Queue, Runner, Step, set_peer
from ..device import backend_for
from ..dtypes import DType

# Starting a graph costs as much as several of its launches. So a short graph that is replayed many
# times is repeated inside a longer one, of about this many steps.
_UNROLLED = 64


class _Loan:
    """The lease of a recorded temporary. Once it is dropped, later ones reuse its storage."""

    def __init__(self, storage: Array, spare: list[Array]) -> None:
        self.storage, self.spare = storage, spare

    def __del__(self) -> None:
        self.spare.append(self.storage)


class Recorder(Runner):
    """The runner inside `gk.record`. It collects steps and the arrays that they use."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.queue = scope.plain(backend)
        self._cell = new_cell(self.queue)
        self.steps: list[Step] = []
        self.on_host = False  # some step is the interpreter's, so no driver can capture them all
        self.tables: set[FailureTable] = set()
        self.prints = False
        # The arrays that the steps use, keyed by block and span. These lists keep the arrays alive,
        # and order each replay against other work.
        self.reads: dict[object, Array] = {}
        self.writes: dict[object, Array] = {}
        self._spare: dict[int, list[Array]] = {}
        self._hold(self._cell, self.writes)
        self.made: set[Block] = set()  # allocated during the recording
        self.outputs: set[Block] = set()  # made and written here, so only a replay fills them

    @staticmethod
    def _hold(array: Array, held: dict[object, Array]) -> Array:
        # Hold a temporary's storage and not its loan, or the storage could never be reused.
        kept = array.lease.storage if isinstance(array.lease, _Loan) else array
        held[kept.block, kept.low, kept.high] = kept
        return array

    def fault_cell(self) -> Array:
        return self._cell

    def allocate(self, dtype: DType, shape: Shape) -> Array:
        array = self.queue.allocate(dtype, shape)
        self.made.add(array.block)
        return self._hold(array, self.writes)

    def temporary(self, dtype: DType, shape: Shape) -> Array:
        layout = dense(self.backend, dtype, shape)
        size = size_class(layout.nbytes)
        spare = self._spare.setdefault(size, [])
        storage = spare.pop() if spare else self.allocate(self._cell.dtype, (size // 8,))
        self.outputs.add(storage.block)
        return Array.over(layout, storage.block, storage.address, _Loan(storage, spare))

    def constant(self, host: Host) -> Array:
        return self._hold(self.queue.constant(host), self.reads)

    def fetch(self, cell: Array) -> bytes:
        raise Error(
            "this kernel waits for a value from the device, which is not possible inside "
            "gk.record; its explain() says where"
        )

    def submit(self, step: Step, name: str) -> None:
        self.steps.append(step)

    def expect(self, table: FailureTable, prints: bool) -> None:
        self.prints |= prints
        if table.failures:
            self.tables.add(table)

    def using[T](
        self, reads: Arrays, writes: Arrays, work: Callable[..., T], args: Args = ()
    ) -> tuple[T, Causes]:
        self.backend.check()
        hooks.lazy.start_before(reads, writes)
        start = len(self.steps)
        for arrays, held in ((reads, self.reads), (writes, self.writes)):
            for array in arrays:
                self._hold(array, held)
        self.outputs |= self.made.intersection(array.block for array in writes)
        try:
            return work(*args), NO_CAUSES
        except BaseException:
            del self.steps[start:]
            raise


class Graph:
    """Launches that were recorded inside `with gk.record(device) as graph`."""

    def __init__(self, device: Device | str | None = None) -> None:
        self._backend = backend_for(device)
        self._recorder: Recorder | None = None
        self._bundles: dict[int, Step] = {}  # by how many times each runs the steps
        self._unreplayed: list[Block] = []
        self._record: FaultRecord | None = None  # the last replay's
        self._lock = Lock()

    def __enter__(self) -> Self:
        scope.not_recording("starting another recording")
        if self._recorder is not None:
            raise Error("this graph has been recorded; call gk.record again for another")
        hooks.lazy.start(everything=True)
        self._recorder = Recorder(self._backend)
        scope.enter(backend=self._backend, recorder=self._recorder)
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        recorder = self._recorder
        try:
            hooks.lazy.start(everything=True, runner=recorder)
        finally:
            scope.leave()
            if recorder is not None:
                self._unreplayed = list(recorder.outputs)
                self._guard()
        if kind is None and recorder is not None:
            self._reads = list(recorder.reads.values())
            self._writes = list(recorder.writes.values())
            self._bundle(recorder, 1)

    def _guard(self) -> None:
        """Makes any use of the results an error, until the first replay."""
        with self._backend.lock:
            for block in self._unreplayed:
                set_peer(block, UNREPLAYED)

    def _new_record(self, queue: Queue, cell: Array) -> FaultRecord:
        """A fault record for this thread and queue.

        The recorded launches always report in `cell`, so the last replay's record must move out of
        it.
        """
        if self._record is not None:
            self._record.vacate()
            queue.note((), (cell,))
        self._record = FaultRecord(queue, faults.calling_thread(), cell)
        return self._record

    def _bundle(self, recorder: Recorder, times: int) -> Step:
        if times not in self._bundles:
            bundle = in_turn if recorder.on_host else self._backend.bundle
            self._bundles[times] = bundle(recorder.steps * times)
        return self._bundles[times]

    def replay(self, times: int = 1) -> None:
        """Runs the launches on the present stream, `times` over, and returns at once."""
        recorder, count = self._recorder, operator.index(times)
        scope.not_recording("a replay")
        if recorder is None or not self._bundles:
            raise Error(
                "a graph can be replayed only after its `with` block has ended with no error"
            )
        if count < 0:
            raise ValueError(f"times is {count}, but it cannot be negative")
        hooks.lazy.start(everything=True)
        runner = scope.runner(self._backend)
        batch = max(_UNROLLED // max(len(recorder.steps), 1), 1)
        batches, rest = divmod(count, batch)
        rounds = [
            (self._bundle(recorder, size), n) for size, n in ((batch, batches), (1, rest)) if n
        ]

        def repeat(queue: Queue) -> None:
            if recorder.prints:
                sys.stdout.flush()
            record = self._record
            if recorder.tables and not (
                record
                and record.queue is queue
                and record.thread is faults.calling_thread()
                and not record.error
            ):
                record = self._new_record(queue, recorder.fault_cell())
            self._unreplayed = []
            try:
                for step, n in rounds:
                    for _ in range(n):
                        step(queue)
            finally:
                queue.printed |= recorder.prints
                if record is not None:
                    if not record.suspects:
                        queue.watch(record, recorder.tables)
                    # The cell is among the arrays written, so it has the same causes as the rest.
                    if not record.causes <= record.cell.block.causes:
                        blame(self._reads, self._writes, record.causes)

        if not count:
            return
        with self._lock:
            try:
                for block in self._unreplayed:
                    block.peer = None
                runner.using(self._reads, self._writes, runner.submit, (repeat, "(replay)"))
            finally:
                if self._unreplayed:  # the replay never started
                    self._guard()


def record(device: Device | str | None = None) -> Graph:
    """Inside `with gk.record(device) as graph`, launches are kept for `graph.replay`, not run."""
    return Graph(device)
