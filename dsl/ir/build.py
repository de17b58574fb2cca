"""Makes expressions, folding what is constant or trivial on the way."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import numpy as np

from .. import ir
from ..types import BOOL, F32, F64, I64, Fixed, Scalar, Type, is_integer, member_type, members
from . import ops, walk

TRUE = ir.Const(BOOL, True)
FALSE = ir.Const(BOOL, False)

# Python's own integers are far quicker than NumPy's, and sizes are folded all the time.
_ON_INTEGERS: dict[str, Callable[..., int]] = {
    **{n: getattr(operator, n) for n in ("add", "sub", "mul", "neg", "eq", "ne")},
    **{n: getattr(operator, n) for n in ("lt", "le", "gt", "ge")},
    "min": min,
    "max": max,
    "cast": int,
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
}
_RIGHT_IDENTITIES = {"add": 0, "sub": 0, "shl": 0, "shr": 0, "mul": 1, "floordiv": 1}


def const(type: Type, value: Any) -> ir.Const:
    """A constant of a real scalar type. Integers wrap and floats round."""
    assert isinstance(type, Scalar)
    if type is BOOL:
        return TRUE if value else FALSE
    if type.is_integer:
        low, high = type.limits
        return ir.Const(type, (int(value) - low) % (high - low + 1) + low)
    if isinstance(value, int):
        # Round the integer here, since converting it through f64 would round twice or overflow.
        unit = 1 << max(0, value.bit_length() - np.finfo(type.dtype).nmant - 1)
        whole, rest = divmod(value, unit)
        value = (whole + (2 * rest + whole % 2 > unit)) * unit
        if value.bit_length() > 1024:
            value = np.inf if value > 0 else -np.inf
    with np.errstate(all="ignore"):
        return ir.Const(type, float(type.dtype.type(value)))


def index(value: int) -> ir.Const:
    return ir.Const(I64, value)


def unit_steps(rank: int) -> tuple[tuple[ir.Const, ...], ...]:
    """The `steps` of a `View` whose axes are those of its source: an identity matrix."""
    return tuple(tuple(index(int(a == b)) for b in range(rank)) for a in range(rank))


def filled(type: Type, value: Any) -> ir.Const:
    """A constant whose every real scalar is `value`."""
    if isinstance(type, Fixed):
        return ir.Const(type, (filled(type.item, value).value,) * type.length)
    parts = members(type)
    if not parts:
        return const(type, value)
    return ir.Const(type, tuple(filled(part, value).value for _, part in parts))


def identity(name: str, type: Type) -> ir.Const:
    """The identity of a named reduction operator."""
    element = ir.element_of(type)
    assert isinstance(element, Scalar)
    floats = element.kind == "float"
    low, high = (-np.inf, np.inf) if floats else element.limits
    table = {"add": -0.0, "mul": 1, "min": high, "max": low, "and": -1, "or": 0, "xor": 0}
    return filled(type, 0 if name == "add_binned" else table[name])


def value_of(expr: ir.Expr) -> Any:
    """The value of a constant, else None."""
    return expr.value if isinstance(expr, ir.Const) else None


def can_fail(tree: object) -> bool:
    """Whether evaluating `tree` may report a failure or print, so that it cannot be dropped."""
    return walk.holds(walk.with_functions(tree), ir.InBounds, ir.Check, ir.Print)


def _fold(name: str, type: Scalar, args: list[ir.Const]) -> ir.Const:
    if name in _ON_INTEGERS and is_integer(args[0].type) and type.kind != "float":
        return const(type, _ON_INTEGERS[name](*(a.value for a in args)))
    with np.errstate(all="ignore"):
        arrays = [np.asarray(a.value, a.type.dtype) for a in args]
        return ir.Const(type, ops.apply(name, type, arrays).item())


def _trivial(name: str, args: tuple[ir.Expr, ...]) -> ir.Expr | None:
    """Applies identities such as `x + 0` to integers and bools. Few keep every bit of a float."""
    a, b = args[0], args[-1]
    left, right = value_of(a), value_of(b)
    if a.type is BOOL:
        if name == "not" and isinstance(a, ir.Op) and a.name == "not":
            return a.args[0]
        if name in ("and", "or") and (name == "and") in (left, right):
            return b if left is (name == "and") else a
    elif is_integer(a.type):
        if name in _RIGHT_IDENTITIES and right == _RIGHT_IDENTITIES[name]:
            return a
        if (name, left) in (("add", 0), ("mul", 1)):
            return b
        if name == "spread" and right not in (None, 1):
            return a
        zero = (name == "mul" and 0 in (left, right)) or (name in ("spread", "mod") and right == 1)
        if zero and not can_fail(args):
            return const(a.type, 0)
        compares = name in ("min", "max", "eq", "le", "ge", "ne", "lt", "gt")
        if compares and a == b and not can_fail(a):
            return a if name in ("min", "max") else const(BOOL, name in ("eq", "le", "ge"))
    return None


def op(name: str, *args: ir.Expr | int, exact: bool = False) -> ir.Expr:
    """An operation of `ops.OPERATIONS`. A Python int takes the type of the other operands."""
    # The compiler spends much of its time here, so this avoids generators, which are slower.
    type: Type = I64
    for arg in args:
        if not isinstance(arg, int):
            type = arg.type
            break
    assert isinstance(type, Scalar)
    operands = tuple([const(type, a) if isinstance(a, int) else a for a in args])
    row = ops.OPERATIONS[name]
    result = BOOL if row.test else type
    if isinstance(operands[0], ir.Const) and not row.vendor:
        constants = [a for a in operands if isinstance(a, ir.Const)]
        if len(constants) == len(operands):
            return _fold(name, result, constants)
    return _trivial(name, operands) or ir.Op(result, name, operands, exact)


def contracted(value: ir.Expr) -> ir.Expr:
    """A sum or difference with a `fusable` operand as an `fma`. If both are, the right one wins."""
    if not (isinstance(value, ir.Op) and value.name in ("add", "sub") and value.type in (F32, F64)):
        return value
    left, right = value.args
    if isinstance(right, ir.Op) and right.fusable:
        a, b = right.args
        return op("fma", op("neg", a) if value.name == "sub" else a, b, refold(left))
    if isinstance(left, ir.Op) and left.fusable:
        return op("fma", *left.args, op("neg", right) if value.name == "sub" else right)
    return value


def cast(value: ir.Expr, to: Type, *, exact: bool = False) -> ir.Expr:
    """Converts between real scalar types."""
    if value.type == to:
        return value
    assert isinstance(to, Scalar)
    if isinstance(value, ir.Const):
        return _fold("cast", to, [value])
    if isinstance(value, ir.Op) and value.name == "cast" and value.exact and to.is_integer:
        # An exact cast can be skipped, unless it is from a float: a cast from a float saturates,
        # while one from an integer wraps.
        inner = value.args[0]
        if is_integer(value.type) and (is_integer(inner.type) or inner.type is BOOL):
            return cast(inner, to, exact=exact)
    return ir.Op(to, "cast", (value,), exact)


def bitcast(value: ir.Expr, to: Type) -> ir.Expr:
    """Never folded, because a Python float does not keep every NaN's bits."""
    return value if value.type == to else ir.Op(to, "bitcast", (value,))


