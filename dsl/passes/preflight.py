"""Moves checks forward, so that a call with bad shapes or scalars fails before it writes anything.

In `a[:] = 0; b[:k] = a`, the checks on `k` move ahead of the first assignment. There are two
stages.

1. `_lift` moves out of each nest the checks that are the same in all its iterations.
2. `_Splitter` finds the checks that need no array's contents. If one comes after a write to a
   parameter, they all move to the top of the kernel, with a copy of the code that decides them.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from .. import ir
from ..ir import build, effects, walk

_Jump = ir.Break | ir.Continue


def hoist_checks(kernel: ir.Kernel) -> ir.Kernel:
    """`kernel`, with every check that needs no device data ahead of all writes to parameters."""
    body = walk.rewrite(kernel.body, _lift)
    # The leading definitions and checks are in place already, and the copy can use them.
    first = next((k for k, s in enumerate(body) if not isinstance(s, ir.Let | ir.Check)), len(body))
    splitter = _Splitter((body, kernel.results), kernel.params)
    host, rest = splitter.settle(body[:first], body[first:])
    if splitter.late:
        body = (*body[:first], *_copy(_needed(host)), *rest)
    return kernel if body is kernel.body else replace(kernel, body=body)


def _is_plain(tree: object) -> bool:
    """Whether `tree` reads no array and prints nothing, so that evaluating it twice is harmless."""
    return not walk.holds(walk.with_functions(tree), ir.Load, ir.Print)


def _lift(nest: Any) -> Any:
    """Moves in front of a nest the "value" checks that are the same in all its iterations."""
    if not isinstance(nest, ir.Nest) or not walk.holds(nest, ir.Check):
        return nest
    counts = [axis.count for axis in nest.axes]
    empty = build.any_of(build.op("eq", count, 0) for count in counts)
    varying = set(walk.bound(nest))
    lifted: list[ir.Stmt] = []

    def strip(block: ir.Block) -> ir.Block:
        kept: list[ir.Stmt] = []
        for k, stmt in enumerate(block):
            if isinstance(stmt, ir.Scope):
                stmt = replace(stmt, body=strip(stmt.body))
            elif isinstance(stmt, ir.Let) and is_invariant(stmt.value):
                varying.remove(stmt.var)
                lifted.append(stmt)
            elif isinstance(stmt, ir.Check) and stmt.failure.kind == "value" and is_invariant(stmt):
                # Without iterations there is no error.
                condition = build.any_of([empty, stmt.condition])
                lifted.append(replace(stmt, condition=condition))
                continue
            kept.append(stmt)
            if effects.jumps_out(stmt):
                return (*kept, *block[k + 1 :])
        return tuple(kept)

    def is_invariant(node: ir.Node) -> bool:
        exprs = (node.condition, node.values) if isinstance(node, ir.Check) else node
        same = varying.isdisjoint(walk.names(exprs)) and _is_plain(exprs)
        return same and not build.can_fail(exprs)

    body = strip(nest.body)
    if not walk.holds(lifted, ir.Check):
        return nest
    return (*walk.fresh(_needed(tuple(lifted))), replace(nest, body=body))


class _Splitter:
    """Splits code in two: what the host can run alone, and the code without the host's checks.

    Other statements that the host can run appear in both parts.
    """

    def __init__(self, tree: object, params: Iterable[ir.Var | ir.Buffer]) -> None:
        self.shared = {param for param in params if isinstance(param, ir.Buffer)}
        views = list(walk.find(tree, ir.View))
        while more := {view.buffer for view in views if view.source in self.shared} - self.shared:
            self.shared |= more
        # The variables, and the loops, that depend on device data.
        self.tainted: set[object] = set()
        self.wrote = False  # whether a parameter may have been written by now
        self.late = False  # whether one of the host's checks comes after that

    def settle(self, head: ir.Block, block: ir.Block) -> tuple[ir.Block, ir.Block]:
        """Splits `block`, which follows `head`.

        It repeats until nothing changes, since a later assignment can make a variable depend on the
        device.
        """
        while True:
            known, self.wrote, self.late = len(self.tainted), False, False
            self.block(head, False)
            host, rest, _ = self.block(block, False)
            if len(self.tainted) == known:
                return host, rest

    def on_device(self, *trees: object) -> bool:
        return not (self.tainted.isdisjoint(walk.names(trees)) and _is_plain(trees))

    def writes(self, stmt: ir.Stmt) -> bool:
        return any(write.buffer in self.shared for write in walk.find(stmt, effects.WRITES))

    def block(self, block: ir.Block, unsure: bool) -> tuple[ir.Block, ir.Block, set[_Jump]]:
        """The host's part, the rest, and the jumps out of the block that device data decides.

        `unsure` says that device data decides whether the block runs at all.
        """
        host: list[ir.Stmt] = []
        rest: list[ir.Stmt] = []
        jumps: set[_Jump] = set()
        for stmt in block:
            for_host, remains = self.statement(stmt, unsure or bool(jumps), jumps)
            host += [for_host] if for_host else []
            rest += [remains] if remains else []
        return tuple(host), tuple(rest), jumps

    def statement(
        self, stmt: ir.Stmt, unsure: bool, jumps: set[_Jump]
    ) -> tuple[ir.Stmt | None, ir.Stmt | None]:
        match stmt:
            case ir.Let() | ir.Assign():
                if unsure or self.on_device(stmt):
                    self.tainted.add(stmt.var)
                    return None, stmt
                return stmt, stmt
            case ir.Declare():
                return stmt, stmt
            case ir.Check() if not (unsure or self.on_device(stmt)):
                self.late |= self.wrote
                return stmt, None
            case ir.Break() | ir.Continue():
                if unsure:
                    jumps.add(stmt)
                return None if unsure else stmt, stmt
            case ir.If():
                return self.branch(stmt, unsure or self.on_device(stmt.condition), jumps)
            case ir.For() | ir.Loop() | ir.Scope():
                return self.labelled(stmt, unsure, jumps)
            case ir.Atomic() | ir.Update():
                self.tainted.add(stmt.var)
            case ir.Nest():
                self.tainted.update(reduction.var for reduction in stmt.reductions)
        self.wrote = self.wrote or self.writes(stmt)
        return None, stmt

    def branch(
        self, stmt: ir.If, unsure: bool, jumps: set[_Jump]
    ) -> tuple[ir.Stmt | None, ir.Stmt | None]:
        before = self.wrote
        host_then, then, then_jumps = self.block(stmt.then, unsure)
        after_then, self.wrote = self.wrote, before
        host_otherwise, otherwise, other_jumps = self.block(stmt.otherwise, unsure)
        self.wrote |= after_then
        jumps |= then_jumps | other_jumps
        host = replace(stmt, then=host_then, otherwise=host_otherwise)
        rest = replace(stmt, then=then, otherwise=otherwise)
        idle = not (then or otherwise or build.can_fail(stmt.condition))
        return None if unsure else host, None if idle else rest

    def labelled(
        self, stmt: ir.For | ir.Loop | ir.Scope, unsure: bool, jumps: set[_Jump]
    ) -> tuple[ir.Stmt | None, ir.Stmt]:
        if not isinstance(stmt, ir.Scope):
            loop = stmt.var if isinstance(stmt, ir.For) else stmt.label
            bounds = (stmt.start, stmt.stop, stmt.step) if isinstance(stmt, ir.For) else ()
            unsure = unsure or loop in self.tainted or self.on_device(bounds)
            self.wrote = self.wrote or self.writes(stmt)  # in an earlier turn
        host, rest, inner = self.block(stmt.body, unsure)
        ends = any(isinstance(j, ir.Break) or j.label is not stmt.label for j in inner)
        if not isinstance(stmt, ir.Scope) and (unsure or ends):
            self.tainted.add(loop)
        jumps |= {jump for jump in inner if jump.label is not stmt.label}
        for_host = None if unsure else replace(stmt, body=host)
        return for_host, replace(stmt, body=rest)


def _needed(block: ir.Block) -> ir.Block:
    """The checks of `block`, and only those other statements that the checks depend on."""
    wanted: set[object] = set()

    def keep(block: ir.Block) -> ir.Block:
        return tuple(reversed([kept for stmt in reversed(block) if (kept := one(stmt))]))

    def one(stmt: ir.Stmt) -> ir.Stmt | None:
        reads: object = stmt
        match stmt:
            case ir.Let(var=name) | ir.Assign(var=name) | ir.Declare(name=name) if (
                name not in wanted
            ):
                return None
            case ir.Break() | ir.Continue() if stmt.label not in wanted:
                return None
            case ir.If():
                then, otherwise = keep(stmt.then), keep(stmt.otherwise)
                if not (then or otherwise):
                    return None
                stmt = replace(stmt, then=then, otherwise=otherwise)
                reads = stmt.condition
            case ir.For() | ir.Loop() | ir.Scope():
                stmt = replace(stmt, body=keep(stmt.body))
                if not stmt.body:
                    return None
                wanted.add(stmt.label)
                reads = (stmt.start, stmt.stop, stmt.step) if isinstance(stmt, ir.For) else ()
        wanted.update(walk.names(reads))
        return stmt

    while True:
        known, kept = len(wanted), keep(block)
        if len(wanted) == known:
            return kept


def _once(loop: Any) -> Any:
    """Replaces a `for` loop whose turns are all alike with its first turn."""
    if not isinstance(loop, ir.For):
        return loop
    assigned = {assign.var for assign in walk.find(loop.body, ir.Assign)}
    if not {loop.var, *assigned}.isdisjoint(walk.free(loop.body)):
        return loop
    runs = build.select(
        build.op("gt", loop.step, 0),
        build.op("lt", loop.start, loop.stop),
        build.op("gt", loop.start, loop.stop),
    )
    body = loop.body
    if label := loop.label:
        body = walk.rewrite(body, lambda n: ir.Break(label) if n == ir.Continue(label) else n)
        body = (ir.Scope(label, body),)
    return body if runs == build.TRUE else ir.If(runs, body, span=loop.span)


def _copy(block: ir.Block) -> ir.Block:
    """A copy of `block` with new variables and labels, and with loops shortened by `_once`."""
    labels: dict[ir.Label, ir.Label] = {}

    def relabel(node: Any) -> Any:
        if isinstance(node, ir.For | ir.Loop | ir.Scope | ir.Break | ir.Continue) and node.label:
            label = labels.setdefault(node.label, ir.Label(node.label.name))
            return replace(node, label=label)
        return node

    return walk.fresh(walk.rewrite(walk.rewrite(block, _once), relabel))
