"""Turns subscripts into offsets in flat arrays.

`x[i, j]` becomes `x[i * x_stride0 + j]` if the launch has a last stride of one element. Every other
stride is an argument of the entry point.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...dsl import ir
from ...dsl.ir import build, walk
from ...dsl.ir.effects import Access, accesses
from ...dsl.types import I32, I64, Type
from .. import low
from ..low import Memory
from .context import Context


@dataclass(frozen=True)
class Layout:
    """Element `index` is at `start + sum(index[k] * strides[k])` of `memory`."""

    memory: Memory
    strides: tuple[low.Index, ...]
    type: Type
    start: low.Index = 0

    def offset(self, index: Sequence[ir.Expr]) -> ir.Expr:
        terms = [
            low.mul(low.to(at, self.type), low.to(stride, self.type))
            for at, stride in zip(index, self.strides, strict=True)
        ]
        return low.add(low.to(self.start, self.type), *terms)


def _unit(buffer: ir.Buffer) -> int:
    return max(1, buffer.type.dtype.itemsize)


def reach(buffer: ir.Buffer) -> ir.Expr:
    """The bytes from a buffer's lowest element to its highest."""
    extents = [
        low.mul(low.sub(ir.Dim(I64, buffer, k), 1), build.op("abs", ir.Stride(I64, buffer, k)))
        for k in range(buffer.rank)
    ]
    return build.balanced("add", extents, build.index(0))


def span(buffer: ir.Buffer, *, dense: bool = False) -> ir.Expr:
    """The number of elements from a buffer's first to its last, gaps included.

    If a stride is negative, or with `dense` if there are gaps, the result is instead a huge odd
    number. So it fails any test of being small or a multiple of a pack.
    """
    length = low.add(low.div(reach(buffer), _unit(buffer)), 1)
    tests = [build.op("ge", ir.Stride(I64, buffer, k), 0) for k in range(buffer.rank)]
    if dense:
        count = low.mul(1, *(ir.Dim(I64, buffer, k) for k in range(buffer.rank)))
        tests.append(low.compare("eq", count, length))
    return build.select(build.balanced("and", tests, build.TRUE), length, build.index(2**56 + 1))


def is_bytewise(context: Context, buffer: ir.Buffer) -> bool:
    """Whether some stride is no multiple of the element's size, as in a view of a field."""
    if buffer.type.dtype.alignment == _unit(buffer):
        return False
    rests = (build.op("mod", ir.Stride(I64, buffer, k), _unit(buffer)) for k in range(buffer.rank))
    return not context.facts.ask_all([build.op("eq", rest, 0) for rest in rests])


def is_small(context: Context, buffer: ir.Buffer, bytewise: bool) -> ir.Expr:
    """The condition that every offset in the buffer is below the target's index limit."""
    unit = 1 if bytewise else _unit(buffer)
    return low.compare("lt", reach(buffer), build.index(context.target.index_limit * unit))


