"""Host IR as Python source. No name or text from the user's program enters the source."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

import numpy as np

from ...codegen.plan import Misalignment, Offset, Site
from ...dsl import ir
from ...dsl.ir import ops, walk
from ...dsl.types import BOOL, F32, F64, Fixed, Scalar, Type, member_type, members
from .. import values

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_RING = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "neg": "-{0}",
    "abs": "abs({0})",
}
# These operations cannot leave their type's range, so they need no wrapping. `{t}` and `{u}` are
# spare variables.
_CLOSED = {
    "and": "({0} & {1})",
    "or": "({0} | {1})",
    "xor": "({0} ^ {1})",
    "min": "({t} if ({t} := {0}) < ({u} := {1}) else {u})",
    "max": "({t} if ({t} := {0}) > ({u} := {1}) else {u})",
    "mod": "mod({0}, {1})",
    "spread": "spread({0}, {1})",
}
# Python allows 20 nested loops and 100 levels of indentation, so a deeper block becomes a function
# of its own.
_DEEPEST = 14

quiet = ContextVar("gk.quiet", default=False)  # silences `print` during a dry run


def _divide(a: float, b: float) -> float:
    if b:
        return a / b
    return math.copysign(math.inf, a) * math.copysign(1, b) if a == a and a else math.nan


def _fma_f32(a: float, b: float, c: float) -> float:
    """A fused multiply-add of f32 values, computed in f64.

    The product is exact in f64. Rounding the sum twice, to f64 and then to f32, can go wrong only
    near a tie between two f32 values. That case takes the slow, exact way.
    """
    total = a * b + c
    if values.round_f32(total * (1 - 2**-52)) == values.round_f32(total * (1 + 2**-52)):
        return values.round_f32(total)
    with np.errstate(all="ignore"):
        return float(ops.apply("fma", F32, [np.asarray(x, np.float32) for x in (a, b, c)]))


def _in_bounds(index: tuple[int, ...], shape: tuple[int, ...], failure: ir.Failure) -> bool:
    if not all(0 <= k < n for k, n in zip(index, shape, strict=True)):
        raise failure.error([*index, *shape])
    return True


def _through_numpy(op: ir.Op) -> Callable[..., Any]:
    name, result, types = op.name, op.type, [arg.type.dtype for arg in op.args]
    assert isinstance(result, Scalar)

    def apply(*args: Any) -> Any:
        with np.errstate(all="ignore"):
            arrays = [np.asarray(arg, type) for arg, type in zip(args, types, strict=True)]
            return ops.apply(name, result, arrays).item()

    return apply


def _splice(whole: bytes, offset: int, part: bytes) -> bytes:
    return whole[:offset] + part + whole[offset + len(part) :]


def _print(*pieces: Any) -> None:
    if not quiet.get():
        print("".join(map(str, pieces)))


_HELPERS = {
    "round_f32": values.round_f32,
    "divide": _divide,
    "fma_f32": _fma_f32,
    "fma_f64": ops.fma_once,
    "copysign": math.copysign,
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "spread": lambda i, n: 0 if n == 1 else i,
    "in_bounds": _in_bounds,
    "splice": _splice,
}


def indent(lines: Iterable[str]) -> list[str]:
    return ["    " + line for line in lines] or ["    pass"]


def tuple_of(items: Iterable[str]) -> str:
    return "(" + "".join(f"{item}, " for item in items) + ")"


class Source:
    """Names and expressions for one piece of generated Python."""

    def __init__(self) -> None:
        self.namespace: dict[str, Any] = dict(_HELPERS)
        self._names: dict[object, str] = {}
        self._numbers = itertools.count()
        self._functions: list[str] = []

    def fresh(self, prefix: str = "t") -> str:
        return f"{prefix}{next(self._numbers)}"

    def name(self, thing: ir.Var | ir.Buffer) -> str:
        if thing not in self._names:
            self._names[thing] = self.fresh("v" if isinstance(thing, ir.Var) else "b")
        return self._names[thing]

    def inputs_of(self, site: Site) -> str:
        """The parameters of a function that takes a site's buffers and then its scalars."""
        return ", ".join([*map(self.name, site.buffers), *map(self.name, site.scalars)])

    def bind(self, value: object) -> str:
        """A name by which the generated code can refer to `value`."""
        name = self.fresh("k")
        self.namespace[name] = value
        return name

    def run(self, lines: list[str], name: str) -> Any:
        """Executes `lines`, and returns the object that they define as `name`."""
        text = "\n".join([*self._functions, *lines])
        exec(compile(text, "<gk host code>", "exec"), self.namespace)
        return self.namespace.pop(name)

    def include(self, lines: list[str]) -> None:
        """Adds a definition, which `run` executes ahead of its own lines."""
        self._functions += lines

    def packer(self, format: str) -> str:
        return self.bind(struct.Struct(format).pack)

    def packed(self, type: Type, value: str) -> str:
        """Python for the bytes of a host value."""
        return f"{self.packer('=' + values.code(type))}({value})" if values.is_real(type) else value

    def exprs(self, items: Iterable[ir.Expr]) -> str:
        return tuple_of(map(self.expr, items))

    def all_of(self, conditions: Iterable[ir.Expr]) -> str:
        return f"({' and '.join(map(self.expr, conditions)) or 'True'})"

    def expr(self, node: ir.Expr) -> str:
        """Python for a host expression. As an operand, it needs no more parentheses."""
        match node:
            case ir.Var():
                return self.name(node)
            case ir.Const():
                value = values.from_constant(node)
                if isinstance(node.type, Scalar) and node.type.kind == "float":
                    value = float(value)
                return f"({value!r})" if isinstance(value, int) else self.bind(value)
            case ir.Dim():
                return f"{self.name(node.buffer)}.layout.shape[{node.axis}]"
            case ir.Stride():
                return f"{self.name(node.buffer)}.layout.strides[{node.axis}]"
            case Misalignment():
                return f"{self.name(node.buffer)}.layout.misalignment"
            case Offset():
                array = self.name(node.buffer)
                return f"({array}.address - {array}.block.address)"
            case ir.Op():
                return self._op(node)
            case ir.Select():
                then, otherwise = self.expr(node.then), self.expr(node.otherwise)
                return f"({then} if {self.expr(node.condition)} else {otherwise})"
            case ir.Make():
                return f"{self.packer(values.members_format(node.type))}(*{self.exprs(node.items)})"
            case ir.Member():
                read = self.bind(struct.Struct("=" + values.code(node.type)).unpack_from)
                text = (
                    f"{read}({self.expr(node.value)}, {self.offset(node.value.type, node.path)})[0]"
                )
                if node.guard is None:
                    return text
                zero = values.from_bytes(node.type, bytes(node.type.dtype.itemsize))
                return f"({text} if {self.expr(node.guard)} else {self.bind(zero)})"
            case ir.InBounds():
                failure = self.bind(node.failure)
                return f"in_bounds({self.exprs(node.index)}, {self.exprs(node.shape)}, {failure})"
            case ir.Call():
                return f"{self._function(node.function)}{self.exprs(node.args)}"
        raise AssertionError(f"{type(node).__name__} is not a host expression")

    def offset(self, type: Type, path: ir.Path) -> str:
        terms = ["0"]
        for part in path:
            if isinstance(part, ir.Expr):
                assert isinstance(type, Fixed)
                terms.append(f"{self.expr(part)} * {type.item.dtype.itemsize}")
            else:
                position = [name for name, _ in members(type)].index(part)
                terms.append(str(values.member_offsets(type)[position]))
            type = member_type(type, part)
        return " + ".join(terms)

    def _wrapped(self, type: Scalar, text: str) -> str:
        low, high = type.limits
        if not low:
            return f"(({text}) & {high})"
        t = self.fresh()
        wrapped = f"({t} + {-low} & {high - low}) + {low}"
        return f"({t} if {low} <= ({t} := {text}) <= {high} else {wrapped})"

    def _op(self, op: ir.Op) -> str:
        name, result, operand = op.name, op.type, op.args[0].type
        assert isinstance(result, Scalar) and isinstance(operand, Scalar)
        args = [self.expr(arg) for arg in op.args]
        if name in _COMPARISONS:
            return f"({args[0]} {_COMPARISONS[name]} {args[1]})"
        if name == "cast" and result is BOOL:
            return f"({args[0]} != 0)"
        if name == "not" and result is BOOL:
            return f"(not {args[0]})"
        if name == "abs" and isinstance(op.args[0], ir.Stride):
            return f"abs({args[0]})"  # no stride is the least integer, so this cannot wrap
        if name == "bitcast" and result.bits >= 32:
            read = self.bind(struct.Struct("=" + values.code(result)).unpack)
            return f"{read}({self.packed(operand, args[0])})[0]"
        text = None
        if operand.kind != "float" and result.kind != "float":
            divisor = op.args[-1].value if isinstance(op.args[-1], ir.Const) else 0
            if name in ("floordiv", "mod") and divisor > 0:
                return f"({args[0]} {'%' if name == 'mod' else '//'} {divisor})"
            if name in _CLOSED:
                return _CLOSED[name].format(*args, t=self.fresh(), u=self.fresh())
            if name == "cast":
                (low, high), (least, most) = result.limits, operand.limits
                text = f"+{args[0]}" if operand is BOOL else args[0]
                if low <= least and most <= high:
                    return f"({text})"
            elif name in ("shl", "shr"):
                t, bits = self.fresh(), result.bits
                count = f"({t} if 0 <= ({t} := {args[1]}) < {bits} else {bits})"
                text = f"{args[0]} {'<<' if name == 'shl' else '>>'} {count}"
            elif name in ("clz", "popcount"):
                unsigned = f"({args[0]} & {(1 << result.bits) - 1})"
                if name == "clz":
                    return f"({result.bits} - {unsigned}.bit_length())"
                return f"{unsigned}.bit_count()"
            elif name == "floordiv" and isinstance(op.args[1], ir.Var):
                text = f"({args[0]} // {args[1]} if {args[1]} else 0)"
            elif form := {**_RING, "floordiv": "floordiv({0}, {1})", "not": "~{0}"}.get(name):
                text = form.format(*args)
            if text is not None:
                return f"({text})" if op.exact else self._wrapped(result, text)
        elif result in (F32, F64):
            if name in ("fma", "copysign"):
                return f"{f'fma_{result}' if name == 'fma' else name}{tuple_of(args)}"
            # f64 has over twice the digits of f32, so rounding twice gives the right f32.
            if form := {**_RING, "div": "divide({0}, {1})"}.get(name):
                text = form.format(*args)
            elif name == "cast" and (result is F64 or operand.kind == "float" or operand.bits < 64):
                text = f"float({args[0]})"
            if text is not None:
                return f"round_f32({text})" if result is F32 else f"({text})"
        return f"{self.bind(_through_numpy(op))}{tuple_of(args)}"

    def _function(self, function: ir.Function) -> str:
        if function not in self._names:
            name = self._names[function] = self.fresh("f")
            params = [self.name(param) for param in function.params]
            self.include(Body(self).define(name, params, function.body, "result"))
        return self._names[function]


