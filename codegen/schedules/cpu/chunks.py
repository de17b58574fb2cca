"""The schedule for CPUs: each group is one thread, which runs plain loops over a contiguous chunk.

There are a few chunks for each core. On 2 cores, a map of 1,000,000 iterations is 16 chunks:

    start = group * 62500
    for i in range(start, min(start + 62500, count)):
        ...

The innermost loop is marked `low.Independent`, and `vectors` may later rewrite it with vector
types. Inner nests become ordinary loops. If the driver's compiler vectorises across work-items, a
simple map that `vectors` cannot take gets one work-item for each iteration instead.

A reduction takes one of four forms:

- By columns, if memory runs across the outputs (`columns`).
- By whole rows, if there are many rows or they are short. This is a map over the rows.
- In any order, if there is one output and it is exact. Each chunk is reduced from left to right.
- By blocks otherwise. Each chunk is a power of two of the blocks of `dsl.ir.order`. For each block,
  the thread accumulates the 128 runs in an array, joins them in a tree, and pushes the result on a
  `Stack`.

In the last two, a second stage joins the chunks' results.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from ....dsl import ir
from ....dsl.ir import build, order, walk
from ....dsl.types import F32, F64, I32, I64, Scalar, scalar
from ... import low
from ...common import folds
from ...common.folds import Accumulator
from ...common.footprint import has_long_loop, inner_nests, reaches
from ...low import Builtin
from ...lowering.context import Context, Stage
from .. import columns, jam
from ..crosswise import crosswise
from ..forms import Partials, Rows, cut
from ..private_copies import privatise
from ..stack import Stack
from . import vectors


def _innermost(
    context: Context,
    var: ir.Var,
    start: low.Index,
    stop: low.Index,
    body: ir.Block,
    *,
    unroll: bool = False,
) -> ir.Block:
    # A thread's iterations all use its one slot of scratch, so they cannot run together in a
    # vector.
    return (low.loop if context.slotted else low.independent)(var, start, stop, body, unroll=unroll)


def _over(
    context: Context,
    axes: Sequence[ir.Axis],
    start: ir.Expr,
    stop: ir.Expr,
    body: Callable[[ir.Expr], ir.Block],
) -> ir.Block:
    """Runs `body(flat)` for the iterations numbered `start` to `stop`, row by row."""
    if not axes:
        return low.when(low.compare("lt", start, stop), body(start))
    *outer, last = axes
    if not outer:
        return _innermost(context, last.var, start, stop, body(last.var))
    row = ir.Var(start.type, "row")
    out = list(low.enter(outer, row))
    base = context.let("row_start", low.mul(row, last.count), out)
    first = low.compare("max", low.sub(start, base), 0)
    end = context.let("end", low.compare("min", low.sub(stop, base), last.count), out)
    out += _innermost(context, last.var, first, end, body(low.add(base, last.var)))
    rows = low.loop(row, low.div(start, last.count), low.ceil_div(stop, last.count), out)
    return low.when(low.compare("lt", start, stop), rows)


def _chunks(
    context: Context, nest: ir.Nest, into: list[ir.Stmt]
) -> tuple[ir.Expr, ir.Expr, ir.Expr]:
    """The number of iterations, the length of a chunk, and the number of chunks."""
    total = context.let("count", context.total(nest.axes), into)
    most = context.choices.chunks_per_core * context.target.units
    least = min(context.choices.least_chunk, max(1, context.target.tuned_from))
    least = 1 if has_long_loop(nest.body) else least
    size = context.let("chunk_length", low.compare("max", low.ceil_div(total, most), least), into)
    count = low.ceil_div(total, size) if context.facts.is_host(total) else low.to(most, total.type)
    return total, size, count


def _in_chunks(
    context: Context, nest: ir.Nest, work: Callable[[ir.Expr, ir.Expr, ir.Expr], Sequence[ir.Stmt]]
) -> tuple[ir.Block, ir.Expr, ir.Expr]:
    """Runs `work(chunk, start, stop)` for each chunk.

    Returns the code, the number of groups to launch, and the number of chunks.
    """
    setup: list[ir.Stmt] = []
    total, size, count = _chunks(context, nest, setup)

    def each(chunk: ir.Expr) -> ir.Block:
        out: list[ir.Stmt] = []
        start = context.let("start", low.mul(chunk, size), out)
        stop = context.let("stop", low.compare("min", low.add(start, size), total), out)
        return (*out, *work(chunk, start, stop))

    body, groups = context.each_group(count, 1, each)
    return (*setup, *body), groups, count


def map_stage(context: Context, before: ir.Block, nest: ir.Nest) -> Stage:
    """The entry point for a nest with no reductions. Its inner nests become ordinary loops."""
    copies = privatise(context, nest, 1)
    if not copies.start and (stage := _in_squares(context, before, nest)):
        return stage
    if not copies.start and (stage := _item_stage(context, before, nest)):
        return stage
    if not copies.start and (stage := _jammed(context, before, nest)):
        return stage
    body = _without_nests(context, copies.nest.body)

    def work(chunk: ir.Expr, start: ir.Expr, stop: ir.Expr) -> ir.Block:
        loops = _in_strips(context, nest, body, start, stop) if copies.start else None
        loops = loops or _over(context, nest.axes, start, stop, lambda _: body)
        return (*copies.start, *loops, *copies.finish)

    block, groups, _ = _in_chunks(context, nest, work)
    return Stage("", (*before, *block), 1, (groups,))


def _jammed(context: Context, before: ir.Block, nest: ir.Nest) -> Stage | None:
    """Iterations that each run a sequential loop, several at a time so that they fill vectors."""
    if context.slotted or walk.holds(nest.body, ir.Nest, ir.Scatter):
        return None
    if (sizes := jam.choose_sizes(context, nest)) is None:
        return None

    def tiler(code: ir.Block, dims: jam.Dims) -> ir.Block:
        *rows, (lane, lanes) = dims
        code = low.independent(lane, 0, lanes, code, unroll=True)
        for var, count in reversed(rows):
            code = low.loop(var, 0, count, code, unroll=True)
        return code

    tiles = jam.register_tiles(context, nest, sizes, tiler)
    for shape in ((1, 1, 1), (1, 16, 1), (4, 16, 1)):
        context.offer(jam=shape)
    unit = ir.Var(tiles.count.type, "unit")
    return _tile_stage(context, before, ir.Nest((ir.Axis(unit, tiles.count),), tiles.run(unit)))


def _in_squares(context: Context, before: ir.Block, nest: ir.Nest) -> Stage | None:
    """A map that transposes, a square at a time, so that it uses all of each line that it reads."""
    facts, side = context.facts, context.choices.transposed_side // 2
    if len(nest.axes) < 2 or not context.tuned or context.slotted or has_long_loop(nest.body):
        return None
    other, loads = crosswise(context, nest)
    pair = (other, nest.axes[-1])
    long = [low.compare("ge", axis.count, context.scaled(side)) for axis in pair]
    if not loads or inner_nests(nest.body) or not facts.is_host(context.total(nest.axes)):
        return None
    if not facts.ask_all(long):
        return None
    places = [(axis.var, axis.count) for axis in nest.axes[:-1] if axis is not other]
    places += ((ir.Var(I64, f"{a.var.name}_tile"), low.ceil_div(a.count, side)) for a in pair)
    body = nest.body
    for axis, (tile, _) in zip(pair[::-1], places[::-1], strict=False):
        first = low.mul(tile, side)
        body = low.loop(axis.var, first, low.compare("min", low.add(first, side), axis.count), body)
    context.offer(transposed_side=side)
    context.offer(transposed_side=4 * side)
    context.notes.append(f"the iterations run in squares of {side} by {side}")
    unit, count = ir.Var(I64, "unit"), facts.param("squares", low.mul(*(n for _, n in places)))
    return _tile_stage(
        context, before, ir.Nest((ir.Axis(unit, count),), (*low.decode(unit, places), *body))
    )


def _tile_stage(context: Context, before: ir.Block, tiles: ir.Nest) -> Stage:
    """Runs a nest with one axis, each of whose iterations is a whole tile."""
    unit = tiles.axes[0].var
    block, groups, _ = _in_chunks(
        context, tiles, lambda chunk, start, stop: low.loop(unit, start, stop, tiles.body)
    )
    return Stage("", (*before, *block), 1, (groups,))


def _in_strips(
    context: Context, nest: ir.Nest, body: ir.Block, start: ir.Expr, stop: ir.Expr
) -> ir.Block | None:
    """Splits a loop that ends in a scatter, which would not vectorise, into two loops.

    For each strip of iterations, the first loop computes the subscripts and the values, and
    vectorises. The second scatters them. Returns None if the body has another form.
    """
    *lets, scatter = body
    strip_length = context.choices.strip
    if len(nest.axes) != 1 or not all(isinstance(let, ir.Let) for let in lets):
        return None
    if context.slotted or not isinstance(scatter, ir.Scatter):
        return None
    if scatter.guard is not None or scatter.path:
        return None
    first, count, k = ir.Var(start.type, "strip"), ir.Var(I32, "length"), ir.Var(I32, "k")
    places, declare = low.array("places", scatter.index[0].type, strip_length)
    arrays, keep, value = [declare], [low.store(places, k, scatter.index[0])], scatter.value
    if not isinstance(value, ir.Const):
        values, declare = low.array("values", value.type, strip_length)
        arrays.append(declare)
        keep.append(low.store(values, k, value))
        value = low.load(values, k)
    apply = replace(scatter, index=(low.load(places, k),), value=value)
    strip = (
        *arrays,
        ir.Let(count, low.to(low.compare("min", low.sub(stop, first), strip_length), I32)),
        *low.independent(k, 0, count, (*low.enter(nest.axes, low.add(first, k)), *lets, *keep)),
        *low.loop(k, 0, count, (apply,), unroll=True),
    )
    return low.loop(first, start, stop, strip, step=strip_length)


def _item_stage(context: Context, before: ir.Block, nest: ir.Nest) -> Stage | None:
    """A map with one work-item for each iteration, if the driver will vectorise it across them."""
    axes, facts = nest.axes, context.facts
    if not context.target.vectorises_items or context.slotted or inner_nests(nest.body):
        return None
    if not axes or reaches(nest, ir.Scatter, ir.Atomic, ir.Alloc, ir.For, ir.Loop, ir.Scope):
        return None
    trial = low.independent(axes[-1].var, 0, axes[-1].count, nest.body)
    if vectors.vectorise(context, trial) != trial:
        return None
    counts = [low.to(axis.count, I64) for axis in reversed(axes[-2:])] + [
        context.total(axes[:-2], I64)
    ]
    limits = context.target.grid_limit
    if not facts.ask_all([low.compare("le", n, limits[k]) for k, n in enumerate(counts)]):
        return None
    lets = [
        ir.Let(a.var, Builtin(a.var.type, "item", k)) for k, a in enumerate(reversed(axes[-2:]))
    ]
    rest = low.enter(axes[:-2], Builtin(I64, "item", 2))
    grid = counts if len(axes) > 1 else counts[:1]
    return Stage("", (*before, *rest, *lets, *nest.body), 0, tuple(grid))


def reduce_stages(context: Context, rows: Rows) -> list[Stage]:
    """Chooses among the four forms of reduction that the module's docstring lists."""
    if columns.suits(context, rows) and context.facts.at_least(rows.axes[-1].count, 8):
        return _by_columns(context, rows)
    few = not context.facts.at_least(context.total(rows.axes), context.target.units * 2)
    total = context.total(rows.nest.axes)
    small = context.facts.at_most(total, context.target.tuned_from) and not has_long_loop(
        rows.nest.body
    )
    if (rows.axes and not few) or small:
        return [_whole_rows(context, rows, rows.nest, "")]
    if not rows.axes and all(reduction.reducer.exact for reduction in rows.nest.reductions):
        first, partials = _any_order(context, rows)
    else:
        first, partials = _by_blocks(context, rows)
    return [first, _finish(context, rows, partials)]


