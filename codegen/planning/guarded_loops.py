"""Rewrites a loop that ends on device data, so that the host need not wait at each turn.

    while change > tol:                 running = change > tol
        change = sweep(u)               loop:
        turns += 1                          change = sweep(u)
                                            turns += 1
                                            if not change > tol: running = False
                                            Checkpoint(running)

The result is a *guarded loop*. Its flag `running` is the device's, and so is every scalar that it
carries from turn to turn. Each launch in the body returns at once if the flag is false, so the host
may start more turns than the loop takes. The test at the top is copied to the bottom, where it
usually joins the last launch of a reduction.

The host still decides which array a name stands for, as in `u, v = v, u`. If later code uses such
a name, the device counts the checkpoints that it passes while running. The host notes the name's
array at each checkpoint, and reads the count when the loop has ended.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ...dsl import ir
from ...dsl.ir import build, walk
from ...dsl.ir.scoping import blocks_of, header
from ...dsl.types import BOOL, F64, I64
from ..common.footprint import Effects, families
from ..common.simplify import map_blocks
from ..plan import Checkpoint, final_checkpoint
from .fuse import Notes
from .placement import Placement


def guard_loops(body: ir.Block, results: object, arriving: list[ir.Var], notes: Notes) -> ir.Block:
    """Guards each loop that then needs no wait. Any other loop stays as it is, with a note."""
    loops = [s for s in walk.find(body, (ir.For, ir.Loop)) if _jumps(s) and walk.holds(s, ir.Nest)]
    if not loops:
        return body
    placement = Placement(body, arriving)
    for loop in loops:
        later = _later(body, loop)
        if later is None or not any(placement.reads_device(s.condition) for s in _exits(loop)):
            continue
        live = {name for part in (*later, results) for name in walk.free(part)}
        kept = _kept(loop, live)
        guarded = _guarded(loop, kept, _is_copyable(kept, body, later, live))
        obstacle: str | None = "of where its `break` or `continue` stands"
        if guarded is not None:
            trial = _swap(body, loop, guarded)
            after = Placement(trial, arriving)
            obstacle = _obstacle(trial, after, after.device - placement.device)
            if obstacle is None:
                body, placement = trial, after
                continue
        notes.append((loop.span, f"this loop stays in Python, because {obstacle}"))
    return body


def _obstacle(body: ir.Block, placement: Placement, moved: set[ir.Var]) -> str | None:
    """Why the guarded loops in `body` will not do, now that `moved` have become the device's."""
    turns = [loop.body for loop in walk.find(body, ir.Loop) if final_checkpoint(loop)]
    if not all(placement.needs_no_wait(turn, views=True) for turn in turns):
        return "a size, a slice or an inner loop in it depends on the turn or on device data"
    nests = list(walk.find(body, ir.Nest))
    sets = list(walk.find(nests, (ir.Let, ir.Assign, ir.For)))
    derived = set(moved)
    while new := {s.var for s in sets if not derived.isdisjoint(walk.names(header(s)))} - derived:
        derived |= new
    # The host chooses a launch's grid and sets aside its iterations' arrays.
    sizes = [list(walk.find(turns, ir.Axis)), list(walk.find(nests, ir.Alloc))]
    if not derived.isdisjoint(walk.names(sizes)):
        return "the size of some parallel work depends on the turn"
    # Some devices lack f64, so a kernel that reads none must not come to need it.
    wide = [expr for expr in walk.find(body, ir.Expr) if expr.type is F64]
    if not any(isinstance(expr, ir.Load) for expr in wide):
        if not moved.isdisjoint(walk.names(wide)):
            return "it carries f64 arithmetic that only the host does"
    return None


def _jumps(stmt: ir.Stmt) -> list[ir.Break | ir.Continue]:
    """The jumps that leave `stmt`, or that end a turn of it if it is a loop."""
    inner = {s.label for s in walk.find(stmt, (ir.For, ir.Loop, ir.Scope)) if s is not stmt}
    return [jump for jump in walk.find(stmt, (ir.Break, ir.Continue)) if jump.label not in inner]


