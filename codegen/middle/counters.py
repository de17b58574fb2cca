"""Tests the range of a `while` loop's counters once, as `checks.hoist_ranges` does for a `for`.

A counter is an integer that the loop only moves one way, by constant steps, and that its condition
holds to a limit. So it stays between its first value and that limit:

    while a < end[u]:                   if a < end[u] and a >= 0 and end[u] <= n:
        x = item[a] if check(a) ...  ->     while a < end[u]: x = item[a] ...
        if x < y:                       else:
            a += 1                          (the loop as it was)

The copy also drops the checks whose subscripts do not change from turn to turn.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from ...dsl import ir
from ...dsl.ir import build, walk
from ...dsl.types import I32, I64, Scalar
from .. import low
from ..common.footprint import Effects, can_report
from ..common.simplify import map_blocks, map_own
from ..lowering.context import Context
from .values import conjuncts, is_arithmetic, is_collective, is_failure_test, test_of, unchecked

_LARGEST_STEP = 2**16  # so that sums of steps and offsets stay far from any type's limits
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


def hoist_counters(context: Context, body: ir.Block) -> ir.Block:
    if not context.tuned or not walk.holds(body, ir.Loop):
        return body
    changing = {getattr(memory, "family", None) for memory in Effects.of(body).writes}

    def visit(stmt: ir.Stmt) -> ir.Stmt | ir.Block:
        # A rolled loop is the copy that runs only after a failure.
        if isinstance(stmt, low.Rolled) or not walk.holds(stmt, low.Report):
            return stmt
        if isinstance(stmt, ir.Loop) and not walk.holds(stmt.body, ir.Loop):
            small = walk.size(stmt) <= context.choices.copied_nodes and not is_collective(stmt)
            if small and (both := _Copy(stmt, changing).versions()):
                context.notes.append("a `while` loop's range is checked once, before it")
                return both
        return map_blocks(stmt, lambda block: walk.map_children(block, visit))

    return walk.map_children(body, visit)


def _offset(expr: ir.Expr) -> tuple[ir.Expr, int]:
    """Splits `x + 1` into `x` and 1. It looks through casts from i32 to i64."""
    match expr:
        case ir.Op(name="cast", args=(inner,)) if (inner.type, expr.type) == (I32, I64):
            return _offset(inner)
        case (
            ir.Op(name="add" | "sub", args=(inner, ir.Const(value=step)))
            | ir.Op(name="add", args=(ir.Const(value=step), inner))
        ) if expr.type in (I32, I64) and abs(step) <= _LARGEST_STEP:
            base, more = _offset(inner)
            return base, more + (step if expr.name == "add" else -step)
    return expr, 0


def _wrapping(expr: ir.Expr) -> ir.Expr:
    """A sum may be known not to wrap only because of an `if` inside the loop."""

    def change(node: Any) -> Any:
        is_sum = isinstance(node, ir.Op) and node.name in ("add", "sub")
        return replace(node, exact=False) if is_sum else node

    return walk.rewrite(expr, change)


def _steps(loop: ir.Loop) -> dict[ir.Var, int]:
    """For each variable that moves only one way, the furthest that it can move in one turn."""
    moves: Counter[ir.Var] = Counter()
    others = {*walk.bound(loop)}
    others.update(s.var for s in walk.find(list(walk.find(loop, ir.For)), ir.Assign))
    for stmt in walk.find(loop, ir.Assign):
        base, step = _offset(stmt.value)
        if base is not stmt.var or base.type not in (I32, I64) or step * moves[stmt.var] < 0:
            others.add(stmt.var)
        moves[stmt.var] += step
    return {var: step for var, step in moves.items() if step and var not in others}


@dataclass(frozen=True)
class _Near:
    """A value that is from `least` to `most` above what `counter` was at the start of the turn."""

    counter: ir.Var
    least: int = 0
    most: int = 0

    def plus(self, least: int, most: int) -> _Near:
        return _Near(self.counter, self.least + least, self.most + most)


class _Copy:
    """Writes the copy of a loop, and gathers the tests that let it run."""

    def __init__(self, loop: ir.Loop, changing: set[object]) -> None:
        self.loop, self.changing, self.steps = loop, changing, _steps(loop)
        self.varying = Effects.of(loop).sets
        self.near: dict[ir.Expr, _Near] = {}
        # A counter's least and greatest value as a turn starts, each a value plus a constant.
        self.ends: dict[ir.Var, tuple[tuple[ir.Expr, int], ...]] = {}
        self.reached: list[_Near] = []  # values that must not wrap
        # The tests, in their order: of subscripts that do not change, which reading a limit may
        # rely on; that nothing wraps; and of the counters' ends.
        self.fixed: list[ir.Expr] = []
        self.room: list[ir.Expr] = []
        self.corners: list[ir.Expr] = []
        self.lets: list[ir.Stmt] = []

    def versions(self) -> ir.Block | None:
        before, loop = self._without_first_lets()
        match tuple(stmt for stmt in loop.body if not is_failure_test(stmt)):
            case (ir.If(then=(ir.Break(),), otherwise=()) as head, *rest):
                condition = head.condition
            case _:
                return None
        if not isinstance(condition, ir.Op) or condition.name != "not":
            return None
        if walk.holds(condition, ir.Call) or not self.steps:
            return None
        written, parts, needed = list(conjuncts(condition.args[0])), list[ir.Expr](), 0
        for count, part in enumerate(written, 1):
            part = self._without_checks(part)
            if limited := self._limit(part):
                part, needed = limited, count
            parts.append(part)
        head = replace(head, condition=build.op("not", build.all_of(parts)))
        body = (head, *self._block(tuple(rest), certain=True))
        if not needed or not (self.fixed or self.corners):
            return None
        for near in self.reached:
            least, most = self.ends[near.counter]
            self._fits(near.counter, least[0], min(least[1] + near.least, 0), upper=False)
            self._fits(near.counter, most[0], max(most[1] + near.most, 0), upper=True)
        # The limits are read only once the first turn's test has shown that the loop reads them.
        tests = [*map(unchecked, written[:needed]), *self.fixed, *self.room, *self.corners]
        if can_report(body):
            body = (*filter(is_failure_test, loop.body), *body)
        else:
            tests.insert(0, build.op("not", low.FAILED))
        fast = walk.fresh((*self.lets, replace(loop, body=body)))
        return (*before, ir.If(build.all_of(dict.fromkeys(tests)), fast, (loop,), span=loop.span))

    def _without_first_lets(self) -> tuple[ir.Block, ir.Loop]:
        """Moves out the values that the condition names first, as `k[i]` for `end[k[i]]`."""
        before: list[ir.Stmt] = []
        for stmt in (stmt for stmt in self.loop.body if not is_failure_test(stmt)):
            if not isinstance(stmt, ir.Let) or not self._is_invariant(stmt.value):
                break
            self.varying.remove(stmt.var)
            before.append(stmt)
        body = tuple(stmt for stmt in self.loop.body if stmt not in before)
        return tuple(before), replace(self.loop, body=body)

    def _is_invariant(self, expr: ir.Expr) -> bool:
        families = (getattr(load.buffer, "family", None) for load in walk.find(expr, ir.Load))
        steady = self.varying.isdisjoint(walk.names(expr)) and self.changing.isdisjoint(families)
        return steady and not walk.holds(expr, ir.Call, low.Report, low.Failed)

    def _limit(self, part: ir.Expr) -> ir.Expr | None:
        """If a part of the condition holds a counter to a limit, that part with the limit named."""
        if not isinstance(part, ir.Op) or part.name not in _MIRRORED:
            return None
        for name, (side, limit) in (part.name, part.args), (_MIRRORED[part.name], part.args[::-1]):
            counter, offset = _offset(side)
            step = self.steps.get(counter, 0) if isinstance(counter, ir.Var) else 0
            rises = name in ("lt", "le")
            if not step or rises != (step > 0) or counter in self.ends:
                continue
            if not self._is_invariant(limit):
                continue
            assert isinstance(counter, ir.Var)
            ends = (counter, 0), (limit, {"lt": -1, "gt": 1}.get(name, 0) - offset)
            self.ends[counter] = ends if rises else ends[::-1]
            self.near[counter] = _Near(counter)
            self.reached += (_Near(counter, k, k) for k in (0, offset, step, step + offset))
            self._fits(counter, counter, offset, upper=offset > 0)
            if not is_arithmetic(limit):
                self.lets.append(ir.Let(named := ir.Var(limit.type, f"{counter.name}_end"), limit))
                limit = named
            return build.op(name, side, limit)
        return None

    def _fits(self, counter: ir.Var, value: ir.Expr, offset: int, *, upper: bool) -> None:
        """Tests that `value + offset` does not pass one end of the counter's type."""
        assert isinstance(counter.type, Scalar) and isinstance(value.type, Scalar)
        end = counter.type.limits[upper] - offset
        if value.type.limits[0] < end < value.type.limits[1]:
            self.room.append(build.op("le" if upper else "ge", value, end))

    def _block(self, block: ir.Block, *, certain: bool = False) -> ir.Block:
        out = []
        for stmt in block:
            new = map_own(stmt, self._without_checks)
            out.append(map_blocks(new, self._block))
            if isinstance(stmt, ir.Let):
                self.near.pop(stmt.var, None)
                if near := self._near(stmt.value):
                    self.near[stmt.var] = near
            elif isinstance(stmt, ir.Assign) and stmt.var in self.ends:
                step = _offset(stmt.value)[1]
                moves = (step, step if certain else 0)
                self.near[stmt.var] = self.near[stmt.var].plus(min(moves), max(moves))
        return tuple(out)

    def _near(self, expr: ir.Expr) -> _Near | None:
        base, offset = _offset(expr)
        if base not in self.near:
            return None
        self.reached.append(self.near[base].plus(offset, offset))
        return self.reached[-1]

    def _without_checks(self, tree: Any) -> Any:
        def change(node: Any) -> Any:
            if getattr(node, "guard", None) == build.TRUE:
                return replace(node, guard=None)
            if (test := test_of(node)) is None:
                return node
            left = [part for part in conjuncts(test) if not self._take(part)]
            return build.select(build.all_of(left), build.TRUE, node.otherwise)

        return walk.rewrite(tree, change)

    def _take(self, test: ir.Expr) -> bool:
        """Moves `a < b` or `a >= b` ahead of the loop, for the value that is nearest to failing."""
        if not isinstance(test, ir.Op) or test.name not in ("lt", "ge"):
            return False
        at, bound = test.args
        if not self._can_move(bound):
            return False
        if near := self._near(at):
            upper = test.name == "lt"
            end, offset = self.ends[near.counter][upper]
            offset += near.most if upper else near.least
            self.corners.append(low.compare(test.name, low.add(end, offset), _wrapping(bound)))
        elif self._can_move(at):
            self.fixed.append(_wrapping(test))
        else:
            return False
        return True

    def _can_move(self, expr: ir.Expr) -> bool:
        """Whether it is the same in every turn, and safe without the `if`s around it."""
        base = _offset(expr)[0]
        return isinstance(base, ir.Var | ir.Const) and base not in self.varying
