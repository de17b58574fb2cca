"""Refuses what a device cannot run, by the line that asks for it."""

from __future__ import annotations

from collections.abc import Iterator

from ..dsl import ir, walk
from ..dsl.errors import DeviceError, excerpt
from ..dsl.span import Span
from ..dsl.types import F64, Scalar, contained
from .placement import own_parts
from .target import Target


def require(kernel: ir.Kernel, target: Target) -> None:
    require_of(kernel.body, target, kernel.span)


def require_of(body: ir.Block, target: Target, fallback: Span | None = None) -> None:
    for span, problem in _problems(body, target):
        where = span or fallback
        lines = [f"{where}: {problem}", *excerpt(where)] if where else [problem]
        raise DeviceError("\n".join(lines))


def _problems(body: ir.Block, target: Target) -> Iterator[tuple[Span | None, str]]:
    if target.f64 and target.atomics64:
        return
    functions = walk.functions(body)
    for stmt in walk.find([body, *(function.body for function in functions)], ir.Stmt):
        types = {expr.type for expr in walk.find(own_parts(stmt), ir.Expr)}
        if not target.f64 and any(F64 in contained(type) for type in types):
            yield stmt.span, "this line needs f64, which the device does not have"
        if not target.atomics64 and isinstance(stmt, ir.Atomic | ir.Scatter):
            if isinstance(stmt.value.type, Scalar) and stmt.value.type.bits == 64:
                yield stmt.span, "this line needs 64-bit atomics, which the device does not have"
