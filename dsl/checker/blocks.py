"""Where the checker is in the IR that it is emitting: in which block, and in which nest."""

from __future__ import annotations

from dataclasses import dataclass, field

from .. import ir
from .hints import Hint


class Block:
    """A list of IR statements that is being built.

    The open blocks are the present one and those around it. A statement that is added to an outer
    open block runs before everything in the inner ones, which is how code is hoisted.
    """

    def __init__(self, depth: int) -> None:
        self.stmts: list[ir.Stmt] = []
        self.depth = depth
        self.open = False
        self.joined: Block | None = None

    @property
    def home(self) -> Block:
        """The block that holds these statements now: another one, after `Context.splice`."""
        return self.joined.home if self.joined else self


@dataclass(eq=False)
class Nest:
    """A parallel loop or a whole-array operation whose body is being checked.

    A `serial` nest lies inside another, and is run by one thread.
    """

    outer: Nest | None
    serial: bool
    hint: Hint | None = None  # None for a whole-array operation
    indices: list[ir.Expr] = field(default_factory=list)

    @property
    def is_group(self) -> bool:
        """Whether this is an outermost loop with inner parallel loops, run by groups of threads."""
        return self.outer is None and self.hint is not None and "group" in self.hint
