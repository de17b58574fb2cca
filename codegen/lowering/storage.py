"""Decides where the arrays that iterations make for themselves live, and flattens all arrays.

An array that belongs to one thread goes in private memory, if its size is a small constant. An
array that belongs to a group goes in the first of these that suits it:

1. Registers, as a register tile: if each element is only ever touched by one thread, then each
   thread keeps just its own elements.
2. Shared memory, if its size is a constant and it fits.

Any other array gets a slot of scratch.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ...dsl import ir
from ...dsl.errors import DeviceError, excerpt
from ...dsl.ir import build, walk
from ...dsl.ir.effects import Access, accesses
from ...dsl.ir.poly import Poly
from ...dsl.types import I32, I64
from .. import low
from ..common.footprint import Effects, families, has_long_loop, inner_nests
from ..low import Memory, Space
from . import frames
from .context import Context, Slotted
from .offsets import Layout, flatten, host_layout

_TOO_MANY_BYTES = 2**44
_SHARED_SPARE = 8  # one part in this many of shared memory is left for the group's reductions


@dataclass
class Placed:
    """A site whose arrays are flat.

    An inner nest that uses a register tile must give its iteration `f` to thread `f % threads`, on
    that thread's turn `f // threads`. `turns` maps the first axis of each such nest to the variable
    that holds the turn. The tile is subscripted by that variable, and the schedule binds it.
    """

    body: ir.Block
    turns: dict[ir.Var, ir.Var] = field(default_factory=dict)


def constant_counts(axes: tuple[ir.Axis, ...]) -> tuple[int, ...] | None:
    """The axes' counts, or None unless they are all constants."""
    counts = tuple(build.value_of(axis.count) for axis in axes)
    return None if None in counts else counts


def place(
    context: Context, body: ir.Block, bytewise: set[ir.Buffer], group: ir.Nest | None, threads: int
) -> Placed:
    """Places and flattens a site's arrays.

    `group` is the nest each of whose iterations is a group of `threads` threads, if there is one.
    `bytewise` has the host's buffers whose offsets must count bytes.
    """
    site = context.site
    frames.reserve(context, body, has_groups=group is not None)
    kin = families(site.overlapping)
    family: dict[object, object] = {}

    def family_of(buffer: ir.Buffer) -> object:
        return family.setdefault(kin.get(buffer, buffer), object())

    layouts = {b: host_layout(context, b, family_of(b), b in bytewise, body) for b in site.buffers}
    placed = Placed(body)
    in_threads = set(walk.bound(inner_nests(group.body))) if group else set()
    allocs = {alloc.buffer: alloc for alloc in walk.find(body, ir.Alloc)}
    declarations: dict[ir.Buffer, ir.Block] = {}
    tiles: set[ir.Buffer] = set()
    on_cpu = context.target.schedule == "cpu"

    def of_group(buffer: ir.Buffer) -> bool:
        return group is not None and buffer not in in_threads

    for buffer, alloc in allocs.items():
        if buffer in layouts:
            continue
        if group and of_group(buffer) and buffer not in kin:
            if tile := _register_tile(context, placed, alloc, threads):
                layouts[buffer], declarations[buffer] = tile
                context.notes.append(f"`{buffer.name}` lives in registers")
                tiles.add(buffer)
                continue
        # A view may point at any array of its family, so they all share one kind of memory.
        relatives = [b for b in allocs if b is buffer or b in kin.get(buffer, ())]
        alone = not any(b in kin.get(buffer, ()) for b in site.buffers)
        space = _space(context, [allocs[b] for b in relatives], {*map(of_group, relatives)})
        if on_cpu and buffer not in kin and bytes_of(alloc) <= context.choices.register_bytes:
            tiles.add(buffer)
        extra = len(relatives) == 1 and not _fits(context, bytes_of(alloc))
        for relative in relatives:
            layouts[relative], declarations[relative] = _allocate(
                context,
                allocs[relative],
                space if alone else "global",
                family_of(relative),
                per_thread=not of_group(relative),
                extra=extra,
            )

    for name in (d.name for d in walk.find(body, ir.Declare) if isinstance(d.name, ir.Buffer)):
        roots = [layouts[b].memory for b in kin.get(name, ()) if b in allocs or b in site.buffers]
        where = roots[0].space if roots else "global"
        in_bytes = any(root.bytewise for root in roots)
        memory = Memory(name.name, name.type, 1, where, None, family_of(name), in_bytes)
        strides = tuple(ir.Var(I64, f"{name.name}_stride{k}") for k in range(name.rank))
        layouts[name] = Layout(memory, strides, I64)

    if tiles and context.tuned and context.choices.unrolled_nodes:
        placed.body = _unrolled(placed.body, tiles, context.choices.unrolled_nodes)
    body = walk.rewrite(
        placed.body, lambda n: declarations[n.buffer] if isinstance(n, ir.Alloc) else n
    )
    return replace(placed, body=flatten(body, layouts))


