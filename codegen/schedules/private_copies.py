"""Lets each group scatter into its own copy of a small array, such as a histogram's bins.

Atomics on a few addresses of global memory are slow, because all the threads contend for them. So a
group fills a copy with the operator's identity, scatters into the copy, and at the end scatters
each changed element into the real array. The copy is in shared memory on a GPU, and in private
memory on a CPU.
"""

from __future__ import annotations

from dataclasses import dataclass

from ...dsl import ir
from ...dsl.ir import build, walk
from ...dsl.ir.effects import accesses
from ...dsl.types import I32, I64, Scalar, scalar
from .. import low
from ..common.footprint import inner_nests
from ..low import Memory
from ..lowering.context import Context
from ..lowering.offsets import span


@dataclass(frozen=True)
class Copies:
    """A nest that scatters into copies, with the code that clears them and that merges them."""

    nest: ir.Nest
    start: ir.Block = ()
    finish: ir.Block = ()


def privatise(context: Context, nest: ir.Nest, threads: int) -> Copies:
    """Gives each group its own copy of the small arrays that the nest only scatters into."""
    if inner_nests(nest.body) or not context.tuned:
        return Copies(nest)
    start: list[ir.Stmt] = []
    finish: list[ir.Stmt] = []
    total, lengths = context.total(nest.axes, I64), context.choices.copy_lengths
    for memory in dict.fromkeys(scatter.buffer for scatter in walk.find(nest, ir.Scatter)):
        assert isinstance(memory, Memory)
        touches = [a for a in accesses(nest) if getattr(a.buffer, "family", 0) is memory.family]
        ops = {a.op if isinstance(a, ir.Scatter) and a.buffer is memory else "" for a in touches}
        type, origin = memory.type, memory.origin
        if len(ops) != 1 or "" in ops or origin is None or memory.bytewise:
            continue
        if not isinstance(type, Scalar) or type.kind == "complex":
            continue
        length = span(origin, dense=True)
        size = type.dtype.itemsize
        room = context.shared_left // 2 // size if threads > 1 else lengths[-1]
        for most in (min(most, room) for most in lengths):
            few = low.compare("le", low.mul(length, 8), total)
            if most and context.facts.ask_all([low.compare("le", length, most), few]):
                break
        else:
            continue
        name, op = f"{memory.name}_copy", ops.pop()
        copy, alloc = (
            context.shared(name, type, most) if threads > 1 else low.array(name, type, most)
        )
        count = context.facts.param(f"{memory.name}_length", low.to(length, I32))
        first = low.THREAD if threads > 1 else 0
        k = ir.Var(I32, "k")
        identity = build.identity(op, type)
        start += (alloc, *low.loop(k, first, count, (low.store(copy, k, identity),), step=threads))
        bits = scalar("uint", type.bits) if type.kind == "float" else type
        used = build.op("ne", *(build.bitcast(v, bits) for v in (low.load(copy, k), identity)))
        flush = low.when(used, (ir.Scatter(memory, (k,), low.load(copy, k), op),))
        finish += low.loop(k, first, count, flush, step=threads)
        nest = walk.substitute(nest, {memory: copy})
        context.notes.append(f"each group scatters into its own copy of `{memory.name}`")
    if start and threads > 1:
        return Copies(nest, (*start, low.Barrier()), (low.Barrier(), *finish))
    return Copies(nest, tuple(start), tuple(finish))
