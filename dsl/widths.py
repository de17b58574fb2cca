"""Gives each untyped float its width.

The checker gives the type `UNTYPED` to a float whose width nobody wrote, and to all arithmetic that
it takes part in. This pass makes each such operation, variable and array f32 or f64. In

    h = 1.0 / n
    a[i] = sin(i * h)     # a is f32
    b[0] = h              # b is f64

the last line needs `h` in f64, so the division is f64. Nothing needs more than f32 of the product
and the sine, so they are f32, and read `h` rounded.

The need for f64 travels backwards, from each use to the values that feed it. It starts at

- a conversion to f64, and any use of a variable or an array that is given an f64;
- a conversion to an integer;
- a sum, difference, remainder or comparison with an integer, whose low digits f32 would lose.

The last two hold only where no typed f16 or f32 takes part, so that f32 programs stay f32.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache, reduce
from typing import Any

from . import build, ir, ops, walk
from .errors import CompileError, Diagnostic
from .types import (
    F16,
    F32,
    F64,
    I64,
    Fixed,
    Scalar,
    Type,
    contained,
    is_integer,
    is_untyped,
    member_type,
    members,
    with_width,
)

Name = ir.Var | ir.Buffer

_EXACT_BITS = 16  # f32 holds every integer of a type this narrow
_SMALL = 4096  # adding a constant up to this cannot cancel the leading digits of a large number
_PICKING = ("min", "max", "fmin", "fmax", "neg", "abs", "floor", "ceil", "trunc", "round")


@dataclass(frozen=True, eq=False, kw_only=True)
class Flexible(ir.Function):
    """A helper that takes or gives untyped floats, until this pass picks a version of it.

    `wide` compiles the f64 version, and gives None if there is none. With `cancels`, the helper is
    like a remainder. The body only shows what the helper can do, such as fail.
    """

    narrow: ir.Function
    wide: Callable[[], ir.Function | None]
    cancels: bool


def flexible(
    narrow: ir.Function,
    wide: Callable[[], ir.Function | None],
    params: Iterable[Type],
    result: Type,
    cancels: bool = False,
) -> Flexible:
    names = tuple(ir.Var(type, p.name) for type, p in zip(params, narrow.params, strict=True))
    body = (ir.Return(ir.Call(narrow.type, narrow, names)),)
    parts = narrow.name, names, result, body, narrow.span
    return Flexible(*parts, narrow=narrow, wide=cache(wide), cancels=cancels)


def version(function: ir.Function, wide: bool) -> ir.Function:
    if not isinstance(function, Flexible):
        return function
    return (wide and function.wide()) or function.narrow


def resolve(
    kernel: ir.Kernel, fixed: Mapping[ir.Buffer, Type], *, wide_results: bool = False
) -> ir.Kernel:
    """The kernel with no untyped floats. `fixed` has the arrays whose element type is settled."""
    if not any(map(_has_no_width, walk.walk((kernel.params, kernel.body, kernel.results)))):
        return kernel
    returned = [stmt.value for stmt in walk.find(kernel.body, ir.Return)]
    values = [result for result in kernel.results if isinstance(result, ir.Expr)]
    needs = _Needs(kernel, fixed, [*returned, *values] if wide_results else [])
    writer = _Writer(needs, wide_results)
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
    """For a function with no untyped parameter. If its result is untyped, it stays flexible."""

    def at_width(wide: bool) -> ir.Function:
        whole = ir.Kernel(function.name, function.params, function.body)
        body = resolve(whole, {}, wide_results=wide).body
        return replace(function, type=with_width(function.type, wide), body=body)

    if not is_untyped(function.type):
        return at_width(False)
    params = (param.type for param in function.params)
    return flexible(at_width(False), lambda: at_width(True), params, function.type)


def _has_no_width(node: ir.Node) -> bool:
    if isinstance(node, ir.Call) and isinstance(node.function, Flexible):
        return True
    return isinstance(node, ir.Expr | ir.Buffer) and is_untyped(node.type)


# Which values need f64


class _Digits(IntEnum):
    """How far a float is made of an integer that may have more digits than f32."""

    NONE = 0
    SCALED = 1  # a multiple or a quotient of one that comes from data, such as `k / 2`
    WHOLE = 2


def _operands(expr: ir.Expr) -> tuple[ir.Expr, ...]:
    """The expressions that an expression's digits come from: no subscripts or conditions."""
    match expr:
        case ir.Op() | ir.Call():
            return expr.args
        case ir.Select():
            return expr.then, expr.otherwise
        case ir.Make():
            return expr.items
        case ir.Member():
            return (expr.value,)
    return ()


