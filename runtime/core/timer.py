"""The runner that `gk.profile` puts in front of a queue."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ..dtypes import DType
from .array import Array
from .faults import Causes, FailureTable
from .layout import Shape
from .queue import Args, Arrays, Host, Queue, Runner, Step

if TYPE_CHECKING:
    from .backend import Backend

# Takes a step's name, its device, and the driver's events before and after the step.
Listener = Callable[[str, "Backend", Any, Any], None]


class Timer(Runner):
    """Passes everything on to a queue, with timed events around each step."""

    def __init__(self, queue: Queue, listeners: Sequence[Listener]) -> None:
        self.backend, self.queue, self._listeners = queue.backend, queue, listeners

    def fault_cell(self) -> Array:
        return self.queue.fault_cell()

    def allocate(self, dtype: DType, shape: Shape) -> Array:
        return self.queue.allocate(dtype, shape)

    def constant(self, host: Host) -> Array:
        return self.queue.constant(host)

    def fetch(self, cell: Array) -> bytes:
        return self.queue.fetch(cell)

    def submit(self, step: Step, name: str) -> None:
        start, end = self.queue.timed(step)
        for listener in self._listeners:
            listener(name, self.backend, start, end)

    def expect(self, table: FailureTable, prints: bool) -> None:
        self.queue.expect(table, prints)

    def using[T](
        self, reads: Arrays, writes: Arrays, work: Callable[..., T], args: Args = ()
    ) -> tuple[T, Causes]:
        return self.queue.using(reads, writes, work, args)
