"""Writes out short loops turn by turn, before anything is proved about their subscripts.

    for q in range(2):                       s += u[(i - 0) % n]
        s += u[(i - SHIFT[q]) % n]    ->     s += u[(i - 1) % n]      # with SHIFT = [0, 1]

Tables then fold to constants, so checks can be proved and remainders need no division. And the
schedule sees which loads are neighbours, so it can share them and make them wide. A loop that
would gain neither stays a loop, which reads better; if it indexes a fixed array, the C compiler is
told to unroll it, so that the array can live in registers.

A short inner parallel loop is written out too, so that one thread runs it and not a whole group.
Its reductions keep the order of `dsl.ir.order`, which for up to 128 terms is a balanced tree.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any

from ...dsl import ir
from ...dsl.ir import build, walk
from ...dsl.ir.effects import accesses
from ...dsl.ir.poly import Poly
from ...dsl.passes import sums
from ...dsl.types import I64, is_integer
from .. import low
from ..common import folds
from ..common.footprint import inner_nests
from ..common.simplify import map_blocks, simplify
from ..lowering.context import Context
from ..lowering.storage import bytes_of, constant_counts
from .specialise import is_busy


def unroll(context: Context, body: ir.Block) -> ir.Block:
    nests = inner_nests(body)
    if not nests or not walk.holds(nests[0].body, ir.For, ir.Nest):
        return body
    if nests[0].threads and len(nests) > 1:
        return body  # whoever sizes a group has tiled by hand, and its registers are already full
    new = _Unroller(context, body).site(nests[0])
    if new == nests[0] or not is_busy(context, nests[0]):
        return body
    # Twice, because each round of folding turns more subscripts into constants.
    body = tuple(new if stmt is nests[0] else stmt for stmt in body)
    return simplify(walk.rewrite(simplify(body), _fold))


def _fold(node: Any) -> Any:
    """Drops the checks of constant subscripts, so that a table's item becomes a constant."""
    if isinstance(node, ir.InBounds):
        pairs = zip(map(build.value_of, node.index), map(build.value_of, node.shape), strict=True)
        if all(at is not None and size is not None and 0 <= at < size for at, size in pairs):
            return build.TRUE
    if getattr(node, "guard", None) == build.TRUE:
        node = replace(node, guard=None)
    return build.refold(node)


