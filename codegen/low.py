"""The nodes that only lowered IR holds, and shorthands with which schedules build code.

Lowered IR keeps the rules of `dsl.ir`, with three exceptions: every array is a flat `Memory`, an
index may be an i32, and sibling blocks may bind the same variable.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import Literal

from ..dsl import ir
from ..dsl.ir import build, walk
from ..dsl.types import BOOL, I32, I64, Scalar, Type

Space = Literal["global", "shared", "private"]


@ir.node
class Memory(ir.Buffer):
    """A flat array. Its one subscript counts elements, or bytes if `bytewise` is set.

    `origin` is the host's buffer that it stands for, if any. Memories that may share storage have
    the same `family`. If it lies in the extra shared memory that the launch asks for, `extra` is
    its offset there in bytes.
    """

    space: Space = "private"
    origin: ir.Buffer | None = None
    family: object = None
    bytewise: bool = False
    extra: int | None = None


@ir.node
class Builtin(ir.Expr):
    """A thread's place in the launch.

    `thread` is its number in its group, which has `threads` threads. `group` is that group's
    number, out of `groups`. `item` is the work-item's index along `axis` in the whole launch, and
    is the only one that uses `axis`. `offset` is the first work-item's index, which is 0 in every
    launch.
    """

    name: Literal["thread", "threads", "group", "groups", "item", "offset"]
    axis: int = 0


@ir.node
class FromHost(ir.Var):
    """An argument that the host computes from floats.

    Unlike the arguments from `Facts.param`, it cannot appear in a guard, because a `Sample` holds
    no floats.
    """

    value: ir.Expr


@ir.node
class Table(ir.Expr):
    """The constant that starts `offset` bytes into the launch's buffer of tables."""

    offset: int


@ir.node
class Shuffle(ir.Expr):
    """`value` as the thread `distance` further on in the warp has it.

    Every thread of the warp must evaluate the shuffle.
    """

    value: ir.Expr
    distance: ir.Expr


@ir.node
class Report(ir.InBounds):
    """Records `failure` with the values in `index`, marks the thread as failed, and is false."""


@ir.node
class Mark(Report):
    """False, having marked the thread as failed. Code that runs later makes the report."""


@ir.node
class Failed(ir.Expr):
    """Whether this thread has failed."""


@ir.node
class SetFailed(ir.Stmt):
    """Sets or clears this thread's mark of failure."""

    value: ir.Expr


@ir.node
class Evaluate(ir.Stmt):
    """Evaluates an expression only for the failures that it may report."""

    value: ir.Expr


@ir.node
class Barrier(ir.Stmt):
    """Waits for all the group's threads. Afterwards each sees what the others have written."""


@ir.node
class WarpBarrier(Barrier):
    """The same for the threads of one warp alone."""


@ir.node
class Pragma(ir.Stmt):
    """Tells the C compiler how to treat the loop that follows."""

    text: Literal["clang loop vectorize(disable)"]


@ir.node
class Exit(ir.Stmt):
    """Ends the entry point."""


@ir.node
class Move(ir.Stmt):
    """Copies `count` elements to or from private memory in one aligned access."""

    buffer: ir.Buffer
    at: ir.Expr
    source: ir.Buffer
    source_at: ir.Expr
    count: int


@ir.node
class Point(ir.Stmt):
    """Makes the pointer `buffer`, which is already declared, start at element `at` of `source`."""

    buffer: ir.Buffer
    source: ir.Buffer
    at: ir.Expr


@ir.node
class Combined(ir.Scatter):
    """A float sum in which a warp first adds up its terms for each element, to save atomics."""


@ir.node
class Independent(ir.For):
    """A loop by steps of one whose turns may run in any order, apart from exact reductions."""


@dataclass(frozen=True)
class ArrayParam:
    """An array as an entry point's parameter. If `unaliased`, it is declared `restrict`."""

    memory: Memory
    written: bool
    unaliased: bool
    offset: bool  # a second argument gives the offset of its first element, in bytes


@dataclass(frozen=True)
class EntryPoint:
    """An entry point, ready to print.

    Its arguments are, in order: the arrays, the values, a pointer to the `spilled` values, a
    pointer to the tables, and the record of failures with the number of its first failure.
    """

    name: str
    threads: int
    arrays: tuple[ArrayParam, ...]
    values: tuple[ir.Var, ...]
    spilled: tuple[tuple[ir.Var, int], ...]
    has_tables: bool
    has_faults: bool
    body: ir.Block
    resident: int = 1  # as in `Stage`


