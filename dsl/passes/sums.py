"""Keeps float sums accurate where a plain running total would stall.

A total stops growing once it is 2^11 times its terms in f16, or 2^24 times in f32, and it drifts
long before that. There are two remedies.

- Terms of f16 are added in f32 (`widen_halves`).
- A thread that adds many terms alone, with no tree, keeps two numbers. It adds the terms to `part`,
  and after each `BLOCK` of them it moves `part` into `total` (`carry`). Whatever that addition
  rounds off stays in `part`, as in Kahan's summation. The sum is `total + part`. For one block or
  less, that is the plain sum from left to right.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from .. import ir
from ..ir import build, walk
from ..types import F16, F32, Fixed, Scalar, Type
from . import flexible

BLOCK = 64


def is_compensated(reducer: ir.Reducer) -> bool:
    """Whether a serial nest adds this reduction's terms in blocks."""
    type = reducer.type
    return reducer.op == "add" and isinstance(type, Scalar) and type.kind == "float"


def carry(total: ir.Var, part: ir.Var) -> ir.Block:
    """The statements that move `part` into `total`. If both are still -0.0, they change nothing."""
    new = ir.Var(total.type, f"{total.name}_new")
    lost = build.op("sub", part, build.op("sub", new, total))
    kept = build.select(build.op("isfinite", new), lost, build.identity("add", total.type))
    return ir.Let(new, build.op("add", total, part)), ir.Assign(part, kept), ir.Assign(total, new)


def widen_halves(kernel: ir.Kernel) -> ir.Kernel:
    """Makes each nest's sums and products of f16 run in f32, and round once."""
    wide = {
        reduction.var: replace(reduction.var, type=_in_f32(reduction.var.type))
        for reduction in walk.find(kernel.body, ir.Reduction)
        if reduction.reducer.op in ("add", "mul") and ir.element_of(reduction.var.type) is F16
    }

    def unrounded(value: ir.Expr) -> ir.Expr:
        if not is_total(value):
            return flexible.convert(value, _in_f32(value.type))
        new = walk.substitute(value, wide)
        return replace(new, type=_in_f32(value.type)) if isinstance(new, ir.Member) else new

    def is_total(value: ir.Expr) -> bool:
        whole = value.value if isinstance(value, ir.Member) else value
        return isinstance(whole, ir.Var) and whole in wide

    def change(node: Any) -> Any:
        if isinstance(node, ir.Fold) and node.var in wide:
            return replace(node, var=wide[node.var], value=unrounded(node.value))
        if isinstance(node, ir.Op) and node.name in ("add", "mul") and is_total(node.args[1]):
            # The starting value joins before the rounding, too.
            return build.cast(build.op(node.name, *map(unrounded, node.args)), F16)
        if not isinstance(node, ir.Nest):
            return node
        halves = [reduction.var for reduction in node.reductions if reduction.var in wide]
        rounded = (ir.Let(v, flexible.convert(wide[v], v.type), span=node.span) for v in halves)
        return replace(node, reductions=tuple(map(widened, node.reductions))), *rounded

    def widened(reduction: ir.Reduction) -> ir.Reduction:
        if (var := wide.get(reduction.var)) is None:
            return reduction
        op = str(reduction.reducer.op)
        return ir.Reduction(var, ir.Reducer(op, build.identity(op, var.type)))

    return replace(kernel, body=walk.rewrite(kernel.body, change)) if wide else kernel


def _in_f32(type: Type) -> Type:
    return Fixed(_in_f32(type.item), type.length) if isinstance(type, Fixed) else F32
