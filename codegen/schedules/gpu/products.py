"""Tiles in shared memory, for loops that are shaped like a matrix product.

    for i, j in parallel(n, m):
        for l in range(k):
            s = f(s, a[i, l], b[l, j])

Each load in the loop depends on only one of `i` and `j`, so a whole row or column of iterations
reads the same value. A group takes 128 by 128 iterations, and each thread 8 by 8 of them, as a
`Jam`. The group copies the operands of 8 turns into shared memory, where each is read 128 times.
While it works on one half of that memory, it fetches the next turns into the other. Every
iteration still takes its turns in order, so `f` may be anything: distances, correlations and
shortest paths are tiled as products are.

Iterations past the edge repeat the last row or column, and stop before the code after the loop.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ....dsl import ir
from ....dsl.ir import build, walk
from ....dsl.types import I32, I64
from ... import low
from ...common.footprint import Effects, has_long_loop
from ...low import Memory
from ...lowering.axes import slope
from ...lowering.context import Context, Stage
from ...middle.values import certain, outside
from ..jam import Jam
from . import packs

_QUAD = 4  # neighbouring rows or columns that a thread reads from shared memory in one access
_MOST_OPERANDS = 6


@dataclass(frozen=True)
class _Operand:
    """`index` is the load's offset in terms of the loop's variable and of the nest's axes."""

    memory: Memory
    index: ir.Expr
    side: int  # 0 if it depends on the row, and 1 if on the column
    along_loop: bool  # whether neighbouring turns read neighbouring elements


@dataclass(frozen=True)
class _Product:
    jam: Jam
    loop: ir.For
    sides: tuple[ir.Axis, ir.Axis]
    operands: dict[ir.Load, _Operand]


def stage(context: Context, before: ir.Block, nest: ir.Nest) -> Stage | None:
    if not context.tuned or not context.facts.is_host(context.total(nest.axes, I64)):
        return None
    if context.index_type(nest.axes) is not I32 or nest.threads:
        return None
    for row in reversed(nest.axes[:-1]):
        product = _match(context, nest, (row, nest.axes[-1]))
        if product and (shape := _choose(context, nest, product)):
            return _Tiling(context, nest, product, shape).stage(before)
    return None


def _match(context: Context, nest: ir.Nest, sides: tuple[ir.Axis, ir.Axis]) -> _Product | None:
    jam = Jam(context, nest.body, [side.var for side in sides])
    if not jam.is_possible or len(jam.loops) != 1:
        return None
    (loop,) = jam.loops
    head = nest.body[: next(k for k, stmt in enumerate(nest.body) if stmt is loop) + 1]
    if build.value_of(loop.step) != 1 or has_long_loop(loop.body) or loop.var.type is not I32:
        return None
    if Effects.of(head).writes or walk.size(loop) > context.choices.product_nodes:
        return None
    written = {getattr(memory, "family", None) for memory in Effects.of(nest).writes}
    always = {part for stmt in loop.body for part in certain(stmt)}
    operands = {}
    for load in walk.find(loop.body, ir.Load):
        assert isinstance(load.buffer, Memory)
        index = outside(load.index[0], nest.body, context.mutable, [loop.var])
        if index is None or load.buffer.family in written:
            return None
        used = [k for k, side in enumerate(sides) if side.var in walk.names(index)]
        if not used:
            continue
        if len(used) > 1 or load not in always or load.guard is not None or load.path:
            return None
        along = slope(context, index, loop.var) in (1, -1)
        operands[load] = _Operand(load.buffer, index, used[0], along)
    distinct = set(operands.values())
    both = {operand.side for operand in distinct} == {0, 1}
    return (
        _Product(jam, loop, sides, operands) if both and len(distinct) <= _MOST_OPERANDS else None
    )


@dataclass(frozen=True)
class _Shape:
    """For rows and for columns: the threads of a group, and the iterations of a thread."""

    seats: tuple[int, int]
    each: tuple[int, int]
    depth: int  # turns at a time

    @property
    def threads(self) -> int:
        return self.seats[0] * self.seats[1]

    def lines(self, side: int) -> int:
        return self.seats[side] * self.each[side]


