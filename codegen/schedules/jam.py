"""Runs several iterations in one thread with their sequential loops merged: "unroll and jam".

    for i in parallel(n):             for each tile of 4 values of i:
        s = 0                             for j in range(4): s[j] = 0
        for k in range(m):       ->       for k in range(m):
            s += f(x[i], y[k])                for j in range(4): s[j] += f(x[i + j], y[k])
        out[i] = s                        for j in range(4): out[i + j] = s[j]

The tile loads `y[k]` once and uses it four times, and its sums are independent, so they overlap on
a GPU and fill a vector on a CPU. Each iteration still does its own operations in its own order.

A loop is shared if it has the same turns in every iteration of the tile. The code between shared
loops forms segments, each of which runs once for every iteration. A variable that outlives its
segment becomes a private array, unless it is index arithmetic, which each segment repeats.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from ...dsl import ir
from ...dsl.ir import build, walk
from ...dsl.ir.effects import accesses
from ...dsl.types import I32, I64, is_integer
from .. import low
from ..common import folds
from ..common.footprint import Effects, escapes, has_long_loop, prints
from ..lowering.axes import slope
from ..lowering.context import Context
from ..middle.values import is_arithmetic

_FEWEST_TURNS = 8

Dims = Sequence[tuple[ir.Var, int]]
# Runs a block for every value of some variables, given with their counts. The last is the lane.
Tiler = Callable[[ir.Block, Dims], ir.Block]


class Jam:
    """A nest's body, taken apart for a tile in which `axes` vary."""

    def __init__(self, context: Context, body: ir.Block, axes: Sequence[ir.Var]) -> None:
        self.context, self.body = context, body
        self._varying: set[ir.Node] = {*axes, *(s.var for s in walk.find(body, ir.Assign))}
        self._repeated: set[ir.Node] = set(axes)
        self.loops: list[ir.For] = []  # the shared ones, outermost first
        self._classify(body)
        segments = [part for part in self._all_parts(body) if isinstance(part, tuple)]
        owners = {v: id(part[0]) for part in segments for v in map(_bound_by, part) if v}
        self.held = list(
            dict.fromkeys(
                var
                for part in segments
                for var in walk.find(part, ir.Var)
                if owners.get(var, id(part[0])) != id(part[0]) and var not in self._repeated
            )
        )

    @property
    def held_bytes(self) -> int:
        """What each iteration of the tile keeps from one segment to the next."""
        return sum(var.type.dtype.itemsize for var in self.held)

    @property
    def is_possible(self) -> bool:
        # A thread has one copy of an iteration's array, whether that is private or in scratch.
        own = self.context.slotted or walk.holds(self.body, ir.Alloc, low.Point)
        own = own or walk.holds(self.body, ir.Atomic, low.Failed)
        return (
            bool(self.loops)
            and not own
            and not any(map(escapes, self.body))
            and not prints(self.body)
        )

    def varies(self, tree: object) -> bool:
        return not self._varying.isdisjoint(walk.names(tree))

    def computed_from(self, axis: ir.Var) -> set[ir.Node]:
        """The variables whose values may depend on `axis`."""
        found: set[ir.Node] = {axis, *(stmt.var for stmt in walk.find(self.body, ir.Assign))}
        for stmt in walk.find(self.body, (ir.Let, ir.For)):
            inputs = stmt.value if isinstance(stmt, ir.Let) else stmt.start
            if not found.isdisjoint(walk.names(inputs)):
                found.add(stmt.var)
        return found

    def _classify(self, block: ir.Block) -> None:
        for stmt in block:
            if isinstance(stmt, ir.Let):
                names = self._varying.intersection(walk.names(stmt.value))
                # A load may come after a store of the same iteration, so it stays in its place.
                if names or not is_arithmetic(stmt.value):
                    self._varying.add(stmt.var)
                    if is_integer(stmt.var.type) and is_arithmetic(stmt.value):
                        self._repeated |= {stmt.var} if names <= self._repeated else set()
            elif isinstance(stmt, ir.For) and self._is_shared(stmt):
                self.loops.append(stmt)
                self._classify(stmt.body)
            else:
                self._varying.update(walk.bound(stmt))

    def _is_shared(self, loop: ir.For) -> bool:
        bounds = (loop.start, loop.stop, loop.step)
        uniform = is_arithmetic(bounds) and not self.varies(bounds)
        # A loop that must be unrolled is part of a segment, and so is one of very few turns.
        start, stop = build.value_of(loop.start), build.value_of(loop.stop)
        long = has_long_loop(loop) or (not loop.unroll and stop - start >= _FEWEST_TURNS)
        return uniform and not escapes(loop.body) and long

    def _parts(self, block: ir.Block) -> Iterator[ir.Block | ir.Let | ir.For]:
        """Segments, shared loops, and the lets that are the same in the whole tile."""
        for shared, stmts in groupby(block, lambda s: any(s is loop for loop in self.loops)):
            rest = []
            for stmt in stmts:
                uniform = isinstance(stmt, ir.Let) and stmt.var not in self._varying
                if isinstance(stmt, ir.Let | ir.For) and (shared or uniform):
                    yield stmt
                else:
                    rest.append(stmt)
            if rest:
                yield tuple(rest)

    def _all_parts(self, block: ir.Block) -> Iterator[ir.Block | ir.Let | ir.For]:
        for part in self._parts(block):
            yield part
            if isinstance(part, ir.For):
                yield from self._all_parts(part.body)

    def emit(
        self,
        dims: Dims,
        enter: ir.Block,
        segment: Callable[[ir.Block, bool], ir.Block],
        innermost: Callable[[ir.For, ir.Block], ir.Block],
    ) -> ir.Block:
        """The tile's code. `enter` binds the axes from the variables of `dims`.

        `segment(code, last)` must run code for the whole tile; `last` says that no loop follows.
        `innermost(loop, code)` must do so in each turn of a shared loop that holds no other.
        """
        place = low.to(0, I32)
        for var, count in dims:
            place = low.add(low.mul(place, count), var)
        size = math.prod(count for _, count in dims)
        arrays = {var: low.array(var.name, var.type, size) for var in self.held}

        def hold(node: Any) -> Any:
            if isinstance(node, ir.Let | ir.Assign) and node.var in arrays:
                path, guard = getattr(node, "path", ()), getattr(node, "guard", None)
                store = ir.Store(
                    arrays[node.var][0], (place,), node.value, path, guard, span=node.span
                )
                return walk.map_children(store, hold)
            if isinstance(node, ir.Declare) and node.name in arrays:
                return ()
            if isinstance(node, ir.Var) and node in arrays:
                return low.load(arrays[node][0], place)
            return walk.map_children(node, hold)

        def block(stmts: ir.Block, repeats: ir.Block, top: bool) -> ir.Block:
            out: list[ir.Stmt] = []
            parts = list(self._parts(stmts))
            for part in parts:
                if isinstance(part, ir.Let):
                    out.append(part)
                elif isinstance(part, tuple):
                    code = (*repeats, *walk.map_children(part, hold))
                    repeats += tuple(s for s in part if _bound_by(s) in self._repeated)
                    out += segment(code, top and part is parts[-1])
                elif any(s is loop for s in part.body for loop in self.loops):
                    out.append(replace(part, body=block(part.body, repeats, False)))
                else:
                    out += innermost(part, (*repeats, *walk.map_children(part.body, hold)))
            return tuple(out)

        return (*(declare for _, declare in arrays.values()), *block(self.body, enter, True))


