"""Runs a small tile of iterations in one thread, with few and wide accesses to memory.

A stream is an access that every iteration makes, at an offset that is known when the iteration
starts. The streams of a tile are gathered into windows: small private arrays, which the C compiler
keeps in registers. A window is loaded before the tile runs, or stored after it. Where it is
aligned, it moves a pack at a time, which is usually 16 bytes.

For four iterations of `v[i] = u[i - 1] + u[i + 1]`, starting at an aligned `i`:

    u_tile[0] = u[i - 1]
    u_tile[1:5] = u[i:i + 4]                # one wide load
    u_tile[5] = u[i + 4]
    for lane in range(4):                   # unrolled
        v_tile[lane] = u_tile[lane] + u_tile[lane + 2]
    v[i:i + 4] = v_tile                     # one wide store

That is four accesses in place of twelve. The two reads of `u` share a window, because they are a
few whole steps apart. The arithmetic stays scalar.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from ....dsl import ir
from ....dsl.ir import build, walk
from ....dsl.ir.effects import Access, accesses
from ....dsl.ir.poly import ONE, Monomial, Poly
from ....dsl.span import Span
from ....dsl.types import I64
from ... import low
from ...common.footprint import escapes, has_long_loop, with_callees
from ...low import Memory
from ...lowering.context import Context
from ...plan import Misalignment

# The nodes that a 64-bit division counts for in `is_light`. It is a subroutine on a GPU, and NVRTC
# can take a minute to compile a few dozen of them.
_LONG_DIVISION = 400

NOTHING = Poly.number(0)

# A tile's dimensions, each as a variable and its count. The last variable is the lane.
Dims = Sequence[tuple[ir.Var, int]]
# An element of a window, as a number of steps along each dimension.
Place = tuple[int, ...]


def is_light(context: Context, body: ir.Block) -> bool:
    """Whether a body is small enough that running several iterations in one thread should pay."""
    bodies = with_callees(body)
    divisions = sum(
        op.name in ("floordiv", "mod")
        and op.type.dtype.itemsize == 8
        and not isinstance(op.args[1], ir.Const)
        for op in walk.find(bodies, ir.Op)
    )
    size = walk.size(bodies) + _LONG_DIVISION * divisions
    return not has_long_loop(body) and size <= context.choices.light_nodes


def per_pack(context: Context, memory: ir.Buffer) -> int:
    """How many of an array's elements fill one wide access."""
    return context.choices.pack_bytes // memory.type.dtype.itemsize


def can_pack(context: Context, memory: ir.Buffer) -> bool:
    """Whether this is a global array of which a pack holds a whole number of elements."""
    assert isinstance(memory, Memory)
    size = memory.type.dtype.itemsize
    whole = memory.origin is not None and not memory.bytewise
    return whole and size in (1, 2, 4, 8, 16) and size <= context.choices.pack_bytes


def _certain_loads(node: ir.Node) -> Iterator[ir.Load]:
    """The loads that evaluating an expression always makes."""
    if getattr(node, "guard", None) is not None:
        return
    if isinstance(node, ir.Load):
        yield node
    if isinstance(node, ir.Select):
        yield from _certain_loads(node.condition)
    elif isinstance(node, ir.Op | ir.Call | ir.Make | ir.Member | ir.Load):
        for child in walk.children(node):
            yield from _certain_loads(child)


