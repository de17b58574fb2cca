"""The adjoints of a reverse sweep: for each active name, the slope of the outputs by it.

An array or a table has its adjoint in memory, and a scalar has it as a value, which is replaced
whenever something is added. So a scalar that a statement passes through keeps the very same value,
and that shows when the turns of a loop do not depend on each other.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from ... import ir
from ...ir import build
from ...span import Span
from ...types import Type, has_floats, members
from ..forward import strong_zero
from ..nodes import Add, Name, Pull
from ..slopes import Slope, slopes
from ..writer import Writer, is_float, part, zero


@dataclass(frozen=True)
class Adjoint:
    """Where `gate` is false the adjoint is zero, though `value` may be NaN there.

    A value that was not chosen gets an adjoint of zero, which must stay zero even if its own slope
    is infinite. Rather than test each product, a chain of them shares one gate.
    """

    value: ir.Expr
    gate: ir.Expr | None = None


class Adjoints(Writer):
    """With `smooth`, the code that is written can be differentiated again."""

    def __init__(self, active: set[Name], smooth: bool, span: Span | None) -> None:
        super().__init__(span)
        self.active, self.smooth = active, smooth
        self.values: dict[ir.Var, Adjoint] = {}  # a scalar that is absent has zero
        self.totals: dict[ir.Var, Adjoint] = {}  # of the reductions of the nests around
        self.memory: dict[Any, Any] = {}  # the adjoint of each array and table
        self.primals: dict[Name, Name] = {}  # the inverse of `memory`
        self.own: set[Name] = set()  # those adjoints, and the variables that carry scalars' ones

    def memory_of[N: (ir.Var, ir.Buffer)](self, name: N) -> N:
        if name not in self.memory:
            adjoint = self.memory[name] = replace(name, name=f"d_{name.name}")
            self.primals[adjoint] = name
            self.own.add(adjoint)
        return self.memory[name]  # type: ignore[no-any-return]

    def carrier(self, var: ir.Var) -> ir.Var:
        """A new variable that takes a scalar's adjoint out of a block."""
        self.own.add(carrier := ir.Var(var.type, f"d_{var.name}"))
        return carrier

    def nothing(self, type: Type) -> ir.Const:
        """The start of a sum. Adding to -0 costs nothing, but a gradient should not show -0."""
        return build.filled(type, -0.0 if self.nests else 0)

    def without_signed_zeros(self, value: ir.Expr) -> ir.Var:
        """`value` with 0 for each -0."""
        result = self.variable(value, "gradient")

        def mend(path: ir.Path) -> None:
            if is_float((old := part(result, path)).type):
                self.emit(ir.Assign(result, build.op("add", old, 0), path))

        self.scalars(value.type, mend)
        return result

    def clean(self, adjoint: Adjoint) -> ir.Expr:
        value, gate = adjoint.value, adjoint.gate
        if gate is None or gate == build.TRUE:
            return value
        if self.smooth:
            return self.let(strong_zero(value, gate), "d")
        return self.short(build.select(gate, value, zero(value.type)), "d")

    def current(self, var: ir.Var) -> ir.Expr:
        return self.clean(self.values[var]) if var in self.values else zero(var.type)

    def add(self, atom: ir.Expr, more: Adjoint) -> None:
        if not isinstance(atom, ir.Var) or atom not in self.active:
            return
        if old := self.values.get(atom):
            same = old.gate == more.gate
            terms = (old.value, more.value) if same else (self.clean(old), self.clean(more))
            total = self.short(build.op("add", *terms), f"d_{atom.name}")
            more = Adjoint(total, old.gate if same else None)
        self.values[atom] = more

    def scaled(self, adjoint: Adjoint, slope: Slope) -> Adjoint:
        type, gate = slope.operand.type, adjoint.gate
        if gate is None and not slope.is_tame:
            gate = build.op("ne", adjoint.value, 0)
        scaled = Adjoint(self.short(build.cast(slope.scale(adjoint.value), type), "d"), gate)
        if slope.when is None:
            return scaled
        return Adjoint(self.short(build.select(slope.when, self.clean(scaled), zero(type)), "d"))

    def undo(self, stmt: ir.Stmt) -> None:
        """Writes the reverse of a statement that holds no block."""
        match stmt:
            case ir.Let(var=var, value=value) if members(var.type):
                if var in self.memory and isinstance(value, ir.Make):
                    self.scalars(var.type, lambda path: self.take(part(value, path), var, path))
            case ir.Let(var=var, value=value) if var in self.values:
                self.undo_let(var, value, self.values.pop(var))
            case ir.Declare(name=ir.Var() as var):
                self.values.pop(var, None)
            case ir.Assign() | Add() | ir.Fold() if members(stmt.var.type):
                if stmt.var in self.active and has_floats(stmt.value.type):
                    self.take(stmt.value, stmt.var, stmt.path, stmt.guard)
                    if isinstance(stmt, ir.Assign):
                        adjoint = self.memory_of(stmt.var)
                        self.emit(replace(stmt, var=adjoint, value=self.nothing(stmt.value.type)))
            case ir.Assign() if stmt.var in self.values:
                self.add(stmt.value, self.values.pop(stmt.var))
            case ir.Fold() if stmt.var in self.totals:
                self.add(stmt.value, self.totals[stmt.var])
            case ir.Store() | ir.Scatter() if stmt.buffer in self.active:
                value, buffer = stmt.value, self.memory_of(stmt.buffer)
                if self.is_wanted(value):
                    found = ir.Load(
                        value.type, buffer, stmt.index, stmt.path, stmt.guard, stmt.span
                    )
                    self.add(value, Adjoint(self.let(found, buffer.name)))
                if isinstance(stmt, ir.Store) and has_floats(value.type):
                    self.emit(replace(stmt, buffer=buffer, value=zero(value.type)))

    def is_wanted(self, value: ir.Expr) -> bool:
        return is_float(value.type) and isinstance(value, ir.Var) and value in self.active

    def take(
        self, atom: ir.Expr, table: ir.Var, path: ir.Path, guard: ir.Expr | None = None
    ) -> None:
        """Gives `atom` the adjoint of the part of a table that it went into."""
        if self.is_wanted(atom):
            found = ir.Member(atom.type, self.memory_of(table), path, guard)
            self.add(atom, Adjoint(self.let(found, "d")))

    def undo_let(self, var: ir.Var, value: ir.Expr, adjoint: Adjoint) -> None:
        if isinstance(value, ir.Load):
            if value.buffer in self.active:
                parts = value.index, self.clean(adjoint), "add", value.path, value.guard
                self.emit(Pull(self.memory_of(value.buffer), *parts))
        elif isinstance(value, ir.Member):
            if isinstance(table := value.value, ir.Var) and table in self.active:
                self.emit(Add(self.memory_of(table), self.clean(adjoint), value.path, value.guard))
        else:
            for slope in slopes(value, var):
                if self.is_wanted(slope.operand):
                    self.add(slope.operand, self.scaled(adjoint, slope))
