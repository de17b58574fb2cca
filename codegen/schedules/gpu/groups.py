"""Nested parallel loops on a GPU: each outer iteration is a group of threads.

Every thread of the group runs the outer body. So its scalars and its control flow are the same in
all the threads, and all reach every barrier. Only the first thread carries out the outer body's
writes. The iterations of an inner nest are dealt out to the threads.

    for r in parallel(n):                   # group r, of 256 threads
        t = empty(512, f32)                 # in shared memory
        for j in parallel(512):             # thread k takes j = k and j = k + 256
            t[j] = x[r, j]
                                            # a barrier goes here
        for j in parallel(512):
            x[r, j] = t[511 - j] + t[j // 2]

To place barriers, `_Grouper` keeps the set of arrays that have been read or written since the last
one. It adds a barrier before a statement that touches one of them, if either access is a write,
unless the first thread makes both.
"""

from __future__ import annotations

import math
from dataclasses import replace

from ....dsl import ir
from ....dsl.ir import build, order, walk
from ....dsl.ir.scoping import header
from ....dsl.types import BOOL, I32, I64
from ... import low
from ...common import folds
from ...common.footprint import Effects, can_report, escapes, inner_nests, reaches
from ...common.simplify import map_blocks, map_own
from ...low import Memory
from ...lowering.context import Context, Stage
from ...lowering.storage import constant_counts
from . import maps, packs, rows, teams

_FIRST = low.compare("eq", low.THREAD, 0)

# A set of accesses. Each is a family of arrays, whether it is written, and whether only the first
# thread makes the access.
Touches = frozenset[tuple[object, bool, bool]]


