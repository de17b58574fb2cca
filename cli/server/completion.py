"""What may be typed at the cursor. The cursor's line is usually broken, so it is read as text."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from ...dsl import syntax
from ...dsl.checker.expressions import OF_ARRAYS
from ...dsl.checker.precision import TYPES, fixed_shape
from ...dsl.checker.values import Array, Builtin, Place, Record, Value
from ...dsl.span import Span
from ...dsl.types import members
from ...runtime import LIBRARY, cache
from . import meaning, wording
from .analysis import Analysis
from .repair import UNKNOWN, repaired, stand_in

Kind = Literal["Variable", "Field", "Function", "Struct", "Class", "Constant", "Module", "Keyword"]
Analyse = Callable[[str], Analysis]

_DECLARING = ("kernel", "def", "struct", "const", "uniform", "from")
_STARTING = ("for", "if", "elif", "else", "while", "return", "break", "continue", "pass", "assert")
_INSIDE = ("and", "or", "not", "in", "is", "if", "else", "True", "False", "None")
# Comments and strings. One that is not closed runs to the end of its line, or of the text.
_PROSE = re.compile(
    r"""\#[^\n]*|(?P<q>\"{3}|'{3})(?:\\.|.)*?(?P<a>(?P=q)|\Z)"""
    r"""|(?P<r>["'])(?:\\.|[^\n])*?(?P<b>(?P=r)|$)""",
    re.DOTALL | re.MULTILINE,
)


@dataclass(frozen=True)
class Choice:
    label: str
    kind: Kind
    detail: str | None = None
    doc: str | None = None


def choices(analysis: Analysis, line: int, column: int, analyse: Analyse) -> list[Choice]:
    """The completions, innermost scope first. `analyse` checks an edited copy of this file."""
    lines = list(analysis.written.lines)
    lines += [""] * (line - len(lines))
    before = lines[line - 1][: column - 1]
    code = _code("\n".join([*lines[: line - 1], before]))
    if code is None:
        return []
    stem = re.sub(r"\w*$", "", before)
    if before[len(stem) :][:1].isdigit():
        return []
    if found := re.fullmatch(r"from\s+((?:\w+\.)*)", stem):
        return list(_modules(analysis, found[1]))
    statement = _statement(code)
    if found := re.match(r"from\s+([\w.]+)\s+(import\b)?", statement):
        return list(_exports(analysis, found[1])) if found[2] else [Choice("import", "Keyword")]
    if stem.endswith("."):
        return _members(lines, line, stem[:-1], analyse)
    if not stem and "\n" not in statement:
        return [Choice(word, "Keyword") for word in _DECLARING]
    # Put a valid statement on the line, so that the parser places it in the right block.
    if stem[:1].isspace() and "\n" not in statement:
        lines[line - 1] = stand_in(lines, line - 1)
        analysis = analyse("\n".join(lines))
    in_heading = bool(re.match(r"(kernel|def)\b", statement))
    words = ("mut", "const") if in_heading else _INSIDE if stem.strip() else _STARTING
    found_names = [*_names(analysis, line), *(Choice(word, "Keyword") for word in words)]
    if in_heading:
        found_names = [c for c in found_names if c.kind not in ("Function", "Variable")]
    unique: dict[str, Choice] = {}
    for choice in found_names:
        unique.setdefault(choice.label, choice)
    return list(unique.values())


def _code(text: str) -> str | None:
    """The text without its comments and strings, or None if it ends inside one."""
    for found in _PROSE.finditer(text):
        if found.end() == len(text) and not (found["a"] or found["b"]):
            return None
    return _PROSE.sub("", text)


def _statement(code: str) -> str:
    """The last line of the code, with the earlier ones that its open brackets start on."""
    lines = code.split("\n")
    start, closed = len(lines) - 1, 0
    for row in reversed(range(len(lines))):
        for character in reversed(lines[row]):
            closed += (character in ")]") - (character in "([")
            if closed < 0:
                start, closed = row, 0
        if re.match(r"\w", lines[row]) and row < len(lines) - 1:
            break
    return "\n".join(lines[start:])


