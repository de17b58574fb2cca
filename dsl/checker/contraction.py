"""`contract=True`: a product that is written as an operand of `+` or `-` joins it in one `fma`.

The rule is on the source, so that inlining and fusion cannot change a bit. Evaluating such an
operand gives a `Product`, which keeps its factors. `add` then builds the sum over a multiplication
that is marked `fusable`, and `build.contracted` makes an `fma` of it if both have one type:

    a * b + c       fma(a, b, c)
    c - a * b       fma(-a, b, c)
    a * b - c * d   fma(-c, d, a * b)

Where a float is untyped, that last step waits for the pass `widths`. So the option never changes
the type of an operation.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from .. import ir
from ..ir import build
from ..types import F32, F64, UNTYPED
from . import arrays, promotion, scalars, variables
from .context import Context
from .loose import is_literal
from .values import Array, Value


@dataclass(frozen=True)
class Product:
    """A product of real floats. `value` is the rounded one, for wherever it cannot be fused."""

    factors: tuple[Value, Value]
    value: Value


type Term = Value | Product


def applies(cx: Context, op: str) -> bool:
    """Whether this operator takes in products. The library relies on each of its roundings."""
    return cx.options.contract and op in ("+", "-") and not cx.frame.module.in_library


def rounded[V](term: V | Product) -> V | Value:
    return term.value if isinstance(term, Product) else term


def multiply(cx: Context, a: Value, b: Value) -> Term:
    """`a * b` on numbers or arrays. It is a `Product` unless it is a literal or of another type."""
    if arrays.is_array(a) or arrays.is_array(b):
        # Each use of an array operation would evaluate its single operands again.
        a, b = (cx.let(x) if isinstance(x, ir.Expr) else x for x in (a, b))
    value = arrays.elementwise(cx, partial(scalars.apply, cx, "mul"), a, b)
    if isinstance(value, ir.Expr) or (isinstance(value, Array) and not value.loose):
        if value.type in (F32, F64, UNTYPED):
            return Product((a, b), value)
    return value


def freeze(cx: Context, product: Product) -> Term:
    """The product as of now, whatever later statements write."""
    assert isinstance(product.value, ir.Expr | Array)
    type = product.value.type

    def frozen(factor: Value) -> Value:
        if isinstance(factor, Array) and factor.is_view:
            return arrays.materialise(cx, factor)
        if arrays.is_array(factor) or is_literal(factor):
            return variables.freeze(cx, factor)
        return cx.let(promotion.convert(cx, factor, type))

    return multiply(cx, *map(frozen, product.factors))


def add(cx: Context, name: str, left: Term, right: Term) -> Value:
    """The operation `add` or `sub`, on numbers or arrays."""
    first, second = (t.factors if isinstance(t, Product) else (t,) for t in (left, right))

    def on_elements(*items: Value) -> Value:
        terms = _fusable(cx, *items[: len(first)]), _fusable(cx, *items[len(first) :])
        total = scalars.apply(cx, name, *terms)
        waits = any(isinstance(x, ir.Op) and x.fusable and x.type is UNTYPED for x in terms)
        return build.contracted(total) if isinstance(total, ir.Expr) and not waits else total

    return arrays.elementwise(cx, on_elements, *first, *second)


def _fusable(cx: Context, *factors: Value) -> Value:
    """The marked product of two factors. A lone one is returned as it is."""
    if len(factors) == 1:
        return factors[0]
    value = scalars.apply(cx, "mul", *factors)
    if not isinstance(value, ir.Expr):
        return value
    # Not folded, because inlining decides whether a helper's arguments are constants here.
    args = tuple(promotion.convert(cx, factor, value.type) for factor in factors)
    return ir.Op(value.type, "mul", args, fusable=True)