def _whole_rows(context: Context, rows: Rows, nest: ir.Nest, suffix: str) -> Stage:
    outer = ir.Nest(rows.axes, (*rows.before, nest, *rows.after))
    return replace(map_stage(context, rows.outside, outer), suffix=suffix)


def _finish(context: Context, rows: Rows, partials: Partials) -> Stage:
    row = low.number(rows.axes, context.index_type(rows.axes))
    return _whole_rows(context, rows, partials.nest(row), "_finish")


def _by_columns(context: Context, rows: Rows) -> list[Stage]:
    def tiler(block: ir.Block, lane: ir.Var) -> ir.Block:
        return _innermost(context, lane, 0, context.choices.cpu_columns, block)

    wanted = context.choices.chunks_per_core * context.target.units
    work = columns.Columns(context, rows, context.choices.cpu_columns, tiler, wanted=wanted)
    body, groups = context.each_group(work.count, 1, work.run)
    first = Stage("", (*rows.outside, *body), 1, (groups,))
    return [first, _finish(context, rows, work.partials)] if work.partials else [first]


def _any_order(context: Context, rows: Rows) -> tuple[Stage, Partials]:
    copies = privatise(context, rows.nest, 1)
    made: list[Partials] = []

    def work(chunk: ir.Expr, start: ir.Expr, stop: ir.Expr) -> ir.Block:
        made.append(
            Partials.of(context, rows.nest, low.to(1, I32), _chunks(context, rows.nest, [])[2])
        )
        body, results = _exact(context, copies.nest, start, stop)
        stores = (made[0].store(r, 0, chunk, value) for r, value in results.items())
        return (*copies.start, *body, *stores, *copies.finish)

    block, groups, _ = _in_chunks(context, rows.nest, work)
    return Stage("", (*rows.outside, *block), 1, (groups,)), made[0]


