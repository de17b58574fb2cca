"""How updates of shared arrays are carried out.

A scatter is a plain load and store where iterations cannot collide.
An update with no instruction of its own is a compare-and-swap loop.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ...dsl import ir
from ...dsl.analysis.subscripts import Numbering
from ...dsl.ir import build, walk
from ...dsl.ir.effects import Access, accesses
from ...dsl.ir.poly import Poly
from ...dsl.types import Scalar, scalar
from .footprint import Pairs
from .simplify import map_blocks


def expand_updates(body: ir.Block) -> ir.Block:
    """Turns each `Update` into a loop that tries a compare-and-swap until it holds."""
    if not walk.holds(body, ir.Update):
        return body
    return walk.rewrite(body, lambda node: _retried(node) if isinstance(node, ir.Update) else node)


def _retried(update: ir.Update) -> ir.Block:
    type, label, span = update.var.type, ir.Label("swapped"), update.span
    assert isinstance(type, Scalar)
    names = ("first", "seen", "old", "new", "found")
    first, seen, old, new, found = (ir.Var(type, name) for name in names)

    def atomic(var: ir.Var, op: str, value: ir.Expr, expected: ir.Expr | None) -> ir.Atomic:
        return ir.Atomic(var, update.buffer, update.index, value, op, expected, update.path)

    def leave_if_old(value: ir.Var) -> ir.If:
        # By their bits, because NaN differs from itself and -0 equals +0.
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


def make_plain(
    body: ir.Block, overlapping: Pairs, nonzero: Callable[[Poly], bool] = lambda slope: False
) -> ir.Block:
    """Turns each scatter that no other iteration can meet into a load and a store."""
    if not walk.holds(body, ir.Scatter):
        return body
    numbering = Numbering(body)
    shared = frozenset().union(*overlapping)

    def colliding(nest: ir.Nest, known: frozenset[ir.Buffer]) -> frozenset[ir.Buffer]:
        """Adds the buffers in which this nest's iterations may meet."""
        inside = set(walk.bound(nest))
        updates: dict[ir.Buffer, list[Access]] = {}
        for access in accesses(nest):
            if isinstance(access, ir.Scatter | ir.Atomic) and access.buffer not in known:
                updates.setdefault(access.buffer, []).append(access)
        return known.union(
            buffer
            for buffer, touches in updates.items()
            if buffer in shared
            or not any(isinstance(touch, ir.Scatter) for touch in touches)
            or not (buffer in inside or numbering.owned(nest.axes, touches, inside, nonzero))
        )

    def visit(block: ir.Block, collide: frozenset[ir.Buffer]) -> ir.Block:
        out: list[ir.Stmt] = []
        for stmt in block:
            if isinstance(stmt, ir.Scatter) and stmt.buffer not in collide:
                out.append(build.plain_update(stmt))
                continue
            inner = collide
            if isinstance(stmt, ir.Nest) and not stmt.serial:
                inner = colliding(stmt, collide)
            out.append(map_blocks(stmt, partial(visit, collide=inner)))
        return tuple(out)

    return visit(body, frozenset())
