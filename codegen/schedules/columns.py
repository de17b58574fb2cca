"""Reductions along an axis that is not the one that memory runs along, as in `sum(x, axis=0)`.

Each output is a column. A thread takes `width` neighbouring columns, one in each lane, and goes
down them together. So its loads are wide on a GPU, and vectorise on a CPU.

The thread follows the order of `dsl.ir.order` by itself, in rounds of a few runs. With a width of
4, in a float sum of many rows:

    round 0:    adds x[0, 0:4], x[128, 0:4], ..., x[896, 0:4]       (run 0)
                adds x[1, 0:4], x[129, 0:4], ..., x[897, 0:4]       (run 1)
                joins the two runs, and pushes the four results on a `Stack`
    round 1:    does the same for runs 2 and 3

If there are too few columns to keep the device busy, the rounds are cut into chunks for different
threads. A second stage then joins their partial results.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...dsl import ir
from ...dsl.ir import build, order
from ...dsl.ir.effects import accesses
from ...dsl.types import I32
from .. import low
from ..common import folds
from ..common.folds import Accumulator
from ..lowering.axes import slope, unit_steps
from ..lowering.context import Context
from .forms import Partials, Rows, cut
from .stack import Stack

# Makes code that runs a block once for each value of the lane variable. Every lane is in range.
Tiler = Callable[[ir.Block, ir.Var], ir.Block]


def suits(context: Context, rows: Rows) -> bool:
    """Whether memory runs across the outputs more than it runs along the reduction."""
    reducers = [reduction.reducer for reduction in rows.nest.reductions]
    if not rows.axes or not all(reducer.commutative for reducer in reducers):
        return False
    if sum(reducer.type.dtype.itemsize for reducer in reducers) > 32:
        return False
    # An element that neighbouring outputs share, as they share `v` in `v @ m`, comes from the cache
    # either way. So it does not count.
    across = rows.axes[-1].var
    own = [a for a in accesses(rows.nest.body) if slope(context, a.index[0], across) != 0]
    along = unit_steps(context, own, rows.nest.axes[-1].var) if rows.nest.axes else 0
    return unit_steps(context, own, across) > along


class Columns:
    """The work of a reduction down columns. `run(k)` is that of thread `k`, for `k` below `count`.

    If `partials` is not None, the threads leave their results there for a second stage.
    """

    def __init__(
        self, context: Context, rows: Rows, width: int, tiler: Tiler, *, wanted: int
    ) -> None:
        """`wanted` is about how many threads keep the device busy."""
        self.context, self.rows, self.width, self.tiler = context, rows, width, tiler
        facts, nest = context.facts, rows.nest
        self.total = facts.param("count", context.total(nest.axes))
        self.outputs = context.total(rows.axes)
        self.packs = facts.param("packs", low.ceil_div(rows.axes[-1].count, width))
        self.units = facts.param(
            "units", low.mul(context.total(rows.axes[:-1], self.outputs.type), self.packs)
        )
        self.exact = all(reduction.reducer.exact for reduction in nest.reductions)
        # A run's iterations are `LANES` apart, or neighbours if order does not matter. In a short
        # column, each run is a single iteration.
        short = not self.exact and facts.at_most(self.total, order.LANES)
        self.steps = 1 if short else order.STEPS
        self.runs = 4 if short else 2
        if self.exact or short:
            runs = low.ceil_div(self.total, self.steps)
        else:
            runs = low.mul(low.ceil_div(self.total, order.BLOCK), order.LANES)
        rounds = low.ceil_div(runs, self.runs)
        one = short or facts.at_least(self.units, wanted // 2) or facts.at_most(self.total, 256)
        most = low.to(1 if one else low.div(wanted, low.compare("max", self.units, 1)), I32)
        self.rounds, chunks = cut(context, rounds, most, [], least=1 if one else 8)
        self.partials = None if one else Partials.of(context, nest, self.outputs, chunks)
        self.count = (
            self.units if self.partials is None else low.mul(self.units, self.partials.count)
        )

    def run(self, unit: ir.Expr) -> ir.Block:
        context, rows, width, nest = self.context, self.rows, self.width, self.rows.nest
        last = rows.axes[-1]
        chunk, pack = ir.Var(unit.type, "chunk"), ir.Var(last.var.type, "pack")
        places = [*((axis.var, axis.count) for axis in rows.axes[:-1]), (pack, self.packs)]
        out = list(low.decode(unit, [(chunk, 0), *places] if self.partials else places))
        first = context.let("first", low.mul(pack, width), out)
        lane, step = ir.Var(I32, "lane"), ir.Var(I32, "step")
        turn = ir.Var(self.total.type, "round")
        enter = (ir.Let(last.var, low.add(first, lane)), *rows.before)
        live = context.let(
            "lanes", low.to(low.compare("min", low.sub(last.count, first), width), I32), out
        )
        even = context.facts.ask(low.compare("eq", low.mod(last.count, width), 0))

        def each_lane(stmts: Sequence[ir.Stmt]) -> ir.Block:
            return low.loop(lane, 0, width, stmts, unroll=width <= 8)

        def live_lanes(stmts: Sequence[ir.Stmt]) -> ir.Block:
            if width > 8 and not even:
                return low.loop(lane, 0, live, stmts)
            return each_lane(stmts if even else low.when(low.compare("lt", lane, live), stmts))

        def new_accumulators(suffix: str, into: list[ir.Stmt]) -> dict[ir.Reduction, Accumulator]:
            made = {}
            for r in nest.reductions:
                memory, declare = low.array(f"{r.var.name}_{suffix}", r.var.type, width)
                made[r] = Accumulator(memory, lane)
                into += (declare, *each_lane((made[r].set(r.reducer.identity),)))
            return made

        results = new_accumulators("lanes", out)
        inexact = [r for r in nest.reductions if not r.reducer.exact]
        stacks = {r: Stack(context, r, self.rounds, lanes=width) for r in inexact}
        out += (stmt for stack in stacks.values() for stmt in stack.start)

        round_: list[ir.Stmt] = []
        number = low.add(low.mul(chunk, self.rounds), turn) if self.partials else turn
        run = context.let("run", low.to(low.mul(number, self.runs), self.total.type), round_)
        if self.exact or self.steps == 1:
            start, apart, next_run = low.mul(run, self.steps), 1, self.steps
        else:
            block = low.mul(low.div(run, order.LANES), order.BLOCK)
            start, apart, next_run = low.add(block, low.mod(run, order.LANES)), order.LANES, 1
        start = context.let("start", start, round_)
        pieces, fast, slow = [], list[ir.Stmt](), list[ir.Stmt]()
        for k in range(self.runs):
            pieces.append(new_accumulators("run", round_) if inexact else results)
            targets = {r: pieces[-1][r] if r in inexact else results[r] for r in nest.reductions}
            flat = low.add(start, k * next_run, low.mul(step, apart))
            place = low.enter(nest.axes, flat)
            body = (*enter, *folds.fold_into(nest, targets))
            context.learn(place)
            fast += low.loop(step, 0, self.steps, (*place, *self.tiler(body, lane)), unroll=True)
            guarded = low.when(low.compare("lt", flat, self.total), (*place, *live_lanes(body)))
            slow += low.loop(step, 0, self.steps, guarded)
        end = low.add(start, (self.runs - 1) * next_run + (self.steps - 1) * apart)
        whole = low.compare("lt", end, self.total)
        if not even:
            whole = build.all_of([whole, low.compare("eq", live, width)])
        round_ += low.when(whole, fast, slow)
        for r in inexact:
            round_ += each_lane(
                (results[r].set(folds.tree(r.reducer, [p[r].get() for p in pieces])),)
            )
            round_ += stacks[r].push(turn, results[r], lane)
        out += low.loop(turn, 0, self.rounds, round_)

        if self.partials is None:
            lets = (ir.Let(r.var, acc.get()) for r, acc in results.items())
            return (*out, *live_lanes((*enter, *lets, *rows.after)))
        row = low.number(rows.axes, self.outputs.type)
        stores = (self.partials.store(r, row, chunk, acc.get()) for r, acc in results.items())
        return (*out, *live_lanes((enter[0], *stores)))
