"""Turns a scatter into a plain load and store where no two iterations can collide.

`y[k[i]] += x[i]` needs an atomic, because two iterations may have the same `k[i]`. In `y[2 * i] +=
x[i]` each iteration has its own element, so it needs none.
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
    """Turns each scatter whose element no other iteration updates into a load and a store.

    `nonzero` says whether a slope that is not a constant, such as `s` in `y[s * i]`, is known not
    to be zero. Only lowering can ask that of a launch.
    """
    if not walk.holds(body, ir.Scatter):
        return body
    numbering = Numbering(body)
    shared = frozenset().union(*overlapping)

    def colliding(nest: ir.Nest, known: frozenset[ir.Buffer]) -> frozenset[ir.Buffer]:
        """`known`, and the buffers in which two iterations of this nest may update one element."""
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
