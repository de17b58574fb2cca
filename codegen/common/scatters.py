"""How updates of shared arrays are carried out.

A scatter is a plain load and store where iterations cannot collide.
An update with no instruction of its own is a compare-and-swap loop.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ...dsl import ir
from ...dsl.analysis.subscripts import Numbering
from ...dsl.ir import build, walk
from ...dsl.ir.effects import Access, accesses
from ...dsl.ir.poly import Poly
from .footprint import Pairs
from .simplify import map_blocks


def make_plain(
    body: ir.Block, overlapping: Pairs, nonzero: Callable[[Poly], bool] = lambda slope: False
) -> ir.Block:
    """Turns each scatter that no other iteration can meet into a load and a store."""
    if not walk.holds(body, ir.Scatter):
        return body
    numbering = Numbering(body)
    shared = frozenset().union(*overlapping)

    def colliding(nest: ir.Nest, known: frozenset[ir.Buffer]) -> frozenset[ir.Buffer]:
        """Adds the buffers in which this nest's iterations may meet."""
        inside = set(walk.bound(nest))
        updates: dict[ir.Buffer, list[Access]] = {}
        for access in accesses(nest):
            if isinstance(access, ir.Scatter | ir.Atomic) and access.buffer not in known:
                updates.setdefault(access.buffer, []).append(access)
        return known.union(
            buffer
            for buffer, touches in updates.items()
            if buffer in shared
            or not any(isinstance(touch, ir.Scatter) for touch in touches)
            or not (buffer in inside or numbering.owned(nest.axes, touches, inside, nonzero))
        )

    def visit(block: ir.Block, collide: frozenset[ir.Buffer]) -> ir.Block:
        out: list[ir.Stmt] = []
        for stmt in block:
            if isinstance(stmt, ir.Scatter) and stmt.buffer not in collide:
                out.append(build.plain_update(stmt))
                continue
            inner = collide
            if isinstance(stmt, ir.Nest) and not stmt.serial:
                inner = colliding(stmt, collide)
            out.append(map_blocks(stmt, partial(visit, collide=inner)))
        return tuple(out)

    return visit(body, frozenset())
