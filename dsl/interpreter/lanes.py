"""Which iterations are running, and where their variables are kept."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from .. import ir
from ..ir.ops import Values
from . import values
from .memory import Storage

Name = ir.Var | ir.Buffer


class Frame:
    """The variables of a kernel, of a call, or of a batch of a nest's iterations.

    In a batch, each lane of `outer` has `width` neighbouring lanes.
    """

    def __init__(self, outer: Lanes | None = None, width: int = 1) -> None:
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
            cell = self.cells[name] = Cell(Lanes(self, self.outer.count * self.width), value)
        return cell

    def behind(self, buffer: ir.Buffer) -> Sequence[Storage]:
        if buffer in self.storages or self.outer is None:
            return self.storages.get(buffer, ())
        return self.outer.frame.behind(buffer)


class Lanes:
    """At least one of a frame's lanes: those numbered `ids`, in rising order, or all."""

    __slots__ = ("count", "frame", "ids")

    def __init__(self, frame: Frame, count: int, ids: Values | None = None) -> None:
        self.frame = frame
        self.count = count
        self.ids = ids

    def pick(self, rows: Values) -> Lanes:
        if len(rows) == self.count:
            return self
        return Lanes(self.frame, len(rows), rows if self.ids is None else self.ids[rows])

    def where(self, condition: Values) -> Lanes | None:
        if len(condition) == 1:
            return self if condition[0] else None
        rows = np.flatnonzero(condition)
        return self.pick(rows) if len(rows) else None

    def pieces(self, size: int) -> Iterator[Lanes]:
        for start in range(0, self.count, size):
            yield self.pick(np.arange(start, min(start + size, self.count)))

    def rows_in(self, whole: Lanes) -> Values | None:
        """Where these lanes are among `whole`, which holds them all. None if they are the same."""
        if self.count == whole.count:
            return None
        assert self.ids is not None
        return self.ids if whole.ids is None else np.searchsorted(whole.ids, self.ids)

    def join(self, parts: Sequence[Lanes | None]) -> Lanes | None:
        """The union of parts of these lanes that do not overlap."""
        present = [part for part in parts if part is not None]
        if len(present) <= 1:
            return present[0] if present else None
        count = sum(part.count for part in present)
        if count == self.count:
            return self
        ids = np.concatenate([part.ids for part in present if part.ids is not None])
        return Lanes(self.frame, count, np.sort(ids, kind="stable"))

    def bind(self, name: Name, value: Values | None) -> None:
        self.frame.cells[name] = Cell(self, value)

    def get(self, name: Name) -> Values:
        return self.frame.cell(name).read(self)


class Cell:
    """A variable's value in the `lanes` that bound it. Any that use it are among those."""

    __slots__ = ("lanes", "private", "value")

    def __init__(self, lanes: Lanes, value: Values | None = None) -> None:
        self.lanes = lanes
        self.value = value
        self.private = False  # nothing else holds `value`, so it may change in place

    def read(self, lanes: Lanes, steps: values.Steps = ()) -> Values:
        assert self.value is not None, "a variable is read before it is assigned"
        rows = lanes.rows_in(self.lanes)
        if steps:
            return values.part(self.value, rows, steps)
        if rows is None:
            self.private = False
        return values.take(self.value, rows)

    def write(self, lanes: Lanes, value: Values, steps: values.Steps = ()) -> None:
        """With `steps`, the cell must hold a value already."""
        rows = lanes.rows_in(self.lanes)
        if self.value is None or (rows is None and not steps):
            if rows is None:
                self.value, self.private = value, False
                return
            self.value = value[:1]
        if not self.private:
            self.value, self.private = values.widen(self.value, self.lanes.count).copy(), True
        leading = np.arange(lanes.count) if rows is None else rows
        array, index = values.locate(self.value, [leading], steps)
        array[index] = value
