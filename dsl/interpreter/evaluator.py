"""Expressions, and the addressing that loads share with stores."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .. import ir
from ..errors import BoundsError, located
from ..ir import ops
from ..ir.effects import Access
from ..ir.ops import Values
from ..span import Span
from ..types import Fixed, Scalar, Type, member_type
from . import batched
from .buffers import Place, Window
from .sanitizer import Sanitizer
from .tasks import Cell, Tasks

_TRUE = np.broadcast_to(True, 1)  # read-only


class Evaluator(ABC):
    """Evaluates an expression in just the tasks that reach it. A failed check raises at once."""

    def __init__(self, sanitizer: Sanitizer | None) -> None:
        self.sanitizer = sanitizer
        self.span: Span | None = None  # of the running statement
        self.callers: list[Span | None] = []
        # Keyed by `id`, as hashing a table is slow. Keeping the node stops its `id` being reused.
        self.constants: dict[int, tuple[ir.Const, Values]] = {}
        self.windows: dict[ir.Buffer, Window] = {}  # the latest of each buffer
        self.rules: dict[type, Callable[[Any, Tasks], Values]] = {
            ir.Var: lambda var, tasks: tasks.get(var),
            ir.Const: self.const,
            ir.Op: lambda op, tasks: self.apply(op.name, op.type, self.each(op.args, tasks)),
            ir.Select: self.select,
            ir.Make: lambda make, tasks: batched.make(make.type, self.each(make.items, tasks)),
            ir.Member: self.member,
            ir.Load: self.load,
            ir.Dim: lambda dim, tasks: self.window(dim.buffer, tasks).shape[dim.axis],
            ir.Stride: lambda step, tasks: (
                self.window(step.buffer, tasks).strides[step.axis] * step.buffer.type.dtype.itemsize
            ),
            ir.InBounds: self.in_bounds,
            ir.Call: lambda call, tasks: self.call(
                call.function, self.each(call.args, tasks), tasks.count
            ),
        }

    @abstractmethod
    def call(self, function: ir.Function, args: Sequence[Values], count: int) -> Values:
        """Runs a function in `count` tasks."""

    def value(self, expr: ir.Expr, tasks: Tasks) -> Values:
        return self.rules[type(expr)](expr, tasks)

    def each(self, exprs: Sequence[ir.Expr], tasks: Tasks) -> list[Values]:
        return [self.rules[type(expr)](expr, tasks) for expr in exprs]

    def apply(self, name: str, type: Type, args: Sequence[Values]) -> Values:
        assert isinstance(type, Scalar)
        result = ops.apply(name, type, args)
        self.computed(name, args, result)
        return result

    def computed(self, name: str, args: Sequence[Values], result: Values) -> None:
        if self.sanitizer:
            self.sanitizer.computed(name, args, result, [self.span, *reversed(self.callers)])

    def const(self, const: ir.Const, tasks: Tasks) -> Values:
        if id(const) not in self.constants:
            self.constants[id(const)] = const, batched.constant(const.type, const.value)
        return self.constants[id(const)][1]

    def window(self, buffer: ir.Buffer, tasks: Tasks) -> Window:
        table, window = tasks.get(buffer), self.windows.get(buffer)
        if window is None or window.table is not table:
            window = self.windows[buffer] = Window(table)
        return window

    def select(self, select: ir.Select, tasks: Tasks) -> Values:
        condition = self.value(select.condition, tasks)
        result = Cell(tasks)
        for side, chosen in ((select.then, condition), (select.otherwise, ~condition)):
            if those := tasks.where(chosen):
                result.write(those, self.value(side, those))
        return result.read(tasks)

    def in_bounds(self, test: ir.InBounds, tasks: Tasks) -> Values:
        index, shape = self.each(test.index, tasks), self.each(test.shape, tasks)
        task = batched.first_outside(index, shape)
        if task is not None:
            raise test.failure.error(batched.at_task([*index, *shape], task))
        return _TRUE

    def require_inside(self, name: str, index: Sequence[Values], shape: Sequence[Values]) -> None:
        """Raises a BoundsError for a subscript that is out of range, but had no guard."""
        task = batched.first_outside(index, shape)
        if task is not None:
            message = (
                f"unchecked index {batched.at_task(index, task)} is out of bounds for "
                f"{name} of shape {tuple(batched.at_task(shape, task))}"
            )
            raise BoundsError(located(self.span, message))

    def keys(self, type: Type, path: ir.Path, guard: ir.Expr | None, tasks: Tasks) -> batched.Keys:
        """Evaluates a guard, which raises an error unless it holds, and then the path's keys."""
        if guard is not None:
            self.value(guard, tasks)
        keys: list[str | Values] = []
        for key in path:
            if isinstance(key, str):
                keys.append(key)
            else:
                assert isinstance(type, Fixed)
                subscript = self.value(key, tasks)
                self.require_inside(f"a {type}", [subscript], [np.array([type.length], np.int64)])
                keys.append(subscript)
            type = member_type(type, key)
        return keys

    def member(self, member: ir.Member, tasks: Tasks) -> Values:
        whole = member.value
        if isinstance(whole, ir.Var):
            cell = tasks.frame.cell(whole)
        else:
            cell = Cell(tasks, self.value(whole, tasks))
        return cell.read(tasks, self.keys(whole.type, member.path, member.guard, tasks))

    def places(self, access: Access, tasks: Tasks) -> Iterator[tuple[Place, Tasks]]:
        """Where an access goes, and for which tasks. There is one place for each storage."""
        buffer = access.buffer
        keys = self.keys(buffer.type, access.path, access.guard, tasks)
        index = self.each(access.index, tasks)
        window = self.window(buffer, tasks)
        self.require_inside(f"'{buffer.name}'", index, window.shape)
        address = window.address(index)
        if not isinstance(access, ir.Load):
            address = batched.widen(address, tasks.count)
        for storage, rows in window.parts(tasks.frame.behind(buffer)):
            those = tasks if rows is None else tasks.pick(rows)
            own_keys = [s if isinstance(s, str) else batched.take(s, rows) for s in keys]
            place = Place(storage, batched.take(address, rows), own_keys)
            if self.sanitizer:
                own_index = [batched.take(subscript, rows) for subscript in index]
                self.sanitizer.access(access, access.span or self.span, place, own_index, those)
            yield place, those

    def load(self, load: ir.Load, tasks: Tasks) -> Values:
        result = Cell(tasks)
        for place, those in self.places(load, tasks):
            result.write(those, place.load())
        return result.read(tasks)
