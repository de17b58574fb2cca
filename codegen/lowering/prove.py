"""Removes the bounds checks that cannot fail, and narrows integers to 32 bits where they fit.

The pass walks the code once, in order. It keeps the true value of each integer as a polynomial, and
tells `ranges.Ranges` what each loop and each test implies. At a subscript, it tries to prove `0 <=
index` and `index < extent`. For example:

    kernel gather(x: f32[n], k: i32[m], y: mut f32[m]):
        for i in parallel(m):
            y[i] = x[k[i]] + x[i]

- `y[i]` and `k[i]` are in bounds, because the loop gives `0 <= i < m`.
- `x[i]` is in bounds if `m <= n`. The host knows both, so it is asked, and the answer joins the
  variant's guard.
- Nothing is known of the value of `k[i]`. That check stays, as a test and a `low.Report`.

The same bounds serve three more ends:

- On a GPU, `i`, `m` and `n` become i32, once the host has said that the sizes are small.
- Arithmetic that cannot wrap is marked `exact`, so later passes and the C compiler may reorder it.
  A result that may wrap is not a polynomial of its operands, so it becomes a new unknown (an atom).
- Some operations get cheaper forms: see `_wrapped`, `_clipped` and `common.singles`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from ...dsl import ir
from ...dsl.ir import build, walk
from ...dsl.ir.effects import accesses
from ...dsl.ir.poly import Poly
from ...dsl.types import BOOL, I32, I64, U64, Scalar, is_integer
from .. import low
from ..common import singles
from ..common.footprint import Effects, Pairs, has_long_loop
from ..common.simplify import map_blocks, map_own
from .facts import Facts
from .ranges import Bound, Interval, Ranges, fits

_NEGATED = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}
_NARROWS = {"add", "sub", "mul", "neg", "abs", "min", "max", "floordiv", "mod", "and", "or", "xor"}
# A bound on the host's integers that leaves room in an i64 for arithmetic on them.
_LARGE = 2**44
_MOST_ASSUMED = 32  # comparisons, which is both ends of 16 axes
_MOST_SELECTS = 3  # conditional expressions, in a comparison that is assumed
_LONG_PERIOD = 64  # the least period that `_wrapped` plans for; more than a stencil's radius
_MOST_REPEATED = 12  # nodes
_MOST_BOUNDS = 16  # upper bounds that are compared when sizing an array

# An expression as rewritten, and its true value. The value is `_NONE` if it is not an integer.
Value = tuple[ir.Expr, Poly]
_NONE = Poly.number(0)


def prove(
    body: ir.Block, facts: Facts, overlapping: Pairs, *, narrow: bool, index_limit: int | None
) -> ir.Block:
    """Rewrites `body`. Integers become i32 only if `narrow` is set.

    `index_limit` is the first bound to try on the host's integers, or None if the launch is too
    large for it.
    """
    prover = _Prover(body, facts, overlapping, narrow)
    for var in _index_variables(body):
        if facts.is_host(var) and is_integer(var.type):
            prover.bound_host(var, index_limit)
    return prover.block(body)


def _index_variables(body: ir.Block) -> list[ir.Var]:
    """The variables on which subscripts, sizes and the bounds of loops depend.

    The host is asked only about these. Otherwise a value such as a random seed would choose between
    variants.
    """
    roots: list[object] = [access.index for access in accesses(body)]
    for node in walk.find(body, (ir.InBounds, ir.Axis, ir.Alloc, ir.View, ir.For)):
        roots.append((node.start, node.stop, node.step) if isinstance(node, ir.For) else node)
    found = walk.names(roots)
    for let in reversed(list(walk.find(body, ir.Let))):
        if let.var in found:
            found.update(walk.names(let.value))
    for test in walk.find(body, ir.Op):
        if test.name in _NEGATED and any(
            arg in found for arg in test.args if isinstance(arg, ir.Var)
        ):
            found.update({arg: None for arg in test.args if isinstance(arg, ir.Var)})
    return [name for name in found if isinstance(name, ir.Var)]


class _Prover:
    def __init__(self, body: ir.Block, facts: Facts, overlapping: Pairs, narrow: bool) -> None:
        self.facts, self.narrow = facts, narrow
        self.ranges = Ranges(facts)
        self.values: dict[ir.Var, Value] = {}
        self.conditions: dict[ir.Var, ir.Expr] = {}
        # Maps each `max(x, 0)` to `x`. Inside a loop with that count, the index is below `x` too.
        self.clamped: dict[Poly, Poly] = {}
        self.mutable = {stmt.var for stmt in walk.find(body, ir.Assign)}
        self.written = Effects.of(body).writes
        self.steady_memory = not walk.holds(body, ir.View) and not overlapping
        # A failure ends these functions' loops early, so two calls with the same arguments may give
        # different results.
        self.looping = {f for f in walk.functions(body) if has_long_loop(f.body)}

    def bound_host(self, var: ir.Var, index_limit: int | None) -> None:
        """Finds the tightest of a few ranges that holds a host's integer, by asking the host."""
        assert isinstance(var.type, Scalar)
        limits = var.type.limits
        tiers = [(0, index_limit - 1), (1 - index_limit, index_limit - 1)] if index_limit else []
        for low_end, high_end in (*tiers, (-_LARGE, _LARGE)):
            low_end, high_end = max(low_end, limits[0]), min(high_end, limits[1])
            tests = [build.op("ge", var, low_end), build.op("le", var, high_end)]
            if (low_end, high_end) == limits or self.facts.ask_all(tests):
                limits = low_end, high_end
                break
        poly = self.ranges.define(var, limits, lasting=True)
        new: ir.Expr = var
        if self._narrows(var, poly):
            new = low.to(self.facts.param(var.name, low.to(var, I32)), I64)
        self.values[var] = new, poly

    def _narrows(self, expr: ir.Expr, poly: Poly) -> bool:
        """Whether an i64 with this value should be computed as an i32."""
        if not self.narrow or expr.type is not I64:
            return False
        widened = isinstance(expr, ir.Op) and expr.name == "cast" and expr.args[0].type is I32
        return widened or fits(self.ranges.interval(poly), I32)

    def _stays_small(self, poly: Poly) -> bool:
        """Tries to prove that a value is within 2^30 of zero, and remembers it if so.

        Intervals alone cannot show that for `32 * tile` or `i * m + j`.
        """
        sides = (poly + 2**30, -poly + 2**30)
        if not all(map(self.ranges.proves, sides)):
            return False
        for side in sides:
            self.ranges.assume(side)
        return True

    def _bind(self, var: ir.Var, poly: Poly, *, narrow: bool) -> ir.Var:
        new = ir.Var(I32, var.name) if narrow and self.narrow and var.type is I64 else var
        self.values[var] = low.to(new, var.type), poly
        return new

    # Statements

    def block(self, block: ir.Block) -> ir.Block:
        with self.ranges.scope():
            return walk.map_children(block, self._statement)

    def _statement(self, stmt: ir.Stmt) -> ir.Stmt | ir.Block:
        match stmt:
            case ir.Let():
                value, poly = self.expr(stmt.value)
                if not is_integer(stmt.var.type):
                    if stmt.var.type is BOOL and self._is_steady(stmt.value):
                        self.conditions[stmt.var] = stmt.value
                    return replace(stmt, value=value)
                var = self._bind(stmt.var, poly, narrow=self._narrows(value, poly))
                return replace(stmt, var=var, value=low.to(value, var.type))
            case ir.If():
                return self._if(stmt)
            case ir.For():
                return self._for(stmt)
            case ir.Nest():
                counts = [self.expr(axis.count) for axis in stmt.axes]
                with self.ranges.scope():
                    axes = tuple(map(self._axis, stmt.axes, counts))
                    return replace(stmt, axes=axes, body=self.block(stmt.body))
            case ir.Alloc():
                return replace(stmt, shape=tuple(map(self._extent, stmt.shape)))
            case ir.Check():
                new = map_own(stmt, self._any)
                if stmt.failure.kind != "assert":
                    self._assume(stmt.condition, True)
                return new
        guard = getattr(stmt, "guard", None)
        if guard is not None:
            return self._guarded(stmt, guard)  # type: ignore[no-any-return]
        return map_blocks(map_own(stmt, self._any), self.block)

    def _if(self, stmt: ir.If) -> ir.Stmt:
        condition = self.expr(stmt.condition)[0]
        blocks = []
        for block, holds in ((stmt.then, True), (stmt.otherwise, False)):
            with self.ranges.scope():
                self._assume(stmt.condition, holds)
                blocks.append(self.block(block))
        # If one branch jumps away, the code after the `if` is reached only by the other.
        for block, holds in ((stmt.then, False), (stmt.otherwise, True)):
            if block and isinstance(block[-1], ir.Break | ir.Continue | ir.Return | low.Exit):
                self._assume(stmt.condition, holds)
        return replace(stmt, condition=condition, then=blocks[0], otherwise=blocks[1])

    def _axis(self, axis: ir.Axis, count: Value) -> ir.Axis:
        new, poly = count
        lower, upper = ((Poly.number(0),),), ((poly - 1,),)
        # A schedule may step a little past the count before it tests the index, so an i32 index
        # needs room to spare.
        roomy = self.ranges.interval(poly)[1] <= 2**30
        self.ranges.assume(poly - 1)
        var = self._bind(axis.var, self.ranges.define(axis.var, None, lower, upper), narrow=roomy)
        if poly in self.clamped:
            self.ranges.assume(self.clamped[poly] - 1 - Poly.atom(axis.var))
        return ir.Axis(var, low.to(new, var.type))

    def _for(self, stmt: ir.For) -> ir.Stmt | ir.Block:
        (start, first), (stop, last), (step, stride) = map(
            self.expr, (stmt.start, stmt.stop, stmt.step)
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
                small = all(self._narrows(stmt.var, p) for p in (*ends, last, stride))
                var = self._bind(stmt.var, poly, narrow=small)
                if up or isinstance(step, ir.Const):
                    start, stop, step = (low.to(bound, var.type) for bound in (start, stop, step))
                    body = self.block(stmt.body)
                    return replace(stmt, var=var, start=start, stop=stop, step=step, body=body)
            self._bind(stmt.var, poly, narrow=False)
            counted = replace(stmt, start=start, stop=stop, step=step, body=self.block(stmt.body))
            return _count_turns(counted)

    def _extent(self, extent: ir.Expr) -> ir.Expr:
        """The extent of an array that an iteration makes.

        The host must reserve the memory. So an extent that only the device knows is replaced by an
        upper bound that the host knows, if there is one.
        """
        new, poly = self.expr(extent)
        most = self.ranges.interval(poly)[1]

        def clipped(size: ir.Expr) -> ir.Expr:
            # The host reserves the memory even if an `if` around the array rules this size out. So
            # the size is clipped to the values that can reach the array.
            return build.op("max", build.op("min", size, most), 0)

        if self.facts.is_host(new):
            return clipped(new)
        bounds = self.ranges.host_bounds(poly, upper=True, count=_MOST_BOUNDS)
        for bound in sorted(bounds, key=_is_loose):
            small = self.ranges.interval(bound)[1] <= 4 * _LARGE
            if small or self.facts.ask(build.op("le", bound.expr(), 4 * _LARGE)):
                return clipped(bound.expr())
        return new

    # Conditions

    def _is_steady(self, expr: object) -> bool:
        """Whether `expr` has the same value wherever it is in scope.

        Only then does a fact that was learnt about it in one place hold in another.
        """
        for node in walk.walk(expr):
            if isinstance(node, ir.Var) and node in self.mutable:
                return False
            if isinstance(node, ir.Call) and node.function in self.looping:
                return False
            if isinstance(node, ir.Load) and (
                node.buffer in self.written or not self.steady_memory
            ):
                return False
        return True

    def _assume(self, condition: ir.Expr, holds: bool) -> None:
        """Learns what follows from `condition` being true, or false if `holds` is not set."""
        # Each operand of a chain of `and`s assumes all those before it, which takes quadratic time.
        # So only the last few comparisons are assumed.
        tests = list(islice(self._comparisons(condition, holds), _MOST_ASSUMED))
        for name, a, b in reversed(tests):
            # Assuming a comparison rewrites its operands again. That takes exponential time if they
            # hold nested conditional expressions, each of which assumes its own condition.
            if len(list(walk.find((a, b), ir.Select))) > _MOST_SELECTS:
                continue
            if self._is_steady((a, b)) and not walk.holds((a, b), ir.InBounds):
                self._assume_gap(name, self.expr(b)[1] - self.expr(a)[1])

    def _comparisons(
        self, condition: ir.Expr, holds: bool
    ) -> Iterator[tuple[str, ir.Expr, ir.Expr]]:
        """The comparisons of integers that follow from a condition, last first."""
        waiting, seen = [(condition, holds)], set()
        while waiting:
            condition, holds = waiting.pop()
            match condition:
                case ir.Var() if condition in self.conditions and (condition, holds) not in seen:
                    seen.add((condition, holds))
                    waiting.append((self.conditions[condition], holds))
                case ir.Op(name="not", args=(inner,)):
                    waiting.append((inner, not holds))
                case ir.Op(name="and" | "or") if holds == (condition.name == "and"):
                    waiting += ((part, holds) for part in condition.args)
                case ir.Select(otherwise=build.FALSE) if holds:
                    waiting += ((condition.condition, True), (condition.then, True))
                case ir.Select(then=build.TRUE) if not holds:
                    waiting += ((condition.condition, False), (condition.otherwise, False))
                case ir.InBounds() if holds:
                    for at, extent in zip(condition.index, condition.shape, strict=True):
                        waiting += (
                            (build.op("ge", at, 0), True),
                            (build.op("lt", at, extent), True),
                        )
                case ir.Op(args=(a, b)) if condition.name in _NEGATED and is_integer(a.type):
                    yield condition.name if holds else _NEGATED[condition.name], a, b

    def _assume_gap(self, name: str, gap: Poly) -> None:
        """Learns the comparison `name` of `a` with `b`, where `gap` is `b - a`."""
        if name == "ne":
            # `i != 0` says something only if 0 is an end of the range of `i`, which then shrinks.
            sides = [side - 1 for side in (gap, -gap) if self.ranges.proves(side)]
        else:
            table = {"lt": [gap - 1], "le": [gap], "gt": [-gap - 1], "ge": [-gap]}
            sides = table.get(name, [gap, -gap])
        for side in sides:
            self.ranges.assume(side)

    def _guarded(self, node: Any, guard: ir.Expr) -> Any:
        """Rewrites an access with a guard. Its subscripts are evaluated only if the guard holds."""
        new_guard = self.expr(guard)[0]
        bare = replace(node, guard=None)
        # The value is evaluated whether or not the guard holds, so its proofs must not assume the
        # guard.
        early = {"value": self._any(node.value)} if hasattr(node, "value") else {}
        with self.ranges.scope():
            self._assume(guard, True)
            places = {
                name: walk.map_children(getattr(node, name), self._any)
                for name in ("index", "path")
                if hasattr(node, name)
            }
        if getattr(node, "expected", None) is not None:
            early["expected"] = self._any(node.expected)
        return replace(
            bare, **early, **places, guard=None if new_guard == build.TRUE else new_guard
        )

    def _in_bounds(self, check: ir.InBounds) -> ir.Expr:
        """The tests of a bounds check that cannot be proved, with a report if one of them fails."""
        index, shape = list(map(self.expr, check.index)), list(map(self.expr, check.shape))
        tests = []
        for (at, poly), (extent, size) in zip(index, shape, strict=True):
            small = self._narrows(at, poly) and self._narrows(extent, size)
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

    def _any(self, node: ir.Node) -> ir.Node:
        return self.expr(node)[0] if isinstance(node, ir.Expr) else node

    def expr(self, expr: ir.Expr) -> Value:
        match expr:
            case ir.Const():
                return expr, Poly.number(expr.value) if is_integer(expr.type) else _NONE
            case ir.Var() if expr in self.values:
                return self.values[expr]
            case ir.InBounds():
                return self._in_bounds(expr), _NONE
            case ir.Select():
                return self._select(expr)
            case ir.Op():
                return self._operation(expr)
            case ir.Load() | ir.Member() if expr.guard is not None:
                return self._guarded(expr, expr.guard), self._atom(expr)
        return walk.map_children(expr, self._any), self._atom(expr)

    def _atom(
        self,
        expr: ir.Expr,
        interval: Interval | None = None,
        lower: tuple[Bound, ...] = (),
        upper: tuple[Bound, ...] = (),
    ) -> Poly:
        """A new unknown for the value of `expr`. Equal expressions share one if they are steady."""
        if not is_integer(expr.type):
            return _NONE
        atom = expr if self._is_steady(expr) else ir.Var(expr.type, "value")
        return self.ranges.define(atom, interval, lower, upper)

    def _select(self, expr: ir.Select) -> Value:
        condition = self.expr(expr.condition)[0]
        sides, intervals, lower, upper = [], [], [], []
        for side, holds in ((expr.then, True), (expr.otherwise, False)):
            with self.ranges.scope():
                self._assume(expr.condition, holds)
                new, poly = self.expr(side)
                sides.append(new)
                if is_integer(expr.type):
                    intervals.append(self.ranges.interval(poly))
                    lower += self.ranges.host_bounds(poly, upper=False)[:1]
                    upper += self.ranges.host_bounds(poly, upper=True)[:1]
        if not intervals:
            return build.select(condition, *sides), _NONE
        interval = min(i[0] for i in intervals), max(i[1] for i in intervals)
        bounds = [(tuple(found),) if len(found) == 2 else () for found in (lower, upper)]
        poly = self._atom(expr, interval, *bounds)
        type = I32 if self._narrows(expr, poly) else expr.type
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
            return build.refold(replace(expr, args=tuple(args))), self._atom(expr, interval)
        if expr.name in ("spread", "unravel"):
            return self._subscript(expr, polys)
        poly, exact = self._result(expr, polys) if is_integer(expr.type) else (_NONE, False)
        small = all(self._narrows(a, p) for a, p in operands)
        if expr.name == "cast":
            source = low.to(args[0], I32) if small else args[0]
            return build.cast(source, expr.type, exact=exact), poly
        if small and (expr.name in _NEGATED or expr.name in _NARROWS):
            grows = expr.name in ("add", "sub", "mul") and exact
            fitting = expr.type is BOOL or self._narrows(expr, poly)
            if fitting or (grows and self._stays_small(poly)):
                args = [low.to(arg, I32) for arg in args]
        elif expr.name == "min" and expr.type is I64 and fits(self.ranges.interval(polys[1]), I32):
            args = _clipped(args, self.ranges.interval(poly)) or args
        if expr.name == "mod" and (wrapped := self._wrapped(expr, args, polys)) is not None:
            return low.to(wrapped, expr.type), poly
        new = low.tidy(build.op(expr.name, *args, exact=exact))
        return (new if new.type is BOOL else low.to(new, expr.type)), poly

    def _wrapped(self, expr: ir.Op, args: list[ir.Expr], polys: list[Poly]) -> ir.Expr | None:
        """A remainder without a division, if the value is at most one period out of range.

        `(i + 1) % n` becomes `i + 1 - n if i + 1 >= n else i + 1`.
        """
        (value, period), (a, b), proves = args, polys, self.ranges.proves
        if b.constant is not None or self.facts.is_host(expr) or not all(map(_is_cheap, args)):
            return None
        near = (b - 1, a + b, b * 2 - 1 - a)
        # The host is asked only if the rewrite holds for every long period. Otherwise a value such
        # as a shift or a count of time steps would choose between variants.
        with self.ranges.scope():
            self.ranges.assume(b - _LONG_PERIOD)
            usual = all(proves(side, ask=False) for side in near)
        # A value with no such term may still be known only through another size, as `n // 2`.
        if not usual and not any(map(self.facts.is_host, a.atoms)):
            usual = proves(a + _LONG_PERIOD, ask=False) and proves(b + _LONG_PERIOD - a)
        if not usual or not all(map(proves, near)):
            return None
        new = value
        if not proves(a, ask=False):
            raised = build.op("add", value, period, exact=True)
            new = build.select(build.op("lt", value, 0), raised, new)
        if not proves(b - 1 - a, ask=False):
            lowered = build.op("sub", value, period, exact=True)
            new = build.select(build.op("ge", value, period), lowered, new)
        return new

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
        return new, self._atom(expr, None, ((Poly.number(0),),), ((polys[2] - 1,),))

    def _result(self, expr: ir.Op, polys: list[Poly]) -> tuple[Poly, bool]:
        """The value of an operation on integers, and whether it is exact.

        For an exact operation, C's own operator gives the right result.
        """
        ranges, name = self.ranges, expr.name
        assert isinstance(expr.type, Scalar)
        a, b = polys[0], polys[-1]
        (a_low, a_high), (b_low, b_high) = ranges.interval(a), ranges.interval(b)
        zero = (Poly.number(0),)
        if name in ("shl", "shr") and not 0 <= b_low <= b_high < expr.type.bits:
            return self._atom(expr), False
        if name == "shl" and b.constant is not None:
            scaled = a * (1 << b.constant)
            return scaled if fits(ranges.interval(scaled), expr.type) else self._atom(expr), False
        if (poly := Poly.apply(name, polys)) is not None:
            exact = fits(ranges.interval(poly), expr.type)
            return (poly, True) if exact else (self._atom(expr), False)
        if name in ("min", "max"):
            each, either = ((a,), (b,)), ((a, b),)
            # Only the first sight of the expression is recorded. If it is met again inside an `if`,
            # the value found for its operand may hold only there.
            first = not ranges.knows(expr)
            poly = self._atom(expr, None, *((either, each) if name == "min" else (each, either)))
            if name == "max" and b == 0 and first:
                self.clamped[poly] = a
            return poly, False
        if name == "abs" and a_low > expr.type.limits[0]:
            return self._atom(expr, None, (zero,), ((a, -a),)), False
        if name == "and" and (a_low >= 0 or b_low >= 0):
            caps = tuple((p,) for p, least in ((a, a_low), (b, b_low)) if least >= 0)
            return self._atom(expr, None, (zero,), caps), False
        if name in ("or", "xor") and min(a_low, b_low) >= 0:
            return self._atom(expr, (0, (1 << max(a_high, b_high).bit_length()) - 1)), False
        if name in ("popcount", "clz"):
            return self._atom(expr, (0, expr.type.bits)), False
        if name == "shr" and b.constant is not None:
            return self._quotient(expr, a, Poly.number(1 << b.constant)), False
        if name in ("floordiv", "mod") and ranges.proves(b - 1):
            if name == "floordiv":
                return self._quotient(expr, a, b), a_low >= 0
            return self._atom(expr, None, (zero,), ((b - 1,),)), a_low >= 0
        return self._atom(expr), False

    def _quotient(self, expr: ir.Op, a: Poly, divisor: Poly) -> Poly:
        """The value of `a // divisor`. A positive divisor keeps order, so bounds divide too."""
        ranges = self.ranges

        def divided(poly: Poly) -> Interval:
            least, most = ranges.interval(divisor)
            ends = [
                end // by for end in ranges.interval(poly) for by in (max(least, 1), max(most, 1))
            ]
            return min(ends), max(ends)

        def bounds(upper: bool) -> tuple[Bound, ...]:
            if not self.facts.is_host(divisor.expr()) or not fits(ranges.interval(divisor), I64):
                return ()
            return tuple(
                (ranges.host_value(build.op("floordiv", p.expr(), divisor.expr()), divided(p)),)
                for p in ranges.host_bounds(a, upper=upper)
            )

        return self._atom(expr, divided(a), bounds(False), bounds(True))


def _is_cheap(expr: ir.Expr) -> bool:
    """Whether `expr` is small and simple enough to be evaluated several times."""
    plain = all(isinstance(node, ir.Op | ir.Var | ir.Const) for node in walk.walk(expr))
    return plain and walk.size(expr) <= _MOST_REPEATED


def _is_loose(bound: Poly) -> bool:
    """Whether a bound seems to come from the greatest value of a type. It is then a last resort."""
    return any(abs(const.value) > 2**16 for const in walk.find(bound.expr(), ir.Const))


def _clipped(args: list[ir.Expr], interval: Interval) -> list[ir.Expr] | None:
    """The operands of `min` in `clip(int(x), low, high)`, with the float `x` converted to i32.

    A conversion saturates, so if the limits fit an i32, the result is the same as by way of an i64.
    """
    match args[0]:
        case ir.Op(name="max", args=(ir.Op(name="cast", args=(x,)), ir.Const() as least)):
            if not is_integer(x.type) and fits(interval, I32) and fits((least.value,) * 2, I32):
                floor = build.op("max", build.cast(x, I32), low.to(least, I32))
                return [floor, low.to(args[1], I32)]
    return None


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