def _bound_by(stmt: ir.Stmt) -> ir.Var | None:
    if isinstance(stmt, ir.Declare) and isinstance(stmt.name, ir.Var):
        return stmt.name
    return stmt.var if isinstance(stmt, ir.Let) else None


def shared_loads(context: Context, jam: Jam, axis: ir.Var) -> int:
    """How many loads in the shared loops serve several neighbouring iterations along `axis`."""
    count = 0
    for loop in jam.loops:
        own = [s for s in loop.body if not any(s is inner for inner in jam.loops)]
        for load in dict.fromkeys(walk.find(own, ir.Load)):
            moves = slope(context, load.index[0], axis)
            # Either all of them read one element, or a window slides, as in `x[i + k]`.
            meets = moves in (0, slope(context, load.index[0], loop.var))
            count += meets and not _is_gather(context, jam, load, axis)
    return count


def _is_gather(context: Context, jam: Jam, load: ir.Load, axis: ir.Var) -> bool:
    """Whether a subscript changes along `axis` in a way that its slope does not show.

    In `x[first + k]` the slope is 0, though each iteration may have loaded a `first` of its own.
    """
    moving = jam.computed_from(axis)
    atoms = (atom for atom in context.poly(load.index[0]).atoms if atom is not axis)
    return any(not isinstance(atom, ir.Var) or atom in moving for atom in atoms)


