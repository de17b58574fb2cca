"""Finds which untyped floats must be f64. `widths` then rewrites the code.

The need for f64 travels backwards, from each use to the values that feed it. It starts at

- a conversion to f64, and any use of a variable or an array that is given an f64;
- a conversion to a long integer, which is one of more than 16 bits;
- a sum, difference, remainder or comparison with a long integer, whose low digits f32 would lose.

The last two hold only where no typed f16 or f32 takes part, so that f32 programs stay f32.

The need stops at an operation with a typed f16 or f32 operand, which is f32 as in NumPy. Otherwise
`d = x[i] * h` would differ from a copy of `d` in an f32 array. The exception is the update of a
running sum or product, which is as wide as the total. So in

    g = 2.0 / n
    t = 0.0
    for i in range(n):
        t += a[i] * g     # a is f32
    b[0] = t              # b is f64

the need starts at the last line, and makes `t` and the addition f64. It stops at `a[i] * g`, so `g`
stays f32.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from enum import IntEnum

from .. import ir
from ..errors import CompileError, Diagnostic
from ..ir import ops, walk
from ..types import F16, F32, F64, Scalar, Type, contained, is_integer, is_untyped, with_width
from .flexible import Flexible, convert

Name = ir.Var | ir.Buffer

_EXACT_BITS = 16  # f32 holds every integer of a type this narrow
_SMALL = 4096  # adding a constant up to this cannot cancel the leading digits of a large number
_RISING = ("sqrt", "log", "log2", "log10")
_PICKING = ("min", "max", "fmin", "fmax", "neg", "abs", "floor", "ceil", "trunc", "round")


@dataclass(frozen=True)
class Wide:
    """The untyped names and operations that are f64."""

    names: Set[Name] = frozenset()
    operations: Set[int] = frozenset()  # ids of operations that are f64 whatever reads them
    stops: Set[int] = frozenset()  # ids of operations that are f32 although their reader is f64


def find_wide(kernel: ir.Kernel, fixed: Mapping[ir.Buffer, Type], wide_results: bool) -> Wide:
    settled = any(_holds(type, F64) for type in fixed.values())
    if not (wide_results or settled or _may_need_f64((kernel.body, kernel.results))):
        return Wide()
    returned = [stmt.value for stmt in walk.find(kernel.body, ir.Return)]
    values = [result for result in kernel.results if isinstance(result, ir.Expr)]
    needs = _Needs(kernel, fixed, [*returned, *values] if wide_results else [])
    for whole in walk.find(kernel.body, ir.Composite):
        # Copies of operands follow the result. They never run, so they widen nothing else.
        if whole.results[0] in needs.wide:
            needs.wide.update(set(whole.operands).intersection(walk.bound(whole.setup)))
    return Wide(needs.wide, needs.wide_operations, needs.stops)


def types_in(tree: object) -> set[Type]:
    return {node.type for node in walk.find(tree, (ir.Expr, ir.Buffer))}


def _may_need_f64(tree: object) -> bool:
    """A quick test that spares most f32 programs the search."""
    if any(_holds(type, F64) for type in types_in(tree)):
        return True
    changes: Iterator[ir.Op | ir.Call] = walk.find(tree, (ir.Op, ir.Call))
    kinds = ({node.type, *(arg.type for arg in node.args)} for node in changes)
    return any(any(map(is_untyped, types)) and any(map(is_integer, types)) for types in kinds)


class _Digits(IntEnum):
    """Whether a float comes from an integer that may have more digits than f32 holds."""

    NONE = 0
    SCALED = 1  # a multiple, quotient, root or logarithm of such an integer from data
    WHOLE = 2  # the integer itself


def operands_of(expr: ir.Expr) -> tuple[ir.Expr, ...]:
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
        for operand in operands_of(expr):
            yield from _parts(operand)


def _is_arithmetic(expr: ir.Expr) -> bool:
    """Whether this computes new digits, as opposed to picking or converting a value."""
    picks = isinstance(expr, ir.Op) and expr.name in (*_PICKING, "cast")
    return isinstance(expr, ir.Op | ir.Call) and not picks


def _name_read(expr: ir.Expr) -> Name | None:
    name = expr.buffer if isinstance(expr, ir.Load) else expr
    return name if isinstance(name, Name) and is_untyped(name.type) else None


def sources_of(expr: ir.Expr) -> list[Name]:
    """The untyped variables and arrays that feed an expression through untyped floats alone."""
    return [name for part in _parts(expr) if is_untyped(part.type) and (name := _name_read(part))]


def _holds(type: Type, *floats: Scalar) -> bool:
    return any(part in floats for part in contained(type))


def is_long_integer(expr: ir.Expr) -> bool:
    """Whether this converts an integer that f32 may not hold."""
    source = expr.args[0].type if isinstance(expr, ir.Op) and expr.name == "cast" else None
    return isinstance(source, Scalar) and source.is_integer and source.bits > _EXACT_BITS


def is_comparison(expr: ir.Expr) -> bool:
    if not isinstance(expr, ir.Op) or len(expr.args) != 2:
        return False
    return ops.OPERATIONS[expr.name].test and is_untyped(expr.args[0].type)


class _Needs:
    """The constructor finds the names and the operations that are f64."""

    def __init__(
        self, kernel: ir.Kernel, fixed: Mapping[ir.Buffer, Type], wanted: list[ir.Expr]
    ) -> None:
        self.wide: set[Name] = set()
        self.wide_operations: set[int] = set()
        self.stops: set[int] = set()
        self._running: set[Name] = set()  # sums and products that accumulate
        self._values: defaultdict[Name, list[ir.Expr]] = defaultdict(list)
        self._readers: defaultdict[Name, list[Name]] = defaultdict(list)
        self._tied: defaultdict[Name, list[Name]] = defaultdict(list)  # must be equally wide
        nodes = list(walk.walk((kernel.body, kernel.results)))
        settled: list[tuple[Name, Type]] = list(fixed.items())
        for node in nodes:
            settled += self._note(node)
        self._narrow, forced = (
            set(walk.reachable((n for n, t in settled if _holds(t, width)), self._tied.__getitem__))
            for width in (F32, F64)
        )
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
        whole = {name for name, digits in self._digits.items() if digits is _Digits.WHOLE}
        # These names hold values that were rounded to f32, so a wider type would add nothing.
        self._single = self._spread(
            self._narrow, self._meets_f32, floats=True, barred=self._running | whole
        )

        # These names are given an f64, so they act as f64 and widen all that is computed from them.
        self._doubles = self._spread(forced, self._is_f64, floats=True) - self._narrow
        self._widen(self._doubles)
        for expr in wanted:
            self._widen(self._wanted(expr))
        for node in nodes:
            self._start(node)
        # A comparison follows its operands, and widening it may widen those of another.
        waiting = [node for node in nodes if isinstance(node, ir.Op) and is_comparison(node)]
        while ready := [test for test in waiting if self._compares_wide(test)]:
            for test in ready:
                self._widen_operation(test)
            waiting = [test for test in waiting if id(test) not in self.wide_operations]

    def _note(self, node: ir.Node) -> list[tuple[Name, Type]]:
        """Records the value that a statement gives to a name, and which names must be equally wide.

        It returns each untyped name whose type the statement settles, with that type.
        """
        if isinstance(node, ir.Let | ir.Assign | ir.Fold | ir.Store | ir.Scatter | ir.Atomic):
            name = node.buffer if isinstance(node, ir.Store | ir.Scatter | ir.Atomic) else node.var
            self._values[name].append(node.value)
            for source in walk.names(node.value):
                self._readers[source].append(name)
            adds = isinstance(node, ir.Scatter | ir.Atomic) and node.op == "add"
            if adds or (name in sources_of(node.value) and _is_arithmetic(node.value)):
                self._running.add(name)
        elif isinstance(node, ir.Nest) and node.explicit:
            self._running |= {r.var for r in node.reductions if r.reducer.op not in _PICKING}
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

    def _spread(
        self,
        names: Iterable[Name],
        starts: Callable[[ir.Expr], bool],
        floats: bool = False,
        barred: Set[Name] = frozenset(),
    ) -> set[Name]:
        """`names`, the names with a value that passes `starts`, and all the names that these feed.

        With `floats` it follows untyped floats, and else it starts from integers. It never enters
        `barred`.
        """
        given = self._values.items()
        wanted = (n for n, _ in given if (is_untyped if floats else is_integer)(n.type))
        waiting = [*names, *(n for n in wanted if any(map(starts, self._values[n])))]

        def following(name: Name) -> list[Name]:
            readers = (r for r in self._readers[name] if not floats or self._feeds(name, r))
            return [] if name in barred else [*self._tied[name], *readers]

        return walk.reachable(waiting, following).keys() - barred

    def _feeds(self, name: Name, reader: Name) -> bool:
        return is_untyped(reader.type) and any(name in sources_of(v) for v in self._values[reader])

    def _meets_f32(self, expr: ir.Expr) -> bool:
        return any(_holds(part.type, F16, F32) for part in _parts(expr))

    def _is_single(self, expr: ir.Expr) -> bool:
        """Whether the expression's digits have been rounded to f32 or less on the way."""
        return self._meets_f32(expr) or not self._single.isdisjoint(sources_of(expr))

    def _is_f64(self, expr: ir.Expr) -> bool:
        """Whether this is a typed f64, or is just converted or assembled from one."""
        converts = isinstance(expr, ir.Make) or (isinstance(expr, ir.Op) and expr.name == "cast")
        if converts and is_untyped(expr.type):
            return any(map(self._is_f64, operands_of(expr)))
        return _holds(expr.type, F64)

    def _is_pure(self, expr: ir.Expr) -> bool:
        """Whether no typed f16 or f32 takes part, or else the value may be exactly an integer."""
        pure = not self._meets_f32(expr) and self._rounded.isdisjoint(sources_of(expr))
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
        if is_long_integer(expr):
            return _Digits.WHOLE
        operands = operands_of(expr)
        if not operands or not is_untyped(expr.type):
            return _Digits.NONE
        if not _is_arithmetic(expr):
            return max(map(self._digits_of, operands))
        assert isinstance(expr, ir.Op | ir.Call)
        operation = expr.name if isinstance(expr, ir.Op) else expr.function.name
        if operation in _RISING or (operation == "pow" and isinstance(operands[1], ir.Const)):
            return self._scaled(operands[0])
        if operation not in ("add", "sub", "mul", "div") or isinstance(expr, ir.Call):
            return _Digits.NONE
        main, other = operands[::-1] if isinstance(operands[0], ir.Const) else operands
        if operation == "div":
            scales = main is operands[0] and (isinstance(other, ir.Const) or is_long_integer(other))
        else:
            scales = isinstance(other, ir.Const)
        return self._scaled(main) if scales else _Digits.NONE

    def _scaled(self, main: ir.Expr) -> _Digits:
        if is_long_integer(main):  # sizes and indices have few digits to lose
            data = walk.holds(main, ir.Load) or not self._from_data.isdisjoint(walk.names(main))
            return _Digits.SCALED if data else _Digits.NONE
        return min(self._digits_of(main), _Digits.SCALED)

    def _keeps_digits(self, operands: tuple[ir.Expr, ...]) -> bool:
        floats = [operand for operand in operands if is_untyped(operand.type)]
        return any(map(self._digits_of, floats)) and all(map(self._is_pure, operands))

    def _start(self, node: ir.Node) -> None:
        """Widens what this node needs in f64, whatever reads its result."""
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
            is_long = is_integer(node.type) and 8 * node.type.dtype.itemsize > _EXACT_BITS
            if (
                _holds(node.type, F64)
                or (is_long and all(map(self._is_pure, node.args)))
                or any(name in self._doubles for arg in node.args for name in sources_of(arg))
                or (cancels and self._keeps_digits(node.args))
            ):
                self._widen_operation(node)

    def _compares_wide(self, test: ir.Op) -> bool:
        wide = self.wide.intersection(name for arg in test.args for name in sources_of(arg))
        if all(map(self._is_pure, test.args)):
            return bool(wide) or any(map(self._digits_of, test.args))
        return bool(wide) and not any(map(self._is_single, test.args))

    def _widen_operation(self, node: ir.Op | ir.Call) -> None:
        self.wide_operations.add(id(node))
        self._widen(name for arg in node.args for name in self._wanted(arg))

    def _wanted(self, expr: ir.Expr, target: Name | None = None) -> list[Name]:
        """The names that must be f64 if `expr` is. `expr` is being assigned to `target`."""
        if not is_untyped(expr.type):
            return []
        if name := _name_read(expr):
            return [name]
        is_update = target in self._running and target in sources_of(expr)
        if _is_arithmetic(expr) and self._is_single(expr) and not is_update:
            self.stops.add(id(expr))
            return []
        return [name for operand in operands_of(expr) for name in self._wanted(operand, target)]

    def _gains(self, name: Name) -> bool:
        """Whether f64 would help: the name may be given a value that f32 would round."""

        def is_single(value: ir.Expr) -> bool:
            if isinstance(value, ir.Const):
                return convert(convert(value, with_width(value.type)), value.type) == value
            if _is_arithmetic(value) or not is_untyped(value.type):
                return self._is_single(value)
            return not _name_read(value) and all(map(is_single, operands_of(value)))

        if name in self._narrow:
            return False
        plain = name in self._single and name not in self._doubles and not self._tied[name]
        return not (plain and all(map(is_single, self._values[name])))

    def _widen(self, names: Iterable[Name]) -> None:
        waiting = list(names)
        while waiting:
            if (name := waiting.pop()) not in self.wide and self._gains(name):
                self.wide.add(name)
                waiting += self._tied[name]
                waiting += (n for value in self._values[name] for n in self._wanted(value, name))
