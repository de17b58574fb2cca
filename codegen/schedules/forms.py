"""The forms of work that schedules recognise, and what both schedules use to split a reduction."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ...dsl import ir
from ...dsl.ir import build, walk
from ...dsl.types import I32, I64
from .. import low
from ..common.footprint import Effects, has_long_loop, inner_nests, prints
from ..low import Memory
from ..lowering.context import Context


@dataclass(frozen=True)
class Rows:
    """A site that does one reduction for each row. A row is an iteration of `axes`.

        outside
        for each iteration of axes:
            before          # only reads
            nest            # the reduction
            after           # uses its results

    A reduction of a whole array is a single row, with no axes. `outside` runs at the start of every
    stage.
    """

    outside: ir.Block
    axes: tuple[ir.Axis, ...]
    before: ir.Block
    nest: ir.Nest
    after: ir.Block


def split(body: ir.Block) -> tuple[ir.Block, ir.Nest | None, ir.Block]:
    """What stands before a block's first nest, the nest, and what follows."""
    for k, stmt in enumerate(body):
        if isinstance(stmt, ir.Nest):
            return body[:k], stmt, body[k + 1 :]
    return body, None, ()


def keep_sequel(body: ir.Block) -> ir.Block:
    """Gives a nest a dummy reduction if it has none, and yet has code after it.

    Only a reduction has a last stage in which that code can run. A nest can lose its reductions
    when dead code is removed.
    """
    before, nest, after = split(body)
    if nest is None or nest.reductions or not after:
        return body
    idle = ir.Reduction(ir.Var(I32, "idle"), ir.Reducer("or", build.identity("or", I32)))
    return (*before, replace(nest, reductions=(idle,)), *after)


def as_rows(context: Context, body: ir.Block) -> Rows | None:
    """The site as `Rows`, if it does nothing but reductions that all have the same length."""
    outside, outer, last = split(body)
    if outer is None:
        return None
    if outer.reductions:
        return Rows(outside, (), (), outer, last)
    before, nest, after = split(outer.body)
    if nest is None or not nest.reductions or inner_nests(after) or outer.threads:
        return None
    # Every thread that shares a row runs `before`, once in each stage, so it must have no effects.
    if not all(isinstance(stmt, ir.Let) for stmt in before) or prints(before):
        return None
    if not all(context.facts.is_host(axis.count) for axis in outer.axes + nest.axes):
        return None
    effects = Effects.of(nest)
    if effects.writes or effects.prints or has_long_loop(nest.body) or walk.holds(after, ir.Alloc):
        return None
    return Rows(outside, outer.axes, before, nest, after)


@dataclass(frozen=True)
class Partials:
    """The partial results that a first stage leaves in scratch for a second.

    Each reduction has `count` values for each row, and rows start `stride` elements apart.
    """

    memories: dict[ir.Reduction, Memory]
    count: ir.Expr
    stride: ir.Expr

    @staticmethod
    def of(context: Context, nest: ir.Nest, rows: ir.Expr, count: ir.Expr) -> Partials:
        count = context.facts.param("chunks", low.to(count, I32))
        stride = context.facts.param("chunks_padded", low.mul(low.ceil_div(count, 16), 16))
        length = low.mul(low.to(rows, I64), stride)
        memories = {
            r: context.new_scratch(f"{r.var.name}_partials", r.var.type, length)
            for r in nest.reductions
        }
        return Partials(memories, count, stride)

    def store(
        self, reduction: ir.Reduction, row: low.Index, k: low.Index, value: ir.Expr
    ) -> ir.Stmt:
        return low.store(self.memories[reduction], low.add(low.mul(row, self.stride), k), value)

    def nest(self, row: low.Index) -> ir.Nest:
        """A nest that reduces one row's partial results.

        Each is a whole subtree of the reduction, so they must be joined as neighbours. Marking the
        reducer as not commutative selects that order.
        """
        k = ir.Var(I32, "chunk")
        at = low.add(low.mul(row, self.stride), k)
        body = tuple(ir.Fold(r.var, low.load(memory, at)) for r, memory in self.memories.items())
        reductions = tuple(
            r if r.reducer.exact else replace(r, reducer=replace(r.reducer, commutative=False))
            for r in self.memories
        )
        return ir.Nest((ir.Axis(k, self.count),), body, reductions)


def cut(
    context: Context, rounds: ir.Expr, most: ir.Expr, into: list[ir.Stmt], *, least: int = 1
) -> tuple[ir.Expr, ir.Expr]:
    """Cuts rounds into at most `most` chunks. Returns the rounds in a chunk, and the chunks.

    A chunk has a power of two of rounds, so that it is a whole subtree of the reduction.
    """
    each = low.compare("max", low.ceil_div(rounds, most), least)
    size = context.let("rounds", low.power_of_two(low.to(each, rounds.type)), into)
    if not context.facts.is_host(rounds):
        return size, most
    return size, low.compare("max", low.ceil_div(rounds, size), 1)
