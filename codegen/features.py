"""Refuses what a device cannot run, by the line that asks for it."""

from __future__ import annotations

from collections.abc import Iterator

from ..dsl import build, ir, walk
from ..dsl.errors import DeviceError, excerpt
from ..dsl.span import Span
from ..dsl.types import F64, Scalar, contained
from .placement import own_parts
from .target import Target

_STACK_BYTES = 2**23  # of a thread, by Linux's default


def require(kernel: ir.Kernel, target: Target) -> None:
    require_of(kernel.body, target, kernel.span)


def require_of(body: ir.Block, target: Target, fallback: Span | None = None) -> None:
    for span, problem in _problems(body, target):
        raise _error(span or fallback, problem)


def require_stack(entry: ir.Block, target: Target, span: Span | None) -> None:
    """CPU drivers other than Intel's keep private arrays on the stack, and crash if it is full."""
    if target.schedule != "cpu" or target.vectorises_items:
        return
    lengths = {alloc.buffer: build.value_of(alloc.shape[0]) for alloc in walk.find(entry, ir.Alloc)}
    size = sum(memory.type.dtype.itemsize * length for memory, length in lengths.items())
    if size > _STACK_BYTES:
        problem = f"this loop needs {size:,} bytes in each thread, which the device does not have"
        raise _error(span, problem, "   help: in place of a large fixed array, add into zeros(n)")


def _error(span: Span | None, problem: str, *help: str) -> DeviceError:
    lines = [f"{span}: {problem}", *excerpt(span)] if span else [problem]
    return DeviceError("\n".join([*lines, *help]))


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
