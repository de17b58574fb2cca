"""Orders a nest's axes as memory is ordered, and merges axes that are contiguous.

Schedules give neighbouring iterations of the last axis to neighbouring threads or lanes, so the
last axis should be the one along which memory runs. For transposed arrays, that means swapping
axes.

In `y[i, j] = x[i, j]` on contiguous arrays of shape (n, m), every offset is `i * m + j`. The two
axes then become one axis of `n * m` iterations, and no thread has to divide to find `i` and `j`.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from ...dsl import ir
from ...dsl.ir import build, walk
from ...dsl.ir.effects import accesses
from ...dsl.ir.poly import Poly
from ...dsl.types import I32
from .. import low
from .context import Context


def slope(context: Context, offset: ir.Expr, var: ir.Var) -> Poly | None:
    """How far an offset moves when `var` grows by one, if it is linear in it."""
    parts = context.poly(offset).split(var)
    return parts[0] if parts else None


def unit_steps(context: Context, tree: object, var: ir.Var) -> int:
    """A score for the accesses to global memory that move by one element when `var` grows by one.

    A write counts for more than a read.
    """
    return sum(
        2 if isinstance(access, ir.Load) else 3
        for access in accesses(tree)
        if getattr(access.buffer, "space", "") == "global"
        and slope(context, access.index[0], var) in (1, -1)
    )


def arrange(context: Context, nest: ir.Nest, *, reorder: bool) -> ir.Nest:
    """Reorders the axes, if `reorder` allows it, and then merges all those that it can.

    Merging keeps the row-major order of the iterations. Reordering does not, so it is done only if
    every reduction is exact.
    """
    if reorder and len(nest.axes) > 1 and all(r.reducer.exact for r in nest.reductions):
        order = sorted(nest.axes, key=lambda axis: unit_steps(context, nest.body, axis.var))
        best = order[-1]
        if unit_steps(context, nest.body, best.var) > unit_steps(
            context, nest.body, nest.axes[-1].var
        ):
            flipped = best is nest.axes[0]
            others = [axis for axis in nest.axes if axis is not best]
            nest = replace(nest, axes=(*(others[::-1] if flipped else others), best))
    for k in reversed(range(len(nest.axes) - 1)):
        nest = _merged(context, nest, k) or nest
    return nest


def _merged(context: Context, nest: ir.Nest, k: int) -> ir.Nest | None:
    """The nest with axes `k` and `k + 1` as one, or None if they cannot merge.

    The body may use the two indices only in offsets. In each offset, one step along the outer axis
    must move as far as the whole inner axis does. Then the outer index can stay at 0, while the
    inner one runs on past its own count.
    """
    outer, inner = nest.axes[k : k + 2]
    type = context.index_type((outer, inner))
    if outer.var.type is not type or inner.var.type is not type:
        return None
    if not all(context.facts.is_host(axis.count) for axis in (outer, inner)):
        return None
    moving: set[ir.Var] = {outer.var, inner.var}
    linear: list[ir.Expr] = []
    for let in walk.find(nest.body, ir.Let):
        if let.var in context.known and not moving.isdisjoint(walk.find(let.value, ir.Var)):
            moving.add(let.var)
            linear += (let.var, let.value)
    tests = []
    for offset in (access.index[0] for access in accesses(nest.body)):
        if moving.isdisjoint(walk.find(offset, ir.Var)):
            continue
        hidden = (atom for atom in context.poly(offset).atoms if not isinstance(atom, ir.Var))
        slopes = [slope(context, offset, axis.var) for axis in (outer, inner)]
        if slopes[0] is None or slopes[1] is None or any(moving & {*walk.walk(a)} for a in hidden):
            return None
        gap = slopes[0] - slopes[1] * context.poly(inner.count)
        tests.append(build.op("eq", gap.expr(), 0))
        linear.append(offset)
    mentions = Counter(var for var in walk.find(nest.body, ir.Var) if var in moving)
    if mentions != Counter(var for var in walk.find(linear, ir.Var) if var in moving):
        return None
    # An i32 that holds the inner index need not hold the merged one.
    if not context.small and any(node.type is I32 for node in walk.find(linear, ir.Op)):
        return None
    # A sequential loop's length may be what decides it, as with a filter that is one element wide.
    if not (
        context.facts.hope(*tests) if walk.holds(nest, ir.For) else context.facts.ask_all(tests)
    ):
        return None
    count = context.facts.param("count", low.mul(outer.count, inner.count))
    body = (ir.Let(outer.var, low.to(0, type)), *nest.body)
    context.learn(body)
    return replace(
        nest, axes=(*nest.axes[:k], ir.Axis(inner.var, count), *nest.axes[k + 2 :]), body=body
    )
