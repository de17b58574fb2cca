"""The typed IR: pure expressions under structured statements.

What every pass may assume, and must keep true (`verify` checks these rules):

- Expressions are trees, at most `DEEPEST` levels deep. A value used twice is bound by a `Let`.
- Operands have the types that their operation takes: every conversion is an explicit `cast`.
- A `Var` is bound in one place: a parameter, `Let`, `Declare`, `For`, `Axis`, `Atomic`, `Update` or
  `Reduction`. It is in scope for the rest of that block. Only a variable from `Declare` is ever
  assigned, and it is assigned before it is read. A `Nest` never assigns a variable from outside.
- Arrays are `Buffer`s with one i64 subscript per axis. Slices, transposes and broadcasts are gone:
  they have become arithmetic on subscripts.
- An access without a `guard` is inside its array. A guard is a conjunction of `InBounds`. When it
  is false a load gives zero, a store is dropped, and the subscripts are not used.
- Helpers on plain values are `Function`s. Helpers and kernels that take arrays have been inlined.
- A `Composite` exists only until the pass `expand`.
- Spans take no part in equality.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ..errors import BoundsError, KernelAssertionError, located
from ..span import Span
from ..types import Fixed, Type, has_floats
from .base import Node as Node
from .base import node as node

DEEPEST = 48


@node
class Buffer(Node):
    """A name for a strided array. Two buffers share storage only by way of `View`."""

    name: str
    type: Type  # of one element; never `Fixed`
    rank: int

    __eq__ = object.__eq__
    __hash__ = object.__hash__


@dataclass(frozen=True, slots=True, eq=False)
class Label:
    """Names a loop or a `Scope` for `Break` and `Continue`."""

    name: str = "done"


@dataclass(frozen=True, slots=True)
class Failure:
    """What to raise when a check fails. The message is `pieces` with integers between them."""

    kind: Literal["bounds", "assert", "value"]
    pieces: tuple[str, ...]
    span: Span

    def error(self, values: Sequence[int]) -> Exception:
        text = "".join(f"{p}{v}" for p, v in zip(self.pieces, [*values, ""], strict=True))
        kind = {"bounds": BoundsError, "assert": KernelAssertionError, "value": ValueError}
        return kind[self.kind](located(self.span, text))


# Expressions


@node
class Expr(Node):
    type: Type


@node
class Var(Expr):
    """A variable. Its identity is the object; `name` is for people and need not be unique."""

    name: str

    __eq__ = object.__eq__
    __hash__ = object.__hash__


@node
class Const(Expr):
    """A Python bool, int or float that the type holds exactly, or a tuple of members' values.

    A complex constant is a pair. `name` is the name of the source's table or struct, if it had one.
    """

    value: Any
    name: str = ""

    # Compares the `repr`, because 0.0 and -0.0 must differ and NaN must equal itself.
    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Const)
            and self.type == other.type
            and repr(self.value) == repr(other.value)
        )

    def __hash__(self) -> int:
        return hash(repr(self.value))


@node
class Op(Expr):
    """An operation of `ops.OPERATIONS`. `exact` marks arithmetic or a cast proved not to wrap.

    `fusable` marks a product for `build.contracted`, and means nothing after the pass `widths`.
    """

    name: str
    args: tuple[Expr, ...]
    exact: bool = False
    fusable: bool = False


@node
class Select(Expr):
    """`then if condition else otherwise`. Only the chosen side is evaluated.

    Python's `and` and `or` are written with this too.
    """

    condition: Expr
    then: Expr
    otherwise: Expr


@node
class Make(Expr):
    """A struct, a fixed array or a complex number from its members, in order."""

    items: tuple[Expr, ...]


# Picks a part of a value, with one key for each level: a field's name, or an i64 index into a fixed
# array. The path of `p.position[k]` is `("position", k)`.
Path = tuple[str | Expr, ...]


@node
class Member(Expr):
    """Part of a value."""

    value: Expr
    path: Path
    guard: Expr | None = None


@node
class Load(Expr):
    """An array's element, or part of one."""

    buffer: Buffer
    index: tuple[Expr, ...]
    path: Path = ()
    guard: Expr | None = None
    span: Span | None = field(default=None, compare=False)


@node
class Dim(Expr):
    """The extent of an axis of a kernel's array parameter, as i64."""

    buffer: Buffer
    axis: int


@node
class Stride(Expr):
    """The bytes between neighbours along an axis, as i64. It may be anything if the extent is 1.

    No result depends on one: the compiler uses it only to choose between equivalent code.
    """

    buffer: Buffer
    axis: int