def _by_blocks(context: Context, rows: Rows) -> tuple[Stage, Partials]:
    nest, setup = rows.nest, list[ir.Stmt]()
    total = context.let("count", context.total(nest.axes), setup)
    most = low.to(4 * context.choices.chunks_per_core * context.target.units, I32)
    blocks, chunks = cut(context, low.ceil_div(total, order.BLOCK), most, setup)
    outputs = context.total(rows.axes)
    partials = Partials.of(context, nest, outputs, chunks)

    def work(number: ir.Expr) -> ir.Block:
        row, chunk = ir.Var(outputs.type, "row"), ir.Var(I32, "chunk")
        enter = (
            *low.decode(number, [(row, 0), (chunk, partials.count)]),
            *low.enter(rows.axes, row),
        )
        body, results = _in_order(context, nest, total, low.mul(chunk, blocks), blocks)
        stores = (partials.store(r, row, chunk, value) for r, value in results.items())
        return (*enter, *rows.before, *body, *stores)

    body, groups = context.each_group(low.mul(outputs, partials.count), 1, work)
    return Stage("", (*rows.outside, *setup, *body), 1, (groups,)), partials


def _without_nests(context: Context, body: ir.Block) -> ir.Block:
    def change(node: ir.Node) -> ir.Node | ir.Block:
        if not isinstance(node, ir.Nest):
            return node
        out: list[ir.Stmt] = []
        if all(reduction.reducer.exact for reduction in node.reductions):
            work, results = _exact(context, node, None, None)
        else:
            total = context.let("count", context.total(node.axes), out)
            blocks = low.to(1, total.type)
            if not context.facts.at_most(total, order.BLOCK):
                count = low.power_of_two(low.ceil_div(total, order.BLOCK))
                blocks = context.let("blocks", count, out)
            work, results = _in_order(context, node, total, low.to(0, total.type), blocks)
        return (*out, *work, *(ir.Let(r.var, value) for r, value in results.items()))

    return walk.rewrite(body, change)


