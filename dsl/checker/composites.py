"""Marks the library's code for a scan or for `@` as one operation, an `ir.Composite`."""

from __future__ import annotations

from collections.abc import Sequence

from .. import ir
from ..ir import effects, walk
from ..types import Type
from . import arrays, calls, promotion
from .blocks import Block
from .context import Context
from .values import Value


def emit(
    cx: Context,
    op: str,
    operands: Sequence[Value],
    body: Block,
    results: tuple[ir.Buffer | ir.Var, ...],
    type: Type,
    reducer: ir.Reducer | None = None,
    axis: int = 0,
) -> None:
    """Emits the gathered `body`. An operand that is not a whole buffer is copied as `type`."""

    def buffer(operand: Value) -> ir.Buffer:
        array = arrays.as_array(cx, operand)
        if not (array.whole and array.is_view):
            array = arrays.materialise(cx, array, "operand", type)
        assert isinstance(array.root, ir.Buffer)
        return array.root

    with cx.gather() as setup:
        buffers = tuple(map(buffer, operands))
    parts = op, tuple(setup.stmts), buffers, tuple(body.stmts), results, reducer, axis
    cx.emit(ir.Composite(*parts))
    body.joined = cx.block


def matmul(cx: Context, args: Sequence[Value]) -> Value:
    """`a @ b`. A product of two fixed arrays is plain arithmetic on values, so it is not marked."""
    with cx.gather() as body:
        product = calls.call(cx, cx.checker.library_def("matmul"), args)
    with cx.gather():
        fixed = all(arrays.as_array(cx, arg).fixed for arg in args)
    if fixed:
        cx.splice(body)
        return product
    sums = next(stmt for stmt in reversed(body.stmts) if isinstance(stmt, ir.Nest))
    # A product of two vectors is the nest's own reduction. Any other is the array that it fills.
    filled = effects.written(sums).difference(walk.bound(sums))
    results = (*([reduction.var for reduction in sums.reductions] or filled),)
    emit(cx, "matmul", args, body, results, promotion.common(cx, [product]))
    return product
