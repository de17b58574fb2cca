"""A group works out the terms of its rows' sequential loops, and each row's thread takes its own.

    for i in parallel(n):
        for k in range(ptr[i], ptr[i + 1]):
            s += val[k] * x[col[k]]

With a thread to a row, neighbouring threads read far apart, and one long row holds up its group.
But only the additions must be in order. The term `val[k] * x[col[k]]` depends on `k` alone, so any
thread can work it out. The group puts 1,024 terms at a time in shared memory, with neighbouring
threads on neighbouring terms. Then each row's thread runs the rest of its loop on them. The
operations and their order are the same, and so are the bits.

There are three forms:

- Ragged rows, as above, must follow one another. The group tests that, and runs the loop as written
  if they do not.
- In even rows, as in `a[i, k] * x[k]`, a term may also depend on its row.
- Common terms are the same for all rows, as the other bodies are in an all-pairs loop. Every thread
  takes all of them. Read from global memory, they would have all the threads wait at the same time.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ....dsl import ir
from ....dsl.ir import build, walk
from ....dsl.ir.poly import Poly
from ....dsl.types import BOOL, I32, I64
from ... import low
from ...common.footprint import Effects, escapes, has_long_loop, is_slow, prints, reaches
from ...low import Memory
from ...lowering.axes import slope
from ...lowering.context import Context, Stage
from ...middle.values import conjuncts, is_arithmetic, is_failure_test, test_of
from .teams import WARP

_SPARE = 4  # cells; so many keep each line aligned for wide reads


@dataclass(frozen=True)
class _Split:
    """A loop's body in two: `lets` and `terms` for any thread, and `rest` for the row's own.

    `terms` has the expression for each variable that `rest` takes from shared memory.
    """

    lets: ir.Block
    terms: dict[ir.Expr, ir.Var]
    rest: ir.Block
    is_costly: bool = False  # all the work is left in `rest`, and the terms are plain loads


def _split(
    body: ir.Block, own: set[ir.Node], written: set[object], only: list[ir.Load] | None = None
) -> _Split:
    """`own` has the variables that only the row's thread has. `only` lists the terms allowed."""
    lets: list[ir.Stmt] = []
    loaded: set[ir.Node] = set()
    terms: dict[ir.Expr, ir.Var] = {}
    rest: list[ir.Stmt] = []

    def is_free(expr: ir.Expr) -> bool:
        if only is not None and is_costly(expr) and expr not in only:
            return False
        memories = (getattr(load.buffer, "family", None) for load in walk.find(expr, ir.Load))
        return own.isdisjoint(walk.names(expr)) and written.isdisjoint(memories)

    def is_costly(expr: ir.Expr) -> bool:
        return walk.holds(expr, ir.Load) or not loaded.isdisjoint(walk.names(expr))

    def term(expr: ir.Expr) -> ir.Var:
        return terms.setdefault(
            expr,
            ir.Var(expr.type, getattr(expr, "name", "") if isinstance(expr, ir.Var) else "term"),
        )

    def named(node: Any) -> Any:
        return term(node) if isinstance(node, ir.Var) and node in loaded else node

    def take(node: Any) -> Any:
        """Takes the largest free parts that are sure to be evaluated."""
        if isinstance(node, ir.Expr) and is_free(node) and is_costly(node):
            return term(node)
        if isinstance(node, ir.Var) and node in loaded:
            return term(node)
        if isinstance(node, ir.Select) or getattr(node, "guard", None) is not None:
            return walk.rewrite(node, named)
        return walk.map_children(
            node, lambda n: walk.rewrite(n, named) if isinstance(n, ir.Stmt) else take(n)
        )

    for stmt in body:
        if isinstance(stmt, ir.Let) and is_free(stmt.value):
            lets.append(stmt)
            if is_costly(stmt.value) or not is_arithmetic(stmt.value):
                loaded.add(stmt.var)
                continue
            rest.append(stmt)
        else:
            own.update(walk.bound(stmt))
            rest.append(take(stmt))
    return _Split(tuple(lets), terms, tuple(rest), only is not None)