def _is_strided(context: Context, jam: Jam, axis: ir.Var) -> bool:
    """Whether neighbouring iterations may read far apart, which a tile would make further still."""
    return any(
        slope(context, load.index[0], axis) not in (0, 1, -1)
        or not jam.computed_from(axis).isdisjoint(set(context.poly(load.index[0]).atoms) - {axis})
        for load in walk.find(jam.loops[0], ir.Load)
    )


@dataclass(frozen=True)
class Tiles:
    """`run(k)` is the work of unit `k`, for `k` below `count`."""

    count: ir.Expr
    run: Callable[[ir.Expr], ir.Block]


def register_tiles(
    context: Context, nest: ir.Nest, sizes: dict[ir.Var, int], tiler: Tiler
) -> Tiles:
    """Cuts a nest into tiles with these `sizes` along some axes, of which one is the last.

    The innermost loops go several turns at a time. Each iteration that is left over at an edge is
    a unit of its own, so that no thread has to run several of them one after another.
    """
    facts, axes = context.facts, nest.axes
    type, depth = context.index_type(axes), context.choices.jam[2]
    jam = Jam(context, nest.body, list(sizes))
    size = [sizes.get(axis.var, 1) for axis in axes]
    ends = [low.to(axis.count, type) for axis in axes]
    counts = [
        facts.param(f"{axis.var.name}_tiles", low.div(end, n))
        for axis, end, n in zip(axes, ends, size, strict=True)
    ]
    edges = [low.mul(count, n) for count, n in zip(counts, size, strict=True)]
    # For each ragged axis, the extents of the strip past its last whole tile.
    strips = {
        k: [facts.param("edge", e) for e in (*edges[:k], low.mod(ends[k], n), *ends[k + 1 :])]
        for k, n in enumerate(size)
        if not facts.hope(low.compare("eq", low.mod(ends[k], n), 0))
    }
    lengths = {k: facts.param("strip", low.mul(*extents)) for k, extents in strips.items()}
    left_over = facts.param("left_over", low.add(low.to(0, type), *lengths.values()))
    names = {axis.var: "lane" if axis is axes[-1] else "row" for axis in axes}
    dims = {a.var: (ir.Var(I32, names[a.var]), sizes[a.var]) for a in axes if a.var in sizes}

    def whole(unit: ir.Expr) -> ir.Block:
        tiles = [ir.Var(type, f"{axis.var.name}_tile") for axis in axes]
        out = list(low.decode(unit, list(zip(tiles, counts, strict=True))))
        enter: list[ir.Stmt] = []
        for axis, tile, n in zip(axes, tiles, size, strict=True):
            at = low.add(low.mul(tile, n), dims[axis.var][0]) if axis.var in dims else tile
            (enter if axis.var in dims else out).append(ir.Let(axis.var, low.to(at, axis.var.type)))
        context.learn(out)
        shape = list(dims.values())

        def innermost(loop: ir.For, code: ir.Block) -> ir.Block:
            single = (replace(loop, body=tiler(code, shape)),)
            if depth == 1 or build.value_of(loop.step) != 1 or _turns_meet(loop):
                return single
            if not _has_room(context, loop):
                return single
            turn, step = ir.Var(loop.var.type, f"{loop.var.name}_tile"), ir.Var(I32, "step")
            length = low.compare("max", low.sub(loop.stop, loop.start), 0)
            turns = facts.param("turns", low.div(length, depth))
            at = low.add(loop.start, low.mul(turn, depth), step)
            index = ir.Var(loop.var.type, loop.var.name)
            deep = (ir.Let(index, at), *walk.fresh(code, {loop.var: index}))
            main = low.loop(turn, 0, turns, tiler(deep, [(step, depth), *shape]))
            rest = replace(single[0], start=low.add(loop.start, low.mul(turns, depth)))
            return (*main, *low.rolled((rest,)))

        return (*out, *jam.emit(shape, tuple(enter), lambda code, _: tiler(code, shape), innermost))

    def single(unit: ir.Expr) -> ir.Block:
        places = [folds.variable(axis.var.name, low.to(0, type)) for axis in axes]
        out = [stmt for _, declare in places for stmt in declare]
        first: ir.Expr = low.to(0, type)
        for k, extents in strips.items():
            digits = [ir.Var(type, axis.var.name) for axis in axes]
            found = list(low.decode(low.sub(unit, first), list(zip(digits, extents, strict=True))))
            for a, (place, _) in enumerate(places):
                found.append(place.set(low.add(digits[a], edges[k] if a == k else 0)))
            last = low.add(first, lengths[k])
            inside = build.all_of([low.compare("ge", unit, first), low.compare("lt", unit, last)])
            out += low.when(inside if len(strips) > 1 else build.TRUE, found)
            first = last
        indices = {axis.var: replace(axis.var) for axis in axes}
        for index, (place, _) in zip(indices.values(), places, strict=True):
            out.append(ir.Let(index, low.to(place.get(), index.type)))
        return (*out, *walk.fresh(nest.body, indices))

    def run(unit: ir.Expr) -> ir.Block:
        if not strips:
            return whole(unit)
        return low.when(
            low.compare("lt", unit, left_over), single(unit), whole(low.sub(unit, left_over))
        )

    return Tiles(facts.param("units", low.add(left_over, low.mul(*counts))), run)


