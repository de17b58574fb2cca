"""Assignment through an index array that may name an element more than once.

As in NumPy, `x[[2, 0, 2]] = [a, b, c]` writes `x[2]` once, with the last of its values, `c`. A
parallel loop over the three positions would race, so there are three ways to get this result:

- Outside parallel loops, `by_table` finds each element's last position in two passes over the
  indices. Only that position writes.
- Inside an iteration such a table costs too much, so the positions are written in order.
- Where the earlier writes would show, as with `*=`, `by_search` skips a position if a later one
  names the same element.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from .. import ir
from ..ir import build, walk
from ..types import BOOL, I64, U32, Fixed, member_type
from . import arrays, extents
from .context import Context
from .values import Array, Index, Place, Value

Write = Callable[[Index], None]


def _full_path(place: Place) -> ir.Path:
    return (*place.index, *place.path)


def _behind(tree: object, stmts: list[ir.Stmt]) -> set[ir.Var | ir.Buffer]:
    """The variables and buffers that `tree` depends on, directly or through `stmts`."""
    found = set(walk.names(tree))
    for stmt in reversed(stmts):
        if not isinstance(stmt, ir.Let) or stmt.var in found:
            found.update(walk.names(stmt))
    return found


@dataclass(frozen=True)
class Picks:
    """The `axes` of a target that run over index arrays, and the subscripts that they decide.

    `keys` has the positions of those subscripts. Two items of the target are the same element only
    if they agree in those subscripts and along all other axes.
    """

    cx: Context
    target: Array
    axes: tuple[int, ...]
    keys: tuple[int, ...]

    @staticmethod
    def of(cx: Context, target: Array) -> Picks | None:
        """The target's picks, or None if no element can be named twice."""
        if not target.gather:
            return None
        with cx.gather() as block:
            index = tuple(cx.variable(I64, "axis") for _ in target.shape)
            path = _full_path(target.place(index))
        bound = set(walk.bound(block.stmts))
        reads = [_behind(part, block.stmts) for part in path]
        keys = {k for k, names in enumerate(reads) if names & bound}
        for _ in path:  # a reshape may tie further axes to these
            axes = {a for a, var in enumerate(index) if any(var in reads[k] for k in keys)}
            keys |= {k for k, names in enumerate(reads) if any(index[a] in names for a in axes)}
        picks = Picks(cx, target, tuple(sorted(axes)), tuple(sorted(keys))) if keys else None
        return picks if picks and picks.axes and not picks._are_distinct() else None

    @property
    def shape(self) -> Index:
        return tuple(self.target.shape[axis] for axis in self.axes)

    def _key(self, position: Index) -> tuple[Index, ir.Expr | None]:
        given = dict(zip(self.axes, position, strict=True))
        place = self.target.place(
            tuple(given.get(a, extents.ZERO) for a in range(self.target.rank))
        )
        path = (_full_path(place)[k] for k in self.keys)
        return tuple(part for part in path if not isinstance(part, str)), place.guard

    def _are_distinct(self) -> bool:
        """Whether the indices are a few constants, all different."""
        sizes, keys = arrays.constant_shape(self.shape), list[Index]()
        if sizes is None or math.prod(sizes) > arrays.UNROLLED:
            return False
        with self.cx.gather():
            arrays.in_order(self.cx, sizes, lambda position: keys.append(self._key(position)[0]))
        return not walk.names(keys) and len(set(keys)) == len(keys)

    def _sample(self, element: Callable[[Index], Value]) -> tuple[Index, Value, list[ir.Stmt]]:
        with self.cx.gather() as block:
            index = tuple(self.cx.variable(I64, "axis") for _ in self.target.shape)
            return index, element(index), block.stmts

    def varies(self, element: Callable[[Index], Value]) -> bool:
        """Whether two values for one element may differ."""
        index, value, stmts = self._sample(element)
        if not isinstance(value, ir.Expr):
            return not isinstance(value, int | float | complex)
        return not _behind(value, stmts).isdisjoint(index[axis] for axis in self.axes)

    def reads_target(self, element: Callable[[Index], Value]) -> bool:
        """Whether a value comes from the target's array by way of an index array."""
        _, value, stmts = self._sample(element)
        bound = set(walk.bound(stmts))
        loads = walk.find([stmts, value], ir.Load)
        return any(x.buffer is self.target.root and bound & set(walk.names(x)) for x in loads)

    def _only_if(self, is_last: Callable[[Index], ir.Expr], write: Write) -> Write:
        def body(index: Index) -> None:
            condition = is_last(tuple(index[axis] for axis in self.axes))
            with self.cx.gather(control=True) as block:
                write(index)
            self.cx.emit(ir.If(condition, tuple(block.stmts)))

        return body

    def by_table(self, write: Write) -> Write:
        """Emits passes that find each element's last position, and makes `write` skip the rest."""
        cx, root = self.cx, self.target.root
        assert isinstance(root, ir.Buffer)
        sizes, type = list(cx.storage[root].shape), root.type
        with cx.gather():
            path = self.target.place((extents.ZERO,) * self.target.rank).path
        for part in path:
            sizes.append(build.index(type.length if isinstance(type, Fixed) else 1))
            type = member_type(type, part)
        few = build.op("le", extents.product(cx, self.shape), 2**32)
        cx.check(few, "an assignment can take at most 2^32 indices")
        table = arrays.allocate(cx, tuple(sizes[k] for k in self.keys), U32, "last").root
        assert isinstance(table, ir.Buffer)

        def entry(position: Index) -> tuple[ir.Load, ir.Expr]:
            key, guard = self._key(position)
            number = build.cast(extents.row_major(cx, position, self.shape), U32)
            return ir.Load(U32, table, key, (), guard, cx.site), number

        def claim(position: Index) -> None:
            """Stores this position. If several race, any one may win, and `outbid` corrects it.

            So the table needs no clearing, and only repeated indices need an atomic.
            """
            held, number = entry(position)
            cx.emit(ir.Store(table, held.index, number, (), held.guard))

        def outbid(position: Index) -> None:
            held, number = entry(position)
            higher = ir.Scatter(table, held.index, number, "max", (), held.guard, span=cx.site)
            cx.emit(ir.If(build.op("lt", held, number), (higher,)))

        arrays.for_each(cx, self.shape, claim)
        arrays.for_each(cx, self.shape, outbid)
        return self._only_if(lambda position: build.op("eq", *entry(position)), write)

    def by_search(self, write: Write) -> Write:
        """A body that skips an element if a later position names it again."""
        cx = self.cx

        def is_last(position: Index) -> ir.Expr:
            key = [cx.let(part, "index") for part in self._key(position)[0]]
            last, label = cx.declare(BOOL, "last"), ir.Label("search")
            cx.emit(ir.Assign(last, build.TRUE))
            count = extents.product(cx, self.shape)
            with cx.gather(control=True) as block:
                later = cx.variable(I64, "later")
                rest: ir.Expr = later
                at: Index = ()
                for extent in reversed(self.shape[1:]):
                    at = (cx.let(build.op("mod", rest, extent)), *at)
                    rest = cx.let(build.op("floordiv", rest, extent))
                pairs = zip(key, self._key((rest, *at))[0], strict=True)
                same = build.all_of(build.op("eq", *pair) for pair in pairs)
                cx.emit(ir.If(same, (ir.Assign(last, build.FALSE), ir.Break(label))))
            start = build.op("add", extents.row_major(cx, position, self.shape), 1)
            cx.emit(ir.For(later, start, count, extents.ONE, tuple(block.stmts), label))
            return last

        return self._only_if(is_last, write)