def stage(context: Context, before: ir.Block, nest: ir.Nest) -> Stage | None:
    loops = [k for k, s in enumerate(nest.body) if isinstance(s, ir.For) and has_long_loop(s)]
    total = context.total(nest.axes, I64)
    if len(loops) != 1 or not nest.axes or not context.tuned or not context.facts.is_host(total):
        return None
    head, loop, tail = nest.body[: loops[0]], nest.body[loops[0]], nest.body[loops[0] + 1 :]
    assert isinstance(loop, ir.For)
    body = tuple(stmt for stmt in loop.body if not is_failure_test(stmt))
    # Spare threads run the head too, and all must reach the barriers.
    if nest.threads or Effects.of(head).writes or prints(nest) or escapes(head) or escapes(body):
        return None
    if walk.holds(nest, low.Point) or reaches((head, body), low.Failed):
        return None
    if build.value_of(loop.step) != 1 or loop.var.type not in (I32, I64) or has_long_loop(body):
        return None
    if context.index_type(nest.axes) is not I32 or not context.choices.stages_terms:
        return None

    written = {getattr(memory, "family", None) for memory in Effects.of(nest).writes}
    forms = (
        ("even", "common") if context.facts.is_host(low.sub(loop.stop, loop.start)) else ("ragged",)
    )
    for form in forms:
        own: set[ir.Node] = {*context.mutable, *walk.bound(head)}
        own.update(() if form == "even" else (axis.var for axis in nest.axes))
        shared: list[ir.Stmt] = []  # the lets of the head that any thread can work out
        for stmt in head:
            if isinstance(stmt, ir.Let) and is_arithmetic(stmt.value):
                if own.isdisjoint(walk.names(stmt.value)):
                    own.remove(stmt.var)
                    shared.append(stmt)
        split = _split(body, set(own), written)
        # With few rows to a group, the threads that have none would idle through a costly rest.
        if crowded := form == "even" and _is_costly(context, split.rest):
            split = _split(body, own, written, _row_loads(context, nest, loop))
        if _pays(context, nest, loop, split, form):
            break
    else:
        return None

    threads = context.group_size(
        context.choices.threads // (2 if form == "common" or crowded else 1)
    )
    size = sum(var.type.dtype.itemsize for var in split.terms.values())
    each = 1 if form == "common" else context.choices.staged_terms * (2 if crowded else 1)
    room = min(context.shared_left - 8 * (threads + 8), context.choices.staged_bytes)
    while each and (each * threads + each * threads // WARP * _SPARE + threads) * size > room:
        each //= 2
    if not each:
        return None
    few = form == "even" and not crowded
    rows = _rows_in_group(context, total, min(threads, WARP) if few else threads)
    rows = threads if form == "common" else rows
    staging = _Staging(context, nest, replace(loop, body=body), split, threads, each, rows)

    def work(group: ir.Expr) -> ir.Block:
        out: list[ir.Stmt] = []
        count = context.let("count", context.total(nest.axes), out)
        first = context.let("first_row", low.mul(group, rows), out)
        length = context.let("rows", low.compare("min", low.sub(count, first), rows), out)
        live = context.let("has_row", low.compare("lt", low.THREAD, length), out)

        def enter(row: ir.Expr) -> ir.Block:
            return low.enter(nest.axes, low.add(first, low.compare("min", row, low.sub(length, 1))))

        out += (*enter(low.THREAD), *head)
        if form == "even":
            out += staging.even(live, lambda row: (*enter(row), *shared))
        else:
            out += staging.common(live) if form == "common" else staging.ragged(live, loop)
        return (*out, *low.when(live, tail))

    groups = low.ceil_div(context.total(nest.axes), rows)
    code, launched = context.each_group(groups, threads, work, between=(low.Barrier(),))
    if form != "ragged":  # there, a choice made on even rows could be ruinous for the next matrix
        context.offer(stages_terms=False)
    else:  # a long row then waits for half as many fetches
        context.offer(threads=2 * context.choices.threads, fetches_early=False)
    if form != "common":
        context.offer(staged_terms=context.choices.staged_terms // 2 if crowded else 2 * each)
    context.notes.append(f"a group works out the terms of {rows} loops over `{loop.var.name}`")
    return Stage("", (*before, *code), threads, (launched,))


def _is_costly(context: Context, block: ir.Block) -> bool:
    slow = any(map(is_slow, walk.find(block, ir.Op)))
    return slow or walk.size(block) > context.choices.unrolled_lane_nodes


def _row_loads(context: Context, nest: ir.Nest, loop: ir.For) -> list[ir.Load]:
    """The loads that move along an iteration's own row."""
    return [
        load
        for load in walk.find(loop.body, ir.Load)
        if all(
            slope(context, load.index[0], var) not in (None, 0)
            for var in (loop.var, nest.axes[-1].var)
        )
    ]


def _pays(context: Context, nest: ir.Nest, loop: ir.For, split: _Split, form: str) -> bool:
    """Whether some term follows memory along the loop, and the threads would not do so together."""
    facts, near = context.facts, context.choices.small_size
    loads = []
    for load in walk.find((split.lets, tuple(split.terms)), ir.Load):
        step = slope(context, load.index[0], loop.var)
        if step is not None and 0 < abs(step.constant or 0) <= near:
            loads.append(load)
    if not loads:
        return False
    if form == "ragged":
        # Ends such as `i` and `n` are no sign of rows that follow one another.
        plain = {*context.known, *(axis.var for axis in nest.axes)}
        ends = (loop.start, loop.stop)
        others = (v for v in walk.find(ends, ir.Var) if v not in plain and not facts.is_host(v))
        return not is_arithmetic(ends) or any(others)
    start, stop = (low.to(end, I64) for end in (loop.start, loop.stop))
    tests = [facts.within(end, 2**30 - 1) for end in (start, stop)]
    if form == "common":
        size = sum(load.type.dtype.itemsize for load in set(loads))
        least = context.scaled(context.choices.cached_bytes) // size
    else:
        steps = (slope(context, load.index[0], nest.axes[-1].var) for load in loads)
        step = next((step for step in steps if step and step.constant is None), None)
        if step is None:
            return False
        least = context.scaled(48)
        tests.append(build.op("ge", build.op("abs", step.expr()), context.scaled(near)))
    return facts.ask_all([*tests, low.compare("ge", low.sub(stop, start), max(1, least))])


def _rows_in_group(context: Context, total: ir.Expr, most: int) -> int:
    """As many as leave enough groups to fill the device."""
    rows = most
    while rows >= 8 and not context.facts.at_least(
        total, context.scaled(rows * context.busy_groups // 2)
    ):
        rows //= 4
    return rows


def _padded(place: ir.Expr) -> ir.Expr:
    """Spare cells after each line of 32 spread rows of that length over the banks."""
    return low.add(place, low.mul(build.op("shr", place, WARP.bit_length() - 1), _SPARE))


class _Staging:
    def __init__(
        self,
        context: Context,
        nest: ir.Nest,
        loop: ir.For,
        split: _Split,
        threads: int,
        each: int,
        rows: int,
    ) -> None:
        self.context, self.nest, self.loop, self.split = context, nest, loop, split
        self.threads, self.each, self.rows = threads, each, rows
        self.size = threads * each
        length = self.size + max(-(-self.size // WARP) * _SPARE, rows)
        self.tiles: dict[ir.Var, tuple[Memory, ir.Stmt]] = {
            var: context.shared(f"{var.name}s", var.type, length) for var in split.terms.values()
        }
        context.staged.update(tile for tile, _ in self.tiles.values())

    def _produce_early(self, enter: Callable[[ir.Expr], ir.Block]) -> ir.Block:
        """As `_produce`, but a thread waits for the tile only once it has its terms in registers.

        So the other warps fetch the next terms while one is still adding up a long row.
        """
        if not self.context.choices.fetches_early:
            return (low.Barrier(), *self._produce(enter, _padded))
        turn, place = ir.Var(I32, "turn"), ir.Var(I32, "place")
        held = {var: low.array(f"next_{var.name}", var.type, self.each) for var in self.tiles}
        start = ir.Let(place, low.add(low.mul(turn, self.threads), low.THREAD))
        keep = (low.store(held[var][0], turn, expr) for expr, var in self.split.terms.items())
        put = (
            low.store(tile, _padded(place), low.load(held[var][0], turn))
            for var, (tile, _) in self.tiles.items()
        )

        def each(*body: ir.Stmt) -> ir.Block:
            return walk.fresh(low.loop(turn, 0, self.each, (start, *body), unroll=True))

        return (
            *(declare for _, declare in (*self.tiles.values(), *held.values())),
            *each(*enter(place), *self.split.lets, *keep),
            low.Barrier(),
            *each(*put),
            low.Barrier(),
        )

    def _produce(
        self, enter: Callable[[ir.Expr], ir.Block], cell: Callable[[ir.Expr], ir.Expr]
    ) -> ir.Block:
        """`enter(place)` binds what the term at a place of the tile depends on."""
        turn = ir.Var(I32, "turn")
        place = ir.Var(I32, "place")
        stores = (
            low.store(self.tiles[var][0], cell(place), expr)
            for expr, var in self.split.terms.items()
        )
        number = low.add(low.mul(turn, self.threads), low.THREAD)
        body = (ir.Let(place, number), *enter(place), *self.split.lets, *stores)
        declarations = (declare for _, declare in self.tiles.values())
        each = low.loop(turn, 0, self.each, walk.fresh(body), unroll=True)
        return (*declarations, *each, low.Barrier())

    def _consume(
        self, base: ir.Expr, start: low.Index, stop: ir.Expr, cell: Callable[[ir.Expr], ir.Expr]
    ) -> ir.Block:
        place, index = ir.Var(I32, "place"), self.loop.var
        body = (
            ir.Let(index, low.to(low.add(base, place), index.type)),
            *(ir.Let(var, low.load(tile, cell(place))) for var, (tile, _) in self.tiles.items()),
            *self.split.rest,
        )
        return low.loop(place, start, stop, walk.fresh(body), unroll=not self.split.is_costly)

    def even(self, live: ir.Expr, enter_row: Callable[[ir.Expr], ir.Block]) -> ir.Block:
        """The tile has a line for each row. A spare cell spreads the lines over the banks."""
        loop, width = self.loop, self.size // self.rows
        base, count = ir.Var(I32, "base"), ir.Var(I32, "terms")
        start, stop = low.to(loop.start, I32), low.to(loop.stop, I32)

        def enter(place: ir.Expr) -> ir.Block:
            return (
                *enter_row(low.div(place, width)),
                *self._enter(base, count, low.mod(place, width)),
            )

        own = build.select(live, count, low.to(0, I32))
        each = (
            ir.Let(count, low.compare("min", low.sub(stop, base), width)),
            *self._produce(enter, lambda place: low.add(place, low.div(place, width))),
            *self._consume(base, 0, own, lambda k: low.add(low.mul(low.THREAD, width + 1), k)),
            low.Barrier(),
        )
        return low.loop(base, start, stop, each, step=width)

    def common(self, live: ir.Expr) -> ir.Block:
        loop, base, count = self.loop, ir.Var(I32, "base"), ir.Var(I32, "terms")
        start, stop = low.to(loop.start, I32), low.to(loop.stop, I32)
        each = (
            ir.Let(count, low.compare("min", low.sub(stop, base), self.size)),
            *self._produce(partial(self._enter, base, count), lambda place: place),
            *self._consume(base, 0, build.select(live, count, low.to(0, I32)), lambda place: place),
            low.Barrier(),
        )
        return low.loop(base, start, stop, each, step=self.size)

    def _enter(self, base: ir.Expr, count: ir.Expr, place: ir.Expr) -> ir.Block:
        """A thread past the last term works that one out again, which spares it a branch."""
        at = low.add(base, low.compare("min", place, low.sub(count, 1)))
        return (ir.Let(self.loop.var, low.to(at, self.loop.var.type)),)

    def _consume_ragged(self, base: ir.Expr, start: ir.Expr, stop: ir.Expr) -> ir.Block:
        """The whole group waits for a long row, so that takes its terms a whole line at a time."""
        out: list[ir.Stmt] = []
        start, stop = self.context.let("start", start, out), self.context.let("stop", stop, out)
        if walk.size(self.split.rest) > self.context.choices.unrolled_lane_nodes:
            return (*out, *self._consume(base, start, stop, _padded))
        long = self.context.let("is_long", low.compare("ge", low.sub(stop, start), 2 * WARP), out)
        first, last, line = low.ceil_div(start, WARP), low.div(stop, WARP), ir.Var(I32, "line")
        whole = self._consume(
            low.add(base, low.mul(line, WARP)),
            0,
            low.to(WARP, I32),
            lambda place: low.add(low.mul(line, WARP + _SPARE), place),
        )
        lines = (
            *low.loop(line, first, last, whole),
            *self._consume(base, low.mul(last, WARP), stop, _padded),
        )
        head = self._consume(base, start, build.select(long, low.mul(first, WARP), stop), _padded)
        return (*out, *head, *low.when(long, lines))

    def _furthest(self, limit: int) -> ir.Expr:
        """A row that ends past an array's end runs as written, since that stops at its failure."""
        context, ends = self.context, list[ir.Expr]()
        for test in filter(None, map(test_of, walk.walk(self.loop.body))):
            for part in conjuncts(test):
                if isinstance(part, ir.Op) and part.name == "lt":
                    at, size = part.args
                    gap = (context.poly(at) - Poly.atom(self.loop.var)).constant
                    if gap is not None and abs(gap) < 2**30 and context.facts.is_host(size):
                        ends.append(low.sub(low.to(size, I64), gap))
        if not ends:
            return low.to(limit, I32)
        furthest = build.op("max", build.balanced("max", ends, ends[0]), 0)
        return context.facts.param("furthest", low.to(build.op("min", furthest, limit), I32))

    def ragged(self, live: ir.Expr, written: ir.For) -> ir.Block:
        """`written` is the loop as the user wrote it, for rows that do not follow one another."""
        context, loop, thread = self.context, self.loop, low.THREAD
        ends, declare_ends = context.shared("ends", I32, self.threads + 1)
        strays, declare_strays = context.shared("strays", I32, 1)  # rows that are out of line
        start, stop = (ir.Var(loop.var.type, f"{loop.var.name}_{end}") for end in ("start", "stop"))
        own_start, own_stop, base, count, last = (
            ir.Var(I32, name) for name in ("own_start", "own_stop", "base", "terms", "last")
        )
        staged, zero = ir.Var(BOOL, "staged"), low.to(0, I32)
        count_stray = ir.Atomic(ir.Var(I32, "earlier"), strays, (zero,), low.to(1, I32), "add")
        limit = 2**31 - 1 - self.size
        orderly = build.all_of(
            [
                low.compare("ge", start, 0),
                low.compare("le", start, stop),
                low.compare("le", stop, self._furthest(limit)),
                low.compare("eq", low.load(ends, thread), own_start),
            ]
        )

        first = low.compare("max", low.sub(own_start, base), 0)
        each = (
            ir.Let(count, low.compare("min", low.sub(last, base), self.size)),
            *self._produce_early(partial(self._enter, base, count)),
            *self._consume_ragged(base, first, low.compare("min", low.sub(own_stop, base), count)),
        )
        return (
            declare_ends,
            declare_strays,
            ir.Let(start, loop.start, span=loop.span),
            ir.Let(stop, loop.stop, span=loop.span),
            ir.Let(own_stop, build.cast(stop, I32)),
            ir.Let(own_start, build.select(live, build.cast(start, I32), own_stop)),
            low.store(ends, low.add(thread, 1), own_stop),
            *low.when(
                low.compare("eq", thread, 0),
                (low.store(ends, 0, own_start), low.store(strays, 0, zero)),
            ),
            low.Barrier(),
            *low.when(build.op("not", orderly), (count_stray,)),
            low.Barrier(),
            ir.Let(staged, low.compare("eq", low.load(strays, 0), 0)),
            ir.Let(
                last,
                low.load(ends, build.select(staged, low.to(self.threads, I32), low.to(0, I32))),
            ),
            *low.loop(base, low.load(ends, 0), last, each, step=self.size),
            *low.when(
                build.all_of([live, build.op("not", staged)]),
                (replace(written, start=start, stop=stop),),
            ),
        )
