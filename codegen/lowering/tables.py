"""Moves the tables that do not fit a device's constant memory into a buffer.

A table is a large constant. OpenCL C 1.2 keeps the tables of the source in constant memory, which
may be as small as 64 KB. The host uploads those that do not fit, and passes their buffer as one
more argument.
"""

from __future__ import annotations

from typing import Any

from ...dsl import ir
from ...dsl.ir import build, walk
from .. import low
from ..common.footprint import with_callees
from ..common.simplify import map_functions
from ..plan import Spilled

_ALIGNMENT = 16
_SPARE = 16  # one part in this many is left for the constants that the C compiler makes


def move_out(body: ir.Block, limit: int | None) -> tuple[ir.Block, Spilled]:
    """Keeps the smallest tables, up to `limit` bytes. Returns the new code, and the rest."""
    offsets: dict[ir.Const, int] = {}
    kept = end = 0
    for table in sorted(_tables(body), key=_size) if limit else ():
        if limit and kept + _size(table) <= limit - limit // _SPARE:
            kept += _size(table)
        else:
            offsets[table] = end
            end += -(-_size(table) // _ALIGNMENT) * _ALIGNMENT

    def change(node: Any) -> Any:
        if isinstance(node, ir.Const) and _size(node) > low.LARGEST_LITERAL and node in offsets:
            return low.Table(node.type, offsets[node])
        return node

    if offsets:
        body = walk.rewrite(map_functions(body, lambda block: walk.rewrite(block, change)), change)
    return body, Spilled(tuple(offsets.items()), end)


def _size(const: ir.Const) -> int:
    return const.type.dtype.itemsize


def _tables(body: ir.Block) -> dict[ir.Const, None]:
    """The large constants that take memory. All zeros take none, unless they are subscripted."""
    code = with_callees(body)
    large = [const for const in walk.find(code, ir.Const) if _size(const) > low.LARGEST_LITERAL]
    if not large:
        return {}
    subscripted = {id(member.value) for member in walk.find(code, ir.Member)}
    return dict.fromkeys(c for c in large if id(c) in subscripted or c != build.filled(c.type, 0))
