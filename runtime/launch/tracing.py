"""Running a loop's host code once, to get steps that can be repeated without it.

A loop's launches follow from its inputs alone: its host scalars, and its arrays' layouts and
addresses. So a trace suits every later run with the same inputs. The loop

    for t in range(steps):
        new = smooth(u)
        u = new

has a trace of three turns. The first reads the caller's array and writes a temporary A, the second
writes B, and the third writes A again. Now `u` is what it was after the first turn, so the trace
has a *lead* of one turn and a *cycle* of two.

A kept trace holds no array, apart from spilled arguments. Its temporaries go back to the pool after
each run, and the next run asks the pool for the same blocks.
"""

from __future__ import annotations

import struct
import sys
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ..core.array import Array
from ..core.backend import in_turn
from ..core.faults import FailureTable
from ..core.layout import Layout, Shape, dense
from ..core.memory import size_class
from ..core.queue import Host, Queue, Runner, Step
from ..dtypes import DType

# The values that a loop's body changes: arrays, and host scalars.
State = list[Any]
# A loop as generated Python. It takes a runner, the values of the index, the state, a list to which
# it adds the kept arrays at each checkpoint, and then its other inputs. It empties the state, so
# that the caller holds no array that the loop has replaced, and it returns the new state.
LoopCode = Callable[..., State]

MOST_STEPS = 4096
_MOST_TURNS = 16  # in a lead and a cycle together
_CHUNK = 128  # steps in a graph that repeats a cycle
_REPEATS = 6  # a graph that is launched this often has repaid the cost of building it
_MOST_PARTS = 16
# Graphs by which the host may lead the device. That is about as many launches as a driver queues,
# and it bounds the work that is left to do after Ctrl-C.
_AHEAD = 8

_float_bits = struct.Struct("d").pack


class Untraceable(Exception):
    """The loop waits, or has too many steps."""


class Loan:
    """The lease of a traced temporary. Once it is dropped, later ones reuse its storage."""

    def __init__(self, storage: Array, spare: list[Array]) -> None:
        self.storage, self.spare = storage, spare

    def __del__(self) -> None:
        self.spare.append(self.storage)


def identity(values: Iterable[Any]) -> tuple[Any, ...]:
    """All that launches can see of these values. A float is its bits, because of -0.0 and NaN."""
    return tuple(
        [
            (v.layout, v.address) if type(v) is Array else _float_bits(v) if type(v) is float else v
            for v in values
        ]
    )


class _Tracer(Runner):
    """Collects steps. It takes memory from `outer`, and holds it in `storage` and `constants`."""

    def __init__(self, outer: Runner) -> None:
        self.backend, self.queue, self._outer = outer.backend, outer.queue, outer
        self.steps: list[Step] = []
        self.tables: set[FailureTable] = set()
        self.prints = False
        self.storage: list[Array] = []
        self.constants: list[Array] = []
        self._spare: dict[int, list[Array]] = {}

    def fault_cell(self) -> Array:
        return self._outer.fault_cell()

    def allocate(self, dtype: DType, shape: Shape) -> Array:
        layout = dense(self.backend, dtype, shape)
        size = size_class(layout.nbytes)
        spare = self._spare.setdefault(size, [])
        if not spare:
            self.storage.append(self._outer.temporary(np.dtype(np.uint8), (size,)))
            spare.append(self.storage[-1])
        storage = spare.pop()
        return Array.over(layout, storage.block, storage.address, Loan(storage, spare))

    def constant(self, host: Host) -> Array:
        self.constants.append(self._outer.constant(host))
        return self.constants[-1]

    def fetch(self, cell: Array) -> bytes:
        raise Untraceable

    def submit(self, step: Step, name: str) -> None:
        if len(self.steps) >= MOST_STEPS:
            raise Untraceable
        self.steps.append(step)

    def expect(self, table: FailureTable, prints: bool) -> None:
        self.prints |= prints
        self.tables.add(table)


class _Place:
    """An array that holds no memory: where it lies, and which of a run's `owners` it is part of."""

    def __init__(self, array: Array, owners: Sequence[Any]) -> None:
        self._layout: Layout = array.layout
        self._address = array.address
        self._owner = next(
            k
            for k, owner in enumerate(owners)
            if type(owner) is Array
            and owner.block is array.block
            and (not array.nbytes or owner.low <= array.low <= array.high <= owner.high)
        )

    def array(self, owners: Sequence[Any]) -> Array:
        owner = owners[self._owner]
        return Array.over(self._layout, owner.block, self._address, owner.lease)


