"""A source file's types, tables and helper functions, each of which is written on first use."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...dsl import ir
from ...dsl.types import (
    BOOL,
    F16,
    F32,
    F64,
    Fixed,
    Scalar,
    Struct,
    Type,
    contained,
    members,
    scalar,
)
from ..low import Vector
from .dialects import Dialect
from .names import Names, ascii_name


class Unit:
    """One translation unit. `sections` holds its definitions, each after those that it uses."""

    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self.sections: list[str] = []
        self.pragmas: dict[str, None] = {}  # those that enable the extensions in use
        self._defined: dict[object, str] = {}
        self._tags = Names()
        self._checked: set[Type] = set()
        self._globals: set[str] = set()
        self._fields: dict[Type, dict[str, str]] = {}

    def reserve(self, name: str) -> str:
        """A new name at file scope. It starts with `gk_`, which no name of the user's does in C."""
        unique, number = f"gk_{name}", 1
        while unique in self._globals:
            number += 1
            unique = f"gk_{name}_v{number}"
        self._globals.add(unique)
        return unique

    def define(self, key: object, name: str, write: Callable[[str], str]) -> str:
        """The name of the definition for `key`, which `write(name)` writes on first use.

        Anything that `write` itself defines comes earlier in the file.
        """
        if key not in self._defined:
            unique = self.reserve(name)
            self.sections.append(write(unique))
            self._defined[key] = unique
        return self._defined[key]

    def helper(
        self, name: str, result: str, params: str, body: Callable[[], str], *, cold: bool = False
    ) -> str:
        """A `cold` helper is seldom called, so a copy at each call would only slow the compiler."""
        kind = self.dialect.cold_function if cold else self.dialect.function

        def write(unique: str) -> str:
            lines = "".join(f"    {line}\n" for line in body().strip("\n").split("\n"))
            return f"{kind} {result} {unique}({params}) {{\n{lines}}}"

        return self.define(("helper", name), name, write)

    def enabled(self, name: str) -> str:
        """Returns the name of a built-in, after enabling the extension that it needs, if any."""
        if name in self.dialect.extensions:
            self.pragmas[self.dialect.extensions[name]] = None
        return name

    def type(self, type: Type) -> str:
        if isinstance(type, Vector):
            return f"{self.type(type.item)}{type.width}"
        if type is F16:
            bits = self.dialect.types["u16"]
            return self.define(type, "f16", lambda name: f"typedef {bits} {name};  // its bits")
        if isinstance(type, Scalar) and type.kind != "complex":
            return self.enabled(self.dialect.types[type.name])
        if isinstance(type, Struct):
            if type not in self._defined:
                self._defined[type] = self._struct(type)
            return self._defined[type]
        return self.define(type, ascii_name(repr(type)), lambda name: self._wrapper(type, name))

    def _wrapper(self, type: Type, name: str) -> str:
        """A struct for a complex number, or for a fixed array, since C cannot assign an array."""
        if isinstance(type, Fixed):
            inside = f"{self.type(type.item)} v[{max(type.length, 1)}];"
        else:
            inside = f"{self.type(members(type)[0][1])} real, imag;"
        return f"typedef struct {{ {inside} }} {name};"

    def _struct(self, type: Struct) -> str:
        tag = self._tags.new(type.name)
        name = f"struct {tag}"
        lines = [f"    {self.type(part)} {self.field(type, field)};" for field, part in type.fields]
        self.sections.append("\n".join([f"{name} {{", *lines, "};"]))
        return name

    def check_layout(self, type: Type) -> None:
        """Adds static asserts that C lays out the structs in `type` as NumPy does on the host."""
        for struct in contained(type):
            if not isinstance(struct, Struct) or struct in self._checked:
                continue
            self._checked.add(struct)
            name = self.type(struct)
            tag = name.split()[1]
            checks = {f"{tag}_size": f"sizeof({name}) == {struct.dtype.itemsize}"}
            for k, (field, _) in enumerate(struct.fields[1:], 1):
                offset = self.dialect.offset_of.format(type=name, field=self.field(struct, field))
                checks[f"{tag}_offset{k}"] = f"{offset} == {struct.offset(field)}"
            asserts = (self.dialect.static_assert.format(test=t, name=n) for n, t in checks.items())
            self.sections.append("\n".join(asserts))

    def field(self, type: Type, name: str) -> str:
        if not isinstance(type, Struct):
            return name
        if type not in self._fields:
            names = Names()
            self._fields[type] = {field: names.new(field) for field, _ in type.fields}
        return self._fields[type][name]

    def value(self, type: Type, items: str) -> str:
        """A struct or a fixed array as an expression, from its braces."""
        name = self.type(type)
        if isinstance(type, Struct) and self.dialect.literal_needs_alias:
            # C++ wants a one-word name here, and a variable may hide the tag.
            alias = f"{name.split()[1].rstrip('_')}_value"
            name = self.define(("alias", type), alias, lambda new: f"typedef {name} {new};")
        return self.dialect.literal.format(type=name, items=items)

    def table(self, const: ir.Const) -> str:
        """Names a constant that is kept in the device's memory, so that a subscript may vary."""
        type, braces = self.type(const.type), self.braces(const.type, const.value)
        # Drivers define these macros as calls, which are not allowed in a table's initialiser.
        braces = braces.replace("INFINITY", "(1.0f / 0.0f)").replace("NAN", "(0.0f / 0.0f)")
        name = f"table_{ascii_name(const.name)}".rstrip("_")
        return self.define(
            const, name, lambda new: f"{self.dialect.table} {type} {new} = {braces};"
        )

    def braces(self, type: Type, value: Any) -> str:
        if not isinstance(value, tuple):
            assert isinstance(type, Scalar)
            return self.number(type, value)
        if type.dtype.itemsize > 64 and set(repr(value)) <= set("(), 0.False"):
            return "{0}"
        parts = zip(members(type), value, strict=True)
        inside = ", ".join(self.braces(part, item) for (_, part), item in parts)
        return f"{{{{{inside}}}}}" if isinstance(type, Fixed) else f"{{{inside}}}"

    def number(self, type: Scalar, value: Any) -> str:
        self.type(type)
        if type is BOOL:
            return "true" if value else "false"
        if type is F16:
            return hex(np.float16(value).view(np.uint16))
        if type.is_integer:
            suffix = "U" * (type.kind == "uint" and type.bits >= 32)
            suffix += self.dialect.long_suffix * (type.bits == 64)
            lowest = type.bits >= 32 and value < 0 and value == type.limits[0]
            return f"({value + 1}{suffix} - 1)" if lowest else f"{value}{suffix}"
        suffix = "f" * (type is F32)
        if math.isfinite(value):
            # NumPy prints the shortest digits that give the same number back.
            return f"{type.dtype.type(value)!s}{suffix}"
        sign = "-" * (math.copysign(1, value) < 0)
        if self.dialect.names_infinity:
            return sign + "(double)" * (type is F64) + ("NAN" if math.isnan(value) else "INFINITY")
        # NVRTC has no header that names these.
        word = scalar("uint", type.bits)
        bits = hex(type.dtype.type(abs(value)).view(word.dtype))
        meaning = f"__builtin_bit_cast({self.type(type)}, {bits}U{'LL' * (type is F64)})"
        name = f"{'nan' if math.isnan(value) else 'inf'}_{type.name}"
        return sign + self.define(name, name, lambda new: f"#define {new} {meaning}")
