"""Running the host program's loops: in Python, or as graphs where that repays building them.

`HostLoop` is for a loop that the host can run without waiting, and `GuardedLoop` for one that ends
on device data (see codegen/planning/guarded_loops.py). Both start in Python. On a device with
graphs they go on to trace the loop (see tracing.py), and they keep their traces for later calls.
Either way the same variants run, so the choice never changes a result.
"""

from __future__ import annotations

import itertools
import math
import operator
import sys
from abc import ABC
from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from ...dsl.errors import Error
from ...dsl.span import Span
from ..core import hooks, scope
from ..core.array import Array
from ..core.layout import Shape, dense
from ..core.locks import Lock
from ..core.memory import Block, size_class
from ..core.queue import Queue, Runner
from ..dtypes import DType
from .tracing import MOST_STEPS, LoopCode, State, Trace, Untraceable, identity, restored
from .variants import Observer

ENDLESS = range(sys.maxsize)  # the turns of a `while`

_MOST_TRACES = 16  # that one loop keeps
_MOST_KEYS = 256
_MOST_CAUTION = 32

# Tracing a turn costs about as much as running ten in Python. These say when that is repaid.
_FEWEST_TURNS = 8
_CYCLIC_TURNS, _CYCLIC_LAUNCHES = 64, 900  # of a cyclic loop, over all runs with the same inputs
_RUNS = 2  # earlier runs of any other host loop, with the same inputs
_REPAID = 8  # runs of a trace
_GUARDED_TURNS = 16
_LAST_RUN_SECONDS, _THIS_RUN_SECONDS = 2e-3, 50e-3  # that a guarded loop has taken

_WAIT_SECONDS = 150e-6  # about how long a wait leaves the device idle
_SKIPPED = 0.1  # about what the device spends on a turn after the loop's end, as a share of a turn
_MOST_NOTED = 16 << 20  # bytes of the arrays that are held for the checkpoints between two waits
_ROUND = 24  # steps between two tests of a graph's condition, which cost as much as several steps
_PATIENCE_SECONDS = 0.1  # a graph hands back to the host this often, so that Ctrl-C is seen

Key = tuple[Any, ...]


class Explainer(Observer, ABC):
    """A runner that is also told how each loop would run."""

    remarks: dict[tuple[Span | None, str], None]


class SameBlock:
    """Allocates a temporary outside a loop, in the block that it had last time if that is idle.

    A trace suits only the same addresses, and the pool alone would shuffle them from call to call.
    """

    def __init__(self) -> None:
        self._block: Block | None = None

    def __call__(self, q: Runner, dtype: DType, shape: Shape) -> Array:
        if not (q.backend.has_graphs and isinstance(q, Queue)):
            return q.temporary(dtype, shape)
        block, layout = self._block, dense(q.backend, dtype, shape)
        if block and block.home is q and block.size == size_class(layout.nbytes):
            if leases := q.backend.pool.retake([block], q):
                array = Array.over(layout, block, block.address, leases[0])
                array.read_mark = array.write_mark = q.mark
                return array
        array = q.temporary(dtype, shape)
        self._block = array.block
        return array


class _Loop:
    """A loop's code and its kept traces."""

    def __init__(self, code: LoopCode, span: Span | None) -> None:
        self._code, self._span = code, span
        self._traceable = True
        self._traces: list[tuple[Key, Trace]] = []  # the one that ran last is last
        # Multiplies the earlier runs that a trace needs. It grows when traces go to waste.
        self._caution = 1
        self._lock = Lock()

    @staticmethod
    def _key(queue: Queue, values: Sequence[Any]) -> Key:
        return queue, queue.fault_cell().address, identity(values)

    def _find(self, queue: Queue, key: Key, owners: list[Any]) -> Trace | None:
        with self._lock:
            usable = (
                (k, trace)
                for k, (known, trace) in reversed(list(enumerate(self._traces)))
                if known == key and trace.take_storage(queue, owners)
            )
            if (found := next(usable, None)) is None:
                return None
            k, trace = found
            self._traces.append(self._traces.pop(k))
            trace.runs += 1
            return trace

    def _make(self, key: Key, make: Callable[[], Trace]) -> Trace | None:
        """Makes a trace and keeps it. If that fails, the loop runs in Python."""
        try:
            trace = make()
        except MemoryError:
            pass
        except (Untraceable, Error, ValueError):
            # Nothing has been launched. If Python meets the error too, it raises it in its place.
            self._traceable = False
        else:
            with self._lock:
                self._traces.append((key, trace))
                if len(self._traces) > _MOST_TRACES and self._traces.pop(0)[1].runs < _REPAID:
                    self._caution = min(2 * self._caution, _MOST_CAUTION)
            return trace
        return None


