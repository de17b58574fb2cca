"""Gives a product of two matrices a plain model, whose reverse is two more such products.

The library's code for `@` holds three orders of summation, and one of them would be reversed with
atomics. So that code keeps giving the value, and a plain triple loop gives the derivative. The race
check comes in between and knows no `Ruled`, so until then calls stand for those nodes.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from .. import ir
from ..ir import build, scoping, walk
from ..types import F32, F64
from .nodes import Ruled
from .writer import ZERO, Writer, load, shapes_of, zero


@dataclass(frozen=True, eq=False)
class _Marker(ir.Function):
    """Gives its first argument. A call stands for a `Ruled` of its arguments."""


def _marked(*args: ir.Expr) -> ir.Expr:
    params = tuple(ir.Var(arg.type, "value") for arg in args)
    function = _Marker("ruled", params, params[0].type, (ir.Return(params[0]),))
    return ir.Call(function.type, function, args)


def _stop(node: Any) -> Any:
    is_float = isinstance(node, ir.Store | ir.Fold) and node.value.type in (F32, F64)
    return replace(node, value=_marked(node.value)) if is_float else node


def with_models(kernel: ir.Kernel) -> ir.Kernel:
    shapes = shapes_of(list(walk.find(kernel.body, ir.Alloc)), kernel.params)

    def change(stmt: Any) -> Any:
        if not isinstance(stmt, ir.Composite) or stmt.op != "matmul":
            is_plain = isinstance(stmt, ir.Nest) or not scoping.blocks_of(stmt)
            return stmt if is_plain else walk.map_children(stmt, change)
        arrays = [name for name in (*stmt.operands, *stmt.results) if isinstance(name, ir.Buffer)]
        if [array.rank for array in arrays] != [2, 2, 2] or not shapes.keys() >= set(arrays):
            return stmt
        if {array.type for array in arrays} not in ({F32}, {F64}):
            return stmt
        (a, b, out), writer = arrays, Writer(stmt.span)
        with writer.each(shapes[out]) as (i, j):
            total = writer.variable(zero(out.type), "total")
            with writer.loop(ZERO, shapes[a][1], "k") as k:
                term = build.op("fma", load(a, (i, k)), load(b, (k, j)), total)
                writer.emit(ir.Assign(total, term))
            writer.emit(ir.Store(out, (i, j), _marked(load(out, (i, j)), total)))
        return (*stmt.setup, *walk.rewrite(stmt.body, _stop), *writer.out)

    return replace(kernel, body=walk.map_children(kernel.body, change))


def without_markers(body: ir.Block) -> ir.Block:
    def change(node: Any) -> Any:
        is_marker = isinstance(node, ir.Call) and isinstance(node.function, _Marker)
        return Ruled(node.type, *node.args) if is_marker else node

    return walk.rewrite(body, change)
