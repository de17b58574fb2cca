"""Turns rebound array names into integers, so that derivatives never have to follow a pointer.

A *root* is an array with storage of its own. Each rebound name gets a variable with the number of
the root that it leads to, and variables for whatever varies in its window on that root.

    for t in range(steps):              for t in range(steps):
        step(u, v)                          u = [a, b][u_root]; v = [a, b][v_root]
        u, v = v, u                         step(u, v)
                                            u_root, v_root = v_root, u_root

The reverse sweep recovers those integers like any others, and uses them on the adjoints' roots. A
nest that is in no other gets its names from `Bind`s, as above, if what it writes is sure to be
apart from its other arrays. Any other access becomes a choice between accesses to the roots.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import reduce
from itertools import combinations
from typing import Any

from ... import ir
from ...ir import build, effects, scoping, walk
from ...passes import lifetimes
from ...types import I64
from ..nodes import Bind
from ..writer import ZERO, Index, Writer

_Pairs = frozenset[frozenset[ir.Buffer]]


def without_views(kernel: ir.Kernel) -> ir.Block:
    if not walk.holds(kernel.body, ir.View):
        return kernel.body
    body = lifetimes.extend(kernel, everywhere=True).body
    remover = _Remover(body, kernel)
    remover.statements(body)
    return tuple(remover.out)


@dataclass(frozen=True)
class _Window:
    """As in a `View`, but on a root."""

    origin: Index
    steps: tuple[Index, ...]

    def at(self, index: Index) -> Index:
        return _moved(self.origin, index, self.steps)

    def then(self, view: ir.View) -> _Window:
        still = (ZERO,) * len(self.origin)
        return _Window(
            self.at(view.origin), tuple(_moved(still, s, self.steps) for s in view.steps)
        )

    @property
    def numbers(self) -> Index:
        return (*self.origin, *(number for step in self.steps for number in step))

    @staticmethod
    def of(numbers: Index, rank: int) -> _Window:
        rows = [numbers[k : k + rank] for k in range(0, len(numbers), rank)]
        return _Window(rows[0], tuple(rows[1:]))


def _moved(start: Index, counts: Index, steps: tuple[Index, ...]) -> Index:
    for count, step in zip(counts, steps, strict=True):
        moves = (build.op("mul", count, size) for size in step)
        start = tuple(build.op("add", *pair) for pair in zip(start, moves, strict=True))
    return start


class _Sharing:
    """Follows the statements in order. `at` has the pairs that may overlap before each nest."""

    def __init__(self, body: ir.Block) -> None:
        self.at: defaultdict[ir.Var, _Pairs] = defaultdict(frozenset)  # by the nest's first axis
        self._jumps: defaultdict[ir.Label | None, _Pairs] = defaultdict(frozenset)
        self._run(body, frozenset())

    def _run(self, block: ir.Block, pairs: _Pairs) -> _Pairs:
        for stmt in block:
            match stmt:
                case ir.Nest():
                    self.at[stmt.axes[0].var] |= pairs
                case ir.View(buffer=name, source=source) if name is not source:
                    others = frozenset({source}).union(*(p for p in pairs if source in p))
                    others = frozenset({source}) if stmt.fresh else others
                    pairs = frozenset(pair for pair in pairs if name not in pair)
                    pairs |= {frozenset((name, other)) for other in others - {name}}
                case ir.Break() | ir.Continue():
                    self._jumps[stmt.label] |= pairs
                case ir.If():
                    pairs = self._run(stmt.then, pairs) | self._run(stmt.otherwise, pairs)
                case ir.Scope():
                    pairs = self._run(stmt.body, pairs) | self._jumps[stmt.label]
                case ir.For() | ir.Loop():
                    while more := (self._run(stmt.body, pairs) | self._jumps[stmt.label]) - pairs:
                        pairs |= more
        return pairs


class _Remover(Writer):
    def __init__(self, body: ir.Block, kernel: ir.Kernel) -> None:
        super().__init__(kernel.span)
        self.sharing = _Sharing(body)
        views = list(walk.find(body, ir.View))
        names = dict.fromkeys(view.buffer for view in views)
        roots = dict.fromkeys(view.source for view in views if view.source not in names)
        self.numbers = {root: number for number, root in enumerate(roots)}
        self.windows: dict[ir.Buffer, dict[ir.Buffer, _Window]] = {name: {} for name in names}
        for root in roots:
            self.windows[root] = {root: _Window((ZERO,) * root.rank, build.unit_steps(root.rank))}
        while any([self.widen(view) for view in views]):  # noqa: C419  # each must be visited
            pass
        self.which: dict[ir.Buffer, ir.Expr] = {}
        for name, windows in self.windows.items():
            only = build.index(self.numbers[next(iter(windows))]) if len(windows) == 1 else None
            self.which[name] = only or ir.Var(I64, f"{name.name}_root")
        # A name keeps its shape, so one that the whole kernel can see serves for all its views.
        steady = {*kernel.params}
        for stmt in body:
            if not isinstance(stmt, ir.Let | ir.Check):
                break
            steady.update(walk.bound(stmt))
        self.shapes: dict[ir.Buffer, Index] = {}
        for name in names:
            columns = zip(*(view.shape for view in views if view.buffer is name), strict=True)
            self.shapes[name] = tuple(
                column[0]
                if len(set(column)) == 1
                and steady.issuperset(walk.names(column))
                and not walk.holds(column, ir.Load)
                else ir.Var(I64, f"{name.name}_size")
                for column in columns
            )
        self.steady = steady
        self.unmade = {alloc.buffer for alloc in walk.find(body, ir.Alloc)}

    def roots(self, name: ir.Buffer) -> dict[ir.Buffer, _Window]:
        """The name's window on each root that it can lead to by now."""
        return {root: w for root, w in self.windows[name].items() if root not in self.unmade}

    def widen(self, view: ir.View) -> bool:
        """Lets the view's name have this window too. A number that differs becomes a variable."""
        own, changed = self.windows[view.buffer], False
        for root, source in list(self.windows[view.source].items()):
            new = source.then(view).numbers
            old = own[root].numbers if root in own else [n if _is_const(n) else None for n in new]
            merged = tuple(
                a if a is not None and (isinstance(a, ir.Var) or a == b) else ir.Var(I64, "window")
                for a, b in zip(old, new, strict=True)
            )
            if root not in own or merged != own[root].numbers:
                shapeless = _Window((), ((),) * view.buffer.rank)
                own[root], changed = _Window.of(merged, root.rank) if root.rank else shapeless, True
        return changed

    def variables(self, name: ir.Buffer) -> list[ir.Var]:
        numbers = [n for window in self.windows[name].values() for n in window.numbers]
        found = (self.which[name], *self.shapes[name], *numbers)
        return [var for var in found if isinstance(var, ir.Var) and var not in self.steady]

    def statements(self, block: ir.Block) -> None:
        for stmt in block:
            self.span = stmt.span or self.span
            match stmt:
                case ir.Declare(name=ir.Buffer() as name):
                    for var in self.variables(name) if name in self.shapes else ():
                        self.emit(ir.Declare(var), ir.Assign(var, ZERO))
                case ir.View():
                    self.point(self.loads(stmt))
                case ir.Nest() if not self.nests and self.can_bind(stmt):
                    self.bind(stmt)
                case _:
                    self.statement(stmt)
            if isinstance(stmt, ir.Alloc):
                self.unmade.remove(stmt.buffer)

    def statement(self, stmt: ir.Stmt) -> None:
        stmt = walk.map_children(stmt, lambda n: n if isinstance(n, ir.Stmt) else self.loads(n))
        blocks = {"body": stmt.body} if isinstance(stmt, ir.Update) else scoping.blocks_of(stmt)
        for key, inner in blocks.items():
            with self.block(stmt if isinstance(stmt, ir.Nest) else None) as out:
                self.statements(inner)
            blocks[key] = tuple(out)
        stmt = scoping.with_blocks(stmt, blocks)
        if not isinstance(stmt, effects.WRITES) or stmt.buffer not in self.shapes:
            self.emit(stmt)
            return
        result = None
        if isinstance(stmt, ir.Atomic | ir.Update):
            result = stmt.var
            self.emit(ir.Declare(result), ir.Assign(result, build.filled(result.type, 0)))
        choice: ir.Block = ()
        for test, access in reversed(self.choices(stmt)):
            access = walk.fresh(access)
            side = (access, ir.Assign(result, access.var)) if result else (access,)
            choice = (ir.If(test, side, choice, span=self.span),) if choice else side
        self.emit(*choice)

    def choices(self, access: Any) -> list[tuple[ir.Expr, Any]]:
        """The access on each root, with the condition that it is the right one."""
        which = self.which[access.buffer]
        return [
            (
                build.op("eq", which, self.numbers[root]),
                replace(access, buffer=root, index=window.at(access.index)),
            )
            for root, window in self.roots(access.buffer).items()
        ]

    def loads[T: ir.Node](self, tree: T) -> T:
        def change(node: Any) -> Any:
            if not isinstance(node, ir.Load) or node.buffer not in self.shapes:
                return node
            *others, (_, last) = self.choices(node)
            return reduce(
                lambda rest, choice: build.select(choice[0], choice[1], rest), others, last
            )

        return walk.rewrite((tree,), change)[0]

    def point(self, view: ir.View) -> None:
        name = view.buffer
        pairs = [(self.which[name], self.which[view.source])]
        pairs += zip(self.shapes[name], view.shape, strict=True)
        for root, source in self.windows[view.source].items():
            pairs += zip(self.windows[name][root].numbers, source.then(view).numbers, strict=True)
        own = self.variables(name)
        values = [(var, self.let(value, var.name)) for var, value in pairs if var in own]  # type: ignore[attr-defined]
        self.emit(*(ir.Assign(var, value) for var, value in values))  # type: ignore[arg-type]

    def used(self, nest: ir.Nest) -> list[ir.Buffer]:
        return [name for name in walk.free(nest) if isinstance(name, ir.Buffer)]

    def can_bind(self, nest: ir.Nest) -> bool:
        used, written = self.used(nest), effects.written(nest)
        if self.shapes.keys().isdisjoint(used) or walk.holds(nest, ir.View):
            return False
        pairs = self.sharing.at[nest.axes[0].var]
        return not any(pair & written and pair.issubset(used) for pair in pairs)

    def bind(self, nest: ir.Nest) -> None:
        names = {name: replace(name) for name in self.used(nest) if name in self.shapes}
        pairs = self.sharing.at[nest.axes[0].var]
        label = ir.Label() if pairs.isdisjoint(map(frozenset, combinations(names, 2))) else None
        for name, new in names.items():
            windows, shape = self.roots(name), self.shapes[name]
            views = tuple(
                ir.View(new, root, shape, w.origin, w.steps) for root, w in windows.items()
            )
            numbers = tuple(self.numbers[root] for root in windows)
            self.emit(ir.Declare(new), Bind(new, self.which[name], numbers, views, label))
        self.emit(walk.substitute(nest, names))


def _is_const(value: ir.Expr) -> bool:
    return isinstance(value, ir.Const)
