"""The true value of each integer, as a polynomial over atoms with bounds. It rewrites nothing."""

from __future__ import annotations

from ....dsl import ir
from ....dsl.ir import build, walk
from ....dsl.ir.poly import Poly
from ....dsl.types import I64, Scalar, is_integer
from ...common.footprint import Effects, Pairs, has_long_loop
from ..facts import Facts
from .ranges import Bound, Interval, Ranges, fits

NONE = Poly.number(0)  # stands for the value of what is not an integer


class Integers:
    def __init__(self, body: ir.Block, facts: Facts, overlapping: Pairs) -> None:
        self.facts, self.ranges = facts, Ranges(facts)
        # Maps each `max(x, 0)` to `x`. Inside a loop with that count, the index is below `x` too.
        self.clamped: dict[Poly, Poly] = {}
        self.mutable = {stmt.var for stmt in walk.find(body, ir.Assign)}
        self.written = Effects.of(body).writes
        self.steady_memory = not walk.holds(body, ir.View) and not overlapping
        # A failure ends these functions' loops early, so two calls with the same arguments may give
        # different results.
        self.looping = {f for f in walk.functions(body) if has_long_loop(f.body)}

    def is_steady(self, expr: object) -> bool:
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

    def atom(
        self,
        expr: ir.Expr,
        interval: Interval | None = None,
        lower: tuple[Bound, ...] = (),
        upper: tuple[Bound, ...] = (),
    ) -> Poly:
        """A new unknown for the value of `expr`. Equal expressions share one if they are steady."""
        if not is_integer(expr.type):
            return NONE
        atom = expr if self.is_steady(expr) else ir.Var(expr.type, "value")
        return self.ranges.define(atom, interval, lower, upper)

    def stays_small(self, poly: Poly) -> bool:
        """Tries to prove that a value is within 2^30 of zero, and remembers it if so.

        Intervals alone cannot show that for `32 * tile` or `i * m + j`.
        """
        sides = (poly + 2**30, -poly + 2**30)
        if not all(map(self.ranges.proves, sides)):
            return False
        for side in sides:
            self.ranges.assume(side)
        return True

    def result(self, expr: ir.Op, polys: list[Poly]) -> tuple[Poly, bool]:
        """The value of an operation on integers, and whether it is exact.

        For an exact operation, C's own operator gives the right result.
        """
        ranges, name = self.ranges, expr.name
        assert isinstance(expr.type, Scalar)
        a, b = polys[0], polys[-1]
        (a_low, a_high), (b_low, b_high) = ranges.interval(a), ranges.interval(b)
        zero = (Poly.number(0),)
        if name in ("shl", "shr") and not 0 <= b_low <= b_high < expr.type.bits:
            return self.atom(expr), False
        if name == "shl" and b.constant is not None:
            scaled = a * (1 << b.constant)
            return scaled if fits(ranges.interval(scaled), expr.type) else self.atom(expr), False
        if (poly := Poly.apply(name, polys)) is not None:
            exact = fits(ranges.interval(poly), expr.type)
            return (poly, True) if exact else (self.atom(expr), False)
        if name in ("min", "max"):
            each, either = ((a,), (b,)), ((a, b),)
            # Only the first sight of the expression is recorded. If it is met again inside an `if`,
            # the value found for its operand may hold only there.
            first = not ranges.knows(expr)
            poly = self.atom(expr, None, *((either, each) if name == "min" else (each, either)))
            if name == "max" and b == 0 and first:
                self.clamped[poly] = a
            return poly, False
        if name == "abs" and a_low > expr.type.limits[0]:
            return self.atom(expr, None, (zero,), ((a, -a),)), False
        if name == "and" and (a_low >= 0 or b_low >= 0):
            caps = tuple((p,) for p, least in ((a, a_low), (b, b_low)) if least >= 0)
            return self.atom(expr, None, (zero,), caps), False
        if name in ("or", "xor") and min(a_low, b_low) >= 0:
            return self.atom(expr, (0, (1 << max(a_high, b_high).bit_length()) - 1)), False
        if name in ("popcount", "clz"):
            return self.atom(expr, (0, expr.type.bits)), False
        if name == "shr" and b.constant is not None:
            return self._quotient(expr, a, Poly.number(1 << b.constant)), False
        if name in ("floordiv", "mod") and ranges.proves(b - 1):
            if name == "floordiv":
                return self._quotient(expr, a, b), a_low >= 0
            return self.atom(expr, None, (zero,), ((b - 1,),)), a_low >= 0
        return self.atom(expr), False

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

        return self.atom(expr, divided(a), bounds(False), bounds(True))
