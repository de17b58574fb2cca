"""Deals a nest's iterations out to threads, when their order does not matter.

A thread takes a unit of work. For a heavy body, that is one iteration. For a light body it is a
tile: a pack of neighbouring iterations along the last axis, and for a stencil a few rows of such
packs. `packs.tile` writes the code of a tile. Neighbouring threads take neighbouring packs, so a
warp reads contiguous memory.

A wide access must be aligned, so packs follow the array's alignment and not the loop's start. For
`v[i] = ...` with `i` in `range(1, 99999)`, on an aligned array of f32:

    unit 0: i = (0) 1 2 3     unit 1: i = 4 5 6 7     ...     last: i = 99996 99997 99998 (99999)

The iterations in brackets do not exist. A unit that has such lanes usually takes a slow path, one
iteration at a time. But with several axes, every row has such ends. There, if it is safe, the unit
still loads whole packs and masks the lanes that do not exist.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from ....dsl import ir
from ....dsl.ir import build, walk
from ....dsl.ir.effects import Access
from ....dsl.ir.poly import Poly
from ....dsl.types import I32, I64, U32, U64
from ... import low
from ...low import Memory
from ...lowering.axes import slope
from ...lowering.context import Context
from ...lowering.offsets import span
from . import packs


@dataclass(frozen=True)
class Units:
    """Work that is cut into `count` units. After `setup` has run, `run(k)` does unit `k`."""

    setup: ir.Block
    count: ir.Expr
    run: Callable[[ir.Expr], ir.Block]
    name: str = "unit"  # what to call `k` in the source


def one_by_one(setup: ir.Block, count: ir.Expr, axes: tuple[ir.Axis, ...], body: ir.Block) -> Units:
    """Each iteration is a unit. With one axis, the unit's number is the loop's own index."""
    name = axes[0].var.name if len(axes) == 1 else "unit"
    return Units(setup, count, lambda unit: (*low.enter(axes, unit), *body), name)


def _divisions_matter(context: Context, nest: ir.Nest, body: ir.Block) -> bool:
    """Whether a thread would spend much of its time on finding its indices along several axes."""
    if not context.tuned or len(nest.axes) < 2 or context.index_type(nest.axes) is not I32:
        return False
    return context.facts.is_host(context.total(nest.axes)) and packs.is_light(context, body)


def _enter_quickly(context: Context, axes: tuple[ir.Axis, ...], unit: ir.Expr) -> ir.Block:
    """As `low.enter`, with a product and a shift for each division, which takes 25 instructions.

    With `shift = 31 + ceil(log2(d))` and `inverse = ceil(2**shift / d)`, which fits 32 bits,
    `x // d` is `x * inverse >> shift` for all `x` below 2^31 (Granlund and Montgomery, 1994).
    """
    out: list[ir.Stmt] = []
    for axis in reversed(axes[1:]):
        name, count = axis.var.name, low.to(axis.count, I32)
        if isinstance(count, ir.Const):  # the C compiler does the same
            quotient = low.div(unit, count)
        else:
            divisor = low.compare("max", low.to(count, I64), 1)
            bits = low.sub(31 + 64, build.op("clz", low.sub(divisor, 1)))
            power = build.op("shl", build.index(1), bits)
            inverse = low.to(low.ceil_div(power, divisor), U32)
            factors = low.to(unit, U32), context.facts.param(f"{name}_inverse", inverse)
            product = build.op("mul", *(low.to(factor, U64) for factor in factors), exact=True)
            shift = low.to(context.facts.param(f"{name}_shift", low.to(bits, I32)), U64)
            quotient = build.cast(build.op("shr", product, shift, exact=True), I32)
        rest = axes[0].var if axis is axes[1] else ir.Var(I32, "rest")
        out.append(ir.Let(rest, quotient))
        out.append(ir.Let(axis.var, low.sub(unit, low.mul(rest, count))))
        unit = rest
    return tuple(out)


def lane_width(context: Context, body: ir.Block, var: ir.Var) -> int:
    """How many neighbouring iterations along `var` make a pack.

    A pack fills one wide access of the widest type. It has more lanes, up to 4, if a narrower type
    needs them to fill its own.
    """
    if not context.tuned or not packs.is_light(context, body):
        return 1
    marching = _marching(context, body, var)
    # A store that stays narrow would fill only a part of each line of memory at a time.
    stores = [s for s in body if isinstance(s, ir.Store) and slope(context, s.index[0], var) == 1]
    if sum(getattr(s.buffer, "space", "") == "global" and s not in marching for s in stores) > 1:
        return 1
    # So would a thread's loads of a long row, once its neighbour's row is several rows further on.
    apart = {
        a for a in packs.streams(context, body) if slope(context, a.index[0], var) not in (0, 1, -1)
    }
    if sum(access.buffer.type.dtype.itemsize for access in apart) > 2 * context.choices.pack_bytes:
        return 1
    counts = [packs.per_pack(context, access.buffer) for access in marching]
    return max(min(counts), min(4, max(counts))) if counts else 1


def _marching(context: Context, body: ir.Block, var: ir.Var) -> list[Access]:
    """The streams that move one element with each iteration, stores first."""
    found = [a for a in packs.streams(context, body) if slope(context, a.index[0], var) == 1]
    return sorted(found, key=lambda access: isinstance(access, ir.Load))


def deal(context: Context, nest: ir.Nest, body: ir.Block, *, threads: int = 0) -> Units:
    """Cuts a nest into units. `body` is the nest's body, with its folds already rewritten.

    For an inner nest, `threads` is the size of the group that shares it. Its tiles have one row.
    """
    facts, axes = context.facts, nest.axes
    type = context.index_type(axes)
    setup: list[ir.Stmt] = []
    context.learn(body)
    width = lane_width(context, body, axes[-1].var) if axes else 1
    total = context.total(axes)
    if width > 1 and facts.is_host(total):
        enough = [
            low.compare("ge", axes[-1].count, 4 * width),
            low.compare("ge", total, threads * width),
        ]
        width = width if facts.ask_all(enough) else 1
    shift, zero = _shift(context, body, axes[-1].var, width) if width > 1 else (0, None)
    if zero is None:
        width = 1
    rows = _rows(context, nest, body, width) if not threads else [1] * len(axes[:-1])
    if width == 1 and max(rows, default=1) == 1:
        count = context.let("count", total, setup)
        if not threads and _divisions_matter(context, nest, body):
            return Units(tuple(setup), count, lambda k: (*_enter_quickly(context, axes, k), *body))
        return one_by_one(tuple(setup), count, axes, body)

    sizes = [*rows, width]
    if not threads and width > 1 and walk.size(body) > context.choices.light_nodes // 4:
        context.offer(light_nodes=context.choices.light_nodes // 4)  # an iteration to a thread
    ends = [low.to(axis.count, type) for axis in axes]
    shifts = [*[0] * len(rows), shift]
    counts = [
        context.let(f"{axis.var.name}_tiles", low.ceil_div(low.add(end, before), size), setup)
        for axis, end, size, before in zip(axes, ends, sizes, shifts, strict=True)
    ]
    box = _box(context, nest, body, counts) if not threads else [1] * len(axes)
    boxes = [
        context.let(f"{axis.var.name}_boxes", low.ceil_div(count, n), setup) if n > 1 else count
        for axis, count, n in zip(axes, counts, box, strict=True)
    ]
    count = context.let("tiles", low.mul(*boxes, math.prod(box)), setup)
    ragged = [
        not facts.hope(low.compare("eq", low.mod(e, n), 0))
        for e, n in zip(ends, sizes, strict=True)
    ]
    shifted = isinstance(shift, ir.Expr) or shift > 0
    # A masked pack must have at least one live lane. That is not certain if only the device knows
    # the length of a row, which may be 0.
    maskable = len(axes) > 1 and facts.is_host(total)
    masked = (shifted or ragged[-1]) and maskable and _packs_fit(context, body, width)

    def run(unit: ir.Expr) -> ir.Block:
        tiles = [ir.Var(type, f"{axis.var.name}_tile") for axis in axes]
        out: list[ir.Stmt] = []
        start = _in_boxes(unit, tiles, boxes, box)
        context.learn(start)
        firsts = [low.mul(tile, size) for tile, size in zip(tiles, sizes, strict=True)]
        firsts[-1] = low.sub(firsts[-1], shift)
        firsts = [
            context.let(f"{a.var.name}_first", f, out) for a, f in zip(axes, firsts, strict=True)
        ]
        dims = [(ir.Var(I32, "row"), n) for n in rows] + [(ir.Var(I32, "lane"), width)]
        at = [low.add(first, var) for first, (var, _) in zip(firsts, dims, strict=True)]
        work = (
            *(ir.Let(a.var, low.to(k, a.var.type)) for a, k in zip(axes, at, strict=True)),
            *body,
        )

        def active(lane: ir.Expr) -> ir.Expr:
            place = low.add(firsts[-1], lane)
            tests = [low.compare("ge", place, 0)] if shifted else []
            return build.all_of([*tests, low.compare("lt", place, ends[-1])])

        whole = [
            low.compare("le", low.add(firsts[k], rows[k]), ends[k])
            for k in range(len(rows))
            if ragged[k]
        ]
        if not masked and shifted:
            whole.append(low.compare("ge", firsts[-1], 0))
        if not masked and (shifted or ragged[-1]):
            whole.append(low.compare("le", low.add(firsts[-1], width), ends[-1]))
        fast = packs.tile(
            context, work, dims, active=active if masked else None, zero=zero or packs.NOTHING
        )
        exists = [low.compare("lt", at[k], ends[k]) for k in range(len(rows)) if ragged[k]]
        slow = low.when(build.all_of([*exists, active(dims[-1][0])]), work)
        for var, size in reversed(dims):
            slow = low.loop(var, 0, size, slow)
        real = (
            low.compare("lt", t, n) for t, n, k in zip(tiles, counts, box, strict=True) if k > 1
        )
        tile = (*out, *low.when(build.all_of(whole), fast, slow))
        return (*start, *low.when(build.all_of(real), tile))

    return Units(tuple(setup), count, run)


def _in_boxes(unit: ir.Expr, tiles: list[ir.Var], boxes: list[ir.Expr], box: list[int]) -> ir.Block:
    """Binds `tiles` for a unit. Units are numbered box by box, and row-major within a box."""
    if max(box) == 1:
        return low.decode(unit, list(zip(tiles, boxes, strict=True)))
    outer, inner = (
        [ir.Var(t.type, f"{t.name}_{part}") for t in tiles] for part in ("box", "place")
    )
    digits: list[tuple[ir.Var, low.Index]] = [
        *zip(outer, boxes, strict=True),
        *zip(inner, box, strict=True),
    ]
    places = (low.add(low.mul(b, n), p) for b, n, p in zip(outer, box, inner, strict=True))
    return (*low.decode(unit, digits), *map(ir.Let, tiles, places))


def _radii(context: Context, nest: ir.Nest, body: ir.Block) -> list[int]:
    """For each axis, how many further iterations along it read an element that one has read."""
    streams = {(a.buffer, context.poly(a.index[0])) for a in packs.streams(context, body)}

    def reach(axis: ir.Axis) -> int:
        steps = [(memory, poly, poly.split(axis.var)) for memory, poly in streams]
        shared = (
            apart
            for apart in range(2 * context.choices.window_reach, 0, -1)
            for memory, poly, parts in steps
            if parts and parts[0] != 0 and (memory, poly + parts[0] * apart) in streams
        )
        return next(shared, 0) if len(streams) > len({memory for memory, _ in streams}) else 0

    return list(map(reach, nest.axes))


def _box(context: Context, nest: ir.Nest, body: ir.Block, counts: list[ir.Expr]) -> list[int]:
    """The shape of the box of tiles that a group takes. Usually it is a line, which is all ones.

    A wide stencil's threads read many of the same elements as those above and below them, and can
    share those through the cache only if they are in one group.
    """
    box, choices = [1] * len(counts), context.choices
    if len(counts) < 2 or not context.facts.is_host(context.total(nest.axes)):
        return box
    radii = _radii(context, nest, body)[:-1]
    wide = [k for k, radius in enumerate(radii) if radius >= choices.stencil_reach][-2:]
    if not wide or context.index_type(nest.axes) is not I32:
        return box
    context.offer(stencil_packs=choices.stencil_packs // 2)
    context.offer(stencil_words=choices.stencil_words * 3 // 2, tile_nodes=choices.tile_nodes * 3)
    box[-1] = choices.stencil_packs
    for turn in range((choices.threads // box[-1]).bit_length() - 1):
        box[wide[-1 - turn % len(wide)]] *= 2
    roomy = [
        low.compare("ge", count, n * (1 + context.scaled(2)))
        for count, n in zip(counts, box, strict=True)
        if n > 1
    ]
    # The boxes at the edges are partly empty, and the units' numbers must still fit.
    roomy.append(low.compare("lt", low.mul(*(low.to(n, I64) for n in counts)), 2**27))
    return box if context.facts.ask_all(roomy) else [1] * len(counts)


def _words(context: Context, nest: ir.Nest, body: ir.Block, sizes: list[int]) -> int:
    """The registers that the distinct elements of a tile with these `sizes` would fill."""
    elements = set()
    for access in packs.streams(context, body):
        offsets = {context.poly(access.index[0])}
        for axis, size in zip(nest.axes, sizes, strict=True):
            step = slope(context, access.index[0], axis.var) or Poly.number(0)
            offsets = {offset + step * k for offset in offsets for k in range(size)}
        elements |= {(access.buffer, offset) for offset in offsets}
    return sum(-(-memory.type.dtype.itemsize // 4) for memory, _ in elements)


def _shift(
    context: Context, body: ir.Block, var: ir.Var, width: int
) -> tuple[low.Index, Poly | None]:
    """How many iterations before the loop's start the packs begin, so that one stream is aligned.

    The stream is the first that can be aligned, and stores are tried first. The second result is a
    host value that the shift makes a multiple of `width`, for `packs.residue`. It is None if no
    shift would do.
    """
    facts, nothing = context.facts, packs.NOTHING
    for anchor in _marching(context, body, var):
        memory = anchor.buffer
        assert isinstance(memory, Memory)
        offset = context.poly(anchor.index[0]) - Poly.atom(var)
        pack = min(width, packs.per_pack(context, memory))
        if (place := packs.residue(context, memory, offset, pack, nothing)) is not None:
            return place, nothing
        start = offset.keep(lambda m: all(facts.is_host(atom) for atom, _ in m))
        start += packs.start_of(context, memory)
        if pack == width and packs.residue(context, memory, offset, width, start) is not None:
            shift = facts.param("shift", low.to(build.op("mod", start.expr(), width), I32))
            return shift, start - Poly.atom(shift)
    return 0, None


def _rows(context: Context, nest: ir.Nest, body: ir.Block, width: int) -> list[int]:
    """How many iterations a thread takes along each axis but the last.

    A stencil takes several along an axis if neighbouring iterations on it load the same elements.
    """
    axes, choices = nest.axes[:-1], context.choices
    rows = [1] * len(axes)
    if not axes or not context.tuned or not packs.is_light(context, body):
        return rows
    streams = {(a.buffer, context.poly(a.index[0])) for a in packs.streams(context, body)}

    radii = _radii(context, nest, body)
    wanted = [k for k, radius in enumerate(radii[:-1]) if radius][-2:]
    counts = choices.stencil_box if len(wanted) == 2 else (choices.stencil_rows,)
    for k, count in zip(wanted, counts, strict=False):
        rows[k] = count
    # In a table of pairs, every row reads the same elements for its column.
    shared = [
        poly
        for _, poly in streams
        if nest.axes[-1].var in poly.atoms and axes[-1].var not in poly.atoms
    ]
    if not wanted and (nest.reductions or (width == 1 and streams) or len(shared) > 2):
        wanted, rows[-1] = [len(axes) - 1], choices.plain_rows
    words = sum(-(-memory.type.dtype.itemsize // 4) for memory in {memory for memory, _ in streams})
    most = min(choices.tile_words // max(words, 1), choices.tile_nodes // walk.size(body))

    def is_too_large() -> bool:
        if width * math.prod(rows) > most:
            return True
        return (
            max(radii) > 2 and _words(context, nest, body, [*rows, width]) > choices.stencil_words
        )

    while max(rows) > 1 and is_too_large():
        rows[rows.index(max(rows))] //= 2
    enough = [low.compare("ge", axes[k].count, 4 * rows[k]) for k in wanted]
    least = choices.rows_from * context.target.tuned_from
    enough.append(low.compare("ge", context.total(nest.axes, I64), least))
    return rows if wanted and context.facts.ask_all(enough) else [1] * len(axes)


def _packs_fit(context: Context, body: ir.Block, width: int) -> bool:
    """Whether each streamed array starts and ends on the edge of a pack.

    Then a masked unit can load whole packs without reading outside the array.
    """
    tests = []
    for memory in dict.fromkeys(access.buffer for access in packs.streams(context, body)):
        assert isinstance(memory, Memory)
        if memory.origin not in context.site.buffers:
            return False
        assert memory.origin is not None
        pack = min(width, packs.per_pack(context, memory))
        for edge in (packs.start_of(context, memory).expr(), span(memory.origin)):
            tests.append(build.op("eq", build.op("mod", edge, pack), 0))
    return context.facts.ask_all(tests)