def streams(context: Context, body: ir.Block) -> list[Access]:
    """The accesses that every iteration makes, at offsets that are known when it starts.

    If an array is written, its accesses qualify only if they all touch the same element, and the
    iteration is sure to store that element. Otherwise a window could hold a stale value.
    """
    certain: list[Access] = []
    for stmt in body:
        if getattr(stmt, "guard", None) is None:
            for child in walk.children(stmt):
                certain += _certain_loads(child)
            if isinstance(stmt, ir.Store) and not stmt.path:
                certain.append(stmt)
        if escapes(stmt) or walk.holds(stmt, low.Failed):
            break
    inside = set(walk.bound(body))
    lets = list(walk.find(body, ir.Let))
    # A late value is one that is not known at the start. It disqualifies an offset even where it
    # cancels, as in `i + t - t`, because the offset's code still names it.
    late = inside - {let.var for let in lets}

    def is_late(expr: ir.Expr) -> bool:
        return walk.holds(expr, ir.Load) or not late.isdisjoint(walk.names(expr))

    for let in lets:
        if is_late(let.value):
            late.add(let.var)
    touches: dict[object, list[Access]] = {}
    for access in accesses(body):
        assert isinstance(access.buffer, Memory)
        touches.setdefault(access.buffer.family, []).append(access)

    def qualifies(access: Access) -> bool:
        assert isinstance(access.buffer, Memory)
        poly = context.poly(access.index[0])
        if not can_pack(context, access.buffer) or not inside.isdisjoint(walk.names(poly.atoms)):
            return False
        if is_late(access.index[0]):
            return False
        family = touches[access.buffer.family]
        if all(isinstance(other, ir.Load) for other in family):
            return True
        if len(family) > 1 and all(isinstance(other, ir.Store) for other in family):
            # As in `out[0, i], out[1, i] = a, b`. All keep their order, since all are gathered.
            gaps = [context.poly(other.index[0]) - poly for other in family]
            if len(set(gaps)) > 1:
                return len(set(gaps)) == len(gaps) and all(
                    other.buffer is access.buffer
                    and any(other is each for each in certain)
                    and not is_late(other.index[0])
                    and all(map(context.facts.is_host, gap.atoms))
                    for other, gap in zip(family, gaps, strict=True)
                )
        stored = any(isinstance(a, ir.Store) and a.buffer is access.buffer for a in certain)
        return stored and all(
            isinstance(other, ir.Load | ir.Store)
            and other.buffer is access.buffer
            and context.poly(other.index[0]) == poly
            for other in family
        )

    return [access for access in certain if qualifies(access)]


def residue(
    context: Context, memory: ir.Buffer, offset: Poly, width: int, zero: Poly
) -> int | None:
    """The position of an offset within an aligned pack of `width` elements, or None if it varies.

    For `i * stride + 5` and a width of 4, it is 1 if the host says that the array is aligned and
    that `stride` is a multiple of 4. `zero` is a host value that is known to be a multiple of
    `width`, so it can be subtracted from the offset.
    """
    assert isinstance(memory, Memory)
    facts = context.facts
    if facts.is_general and memory.origin in context.common:
        return None
    factors: dict[Monomial, Poly] = {}
    for monomial in offset.terms:
        device = frozenset(part for part in monomial if not facts.is_host(part[0]))
        term = Poly({monomial - device: offset.terms[monomial]}, offset.atoms)
        factors[device] = factors.get(device, Poly.number(0)) + term
    fixed = factors.pop(ONE, Poly.number(0)) + start_of(context, memory) - zero
    tests = [aligned_start(context, memory)]
    for factor in (*factors.values(), fixed - fixed.offset):
        rest = Poly({m: n % width for m, n in factor.terms.items()}, factor.atoms)
        tests.append(build.op("eq", build.op("mod", rest.expr(), width), 0))
    return fixed.offset % width if facts.ask_all(tests) else None


def start_of(context: Context, memory: Memory) -> Poly:
    """How many elements past a multiple of 16 bytes the array starts. For scratch it is 0."""
    if memory.origin not in context.site.buffers:
        return Poly.number(0)
    assert memory.origin is not None
    size = memory.type.dtype.itemsize
    return Poly.atom(build.op("floordiv", Misalignment(I64, memory.origin), size))


def aligned_start(context: Context, memory: Memory) -> ir.Expr:
    """The condition that elements start at multiples of their size. Those of a struct need not."""
    dtype = memory.type.dtype
    if memory.origin not in context.site.buffers or dtype.alignment == dtype.itemsize:
        return build.TRUE
    assert memory.origin is not None
    return build.op("eq", build.op("mod", Misalignment(I64, memory.origin), dtype.itemsize), 0)


@dataclass
class _Window:
    """The elements of one array at `base`, plus whole steps along the tile's dimensions.

    `slopes` says how far the offset moves for one step along each dimension. `shifts` maps the
    offset of each access that shares the window to its place, for the tile's first iteration.
    """

    memory: Memory
    base: Poly
    slopes: tuple[Poly, ...]
    first: Access
    shifts: dict[Poly, Place] = field(default_factory=dict)
    loaded: bool = False
    stored: bool = False
    loaded_at: Span | None = None  # the lines that a profiler charges the transfers to
    stored_at: Span | None = None


