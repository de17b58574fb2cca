"""Replaces the operations that the checker keeps whole with the library's code for them.

Passes before this one can see that a kernel scans, multiplies matrices or takes an exponential.
After it there is no `Composite`, only the loops that were its body. With `math="reproducible"`,
each operation whose last bits differ between devices also becomes a call into stdlib/math.gk:
`Op("exp", x)` becomes `Call(exp, x)`, and that function is plain arithmetic.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

from .. import ir
from ..ir import ops, scoping, walk

# Calls a library function by name. The checker supplies it, since passes cannot compile gk.
Library = Callable[..., ir.Expr]


def expand(kernel: ir.Kernel, math: Library | None) -> ir.Kernel:
    """`math` calls the functions that replace the vendors' operations. If it is None, they stay."""
    if walk.holds(kernel.body, ir.Composite):
        # Tidying drops the values that only a `setup` used.
        kernel = replace(kernel, body=scoping.tidy(_bodies(kernel.body), kernel.results))
    return _without_vendors(kernel, math) if math else kernel


def _bodies(block: ir.Block) -> ir.Block:
    return walk.rewrite(block, lambda node: node.body if isinstance(node, ir.Composite) else node)


def _without_vendors(kernel: ir.Kernel, math: Library) -> ir.Kernel:
    @cache
    def expanded(function: ir.Function) -> ir.Function:
        body = walk.rewrite(function.body, change)
        return function if body is function.body else replace(function, body=body)

    def change(node: Any) -> Any:
        if isinstance(node, ir.Op) and ops.is_vendors(node.name):
            node = math(node.name, *node.args)  # whose function may hold such operations too
        if isinstance(node, ir.Call) and expanded(node.function) is not node.function:
            return replace(node, function=expanded(node.function))
        if isinstance(node, ir.Reduction) and isinstance(op := node.reducer.op, ir.Function):
            return replace(node, reducer=replace(node.reducer, op=expanded(op)))
        return node

    body, results = walk.rewrite((kernel.body, kernel.results), change)
    return replace(kernel, body=body, results=results)
