"""What the checker notes about the buffers, loops and definitions that it has met."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from .. import ir, syntax
from ..ir.poly import Poly
from ..span import Span
from ..types import Type
from .blocks import Block, Nest
from .frame import Frame
from .hints import Hint
from .values import Index, Local, Operator, Place, Uniform


@dataclass(eq=False)
class Storage:
    """A buffer's shape, and the block and the nest that it was made in.

    A `handle` owns no memory: an `ir.View` points it at another buffer. A handle with a `hint`
    belongs to a name, and is pointed anew whenever that name is rebound.
    """

    shape: Index
    block: Block
    nest: Nest | None
    handle: bool = False
    hint: Hint | None = None
    frame: Frame | None = None  # the frame of the name that owns a handle
    allocated: bool = False
    shared: bool = False  # a handle that may point at memory which other iterations see
    local: Local | None = None  # the fixed array that lives here


@dataclass(eq=False)
class Accumulator:
    """A parallel loop's reduction into `place`. `paths` are the parts that its updates reach."""

    place: Place
    op: Operator
    reduction: ir.Reduction
    span: Span
    shape: tuple[int, ...] = ()  # of a tally, which has an element for each subscript of `place`
    paths: list[ir.Path] = field(default_factory=list)


@dataclass(eq=False)
class Totals:
    """The reductions of one parallel loop, gathered while its body is checked."""

    reads: dict[Local, Span] = field(default_factory=dict)  # of variables from outside the loop
    accumulators: dict[Hashable, Accumulator] = field(default_factory=dict)
    tallies: dict[Hashable, Accumulator] = field(default_factory=dict)
    updated: dict[ir.Buffer, Hint] = field(default_factory=dict)  # see `tallies.note`


@dataclass(eq=False)
class Known:
    """What is known of the IR variables that never change."""

    homes: dict[ir.Var, Block] = field(default_factory=dict)  # the block that binds each
    definitions: dict[ir.Var, ir.Expr] = field(default_factory=dict)
    polys: dict[ir.Var, Poly] = field(default_factory=dict)  # each i64 as a polynomial
    sizes: set[ir.Expr] = field(default_factory=set)  # those that cannot be negative
    clamped: dict[ir.Expr, Poly] = field(default_factory=dict)  # `p`, for each `max(p, 0)`
    bound: dict[Hashable, ir.Var] = field(default_factory=dict)  # the variable for each size


@dataclass(eq=False)
class Inputs:
    """What a launch gives a kernel, other than its arguments."""

    uniforms: dict[Uniform, ir.Var] = field(default_factory=dict)
    region: tuple[tuple[ir.Var, ir.Var, ir.Var], ...] = ()  # a start, stop and step for each axis
    outermost: set[ir.Axis] = field(default_factory=set)  # first axes of loops that a region cuts


@dataclass(eq=False)
class Revisions:
    """Ways to revise IR that has been made already, once later code shows what is wanted."""

    widths: dict[ir.Buffer, Type] = field(default_factory=dict)  # chosen for untyped float arrays
    # By the id of a scatter, the plain update that may replace it; see `updates.keep_precision`.
    precise: dict[int, tuple[ir.Stmt, ir.Buffer, ir.Block]] = field(default_factory=dict)
    fusing: set[int] = field(default_factory=set)  # those ids whose plain update is an `fma`
    # By the id of a generic struct's value, a function that builds it as another instance.
    inferred: dict[int, tuple[ir.Expr, Callable[[Type], ir.Expr | None]]] = field(
        default_factory=dict
    )


@dataclass(frozen=True)
class Declared:
    """What a struct's declaration says beyond its type."""

    node: syntax.Struct = field(compare=False)
    defaults: dict[str, ir.Const]
    soft: set[str]  # the fields that are the `real` of mixed precision


@dataclass(frozen=True)
class Compiled:
    """A def as an IR function. Its last parameters are the uniforms that it reads."""

    function: ir.Function
    uniforms: tuple[Uniform, ...]
