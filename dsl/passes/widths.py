"""Gives each untyped float its width.

The checker gives the type `UNTYPED` to a float whose width nobody wrote, and to all arithmetic that
it takes part in. This pass makes each such operation, variable and array f32 or f64. In

    h = 1.0 / n
    a[i] = sin(i * h)     # a is f32
    b[0] = h              # b is f64

the last line needs `h` in f64, so the division is f64. The product and the sine are needed only in
f32, so they are f32, and they read `h` rounded to f32.

`widening` finds the names and operations that must be f64, which are called wide. This module then
makes all the others f32, and adds a cast wherever a value is read at the other width.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

from .. import ir
from ..ir import build, walk
from ..types import F64, Type, is_untyped, member_type, with_width
from . import widening
from .flexible import Flexible, adapted, convert, make, version
from .widening import Name, Wide


def resolve(
    kernel: ir.Kernel, fixed: Mapping[ir.Buffer, Type], *, wide_results: bool = False
) -> ir.Kernel:
    """The kernel with no untyped floats. `fixed` has the arrays whose element type is settled.

    With `wide_results`, an untyped result is computed in f64.
    """
    everything = kernel.params, kernel.body, kernel.results
    if not _is_open(everything):
        return kernel
    writer = _Writer(widening.find_wide(kernel, fixed, wide_results), wide_results)
    return replace(
        kernel,
        params=tuple(map(writer.name, kernel.params)),
        body=walk.map_children(kernel.body, writer.node),
        results=tuple(
            writer.expr(r, wide_results) if isinstance(r, ir.Expr) else writer.name(r)
            for r in kernel.results
        ),
    )


def resolve_function(function: ir.Function) -> ir.Function:
    """Resolves a function that has no untyped parameter.

    If its result is untyped, the caller decides the width, so the function becomes a `Flexible`.
    """

    def at_width(wide: bool) -> ir.Function:
        whole = ir.Kernel(function.name, function.params, function.body)
        body = resolve(whole, {}, wide_results=wide).body
        return replace(function, type=with_width(function.type, wide), body=body)

    if not is_untyped(function.type):
        return at_width(False)
    params = (param.type for param in function.params)
    return make(at_width(False), lambda: at_width(True), params, function.type)


def _is_open(tree: object) -> bool:
    """Whether anything here is untyped. For a `Flexible`, an argument or the result always is."""
    return any(map(is_untyped, widening.types_in(tree)))


class _Writer:
    """Rewrites the code, given which of its names and operations are wide."""

    def __init__(self, wide: Wide, wide_results: bool) -> None:
        self.wide, self.wide_results = wide, wide_results
        self._names: dict[Name, Name] = {}
        self._tables: dict[tuple[int, bool], ir.Expr] = {}

    def name(self, name: Any) -> Any:
        if is_untyped(name.type) and name not in self._names:
            self._names[name] = replace(name, type=with_width(name.type, name in self.wide.names))
        return self._names.get(name, name)

    def node(self, node: Any) -> Any:
        match node:
            case ir.Var() | ir.Buffer():
                return self.name(node)
            case ir.Expr():
                return self.expr(node, False)
            case ir.Stmt() if not _is_open(node):
                return node
            case ir.Return():
                return replace(node, value=self.expr(node.value, self.wide_results))
            case ir.Print():
                pieces = (p if isinstance(p, str) else self._printed(p) for p in node.pieces)
                return replace(node, pieces=tuple(pieces))
            case ir.Reduction():
                return ir.Reduction(self.name(node.var), self._reducer(node.reducer, node.var))
            case ir.Composite(reducer=ir.Reducer() as reducer):
                node = replace(node, reducer=self._reducer(reducer, node.results[0]))
            case ir.Let() | ir.Assign() | ir.Fold():
                return self._write(node, node.var)
            case ir.Store() | ir.Scatter() | ir.Atomic():
                return self._write(node, node.buffer)
        return walk.map_children(node, self.node)

    def _printed(self, value: ir.Expr) -> ir.Expr:
        """A printed value is f64 only if all the untyped names that it reads are."""
        sources = widening.sources_of(value)
        return self.expr(value, bool(sources) and all(name in self.wide.names for name in sources))

    def _write(self, stmt: Any, target: Name) -> Any:
        if not is_untyped(target.type):
            return walk.map_children(stmt, self.node)
        wide = target in self.wide.names
        type = reduce(member_type, getattr(stmt, "path", ()), self.name(target).type)
        values = (stmt.value, getattr(stmt, "expected", None))

        def change(child: Any) -> Any:
            is_value = any(child is value for value in values)
            return convert(self.expr(child, wide), type) if is_value else self.node(child)

        return walk.map_children(stmt, change)

    def _reducer(self, reducer: ir.Reducer, result: Name) -> ir.Reducer:
        op, wide = reducer.op, result in self.wide.names
        if isinstance(op, ir.Function):
            op = self._function(op, wide)
        identity = convert(reducer.identity, with_width(reducer.type, wide))
        assert isinstance(identity, ir.Const)
        return replace(reducer, op=op, identity=identity)

    def _function(self, function: ir.Function, wide: bool) -> ir.Function:
        if isinstance(function, Flexible):
            params = tuple(with_width(param.type, wide) for param in function.params)
            return adapted(version(function, wide), params, with_width(function.type, wide))
        if not is_untyped(function.type):
            return function
        # What is left is a function that the checker made to apply a reduction to each element.
        own = (*function.params, *walk.bound(function.body))
        names: Any = {name: replace(name, type=with_width(name.type, wide)) for name in own}

        def retype(node: Any) -> Any:
            if isinstance(node, ir.Var) or not isinstance(node, ir.Expr):
                return names[node] if isinstance(node, ir.Var) else node
            if isinstance(node, ir.Call):
                node = replace(node, function=self._function(node.function, wide))
            return replace(node, type=with_width(node.type, wide))

        result, body = with_width(function.type, wide), walk.rewrite(function.body, retype)
        return ir.Function(function.name, tuple(map(names.get, function.params)), result, body)

    def expr(self, expr: ir.Expr, wide: bool) -> ir.Expr:
        """Rewrites an expression. If it is untyped, the result is f64 if `wide`, and else f32."""
        wanted = with_width(expr.type, wide)
        if isinstance(expr, ir.Const):
            if (key := (id(expr), wide)) not in self._tables:
                self._tables[key] = convert(expr, wanted)
            return self._tables[key]
        return convert(self._at_own_width(expr, wide and is_untyped(expr.type)), wanted)

    def _at_own_width(self, expr: ir.Expr, wide: bool) -> ir.Expr:
        """Rewrites an expression at the width that it is computed in, with no final cast."""
        wide = (wide and id(expr) not in self.wide.stops) or id(expr) in self.wide.operations
        if isinstance(expr, ir.Var):
            named: ir.Expr = self.name(expr)
            return named
        if isinstance(expr, ir.Load):
            load = walk.map_children(expr, self.node)
            type = reduce(member_type, load.path, load.buffer.type)
            return load if type == load.type else replace(load, type=type)
        if isinstance(expr, ir.Member):  # picks first, to avoid converting the whole value
            table = isinstance(expr.value, ir.Const)
            value = (self.expr if table else self._at_own_width)(expr.value, wide)
            member = walk.map_children(expr, lambda c: value if c is expr.value else self.node(c))
            type = reduce(member_type, expr.path, value.type)
            return member if type == member.type else replace(member, type=type)
        if isinstance(expr, ir.Op) and expr.name == "cast":
            value = self.expr(expr.args[0], wide)
            if value is expr.args[0] and not is_untyped(expr.type):
                return expr
            return build.cast(value, with_width(expr.type, wide), exact=expr.exact)
        if isinstance(expr, ir.Op) and widening.is_comparison(expr) and not wide:
            is_long = widening.is_long_integer
            if any(map(is_long, expr.args)):  # compares exactly, though the float stays f32
                exact = (build.cast(self.expr(a, is_long(a)), F64) for a in expr.args)
                return replace(expr, args=tuple(exact))
        operands = widening.operands_of(expr)
        new = walk.map_children(
            expr, lambda c: self.expr(c, wide) if any(c is o for o in operands) else self.node(c)
        )
        if isinstance(new, ir.Call):
            new = replace(new, function=self._function(new.function, wide))
        new = replace(new, type=with_width(new.type, wide)) if is_untyped(new.type) else new
        return build.contracted(new)  # only now is it known whether a product has its sum's type
