"""A C header for a module: its structs, and how to launch its entry points."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence

from ...dsl import ir
from ...dsl.types import Fixed, Scalar, Struct, Type, contained
from ..c.names import Names, paragraph
from ..plan import FAULT_WORDS, Argument, Faults, FirstFailure, Pointer, Spilled, Value, Variant

_SCALARS = {"bool": "bool", "f16": "uint16_t", "f32": "float", "f64": "double"}
_PROLOGUE = """\
#include <assert.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// f16 values are held as their bits.
typedef struct { float real, imag; } gk_c64;
typedef struct { double real, imag; } gk_c128;
"""


def header(
    structs: Sequence[Struct],
    variants: Sequence[Variant],
    remarks: Sequence[str],
    describe: Callable[[ir.Expr], str],
) -> str:
    """The header's text. `describe` writes a host expression in terms of a kernel's parameters."""
    arguments = [a for variant in variants for entry in variant.entries for a in entry.arguments]
    types = [*structs, *(type for argument in arguments for type in _types(argument))]
    used = dict.fromkeys(t for type in types for t in contained(type) if isinstance(t, Struct))
    names = Names(for_devices=False)
    tags: dict[Type, str] = {struct: names.new(struct.name) for struct in used}
    parts = [_struct(struct, tags) for struct in used]
    for variant in variants:
        scratch = {buffer: describe(count) for buffer, count in variant.scratch}
        for entry in variant.entries:
            grid = ", ".join(map(describe, entry.grid))
            lines = [f"{entry.name}: groups of {entry.threads} threads, in a grid of ({grid})"]
            for name, argument in zip(entry.argument_names, entry.arguments, strict=True):
                lines.append(f"  {_argument(name, argument, tags, scratch, describe)}")
            parts.append("\n".join(map(paragraph, lines)))
    text = "\n\n".join(parts)
    guard = f"GK_HEADER_{hashlib.sha256(text.encode()).hexdigest()[:12].upper()}"
    shared = f"#ifndef GK_HEADER_TYPES\n#define GK_HEADER_TYPES\n{_PROLOGUE}#endif"
    top = "\n".join([*map(paragraph, remarks), f"#ifndef {guard}", f"#define {guard}"])
    return f"{top}\n\n{shared}\n\n{text}\n\n#endif\n"


def _types(argument: Argument) -> Iterator[Type]:
    if isinstance(argument, Pointer):
        yield argument.buffer.type
    elif isinstance(argument, Value):
        yield argument.expr.type
    elif isinstance(argument, Spilled):
        yield from (expr.type for expr, _ in argument.values)


def _declare(type: Type, name: str, tags: dict[Type, str]) -> str:
    if isinstance(type, Fixed):
        return _declare(type.item, f"{name}[{type.length}]", tags)
    if isinstance(type, Scalar):
        other = f"gk_{type.name}" if type.kind == "complex" else f"{type.kind}{type.bits}_t"
        return f"{_SCALARS.get(type.name, other)} {name}"
    return f"struct {tags[type]} {name}"


def _struct(struct: Struct, tags: dict[Type, str]) -> str:
    tag, names = tags[struct], Names(for_devices=False)
    fields = {field: names.new(field) for field, _ in struct.fields}
    tests = [f"sizeof({tag}) == {struct.dtype.itemsize}"]
    tests += (
        f"offsetof({tag}, {name}) == {struct.offset(field)}" for field, name in fields.items()
    )
    members = (f"    {_declare(type, fields[field], tags)};" for field, type in struct.fields)
    asserts = (f'static_assert({test}, "the layout of {tag}");' for test in tests)
    return "\n".join([f"typedef struct {tag} {{", *members, f"}} {tag};", *asserts])


def _argument(
    name: str,
    argument: Argument,
    tags: dict[Type, str],
    scratch: dict[ir.Buffer, str],
    describe: Callable[[ir.Expr], str],
) -> str:
    match argument:
        case Pointer(buffer) if buffer in scratch:
            return f"{_declare(buffer.type, f'*{name}', tags)}: scratch of {scratch[buffer]}"
        case Pointer(buffer):
            return _declare(buffer.type, f"*{name}", tags)
        case Value(expr) if describe(expr) == name:
            return _declare(expr.type, name, tags)
        case Value(expr):
            return f"{_declare(expr.type, name, tags)} = {describe(expr)}"
        case Spilled(values):
            held = ", ".join(f"{describe(expr)} at byte {at}" for expr, at in values)
            return f"char *{name}: {held}"
        case Faults():
            return f"int64_t *{name}: {FAULT_WORDS} zeros; the first is not zero after a failure"
    assert isinstance(argument, FirstFailure)
    return f"int32_t {name} = 0"
