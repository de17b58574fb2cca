"""Keeps in registers a row that several of a group's loops read, as those of a softmax do.

    for r in parallel(n):
        total = 0.0
        for j in parallel(m):
            total += x[r, j]
        for j in parallel(m):
            y[r, j] = x[r, j] / total

This would read the row `x[r]` twice. But if both loops give each `j` to the same thread, that
thread can keep its elements. So `hold` adds a first loop that copies them into a private array, and
makes the other loops read that array.

The loops are dealt out as one round of a reduction is, which gives a thread 32 elements. With `m =
4096`, 128 threads hold the row. A row is held only if it fills more than a quarter of that room,
and if nothing in the group writes the array.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from ....dsl import ir
from ....dsl.ir import build, order, walk
from ....dsl.ir.poly import Poly
from ....dsl.types import I32
from ... import low
from ...common.footprint import Effects, inner_nests
from ...common.simplify import prune
from ...lowering.context import Context
from . import packs
from .teams import WARP, Team

_PACK = order.LANES // WARP


@dataclass(frozen=True)
class Held:
    """A group's body, in which `nests` read their elements at index `turn` of a private array.

    Each of those nests must be dealt out as `team` deals a single round.
    """

    body: ir.Block
    nests: tuple[ir.Nest, ...] = ()
    team: Team | None = None
    turn: ir.Var | None = None


def hold(context: Context, body: ir.Block, threads: int) -> Held:
    """Rewrites a group's body to hold rows in registers. If none suits, the body is unchanged."""
    written = {getattr(memory, "family", None) for memory in Effects.of(body).writes}
    loops = [stmt for stmt in body if isinstance(stmt, ir.Nest) and len(stmt.axes) == 1]
    loops = [nest for nest in loops if packs.is_light(context, nest.body)]
    if not loops or threads % WARP or not context.tuned:
        return Held(body)
    first, count = loops[0], loops[0].axes[0].count
    loops = [nest for nest in loops if nest.axes[0].count == count]
    inside = set(walk.bound(inner_nests(body))) | context.mutable

    def start(nest: ir.Nest, load: ir.Load) -> tuple[ir.Buffer, Poly] | None:
        """Where the load's row begins, if it reads one element for each iteration."""
        rest = context.poly(load.index[0]) - Poly.atom(nest.axes[0].var)
        steady = all(isinstance(atom, ir.Var) and atom not in inside for atom in rest.atoms)
        plain = not load.path and load.guard is None
        return (load.buffer, rest) if steady and plain else None

    later = {start(nest, load) for nest in loops[1:] for load in walk.find(nest, ir.Load)} - {None}
    rows: dict[object, ir.Load] = {}
    for load in packs.streams(context, first.body):
        if isinstance(load, ir.Load) and getattr(load.buffer, "family", None) not in written:
            size = sum(other.type.dtype.itemsize for other in (load, *rows.values()))
            if start(first, load) in later and size <= context.choices.held_bytes:
                rows[start(first, load)] = load
    team = Team(threads // WARP, WARP, _PACK, 1, order.STEPS)
    reach = team.round * team.squads
    fitting = [low.compare("le", count, reach), low.compare("gt", count, reach // 4)]
    if not rows or not context.facts.ask_all(fitting):
        return Held(body)

    turn = ir.Var(I32, "turn")
    arrays = {
        key: low.array(f"{load.buffer.name}_row", load.type, _PACK * order.STEPS)
        for key, load in rows.items()
    }
    lets = (stmt for stmt in first.body if isinstance(stmt, ir.Let) and not build.can_fail(stmt))
    fills = (low.store(arrays[key][0], turn, load) for key, load in rows.items())
    nests = [ir.Nest(first.axes, prune((*lets, *fills)), span=first.span)]
    out: list[ir.Stmt] = []
    for stmt in body:
        if stmt is first:
            out += (*(declare for _, declare in arrays.values()), nests[0])
        if isinstance(stmt, ir.Nest) and any(stmt is nest for nest in loops):

            def change(node: Any, nest: ir.Nest = stmt) -> Any:
                found = arrays.get(start(nest, node)) if isinstance(node, ir.Load) else None
                return low.load(found[0], turn) if found else node

            stmt = replace(stmt, body=walk.rewrite(stmt.body, change))
            nests.append(stmt)
        out.append(stmt)
    context.notes += (
        f"a row of `{load.buffer.name}` is kept in registers" for load in rows.values()
    )
    return Held(tuple(out), tuple(nests), team, turn)
