"""The gradient of a helper as another helper, for `grad(f)` inside the language."""

from __future__ import annotations

from functools import reduce
from typing import Any

from .. import ir
from ..ir import build, scoping, walk
from ..types import Fixed, Type
from . import kernels
from .rules import Rules
from .writer import zero


def gradient(function: ir.Function, rules: Rules) -> ir.Function:
    """The gradient by the first parameter of a function that gives one real float."""
    result, label = ir.Var(function.type, "result"), ir.Label()

    def leave(node: Any) -> Any:
        if not isinstance(node, ir.Return):
            return node
        return ir.Assign(result, node.value, span=node.span), ir.Break(label)

    body = scoping.leave_early(label, walk.rewrite(function.body, leave), function.span)
    body = (ir.Declare(result), *body)
    whole = ir.Kernel(function.name, function.params, body, (result,), span=function.span)
    block, slope = kernels.local_gradient(whole, rules)
    body = (*_in_variables(block), ir.Return(slope, span=function.span))
    return ir.Function(f"grad_{function.name}", function.params, slope.type, body)


def _in_variables(block: ir.Block) -> ir.Block:
    """Makes fixed arrays of the tapes, since a function holds no other array."""

    def wrapped(type: Type, extent: ir.Expr) -> Type:
        return Fixed(type, max(build.value_of(extent), 1))

    tables = {
        alloc.buffer: ir.Var(
            reduce(wrapped, alloc.shape[::-1], alloc.buffer.type), alloc.buffer.name
        )
        for alloc in walk.find(block, ir.Alloc)
    }

    def change(node: Any) -> Any:
        if not isinstance(node, ir.Alloc | ir.Load | ir.Store):
            return node
        table = tables[node.buffer]
        if isinstance(node, ir.Alloc):
            return ir.Declare(table), ir.Assign(table, zero(table.type), span=node.span)
        if isinstance(node, ir.Load):
            return ir.Member(node.type, table, (*node.index, *node.path))
        return ir.Assign(table, node.value, (*node.index, *node.path), span=node.span)

    return walk.rewrite(block, change)
