"""Writes a plan as a Python function, the host program.

For `kernel doubled(x: f32[n]) -> f32[n]: return x * 2`, it is in essence:

    def host(q, x):
        n = x.layout.shape[0]
        out = q.temporary(float32, (n,))
        memo.get((q, x.layout, out.layout), site.launch)(q, x, out, n)
        return (out,)

`q` is any `Runner`, so the same function launches, records, profiles and explains a call. A loop
around launches becomes a function of its own, so that loops.py can choose how to run it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress
from operator import mul
from typing import Any

from ...codegen.plan import Checkpoint, Fetch, Free, Launch, Plan, Site, final_checkpoint
from ...dsl import ir
from ...dsl.ir import build, walk
from ...dsl.ir.effects import jumps_out
from ...dsl.signature import Math
from ...dsl.types import is_integer
from .. import values
from ..cache.keys import Key
from ..core.array import Array
from ..core.layout import Shape
from .loops import ENDLESS, GuardedLoop, HostLoop, SameBlock
from .pysource import Body, Source, tuple_of
from .variants import SiteState

# Takes a runner, the plan's parameters, its uniforms and its region's bounds. It gives an `Array`
# for each result on the device, and a NumPy array for each that the host computed.
HostProgram = Callable[..., tuple[Any, ...]]


def _window(source: Array, shape: Shape, origin: Shape, axes: Sequence[Shape]) -> Array:
    """The view for an `ir.View`. Each of its `axes` is given as a move along the source's axes."""
    strides = source.layout.strides
    steps = tuple([sum(map(mul, axis, strides)) for axis in axes])
    return source.restrided(shape, steps, sum(map(mul, origin, strides)))


def _is_whole(view: ir.View) -> bool:
    """Whether the view is all of its source if their shapes agree, as after `u, v = v, u`."""
    units = build.unit_steps(view.source.rank)
    return view.steps == units and all(start == build.index(0) for start in view.origin)


def _changed(tree: object) -> list[ir.Var | ir.Buffer]:
    """The names from outside that `tree` assigns, or points at other arrays."""
    targets = {assign.var for assign in walk.find(tree, ir.Assign)}
    views = {view.buffer for view in walk.find(tree, ir.View)}
    return [name for name in walk.free(tree) if name in targets or name in views]


def _waits(loop: ir.Stmt) -> bool:
    """Whether the loop waits for the device, other than when a check has failed on the host."""
    branches = (stmt.then for stmt in walk.find(loop, ir.If))
    failing = [b for b in branches if list(map(type, b)) == [ir.Declare, Fetch, ir.Check, ir.Break]]
    return walk.holds(loop, Checkpoint) or len(list(walk.find(loop, Fetch))) > len(failing)


def _split_counters(loop: ir.For) -> tuple[ir.Block, ir.Block]:
    """The statements of a body that no launch depends on, such as `turns += 1`, and the others."""
    if jumps_out(loop.body):
        return (), loop.body
    needed = [
        not isinstance(stmt, ir.Let | ir.Assign | ir.Declare | ir.If)
        or walk.holds(stmt, Launch, ir.Alloc, ir.View, Free)
        or build.can_fail(stmt)
        for stmt in loop.body
    ]
    own = {*walk.bound(loop.body), *_changed(loop.body)}
    names = [own.intersection(walk.names(stmt)) for stmt in loop.body]
    while True:
        used = set().union(*compress(names, needed))
        grown = [was or not used.isdisjoint(each) for was, each in zip(needed, names, strict=True)]
        if grown == needed:
            counters = compress(loop.body, map(operator.not_, needed))
            return tuple(counters), tuple(compress(loop.body, needed))
        needed = grown


@ir.node
class _Turns(ir.Stmt):
    """The body of a loop's own function. `tracing.LoopCode` describes that function."""

    loop: ir.For | ir.Loop
    state: tuple[ir.Var | ir.Buffer, ...]


