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
from ..ir import build, ops, walk
from ..passes.binned_scatters import bin_scatters
from ..types import C128, F16, F32, F64
from . import calls, constants, promotion, scalars
from .context import Context, Frame, Refusal
from .values import Def, Value

_LARGEST_EXACT_POWER = 1100  # past every f64's exponent


def function(cx: Context, name: str, operands: Sequence[ir.Expr]) -> ir.Expr:
    """`std.math`'s version of a vendor's operation."""
    type = operands[0].type
    wide = [build.cast(operand, F32 if type is F16 else type) for operand in operands]
    return build.cast(calls.call(cx, cx.world.library_def(name, "math.gk"), wide), type)


def literal(cx: Context, name: str, args: Sequence[Any], found: Value) -> Value:
    """An operation on literals for which Python `found` a value, without the host's C library."""
    is_complex = any(isinstance(value, complex) for value in (found, *args))
    inexact = name in ops.OPERATIONS and ops.OPERATIONS[name].vendor
    if isinstance(found, int) or not (inexact or (name == "abs" and is_complex)):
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


def with_binned_scatters(source: Def, kernel: ir.Kernel) -> ir.Kernel:
    def call(name: str, *args: ir.Expr) -> ir.Expr:
        cx = source.module.context(source.node)
        result: ir.Expr = calls.call(cx, cx.world.library_def(name, "_binned.gk"), args)
        assert not cx.block.stmts
        return result

    return bin_scatters(kernel, call)
