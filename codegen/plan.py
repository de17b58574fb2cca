"""What the compiler hands to the runtime.

Compiling has two phases.

1. `planner.plan` turns a kernel into a `Plan`: a small program for the host, in which each piece of
   device work is a `Launch` of a `Site`. The plan is the same for every device.
2. When the host reaches a launch, it runs the first `Variant` of the site whose guard holds. If
   there is none, it asks `lower.lower` for a new one. Lowering sees the launch's sizes, strides and
   addresses only by asking yes-or-no questions, and the answers become the new variant's guard.

A host expression is one that the host can evaluate without reading an array's elements. Its leaves
are constants, host variables, `Dim`, `Stride`, `Misalignment` and `Offset`. Here `Dim` may apply to
any buffer that the host holds.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..dsl import ir
from ..dsl.span import Span
from .choices import Choices

# Each stream has a record of its first failure: this many i64 words, all zero until something
# fails. The low 32 bits of word 0 then hold 1 plus the failure's number, and the next words hold
# the values for its message.
FAULT_WORDS = 72


@ir.node
class Misalignment(ir.Expr):
    """The address of a buffer's first element modulo 16, as i64."""

    buffer: ir.Buffer


@ir.node
class Offset(ir.Expr):
    """The bytes from the start of a buffer's allocation to its first element, as i64.

    It is an argument on OpenCL, where a pointer can only be to the start of an allocation.
    """

    buffer: ir.Buffer


@dataclass(frozen=True, eq=False)
class Site:
    """One piece of device work, with the buffers and scalars that it takes from the host.

    `body` has one of two forms. It may be serial code, for one thread. Or it may be statements that
    only read, then one nest, and then, if the nest reduces, serial code that uses the results.
    """

    name: str
    body: ir.Block
    buffers: tuple[ir.Buffer, ...]
    written: frozenset[ir.Buffer]
    scalars: tuple[ir.Var, ...]
    overlapping: frozenset[frozenset[ir.Buffer]] = frozenset()  # pairs that may share storage


@ir.node
class Launch(ir.Stmt):
    """Starts a site's work on the call's stream. `inputs` are its buffers, then its scalars."""

    site: Site
    inputs: tuple[ir.Buffer | ir.Var, ...]


@ir.node
class Fetch(ir.Stmt):
    """Waits for the stream, raises any failure, and copies the 0-d buffer `cell` into `var`.

    An earlier statement has declared `var`.
    """

    var: ir.Var
    cell: ir.Buffer


@ir.node
class Free(ir.Stmt):
    """Drops the host's reference to a buffer. Work that has started may still be using it."""

    buffer: ir.Buffer


@ir.node
class Checkpoint(ir.Stmt):
    """A point at which a guarded loop may have ended. Such a loop's body always ends with one.

    The loop goes on while `running` is true. `kept` are the names that it points at other arrays
    and that later code uses. If there are any, `passed` counts the checkpoints at which the loop
    was still running, and its start is one. The planner replaces both variables with their cells.
    `copyable` says that later code cannot tell the kept arrays from copies of them.
    """

    running: ir.Var | ir.Buffer
    passed: ir.Var | ir.Buffer | None
    kept: tuple[ir.Buffer, ...]
    copyable: bool


def final_checkpoint(stmt: ir.Stmt) -> Checkpoint | None:
    """The end of a guarded loop's body, or None for any other statement."""
    last = stmt.body[-1] if isinstance(stmt, ir.Loop) and stmt.body else None
    return last if isinstance(last, Checkpoint) else None


@dataclass(frozen=True)
class Plan:
    """A kernel as the host runs it.

    `params` match the kernel's, except that a scalar which arrives on the device is a 0-d buffer.
    The kernel's uniforms and region are host variables too. `body` holds `Launch`, `Fetch`, `Free`
    and `Checkpoint`, and IR statements other than nests and array accesses. A failed `Check` raises
    at once. A result is a buffer (0-d for a scalar computed on the device) or a host expression.
    """

    kernel: ir.Kernel
    params: tuple[ir.Var | ir.Buffer, ...]
    body: ir.Block
    results: tuple[ir.Expr | ir.Buffer, ...]
    sites: tuple[Site, ...]
    notes: tuple[tuple[Span | None, str], ...] = ()  # what fused, what did not, what waits


@dataclass(frozen=True)
class Pointer:
    """The address of a buffer's first element on CUDA, or the buffer's memory object on OpenCL."""

    buffer: ir.Buffer


@dataclass(frozen=True)
class Value:
    """A host expression, passed by value in the layout of its type's dtype."""

    expr: ir.Expr


@dataclass(frozen=True)
class Spilled:
    """A pointer to device memory that holds these values, each at its offset in bytes.

    It carries the values that do not fit the device's limit on arguments, or the tables that do not
    fit its constant memory. The pointer is the very start of an allocation, so it needs no
    `Offset`.
    """

    values: tuple[tuple[ir.Expr, int], ...]
    size: int


@dataclass(frozen=True)
class Faults:
    """A pointer to the stream's record of `FAULT_WORDS` words. It needs no `Offset`."""


@dataclass(frozen=True)
class FirstFailure:
    """An i32 that the runtime picks: `Variant.failures[k]` is reported as this number plus k."""


Argument = Pointer | Offset | Value | Spilled | Faults | FirstFailure


@dataclass(frozen=True)
class Entry:
    """One entry point, and how to launch it.

    `grid` counts groups of `threads` threads. If `threads` is 0, `grid` counts work-items instead,
    and the driver groups them. If any count is zero, nothing is launched. The launch must ask for
    `extra_shared` bytes of shared memory.
    """

    name: str
    arguments: tuple[Argument, ...]
    argument_names: tuple[str, ...]
    threads: int
    grid: tuple[ir.Expr, ir.Expr, ir.Expr]
    extra_shared: int = 0


@dataclass(frozen=True, eq=False)
class Variant:
    """A site's source, valid for every launch at which all the host expressions in `guard` hold.

    To run it, allocate each 1-d buffer in `scratch` with the given number of elements (which may be
    0), and then launch the entries in order. The source assumes that each scratch buffer starts at
    a multiple of 16 bytes, as memory from the pool does.
    """

    source: str
    guard: tuple[ir.Expr, ...]
    entries: tuple[Entry, ...]
    scratch: tuple[tuple[ir.Buffer, ir.Expr], ...] = ()
    failures: tuple[ir.Failure, ...] = ()
    prints: bool = False
    notes: tuple[str, ...] = ()
    # The small sizes and strides of the launch that it was made for: see `Facts.meet`.
    pinned: Mapping[ir.Expr, int] = field(default_factory=dict)
    alternatives: tuple[Choices, ...] = ()  # other choices that are worth a trial


@dataclass(frozen=True)
class BufferSample:
    """One buffer in a `Sample`. See `Misalignment` and `Offset`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # bytes
    misalignment: int
    offset: int = 0


@dataclass(frozen=True)
class Sample:
    """The launch that a variant is first made for. `scalars` has the site's integers and bools."""

    buffers: Mapping[ir.Buffer, BufferSample] = field(default_factory=dict)
    scalars: Mapping[ir.Var, int] = field(default_factory=dict)
    pinned: tuple[Mapping[ir.Expr, int], ...] = ()  # that of each earlier variant of the site
