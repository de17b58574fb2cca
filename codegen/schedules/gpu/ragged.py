"""Nested parallel loops whose inner length comes from data, as in the rows of a sparse matrix.

    for i in parallel(n):
        for k in parallel(range(ptr[i], ptr[i + 1])):
            s += val[k] * x[col[k]]

Most such rows are far too short for a whole group. So in a first launch, a squad of 4 threads takes
each row of up to 128 iterations. In a second, each group looks through some rows for longer ones,
and takes those one by one; a third does the same with large groups, for the very longest. A squad's
threads take neighbouring stretches, each a power of two long, so their results are subtrees of the
order of `dsl.ir.order`, and a row has the same bits whichever launch takes it.
"""

from __future__ import annotations

from ....dsl import ir
from ....dsl.ir import build, order, walk
from ....dsl.types import I32, I64
from ... import low
from ...common import folds
from ...common.footprint import Effects, escapes, inner_nests, prints, reaches
from ...lowering.context import Context, Stage
from .. import one_thread
from ..forms import Rows, split
from . import groups, teams


def stages(context: Context, before: ir.Block, nest: ir.Nest) -> list[Stage] | None:
    head, inner, tail = split(nest.body)
    if inner is None or not _suits(
        context, nest, rows := Rows(before, nest.axes, head, inner, tail)
    ):
        return None
    width = context.choices.squad_threads
    context.notes.append(f"{width} threads take a short row, and a whole group a long one")
    context.offer(squad_threads=2 * width)
    context.offer(squad_threads=4 * width)
    starts = [start for start, _ in context.choices.long_rows]
    classes = zip(context.choices.long_rows, (*starts[1:], None), strict=True)
    return [
        _short_rows(context, rows, starts[0]),
        *(
            _long_rows(context, rows, nest, threads, start, stop)
            for (start, threads), stop in classes
        ),
    ]


def _families(memories: set[ir.Buffer]) -> set[object]:
    return {getattr(memory, "family", None) for memory in memories}


def _suits(context: Context, nest: ir.Nest, rows: Rows) -> bool:
    facts, total, inner = context.facts, context.total(nest.axes, I64), rows.nest
    if inner_nests(rows.after) or nest.threads or not context.tuned or not facts.is_host(total):
        return False
    if len(inner.axes) != 1 or facts.is_host(inner.axes[0].count):
        return False
    if not all(isinstance(stmt, ir.Let) for stmt in rows.before) or any(map(escapes, rows.after)):
        return False
    if prints(nest) or walk.holds(nest, ir.Alloc, low.Point) or not one_thread.has_one_order(inner):
        return False
    # Scratch has a slot for each group, which the group's squads would have to share.
    if context.slotted or reaches((rows.before, rows.after), low.Failed):
        return False
    # No barrier stands between a row's three parts, and both launches run the first.
    first, middle, last = map(Effects.of, ((rows.outside, rows.before), inner, rows.after))
    if _families(middle.writes | last.writes) & _families(first.reads):
        return False
    if _families(middle.writes) & _families(last.reads | last.writes):
        return False
    if _families(last.writes) & _families(middle.reads):
        return False
    plenty = context.scaled(16 * context.busy_groups)
    return context.index_type(nest.axes) is I32 and facts.at_least(total, plenty)


def _enter(
    context: Context, rows: Rows, row: ir.Expr, out: list[ir.Stmt]
) -> tuple[ir.Expr, ir.Expr]:
    """Starts a row, or the last if there is no such row. Says if there is, and its length."""
    count = context.let("rows", context.total(rows.axes), out)
    row = context.let("row", row, out)
    real = context.let("is_real", low.compare("lt", row, count), out)
    out += (*low.enter(rows.axes, low.compare("min", row, low.sub(count, 1))), *rows.before)
    return real, context.let("length", rows.nest.axes[0].count, out)


