"""Where every turn of an iteration's loop adds to one element, adds up the terms first."""

from __future__ import annotations

from dataclasses import replace

from ... import ir
from ...ir import build, scoping, walk
from ...types import F16
from ..nodes import Pull
from ..writer import Index
from .sites import Site, Sites, replaced, within


def out_of_loops(found: Sites, shapes: dict[ir.Buffer, Index]) -> ir.Nest:
    totals: dict[int, dict[Pull, ir.Var]] = {}  # by the `id` of a loop, and by element
    moved: dict[Site, ir.Var] = {}
    for site in found.all:
        pull, outermost = site.pull, None
        for stmt in reversed(site.around):
            inside = set(walk.bound(stmt))
            if isinstance(stmt, ir.Nest) or not inside.isdisjoint(walk.names(pull.index)):
                break
            outermost = stmt if isinstance(stmt, ir.For | ir.Loop) else outermost
        if outermost and pull.value.type is not F16:
            element = replace(pull, value=build.const(pull.value.type, 0), guard=None)
            own = totals.setdefault(id(outermost), {})
            moved[site] = own.setdefault(element, ir.Var(pull.value.type, "total"))

    def add(site: Site) -> ir.Stmt:
        total = moved[site]
        return ir.Assign(total, build.op("add", total, site.pull.value), span=site.pull.span)

    def visit(stmt: ir.Stmt) -> ir.Block:
        if not (blocks := scoping.blocks_of(stmt)):
            return replaced((stmt,), list(moved), add) if isinstance(stmt, Pull) else (stmt,)
        inner = {
            key: tuple(new for old in block for new in visit(old)) for key, block in blocks.items()
        }
        before: list[ir.Stmt] = []
        after: list[ir.Stmt] = []
        for element, total in totals.get(id(stmt), {}).items():
            before += ir.Declare(total), ir.Assign(total, build.identity("add", total.type))
            # The subscripts may be out of bounds if no turn got as far as the addition.
            inside = within(element.index, shapes[element.buffer])
            after.append(ir.If(inside, (replace(element, value=total),), span=element.span))
        return (*before, scoping.with_blocks(stmt, inner), *after)

    nest = visit(found.nest)[0] if moved else found.nest
    assert isinstance(nest, ir.Nest)
    return nest
