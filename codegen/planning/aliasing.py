"""Finds which buffers may share storage.

A buffer is either a root, which has storage of its own, or a handle, which a `View` points into
another buffer. The analysis follows the statements in order, and keeps for each handle the roots
that it may lead to and the handles that may lead to the same storage at the same time. After

    for t in range(steps):
        u, v = v, u

each of `u` and `v` may lead to either root, but never both to the same one, so they stay apart.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import combinations

from ...dsl import ir
from ...dsl.ir import walk
from ...dsl.ir.effects import accesses
from ..common.footprint import Pairs, families

_Sets = dict[ir.Buffer, frozenset[ir.Buffer]]
_NONE: frozenset[ir.Buffer] = frozenset()
_EXACT_TURNS = 5


def overlaps(body: ir.Block) -> Pairs:
    """The pairs of buffers that share storage at some access."""
    if not walk.holds(body, ir.View):
        return frozenset()
    flow = _Flow()
    flow.run(body, _State())
    found = {frozenset((a, b)) for a, others in flow.found.items() for b in others}
    labels = {view.buffer: view.label for view in walk.find(body, ir.View) if view.label}
    found -= {
        frozenset(pair) for pair in combinations(labels, 2) if len({*map(labels.get, pair)}) == 1
    }
    # The iterations of a nest run at once, each at its own statement. So the order of statements
    # proves nothing, and all the buffers that the nest's views link may overlap.
    for nest in walk.find(body, ir.Nest):
        if links := _links(nest):
            touched = frozenset().union(*links)
            links |= {pair for pair in found if pair & touched}
            for family in set(families(links).values()):
                found.update(map(frozenset, combinations(family, 2)))
    return frozenset(found)


def _links(tree: object) -> Pairs:
    views = (view for view in walk.find(tree, ir.View) if view.buffer is not view.source)
    return frozenset(frozenset((view.buffer, view.source)) for view in views)


def _union(a: _Sets, b: _Sets) -> _Sets:
    return {key: a.get(key, _NONE) | b.get(key, _NONE) for key in a | b}


@dataclass
class _State:
    """What each handle may share storage with, at one point in the code. `peers` is symmetric."""

    roots: _Sets = field(default_factory=dict)
    peers: _Sets = field(default_factory=dict)
    # The handles that have changed since the last access to an array.
    unrecorded: set[ir.Buffer] = field(default_factory=set, compare=False)

    def __or__(self, other: _State) -> _State:
        roots, peers = _union(self.roots, other.roots), _union(self.peers, other.peers)
        return _State(roots, peers, self.unrecorded | other.unrecorded)

    def copy(self) -> _State:
        return _State(dict(self.roots), dict(self.peers), set(self.unrecorded))

    def allocate(self, root: ir.Buffer) -> None:
        """Forgets the handles that lead to `root`: they have its storage from an earlier turn."""
        for handle in self._leading_to(root):
            self.roots[handle] -= {root}

    def point(self, handle: ir.Buffer, source: ir.Buffer) -> None:
        if source in self.roots:
            roots, peers = self.roots[source], self.peers[source] | {source}
        else:
            roots, peers = frozenset({source}), self._leading_to(source)
        for peer in self.peers.get(handle, _NONE):
            self.peers[peer] -= {handle}
        self.roots[handle], self.peers[handle] = roots, peers - {handle}
        for peer in self.peers[handle]:
            self.peers[peer] |= {handle}
        self.unrecorded.add(handle)

    def widen(self, family: frozenset[ir.Buffer], mingle: bool) -> None:
        """Lets a family's handles lead to all its roots and, with `mingle`, overlap."""
        handles = family.intersection(self.roots)
        roots = _NONE.union(*(self.roots[handle] for handle in handles))
        for handle in handles:
            self.roots[handle] = roots
            self.peers[handle] |= handles - {handle} if mingle else _NONE
        self.unrecorded |= handles

    def _leading_to(self, root: ir.Buffer) -> frozenset[ir.Buffer]:
        return frozenset(handle for handle, roots in self.roots.items() if root in roots)


class _Flow:
    def __init__(self) -> None:
        self.found: defaultdict[ir.Buffer, set[ir.Buffer]] = defaultdict(set)
        self._jumps: defaultdict[ir.Label | None, _State] = defaultdict(_State)

    def run(self, block: ir.Block, state: _State) -> _State:
        """The state after `block`. The `state` that is passed in may be changed."""
        for stmt in block:
            if state.unrecorded and not isinstance(stmt, ir.View) and any(accesses(stmt)):
                while state.unrecorded:
                    handle = state.unrecorded.pop()
                    self.found[handle].update(state.roots[handle], state.peers[handle])
            match stmt:
                case ir.Alloc():
                    state.allocate(stmt.buffer)
                case ir.View():
                    state.point(stmt.buffer, stmt.source)
                case ir.Break() | ir.Continue():
                    self._jumps[stmt.label] |= state
                case _ if not walk.holds(stmt, ir.Alloc, ir.View, ir.Break, ir.Continue):
                    pass
                case ir.If():
                    state = self.run(stmt.then, state.copy()) | self.run(stmt.otherwise, state)
                case ir.Scope():
                    state = self.run(stmt.body, state) | self._jumps[stmt.label]
                case ir.For() | ir.Loop() | ir.Nest():
                    state = self._repeat(stmt.body, getattr(stmt, "label", None), state)
        return state

    def _repeat(self, body: ir.Block, label: ir.Label | None, state: _State) -> _State:
        """Runs a loop's body until the state stops growing.

        A loop that rotates n names would take n turns to settle. So after a few turns the state is
        widened, which is safe but less exact. First any handle of a family may lead to any of the
        family's roots. If that is not enough, any handle may share storage with any other.
        """
        turns = 0
        while (after := state | self.run(body, state.copy()) | self._jumps[label]) != state:
            state, turns = after, turns + 1
            if turns in (_EXACT_TURNS, 2 * _EXACT_TURNS):
                for family in set(families(_links(body)).values()):
                    state.widen(family, mingle=turns > _EXACT_TURNS)
        return after
