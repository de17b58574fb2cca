"""Rewrites expressions: drops the tests that are proved, and narrows the integers that fit."""

from __future__ import annotations

from dataclasses import replace
from itertools import islice
from typing import Any

from ....dsl import ir
from ....dsl.ir import build, walk
from ....dsl.ir.poly import Poly
from ....dsl.types import BOOL, I32, I64, Scalar, is_integer
from ... import low
from ...common import singles
from . import cheaper
from .conditions import NEGATED, assume_gap, comparisons
from .integers import NONE, Integers
from .ranges import fits

_NARROWS = {"add", "sub", "mul", "neg", "abs", "min", "max", "floordiv", "mod", "and", "or", "xor"}
# A bound on the host's integers that leaves room in an i64 for arithmetic on them.
LARGE = 2**44
_MOST_ASSUMED = 32  # comparisons, which is both ends of 16 axes
_MOST_SELECTS = 3  # conditional expressions, in a comparison that is assumed

# An expression as rewritten, and its true value. The value is `NONE` if it is not an integer.
Value = tuple[ir.Expr, Poly]


class Expressions:
    def __init__(self, integers: Integers, *, narrow: bool) -> None:
        self.integers, self.narrow = integers, narrow
        self.facts, self.ranges = integers.facts, integers.ranges
        self.values: dict[ir.Var, Value] = {}
        self.conditions: dict[ir.Var, ir.Expr] = {}

    def bound_host(self, var: ir.Var, index_limit: int | None) -> None:
        """Finds the tightest of a few ranges that holds a host's integer, by asking the host."""
        assert isinstance(var.type, Scalar)
        limits = var.type.limits
        tiers = [(0, index_limit - 1), (1 - index_limit, index_limit - 1)] if index_limit else []
        for low_end, high_end in (*tiers, (-LARGE, LARGE)):
            low_end, high_end = max(low_end, limits[0]), min(high_end, limits[1])
            tests = [build.op("ge", var, low_end), build.op("le", var, high_end)]
            if (low_end, high_end) == limits or self.facts.ask_all(tests):
                limits = low_end, high_end
                break
        poly = self.ranges.define(var, limits, lasting=True)
        new: ir.Expr = var
        if self.narrows(var, poly):
            new = low.to(self.facts.param(var.name, low.to(var, I32)), I64)
        self.values[var] = new, poly

    def narrows(self, expr: ir.Expr, poly: Poly) -> bool:
        """Whether an i64 with this value should be computed as an i32."""
        if not self.narrow or expr.type is not I64:
            return False
        widened = isinstance(expr, ir.Op) and expr.name == "cast" and expr.args[0].type is I32
        return widened or fits(self.ranges.interval(poly), I32)

    def bind(self, var: ir.Var, poly: Poly, *, narrow: bool) -> ir.Var:
        new = ir.Var(I32, var.name) if narrow and self.narrow and var.type is I64 else var
        self.values[var] = low.to(new, var.type), poly
        return new

    # Conditions

    def assume(self, condition: ir.Expr, holds: bool) -> None:
        """Learns what follows from `condition` being true, or false if `holds` is not set."""
        # Each operand of a chain of `and`s assumes all those before it, which takes quadratic time.
        # So only the last few comparisons are assumed.
        tests = list(islice(comparisons(condition, holds, self.conditions), _MOST_ASSUMED))
        for name, a, b in reversed(tests):
            # Assuming a comparison rewrites its operands again. That takes exponential time if they
            # hold nested conditional expressions, each of which assumes its own condition.
            if len(list(walk.find((a, b), ir.Select))) > _MOST_SELECTS:
                continue
            if self.integers.is_steady((a, b)) and not walk.holds((a, b), ir.InBounds):
                assume_gap(self.ranges, name, self.expr(b)[1] - self.expr(a)[1])

    def guarded(self, node: Any, guard: ir.Expr) -> Any:
        """Rewrites an access with a guard. Its subscripts are evaluated only if the guard holds."""
        new_guard = self.expr(guard)[0]
        bare = replace(node, guard=None)
        # The value is evaluated whether or not the guard holds, so its proofs must not assume the
        # guard.
        early = {"value": self.rewritten(node.value)} if hasattr(node, "value") else {}
        with self.ranges.scope():
            self.assume(guard, True)
            places = {
                name: walk.map_children(getattr(node, name), self.rewritten)
                for name in ("index", "path")
                if hasattr(node, name)
            }
        if getattr(node, "expected", None) is not None:
            early["expected"] = self.rewritten(node.expected)
        return replace(
            bare, **early, **places, guard=None if new_guard == build.TRUE else new_guard
        )

    def _in_bounds(self, check: ir.InBounds) -> ir.Expr:
        """The tests of a bounds check that cannot be proved, with a report if one of them fails."""
        index, shape = list(map(self.expr, check.index)), list(map(self.expr, check.shape))
        tests = []
        for (at, poly), (extent, size) in zip(index, shape, strict=True):
            small = self.narrows(at, poly) and self.narrows(extent, size)
            at, extent = (low.to(e, I32) if small else e for e in (at, extent))
            if not self.ranges.proves(poly):
                tests.append(build.op("ge", at, 0))
            if not self.ranges.proves(size - 1 - poly):
                tests.append(build.op("lt", at, extent))
        values = tuple(value for value, _ in (*index, *shape))
        return build.select(
            build.all_of(tests), build.TRUE, low.Report(BOOL, values, (), check.failure)
        )

    # Expressions

    def rewritten(self, node: ir.Node) -> ir.Node:
        return self.expr(node)[0] if isinstance(node, ir.Expr) else node

    def expr(self, expr: ir.Expr) -> Value:
        match expr:
            case ir.Const():
                return expr, Poly.number(expr.value) if is_integer(expr.type) else NONE
            case ir.Var() if expr in self.values:
                return self.values[expr]
            case ir.InBounds():
                return self._in_bounds(expr), NONE
            case ir.Select():
                return self._select(expr)
            case ir.Op():
                return self._operation(expr)
            case ir.Load() | ir.Member() if expr.guard is not None:
                return self.guarded(expr, expr.guard), self.integers.atom(expr)
        return walk.map_children(expr, self.rewritten), self.integers.atom(expr)

    def _select(self, expr: ir.Select) -> Value:
        condition = self.expr(expr.condition)[0]
        sides, intervals, lower, upper = [], [], [], []
        for side, holds in ((expr.then, True), (expr.otherwise, False)):
            with self.ranges.scope():
                self.assume(expr.condition, holds)
                new, poly = self.expr(side)
                sides.append(new)
                if is_integer(expr.type):
                    intervals.append(self.ranges.interval(poly))
                    lower += self.ranges.host_bounds(poly, upper=False)[:1]
                    upper += self.ranges.host_bounds(poly, upper=True)[:1]
        if not intervals:
            return build.select(condition, *sides), NONE
        interval = min(i[0] for i in intervals), max(i[1] for i in intervals)
        bounds = [(tuple(found),) if len(found) == 2 else () for found in (lower, upper)]
        poly = self.integers.atom(expr, interval, *bounds)
        type = I32 if self.narrows(expr, poly) else expr.type
        return low.to(build.select(condition, *(low.to(s, type) for s in sides)), expr.type), poly

    def _fits_f32(self, integer: ir.Expr) -> bool:
        poly, most = self.expr(integer)[1], singles.GREATEST_WHOLE
        return self.ranges.proves(poly + most) and self.ranges.proves(-poly + most)

    def _operation(self, expr: ir.Op) -> Value:
        wide = singles.candidate(expr)
        if wide and (single := singles.in_f32(wide, self._fits_f32, self.facts.ask)):
            return self.expr(single)
        operands = list(map(self.expr, expr.args))
        args, polys = [a for a, _ in operands], [p for _, p in operands]
        if not is_integer(expr.args[0].type) or expr.name == "bitcast":
            interval = (0, 1) if expr.args[0].type is BOOL else None
            return build.refold(replace(expr, args=tuple(args))), self.integers.atom(expr, interval)
        if expr.name in ("spread", "unravel"):
            return self._subscript(expr, polys)
        poly, exact = self.integers.result(expr, polys) if is_integer(expr.type) else (NONE, False)
        small = all(self.narrows(a, p) for a, p in operands)
        if expr.name == "cast":
            source = low.to(args[0], I32) if small else args[0]
            return build.cast(source, expr.type, exact=exact), poly
        if small and (expr.name in NEGATED or expr.name in _NARROWS):
            grows = expr.name in ("add", "sub", "mul") and exact
            fitting = expr.type is BOOL or self.narrows(expr, poly)
            if fitting or (grows and self.integers.stays_small(poly)):
                args = [low.to(arg, I32) for arg in args]
        elif expr.name == "min" and expr.type is I64 and fits(self.ranges.interval(polys[1]), I32):
            args = cheaper.clipped(args, self.ranges.interval(poly)) or args
        if expr.name == "mod":
            wrapped = cheaper.wrapped(self.ranges, self.facts, expr, args, polys)
            if wrapped is not None:
                return low.to(wrapped, expr.type), poly
        new = low.tidy(build.op(expr.name, *args, exact=exact))
        return (new if new.type is BOOL else low.to(new, expr.type)), poly

    def _subscript(self, expr: ir.Op, polys: list[Poly]) -> Value:
        """Expands `spread` (for broadcasting) and `unravel` (for reshaping) into arithmetic."""
        if expr.name == "spread":
            at, extent = expr.args
            single = build.op("eq", extent, 1)
            if self.facts.is_host(extent):
                return self.expr(build.index(0) if self.facts.ask(single) else at)
            return self.expr(build.select(single, build.index(0), at))
        flat, inner, extent = expr.args
        with self.ranges.scope():
            # An `unravel` is only ever evaluated for an element that exists.
            for known in (polys[0], polys[1] - 1, polys[2] - 1):
                self.ranges.assume(known)
            is_last = self.facts.ask(build.op("eq", inner, 1))
            digit = flat if is_last else build.op("floordiv", flat, inner)
            if not self.ranges.proves(polys[1] * polys[2] - 1 - polys[0]):
                digit = build.op("mod", digit, extent)
            new = self.expr(digit)[0]
        if digit is flat:
            return new, polys[0]
        return new, self.integers.atom(expr, None, ((Poly.number(0),),), ((polys[2] - 1,),))
