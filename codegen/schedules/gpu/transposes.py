"""Tiles in shared memory, for a map whose arrays lie in different orders, as in `b[:, :] = a.T`.

Neighbouring threads can follow memory in `a` or in `b`, but not in both. So a group takes a square
of iterations. It first copies that square of `a` into shared memory, with its threads along `a`'s
rows. Then it runs the iterations with its threads along `b`'s rows, and reads the copy crosswise.
"""

from __future__ import annotations

from typing import Any

from ....dsl import ir
from ....dsl.ir import build, walk
from ....dsl.types import I32, I64
from ... import low
from ...lowering.context import Context, Stage
from ..crosswise import crosswise
from . import packs


def stage(context: Context, before: ir.Block, nest: ir.Nest) -> Stage | None:
    facts = context.facts
    if len(nest.axes) < 2 or not context.tuned or not packs.is_light(context, nest.body):
        return None
    last = nest.axes[-1]
    if nest.threads:
        return None
    other, loads = crosswise(context, nest)
    if not loads or not facts.is_host(context.total(nest.axes, I64)):
        return None
    threads = context.group_size(context.choices.threads)
    bytes_each = sum(load.type.dtype.itemsize for load in loads)
    side = context.choices.transposed_side
    while side * (side + 1) * bytes_each > min(context.shared_left - 64, 20 * 1024):
        side //= 2
        if not side:
            return None
    side = min(side, threads)
    long = [low.compare("ge", axis.count, max(1, context.scaled(16))) for axis in (other, last)]
    if side * side < threads or context.index_type(nest.axes) is not I32 or not facts.ask_all(long):
        return None

    # The extra column spreads a column of the tile over the banks of shared memory.
    tiles = {
        load: context.shared(f"{load.buffer.name}_tile", load.type, side * (side + 1))
        for load in loads
    }
    pair = (other, last)
    numbers = [ir.Var(I32, f"{axis.var.name}_tile") for axis in pair]
    places = [(axis.var, axis.count) for axis in nest.axes[:-1] if axis is not other]
    for number, axis in zip(numbers, pair, strict=True):
        places.append(
            (number, facts.param(f"{axis.var.name}_tiles", low.ceil_div(axis.count, side)))
        )
    turn, turns = ir.Var(I32, "turn"), side * side // threads
    near = low.mod(low.THREAD, side)
    far = low.add(low.div(low.THREAD, side), low.mul(turn, threads // side))
    firsts = [low.mul(number, side) for number in numbers]

    def from_tile(node: Any) -> Any:
        if isinstance(node, ir.Load) and node in tiles:
            return low.load(tiles[node][0], low.add(low.mul(near, side + 1), far))
        return node

    def work(group: ir.Expr) -> ir.Block:
        # A thread past the edge copies the last element again, which spares it a branch.
        clipped = {
            axis.var: low.compare("min", low.add(first, place), low.sub(axis.count, 1))
            for axis, first, place in zip(pair, firsts, (near, far), strict=True)
        }
        cell = low.add(low.mul(far, side + 1), near)
        copies = [
            low.store(tiles[load][0], cell, low.load(load.buffer, walk.substitute(index, clipped)))
            for load, index in loads.items()
        ]
        enter = [
            ir.Let(axis.var, low.add(first, place))
            for axis, first, place in zip(pair, firsts, (far, near), strict=True)
        ]
        body = walk.rewrite(nest.body, from_tile)
        exists = build.all_of(low.compare("lt", axis.var, axis.count) for axis in pair)
        whole = build.all_of(
            low.compare("le", low.add(first, side), axis.count)
            for axis, first in zip(pair, firsts, strict=True)
        )
        return (
            *low.decode(group, places),
            *low.loop(turn, 0, turns, copies, unroll=True),
            low.Barrier(),
            *low.when(
                whole,
                low.loop(turn, 0, turns, (*enter, *body), unroll=True),
                low.loop(turn, 0, turns, (*enter, *low.when(exists, body))),
            ),
        )

    groups = low.mul(*(count for _, count in places))
    body, launched = context.each_group(groups, threads, work, between=(low.Barrier(),))
    context.offer(transposed_side=side // 2)
    context.notes += (f"`{load.buffer.name}` is transposed in shared memory" for load in loads)
    return Stage(
        "", (*before, *(declare for _, declare in tiles.values()), *body), threads, (launched,)
    )
