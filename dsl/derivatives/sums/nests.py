"""Chooses a way for each nest's additions to adjoints."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ... import ir
from ...analysis.ownership import Definitions, Ownership
from ...ir import build, effects, scoping, walk
from ...types import members
from .. import liveness
from ..nodes import Add, Bind, Name, Pull
from ..writer import Index, Writer, is_group, shapes_of, zero
from .gathers import gather
from .registers import out_of_loops
from .shared import Moved, Mover
from .sites import Site, Sites, replaced


def without_collisions(body: ir.Block) -> ir.Block:
    return _Improver(body).statements(body)


def _same_for_all(site: Site, found: Sites) -> bool:
    """Whether no subscript depends on the nest's iteration, or on any array."""
    sources: defaultdict[Name, list[object]] = defaultdict(list)
    for stmt in walk.find(
        found.nest, (ir.Let, ir.Assign, Add, ir.For, ir.Axis, ir.Fold, ir.Atomic, ir.Update)
    ):
        sources[stmt.var].append(stmt if isinstance(stmt, ir.Axis) else scoping.header(stmt))
    reached = walk.reachable(walk.names(site.pull.index), lambda name: walk.names(sources[name]))
    inner = [sources[name] for name in reached]
    return reached.keys().isdisjoint(found.axes) and not walk.holds(
        (site.pull.index, inner), ir.Load
    )


class _Improver(Writer):
    def __init__(self, body: ir.Block) -> None:
        super().__init__(None)
        self.known, self.shapes = Definitions(body), shapes_of(body, ())
        self.binds = {bind.buffer: bind for bind in walk.find(body, Bind)}

    def statements(self, block: ir.Block) -> ir.Block:
        with self.block() as out:
            for stmt in block:
                self.span = stmt.span or self.span
                if not walk.holds(stmt, Pull):
                    self.out.append(stmt)
                elif isinstance(stmt, ir.Nest):
                    self.nest(stmt)
                else:
                    inner = {k: self.statements(b) for k, b in scoping.blocks_of(stmt).items()}
                    self.out.append(scoping.with_blocks(stmt, inner))
        return _without_zeros(out, self.shapes, self.known)

    def nest(self, nest: ir.Nest) -> None:
        after: list[ir.Stmt] = []
        tried: set[object] = set()
        while True:
            found = Sites(nest, self.known)
            key, way = next(((k, w) for k, w in self.ways(found) if k not in tried), (None, None))
            if way is None:
                break
            tried.add(key)
            nest = way(after) or nest
        self.emit(self.owned(out_of_loops(found, self.shapes)), *after)

    def owned(self, nest: ir.Nest) -> ir.Nest:
        """Makes plain the additions through a `Bind` that cannot collide.

        The code generator does that for other arrays, but it knows less about these.
        """
        pulled = {pull.buffer for pull in walk.find(nest, Pull)}
        plain = set()
        for buffer in () if is_group(nest) else pulled & self.binds.keys():
            bind = self.binds[buffer]
            roots = {view.source for view in bind.views}
            rivals = (self.binds.get(other) for other in pulled - {buffer})
            if roots & pulled or any(r and not (r.label and r.label is bind.label) for r in rivals):
                continue
            touches = [access for access in effects.accesses(nest) if access.buffer is buffer]
            if Ownership(nest, self.known).apart(touches) == build.TRUE:
                plain.add(buffer)

        def change(node: Any) -> Any:
            own = isinstance(node, Pull) and node.buffer in plain
            return build.plain_update(node) if own else node

        return walk.rewrite((nest,), change)[0] if plain else nest

    def ways(
        self, found: Sites
    ) -> Iterator[tuple[object, Callable[[list[ir.Stmt]], ir.Nest | None]]]:
        """What to try, best first. Each gives what is left of the nest, or None if it fails."""
        shared = [site for site in found.all if not set(found.axes).issubset(site.keys)]
        groups: defaultdict[tuple[ir.Var, ...], list[Site]] = defaultdict(list)
        uneven = set()  # the outer loops that hold a site with a subscript that cannot be a key's
        parts: defaultdict[tuple[ir.Var, ...], list[Site]] = defaultdict(list)
        for site in shared:
            keys = tuple(var for var in found.loops if var in site.keys)
            outer = tuple(
                k for k in keys if any(k in walk.bound(scoping.header(s)) for s in site.around[:1])
            )
            plain = None not in site.lines and len(keys) == len(site.keys)
            if plain:
                groups[keys].append(site)
            if len(keys) == len(site.keys) and _same_for_all(site, found):
                parts[outer].append(site)
                uneven |= set() if plain else {outer}

        def move(
            sites: list[Site], keys: tuple[ir.Var, ...], how: Callable[[Mover], Moved | None]
        ) -> Any:
            mover = Mover(self, found, sites, list(keys), self.shapes)
            return lambda after: self.placed(
                found, sites, self.apart(sites, keys) and how(mover), after
            )

        for keys in (keys for keys in parts if keys in uneven):
            yield (Mover.in_parts, keys), move(parts[keys], keys, Mover.in_parts)
        for keys, sites in groups.items():
            yield (Mover.as_reductions, keys), move(sites, keys, Mover.as_reductions)
        for keys, sites in parts.items():
            yield (Mover.in_parts, keys), move(sites, keys, Mover.in_parts)
        for buffer in dict.fromkeys(site.pull.buffer for site in found.all):
            own = [site for site in found.all if site.pull.buffer is buffer]
            if found.collide(own):
                yield buffer, lambda _, own=own: self.gathered(found, own)  # type: ignore[misc]

    @staticmethod
    def apart(sites: list[Site], keys: tuple[ir.Var, ...]) -> bool:
        """Whether each array's sites agree on where the keys stand, so that keys never meet."""
        forms: dict[ir.Buffer, object] = {}
        for site in sites:
            form = [line if line and line.var in keys else None for line in site.lines]
            if forms.setdefault(site.pull.buffer, form) != form:
                return False
        return True

    def rest(self, nest: ir.Nest, also: list[Name]) -> ir.Nest:
        """The nest without the code that only the moved additions needed."""
        wanted = [*effects.written(nest), *(r.var for r in nest.reductions), *also]
        inside = set(walk.bound(nest.body))
        body = liveness.prune(nest.body, [n for n in wanted if n not in inside], replay=True)[0]
        return replace(nest, body=body)

    def gathered(self, found: Sites, sites: list[Site]) -> ir.Nest | None:
        with self.block() as code:
            done = gather(self, found, sites, self.shapes[sites[0].pull.buffer])
        self.emit(*code)
        return self.rest(replaced(found.nest, sites, lambda _: ()), []) if done else None

    def placed(
        self, found: Sites, sites: list[Site], moved: Moved | bool | None, after: list[ir.Stmt]
    ) -> ir.Nest | None:
        """Puts a new nest before the old one, or after it if that can then fill its tape."""
        if not isinstance(moved, Moved):
            return None
        left, tape = replaced(found.nest, sites, lambda _: ()), moved.tape
        if not tape.arrays:
            self.emit(*moved.code)
            return self.rest(left, [])
        tape.allocate(self, tuple(axis.count for axis in left.axes))
        read = {load.buffer for load in walk.find(moved.code, ir.Load)}
        written = effects.written(left) - found.inside
        if (
            not any(tape.arrays.values())
            and read.isdisjoint(written)
            and len(moved.prefix) > moved.replaces
        ):
            after += moved.code
            # Stores at the end leave a long loop its schedules.
            start, stores = moved.prefix[: moved.replaces], moved.prefix[moved.replaces :]
            end = left.body[moved.replaces :]
            changed = {stmt.var for stmt in walk.find(end, (ir.Assign, Add))}
            order = (end, stores) if changed.isdisjoint(walk.names(stores)) else (stores, end)
            return self.rest(replace(left, body=(*start, *order[0], *order[1])), [])
        filling = liveness.prune(moved.prefix, tape.arrays, replay=True)[0]
        self.emit(*walk.fresh((replace(left, body=filling, reductions=()),)), *moved.code)
        return self.rest(left, [])