def _short_rows(context: Context, rows: Rows, longest: int) -> Stage:
    assert longest <= order.LANES
    nest, choices = rows.nest, context.choices
    threads = teams.most_threads(context, nest.reductions, choices.threads)
    width = min(choices.squad_threads, threads)

    def work(group: ir.Expr) -> ir.Block:
        out: list[ir.Stmt] = []
        row = low.add(low.mul(group, threads // width), low.div(low.THREAD, width))
        real, length = _enter(context, rows, row, out)
        # A squad with no row of its own still takes part in the shuffles, with nothing to reduce.
        short = build.all_of([real, low.compare("le", length, longest)])
        short = context.let("is_short", short, out)
        total = context.let("count", build.select(short, low.to(length, I32), low.to(0, I32)), out)
        lane = context.let("place", low.mod(low.THREAD, width), out)
        if all(reduction.reducer.exact for reduction in nest.reductions):
            results, start = folds.accumulators(nest)
            k = ir.Var(I32, "k")
            body = (*low.enter(nest.axes, k), *folds.fold_into(nest, results))
            out += (*start, *low.loop(k, lane, total, body, step=width))
        else:
            reach = width * one_thread.RUNS
            rounds = context.let("rounds", low.power_of_two(low.ceil_div(total, reach)), out)
            most = low.to(max(1, order.LANES // reach), I32)
            code, results = one_thread.stretch(
                context, nest, total, low.mul(lane, rounds), rounds, most
            )
            out += code
        for reduction, result in results.items():
            out += teams.across(context, reduction.reducer, result, width, threads)
        end = (*(ir.Let(r.var, result.get()) for r, result in results.items()), *rows.after)
        return (*out, *low.when(build.all_of([short, teams.leads(width)]), end))

    count = low.ceil_div(context.total(rows.axes), threads // width)
    body, launched = context.each_group(count, threads, work)
    return Stage("", (*rows.outside, *body), threads, (launched,))


def _long_rows(
    context: Context, rows: Rows, nest: ir.Nest, wanted: int, above: int, up_to: int | None
) -> Stage:
    """Takes the rows whose lengths lie between `above` and `up_to`."""
    context.shared_bytes = 0
    most = min(4 * wanted, context.shared_left // 16)
    found, declare_found = context.shared("long_rows", I32, most)
    count, declare_count = context.shared("long_count", I32, 1)
    threads = teams.most_threads(context, rows.nest.reductions * 3, wanted)
    total = context.total(rows.axes)
    each = low.compare("min", low.ceil_div(total, 2 * context.busy_groups), most)
    each = context.facts.param("rows_in_group", low.compare("max", each, 1))

    def work(group: ir.Expr) -> ir.Block:
        look: list[ir.Stmt] = []
        offset, place, turn = (ir.Var(I32, name) for name in ("offset", "place", "turn"))
        row = low.add(low.mul(group, each), offset)
        real, length = _enter(context, rows, row, look)
        tests = [real, low.compare("gt", length, above)]
        tests += [low.compare("le", length, up_to)] if up_to else []
        take = ir.Atomic(place, count, (low.to(0, I32),), low.to(1, I32), "add")
        look += low.when(build.all_of(tests), (take, low.store(found, place, row)))
        whole = (
            *low.enter(rows.axes, low.load(found, turn)),
            *groups.iteration(context, nest, threads),
        )
        return (
            *low.when(teams.leads(threads), (low.store(count, 0, low.to(0, I32)),)),
            low.Barrier(),
            *low.loop(offset, low.THREAD, each, walk.fresh(tuple(look)), step=threads),
            low.Barrier(),
            *low.loop(turn, 0, low.load(count, 0), (*whole, low.Barrier())),
        )

    body, launched = context.each_group(
        low.ceil_div(total, each), threads, work, between=(low.Barrier(),)
    )
    return Stage(
        f"_over_{above}", (*rows.outside, declare_found, declare_count, *body), threads, (launched,)
    )