def _exact(
    context: Context, nest: ir.Nest, start: ir.Expr | None, stop: ir.Expr | None
) -> tuple[ir.Block, dict[ir.Reduction, ir.Expr]]:
    """Reduces from left to right, in a loop that the C compiler can vectorise.

    It takes the iterations from `start` to `stop`, or the whole nest if those are None.
    """
    keyed, results = _on_integers(nest)

    def loops(body: ir.Block) -> ir.Block:
        if start is None or stop is None:
            for last in nest.axes[-1:]:
                body = _innermost(context, last.var, 0, last.count, body)
            return folds.plain_loops(nest.axes[:-1], body)
        return _over(context, nest.axes, start, stop, lambda _: body)

    return folds.in_order(keyed, loops), results


def _on_integers(nest: ir.Nest) -> tuple[ir.Nest, dict[ir.Reduction, ir.Expr]]:
    """Makes each float `min` and `max` compare integers that are in the same order as the floats.

    No C compiler vectorises a float maximum that keeps NaN, but all vectorise an integer maximum.
    The integer is the float's bits, with all but the sign flipped if it is negative. A NaN becomes
    the integer that always wins. Returns the new nest, and each original reduction's result.
    """
    results: dict[ir.Reduction, ir.Expr] = {}
    keys: dict[ir.Var, ir.Reduction] = {}
    reductions = []

    def flip(bits: ir.Expr) -> ir.Expr:
        assert isinstance(bits.type, Scalar)
        sign = build.op("shr", bits, bits.type.bits - 1)
        return build.op("xor", bits, build.op("and", sign, bits.type.limits[1]))

    for reduction in nest.reductions:
        op, type = reduction.reducer.op, reduction.var.type
        if op not in ("min", "max") or type not in (F32, F64):
            reductions.append(reduction)
            results[reduction] = reduction.var
            continue
        assert isinstance(type, Scalar)
        key_type = scalar("int", type.bits)
        infinity = int(type.dtype.type(reduction.reducer.identity.value).view(key_type.dtype))
        identity = flip(build.const(key_type, infinity))
        assert isinstance(identity, ir.Const)
        key = ir.Reduction(ir.Var(key_type, reduction.var.name), ir.Reducer(op, identity))
        keys[reduction.var] = key
        reductions.append(key)
        results[reduction] = build.bitcast(flip(key.var), type)

    def change(node: ir.Node) -> ir.Node | ir.Block:
        if not isinstance(node, ir.Fold) or node.var not in keys:
            return node
        key = keys[node.var]
        assert isinstance(key.var.type, Scalar)
        value, bits = ir.Var(node.value.type, "value"), ir.Var(key.var.type, "bits")
        winner = build.const(bits.type, key.var.type.limits[key.reducer.op == "max"])
        ordered = build.select(build.op("isnan", value), winner, flip(bits))
        return (
            ir.Let(value, node.value, span=node.span),
            ir.Let(bits, build.bitcast(value, bits.type)),
            ir.Fold(key.var, ordered),
        )

    keyed = replace(nest, body=walk.rewrite(nest.body, change), reductions=tuple(reductions))
    return keyed, results