def _parts(expr: ir.Expr) -> Iterator[ir.Expr]:
    """An expression, and all that feeds it through untyped floats."""
    yield expr
    if is_untyped(expr.type):
        for operand in _operands(expr):
            yield from _parts(operand)


def _name_read(expr: ir.Expr) -> Name | None:
    name = expr.buffer if isinstance(expr, ir.Load) else expr
    return name if isinstance(name, Name) and is_untyped(name.type) else None


def _sources(expr: ir.Expr) -> list[Name]:
    return [name for part in _parts(expr) if is_untyped(part.type) and (name := _name_read(part))]


def _holds(type: Type, *floats: Scalar) -> bool:
    return any(part in floats for part in contained(type))


def _is_long_integer(expr: ir.Expr) -> bool:
    """Whether this converts an integer that f32 may not hold."""
    source = expr.args[0].type if isinstance(expr, ir.Op) and expr.name == "cast" else None
    return isinstance(source, Scalar) and source.is_integer and source.bits > _EXACT_BITS


def _is_comparison(expr: ir.Expr) -> bool:
    if not isinstance(expr, ir.Op) or len(expr.args) != 2:
        return False
    return ops.OPERATIONS[expr.name].test and is_untyped(expr.args[0].type)


class _Needs:
    """Finds the names and the operations that are f64."""

    def __init__(
        self,
        kernel: ir.Kernel,
        fixed: Mapping[ir.Buffer, Type],
        wanted: list[ir.Expr],
    ) -> None:
        self.wide: set[Name] = set()
        self.wide_operations: set[int] = set()  # by `id`: those that are f64 whatever reads them
        self._values: defaultdict[Name, list[ir.Expr]] = defaultdict(list)
        self._readers: defaultdict[Name, list[Name]] = defaultdict(list)
        self._tied: defaultdict[Name, list[Name]] = defaultdict(list)  # to the same width
        nodes = list(walk.walk((kernel.body, kernel.results)))
        settled: list[tuple[Name, Type]] = list(fixed.items())
        for node in nodes:
            settled += self._note(node)
        self._narrow = self._family(name for name, type in settled if _holds(type, F32))
        forced = self._family(name for name, type in settled if _holds(type, F64))
        for name in self._narrow & forced:
            assert kernel.span is not None
            message = f"`{name.name}` is used both as an array of f32 and as one of f64"
            raise CompileError([Diagnostic(kernel.span, message, "give it a type")])

        self._from_data = self._spread(
            [param for param in kernel.params if isinstance(param, ir.Var)],
            lambda value: walk.holds(value, ir.Load),
        )
        self._rounded = self._spread(self._narrow, self._meets_f32, floats=True)
        self._digits: defaultdict[Name, _Digits] = defaultdict(lambda: _Digits.NONE)
        self._find_digits()

        # As if they had been declared f64, these also widen all that is computed from them.
        self._doubles = self._spread(forced, self._is_f64, floats=True) - self._narrow
        self._widen(self._doubles)
        for expr in wanted:
            self._widen(_sources(expr))
        for node in nodes:
            self._start(node)
        # A comparison follows its operands, and widening it may widen those of another.
        waiting = [node for node in nodes if isinstance(node, ir.Op) and _is_comparison(node)]
        while ready := [test for test in waiting if self._compares_wide(test)]:
            for test in ready:
                self._widen_operation(test)
            waiting = [test for test in waiting if id(test) not in self.wide_operations]

    def _note(self, node: ir.Node) -> list[tuple[Name, Type]]:
        """Records what a statement gives to a name. The result has the widths that this settles."""
        if isinstance(node, ir.Let | ir.Assign | ir.Fold | ir.Store | ir.Scatter | ir.Atomic):
            name = node.buffer if isinstance(node, ir.Store | ir.Scatter | ir.Atomic) else node.var
            self._values[name].append(node.value)
            for source in walk.names(node.value):
                self._readers[source].append(name)
        pair: tuple[Name, Name] | None = None
        if isinstance(node, ir.View):
            pair = node.buffer, node.source
        elif isinstance(node, ir.Atomic):
            pair = node.var, node.buffer
        untyped = [name for name in pair or () if is_untyped(name.type)]
        if pair and len(untyped) == 2:
            for a, b in (pair, pair[::-1]):
                self._tied[a].append(b)
        return [(untyped[0], name.type) for name in pair or () if untyped and name not in untyped]

    def _family(self, names: Iterable[Name]) -> set[Name]:
        found, waiting = set[Name](), list(names)
        while waiting:
            if (name := waiting.pop()) not in found:
                found.add(name)
                waiting += self._tied[name]
        return found

    def _spread(
        self, names: Iterable[Name], starts: Callable[[ir.Expr], bool], floats: bool = False
    ) -> set[Name]:
        """`names`, those that are given a value which `starts`, and all that these flow into."""
        given = self._values.items()
        wanted = (n for n, _ in given if (is_untyped if floats else is_integer)(n.type))
        waiting = [*names, *(n for n in wanted if any(map(starts, self._values[n])))]
        found: set[Name] = set()
        while waiting:
            if (name := waiting.pop()) not in found:
                found.add(name)
                waiting += self._tied[name]
                waiting += (r for r in self._readers[name] if not floats or self._feeds(name, r))
        return found

    def _feeds(self, name: Name, reader: Name) -> bool:
        return is_untyped(reader.type) and any(name in _sources(v) for v in self._values[reader])

    def _meets_f32(self, expr: ir.Expr) -> bool:
        return any(_holds(part.type, F16, F32) for part in _parts(expr))

    def _is_f64(self, expr: ir.Expr) -> bool:
        """Whether this is an f64, stored as it is."""
        if isinstance(expr, ir.Make) or (isinstance(expr, ir.Op) and expr.name == "cast"):
            return any(map(self._is_f64, _operands(expr)))
        return _holds(expr.type, F64)

    def _is_pure(self, expr: ir.Expr) -> bool:
        """Whether no typed f16 or f32 takes part, or else the value may be just an integer."""
        pure = not self._meets_f32(expr) and self._rounded.isdisjoint(_sources(expr))
        return pure or self._digits_of(expr) is _Digits.WHOLE

    def _find_digits(self) -> None:
        waiting = [name for name in self._values if is_untyped(name.type)]
        while waiting:
            name = waiting.pop()
            found = [*map(self._digits_of, self._values[name])]
            digits = max([*found, *(self._digits[other] for other in self._tied[name])])
            if digits > self._digits[name]:
                self._digits[name] = digits
                waiting += (n for n in self._readers[name] + self._tied[name] if is_untyped(n.type))

    def _digits_of(self, expr: ir.Expr) -> _Digits:
        if name := _name_read(expr):
            return self._digits[name]
        if _is_long_integer(expr):
            return _Digits.WHOLE
        operands = _operands(expr)
        if not operands or not is_untyped(expr.type) or isinstance(expr, ir.Call):
            return _Digits.NONE
        if not isinstance(expr, ir.Op) or expr.name in _PICKING:
            return max(map(self._digits_of, operands))
        if expr.name not in ("add", "sub", "mul", "div"):
            return _Digits.NONE
        main, other = operands[::-1] if isinstance(operands[0], ir.Const) else operands
        if expr.name == "div":
            scales = main is operands[0] and (
                isinstance(other, ir.Const) or _is_long_integer(other)
            )
        else:
            scales = isinstance(other, ir.Const)
        if not scales:
            return _Digits.NONE
        if _is_long_integer(main):  # sizes and indices have few digits to lose
            data = walk.holds(main, ir.Load) or not self._from_data.isdisjoint(walk.names(main))
            return _Digits.SCALED if data else _Digits.NONE
        return min(self._digits_of(main), _Digits.SCALED)

    def _keeps_digits(self, operands: tuple[ir.Expr, ...]) -> bool:
        floats = [operand for operand in operands if is_untyped(operand.type)]
        return any(map(self._digits_of, floats)) and all(map(self._is_pure, operands))

    def _start(self, node: ir.Node) -> None:
        """Widens what this node needs in f64 for its own sake."""
        if isinstance(node, ir.Load) and _name_read(node) and _holds(node.type, F64):
            self._widen([node.buffer])
        elif isinstance(node, ir.Fold) and is_untyped(node.value.type):
            if self._digits_of(node.value) is _Digits.WHOLE and node.var not in self._rounded:
                self._widen([node.var])
        elif isinstance(node, ir.Op | ir.Call) and any(is_untyped(a.type) for a in node.args):
            if isinstance(node, ir.Call):
                cancels = isinstance(node.function, Flexible) and node.function.cancels
            elif node.name in ("add", "sub"):
                sizes = (abs(a.value) for a in node.args if isinstance(a, ir.Const))
                cancels = not any(size <= _SMALL for size in sizes)
            else:
                cancels = node.name == "fmod"
            if (
                _holds(node.type, F64)
                or (is_integer(node.type) and all(map(self._is_pure, node.args)))
                or any(name in self._doubles for arg in node.args for name in _sources(arg))
                or (cancels and self._keeps_digits(node.args))
            ):
                self._widen_operation(node)

    def _compares_wide(self, test: ir.Op) -> bool:
        wide = self.wide.intersection(name for arg in test.args for name in _sources(arg))
        if all(map(self._is_pure, test.args)):
            return bool(wide) or any(map(self._digits_of, test.args))
        return not self._rounded.isdisjoint(wide)

    def _widen_operation(self, node: ir.Op | ir.Call) -> None:
        self.wide_operations.add(id(node))
        self._widen(name for arg in node.args for name in _sources(arg))

    def _widen(self, names: Iterable[Name]) -> None:
        waiting = list(names)
        while waiting:
            if (name := waiting.pop()) not in self.wide and name not in self._narrow:
                self.wide.add(name)
                waiting += self._tied[name]
                waiting += (source for value in self._values[name] for source in _sources(value))