class _Program(Body):
    def __init__(
        self, source: Source, plan: Plan, key: Key, math: Math, outer: _Program | None = None
    ) -> None:
        super().__init__(source)
        self._plan, self._key, self._math = plan, key, math
        self.settled: set[ir.Buffer] = set()  # temporaries that should keep their addresses
        self._sites: dict[Site, SiteState] = outer._sites if outer else {}
        # Variables that follow from arrays' shapes alone.
        self._sizes: set[ir.Var] = outer._sizes if outer else set()

    def _outline(self, loop: ir.For | ir.Loop) -> tuple[str, list[ir.Var | ir.Buffer], list[str]]:
        """Writes a loop as a function. Gives its name, its state, and the names of its inputs."""
        source, state = self.source, _changed(loop)
        index = loop.var if isinstance(loop, ir.For) else None
        inputs = [source.name(n) for n in walk.free(loop.body) if n not in state and n is not index]
        function, params = source.fresh("loop"), ["q", "turns", "state", "noted", *inputs]
        block = (*map(ir.Declare, state), _Turns(loop, tuple(state)))
        inner = _Program(source, self._plan, self._key, self._math, self)
        source.include(inner.define(function, params, block, self._list(state)))
        return function, state, inputs

    def _list(self, names: Sequence[ir.Var | ir.Buffer]) -> str:
        return f"[{', '.join(map(self.source.name, names))}]"

    def _hand_over(self, state: Sequence[ir.Var | ir.Buffer]) -> list[str]:
        """Puts the state in a list, and drops the other references to its arrays."""
        arrays = (self.source.name(name) for name in state if isinstance(name, ir.Buffer))
        return [f"given = {self._list(state)}", *(f"{array} = None" for array in arrays)]

    def _host_loop(self, loop: ir.For | ir.Loop) -> list[str]:
        source, lines, turns = self.source, [], self.source.bind(ENDLESS)
        counting = []  # it comes last, so that the device can be at work meanwhile
        if isinstance(loop, ir.For):
            counters, body = _split_counters(loop)
            loop, turns = replace(loop, body=body), source.fresh()
            lines = [f"{turns} = range{source.exprs((loop.start, loop.stop, loop.step))}"]
            if counters:
                counting = self._loop(f"for {source.name(loop.var)} in {turns}:", None, counters)
        function, state, inputs = self._outline(loop)
        cyclic = isinstance(loop, ir.For) and loop.var not in walk.names(loop.body)
        cyclic = cyclic and not jumps_out(loop.body) and not any(type(n) is ir.Var for n in state)
        launches = len(list(walk.find(loop.body, Launch)))
        make = (
            f"{source.bind(HostLoop)}({function}, {source.bind(loop.span)}, {launches}, {cyclic})"
        )
        source.include([f"run_{function} = {make}"])
        call = f"run_{function}{tuple_of(['q', turns, 'given', *inputs])}"
        lines += [*self._hand_over(state), f"{self._list(state)} = {call}", "given = None"]
        return lines + counting

    def _guarded_loop(self, loop: ir.Loop, end: Checkpoint) -> list[str]:
        source = self.source
        function, state, inputs = self._outline(loop)
        sites = walk.with_functions([launch.site.body for launch in walk.find(loop, Launch)])
        strict = walk.holds(sites, ir.Print) and walk.holds(sites, ir.InBounds, ir.Check)
        kept = [state.index(name) for name in end.kept]
        options = tuple_of(map(source.bind, (loop.span, kept, end.copyable, strict)))
        source.include([f"run_{function} = {source.bind(GuardedLoop)}({function}, *{options})"])
        cells = (source.name(cell) if cell else "None" for cell in (end.running, end.passed))
        call = f"run_{function}{tuple_of(['q', *cells, 'given', *inputs])}"
        return [*self._hand_over(state), f"{self._list(end.kept)} = {call}", "given = None"]

    def statement(self, stmt: ir.Stmt) -> list[str]:
        source = self.source
        name, bind = source.name, source.bind
        match stmt:
            case ir.Let() if is_integer(stmt.var.type):
                if self._sizes.issuperset(walk.find(stmt.value, ir.Var)):
                    self._sizes.add(stmt.var)
            case ir.Loop() if end := final_checkpoint(stmt):
                return self._guarded_loop(stmt, end)
            case ir.For() | ir.Loop() if walk.holds(stmt, Launch):
                if not (_waits(stmt) or jumps_out(stmt)):
                    return self._host_loop(stmt)
            case _Turns(loop=loop):
                index = name(loop.var) if isinstance(loop, ir.For) else "_"
                turns = self._loop(f"for {index} in turns:", loop.label, loop.body)
                return [f"{self._list(stmt.state)} = state", "state.clear()", *turns]
            case Checkpoint():
                return [f"noted.append({self._list(stmt.kept)})"] if stmt.kept else []
            case Launch():
                if stmt.site not in self._sites:
                    given = stmt.inputs[len(stmt.site.buffers) :]
                    pairs = zip(stmt.site.scalars, given, strict=True)
                    sizes = [var for var, value in pairs if value in self._sizes]
                    stored = self._key.then(self._plan.sites.index(stmt.site))
                    self._sites[stmt.site] = SiteState(
                        stmt.site, stored, sizes, self._math, self._plan.kernel.name
                    )
                state = self._sites[stmt.site]
                inputs = tuple_of(["q", *map(name, stmt.inputs)])
                layouts = (f"{name(b)}.layout" for b in stmt.inputs if isinstance(b, ir.Buffer))
                key = tuple_of(["q", *layouts])
                return [f"{bind(state.memo.get)}({key}, {bind(state.launch)}){inputs}"]
            case ir.Alloc():
                dtype, shape = bind(stmt.buffer.type.dtype), source.exprs(stmt.shape)
                if stmt.buffer in self.settled:
                    return [f"{name(stmt.buffer)} = {bind(SameBlock())}(q, {dtype}, {shape})"]
                return [f"{name(stmt.buffer)} = q.temporary({dtype}, {shape})"]
            case ir.View():
                axes = tuple_of(map(source.exprs, stmt.steps))
                window = f"{source.exprs(stmt.shape)}, {source.exprs(stmt.origin)}, {axes}"
                whole = name(stmt.source)
                view = f"{bind(_window)}({whole}, {window})"
                if _is_whole(stmt):
                    view = (
                        f"{whole} if {whole}.layout.shape == {source.exprs(stmt.shape)} else {view}"
                    )
                return [f"{name(stmt.buffer)} = {view}"]
            case Fetch():
                data = f"q.fetch({name(stmt.cell)})"
                return [
                    f"{name(stmt.var)} = {bind(values.from_bytes)}({bind(stmt.var.type)}, {data})"
                ]
            case Free():
                return [f"{name(stmt.buffer)} = None"]
        return super().statement(stmt)


def host_program(plan: Plan, key: Key, math: Math) -> HostProgram:
    """`key` stands for the plan in the disk cache."""
    source, kernel = Source(), plan.kernel
    inputs = [*plan.params, *(var for _, var in kernel.uniforms)]
    inputs += [var for axis in kernel.region for var in axis]
    params = ["q"]
    for item in inputs:
        # The same view may be passed twice.
        params.append(source.fresh() if source.name(item) in params else source.name(item))
    results = (
        source.name(result)
        if isinstance(result, ir.Buffer)
        else f"{source.bind(values.to_numpy)}({source.bind(result.type)}, {source.expr(result)})"
        for result in plan.results
    )
    writer = _Program(source, plan, key, math)
    loops = [loop for loop in walk.find(plan.body, (ir.For, ir.Loop)) if walk.holds(loop, Launch)]
    if loops:
        writer.settled = set(walk.find(plan.body, ir.Buffer)).difference(walk.bound(loops))
    lines = writer.define("host", params, plan.body, tuple_of(results))
    program: HostProgram = source.run(lines, "host")
    return program