def select(condition: ir.Expr, then: ir.Expr, otherwise: ir.Expr) -> ir.Expr:
    if isinstance(condition, ir.Const):
        return then if condition.value else otherwise
    if then == TRUE and otherwise == FALSE:
        return condition
    return ir.Select(then.type, condition, then, otherwise)


def all_of(conditions: Iterable[ir.Expr]) -> ir.Expr:
    """Python's `and`."""
    start: ir.Expr = TRUE
    return reduce(lambda a, b: select(a, b, FALSE), conditions, start)


def any_of(conditions: Iterable[ir.Expr]) -> ir.Expr:
    """Python's `or`."""
    start: ir.Expr = FALSE
    return reduce(lambda a, b: select(a, TRUE, b), conditions, start)


def balanced(name: str, operands: list[ir.Expr], empty: ir.Expr) -> ir.Expr:
    """An associative operation over many operands, as a shallow tree."""
    if len(operands) <= 1:
        return operands[0] if operands else empty
    half = len(operands) // 2
    return op(name, *(balanced(name, side, empty) for side in (operands[:half], operands[half:])))


def make(type: Type, items: Iterable[ir.Expr]) -> ir.Expr:
    parts = tuple(items)
    if all(isinstance(part, ir.Const) for part in parts):
        return ir.Const(type, tuple(map(value_of, parts)))
    return ir.Make(type, parts)


