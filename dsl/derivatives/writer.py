"""Writes statements into a block, for the passes of this folder."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from .. import ir
from ..ir import build, walk
from ..span import Span
from ..types import I64, Fixed, Scalar, Struct, Type, member_type, members, scalar_count

Index = tuple[ir.Expr, ...]

SMALL = 64  # a value with at most this many scalars is taken apart into variables
ZERO, ONE = build.index(0), build.index(1)


def is_float(type: Type) -> bool:
    return isinstance(type, Scalar) and type.kind == "float"


def zero(type: Type) -> ir.Const:
    return build.filled(type, 0)


def part(value: ir.Expr, path: ir.Path) -> ir.Expr:
    for key in path:
        value = build.member(value, key)
    return value


def load(buffer: ir.Buffer, index: Index) -> ir.Load:
    return ir.Load(buffer.type, buffer, index)


def boxed(type: Type) -> tuple[Type, ir.Path]:
    """An element type that holds `type`, and the path to it. No element is a fixed array."""
    if isinstance(type, Fixed):
        return Struct(f"Box[{type}]", (("value", type),)), ("value",)
    return type, ()


def shapes_of(tree: object, params: object) -> dict[ir.Buffer, Index]:
    found = {stmt.buffer: stmt.shape for stmt in walk.find(tree, (ir.Alloc, ir.View))}
    for param in walk.find(params, ir.Buffer):
        found[param] = tuple(ir.Dim(I64, param, axis) for axis in range(param.rank))
    return found


def sum_of(type: Type, name: str) -> ir.Reduction:
    return ir.Reduction(ir.Var(type, name), ir.Reducer("add", build.identity("add", type)))


def is_group(nest: ir.Nest) -> bool:
    return any(not inner.serial for inner in walk.find(nest.body, ir.Nest))


class Writer:
    """`out` is the block being written, and `span` is given to each new statement."""

    def __init__(self, span: Span | None) -> None:
        self.out: list[ir.Stmt] = []
        self.span = span
        self.nests: list[ir.Nest] = []  # around the present statement

    @property
    def serial(self) -> bool:
        """Whether a nest that is written here is run by one thread."""
        return len(self.nests) > 1 or (len(self.nests) == 1 and not is_group(self.nests[0]))

    def emit(self, *stmts: ir.Stmt) -> None:
        for stmt in stmts:
            self.out.append(stmt if stmt.span else replace(stmt, span=self.span))

    @contextmanager
    def block(self, nest: ir.Nest | None = None) -> Iterator[list[ir.Stmt]]:
        """Gathers what is written meanwhile, which is the body of `nest` if that is given."""
        outer, span, nests = self.out, self.span, self.nests
        self.out, self.nests = [], [*nests, nest] if nest else nests
        try:
            yield self.out
        finally:
            self.out, self.span, self.nests = outer, span, nests

    @contextmanager
    def when(self, condition: ir.Expr) -> Iterator[None]:
        with self.block() as body:
            yield
        if condition == build.TRUE:
            self.emit(*body)
        elif condition != build.FALSE and body:
            self.emit(ir.If(condition, tuple(body)))

    @contextmanager
    def loop(self, start: ir.Expr, stop: ir.Expr, name: str = "turn") -> Iterator[ir.Var]:
        var = ir.Var(I64, name)
        with self.block() as body:
            yield var
        self.emit(ir.For(var, start, stop, ONE, tuple(body)))

    @contextmanager
    def each(self, shape: Sequence[ir.Expr], *totals: ir.Reduction) -> Iterator[Index]:
        """A nest over `shape`, or a single statement if that has no axes."""
        axes = tuple(ir.Axis(ir.Var(I64, "i"), count) for count in shape)
        nest = ir.Nest(axes, (), totals, self.serial)
        with self.block(nest if axes else None) as body:
            yield tuple(axis.var for axis in axes)
        self.emit(*([replace(nest, body=tuple(body))] if axes else body))

    def let(self, value: ir.Expr, name: str = "t") -> ir.Var:
        var = ir.Var(value.type, name)
        self.emit(ir.Let(var, value))
        return var

    def short(self, value: ir.Expr, name: str = "t") -> ir.Expr:
        """A constant or a variable with this value."""
        return value if isinstance(value, ir.Const | ir.Var) else self.let(value, name)

    def variable(self, start: ir.Expr, name: str) -> ir.Var:
        var = ir.Var(start.type, name)
        self.emit(ir.Declare(var), ir.Assign(var, start))
        return var

    def allocate(self, type: Type, shape: Sequence[ir.Expr], name: str) -> ir.Buffer:
        buffer = ir.Buffer(name, type, len(shape))
        self.emit(ir.Alloc(buffer, tuple(shape)))
        return buffer

    def fill(self, buffer: ir.Buffer, shape: Index, value: Callable[[Index], ir.Expr]) -> None:
        with self.each(shape) as index:
            self.emit(ir.Store(buffer, index, value(index)))

    def zeros(self, buffer: ir.Buffer, shape: Index) -> None:
        """Allocates `buffer`, full of zeros."""
        self.emit(ir.Alloc(buffer, shape))
        self.fill(buffer, shape, lambda _: zero(buffer.type))

    def copy(self, target: ir.Buffer, source: ir.Buffer, shape: Index) -> None:
        """Allocates `target` as a copy of `source`."""
        self.emit(ir.Alloc(target, shape))
        self.fill(target, shape, lambda index: load(source, index))

    def scalars(self, type: Type, visit: Callable[[ir.Path], None], path: ir.Path = ()) -> None:
        """Calls `visit` with the path of each real scalar. A long fixed array gets a loop."""
        if isinstance(type, Fixed) and scalar_count(type) > SMALL:
            with self.loop(ZERO, build.index(type.length), "k") as k:
                self.scalars(type.item, visit, (*path, k))
        elif members(type):
            for key in build.keys(type):
                self.scalars(member_type(type, key), visit, (*path, key))
        else:
            visit(path)