def _exits(loop: ir.For | ir.Loop) -> list[ir.If]:
    """The `if`s that decide when the loop ends."""
    targets = {jump.label for jump in _jumps(loop)}
    return [s for s in walk.find(loop.body, ir.If) if any(j.label in targets for j in _jumps(s))]


def _swap(block: ir.Block, old: ir.Stmt, new: ir.Block) -> ir.Block:
    out: list[ir.Stmt] = []
    for stmt in block:
        if stmt is old:
            out += new
        elif _contains(stmt, old):
            out.append(map_blocks(stmt, lambda inner: _swap(inner, old, new)))
        else:
            out.append(stmt)
    return tuple(out)


def _contains(stmt: ir.Stmt, inner: ir.Stmt) -> bool:
    return any(found is inner for found in walk.find(stmt, type(inner)))


def _later(block: ir.Block, loop: ir.Stmt) -> ir.Block | None:
    """The statements that may run after `loop`, or None if it is inside a nest."""
    for k, stmt in enumerate(block):
        if stmt is loop:
            return block[k + 1 :]
        if isinstance(stmt, ir.Nest) or not _contains(stmt, loop):
            continue
        for inner in blocks_of(stmt).values():
            if (found := _later(inner, loop)) is not None:
                again = (stmt,) if isinstance(stmt, ir.For | ir.Loop) else ()
                return (*found, *again, *block[k + 1 :])
    return None


def _kept(loop: ir.Stmt, live: set[ir.Var | ir.Buffer]) -> tuple[ir.Buffer, ...]:
    inside = set(walk.bound(loop))
    rebound = dict.fromkeys(view.buffer for view in walk.find(loop, ir.View))
    return tuple(name for name in rebound if name in live and name not in inside)


def _is_copyable(
    kept: tuple[ir.Buffer, ...], body: ir.Block, later: ir.Block, live: set[ir.Var | ir.Buffer]
) -> bool:
    """Whether later code would do the same with copies of the kept arrays, if those are distinct.

    It does if it only reads them, or if they are temporaries that it knows by no other name.
    """
    views = list(walk.find(body, ir.View))
    family = families(
        frozenset(frozenset((v.buffer, v.source)) for v in views if v.buffer is not v.source)
    )
    related = {other for name in kept for other in family.get(name, (name,))}
    if related.isdisjoint(Effects.of(later).writes):
        return True
    return related <= set(walk.bound(body)) and related & live <= set(kept)


def _guarded(
    loop: ir.For | ir.Loop, kept: tuple[ir.Buffer, ...], copyable: bool
) -> ir.Block | None:
    """The statements that take the place of `loop`, or None if its jumps do not allow that."""
    label = loop.label or ir.Label()
    before: list[ir.Stmt] = []
    after: list[ir.Stmt] = []
    body = loop.body
    targets = dict.fromkeys((type(jump), jump.label) for jump in _jumps(loop))
    if (ir.Continue, label) in targets:
        return None
    for kind, target in targets:
        if target is not label:  # as for `return`: leave this loop first, and then jump
            left = ir.Var(BOOL, "left")
            before += (ir.Declare(left), ir.Assign(left, build.FALSE))
            leave = (ir.Assign(left, build.TRUE), ir.Break(label))
            body = _replace_jumps(body, kind, target, leave)
            after.append(ir.If(left, (kind(target),), span=loop.span))
    if isinstance(loop, ir.For):
        if not isinstance(loop.step, ir.Const):
            return None
        body = _counted(loop, label, body, before)
    if any(_jumps(s) and _ends(s, label) for s in walk.find(body, (ir.For, ir.Loop, ir.Scope))):
        return None
    if any(_ends(stmt, label) and walk.holds(stmt, ir.View) for stmt in body):
        return None

    running = ir.Var(BOOL, "running")
    passed = ir.Var(I64, "passed") if kept else None
    before += (ir.Declare(running), ir.Assign(running, build.TRUE))
    count: ir.Block = ()
    if passed:
        before += (ir.Declare(passed), ir.Assign(passed, build.index(0)))
        count = (ir.If(running, (ir.Assign(passed, build.op("add", passed, 1)),)),)
    checkpoint = (*count, Checkpoint(running, passed, kept, copyable))
    test, rest = _split_test(body, label)
    before += (*_flagged(test, label, running), *count)
    turn = _flagged(_sink_counters((*rest, *walk.fresh(test)), label), label, running, checkpoint)
    return (*before, ir.Loop(label, (*turn, *checkpoint), span=loop.span), *after)


