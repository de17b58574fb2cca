"""Sets of running tasks, and the cells that hold their variables. `machine` says what a task is."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from .. import ir
from ..ir.ops import Values
from . import batched
from .buffers import Storage

Name = ir.Var | ir.Buffer


class Frame:
    """The variables of a kernel, of a call, or of a batch of a nest's iterations.

    In a batch, each task of `outer` has started `width` tasks, which are numbered consecutively.
    """

    def __init__(self, outer: Tasks | None = None, width: int = 1) -> None:
        self.outer = outer
        self.width = width
        self.cells: dict[Name, Cell] = {}
        self.storages: dict[ir.Buffer, Sequence[Storage]] = {}  # that each buffer may point into
        self.reducers: dict[ir.Var, ir.Reducer] = {}

    def cell(self, name: Name) -> Cell:
        cell = self.cells.get(name)
        if cell is None:
            assert self.outer is not None, f"{name.name} is not in scope"
            # A nest assigns nothing from outside itself, so this copy stays right.
            value = self.outer.get(name)
            if len(value) > 1 and self.width > 1:
                value = np.repeat(value, self.width, axis=0)
            cell = self.cells[name] = Cell(Tasks(self, self.outer.count * self.width), value)
        return cell

    def behind(self, buffer: ir.Buffer) -> Sequence[Storage]:
        """The storages that a buffer may point into."""
        if buffer in self.storages or self.outer is None:
            return self.storages.get(buffer, ())
        return self.outer.frame.behind(buffer)


class Tasks:
    """A non-empty set of a frame's tasks: those in the sorted `ids`, or all if that is None."""

    __slots__ = ("count", "frame", "ids")

    def __init__(self, frame: Frame, count: int, ids: Values | None = None) -> None:
        self.frame = frame
        self.count = count
        self.ids = ids

    def pick(self, rows: Values) -> Tasks:
        if len(rows) == self.count:
            return self
        return Tasks(self.frame, len(rows), rows if self.ids is None else self.ids[rows])

    def where(self, condition: Values) -> Tasks | None:
        if len(condition) == 1:
            return self if condition[0] else None
        rows = condition.nonzero()[0]
        return self.pick(rows) if len(rows) else None

    def pieces(self, size: int) -> Iterator[Tasks]:
        for start in range(0, self.count, size):
            yield self.pick(np.arange(start, min(start + size, self.count)))

    def rows_in(self, whole: Tasks) -> Values | None:
        """The positions of these tasks in the set `whole`, or None if the sets are equal."""
        if self.count == whole.count:
            return None
        assert self.ids is not None
        return self.ids if whole.ids is None else np.searchsorted(whole.ids, self.ids)

    def join(self, parts: Sequence[Tasks | None]) -> Tasks | None:
        """The union of disjoint subsets of these tasks."""
        present = [part for part in parts if part is not None]
        if len(present) <= 1:
            return present[0] if present else None
        count = sum(part.count for part in present)
        if count == self.count:
            return self
        ids = np.concatenate([part.ids for part in present if part.ids is not None])
        return Tasks(self.frame, count, np.sort(ids, kind="stable"))

    def bind(self, name: Name, value: Values | None) -> None:
        self.frame.cells[name] = Cell(self, value)

    def get(self, name: Name) -> Values:
        cell = self.frame.cells.get(name) or self.frame.cell(name)
        if cell.tasks.count == self.count and not cell.private and cell.value is not None:
            return cell.value  # what `read` would give, without its calls
        return cell.read(self)


class Cell:
    """A variable's value in each of the `tasks` that bound it. No other task may use it."""

    __slots__ = ("private", "tasks", "value")

    def __init__(self, tasks: Tasks, value: Values | None = None) -> None:
        self.tasks = tasks
        self.value = value
        self.private = False  # nothing else holds `value`, so it may change in place

    def read(self, tasks: Tasks, keys: batched.Keys = ()) -> Values:
        assert self.value is not None, "a variable is read before it is assigned"
        rows = tasks.rows_in(self.tasks)
        if keys:
            return batched.part(self.value, rows, keys)
        if rows is None:
            self.private = False
        return batched.take(self.value, rows)

    def write(self, tasks: Tasks, value: Values, keys: batched.Keys = ()) -> None:
        """Sets the value for these tasks. With `keys`, it sets part of an existing value."""
        rows = tasks.rows_in(self.tasks)
        if self.value is None or (rows is None and not keys):
            if rows is None:
                self.value, self.private = value, False
                return
            self.value = value[:1]
        if not self.private:
            self.value, self.private = batched.widen(self.value, self.tasks.count).copy(), True
        leading = np.arange(tasks.count) if rows is None else rows
        array, index = batched.locate(self.value, [leading], keys)
        array[index] = value
