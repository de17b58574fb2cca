"""Bounds the integers inside a statement by ones that are known before it, to size tapes."""

from __future__ import annotations

from ... import ir
from ...ir import build, walk
from ...types import I64
from ..writer import ZERO

_OTHER = {"min": "max", "max": "min"}


def turns(loop: ir.For) -> ir.Expr:
    """The number of turns that a loop takes if nothing leaves it."""
    op = build.op
    start, stop, step = (build.cast(bound, I64) for bound in (loop.start, loop.stop, loop.step))

    def count(low: ir.Expr, high: ir.Expr, stride: ir.Expr) -> ir.Expr:
        length = op("sub", high, low)
        if build.value_of(stride) != 1:
            length = op("add", op("floordiv", op("sub", length, 1), stride), 1)
        return op("max", length, 0)

    rises = op("gt", step, 0)
    return build.select(rises, count(start, stop, step), count(stop, start, op("neg", step)))


class Bounds:
    """`mutable` has the variables from outside `tree` that may change."""

    def __init__(self, tree: object, mutable: set[ir.Var]) -> None:
        self._unknown = {*walk.bound(tree), *mutable}
        self._binders = {s.var: s for s in walk.find(tree, (ir.Let, ir.For, ir.Axis))}
        self._found: dict[tuple[ir.Expr, str], ir.Expr | None] = {}

    def size(self, expr: ir.Expr) -> ir.Expr | None:
        """An upper bound that is not negative, or None if there is none."""
        if self._is_known(expr):
            return expr
        most = self._limit(expr, "max")
        return most and build.op("max", most, 0)

    def _is_known(self, expr: ir.Expr) -> bool:
        plain = not walk.holds(expr, ir.Load, ir.InBounds)
        return plain and self._unknown.isdisjoint(walk.names(expr))

    def _limit(self, expr: ir.Expr, side: str) -> ir.Expr | None:
        """The greatest value if `side` is "max", and the least if it is "min"."""
        if (expr, side) not in self._found:
            found = expr if self._is_known(expr) else self._work_out(expr, side)
            self._found[expr, side] = found if walk.size(found) < ir.DEEPEST else None
        return self._found[expr, side]

    def _join(self, name: str, *limits: ir.Expr | None) -> ir.Expr | None:
        known = [limit for limit in limits if limit is not None]
        return build.op(name, *known) if len(known) == len(limits) else None

    def _work_out(self, expr: ir.Expr, side: str) -> ir.Expr | None:
        limit, join = self._limit, self._join
        if expr.type is not I64:
            return None
        match self._binders.get(expr) if isinstance(expr, ir.Var) else expr:
            case ir.Let(value=value):
                return limit(value, side)
            case ir.Axis(count=count):
                return ZERO if side == "min" else join("sub", limit(count, side), build.index(1))
            case ir.For(start=start, stop=stop, step=ir.Const(value=step)):
                if (step > 0) == (side == "min"):
                    return limit(start, side)
                return join("sub", limit(stop, side), build.index(1 if step > 0 else -1))
            case ir.Select(then=then, otherwise=otherwise):
                return join(side, limit(then, side), limit(otherwise, side))
            case ir.Op(name="add", args=(a, b)):
                return join("add", limit(a, side), limit(b, side))
            case ir.Op(name="sub", args=(a, b)):
                return join("sub", limit(a, side), limit(b, _OTHER[side]))
            case ir.Op(name="min" | "max" as name, args=(a, b)):
                both = join(name, limit(a, side), limit(b, side))
                return both or (None if name == side else limit(a, side) or limit(b, side))
            case ir.Op(name="floordiv", args=(a, ir.Const(value=k) as b)) if k > 0:
                return join("floordiv", limit(a, side), b)
            case ir.Op(name="mod", args=(_, b)) if self._is_known(b):
                return build.op(side, b, 0)
            case ir.Op(name="and", args=(_, ir.Const(value=mask) as b)) if mask >= 0:
                return b if side == "max" else ZERO
            case ir.Op(name="mul", args=(a, b)):
                ends = [[limit(each, end) for end in _OTHER] for each in (a, b)]
                corners = list(dict.fromkeys(join("mul", x, y) for x in ends[0] for y in ends[1]))
                known = [corner for corner in corners if corner is not None]
                return build.balanced(side, known, ZERO) if len(known) == len(corners) else None
        return None