def _replace_jumps(
    body: ir.Block, kind: type[ir.Break | ir.Continue], target: ir.Label, new: ir.Block
) -> ir.Block:
    def change(node: Any) -> Any:
        return new if isinstance(node, kind) and node.label is target else node

    return walk.rewrite(body, change)


def _counted(loop: ir.For, label: ir.Label, body: ir.Block, before: list[ir.Stmt]) -> ir.Block:
    """The body of a `while` that counts as `loop` does. Its variables are added to `before`."""
    index, stop = replace(loop.var), ir.Var(loop.var.type, "stop")
    before += (ir.Let(stop, loop.stop), ir.Declare(index), ir.Assign(index, loop.start))
    step = build.value_of(loop.step)
    short_of = "lt" if step > 0 else "gt"
    following = build.op("add", index, step)
    if abs(step) > 1:  # a last step beyond `stop` might overflow
        has_room = build.op(short_of, index, build.op("sub", stop, step))
        following = build.select(has_room, following, stop)
    test = ir.If(build.op("not", build.op(short_of, index, stop)), (ir.Break(label),))
    return (test, *walk.substitute(body, {loop.var: index}), ir.Assign(index, following))


def _ends(stmt: ir.Stmt, label: ir.Label) -> bool:
    return any(jump.label is label for jump in walk.find(stmt, ir.Break))


def _is_serial(block: ir.Block, label: ir.Label) -> bool:
    """Whether one thread can run all of `block`, once its `break`s have become assignments."""
    return not any(map(Placement.is_steered, _replace_jumps(block, ir.Break, label, ())))


def _split_test(body: ir.Block, label: ir.Label) -> tuple[ir.Block, ir.Block]:
    """The serial code with which each turn starts and may end the loop, and the rest."""
    length = 0
    for k, stmt in enumerate(body, 1):
        if not _is_serial((stmt,), label):
            break
        if _ends(stmt, label) and set(walk.bound(body[:k])).isdisjoint(walk.names(body[k:])):
            length = k
    return body[:length], body[length:]


def _sink_counters(body: ir.Block, label: ir.Label) -> ir.Block:
    """Moves statements like `turns += 1` down to the next test, to share that test's launch."""
    out = list(body)
    for k in reversed(range(len(out))):
        stmt = out[k]
        if not isinstance(stmt, ir.Assign) or walk.holds(stmt, ir.Load) or build.can_fail(stmt):
            continue
        effects = Effects.of(stmt)
        for place in range(k + 1, len(out)):
            if _ends(out[place], label):
                out.insert(place - 1, out.pop(k))
                break
            if effects.tied(Effects.of(out[place])):
                break
    return tuple(out)


def _flagged(
    block: ir.Block, label: ir.Label, running: ir.Var, checkpoint: ir.Block = ()
) -> ir.Block:
    """`block` with each `break` as `running = False`, and with what follows it under that flag.

    In the loop's own body a `checkpoint` does that, because it ends the site.
    """
    for k, stmt in enumerate(block):
        if not _ends(stmt, label):
            continue
        if isinstance(stmt, ir.Break):
            return (*block[:k], ir.Assign(running, build.FALSE))
        head = (*block[:k], map_blocks(stmt, lambda inner: _flagged(inner, label, running)))
        rest = block[k + 1 :]
        if checkpoint and not _is_serial(rest, label):
            return (*head, *checkpoint, *_flagged(rest, label, running, checkpoint))
        return (*head, ir.If(running, _flagged(rest, label, running))) if rest else head
    return block