def choose_threads(context: Context, nest: ir.Nest) -> int:
    """The size of a group: enough threads for the longest inner loop.

    If that loop's iterations are light, each thread takes a few of them.
    """
    wanted, choices = teams.WARP, context.choices
    inner = inner_nests(nest.body)
    for loop in inner if nest.threads is None else ():
        total = context.total(loop.axes, I64)
        if counts := constant_counts(loop.axes):
            size = math.prod(counts)
            light = size >= 1024 and packs.is_light(context, loop.body)
            wanted = max(
                wanted, min(size // choices.light_turns if light else size, choices.threads)
            )
        elif not context.facts.is_host(total):
            wanted = max(wanted, choices.unknown_length_threads)
        elif not context.facts.at_most(total, 128):
            # One warp for each block of a reduction, up to 8 warps.
            warps = next((n for n in (1, 2, 4) if context.facts.at_most(total, n * order.BLOCK)), 8)
            wanted = max(
                wanted,
                warps * teams.WARP if packs.is_light(context, loop.body) else choices.threads,
            )
    wanted = 1 << (max(nest.threads or wanted, 1) - 1).bit_length()
    reductions = [reduction for loop in inner for reduction in loop.reductions]
    # The group's arrays are not placed yet, so assume that they take all the shared memory that
    # `storage` would give them.
    spare = replace(context, shared_bytes=context.target.shared_limit * 7 // 8)
    return teams.most_threads(spare, reductions, wanted)


def stage(
    context: Context, before: ir.Block, nest: ir.Nest, threads: int, turns: dict[ir.Var, ir.Var]
) -> Stage:
    """The entry point for a nest of groups. `turns` is that of `storage.Placed`."""
    held = rows.Held(nest.body) if turns else rows.hold(context, nest.body, threads)
    grouper = _Grouper(context, threads, turns, held)

    def work(group: ir.Expr) -> ir.Block:
        return (*low.enter(nest.axes, group), *grouper.block(held.body))

    # A group that takes a second iteration reuses its arrays, so every thread must first have
    # finished with them.
    between = (low.Barrier(),) if walk.holds(nest, ir.Alloc) or context.slotted else ()
    body, groups = context.each_group(context.total(nest.axes), threads, work, between=between)
    return Stage("", (*before, *body), threads, (groups,))


def iteration(context: Context, nest: ir.Nest, threads: int) -> ir.Block:
    """What a group runs for one iteration of a nest that has no arrays of its own."""
    return _Grouper(context, threads, {}, rows.Held(nest.body)).block(nest.body)


def _touches(tree: object, first: bool) -> Touches:
    effects = Effects.of(tree)
    return frozenset(
        (memory.family, memory in effects.writes, first)
        for memory in effects.reads | effects.writes
        if isinstance(memory, Memory) and memory.space != "private"
    )


def _without_jumps(scope: ir.Scope) -> ir.Block:
    """A scope's body, in which each jump out of the scope sets a flag that later code tests."""
    left, start = folds.variable("left", build.FALSE)

    def leaves(stmt: ir.Stmt) -> bool:
        return any(jump.label is scope.label for jump in walk.find(stmt, ir.Break))

    def guarded(block: ir.Block) -> ir.Block:
        for k, stmt in enumerate(block):
            if not leaves(stmt):
                continue
            if isinstance(stmt, ir.Break):
                return (*block[:k], left.set(build.TRUE))
            if isinstance(stmt, ir.For | ir.Loop | ir.Scope):
                own = stmt.label or ir.Label()
                stop = ir.If(left.get(), (ir.Break(own),))
                stmt = replace(stmt, label=own, body=(*guarded(stmt.body), stop))
            else:
                stmt = map_blocks(stmt, guarded)
            rest = ir.If(build.op("not", left.get()), guarded(block[k + 1 :]))
            return (*block[:k], stmt, rest)
        return block

    return (*start, *guarded(scope.body))


class _Grouper:
    def __init__(
        self, context: Context, threads: int, turns: dict[ir.Var, ir.Var], held: rows.Held
    ) -> None:
        self.context, self.threads, self.turns, self.held = context, threads, turns, held
        self.pending: Touches = frozenset()
        # If a failure can end a loop of the outer body, all the threads must agree that there was
        # one. Otherwise some would leave the loop while others wait at a barrier in it.
        outer = walk.rewrite(held.body, lambda n: () if isinstance(n, ir.Nest) else n)
        self.votes = reaches(outer, low.Failed)

    def _meet(self, touches: Touches) -> ir.Block:
        """Records these accesses, and returns a barrier if an earlier one must finish first."""
        clash = any(
            a == b and (wrote or writes) and not (was_first and is_first)
            for a, wrote, was_first in self.pending
            for b, writes, is_first in touches
        )
        self.pending = touches if clash else self.pending | touches
        return (low.Barrier(),) if clash and self.threads > 1 else ()

    def block(self, block: ir.Block) -> ir.Block:
        out: list[ir.Stmt] = []
        for stmt in block:
            out += self._statement(stmt)
        return tuple(out)

    def _statement(self, stmt: ir.Stmt) -> ir.Block:
        if isinstance(stmt, ir.Nest):
            return (*self._meet(_touches(stmt, False)), *self._inner(stmt), *self._vote(stmt))
        if isinstance(stmt, ir.Atomic):
            return self._once(stmt)
        if isinstance(stmt, ir.Scope) and not self.context.target.branches_at_barriers:
            return self.block(_without_jumps(stmt))  # PoCL miscompiles a `goto` past a barrier
        effects = Effects.of(stmt)
        acts = effects.prints or any(writes for _, writes, _ in _touches(stmt, False))
        compound = isinstance(stmt, ir.If | ir.For | ir.Loop | ir.Scope)
        if acts and not isinstance(stmt, ir.Let | ir.Assign):
            closed = effects.sets <= set(walk.bound(stmt)) and not escapes(stmt)
            if closed and not walk.holds(stmt, ir.Nest):
                return self._by_first((stmt,))
        if effects.prints and Effects.of(header(stmt)).prints:
            return self._printing(stmt)
        if not compound or not (acts or walk.holds(stmt, ir.Nest)):
            return (*self._meet(_touches(stmt, False)), stmt)

        first = self._meet(_touches(header(stmt), False))
        entry = self.pending
        inside = _touches(stmt, False)
        if isinstance(stmt, ir.For | ir.Loop):
            # A turn of the loop may follow any access of the turn before.
            entry |= inside

        def branch(block: ir.Block) -> ir.Block:
            self.pending = entry
            new = self.block(block)
            # After the last barrier in a branch, PoCL makes every thread take the first thread's
            # path until the branch ends. So the branch must end with a barrier.
            if isinstance(stmt, ir.If) and not self.context.target.branches_at_barriers:
                if walk.holds(new, low.Barrier) and not isinstance(new[-1], ir.Break | ir.Continue):
                    new += (low.Barrier(),)
            return new

        new = map_blocks(stmt, branch)
        self.pending = entry | inside
        return (*first, new)

    def _once(self, stmt: ir.Let | ir.Atomic) -> ir.Block:
        """Has the first thread alone run the statement, and share the variable with the others."""
        cell, declare = self.context.shared("returned", stmt.var.type, 1)
        own = replace(stmt.var)
        work = (replace(stmt, var=own), low.store(cell, 0, own))
        share = (low.Barrier(), ir.Let(stmt.var, low.load(cell, 0)), low.Barrier())
        return (declare, *self._by_first(work), *share)

    def _printing(self, stmt: ir.Stmt) -> ir.Block:
        """Rewrites a statement that every thread runs, so that the helpers it calls print once."""
        out: list[ir.Stmt] = []

        def name(part: ir.Node) -> ir.Node:
            if not isinstance(part, ir.Expr) or not Effects.of(part).prints:
                return part
            out.extend(self._once(ir.Let(var := ir.Var(part.type, "printed"), part)))
            return var

        quiet = map_own(stmt, name)
        return (*out, *self._statement(quiet))

    def _by_first(self, work: ir.Block) -> ir.Block:
        return (*self._meet(_touches(work, True)), *low.when(_FIRST, work), *self._vote(work))

    def _vote(self, work: object) -> ir.Block:
        """Marks every thread of the group as failed, if any has failed in `work`."""
        if not self.votes or not can_report(work) or self.threads == 1:
            return ()
        flag, declare = self.context.shared("any_failed", BOOL, 1)
        return (
            declare,
            *low.when(_FIRST, (low.store(flag, 0, build.FALSE),)),
            low.Barrier(),
            *low.when(low.FAILED, (low.store(flag, 0, build.TRUE),)),
            low.Barrier(),
            low.SetFailed(low.load(flag, 0)),
            low.Barrier(),
        )

    def _inner(self, nest: ir.Nest) -> ir.Block:
        """Runs an inner nest, and gives the results of its reductions to every thread."""
        context, threads = self.context, self.threads
        team, turn = self.held.team, self.held.turn
        if team and any(nest is other for other in self.held.nests):
            count, one = nest.axes[0].count, low.to(1, I32)
            work, results = teams.reduce(
                context, nest, team, threads, count, 0, one, everyone=True, held=turn
            )
        elif any(not reduction.reducer.exact for reduction in nest.reductions):
            work, results = self._in_order(nest)
        else:
            results, start = folds.accumulators(nest)
            each = self._dealt(nest, folds.fold_into(nest, results))
            join = teams.join_any_order(context, results, threads, everyone=True) if results else ()
            work = (*start, *each, *join)
        # Joining the results has ended with a barrier.
        if results:
            self.pending = frozenset()
        return (*work, *(ir.Let(r.var, acc.get()) for r, acc in results.items()))

    def _dealt(self, nest: ir.Nest, body: ir.Block) -> ir.Block:
        """Deals out the iterations of an inner nest whose order does not matter."""
        context, threads = self.context, self.threads
        turn = self.turns.get(nest.axes[0].var) if nest.axes else None
        if turn is None:
            units = maps.deal(context, nest, body, threads=threads)
        else:
            units = maps.one_by_one((), context.total(nest.axes), nest.axes, body)
        count = build.value_of(units.count)
        light = packs.is_light(context, body)
        if turn is None and (count is None or count > context.choices.unrolled_turns * threads):
            unit = ir.Var(units.count.type, units.name)
            each = low.loop(
                unit, low.THREAD, units.count, units.run(unit), step=threads, unroll=light
            )
            return (*units.setup, *each)
        unroll = light or turn is not None
        turn = turn or ir.Var(I32, "turn")
        out: list[ir.Stmt] = []
        number = context.let(units.name, low.add(low.mul(turn, threads), low.THREAD), out)
        exists = low.compare("lt", number, count) if count % threads else build.TRUE
        out += low.when(exists, units.run(number))
        return (*units.setup, *low.loop(turn, 0, -(-count // threads), out, unroll=unroll))

    def _in_order(self, nest: ir.Nest) -> tuple[ir.Block, teams.Results]:
        """Runs an inner nest with the whole group as one team, in the order of `dsl.ir.order`."""
        context, out = self.context, list[ir.Stmt]()
        total = context.let("count", context.total(nest.axes), out)
        team = teams.choose(context, nest, self.threads)
        reach = team.round * team.squads
        rounds = low.to(1, total.type)
        if not context.facts.at_most(total, reach):
            rounds = context.let("rounds", low.power_of_two(low.ceil_div(total, reach)), out)
        work, results = teams.reduce(
            context, nest, team, self.threads, total, 0, rounds, everyone=True
        )
        return (*out, *work), results
