"""Integer expressions as polynomials, for comparing subscripts and shapes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from functools import reduce

from .. import ir
from ..types import I32, I64, Type
from . import build

# A product of atoms, each with its power. An atom is any expression that is not a sum or product.
Monomial = frozenset[tuple[ir.Expr, int]]

ONE: Monomial = frozenset()
_MOST_TERMS = 32
_POLYNOMIAL = ("add", "sub", "mul", "neg", "cast")


class Poly:
    """An immutable polynomial with integer factors.

    Terms and atoms keep the order in which they were first seen, so that generated code is
    repeatable.
    """

    __slots__ = ("_order", "terms")

    def __init__(self, terms: Mapping[Monomial, int], order: Iterable[ir.Expr] = ()) -> None:
        self.terms = {monomial: factor for monomial, factor in terms.items() if factor}
        self._order = dict.fromkeys(order)

    @staticmethod
    def number(value: int) -> Poly:
        return Poly({ONE: value})

    @staticmethod
    def atom(expr: ir.Expr) -> Poly:
        return Poly({frozenset({(expr, 1)}): 1}, [expr])

    @staticmethod
    def of(
        expr: ir.Expr, known: Mapping[ir.Var, Poly] | None = None, *, wrapping: bool = True
    ) -> Poly:
        """Expands `expr`, with `known` variables replaced.

        With `wrapping`, all i64 arithmetic is expanded. The result is then right modulo 2^64, which
        can show that two values are equal but not which is larger. Without `wrapping`, only i32 and
        i64 arithmetic marked `exact` is expanded. Other types are left out because schedules run an
        index past its range, where a narrow or unsigned type would wrap.
        """
        if isinstance(expr, ir.Const):
            return Poly.number(int(expr.value))
        if isinstance(expr, ir.Var) and known and expr in known:
            return known[expr]
        if isinstance(expr, ir.Op) and expr.name in _POLYNOMIAL:
            exact = expr.exact and (wrapping or expr.type in (I32, I64))
            if exact or (wrapping and expr.type is I64 and expr.name != "cast"):
                args = [Poly.of(a, known, wrapping=wrapping) for a in expr.args]
                return Poly.apply(expr.name, args) or Poly.atom(expr)
        return Poly.atom(expr)

    @staticmethod
    def apply(name: str, args: list[Poly]) -> Poly | None:
        """An operation on polynomials, or None if the result is not a small polynomial."""
        if name not in _POLYNOMIAL:
            return None
        result: Poly = args[0] if name == "cast" else getattr(operator, name)(*args)
        degree = max((sum(power for _, power in m) for m in result.terms), default=0)
        return result if len(result.terms) <= _MOST_TERMS and degree <= 8 else None

    def __add__(self, other: Poly | int) -> Poly:
        other = Poly.number(other) if isinstance(other, int) else other
        terms = dict(self.terms)
        for monomial, factor in other.terms.items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return Poly(terms, [*self._order, *other._order])

    def __neg__(self) -> Poly:
        return self * -1

    def __sub__(self, other: Poly | int) -> Poly:
        return self + -other

    def __mul__(self, other: Poly | int) -> Poly:
        if isinstance(other, int):
            return Poly({m: factor * other for m, factor in self.terms.items()}, self._order)
        terms: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in other.terms.items():
                powers = dict(left)
                for atom, power in right:
                    powers[atom] = powers.get(atom, 0) + power
                monomial = frozenset(powers.items())
                terms[monomial] = terms.get(monomial, 0) + a * b
        return Poly(terms, [*self._order, *other._order])

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int):
            return self.constant == other
        return isinstance(other, Poly) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()) if self.constant is None else self.constant)

    def __repr__(self) -> str:
        return f"Poly({self.expr()})"

    @property
    def offset(self) -> int:
        """The constant term."""
        return self.terms.get(ONE, 0)

    @property
    def constant(self) -> int | None:
        """The value, if there are no atoms."""
        return self.offset if self.terms.keys() <= {ONE} else None

    @property
    def atoms(self) -> list[ir.Expr]:
        present = {atom for monomial in self.terms for atom, _ in monomial}
        return [atom for atom in self._order if atom in present]

    def keep(self, wanted: Callable[[Monomial], bool]) -> Poly:
        return Poly({m: factor for m, factor in self.terms.items() if wanted(m)}, self._order)

    def split(self, atom: ir.Expr) -> tuple[Poly, Poly] | None:
        """`(a, b)` such that `self == a * atom + b`, or None if `atom` has a power above 1."""
        slope, rest = {}, {}
        for monomial, factor in self.terms.items():
            power = dict(monomial).get(atom, 0)
            if power > 1:
                return None
            if power:
                slope[monomial - {(atom, 1)}] = factor
            else:
                rest[monomial] = factor
        return Poly(slope, self._order), Poly(rest, self._order)

    def expr(self, type: Type = I64) -> ir.Expr:
        """The polynomial in wrapping arithmetic of `type`."""
        total: ir.Expr = build.const(type, 0)
        atoms = self.atoms
        for monomial, factor in sorted(self.terms.items(), key=lambda t: (t[1] < 0, t[0] == ONE)):
            powers = dict(monomial)
            parts = [build.cast(a, type) for a in atoms for _ in range(powers.get(a, 0))]
            scale: ir.Expr = build.const(type, abs(factor))
            term = reduce(lambda a, b: build.op("mul", a, b), parts, scale)
            total = build.op("add" if factor > 0 else "sub", total, term)
        return total
