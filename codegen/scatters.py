"""How updates of shared arrays are carried out.

A scatter is a plain load and store where iterations cannot collide, and may else go to a private
copy. An update with no instruction of its own is a compare-and-swap loop.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from ..dsl import build, ir, walk
from ..dsl.effects import Access, accesses
from ..dsl.poly import Poly
from ..dsl.subscripts import Numbering
from ..dsl.types import I32, I64, Scalar, scalar
from . import low
from .context import Context
from .effects import Pairs, inner_nests
from .layout import span
from .low import Memory
from .simplify import map_blocks

_COPY_LENGTHS = (1024, 8192)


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


@dataclass(frozen=True)
class Copies:
    """A nest that scatters into copies, and what its threads run before and after it."""

    nest: ir.Nest
    start: ir.Block = ()
    finish: ir.Block = ()


def privatise(context: Context, nest: ir.Nest, threads: int) -> Copies:
    """Gives each group its own copy of the small arrays that the nest only scatters into."""
    start: list[ir.Stmt] = []
    finish: list[ir.Stmt] = []
    total = context.total(nest.axes, I64)
    for memory in dict.fromkeys(scatter.buffer for scatter in walk.find(nest, ir.Scatter)):
        assert isinstance(memory, Memory)
        touches = [a for a in accesses(nest) if getattr(a.buffer, "family", 0) is memory.family]
        ops = {a.op if isinstance(a, ir.Scatter) and a.buffer is memory else "" for a in touches}
        type, origin = memory.type, memory.origin
        if (
            len(ops) != 1
            or "" in ops
            or origin is None
            or memory.bytewise
            or inner_nests(nest.body)
        ):
            continue
        if not isinstance(type, Scalar) or type.kind == "complex" or not context.tuned:
            continue
        length = span(origin, dense=True)
        size = type.dtype.itemsize
        room = context.shared_left // 2 // size if threads > 1 else _COPY_LENGTHS[-1]
        for most in (min(most, room) for most in _COPY_LENGTHS):
            few = low.compare("le", low.mul(length, 8), total)
            if most and context.facts.ask_all([low.compare("le", length, most), few]):
                break
        else:
            continue
        name, op = f"{memory.name}_copy", ops.pop()
        copy, alloc = (
            context.shared(name, type, most) if threads > 1 else low.array(name, type, most)
        )
        count = context.facts.param(f"{memory.name}_length", low.to(length, I32))
        first = low.THREAD if threads > 1 else 0
        k = ir.Var(I32, "k")
        identity = build.identity(op, type)
        start += (alloc, *low.loop(k, first, count, (low.store(copy, k, identity),), step=threads))
        bits = scalar("uint", type.bits)
        used = (
            build.op("ne", *(build.bitcast(v, bits) for v in (low.load(copy, k), identity)))
            if type.kind == "float"
            else build.op("ne", low.load(copy, k), identity)
        )
        flush = low.when(used, (ir.Scatter(memory, (k,), low.load(copy, k), op),))
        finish += low.loop(k, first, count, flush, step=threads)
        nest = walk.substitute(nest, {memory: copy})
        context.notes.append(f"each group scatters into its own copy of `{memory.name}`")
    if start and threads > 1:
        return Copies(nest, (*start, low.Barrier()), (low.Barrier(), *finish))
    return Copies(nest, tuple(start), tuple(finish))
