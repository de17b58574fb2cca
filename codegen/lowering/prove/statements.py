"""Walks the statements in order, and learns what each loop and each test implies."""

from __future__ import annotations

from dataclasses import replace

from ....dsl import ir
from ....dsl.ir import build, walk
from ....dsl.ir.poly import Poly
from ....dsl.types import BOOL, U64, is_integer
from ... import low
from ...common.simplify import map_blocks, map_own
from .expressions import LARGE, Expressions, Value
from .ranges import Bound, fits

_MOST_BOUNDS = 16  # upper bounds that are compared when sizing an array


class Statements:
    def __init__(self, expressions: Expressions) -> None:
        self.expressions, self.integers = expressions, expressions.integers
        self.facts, self.ranges = expressions.facts, expressions.ranges

    def block(self, block: ir.Block) -> ir.Block:
        with self.ranges.scope():
            return walk.map_children(block, self._statement)

    def _statement(self, stmt: ir.Stmt) -> ir.Stmt | ir.Block:
        match stmt:
            case ir.Let():
                value, poly = self.expressions.expr(stmt.value)
                if not is_integer(stmt.var.type):
                    if stmt.var.type is BOOL and self.integers.is_steady(stmt.value):
                        self.expressions.conditions[stmt.var] = stmt.value
                    return replace(stmt, value=value)
                var = self.expressions.bind(
                    stmt.var, poly, narrow=self.expressions.narrows(value, poly)
                )
                return replace(stmt, var=var, value=low.to(value, var.type))
            case ir.If():
                return self._if(stmt)
            case ir.For():
                return self._for(stmt)
            case ir.Nest():
                counts = [self.expressions.expr(axis.count) for axis in stmt.axes]
                with self.ranges.scope():
                    axes = tuple(map(self._axis, stmt.axes, counts))
                    return replace(stmt, axes=axes, body=self.block(stmt.body))
            case ir.Alloc():
                return replace(stmt, shape=tuple(map(self._extent, stmt.shape)))
            case ir.Check():
                new = map_own(stmt, self.expressions.rewritten)
                if stmt.failure.kind != "assert":
                    self.expressions.assume(stmt.condition, True)
                return new
        guard = getattr(stmt, "guard", None)
        if guard is not None:
            return self.expressions.guarded(stmt, guard)  # type: ignore[no-any-return]
        return map_blocks(map_own(stmt, self.expressions.rewritten), self.block)

    def _if(self, stmt: ir.If) -> ir.Stmt:
        condition = self.expressions.expr(stmt.condition)[0]
        blocks = []
        for block, holds in ((stmt.then, True), (stmt.otherwise, False)):
            with self.ranges.scope():
                self.expressions.assume(stmt.condition, holds)
                blocks.append(self.block(block))
        # If one branch jumps away, the code after the `if` is reached only by the other.
        for block, holds in ((stmt.then, False), (stmt.otherwise, True)):
            if block and isinstance(block[-1], ir.Break | ir.Continue | ir.Return | low.Exit):
                self.expressions.assume(stmt.condition, holds)
        return replace(stmt, condition=condition, then=blocks[0], otherwise=blocks[1])

    def _axis(self, axis: ir.Axis, count: Value) -> ir.Axis:
        new, poly = count
        lower, upper = ((Poly.number(0),),), ((poly - 1,),)
        # A schedule may step a little past the count before it tests the index, so an i32 index
        # needs room to spare.
        roomy = self.ranges.interval(poly)[1] <= 2**30
        self.ranges.assume(poly - 1)
        var = self.expressions.bind(
            axis.var, self.ranges.define(axis.var, None, lower, upper), narrow=roomy
        )
        if poly in self.integers.clamped:
            self.ranges.assume(self.integers.clamped[poly] - 1 - Poly.atom(axis.var))
        return ir.Axis(var, low.to(new, var.type))

    def _for(self, stmt: ir.For) -> ir.Stmt | ir.Block:
        (start, first), (stop, last), (step, stride) = map(
            self.expressions.expr, (stmt.start, stmt.stop, stmt.step)
        )
        up = self.ranges.proves(stride - 1)
        down = not up and self.ranges.proves(-stride - 1)
        ends = (first, last + stride - (1 if up else -1))
        lower: tuple[Bound, ...] = (
            ((first,),) if up else ((last + 1,),) if down else ((first, last),)
        )
        upper: tuple[Bound, ...] = (
            ((last - 1,),) if up else ((first,),) if down else ((first, last),)
        )
        with self.ranges.scope():
            poly = self.ranges.define(stmt.var, None, lower, upper)
            if (up or down) and all(fits(self.ranges.interval(e), stmt.var.type) for e in ends):
                small = all(self.expressions.narrows(stmt.var, p) for p in (*ends, last, stride))
                var = self.expressions.bind(stmt.var, poly, narrow=small)
                if up or isinstance(step, ir.Const):
                    start, stop, step = (low.to(bound, var.type) for bound in (start, stop, step))
                    body = self.block(stmt.body)
                    return replace(stmt, var=var, start=start, stop=stop, step=step, body=body)
            self.expressions.bind(stmt.var, poly, narrow=False)
            counted = replace(stmt, start=start, stop=stop, step=step, body=self.block(stmt.body))
            return _count_turns(counted)

    def _extent(self, extent: ir.Expr) -> ir.Expr:
        """The extent of an array that an iteration makes.

        The host must reserve the memory. So an extent that only the device knows is replaced by an
        upper bound that the host knows, if there is one.
        """
        new, poly = self.expressions.expr(extent)
        most = self.ranges.interval(poly)[1]

        def clipped(size: ir.Expr) -> ir.Expr:
            # The host reserves the memory even if an `if` around the array rules this size out. So
            # the size is clipped to the values that can reach the array.
            return build.op("max", build.op("min", size, most), 0)

        if self.facts.is_host(new):
            return clipped(new)
        bounds = self.ranges.host_bounds(poly, upper=True, count=_MOST_BOUNDS)
        for bound in sorted(bounds, key=_is_loose):
            small = self.ranges.interval(bound)[1] <= 4 * LARGE
            if small or self.facts.ask(build.op("le", bound.expr(), 4 * LARGE)):
                return clipped(bound.expr())
        return new