class HostLoop(_Loop):
    """A loop with `launches` sites in its body. It is `cyclic` if no launch depends on the turn."""

    def __init__(self, code: LoopCode, span: Span | None, launches: int, cyclic: bool) -> None:
        super().__init__(code, span)
        self._launches, self._cyclic = launches, cyclic
        self._spent: dict[Key, int] = {}  # in Python: turns of a cyclic loop, or runs of another

    def __call__(self, q: Runner, turns: range, state: State, *inputs: Any) -> State:
        count = len(turns[: sys.maxsize])
        if isinstance(q, Queue):
            if q.backend.has_graphs and self._traceable and count >= _FEWEST_TURNS:
                return self._run(q, turns, count, state, inputs)
        elif isinstance(q, Explainer) and q.backend.has_graphs:
            q.remarks[self._span, self._remark(turns, count)] = None
        return self._code(q, turns, state, None, *inputs)

    def _remark(self, turns: range, count: int) -> str:
        if count < _FEWEST_TURNS:
            return "this loop stays in Python, because it is short"
        if self._cyclic:
            return "this loop runs as a graph, once it has taken enough turns to repay building one"
        reason = "its launches change from turn to turn"
        if self._fits(turns, count):
            return f"this loop becomes a graph only if a call is repeated, because {reason}"
        return f"this loop stays in Python, because {reason} and there are over {MOST_STEPS:,}"

    def _fits(self, turns: range, count: int) -> bool:
        return turns is ENDLESS or count * self._launches <= MOST_STEPS

    def _run(self, q: Queue, turns: range, count: int, state: State, inputs: Key) -> State:
        cyclic, owners = self._cyclic, [*inputs, *state]
        key = self._key(q, owners if cyclic else [turns, *owners])
        trace, spent = self._find(q, key, owners), self._spent.get(key, 0)
        if trace is None and self._repays(count, spent):
            self._spent.pop(key, None)
            whole = None if cyclic else turns
            trace = self._make(key, partial(Trace, q, self._code, state, inputs, owners, whole))
        if trace:
            return restored(trace.run(q, count if cyclic else 1), owners)
        del owners
        left = iter(turns)
        state = self._code(q, left, state, None, *inputs)
        taken = count - operator.length_hint(left) if turns is ENDLESS else count
        if cyclic or _FEWEST_TURNS <= taken <= MOST_STEPS // self._launches:
            if len(self._spent) >= _MOST_KEYS:
                self._spent.clear()
            self._spent[key] = spent + (count if cyclic else 1)
        return state

    def _repays(self, count: int, spent: int) -> bool:
        if not self._cyclic:
            return spent >= _RUNS * self._caution
        enough = max(_CYCLIC_TURNS, _CYCLIC_LAUNCHES // self._launches)
        return spent // self._caution + count >= enough


class _GuardedTrace(Trace):
    """A trace whose cycle the device repeats, for as long as the cell `running` is true."""

    def __init__(
        self,
        runner: Runner,
        code: LoopCode,
        state: State,
        inputs: Sequence[Any],
        owners: list[Any],
        running: Array,
    ) -> None:
        super().__init__(runner, code, state, inputs, owners)
        backend = runner.backend
        self.first = [step for turn in self.turns[: self.lead] for step in turn]
        steps = self.cycle * (1 if self.prints else max(_ROUND // max(len(self.cycle), 1), 1))
        if isinstance(runner, Queue):
            self.rest = backend.bundle([backend.repeat(runner, steps, running, _PATIENCE_SECONDS)])
        else:  # nothing waits for a recording, so nothing could start the loop again
            self.rest = backend.repeat(runner, steps, running, None)

    def begin(self, runner: Runner) -> None:
        for step in (*self.first, self.rest):
            self.start(runner, step)


class GuardedLoop(_Loop):
    """A loop that ends when the device clears a flag.

    `kept` has the positions in the state of the arrays that later code uses, and `Checkpoint`
    explains `copyable`. A `strict` loop takes one turn for each wait, because further turns would
    go on printing after a failure.
    """

    def __init__(
        self, code: LoopCode, span: Span | None, kept: list[int], copyable: bool, strict: bool
    ) -> None:
        super().__init__(code, span)
        self._kept, self._copyable, self._strict = kept, copyable, strict
        self._was_long = False

    def __call__(
        self, q: Runner, running: Array, passed: Array | None, state: State, *inputs: Any
    ) -> State:
        """Runs the loop to its end, and gives the kept arrays."""
        if isinstance(q, Explainer):
            q.remarks[self._span, self._remark(q)] = None
        elif q.backend.has_graph_loops and scope.recording() and not isinstance(q, Queue):
            return self._record(q, running, passed, state, inputs)
        # A profile must count no turn that the loop does not take.
        ahead = isinstance(q, Queue) and not self._strict
        noted = [[state[k] for k in self._kept]]  # the kept arrays at each checkpoint
        dropped = 0  # the checkpoints before those in `noted`
        done, batch, start, elapsed = 0, 1, 0.0, 0.0
        launching = 0.0  # the part of `elapsed` that the host spent starting turns
        looked = False  # for a graph, since the run became long; it also looks at the start
        while True:
            is_long = done >= _GUARDED_TURNS and elapsed >= _THIS_RUN_SECONDS
            if ahead and (not done or (is_long and not looked)):
                looked = is_long
                assert isinstance(q, Queue)
                owners = [*inputs, *state]
                if trace := self._graph(q, running, state, inputs, owners, is_long):
                    self._run_graph(q, trace, running)
                    number = self._count(q, passed) - dropped
                    if number < len(noted):
                        return noted[number] if self._kept else []
                    return restored(trace.checkpoint(number - len(noted)), owners)
                del owners
            before = perf_counter()
            state = self._code(q, range(batch), state, noted, *inputs)
            launching += perf_counter() - before if done else 0
            done += batch
            if not any(q.fetch(running)):
                break
            dropped += len(noted)
            noted = []
            start = start or perf_counter()  # the first turn also compiles, and follows other work
            elapsed = perf_counter() - start
            if ahead:
                batch = self._batch(done, max(launching, _SKIPPED * elapsed), state)
        self._was_long = done >= _GUARDED_TURNS and elapsed >= _LAST_RUN_SECONDS
        return noted[self._count(q, passed) - dropped] if self._kept else []

    def _remark(self, q: Runner) -> str:
        if self._strict:
            return "the host waits at each turn, because this loop prints and has checks"
        if q.backend.has_graph_loops:
            return "the host waits for this loop to end, but not at each turn: it becomes a graph"
        return "the host waits for this loop to end, and starts several turns for each wait"

    def _batch(self, done: int, wasted: float, state: State) -> int:
        """How many turns to start before the next wait.

        `done` turns after the loop's end would take `wasted` seconds. Over n turns, batches of b
        cost n / b waits and waste b / 2 turns. The sum is least when b is near the root of n times
        the cost of a wait in wasted turns.
        """
        best = done * math.sqrt(_WAIT_SECONDS / max(wasted, _WAIT_SECONDS))
        held = sum(state[k].nbytes for k in self._kept if state[k] is not None)
        return max(min(int(best), done // 2, _MOST_NOTED // max(held, 1), 256), 1)

    @staticmethod
    def _count(q: Runner, passed: Array | None) -> int:
        return -1 if passed is None else int(np.frombuffer(q.fetch(passed), np.int64)[0])

    def _graph(
        self, q: Queue, running: Array, state: State, inputs: Key, owners: list[Any], is_long: bool
    ) -> _GuardedTrace | None:
        """A kept trace, or a new one if this run or the last has been long."""
        wanted = is_long or self._was_long
        if not (q.backend.has_graph_loops and self._traceable and (wanted or self._traces)):
            return None
        key = self._key(q, owners)
        trace = self._find(q, key, owners)
        if trace is None and wanted:
            make = partial(_GuardedTrace, q, self._code, state, inputs, owners, running)
            trace = self._make(key, make)
        assert trace is None or isinstance(trace, _GuardedTrace)
        return trace

    def _run_graph(self, q: Queue, trace: _GuardedTrace, running: Array) -> None:
        start = perf_counter()
        trace.begin(q)
        while any(q.fetch(running)):
            trace.start(q, trace.rest)
        self._was_long = perf_counter() - start >= _LAST_RUN_SECONDS

    def _record(
        self, q: Runner, running: Array, passed: Array | None, state: State, inputs: Key
    ) -> State:
        """Records the loop. The host never learns where it ends, so the kept arrays are copied."""
        owners = [*inputs, *state]
        try:
            trace = _GuardedTrace(q, self._code, state, inputs, owners, running)
        except Untraceable:
            raise Error(
                f"{self._span}: gk.record cannot take this loop, because a check in it fails or "
                f"its turns have over {MOST_STEPS:,} launches"
            ) from None
        ends = [[state[k] for k in self._kept]]  # by the count in `passed`
        ends += [restored(kept, owners) for turn in trace.checkpoints for kept in turn]
        trace.begin(q)
        if all(identity(kept) == identity(ends[0]) for kept in ends):
            return ends[0]
        if not (self._copyable and all(map(_are_distinct, ends))):
            raise Error(
                f"{self._span}: gk.record cannot take this loop, because the number of its turns "
                "decides which array later code writes; assign in place, as in `u[:] = v`"
            )
        copies = [None if a is None else q.temporary(a.dtype, a.shape) for a in ends[-1]]
        lead = 1 + sum(map(len, trace.checkpoints[: trace.lead]))
        for number, kept in enumerate(ends):
            period = sys.maxsize if number < lead else len(ends) - lead
            for array, copy in zip(kept, copies, strict=True):
                if array is not None and copy is not None:
                    hooks.builtin_kernel("transfer_if")(array, copy, passed, number, period)
        return copies


def _are_distinct(kept: State) -> bool:
    return all(
        a is None or b is None or a.high <= b.low or b.high <= a.low
        for a, b in itertools.combinations(kept, 2)
    )
