"""Cuts short an inner parallel loop whose length comes from data and must be wrong.

    for k in parallel(range(ptr[i], ptr[i + 1])):
        s += val[k]

A corrupt `ptr` can give this loop 2^31 iterations, and a failed check does not end it, because its
threads must reach the same barriers. But if `val` has `z` elements, one of the first `z + 1`
iterations fails. So the count becomes `min(count, z + 1)`, which also fits a 32-bit index.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ...dsl import ir
from ...dsl.ir import build, walk
from ...dsl.ir.poly import Poly
from ..common.footprint import inner_nests
from ..lowering.context import Context
from .values import certain, certain_length, outside


def cap_counts(context: Context, body: ir.Block) -> ir.Block:
    if len(inner_nests(body)) < 2 or not walk.holds(body, ir.InBounds):
        return body
    mutable = {stmt.var for stmt in walk.find(body, ir.Assign)}

    def change(node: Any) -> Any:
        if not isinstance(node, ir.Nest) or node.serial or len(node.axes) != 1:
            return node
        (axis,) = node.axes
        if context.facts.is_host(axis.count) or not (size := _walked(context, node, mutable)):
            return node
        most = context.facts.param("too_many", build.op("add", build.op("min", size, 2**62), 1))
        return replace(node, axes=(replace(axis, count=build.op("min", axis.count, most)),))

    return walk.rewrite(body, change)


def _walked(context: Context, nest: ir.Nest, mutable: set[ir.Var]) -> ir.Expr | None:
    """The length of an array's axis of which every iteration checks the next element."""
    var = nest.axes[0].var
    for stmt in nest.body[: certain_length(nest.body)]:
        for check in (node for node in certain(stmt) if isinstance(node, ir.InBounds)):
            for at, size in zip(check.index, check.shape, strict=True):
                index = outside(at, nest.body, mutable) if context.facts.is_host(size) else None
                slope, rest = (Poly.of(index).split(var) if index else None) or (None, None)
                if slope in (1, -1) and rest is not None and var not in walk.names(rest.atoms):
                    return size
    return None