def bytes_of(alloc: ir.Alloc) -> float:
    """The size of an array, or infinity if it is not a constant."""
    extents = [build.value_of(extent) for extent in alloc.shape]
    return math.inf if None in extents else math.prod(extents) * alloc.buffer.type.dtype.itemsize


def _space(context: Context, allocs: list[ir.Alloc], of_group: set[bool]) -> Space:
    """The memory for a family of arrays. `of_group` says, of each, whether a group shares it."""
    size = sum(map(bytes_of, allocs))
    if of_group == {False} and size <= context.choices.private_bytes:
        return "private"
    extra = len(allocs) == 1 and size <= context.target.extra_shared - context.extra_bytes
    return "shared" if of_group == {True} and (extra or _fits(context, size)) else "global"


def _fits(context: Context, size: float) -> bool:
    """Whether `size` bytes fit in the shared memory that a launch has without asking for extra."""
    return size <= context.shared_left - context.target.shared_limit // _SHARED_SPARE


def extra_bytes(body: ir.Block) -> int:
    """The extra shared memory that a launch of this code must ask for."""
    allocs = walk.find(body, ir.Alloc)
    starts = ((alloc, getattr(alloc.buffer, "extra", None)) for alloc in allocs)
    return max((_end(alloc, start) for alloc, start in starts if start is not None), default=0)


