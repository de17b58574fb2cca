"""Keeping operands in left-to-right order when a later one writes what an earlier one reads.

Evaluating `x[0]` emits nothing: it gives an expression that reads `x` wherever it is finally used.
In `x[0] + bump(x)`, that would be after the statements of `bump`. So before an operand that
`has_effects`, the checker has to `hold` the earlier operands, which binds them to variables.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from .. import syntax
from . import variables
from .context import Context
from .refusals import Refusal
from .values import Array, Builtin, Def, Local, Range, Value


def has_effects(cx: Context, node: syntax.Expr) -> bool:
    """Whether evaluating the node may write to a variable or an array."""
    if isinstance(node, syntax.Name | syntax.Literal):
        return False
    for name in node.called:
        with suppress(KeyError, Refusal):
            callee = cx.frame.lookup(name) or cx.checker.lookup(cx.frame.module, name)
            if _writes(cx, callee, set() if name in node.choosers else None):
                return True
    return False


def _writes(cx: Context, callee: object, seen: set[Def] | None) -> bool:
    """Whether a function writes to an argument.

    If `seen` is not None, the function's result is called too, so any function that it names
    counts.
    """
    if isinstance(callee, Local):
        return _writes(cx, callee.parts if isinstance(callee.value, tuple) else callee.value, seen)
    if isinstance(callee, tuple):
        return any(_writes(cx, item, seen) for item in callee)
    if not isinstance(callee, Def):
        return isinstance(callee, Builtin) and callee.writes
    if any(param.mutable for param in callee.node.params):
        return True
    if seen is None or callee in seen or callee.module.prelude:
        return False
    seen.add(callee)
    for node in syntax.walk(callee.node):
        with suppress(KeyError, Refusal):
            if isinstance(node, syntax.Name) and _writes(
                cx, cx.checker.lookup(callee.module, node.id), seen
            ):
                return True
    return False


def hold(cx: Context, value: Value, later: Sequence[syntax.Expr] = ()) -> Value:
    """Protects an operand from writes by the `later` ones. As in NumPy, a view still shows them."""
    if isinstance(value, slice):
        return slice(*variables.freeze_all(cx, (value.start, value.stop, value.step)))
    if isinstance(value, Range):
        return Range(cx.let(value.start), cx.let(value.stop), value.step)
    if not (isinstance(value, Array) and value.is_view):
        return variables.freeze(cx, value)
    # A fixed array in memory may be large, so copy it only if a writer names it.
    writers = tuple(node for node in later if has_effects(cx, node)) if value.copies else ()
    for node in syntax.walk(writers):
        bound = cx.frame.lookup(node.id) if isinstance(node, syntax.Name) else None
        array = bound.memory or bound.value if isinstance(bound, Local) else bound
        if isinstance(array, Array) and array.root is value.root:
            return variables.freeze(cx, value)
    return value