def tile(
    context: Context,
    body: ir.Block,
    dims: Dims,
    *,
    active: Callable[[ir.Expr], ir.Expr] | None = None,
    zero: Poly = NOTHING,
) -> ir.Block:
    """Code that runs `body` for all values of the variables in `dims`, with its streams gathered.

    `active(lane)` masks the lanes, if some may not exist. At least one lane must be active. The
    caller must also have made sure that the whole pack around any element lies within its array.
    `zero` is as in `residue`.
    """
    context.learn(body)
    windows = _windows(context, body, dims)
    before: list[ir.Stmt] = []
    lane, lanes = dims[-1]
    live = [
        context.let(f"live{k}", active(low.to(k, lane.type)), before)
        for k in range(lanes)
        if active
    ]
    whole: list[ir.Stmt] = []
    partly: list[ir.Stmt] = []
    moved: dict[tuple[ir.Buffer, Poly], tuple[Memory, ir.Expr]] = {}
    for window in windows:
        filler = _Filler(context, window, dims, body, live, zero)
        before += filler.start
        before += filler.transfers(load=True) if window.loaded else ()
        if window.stored:
            whole += filler.transfers(load=False)
            partly += filler.live_stores()
        for poly, shift in window.shifts.items():
            moved[window.memory, poly] = filler.array, filler.position(shift, [v for v, _ in dims])
    after = low.when(build.all_of(live[:1] + live[-1:]), whole, partly) if whole else ()

    def redirect(node: Any) -> Any:
        if isinstance(node, ir.Load | ir.Store) and node.buffer in {w.memory for w in windows}:
            if found := moved.get((node.buffer, context.poly(node.index[0]))):
                return replace(node, buffer=found[0], index=(found[1],))
        return node

    work = walk.rewrite(body, redirect)
    if active:
        work = low.when(active(dims[-1][0]), work)
    for var, count in reversed(dims):
        work = low.loop(var, 0, count, work, unroll=True)
    return (*before, *work, *after)


def _windows(context: Context, body: ir.Block, dims: Dims) -> list[_Window]:
    windows: list[_Window] = []
    variables, reach = {var for var, _ in dims}, context.choices.window_reach
    for access in streams(context, body):
        assert isinstance(access.buffer, Memory)
        whole = rest = context.poly(access.index[0])
        slopes = []
        for var, _ in dims:
            slope, rest = rest.split(var) or (Poly.atom(var), rest)
            slopes.append(slope)
        if not variables.isdisjoint(walk.walk([p.atoms for p in (*slopes, rest)])):
            continue
        if isinstance(access, ir.Store) and any(
            slope == 0 and count > 1 for slope, (_, count) in zip(slopes, dims, strict=True)
        ):
            windows = [w for w in windows if w.memory is not access.buffer]
            continue
        for window in windows:
            alike = window.memory is access.buffer and window.slopes == tuple(slopes)
            alike = alike and not (window.stored and whole not in window.shifts)
            if alike and (shift := _steps(rest - window.base, slopes, reach)) is not None:
                break
        else:
            window, shift = _Window(access.buffer, rest, tuple(slopes), access), (0,) * len(dims)
            windows.append(window)
        window.shifts[whole] = shift
        if isinstance(access, ir.Store):
            window.stored, window.stored_at = True, access.span
        else:
            window.loaded_at = window.loaded_at or access.span
    for window in windows:
        # A window need not be loaded if the iteration's first access overwrites the whole element.
        first = next(s for s in body if window.memory in walk.names(s))
        touches = [a for a in accesses(first) if a.buffer is window.memory]
        replaces = isinstance(first, ir.Store) and not first.path and first.guard is None
        window.loaded = not (replaces and touches == [first])
    return windows


def _steps(gap: Poly, slopes: Sequence[Poly], reach: int) -> Place | None:
    """`gap` as a whole number of steps along each slope, each at most `reach`, or else None."""
    shift = []
    for slope in slopes:
        lead = max(slope.terms, key=len, default=None)
        steps = 0 if lead is None else round(gap.terms.get(lead, 0) / slope.terms[lead])
        shift.append(steps)
        gap -= slope * steps
    return tuple(shift) if gap == 0 and max(map(abs, shift)) <= reach else None