def _in_order(
    context: Context, nest: ir.Nest, total: ir.Expr, first: ir.Expr, blocks: ir.Expr
) -> tuple[ir.Block, dict[ir.Reduction, ir.Expr]]:
    """Reduces a power of two of `blocks`, from block `first`, in the order of `dsl.ir.order`."""
    type = total.type
    results, out = folds.accumulators(nest)
    ordered = [r for r in nest.reductions if not r.reducer.commutative]
    runs = [r for r in nest.reductions if r not in ordered]
    single = build.value_of(blocks) == 1
    pieces = {r: blocks if r in runs else low.mul(blocks, order.STEPS) for r in results}
    stacks = {r: Stack(context, r, count) for r, count in pieces.items()}
    arrays = {r: low.array(f"{r.var.name}_runs", r.var.type, 2 * order.LANES) for r in results}
    out += (s for r in results for s in (*stacks[r].start, arrays[r][1]))
    turn, step, lane = ir.Var(type, "block"), ir.Var(I32, "step"), ir.Var(I32, "lane")

    def lanes_from(start: ir.Expr, into: list[ir.Stmt]) -> ir.Expr:
        left = low.compare("max", low.compare("min", low.sub(total, start), order.LANES), 0)
        return context.let("lanes", low.to(left, I32), into)

    def clear(reductions: list[ir.Reduction], count: low.Index) -> ir.Block:
        fills = [low.store(arrays[r][0], lane, r.reducer.identity) for r in reductions]
        return low.loop(lane, 0, count, fills)

    block: list[ir.Stmt] = []
    base = context.let("base", low.mul(low.add(first, turn), order.BLOCK), block)
    each_step: list[ir.Stmt] = []
    start = context.let("start", low.add(base, low.mul(step, order.LANES)), each_step)
    live = lanes_from(start, each_step)
    each_step += clear(ordered, live)

    def fold(flat: ir.Expr) -> ir.Block:
        accs = {r: Accumulator(arrays[r][0], low.sub(flat, start)) for r in results}
        return folds.fold_into(nest, accs)

    each_step += _over(context, nest.axes, start, low.add(start, live), fold)
    for r in ordered:
        each_step += _tree(r, arrays[r][0], live, results[r])
        each_step += stacks[r].push(low.add(low.mul(turn, order.STEPS), step), results[r])
    ragged: list[ir.Stmt] = []
    live = lanes_from(base, ragged)
    left = low.compare("max", low.sub(total, base), 0)
    used = low.to(low.compare("min", low.ceil_div(left, order.LANES), order.STEPS), I32)
    ragged += (*clear(runs, live), *low.loop(step, 0, order.STEPS if ordered else used, each_step))
    for r in runs:
        ragged += _tree(r, arrays[r][0], live, results[r])

    plain = len(nest.axes) == 1 and not ordered
    if not plain or not context.tuned or context.facts.at_most(total, order.BLOCK - 1):
        block += ragged
    else:
        flat = low.add(base, low.mul(step, order.LANES), lane)
        lanes = {r: low.array(f"{r.var.name}_lanes", r.var.type, order.LANES) for r in runs}
        accs = {r: Accumulator(lanes[r][0], lane) for r in runs}
        body = (*low.enter(nest.axes, flat), *folds.fold_into(nest, accs))
        # With its lanes unrolled, a block stays in registers and reads memory straight through.
        unroll = walk.size(body) <= context.choices.unrolled_lane_nodes and not has_long_loop(body)
        sweep = _innermost(context, lane, 0, order.LANES, body, unroll=unroll)

        def each_lane(stmts: Iterable[ir.Stmt]) -> ir.Block:
            return low.independent(lane, 0, order.LANES, tuple(stmts), unroll=True)

        full = [
            *(lanes[r][1] for r in runs),
            *each_lane(accs[r].set(r.reducer.identity) for r in runs),
            *low.rolled(low.loop(step, 0, order.STEPS, sweep)),
            *each_lane(low.store(arrays[r][0], lane, accs[r].get()) for r in runs),
        ]
        for r in runs:
            full += _full_tree(r, arrays[r][0], results[r])
        block += low.when(low.compare("le", low.add(base, order.BLOCK), total), full, ragged)
    for r in runs:
        block += stacks[r].push(turn, results[r])
    out += low.loop(turn, 0, 1 if single else blocks, block)
    return tuple(out), {r: acc.get() for r, acc in results.items()}


