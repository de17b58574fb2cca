"""Cuts a kernel into a program for the host, and sites of work for the device.

`optimise` runs the passes that need no device. `_Planner` then walks the statements in order, and
`placement` tells it which of them the device runs. The example in `placement` becomes:

    host:       h = dt / 2; launch site 1; launch site 2
    site 1:     s = sum(x); scale_cell = h / s; taken_cell = s > 0
    site 2:     if not taken_cell: return
                x[:] = x * scale_cell

A cell is a 0-d buffer that carries one of the device's scalars from one site to another. The host
never waits here. It waits, with a `Fetch`, only where it needs a value of the device's itself.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from ...dsl import ir
from ...dsl.ir import build, walk
from ...dsl.ir.scoping import header
from ...dsl.ir.verify import verify_pass
from ...dsl.types import BOOL, I64, Fixed, member_type
from .. import low
from ..common import folds
from ..common.footprint import Effects, has_long_loop, prints
from ..common.scatters import make_plain
from ..common.simplify import map_blocks, map_functions, map_own, simplify
from ..plan import Checkpoint, Fetch, Free, Plan, final_checkpoint
from . import fuse as fusion
from .aliasing import overlaps
from .guarded_loops import guard_loops
from .placement import Placement
from .row_fusion import fuse_rows
from .sites import SiteMaker
from .updates import expand_updates


@ir.node
class _Results(ir.Stmt):
    """Stands last in the body, so that passes keep and rewrite what the kernel returns."""

    values: tuple[ir.Expr | ir.Buffer, ...]


def optimise(
    kernel: ir.Kernel,
    notes: fusion.Notes,
    *,
    fuse: bool = True,
    after: Callable[[str, ir.Kernel], None] = lambda name, kernel: None,
) -> ir.Kernel:
    """Runs the passes that need no device. `after` gets the name and the result of each."""

    def whole(body: ir.Block) -> ir.Kernel:
        results = body[-1]
        assert isinstance(results, _Results)
        return replace(kernel, body=body[:-1], results=results.values)

    def done(name: str, body: ir.Block) -> ir.Block:
        result = whole(body)
        verify_pass(name, kernel.body, result)
        after(name, result)
        return body

    body = done("simplify", simplify((*expand_updates(kernel.body), _Results(kernel.results))))
    body = done("scatters", make_plain(body, overlaps(body)))
    return whole(done("fuse", fuse_rows(fusion.fuse(body, notes), notes) if fuse else body))


def plan(kernel: ir.Kernel, on_device: frozenset[int] = frozenset(), *, fuse: bool = True) -> Plan:
    """The plan of a kernel. `on_device` has the positions of the scalars that arrive in buffers."""
    notes: fusion.Notes = []
    optimised = optimise(kernel, notes, fuse=fuse)
    arriving = [p for k, p in enumerate(kernel.params) if k in on_device and isinstance(p, ir.Var)]
    planner = _Planner(optimised, arriving, notes)
    params = tuple(planner.cells.get(p, p) if isinstance(p, ir.Var) else p for p in kernel.params)
    body, results = planner.run()
    body = _clip_items(map_functions(body, _clip_items))
    return Plan(kernel, params, body, results, tuple(planner.maker.sites), tuple(notes))


class _Planner:
    """Builds the host's program in `out`.

    Statements for the device gather in `pending`, until something forces them out as a site. That
    is how the serial code after a reduction comes to run in the reduction's last stage, with no
    launch of its own.
    """

    def __init__(self, kernel: ir.Kernel, arriving: list[ir.Var], notes: fusion.Notes) -> None:
        self.kernel, self.notes = kernel, notes
        self.placement = Placement(kernel.body, arriving)
        body = self._free_groups(kernel.body)
        self.maker = SiteMaker(kernel.name, overlaps(body))
        self.body = guard_loops(body, kernel.results, arriving, notes)
        if self.body is not body:
            self.placement = Placement(self.body, arriving)
        self.mentions = Counter(walk.find((self.body, kernel.results), ir.Var))
        self.mutable = {stmt.var for stmt in walk.find(self.body, ir.Assign)}
        self.cells = {var: _cell(var) for var in arriving}
        self.arriving = set(arriving)
        # Cheap values of the device, which each site computes again rather than read from a cell.
        self.recipes: dict[ir.Var, ir.Let] = {}
        # The host's copy of each device variable that it has waited for.
        self.fetched: dict[ir.Var, ir.Var] = {}
        # In a branch of a predicated `if` or in a guarded loop, the device's flag for running it.
        self.predicate: ir.Var | None = None
        self.branch_ends: dict[ir.Var, ir.Label] = {}  # the label that ends each such branch
        self.pending: list[ir.Stmt] = []
        self.out: list[ir.Stmt] = []

    def _free_groups(self, block: ir.Block) -> ir.Block:
        """Moves reductions out of nests with heavy iterations, into nests of their own.

        A reduction's order gives each thread several iterations. That is too coarse for an
        iteration that has a long loop, or that needs a whole group.
        """
        out: list[ir.Stmt] = []
        for stmt in block:
            if not isinstance(stmt, ir.Nest):
                out.append(map_blocks(stmt, self._free_groups))
                continue
            ordered = any(not reduction.reducer.exact for reduction in stmt.reductions)
            heavy = ordered and has_long_loop(stmt.body)
            heavy = heavy and not self.placement.reads_device(stmt.axes)
            if stmt.reductions and (heavy or folds.is_group(stmt)):
                out += folds.store_contributions(stmt)
            else:
                out.append(stmt)
        return tuple(out)

    def run(self) -> tuple[ir.Block, tuple[ir.Expr | ir.Buffer, ...]]:
        for stmt in self.body:
            self._statement(stmt)
        results: list[ir.Expr | ir.Buffer] = []
        for result in self.kernel.results:
            results.append(self._result(result, results))
        self._flush()
        return _with_frees(self.out, set(walk.names(results))), tuple(results)

    def _result(
        self, value: ir.Expr | ir.Buffer, earlier: list[ir.Expr | ir.Buffer]
    ) -> ir.Expr | ir.Buffer:
        """A result as the host returns it. A value of the device is put in a buffer."""
        if isinstance(value, ir.Buffer):
            return value
        value = walk.substitute(value, self.fetched)
        if not self.placement.is_serial(low.Evaluate(value), False):
            return value
        type = value.type
        if isinstance(value, ir.Var) and value in self.cells and not isinstance(type, Fixed):
            if value not in self.arriving and self.cells[value] not in earlier:
                return self.cells[value]
        shape = type.shape if isinstance(type, Fixed) else ()
        buffer = ir.Buffer("result", ir.element_of(type), len(shape))
        self.out.append(ir.Alloc(buffer, tuple(map(build.index, shape))))
        axes = [ir.Axis(ir.Var(I64, "k"), build.index(extent)) for extent in shape]
        index = tuple(axis.var for axis in axes)
        whole = ir.Var(type, "result")
        item = ir.Member(buffer.type, whole, index) if shape else whole
        self.pending += (
            ir.Let(whole, value),
            *folds.plain_loops(axes, (ir.Store(buffer, index, item),)),
        )
        return buffer

    def _block(self, block: ir.Block) -> ir.Block:
        outer, fetched = self.out, dict(self.fetched)
        self.out = []
        for stmt in block:
            self._statement(stmt)
        self._flush()
        inner, self.out, self.fetched = self.out, outer, fetched
        return _with_frees(inner, set())

    def _statement(self, stmt: ir.Stmt) -> None:
        placement = self.placement
        if isinstance(stmt, ir.Nest):
            self._flush()
            self.pending.append(walk.substitute(stmt, self.fetched))
            if not stmt.reductions:
                self._flush()
        elif isinstance(stmt, Checkpoint):
            self._flush()
            self.out.append(walk.substitute(stmt, self.cells))
        elif isinstance(stmt, ir.Loop) and (end := final_checkpoint(stmt)):
            self._guard(stmt, end)
        elif placement.is_steered(stmt):
            self._steer(stmt)
        elif placement.is_serial(stmt, self.predicate is not None):
            self._defer(walk.substitute(stmt, self.fetched))
        else:
            self._on_host(stmt)

    def _defer(self, stmt: ir.Stmt) -> None:
        """Keeps a serial statement for the next site, or as a recipe if it is only arithmetic."""
        if isinstance(stmt, ir.Let) and not self.pending and not walk.holds(stmt, ir.Load, ir.Call):
            if not build.can_fail(stmt) and self.mutable.isdisjoint(walk.find(stmt, ir.Var)):
                self.recipes[stmt.var] = stmt
                return
        self.pending.append(stmt)

    def _on_host(self, stmt: ir.Stmt) -> None:
        changes = not Effects.of(stmt).sets.isdisjoint(walk.names(self.pending))
        # Pending work must start first if this statement changes one of its inputs. It must also if
        # it prints and this statement can fail, because the host raises a failure at once.
        if changes or (build.can_fail(stmt) and prints(self.pending)):
            self._flush()
        self.out.append(stmt)

    def _steer(self, stmt: ir.Stmt) -> None:
        if isinstance(stmt, ir.If) and self.placement.is_predicated(stmt):
            self._predicate(stmt)
            return
        stmt = map_own(stmt, lambda node: self._to_host(node, stmt))
        if isinstance(stmt, ir.Check) and self.predicate is not None:
            # The check matters only if the device takes this branch. So when it fails, the host
            # waits for the device to find that out.
            self._flush()
            taken = ir.Var(BOOL, "taken")
            check = replace(stmt, condition=build.op("not", taken))
            ask = (ir.Declare(taken), Fetch(taken, self.cells[self.predicate]), check)
            # If the branch is not taken, the host skips the rest of it, which relies on the check.
            leave = ir.Break(self.branch_ends.setdefault(self.predicate, ir.Label()))
            self.out.append(ir.If(build.op("not", stmt.condition), (*ask, leave)))
        elif isinstance(stmt, ir.Alloc | ir.View | ir.Check):
            self._on_host(stmt)
        else:
            self._flush()
            self.out.append(map_blocks(stmt, self._block))

    def _predicate(self, stmt: ir.If) -> None:
        outer = self.predicate
        condition = ir.Var(BOOL, "condition")
        self.pending.append(ir.Let(condition, walk.substitute(stmt.condition, self.fetched)))
        branches = [(stmt.then, condition), (stmt.otherwise, build.op("not", condition))]
        flags = [(block, ir.Var(BOOL, "taken"), value) for block, value in branches if block]
        for _, flag, value in flags:
            self.pending.append(ir.Let(flag, value))
            # More mentions than this site has, so that `_flush` gives the flag a cell.
            self.mentions[flag] = 2
        self._flush(cleared=[flag for _, flag, _ in flags])
        for block, flag, _ in flags:
            self.predicate = flag
            branch, end = self._block(block), self.branch_ends.get(flag)
            self.out += (ir.Scope(end, branch),) if end else branch
        self.predicate = outer

    def _guard(self, loop: ir.Loop, end: Checkpoint) -> None:
        """Plans a guarded loop. It is never inside a predicated branch or another guarded loop."""
        assert self.predicate is None and isinstance(end.running, ir.Var)
        self._flush()
        self.predicate = end.running
        turn, skip = self._block(loop.body[:-1]), self.branch_ends.get(end.running)
        self.predicate = None
        turn = (ir.Scope(skip, turn),) if skip else turn
        self.out.append(replace(loop, body=(*turn, walk.substitute(end, self.cells))))

    def _to_host(self, node: ir.Node, stmt: ir.Stmt) -> ir.Node:
        """The host's version of a part of a steered statement.

        If the part depends on the device, this launches what is pending and fetches the value.
        """
        node = walk.substitute(node, self.fetched)
        if not isinstance(node, ir.Expr) or not self.placement.reads_device(node):
            return node
        if isinstance(node, ir.Var) and node not in self.recipes:
            var = node
        else:
            var = ir.Var(node.type, "wanted")
            self.pending.append(ir.Let(var, node, span=stmt.span))
        self.mentions[var] += 2
        self._flush()
        copy = replace(var)
        self.out += (ir.Declare(copy), Fetch(copy, self.cells[var], span=stmt.span))
        if isinstance(node, ir.Var) and node not in self.mutable:
            self.fetched[node] = copy
        what = {ir.Alloc: "an array's size", ir.View: "a view", ir.Check: "a check of sizes"}
        reason = what.get(type(header(stmt)), "the control flow around parallel work")
        note = (stmt.span, f"the host waits, because {reason} depends on device data")
        if note not in self.notes:
            self.notes.append(note)
        return copy

    def _flush(self, cleared: list[ir.Var] | None = None) -> None:
        """Makes a site of the pending statements, and launches it.

        A variable that is also mentioned elsewhere gets a cell. If the site is in a branch that is
        not taken, it sets the flags in `cleared` to false, so that nested branches are not taken
        either.
        """
        work, self.pending = self.pending, []
        here = Counter(walk.find(work, ir.Var))
        kept = [v for stmt in work for v in _binds(stmt) if here[v] < self.mentions[v]]
        for var in kept:
            self.cells[var] = _cell(var)
            self.out.append(ir.Alloc(self.cells[var], ()))
        if all(isinstance(stmt, ir.Declare) for stmt in work):
            return

        nest = work[:1] if isinstance(work[0], ir.Nest) else []
        serial = work[len(nest) :]
        assigned = {stmt.var for stmt in walk.find(serial, ir.Assign)}
        changed = [v for v in walk.free(work) if isinstance(v, ir.Var) and v in assigned]
        copies = {var: replace(var) for var in changed}
        unset = {stmt.name for stmt in serial if isinstance(stmt, ir.Declare)} - assigned
        serial = [
            *(s for v, c in copies.items() for s in (ir.Declare(c), ir.Assign(c, self._read(v)))),
            *walk.substitute(tuple(serial), copies),
            *(self._write(v, copies.get(v, v)) for v in (*kept, *changed) if v not in unset),
        ]
        first: list[ir.Stmt] = []
        if self.predicate is not None:
            clear = [self._write(var, build.FALSE) for var in cleared or ()]
            first.append(ir.If(build.op("not", self._read(self.predicate)), (*clear, low.Exit())))
        body = (*first, *self._inputs((*nest, *serial)), *nest, *serial)
        self.out += self.maker.launch(body)

    def _inputs(self, work: ir.Block) -> list[ir.Stmt]:
        """Binds the device's scalars that `work` takes from earlier sites, by cell or by recipe."""
        lets: dict[ir.Var, ir.Stmt] = {}
        stack = [(name, False) for name in reversed(walk.free(work))]
        while stack:
            var, ready = stack.pop()
            if not isinstance(var, ir.Var) or var in lets:
                continue
            if var in self.cells:
                lets[var] = ir.Let(var, self._read(var))
            elif var in self.recipes and ready:
                lets[var] = self.recipes[var]
            elif var in self.recipes:
                stack += [(var, True), *((n, False) for n in walk.names(self.recipes[var].value))]
        return list(lets.values())

    def _read(self, var: ir.Var) -> ir.Expr:
        return ir.Load(var.type, self.cells[var], (), folds.boxed(var.type)[1])

    def _write(self, var: ir.Var, value: ir.Expr) -> ir.Stmt:
        return ir.Store(self.cells[var], (), value, folds.boxed(var.type)[1])


