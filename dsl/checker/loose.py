"""Numbers that have no type until they meet one, such as the `2` in `2 * x`.

A literal is kept as a Python number. A `Weak` acts like a literal, but its value is known only at
run time. Together they are called loose. The kind of a loose number is its Python class.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .. import ir
from ..types import Scalar

if TYPE_CHECKING:  # Python 3.12 has no TypeIs
    from typing import TypeIs

NUMBERS = (bool, int, float, complex)  # each can represent all those before it


@dataclass(frozen=True, eq=False)
class Weak:
    """A run-time number that, like a literal, has no type until it meets one: `1 if c else 2`.

    `at` gives its expression in a type. `depth` counts the choices nested in it. A `pending` one
    stands for a variable whose type is not known yet, in a pass whose IR will be thrown away.
    """

    kind: type
    at: Callable[[Scalar], ir.Expr]
    pending: bool = False
    depth: int = 0


type Number = bool | int | float | complex
type Loose = Number | Weak


def placeholder(kind: type, pending: bool = True) -> Weak:
    """A loose number with no real value, for working out the type of a result."""
    return Weak(kind, lambda type: ir.Var(type, "placeholder"), pending)


def is_literal(value: object) -> TypeIs[Number]:
    return isinstance(value, NUMBERS)


def is_loose(value: object) -> TypeIs[Loose]:
    return isinstance(value, (*NUMBERS, Weak))


def is_pending(value: object) -> bool:
    return isinstance(value, Weak) and value.pending


def kind_of(value: object) -> type:
    return value.kind if isinstance(value, Weak) else type(value)
