"""Lays out an entry point's arguments."""

from __future__ import annotations

from collections import Counter

from ...dsl import ir
from ...dsl.errors import DeviceError
from ...dsl.ir import build, walk
from ...dsl.types import I64
from .. import low
from ..common.footprint import Effects, uses_faults
from ..low import ArrayParam, EntryPoint, Memory
from ..plan import Argument, Faults, FirstFailure, Offset, Pointer, Spilled, Value
from . import tables
from .context import Context

_WORD = 8


def lay_out(
    context: Context, name: str, threads: int, body: ir.Block, *, offsets: bool
) -> tuple[EntryPoint, tuple[Argument, ...]]:
    """An entry point for the printer, and the matching arguments for the runtime.

    If the arguments exceed the device's limit, the largest values are spilled to a buffer. With
    `offsets`, each of the host's buffers may take two arguments: a pointer and an offset.
    """
    body, moved = tables.move_out(body, context.target.constant_limit)
    has_tables = bool(moved.values)
    inputs = walk.free(body)
    memories = [memory for memory in inputs if isinstance(memory, Memory)]
    offsets = offsets and not _can_drop_offsets(context)
    arrays = _arrays(context, memories, body, context.site.buffers if offsets else ())
    values = [var for var in inputs if isinstance(var, ir.Var)]
    has_faults = uses_faults(body)

    def size(var: ir.Var) -> int:
        return -(-var.type.dtype.itemsize // _WORD) * _WORD

    fixed = _WORD * (sum(1 + array.offset for array in arrays) + has_tables + 2 * has_faults)
    spilled: list[tuple[ir.Var, int]] = []
    end, limit = 0, context.target.argument_limit
    while fixed + sum(map(size, values)) + _WORD * bool(spilled) > limit:
        if not values:
            raise DeviceError(
                f"one loop of `{context.site.name}` uses {len(arrays)} arrays, and their addresses "
                f"do not fit the {limit} bytes that the device allows for arguments"
            )
        values.remove(largest := max(reversed(values), key=size))
        spilled.append((largest, end))
        end += size(largest)

    def host(var: ir.Var) -> ir.Expr:
        return var.value if isinstance(var, low.FromHost) else context.facts.params.get(var, var)

    arguments: list[Argument] = []
    for array in arrays:
        assert array.memory.origin is not None
        arguments.append(Pointer(array.memory.origin))
        arguments += [Offset(I64, array.memory.origin)] * array.offset
    arguments += (Value(host(var)) for var in values)
    if spilled:
        arguments.append(Spilled(tuple((host(var), at) for var, at in spilled), end))
    arguments += [moved] * has_tables
    arguments += (Faults(), FirstFailure()) * has_faults
    entry = EntryPoint(
        name, threads, arrays, tuple(values), tuple(spilled), has_tables, has_faults, body
    )
    return entry, tuple(arguments)


def _can_drop_offsets(context: Context) -> bool:
    """Whether this is a large launch on a GPU, and each array starts where its allocation does.

    A GPU reads a pointer argument from constant memory whenever it needs it. A pointer plus an
    offset takes two registers instead, which can leave room for fewer threads.
    """
    if not context.tuned or context.target.schedule != "gpu":
        return False
    starts = [build.op("eq", Offset(I64, buffer), 0) for buffer in context.site.buffers]
    return context.facts.ask_all(starts)


def _arrays(
    context: Context, memories: list[Memory], body: ir.Block, with_offsets: tuple[ir.Buffer, ...]
) -> tuple[ArrayParam, ...]:
    written = {getattr(memory, "family", None) for memory in Effects.of(body).writes}
    relatives = Counter(getattr(name, "family", None) for name in walk.names(body))
    # A C compiler takes `restrict` to mean that no other thread writes the array either, even
    # across a barrier. So a written array is not `restrict` if threads communicate.
    shares = walk.holds(body, low.Barrier, ir.Atomic, ir.Scatter)
    return tuple(
        ArrayParam(
            memory,
            written=memory.family in written,
            unaliased=memory not in context.fenced
            and (memory.family not in written or (relatives[memory.family] == 1 and not shares)),
            offset=memory.origin in with_offsets,
        )
        for memory in memories
    )