@node
class InBounds(Expr):
    """Whether `0 <= index[k] < shape[k]` for every k. If not, it also reports `failure`.

    These are the subscripts and the shape that the user sees, which for a view differ from the
    buffer's. The integers in the message are `index` and then `shape`. After a failure is reported,
    the iteration's sequential loops end.
    """

    index: tuple[Expr, ...]
    shape: tuple[Expr, ...]
    failure: Failure


@node
class Call(Expr):
    function: Function
    args: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Function:
    """A helper from values to a value. It touches no array, and every path ends in `Return`."""

    name: str
    params: tuple[Var, ...]
    type: Type
    body: Block = field(repr=False)
    span: Span | None = None


# Statements


@node
class Stmt(Node):
    span: Span | None = field(default=None, compare=False, kw_only=True, repr=False)


Block = tuple[Stmt, ...]


@node
class Let(Stmt):
    var: Var
    value: Expr


@node
class Declare(Stmt):
    """Brings into scope a variable that `Assign` sets, or a buffer that `View` sets."""

    name: Var | Buffer


@node
class Assign(Stmt):
    var: Var
    value: Expr
    path: Path = ()
    guard: Expr | None = None


@node
class Alloc(Stmt):
    """Binds `buffer` to new, unwritten, row-major storage. Extents are not negative.

    Inside a nest the storage belongs to the iteration.
    """

    buffer: Buffer
    shape: tuple[Expr, ...]


@node
class View(Stmt):
    """Points the declared `buffer` at a window of `source`.

    `buffer[k]` is `source[origin + sum(k[a] * steps[a] for each axis a)]`. It is needed only where
    the array behind a name is not known when compiling, as after `u, v = v, u` in a loop.
    """

    buffer: Buffer
    source: Buffer
    shape: tuple[Expr, ...]
    origin: tuple[Expr, ...]
    steps: tuple[tuple[Expr, ...], ...]
    fresh: bool = False  # it stands for a new array: no other name in use has these elements
    label: Label | None = None  # names whose views have one label never share an element


@node
class Store(Stmt):
    buffer: Buffer
    index: tuple[Expr, ...]
    value: Expr
    path: Path = ()
    guard: Expr | None = None


@node
class Scatter(Stmt):
    """`element = op(element, value)` on a real scalar, safe against other iterations' scatters."""

    buffer: Buffer
    index: tuple[Expr, ...]
    value: Expr
    op: str  # add, min, max, and, or, xor
    path: Path = ()
    guard: Expr | None = None


@node
class Atomic(Stmt):
    """Updates a real scalar atomically, and binds `var` to the value that it held before."""

    var: Var
    buffer: Buffer
    index: tuple[Expr, ...]
    value: Expr
    # One of add, min, max, exchange, cas and load. `cas` stores only if the scalar has the bits of
    # `expected`, and `load` stores nothing.
    op: str
    expected: Expr | None = None
    path: Path = ()
    guard: Expr | None = None


@node
class Update(Stmt):
    """Atomically replaces a real scalar with any function of it, and binds `var` to the old value.

    `body` computes `value` from `var`. A device runs `body` again whenever another iteration
    changed the scalar first, so `body` must not print or set anything outside itself. Code
    generation starts by turning an `Update` into a loop around a compare-and-swap, so its later
    passes never meet one.
    """

    var: Var
    buffer: Buffer
    index: tuple[Expr, ...]
    body: Block
    value: Expr  # in the scope of `body`
    path: Path = ()
    guard: Expr | None = None


@node
class If(Stmt):
    condition: Expr
    then: Block
    otherwise: Block = ()


@node
class For(Stmt):
    """Python's `for var in range(start, stop, step)`. The bounds are read once; `step` is not 0."""

    var: Var
    start: Expr
    stop: Expr
    step: Expr
    body: Block
    label: Label | None = None
    unroll: bool = False


@node
class Loop(Stmt):
    """Repeats until a `Break`. A `while` is a loop whose body starts by testing its condition."""

    label: Label
    body: Block


@node
class Scope(Stmt):
    """Runs its body once. A `Break` leaves it early.

    It stands for `return` in an inlined helper, and for `continue` in a parallel loop.
    """

    label: Label
    body: Block


@node
class Break(Stmt):
    """Leaves the enclosing `For`, `Loop` or `Scope` with this label. It never leaves a nest."""

    label: Label


@node
class Continue(Stmt):
    label: Label


@node
class Return(Stmt):
    """Ends a `Function`. Kernels have none."""

    value: Expr


@node
class Check(Stmt):
    """Reports `failure` with the i64 `values` unless `condition` holds.

    Later statements rely on every check that is not an `assert`: that shapes agree, say, or that a
    slice is in range. So such a failure ends the innermost nest's iteration, or the kernel if there
    is no nest. A `Function` holds only asserts.
    """

    condition: Expr
    failure: Failure
    values: tuple[Expr, ...] = ()


