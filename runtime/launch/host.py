"""Writes a plan as a Python function, the host program.

For `kernel doubled(x: f32[n]) -> f32[n]: return x * 2`, it is in essence:

    def host(q, x):
        n = x.layout.shape[0]
        out = q.temporary(float32, (n,))
        memo.get((q, x.layout, out.layout), site.launch)(q, x, out, n)
        return (out,)

`q` is any `Runner`, so the same function launches, records, profiles and explains a call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import mul
from typing import Any

from ...codegen.plan import Fetch, Free, Launch, Plan, Site
from ...dsl import ir
from ...dsl.ir import walk
from ...dsl.signature import Math
from ...dsl.types import is_integer
from .. import values
from ..core.array import Array
from ..core.layout import Shape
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


class _Program(Body):
    def __init__(self, source: Source, math: Math, kernel: str) -> None:
        super().__init__(source)
        self._math, self._kernel = math, kernel
        self._sites: dict[Site, SiteState] = {}
        self._sizes: set[ir.Var] = set()  # variables that follow from arrays' shapes alone

    def statement(self, stmt: ir.Stmt) -> list[str]:
        source = self.source
        name, bind = source.name, source.bind
        match stmt:
            case ir.Let() if is_integer(stmt.var.type):
                if self._sizes.issuperset(walk.find(stmt.value, ir.Var)):
                    self._sizes.add(stmt.var)
            case Launch():
                if stmt.site not in self._sites:
                    given = stmt.inputs[len(stmt.site.buffers) :]
                    pairs = zip(stmt.site.scalars, given, strict=True)
                    sizes = [var for var, value in pairs if value in self._sizes]
                    self._sites[stmt.site] = SiteState(stmt.site, sizes, self._math, self._kernel)
                state = self._sites[stmt.site]
                inputs = tuple_of(["q", *map(name, stmt.inputs)])
                layouts = (f"{name(b)}.layout" for b in stmt.inputs if isinstance(b, ir.Buffer))
                key = tuple_of(["q", *layouts])
                return [f"{bind(state.memo.get)}({key}, {bind(state.launch)}){inputs}"]
            case ir.Alloc():
                dtype, shape = bind(stmt.buffer.type.dtype), source.exprs(stmt.shape)
                return [f"{name(stmt.buffer)} = q.temporary({dtype}, {shape})"]
            case ir.View():
                axes = tuple_of(map(source.exprs, stmt.steps))
                window = f"{source.exprs(stmt.shape)}, {source.exprs(stmt.origin)}, {axes}"
                return [f"{name(stmt.buffer)} = {bind(_window)}({name(stmt.source)}, {window})"]
            case Fetch():
                data = f"q.fetch({name(stmt.cell)})"
                return [
                    f"{name(stmt.var)} = {bind(values.from_bytes)}({bind(stmt.var.type)}, {data})"
                ]
            case Free():
                return [f"{name(stmt.buffer)} = None"]
        return super().statement(stmt)


def host_program(plan: Plan, math: Math) -> HostProgram:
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
    lines = _Program(source, math, kernel.name).define("host", params, plan.body, tuple_of(results))
    program: HostProgram = source.run(lines, "host")
    return program
