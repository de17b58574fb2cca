"""Which local a name means. This reads only syntax, so it works in code that does not check."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from ...dsl import syntax
from ...dsl.span import Span

Owner = syntax.Definition | syntax.Struct


@dataclass(frozen=True)
class Binding:
    """`node` is where the name is first bound. It is in scope from there to the line `last`."""

    name: str
    kind: Literal["type parameter", "parameter", "size", "index", "local"]
    node: syntax.Node
    last: int


def last_line(node: syntax.Node) -> int:
    return max(part.span.end_line for part in syntax.walk(node))


def owner_at(file: syntax.File, line: int) -> Owner | None:
    """The definition or struct that a line belongs to, or that it comes after."""
    before = [node for node in file.declarations if node.span.line <= line]
    return before[-1] if before and isinstance(before[-1], Owner) else None


def assigned(node: syntax.Node) -> list[syntax.Name]:
    """The names that a statement assigns to."""
    if isinstance(node, syntax.Assign):
        return [name for target in node.targets for name in syntax.target_names(target)]
    if isinstance(node, syntax.Annotated | syntax.Augmented):
        return list(syntax.target_names(node.target))
    return []


def _sizes(annotation: syntax.Expr | None, taken: Container[str]) -> Iterator[syntax.Name]:
    """The names in an annotation's brackets that are not in `taken`. Those are new sizes."""
    for node in syntax.walk(annotation):
        inside = list(syntax.walk(node.items)) if isinstance(node, syntax.Subscript) else []
        skipped = [n.function for n in inside if isinstance(n, syntax.Call)]
        skipped += [n.name for n in inside if isinstance(n, syntax.Attribute)]
        for name in inside:
            if isinstance(name, syntax.Name) and name.id not in taken and name not in skipped:
                yield name


def _type_parameter(owner: Owner, name: str) -> syntax.Name:
    """Finds a type parameter in the source text, since the syntax tree has no span for it."""
    span = owner.span
    found = re.compile(rf"\b{re.escape(name)}\b").search(span.text, span.end_column - 1)
    if found:
        span = Span(span.source, span.line, found.start() + 1, span.line, found.end() + 1)
    return syntax.Name(span, name)


def bindings(owner: Owner, outer: Container[str]) -> list[Binding]:
    """Every name that `owner` binds, in source order. Names in `outer` cannot be new sizes."""
    end = 2**31
    found = [
        Binding(name, "type parameter", _type_parameter(owner, name), end)
        for name in owner.type_params
    ]
    if isinstance(owner, syntax.Struct):
        return found
    found += [Binding(param.name, "parameter", param, end) for param in owner.params]

    def bind_new(names: Iterable[syntax.Name], kind: Literal["size", "local"], last: int) -> None:
        for name in names:
            if not any(b.name == name.id and name.span.line <= b.last for b in found):
                found.append(Binding(name.id, kind, name, last))

    def visit(block: syntax.Block, last: int) -> None:
        for node in block:
            if isinstance(node, syntax.Annotated):
                bind_new(_sizes(node.annotation, outer), "size", last)
            bind_new(assigned(node), "local", last)
            if isinstance(node, syntax.For):
                stop = last_line(node)
                found.extend(
                    Binding(n.id, "index", n, stop) for n in syntax.target_names(node.target)
                )
                # What a parallel loop first assigns is private to it.
                visit(node.body, stop if "parallel" in node.over.called else last)
            elif isinstance(node, syntax.While):
                visit(node.body, last)
            elif isinstance(node, syntax.If):
                for body in (*(body for _, body in node.branches), node.otherwise):
                    visit(body, last)

    for annotation in (*(param.annotation for param in owner.params), owner.result):
        bind_new(_sizes(annotation, outer), "size", end)
    visit(owner.body, end)
    return found


def visible(found: list[Binding], line: int) -> dict[str, Binding]:
    """The innermost binding of each name that is in scope on a line."""
    whole_body = ("type parameter", "parameter")
    return {
        b.name: b for b in found if (b.kind in whole_body or b.node.span.line <= line <= b.last)
    }