def _without_zeros(
    block: list[ir.Stmt], shapes: dict[ir.Buffer, Index], known: Definitions
) -> ir.Block:
    """Where a nest adds to every element of an array of zeros, it stores instead."""
    blank: dict[ir.Buffer, int] = {}  # with the position of the nest that clears each
    out: list[ir.Stmt | None] = list(block)
    for k, stmt in enumerate(block):
        for buffer in [name for name in walk.names(stmt) if name in blank]:
            assert isinstance(buffer, ir.Buffer)
            cleared, now = blank.pop(buffer), out[k]
            if isinstance(now, ir.Nest) and (
                stores := _storing(now, buffer, shapes[buffer], known)
            ):
                out[cleared], out[k] = None, stores
        match stmt:
            case ir.Nest(body=(ir.Store(path=(), guard=None) as store,), reductions=()):
                whole = tuple(axis.count for axis in stmt.axes) == shapes.get(store.buffer)
                whole = whole and store.index == tuple(axis.var for axis in stmt.axes)
                if (
                    whole
                    and not members(store.value.type)
                    and store.value == zero(store.value.type)
                ):
                    blank[store.buffer] = k
    return tuple(filter(None, out))


def _storing(nest: ir.Nest, buffer: ir.Buffer, shape: Index, known: Definitions) -> ir.Nest | None:
    found = Sites(nest, known)
    sites = [site for site in found.all if site.pull.buffer is buffer]
    if not sites or walk.holds(nest, ir.View, ir.Break) or found.collide(sites):
        return None
    first = sites[0]
    loops = [
        var
        for s in (nest, *first.around)
        for var in walk.bound(scoping.header(s))
        if var in found.loops
    ]
    counts = sum(len(s.axes) if isinstance(s, ir.Nest) else 1 for s in (nest, *first.around))
    if counts != len(loops) or sorted(map(id, loops)) != sorted(map(id, first.keys)):
        return None
    if not all(map(found.covers, first.lines, shape)):
        return None
    if any(site.lines != first.lines for site in sites if site.position == first.position):
        return None
    pull = first.pull
    value = build.op("add", pull.value, 0)  # which makes 0 of -0
    store = ir.Store(buffer, pull.index, value, (), pull.guard, span=pull.span)
    return replaced(nest, [first], lambda _: store)
