"""Has a warp add up its terms for each element before it scatters them.

    for q in parallel(n):
        grid[int(x[q] / dx)] += mass[q]

Atomics on one address run one after another. Particles are usually stored near their neighbours, so
several threads of a warp update the same cell. If they add up their terms first, only one of them
needs an atomic. Floats in a scatter may be added in any order, so the result is as valid.

Finding the threads that share an address takes time too, which is wasted if none do. So it is the
usual choice only where subscripts may come from positions, and elsewhere it is an alternative.
"""

from __future__ import annotations

from typing import Any

from ....dsl import ir
from ....dsl.ir import walk
from ....dsl.types import F32, F64, is_integer
from ... import low
from ...common.footprint import with_callees
from ...lowering.context import Context


def combine_scatters(context: Context, nest: ir.Nest) -> ir.Nest:
    if not (context.target.matches and context.tuned):
        return nest
    if not any(map(_suits, walk.find(nest, ir.Scatter))):
        return nest
    combines = context.choices.combines_scatters
    if combines is None:
        combines = any(map(_is_position, walk.find(with_callees(nest), ir.Op)))
        context.offer(combines_scatters=not combines)
    if not combines:
        return nest
    context.notes.append("a warp adds up its terms for an element before it scatters them")

    def change(s: Any) -> Any:
        if not isinstance(s, ir.Scatter) or not _suits(s):
            return s
        return low.Combined(s.buffer, s.index, s.value, s.op, s.path, s.guard, span=s.span)

    return walk.rewrite(nest, change)


def _suits(scatter: ir.Scatter) -> bool:
    is_global = getattr(scatter.buffer, "space", "") == "global"
    return is_global and scatter.op == "add" and scatter.value.type in (F32, F64)


def _is_position(op: ir.Op) -> bool:
    """Whether this converts a float to an integer."""
    return op.name == "cast" and is_integer(op.type) and op.args[0].type in (F32, F64)
