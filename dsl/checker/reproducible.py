"""What `math="reproducible"` changes: no vendor's functions, and nothing that depends on timing."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

from .. import ir
from ..errors import Diagnostic
from ..ir import ops, walk
from ..passes.expand import Library, expand
from ..types import C128, F64
from . import calls, constants, promotion, scalars
from .context import Context, Frame, Refusal
from .values import Value

_LARGEST_EXACT_POWER = 1100  # past every f64's exponent


def library(cx: Context, file: str) -> Library:
    """Lets a pass call the functions of one of the library's files."""

    def call(name: str, *args: ir.Expr) -> ir.Expr:
        own = Context(cx.world, Frame(cx.frame.module), cx.span)
        result: ir.Expr = calls.call(own, cx.world.library_def(name, file), args)
        assert not own.block.stmts
        return result

    return call


def expanded(cx: Context, kernel: ir.Kernel) -> ir.Kernel:
    """Runs the pass `expand`, with the library's mathematics if the module asks for that."""
    return expand(kernel, library(cx, "math.gk") if cx.options.math == "reproducible" else None)


def literal(cx: Context, name: str, args: Sequence[Any], found: Value) -> Value:
    """An operation on literals for which Python `found` a value, without the host's C library."""
    is_complex = any(isinstance(value, complex) for value in (found, *args))
    if isinstance(found, int) or not (ops.is_vendors(name) or (name == "abs" and is_complex)):
        return found
    if name == "pow" and not is_complex and found and math.isfinite(found * args[0]):
        base, exponent = args
        if abs(exponent) <= _LARGEST_EXACT_POWER and exponent % 1 == 0:
            return float(Fraction(base) ** int(exponent))
    own = Context(cx.world, Frame(cx.frame.module), cx.span)
    operands = (promotion.convert(own, arg, C128 if is_complex else F64) for arg in args)
    value = constants.folded(own, scalars.apply(own, name, *operands)).value
    return complex(*value) if isinstance(value, tuple) else value


def without_atomics(kernel: ir.Kernel) -> ir.Kernel:
    """Makes scatters of the atomics whose order cannot be seen, and refuses the others."""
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
