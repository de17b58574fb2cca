"""Prints expressions."""

from __future__ import annotations

from typing import Protocol

from ...dsl import ir
from ...dsl.ir import build
from ...dsl.types import BOOL, I32, Fixed, Scalar, Type, member_type
from .. import low
from ..choices import Choices
from ..low import LARGEST_LITERAL, Memory
from .arithmetic import AND, ATOM, CHOICE, OR, UNARY, Arithmetic, Code, call, infix, prefix
from .helpers import MemoryHelpers

FAULTS = "gk_faults"
TABLES = "gk_tables"


class File(Protocol):
    """What expressions need of the `Printer`, which imports this module."""

    arithmetic: Arithmetic
    helpers: MemoryHelpers
    choices: Choices

    def call(self, function: ir.Function, args: list[Code]) -> Code: ...

    def failure_number(self, failure: ir.Failure) -> int: ...


class Expressions:
    def __init__(self, file: File) -> None:
        self.file, self.arithmetic, self.unit = file, file.arithmetic, file.arithmetic.unit
        self.names: dict[ir.Var | ir.Buffer, str] = {}

    def code(self, expr: ir.Expr) -> Code:
        match expr:
            case ir.Var():
                return Code(self.names[expr])
            case ir.Const():
                return self._const(expr)
            case ir.Op():
                return self._operation(expr)
            case ir.Select():
                return self._select(expr)
            case ir.Make():
                return Code(self.unit.value(expr.type, self.braces(expr)), UNARY)
            case ir.Member():
                value = expr.value
                varies = not all(isinstance(key, str | ir.Const) for key in expr.path)
                if isinstance(value, ir.Const) and varies:
                    base = self.unit.table(value)
                else:
                    base = self.code(value).at(ATOM)
                return self._guarded(expr, base + self.path(value.type, expr.path))
            case ir.Load(type=low.Vector() as vector):
                return Code(self.vector_at(vector, expr.buffer, expr.index[0]), UNARY)
            case ir.Load():
                return self._guarded(expr, self.element(expr.buffer, expr.index[0], expr.path))
            case ir.Call():
                return self.file.call(expr.function, [self.code(arg) for arg in expr.args])
            case low.Builtin():
                name = self.unit.dialect.builtins[expr.name].format(axis=expr.axis)
                return prefix(f"({self.unit.type(expr.type)})", Code(name))
            case low.Table():
                space = self.unit.dialect.pointer_space["global"]
                pointer = f"{space}const {self.unit.type(expr.type)}*"
                return Code(f"(*({pointer})({TABLES} + {expr.offset}))")
            case low.Shuffle():
                shuffle = self.file.helpers.shuffle(expr.type)
                return call(shuffle, self.code(expr.value), self.code(expr.distance))
            case low.Mark():
                return call(self.file.helpers.mark(), FAULTS)
            case low.Report():
                number = str(self.file.failure_number(expr.failure))
                report = self.file.helpers.report(len(expr.index))
                return call(report, FAULTS, number, *map(self.subscript, expr.index))
            case low.Failed():
                return Code(f"{FAULTS}->failed")
        raise AssertionError(f"cannot print {expr}")

    def braces(self, expr: ir.Expr) -> str:
        """The value as a C initialiser. A struct or a fixed array is a list in braces."""
        if isinstance(expr, ir.Const) and not self._is_table(expr):
            return self.unit.braces(expr.type, expr.value)
        if not isinstance(expr, ir.Make):
            return self.code(expr).text
        items = []
        for item in expr.items:
            code = self.braces(item)
            if self.unit.dialect.wraps_chosen_members and _chooses_a_struct(item):
                code = f"{self.file.helpers.same(item.type)}({code})"
            # C++ allows no narrowing between braces, and C's operators give an int for a bool.
            widened = item.type is BOOL and not isinstance(item, ir.Var | ir.Const)
            items.append(f"({self.unit.type(BOOL)})({code})" if widened else code)
        inside = ", ".join(items)
        return f"{{{{{inside}}}}}" if isinstance(expr.type, Fixed) else f"{{{inside}}}"

    def subscript(self, expr: ir.Expr) -> str:
        """An integer with no cast or suffix to widen it, for where C widens it anyway."""
        if isinstance(expr, ir.Const) and abs(expr.value) < 2**31:
            return self.unit.number(I32, expr.value)
        if isinstance(expr, ir.Op) and expr.name == "cast" and expr.args[0].type is I32:
            expr = expr.args[0] if expr.exact else expr
        return self.code(expr).text

    def path(self, type: Type, path: ir.Path) -> str:
        text = ""
        for key in path:
            text += (
                f".{self.unit.field(type, key)}"
                if isinstance(key, str)
                else f".v[{self.subscript(key)}]"
            )
            type = member_type(type, key)
        return text

    def element(self, memory: ir.Buffer, at: ir.Expr, path: ir.Path = ()) -> str:
        assert isinstance(memory, Memory)
        place = f"{self.names[memory]}[{self.subscript(at)}]"
        if memory.bytewise:
            space = self.unit.dialect.pointer_space[memory.space]
            place = f"(*({space}{self.unit.type(memory.type)}*)&{place})"
        return place + self.path(memory.type, path)

    def vector_at(self, vector: low.Vector, memory: ir.Buffer, at: ir.Expr) -> str:
        """The vector that starts at an element, by a cast of its address.

        `vload8` would be the usual way, but PoCL splits that into scalar loads.
        """
        assert isinstance(memory, Memory)
        dialect = self.unit.dialect
        type = f"{self.unit.type(vector)} {dialect.aligned.format(bytes=vector.dtype.itemsize)}"
        name = self.unit.define(vector, f"any_{vector.name}", lambda new: f"typedef {type} {new};")
        return f"*({dialect.pointer_space[memory.space]}{name}*)&{self.element(memory, at)}"

    def _is_table(self, const: ir.Const) -> bool:
        large = const.type.dtype.itemsize > LARGEST_LITERAL
        return large and self.unit.braces(const.type, const.value) != "{0}"

    def _const(self, const: ir.Const) -> Code:
        if self._is_table(const):
            return Code(self.unit.table(const))
        text = self.unit.braces(const.type, const.value)
        if isinstance(const.value, tuple):
            return Code(self.unit.value(const.type, text), UNARY)
        return Code(text, UNARY if text[0] in "-(" else ATOM, const.value)

    def _operation(self, op: ir.Op) -> Code:
        source, args = op.args[0].type, [self.code(arg) for arg in op.args]
        assert isinstance(source, Scalar)
        assert isinstance(op.type, Scalar)
        if isinstance(op.type, low.Vector) or isinstance(source, low.Vector):
            return self.arithmetic.on_vectors(op.name, op.type, args)
        if op.name == "cast":
            return self.arithmetic.cast(args[0], source, op.type)
        if op.name == "bitcast":
            return self.arithmetic.bitcast(args[0], source, op.type)
        return self.arithmetic.operation(op.name, source, args, exact=op.exact)

    def _select(self, select: ir.Select) -> Code:
        condition = self.code(select.condition)
        if select.otherwise == build.FALSE:
            return infix("&&", AND, condition, self.code(select.then))
        if select.then == build.TRUE:
            sides = (condition, self.code(select.otherwise))
            return infix("||", OR, *(Code(c.at(AND + 1)) if c.level == AND else c for c in sides))
        return _choice(condition, self.code(select.then), self.code(select.otherwise))

    def _guarded(self, access: ir.Load | ir.Member, text: str) -> Code:
        if access.guard is None:
            return Code(text)
        return _choice(self.code(access.guard), Code(text), self.code(build.filled(access.type, 0)))


def _chooses_a_struct(expr: ir.Expr) -> bool:
    """Whether `expr` is printed with `?:`, and is a struct or a fixed array in C."""
    is_guarded = isinstance(expr, ir.Load | ir.Member) and expr.guard is not None
    is_struct = not isinstance(expr.type, Scalar) or expr.type.kind == "complex"
    return is_struct and (is_guarded or isinstance(expr, ir.Select))


def _choice(condition: Code, then: Code, otherwise: Code) -> Code:
    test = condition.at(AND + 1)
    return Code(f"{test} ? {then.at(OR)} : {otherwise.at(CHOICE)}", CHOICE)
