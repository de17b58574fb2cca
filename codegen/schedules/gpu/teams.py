"""Reductions by a team of neighbouring threads, in the order of `dsl.ir.order`.

A team is one or more squads, and a squad is a warp or a part of one. Each squad takes a contiguous
stretch of the iterations, one round at a time. In a long sum of f32, a squad is 32 threads and a
round is one block of 1024 elements:

1. Thread `t` loads elements `4t` to `4t + 3` as one pack, then the pack 128 further on, and so on 8
   times. It adds them lane by lane, which makes 4 neighbouring runs.
2. The thread joins its 4 runs in a tree.
3. The squad joins its threads' results in a tree, by shuffles or through shared memory (`across`).
4. The squad's first thread pushes the block's sum on a `Stack`.

After the last round, the squads' results meet in one more tree (`join_squads`). Every tree joins a
power of two of neighbours, so together they make the one tree that the order defines.

If the operator is not commutative, each iteration is a run of its own, so 2 to 4 follow every load.
If it is exact, each thread keeps one accumulator, and the threads' results are joined only at the
end.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ....dsl import ir
from ....dsl.ir import build, order
from ....dsl.types import I32
from ... import low
from ...common import folds
from ...common.folds import Accumulator
from ...common.footprint import can_report
from ...lowering.context import Context
from ..stack import Stack
from . import maps, packs

WARP = 32
Results = dict[ir.Reduction, Accumulator]


@dataclass(frozen=True)
class Team:
    """The shape of a team: `squads` squads of `width` threads.

    A round has `steps` steps, and in each step the squad covers `lanes` neighbouring iterations. It
    does so in `parts` parts, in each of which a thread takes `pack` neighbours. A sum of f64 has
    two parts, because its packs hold only 2 of the 4 lanes that each thread needs.
    """

    squads: int
    width: int
    pack: int
    parts: int = 1
    steps: int = 1

    @property
    def threads(self) -> int:
        return self.squads * self.width

    @property
    def lanes(self) -> int:
        return self.width * self.pack * self.parts

    @property
    def round(self) -> int:
        """The iterations that a squad takes at a time."""
        return self.lanes * self.steps


def most_threads(context: Context, reductions: Sequence[ir.Reduction], wanted: int) -> int:
    """The largest power of two, up to `wanted`, whose trees fit in shared memory."""
    size = sum(reduction.var.type.dtype.itemsize + 8 for reduction in reductions)
    threads = context.group_size(wanted)
    per_value = WARP if context.target.shuffles else 1
    while threads > 1 and -(-threads // per_value) * size * 2 > context.shared_left:
        threads //= 2
    return threads


def choose(context: Context, nest: ir.Nest, threads: int, most: int | None = None) -> Team:
    """A team of at most `threads` threads. `most`, if known, bounds the nest's iterations."""
    width = min(WARP, threads)
    single = len(nest.axes) == 1
    pack = maps.lane_width(context, nest.body, nest.axes[-1].var) if single else 1
    reducers = [reduction.reducer for reduction in nest.reductions]
    if not any(reducer.commutative and not reducer.exact for reducer in reducers):
        ordered = not all(reducer.exact for reducer in reducers)
        if ordered and single and packs.is_light(context, nest.body):
            pack = 16 if max(r.type.dtype.itemsize for r in reducers) <= 8 else 4
        steps = 1 if ordered else order.STEPS
        if most is not None:
            pack = min(pack, 4)
            width = max(1, min(width, most // 4))
            steps = 1 if ordered else max(1, min(steps, most // (width * pack)))
        team = Team(1, width, pack, 1, steps)
    else:
        lanes = min(order.LANES, most or order.LANES)
        pack = min(pack, 4, lanes)
        width = max(1, min(width, lanes // 4))
        steps = min(order.STEPS, (most or order.BLOCK) // lanes)
        team = Team(1, width, pack, lanes // (width * pack), steps)
    squads = threads // width if most is None else max(1, min(threads // width, most // team.round))
    return Team(squads, team.width, team.pack, team.parts, team.steps)


def across(
    context: Context, reducer: ir.Reducer, acc: Accumulator, width: int, threads: int
) -> ir.Block:
    """Joins `acc` over each `width` neighbouring threads, and leaves the result in the first.

    `threads` is the size of the group, all of whose threads must run this code.
    """
    if width == 1:
        return ()
    if not context.target.shuffles or width > WARP or threads % WARP:
        values, declare = context.shared("partners", reducer.type, threads)
        return (
            declare,
            low.store(values, low.THREAD, acc.get()),
            low.Barrier(),
            *low.when(leads(width), _gather(reducer, acc, values, low.THREAD, width)),
            low.Barrier(),
        )
    level, distance = ir.Var(I32, "level"), ir.Var(I32, "apart")
    other = ir.Var(reducer.type, "other")
    joined = folds.combine(reducer, acc.get(), other)
    # Only the threads that lead a subtree need to combine. The others would combine values out of
    # order, which is harmless unless it could trip an `assert` in the user's operator.
    used = leads(low.mul(distance, 2)) if can_report(joined) else build.TRUE
    join = (
        ir.Let(distance, build.op("shl", 1, level, exact=True)),
        ir.Let(other, low.Shuffle(reducer.type, acc.get(), distance)),
        *low.when(used, (acc.set(joined),)),
    )
    return low.loop(level, 0, width.bit_length() - 1, join, unroll=True)


def leads(width: low.Index) -> ir.Expr:
    """The condition that this thread is the first of its `width` neighbouring threads."""
    return low.compare("eq", low.mod(low.THREAD, width), 0)


def _gather(
    reducer: ir.Reducer, acc: Accumulator, values: ir.Buffer, first: low.Index, count: int
) -> ir.Block:
    return (
        acc.set(folds.tree(reducer, [low.load(values, low.add(first, k)) for k in range(count)])),
    )


def join_squads(
    context: Context, results: Results, team: Team, threads: int, *, everyone: bool = False
) -> ir.Block:
    """Joins the results of each team's squads, which each squad's first thread holds.

    The team's first thread gets the result, or all its threads do with `everyone`.
    """
    if not results or team.threads == 1 or (team.squads == 1 and not everyone):
        return ()
    writes: list[ir.Stmt] = []
    reads: list[ir.Stmt] = []
    out: list[ir.Stmt] = []
    first = (
        0 if team.threads == threads else low.mul(low.div(low.THREAD, team.threads), team.squads)
    )
    for reduction, acc in results.items():
        name = f"{reduction.var.name}_squads"
        values, declare = context.shared(name, reduction.var.type, threads // team.width)
        out.append(declare)
        writes.append(low.store(values, low.div(low.THREAD, team.width), acc.get()))
        reads += _gather(reduction.reducer, acc, values, first, team.squads)
    out += (*low.when(leads(team.width), writes), low.Barrier())
    out += low.when(build.TRUE if everyone else leads(team.threads), reads)
    return (*out, low.Barrier())


def join_any_order(
    context: Context, results: Results, threads: int, *, everyone: bool = False
) -> ir.Block:
    """Joins every thread's results over the whole group."""
    width = min(WARP, threads)
    out = [s for r, acc in results.items() for s in across(context, r.reducer, acc, width, threads)]
    team = Team(threads // width, width, 1)
    return (*out, *join_squads(context, results, team, threads, everyone=everyone))


def reduce(
    context: Context,
    nest: ir.Nest,
    team: Team,
    threads: int,
    total: ir.Expr,
    chunk: low.Index,
    rounds: ir.Expr,
    *,
    everyone: bool = False,
    held: ir.Var | None = None,
) -> tuple[ir.Block, Results]:
    """Reduces chunk number `chunk` of the nest's first `total` iterations, in a group of `threads`.

    Returns the code, and the accumulators that hold the results. Each squad takes `rounds` rounds,
    which is a power of two and the same for the whole group.

    If `held` is given, it is bound to the number of the iteration among those of its thread. The
    loops are then unrolled, so that it is a constant and can subscript registers.
    """
    type = total.type
    results, out = folds.accumulators(nest)
    place = context.let("place", low.mod(low.THREAD, team.width), out)
    squad = low.mod(low.div(low.THREAD, team.width), team.squads)
    first = context.let(
        "first_round", low.mul(low.add(low.mul(chunk, team.squads), squad), rounds), out
    )
    turn = ir.Var(type, "round")
    step, part, lane = (ir.Var(I32, name) for name in ("step", "part", "lane"))

    inexact = [r for r in nest.reductions if not r.reducer.exact]
    runs = [r for r in inexact if r.reducer.commutative]
    ordered = [r for r in inexact if not r.reducer.commutative]
    stacks = {
        r: Stack(context, r, low.mul(rounds, team.parts * (1 if r in runs else team.steps)))
        for r in inexact
    }
    out += (stmt for stack in stacks.values() for stmt in stack.start)
    arrays = {
        r: low.array(f"{r.var.name}_runs", r.var.type, team.pack * (team.parts if r in runs else 1))
        for r in inexact
    }

    def at(reduction: ir.Reduction, k: low.Index) -> ir.Expr:
        return low.add(low.mul(part, team.pack) if reduction in runs else 0, k)

    def clear(reductions: list[ir.Reduction], length: int) -> list[ir.Stmt]:
        fills = [low.store(arrays[r][0], lane, r.reducer.identity) for r in reductions]
        return [*(arrays[r][1] for r in reductions), *low.loop(lane, 0, length, fills, unroll=True)]

    def push(reductions: list[ir.Reduction], number: ir.Expr) -> list[ir.Stmt]:
        stmts: list[ir.Stmt] = []
        for r in reductions:
            own = [low.load(arrays[r][0], at(r, k)) for k in range(team.pack)]
            stmts.append(results[r].set(folds.tree(r.reducer, own)))
            stmts += across(context, r.reducer, results[r], team.width, threads)
            if carry := stacks[r].push(number, results[r]):
                stmts += low.when(low.compare("eq", place, 0), carry)
        return stmts

    round_: list[ir.Stmt] = []
    base = context.let("base", low.mul(low.add(first, turn), team.round), round_)
    accs = {**results, **{r: Accumulator(arrays[r][0], at(r, lane)) for r in inexact}}
    start = low.add(
        base,
        low.mul(place, team.pack),
        low.mul(step, team.lanes) if team.steps > 1 else 0,
        low.mul(part, team.width * team.pack) if team.parts > 1 else 0,
    )
    body = (*low.enter(nest.axes, low.add(start, lane)), *folds.fold_into(nest, accs))
    if held is not None:
        body = (ir.Let(held, low.add(low.mul(step, team.pack), lane)), *body)
    unroll = context.tuned and packs.is_light(context, nest.body)
    exists = low.compare("lt", low.add(start, lane), total)
    ragged = low.loop(lane, 0, team.pack, low.when(exists, body), unroll=True)
    if team.pack == 1:
        whole = low.loop(lane, 0, 1, body)
    else:
        whole = packs.tile(context, body, [(lane, team.pack)])
        fits = low.compare("le", low.add(start, team.pack), total)
        ragged = low.when(fits, whole, ragged)

    def sweep(work: Sequence[ir.Stmt], *, unroll_steps: bool) -> ir.Block:
        parts = low.loop(part, 0, team.parts, work, unroll=team.parts <= 4)
        return low.loop(step, 0, team.steps, parts, unroll=unroll_steps or held is not None)

    round_ += clear(runs, team.pack * team.parts)
    if ordered:
        number = low.add(low.mul(low.add(low.mul(turn, team.steps), step), team.parts), part)
        work = (*clear(ordered, team.pack), *ragged, *push(ordered, number))
        round_ += sweep(work, unroll_steps=False)
    elif unroll and team.steps > 1:
        full = low.compare("le", low.add(base, team.round), total)
        round_ += low.when(full, sweep(whole, unroll_steps=True), sweep(ragged, unroll_steps=False))
    else:
        round_ += sweep(ragged, unroll_steps=False)
    pushes = push(runs, low.add(low.mul(turn, team.parts), part))
    unroll_parts = team.parts <= 4 and context.choices.unroll_parts
    round_ += low.loop(part, 0, team.parts, pushes, unroll=unroll_parts)
    out += low.loop(turn, 0, build.value_of(rounds) or rounds, round_)
    for reduction in nest.reductions:
        if reduction.reducer.exact:
            out += across(context, reduction.reducer, results[reduction], team.width, threads)
    return (*out, *join_squads(context, results, team, threads, everyone=everyone)), results
