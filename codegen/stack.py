"""Builds the reduction tree of `dsl.order` from subtrees that come one after another.

It works like counting in binary: level `k` of the stack holds a subtree of `2^k` pieces that waits
for its right neighbour. After a power of two of pieces, the last carry is the whole tree.
"""

from __future__ import annotations

from ..dsl import build, ir
from ..dsl.types import I32, Type
from . import folds, low
from .folds import Slot


class Stack:
    """`lanes` trees that grow in step. With `single`, there is only ever one piece."""

    def __init__(
        self, reduction: ir.Reduction, count_type: Type, *, single: bool = False, lanes: int = 1
    ) -> None:
        self.reducer, self.lanes, self.single = reduction.reducer, lanes, single
        self.name = reduction.var.name
        depth = 32 if count_type is I32 else 48
        self._levels, declare = low.array(f"{self.name}_stack", self.reducer.type, depth * lanes)
        self.start: ir.Block = () if single else (declare,)

    def push(self, number: ir.Expr, piece: Slot, lane: ir.Var | None = None) -> ir.Block:
        """Adds piece `number`, counting from 0, and leaves the last carry in `piece`."""
        if self.single:
            return ()
        level, start = folds.variable("level", low.to(0, I32))
        done = ir.Label()
        bit = build.op(
            "and", build.op("shr", number, low.to(level.get(), number.type), exact=True), 1
        )
        at = low.add(low.mul(level.get(), self.lanes), lane or 0)

        def each(stmt: ir.Stmt) -> ir.Block:
            return (
                low.loop(lane, 0, self.lanes, (stmt,), unroll=self.lanes <= 8) if lane else (stmt,)
            )

        carry = (
            ir.If(build.op("eq", bit, 0), (ir.Break(done),)),
            *each(piece.set(folds.combine(self.reducer, low.load(self._levels, at), piece.get()))),
            level.set(low.add(level.get(), 1)),
        )
        return (*start, ir.Loop(done, carry), *each(low.store(self._levels, at, piece.get())))
