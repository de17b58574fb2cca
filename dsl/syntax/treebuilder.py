"""Builds the syntax tree. `TreeBuilder` has a method for each rule of grammar.lark, named after it.

A method gets the rule's `parts`: its tokens, the results of its inner rules, and None for each
optional part that is missing.
"""

from __future__ import annotations

import ast
import inspect
import re
import warnings
from itertools import pairwise
from typing import Any

from .. import syntax as s
from ..errors import CompileError, Diagnostic
from ..span import Span
from .lexer import Token


def _error(span: Span, message: str, help: str | None = None) -> CompileError:
    return CompileError([Diagnostic(span, message, help)])


def _nodes(parts: list[Any]) -> tuple[Any, ...]:
    return tuple(part for part in parts if part is not None and not isinstance(part, Token))


def _after(parts: list[Any], kind: str) -> Any:
    """The part that follows the first token of this kind, or None if there is no such token."""
    found = (k for k, part in enumerate(parts) if isinstance(part, Token) and part.kind == kind)
    return next((parts[k + 1] for k in found), None)


def _names(parts: list[Any]) -> list[Token]:
    return [part for part in parts if isinstance(part, Token) and part.kind == "NAME"]


def _distinct(named: list[tuple[str, Span]], what: str) -> None:
    seen = set()
    for name, span in named:
        if name in seen:
            raise _error(span, f"duplicate {what} `{name}`")
        seen.add(name)


def _split_doc(body: s.Block) -> tuple[str | None, s.Block]:
    match body[0]:
        case s.Evaluate(value=s.Literal(value=str(text))):
            return inspect.cleandoc(text), body[1:]
    return None, body


def _target(node: s.Expr) -> s.Expr:
    if isinstance(node, s.Tuple | s.List):
        return s.Tuple(node.span, tuple(map(_target, node.items)))
    if not isinstance(node, s.Name | s.Subscript | s.Attribute):
        raise _error(node.span, "cannot assign to this expression")
    return node


