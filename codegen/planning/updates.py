"""Turns an atomic update into the device's own operation, or else a compare-and-swap loop."""

from __future__ import annotations

from dataclasses import replace

from ...dsl import ir
from ...dsl.ir import build, walk
from ...dsl.passes.retries import as_scatters
from ...dsl.types import Scalar, is_integer, scalar


def expand_updates(body: ir.Block) -> ir.Block:
    if not walk.holds(body, ir.Update):
        return body
    return walk.rewrite(
        body, lambda n: (_native(n) or _retried(n)) if isinstance(n, ir.Update) else n
    )


def _native(update: ir.Update) -> ir.Block | None:
    """One atomic for an integer's sum, minimum or maximum whose old value is used."""
    match as_scatters(update) if is_integer(update.var.type) else None:
        case (term, ir.Scatter(op="add" | "min" | "max") as s):
            place = s.buffer, s.index, s.value, s.op, None, s.path, s.guard
            return term, ir.Atomic(update.var, *place, span=update.span)
    return None


def _retried(update: ir.Update) -> ir.Block:
    """A loop that tries a compare-and-swap until one succeeds."""
    type, label, span = update.var.type, ir.Label("swapped"), update.span
    assert isinstance(type, Scalar)
    names = ("first", "seen", "old", "new", "found")
    first, seen, old, new, found = (ir.Var(type, name) for name in names)

    def atomic(var: ir.Var, op: str, value: ir.Expr, expected: ir.Expr | None) -> ir.Atomic:
        return ir.Atomic(var, update.buffer, update.index, value, op, expected, update.path)

    def leave_if_old(value: ir.Var) -> ir.If:
        # Floats are compared by their bits, because NaN differs from itself and -0 equals +0.
        bits = scalar("uint", type.bits) if type.kind == "float" else type
        same = build.op("eq", build.bitcast(value, bits), build.bitcast(old, bits))
        return ir.If(same, (ir.Break(label),))

    attempt = (
        ir.Let(old, seen),
        *walk.substitute((*update.body, ir.Let(new, update.value)), {update.var: old}),
        leave_if_old(new),
        atomic(found, "cas", new, old),
        leave_if_old(found),
        ir.Assign(seen, found),
    )
    zero = build.filled(type, 0)
    # The first read is an atomic too, so that all the threads of a group get the same value.
    work = (atomic(first, "load", zero, None), ir.Assign(seen, first), ir.Loop(label, attempt))
    guarded = ir.If(update.guard or build.TRUE, tuple(replace(s, span=span) for s in work))
    stmts = (ir.Declare(seen), ir.Assign(seen, zero), guarded, ir.Let(update.var, seen))
    return tuple(replace(stmt, span=span) for stmt in stmts)
