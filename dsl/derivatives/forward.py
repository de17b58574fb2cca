"""Forward mode: each active name gets a *tangent*, which is computed beside it.

t = x[i]            dt = dx[i];       t = x[i]
u = sin(t)          u = sin(t);       du = dt * cos(t)
y[i] = u            dy[i] = du;       y[i] = u
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .. import ir
from ..ir import build, scoping
from ..span import Span
from ..types import has_floats, members
from .nodes import Add, Bind, Name
from .slopes import slopes
from .writer import Writer, zero


class Forward(Writer):
    """Works on a kernel in normal form. `given` has the tangents of the inputs."""

    def __init__(self, active: set[Name], given: Mapping[Name, Name], span: Span | None) -> None:
        super().__init__(span)
        self.tangents: dict[Any, Any] = {
            name: given.get(name) or replace(name, name=f"d_{name.name}") for name in active
        }

    def tangent(self, value: ir.Expr) -> ir.Expr:
        """Of an atom, a load, a part of a table, or a `Make` of those."""
        match value:
            case _ if not has_floats(value.type):
                pass
            case ir.Var() if value in self.tangents:
                return self.tangents[value]  # type: ignore[no-any-return]
            case ir.Load() if value.buffer in self.tangents:
                return replace(value, buffer=self.tangents[value.buffer])
            case ir.Member() if value.value in self.tangents:
                return replace(value, value=self.tangents[value.value])
            case ir.Make():
                return build.make(value.type, map(self.tangent, value.items))
        return zero(value.type)

    def statements(self, block: ir.Block) -> None:
        for stmt in block:
            self.span = stmt.span or self.span
            blocks = scoping.blocks_of(stmt)
            for key, inner in blocks.items():
                with self.block(stmt if isinstance(stmt, ir.Nest) else None) as out:
                    self.statements(inner)
                blocks[key] = tuple(out)
            self.statement(scoping.with_blocks(stmt, blocks))

    def statement(self, stmt: ir.Stmt) -> None:
        tangents = self.tangents
        if isinstance(stmt, ir.Nest):
            more = (replace(r, var=tangents[r.var]) for r in stmt.reductions if r.var in tangents)
            stmt = replace(stmt, reductions=(*stmt.reductions, *more))
        self.emit(stmt)
        match stmt:
            case ir.Let() if stmt.var in tangents:
                self.emit(ir.Let(tangents[stmt.var], self.change(stmt.value, stmt.var)))
            case ir.Declare() if stmt.name in tangents:
                self.emit(ir.Declare(tangents[stmt.name]))
            case ir.Alloc() if stmt.buffer in tangents:
                if members(stmt.buffer.type):  # its integer fields are never written
                    self.zeros(tangents[stmt.buffer], stmt.shape)
                else:
                    self.emit(replace(stmt, buffer=tangents[stmt.buffer]))
            case Bind() if stmt.buffer in tangents:
                self.emit(rebound(stmt, tangents))
            case ir.Assign() | Add() | ir.Fold() if stmt.var in tangents:
                if has_floats(stmt.value.type):
                    value = self.tangent(stmt.value)
                    self.emit(replace(stmt, var=tangents[stmt.var], value=value))
            case ir.Store() | ir.Scatter() if stmt.buffer in tangents:
                if has_floats(stmt.value.type):
                    value = self.tangent(stmt.value)
                    self.emit(replace(stmt, buffer=tangents[stmt.buffer], value=value))

    def change(self, value: ir.Expr, result: ir.Var) -> ir.Expr:
        if isinstance(value, ir.Var | ir.Load | ir.Member | ir.Make):
            return self.tangent(value)
        terms = []
        for slope in slopes(value, result):
            if slope.operand not in self.tangents:
                continue
            change = build.cast(self.tangents[slope.operand], result.type)
            term = slope.scale(change)
            if not slope.is_tame:
                term = strong_zero(self.let(term), build.op("ne", change, 0))
            terms.append(build.select(slope.when, term, zero(term.type)) if slope.when else term)
        return build.balanced("add", terms, zero(result.type))


def strong_zero(product: ir.Expr, moves: ir.Expr) -> ir.Expr:
    """Makes zero times an infinite slope zero. `moves` says that the first factor is not zero.

    It replaces only a NaN, so that the result can be differentiated again where the factor is zero.
    """
    keeps = build.op("or", moves, build.op("not", build.op("isnan", product)))
    return build.select(keeps, product, zero(product.type))


def rebound(bind: Bind, arrays: Mapping[Any, Any]) -> Bind:
    """The same binding, of other arrays."""
    views = (replace(v, buffer=arrays[v.buffer], source=arrays[v.source]) for v in bind.views)
    return replace(bind, buffer=arrays[bind.buffer], views=tuple(views))
