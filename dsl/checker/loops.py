"""Sequential and parallel loops."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from .. import ir, syntax
from ..ir import build, scoping
from ..ir.poly import Poly
from ..types import I64
from . import calls, expressions, extents, promotion, tallies, updates, variables
from .blocks import Nest
from .context import Context
from .frame import Loop, Merged
from .refusals import Refusal
from .values import Array, Local, Parallel, Place, Range, Value, describe


def make_range(cx: Context, start: Value, stop: Value = None, step: Value = 1, /) -> Range:
    bounds = (0, start, step) if stop is None else (start, stop, step)
    first, last, stride = (promotion.integer(cx, bound, "a loop's bound") for bound in bounds)
    if stride == extents.ZERO:
        raise cx.error("the step of a range cannot be zero")
    stride = cx.let(stride, "step")
    if not isinstance(stride, ir.Const):
        cx.check(build.op("ne", stride, 0), "the step of a range cannot be zero")
    return Range(first, last, stride)


def make_parallel(cx: Context, *bounds: Value, threads: Value = None) -> Parallel:
    if len(bounds) == 1 and isinstance(bounds[0], tuple):
        bounds = bounds[0]
    if not bounds:
        raise cx.error("`parallel` needs at least one size or range")
    extents.check_rank(cx, len(bounds))
    if threads is not None:
        threads = promotion.constant_integer(cx, threads, "`threads`")
        if threads < 1:
            raise cx.error("`threads` must be at least 1")
    return Parallel(
        tuple(b if isinstance(b, Range) else make_range(cx, b) for b in bounds), threads
    )


def jump(cx: Context, word: str) -> None:
    frame = cx.frame
    if not frame.flow.loops:
        raise cx.error(f"`{word}` is not in a loop")
    loop = frame.flow.loops[-1]
    if loop.parallel and word == "break":
        raise cx.error("`break` cannot leave a parallel loop", "`continue` ends one iteration")
    names = {
        name: bound for scope in frame.names.scopes[loop.scope :] for name, bound in scope.items()
    }
    (loop.breaks if word == "break" else loop.continues).append(names)
    cx.emit(ir.Break(loop.label) if loop.parallel or word == "break" else ir.Continue(loop.label))
    frame.flow.live = False


def _new_loop(cx: Context) -> Loop:
    return Loop(
        ir.Label("loop"), len(cx.frame.names.scopes), first_read=len(cx.frame.names.outer_reads)
    )


def _body(cx: Context, loop: Loop, body: syntax.Block) -> None:
    frame = cx.frame
    frame.flow.loops.append(loop)
    try:
        cx.checker.run(cx, body)
    finally:
        frame.flow.loops.pop()
    if frame.flow.live:
        loop.continues.append(frame.names.scopes[-1])
    frame.flow.live = True


def while_loop(cx: Context, node: syntax.While) -> None:
    loop = _new_loop(cx)
    with cx.scope() as (block, _):
        passed = promotion.typed(cx, expressions.condition_or_placeholder(cx, node.condition))
        if passed == build.FALSE:
            return
        if passed != build.TRUE:
            loop.breaks.append({})
            cx.emit(ir.If(build.op("not", passed), (ir.Break(loop.label, span=cx.site),)))
        _body(cx, loop, node.body)
    cx.emit(ir.Loop(loop.label, tuple(block.stmts)))
    cx.frame.flow.live = bool(loop.breaks)
    variables.merge(cx, loop.breaks)


def for_loop(cx: Context, node: syntax.For) -> None:
    targets = node.target.items if isinstance(node.target, syntax.Tuple) else (node.target,)
    names = [target.id for target in targets if isinstance(target, syntax.Name)]
    try:
        over = expressions.evaluate(cx, node.over)
        if not isinstance(over, Range | Parallel):
            message = (
                f"a loop runs over `range(...)` or `parallel(...)`, but this is {describe(over)}"
            )
            help = "loop over the indices, as in `for i in range(len(x))`"
            many = isinstance(over, Array | tuple)
            raise cx.error(message, help if many else None, span=node.over.span)
        rank = len(over.ranges) if isinstance(over, Parallel) else 1
        if len(names) != len(targets) or len(names) != rank:
            message = f"this loop has {rank} {'index' if rank == 1 else 'indices'}: name each one"
            help = "one index from `a` to `b` is `parallel(range(a, b))`"
            short = len(targets) == 1 and rank in (2, 3)
            raise cx.error(message, help if short else None, span=node.target.span)
        if any(name != "_" and names.count(name) > 1 for name in names):
            raise cx.error("the indices of a loop need different names", span=node.target.span)
    except Refusal as refusal:
        cx.errors.append(refusal)
        unknown = Range(extents.ZERO, ir.Var(I64, "placeholder"), extents.ONE)
        names = names or ["_"]
        parallel = len(names) > 1 or "parallel" in node.over.called
        over = Parallel((unknown,) * len(names), None) if parallel else unknown
    if isinstance(over, Parallel):
        _parallel(cx, node, names, over)
    else:
        _sequential(cx, node, names[0], over)


def _sequential(cx: Context, node: syntax.For, name: str, over: Range) -> None:
    loop = _new_loop(cx)
    bound = cx.frame.lookup(name)
    with cx.scope() as (block, _):
        var = cx.variable(I64, name)
        if isinstance(bound, Local) and bound.nest is cx.nest and name != "_":
            variables.rebind(cx, bound, var)
        elif isinstance(bound, Place) and not any(outer.parallel for outer in cx.frame.flow.loops):
            variables.store(cx, bound, var)  # a `mut` parameter
        else:
            variables.define_index(cx, name, var)
        _body(cx, loop, node.body)
    bounds = [build.value_of(bound) for bound in (over.start, over.stop, over.step)]
    if None not in bounds and range(*bounds):
        # It runs at least once, so what it assigns is assigned after it.
        exits = [*loop.breaks, *loop.continues]
        cx.frame.flow.live = bool(exits)
        hides = bound is not None and not isinstance(bound, Merged)
        hidden = {name} if hides else set()
        for inner, local in (exits[0] if exits else {}).items():
            if isinstance(local, Local) and not variables.preset(cx, local):
                hidden.add(inner)
        variables.merge(cx, [{n: b for n, b in e.items() if n not in hidden} for e in exits])
    cx.emit(ir.For(var, over.start, over.stop, over.step, tuple(block.stmts), loop.label))


def _selected(
    cx: Context, start: Poly, step: Poly, count: Poly, region: tuple[ir.Var, ...]
) -> tuple[Poly, Poly, Poly]:
    """The start, step and count of those of a loop's indices that lie in one axis of the region."""
    begin, end, stride = (Poly.atom(var) for var in region)
    sign = extents.sign(cx, step)
    size = step * sign
    last = start + step * (count - 1)
    if sign.constant is None:
        low, high = (extents.apply(cx, name, start, last) for name in ("min", "max"))
        high = low + (high - low + 1) * extents.apply(cx, "min", count, Poly.number(1)) - 1
    else:
        low, high = (start, last) if sign == 1 else (last, start)
    stop = extents.apply(cx, "min", high + 1, end)
    if size == 1 and low.constant is not None and low.constant <= 0:
        first = begin  # a region never starts below 0
    elif size == 1:
        skipped = extents.count(cx, low - begin, stride)
        first = extents.apply(cx, "min", begin + skipped * stride, end)
    else:
        args = [extents.bind(cx, value) for value in (low, size, begin, stride, stop)]
        both = calls.call(cx, cx.checker.library_def("_first_in_both"), args)
        first = extents.poly(cx, promotion.typed(cx, both))
        both = calls.call(cx, cx.checker.library_def("_common_step"), [args[1], args[3]])
        stride = extents.poly(cx, promotion.typed(cx, both))
    count = extents.count(cx, stop - first, stride)
    backwards = extents.apply(cx, "floordiv", Poly.number(1) - sign, Poly.number(2))
    return first + backwards * (count - 1) * stride, stride * sign, count


