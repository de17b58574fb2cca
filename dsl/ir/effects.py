"""What statements do besides computing: which arrays they write, and where they jump."""

from __future__ import annotations

from collections.abc import Iterator

from .. import ir
from . import walk

Access = ir.Load | ir.Store | ir.Scatter | ir.Atomic | ir.Update
Write = ir.Store | ir.Scatter  # the writes that do not return the old value
INDIVISIBLE = (ir.Scatter, ir.Atomic, ir.Update)
WRITES = (ir.Store, *INDIVISIBLE)
Families = dict[ir.Buffer, frozenset[ir.Buffer]]


def accesses(tree: object) -> Iterator[Access]:
    return walk.find(tree, (ir.Load, *WRITES))


def written(tree: object) -> set[ir.Buffer]:
    """The buffers that `tree` may write, by name or through the views that it makes."""
    found = {access.buffer for access in accesses(tree) if isinstance(access, WRITES)}
    views = list(walk.find(tree, ir.View))
    while more := {view.source for view in views if view.buffer in found} - found:
        found |= more
    return found


def families(tree: object) -> Families:
    """Maps each buffer in a `View` to its family: all the buffers that views link it to.

    Buffers of different families never share storage.
    """
    found: Families = {}
    for view in walk.find(tree, ir.View):
        ends = view.buffer, view.source
        if view.source not in found.get(view.buffer, ()):
            family = frozenset(ends).union(*(found.get(end, ()) for end in ends))
            found.update(dict.fromkeys(family, family))
    return found


def overlap(a: ir.Path, b: ir.Path) -> bool:
    """Whether two paths may lead to the same part. Only fields and constants tell them apart."""
    fixed = (str, ir.Const)
    pairs = zip(a, b, strict=False)
    return not any(isinstance(x, fixed) and isinstance(y, fixed) and x != y for x, y in pairs)


def may_meet(a: Access, b: Access) -> bool:
    """Whether two accesses to one array may reach the same scalar."""
    return overlap((*a.index, *a.path), (*b.index, *b.path))


def conflict(a: Access, b: Access) -> bool:
    """Whether two iterations race if they make these accesses to one scalar."""
    if isinstance(a, INDIVISIBLE) and isinstance(b, INDIVISIBLE):
        if isinstance(a, ir.Update) or isinstance(b, ir.Update):
            return False
        return a.op != b.op and not (isinstance(a, ir.Atomic) and isinstance(b, ir.Atomic))
    return isinstance(a, WRITES) or isinstance(b, WRITES)


def verb(access: Access) -> str:
    """What an access does, for a message. Accesses with the same verb have the same conflicts."""
    if isinstance(access, ir.Scatter):
        return f"updates (with {access.op})"
    if isinstance(access, ir.Atomic):
        return f"updates (with atomic_{access.op})"
    if isinstance(access, ir.Update):
        return "updates"
    return "reads" if isinstance(access, ir.Load) else "writes"


def jumps_out(tree: object) -> bool:
    """Whether `tree` holds a `Break` or `Continue` of a label outside itself."""
    targets = {jump.label for jump in walk.find(tree, (ir.Break, ir.Continue))}
    labelled = walk.find(tree, (ir.For, ir.Loop, ir.Scope)) if targets else ()
    return not targets <= {stmt.label for stmt in labelled}


def unconditional(block: ir.Block) -> Iterator[ir.Stmt]:
    """The statements that run whenever `block` does, with each `Scope` replaced by its own."""
    for stmt in block:
        if isinstance(stmt, ir.Scope):
            yield from unconditional(stmt.body)
        else:
            yield stmt
        if jumps_out(stmt):
            return


def loop_indices(nest: ir.Nest) -> list[ir.Let]:
    """For each axis, a `Let` of the user's loop index in terms of the axis and outer values."""
    lets: dict[str, ir.Let] = {}
    for stmt in unconditional(nest.body) if nest.explicit else ():
        if not isinstance(stmt, ir.Let):
            break
        lets.setdefault(f"{stmt.var.name}_axis", stmt)
    inside = set(walk.bound(nest))

    def index(axis: ir.Var) -> ir.Let:
        let = lets.get(axis.name)
        mine = let and inside.intersection(walk.names(let.value)) == {axis}
        return let if let and mine and not walk.holds(let, ir.Load) else ir.Let(axis, axis)

    return [index(axis.var) for axis in nest.axes]