def _choose(context: Context, nest: ir.Nest, product: _Product) -> _Shape | None:
    """The largest tile that fits, and of which there are enough to fill the device."""
    facts, choices, loop = context.facts, context.choices, product.loop
    seats = (16, 16) if context.target.group_limit >= 256 else (4, 8)
    ends = [low.to(end, I64) for end in (loop.start, loop.stop)]
    tests = [facts.within(end, 2**30 - 1) for end in ends]
    tests.append(low.compare("ge", low.sub(ends[1], ends[0]), max(1, context.scaled(16))))
    tests += (low.compare("ge", side.count, max(1, context.scaled(32))) for side in product.sides)
    if seats[0] * seats[1] > context.target.group_limit or not facts.ask_all(tests):
        return None
    total = context.total(nest.axes, I64)
    for each, depth in choices.product_tiles:
        shape = _Shape(seats, each, depth)
        shared = sum(
            2 * depth * (shape.lines(o.side) + _QUAD) * o.memory.type.dtype.itemsize + 16
            for o in set(product.operands.values())
        )
        registers = each[0] * each[1] * product.jam.held_bytes
        # The smallest tile may keep more, since not all that it keeps need be live at once.
        smallest = each == choices.product_tiles[-1][0]
        if shared > context.shared_left or registers > choices.tile_bytes * (2 if smallest else 1):
            continue
        if max(shape.lines(0), shape.lines(1), depth) > shape.threads:
            continue  # the group must be able to fetch a whole line of the tile at once
        size = shape.lines(0) * shape.lines(1)
        roomy = [low.compare("ge", total, context.scaled(size * context.target.units * 3 // 2))]
        roomy += (
            low.compare("ge", side.count, context.scaled(shape.lines(k) * 3 // 4))
            for k, side in enumerate(product.sides)
        )
        if smallest or facts.ask_all(roomy):
            return shape
    return None


class _Tiling:
    def __init__(self, context: Context, nest: ir.Nest, product: _Product, shape: _Shape) -> None:
        self.context, self.nest, self.product, self.shape = context, nest, product, shape
        self.firsts = [ir.Var(I32, f"{side.var.name}_first") for side in product.sides]
        self.seats = [ir.Var(I32, "y"), ir.Var(I32, "x")]
        self.row, self.quad, self.lane = (ir.Var(I32, name) for name in ("row", "part", "lane"))
        self.dims = [
            (self.row, shape.each[0]),
            (self.quad, shape.each[1] // _QUAD),
            (self.lane, _QUAD),
        ]
        self.tiles = {
            operand: context.shared(
                f"{operand.memory.name}_tile",
                operand.memory.type,
                2 * shape.depth * (shape.lines(operand.side) + _QUAD),
            )
            for operand in dict.fromkeys(product.operands.values())
        }

        self.fetched = {
            operand: low.array(
                f"{operand.memory.name}_next",
                operand.memory.type,
                shape.lines(operand.side) * shape.depth // shape.threads,
            )
            for operand in self.tiles
        }

    def _line(self, side: int) -> ir.Expr:
        """The row or column of the group's tile that the thread is at. Its quads lie apart."""
        row = (low.div(self.row, _QUAD), low.mod(self.row, _QUAD))
        quad, place = (self.quad, self.lane) if side else row
        return low.add(
            low.mul(quad, _QUAD * self.shape.seats[side]), low.mul(self.seats[side], _QUAD), place
        )

    def _index(self, side: int, line: ir.Expr) -> ir.Expr:
        count = self.product.sides[side].count
        index = low.add(self.firsts[side], line)
        even = self.context.facts.ask(low.compare("eq", low.mod(count, self.shape.lines(side)), 0))
        return index if even else low.compare("min", index, low.sub(count, 1))

    def _cell(self, operand: _Operand, half: low.Index, term: ir.Expr, line: ir.Expr) -> ir.Expr:
        # The padding spreads a column of the tile over the banks of shared memory.
        pitch = self.shape.lines(operand.side) + _QUAD
        return low.add(low.mul(low.add(low.mul(half, self.shape.depth), term), pitch), line)

    def stage(self, before: ir.Block) -> Stage:
        context, shape, sides = self.context, self.shape, self.product.sides
        places = [(a.var, a.count) for a in self.nest.axes if not any(a is side for side in sides)]
        numbers = [ir.Var(I32, f"{side.var.name}_tile") for side in sides]
        for k, side in enumerate(sides):
            count = low.ceil_div(side.count, shape.lines(k))
            places.append((numbers[k], context.facts.param(f"{side.var.name}_tiles", count)))
        # A warp is 4 by 8 seats, which reads the fewest distinct words of shared memory.
        thread, across = low.THREAD, shape.seats[1]
        y = low.add(low.mul(low.div(thread, 4 * across), 4), low.mod(low.div(thread, 8), 4))
        x = low.add(low.mul(low.mod(low.div(thread, 32), across // 8), 8), low.mod(thread, 8))

        def work(group: ir.Expr) -> ir.Block:
            start = (
                *low.decode(group, places),
                *(ir.Let(self.firsts[k], low.mul(numbers[k], shape.lines(k))) for k in (0, 1)),
                *map(ir.Let, self.seats, (y, x)),
            )
            context.learn(start)
            enter = tuple(ir.Let(sides[k].var, self._index(k, self._line(k))) for k in (0, 1))
            return (*start, *self.product.jam.emit(self.dims, enter, self._segment, self._loop))

        groups = low.mul(*(count for _, count in places))
        body, launched = context.each_group(groups, shape.threads, work, between=(low.Barrier(),))
        names = ", ".join(dict.fromkeys(f"`{operand.memory.name}`" for operand in self.tiles))
        context.notes.append(
            f"a group takes {shape.lines(0)} by {shape.lines(1)} iterations, "
            f"with {names} in shared memory"
        )
        kept = shape.each[0] * shape.each[1] * self.product.jam.held_bytes
        context.fenced.update(operand.memory for operand in self.tiles)
        context.offer(product_tiles=((shape.each, 24 - shape.depth),))
        context.offer(product_tiles=context.choices.product_tiles[-1:])
        declarations = (declare for _, declare in self.tiles.values())
        return Stage(
            "",
            (*before, *declarations, *body),
            shape.threads,
            (launched,),
            2 if kept <= context.choices.tile_bytes else 1,
        )

    def _each(self, code: ir.Block) -> ir.Block:
        for var, count in reversed(self.dims):
            code = low.loop(var, 0, count, code, unroll=True)
        return code

    def _segment(self, code: ir.Block, last: bool) -> ir.Block:
        if not last:
            return self._each(code)
        context, sides = self.context, self.product.sides
        lines = [low.add(self.firsts[k], self._line(k)) for k in (0, 1)]
        row, column = (ir.Let(side.var, at) for side, at in zip(sides, lines, strict=True))
        inside = [low.compare("lt", at, side.count) for side, at in zip(sides, lines, strict=True)]
        code = (column, *code[2:])  # in place of the clipped row and column
        if context.facts.ask(low.compare("eq", low.mod(sides[1].count, _QUAD), 0)):
            first = walk.rewrite(
                walk.substitute(inside[1], {self.lane: low.to(0, I32)}), low.refold
            )
            context.learn(row)
            code = low.when(first, packs.tile(context, code, self.dims[-1:]))
        else:
            code = low.loop(self.lane, 0, _QUAD, low.when(inside[1], code), unroll=True)
        code = low.loop(self.quad, 0, self.dims[1][1], code, unroll=True)
        return low.loop(
            self.row, 0, self.dims[0][1], (row, *low.when(inside[0], code)), unroll=True
        )

    def _copies(self, first: ir.Expr, half: low.Index) -> tuple[ir.Block, ir.Block]:
        """Fetches the operands from turn `first` on into registers; and puts them in one `half`."""
        shape, loop = self.shape, self.product.loop
        fetch: list[ir.Stmt] = []
        stash: list[ir.Stmt] = []
        for operand, (tile, _) in self.tiles.items():
            lines, k = shape.lines(operand.side), ir.Var(I32, "item")
            share = lines * shape.depth // shape.threads
            # Neighbouring threads read neighbouring elements.
            width = shape.depth if operand.along_loop else lines
            near = low.mod(low.THREAD, width)
            far = low.add(low.div(low.THREAD, width), low.mul(k, shape.threads // width))
            term, line = (near, far) if operand.along_loop else (far, near)
            values = {
                loop.var: low.compare("min", low.add(first, term), low.sub(loop.stop, 1)),
                self.product.sides[operand.side].var: self._index(operand.side, line),
            }
            held = self.fetched[operand][0]
            value = low.load(operand.memory, walk.substitute(operand.index, values))
            put = low.store(tile, self._cell(operand, half, term, line), low.load(held, k))
            fetch += low.loop(k, 0, share, (low.store(held, k, value),), unroll=True)
            stash += low.loop(k, 0, share, (put,), unroll=True)
        return tuple(fetch), tuple(stash)

    def _loop(self, loop: ir.For, code: ir.Block) -> ir.Block:
        facts, depth = self.context.facts, self.shape.depth
        turn, term = ir.Var(I32, f"{loop.var.name}_tile"), ir.Var(I32, "term")
        length = low.sub(loop.stop, loop.start)
        turns = facts.param("turns", low.div(length, depth))

        def terms(number: ir.Expr, count: low.Index, *, unroll: bool) -> ir.Block:
            def redirect(node: Any) -> Any:
                operand = self.product.operands.get(node) if isinstance(node, ir.Load) else None
                if operand is None:
                    return node
                cell = self._cell(operand, low.mod(number, 2), term, self._line(operand.side))
                return low.load(self.tiles[operand][0], cell)

            index = ir.Let(loop.var, low.add(loop.start, low.mul(number, depth), term))
            return low.loop(
                term, 0, count, (index, *self._each(walk.rewrite(code, redirect))), unroll=unroll
            )

        # The barrier keeps the compiler from putting off a fetch until its values are due.
        fetch, stash = self._copies(
            low.add(loop.start, low.mul(low.add(turn, 1), depth)), low.mod(turn, 2)
        )
        each = (*stash, *fetch, low.Barrier(), *terms(turn, depth, unroll=True))
        first, last = self._copies(loop.start, low.mod(turns, 2))
        out = (
            *(declare for _, declare in self.fetched.values()),
            *first,
            *low.loop(turn, 0, turns, each),
        )
        if facts.hope(low.compare("eq", low.mod(length, depth), 0)):
            return out
        rest = terms(turns, facts.param("left_over", low.mod(length, depth)), unroll=False)
        return (*out, *last, low.Barrier(), *low.rolled(rest))
