"""What the text at a position is, and where that is defined: hover and go-to-definition."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...dsl import ir, syntax
from ...dsl.checker.precision import computed, element_dtype
from ...dsl.checker.values import Array, Builtin, Def, Place, Value
from ...dsl.span import Span
from ...dsl.types import Struct, Type
from ...runtime import cache
from . import scopes, wording
from .analysis import Analysis
from .repair import UNKNOWN, repaired

_LONGEST_SHOWN = 60  # characters of an expression


@dataclass(frozen=True)
class Meaning:
    span: Span
    code: str
    doc: str | None = None
    defined: Span | None = None


def element_type(value: Value) -> Type | None:
    """The type whose fields follow a dot."""
    if isinstance(value, Place | Array):
        return computed(element_dtype(value.dtype))
    return ir.element_of(value.type) if isinstance(value, ir.Expr) else None


def _holds(span: Span, line: int, column: int) -> bool:
    return (span.line, span.column) <= (line, column) < (span.end_line, span.end_column)


def _in_name(text: str, index: int) -> bool:
    return 0 <= index < len(text) and f"_{text[index]}".isidentifier()


def at(analysis: Analysis, line: int, column: int, *, caret: bool = False) -> Meaning | None:
    """What is at a position. A `caret` is between characters: just after a name, it means that."""
    text = "".join(analysis.written.lines[line - 1 : line])
    if _in_name(text, column - 2) and not _in_name(text, column - 1):
        column -= caret or not text[column - 1 : column].strip()
    if text != "".join(analysis.source.lines[line - 1 : line]):
        return _in_broken_line(analysis, text, line, column)
    nodes = [n for n in syntax.walk(analysis.file.declarations) if _holds(n.span, line, column)]
    imports = (n for n in analysis.file.declarations if isinstance(n, syntax.Import))
    for node in imports:
        if _holds(node.module.span, line, column):
            return _module(analysis, node.module)
    match nodes[::-1]:
        case [syntax.Name() as name, syntax.Attribute() as whole, *_] if name is whole.name:
            return _field(analysis, whole)
        case [syntax.Name() as name, *_]:
            return of_name(analysis, name)
        case [syntax.Keyword() as keyword, syntax.Call() as call, *_]:
            return _keyword(analysis, call, keyword)
        case [syntax.Param() as param, *_]:
            return Meaning(param.span, wording.parameter(param), defined=param.span)
        case [syntax.Declaration() as declared, *_]:
            return of_global(analysis, syntax.Name(declared.span, declared.name))
        case [syntax.Expr() as expr, *_]:
            return _typed(analysis, expr)
    for binding in analysis.bindings(line).values():
        if _holds(binding.node.span, line, column):
            return of_name(analysis, syntax.Name(binding.node.span, binding.name))
    return None


def _in_broken_line(analysis: Analysis, text: str, line: int, column: int) -> Meaning | None:
    """For a line that does not parse: finds the name in the text, and looks it up in scope."""
    start = stop = min(column - 1, len(text))
    while _in_name(text, start - 1):
        start -= 1
    while _in_name(text, stop):
        stop += 1
    if start == stop or text[:start].rstrip().endswith("."):
        return None
    span = Span(analysis.written, line, start + 1, line, stop + 1)
    return of_name(analysis, syntax.Name(span, text[start:stop]))


def _types(analysis: Analysis, node: syntax.Node) -> str:
    named = analysis.bindings(node.span.line)
    texts = (wording.type_text(seen.cx, seen.value, named) for seen in analysis.seen(node))
    return " | ".join(dict.fromkeys(texts))


def _assumption(analysis: Analysis, line: int) -> str | None:
    owner = scopes.owner_at(analysis.file, line)
    if owner is None or owner.name not in analysis.assumed:
        return None
    types = [f"`{name} = {analysis.assumed[owner.name]}`" for name in owner.type_params]
    return f"With {', '.join(types) or 'sample arguments'}; nothing here calls `{owner.name}`."


def _typed(analysis: Analysis, node: syntax.Expr) -> Meaning | None:
    if not (types := _types(analysis, node)):
        return None
    short = len(node.text) <= _LONGEST_SHOWN and not isinstance(node, syntax.Literal)
    code = f"{node.text}: {types}" if short else types
    return Meaning(node.span, code, _assumption(analysis, node.span.line))


def of_name(analysis: Analysis, name: syntax.Name) -> Meaning | None:
    binding = analysis.bindings(name.span.line).get(name.id)
    if binding is None:
        return of_global(analysis, name)
    code, doc = f"{name.id}: {'type' if binding.kind == 'type parameter' else 'int'}", None
    if isinstance(binding.node, syntax.Param):
        code = wording.parameter(binding.node)
    elif binding.kind == "local":
        types = _types(analysis, name) or _types(analysis, binding.node)
        code = f"{name.id}: {types}" if types else name.id
        doc = _assumption(analysis, name.span.line) if types else None
    return Meaning(name.span, code, doc, binding.node.span)


def of_global(analysis: Analysis, name: syntax.Name) -> Meaning | None:
    entry, value = analysis.entry(name.id), analysis.value_of(name.id)
    if entry is not None:
        code, doc = wording.declaration(entry.node)
        if isinstance(value, Builtin):  # `min` and `max` are built in for several operands
            doc = f"{doc}\n\nWith several operands, it is elementwise."
        return Meaning(name.span, code, doc, entry.node.span)
    if value is None or name.id == UNKNOWN:
        return None
    return Meaning(name.span, *wording.builtin(name.id, value))


def _module(analysis: Analysis, title: syntax.Name) -> Meaning | None:
    source = analysis.read_module(title.id)
    if source is None:
        return None
    doc = repaired(source, cache.folder())[1].doc
    return Meaning(title.span, f"module {title.id}", doc, Span(source, 1, 1, 1, 1))


def declared_fields(analysis: Analysis, type: Type | None) -> Iterator[syntax.Param]:
    if isinstance(type, Struct) and type in analysis.world.structs:
        yield from analysis.world.structs[type].node.fields


def _field(analysis: Analysis, node: syntax.Attribute) -> Meaning | None:
    types = [element_type(seen.value) for seen in analysis.seen(node.value)]
    fields = (field for type in types for field in declared_fields(analysis, type))
    field = next((field for field in fields if field.name == node.name.id), None)
    found = _typed(analysis, node)
    if field is not None:
        found = replace(found or Meaning(node.span, wording.parameter(field)), defined=field.span)
    return replace(found, span=node.name.span) if found else None


def _keyword(analysis: Analysis, call: syntax.Call, keyword: syntax.Keyword) -> Meaning | None:
    callee = call.function.value if isinstance(call.function, syntax.Subscript) else call.function
    entry = analysis.entry(callee.id) if isinstance(callee, syntax.Name) else None
    passed = [s.value.node for s in analysis.seen(callee) if isinstance(s.value, Def)]
    node = passed[0] if passed else entry and entry.node
    for param in getattr(node, "params", None) or getattr(node, "fields", ()):
        if param.name == keyword.name:
            start = keyword.span
            span = replace(start, end_line=start.line, end_column=start.column + len(param.name))
            return Meaning(span, wording.parameter(param), defined=param.span)
    return None
