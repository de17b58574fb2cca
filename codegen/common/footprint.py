"""Questions about what code reads, writes and does."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field

from ...dsl import ir
from ...dsl.ir import walk
from ...dsl.ir.effects import WRITES, jumps_out
from ...dsl.ir.ops import OPERATIONS
from .. import low

# Pairs of buffers that may share storage.
Pairs = frozenset[frozenset[ir.Buffer]]


def inner_nests(tree: object) -> list[ir.Nest]:
    """The nests under `tree` whose iterations run in parallel."""
    return [nest for nest in walk.find(tree, ir.Nest) if not nest.serial]


def escapes(tree: object) -> bool:
    """Whether a `break`, `continue`, `return` or exit may leave `tree` before its end."""
    return jumps_out(tree) or walk.holds(tree, ir.Return, low.Exit)


def is_relied_on(stmt: ir.Stmt) -> bool:
    """Whether this statement has a check on which later accesses may rely to be in bounds."""
    return any(check.failure.kind != "assert" for check in walk.find(stmt, ir.Check))


def with_callees(tree: object) -> list[object]:
    """`tree`, and the body of each function that it calls, directly or not."""
    return [tree, *(function.body for function in walk.functions(tree))]


def reaches(tree: object, *kinds: type[ir.Node]) -> bool:
    """Whether `tree`, or a function that it calls, holds a node of one of these kinds."""
    return walk.holds(with_callees(tree), *kinds)


def prints(tree: object) -> bool:
    return reaches(tree, ir.Print)


def can_report(tree: object) -> bool:
    """Whether running `tree` may mark the thread as failed."""
    return reaches(tree, ir.InBounds, ir.Check)


def uses_faults(tree: object) -> bool:
    """Whether `tree` sets or tests its thread's mark of failure."""
    return can_report(tree) or reaches(tree, low.Failed)


def host_can_evaluate(expr: ir.Expr, variables: Container[ir.Node], *also: type[ir.Node]) -> bool:
    """Whether `expr` is arithmetic on constants and on `variables`, which the host holds.

    `also` gives further kinds of node to allow.
    """
    kinds = (ir.Const, ir.Op, ir.Select, ir.Member, *also)
    return all(
        node in variables if isinstance(node, ir.Var) else isinstance(node, kinds)
        for node in walk.walk(expr)
    )


def is_slow(node: object) -> bool:
    """Whether this is an operation on floats that takes tens of instructions."""
    if not isinstance(node, ir.Op) or node.name not in OPERATIONS:
        return False
    return node.name in ("div", "sqrt", "rsqrt", "fmod") or OPERATIONS[node.name].vendor


def has_long_loop(tree: object) -> bool:
    """Whether `tree`, or a function that it calls, has a loop without small constant bounds."""
    for node in walk.find(with_callees(tree), (ir.For, ir.Nest, ir.Loop)):
        bounds: list[ir.Expr] = []
        if isinstance(node, ir.For):
            bounds = [node.start, node.stop]
        elif isinstance(node, ir.Nest):
            bounds = [axis.count for axis in node.axes]
        short = all(isinstance(b, ir.Const) and abs(b.value) <= 32 for b in bounds)
        if isinstance(node, ir.Loop) or not short:
            return True
    return False


@dataclass
class Effects:
    """What some code touches.

    `uses` holds every variable and buffer that it names, and `sets` those that it binds or assigns.
    `reads` and `writes` hold the buffers whose elements it reads and writes.
    """

    uses: set[ir.Var | ir.Buffer] = field(default_factory=set)
    sets: set[ir.Var | ir.Buffer] = field(default_factory=set)
    reads: set[ir.Buffer] = field(default_factory=set)
    writes: set[ir.Buffer] = field(default_factory=set)
    prints: bool = False

    @staticmethod
    def of(tree: object) -> Effects:
        found = Effects(set(walk.names(tree)), set(walk.bound(tree)))
        for node in walk.find(tree, (ir.Assign, ir.View, low.Point, low.Move, ir.Load, *WRITES)):
            if isinstance(node, ir.Assign):
                found.sets.add(node.var)
            elif isinstance(node, (ir.View, low.Point)):
                found.sets.add(node.buffer)
            elif isinstance(node, low.Move):
                found.reads.add(node.source)
                found.writes.add(node.buffer)
            else:
                if not isinstance(node, ir.Store):
                    found.reads.add(node.buffer)
                if not isinstance(node, ir.Load):
                    found.writes.add(node.buffer)
        found.prints = prints(tree)
        return found

    def clashes(self, other: Effects, overlapping: Pairs) -> set[tuple[ir.Buffer, ir.Buffer]]:
        """The pairs of buffers, one from each side, that may overlap where one is written."""
        return {
            (a, b)
            for a in self.reads | self.writes
            for b in (other.reads | other.writes if a in self.writes else other.writes)
            if a is b or frozenset((a, b)) in overlapping
        }

    def tied(self, other: Effects) -> bool:
        """Whether order matters because one sets a name that the other uses, or both print."""
        names = self.sets & other.uses or other.sets & self.uses
        return bool(names) or (self.prints and other.prints)


def families(pairs: Pairs) -> dict[ir.Buffer, frozenset[ir.Buffer]]:
    """For each buffer in `pairs`, all those that a chain of pairs links it to."""
    family: dict[ir.Buffer, frozenset[ir.Buffer]] = {}
    for pair in pairs:
        first, second = (family.get(buffer, frozenset({buffer})) for buffer in pair)
        if first is not second:
            joined = first | second
            family.update(dict.fromkeys(joined, joined))
    return family