# Writing the code at those widths


class _Writer:
    def __init__(self, needs: _Needs, wide_results: bool) -> None:
        self.needs, self.wide_results = needs, wide_results
        self._names: dict[Name, Name] = {}
        self._tables: dict[tuple[int, bool], ir.Expr] = {}

    def name(self, name: Any) -> Any:
        if is_untyped(name.type) and name not in self._names:
            self._names[name] = replace(name, type=with_width(name.type, name in self.needs.wide))
        return self._names.get(name, name)

    def node(self, node: Any) -> Any:
        match node:
            case ir.Var() | ir.Buffer():
                return self.name(node)
            case ir.Expr():
                return self.expr(node, False)
            case ir.Return():
                return replace(node, value=self.expr(node.value, self.wide_results))
            case ir.Print():
                pieces = (p if isinstance(p, str) else self._printed(p) for p in node.pieces)
                return replace(node, pieces=tuple(pieces))
            case ir.Reduction():
                return self._reduction(node)
            case ir.Let() | ir.Assign() | ir.Fold():
                return self._write(node, node.var)
            case ir.Store() | ir.Scatter() | ir.Atomic():
                return self._write(node, node.buffer)
        return walk.map_children(node, self.node)

    def _printed(self, value: ir.Expr) -> ir.Expr:
        sources = _sources(value)
        return self.expr(value, bool(sources) and self.needs.wide.issuperset(sources))

    def _write(self, stmt: Any, target: Name) -> Any:
        if not is_untyped(target.type):
            return walk.map_children(stmt, self.node)
        wide = target in self.needs.wide
        type = reduce(member_type, getattr(stmt, "path", ()), self.name(target).type)
        values = (stmt.value, getattr(stmt, "expected", None))
        return walk.map_children(
            stmt,
            lambda child: (
                convert(self.expr(child, wide), type)
                if any(child is value for value in values)
                else self.node(child)
            ),
        )

    def _reduction(self, reduction: ir.Reduction) -> ir.Reduction:
        var, reducer = self.name(reduction.var), reduction.reducer
        op, wide = reducer.op, reduction.var in self.needs.wide
        if isinstance(op, ir.Function):
            op = self._function(op, wide)
        identity = convert(reducer.identity, var.type)
        assert isinstance(identity, ir.Const)
        return replace(reduction, var=var, reducer=replace(reducer, op=op, identity=identity))

    def _function(self, function: ir.Function, wide: bool) -> ir.Function:
        if isinstance(function, Flexible):
            params = tuple(with_width(param.type, wide) for param in function.params)
            return _adapted(version(function, wide), params, with_width(function.type, wide))
        if not is_untyped(function.type):
            return function
        # The checker's own function, which applies a reduction to each element.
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
        """If the expression is untyped, the result has the given width."""
        wanted = with_width(expr.type, wide)
        if isinstance(expr, ir.Const):
            if (key := (id(expr), wide)) not in self._tables:
                self._tables[key] = convert(expr, wanted)
            return self._tables[key]
        return convert(self._at_own_width(expr, wide and is_untyped(expr.type)), wanted)

    def _at_own_width(self, expr: ir.Expr, wide: bool) -> ir.Expr:
        wide = wide or id(expr) in self.needs.wide_operations
        if isinstance(expr, ir.Var):
            named: ir.Expr = self.name(expr)
            return named
        if isinstance(expr, ir.Load):
            load = walk.map_children(expr, self.node)
            type = reduce(member_type, load.path, load.buffer.type)
            return load if type == load.type else replace(load, type=type)
        if isinstance(expr, ir.Member):  # of the value as it is, lest all of it be converted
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
        if isinstance(expr, ir.Op) and _is_comparison(expr) and not wide:
            if any(map(_is_long_integer, expr.args)):  # exact, though the float stays f32
                exact = (build.cast(self.expr(a, _is_long_integer(a)), F64) for a in expr.args)
                return replace(expr, args=tuple(exact))
        operands = _operands(expr)
        new = walk.map_children(
            expr, lambda c: self.expr(c, wide) if any(c is o for o in operands) else self.node(c)
        )
        if isinstance(new, ir.Call):
            new = replace(new, function=self._function(new.function, wide))
        return replace(new, type=with_width(new.type, wide)) if is_untyped(new.type) else new


