"""A made-up launch for each site of a plan, for showing source when there is no real call."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ...dsl import ir
from ...dsl.ir import build, walk
from ...dsl.types import BOOL, I64, is_integer
from ..lowering.facts import evaluate
from ..plan import BufferSample, Fetch, Launch, Plan, Sample, Site

_EXTENTS = {1: 2**22, 2: 2**12, 3: 2**8}  # by rank
_SCALAR = 64


class Typical:
    """Runs the host's program once through, as if with large, contiguous and aligned arrays.

    Both branches of an `if` are taken, and a loop runs one turn. A parameter's extent is made up
    when it is first needed, unless a check has said what it must be. `launches` lists each site
    with its sample.
    """

    def __init__(self, plan: Plan) -> None:
        self._extents: dict[ir.Dim, int] = {}
        self._buffers: dict[ir.Buffer, BufferSample] = {}
        self._scalars: dict[ir.Var, int] = {}
        ranks = [param.rank for param in plan.params if isinstance(param, ir.Buffer)]
        self._extent = _EXTENTS.get(max(ranks, default=1), 32)
        for start, stop, step in plan.kernel.region:
            self._scalars |= {start: 0, stop: self._extent, step: 1}
        self.launches = list(self._run(plan.body))

    def _value(self, expr: ir.Expr) -> int:
        def leaf(node: ir.Node) -> ir.Node:
            if isinstance(node, ir.Dim):
                return build.index(self._extents.setdefault(node, self._extent))
            return node

        value = build.value_of(evaluate(walk.rewrite(expr, leaf), {}, self._scalars))
        return int(build.const(expr.type, _SCALAR).value if value is None else value)

    def _run(self, block: ir.Block) -> Iterator[tuple[Site, Sample]]:
        for stmt in block:
            match stmt:
                case ir.Let() | ir.Assign() if is_integer(stmt.var.type) or stmt.var.type is BOOL:
                    self._scalars[stmt.var] = self._value(stmt.value)
                case ir.Check():
                    self._meet(stmt.condition)
                case ir.Alloc() | ir.View():
                    self._buffers[stmt.buffer] = _dense(stmt.buffer, map(self._value, stmt.shape))
                case ir.If():
                    yield from self._run(stmt.then + stmt.otherwise)
                case ir.For():
                    self._scalars[stmt.var] = self._value(stmt.start)
                    yield from self._run(stmt.body)
                case ir.Loop() | ir.Scope():
                    yield from self._run(stmt.body)
                case Fetch():
                    self._scalars.pop(stmt.var, None)
                case Launch():
                    yield stmt.site, self._sample(stmt.site)

    def _meet(self, condition: ir.Expr) -> None:
        """Sets the extents that a check compares, if they are still unknown, so that it passes."""
        for test in (op for op in walk.find(condition, ir.Op) if op.name == "eq"):
            for dim, other in (test.args, test.args[::-1]):
                if isinstance(dim, ir.Dim) and dim not in self._extents:
                    self._extents[dim] = max(0, self._value(other))

    def _sample(self, site: Site) -> Sample:
        buffers = {
            buffer: self._buffers.get(buffer)
            or _dense(buffer, (self._value(ir.Dim(I64, buffer, k)) for k in range(buffer.rank)))
            for buffer in site.buffers
        }
        integers = (var for var in site.scalars if is_integer(var.type) or var.type is BOOL)
        return Sample(buffers, {var: self._value(var) for var in integers})


def _dense(buffer: ir.Buffer, extents: Iterable[int]) -> BufferSample:
    shape, strides = tuple(extents), [buffer.type.dtype.itemsize]
    for extent in reversed(shape):
        strides.insert(0, min(strides[0] * extent, 2**56))
    return BufferSample(shape, tuple(strides[1:]), 0)
