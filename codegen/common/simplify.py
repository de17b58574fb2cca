"""Propagates constants and copies, and removes dead code."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ...dsl import ir
from ...dsl.ir import build, walk
from ...dsl.ir.scoping import blocks_of, with_blocks
from ...dsl.types import Scalar
from .. import low

_ON_ARRAYS = (ir.Alloc, ir.Store, ir.Scatter, low.Move)


def simplify(body: ir.Block) -> ir.Block:
    """Gives each value of a variable its own name where it can, and then cleans."""
    return clean(_split_variables(body))


def clean(body: ir.Block) -> ir.Block:
    """Propagates constants and copies and removes dead code, but renames no variable."""
    mutable = {stmt.var for stmt in walk.find(body, ir.Assign)}
    return prune(_propagate(body, {}, mutable))


def _split_variables(block: ir.Block) -> ir.Block:
    """Gives each value of a variable its own `Let`, until a branch or a loop assigns the variable.

    `x = 1; x = x + n` becomes `x1 = 1; x2 = x1 + n`. This helps twice. Proofs know the value of a
    `Let`, but not of a variable that changes. And in `x = 0.0; x += sum(a)`, the first value can
    stay on the host though the second is on the device.
    """
    # The latest `Let` of each variable that is being split, or None before its first value.
    current: dict[ir.Var, ir.Var | None] = {}
    out: list[ir.Stmt] = []
    for stmt in block:
        if isinstance(stmt, ir.Declare) and isinstance(stmt.name, ir.Var):
            current[stmt.name] = None
            continue
        whole = isinstance(stmt, ir.Assign) and not stmt.path and stmt.guard is None
        if whole and isinstance(stmt, ir.Assign) and stmt.var in current:
            value = walk.substitute(stmt.value, {v: now for v, now in current.items() if now})
            if not any(current.get(v, v) is None for v in walk.find(value, ir.Var)):
                current[stmt.var] = version = replace(stmt.var)
                out.append(ir.Let(version, value, span=stmt.span))
                continue
        if current:
            assigned = {inner.var for inner in walk.find(stmt, ir.Assign)}
            for var in walk.find(stmt, ir.Var):
                if var in current and (var in assigned or current[var] is None):
                    out.append(ir.Declare(var))
                    if last := current.pop(var):
                        out.append(ir.Assign(var, last))
            stmt = walk.substitute(stmt, {v: now for v, now in current.items() if now})
        out.append(map_blocks(stmt, _split_variables))
    return tuple(out)


def map_blocks(stmt: ir.Stmt, change: Any) -> ir.Stmt:
    """Applies `change` to each block directly inside a statement."""
    blocks = blocks_of(stmt)
    return with_blocks(stmt, {name: change(blocks[name]) for name in blocks}) if blocks else stmt


def map_own(stmt: ir.Stmt, change: Any) -> ir.Stmt:
    """Applies `change` to a statement's own children, and not to the statements inside it."""
    return walk.map_children(stmt, lambda n: n if isinstance(n, ir.Stmt) else change(n))


def map_functions(body: ir.Block, change: Callable[[ir.Block], ir.Block]) -> ir.Block:
    """Applies `change` to the body of every function that `body` reaches."""
    new: dict[Any, ir.Function] = {}

    def relink(node: Any) -> Any:
        if isinstance(node, ir.Call):
            return replace(node, function=new[node.function])
        if isinstance(node, ir.Reduction) and node.reducer.op in new:
            return replace(node, reducer=replace(node.reducer, op=new[node.reducer.op]))
        return node

    for function in walk.functions(body):
        new[function] = replace(function, body=change(walk.rewrite(function.body, relink)))
    return walk.rewrite(body, relink) if new else body


def _propagate(block: ir.Block, values: dict[ir.Var, ir.Expr], mutable: set[ir.Var]) -> ir.Block:
    def fold(node: ir.Node) -> ir.Node:
        return values.get(node, node) if isinstance(node, ir.Var) else low.refold(node)

    out: list[ir.Stmt] = []
    own: list[ir.Var] = []
    pending = list(reversed(block))
    while pending:
        stmt = map_own(pending.pop(), lambda node: walk.rewrite(node, fold))
        if isinstance(stmt, ir.Let):
            value = stmt.value
            small = isinstance(value, ir.Const) and (isinstance(value.type, Scalar) or value.name)
            if small or (isinstance(value, ir.Var) and value not in mutable):
                values[stmt.var] = value
                own.append(stmt.var)
                continue
        elif isinstance(stmt, ir.If) and isinstance(stmt.condition, ir.Const):
            pending += reversed(stmt.then if stmt.condition.value else stmt.otherwise)
            continue
        stmt = map_blocks(stmt, lambda inner: _propagate(inner, values, mutable))
        if out and _can_join(out[-1], stmt, mutable):
            assert isinstance(stmt, ir.If)
            stmt = replace(stmt, then=getattr(out.pop(), "then", ()) + stmt.then)
        out.append(stmt)
        if isinstance(stmt, (ir.Break, ir.Continue, ir.Return)):
            break
    for var in own:
        values.pop(var, None)
    return tuple(out)


