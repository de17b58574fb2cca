"""The state of one kernel or function being elaborated, and the emitting of its statements."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from .. import ir, syntax
from ..errors import Diagnostic
from ..ir import build, walk
from ..ir.poly import Poly
from ..span import Span
from ..types import Type
from .hints import Hint, Hints
from .values import Index, Uniform, Value

if TYPE_CHECKING:
    from .modules import Module, World
    from .tallies import Tally
    from .updates import Accumulator
    from .variables import Local


# One step of elaboration adds fewer levels than this leaves of `ir.DEEPEST`.
_SHALLOW = ir.DEEPEST // 2
MOST_ERRORS = 100


class Refusal(Exception):
    """Errors in the program. With no diagnostics, the cause has been reported already.

    `python` is what to raise instead of a CompileError if the fault is in a call from Python.
    """

    def __init__(self, *diagnostics: Diagnostic, python: Exception | None = None) -> None:
        self.diagnostics, self.python = diagnostics, python


class TooBig(Exception):
    """A limit was passed, so there is no use in going on."""

    def __init__(self, diagnostic: Diagnostic) -> None:
        self.diagnostic = diagnostic


def suggestion(name: str, candidates: Iterable[str], closeness: float = 0.6) -> str | None:
    close = difflib.get_close_matches(name, sorted(candidates), n=1, cutoff=closeness)
    return f"did you mean `{close[0]}`?" if close else None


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
    reads: dict[Local, Span] = field(default_factory=dict)
    accumulators: dict[Hashable, Accumulator] = field(default_factory=dict)
    tallies: dict[Hashable, Tally] = field(default_factory=dict)
    updated: dict[ir.Buffer, Hint] = field(default_factory=dict)  # see `tallies.note`

    @property
    def is_group(self) -> bool:
        return self.outer is None and self.hint is not None and "group" in self.hint


@dataclass(eq=False)
class Storage:
    """Where a buffer was made. A `handle` is set by `View`, and with a hint, more than once."""

    shape: Index
    block: Block
    nest: Nest | None
    handle: bool = False
    hint: Hint | None = None
    frame: Frame | None = None  # of a handle with a hint
    allocated: bool = False
    shared: bool = False  # a handle that may lead outside its nest
    local: Local | None = None  # the fixed array that lives here


@dataclass(eq=False)
class Loop:
    """For each way out of an iteration, it keeps the names bound in the loop by then."""

    label: ir.Label
    scope: int
    parallel: bool = False
    first_read: int = 0  # where its part of the frame's `outer_reads` starts
    breaks: list[dict[str, Any]] = field(default_factory=list)
    continues: list[dict[str, Any]] = field(default_factory=list)


@dataclass(eq=False)
class Frame:
    """The names of one pass over one body."""

    module: Module
    statics: dict[str, Value] = field(default_factory=dict)
    hints: Hints = field(default_factory=Hints)
    site: Span | None = None  # the user's call, which built-in library code is charged to
    scopes: list[dict[str, Any]] = field(default_factory=lambda: [{}])
    loops: list[Loop] = field(default_factory=list)
    locals: dict[Hashable, Local] = field(default_factory=dict)
    gone: dict[str, str] = field(default_factory=dict)  # why a name once bound no longer is
    outer_reads: list[str] = field(default_factory=list)  # of constants and uniforms, in order
    owner: Hashable = None  # the parallel loop that new names are private to
    base: Block = field(default_factory=lambda: Block(0))  # where they are declared
    live: bool = True
    decided: bool = True  # nothing typed has decided whether this line is reached
    escaped: bool = False  # an earlier `return` may have run
    region: object = None  # that of the body's own statements
    version: int = -1  # of the hints, when the pass began
    claimed: list[ir.Buffer] = field(default_factory=list)  # by its rebound array names
    swapping: bool = False  # those names are just trading arrays
    naming: str = ""  # the name that the array now being made is for
    # The statement being checked: its block and its place there, within each block around it.
    position: list[tuple[syntax.Block, int]] = field(default_factory=list)
    writable: frozenset[str] = frozenset()  # the parameters that are `mut` arrays
    rebound: set[str] = field(default_factory=set)  # names that have left the array they had
    copied: dict[str, syntax.Expr] = field(default_factory=dict)  # what names were last read from
    on_return: Callable[[Value], None] | None = None

    def lookup(self, name: str) -> Any:
        for scope in reversed(self.scopes):
            if name in scope:
                return scope[name]
        return None


class Context:
    def __init__(self, world: World, frame: Frame, span: Span) -> None:
        self.world, self.frame, self.span = world, frame, span
        self.options = world.options
        self.block = Block(0)
        self.block.open = True
        self.region = object()  # a stretch with no control flow of its own
        self.nest: Nest | None = None
        self.errors: list[Refusal] = []
        self.selection: tuple[tuple[ir.Var, ir.Var, ir.Var], ...] | None = None
        self.outermost: set[ir.Axis] = set()  # the first axis of each loop that a region would cut
        self.uniforms: dict[Uniform, ir.Var] = {}
        self.storage: dict[ir.Buffer, Storage] = {}
        self.widths: dict[ir.Buffer, Type] = {}  # of untyped arrays that an annotation settles
        # By the id of a statement, what stands for it; see `updates.keep_precision`.
        self.precise: dict[int, tuple[ir.Stmt, ir.Buffer, ir.Block]] = {}
        # Generic structs as built, each with a way to build it as another of their instances.
        self.inferred: dict[int, tuple[ir.Expr, Callable[[Type], ir.Expr | None]]] = {}

        # Of variables that never change: where they are bound, and what is known of their values.
        self.homes: dict[ir.Var, Block] = {}
        self.definitions: dict[ir.Var, ir.Expr] = {}
        self.polys: dict[ir.Var, Poly] = {}
        self.sizes: set[ir.Expr] = set()  # not negative
        self.clamped: dict[ir.Expr, Poly] = {}  # the greater of this and zero
        self.shared: dict[Hashable, ir.Var] = {}

        self.root = self.block
        self._depths: dict[int, tuple[ir.Node, int]] = {}

    # Errors

    def error(self, message: str, help: str | None = None, span: Span | None = None) -> Refusal:
        return Refusal(Diagnostic(span or self.span, message, help))

    def refuse(self, message: str) -> Refusal:
        """An error that a `const` argument can cause, so that from Python it is a ValueError."""
        return Refusal(Diagnostic(self.span, message), python=ValueError(f"{self.site}: {message}"))

    @property
    def site(self) -> Span:
        return self.frame.site or self.span

    @contextmanager
    def at(self, span: Span) -> Iterator[None]:
        outer, self.span = self.span, span
        try:
            yield
        finally:
            self.span = outer

    @contextmanager
    def inside(self, frame: Frame) -> Iterator[Frame]:
        outer, self.frame = self.frame, frame
        try:
            yield frame
        finally:
            self.frame = outer

    # Blocks

    @contextmanager
    def gather(self, block: Block | None = None, *, control: bool = False) -> Iterator[Block]:
        """Emits into another block. With `control`, it may run any number of times."""
        outer, region = self.block, self.region
        self.block = block or Block(outer.depth + 1)
        was_open, self.block.open = self.block.open, True
        self.region = object() if control else region
        try:
            yield self.block
        finally:
            self.block.open = was_open
            self.block, self.region = outer, region

    def splice(self, block: Block) -> None:
        self.block.stmts += block.stmts
        block.joined = self.block

    def until_stable[T](self, hints: Hints, run: Callable[[], T]) -> T:
        """Runs a body until it teaches nothing new. Only the last pass emits or fails."""
        outer = self.errors
        try:
            while True:
                version, self.errors = hints.version, []
                with self.gather() as block:
                    result = run()
                if hints.version == version:
                    hints.settle()
                if hints.version == version:
                    break
            errors = self.errors
        finally:
            self.errors = outer
        if errors:
            python = next((error.python for error in errors if error.python), None)
            raise Refusal(*(d for error in errors for d in error.diagnostics), python=python)
        self.splice(block)
        return result

    # Statements

    def emit(self, stmt: ir.Stmt, block: Block | None = None) -> None:
        (block or self.block).stmts.append(replace(stmt, span=self.site))

    def variable(self, type: Type, name: str, block: Block | None = None) -> ir.Var:
        """A variable that never changes. The caller emits what binds it."""
        var = ir.Var(type, name)
        self.homes[var] = block or self.block
        return var

    def declare(self, type: Type, name: str) -> ir.Var:
        var = ir.Var(type, name)
        self.emit(ir.Declare(var))
        return var

    def let(self, value: ir.Expr, name: str = "t", block: Block | None = None) -> ir.Expr:
        """The value as of now, in a form that is free to use again."""
        if isinstance(value, ir.Const) or (isinstance(value, ir.Var) and value in self.homes):
            return value
        var = self.variable(value.type, name, block)
        self.definitions[var] = value
        self.emit(ir.Let(var, value), block)
        return var

    def visible(self, expr: ir.Expr, depth: int | None = None) -> bool:
        """Whether a constant or an unchanging variable can be used here, or at `depth`."""
        if not isinstance(expr, ir.Var):
            return True
        home = self.homes.get(expr, self.block).home
        return home.open and (depth is None or home.depth <= depth)

    def check(
        self,
        condition: ir.Expr,
        *message: str | ir.Expr,
        kind: Literal["bounds", "assert", "value"] = "value",
    ) -> None:
        """Emits a check whose message is text and i64 values."""
        if condition == build.TRUE:
            return
        pieces, values = [""], []
        for part in message:
            if isinstance(part, str | ir.Const):
                pieces[-1] += part if isinstance(part, str) else str(part.value)
            else:
                pieces.append("")
                values.append(part)
        self.emit(ir.Check(condition, ir.Failure(kind, tuple(pieces), self.site), tuple(values)))

    def uniform(self, uniform: Uniform) -> ir.Var:
        if uniform not in self.uniforms:
            self.uniforms[uniform] = self.variable(uniform.default.type, uniform.name, self.root)
        return self.uniforms[uniform]

    # Expressions

    def depth(self, node: ir.Node) -> int:
        if isinstance(node, ir.Var | ir.Const | ir.Buffer):
            return 1
        if id(node) not in self._depths:
            self._depths[id(node)] = node, max(map(self.depth, walk.children(node)), default=0) + 1
        return self._depths[id(node)][1]

    def shallow(self, value: Value) -> Value:
        if isinstance(value, ir.Expr) and self.depth(value) > _SHALLOW:
            return self.let(value)
        return value

    def reusable(self, value: ir.Expr, name: str = "t") -> ir.Expr:
        """`value`, in a form that one statement may mention twice."""
        if self.depth(value) <= 4 and all(
            isinstance(node, ir.Op | ir.Var | ir.Const) for node in walk.walk(value)
        ):
            return value
        return self.let(value, name)
