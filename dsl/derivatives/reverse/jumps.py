"""Replaces `break`, `continue` and early returns with flags, so that blocks can run backwards.

    for k in range(n):              for k in range(n):
        if a:                           stop = False
            break                       if a: stop = True
        work                            else: work
                                        if stop: break

Afterwards there is no `Scope` and no `Continue`, and a `Break` stands only as in the last line.
"""

from __future__ import annotations

from dataclasses import replace

from ... import ir
from ...ir import build, scoping, walk
from ...types import BOOL

_Jump = ir.Break | ir.Continue


def without_jumps(block: ir.Block) -> ir.Block:
    return _Flags().block(block)[0]


def ending(loop: ir.For | ir.Loop) -> tuple[ir.Block, ir.Block]:
    """A loop's body without the test that leaves it, and that test if there is one."""
    last = loop.body[-1] if loop.body else None
    leaves = isinstance(last, ir.If) and any(isinstance(stmt, ir.Break) for stmt in last.then)
    return (loop.body[:-1], loop.body[-1:]) if leaves else (loop.body, ())


def _always_jumps(block: ir.Block) -> bool:
    last = block[-1] if block else None
    if isinstance(last, ir.If):
        return _always_jumps(last.then) and _always_jumps(last.otherwise)
    return isinstance(last, _Jump)


class _Flags:
    def __init__(self) -> None:
        self.flags: dict[ir.Stmt, ir.Var] = {}

    def any_set(self, jumps: list[ir.Stmt], out: list[ir.Stmt]) -> ir.Var:
        var = ir.Var(BOOL, "left")
        flags: list[ir.Expr] = [self.flags[jump] for jump in jumps]
        out.append(ir.Let(var, build.balanced("or", flags, build.FALSE)))
        return var

    def block(self, block: ir.Block) -> tuple[ir.Block, list[ir.Stmt]]:
        """The new block, and the jumps that may have left it."""
        out: list[ir.Stmt] = []
        for k, stmt in enumerate(block):
            if not walk.holds(stmt, ir.Break, ir.Continue):
                out.append(stmt)
                continue
            rest = block[k + 1 :]
            if isinstance(stmt, _Jump):
                flag = self.flags.setdefault(stmt, ir.Var(BOOL, "left"))
                return (*out, ir.Assign(flag, build.TRUE, span=stmt.span)), [stmt]
            if isinstance(stmt, ir.If) and _always_jumps(stmt.then):
                stmt, rest = replace(stmt, otherwise=stmt.otherwise + rest), ()
            elif isinstance(stmt, ir.If) and _always_jumps(stmt.otherwise):
                stmt, rest = replace(stmt, then=stmt.then + rest), ()
            jumps = self.statement(stmt, out)
            if not rest:
                return tuple(out), jumps
            if jumps:
                left = self.any_set(jumps, out)
                after, more = self.block(rest)
                out.append(ir.If(build.op("not", left), after, span=stmt.span))
                return tuple(out), list(dict.fromkeys(jumps + more))
        return tuple(out), []

    def start(self, jumps: list[_Jump]) -> list[ir.Stmt]:
        flags = [self.flags.pop(jump) for jump in jumps]
        return [stmt for flag in flags for stmt in (ir.Declare(flag), ir.Assign(flag, build.FALSE))]

    def statement(self, stmt: ir.Stmt, out: list[ir.Stmt]) -> list[ir.Stmt]:
        blocks, jumps = {}, list[ir.Stmt]()
        inner = {"body": stmt.body} if isinstance(stmt, ir.Update) else scoping.blocks_of(stmt)
        for key, block in inner.items():
            blocks[key], more = self.block(block)
            jumps = list(dict.fromkeys(jumps + more))
        if not isinstance(stmt, ir.For | ir.Loop | ir.Scope):
            out.append(scoping.with_blocks(stmt, blocks))
            return jumps
        own = [jump for jump in jumps if isinstance(jump, _Jump) and jump.label is stmt.label]
        body = list(blocks["body"])
        if isinstance(stmt, ir.Scope):
            out += (*self.start(own), *body)
        else:
            label = stmt.label or ir.Label()
            if ends := [jump for jump in jumps if jump != ir.Continue(label)]:
                body.append(ir.If(self.any_set(ends, body), (ir.Break(label),), span=stmt.span))
            out.append(replace(stmt, label=label, body=(*self.start(own), *body)))
        return [jump for jump in jumps if jump not in own]
