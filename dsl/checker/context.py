"""The state of checking, the emitting of IR statements, and the interface for calling upwards."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Protocol

from .. import ir, syntax
from ..errors import Diagnostic
from ..ir import build, walk
from ..signature import Options
from ..span import Span
from ..types import Fixed, Struct, Type
from .blocks import Block, Nest
from .frame import Frame, Scope
from .hints import Hints
from .precision import DType
from .records import Compiled, Declared, Inputs, Known, Revisions, Storage, Totals
from .refusals import Refusal
from .values import Array, Def, Index, Module, Uniform, Value

# Half of the limit, which leaves room for the levels that any one operation adds.
_SHALLOW = ir.DEEPEST // 2


class Checker(Protocol):
    """The only way for a file of the checker to call a file above it. `modules.Loader` is one."""

    def evaluate(self, cx: Context, node: syntax.Expr) -> Value:
        """The value of an expression."""

    def run(self, cx: Context, block: syntax.Block) -> None:
        """Checks a block's statements, and emits their IR."""

    def call(
        self, cx: Context, callee: Value, args: Sequence[Value], named: Mapping[str, Value] = ...
    ) -> Value:
        """Calls a def, a built-in function or a type."""

    def element(self, cx: Context, array: Array, index: Index) -> Value:
        """Reads one element of an array."""

    def to_fixed(self, cx: Context, value: Value, to: Fixed) -> ir.Expr:
        """Broadcasts and converts a value to a fixed array."""

    def lookup(self, module: Module, name: str) -> Value:
        """A top-level or built-in name's meaning in a module. An unknown one is a KeyError."""

    def visible_names(self, module: Module) -> set[str]:
        """Every name that `lookup` finds."""

    def library_def(self, name: str, file: str | None = None) -> Def:
        """A def of the prelude, or of another library file. An unknown one is a KeyError."""


@dataclass(eq=False, repr=False)
class World:
    """What all the kernels and functions of one program share."""

    checker: Checker
    options: Options
    real: DType
    library: Path
    modules: dict[str, Module] = field(default_factory=dict)  # by prefix, with those of guests
    structs: dict[Struct, Declared] = field(default_factory=dict)
    # For each def and set of argument types: its function, its errors, or None if it is inlined.
    functions: dict[Hashable, Compiled | Refusal | None] = field(default_factory=dict)
    gradients: dict[ir.Function, ir.Function] = field(default_factory=dict)  # for `grad(f)`
    hints: dict[Hashable, Hints] = field(default_factory=dict)  # of the inlined ones
    # For editors: called with each expression and its value, and with each statement after it.
    observer: Callable[[Context, syntax.Node, Value], None] | None = None
    depth: int = 0  # how many calls are being checked, one inside another
    inlined: int = 0  # calls so far in this kernel

    def context(self, module: Module, node: syntax.Node) -> Context:
        """A new context, with no statements and no local names."""
        return Context(self, Frame(module), node.span)