@node
class Print(Stmt):
    """Prints the pieces, which are text or real scalars, with nothing between, then a line feed."""

    pieces: tuple[str | Expr, ...]


@node
class Axis(Node):
    """One axis of a `Nest`: `var` runs from 0 to `count - 1`.

    The user's index `i` is either `var` itself, or a `Let` of `start + step * var` at the top of
    the body. In the second case `var` is named `i_axis`.
    """

    var: Var
    count: Expr  # not negative


@dataclass(frozen=True, slots=True, eq=False)
class Reducer:
    """An associative operator: a `Function`, or add, mul, min, max, and, or, xor on real scalars.

    A named operator applies to each element of a fixed array. `op(x, identity)` is exactly `x`, so
    the identity of a float sum is -0.0.
    """

    op: str | Function
    identity: Const
    commutative: bool = True
    declared_exact: bool = False  # its `@reduction` says `exact=True`

    @property
    def type(self) -> Type:
        return self.identity.type

    @property
    def exact(self) -> bool:
        """Whether every order of combining gives the same bits."""
        if not self.commutative:
            return False
        return self.declared_exact or self.op in ("min", "max") or not has_floats(self.type)


@node
class Reduction(Node):
    """Binds `var`, after its nest, to the combination of all the values folded into it.

    Each iteration folds its own values in program order, starting from the identity. `ir.order`
    says how the iterations' results combine. A later statement combines the user's starting value
    with it.
    """

    var: Var
    reducer: Reducer


@node
class Fold(Stmt):
    """Adds `value` to a reduction of the innermost enclosing nest.

    `path` picks one element of a fixed array that a named operator reduces.
    """

    var: Var
    value: Expr
    path: Path = ()
    guard: Expr | None = None


@node
class Nest(Stmt):
    """Independent iterations over `axes`: a `parallel` loop if `explicit`, else an array operation.

    A nest that holds nests which are not `serial` runs each iteration as a cooperating group of
    threads. A program has at most two such parallel levels. Fusion may add a third, which one
    thread runs, in the order of any other parallel reduction.

    A `serial` nest lies inside another nest
    and runs in row-major order. Its reductions combine left to right, and its float sums are
    compensated (see `passes.sums`). No count depends on the nest's own axes.

    `library` marks a loop of the standard library. Those have their own tests, so they are not
    searched for races at each compilation.
    """

    axes: tuple[Axis, ...]
    body: Block
    reductions: tuple[Reduction, ...] = ()
    serial: bool = False
    explicit: bool = False
    threads: int | None = None
    library: bool = False


@node
class Composite(Stmt):
    """A scan or a matrix product, kept whole until the pass `expand` replaces it with `body`.

    `body` is the library's code for the operation. It is no scope: the names that it binds last
    until the end of the enclosing block. The other fields say what `body` computes, so that a pass
    can differentiate the operation or choose other code for it.

    - `scan` and `exclusive_scan` combine their one operand along `axis` with `reducer`.
    - `matmul` has two operands, as in NumPy. Its results are the sums of products, which later
      code may still add to zero and round. A complex number may be two results, one for each part.

    An operand that is a slice or an expression has no buffer, since `body` computes its elements
    where it needs them. `setup` makes a buffer for each such operand. It does not run unless a
    pass puts it into the code, and only `operands` may mention the names that it binds.
    """

    op: str
    setup: Block
    operands: tuple[Buffer, ...]
    body: Block
    results: tuple[Buffer | Var, ...]
    reducer: Reducer | None = None
    axis: int = 0


@dataclass(frozen=True)
class Kernel:
    """A kernel for one set of argument types.

    - `params` has an entry for each parameter that is not `const`. If one view is passed twice, one
      `Buffer` appears twice.
    - `results` are read after `body`. An array result is a whole buffer that no parameter shares.
    - `uniforms` pairs the key of each uniform that is read with the variable that holds it.
    - `region` has, for each axis, the i64 start, stop and step of the selected index values. The
      start and the stop are not negative, and the step is positive.
    - `as_written` is set by a pass that hides the user's own accesses, as when float scatters
      become integer sums. It is the kernel before that pass, and the sanitizer runs it.
    """

    name: str
    params: tuple[Var | Buffer, ...]
    body: Block
    results: tuple[Expr | Buffer, ...] = ()
    returns_tuple: bool = False
    uniforms: tuple[tuple[str, Var], ...] = ()
    region: tuple[tuple[Var, Var, Var], ...] = ()
    span: Span | None = None
    as_written: Kernel | None = field(default=None, compare=False, repr=False)


def element_of(type: Type) -> Type:
    """The type that a named reduction operator works on: a fixed array's element, or `type`."""
    return type.element if isinstance(type, Fixed) else type