def host_layout(
    context: Context, buffer: ir.Buffer, family: object, bytewise: bool, body: ir.Block
) -> Layout:
    """A host buffer's layout. A stride of one element or of a short row is a constant."""
    facts, type = context.facts, I32 if context.narrow else I64
    unit = 1 if bytewise else _unit(buffer)
    strides: list[low.Index] = []
    for axis in reversed(range(buffer.rank)):
        stride = ir.Stride(I64, buffer, axis)
        # A second axis has such a stride only if the first is one element long.
        if not bytewise and (facts.hope if 1 in strides else facts.ask)(
            build.op("eq", stride, unit)
        ):
            strides.append(1)
        elif not bytewise and _is_short_row(context, buffer, axis, body):
            strides.append(facts.pin(stride).value // unit)
        else:
            elements = build.cast(build.op("floordiv", stride, unit), type)
            strides.append(facts.param(f"{buffer.name}_stride{axis}", elements))
    memory = Memory(buffer.name, buffer.type, 1, "global", buffer, family, bytewise)
    return Layout(memory, tuple(reversed(strides)), type)


def _is_short_row(context: Context, buffer: ir.Buffer, axis: int, body: ir.Block) -> bool:
    """Whether a stride is small and `body` picks constant elements of the row that it steps over.

    As a constant, such a stride lets those elements move in wide accesses.
    """
    facts, stride = context.facts, ir.Stride(I64, buffer, axis)
    rows = [a.index for a in accesses(body) if a.buffer is buffer and a.index[axis + 1 :]]
    picked = {row for row in rows if all(isinstance(at, ir.Const) for at in row[axis + 1 :])}
    if len({row[axis:] for row in picked}) < 2 or not context.tuned or not facts.may_pin(stride):
        return False
    most = context.choices.small_size * _unit(buffer)
    return facts.ask_all([build.op("gt", stride, 0), build.op("le", stride, most)])


def join_unravelled(context: Context, body: ir.Block) -> ir.Block:
    """Removes the divisions of a reshape, where the array's axes are contiguous anyway.

    Element `k` of a flattened `x` is `x[k // m, k % m]`. If the rows of `x` follow one another in
    memory, that becomes `x[0, k]`, in which the second subscript runs past the end of its axis.
    """
    if not any(op.name == "unravel" for op in walk.find(body, ir.Op)):
        return body
    lets = {let.var: let.value for let in walk.find(body, ir.Let)}
    mutable = {stmt.var for stmt in walk.find(body, ir.Assign)}

    def digit(expr: ir.Expr) -> tuple[ir.Expr, ...] | None:
        expr = lets.get(expr, expr) if isinstance(expr, ir.Var) else expr
        if isinstance(expr, ir.Op) and expr.name == "unravel":
            steady = mutable.isdisjoint(walk.find(expr, ir.Var)) and not walk.holds(expr, ir.Load)
            return expr.args if steady else None
        return None

    def joined(node: Access) -> tuple[ir.Expr, ...]:
        index = list(node.index)
        for k in range(1, len(index)) if node.buffer in context.site.buffers else ():
            outer, inner = digit(index[k - 1]), digit(index[k])
            if outer is None or inner is None or outer[0] != inner[0]:
                continue
            strides = [ir.Stride(I64, node.buffer, axis) for axis in (k - 1, k)]
            tests = [
                build.op("eq", outer[1], build.op("mul", inner[1], inner[2])),
                build.op("eq", strides[0], build.op("mul", strides[1], inner[2])),
            ]
            if context.facts.is_host(outer[2]) and context.facts.ask_all(tests):
                extent = build.op("mul", outer[2], inner[2])
                index[k - 1 : k + 1] = build.index(0), ir.Op(I64, "unravel", (*inner[:2], extent))
        return tuple(index)

    # A later pass judges axis by axis whether two updates can collide. So the subscripts of an
    # array are joined only if all its updates would be joined in the same way.
    ways: dict[ir.Buffer, set[tuple[bool, ...]]] = {}
    for update in accesses(body):
        if isinstance(update, ir.Scatter | ir.Atomic):
            kept = tuple(map(operator.is_, update.index, joined(update)))
            ways.setdefault(update.buffer, set()).add(kept)

    def change(node: Any) -> Any:
        if not isinstance(node, Access) or len(ways.get(node.buffer, ())) > 1:
            return node
        return replace(node, index=joined(node))

    return walk.rewrite(body, change)


def flatten(body: ir.Block, layouts: dict[ir.Buffer, Layout]) -> ir.Block:
    """Rewrites each access with an offset, and each view as a pointer and its strides."""

    def change(node: Any) -> Any:
        if isinstance(node, Access) and node.buffer in layouts:
            layout = layouts[node.buffer]
            return replace(node, buffer=layout.memory, index=(layout.offset(node.index),))
        if isinstance(node, ir.Declare) and isinstance(node.name, ir.Buffer):
            layout = layouts[node.name]
            strides = [stride for stride in layout.strides if isinstance(stride, ir.Var)]
            return (ir.Declare(layout.memory), *map(ir.Declare, strides))
        if isinstance(node, ir.View):
            return _point(node, layouts[node.buffer], layouts[node.source])
        return node

    return walk.rewrite(body, change)


def _point(view: ir.View, layout: Layout, source: Layout) -> ir.Block:
    scale = _unit(view.buffer) if layout.memory.bytewise and not source.memory.bytewise else 1
    moves = replace(source, start=0)
    values = [source.offset(view.origin), *(low.mul(moves.offset(s), scale) for s in view.steps)]
    # The source may be the view itself, so everything is read before anything is set.
    at, *strides = lets = [ir.Var(value.type, "step") for value in values]
    return (
        *map(ir.Let, lets, values),
        low.Point(layout.memory, source.memory, at, span=view.span),
        *(
            ir.Assign(var, low.to(stride, var.type))
            for var, stride in zip(layout.strides, strides, strict=True)
            if isinstance(var, ir.Var)
        ),
    )
