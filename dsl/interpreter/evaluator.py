"""Expressions, and the addressing that loads share with stores."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .. import ir
from ..errors import BoundsError, excerpt
from ..ir import ops
from ..ir.effects import Access
from ..ir.ops import Values
from ..span import Span
from ..types import Fixed, Scalar, Type, member_type
from . import values
from .lanes import Cell, Lanes
from .memory import Place, Window
from .sanitizer import Sanitizer


class Evaluator(ABC):
    """An expression is evaluated only in the lanes that reach it. A failure is raised at once."""

    def __init__(self, sanitizer: Sanitizer | None) -> None:
        self.sanitizer = sanitizer
        self.span: Span | None = None  # of the running statement
        self.callers: list[Span | None] = []
        # By `id`, because hashing a table is slow. The node is kept so that its `id` stays its own.
        self.constants: dict[int, tuple[ir.Const, Values]] = {}
        self.rules: dict[type, Callable[[Any, Lanes], Values]] = {
            ir.Var: lambda var, lanes: lanes.get(var),
            ir.Const: self.const,
            ir.Op: lambda op, lanes: self.apply(op.name, op.type, self.each(op.args, lanes)),
            ir.Select: self.select,
            ir.Make: lambda make, lanes: values.make(make.type, self.each(make.items, lanes)),
            ir.Member: self.member,
            ir.Load: self.load,
            ir.Dim: lambda dim, lanes: Window(lanes.get(dim.buffer)).shape[dim.axis],
            ir.InBounds: self.in_bounds,
            ir.Call: lambda call, lanes: self.call(
                call.function, self.each(call.args, lanes), lanes.count
            ),
        }

    @abstractmethod
    def call(self, function: ir.Function, args: Sequence[Values], count: int) -> Values:
        """Runs a function in `count` lanes."""

    def value(self, expr: ir.Expr, lanes: Lanes) -> Values:
        return self.rules[type(expr)](expr, lanes)

    def each(self, exprs: Sequence[ir.Expr], lanes: Lanes) -> list[Values]:
        return [self.rules[type(expr)](expr, lanes) for expr in exprs]

    def apply(self, name: str, type: Type, args: Sequence[Values]) -> Values:
        assert isinstance(type, Scalar)
        result = ops.apply(name, type, args)
        self.computed(name, args, result)
        return result

    def computed(self, name: str, args: Sequence[Values], result: Values) -> None:
        if self.sanitizer:
            self.sanitizer.computed(name, args, result, [self.span, *reversed(self.callers)])

    def const(self, const: ir.Const, lanes: Lanes) -> Values:
        if id(const) not in self.constants:
            self.constants[id(const)] = const, values.constant(const.type, const.value)
        return self.constants[id(const)][1]

    def select(self, select: ir.Select, lanes: Lanes) -> Values:
        condition = self.value(select.condition, lanes)
        result = Cell(lanes)
        for side, chosen in ((select.then, condition), (select.otherwise, ~condition)):
            if those := lanes.where(chosen):
                result.write(those, self.value(side, those))
        return result.read(lanes)

    def in_bounds(self, test: ir.InBounds, lanes: Lanes) -> Values:
        index, shape = self.each(test.index, lanes), self.each(test.shape, lanes)
        lane = values.first_outside(index, shape)
        if lane is not None:
            raise test.failure.error(values.at_lane([*index, *shape], lane))
        return np.ones(1, bool)

    def require_inside(self, name: str, index: Sequence[Values], shape: Sequence[Values]) -> None:
        """Stops an access that no guard has stopped."""
        lane = values.first_outside(index, shape)
        if lane is not None:
            message = (
                f"unchecked index {values.at_lane(index, lane)} is out of bounds for "
                f"{name} of shape {tuple(values.at_lane(shape, lane))}"
            )
            lines = [f"{self.span}: {message}", *excerpt(self.span)] if self.span else [message]
            raise BoundsError("\n".join(lines))

    def steps(self, type: Type, path: ir.Path, guard: ir.Expr | None, lanes: Lanes) -> values.Steps:
        """Evaluates a guard, which raises unless it holds, and then the path that it guards."""
        if guard is not None:
            self.value(guard, lanes)
        steps: list[str | Values] = []
        for step in path:
            if isinstance(step, str):
                steps.append(step)
            else:
                assert isinstance(type, Fixed)
                subscript = self.value(step, lanes)
                self.require_inside(f"a {type}", [subscript], [np.array([type.length], np.int64)])
                steps.append(subscript)
            type = member_type(type, step)
        return steps

    def member(self, member: ir.Member, lanes: Lanes) -> Values:
        whole = member.value
        if isinstance(whole, ir.Var):
            cell = lanes.frame.cell(whole)
        else:
            cell = Cell(lanes, self.value(whole, lanes))
        return cell.read(lanes, self.steps(whole.type, member.path, member.guard, lanes))

    def places(self, access: Access, lanes: Lanes) -> Iterator[tuple[Place, Lanes]]:
        """Where an access goes: one place, unless the lanes' views are of different arrays."""
        buffer = access.buffer
        steps = self.steps(buffer.type, access.path, access.guard, lanes)
        index = self.each(access.index, lanes)
        window = Window(lanes.get(buffer))
        self.require_inside(f"'{buffer.name}'", index, window.shape)
        address = window.address(index)
        if not isinstance(access, ir.Load):
            address = values.widen(address, lanes.count)
        for storage, rows in window.parts(lanes.frame.behind(buffer)):
            those = lanes if rows is None else lanes.pick(rows)
            own_steps = [s if isinstance(s, str) else values.take(s, rows) for s in steps]
            place = Place(storage, values.take(address, rows), own_steps)
            if self.sanitizer:
                own_index = [values.take(subscript, rows) for subscript in index]
                self.sanitizer.access(access, access.span or self.span, place, own_index, those)
            yield place, those

    def load(self, load: ir.Load, lanes: Lanes) -> Values:
        result = Cell(lanes)
        for place, those in self.places(load, lanes):
            result.write(those, place.load())
        return result.read(lanes)