def _declared(name: str, node: syntax.Declaration) -> Choice:
    kinds: dict[type, Kind] = {
        syntax.Definition: "Function",
        syntax.Struct: "Struct",
        syntax.Constant: "Constant",
    }
    kind = kinds.get(type(node), "Variable")
    return Choice(name, kind, wording.heading(node), getattr(node, "doc", None))


def _names(analysis: Analysis, line: int) -> Iterator[Choice]:
    here = Span(analysis.source, line, 1, line, 1)
    for name, binding in analysis.bindings(line).items():
        if binding.kind != "local" or binding.node.span.line < line:
            found = meaning.of_name(analysis, syntax.Name(here, name))
            kind: Kind = "Class" if binding.kind == "type parameter" else "Variable"
            yield Choice(name, kind, found.code if found else None)
    for name in (*analysis.module.names, *sorted(analysis.loader.visible_names(analysis.module))):
        if entry := analysis.entry(name):
            yield _declared(name, entry.node)
        else:
            value = analysis.value_of(name)
            kind = "Function" if isinstance(value, Builtin) else "Constant"
            kind = "Class" if isinstance(value, TYPES) else kind
            yield Choice(name, kind, *wording.builtin(name, value))


def _modules(analysis: Analysis, package: str) -> Iterator[Choice]:
    if package == "std.":
        folder = LIBRARY
    else:
        yield from [Choice("std", "Module", "the standard library")] * (not package)
        if analysis.path is None:
            return
        folder = analysis.path.parent.joinpath(*package.split("."))
    found = {path.stem for path in folder.glob("*.gk") if path != analysis.path}
    if package == "std.":
        found = {name for name in found if not name.startswith("_")}
    else:
        found |= {path.parent.name for path in folder.glob("*/*.gk")}
    yield from (Choice(name, "Module") for name in sorted(found) if name.isidentifier())


def _exports(analysis: Analysis, title: str) -> Iterator[Choice]:
    source = analysis.read_module(title)
    for node in repaired(source, cache.folder())[1].declarations if source else ():
        private = node.name.startswith("_") and title.startswith("std.")
        if not private and not isinstance(node, syntax.Import):
            yield _declared(node.name, node)


def _owner(text: str) -> str:
    """The names, subscripts and calls at the end of a text, such as `a[i + 1].b`."""
    depth, start = 0, len(text)
    while start:
        character = text[start - 1]
        depth += (character in ")]") - (character in "([")
        in_name = character == "." or f"_{character}".isidentifier()
        if depth < 0 or not (depth or in_name or character in "(["):
            break
        start -= 1
    return text[start:]


def _members(lines: list[str], line: int, before: str, analyse: Analyse) -> list[Choice]:
    """The completions after a dot. The checker finds the type of the expression before the dot.

    That expression is tried on a line of its own first, and then within its original line.
    """
    owner, row = _owner(before), line - 1
    if not owner or owner[0].isdigit():
        return []
    probe = f"{owner}.{UNKNOWN}"
    after = re.sub(r"^\w*", "", lines[row][len(before) + 1 :])
    for text in (stand_in(lines, row, probe), f"{before}.{UNKNOWN}{after}"):
        analysis = analyse("\n".join([*lines[:row], text, *lines[line:]]))
        for node in syntax.walk(analysis.file.declarations):
            if isinstance(node, syntax.Attribute) and node.name.id == UNKNOWN:
                for seen in analysis.seen(node.value):
                    return list(_attributes(analysis, seen.value))
    return []


def _attributes(analysis: Analysis, value: Value) -> Iterator[Choice]:
    if isinstance(value, Record):
        yield from (Choice(name, "Field", str(item)) for name, item in value.fields.items())
    type = meaning.element_type(value)
    declared = {field.name: field for field in meaning.declared_fields(analysis, type)}
    fields = {str(name): part for name, part in members(type)} if type else {}
    for name, part in fields.items():
        detail = wording.parameter(declared[name]) if name in declared else f"{name}: {part}"
        yield Choice(name, "Field", detail)
    if isinstance(value, Array) or (isinstance(value, Place) and fixed_shape(value.dtype)):
        yield from (Choice(name, "Field") for name in OF_ARRAYS if name not in fields)
