"""`+` and `*` on lists that are written out, as in `[1 / 3] + [1 / 18] * 6`.

As in Python, these join and repeat. Any other use makes the list a fixed array. Where a line could
as well be arithmetic on vectors, as `[a, b] * 2` and `[a, b] + [c, d]` could, it is refused.
"""

from __future__ import annotations

from dataclasses import dataclass

from .. import ir
from ..types import F32, is_integer
from . import arrays, promotion, variables
from .context import Context
from .loose import Weak, is_loose, kind_of
from .refusals import Refusal
from .values import Array, Value


@dataclass(frozen=True)
class List:
    """A list literal that is an operand of `+` or `*`, and has not become a fixed array yet."""

    items: tuple[Value, ...]
    joined: bool = False  # `+` or `*` made it

    @property
    def may_be_vector(self) -> bool:
        return len(self.items) > 1 and not self.joined


def as_value(cx: Context, value: Value | List) -> Value:
    return arrays.from_items(cx, value.items) if isinstance(value, List) else value


def combine(cx: Context, op: str, a: Value | List, b: Value | List) -> List | None:
    """The joined or repeated list, or None if this is arithmetic."""
    if op in ("+", "*"):
        _refuse_single(cx, op, a, b)
        _refuse_single(cx, op, b, a)
    listed, other = (a, b) if isinstance(a, List) else (b, a)
    if not isinstance(listed, List):
        return None
    if isinstance(other, List):
        if op != "+":
            return None
        if listed.may_be_vector and other.may_be_vector and len(listed.items) == len(other.items):
            raise _ambiguous(cx, "`+` could join these lists or add their elements", "+ (c, d)")
        arrays.check_fixed_size(cx, (len(listed.items) + len(other.items),), F32)
        return List(listed.items + other.items, joined=True)
    if op == "+":
        refuse_appending(cx, other, len(listed.items))
    whole = is_integer(other.type) if isinstance(other, ir.Expr) else False
    if op != "*" or not (whole or (is_loose(other) and kind_of(other) is int)):
        return None
    if listed.may_be_vector:
        raise _ambiguous(cx, "`*` could repeat this list or multiply its elements", "* 2")
    if isinstance(other, ir.Expr | Weak) and not isinstance(other, ir.Const):
        message = "`*` repeats a list, as in Python, so the count must be known at compile time"
        raise cx.error(message, "for an array, use `full` or `zeros`")
    count = max(promotion.constant_integer(cx, other, "the count of a repeated list"), 0)
    arrays.check_fixed_size(cx, (len(listed.items) * count,), F32)
    return List(variables.freeze_all(cx, listed.items) * count, joined=True)


def _ambiguous(cx: Context, message: str, rest: str) -> Refusal:
    help = f"for arithmetic, give a list a name first; for Python's meaning, write `(a, b) {rest}`"
    return cx.error(message, help)


def refuse_appending(cx: Context, array: Value, length: int) -> None:
    """Python would append a list of one item where NumPy would add the item to each element."""
    if length == 1 and arrays.is_array(array):
        other = arrays.as_array(cx, array)
        if other.acts_fixed and arrays.constant_shape(other.shape) != (1,):
            help = "to add to each element, use a plain number; to join, write out both lists"
            raise cx.error("`+` does not append to a fixed array", help)


def _refuse_single(cx: Context, op: str, single: Value | List, other: Value | List) -> None:
    """Refuses `a * 3` and `a + b` after `a = [0]`.

    Python would repeat or join the list, but a named list is a fixed array, so gk would do
    arithmetic.
    """
    if not isinstance(single, Array) or single.table is None or single.table.shape != (1,):
        return
    if op == "+":
        refuse_appending(cx, as_value(cx, other), 1)
    elif type(other) is int and other != 1:
        help = "to repeat it, write out the list; to multiply, use its one element"
        raise cx.error("`*` does not repeat a fixed array", help)
