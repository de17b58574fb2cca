"""What is known of the integers at one point in a site, and a small prover of inequalities.

An integer's true value is a polynomial over atoms. An atom is a value that cannot be broken down
further, such as a loop's index, a size or a loaded element. Each atom has a numeric interval. It
may also have bounds that are polynomials over older atoms: a loop's index is below its count, and
inside `if i + j < n`, `j` is at most `n - i - 1`.

Every goal has the form `p >= 0`. If the intervals do not settle it, the newest atom in `p` is
replaced by the bound that makes `p` least. That repeats until only the host's atoms are left, and
then the host is asked.

For example, with `0 <= i < n` and `0 <= j < m`, to prove that `i * m + j < size`:

    size - 1 - i * m - j >= 0       the goal
    size - i * m - m >= 0           `j` has a negative slope, so put in its upper bound, `m - 1`
    size - n * m >= 0               so has `i`, as `m >= 0`; put in `n - 1`, and ask the host

An atom may have several bounds, so this is a search. It gives up after `_EFFORT` goals, which is
always safe: the check stays in the code.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice

from ....dsl import ir
from ....dsl.ir import build
from ....dsl.ir.poly import Poly
from ....dsl.types import I64, Scalar, Type
from ..facts import Facts

Interval = tuple[int, int]
# At least one member of a `Bound` is a true bound, so a proof must hold for each. The lower bound
# of `min(a, b)` is `(a, b)`.
Bound = tuple[Poly, ...]

_EFFORT = 200


@dataclass(frozen=True)
class _Atom:
    """What is known of an atom. A greater `age` is newer, and -1 means that its scope has ended."""

    age: int
    interval: Interval
    lower: tuple[Bound, ...] = ()
    upper: tuple[Bound, ...] = ()
    host: bool = False
    # Polynomials that are not negative, and in which the atom's slope is not 1 or -1, so that they
    # give no plain bound. For the atom `tile`, one might be `n - 64 * tile`.
    scaled: tuple[Poly, ...] = ()


def fits(interval: Interval, type: Type) -> bool:
    assert isinstance(type, Scalar)
    return type.limits[0] <= interval[0] and interval[1] <= type.limits[1]


class Ranges:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._atoms: dict[ir.Expr, _Atom] = {}
        self._undo: list[tuple[ir.Expr, _Atom | None]] = []
        self._age = 0
        self._effort = 0

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Forgets, on leaving, whatever was learnt inside."""
        mark = len(self._undo)
        yield
        while len(self._undo) > mark:
            atom, before = self._undo.pop()
            if before is None:
                # A polynomial that names the atom may outlive the scope. So the atom stays, with
                # only the limits of its type.
                assert isinstance(atom.type, Scalar)
                before = _Atom(-1, atom.type.limits, host=self._atoms[atom].host)
            self._atoms[atom] = before

    def _set(self, atom: ir.Expr, info: _Atom) -> None:
        self._undo.append((atom, self._atoms.get(atom)))
        self._atoms[atom] = info

    def knows(self, atom: ir.Expr) -> bool:
        return atom in self._atoms and self._atoms[atom].age >= 0

    def define(
        self,
        atom: ir.Expr,
        interval: Interval | None = None,
        lower: tuple[Bound, ...] = (),
        upper: tuple[Bound, ...] = (),
        *,
        lasting: bool = False,
    ) -> Poly:
        """Adds an atom, unless it is known already. With `lasting`, no scope's end forgets it."""
        if not self.knows(atom):
            assert isinstance(atom.type, Scalar)
            low, high = interval or atom.type.limits
            for bound in lower:
                low = max(low, min(self.interval(member)[0] for member in bound))
            for bound in upper:
                high = min(high, max(self.interval(member)[1] for member in bound))
            self._age += 1
            # Code that cannot run may give an empty interval.
            info = _Atom(self._age, (low, max(low, high)), lower, upper, self._facts.is_host(atom))
            if lasting:
                self._atoms[atom] = info
            else:
                self._set(atom, info)
        return Poly.atom(atom)

    def assume(self, poly: Poly) -> None:
        """Learns that `poly` is not negative."""
        atoms = poly.atoms
        newest = self._newest(poly)
        for atom in atoms if len(atoms) <= 4 else [newest] if newest else []:
            slope, rest = poly.split(atom) or (Poly.number(0), poly)
            factor, info = slope.constant, self._atoms[atom]
            if factor is None and atom is newest:
                self._set(atom, replace(info, scaled=(poly, *info.scaled)))
            if not factor:
                continue
            (low, high), most = info.interval, self.interval(rest)[1]
            if factor > 0:
                low = min(high, max(low, -(most // factor)))
            else:
                high = max(low, min(high, most // -factor))
            info = replace(info, interval=(low, high))
            if atom is newest and factor == 1:
                info = replace(info, lower=((-rest,), *info.lower))
            elif atom is newest and factor == -1:
                info = replace(info, upper=((rest,), *info.upper))
            elif atom is newest:
                info = replace(info, scaled=(poly, *info.scaled))
            self._set(atom, info)

    def interval(self, poly: Poly) -> Interval:
        """The least and the greatest that `poly` can be, judging by its atoms' intervals alone."""
        low = high = 0
        for monomial, factor in poly.terms.items():
            ends = [factor]
            for atom, power in monomial:
                for _ in range(power):
                    products = [end * limit for end in ends for limit in self._atoms[atom].interval]
                    ends = [min(products), max(products)]
            low, high = low + min(ends), high + max(ends)
        return low, high

    def proves(self, poly: Poly, *, ask: bool = True) -> bool:
        """Whether `poly >= 0` can be proved. With `ask`, the host is asked as a last resort."""
        self._effort = _EFFORT
        if self._proves(poly, ask=False):
            return True
        if not ask:
            return False
        self._effort = _EFFORT
        with self._facts.attempt() as outcome:
            outcome.append(self._proves(poly, ask=True))
        return outcome[0]

    def _newest(self, poly: Poly) -> ir.Expr | None:
        inner = (atom for atom in poly.atoms if not self._atoms[atom].host)
        return max(inner, key=lambda atom: self._atoms[atom].age, default=None)

    def _proves(self, poly: Poly, *, ask: bool) -> bool:
        low, high = interval = self.interval(poly)
        self._effort -= 1
        if low >= 0 or high < 0 or self._effort < 0:
            return low >= 0
        if self._newest(poly) is None:
            return ask and fits(interval, I64) and self._facts.ask(build.op("ge", poly.expr(), 0))
        return any(
            all(self._proves(case, ask=ask) for case in cases)
            for cases in self._lowered(poly, ask=ask)
        )

    def _lowered(self, poly: Poly, *, ask: bool) -> Iterator[list[Poly]]:
        """Yields a list for each way to remove the newest atom, with `poly >= min(list)`."""
        atom = self._newest(poly)
        parts = poly.split(atom) if atom else None
        if atom is None or parts is None:
            return
        slope, rest = parts
        info = self._atoms[atom]
        for fact in info.scaled:
            own = (fact.split(atom) or (fact, fact))[0]
            if (factor := own.constant) is None and own == slope:
                yield [poly - fact]
            elif factor and slope.constant and slope.constant % factor == 0:
                if (times := slope.constant // factor) > 0:
                    yield [poly - fact * times]
        if self._proves(slope, ask=ask):
            bounds = (*info.lower, (Poly.number(info.interval[0]),))
        elif self._proves(-slope, ask=ask):
            bounds = (*info.upper, (Poly.number(info.interval[1]),))
        else:
            return
        for bound in bounds:
            yield [slope * member + rest for member in bound]

    def host_bounds(self, poly: Poly, *, upper: bool, count: int = 2) -> list[Poly]:
        """Up to `count` upper or lower bounds of `poly`, which use only the host's atoms."""

        def lowest(poly: Poly) -> Iterator[Poly]:
            self._effort -= 1
            if self._newest(poly) is None:
                if fits(self.interval(poly), I64):
                    yield poly
            elif self._effort > 0:
                for cases in self._lowered(poly, ask=False):
                    if len(cases) == 1:
                        yield from lowest(cases[0])
                        continue
                    ends = [next(lowest(case), None) for case in cases]
                    if ends[0] is not None and ends[1] is not None and len(ends) == 2:
                        both = build.op("min", ends[0].expr(), ends[1].expr())
                        (a, b), (c, d) = self.interval(ends[0]), self.interval(ends[1])
                        yield self.host_value(both, (min(a, c), min(b, d)))

        self._effort = _EFFORT
        found = list(islice(lowest(-poly if upper else poly), count))
        return [-bound for bound in found] if upper else found

    def host_value(self, expr: ir.Expr, interval: Interval) -> Poly:
        """A host expression with a known interval, as a polynomial."""
        if isinstance(expr, ir.Const):
            return Poly.number(expr.value)
        return self.define(expr, interval)
