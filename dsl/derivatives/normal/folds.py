"""Rewrites varied reductions and scatters, so that only sums are left to differentiate.

The program's own reduction still gives the value. Its derivative is that of a *model*, which
computes the same thing in another way, and whose value nothing reads.

- A `min` or `max` is modelled by the mean of the values that equal the result, so ties share.
- A sum of complex numbers is modelled by two real sums.
- Any other operator is modelled by loops that apply it from left to right, over stretches of the
  iterations in parallel. So a product is right even where a factor is zero.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any

from ... import ir
from ...analysis.ownership import Definitions, Ownership
from ...ir import build, effects, scoping, walk
from ...types import F16, F32, I64, Fixed, Struct, Type, has_floats, members
from .. import liveness
from ..nodes import Name, Ruled, refusal, stopped
from ..rows import Row
from ..writer import ONE, ZERO, Index, Writer, boxed, is_float, load, shapes_of, sum_of, zero

_STRETCHES = (32, 1024)  # the lengths of the stretches in each parallel round


def only_sums(body: ir.Block, kernel: ir.Kernel, active: set[Name]) -> ir.Block:
    rewriter = _Rewriter(body, kernel, active)
    rewriter.statements(walk.rewrite(body, rewriter.as_scatter))
    return tuple(rewriter.out)


def _is_extreme(node: object) -> bool:
    return isinstance(node, ir.Scatter) and node.op != "add" and is_float(node.value.type)


def _ties(value: ir.Expr, result: ir.Expr) -> ir.Expr:
    return build.op("or", build.op("eq", value, result), build.op("isnan", value))


def _mean(total: ir.Expr, count: ir.Expr, type: Type) -> ir.Expr:
    share = build.op("div", total, build.cast(build.op("max", count, 1), total.type))
    return build.cast(share, type)


def _folded(reducer: ir.Reducer, total: ir.Var, fold: ir.Fold) -> ir.Stmt:
    """Does a fold's work on a variable."""
    old = ir.Member(fold.value.type, total, fold.path, fold.guard) if fold.path else total
    new = build.combine(reducer, old, fold.value)
    return ir.Assign(total, new, fold.path, fold.guard, span=fold.span)


def _working(type: Type) -> Type:
    return F32 if type is F16 else type


