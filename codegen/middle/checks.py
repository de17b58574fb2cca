"""Makes the checks that could not be proved cheap. It runs on an entry point's finished code.

A check is `test or report(...)`. Three rules apply, in this order:

- A test that is linear in a loop's index is made once, at the two ends of the loop's range. If it
  passes, a copy of the loop without that check runs; if not, the loop runs as it was.
- A check that repeats an earlier one reuses its outcome.
- On a GPU, the branch to a report stops later loads from starting early. So in a stretch of code
  with several checks, a check only marks its thread as failed. If that has happened by the end,
  the stretch's subscripts are worked out again with reports, to find the first that was wrong:

      for k in range(a, b):                    for k in range(a, b):
          j = col[k]                               j = col[k]
          s += x[j] if check(j) else 0    ->       s += x[j] if j < m or mark() else 0
                                               if marked:
                                                   for k in range(a, b): check(col[k])
"""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import groupby
from typing import Any

from ...dsl import ir
from ...dsl.ir import build, walk
from ...dsl.ir.effects import accesses
from ...dsl.ir.poly import Poly
from ...dsl.ir.scoping import header
from ...dsl.types import BOOL
from .. import low
from ..common.footprint import Effects, can_report, escapes, prints
from ..common.simplify import clean, map_blocks, map_own, prune
from ..lowering.context import Context
from .values import (
    Lets,
    certain_length,
    conjuncts,
    is_collective,
    is_failure_test,
    map_certain,
    outside,
    test_of,
    unchecked,
)

_FEWEST_TURNS = 8  # that are worth a second copy of a loop
_FEWEST_LOADS = 3  # checked ones that are worth a replay; a load in a loop counts as this many


# Ranges


def hoist_ranges(context: Context, body: ir.Block) -> ir.Block:
    if not context.tuned or not walk.holds(body, low.Report):
        return body
    mutable = {stmt.var for stmt in walk.find(body, ir.Assign)}

    def visit(block: ir.Block) -> ir.Block:
        out: list[ir.Stmt] = []
        for stmt in block:
            if not walk.holds(stmt, low.Report):
                out.append(stmt)
            elif isinstance(stmt, ir.For):
                out += versions(stmt)
            else:
                out.append(map_blocks(stmt, visit))
        return tuple(out)

    def versions(loop: ir.For) -> ir.Block:
        lets: list[ir.Stmt] = []

        def name(bound: ir.Expr, role: str) -> ir.Expr:
            if isinstance(bound, ir.Const | ir.Var) and bound not in mutable:
                return bound
            lets.append(ir.Let(var := ir.Var(bound.type, f"{loop.var.name}_{role}"), bound))
            return var

        named = replace(loop, start=name(loop.start, "start"), stop=name(loop.stop, "stop"))
        ends = _Ends(named, mutable)
        small = walk.size(loop) <= context.choices.copied_nodes and not is_collective(loop)
        fast = ends.unchecked(named, ()) if small else named
        if not ends.tests or ends.turns < _FEWEST_TURNS:
            return (map_blocks(loop, visit),)
        context.notes.append(f"the range of `{loop.var.name}` is checked once, before its loop")
        slow = _rolled((_ending_on_failure(named),))
        condition = build.all_of([*ends.runs, *ends.tests])
        return (*lets, ir.If(condition, (map_blocks(fast, visit),), slow, span=loop.span))

    return visit(body)


def _ending_on_failure(loop: ir.For) -> ir.For:
    """A range that has failed its test may come from corrupt data, and have 2^31 turns."""
    if _turns(loop) < math.inf or any(map(is_failure_test, loop.body)):
        return loop
    label = loop.label or ir.Label()
    return replace(loop, label=label, body=(ir.If(low.FAILED, (ir.Break(label),)), *loop.body))


def _rolled(block: ir.Block) -> ir.Block:
    """Code that runs only after a failure, kept small.

    A loop that indexes a thread's arrays stays unrolled, or they could not live in registers.
    """

    def change(node: Any) -> Any:
        if not isinstance(node, ir.For):
            return node
        places = [a.index for a in accesses(node) if getattr(a.buffer, "space", "") == "private"]
        places += (part.path for part in walk.find(node, (ir.Member, ir.Assign)))
        needed = walk.names(places)
        for let in reversed(list(walk.find(node, ir.Let))):
            needed |= walk.names(let.value) if let.var in needed else {}
        if node.var in needed and _turns(node) < math.inf:
            return node
        return low.rolled((node,))

    return walk.rewrite(block, change)


