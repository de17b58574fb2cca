"""Builds the reduction tree of `dsl.ir.order` from pieces that arrive one after another.

Each piece is a subtree, and all have the same size. It works like counting in binary: level `k` of
the stack holds a subtree of `2^k` pieces that is waiting for its right neighbour.

    push    number    level 0    level 1    left in the piece
    a       0b00      a                     a
    b       0b01                 a + b      a + b
    c       0b10      c          a + b      c
    d       0b11                            (a + b) + (c + d)

Each trailing 1 in the piece's number is a carry, which joins the waiting subtree to the piece.
After a power of two of pieces, the last carry leaves the whole tree in the piece.
"""

from __future__ import annotations

from ...dsl import ir
from ...dsl.ir import build
from ...dsl.types import I32
from .. import low
from ..common import folds
from ..common.folds import Accumulator
from ..lowering.context import Context


class Stack:
    """The stacks of `lanes` trees that grow together, each from `pieces` pieces, a power of two.

    A GPU keeps a shallow stack in registers. Registers need constant subscripts, so that code is
    unrolled over all the levels. A deep stack is in the thread's private memory, which is slower.
    """

    def __init__(
        self, context: Context, reduction: ir.Reduction, pieces: ir.Expr, *, lanes: int = 1
    ) -> None:
        self.reducer, self.lanes = reduction.reducer, lanes
        levels = context.choices.register_levels
        small = self.reducer.type.dtype.itemsize * lanes <= context.choices.register_level_bytes
        self.shallow = context.target.schedule == "gpu" and small
        self.shallow = self.shallow and context.facts.at_most(pieces, 2**levels)
        self.depth = levels if self.shallow else 32 if pieces.type is I32 else 48
        if isinstance(pieces, ir.Const):
            self.depth = pieces.value.bit_length() - (self.shallow or pieces.value == 1)
        name = f"{reduction.var.name}_stack"
        self._levels, declare = low.array(name, self.reducer.type, self.depth * lanes)
        self.start: ir.Block = (declare,) if self.depth else ()

    def push(self, number: ir.Expr, piece: Accumulator, lane: ir.Var | None = None) -> ir.Block:
        """Adds piece `number`, counting from 0, and leaves the last carry in `piece`."""
        if not self.depth:
            return ()
        level, done = ir.Var(I32, "level"), ir.Label()
        at = low.add(low.mul(level, self.lanes), lane or 0)

        def each(stmt: ir.Stmt) -> ir.Block:
            if lane is None:
                return (stmt,)
            return low.loop(lane, 0, self.lanes, (stmt,), unroll=self.lanes <= 8)

        waiting = low.load(self._levels, at)
        carry = each(piece.set(folds.combine(self.reducer, waiting, piece.get())))
        keep = each(low.store(self._levels, at, piece.get()))
        bit = build.op("shl", 1, low.to(level, number.type), exact=True)
        # Take the number's bits up to this level. If all are set, the piece carries. If all but the
        # highest are set, the piece stops here and waits.
        below = low.sub(bit, 1)
        bits = build.op("and", number, low.add(bit, below))
        if self.shallow:
            body = low.when(
                low.compare("gt", bits, below),
                low.when(low.compare("eq", bits, low.add(bit, below)), carry),
                low.when(low.compare("eq", bits, below), keep),
            )
            return low.loop(level, 0, self.depth, body, unroll=True)
        stop = ir.If(low.compare("eq", bits, below), (*keep, ir.Break(done)))
        first, last, step = (low.to(n, I32) for n in (0, self.depth, 1))
        return (ir.For(level, first, last, step, (stop, *carry), done),)