def _clip_items(block: ir.Block) -> ir.Block:
    """Clips the host's unchecked subscripts, so that they stay inside their fixed arrays.

    The host also runs the predicated branches that the device does not take, and there a subscript
    may have any value.
    """

    def change(node: ir.Node) -> ir.Node:
        if not isinstance(node, ir.Member | ir.Assign) or node.guard is not None or not node.path:
            return node
        type = (node.value if isinstance(node, ir.Member) else node.var).type
        path: list[str | ir.Expr] = []
        for key in node.path:
            if isinstance(type, Fixed) and isinstance(key, ir.Expr):
                path.append(build.op("max", build.op("min", key, type.length - 1), 0))
            else:
                path.append(key)
            type = member_type(type, key)
        return replace(node, path=tuple(path))

    return walk.rewrite(block, change)


def _cell(var: ir.Var) -> ir.Buffer:
    return ir.Buffer(f"{var.name}_cell", folds.boxed(var.type)[0], 0)


def _binds(stmt: ir.Stmt) -> list[ir.Var]:
    """The variables that stay in scope after a statement."""
    if isinstance(stmt, ir.Nest):
        return [reduction.var for reduction in stmt.reductions]
    if isinstance(stmt, ir.Declare) and isinstance(stmt.name, ir.Var):
        return [stmt.name]
    return [stmt.var] if isinstance(stmt, ir.Let | ir.Atomic) else []


def _with_frees(block: list[ir.Stmt], kept: set[ir.Var | ir.Buffer]) -> ir.Block:
    """Frees each temporary after its last use, so that later ones can have its memory."""
    alive = {stmt.buffer for stmt in block if isinstance(stmt, ir.Alloc)} - kept
    out: list[ir.Stmt] = []
    for stmt in reversed(block):
        for name in walk.names(stmt):
            if isinstance(name, ir.Buffer) and name in alive:
                alive.remove(name)
                out.append(Free(name))
        out.append(stmt)
    return tuple(reversed(out))
