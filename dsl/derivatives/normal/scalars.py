"""Puts a kernel in the normal form that both modes of differentiation work on.

    y[i] = sq(p.a * x[i])        becomes        t1 = p.a
                                                t2 = x[i]
                                                t3 = t1 * t2
                                                t4 = t3 * t3
                                                y[i] = t4

- A helper whose result depends on the inputs is written out in place, or replaced by its rule.
- Each varied `Let` holds one operation on *atoms*, which are constants and variables that never
  change. Whatever is stored, assigned or folded is an atom. Subscripts, guards, bounds and
  conditions read only atoms. So the reverse sweep can repeat any of them.
- Loads, stores and assignments move one real scalar. A small struct, fixed array or complex number
  becomes a variable for each scalar. The others stay whole, and are called *tables*.

Code that does not depend on the inputs stays as it is, and every value keeps its bits.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from ... import ir
from ...ir import build, effects, scoping, walk
from ...span import Span
from ...types import Type, has_floats, members, scalar_count
from .. import activity
from ..nodes import Add, Bind, Name, OwnAdd, Ruled, stopped
from ..rules import Rules, is_library
from ..writer import SMALL, Writer, is_float, part, zero
from .bits import has_bitcast

_DEEPEST_TREE = 24  # nodes, in a subscript that is repeated rather than named


def _is_small(type: Type) -> bool:
    return scalar_count(type) <= SMALL


def _is_fixed(path: ir.Path, guard: ir.Expr | None = None) -> bool:
    return guard is None and all(isinstance(key, str | ir.Const) for key in path)


def _leaves(value: ir.Expr) -> Iterator[ir.Expr]:
    if not members(value.type):
        yield value
    for key in build.keys(value.type):
        yield from _leaves(build.member(value, key))


def _mapped(value: ir.Expr, change: Callable[..., ir.Expr], *others: ir.Expr) -> ir.Expr:
    """A small value with `change` applied to each scalar, and to the same one of `others`."""
    if not members(value.type):
        return change(value, *others)
    rows = (
        [build.member(each, key) for each in (value, *others)] for key in build.keys(value.type)
    )
    return build.make(value.type, [_mapped(first, change, *rest) for first, *rest in rows])


class Normaliser(Writer):
    def __init__(self, body: ir.Block, inputs: Iterable[Name], rules: Rules, span: Span | None):
        super().__init__(span)
        self.rules = rules
        self.varied = set(inputs)
        self.values: dict[ir.Var, ir.Expr] = {}  # what stands for each variable that is gone
        self.loaded: dict[object, ir.Expr] = {}  # in this block, since the last write to an array
        self.indexed: set[ir.Var] = set()  # variables that are read at computed subscripts
        self.wholes: dict[ir.Var, ir.Expr] = {}  # a table for each of those that never changes
        self.mutable: set[ir.Var] = set()
        self.tables: set[ir.Var] = set()  # variables that are assigned at computed subscripts
        # Floats that come by way of integers are found later, and only in code that is written out.
        self.follows_bits = any(
            op.name == "bitcast" and is_float(op.args[0].type)
            for op in walk.find(walk.with_functions(body), ir.Op)
        )
        self.sums = {r.var for r in walk.find(body, ir.Reduction) if r.reducer.op == "add"}
        self.learn(body)

    def learn(self, body: ir.Block) -> None:
        mentioned = self.varied.intersection(walk.names(body))
        self.varied |= activity.varied(body, mentioned)
        for member in walk.find(body, ir.Member):
            if isinstance(member.value, ir.Var) and not _is_fixed(member.path):
                self.indexed.add(member.value)
        for assign in walk.find(body, ir.Assign):
            self.mutable.add(assign.var)
            if not _is_fixed(assign.path, assign.guard):
                self.tables.add(assign.var)

    def is_varied(self, expr: ir.Expr) -> bool:
        if not self.varied.isdisjoint(activity.sources(expr)):
            return True
        return self.follows_bits and has_floats(expr.type) and has_bitcast(expr)

    # Expressions

    def named(self, value: ir.Expr, name: str = "t") -> ir.Var:
        var = self.let(value, name)
        if self.is_varied(value):
            self.varied.add(var)
        return var

    def is_steady(self, expr: ir.Expr) -> bool:
        """Whether `expr` has the same value wherever it is evaluated, and cannot fail."""
        if walk.holds(expr, ir.Load, ir.Call, ir.InBounds):
            return False
        return self.mutable.isdisjoint(walk.find(expr, ir.Var))

    def renamed(self, expr: ir.Expr) -> ir.Expr:
        """`expr` as it stands, in terms of the new variables."""

        def change(node: Any) -> Any:
            if isinstance(node, ir.Var):
                return self.values.get(node, node)
            return build.refold(node) if isinstance(node, ir.Member) else node

        return walk.rewrite(expr, change)

    def atom(self, expr: ir.Expr, name: str = "t") -> ir.Expr:
        """An atom for a real scalar."""
        value = self.value(expr, name)
        return value if isinstance(value, ir.Const | ir.Var) else self.named(value, name)

    def tree(self, expr: ir.Expr) -> ir.Expr:
        """An integer or a condition that can be repeated. Provers see through it if it is short."""
        value = self.renamed(expr)
        nodes = list(walk.find(value, ir.Expr))
        short = len(nodes) <= _DEEPEST_TREE and not any(has_floats(node.type) for node in nodes)
        return value if short and self.is_steady(value) else self.atom(expr)

    def trees(self, exprs: Iterable[ir.Expr]) -> tuple[ir.Expr, ...]:
        return tuple(map(self.tree, exprs))

    def place(self, node: Any) -> Any:
        """An access whose subscripts, path and guard can be repeated."""
        known: dict[ir.Expr, ir.Expr] = {}

        def once(key: Any) -> Any:
            if isinstance(key, str):
                return key
            return known.get(key) or known.setdefault(key, self.tree(key))

        def guard(test: ir.Expr) -> ir.Expr:
            if isinstance(test, ir.InBounds):
                index, shape = (tuple(map(once, each)) for each in (test.index, test.shape))
                return replace(test, index=index, shape=shape)
            return walk.map_children(test, guard)

        parts: dict[str, Any] = {"guard": node.guard and guard(node.guard)}
        for field in ("index", "path"):
            if hasattr(node, field):
                parts[field] = tuple(map(once, getattr(node, field)))
        return replace(node, **parts)

    def value(self, expr: ir.Expr, name: str = "t") -> ir.Expr:
        """An atom, a constant, a `Make` of such values, or a part of a table that never changes."""
        if isinstance(expr, ir.Const):
            return expr
        if isinstance(expr, ir.Var):
            return self.snapshot(self.renamed(expr), expr.name)
        if isinstance(expr, Ruled):
            return self.ruled(expr, name)
        if isinstance(expr, ir.Make):
            return build.make(expr.type, [self.operand(item) for item in expr.items])
        if not self.is_varied(expr):
            return self.named(self.renamed(expr), name)
        match expr:
            case ir.Load():
                return self.load(self.place(expr), name)
            case ir.Member():
                return self.member(expr, name)
            case ir.Select():
                return self.select(expr, name)
            case ir.Call():
                return self.call(expr, name)
        assert isinstance(expr, ir.Op)
        return self.named(replace(expr, args=tuple(map(self.atom, expr.args))), name)

    def operand(self, expr: ir.Expr, name: str = "t") -> ir.Expr:
        return self.value(expr, name) if members(expr.type) else self.atom(expr, name)

    def load(self, load: ir.Load, name: str) -> ir.Expr:
        """Reads an element only once, so that the reverse sweep adds to it only once."""
        tests = tuple((test.index, test.shape) for test in walk.find(load.guard, ir.InBounds))
        key = load.buffer, load.index, load.path, tests
        if key not in self.loaded:
            self.loaded[key] = self.snapshot(load, name)
        return self.loaded[key]

    def snapshot(self, place: ir.Expr, name: str) -> ir.Expr:
        """The present value of a variable, an element, or a part of one."""
        if self.is_steady(place):
            return place
        if not members(place.type) or not self.is_varied(place):
            return self.named(place, name)
        if _is_small(place.type):
            return _mapped(place, lambda scalar: self.snapshot(scalar, name))
        return self.table(place.type, name, lambda path: self.named(part(place, path)))

    def table(self, type: Type, name: str, scalar: Callable[[ir.Path], ir.Expr]) -> ir.Var:
        """A new table, which is filled here and then never changes."""
        var = self.variable(zero(type), name)
        self.varied.add(var)
        self.scalars(type, lambda path: self.emit(ir.Assign(var, scalar(path), path)))
        return var

    def scalar(self, value: ir.Expr, path: ir.Path) -> ir.Expr:
        """An atom for one scalar of what `value` gave."""
        found = part(value, path)
        return found if isinstance(found, ir.Const | ir.Var) else self.named(found)

    def result(self, expr: ir.Expr) -> ir.Expr:
        """A constant or a variable for one of the kernel's results."""
        value = self.operand(expr, "result")
        if not members(value.type) or not self.is_varied(value):
            return self.short(value, "result")
        return self.filled(value, "result")

    def filled(self, value: ir.Expr, name: str) -> ir.Var:
        var = self.variable(zero(value.type), name)
        self.varied.add(var)
        self.spread(value, lambda path, atom: self.emit(ir.Assign(var, atom, path)))
        return var

    def whole(self, value: ir.Expr, name: str = "table") -> ir.Expr:
        """A value that can be read at computed subscripts."""
        if not isinstance(value, ir.Make):
            return value
        if not self.is_varied(value):
            return self.named(value, name)
        if _is_small(value.type):
            return self.named(_mapped(value, lambda leaf: self.scalar(leaf, ())), name)
        return self.filled(value, name)

    def spread(self, value: ir.Expr, put: Callable[[ir.Path, ir.Expr], None]) -> None:
        """Calls `put` with the path and an atom of each scalar in what `value` gave."""
        if not isinstance(value, ir.Make):
            self.scalars(value.type, lambda path: put(path, self.scalar(value, path)))
            return
        for key, item in zip(build.keys(value.type), value.items, strict=True):
            self.spread(item, lambda path, atom, key=key: put((key, *path), atom))  # type: ignore[misc]

    def member(self, expr: ir.Member, name: str) -> ir.Expr:
        inner = expr.value
        base = self.renamed(inner) if isinstance(inner, ir.Var) else self.value(inner)
        expr = self.place(expr)
        path = expr.path
        if isinstance(inner, ir.Var) and not _is_fixed(path):
            base = self.wholes.get(inner, base)
        while path and isinstance(base, ir.Make) and _is_fixed(path[:1]):
            if isinstance(picked := part(base, path[:1]), ir.Member) and picked.value is base:
                break  # the subscript is out of range, in code that does not run
            base, path = picked, path[1:]
        if isinstance(base, ir.Make) and path:
            base = self.whole(self.snapshot(base, name))
        found = part(base, path)
        if expr.guard is None:
            return self.snapshot(found, name)
        if not isinstance(found, ir.Member):
            inside = self.named(expr.guard, "inside")
            return self.chosen(inside, self.snapshot(found, name), zero(found.type), name)
        return self.snapshot(replace(found, guard=expr.guard), name)

    def chosen(self, test: ir.Expr, then: ir.Expr, otherwise: ir.Expr, name: str) -> ir.Expr:
        def pick(a: ir.Expr, b: ir.Expr) -> ir.Expr:
            a, b = self.scalar(a, ()), self.scalar(b, ())
            return a if a == b else self.named(ir.Select(a.type, test, a, b), name)

        if _is_small(then.type):
            return _mapped(then, pick, otherwise)
        first, second = self.whole(then), self.whole(otherwise)
        return self.table(then.type, name, lambda path: pick(part(first, path), part(second, path)))

    def select(self, expr: ir.Select, name: str) -> ir.Expr:
        sides = expr.then, expr.otherwise
        test = self.tree(expr.condition)
        if not walk.holds(sides, ir.Load, ir.Call, ir.InBounds) and all(
            _is_fixed(member.path) for member in walk.find(sides, ir.Member)
        ):
            then, otherwise = map(self.value, sides)
            return self.chosen(test, then, otherwise, name)
        var = ir.Var(expr.type, name)
        self.varied.add(var)
        self.mutable.add(var)
        first, second = ((ir.Assign(var, side),) for side in sides)
        self.statements((ir.Declare(var), ir.If(test, first, second)))
        return self.value(var)

    def ruled(self, expr: Ruled, name: str) -> ir.Expr:
        value = self.renamed(expr.value)
        if expr.like is None or not self.is_varied(expr.like):
            return self.named(stopped(value), name)
        if not isinstance(value, ir.Var | ir.Const) or value in self.mutable:
            value = self.named(stopped(value), name)
        like = self.value(expr.like)

        def join(own: ir.Expr, model: ir.Expr) -> ir.Expr:
            model = self.scalar(model, ()) if is_float(own.type) else own
            return self.named(Ruled(own.type, own, model) if model is not own else own, name)

        if _is_small(expr.type):
            return _mapped(value, join, like)
        like = self.whole(like)
        return self.table(expr.type, name, lambda path: join(part(value, path), part(like, path)))

    def call(self, call: ir.Call, name: str) -> ir.Expr:
        function = call.function
        args = [self.operand(arg) for arg in call.args]
        plain = replace(call, args=tuple(args))
        if function.name == "stop_gradient" and is_library(function.span):
            return self.named(stopped(plain), name)
        # A rule is linear in the changes of the arguments, so its slope by them is the derivative.
        changes = [Ruled(arg.type, zero(arg.type), arg) for arg in args if has_floats(arg.type)]
        if rule := self.rules.own(function, list(map(stopped, args)), changes):
            return self.value(Ruled(call.type, plain, rule), name)

        result = ir.Var(function.type, name)
        params = {param: replace(param) for param in function.params}
        body = walk.fresh(function.body, params)
        self.varied.update(p for p, arg in zip(params.values(), args) if self.is_varied(arg))  # noqa: B905
        self.learn(body)
        for param, arg in zip(params.values(), args, strict=True):
            self.define(param, arg)
        span, last = self.span, body[-1]
        if isinstance(last, ir.Return) and not walk.holds(body[:-1], ir.Return):
            self.statements(body[:-1])
            self.span = span if is_library(last.span) else last.span or span
            value = self.value(last.value, name)
        else:
            label = ir.Label()

            def leave(node: Any) -> Any:
                if not isinstance(node, ir.Return):
                    return node
                return ir.Assign(result, node.value, span=node.span), ir.Break(label)

            self.varied.add(result)
            self.mutable.add(result)
            self.statement(ir.Declare(result))
            self.statements(scoping.leave_early(label, walk.rewrite(body, leave), span))
            value = self.value(result)
        self.span = span
        return value

    # Statements

    def statements(self, block: ir.Block) -> None:
        outer = self.span
        for stmt in block:
            self.span = outer if is_library(stmt.span) else stmt.span or outer
            self.statement(stmt)
        self.span = outer

    def body(self, block: ir.Block) -> ir.Block:
        self.loaded.clear()
        with self.block() as out:
            self.statements(block)
        self.loaded.clear()
        return tuple(out)

    def emit(self, *stmts: ir.Stmt) -> None:
        for stmt in stmts:
            if isinstance(stmt, effects.WRITES):
                self.loaded.clear()
            self.out.append(stmt if stmt.span is self.span else replace(stmt, span=self.span))

    def statement(self, stmt: ir.Stmt) -> None:
        match stmt:
            case ir.Let():
                self.define(stmt.var, self.operand(stmt.value, stmt.var.name))
            case ir.Declare(name=ir.Var() as var):
                self.declare(var)
            case ir.Assign():
                self.assign(stmt)
            case ir.Store():
                self.store(stmt)
            case ir.Scatter() | ir.Fold() if not members(stmt.value.type):
                self.emit(replace(self.place(stmt), value=self.atom(stmt.value)))
            case ir.Fold():
                self.fold(stmt)
            case ir.Atomic():
                operands = {"value": self.atom(stmt.value)}
                if stmt.expected:
                    operands["expected"] = self.atom(stmt.expected)
                self.emit(replace(self.place(stmt), **operands))
            case ir.Update():
                update = self.place(stmt)
                with self.block() as body:
                    self.statements(stmt.body)
                    new = self.atom(stmt.value)
                self.emit(replace(update, body=tuple(body), value=new))
            case ir.Alloc():
                self.emit(replace(stmt, shape=self.trees(stmt.shape)))
            case Bind():
                self.emit(walk.map_children(stmt, self.binding))
            case ir.If():
                test = self.tree(stmt.condition)
                self.emit(ir.If(test, self.body(stmt.then), self.body(stmt.otherwise)))
            case ir.For():
                start, stop, step = self.trees([stmt.start, stmt.stop, stmt.step])
                inner = self.body(stmt.body)
                self.emit(replace(stmt, start=start, stop=stop, step=step, body=inner))
            case ir.Loop() | ir.Scope():
                self.emit(replace(stmt, body=self.body(stmt.body)))
            case ir.Nest():
                axes = tuple(replace(axis, count=self.tree(axis.count)) for axis in stmt.axes)
                self.emit(replace(stmt, axes=axes, body=self.body(stmt.body)))
            case ir.Check():
                test, values = self.tree(stmt.condition), self.trees(stmt.values)
                self.emit(replace(stmt, condition=test, values=values))
            case _:
                self.emit(walk.map_children(stmt, self.renamed))

    def define(self, var: ir.Var, value: ir.Expr) -> None:
        self.values[var] = value
        if var in self.indexed:
            self.wholes[var] = self.whole(value, var.name)

    def binding(self, node: Any) -> Any:
        if isinstance(node, ir.Expr):
            return self.tree(node)
        return walk.map_children(node, self.binding) if isinstance(node, ir.View) else node

    def declare(self, var: ir.Var) -> None:
        """Every variable starts from zero, so that later passes need not follow its first value."""

        def start(value: ir.Expr) -> ir.Var:
            own = self.variable(value, var.name)
            self.mutable.add(own)
            if var in self.varied and has_floats(own.type):
                self.varied.add(own)
            return own

        whole = var in self.tables or var not in self.varied or not _is_small(var.type)
        self.values[var] = start(zero(var.type)) if whole else _mapped(zero(var.type), start)

    def increment(self, value: ir.Expr, is_old: Callable[[ir.Expr], bool]) -> ir.Expr | None:
        """`e`, if `value` is the old value of its place plus `e`."""
        if not (isinstance(value, ir.Op) and value.name in ("add", "sub") and is_float(value.type)):
            return None
        old, change = value.args
        if not is_old(old):
            return None
        atom = self.atom(change)
        return atom if value.name == "add" else self.atom(build.op("neg", atom))

    def assign(self, assign: ir.Assign) -> None:
        target = self.values[assign.var]
        if not isinstance(target, ir.Var):
            scalars = list(_leaves(part(target, assign.path)))
            atoms = [self.scalar(leaf, ()) for leaf in _leaves(self.value(assign.value))]
            for var, atom in zip(scalars, atoms, strict=True):
                if isinstance(var, ir.Var):  # else it is out of range, in code that does not run
                    self.emit(ir.Assign(var, atom))
            return
        old = ir.Member(assign.value.type, assign.var, assign.path, assign.guard)
        if target in self.varied and (change := self.increment(assign.value, old.__eq__)):
            place = self.place(assign)
            self.emit(Add(target, change, place.path, place.guard))
            return
        value = self.operand(assign.value)
        place = replace(self.place(assign), var=target)
        if target not in self.varied or isinstance(value, ir.Const):
            self.emit(replace(place, value=value))
        else:
            self.each_scalar(place, value)

    def each_scalar(self, write: Any, value: ir.Expr) -> None:
        def put(path: ir.Path, atom: ir.Expr) -> None:
            self.emit(replace(write, path=(*write.path, *path), value=atom))

        self.spread(value, put)

    def store(self, store: ir.Store) -> None:
        old = ir.Load(store.value.type, store.buffer, store.index, store.path, store.guard)
        if store.buffer in self.varied and (change := self.increment(store.value, old.__eq__)):
            place = self.place(store)
            self.emit(OwnAdd(place.buffer, place.index, change, "add", place.path, place.guard))
            return
        value = self.operand(store.value)
        if self.is_varied(value):
            self.each_scalar(self.place(store), value)
        else:
            self.emit(replace(self.place(store), value=value))

    def fold(self, fold: ir.Fold) -> None:
        value = self.value(fold.value)
        if self.is_varied(value) and fold.var in self.sums:  # any other reduction is not active
            self.each_scalar(self.place(fold), value)
        else:
            self.emit(replace(self.place(fold), value=value))