def _parallel(cx: Context, node: syntax.For, names: list[str], over: Parallel) -> None:
    frame, outer = cx.frame, cx.nest
    if over.threads is not None and outer is not None and frame.flow.loops:
        cx.errors.append(cx.error("`threads` belongs on an outermost parallel loop"))
    if outer is not None and outer.hint is not None and outer.outer is None:
        outer.hint.mark("group")
    selectable = outer is None and not frame.module.prelude
    progressions = []
    for axis, bounds in enumerate(over.ranges):
        first, last, stride = (
            extents.poly(cx, b) for b in (bounds.start, bounds.stop, bounds.step)
        )
        parts = first, stride, extents.range_length(cx, first, last, stride)
        if cx.inputs.region and selectable and len(cx.inputs.region) == len(names):
            parts = _selected(cx, *parts, cx.inputs.region[axis])
        titles = (f"{names[axis]}_{part}" for part in ("start", "step", "count"))
        progressions.append([extents.bind(cx, *pair) for pair in zip(parts, titles, strict=True)])

    nest = Nest(outer, outer is not None and not outer.is_group, frame.hints["loop", id(node)])
    loop = Loop(ir.Label("iteration"), len(frame.names.scopes), parallel=True)
    saved, before = (frame.names.owner, frame.names.base), set(frame.names.gone)
    axes = []
    cx.nest = nest
    try:
        with cx.scope() as (block, _):
            frame.names.owner, frame.names.base = id(node), block
            for name, (start, step, count) in zip(names, progressions, strict=True):
                plain = (start, step) == (extents.ZERO, extents.ONE)
                axes.append(ir.Axis(cx.variable(I64, name if plain else f"{name}_axis"), count))
                index = build.op("add", start, build.op("mul", step, axes[-1].var))
                nest.indices.append(cx.let(index, name))
                variables.define_index(cx, name, nest.indices[-1])
            _body(cx, loop, node.body)
    finally:
        cx.nest, (frame.names.owner, frame.names.base) = outer, saved
    why = f"it is private to each iteration of the parallel loop on line {node.span.line}"
    frame.names.gone |= dict.fromkeys(frame.names.gone.keys() - before, why)

    cx.inputs.outermost |= {axes[0]} if selectable else set()
    body = scoping.leave_early(loop.label, tuple(block.stmts), cx.site)
    accumulators = *cx.totals[nest].accumulators.values(), *cx.totals[nest].tallies.values()
    totals = tuple(accumulator.reduction for accumulator in accumulators)
    result = ir.Nest(tuple(axes), body, totals, nest.serial, True, None if outer else over.threads)
    if not outer and Path(frame.module.source.path).parent == cx.world.library.absolute():
        result = replace(result, library=True)
    cx.emit(result if outer else updates.keep_precision(cx, result))
    updates.finish(cx, nest)
    tallies.finish(cx, nest, result, updates.update)
