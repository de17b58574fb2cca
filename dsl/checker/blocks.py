"""Where the checker is in the IR that it is emitting: in which block, and in which nest."""

from __future__ import annotations

from dataclasses import dataclass, field

from .. import ir
from .hints import Hint


class Block:
    """Statements being gathered. One added to an outer open block precedes all of this block."""

    def __init__(self, depth: int) -> None:
        self.stmts: list[ir.Stmt] = []
        self.depth = depth
        self.open = False
        self.joined: Block | None = None

    @property
    def home(self) -> Block:
        """The block that holds these statements now."""
        return self.joined.home if self.joined else self


@dataclass(eq=False)
class Nest:
    """A nest whose body is being elaborated."""

    outer: Nest | None
    serial: bool
    hint: Hint | None = None  # only an explicit loop has one
    indices: list[ir.Expr] = field(default_factory=list)

    @property
    def is_group(self) -> bool:
        return self.outer is None and self.hint is not None and "group" in self.hint