def _turns_meet(loop: ir.For) -> bool:
    """Whether one turn may touch an element that another writes, other than by the same store.

    A tiler may reorder accesses as if each step of its tile were an iteration of its own.
    """
    touches = Counter(getattr(access.buffer, "family", None) for access in accesses(loop))
    return any(touches[getattr(memory, "family", None)] > 1 for memory in Effects.of(loop).writes)


def _has_room(context: Context, loop: ir.For) -> bool:
    """Whether the host knows a loop's ends, and their difference cannot wrap."""
    ends = (low.to(end, I64) for end in (loop.start, loop.stop))
    return context.facts.ask_all([context.facts.within(end, 2**30 - 1) for end in ends])


def choose_sizes(context: Context, nest: ir.Nest) -> dict[ir.Var, int] | None:
    """The largest tile that leaves enough tiles to fill the device, or None if none pays.

    On a GPU a tile pays only by sharing loads. On a CPU its lanes also fill vectors.
    """
    facts, axes = context.facts, nest.axes
    if not axes or not context.tuned or not facts.is_host(context.total(axes, I64)):
        return None
    last, (rows, lanes, _) = axes[-1], context.choices.jam
    fewest = context.scaled(context.choices.jam_threads * context.target.units)
    jam = Jam(context, nest.body, [last.var])
    if not jam.is_possible or walk.size(nest.body) > context.choices.light_nodes:
        return None
    gains = {axis.var: shared_loads(context, jam, axis.var) for axis in axes}
    row = max(reversed(axes[:-1]), key=lambda axis: gains[axis.var], default=None)
    if row and gains[row.var]:
        both = Jam(context, nest.body, [row.var, last.var])
        jam, row = (both, row) if len(both.loops) == len(jam.loops) else (jam, None)
    else:
        row = None
    if not row and not gains[last.var] and context.target.schedule == "gpu":
        return None
    if context.target.schedule == "gpu" and _is_strided(context, jam, last.var):
        return None
    rows, total = rows if row else 1, context.total(axes, I64)
    least = low.WIDTH if context.target.schedule == "cpu" else 1
    while rows * lanes > 1 and lanes >= least:
        tests = [low.compare("ge", total, fewest * rows * lanes)]
        tests.append(low.compare("ge", last.count, lanes * (1 + context.scaled(3))))
        tests += [low.compare("ge", row.count, rows * (1 + context.scaled(3)))] if row else []
        if rows * lanes * jam.held_bytes <= context.choices.tile_bytes:
            if facts.ask_all(tests):
                return {**({row.var: rows} if row and rows > 1 else {}), last.var: lanes}
            # Each size of tile is a variant, so a general one tries only the least after this.
            if facts.is_general and rows * lanes > least:
                rows, lanes = 1, least
                continue
        rows, lanes = (rows // 2, lanes) if rows > 1 else (1, lanes // 2)
    return None
