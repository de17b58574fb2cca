"""What statements read and write, and which buffers may share storage."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import combinations

from ..dsl import ir, walk
from ..dsl.effects import Access, accesses, jumps_out
from . import low

Pairs = frozenset[frozenset[ir.Buffer]]


def inner_nests(tree: object) -> list[ir.Nest]:
    """The nests under `tree` whose iterations run in parallel."""
    return [nest for nest in walk.find(tree, ir.Nest) if not nest.serial]


def escapes(tree: object) -> bool:
    """Whether control may leave `tree` other than by its end."""
    return jumps_out(tree) or walk.holds(tree, ir.Return, low.Exit)


def is_relied_on(stmt: ir.Stmt) -> bool:
    """Whether later accesses may be in bounds only because of this statement."""
    return any(check.failure.kind != "assert" for check in walk.find(stmt, ir.Check))


def prints(tree: object) -> bool:
    return walk.holds([tree, *(function.body for function in walk.functions(tree))], ir.Print)


def has_long_loop(tree: object) -> bool:
    """Whether one run of `tree` may take many steps."""
    for node in walk.walk([tree, *(function.body for function in walk.functions(tree))]):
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
    """`uses` and `sets` are of names; `reads` and `writes` are of the elements of buffers."""

    uses: set[ir.Var | ir.Buffer] = field(default_factory=set)
    sets: set[ir.Var | ir.Buffer] = field(default_factory=set)
    reads: set[ir.Buffer] = field(default_factory=set)
    writes: set[ir.Buffer] = field(default_factory=set)
    prints: bool = False

    @staticmethod
    def of(tree: object) -> Effects:
        found = Effects(sets=set(walk.bound(tree)))
        for node in walk.walk(tree):
            if isinstance(node, ir.Var | ir.Buffer):
                found.uses.add(node)
            elif isinstance(node, ir.Assign):
                found.sets.add(node.var)
            elif isinstance(node, ir.View | low.Point):
                found.sets.add(node.buffer)
            elif isinstance(node, low.Move):
                found.reads.add(node.source)
                found.writes.add(node.buffer)
            elif isinstance(node, Access):
                if not isinstance(node, ir.Store):
                    found.reads.add(node.buffer)
                if not isinstance(node, ir.Load):
                    found.writes.add(node.buffer)
        found.prints = prints(tree)
        return found

    def clashes(self, other: Effects, overlapping: Pairs) -> set[tuple[ir.Buffer, ir.Buffer]]:
        """Pairs of buffers, one from each side, on which the order of the two sides matters."""
        return {
            (a, b)
            for a in self.reads | self.writes
            for b in (other.reads | other.writes if a in self.writes else other.writes)
            if a is b or frozenset((a, b)) in overlapping
        }

    def tied(self, other: Effects) -> bool:
        """Whether order matters for a reason other than arrays' elements."""
        names = self.sets & other.uses or other.sets & self.uses
        return bool(names) or (self.prints and other.prints)


def overlaps(body: ir.Block) -> Pairs:
    """The pairs of buffers that share storage at some access.

    It follows the views in order, so that after `u, v = v, u` the two are still apart.
    """
    if not walk.holds(body, ir.View):
        return frozenset()
    found: set[frozenset[ir.Buffer]] = set()
    leaving: dict[ir.Label, Pairs] = {}

    def without(pairs: Pairs, buffer: ir.Buffer) -> Pairs:
        return frozenset(pair for pair in pairs if buffer not in pair)

    def run(block: ir.Block, pairs: Pairs) -> Pairs:
        for stmt in block:
            if not isinstance(stmt, ir.View | ir.Loop | ir.Scope) and any(accesses(stmt)):
                found.update(pairs)
            match stmt:
                case ir.Alloc():
                    pairs = without(pairs, stmt.buffer)
                case ir.View():
                    kin = {stmt.source}.union(*(p for p in pairs if stmt.source in p))
                    new = {frozenset((stmt.buffer, other)) for other in kin - {stmt.buffer}}
                    pairs = without(pairs, stmt.buffer) | new
                case ir.If():
                    pairs = run(stmt.then, pairs) | run(stmt.otherwise, pairs)
                case ir.Break() | ir.Continue():
                    leaving[stmt.label] = leaving.get(stmt.label, frozenset()) | pairs
                case ir.Scope():
                    pairs = run(stmt.body, pairs) | leaving.get(stmt.label, frozenset())
                case ir.For() | ir.Loop() | ir.Nest():
                    label = getattr(stmt, "label", None) or ir.Label()
                    while (
                        after := pairs | run(stmt.body, pairs) | leaving.get(label, frozenset())
                    ) != pairs:
                        pairs = after
        return pairs

    run(body, frozenset())
    # Different iterations of a nest stand at different statements, so its own views never part.
    for nest in walk.find(body, ir.Nest):
        links = {frozenset((view.buffer, view.source)) for view in walk.find(nest, ir.View)}
        touched = frozenset().union(*links)
        links |= {pair for pair in found if pair & touched}
        for family in set(families(frozenset(links)).values()):
            found.update(map(frozenset, combinations(family, 2)))
    return frozenset(found)


def families(pairs: Pairs) -> dict[ir.Buffer, frozenset[ir.Buffer]]:
    """For each buffer in `pairs`, all those that a chain of pairs links it to."""
    family: dict[ir.Buffer, frozenset[ir.Buffer]] = {}
    for pair in pairs:
        joined = pair.union(*(family.get(buffer, ()) for buffer in pair))
        family.update(dict.fromkeys(joined, joined))
    return family