def _is_loose(bound: Poly) -> bool:
    """Whether a bound seems to come from the greatest value of a type. It is then a last resort."""
    return any(abs(const.value) > 2**16 for const in walk.find(bound.expr(), ir.Const))


def _count_turns(loop: ir.For) -> ir.Block:
    """Rewrites a loop to count its turns in a u64, and to compute its index from the count.

    A plain C loop will not do if the step's sign is unknown, or if the index could wrap as it
    passes the end.
    """
    start, stop, step = (ir.Var(loop.var.type, name) for name in ("start", "stop", "step"))
    lets = map(ir.Let, (start, stop, step), (loop.start, loop.stop, loop.step))
    first, last, stride = (build.cast(var, U64) for var in (start, stop, step))

    def turns(runs: ir.Expr, gap: ir.Expr, by: ir.Expr) -> ir.Expr:
        count = build.op("add", build.op("floordiv", build.op("sub", gap, 1), by), 1)
        return build.select(runs, count, build.const(U64, 0))

    count = build.select(
        build.op("gt", step, 0),
        turns(build.op("lt", start, stop), build.op("sub", last, first), stride),
        turns(build.op("gt", start, stop), build.op("sub", first, last), build.op("neg", stride)),
    )
    turn, total = ir.Var(U64, "turn"), ir.Var(U64, "turns")
    value = build.cast(build.op("add", first, build.op("mul", turn, stride)), loop.var.type)
    zero, one = build.const(U64, 0), build.const(U64, 1)
    body = (ir.Let(loop.var, value), *loop.body)
    counted = replace(loop, var=turn, start=zero, stop=total, step=one, body=body)
    return (*lets, ir.Let(total, count), counted)
