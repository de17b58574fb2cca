"""The syntax tree. Two expressions are equal when they are written alike."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from .span import Span

DEEPEST = 100


@dataclass(frozen=True)
class Node:
    span: Span = field(compare=False, repr=False)

    @property
    def text(self) -> str:
        """The node as written, on one line."""
        span = self.span
        lines = span.source.lines[span.line - 1 : span.end_line]
        lines[-1] = lines[-1][: span.end_column - 1]
        lines[0] = lines[0][span.column - 1 :]
        return " ".join(line.strip() for line in lines)

    @cached_property
    def called(self) -> frozenset[str]:
        """The names that are called anywhere inside."""
        calls = (node.function for node in walk(self) if isinstance(node, Call))
        return frozenset(function.id for function in calls if isinstance(function, Name))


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


@dataclass(frozen=True)
class Name(Expr):
    id: str


@dataclass(frozen=True)
class Literal(Expr):
    value: object  # a number, a string, None or Ellipsis


@dataclass(frozen=True)
class Tuple(Expr):
    items: tuple[Expr, ...]


@dataclass(frozen=True)
class List(Expr):
    items: tuple[Expr, ...]


@dataclass(frozen=True)
class Unary(Expr):
    op: str
    operand: Expr


@dataclass(frozen=True)
class Chain(Expr):
    """Binary operators of one precedence, applied left to right."""

    operands: tuple[Expr, ...]
    ops: tuple[str, ...]


@dataclass(frozen=True)
class Compare(Expr):
    operands: tuple[Expr, ...]
    ops: tuple[str, ...]


@dataclass(frozen=True)
class Logic(Expr):
    op: str
    operands: tuple[Expr, ...]


@dataclass(frozen=True)
class Conditional(Expr):
    then: Expr
    condition: Expr
    otherwise: Expr


@dataclass(frozen=True)
class Keyword(Node):
    name: str
    value: Expr


@dataclass(frozen=True)
class Call(Expr):
    function: Expr
    args: tuple[Expr, ...]
    keywords: tuple[Keyword, ...]


@dataclass(frozen=True)
class Slice(Expr):
    start: Expr | None
    stop: Expr | None
    step: Expr | None


@dataclass(frozen=True)
class Subscript(Expr):
    value: Expr
    items: tuple[Expr, ...]


@dataclass(frozen=True)
class Attribute(Expr):
    value: Expr
    name: Name


class Stmt(Node):
    pass


Block = tuple[Stmt, ...]


@dataclass(frozen=True)
class Evaluate(Stmt):
    value: Expr


@dataclass(frozen=True)
class Assign(Stmt):
    targets: tuple[Expr, ...]
    value: Expr


@dataclass(frozen=True)
class Annotated(Stmt):
    target: Name
    annotation: Expr
    value: Expr | None


@dataclass(frozen=True)
class Augmented(Stmt):
    target: Expr
    op: str
    value: Expr


@dataclass(frozen=True)
class Return(Stmt):
    value: Expr | None


@dataclass(frozen=True)
class Assert(Stmt):
    condition: Expr
    message: Expr | None


@dataclass(frozen=True)
class Raise(Stmt):
    error: Expr


@dataclass(frozen=True)
class Jump(Stmt):
    word: str  # pass, break or continue


@dataclass(frozen=True)
class If(Stmt):
    branches: tuple[tuple[Expr, Block], ...]
    otherwise: Block


@dataclass(frozen=True)
class While(Stmt):
    condition: Expr
    body: Block


@dataclass(frozen=True)
class For(Stmt):
    target: Expr
    over: Expr
    body: Block


@dataclass(frozen=True)
class Param(Node):
    """A parameter, or a field of a struct."""

    name: str
    annotation: Expr
    default: Expr | None
    mutable: bool = False

    @property
    def const(self) -> bool:
        return isinstance(self.annotation, Name) and self.annotation.id == "const"


@dataclass(frozen=True)
class Declaration(Node):
    """Its span is that of its name."""

    name: str


@dataclass(frozen=True)
class Definition(Declaration):
    kernel: bool
    decorators: tuple[Expr, ...]
    type_params: tuple[str, ...]
    params: tuple[Param, ...]
    result: Expr | None
    doc: str | None
    body: Block


@dataclass(frozen=True)
class Struct(Declaration):
    type_params: tuple[str, ...]
    doc: str | None
    fields: tuple[Param, ...]


@dataclass(frozen=True)
class Constant(Declaration):
    annotation: Expr | None
    value: Expr


@dataclass(frozen=True)
class Uniform(Declaration):
    annotation: Expr
    value: Expr | None


@dataclass(frozen=True)
class Import(Declaration):
    """One imported name. `name` is what this file calls it."""

    module: Name
    original: str


@dataclass(frozen=True)
class File:
    doc: str | None
    declarations: tuple[Declaration, ...]
