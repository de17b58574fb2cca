"""Chooses and builds the stages of a map or a reduction on a GPU.

A map is one stage, whose units come from `maps`. A reduction takes one of three forms:

- By columns, if memory runs across the outputs (`columns`).
- By tiles, if there is one output, order does not matter, and the body suits a map better than a
  team: each thread reduces its own units of a map.
- By teams otherwise (`teams`). Short rows share a warp, and a long row is cut into chunks.

OpenCL does not promise that one group makes progress while another waits for it. So where several
groups share an output, their partial results are joined in a second stage.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ....dsl import ir
from ....dsl.ir import build, order, walk
from ....dsl.types import I32, I64
from ... import low
from ...common import folds
from ...common.footprint import Effects, has_long_loop
from ...lowering.context import Context, Stage
from .. import columns, jam, one_thread
from ..forms import Partials, Rows, as_rows, cut, split
from ..private_copies import Copies, privatise
from . import maps, packs, products, teams, terms, transposes

# A short row's length is rounded up to one of these, so that few variants serve all lengths.
from .combining import combine_scatters

_SHORT_ROWS = (8, 32, order.LANES, order.BLOCK)


def _over_threads(
    context: Context, units: maps.Units, threads: int, most: int | None
) -> tuple[ir.Block, ir.Expr]:
    """Gives each unit to a thread. Returns the code, and the number of groups to launch."""

    def work(group: ir.Expr) -> ir.Block:
        out: list[ir.Stmt] = []
        unit = context.let(units.name, low.add(low.mul(group, threads), low.THREAD), out)
        return (*out, *low.when(low.compare("lt", unit, units.count), units.run(unit)))

    body, groups = context.each_group(low.ceil_div(units.count, threads), threads, work, most=most)
    return (*units.setup, *body), groups


def _with_copies(
    context: Context, units: maps.Units, threads: int, copies: Copies
) -> tuple[ir.Block, ir.Expr]:
    """Like `_over_threads`, for a nest that scatters into private copies.

    Each group merges its copies once, so this launches few groups and gives each many units.
    """
    most = context.most_groups(threads, context.busy_groups)
    groups = most
    if context.facts.is_host(units.count):
        per_group = context.choices.copy_turns * threads
        groups = low.compare("min", low.ceil_div(units.count, per_group), most)
    type = units.count.type
    unit = ir.Var(type, units.name)
    first = low.mul(low.to(low.GROUP, type), threads)
    step = low.mul(low.to(low.Builtin(I32, "groups"), type), threads)
    if any(scatter.op == "add_binned" for scatter in walk.find(copies.nest, ir.Scatter)):
        # Threads that diverge in a loop of atomics stay diverged until they meet at a barrier. So
        # all the threads take the same number of turns, and meet after each.
        start, out = ir.Var(type, "start"), list[ir.Stmt]()
        own = context.let(units.name, low.add(start, low.THREAD), out)
        out += (*low.when(low.compare("lt", own, units.count), units.run(own)), low.Barrier())
        each = low.loop(start, first, units.count, out, step=step)
    else:
        each = low.loop(
            unit, low.add(first, low.THREAD), units.count, units.run(unit), step=step, unroll=True
        )
    return (*units.setup, *copies.start, *each, *copies.finish), groups


def _spread(
    context: Context, nest: ir.Nest, accs: teams.Results, threads: int, most: int | None
) -> tuple[ir.Block, ir.Expr]:
    copies = privatise(context, nest, threads)
    units = maps.deal(context, nest, folds.fold_into(combine_scatters(context, copies.nest), accs))
    if copies.start:
        return _with_copies(context, units, threads, copies)
    return _over_threads(context, units, threads, most)


def _threads_for(context: Context, nest: ir.Nest) -> int:
    choices, light = context.choices, packs.is_light(context, nest.body)
    # Millions of short iterations would be held up by the time that it takes to start a group.
    if not light and not nest.threads and not has_long_loop(nest.body):
        light = context.facts.at_least(
            context.total(nest.axes, I64), choices.threads * context.busy_groups
        )
    return context.group_size(nest.threads or (choices.threads if light else choices.heavy_threads))


def map_stage(context: Context, before: ir.Block, nest: ir.Nest) -> Stage:
    """The first schedule that suits the nest, from the most particular to the most general."""
    for schedule in (products.stage, transposes.stage, terms.stage, _jammed):
        if stage := schedule(context, before, nest):
            return stage
    threads = _threads_for(context, nest)
    if not nest.threads and not packs.is_light(context, nest.body):
        other = 64 if threads > 128 else 256
        context.offer(threads=128, heavy_threads=128)
        context.offer(threads=other, heavy_threads=other)
    body, groups = _spread(context, nest, {}, threads, None)
    return Stage("", (*before, *body), threads, (groups,))


def _jammed(context: Context, before: ir.Block, nest: ir.Nest) -> Stage | None:
    if nest.threads or walk.holds(nest, ir.Scatter):
        return None
    sizes = jam.choose_sizes(context, nest)
    if sizes is None:
        return None
    tiles = jam.register_tiles(context, nest, sizes, partial(packs.tile, context))
    threads = context.group_size(context.choices.threads // 2)
    for shape in ((1, 1, 1), (2, 2, 4), (8, 4, 2)):
        context.offer(jam=shape)
    body, groups = _over_threads(context, maps.Units((), tiles.count, tiles.run), threads, None)
    return Stage("", (*before, *body), threads, (groups,))


def in_one_thread(context: Context, body: ir.Block, by_rows: bool) -> ir.Block:
    """Turns into sequential loops the inner parallel loops that a single thread should run.

    Those are the ones at a third level, which only fusion makes; and a row's reduction, if the rows
    are many and read the same elements, as in a search for the nearest of some centres or in a
    table of distances.
    """
    before, nest, after = split(body)
    if nest is None:
        return body

    def alone(node: Any) -> Any:
        return one_thread.whole(context, node) if isinstance(node, ir.Nest) else node

    def deeper(node: Any) -> Any:
        if isinstance(node, ir.Nest):
            return replace(node, body=walk.rewrite(node.body, alone))
        return walk.map_children(node, deeper) if isinstance(node, ir.Stmt) else node

    rows = as_rows(context, body) if by_rows else None
    if rows and rows.axes and one_thread.has_one_order(rows.nest) and _share_terms(context, rows):
        inner = walk.rewrite(nest.body, alone)
    elif rows and _is_product(context, rows) and (loop := _as_one_loop(context, rows.nest)):
        context.offer(tiles_reductions=False)
        inner = (*rows.before, *loop, *rows.after)
    else:
        inner = walk.map_children(nest.body, deeper)
    return body if inner is nest.body else (*before, replace(nest, body=inner), *after)


def _is_product(context: Context, rows: Rows) -> bool:
    """Whether there are many rows, and each load serves a whole line of them."""
    if len(rows.axes) < 2 or len(rows.nest.axes) != 1 or not context.choices.tiles_reductions:
        return False
    other, last = rows.axes[-2:]
    loads = [context.poly(load.index[0]).atoms for load in walk.find(rows.nest, ir.Load)]
    if not all(isinstance(atom, ir.Var) for atoms in loads for atom in atoms):
        return False
    if {(other.var in atoms, last.var in atoms) for atoms in loads} - {(False, False)} != {
        (True, False),
        (False, True),
    }:
        return False
    tests = [low.compare("ge", axis.count, context.scaled(32)) for axis in (other, last)]
    tests.append(
        low.compare(
            "ge", context.total(rows.axes, I64), context.scaled(2048 * context.target.units)
        )
    )
    return context.facts.ask_all(tests)


def _as_one_loop(context: Context, nest: ir.Nest) -> ir.Block | None:
    if all(reduction.reducer.exact for reduction in nest.reductions):
        return one_thread.whole(context, nest)
    short = context.facts.at_most(nest.axes[0].count, order.LANES)
    return one_thread.term_by_term(nest, order.LANES) if short else None


def _share_terms(context: Context, rows: Rows) -> bool:
    own = {*(axis.var for axis in rows.axes), *walk.bound(rows.before)}
    loads = [context.poly(load.index[0]).atoms for load in walk.find(rows.nest, ir.Load)]
    plain = all(isinstance(atom, ir.Var) for atoms in loads for atom in atoms)
    if not plain or not own.isdisjoint(walk.names(loads)):
        return False
    many = context.scaled(2 * context.choices.jam_threads * context.target.units)
    return context.facts.at_least(context.total(rows.axes, I64), many)


def reduce_stages(context: Context, rows: Rows) -> list[Stage]:
    nest, facts = rows.nest, context.facts
    if columns.suits(context, rows):
        return _by_columns(context, rows)
    total, limit = context.total(nest.axes), context.choices.one_group
    if not rows.axes and all(reduction.reducer.exact for reduction in nest.reductions):
        plain = len(nest.axes) == 1 and not walk.holds(nest, ir.Scatter)
        if not packs.is_light(context, nest.body) or not (plain or facts.at_most(total, limit)):
            return _by_tiles(context, rows)
    return _by_teams(context, rows, "")


def _by_tiles(context: Context, rows: Rows) -> list[Stage]:
    """A reduction whose order does not matter: each thread reduces its own units of a map."""
    nest = rows.nest
    threads = teams.most_threads(context, nest.reductions, _threads_for(context, nest))
    results, start = folds.accumulators(nest)
    work, groups = _spread(context, nest, results, threads, context.choices.most_tile_partials)
    partials = Partials.of(context, nest, low.to(1, I32), groups)
    stores = [partials.store(r, 0, low.GROUP, acc.get()) for r, acc in results.items()]
    end = (
        *teams.join_any_order(context, results, threads),
        *low.when(low.compare("eq", low.THREAD, 0), stores),
    )
    first = Stage("", (*rows.outside, *start, *work, *end), threads, (groups,))
    return [first, *_by_teams(context, rows, "_finish", partials)]


def _by_columns(context: Context, rows: Rows) -> list[Stage]:
    body, choices = (*rows.before, *rows.nest.body), context.choices
    width = min(choices.column_width, maps.lane_width(context, body, rows.axes[-1].var))
    if not context.facts.at_least(rows.axes[-1].count, 32 * width):
        width = 1

    def tiler(block: ir.Block, lane: ir.Var) -> ir.Block:
        return packs.tile(context, block, [(lane, width)])

    wanted = choices.column_threads_per_unit * context.target.units
    work = columns.Columns(context, rows, width, tiler, wanted=wanted)
    threads = context.group_size(choices.column_threads)
    units = maps.Units((), context.facts.param("threads", work.count), work.run)
    body, groups = _over_threads(context, units, threads, None)
    first = Stage("", (*rows.outside, *body), threads, (groups,))
    return [first, *(_by_teams(context, rows, "_finish", work.partials) if work.partials else ())]


def _rewrites_inputs(rows: Rows) -> bool:
    """Whether a row ends by writing to memory that it read before its reduction."""
    read, written = Effects.of(rows.before).reads, Effects.of(rows.after).writes
    families = {memory.family for memory in read if isinstance(memory, low.Memory)}
    return any(isinstance(memory, low.Memory) and memory.family in families for memory in written)


def _by_teams(
    context: Context, rows: Rows, suffix: str, source: Partials | None = None
) -> list[Stage]:
    """A reduction in which a team takes a row, or a chunk of a long row.

    With a `source`, the team reduces the partial results that an earlier stage left there.
    """
    facts, choices = context.facts, context.choices
    context.shared_bytes = 0
    outputs = facts.param("outputs", context.total(rows.axes))
    row = ir.Var(outputs.type, "row")
    nest = source.nest(row if rows.axes else 0) if source else rows.nest
    setup: list[ir.Stmt] = []
    total = context.let("count", context.total(nest.axes), setup)
    wanted = choices.threads
    if choices.long_reduction_threads and (
        not rows.axes or facts.at_least(total, choices.one_group)
    ):
        wanted = choices.long_reduction_threads[1 if source else 0]
    threads = teams.most_threads(context, nest.reductions, wanted)
    most = next((n for n in _SHORT_ROWS if facts.at_most(total, n)), None) if rows.axes else None
    many = bool(rows.axes) and facts.at_least(outputs, 4 * context.target.units)
    team = teams.choose(context, nest, threads, most)
    if most is None and many and facts.at_most(total, 4 * order.BLOCK):
        team = replace(team, squads=1)
    rounds = low.ceil_div(total, team.round * team.squads)
    partials = None
    if most is not None:
        each: ir.Expr = low.to(-(-most // (team.round * team.squads)), total.type)
    elif source or many or facts.at_most(total, choices.one_group):
        each = cut(context, rounds, low.to(1, I32), setup)[0]
    else:
        limit = choices.most_partials if facts.is_host(total) else context.busy_groups
        share = low.compare("max", low.div(limit, low.compare("max", outputs, 1)), 1)
        each, chunks = cut(context, rounds, low.to(share, I32), setup)
        partials = Partials.of(context, nest, outputs, chunks)
    count = facts.param("teams", low.mul(outputs, partials.count)) if partials else outputs
    per_group = threads // team.threads

    def work(group: ir.Expr) -> Sequence[ir.Stmt]:
        out: list[ir.Stmt] = []
        number, length, leads = group, total, teams.leads(team.threads)
        if per_group > 1:
            # Teams past the last row must still take part in shuffles and barriers. They repeat the
            # last row with a length of 0, and store nothing.
            spare = low.add(low.mul(group, per_group), low.div(low.THREAD, team.threads))
            real = context.let("is_real", low.compare("lt", spare, count), out)
            number = context.let("team", low.compare("min", spare, low.sub(count, 1)), out)
            length = context.let("length", build.select(real, total, low.to(0, total.type)), out)
            leads = build.all_of([leads, real])
        chunk: low.Index = 0
        if partials and rows.axes:
            chunk = context.let("chunk", low.mod(number, partials.count), out)
            number = low.div(number, partials.count)
        elif partials:
            chunk, number = number, low.to(0, I32)
        enter = (ir.Let(row, low.to(number, row.type)), *low.enter(rows.axes, row), *rows.before)
        context.learn(enter)
        if per_group > 1 and not partials and _rewrites_inputs(rows):
            # Teams past the last row repeat that row. Without this barrier, one could use an index
            # that the row's own team has already overwritten.
            enter += (low.Barrier(),)
        reduce, results = teams.reduce(context, nest, team, threads, length, chunk, each)
        if partials:
            end = [partials.store(r, row, chunk, acc.get()) for r, acc in results.items()]
        else:
            end = [*(ir.Let(r.var, acc.get()) for r, acc in results.items()), *rows.after]
        return (*out, *enter, *reduce, *low.when(leads, end))

    body, groups = context.each_group(low.ceil_div(count, per_group), threads, work)
    stage = Stage(suffix, (*rows.outside, *setup, *body), threads, (groups,))
    return [stage, *(_by_teams(context, rows, "_finish", partials) if partials else ())]
