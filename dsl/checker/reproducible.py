"""The checker's share of `math="reproducible"`: no vendor's functions, and no effects of timing."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

from .. import ir
from ..errors import Diagnostic
from ..ir import walk
from ..passes.expand import Library, expand
from .context import Context
from .frame import Frame
from .refusals import Refusal


def library(cx: Context, file: str) -> Library:
    """Lets a pass call the functions of one of the library's files."""

    def call(name: str, *args: ir.Expr) -> ir.Expr:
        own = Context(cx.world, Frame(cx.frame.module), cx.span)
        result = cx.checker.call(own, cx.checker.library_def(name, file), args)
        assert isinstance(result, ir.Expr) and not own.block.stmts
        return result

    return call


def expanded(cx: Context, kernel: ir.Kernel) -> ir.Kernel:
    """Runs the pass `expand`, with the library's mathematics if the module asks for that."""
    return expand(kernel, library(cx, "math.gk") if cx.options.math == "reproducible" else None)


def without_atomics(kernel: ir.Kernel) -> ir.Kernel:
    """Makes a scatter of each atomic whose order cannot be observed, and refuses the others."""
    mentions = Counter(walk.find((kernel.body, kernel.results), ir.Var))
    errors = []

    def change(node: Any) -> Any:
        if not isinstance(node, ir.Atomic):
            return node
        assert node.span is not None
        refused = 'depends on timing, so math="reproducible" refuses it'
        if node.op in ("exchange", "cas"):
            message = f"what `atomic_{node.op}` leaves in the array {refused}"
            help = "pick a winner with `a[k] = min(a[k], e)` or `max`"
            errors.append(Diagnostic(node.span, message, help))
        elif mentions[node.var] > 1:
            message = f"the value that `atomic_{node.op}` returns {refused}"
            errors.append(Diagnostic(node.span, message, "number things with a scan instead"))
        parts = node.buffer, node.index, node.value, node.op, node.path, node.guard
        return ir.Scatter(*parts, span=node.span)

    body = walk.rewrite(kernel.body, change)
    if errors:
        raise Refusal(*errors)
    return replace(kernel, body=body)