class _Rewriter(Writer):
    def __init__(self, body: ir.Block, kernel: ir.Kernel, active: set[Name]) -> None:
        super().__init__(kernel.span)
        self.active, self.known = active, Definitions(body)
        self.shapes = shapes_of(body, kernel.params)
        self.mutable = {assign.var for assign in walk.find(body, ir.Assign)}
        self.mentions = Counter(walk.find((body, kernel.results), ir.Var))

    def as_scatter(self, node: Any) -> Any:
        if not isinstance(node, ir.Atomic) or self.mentions[node.var] > 1:
            return node
        if node.buffer not in self.active or node.op not in ("add", "min", "max"):
            return node
        parts = node.buffer, node.index, node.value, node.op, node.path, node.guard
        return ir.Scatter(*parts, span=node.span)

    def statements(self, block: ir.Block) -> None:
        for stmt in block:
            self.span = stmt.span or self.span
            if isinstance(stmt, ir.Nest):
                self.scatters(stmt)
            elif isinstance(stmt, ir.Scatter) and _is_extreme(stmt) and stmt.buffer in self.active:
                self.emit(build.plain_update(stmt))  # no nest around it can collide
            elif isinstance(stmt, ir.Atomic) and stmt.buffer in self.active and self.is_alone(stmt):
                where = stmt.path, stmt.guard
                old = ir.Load(stmt.var.type, stmt.buffer, stmt.index, *where)
                new = self.let(stmt.value)
                self.emit(ir.Let(stmt.var, old))
                new = new if stmt.op == "exchange" else self.let(build.op(stmt.op, stmt.var, new))
                self.emit(ir.Store(stmt.buffer, stmt.index, new, *where))
            else:
                self.emit(self.inside(stmt))

    def is_alone(self, atomic: ir.Atomic) -> bool:
        """Whether no other iteration uses its element, so that a load and a store will do."""
        for nest in self.nests:
            ownership = Ownership(nest, self.known)
            touches = [a for a in effects.accesses(nest) if a.buffer is atomic.buffer]
            private = nest.serial or atomic.buffer in ownership.inside
            if not private and ownership.apart(touches) != build.TRUE:
                return False
        return atomic.op in ("add", "min", "max", "exchange")

    def inside[S: ir.Stmt](self, stmt: S) -> S:
        blocks = scoping.blocks_of(stmt)
        for key, inner in blocks.items():
            with self.block(stmt if isinstance(stmt, ir.Nest) else None) as out:
                self.statements(inner)
            blocks[key] = tuple(out)
        return scoping.with_blocks(stmt, blocks)  # type: ignore[return-value]

    # Scatters

    def scatters(self, nest: ir.Nest) -> None:
        """Finds each `min` or `max` first, in a copy. Then the nest adds up the values that tie."""
        found = [s for s in walk.find(nest, ir.Scatter) if _is_extreme(s) and not nest.serial]
        outside = self.active.intersection(walk.free(nest)) if found else set()
        ends: list[Callable[[], None]] = []
        for buffer in dict.fromkeys(s.buffer for s in found if s.buffer in outside):
            own = [scatter for scatter in found if scatter.buffer is buffer]
            touches = [access for access in effects.accesses(nest) if access.buffer is buffer]
            if Ownership(nest, self.known).apart(touches) == build.TRUE:
                continue
            others = [touch for touch in touches if not any(touch is scatter for scatter in own)]
            if any(effects.overlap(a.path, b.path) for a in others for b in own):
                message = f"the loop also uses `{buffer.name}` in other ways"
                raise refusal(own[0].span, message, "give this update a loop of its own")
            for path in dict.fromkeys(scatter.path for scatter in own):
                if not all(isinstance(key, str | ir.Const) for key in path):
                    raise refusal(
                        own[0].span, "it picks a part of a struct at a computed subscript"
                    )
                nest, end = self.extreme(nest, next(s for s in own if s.path == path))
                ends.append(end)
        self.reductions(self.inside(nest))
        for end in ends:
            end()

    def extreme(self, nest: ir.Nest, sample: ir.Scatter) -> tuple[ir.Nest, Callable[[], None]]:
        buffer, path, type = sample.buffer, sample.path, sample.value.type
        work = _working(type)
        best, total, count = (
            ir.Buffer(f"{buffer.name}_{name}", element, buffer.rank)
            for name, element in (("best", type), ("tied", work), ("ties", I64))
        )

        def is_own(node: object) -> bool:
            same = isinstance(node, ir.Scatter) and (node.buffer, node.path) == (buffer, path)
            return same and _is_extreme(node)

        sizes = tuple(self.let(size, "size") for size in self.shapes[buffer])
        own = list(filter(is_own, walk.find(nest, ir.Scatter)))
        row = Row.of(own, sizes, {*walk.bound(nest), *self.mutable})
        shape = row.shape

        def seek(node: Any) -> Any:
            if not is_own(node):
                return node
            index, value = row.in_row(node.index), stopped(node.value)
            return replace(node, buffer=best, index=index, path=(), value=value)

        self.emit(ir.Alloc(best, shape))
        self.fill(
            best, shape, lambda index: stopped(ir.Load(type, buffer, row.in_array(index), path))
        )
        search, _ = liveness.prune(walk.rewrite((nest,), seek), {best}, replay=True)
        if walk.holds(search, ir.Atomic, ir.Update):
            raise refusal(sample.span, "its operand depends on the timing of an atomic update")
        written = effects.written(search) - {best}
        copies = {name: replace(name) for name in walk.free(search) if name in written}
        for name, copy in copies.items():
            assert isinstance(name, ir.Buffer) and isinstance(copy, ir.Buffer)
            self.copy(copy, name, self.shapes[name])
        self.emit(*walk.fresh(search, copies))
        self.zeros(total, shape)
        self.zeros(count, shape)

        def tally(node: Any) -> Any:
            if not is_own(node):
                return node
            value = ir.Var(type, "value")
            add = replace(node, index=row.in_row(node.index), op="add", path=())
            result = ir.Load(type, best, add.index, (), node.guard)
            both = (
                replace(add, buffer=total, value=build.cast(value, work)),
                replace(add, buffer=count, value=ONE),
            )
            span = node.span
            return ir.Let(value, node.value, span=span), ir.If(
                _ties(value, result), both, span=span
            )

        def end() -> None:
            # An element that the nest did not change may be another group's.
            with self.each(shape) as index, self.when(build.op("gt", load(count, index), 0)):
                old = self.let(ir.Load(type, buffer, row.in_array(index), path), "old")
                result = self.let(load(best, index), "best")
                stays = self.let(_ties(old, result), "stays")
                own = build.select(stays, build.cast(old, work), zero(work))
                ties = build.op("add", load(count, index), build.cast(stays, I64))
                model = _mean(build.op("add", load(total, index), own), ties, type)
                self.emit(ir.Store(buffer, row.in_array(index), Ruled(type, result, model), path))

        return walk.rewrite((nest,), tally)[0], end

    # Reductions

    def reductions(self, nest: ir.Nest) -> None:
        ends: list[Callable[[], None]] = []
        if any(r.var in self.active and r.reducer.op != "add" for r in nest.reductions):
            counts = (replace(axis, count=self.let(axis.count, "count")) for axis in nest.axes)
            nest = replace(nest, axes=tuple(counts))
        for reduction in nest.reductions:
            op = reduction.reducer.op
            if reduction.var in self.active and op != "add":
                is_sum = isinstance(op, ir.Function) and op.name == "complex_add"
                is_sum = is_sum and not isinstance(reduction.var.type, Fixed | Struct)
                nest, end = (self.complex_sum if is_sum else self.modelled)(nest, reduction)
                ends.append(end)
        if nest.serial and self.has_order(nest):
            self.in_turn(nest)
        else:
            self.emit(nest)
        for end in ends:
            end()

    def has_order(self, nest: ir.Nest) -> bool:
        """Whether an iteration may use what an earlier one stored, as a serial nest allows."""
        stored = {store.buffer for store in walk.find(nest, ir.Store)}
        read = {found.buffer for found in walk.find(nest, ir.Load)}
        ownership = Ownership(nest, self.known)
        return any(
            ownership.apart([a for a in effects.accesses(nest) if a.buffer is buffer]) != build.TRUE
            for buffer in (stored & read if nest.explicit else set()) - ownership.inside
        )

    def in_turn(self, nest: ir.Nest) -> None:
        """Writes a serial nest as loops."""
        totals = {r.var: (self.variable(r.reducer.identity, "total"), r) for r in nest.reductions}

        def change(node: Any) -> Any:
            if not isinstance(node, ir.Fold) or node.var not in totals:
                return node
            total, reduction = totals[node.var]
            return _folded(reduction.reducer, total, node)

        body = walk.rewrite(nest.body, change)
        for axis in reversed(nest.axes):
            body = (ir.For(axis.var, ZERO, axis.count, ONE, body, span=nest.span),)
        self.emit(*body, *(ir.Let(var, total) for var, (total, _) in totals.items()))

    def refolded(
        self,
        nest: ir.Nest,
        reduction: ir.Reduction,
        also: Callable[[ir.Fold], list[ir.Stmt]],
    ) -> tuple[ir.Nest, ir.Var]:
        """The nest with the reduction under a new name, and with `also` after each of its folds."""
        result = replace(reduction.var)

        def change(node: Any) -> Any:
            if not isinstance(node, ir.Fold) or node.var is not reduction.var:
                return node
            value = ir.Var(node.value.type, "value")
            own = replace(node, var=result, value=stopped(value))
            return ir.Let(value, node.value, span=node.span), own, *also(replace(node, value=value))

        totals = tuple(replace(r, var=result) if r is reduction else r for r in nest.reductions)
        return replace(nest, body=walk.rewrite(nest.body, change), reductions=totals), result

    def complex_sum(
        self, nest: ir.Nest, reduction: ir.Reduction
    ) -> tuple[ir.Nest, Callable[[], None]]:
        var = reduction.var
        sums = {key: sum_of(type, var.name) for key, type in members(var.type)}

        def also(fold: ir.Fold) -> list[ir.Stmt]:
            return [ir.Fold(s.var, build.member(fold.value, key)) for key, s in sums.items()]

        nest, result = self.refolded(nest, reduction, also)
        model = build.make(var.type, (each.var for each in sums.values()))
        nest = replace(nest, reductions=(*nest.reductions, *sums.values()))
        return nest, lambda: self.emit(ir.Let(var, Ruled(var.type, result, model)))

    def modelled(
        self, nest: ir.Nest, reduction: ir.Reduction
    ) -> tuple[ir.Nest, Callable[[], None]]:
        """Keeps each iteration's own result in an array, which the model then reads."""
        var, reducer = reduction.var, reduction.reducer
        shape, index = tuple(a.count for a in nest.axes), tuple(a.var for a in nest.axes)
        element, box = boxed(var.type)
        terms = self.allocate(element, shape, f"{var.name}_terms")
        folds = [fold for fold in walk.find(nest, ir.Fold) if fold.var is var]
        direct = (
            any(stmt is folds[0] for stmt in effects.unconditional(nest.body)) if folds else False
        )
        if direct and len(folds) == 1 and not folds[0].path:
            nest, result = self.refolded(
                nest, reduction, lambda fold: [ir.Store(terms, index, fold.value, box)]
            )
        else:
            own = ir.Var(var.type, var.name)

            nest, result = self.refolded(nest, reduction, lambda f: [_folded(reducer, own, f)])
            start = ir.Declare(own), ir.Assign(own, reducer.identity)
            nest = replace(nest, body=(*start, *nest.body, ir.Store(terms, index, own, box)))

        def end() -> None:
            if reducer.op in ("min", "max") and is_float(var.type):
                model = self.mean_of_ties(terms, shape, result)
            else:
                model = self.in_order(reducer, terms, shape)
            self.emit(ir.Let(var, Ruled(var.type, result, model)))

        return nest, end

    def mean_of_ties(self, terms: ir.Buffer, shape: Index, result: ir.Var) -> ir.Expr:
        work = _working(result.type)
        total, count = sum_of(work, "tied"), sum_of(I64, "ties")
        with self.each(shape, total, count) as index:
            value = self.let(load(terms, index), "value")
            ties = self.let(_ties(value, result), "ties")
            self.emit(ir.Fold(total.var, build.select(ties, build.cast(value, work), zero(work))))
            self.emit(ir.Fold(count.var, build.cast(ties, I64)))
        return _mean(total.var, count.var, result.type)

    def in_order(self, reducer: ir.Reducer, terms: ir.Buffer, shape: Index) -> ir.Expr:
        op, (element, box) = build.op, boxed(reducer.type)
        size = self.let(reduce(lambda a, b: op("mul", a, b), shape), "size")

        def combined(source: ir.Buffer, shape: Index, first: ir.Expr, stop: ir.Expr) -> ir.Var:
            total = self.variable(reducer.identity, "total")
            with self.loop(first, stop) as flat:
                index: Index = ()
                rest: ir.Expr = flat
                for extent in reversed(shape[1:]):
                    index = (self.let(op("mod", rest, extent)), *index)
                    rest = self.let(op("floordiv", rest, extent))
                term = self.let(ir.Load(reducer.type, source, (rest, *index), box), "term")
                self.emit(ir.Assign(total, build.combine(reducer, total, term)))
            return total

        for length in () if self.serial else _STRETCHES:
            count = self.let(op("floordiv", op("add", size, length - 1), length), "count")
            parts = self.allocate(element, (count,), "parts")
            with self.each((count,)) as (k,):
                first = self.let(op("mul", k, length), "first")
                stop = op("min", op("add", first, length), size)
                self.emit(ir.Store(parts, (k,), combined(terms, shape, first, stop), box))
            terms, shape, size = parts, (count,), count
        return combined(terms, shape, ZERO, size)


def refuse_races(body: ir.Block, active: set[Name]) -> None:
    """Refuses the updates whose result depends on the order of a parallel loop's iterations."""
    for update in walk.find(body, (ir.Atomic, ir.Update)):
        if update.buffer in active and has_floats(update.var.type):
            message = f"what this update of `{update.buffer.name}` gives depends on timing"
            help = (
                "use `+=`, `min` or `max`; or, if no two iterations meet, "
                "read the element into a variable first, and store in a second statement"
            )
            raise refusal(update.span, message, help)
