"""The state of one pass over one body: its names, and what is known of its control flow."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from .. import ir, syntax
from ..span import Span
from .blocks import Block
from .hints import Hints
from .values import Array, Local, Module, Place, Value


@dataclass(frozen=True)
class Merged:
    """A name that each branch bound separately, as a chain of `Let`s.

    If the name is used after the branches, it has to be a variable, and the body is run again.
    """

    stand_in: Local


# A name is bound to a place or an array only if it is a `mut` parameter.
type Binding = Local | Merged | Place | Array
type Scope = dict[str, Binding]


@dataclass(eq=False)
class Loop:
    """A loop being checked. For each `break` and `continue`, it keeps the names bound by then."""

    label: ir.Label
    scope: int  # the position of its body's scope in `Names.scopes`
    parallel: bool = False
    first_read: int = 0  # the length of `Names.outer_reads` when the loop began
    breaks: list[Scope] = field(default_factory=list)
    continues: list[Scope] = field(default_factory=list)


@dataclass(eq=False)
class Names:
    """A body's local names. The `scopes` run from the outermost block to the present one."""

    scopes: list[Scope] = field(default_factory=lambda: [{}])
    locals: dict[Hashable, Local] = field(default_factory=dict)  # by `Local.key`
    gone: dict[str, str] = field(default_factory=dict)  # why a name cannot be read out of scope
    outer_reads: list[str] = field(default_factory=list)  # constants and uniforms read, in order
    owner: Hashable = None  # the parallel loop that new names are private to
    base: Block = field(default_factory=lambda: Block(0))  # where mutable names are declared


@dataclass(eq=False)
class Flow:
    """How control reaches the statement being checked."""

    loops: list[Loop] = field(default_factory=list)  # those around the statement, outermost first
    live: bool = True  # the statement can be reached
    decided: bool = True  # only conditions on untyped constants lead to the statement
    escaped: bool = False  # an earlier `return` may have run
    stretch: object = None  # the `Context.stretch` of the body's outermost statements
    on_return: Callable[[Value], None] | None = None


@dataclass(eq=False)
class Claims:
    """What `handles` keeps, to prove that no two handles of a body ever point at one buffer."""

    buffers: list[ir.Buffer] = field(default_factory=list)  # that a handle has pointed at
    swapping: bool = False  # the present assignment only permutes the handles' arrays
    version: int = -1  # of the hints, when the pass began


@dataclass(eq=False)
class History:
    """What `lost` keeps, to find assignments that have no effect."""

    # For each block around the statement being checked: the block, and the position within it.
    position: list[tuple[syntax.Block, int]] = field(default_factory=list)
    writable: frozenset[str] = frozenset()  # the parameters that are `mut` arrays
    rebound: set[str] = field(default_factory=set)  # names that have left the array they had
    copied: dict[str, syntax.Expr] = field(default_factory=dict)  # `p` -> `y[i]` after `p = y[i]`


@dataclass(eq=False)
class Frame:
    """One pass over a body, or the evaluation of an annotation or a constant.

    A name is looked for in `names`, then in `statics`, and last in `module`.
    """

    module: Module
    # The type parameters and, while annotations are evaluated, `const` arguments and sizes too.
    statics: dict[str, Value] = field(default_factory=dict)
    hints: Hints = field(default_factory=Hints)
    site: Span | None = None  # in the prelude: the user's call, which run-time errors name
    naming: str = ""  # the name being assigned, which a new buffer is named after
    names: Names = field(default_factory=Names)
    flow: Flow = field(default_factory=Flow)
    claims: Claims = field(default_factory=Claims)
    history: History = field(default_factory=History)

    def lookup(self, name: str) -> Binding | None:
        for scope in reversed(self.names.scopes):
            if name in scope:
                return scope[name]
        return None
