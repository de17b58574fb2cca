"""What the compiler hands to the runtime.

Compiling has two stages. `planner.plan` turns a kernel into a `Plan`: a small program for the host
in which each piece of device work is a `Launch`. It knows no device. When the host reaches a
launch, it runs the first `Variant` of its site whose guard holds, and asks `lower.lower` for a new
one if there is none. Lowering looks at the launch's real sizes, strides and addresses only through
yes-or-no facts, and the guard is the conjunction of the answers.

A host expression reads no array. Its leaves are constants, host variables, `Dim`, `Stride` and
`Misalignment`; here `Dim` applies to any buffer that the host holds.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..dsl import ir
from ..dsl.span import Span

# The record of a stream's first failure: i64 words, all zero while there is none. Word 0 is 1 plus
# the failure's number, in its low 32 bits; the failure's values follow.
FAULT_WORDS = 72


@ir.node
class Stride(ir.Expr):
    """The bytes between neighbours along an axis, as i64. It may be anything if the extent is 1."""

    buffer: ir.Buffer
    axis: int


@ir.node
class Misalignment(ir.Expr):
    """The address of a buffer's first element modulo 16, as i64."""

    buffer: ir.Buffer


@dataclass(frozen=True, eq=False)
class Site:
    """One piece of device work, with what it takes from the host.

    `body` is serial code, or statements that only read, then one nest, then (if the nest reduces)
    serial code that uses its results.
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
    """Waits for the stream, raises any failure, and sets the declared `var` from a 0-d buffer."""

    var: ir.Var
    cell: ir.Buffer


@ir.node
class Free(ir.Stmt):
    """Drops this name's hold on its storage. Work that was started may still be using it."""

    buffer: ir.Buffer


@dataclass(frozen=True)
class Plan:
    """A kernel as the host runs it.

    `params` match the kernel's, except that a scalar which arrives on the device is a 0-d buffer.
    The kernel's uniforms and region are host variables too. `body` holds `Launch`, `Fetch` and
    `Free`, and IR statements other than nests and array accesses. A failed `Check` raises at once.
    A result is a buffer (0-d for a scalar computed on the device) or a host expression.
    """

    kernel: ir.Kernel
    params: tuple[ir.Var | ir.Buffer, ...]
    body: ir.Block
    results: tuple[ir.Expr | ir.Buffer, ...]
    sites: tuple[Site, ...]
    notes: tuple[tuple[Span | None, str], ...] = ()  # what fused, what did not, what waits


@dataclass(frozen=True)
class Pointer:
    """On CUDA the address of the buffer's first element; on OpenCL its memory object."""

    buffer: ir.Buffer


@dataclass(frozen=True)
class Offset:
    """OpenCL only: the bytes from the memory object's start to the first element, as i64."""

    buffer: ir.Buffer


@dataclass(frozen=True)
class Value:
    """A host expression, passed by value in the layout of its type's dtype."""

    expr: ir.Expr


@dataclass(frozen=True)
class Spilled:
    """A pointer to device memory that holds these values at these offsets, at its very start.

    For what does not fit the device's argument limit.
    """

    values: tuple[tuple[ir.Expr, int], ...]
    size: int


@dataclass(frozen=True)
class Faults:
    """A pointer to the stream's record of `FAULT_WORDS` words, at the start of its memory."""


@dataclass(frozen=True)
class FirstFailure:
    """An i32 that the runtime picks: `Variant.failures[k]` is reported as this number plus k."""


Argument = Pointer | Offset | Value | Spilled | Faults | FirstFailure


@dataclass(frozen=True)
class Entry:
    """One entry point. `grid` counts groups of `threads`; with a zero in it, nothing is launched.

    If `threads` is 0, the grid counts work-items, and the driver groups them. The launch asks
    for `extra_shared` bytes of shared memory.
    """

    name: str
    arguments: tuple[Argument, ...]
    argument_names: tuple[str, ...]
    threads: int
    grid: tuple[ir.Expr, ir.Expr, ir.Expr]
    extra_shared: int = 0


@dataclass(frozen=True, eq=False)
class Variant:
    """A site's source for all launches for which every host expression in `guard` is true.

    To run it, allocate each 1-d `scratch` buffer with the given number of elements (which may be
    0), then launch the entries in order. Pool memory starts at a multiple of 16 bytes.
    """

    source: str
    guard: tuple[ir.Expr, ...]
    entries: tuple[Entry, ...]
    scratch: tuple[tuple[ir.Buffer, ir.Expr], ...] = ()
    failures: tuple[ir.Failure, ...] = ()
    prints: bool = False
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class BufferSample:
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # bytes
    misalignment: int


@dataclass(frozen=True)
class Sample:
    """The launch that a variant is first made for. `scalars` has the site's integers and bools."""

    buffers: Mapping[ir.Buffer, BufferSample] = field(default_factory=dict)
    scalars: Mapping[ir.Var, int] = field(default_factory=dict)