class _Unroller:
    def __init__(self, context: Context, body: ir.Block) -> None:
        self.context, self.choices = context, context.choices
        self.arrays = set(context.site.buffers)
        self.mutable = {stmt.var for stmt in walk.find(body, ir.Assign)}
        self.indices = {axis.var for axis in walk.find(body, ir.Axis)}
        self.small = {
            alloc.buffer
            for alloc in walk.find(body, ir.Alloc)
            if bytes_of(alloc) <= self.choices.register_bytes and len(inner_nests(body)) == 1
        }
        self.known: dict[ir.Var, Poly] = {}
        self.room = self.choices.written_out_nodes

    @cached_property
    def _overlapping(self) -> set[ir.Buffer]:
        return {buffer for pair in self.context.site.overlapping for buffer in pair}

    def site(self, nest: ir.Nest) -> ir.Nest:
        """A group's inner loops go all together or not at all, since one of them makes a group."""
        inner = inner_nests(nest.body)
        nested = {id(deeper) for loop in inner for deeper in inner_nests(loop.body)}
        most = self.choices.short_nest
        self.dissolved = nested.union(
            map(id, inner)
            if nest.threads is None
            and all(self._can_dissolve(loop, most) for loop in inner if id(loop) not in nested)
            and self._size(nest.body, 1) <= self.room
            and (not inner or self._fills_device(nest))
            else ()
        )
        return replace(nest, body=self._block(nest.body))

    def _fills_device(self, nest: ir.Nest) -> bool:
        context = self.context
        return context.facts.at_least(context.total(nest.axes, I64), context.target.tuned_from)

    def _can_dissolve(self, nest: ir.Nest, most: int) -> bool:
        counts = constant_counts(nest.axes)
        # A failed check ends just its own iteration, and an array belongs to its own.
        plain = not walk.holds(nest.body, ir.Check, ir.Alloc)
        plain = plain and not self._has_views(nest)
        return counts is not None and 0 < math.prod(counts) <= most and plain

    def _has_views(self, loop: ir.For | ir.Nest) -> bool:
        """Each copy of the body would get new arrays, which the site does not know to overlap."""
        return not self._overlapping.isdisjoint(walk.bound(loop))

    def _block(self, block: ir.Block) -> ir.Block:
        return tuple(new for stmt in block for new in self._statement(stmt))

    def _statement(self, stmt: ir.Stmt) -> ir.Block:
        match stmt:
            case ir.Let() if is_integer(stmt.var.type):
                poly = Poly.of(stmt.value, self.known)
                if self.indices.issuperset(poly.atoms):
                    self.known[stmt.var] = poly
            case ir.Nest(serial=True) if self._can_dissolve(stmt, sums.BLOCK):
                return self._block(
                    folds.in_order(stmt, lambda body: folds.plain_loops(stmt.axes, body))
                )
            case ir.Nest() if id(stmt) in self.dissolved:
                inside = replace(stmt, body=self._block(stmt.body))
                fits = self._size((inside,), 1) <= self.choices.written_out_nodes
                if fits and self._can_dissolve(stmt, self.choices.small_size):
                    return _dissolve(inside)
                return (inside,)
            case ir.For():
                return self._loop(stmt)
        return (map_blocks(stmt, self._block),)

    def _offsets(self, loop: ir.For) -> range | None:
        """The index's distance from its start in each turn, if the loop is short."""
        start, stop = (Poly.of(bound, self.known) for bound in (loop.start, loop.stop))
        gap, step = (stop - start).constant, build.value_of(loop.step)
        # As in `range(i - 2, i + 3)`. No loop's index grows large enough for these ends to wrap.
        tame = all(abs(factor) < 2**8 for factor in start.terms.values()) or not start.atoms
        if gap is None or not step or not tame or not self.indices.issuperset(start.atoms):
            return None
        if abs(start.offset) + abs(gap) >= 2**62 or build.can_fail((loop.start, loop.stop)):
            return None
        offsets = range(0, gap, step)
        return offsets if len(offsets) <= self.choices.small_size else None

    def _size(self, block: ir.Block, around: int) -> float:
        """The nodes of a block once it is written out; infinite if a loop in it is long.

        A loop as long as `range(q)` is taken to have as many turns as the loop `around` it.
        """
        total = 0.0
        for stmt in block:
            if isinstance(stmt, ir.For):
                offsets = self._offsets(stmt)
                free = walk.free((stmt.start, stmt.stop, stmt.step))
                unknown = any(map(self.context.facts.is_host, walk.find(free, ir.Var)))
                if offsets is None and (unknown or walk.holds(free, ir.Buffer) or around == 1):
                    return math.inf
                turns = around if offsets is None else len(offsets)
                total += turns * self._size(stmt.body, turns) if turns else 0
            elif isinstance(stmt, ir.Nest):
                counts = constant_counts(stmt.axes)
                if counts is None:
                    return math.inf
                total += max(math.prod(counts), 1) * self._size(stmt.body, around)
            elif isinstance(stmt, ir.Loop):
                return math.inf
            elif isinstance(stmt, ir.If):
                total += walk.size(stmt.condition) + self._size(stmt.then + stmt.otherwise, around)
            elif isinstance(stmt, ir.Scope):
                total += self._size(stmt.body, around)
            else:
                total += walk.size(stmt)
        return total

    def _loop(self, loop: ir.For) -> ir.Block:
        offsets = self._offsets(loop)
        if offsets is None or inner_nests(loop.body):
            return (map_blocks(loop, self._block),)
        size = self._size((loop,), 1)
        if size > self.room or self._has_views(loop) or not self._pays(loop):
            rolled = replace(loop, body=self._block(loop.body))
            fits = size <= self.choices.unrolled_nodes
            return (replace(rolled, unroll=True) if fits and self._picks_items(loop) else rolled,)
        left = self.room - int(size)
        turns = [self._turn(loop, offset) for offset in offsets]
        self.room = left
        out = tuple(stmt for turn in turns for stmt in turn)
        return (ir.Scope(loop.label, out, span=loop.span),) if loop.label else out

    def _turn(self, loop: ir.For, offset: int) -> ir.Block:
        index = build.op("add", loop.start, offset)
        var = replace(loop.var)
        constant = isinstance(index, ir.Const)
        body = walk.fresh(loop.body, {loop.var: index if constant else var})
        body = walk.rewrite(body if constant else (ir.Let(var, index), *body), _fold)
        if any(jump.label is loop.label for jump in walk.find(body, ir.Continue)):
            end = ir.Label("next")

            def leave(node: Any) -> Any:
                own = isinstance(node, ir.Continue) and node.label is loop.label
                return ir.Break(end, span=node.span) if own else node

            body = (ir.Scope(end, walk.rewrite(body, leave)),)
        return self._block(body)

    def _pays(self, loop: ir.For) -> bool:
        """Whether the index moves a subscript of a launch's array that depends on no data."""
        moving: set[ir.Node] = {loop.var}
        opaque: set[ir.Node] = set(self.mutable)
        for node in walk.walk(self.context.site.body + loop.body):
            if isinstance(node, ir.Let | ir.For):
                inputs = node.value if isinstance(node, ir.Let) else (node.start, node.stop)
                names = walk.names(inputs)
                if not moving.isdisjoint(names):
                    moving.add(node.var)
                if walk.holds(inputs, ir.Load, ir.Call) or not opaque.isdisjoint(names):
                    opaque.add(node.var)
        return any(
            access.buffer in self.arrays
            and not moving.isdisjoint(names := walk.names(subscript))
            and opaque.isdisjoint(names)
            and not walk.holds(subscript, ir.Load)
            for access in accesses(loop.body)
            for subscript in access.index
        )

    def _picks_items(self, loop: ir.For) -> bool:
        """Whether the index picks an item of a fixed array, or of an iteration's own small one."""
        paths = [place.path for place in walk.find(loop.body, (ir.Member, ir.Assign, ir.Fold))]
        own = [access.index for access in accesses(loop.body) if access.buffer in self.small]
        return loop.var in walk.names((paths, own))


def _dissolve(nest: ir.Nest) -> ir.Block:
    """A short parallel nest as straight code."""
    counts = constant_counts(nest.axes) or ()
    out: list[ir.Stmt] = []
    terms: dict[ir.Reduction, list[ir.Expr]] = {reduction: [] for reduction in nest.reductions}
    for place in product(*map(range, counts)):
        own, start = folds.accumulators(nest)
        indices = {
            axis.var: low.to(k, axis.var.type) for axis, k in zip(nest.axes, place, strict=True)
        }
        out += (*start, *walk.rewrite(walk.fresh(folds.fold_into(nest, own), indices), _fold))
        for reduction, accumulator in own.items():
            terms[reduction].append(accumulator.get())
    results = (ir.Let(r.var, _tree(r.reducer, terms[r]), span=nest.span) for r in nest.reductions)
    return (*out, *results)


def _tree(reducer: ir.Reducer, terms: Sequence[ir.Expr]) -> ir.Expr:
    """The balanced tree of neighbours. Padding with the identity would change nothing."""
    if len(terms) == 1:
        return terms[0]
    half = 1 << (len(terms) - 1).bit_length() - 1
    return folds.combine(reducer, _tree(reducer, terms[:half]), _tree(reducer, terms[half:]))