class Body:
    """The statements of one Python function.

    Python has no labelled `break`. So a jump past the innermost loop sets the variable `jump` to
    the number of its target and leaves that loop. A test after each loop then continues the jump.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self._loops: list[ir.Label | None] = []
        self._depth = 0
        self._jumps: dict[tuple[ir.Label, str], int] = {}
        self._pending: set[tuple[ir.Label, str]] = set()
        self._parts: list[tuple[str, list[str]]] = []
        self._exit = ir.Label()

    def define(self, name: str, params: list[str], block: ir.Block, result: str) -> list[str]:
        """A function that runs `block` and returns the Python expression `result`."""
        if walk.holds(block, ir.Return):
            block = (ir.Scope(self._exit, block),)
        body = [*self._block(block), f"return {result}"]
        head = ["jump = 0"] if self._jumps else []
        if self._parts:
            local = [*map(self.source.name, walk.bound(block)), "jump", "result"]
            head = [f"{' = '.join(local)} = 0"]
            for part, lines in self._parts:
                head += [
                    f"def {part}():",
                    *indent([f"nonlocal {', '.join(local + params)}", *lines]),
                ]
        return [f"def {name}({', '.join(params)}):", *indent(head + body)]

    def _block(self, block: ir.Block) -> list[str]:
        if self._depth < _DEEPEST:
            self._depth += 1
            lines = [line for stmt in block for line in self.statement(stmt)]
            self._depth -= 1
            return lines
        outer = self._loops, self._depth, self._pending
        self._loops, self._depth, self._pending = [], 0, set()
        part, lines, escaping = self.source.fresh("part"), self._block(block), self._pending
        self._parts.append((part, lines))
        self._loops, self._depth, self._pending = outer
        return [f"{part}()", *self._carry(escaping)]

    def _jump(self, label: ir.Label, word: str) -> list[str]:
        if self._loops and self._loops[-1] is label:
            return [word]
        self._pending.add((label, word))
        number = self._jumps.setdefault((label, word), len(self._jumps) + 1)
        return [f"jump = {number}", "break" if self._loops else "return"]

    def _carry(self, escaping: set[tuple[ir.Label, str]]) -> list[str]:
        lines = []
        for target in sorted(escaping, key=self._jumps.__getitem__):
            lines += [
                f"if jump == {self._jumps[target]}:",
                *indent(["jump = 0", *self._jump(*target)]),
            ]
        return lines

    def _loop(self, head: str, label: ir.Label | None, body: ir.Block, *tail: str) -> list[str]:
        outer, self._pending = self._pending, set()
        self._loops.append(label)
        lines = [head, *indent([*self._block(body), *tail])]
        self._loops.pop()
        escaping, self._pending = self._pending, outer
        return lines + self._carry(escaping)

    def statement(self, stmt: ir.Stmt) -> list[str]:
        source = self.source
        expr, name = source.expr, source.name
        match stmt:
            case ir.Let():
                return [f"{name(stmt.var)} = {expr(stmt.value)}"]
            case ir.Declare(name=ir.Var(type=type)):
                zero = values.from_bytes(type, bytes(type.dtype.itemsize))
                return [f"{name(stmt.name)} = {source.bind(zero)}"]
            case ir.Declare():
                return [f"{name(stmt.name)} = None"]
            case ir.Assign():
                var, value = name(stmt.var), expr(stmt.value)
                if stmt.path:
                    offset = source.offset(stmt.var.type, stmt.path)
                    value = f"splice({var}, {offset}, {source.packed(stmt.value.type, value)})"
                line = f"{var} = {value}"
                return [line if stmt.guard is None else f"if {expr(stmt.guard)}: {line}"]
            case ir.If():
                lines = [f"if {expr(stmt.condition)}:", *indent(self._block(stmt.then))]
                if stmt.otherwise:
                    lines += ["else:", *indent(self._block(stmt.otherwise))]
                return lines
            case ir.For():
                bounds = source.exprs((stmt.start, stmt.stop, stmt.step))
                return self._loop(f"for {name(stmt.var)} in range{bounds}:", stmt.label, stmt.body)
            case ir.Loop():
                return self._loop("while True:", stmt.label, stmt.body)
            case ir.Scope():
                return self._loop("while True:", stmt.label, stmt.body, "break")
            case ir.Break():
                return self._jump(stmt.label, "break")
            case ir.Continue():
                return self._jump(stmt.label, "continue")
            case ir.Return():
                return [f"result = {expr(stmt.value)}", *self._jump(self._exit, "break")]
            case ir.Check():
                error = f"{source.bind(stmt.failure)}.error({source.exprs(stmt.values)})"
                return [f"if not {expr(stmt.condition)}: raise {error}"]
            case ir.Print():
                pieces = (
                    source.bind(p)
                    if isinstance(p, str)
                    else f"{source.bind(p.type.dtype.type)}({expr(p)})"
                    for p in stmt.pieces
                )
                return [f"{source.bind(_print)}{tuple_of(pieces)}"]
        raise AssertionError(f"{stmt.__class__.__name__} is not a host statement")