def _turns(loop: ir.For) -> float:
    start, stop = build.value_of(loop.start), build.value_of(loop.stop)
    return math.inf if start is None or stop is None else stop - start


class _Ends:
    """Takes checks out of a loop and of the loops directly inside it, and tests their corners."""

    def __init__(self, loop: ir.For, mutable: set[ir.Var]) -> None:
        self.region, self.mutable = (loop,), mutable
        self.runs: dict[ir.Expr, None] = {}  # each loop has a turn, so that its corners exist
        self.tests: dict[ir.Expr, None] = {}
        self.turns = 0.0  # the most that a removed check would have run
        self.bounded: set[ir.Var] = set()

    def unchecked(self, loop: ir.For, around: tuple[ir.For, ...]) -> ir.For:
        start, stop = (outside(end, self.region, self.mutable) for end in (loop.start, loop.stop))
        if start is None or stop is None or build.value_of(loop.step) != 1:
            return loop
        around = (*around, replace(loop, start=start, stop=stop))

        def change(node: Any) -> Any:
            if (test := test_of(node)) is None:
                return node
            left = [part for part in conjuncts(test) if not self._take(part, around)]
            return build.select(build.all_of(left), build.TRUE, node.otherwise)

        length, body = certain_length(loop.body), []
        for stmt in loop.body[:length]:
            new = map_certain(stmt, change)
            body.append(self.unchecked(new, around) if isinstance(new, ir.For) else new)
        if loop.var in self.bounded:  # by an array's length, so it ends soon enough anyway
            body = [stmt for stmt in body if not is_failure_test(stmt)]
        return replace(loop, body=(*body, *loop.body[length:]))

    def _take(self, comparison: ir.Expr, loops: tuple[ir.For, ...]) -> bool:
        """Tests `a < b` or `a >= b` in the turn where it is nearest to failing, if it can."""
        indices = {loop.var for loop in loops}
        test = outside(comparison, self.region, self.mutable, indices)
        if not isinstance(test, ir.Op) or test.name not in ("lt", "ge"):
            return False
        a, b = (Poly.of(side, wrapping=False) for side in test.args)
        margin = b - a if test.name == "lt" else a - b
        corner, rising = {}, set()
        for loop in loops:
            slope, margin = margin.split(loop.var) or (Poly.atom(loop.var), margin)
            if slope.constant is None:
                return False
            corner[loop.var] = low.sub(loop.stop, 1) if slope.constant < 0 else loop.start
            rising |= {loop.var} if slope.constant < 0 else set()
        if not indices.isdisjoint(walk.find(margin.atoms, ir.Var)):
            return False
        corner = {var: low.to(value, var.type) for var, value in corner.items()}
        at_corner = walk.rewrite(walk.substitute(test, corner), low.refold)
        self.tests[at_corner] = None
        self.runs |= dict.fromkeys(low.compare("lt", loop.start, loop.stop) for loop in loops)
        self.turns = max(self.turns, math.prod(map(_turns, loops)))
        self.bounded |= rising
        return True


# Repeats


def share_checks(body: ir.Block) -> ir.Block:
    """Names the outcome of each check that a later one repeats."""
    if len(list(walk.find(body, low.Report))) < 2:
        return body
    lets = Lets(body)

    def key(node: object) -> frozenset[object] | None:
        test = test_of(node)
        if test is None or not lets.is_steady(test):
            return None
        return frozenset(
            (part.name, *map(lets.poly, part.args)) if isinstance(part, ir.Op) else part
            for part in conjuncts(test)
        )

    def visit(block: ir.Block, outer: dict[object, ir.Var]) -> ir.Block:
        done, out = dict(outer), list[ir.Stmt]()

        def reuse(node: Any) -> Any:
            return done.get(key(node), node)

        def name(node: Any) -> Any:
            if (found := key(node)) is None:
                return node
            if found not in done:
                done[found] = ir.Var(BOOL, "in_range")
                out.append(ir.Let(done[found], node, span=stmt.span))
            return done[found]

        for stmt in block:
            if walk.holds(stmt, low.Report):
                # A check that cannot be named might have to report before one that can.
                checks = (n for n in walk.walk(header(stmt)) if test_of(n))
                new = map_certain(stmt, name) if all(map(key, checks)) else stmt
                new = map_own(new, lambda part: walk.rewrite(part, reuse))
                lets.see(stmt)
                out.append(map_blocks(new, lambda inner: visit(inner, done)))
            else:
                lets.see(stmt)
                out.append(stmt)
        return tuple(out)

    shared = visit(body, {})
    saved = len(list(walk.find(body, low.Report))) - len(list(walk.find(shared, low.Report)))
    return shared if saved else body