def _can_join(first: ir.Stmt, second: ir.Stmt, mutable: set[ir.Var]) -> bool:
    """Whether both statements are just stores under the same flag, so that one `If` will do."""
    return (
        isinstance(first, ir.If)
        and isinstance(second, ir.If)
        and first.condition is second.condition
        and isinstance(first.condition, ir.Var)
        and first.condition not in mutable
        and not (first.otherwise or second.otherwise)
        and all(isinstance(stmt, ir.Store) for stmt in first.then + second.then)
    )


def prune(body: ir.Block) -> ir.Block:
    """Removes statements whose results nothing reads."""
    while True:
        pruner = _Pruner(body)
        body = pruner.block(body)
        if not pruner.changed:
            return body


class _Pruner:
    def __init__(self, body: ir.Block) -> None:
        self.changed = False
        self.live: set[ir.Node] = set()
        self.labels = {jump.label for jump in walk.find(body, (ir.Break, ir.Continue))}
        # Going backwards finds whether a `Let` is live. But a loop can carry a variable or an array
        # to an earlier statement, so these are dead only if nothing at all reads them.
        self.local = {n.name for n in walk.find(body, ir.Declare)}
        self.local |= {n.buffer for n in walk.find(body, ir.Alloc)}
        mentions = Counter(walk.find(body, (ir.Var, ir.Buffer)) if self.local else ())
        for node in walk.find(body, (ir.Declare, ir.Assign, *_ON_ARRAYS)):
            if (target := _target(node)) in self.local and not build.can_fail(node):
                mentions[target] -= sum(inner is target for inner in walk.walk(node))
        self.unread = {name for name in self.local if mentions[name] <= 0}

    def block(self, block: ir.Block) -> ir.Block:
        out: list[ir.Stmt] = []
        for stmt in reversed(block):
            if isinstance(stmt, ir.Nest):
                stmt = self._without_unused_reductions(stmt)
            stmt = map_blocks(stmt, self.block)
            if isinstance(stmt, ir.Scope) and stmt.label not in self.labels:
                out += reversed(stmt.body)
            elif self._needed(stmt):
                if isinstance(stmt, ir.Let):  # a sibling block may bind the variable again
                    self.live.discard(stmt.var)
                    self._mention(stmt.value)
                else:
                    map_own(stmt, self._mention)
                out.append(stmt)
            else:
                self.changed |= any(name in self.local for name in walk.names(stmt))
        return tuple(reversed(out))

    def _mention(self, node: ir.Node) -> ir.Node:
        self.live.update(walk.names(node))
        return node

    def _needed(self, stmt: ir.Stmt) -> bool:
        match stmt:
            case ir.Let():
                return stmt.var in self.live or build.can_fail(stmt.value)
            case ir.If(then=(), otherwise=()) | ir.For(body=()) | ir.Nest(body=(), reductions=()):
                return build.can_fail(stmt)
            case ir.Check():
                return stmt.condition != build.TRUE
            case low.Evaluate():
                return build.can_fail(stmt.value)
        return _target(stmt) not in self.unread

    def _without_unused_reductions(self, nest: ir.Nest) -> ir.Nest:
        unused = {r.var for r in nest.reductions if r.var not in self.live}
        if unused:
            unused -= {f.var for f in walk.find(nest, ir.Fold) if build.can_fail(f)}
        if not unused:
            return nest
        body = walk.rewrite(
            nest.body, lambda n: () if isinstance(n, ir.Fold) and n.var in unused else n
        )
        kept = tuple(r for r in nest.reductions if r.var not in unused)
        return replace(nest, body=body, reductions=kept)


def _target(node: ir.Node) -> Any:
    """The variable or array that a statement only declares or writes."""
    if isinstance(node, ir.Declare):
        return node.name
    if isinstance(node, ir.Assign):
        return node.var
    if isinstance(node, _ON_ARRAYS):
        return node.buffer
    return None
