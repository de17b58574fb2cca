"""Finds reads of an array that come before any write to it."""

from __future__ import annotations

from collections import defaultdict

from .. import ir
from . import walk
from .effects import WRITES, Access, accesses
from .scoping import blocks_of, header


def unwritten_reads(body: ir.Block) -> list[Access]:
    """The accesses that read storage which `body` makes, and which nothing can have written yet.

    It goes through the statements once, so it judges a loop by its first turn. A read under a
    condition may wait for a later turn, so for that all of the loop's writes count.
    """
    # The storage that each name may lead to. Any other name leads to the caller's arrays.
    storage: defaultdict[ir.Buffer, set[ir.Buffer]] = defaultdict(set)
    blank: set[ir.Buffer] = set()
    found: list[Access] = []

    def behind(buffer: ir.Buffer) -> set[ir.Buffer]:
        return storage.get(buffer) or {buffer}

    def run(block: ir.Block, in_loop: bool, sure: bool) -> None:
        for stmt in block:
            own = header(stmt)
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
            repeats = isinstance(stmt, ir.For | ir.Loop) or getattr(stmt, "serial", False)
            for inner in blocks_of(stmt).values():
                run(inner, in_loop or repeats, sure and not (in_loop and isinstance(stmt, ir.If)))
            if repeats and walk.holds(stmt, ir.View):
                settle(stmt)
            sure = sure and not (in_loop and walk.holds(stmt, ir.Continue))

    def settle(loop: ir.Stmt) -> None:
        """In later turns, a name may lead to any storage that the loop's views pass around."""
        views = list(walk.find(loop, ir.View))
        passed = set[ir.Buffer]().union(*(behind(view.source) for view in views))
        for view in views:
            storage[view.buffer] |= passed
        for write in accesses(loop):
            blank.difference_update(behind(write.buffer) if isinstance(write, WRITES) else ())

    run(body, False, True)
    return found
