"""A dry run of a host program: what it would launch, allocate and return."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...codegen.plan import FAULT_WORDS, Plan
from ..core.array import Array
from ..core.backend import Backend
from ..core.faults import NO_CAUSES, Causes, FailureTable
from ..core.layout import Shape, dense
from ..core.memory import Block
from ..core.queue import Args, Arrays, Host, Step
from ..dtypes import DType
from .host import HostProgram
from .launcher import Launches
from .loops import Explainer
from .pysource import quiet
from .variants import Lowered


@dataclass(frozen=True)
class Report:
    """What a call would do. `print` shows what fused, what did not, and why."""

    launches: int
    temporary_bytes: int  # the most that is held at one time, apart from the results
    text: str = field(repr=False)

    def __str__(self) -> str:
        return self.text


class _Waits(Exception):
    """Stops a dry run at a wait for the device, since the rest depends on data."""


class _Entry:
    """A dry run's lease. It logs an allocation when made, and a release when dropped."""

    def __init__(self, log: list[tuple[int, int]], size: int) -> None:
        self.log, self.number, self.size = log, len(log), size
        log.append((self.number, size))

    def __del__(self) -> None:
        self.log.append((self.number, -self.size))


class DryRun(Explainer):
    """Runs a host program with no device work. `results` is None if the program had to wait."""

    def __init__(
        self, backend: Backend, program: HostProgram, inputs: Sequence[Any], *, lowers: bool
    ) -> None:
        self.backend, self.queue, self.lowers = backend, backend.queue, lowers
        self.launches: dict[Lowered, dict[str, int]] = {}
        self.remarks = {}
        self._log: list[tuple[int, int]] = []
        self.results: tuple[Any, ...] | None = None
        token = quiet.set(True)
        try:
            self.results = program(self, *inputs)
        except _Waits:
            pass
        finally:
            quiet.reset(token)

    def fault_cell(self) -> Array:
        return unbacked(self.backend, np.dtype(np.int64), (FAULT_WORDS,))

    def allocate(self, dtype: DType, shape: Shape) -> Array:
        array = unbacked(self.backend, dtype, shape)
        array.lease = _Entry(self._log, array.nbytes)
        return array

    def constant(self, host: Host) -> Array:
        return unbacked(self.backend, host.dtype, host.shape)

    def fetch(self, cell: Array) -> bytes:
        raise _Waits

    def observe(self, lowered: Lowered, launches: Launches) -> None:
        counts = self.launches.setdefault(lowered, {})
        for entry, grid, _ in launches:
            threads = f"groups of {entry.threads}" if entry.threads else "work-items"
            line = f"{entry.name}: {' x '.join(map(str, grid))} {threads}"
            counts[line] = counts.get(line, 0) + 1

    def submit(self, step: Step, name: str) -> None:
        pass

    def expect(self, table: FailureTable, prints: bool) -> None:
        pass

    def using[T](
        self, reads: Arrays, writes: Arrays, work: Callable[..., T], args: Args = ()
    ) -> tuple[T, Causes]:
        return work(*args), NO_CAUSES

    def temporary_bytes(self) -> int:
        leases = (getattr(result, "lease", None) for result in self.results or ())
        kept = {lease.number for lease in leases if isinstance(lease, _Entry)}
        held = most = 0
        for number, change in self._log:
            held += 0 if number in kept else change
            most = max(most, held)
        return most

    def report(self, plan: Plan) -> Report:
        count = sum(sum(counts.values()) for counts in self.launches.values())
        size = self.temporary_bytes()
        launches = f"{count} launch{'' if count == 1 else 'es'}"
        lines = [f"{plan.kernel.name} on {self.backend.spec}: {launches}, {size:,} temporary bytes"]
        if self.results is None:
            lines[0] += ", up to its first wait for the device"
        for lowered, counts in self.launches.items():
            lines += [f"  {line}" + (f", {n} times" if n > 1 else "") for line, n in counts.items()]
            lines += [f"    {note}" for note in lowered.variant.notes]
        notes = (*plan.notes, *self.remarks)
        lines += [f"  {span}: {note}" if span else f"  {note}" for span, note in notes]
        return Report(count, size, "\n".join(lines))


def unbacked(backend: Backend, dtype: DType, shape: Shape) -> Array:
    """An array with no memory."""
    return Array.over(dense(backend, dtype, shape), Block(None, 0, 0), 0, None)