def _placed(values: Iterable[Any], owners: Sequence[Any]) -> State:
    return [_Place(v, owners) if type(v) is Array else v for v in values]


def restored(values: State, owners: Sequence[Any]) -> State:
    """A state from a trace, with its arrays in the memory of this run's `owners`."""
    return [v.array(owners) if type(v) is _Place else v for v in values]


class Trace:
    """A loop's steps, for some inputs.

    With `turns`, all of those are traced as one. Otherwise turns are traced one by one until the
    state repeats. `owners` has the inputs and the state, and the trace's temporaries are added to
    it. The caller holds that list for as long as it launches the steps.
    """

    def __init__(
        self,
        runner: Runner,
        code: LoopCode,
        state: State,
        inputs: Sequence[Any],
        owners: list[Any],
        turns: range | None = None,
    ) -> None:
        tracer = _Tracer(runner)
        self.turns: list[list[Step]] = []
        self.states = [_placed(state, owners)]  # before each turn, and after the last
        self.checkpoints: list[list[State]] = []  # the kept arrays at those of each turn
        self.lead = 1
        state, seen = list(state), [identity(state)]
        while True:
            start = len(tracer.steps)
            noted: list[State] = []
            state = code(tracer, turns or range(1), state, noted, *inputs)
            everything = [*owners, *tracer.storage]
            self.turns.append(tracer.steps[start:])
            self.states.append(_placed(state, everything))
            self.checkpoints.append([_placed(kept, everything) for kept in noted])
            if turns:
                break
            if identity(state) in seen:
                self.lead = seen.index(identity(state))
                break
            if len(seen) == _MOST_TURNS:
                raise Untraceable
            seen.append(identity(state))
        self.cycle = [step for turn in self.turns[self.lead :] for step in turn]
        self.tables, self.prints, self._constants = tracer.tables, tracer.prints, tracer.constants
        self._blocks = [array.block for array in tracer.storage]
        self._parts: dict[tuple[int, int], Step | None] = {}
        self.runs = 0
        owners += tracer.storage

    def take_storage(self, queue: Queue, owners: list[Any]) -> bool:
        """Adds the temporaries to `owners`, unless some of their memory has gone to other uses."""
        leases = queue.backend.pool.retake(self._blocks, queue)
        for lease in leases or ():
            layout = dense(queue.backend, np.dtype(np.uint8), (lease.block.size,))
            owners.append(Array.over(layout, lease.block, lease.block.address, lease))
        return leases is not None

    def like(self, turn: int) -> int:
        """The traced turn that this turn of the loop repeats."""
        period = len(self.turns) - self.lead
        return turn if turn <= self.lead else self.lead + (turn - self.lead) % period

    def checkpoint(self, number: int) -> State:
        """The kept arrays at a checkpoint. Every turn has the same number of those."""
        turn, within = divmod(number, len(self.checkpoints[0]))
        return self.checkpoints[self.like(turn)][within]

    def start(self, runner: Runner, step: Step, times: int = 1) -> None:
        """Submits a step that is made of this trace's, and tells the runner what it may report."""
        if self.prints:
            sys.stdout.flush()
        try:
            events: deque[object] = deque()
            for _ in range(times):
                runner.submit(step, "(loop)")
                if times > 2 * _AHEAD:
                    events.append(runner.queue.record_event(False))
                    if len(events) > _AHEAD:
                        runner.backend.await_event(events.popleft())
        finally:
            for table in self.tables:
                runner.expect(table, self.prints)

    def run(self, queue: Queue, count: int) -> State:
        """Starts the first `count` turns, and gives the state after them."""
        lead = min(count, self.lead)
        self._run_part(queue, 0, lead, 1)
        if self.cycle:
            chunk = (len(self.turns) - self.lead) * max(_CHUNK // len(self.cycle), 1)
            times, rest = divmod(count - lead, chunk)
            self._run_part(queue, lead, chunk, times)
            self._run_part(queue, lead, rest, 1)
        return self.states[self.like(count)]

    def _run_part(self, queue: Queue, first: int, count: int, times: int) -> None:
        """Starts some turns `times` over. Unless that is often, the first run builds no graph."""
        if not (count and times):
            return
        step = self._parts.get((first, count))
        if step is None:
            steps = [s for k in range(first, first + count) for s in self.turns[self.like(k)]]
            if times >= _REPEATS or (first, count) in self._parts:
                step = self._parts[first, count] = queue.backend.bundle(steps)
            else:
                if len(self._parts) >= _MOST_PARTS:
                    self._parts.clear()
                step, self._parts[first, count] = in_turn(steps), None
        self.start(queue, step, times)
