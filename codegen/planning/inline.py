"""Computes a temporary array's elements where they are read, for `fuse`.

If a nest fills `t[i] = 2 * x[i]`, then a read of `t[j + 1]` becomes `2 * x[j + 1]`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...dsl import ir
from ...dsl.analysis.subscripts import Numbering
from ...dsl.ir import build, walk
from ...dsl.ir.poly import Poly
from ...dsl.span import Span
from ...dsl.types import I64
from ..common.footprint import Effects, has_long_loop, is_slow
from ..common.simplify import map_blocks, map_own

# An element that is read several times is inlined only if computing it takes no more than this.
_CHEAP_LOADS = 2
_CHEAP_SIZE = 64  # nodes
# Or if computing it at every read takes less time than storing it and loading it again. These
# times are in instructions.
_ROUND_TRIP = 96
_SLOW = 12
_LOAD = 2  # from the cache
_MOST_LOADS = 4  # a wider stencil is not inlined into another, since their widths would multiply


def _instructions(tree: object) -> int:
    """A rough count, without the arithmetic of subscripts, which neighbouring reads share."""
    operations = (op for op in walk.find(tree, ir.Op) if op.type is not I64)
    calls = (_instructions(call.function.body) for call in walk.find(tree, ir.Call))
    total = 1 + sum(_SLOW if is_slow(op) else 1 for op in operations)
    while total <= _ROUND_TRIP and (more := next(calls, 0)):
        total += more
    return total


@dataclass(frozen=True)
class _Read:
    """A load of the temporary.

    `conditional` says that its statement may run without evaluating it. `loops` has the index of
    each loop around it, or None for a loop with no index.
    """

    load: ir.Load
    conditional: bool
    loops: tuple[ir.Var | None, ...]


@dataclass(frozen=True)
class Producer:
    """A nest that does nothing but fill `buffer`: it runs `lets`, then `buffer[axes] = value`.

    An entry of `axes` is None where the buffer's extent is 1 and no axis runs along it.
    """

    buffer: ir.Buffer
    axes: tuple[ir.Var | None, ...]
    lets: tuple[ir.Let | ir.Nest, ...]
    value: ir.Expr
    numbering: Numbering
    span: Span | None

    @staticmethod
    def match(
        stmt: ir.Stmt, alloc: ir.Alloc, numbering: Numbering, *, reduces: bool = False
    ) -> Producer | None:
        """With `reduces`, reductions that write nothing may stand among the lets."""
        if not isinstance(stmt, ir.Nest) or stmt.reductions or not stmt.body:
            return None
        *first, store = stmt.body
        lets = tuple(
            step
            for step in first
            if isinstance(step, ir.Let)
            or (reduces and isinstance(step, ir.Nest) and not Effects.of(step).writes)
        )
        if len(lets) != len(first) or not isinstance(store, ir.Store) or store.path:
            return None
        if store.buffer is not alloc.buffer or build.can_fail(stmt):
            return None
        if any(load.buffer is alloc.buffer for load in walk.find(stmt, ir.Load)):
            return None
        unused = {Poly.atom(axis.var): axis for axis in stmt.axes}
        axes: list[ir.Var | None] = []
        for subscript, extent in zip(store.index, alloc.shape, strict=True):
            axis = unused.pop(numbering.poly(subscript), None)
            count = numbering.poly(axis.count) if axis else Poly.number(1)
            if count != numbering.poly(extent):
                return None
            axes.append(axis.var if axis else None)
        # An axis of one iteration need not appear in the subscripts.
        if any(numbering.poly(axis.count) != 1 for axis in unused.values()):
            return None
        zeros = tuple(ir.Let(axis.var, build.index(0)) for axis in unused.values())
        return Producer(alloc.buffer, tuple(axes), zeros + lets, store.value, numbering, store.span)

    def can_inline(self, readers: Sequence[ir.Stmt]) -> bool:
        """Whether `readers` can work the elements out themselves, each just once in a loop."""
        reads = [read for stmt in readers for read in self._reads(stmt, False, ())]
        plain = not any(read.conditional or self._is_repeated(read) for read in reads)
        return plain and (len(reads) == 1 or not has_long_loop(self.lets))

    def worth_inlining(self, readers: Sequence[ir.Stmt]) -> bool:
        """Whether computing the element at each read is likely to cost less than storing it."""
        reads = [read for stmt in readers for read in self._reads(stmt, False, ())]
        work = (self.lets, self.value)
        # The lets cannot go in front of a statement that might not make the load. They are then
        # substituted into the value, which may make it much larger.
        if any(read.conditional for read in reads) and self._flat_size() > _CHEAP_SIZE:
            return False
        repeated = any(self._is_repeated(read) for read in reads)
        if len(reads) == 1 and not repeated:
            return True
        loads = len(set(walk.find(work, ir.Load)))
        if not repeated and loads <= _MOST_LOADS and walk.size(work) <= 2 * _CHEAP_SIZE:
            if (
                not has_long_loop(work)
                and len(reads) * (_instructions(work) + _LOAD * loads) <= _ROUND_TRIP
            ):
                return True
        if loads > _CHEAP_LOADS or walk.size(work) > _CHEAP_SIZE:
            return False
        slow = walk.holds(work, ir.Call) or any(map(is_slow, walk.walk(work)))
        return not slow or (not repeated and len(reads) <= 2 and not has_long_loop(work))

    def _flat_size(self) -> int:
        """The nodes that `value` has once the lets are substituted into it."""
        sizes: dict[ir.Node, int] = {}

        def measure(expr: ir.Expr) -> int:
            return sum(sizes.get(n, 1) if isinstance(n, ir.Var) else 1 for n in walk.walk(expr))

        for let in walk.find(self.lets, ir.Let):
            sizes[let.var] = measure(let.value)
        return measure(self.value)

    def _is_repeated(self, read: _Read) -> bool:
        """Whether some loop around the load reads the same elements on each turn."""
        polys = [self.numbering.poly(subscript) for subscript in read.load.index]
        spread = any(op.name == "spread" for op in walk.find(read.load, ir.Op))
        return (spread and self._flat_size() > _CHEAP_SIZE) or any(
            var is None or not any(self.numbering.varies(poly, {var}) for poly in polys)
            for var in read.loops
        )

    def _reads(
        self, node: ir.Node, conditional: bool, loops: tuple[ir.Var | None, ...]
    ) -> Iterator[_Read]:
        if isinstance(node, ir.Stmt):
            conditional = False
        if isinstance(node, ir.Select) or getattr(node, "guard", None) is not None:
            conditional = True
        if isinstance(node, ir.Load) and node.buffer is self.buffer:
            yield _Read(node, conditional, loops)
        inner = loops
        if isinstance(node, ir.Nest):
            inner += tuple(a.var for a in node.axes if self.numbering.poly(a.count) != 1)
        elif isinstance(node, ir.For | ir.Loop):
            inner += (node.var if isinstance(node, ir.For) else None,)
        for child in walk.children(node):
            yield from self._reads(
                child, conditional, inner if isinstance(child, ir.Stmt) else loops
            )

    def inline(self, block: ir.Block) -> ir.Block:
        """`block` with each load of the buffer replaced by the element's computation."""
        out: list[ir.Stmt] = []
        for stmt in block:
            alone = getattr(stmt, "guard", None) is not None
            own = map_own(
                stmt, lambda node, alone=alone: self._replace(node, None if alone else out)
            )
            out.append(map_blocks(own, self.inline))
        return tuple(out)

    def _replace(self, node: ir.Node, lets: list[ir.Stmt] | None) -> ir.Node:
        """Replaces the loads in `node`. It adds to `lets`, or substitutes if `lets` is None."""
        if isinstance(node, ir.Select) or getattr(node, "guard", None) is not None:
            lets = None
        node = walk.map_children(node, lambda child: self._replace(child, lets))
        if not isinstance(node, ir.Load) or node.buffer is not self.buffer:
            return node
        places = zip(self.axes, node.index, strict=True)
        bindings = (*(ir.Let(var, at) for var, at in places if var), *self.lets)
        result = ir.Let(ir.Var(self.buffer.type, self.buffer.name), self.value, span=self.span)
        *work, last = walk.fresh((*bindings, result))
        assert isinstance(last, ir.Let)
        if lets is None:
            values: dict[ir.Var, ir.Expr] = {}
            for let in walk.find(work, ir.Let):
                values[let.var] = walk.substitute(let.value, values)
            value = walk.substitute(last.value, values)
        else:
            lets += (*work, last)
            value = last.var
        for key in node.path:
            value = build.member(value, key)
        if node.guard is None:
            return value
        return build.select(node.guard, value, build.filled(node.type, 0))
