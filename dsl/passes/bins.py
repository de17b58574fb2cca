"""The code that reads and writes one array's binned sums. `binned_scatters` explains the method.

While the loop runs, an element's value is what the array holds plus what its limbs hold. An
iteration may read or store an element only if no other iteration scatters into it. So it can use
that element's limbs with plain loads and stores.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from .. import ir
from ..ir import build
from ..ir.effects import Write
from ..span import Span
from ..types import F16, F32, F64, I32, I64, U64, Fixed, Type, member_type
from .expand import Library

Index = tuple[ir.Expr, ...]
Pattern = tuple[str | None, ...]  # a path with None for each subscript

_LIMBS: dict[Type, int] = {F16: 2, F32: 3, F64: 4}
_EMPTY = build.const(U64, 0)


def _pattern(path: ir.Path) -> Pattern:
    return tuple(key if isinstance(key, str) else None for key in path)


def _owners(type: Type, path: ir.Path) -> Iterator[tuple[str | ir.Expr, Type]]:
    """Each key of the path, with the type that it picks from."""
    for key in path:
        yield key, type
        type = member_type(type, key)


@dataclass(frozen=True)
class _Field:
    """One float in an element, or all the floats of a fixed array of `shape`."""

    type: Type
    shape: tuple[int, ...]
    first_limb: int


@dataclass(frozen=True)
class Fields:
    """The parts of an element that are scattered into. `width` is their total number of limbs."""

    by_pattern: Mapping[Pattern, _Field]
    width: int

    @staticmethod
    def of(scatters: Sequence[ir.Scatter]) -> Fields:
        found: dict[Pattern, _Field] = {}
        width = 0
        for scatter in scatters:
            if _pattern(scatter.path) not in found:
                owners = (owner for _, owner in _owners(scatter.buffer.type, scatter.path))
                shape = tuple(owner.length for owner in owners if isinstance(owner, Fixed))
                found[_pattern(scatter.path)] = _Field(scatter.value.type, shape, width)
                width += math.prod(shape) * _LIMBS[scatter.value.type]
        return Fields(found, width)

    def within(self, path: ir.Path) -> bool:
        """Whether the part at `path` is one of these fields, or holds one."""
        return any(pattern[: len(path)] == _pattern(path) for pattern in self.by_pattern)

    def limbs(self, path: ir.Path) -> list[ir.Expr]:
        field = self.by_pattern[_pattern(path)]
        number: ir.Expr = build.index(0)
        subscripts = (key for key in path if not isinstance(key, str))
        for subscript, extent in zip(subscripts, field.shape, strict=True):
            number = build.op("add", build.op("mul", number, extent), subscript)
        first = build.op("mul", number, _LIMBS[field.type])
        return [build.op("add", first, field.first_limb + k) for k in range(_LIMBS[field.type])]


def _parts(type: Type, path: ir.Path) -> list[tuple[Type, ir.Path]]:
    return [(member_type(type, key), (*path, key)) for key in build.keys(type)]


def _when(condition: ir.Expr, body: Sequence[ir.Stmt]) -> ir.Block:
    return tuple(body) if condition == build.TRUE or not body else (ir.If(condition, tuple(body)),)


def _axes(shape: Sequence[ir.Expr]) -> tuple[tuple[ir.Axis, ...], Index]:
    axes = tuple(ir.Axis(ir.Var(I64, "k"), extent) for extent in shape)
    return axes, tuple(axis.var for axis in axes)


class Limbs:
    """The binned sums of `array`.

    The buffer `sums` has the array's axes, except those with a `fixed` subscript, and then an axis
    of limbs.
    """

    def __init__(
        self,
        array: ir.Buffer,
        shape: Index,
        fields: Fields,
        library: Library,
        fixed: Mapping[int, ir.Expr],
    ) -> None:
        self.array, self.fields, self.library, self.fixed = array, fields, library, fixed
        self.shape = self._kept(shape)
        self.sums = ir.Buffer(f"{array.name}_sums", U64, len(self.shape) + 1)

    def _kept(self, index: Index) -> Index:
        return tuple(item for axis, item in enumerate(index) if axis not in self.fixed)

    def _covers(self, index: Index) -> ir.Expr:
        """The condition that the element at `index` has limbs."""
        return build.all_of(build.op("eq", index[axis], at) for axis, at in self.fixed.items())

    def _places(self, index: Index, path: ir.Path) -> list[Index]:
        return [(*self._kept(index), limb) for limb in self.fields.limbs(path)]

    def allocate(self, *, serial: bool, span: Span | None = None) -> ir.Block:
        shape = (*self.shape, build.index(self.fields.width))
        axes, index = _axes(shape)
        clear = ir.Nest(axes, (ir.Store(self.sums, index, _EMPTY),), serial=serial, span=span)
        return ir.Alloc(self.sums, shape, span=span), clear

    def view(self, view: ir.View, source: Limbs) -> ir.View:
        """The same view, taken of the sums."""
        zero, one = build.index(0), build.index(1)
        steps = (*((*step, zero) for step in view.steps), (*[zero] * source.array.rank, one))
        shape = (*view.shape, build.index(self.fields.width))
        return ir.View(self.sums, source.sums, shape, (*view.origin, zero), steps, span=view.span)

    def _total(self, old: ir.Expr, words: Sequence[ir.Expr]) -> ir.Expr:
        unused = [_EMPTY] * (max(_LIMBS.values()) - len(words))
        return self.library("binned_total", old, *words, *unused)

    def _clear(self, type: Type, index: Index, path: ir.Path) -> list[ir.Stmt]:
        if not self.fields.within(path):
            return []
        if parts := _parts(type, path):
            return [stmt for part, inner in parts for stmt in self._clear(part, index, inner)]
        return [ir.Store(self.sums, place, _EMPTY) for place in self._places(index, path)]

    def _settle(self, type: Type, index: Index, path: ir.Path, clear: bool) -> ir.Block:
        """Adds one float's limbs to the array, if they hold anything. `clear` then empties them."""
        places = self._places(index, path)
        lets = [ir.Let(ir.Var(U64, "word"), ir.Load(U64, self.sums, place)) for place in places]
        held: ir.Expr = _EMPTY
        for let in lets:
            held = let.var if held is _EMPTY else build.op("or", held, let.var)
        total = self._total(ir.Load(type, self.array, index, path), [let.var for let in lets])
        emptied = self._clear(type, index, path) if clear else []
        store = ir.Store(self.array, index, total, path)
        return (*lets, *_when(build.op("ne", held, 0), (store, *emptied)))

    def finish(self, *, clear: bool, span: Span | None) -> ir.Block:
        """Nests that add every element's limbs to the array."""
        nests = []
        for pattern, field in self.fields.by_pattern.items():
            shape = (*self.shape, *map(build.index, field.shape))
            axes, subscripts = _axes(shape or (build.index(1),))
            rest = iter(subscripts)
            index = tuple(self.fixed.get(axis) or next(rest) for axis in range(self.array.rank))
            path = tuple(key or next(rest) for key in pattern)
            nests.append(ir.Nest(axes, self._settle(field.type, index, path, clear), span=span))
        return tuple(nests)

    def load(self, load: ir.Load) -> ir.Expr:
        def read(type: Type, path: ir.Path) -> ir.Expr:
            old = ir.Load(type, self.array, load.index, path, None, load.span)
            if not self.fields.within(path):
                return old
            if parts := _parts(type, path):
                return ir.Make(type, tuple(read(*part) for part in parts))
            places = self._places(load.index, path)
            words = [ir.Load(U64, self.sums, place, span=load.span) for place in places]
            return build.select(self._covers(load.index), self._total(old, words), old)

        if not self.fields.within(load.path):
            return load
        value = read(load.type, load.path)
        return build.select(load.guard or build.TRUE, value, build.filled(load.type, 0))

    def _once(self, write: Write, work: Callable[[Write], Sequence[ir.Stmt]]) -> ir.Block:
        """Tests the write's guard and binds its operands once, around the statements from `work`.

        `work` gets the write with no guard, and with operands that it may use many times.
        """
        lets: list[ir.Stmt] = []

        def named(value: ir.Expr, name: str = "index") -> ir.Expr:
            if isinstance(value, ir.Var | ir.Const):
                return value
            lets.append(ir.Let(var := ir.Var(value.type, name), value, span=write.span))
            return var

        value = named(write.value, "value")
        outside = len(lets)
        index = tuple(k if a in self.fixed else named(k) for a, k in enumerate(write.index))
        path = tuple(key if isinstance(key, str) else named(key) for key in write.path)
        stmts = work(replace(write, index=index, path=path, value=value, guard=None))
        guarded = _when(write.guard or build.TRUE, (*lets[outside:], *stmts))
        return tuple(replace(stmt, span=write.span) for stmt in (*lets[:outside], *guarded))

    def add(self, scatter: Write) -> ir.Block:
        def work(plain: Write) -> list[ir.Stmt]:
            out: list[ir.Stmt] = []
            for k, place in enumerate(self._places(plain.index, plain.path)):
                word = ir.Var(U64, "word")
                value = self.library("binned_word", plain.value, build.const(I32, k))
                add = ir.Scatter(self.sums, place, word, "add_binned", span=scatter.span)
                out += (ir.Let(word, value), ir.If(build.op("ne", word, 0), (add,)))
            return out

        return self._once(scatter, work)

    def write(self, write: Write) -> ir.Block:
        """A store discards the sum so far. A `min` or `max` first adds that sum to the element."""

        def work(plain: Write) -> ir.Block:
            where = plain.value.type, plain.index, plain.path
            stores = isinstance(plain, ir.Store)
            first = self._clear(*where) if stores else self._settle(*where, clear=True)
            return (*_when(self._covers(plain.index), first), plain)

        return self._once(write, work) if self.fields.within(write.path) else (write,)
