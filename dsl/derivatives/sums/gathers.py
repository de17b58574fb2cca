"""Reverses a stencil as another stencil.

for i in parallel(n):                   for p in parallel(n + 2):
    d_u[i] += a(i)                          total = 0
    d_u[i + 2] += b(i)                      if p < n: total += a(p)
                                            if p >= 2: total += b(p - 2)
                                            d_u[p] += total
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from ... import ir
from ...ir import build, walk
from ...types import Type
from ..nodes import OwnAdd
from ..writer import Index, Writer, zero
from .sites import Line, Site, Sites, within

_WIDEST = 64  # the most that the subscripts of one axis may differ
_MOST_NODES = 20_000  # in all the copies of the code


def gather(writer: Writer, found: Sites, sites: list[Site], shape: Index) -> bool:
    """Writes the nest that does these additions, which are all to one array, if it can."""
    rows = [[line for line in site.lines if line] for site in sites]
    forms = {tuple((line.var, line.sign) for line in row) for row in rows}
    if len(forms) > 1 or any(len(row) < len(shape) for row in rows):
        return False
    if any(isinstance(stmt, ir.Nest) for site in sites for stmt in site.around):
        return False  # an inner nest cannot add to the variable
    moving = [k for k, line in enumerate(rows[0]) if line.var]
    if sorted(map(id, sites[0].keys)) != sorted(map(id, found.axes)):
        return False
    shifts: defaultdict[tuple[int, ...], list[Site]] = defaultdict(list)
    for site, row in zip(sites, rows, strict=True):
        gaps = [(row[k].offset - rows[0][k].offset).constant for k in moving]
        if any(gap is None or abs(gap) > _WIDEST for gap in gaps):
            return False
        shifts[tuple(gap or 0 for gap in gaps)].append(site)

    def target(site: Site) -> tuple[tuple[Line | None, ...], ir.Path]:
        return tuple(
            None if k in moving else line for k, line in enumerate(site.lines)
        ), site.pull.path

    def variable(type: Type) -> ir.Var:
        return ir.Var(type, "total")

    totals = {target(site): variable(site.pull.value.type) for site in sites}

    def add(site: Site) -> ir.Stmt:
        total = totals[target(site)]
        return ir.Assign(total, build.op("add", total, site.pull.value), span=site.pull.span)

    pieces = {}
    for shift, some in shifts.items():
        if (code := found.cut(found.nest.body, some, add, list(totals.values()))) is None:
            return False
        pieces[shift] = code
    if len(pieces) > 1 and walk.size(tuple(pieces.values())) > _MOST_NODES:
        return False

    starts, counts = [], []
    for k, gaps_here in zip(moving, zip(*shifts, strict=True), strict=True):
        line = rows[0][k]
        assert line.var
        count = found.range(line.var)[1]
        low = line.offset + min(gaps_here) - (0 if line.sign > 0 else count - 1)
        high = low + count + (max(gaps_here) - min(gaps_here))
        starts.append(writer.short(build.op("max", low.expr(), 0), "start"))
        stop = build.op("min", high.expr(), shape[k])
        counts.append(writer.short(build.op("max", build.op("sub", stop, starts[-1]), 0), "size"))
    with writer.each(counts) as axes:
        at = [writer.short(build.op("add", *pair), "at") for pair in zip(starts, axes, strict=True)]
        for total in totals.values():
            writer.emit(ir.Declare(total), ir.Assign(total, zero(total.type)))
        for shift, code in pieces.items():
            index = {}
            for k, place, gap in zip(moving, at, shift, strict=True):
                line = rows[0][k]
                ends = place, (line.offset + gap).expr()
                index[line.var] = writer.let(build.op("sub", *ends[:: line.sign]), "reader")
            extents = [axis.count for axis in found.nest.axes]
            with writer.when(within([index[axis] for axis in found.axes], extents)):
                writer.emit(*walk.fresh(code, index))
        for (lines, path), total in totals.items():
            rest = iter(at)
            subscripts = tuple(line.offset.expr() if line else next(rest) for line in lines)
            still = [k for k, line in enumerate(lines) if line]
            with writer.when(within([subscripts[k] for k in still], [shape[k] for k in still])):
                writer.emit(OwnAdd(sites[0].pull.buffer, subscripts, total, "add", path))
    writer.out[-1] = replace(writer.out[-1], explicit=True)  # type: ignore[call-arg]
    return True
