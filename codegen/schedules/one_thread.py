"""A parallel reduction that one thread runs alone, in the order of `dsl.ir.order`.

The thread folds four neighbouring runs at a time, joins them in a tree, and puts the result on a
`Stack`. So it gets the same bits as a team of threads would.
"""

from __future__ import annotations

from ...dsl import ir
from ...dsl.ir import build, order, walk
from ...dsl.types import I32
from .. import low
from ..common import folds
from ..common.folds import Accumulator
from ..lowering.context import Context
from .stack import Stack

RUNS = 4  # in a round


def whole(context: Context, nest: ir.Nest) -> ir.Block:
    """The nest as sequential loops, which bind its results."""
    inexact = [r.reducer for r in nest.reductions if not r.reducer.exact]
    if not inexact:
        return folds.in_order(nest, lambda body: folds.plain_loops(nest.axes, body))
    out: list[ir.Stmt] = []
    total = context.let("count", context.total(nest.axes), out)
    spread = inexact[0].commutative and not context.facts.at_most(total, order.LANES)
    runs = low.mul(low.ceil_div(total, order.BLOCK), order.LANES) if spread else total
    rounds = context.let("rounds", low.power_of_two(low.ceil_div(runs, RUNS)), out)
    work, results = stretch(context, nest, total, low.to(0, total.type), rounds, rounds, spread)
    return (*out, *work, *(ir.Let(r.var, value.get()) for r, value in results.items()))


def term_by_term(nest: ir.Nest, most: int) -> ir.Block:
    """A nest of up to `most` iterations as one plain loop, which tiling can take apart.

    `most` is at most `order.LANES`, so the order is a single tree. Its stack is a variable for each
    level. Term `k` joins the levels whose bits are set at the low end of `k`, and the result waits
    on the next.
    """
    (axis,) = nest.axes
    terms, start = folds.accumulators(nest)
    out: list[ir.Stmt] = []
    pushes: list[ir.Stmt] = []
    results: list[ir.Stmt] = []

    def has_bit(value: ir.Expr, level: int) -> ir.Expr:
        return build.op("ne", build.op("and", value, 1 << level), 0)

    for reduction, term in terms.items():
        reducer, levels = reduction.reducer, []
        for level in range(most.bit_length()):
            waiting, declare = folds.variable(
                f"{reduction.var.name}_{1 << level}", reducer.identity
            )
            levels.append(waiting)
            out += declare
        push: ir.Block = (levels[-1].set(term.get()),)
        for level, waiting in reversed(list(enumerate(levels[:-1]))):
            carry = term.set(folds.combine(reducer, waiting.get(), term.get()))
            push = low.when(has_bit(axis.var, level), (carry, *push), (waiting.set(term.get()),))
        pushes += push
        total, declare = folds.variable(reduction.var.name, reducer.identity)
        results += declare
        for level, waiting in enumerate(levels):
            join = total.set(folds.combine(reducer, waiting.get(), total.get()))
            results += low.when(has_bit(axis.count, level), (join,))
        results.append(ir.Let(reduction.var, total.get()))
    body = (*start, *folds.fold_into(nest, terms), *pushes)
    return (*out, *low.loop(axis.var, 0, axis.count, body), *results)


def has_one_order(nest: ir.Nest) -> bool:
    """Whether the reductions whose order matters all cut the iterations into the same runs."""
    return len({r.reducer.commutative for r in nest.reductions if not r.reducer.exact}) <= 1


def stretch(
    context: Context,
    nest: ir.Nest,
    total: ir.Expr,
    first: ir.Expr,
    rounds: ir.Expr,
    most: ir.Expr,
    spread: bool = False,
) -> tuple[ir.Block, dict[ir.Reduction, Accumulator]]:
    """Reduces `rounds` rounds from round `first`. That is a power of two, and at most `most`.

    A run is one iteration, unless it is `spread` over a block's steps.
    """
    results, out = folds.accumulators(nest)
    stacks = {reduction: Stack(context, reduction, most) for reduction in nest.reductions}
    out += (stmt for stack in stacks.values() for stmt in stack.start)
    turn, step, lane = ir.Var(total.type, "round"), ir.Var(I32, "step"), ir.Var(I32, "lane")
    arrays = {r: low.array(f"{r.var.name}_runs", r.var.type, RUNS) for r in nest.reductions}
    runs = {r: Accumulator(memory, lane) for r, (memory, _) in arrays.items()}
    each = [declare for _, declare in arrays.values()]
    each += low.loop(lane, 0, RUNS, [runs[r].set(r.reducer.identity) for r in runs], unroll=True)
    start = low.mul(low.add(first, turn), RUNS)
    if spread:
        start = low.add(
            low.mul(low.div(start, order.LANES), order.BLOCK), low.mod(start, order.LANES)
        )
    start = context.let("start", start, each)
    at = low.add(start, low.mul(step, order.LANES)) if spread else start
    body = (*low.enter(nest.axes, low.add(at, lane)), *folds.fold_into(nest, runs))
    if not context.facts.ask(low.compare("eq", low.mod(total, RUNS), 0)):
        body = low.when(low.compare("lt", low.add(at, lane), total), body)
    lanes = low.loop(lane, 0, RUNS, body, unroll=walk.size(body) <= context.choices.light_nodes)
    if spread:
        left = low.compare("max", low.sub(total, start), 0)
        steps = low.compare("min", low.ceil_div(left, order.LANES), order.STEPS)
        each += low.rolled(low.loop(step, 0, low.to(steps, I32), lanes))
    else:
        each += low.when(low.compare("lt", start, total), lanes)
    for reduction, (memory, _) in arrays.items():
        values = [low.load(memory, k) for k in range(RUNS)]
        each.append(results[reduction].set(folds.tree(reduction.reducer, values)))
        each += stacks[reduction].push(turn, results[reduction])
    return (*out, *low.loop(turn, 0, rounds, each)), results
