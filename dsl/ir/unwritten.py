"""Finds reads of an array that come before any write to it."""

from __future__ import annotations

from collections import defaultdict

from .. import ir
from . import walk
from .effects import WRITES, Access, accesses
from .scoping import blocks_of, header


def unwritten_reads(body: ir.Block) -> list[Access]:
    """The reads of arrays that `body` allocates and that nothing can have written yet.

    It visits each statement once, so it judges a loop by its first turn. A read under a condition
    in a loop is never reported, since it may happen only in a later turn, after the loop's writes.
    """
    if not walk.holds(body, ir.Alloc):
        return []
    # The storages that each view may point into. Any other buffer is its own storage.
    storage: defaultdict[ir.Buffer, set[ir.Buffer]] = defaultdict(set)
    blank: set[ir.Buffer] = set()  # allocated, and not yet written
    found: list[Access] = []

    def behind(buffer: ir.Buffer) -> set[ir.Buffer]:
        return storage.get(buffer) or {buffer}

    def run(block: ir.Block, in_loop: bool, sure: bool) -> None:
        for stmt in block:
            own = header(stmt) if blank else None
            optional = {id(a) for s in walk.find(own, ir.Select) for a in accesses(s)}
            for access in accesses(own):
                waits = not sure or (in_loop and id(access) in optional)
                if not (isinstance(access, ir.Store) or waits) and behind(access.buffer) <= blank:
                    found.append(access)
            if isinstance(stmt, WRITES):
                blank.difference_update(behind(stmt.buffer))
            elif isinstance(stmt, ir.Alloc):
                blank.add(stmt.buffer)
            elif isinstance(stmt, ir.View):
                storage[stmt.buffer] |= behind(stmt.source)
            repeats = isinstance(stmt, (ir.For, ir.Loop)) or getattr(stmt, "serial", False)
            for inner in blocks_of(stmt).values():
                run(inner, in_loop or repeats, sure and not (in_loop and isinstance(stmt, ir.If)))
            if repeats and walk.holds(stmt, ir.View):
                settle(stmt)
            sure = sure and not (in_loop and walk.holds(stmt, ir.Continue))

    def settle(loop: ir.Stmt) -> None:
        """Notes that in later turns a name may lead to any storage that the views pass on."""
        views = list(walk.find(loop, ir.View))
        passed = set[ir.Buffer]().union(*(behind(view.source) for view in views))
        for view in views:
            storage[view.buffer] |= passed
        for write in accesses(loop):
            blank.difference_update(behind(write.buffer) if isinstance(write, WRITES) else ())

    run(body, False, True)
    return found
