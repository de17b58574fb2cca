"""The syntax tree. `parser` builds it, from the tokens of `lexer`.

Two expressions are equal if they are written alike, wherever they stand. Nothing changes a node,
but the classes are not frozen, because defining frozen dataclasses would slow every import of gk.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from types import EllipsisType

from ..span import Span

DEEPEST = 100  # levels of brackets, blocks or calls
TOO_DEEP = f"this is past the limit of {DEEPEST} levels of nesting"
MOST_LITERAL_BITS = 14_000  # Python refuses to print a longer integer
# Matches what must go when lines are joined: a comment or a final backslash. It matches a string
# too, as group 1, so that a `#` inside one is kept.
_LINE_END = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|#.*|\\\s*$""")


@dataclass(repr=False)
class Node:
    span: Span = field(compare=False)

    @property
    def text(self) -> str:
        """The node as written, on one line."""
        span = self.span
        lines = span.source.lines[span.line - 1 : span.end_line]
        lines[-1] = lines[-1][: span.end_column - 1]
        lines[0] = lines[0][span.column - 1 :]
        lines[:-1] = (_LINE_END.sub(r"\1", line) for line in lines[:-1])
        return " ".join(line.strip() for line in lines)

    @cached_property
    def called(self) -> frozenset[str]:
        """The names in the callee of each call in here: `f`, `g` and `k` for `(f, g)[k](x)`."""
        callees = tuple(node.function for node in walk(self) if isinstance(node, Call))
        return frozenset(node.id for node in walk(callees) if isinstance(node, Name))

    @cached_property
    def choosers(self) -> frozenset[str]:
        """The names of functions whose result is then called, as `pick` is in `pick()(a)`."""
        callees = (node.function for node in walk(self) if isinstance(node, Call))
        return frozenset(name for callee in callees for name in callee.called)


def walk(tree: object) -> Iterator[Node]:
    """Every node under `tree`, in source order."""
    stack = [tree]
    while stack:
        item = stack.pop()
        if isinstance(item, Node):
            yield item
            stack += reversed(vars(item).values())
        elif isinstance(item, tuple):
            stack += reversed(item)


class Expr(Node):
    pass


@dataclass(repr=False)
class Name(Expr):
    id: str


@dataclass(repr=False)
class Literal(Expr):
    value: bool | int | float | complex | str | EllipsisType | None


@dataclass(repr=False)
class Tuple(Expr):
    items: tuple[Expr, ...]


@dataclass(repr=False)
class List(Expr):
    items: tuple[Expr, ...]


@dataclass(repr=False)
class Unary(Expr):
    op: str
    operand: Expr


@dataclass(repr=False)
class Chain(Expr):
    """Binary operators of one precedence, applied left to right."""

    operands: tuple[Expr, ...]
    ops: tuple[str, ...]


@dataclass(repr=False)
class Compare(Expr):
    operands: tuple[Expr, ...]
    ops: tuple[str, ...]


@dataclass(repr=False)
class Logic(Expr):
    op: str
    operands: tuple[Expr, ...]


@dataclass(repr=False)
class Conditional(Expr):
    then: Expr
    condition: Expr
    otherwise: Expr


@dataclass(repr=False)
class Keyword(Node):
    name: str
    value: Expr


@dataclass(repr=False)
class Call(Expr):
    function: Expr
    args: tuple[Expr, ...]
    keywords: tuple[Keyword, ...]


@dataclass(repr=False)
class Slice(Expr):
    start: Expr | None
    stop: Expr | None
    step: Expr | None


@dataclass(repr=False)
class Subscript(Expr):
    value: Expr
    items: tuple[Expr, ...]


@dataclass(repr=False)
class Attribute(Expr):
    value: Expr
    name: Name


def target_names(target: Expr) -> Iterator[Name]:
    """The names that assigning to `target` binds."""
    if isinstance(target, Name):
        yield target
    elif isinstance(target, Tuple):
        for item in target.items:
            yield from target_names(item)


class Stmt(Node):
    pass


Block = tuple[Stmt, ...]


@dataclass(repr=False)
class Evaluate(Stmt):
    value: Expr


@dataclass(repr=False)
class Assign(Stmt):
    targets: tuple[Expr, ...]
    value: Expr


@dataclass(repr=False)
class Annotated(Stmt):
    target: Name
    annotation: Expr
    value: Expr | None


@dataclass(repr=False)
class Augmented(Stmt):
    target: Expr
    op: str
    value: Expr


@dataclass(repr=False)
class Return(Stmt):
    value: Expr | None


@dataclass(repr=False)
class Assert(Stmt):
    condition: Expr
    message: Expr | None


@dataclass(repr=False)
class Raise(Stmt):
    error: Expr


@dataclass(repr=False)
class Jump(Stmt):
    word: str  # pass, break or continue


@dataclass(repr=False)
class If(Stmt):
    branches: tuple[tuple[Expr, Block], ...]
    otherwise: Block


@dataclass(repr=False)
class While(Stmt):
    condition: Expr
    body: Block


@dataclass(repr=False)
class For(Stmt):
    target: Expr
    over: Expr
    body: Block


@dataclass(repr=False)
class Param(Node):
    """A parameter, or a field of a struct."""

    name: str
    annotation: Expr
    default: Expr | None
    mutable: bool = False

    @property
    def const(self) -> bool:
        return isinstance(self.annotation, Name) and self.annotation.id == "const"


@dataclass(repr=False)
class Declaration(Node):
    """Anything at the top level of a file. Its span covers only its name."""

    name: str


@dataclass(repr=False)
class Definition(Declaration):
    kernel: bool
    decorators: tuple[Expr, ...]
    type_params: tuple[str, ...]
    params: tuple[Param, ...]
    result: Expr | None
    doc: str | None
    body: Block


@dataclass(repr=False)
class Struct(Declaration):
    type_params: tuple[str, ...]
    doc: str | None
    fields: tuple[Param, ...]


@dataclass(repr=False)
class Constant(Declaration):
    annotation: Expr | None
    value: Expr


@dataclass(repr=False)
class Uniform(Declaration):
    annotation: Expr
    value: Expr | None


@dataclass(repr=False)
class Import(Declaration):
    """One imported name. `name` is its name in this file, and `original` its name in `module`."""

    module: Name
    original: str


@dataclass(repr=False)
class File:
    doc: str | None
    declarations: tuple[Declaration, ...]