def _full_tree(reduction: ir.Reduction, values: ir.Buffer, result: Accumulator) -> ir.Block:
    """The tree over a whole block's runs.

    Each level is stored after the level before in `values`, and not over it, so that its loop
    vectorises.
    """
    out: list[ir.Stmt] = []
    k, start, count = ir.Var(I32, "k"), 0, order.LANES
    while count > 8:
        pair = [low.load(values, low.add(low.mul(k, 2), start + side)) for side in (0, 1)]
        joined = low.store(values, low.add(k, start + count), folds.tree(reduction.reducer, pair))
        out += low.independent(k, 0, count // 2, (joined,), unroll=True)
        start, count = start + count, count // 2
    last = [low.load(values, start + k) for k in range(count)]
    return (*out, result.set(folds.tree(reduction.reducer, last)))


def _tree(
    reduction: ir.Reduction, values: ir.Buffer, live: ir.Expr, result: Accumulator
) -> ir.Block:
    """The tree over the first `live` values, in place."""
    reducer, k, done = reduction.reducer, ir.Var(I32, "k"), ir.Label()
    count, start = folds.variable("left", live)
    pair = [low.load(values, low.add(low.mul(k, 2), side)) for side in (0, 1)]
    level = (
        ir.If(low.compare("le", count.get(), 1), (ir.Break(done),)),
        low.store(values, count.get(), reducer.identity),
        count.set(low.ceil_div(count.get(), 2)),
        *low.loop(k, 0, count.get(), (low.store(values, k, folds.tree(reducer, pair)),)),
    )
    top = build.select(low.compare("gt", live, 0), low.load(values, 0), reducer.identity)
    return (*start, ir.Loop(done, level), result.set(top))