def _end(alloc: ir.Alloc, start: int) -> int:
    return start + -(-int(bytes_of(alloc)) // 16) * 16


def _allocate(
    context: Context,
    alloc: ir.Alloc,
    space: Space,
    family: object,
    *,
    per_thread: bool,
    extra: bool,
) -> tuple[Layout, ir.Block]:
    buffer, facts = alloc.buffer, context.facts
    if not all(map(facts.is_host, alloc.shape)):
        lines = excerpt(alloc.span) if alloc.span else []
        message = (
            f"{alloc.span}: the size of `{buffer.name}` depends on device data, with no bound that "
            "is known at launch, so a parallel iteration cannot hold it"
        )
        raise DeviceError("\n".join([message, *lines, "   help: bound the size with min(size, n)"]))
    type = I64 if space == "global" else I32
    tails = ([low.to(e, type) for e in alloc.shape[k:]] for k in range(buffer.rank + 1))
    sizes = [facts.param(f"{buffer.name}_stride", low.mul(low.to(1, type), *t)) for t in tails]
    place = {"private": "private memory", "shared": "shared memory", "global": "global scratch"}
    context.notes.append(f"`{buffer.name}` lives in {place[space]}")
    if space != "global":
        length = max(1, build.value_of(sizes[0]))
        memory = Memory(buffer.name, buffer.type, 1, space, None, family)
        if space == "shared" and extra:
            memory = replace(memory, extra=context.extra_bytes)
            context.extra_bytes = _end(alloc, context.extra_bytes)
        elif space == "shared":
            context.shared_bytes += length * buffer.type.dtype.itemsize + 16
        declare = ir.Alloc(memory, (build.index(length),), span=alloc.span)
        return Layout(memory, tuple(sizes[1:]), type), (declare,)
    memory = low.scratch(buffer.name, buffer.type, family)
    context.slotted.append(Slotted(memory, _capped_size(alloc), per_thread))
    start, strides = ir.Var(I64, f"{buffer.name}_start"), tuple(sizes[1:])
    first = low.mul(low.slot(per_thread=per_thread), sizes[0])
    if per_thread and context.target.schedule == "gpu":
        # A group's arrays are interleaved, so that neighbouring threads use neighbouring elements.
        threads = low.Builtin(I32, "threads")
        first = low.add(low.mul(low.slot(per_thread=False), threads, sizes[0]), low.THREAD)
        strides = tuple(low.mul(stride, threads) for stride in strides)
    return Layout(memory, strides, type, start), (ir.Let(start, first),)


def _capped_size(alloc: ir.Alloc) -> ir.Expr:
    """The number of elements in an array, capped at more than any device can hold.

    Without the cap the product could wrap, and a huge array would seem to fit.
    """
    most = build.index(_TOO_MANY_BYTES // max(1, alloc.buffer.type.dtype.itemsize))
    size: ir.Expr = build.index(1)
    for k, extent in enumerate(low.compare("min", extent, most) for extent in alloc.shape):
        enough = low.ceil_div(most, low.compare("max", extent, 1))
        size = low.mul(low.compare("min", size, enough), extent) if k else extent
    return size


def _register_tile(
    context: Context, placed: Placed, alloc: ir.Alloc, threads: int
) -> tuple[Layout, ir.Block] | None:
    """Puts an array in registers if each element is only ever touched by one thread."""
    buffer = alloc.buffer
    if bytes_of(alloc) == math.inf:
        return None
    shape = tuple(build.value_of(extent) for extent in alloc.shape)
    group = inner_nests(placed.body)[0]
    users = [nest for nest in inner_nests(group.body) if buffer in Effects.of(nest).uses]
    if not users or len(list(_touches(users, buffer))) != len(list(_touches(group, buffer))):
        return None
    depth = min(len(nest.axes) for nest in users)
    for nest in users:
        counts = constant_counts(nest.axes)
        own = [Poly.atom(axis.var) for axis in nest.axes[:depth]]
        if counts is None or counts[:depth] != shape[:depth] or not depth:
            return None
        if any(not reduction.reducer.exact for reduction in nest.reductions):
            return None
        if any(list(map(context.poly, t.index[:depth])) != own for t in _touches(nest, buffer)):
            return None
        # If a nest has more axes than the tile, each thread loops over the rest. That is allowed
        # only if the leading axes alone give every thread some work.
        splits = math.prod(shape[:depth]) >= threads and not nest.reductions
        if len(nest.axes) > depth and (nest.axes[0].var in placed.turns or not splits):
            return None
    turns = -(-math.prod(shape[:depth]) // threads)
    each = math.prod(shape[depth:])
    if not 0 < turns * each * buffer.type.dtype.itemsize <= context.choices.register_bytes:
        return None

    def change(node: Any) -> Any:
        if not isinstance(node, ir.Nest) or not any(node is user for user in users):
            return node
        turn = placed.turns.setdefault(node.axes[0].var, ir.Var(I32, "turn"))
        leading = (turn, *(low.to(0, I32) for _ in range(depth - 1)))

        def redirect(inner: Any) -> Any:
            own = isinstance(inner, Access) and inner.buffer is buffer
            return replace(inner, index=leading + inner.index[depth:]) if own else inner

        body = walk.rewrite(node.body, redirect)
        for axis in reversed(node.axes[depth:]):
            body = low.loop(axis.var, 0, axis.count, body)
        return replace(node, axes=node.axes[:depth], body=body)

    placed.body = walk.rewrite(placed.body, change)
    memory, declare = low.array(buffer.name, buffer.type, turns * each)
    inner = (math.prod(shape[k + 1 :]) for k in range(depth, buffer.rank))
    return Layout(memory, (*[each] * depth, *inner), I32), (declare,)


def _unrolled(body: ir.Block, tiles: set[ir.Buffer], most: int) -> ir.Block:
    """Unrolls the short constant loops around accesses to arrays that fit in registers.

    Registers have no addresses, so the subscripts must become constants. Unrolling the loops
    further out lets the next turn's loads start under this turn's arithmetic.
    """

    def turns(loop: ir.For) -> int | None:
        bounds = [build.value_of(bound) for bound in (loop.start, loop.stop, loop.step)]
        return None if None in bounds or not bounds[2] else len(range(*bounds))

    def size(node: ir.Node) -> int:
        if isinstance(node, ir.Expr):
            return walk.size(node)
        times = (turns(node) or 1) if isinstance(node, ir.For) else 1
        return 1 + times * sum(map(size, walk.children(node)))

    def change(node: Any) -> Any:
        if not isinstance(node, ir.For) or turns(node) is None or has_long_loop(node):
            return node
        outer = tiles.difference(walk.bound(node))
        pays = any(access.buffer in outer for access in accesses(node))
        return replace(node, unroll=True) if pays and size(node) <= most else node

    return walk.rewrite(body, change)


def _touches(tree: object, buffer: ir.Buffer) -> Iterator[Access]:
    return (access for access in accesses(tree) if access.buffer is buffer)
