"""The typed IR: pure expressions under structured statements.

What every pass may assume, and must keep:

- Expressions are trees, at most `DEEPEST` levels deep. A value used twice is bound by a `Let`.
- Operands have the types that their operation takes: every conversion is an explicit `cast`.
- A `Var` is bound in one place: a parameter, `Let`, `Declare`, `For`, `Axis`, `Atomic`, `Update`
  or `Reduction`. It is in scope for the rest of that block. Only a declared one is ever assigned,
  and it is assigned before it is read. A `Nest` never assigns a variable from outside itself.
- Arrays are `Buffer`s with one i64 subscript per axis. Slices, transposes and broadcasts are gone:
  they have become arithmetic on subscripts.
- An access without a `guard` is inside its array. A guard is a conjunction of `InBounds`; when it
  is false a load gives zero, a store is dropped, and the subscripts are not used.
- Helpers on plain values are `Function`s. Helpers and kernels that take arrays have been inlined.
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

    A complex constant is a pair. `name` is that of the table or struct it came from, if any.
    """

    value: Any
    name: str = ""

    # By `repr`, because 0.0 and -0.0 must differ and NaN must equal itself.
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
    """A row of `ops.OPERATIONS`. `exact` marks integer arithmetic or a cast proved not to wrap."""

    name: str
    args: tuple[Expr, ...]
    exact: bool = False


@node
class Select(Expr):
    """`then if condition else otherwise`. Only the chosen side is evaluated; also `and`, `or`."""

    condition: Expr
    then: Expr
    otherwise: Expr


@node
class Make(Expr):
    """A struct, a fixed array or a complex number from its members, in order."""

    items: tuple[Expr, ...]


# A way into a value: a field's name, or the i64 index of a fixed array's item, for each level.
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
class InBounds(Expr):
    """Whether `0 <= index[k] < shape[k]` for every k. If not, it also reports `failure`.

    These are the subscripts and the shape that the user sees, which for a view are not the
    buffer's. The failure's values are `index` and then `shape`. After a report, the iteration's
    sequential loops end.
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
    """Updates a real scalar in one step, and binds `var` to what it held before."""

    var: Var
    buffer: Buffer
    index: tuple[Expr, ...]
    value: Expr
    # add, min, max, exchange; cas, which stores if the bits equal `expected`'s; or load, which
    # stores nothing.
    op: str
    expected: Expr | None = None
    path: Path = ()
    guard: Expr | None = None


@node
class Update(Stmt):
    """Replaces a real scalar by any function of it in one step, and binds `var` to what it held.

    `body` works out `value` from `var`. A device runs it again whenever another iteration changed
    the scalar first, so it sets nothing outside itself and does not print. Code generation starts
    by making it a loop around a compare-and-swap, so its passes never meet one.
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
    """Runs once, and `Break` leaves it: an inlined `return`, or `continue` in a parallel loop."""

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

    Later statements rely on any check but an `assert` (shapes agree, a slice is in range), so its
    failure ends the innermost iteration, or outside all nests the kernel. A `Function` holds only
    asserts.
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
    """`var` takes 0 to `count - 1`.

    A loop's own index `i` is `var` itself, or else a leading `Let` of `start + step * var` with
    `var` named `i_axis`.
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

    @property
    def type(self) -> Type:
        return self.identity.type

    @property
    def exact(self) -> bool:
        """Whether every order of combining gives the same bits."""
        if not self.commutative:
            return False
        return self.op in ("min", "max") or not has_floats(self.type)


@node
class Reduction(Node):
    """Binds `var`, after its nest, to all that the nest's iterations folded into it.

    Each iteration folds its own values in program order, from the identity. `dsl.order` says how
    the iterations' results combine. The user's starting value is joined by a later statement.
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
    """Independent iterations over `axes`: an `explicit` loop, or an array operation.

    A nest that holds nests which are not `serial` runs each iteration as a cooperating group; there
    are at most two such levels. A `serial` nest lies inside another and runs in row-major order,
    and its reductions combine left to right, its float sums as `dsl.sums` says. Counts do not
    depend on the nest's own axes. A loop of the `library`, which has its own tests, is not searched
    for races at each compilation.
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
    - `matmul` has two operands, as in NumPy. Its results are the bare sums of products, which later
      code adds to zero and rounds. A complex number may be two results, one for each part.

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

    `params` has an entry for each parameter that is not `const`; the same view passed twice is the
    same `Buffer` twice. `uniforms` pairs the key of each uniform read with the variable that holds
    it. `region` has, for each axis, the i64 start, stop and step (0 <= start, 0 <= stop, 0 < step)
    of the selected index values. `results` are read after `body`; an array result is a whole buffer
    that no parameter shares. If a pass has hidden the user's own accesses, as by making float
    scatters into integer sums, `as_written` is the kernel before that, for the sanitizer.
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
    """What a named reduction operator works on."""
    return type.element if isinstance(type, Fixed) else type
