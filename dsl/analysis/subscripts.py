"""Compares subscripts for the passes that fuse loops or simplify scatters.

It tells whether two subscripts are equal, and whether iterations keep to their own elements.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from .. import ir
from ..ir import build, walk
from ..ir.effects import Access
from ..ir.poly import Poly
from ..types import I64, is_integer


class Numbering:
    """Maps a block's integer expressions to polynomials, which are equal only if the values are.

    A variable from a `Let` is replaced with its definition. An operation that is not polynomial
    becomes an atom, and equal operations on unchanging operands share that atom. A load, or a
    variable that is assigned, becomes a new atom each time, since its value may have changed.
    """

    def __init__(self, body: ir.Block) -> None:
        self._mutable: set[ir.Var] = set()
        self._known: dict[ir.Var, Poly] = {}
        self._atoms: dict[object, ir.Var] = {}
        self._sources: dict[ir.Expr, frozenset[ir.Expr] | None] = {}
        self._greatest: dict[ir.Expr, int] = {}  # upper bounds of atoms that are not negative
        self.learn(body)

    def learn(self, tree: object) -> None:
        self._mutable.update(stmt.var for stmt in walk.find(tree, ir.Assign))
        for node in walk.walk(tree):
            if isinstance(node, ir.Axis) and isinstance(node.count, ir.Const):
                self._greatest[node.var] = node.count.value - 1
            elif isinstance(node, ir.For) and isinstance(node.stop, ir.Const):
                if (build.value_of(node.start), build.value_of(node.step)) == (0, 1):
                    self._greatest[node.var] = node.stop.value - 1
        for let in walk.find(tree, ir.Let):
            if is_integer(let.var.type):
                poly = self.poly(let.value)
                if all(self._sources.get(atom, ()) is not None for atom in poly.atoms):
                    self._known[let.var] = poly
                else:
                    self._known.pop(let.var, None)

    def poly(self, expr: ir.Expr) -> Poly:
        if isinstance(expr, ir.Const) and is_integer(expr.type):
            return Poly.number(expr.value)
        if isinstance(expr, ir.Var) and expr not in self._mutable:
            return self._known.get(expr) or Poly.atom(expr)
        if isinstance(expr, ir.Dim | ir.Const):
            return Poly.atom(expr)
        operands: Sequence[ir.Expr] = ()
        if isinstance(expr, ir.Op):
            operands = expr.args
        elif isinstance(expr, ir.Select):
            operands = (expr.condition, expr.then, expr.otherwise)
        args = [self.poly(operand) for operand in operands]
        name = expr.name if isinstance(expr, ir.Op) else "select"
        ring = isinstance(expr, ir.Op) and (expr.exact or (expr.type is I64 and name != "cast"))
        if ring and (result := Poly.apply(name, args)):
            return result
        sources = self._depends(atom for arg in args for atom in arg.atoms) if args else None
        key = (name, expr.type, *args) if sources is not None else object()
        atom = self._atoms.setdefault(key, ir.Var(expr.type, "value"))
        self._sources[atom] = sources
        if name in ("mod", "and") and is_integer(expr.type) and (args[1].constant or 0) > 0:
            self._greatest[atom] = args[1].offset - (name == "mod")
        return Poly.atom(atom)

    def _depends(self, atoms: Iterable[ir.Expr]) -> frozenset[ir.Expr] | None:
        """The variables behind these atoms, or None if one of them may change."""
        found: frozenset[ir.Expr] = frozenset()
        for atom in atoms:
            sources = self._sources.get(atom, frozenset({atom}))
            if sources is None:
                return None
            found |= sources
        return found

    def varies(self, poly: Poly, inside: set[ir.Var | ir.Buffer]) -> bool:
        """Whether the value may change within code that binds the names `inside`."""
        sources = self._depends(poly.atoms)
        return sources is None or not sources.isdisjoint(inside)

    def owned(
        self,
        axes: Sequence[ir.Axis],
        touches: Sequence[Access],
        inside: set[ir.Var | ir.Buffer],
        nonzero: Callable[[Poly], bool] = lambda slope: False,
    ) -> bool:
        """Whether no two iterations over `axes` reach the same element through `touches`.

        Each axis needs a subscript that depends on that axis alone, with the same slope in every
        access. The subscript may also have an offset that varies by less than the slope, as in
        `128 * tile + i` for `i` below 128. `nonzero` says whether a slope that is not a constant is
        known not to be 0.
        """
        free = [axis for axis in axes if self.poly(axis.count) != 1]
        for column in zip(*(touch.index for touch in touches), strict=True):
            polys = list(map(self.poly, column))
            for axis in free:
                if self._separates(axis.var, polys, inside, nonzero):
                    free.remove(axis)
                    break
        return not free

    def _separates(
        self,
        var: ir.Var,
        subscripts: list[Poly],
        inside: set[ir.Var | ir.Buffer],
        nonzero: Callable[[Poly], bool],
    ) -> bool:
        lines, offsets = set(), list[int]()
        for subscript in subscripts:
            slope, rest = subscript.split(var) or (Poly.number(0), subscript)
            least = most = rest.offset
            for atom in rest.atoms:
                factor, others = rest.split(atom) or (rest, rest)
                moving = self.varies(Poly.atom(atom), inside)
                if moving and atom in self._greatest and factor.constant is not None:
                    reach, rest = factor.constant * self._greatest[atom], others
                    least, most = least + min(reach, 0), most + max(reach, 0)
            lines.add((slope, rest - rest.offset))
            offsets += (least, most)
        (slope, rest), spread = next(iter(lines)), max(offsets) - min(offsets)
        if len(lines) > 1 or self.varies(rest, inside) or self.varies(slope, inside):
            return False
        if slope.constant is None:
            return spread == 0 and nonzero(slope)
        return spread < abs(slope.constant) < 2**16