def _literal(token: Token, what: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(token.text)
    except (SyntaxError, ValueError):
        raise _error(token.span, f"this is not a valid {what}") from None


class TreeBuilder:
    def docstring(self, span: Span, parts: list[Any]) -> str:
        return inspect.cleandoc(parts[0].value)

    def definition(self, span: Span, parts: list[Any]) -> list[s.Declaration]:
        start = next(k for k, part in enumerate(parts) if isinstance(part, Token))
        word, name, type_params, _, params = parts[start : start + 5]
        doc, body = _split_doc(parts[-1])
        head = (name.span, name.text, word.kind == "kernel", tuple(parts[:start]))
        result = _after(parts, "->")
        return [s.Definition(*head, type_params or (), params or (), result, doc, body)]

    def decorator(self, span: Span, parts: list[Any]) -> Any:
        return parts[1]

    def type_params(self, span: Span, parts: list[Any]) -> tuple[str, ...]:
        _distinct([(name.text, name.span) for name in _names(parts)], "type parameter")
        return tuple(name.text for name in _names(parts))

    def params(self, span: Span, parts: list[Any]) -> tuple[s.Param, ...]:
        params = _nodes(parts)
        for before, param in pairwise(params):
            if before.default is not None and param.default is None:
                message = f"`{param.name}` needs a default, as the parameter before it has one"
                raise _error(param.span, message)
        return params

    def param(self, span: Span, parts: list[Any]) -> s.Param:
        name, annotation = parts[0], _after(parts, ":")
        if annotation is None:
            help = f"annotate it, as in `{name.text}: real` or `{name.text}: real[n]`"
            raise _error(name.span, f"the parameter `{name.text}` needs a type", help)
        return s.Param(
            name.span, name.text, annotation[-1], _after(parts, "="), len(annotation) > 1
        )

    def annotation(self, span: Span, parts: list[Any]) -> list[Any]:
        return parts

    def struct(self, span: Span, parts: list[Any]) -> list[s.Declaration]:
        name = parts[1]
        doc, body = _split_doc(parts[-1])
        fields = []
        for line in body:
            if isinstance(line, s.Annotated):
                field = line.target
                fields.append(s.Param(field.span, field.id, line.annotation, line.value))
            elif line != s.Jump(span, "pass"):
                raise _error(line.span, "a struct holds only fields, such as `x: real`")
        if not fields:
            raise _error(name.span, f"the struct `{name.text}` needs at least one field")
        return [s.Struct(name.span, name.text, parts[2] or (), doc, tuple(fields))]

    def constant(self, span: Span, parts: list[Any]) -> list[s.Declaration]:
        return [s.Constant(parts[1].span, parts[1].text, _after(parts, ":"), _after(parts, "="))]

    def uniform(self, span: Span, parts: list[Any]) -> list[s.Declaration]:
        return [s.Uniform(parts[1].span, parts[1].text, _after(parts, ":"), _after(parts, "="))]

    def import_from(self, span: Span, parts: list[Any]) -> list[s.Declaration]:
        module, aliases = _nodes(parts)
        return [s.Import(names[0].span, names[-1].text, module, names[0].text) for names in aliases]

    def module(self, span: Span, parts: list[Any]) -> s.Name:
        return s.Name(span, "".join(part.text for part in parts))

    def alias(self, span: Span, parts: list[Any]) -> list[Token]:
        return _names(parts)

    def suite(self, span: Span, parts: list[Any]) -> s.Block:
        return tuple(stmt for line in _nodes(parts) for stmt in line)

    def line(self, span: Span, parts: list[Any]) -> s.Block:
        return _nodes(parts)

    aliases = line

    def if_stmt(self, span: Span, parts: list[Any]) -> s.Block:
        nodes = _nodes(parts)
        branches = tuple(zip(nodes[::2], nodes[1::2], strict=False))
        return (s.If(between(span, parts[2].span), branches, nodes[-1] if len(nodes) % 2 else ()),)

    def while_stmt(self, span: Span, parts: list[Any]) -> s.Block:
        return (s.While(between(span, parts[2].span), parts[1], parts[3]),)

    def for_stmt(self, span: Span, parts: list[Any]) -> s.Block:
        return (s.For(between(span, parts[4].span), _target(parts[1]), parts[3], parts[5]),)

    def expression_stmt(self, span: Span, parts: list[Any]) -> s.Stmt:
        return s.Evaluate(span, parts[0])

    def assign(self, span: Span, parts: list[Any]) -> s.Stmt:
        return s.Assign(span, tuple(map(_target, parts[:-1:2])), parts[-1])

    def annotated(self, span: Span, parts: list[Any]) -> s.Stmt:
        if not isinstance(parts[0], s.Name):
            raise _error(parts[0].span, "only a name can be annotated")
        return s.Annotated(span, parts[0], parts[2], _after(parts, "="))

    def augmented(self, span: Span, parts: list[Any]) -> s.Stmt:
        if isinstance(_target(parts[0]), s.Tuple):
            raise _error(parts[0].span, f"`{parts[1].kind}` takes one target")
        return s.Augmented(span, parts[0], parts[1].kind[:-1], parts[2])

    def return_stmt(self, span: Span, parts: list[Any]) -> s.Stmt:
        return s.Return(span, parts[1])

    def assert_stmt(self, span: Span, parts: list[Any]) -> s.Stmt:
        return s.Assert(span, parts[1], _after(parts, ","))

    def raise_stmt(self, span: Span, parts: list[Any]) -> s.Stmt:
        return s.Raise(span, parts[1])

    def jump(self, span: Span, parts: list[Any]) -> s.Stmt:
        return s.Jump(span, parts[0].kind)

    def conditional(self, span: Span, parts: list[Any]) -> s.Expr:
        return s.Conditional(span, *parts[::2])

    def logic(self, span: Span, parts: list[Any]) -> s.Expr:
        return s.Logic(span, parts[1].kind, _nodes(parts))

    def unary(self, span: Span, parts: list[Any]) -> s.Expr:
        return s.Unary(span, parts[0].kind, parts[1])

    def compare(self, span: Span, parts: list[Any]) -> s.Expr:
        return s.Compare(span, _nodes(parts[::2]), _nodes(parts[1::2]))

    def relation(self, span: Span, parts: list[Any]) -> str:
        return " ".join(part.kind for part in parts)

    def chain(self, span: Span, parts: list[Any]) -> s.Expr:
        return s.Chain(span, _nodes(parts), tuple(part.kind for part in parts[1::2]))

    exponent = chain

    def call(self, span: Span, parts: list[Any]) -> s.Expr:
        return s.Call(span, parts[0], *(parts[2] or ((), ())))

    def arguments(self, span: Span, parts: list[Any]) -> Any:
        nodes = _nodes(parts)
        count = next((k for k, n in enumerate(nodes) if isinstance(n, s.Keyword)), len(nodes))
        for node in nodes[count:]:
            if not isinstance(node, s.Keyword):
                raise _error(node.span, "a positional argument cannot follow a keyword argument")
        _distinct([(node.name, node.span) for node in nodes[count:]], "argument")
        return nodes[:count], nodes[count:]

    def keyword(self, span: Span, parts: list[Any]) -> s.Keyword:
        return s.Keyword(span, parts[0].text, parts[2])

    def subscript(self, span: Span, parts: list[Any]) -> s.Expr:
        return s.Subscript(span, parts[0], _nodes(parts[1:]))

    def slice_item(self, span: Span, parts: list[Any]) -> s.Expr:
        return s.Slice(span, parts[0], parts[2], parts[4] if len(parts) > 4 else None)

    def attribute(self, span: Span, parts: list[Any]) -> s.Expr:
        return s.Attribute(span, parts[0], s.Name(parts[2].span, parts[2].text))

    def name(self, span: Span, parts: list[Any]) -> s.Expr:
        return s.Name(span, parts[0].text)

    def number(self, span: Span, parts: list[Any]) -> s.Expr:
        value = _literal(parts[0], "number")
        if isinstance(value, int) and value.bit_length() > s.MOST_LITERAL_BITS:
            raise _error(span, "this integer is too large for any type")
        return s.Literal(span, value)

    def strings(self, span: Span, parts: list[Any]) -> s.Expr:
        for part in parts:
            if set(part.text[: part.text.index(part.text[-1])].lower()) & {"f", "b"}:
                help = 'pass values as arguments, as in `print("x =", x)`'
                raise _error(part.span, "f-strings and byte strings are not part of gk", help)
        text = "".join(_literal(part, "string") for part in parts)
        # A NUL would end the string in C, and UTF-8 cannot encode a surrogate.
        if found := re.search("[\0\ud800-\udfff]", text):
            raise _error(span, f"a string cannot hold the character U+{ord(found[0]):04X}")
        return s.Literal(span, text)

    def singleton(self, span: Span, parts: list[Any]) -> s.Expr:
        return s.Literal(span, ast.literal_eval(parts[0].text))

    def parentheses(self, span: Span, parts: list[Any]) -> Any:
        if parts[1] is None or isinstance(parts[1], s.Tuple):
            return s.Tuple(span, parts[1].items if parts[1] else ())
        return parts[1]

    def brackets(self, span: Span, parts: list[Any]) -> s.Expr:
        return s.List(span, _nodes(parts))

    def commas(self, span: Span, parts: list[Any]) -> s.Expr:
        return s.Tuple(span, _nodes(parts))


def between(first: Span, last: Span) -> Span:
    return Span(first.source, first.line, first.column, last.end_line, last.end_column)