class Context:
    """The state of one kernel, function or constant while it is checked."""

    def __init__(self, world: World, frame: Frame, span: Span) -> None:
        self.world, self.checker, self.options = world, world.checker, world.options

        # Where the checker is in the source, and the errors of this pass so far.
        self.frame, self.span = frame, span
        self.errors: list[Refusal] = []

        # Where it is in the IR.
        self.root = self.block = Block(0)
        self.block.open = True
        self.stretch = object()  # identifies the present run of straight-line code
        self.nest: Nest | None = None

        # What it has noted about the IR emitted so far.
        self.storage: dict[ir.Buffer, Storage] = {}
        self.totals: dict[Nest, Totals] = defaultdict(Totals)
        self.known, self.inputs, self.revisions = Known(), Inputs(), Revisions()
        self._depths: dict[int, tuple[ir.Node, int]] = {}

    # Errors

    def error(self, message: str, help: str | None = None, span: Span | None = None) -> Refusal:
        return Refusal(Diagnostic(span or self.span, message, help))

    def refuse(self, message: str) -> Refusal:
        """An error that a `const` argument can cause, so that from Python it is a ValueError."""
        return Refusal(Diagnostic(self.span, message), python=ValueError(f"{self.site}: {message}"))

    @property
    def site(self) -> Span:
        """The line that a run-time error names: inside the prelude, that of the user's call."""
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
        """Emits into another block, by default a new one.

        Unless the caller uses the block, its statements are dropped: that is how the checker tries
        an operation just to learn its type. With `control`, the block may run any number of times.
        """
        outer, stretch = self.block, self.stretch
        self.block = block or Block(outer.depth + 1)
        was_open, self.block.open = self.block.open, True
        self.stretch = object() if control else stretch
        try:
            yield self.block
        finally:
            self.block.open = was_open
            self.block, self.stretch = outer, stretch

    @contextmanager
    def scope(self) -> Iterator[tuple[Block, Scope]]:
        """Opens a block that may or may not run. Gives the block, and the names bound in it."""
        scopes, flow, decided = self.frame.names.scopes, self.frame.flow, self.frame.flow.decided
        scopes.append({})
        flow.decided = False
        try:
            with self.gather(control=True) as block:
                yield block, scopes[-1]
        finally:
            scopes.pop()
            flow.decided = decided

    def splice(self, block: Block) -> None:
        """Appends a gathered block's statements to the present block."""
        self.block.stmts += block.stmts
        block.joined = self.block

    def until_stable[T](self, hints: Hints, run: Callable[[], T]) -> T:
        """Repeats `run` until it adds no hint. Only the last pass's IR and errors are kept."""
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
        self.known.homes[var] = block or self.block
        return var

    def declare(self, type: Type, name: str) -> ir.Var:
        """A variable that can be assigned."""
        var = ir.Var(type, name)
        self.emit(ir.Declare(var))
        return var

    def let(self, value: ir.Expr, name: str = "t", block: Block | None = None) -> ir.Expr:
        """Computes the value here, as a variable or a constant that can be used many times."""
        if isinstance(value, ir.Const) or (isinstance(value, ir.Var) and value in self.known.homes):
            return value
        var = self.variable(value.type, name, block)
        self.known.definitions[var] = value
        self.emit(ir.Let(var, value), block)
        return var

    def visible(self, expr: ir.Expr, depth: int | None = None) -> bool:
        """Whether a constant or an unchanging variable is in scope here, or at `depth`."""
        if not isinstance(expr, ir.Var):
            return True
        home = self.known.homes.get(expr, self.block).home
        return home.open and (depth is None or home.depth <= depth)

    def check(
        self,
        condition: ir.Expr,
        *message: str | ir.Expr,
        kind: Literal["bounds", "assert", "value"] = "value",
    ) -> None:
        """Emits a run-time check. The parts of its message are text and i64 values."""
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
        if uniform not in self.inputs.uniforms:
            self.inputs.uniforms[uniform] = self.variable(
                uniform.default.type, uniform.name, self.root
            )
        return self.inputs.uniforms[uniform]

    # Expressions

    def depth(self, node: ir.Node) -> int:
        if isinstance(node, (ir.Var, ir.Const, ir.Buffer)):
            return 1
        if id(node) not in self._depths:
            self._depths[id(node)] = node, max(map(self.depth, walk.children(node)), default=0) + 1
        return self._depths[id(node)][1]

    def shallow[V: Value](self, value: V) -> V | ir.Expr:
        """Binds a deep expression to a variable, so that the IR stays within its limit on depth."""
        if isinstance(value, ir.Expr) and self.depth(value) > _SHALLOW:
            return self.let(value)
        return value

    def reusable(self, value: ir.Expr, name: str = "t") -> ir.Expr:
        """As `let`, but short arithmetic stays written out, so that bounds proofs can read it."""
        if self.depth(value) <= 4 and all(
            isinstance(node, ir.Op | ir.Var | ir.Const) for node in walk.walk(value)
        ):
            return value
        return self.let(value, name)