# Replays


def defer_reports(context: Context, body: ir.Block) -> ir.Block:
    if context.target.schedule != "gpu" or not context.tuned or not walk.holds(body, low.Report):
        return body
    writes = Effects.of(body).writes - context.staged
    changing = {m.family for m in writes if isinstance(m, low.Memory) and m.space != "private"}

    def is_replayable(stmt: ir.Stmt) -> bool:
        helpers = [function.body for function in walk.functions(stmt)]
        quiet = not can_report(helpers) and not prints(helpers)
        return quiet and not (is_collective(stmt) or escapes(stmt) or walk.holds(stmt, low.Point))

    def visit(block: ir.Block) -> ir.Block:
        out: list[ir.Stmt] = []
        for replayable, stmts in groupby(block, is_replayable):
            run = tuple(stmts)
            if _checked_loads(run) < _FEWEST_LOADS:
                out += run
            elif replayable and (new := _with_replay(context, run, changing)):
                out += new
            else:
                for stmt in run:
                    alone = replayable and len(run) > 1 and isinstance(stmt, ir.For)
                    out += visit((stmt,)) if alone else (map_blocks(stmt, visit),)
        return tuple(out)

    return visit(body)


def _checked_loads(tree: object) -> int:
    def count(part: object) -> int:
        guards = {id(load.guard) for load in walk.find(part, ir.Load) if load.guard is not None}
        return len(guards) if walk.holds(part, low.Report) else 0

    looped = any(count(loop) for loop in walk.find(tree, (ir.For, ir.Loop)))
    return _FEWEST_LOADS if looped else count(tree)


def _with_replay(context: Context, run: ir.Block, changing: set[object]) -> ir.Block | None:
    """None if the subscripts depend on memory that may have changed by the end of the run."""
    own = set(walk.bound(run))
    assigned = dict.fromkeys(s.var for s in walk.find(run, ir.Assign) if s.var not in own)
    saved = {var: ir.Var(var.type, f"{var.name}_before") for var in assigned}
    copies = {var: replace(var) for var in assigned}
    start = [s for v in assigned for s in (ir.Declare(copies[v]), ir.Assign(copies[v], saved[v]))]
    replay = clean((*start, *walk.fresh(walk.rewrite(run, lambda n: _stripped(n, own)), copies)))
    free = walk.free(replay)
    stale = changing | {getattr(m, "family", None) for m in Effects.of(run).writes - own}
    atomics = {stmt.var for stmt in walk.find(run, ir.Atomic)}
    if any(name in atomics or getattr(name, "family", name) in stale for name in free):
        return None
    if walk.size(replay) > context.choices.copied_nodes:
        return None
    failed = ir.Var(BOOL, "had_failed")
    marked = walk.rewrite(
        run, lambda n: low.Mark(BOOL, (), (), n.failure) if type(n) is low.Report else n
    )
    report = (low.SetFailed(build.FALSE), *_rolled(replay), low.SetFailed(build.TRUE))
    return (
        ir.Let(failed, low.FAILED),
        *(ir.Let(before, var) for var, before in saved.items() if before in free),
        *marked,
        ir.If(build.all_of([low.FAILED, build.op("not", failed)]), report),
    )


def _stripped(node: Any, own: set[ir.Var | ir.Buffer]) -> Any:
    """A statement's checks alone, and then the statement, unchecked, if it only sets its own."""
    if not isinstance(node, ir.Stmt) or isinstance(node, ir.If | ir.For | ir.Loop | ir.Scope):
        return node
    effects = isinstance(node, ir.Print | ir.Atomic | low.Evaluate)
    if effects or not own.issuperset(Effects.of(node).writes):
        return _only_checks(node)
    return (*_only_checks(node), unchecked(node))


def _only_checks(node: ir.Node) -> ir.Block:
    """Statements that make the reports which evaluating `node` would make, in the same order."""
    if not walk.holds(node, low.Report):
        return ()
    if isinstance(node, ir.Expr) and (test_of(node) or type(node) is low.Report):
        return (low.Evaluate(node),)
    first: ir.Expr | None
    if isinstance(node, ir.Select):
        first, arms = node.condition, (_only_checks(node.then), _only_checks(node.otherwise))
    elif (first := getattr(node, "guard", None)) is not None:
        arms = _only_checks(replace(node, guard=None)), ()  # type: ignore[type-var]
    else:
        return tuple(stmt for child in walk.children(node) for stmt in _only_checks(child))
    return (*_only_checks(first), *prune((ir.If(unchecked(first), *arms),)))
