"""Lays out an entry point's arguments."""

from __future__ import annotations

from collections import Counter

from ..dsl import ir
from ..dsl.errors import DeviceError
from ..dsl.ir import walk
from . import low
from .c.printer import ArrayParam, EntryPoint, uses_faults
from .common.footprint import Effects
from .low import Memory
from .lowering import tables
from .lowering.context import Context
from .plan import Argument, Faults, FirstFailure, Offset, Pointer, Spilled, Value

_WORD = 8


def lay_out(
    context: Context, name: str, threads: int, body: ir.Block
) -> tuple[EntryPoint, tuple[Argument, ...]]:
    body, moved = tables.move_out(body, context.target.constant_limit)
    has_tables = bool(moved.values)
    inputs = walk.free(body)
    arrays = _arrays(context, [memory for memory in inputs if isinstance(memory, Memory)], body)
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
        arguments += [Offset(array.memory.origin)] * array.offset
    arguments += (Value(host(var)) for var in values)
    if spilled:
        arguments.append(Spilled(tuple((host(var), at) for var, at in spilled), end))
    arguments += [moved] * has_tables
    arguments += (Faults(), FirstFailure()) * has_faults
    entry = EntryPoint(
        name, threads, arrays, tuple(values), tuple(spilled), has_tables, has_faults, body
    )
    return entry, tuple(arguments)


def _arrays(context: Context, memories: list[Memory], body: ir.Block) -> tuple[ArrayParam, ...]:
    written = {getattr(memory, "family", None) for memory in Effects.of(body).writes}
    relatives = Counter(getattr(name, "family", None) for name in walk.names(body))
    # A compiler takes `restrict` to mean that no other thread writes either, barrier or not.
    shares = walk.holds(body, low.Barrier, ir.Atomic, ir.Scatter)
    return tuple(
        ArrayParam(
            memory,
            written=memory.family in written,
            unaliased=memory.family not in written
            or (relatives[memory.family] == 1 and not shares),
            offset=context.target.dialect == "opencl" and memory.origin in context.site.buffers,
        )
        for memory in memories
    )