def convert(value: ir.Expr, to: Type) -> ir.Expr:
    """Changes the width of a float, or of all those in a larger value."""
    if value.type == to:
        return value
    if not members(to):
        return build.cast(value, to)
    if isinstance(value, ir.Const):
        parts = (convert(build.member(value, key), part) for key, part in members(to))
        return ir.Const(to, tuple(map(build.value_of, parts)), value.name)
    return ir.Call(to, _converter(value.type, to), (value,))


@cache
def _converter(source: Type, to: Type) -> ir.Function:
    value = ir.Var(source, "value")
    if not isinstance(to, Fixed):
        parts = (convert(build.member(value, key), part) for key, part in members(to))
        return ir.Function("converted", (value,), to, (ir.Return(build.make(to, parts)),))
    out, k = ir.Var(to, "out"), ir.Var(I64, "k")
    item = ir.Assign(out, convert(build.member(value, k), to.item), (k,))
    each = ir.For(k, build.index(0), build.index(to.length), build.index(1), (item,))
    return ir.Function("converted", (value,), to, (ir.Declare(out), each, ir.Return(out)))


def _adapted(function: ir.Function, params: tuple[Type, ...], result: Type) -> ir.Function:
    """The function, or one that converts its arguments and its result to these types."""
    if (function.type, *(param.type for param in function.params)) == (result, *params):
        return function
    names = tuple(map(ir.Var, params, (param.name for param in function.params)))
    args = tuple(map(convert, names, (param.type for param in function.params)))
    body = (ir.Return(convert(ir.Call(function.type, function, args), result)),)
    return ir.Function(function.name, names, result, body, function.span)