# Scatters of 64-bit integers that can be made of two 32-bit atomics.
BY_HALVES = ("add", "and", "or", "xor")
LARGEST_LITERAL = 64  # bytes; a larger constant is printed once, as a named table


# The iterations in one vector, on a CPU.
@ir.node
class Rolled(ir.For):
    """A loop that the C compiler must not unroll."""


WIDTH = 8


@dataclass(frozen=True, eq=False, repr=False)
class Vector(Scalar):
    """Several `item`s, in one of OpenCL's vector types. Only `vectors.py` makes these."""

    item: Scalar
    width: int


@cache
def vector_of(item: Type, times: int = 1) -> Vector:
    """The type of `times * WIDTH` items. There is one object for each, so `is` compares them."""
    assert isinstance(item, Scalar)
    return Vector(f"{item.name}x{times * WIDTH}", item.kind, item.dtype, item, times * WIDTH)


THREAD = Builtin(I32, "thread")
GROUP = Builtin(I32, "group")
FAILED = Failed(BOOL)

Index = ir.Expr | int


def add(*terms: Index) -> ir.Expr:
    """Adds indices. As with `sub` and `mul`, the caller must know that the result does not wrap.

    The result is an i32 if every operand is an i32 or a small Python integer, and otherwise an i64.
    """
    return reduce(lambda a, b: _exact("add", a, b), terms[1:], _index(terms[0], terms))


def sub(a: Index, b: Index) -> ir.Expr:
    return _exact("sub", a, b)


def mul(*factors: Index) -> ir.Expr:
    return reduce(lambda a, b: _exact("mul", a, b), factors[1:], _index(factors[0], factors))


def div(a: Index, b: Index) -> ir.Expr:
    """Divides indices. Here and in `mod` and `ceil_div`, `a >= 0` and `b > 0` must hold."""
    return _exact("floordiv", a, b)


def mod(a: Index, b: Index) -> ir.Expr:
    return _exact("mod", a, b)


def ceil_div(a: Index, b: Index) -> ir.Expr:
    return div(add(a, b - 1 if isinstance(b, int) else sub(b, 1)), b)


def compare(name: str, a: Index, b: Index) -> ir.Expr:
    """A comparison, `min` or `max` of indices of any width."""
    return build.op(name, _index(a, (a, b)), _index(b, (a, b)))


def to(value: Index, type: Type) -> ir.Expr:
    """Converts an index to a type that the caller knows can hold it."""
    if isinstance(value, int):
        return build.const(type, value)
    return build.cast(value, type, exact=True)


def power_of_two(value: ir.Expr) -> ir.Expr:
    """The least power of two that is at least `value`."""
    assert isinstance(value.type, Scalar)
    below = sub(build.op("max", value, 1), 1)
    return build.op("shl", to(1, value.type), sub(value.type.bits, build.op("clz", below)))


def _index(value: Index, among: Iterable[Index]) -> ir.Expr:
    wide = any(
        abs(other) >= 2**31 if isinstance(other, int) else other.type is not I32 for other in among
    )
    return to(value, I64 if wide else I32)


def _exact(name: str, a: Index, b: Index) -> ir.Expr:
    return tidy(build.op(name, _index(a, (a, b)), _index(b, (a, b)), exact=True))


def tidy(node: ir.Expr) -> ir.Expr:
    """Rewrites `x + 1 - 2` as `x - 1`. The two have one value, so neither wraps if one is exact."""

    def parts(expr: ir.Expr) -> tuple[ir.Expr, int]:
        if isinstance(expr, ir.Op) and expr.exact and expr.name in ("add", "sub"):
            left, right = expr.args
            if isinstance(right, ir.Const):
                return left, right.value if expr.name == "add" else -right.value
            if isinstance(left, ir.Const) and expr.name == "add":
                return right, left.value
        return expr, 0

    if node.type not in (I32, I64):
        return node
    inner, outer_offset = parts(node)
    base, inner_offset = parts(inner)
    offset = inner_offset + outer_offset
    if not outer_offset or abs(offset) >= 2**31:
        return node
    if not inner_offset and isinstance(node, ir.Op) and node.args[0] is inner:
        if node.name == ("add" if offset > 0 else "sub"):  # it is in this form already
            return node
    return build.op("add" if offset >= 0 else "sub", base, abs(offset), exact=True)


