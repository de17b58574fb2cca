"""The shapes of work that schedules tell apart."""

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
    """One reduction for each iteration of `axes`: `before`, which only reads, `nest`, `after`.

    `outside` runs first in every entry point. A reduction over everything has no axes.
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
    """What follows a nest runs in a reduction's last stage, so one that lost its own gets one."""
    before, nest, after = split(body)
    if nest is None or nest.reductions or not after:
        return body
    idle = ir.Reduction(ir.Var(I32, "idle"), ir.Reducer("or", build.identity("or", I32)))
    return (*before, replace(nest, reductions=(idle,)), *after)


def as_rows(context: Context, body: ir.Block) -> Rows | None:
    """Recognises a site that is nothing but reductions of one length."""
    outside, outer, last = split(body)
    if outer is None:
        return None
    if outer.reductions:
        return Rows(outside, (), (), outer, last)
    before, nest, after = split(outer.body)
    if nest is None or not nest.reductions or inner_nests(after) or outer.threads:
        return None
    # Every thread that shares a row runs `before`, and in each entry point.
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
    """What a first entry point leaves for a second: `count` values per row and reduction."""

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
        """Reduces a row's values. Each is a whole subtree, so they join as neighbours."""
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
    """Cuts rounds into at most `most` chunks. Gives their size, a power of two, and their count."""
    each = low.compare("max", low.ceil_div(rounds, most), least)
    size = context.let("rounds", low.power_of_two(low.to(each, rounds.type)), into)
    if not context.facts.is_host(rounds):
        return size, most
    return size, low.compare("max", low.ceil_div(rounds, size), 1)
