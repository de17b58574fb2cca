"""Fuses across reductions: all that is done to one row is done in one launch.

    m = mean(x, axis=1, keepdims=True)          for i in parallel(n):
    y[:, :] = x - m                      ->         m = mean(x[i])
                                                    y[i] = x[i] - m

`fuse` cannot join these nests, since the second needs the first's whole reduction. But it needs
only that of its own row. So neighbouring nests that share their leading axes become the inner
loops of one nest over those axes. A temporary with one element for each row becomes a variable.
One with a whole row is computed again wherever it is read, even if each of its elements is itself
a short reduction, as the distances in `argmin(sum((p[:, None] - q) ** 2, axis=2), axis=1)` are.

No reduction changes its terms or their order, so the bits are the same. The fused form is slower
for a few long rows and for rows that do not lie along memory. So the plan keeps both forms, and
the host chooses by the sizes and strides of each call.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...dsl import ir
from ...dsl.analysis.subscripts import Numbering
from ...dsl.ir import build, walk
from ...dsl.ir.effects import accesses
from ...dsl.ir.poly import Poly
from ...dsl.types import I64
from ..common.footprint import Effects, Pairs, escapes, inner_nests
from ..common.simplify import map_blocks, simplify
from .aliasing import overlaps
from .fuse import Notes
from .inline import Producer

_MOST_NESTS = 8
_MOST_NODES = 4000  # of the fused nest, in which a temporary's work may be repeated
_MOST_TERMS = 32  # of a reduction that is computed inside another
_LONG_ROW = 8192  # up to this length a row is no slower in one group than spread over the device
_MANY_ROWS = 512  # which fill any device, at a group for each


def fuse_rows(body: ir.Block, notes: Notes) -> ir.Block:
    nests = inner_nests(body)
    if len(nests) < 3 or not any(nest.reductions for nest in nests):
        return body
    new = _RowFuser(body, notes).block(body)
    return body if new == body else simplify(new)


class _RowFuser:
    def __init__(self, body: ir.Block, notes: Notes) -> None:
        self.numbering, self.notes = Numbering(body), notes
        self.overlapping: Pairs = overlaps(body)
        self.mentions = Counter(walk.find(body, ir.Buffer))
        self.mutable = {stmt.var for stmt in walk.find(body, ir.Assign)}

    def block(self, block: ir.Block) -> ir.Block:
        out: list[ir.Stmt] = []
        rest = [s if isinstance(s, ir.Nest) else map_blocks(s, self.block) for s in block]
        while rest:
            ends = [k + 1 for k, stmt in enumerate(rest) if isinstance(stmt, ir.Nest)]
            starts = isinstance(rest[0], ir.Nest)
            for end in reversed(ends[1:_MOST_NESTS] if starts else []):
                if fused := self._fused(out, rest[:end]):
                    out, rest = fused, rest[end:]
                    break
            else:
                out.append(rest.pop(0))
        return tuple(out)

    def _depth(self, nests: Sequence[ir.Nest]) -> int:
        """How many leading axes the nests share, if those are all the axes of a row reduction."""
        for nest in nests:
            if any(inner.reductions for inner in inner_nests(nest.body)):
                rows = [self.numbering.poly(axis.count) for axis in nest.axes]
                shapes = ([self.numbering.poly(a.count) for a in n.axes] for n in nests)
                if rows and all(shape[: len(rows)] == rows for shape in shapes):
                    return len(rows)
        return 0

    def _fused(self, earlier: list[ir.Stmt], run: list[ir.Stmt]) -> list[ir.Stmt] | None:
        """`earlier` and then the choice between `run` and its fused form, if it has one."""
        nests = [stmt for stmt in run if isinstance(stmt, ir.Nest)]
        between = [stmt for stmt in run if not isinstance(stmt, ir.Nest)]
        if any(nest.reductions or nest.threads or escapes(nest) for nest in nests):
            return None
        if not (depth := self._depth(nests)) or not all(map(self._may_lead, between)):
            return None
        effects = Effects.of(tuple(nests))
        if effects.prints or build.can_fail(nests) or walk.holds(nests, ir.Alloc, ir.View):
            return None
        if any(pair <= effects.uses and pair & effects.writes for pair in self.overlapping):
            return None
        axes = walk.fresh(nests[0].axes[:depth])
        body = tuple(stmt for nest in nests for stmt in _row_of(nest, axes))
        numbering = self.numbering
        numbering.learn(ir.Nest(axes, body))
        inside = {*walk.bound(body), *(axis.var for axis in axes)}
        for buffer in effects.writes:
            touches = [access for access in accesses(body) if access.buffer is buffer]
            rows = {tuple(map(numbering.poly, touch.index[:depth])) for touch in touches}
            if len(rows) > 1 or not numbering.owned(axes, touches, inside):
                return None

        used = Counter(walk.find(nests, ir.Buffer))
        allocs = [
            stmt
            for stmt in (*earlier, *between)
            if isinstance(stmt, ir.Alloc)
            and used[stmt.buffer] == self.mentions[stmt.buffer] - 1 > 0
        ]
        for alloc in allocs:
            if (new := self._without(alloc, body, axes, numbering)) is None:
                return None
            numbering.learn(body := new)
        nest = ir.Nest(axes, body, span=nests[0].span)
        tests = self._suits(nest)
        if not allocs or tests is None or walk.size(nest) > _MOST_NODES:
            return None
        kept = [stmt for stmt in (*earlier, *between) if not any(stmt is a for a in allocs)]
        apart = _with_allocs(nests, allocs)
        # The temporaries are now made later, so their sizes must not have changed by then.
        if not self.mutable.isdisjoint(walk.find(allocs, ir.Var)) or walk.holds(allocs, ir.Load):
            return None
        note = "fused row by row with the lines after it, if the rows lie along memory"
        self.notes.append((nest.span, note))
        return [*kept, ir.If(build.all_of(tests), (nest,), apart, span=nest.span)]

    def _may_lead(self, stmt: ir.Stmt) -> bool:
        """Whether a statement between two nests may run before both."""
        plain = isinstance(stmt, ir.Let | ir.Alloc | ir.Check)
        return plain and not walk.holds(stmt, ir.Load, ir.Call)

    def _without(
        self, alloc: ir.Alloc, body: ir.Block, axes: tuple[ir.Axis, ...], numbering: Numbering
    ) -> ir.Block | None:
        """A row's code with no trace of a temporary, if its elements can be had in another way."""
        buffer, depth = alloc.buffer, len(axes)
        touches = [access for access in accesses(body) if access.buffer is buffer]
        stores = [touch for touch in touches if not isinstance(touch, ir.Load)]
        if len(stores) != 1 or not isinstance(store := stores[0], ir.Store) or store.path:
            return None
        if list(map(numbering.poly, store.index[:depth])) != [Poly.atom(a.var) for a in axes]:
            return None
        at = next(k for k, stmt in enumerate(body) if buffer in walk.names(stmt))
        first, rest = body[at], body[at + 1 :]
        if first is store and all(numbering.poly(size) == 1 for size in alloc.shape[depth:]):
            var = ir.Var(buffer.type, buffer.name)

            def read(node: Any) -> Any:
                if not isinstance(node, ir.Load) or node.buffer is not buffer:
                    return node
                return ir.Member(node.type, var, node.path) if node.path else var

            return (
                *body[:at],
                ir.Let(var, store.value, span=store.span),
                *walk.rewrite(rest, read),
            )

        def in_row(node: Any) -> Any:
            own = isinstance(node, ir.Load | ir.Store) and node.buffer is buffer
            return replace(node, index=node.index[depth:]) if own else node

        row = replace(alloc, shape=alloc.shape[depth:])
        producer = Producer.match(walk.rewrite(first, in_row), row, numbering, reduces=True)
        readers = [k for k, stmt in enumerate(rest) if buffer in walk.names(stmt)]
        if producer is None or not readers or not producer.can_inline(rest):
            return None
        inputs = Effects(reads=Effects.of(first).reads)
        if Effects.of(rest[: readers[-1] + 1]).clashes(inputs, self.overlapping):
            return None
        return (*body[:at], *producer.inline(walk.rewrite(rest, in_row)))

    def _suits(self, nest: ir.Nest) -> list[ir.Expr] | None:
        """The host's tests that the fused form is the faster one. None if it never is."""
        loops = inner_nests(nest.body)
        deepest = [inner for loop in loops for inner in inner_nests(loop.body)]
        outside = set(walk.free(nest)) - self.mutable
        counts = [axis.count for loop in loops for axis in loop.axes]
        if not outside.issuperset(walk.names(counts)) or walk.holds(counts, ir.Load):
            return None
        if any(inner_nests(inner.body) for inner in deepest):
            return None
        tests: dict[ir.Expr, None] = {}
        many = build.op("ge", _size(nest), _MANY_ROWS)
        for loop in loops:
            if any(loop is inner for inner in deepest):
                tests[build.op("le", _size(loop), _MOST_TERMS)] = None
                continue
            tests[build.op("or", many, build.op("le", _size(loop), _LONG_ROW))] = None
            for access in accesses(loop.body) if loop.axes and not inner_nests(loop.body) else ():
                moves = [
                    k for k, at in enumerate(access.index) if loop.axes[-1].var in walk.names(at)
                ]
                per_row = any(axis.var in walk.names(access.index) for axis in nest.axes)
                if len(moves) == 1 and per_row and access.buffer in outside:
                    stride = build.op("abs", ir.Stride(I64, access.buffer, moves[0]))
                    tests[build.op("le", stride, 2 * access.buffer.type.dtype.itemsize)] = None
        return list(tests)


def _size(nest: ir.Nest) -> ir.Expr:
    """The number of iterations. If it wraps, the choice is still between two right forms."""
    return build.balanced("mul", [axis.count for axis in nest.axes], build.index(1))


def _row_of(nest: ir.Nest, axes: tuple[ir.Axis, ...]) -> ir.Block:
    """What a nest does for one iteration of its leading axes, which become `axes`."""
    inner = replace(nest, axes=nest.axes[len(axes) :], explicit=False)
    indices = {old.var: new.var for old, new in zip(nest.axes, axes, strict=False)}
    return walk.fresh((inner,) if inner.axes else inner.body, indices)


def _with_allocs(nests: list[ir.Nest], allocs: list[ir.Alloc]) -> ir.Block:
    """The nests, with each temporary made just before its first use."""
    out: list[ir.Stmt] = []
    for nest in nests:
        out += (a for a in allocs if a.buffer in walk.names(nest) and a not in out)
        out.append(nest)
    return tuple(out)
