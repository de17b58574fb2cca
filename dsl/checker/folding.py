"""Computing a constant by running its IR in the reference interpreter."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import ir
from ..ir import scoping
from ..passes import widths
from ..types import Fixed, Struct, Type, members
from . import reproducible
from .context import Context
from .values import Value

_MOST_STEPS = 100_000  # a few seconds' worth


def folded(cx: Context, value: Value) -> ir.Const:
    """The constant that an expression computes, such as a call of a def that has a loop."""
    if isinstance(value, ir.Const):
        return value
    if cx.inputs.uniforms or not isinstance(value, ir.Expr):
        raise cx.error("this must be known at compile time")
    from ..interpreter import interpret  # here, since most programs never need to load it

    kernel = ir.Kernel("constant", (), scoping.tidy(tuple(cx.block.stmts), (value,)), (value,))
    kernel = reproducible.expanded(
        cx, widths.resolve(kernel, cx.revisions.widths, wide_results=True)
    )
    try:
        (result,) = interpret(kernel, [], {}, (), budget=_MOST_STEPS)
    except TimeoutError:
        message = f"computing this constant is past the limit of {_MOST_STEPS:,} steps"
        raise cx.error(message, "compute it in Python, and pass it in `constants=`") from None
    except (IndexError, AssertionError, ValueError, MemoryError) as error:
        raise cx.error(f"computing this constant failed: {str(error).splitlines()[0]}") from None
    return ir.Const(value.type, _members(value.type, result))


def _members(type: Type, value: Any) -> Any:
    if isinstance(type, Fixed | Struct):
        return tuple(_members(part, value[key]) for key, part in members(type))
    number = np.asarray(value).item()
    return (number.real, number.imag) if type.kind == "complex" else number
