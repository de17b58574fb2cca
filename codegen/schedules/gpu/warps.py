"""Puts several groups of one warp each into one real group.

A GPU starts about one group a nanosecond, and keeps only 32 on each multiprocessor. Groups of one
warp, as for the rows of a softmax over 64 columns, would be held up by both. So eight of them share
a real group. Each still acts as a group of its own: it has its own part of every shared array, and
its barriers hold only its own warp.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ....dsl import ir
from ....dsl.ir import build, walk
from ....dsl.ir.effects import Access
from ....dsl.types import I32
from ... import low
from ...lowering.context import Context, Stage
from .teams import WARP


def bundled(context: Context, stage: Stage) -> Stage:
    facts, (groups,) = context.facts, stage.grid
    if stage.threads != WARP or not context.target.shuffles or not context.tuned:
        return stage
    if context.slotted or context.extra_bytes:
        return stage
    # Each part is rounded up, so that the next starts on a multiple of 16 bytes.
    lengths = {
        alloc.buffer: -(-build.value_of(alloc.shape[0]) // 16) * 16
        for alloc in walk.find(stage.body, ir.Alloc)
        if getattr(alloc.buffer, "space", "") == "shared"
    }
    size = sum(length * memory.type.dtype.itemsize for memory, length in lengths.items())
    count = context.group_size(context.choices.bundled_warps * WARP) // WARP
    while count * size > context.target.shared_limit // 2:
        count //= 2
    plenty = [
        low.compare("ge", groups, context.scaled(8 * context.busy_groups)),
        low.compare("lt", groups, 2**30),
    ]
    if count < 2 or not facts.ask_all(plenty):
        return stage

    warp, lane, group = (ir.Var(I32, name) for name in ("warp", "thread", "group"))
    total = facts.param("warps", low.to(groups, I32))
    builtins = {"thread": lane, "threads": low.to(WARP, I32), "group": group, "groups": total}

    def own(memory: ir.Buffer, at: ir.Expr) -> ir.Expr:
        return low.add(low.mul(warp, lengths[memory]), at)

    def change(node: Any) -> Any:
        if isinstance(node, low.Builtin):
            return builtins[node.name]
        if isinstance(node, low.Barrier):
            return low.WarpBarrier()
        if isinstance(node, ir.Alloc) and node.buffer in lengths:
            return replace(node, shape=(build.index(count * lengths[node.buffer]),))
        if isinstance(node, Access) and node.buffer in lengths:
            return replace(node, index=(own(node.buffer, node.index[0]),))
        if isinstance(node, low.Point) and node.source in lengths:
            return replace(node, at=own(node.source, node.at))
        return node

    body = (
        ir.Let(warp, low.div(low.THREAD, WARP)),
        ir.Let(lane, low.mod(low.THREAD, WARP)),
        ir.Let(group, low.add(low.mul(low.GROUP, count), warp)),
        *low.when(low.compare("lt", group, total), walk.rewrite(stage.body, change)),
    )
    context.offer(bundled_warps=1)
    context.notes.append(f"{count} groups of one warp each are started together")
    return Stage(stage.suffix, body, count * WARP, (low.ceil_div(groups, count),))
