"""Finds which accesses of one iteration reach the same scalar, however their subscripts are spelt.

This is value numbering: two expressions get the same number if they do the same operations on
values with the same numbers. So after `k = key[i]`, the accesses `a[k]` and `a[key[i]]` are known
to be the same. A variable gets a new number at each assignment, and an array's contents at each
write.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from .. import ir
from ..ir import build, effects, scoping, walk
from ..ir.effects import Access
from ..ir.poly import Poly
from ..ir.scoping import header
from ..types import I64

# One subscript or field of an address: a field's name, a constant, or a value's number.
Key = str | ir.Const | int

_COMMUTATIVE = ("add", "mul", "and", "or", "xor", "min", "max")


class Addresses:
    def __init__(self, nest: ir.Nest, families: effects.Families) -> None:
        self._families = families
        self._numbers: dict[Hashable, int] = {}
        self._current: dict[Hashable, Key] = {}  # of variables, buffers and arrays' contents
        self._polys: dict[Key, Poly] = {}
        self._values: dict[Poly, Key] = {}
        # Keyed by the `id` of a tuple of subscripts, which survives when its access is rewritten.
        self._keys: dict[int, tuple[ir.Path, tuple[Key, ...] | None]] = {}
        self._block(nest.body)

    def of(self, access: Access) -> tuple[Key, ...] | None:
        """The keys of the subscripts and then of the path, or None if they are not known."""
        index, path = self._known(access.index), self._known(access.path)
        return None if index is None or path is None else index + path

    def covers(self, whole: Access, part: Access) -> bool:
        """Whether the access `whole` surely reaches every scalar that `part` reaches."""
        outer, inner = self.of(whole), self.of(part)
        if whole.buffer is not part.buffer or outer is None or inner is None:
            return False
        return inner[: len(outer)] == outer

    def may_meet(self, a: Access, b: Access) -> bool:
        if a.buffer is not b.buffer:
            return b.buffer in self._families.get(a.buffer, ())
        return effects.may_meet(a, b)

    def _known(self, keys: ir.Path) -> tuple[Key, ...] | None:
        constants = tuple(key for key in keys if isinstance(key, str | ir.Const))
        if len(constants) == len(keys):
            return constants
        return self._keys.get(id(keys), (keys, None))[1]

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _now(self, name: Hashable) -> Key:
        if name not in self._current:
            self._renew(name)
        return self._current[name]

    def _renew(self, name: Hashable) -> None:
        self._current[name] = self._number(object())

    def _contents(self, buffer: ir.Buffer) -> Hashable:
        return "contents", self._families.get(buffer, buffer)

    def _value(self, expr: str | ir.Expr) -> Key:
        match expr:
            case str() | ir.Const():
                return expr
            case ir.Var():
                return self._now(expr)
            case ir.Load():
                state = self._now(expr.buffer), self._now(self._contents(expr.buffer))
                return self._number((state, *map(self._value, (*expr.index, *expr.path))))
            case ir.Member():
                return self._number(("member", *map(self._value, (expr.value, *expr.path))))
            case ir.Op():
                args = tuple(map(self._value, expr.args))
                if expr.type is I64 and expr.name != "cast":
                    if poly := Poly.apply(expr.name, list(map(self._poly, args))):
                        return self._of_poly(poly)
                unordered = expr.name in _COMMUTATIVE
                return self._number((expr.name, expr.type, frozenset(args) if unordered else args))
            case ir.Select():
                parts = expr.condition, expr.then, expr.otherwise
                return self._number(("select", *map(self._value, parts)))
            case ir.Make():
                return self._number((expr.type, *map(self._value, expr.items)))
            case ir.Call():
                return self._number((expr.function, *map(self._value, expr.args)))
        return self._number(expr if isinstance(expr, ir.Dim) else object())

    def _poly(self, value: Key) -> Poly:
        if isinstance(value, ir.Const):
            return Poly.number(value.value)
        if value not in self._polys:
            self._polys[value] = Poly.atom(ir.Var(I64, "value"))
            self._values[self._polys[value]] = value
        return self._polys[value]

    def _of_poly(self, poly: Poly) -> Key:
        """Numbers index arithmetic by its polynomial, so that `k + 1 - 1` is the same as `k`."""
        if poly.constant is not None:
            return build.const(I64, poly.constant)
        value = self._values.setdefault(poly, self._number(poly))
        self._polys.setdefault(value, poly)
        return value

    def _changed(self, stmt: ir.Stmt) -> Iterator[Hashable]:
        for node in walk.find(stmt, (ir.Assign, ir.View, *effects.WRITES)):
            if isinstance(node, ir.Assign):
                yield node.var
            else:
                yield node.buffer if isinstance(node, ir.View) else self._contents(node.buffer)

    def _block(self, block: ir.Block) -> None:
        for stmt in block:
            for access in effects.accesses(header(stmt)):
                self._note(access.index, self._now(access.buffer))
                self._note(access.path, "")
            changed = set() if isinstance(stmt, ir.Let) else set(self._changed(stmt))
            value = self._value(stmt.value) if isinstance(stmt, ir.Let | ir.Assign) else None
            for name in changed if isinstance(stmt, ir.For | ir.Loop | ir.Nest) else ():
                self._renew(name)
            for inner in scoping.blocks_of(stmt).values():
                before = {name: self._now(name) for name in changed}
                self._block(inner)
                self._current.update(before)
            for name in changed:
                self._renew(name)
            if value is not None and isinstance(stmt, ir.Let | ir.Assign):
                if isinstance(stmt, ir.Let) or not (stmt.path or stmt.guard):
                    self._current[stmt.var] = value

    def _note(self, keys: ir.Path, array: Key) -> None:
        """Records a tuple's keys. If it appears twice with different values, they are unknown."""
        values = [self._value(key) for key in keys]
        found = tuple(self._number((array, v)) if isinstance(v, int) else v for v in values)
        if self._keys.setdefault(id(keys), (keys, found))[1] != found:
            self._keys[id(keys)] = keys, None
