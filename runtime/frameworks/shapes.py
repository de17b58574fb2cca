"""Works out the shapes of a kernel's results without running it, for libraries that trace code."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...dsl import ir
from ...dsl.errors import located
from ...dsl.ir import walk
from ...dsl.types import Fixed, is_integer

_OPERATORS = ("add", "sub", "mul", "neg", "floordiv", "mod", "eq", "ne", "lt", "le", "gt", "ge")


def result_shapes(
    kernel: ir.Kernel, inputs: Sequence[Any], extremes: Mapping[str, Callable[..., Any]]
) -> list[tuple[Any, ...]]:
    """`inputs` has the shape of each array parameter, and the value of each other one or None.

    The sizes may be a library's symbols. `extremes` has its "min" and "max" for those.
    """
    known = dict(zip(kernel.params, inputs, strict=True))
    lets = {stmt.var: stmt.value for stmt in kernel.body if isinstance(stmt, ir.Let)}
    allocs = {alloc.buffer: alloc for alloc in walk.find(kernel.body, ir.Alloc)}

    def size(expr: ir.Expr, alloc: ir.Alloc) -> Any:
        match expr:
            case ir.Const():
                return expr.value
            case ir.Dim():
                return known[expr.buffer][expr.axis]
            case ir.Var() if expr in lets:
                return size(lets[expr], alloc)
            case ir.Var() if known.get(expr) is not None:
                return known[expr]
            case ir.Select():
                return size(expr.then if size(expr.condition, alloc) else expr.otherwise, alloc)
            case ir.Op(name="cast", args=(inner,)) if is_integer(inner.type):
                if expr.type.dtype.itemsize >= inner.type.dtype.itemsize:
                    return size(inner, alloc)
            case ir.Op(name=name) if name in _OPERATORS or name in extremes:
                apply = extremes.get(name) or getattr(operator, name)
                return apply(*(size(arg, alloc) for arg in expr.args))
        message = (
            f"{kernel.name}() cannot be traced, because the size of this output is not "
            "arithmetic on the arguments' shapes and integers"
        )
        raise ValueError(located(alloc.span, message))

    return [
        tuple(size(extent, allocs[result]) for extent in allocs[result].shape)
        if isinstance(result, ir.Buffer)
        else result.type.shape
        if isinstance(result.type, Fixed)
        else ()
        for result in kernel.results
    ]