def refold(node: ir.Node) -> ir.Node:
    """Folds the constants of a node whose children have changed."""
    folded = build.refold(node)
    return tidy(folded) if isinstance(folded, ir.Op) else folded


def slot(*, per_thread: bool) -> ir.Expr:
    """The number of this thread, or of its group, in the whole launch."""
    group = to(GROUP, I64)
    return add(mul(group, Builtin(I32, "threads")), THREAD) if per_thread else group


def load(memory: ir.Buffer, at: Index) -> ir.Expr:
    return ir.Load(memory.type, memory, (_index(at, (at,)),))


def store(memory: ir.Buffer, at: Index, value: ir.Expr) -> ir.Stmt:
    return ir.Store(memory, (_index(at, (at,)),), value)


def array(name: str, type: Type, length: int, space: Space = "private") -> tuple[Memory, ir.Stmt]:
    """A new array, and the statement that declares it."""
    memory = Memory(name, type, 1, space, family=object())
    return memory, ir.Alloc(memory, (build.index(length),))


def scratch(name: str, type: Type, family: object = None) -> Memory:
    """A new array in global memory, which the host allocates for each launch."""
    return Memory(name, type, 1, "global", ir.Buffer(name, type, 1), family or object())


def when(
    condition: ir.Expr, then: Sequence[ir.Stmt], otherwise: Sequence[ir.Stmt] = ()
) -> ir.Block:
    """An `If`, or just the branch that is taken if the condition is a constant."""
    if isinstance(condition, ir.Const):
        return tuple(then if condition.value else otherwise)
    return (ir.If(condition, tuple(then), tuple(otherwise)),)


def loop(
    var: ir.Var,
    start: Index,
    stop: Index,
    body: Sequence[ir.Stmt],
    *,
    step: Index = 1,
    unroll: bool = False,
) -> ir.Block:
    """A loop that counts up. If the bounds are Python integers one apart, it is just the body."""
    if isinstance(start, int) and isinstance(stop, int) and stop == start + 1:
        return walk.fresh((ir.Let(var, to(start, var.type)), *body))
    first, last, stride = (to(bound, var.type) for bound in (start, stop, step))
    return (ir.For(var, first, last, stride, tuple(body), unroll=unroll),)


def rolled(block: ir.Block) -> ir.Block:
    """`block`, with the loops at its top level kept from being unrolled."""
    return tuple(
        Rolled(s.var, s.start, s.stop, s.step, s.body, s.label, span=s.span)
        if isinstance(s, ir.For)
        else s
        for s in block
    )


def independent(
    var: ir.Var, start: Index, stop: Index, body: Sequence[ir.Stmt], *, unroll: bool = False
) -> ir.Block:
    first, last, one = (to(bound, var.type) for bound in (start, stop, 1))
    return (Independent(var, first, last, one, tuple(body), unroll=unroll),)


def decode(flat: ir.Expr, places: Sequence[tuple[ir.Var, Index]]) -> ir.Block:
    """Splits the row-major index `flat` into one subscript for each (variable, extent).

    With extents 3 and 4, index 9 binds the variables to 2 and 1. The first extent is not used.
    """
    lets: list[ir.Stmt] = []
    for position, (var, extent) in enumerate(reversed(places), 1):
        if position == len(places):
            lets.append(ir.Let(var, to(flat, var.type)))
            break
        if not isinstance(flat, ir.Var):
            rest = ir.Var(flat.type, "rest")
            lets.append(ir.Let(rest, flat))
            flat = rest
        lets.append(ir.Let(var, to(mod(flat, extent), var.type)))
        flat = div(flat, extent)
    return tuple(lets)


def enter(nest_axes: Sequence[ir.Axis], flat: ir.Expr) -> ir.Block:
    """Binds the axes' variables to the iteration whose row-major number is `flat`."""
    return decode(flat, [(axis.var, axis.count) for axis in nest_axes])


def number(nest_axes: Sequence[ir.Axis], type: Type) -> ir.Expr:
    """The row-major number of the iteration that the axes are bound to."""
    flat = to(0, type)
    for axis in nest_axes:
        flat = add(mul(flat, axis.count), axis.var)
    return flat