class _Filler:
    """Lays a window out in a private array, and moves it to and from memory."""

    def __init__(
        self,
        context: Context,
        window: _Window,
        dims: Dims,
        body: ir.Block,
        live: Sequence[ir.Expr],
        zero: Poly,
    ) -> None:
        self.context, self.window, self.live, self.zero = context, window, live, zero
        self.lanes = dims[-1][1]
        self.moving = [slope != 0 for slope in window.slopes]
        # For each element, the lanes that touch it.
        self.users: dict[Place, set[int]] = {}
        for shift, turn in product(window.shifts.values(), product(*(range(n) for _, n in dims))):
            place = tuple(s + t * m for s, t, m in zip(shift, turn, self.moving, strict=True))
            self.users.setdefault(place, set()).add(turn[-1])
        self.lows = [min(column) for column in zip(*self.users, strict=True)]
        self.extents = [max(c) - min(c) + 1 for c in zip(*self.users, strict=True)]
        length = self.position(
            [low + n - 1 for low, n in zip(self.lows, self.extents, strict=True)]
        )
        memory = window.memory
        self.array, declare = low.array(
            f"{memory.name}_tile", memory.type, build.value_of(length) + 1
        )
        self.start: list[ir.Stmt] = [declare]
        origin = _at_origin(window.first.index[0], body, dims)
        self.origin = context.let(f"{memory.name}_at", origin, self.start)

    def position(self, place: Sequence[int], turn: Sequence[ir.Var] = ()) -> ir.Expr:
        """The index in the private array of the element at `place`, moved on by `turn`."""
        moves: list[ir.Expr] = []
        fixed, scale = 0, 1
        for k in reversed(range(len(place))):
            fixed += (place[k] - self.lows[k]) * scale
            if turn and self.moving[k]:
                moves.insert(0, low.mul(turn[k], scale))
            scale *= self.extents[k]
        return low.add(*moves, fixed)

    def offset(self, place: Place) -> ir.Expr:
        """The offset in global memory of the element at `place`."""
        offset = self.origin
        for steps, slope in zip(place, self.window.slopes, strict=True):
            size = _exact(slope.expr(offset.type), slope.atoms)
            move = low.add if steps >= 0 else low.sub
            offset = move(offset, low.mul(size, abs(steps)))
        return offset

    def transfers(self, *, load: bool) -> list[ir.Stmt]:
        """The loads or the stores of the whole window, as wide as alignment allows."""
        memory, slopes = self.window.memory, self.window.slopes
        width = min(self.lanes, per_pack(self.context, memory))
        whole_struct = width == 1 and memory.type.dtype.alignment < memory.type.dtype.itemsize
        wide = whole_struct or (width > 1 and slopes[-1] == 1)
        out: list[ir.Stmt] = []
        left = sorted(self.users)
        while left:
            run = left[:width]
            adjacent = [(*run[0][:-1], run[0][-1] + k) for k in range(width)] == run
            packed = wide and adjacent and self._is_aligned(run[0], width)
            run = run if packed else run[:1]
            transfer = self._transfer(run, load=load, wide=packed)
            out += self._if_needed(run, transfer) if load else (transfer,)
            del left[: len(run)]
        return out

    def _is_aligned(self, place: Place, width: int) -> bool:
        offset = self.window.base
        for steps, slope in zip(place, self.window.slopes, strict=True):
            offset += slope * steps
        return residue(self.context, self.window.memory, offset, width, self.zero) == 0

    def _if_needed(self, places: Sequence[Place], stmt: ir.Stmt) -> ir.Block:
        """Runs `stmt` only if an active lane uses one of these places."""
        lanes = sorted(set().union(*(self.users[place] for place in places)))
        if not self.live or len(lanes) == self.lanes:
            return (stmt,)
        return low.when(build.any_of(self.live[lane] for lane in lanes), (stmt,))

    def _transfer(self, run: Sequence[Place], *, load: bool, wide: bool) -> ir.Stmt:
        there, here = (self.window.memory, self.offset(run[0])), (self.array, self.position(run[0]))
        to, source = (here, there) if load else (there, here)
        move = low.Move(*to, *source, len(run)) if wide else low.store(*to, low.load(*source))
        return replace(move, span=self.window.loaded_at if load else self.window.stored_at)

    def live_stores(self) -> list[ir.Stmt]:
        """Stores the elements of the active lanes one by one, for a pack that is partly masked."""
        return [
            stmt
            for place in sorted(self.users, key=lambda place: place[::-1])
            for stmt in self._if_needed([place], self._transfer([place], load=False, wide=False))
        ]


def _exact(node: Any, atoms: Sequence[ir.Expr]) -> Any:
    """Marks a polynomial's own arithmetic as exact. That inside its atoms may still wrap."""
    if not isinstance(node, ir.Op) or node in atoms:
        return node
    return replace(node, args=tuple(_exact(arg, atoms) for arg in node.args), exact=True)


def _at_origin(offset: ir.Expr, body: ir.Block, dims: Dims) -> ir.Expr:
    """An offset for the tile's first iteration, without the variables that the body binds."""
    values: dict[ir.Node, ir.Expr] = {var: low.to(0, var.type) for var, _ in dims}
    lets = {let.var: let.value for let in walk.find(body, ir.Let)}

    def change(node: Any) -> Any:
        if isinstance(node, ir.Var):
            if node in lets and node not in values:
                values[node] = walk.rewrite(lets[node], change)
            return values.get(node, node)
        return low.refold(node)

    return walk.rewrite(offset, change)