def keys(type: Type) -> list[str | ir.Expr]:
    """The key that picks each member of a value, in a path."""
    return [key if isinstance(key, str) else index(key) for key, _ in members(type)]


def member(value: ir.Expr, which: str | int | ir.Expr) -> ir.Expr:
    """A field, or an item of a fixed array. An index is not checked."""
    key = index(which) if isinstance(which, int) else which
    type = member_type(value.type, key)
    if isinstance(value, ir.Load):
        return ir.Load(type, value.buffer, value.index, (*value.path, key), value.guard, value.span)
    if isinstance(value, ir.Member):
        return ir.Member(type, value.value, (*value.path, key), value.guard)
    if isinstance(key, str):
        position = [name for name, _ in members(value.type)].index(key)
    else:
        position = value_of(key)
    # Dead code may hold an index that is out of range.
    if position is not None and position >= 0:
        if isinstance(value, ir.Const) and position < len(value.value):
            return ir.Const(type, value.value[position])
        if isinstance(value, ir.Make) and position < len(value.items) and not can_fail(value):
            return value.items[position]
    return ir.Member(type, value, (key,))


def combine(reducer: ir.Reducer, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    """Applies `reducer` to two values. Pass variables: a fixed array is read once per element."""
    if isinstance(reducer.op, ir.Function):
        return ir.Call(a.type, reducer.op, (a, b))
    if isinstance(a.type, Fixed):
        items = range(a.type.length)
        return make(a.type, (combine(reducer, member(a, k), member(b, k)) for k in items))
    neutral = identity(reducer.op, a.type)
    return b if a == neutral else a if b == neutral else op(reducer.op, a, b)


def plain_update(scatter: ir.Scatter) -> ir.Store:
    """The load and store that do a scatter's work, if no other iteration uses its element."""
    buffer, index, path, span = scatter.buffer, scatter.index, scatter.path, scatter.span
    old = ir.Load(scatter.value.type, buffer, index, path, scatter.guard, span)
    new = op(scatter.op, old, scatter.value)
    return ir.Store(buffer, index, new, path, scatter.guard, span=span)


def refold(node: Any) -> Any:
    """Folds a node again after its children changed. For use with `walk.rewrite`.

    A node that does not fold is returned itself, so that the statements around it are not copied.
    """
    kind = type(node)
    if kind is ir.Op:
        first, last = node.args[0], node.args[-1]
        if node.name == "cast":
            plain = type(first) not in (ir.Const, ir.Op) and first.type != node.type
            return node if plain else cast(first, node.type, exact=node.exact)
        row = ops.OPERATIONS.get(node.name)
        if row and not row.vendor and all(type(arg) is ir.Const for arg in node.args):
            return op(node.name, *node.args)
        simple = ir.Const in (type(first), type(last)) or first == last
        return (row and simple and _trivial(node.name, node.args)) or node
    if kind is ir.Select:
        new = select(node.condition, node.then, node.otherwise)
        return node if type(new) is ir.Select and new.condition is node.condition else new
    if kind is ir.Make:
        return make(node.type, node.items)
    if kind is ir.Member and node.guard is None:
        return reduce(member, node.path, node.value)
    return node
