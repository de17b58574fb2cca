"""Arithmetic on sizes, in a canonical form, so that equal sizes are the same variable.

A size is kept as a polynomial in variables that never change. `bind` gives each distinct polynomial
one variable. So `x[1:]` and `x[:-1]` have the very same length, `max(n - 1, 0)`, and adding them
needs no run-time check of their shapes. What is not a polynomial, such as that `max`, is bound to a
variable of its own, which then counts as an unknown.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import reduce

from .. import ir
from ..ir import build, walk
from ..ir.limits import MOST_AXES
from ..ir.poly import Poly
from ..types import I64
from .context import Context
from .values import Index, show_shape

ZERO, ONE = build.index(0), build.index(1)
_LONGEST_CHAIN = 24


def _share(cx: Context, key: Hashable, value: ir.Expr, name: str = "size") -> ir.Expr:
    """Binds pure arithmetic to one variable for each `key`, in the outermost block that can."""
    if isinstance(value, ir.Const | ir.Var):
        return value
    if key not in cx.known.bound or not cx.visible(cx.known.bound[key]):
        homes = [cx.known.homes.get(var, cx.block).home for var in walk.find(value, ir.Var)]
        var = cx.let(value, name, max(homes, key=lambda home: home.depth, default=cx.root))
        assert isinstance(var, ir.Var)
        cx.known.bound[key] = var
        cx.known.polys[var] = key if isinstance(key, Poly) else Poly.atom(var)
    return cx.known.bound[key]


def _pure(cx: Context, value: ir.Expr) -> bool:
    return all(isinstance(n, ir.Op | ir.Const) or n in cx.known.homes for n in walk.walk(value))


def poly(cx: Context, value: ir.Expr, chain: int = 0) -> Poly:
    """An i64 value as of now, as a polynomial in variables that never change."""
    if isinstance(value, ir.Const):
        return Poly.number(value.value)
    if isinstance(value, ir.Var) and value in cx.known.homes:
        if value not in cx.known.polys:
            definition = cx.known.definitions.get(value)
            if isinstance(definition, ir.Op) and chain < _LONGEST_CHAIN and _pure(cx, definition):
                cx.known.polys[value] = poly(cx, definition, chain + 1)
            else:
                cx.known.polys[value] = Poly.atom(value)
        return cx.known.polys[value]
    if isinstance(value, ir.Op) and value.args[0].type is I64:
        return apply(cx, value.name, *(poly(cx, arg, chain) for arg in value.args))
    if isinstance(value, ir.Op) and _pure(cx, value):
        return Poly.atom(_share(cx, value, value))
    return Poly.atom(cx.let(value, "size"))


def apply(cx: Context, name: str, *args: Poly) -> Poly:
    """An i64 operation on polynomials."""
    result = Poly.apply(name, list(args))
    if result is not None and all(abs(factor) < 2**63 for factor in result.terms.values()):
        return result
    if name in ("min", "max"):
        a, b = args
        if is_size(cx, a - b) or is_size(cx, b - a):
            return a if is_size(cx, a - b) == (name == "max") else b
    key = (name, frozenset(args) if name in ("min", "max") else args)
    value = _share(cx, key, build.op(name, *(_expr(cx, arg) for arg in args)))
    signs = [is_size(cx, arg) for arg in args]
    if (name in ("min", "floordiv", "mod") and all(signs)) or (name == "max" and any(signs)):
        cx.known.sizes.add(value)
    return poly(cx, value)


def _expr(cx: Context, value: Poly) -> ir.Expr:
    """A polynomial as an expression. A long one is bound in pieces, to keep the tree shallow."""
    if len(value.terms) <= 8:
        return value.expr()
    first = set(list(value.terms)[:8])
    head = value.keep(first.__contains__)
    return build.op("add", bind(cx, head), _expr(cx, value - head))


def is_size(cx: Context, value: Poly) -> bool:
    """Whether the value is known not to be negative. A huge factor could wrap, so it is not."""
    small = value.constant is not None or all(factor < 2**16 for factor in value.terms.values())
    positive = all(factor > 0 for factor in value.terms.values())
    return small and positive and all(atom in cx.known.sizes for atom in value.atoms)


def clamp(cx: Context, value: Poly) -> Poly:
    """The greater of the value and zero."""
    atoms = value.atoms
    if len(atoms) == 1 and atoms[0] in cx.known.clamped:
        rest = (value - Poly.atom(atoms[0])).constant
        if rest is not None and rest < 0:
            value = cx.known.clamped[atoms[0]] + rest
    result = apply(cx, "max", value, Poly.number(0))
    if result != value and result.atoms:
        cx.known.clamped[result.atoms[0]] = value
    return result


def count(cx: Context, distance: Poly, step: Poly) -> Poly:
    """The length of `range(0, distance, step)`, for a positive step."""
    if step == 1:
        return clamp(cx, distance)
    if step.constant is not None and step.constant < 2**31:
        return clamp(cx, apply(cx, "floordiv", distance + step - 1, step))
    # This form gives the same count, and does not overflow for a huge step.
    return clamp(cx, apply(cx, "floordiv", distance - 1, step) + 1)


def sign(cx: Context, value: Poly) -> Poly:
    return apply(cx, "max", apply(cx, "min", value, Poly.number(1)), Poly.number(-1))


def _may_span_too_much(cx: Context, start: Poly, stop: Poly, direction: Poly) -> bool:
    """Whether the distance between a range's ends may wrap, which would make it look empty."""
    distance = (stop - start).constant
    if distance is not None:
        return abs(distance) >= 2**63
    lower = {1: [start], -1: [stop]}.get(direction.constant or 0, [start, stop])
    # A small offset cannot carry a size, or a product of sizes, past 64 bits.
    return not all(abs(end.offset) < 2**32 and is_size(cx, end - end.offset) for end in lower)


def range_length(cx: Context, start: Poly, stop: Poly, step: Poly) -> Poly:
    """The length of a range."""
    direction = sign(cx, step)
    if cx.nest is None and _may_span_too_much(cx, start, stop, direction):
        first, last, distance = (bind(cx, value) for value in (start, stop, stop - start))
        fits = build.op("eq", build.op("lt", last, first), build.op("lt", distance, 0))
        cx.check(fits, "the range from ", first, " to ", last, " is too long for 64 bits")
    return count(cx, (stop - start) * direction, step * direction)


def bind(cx: Context, value: Poly, name: str = "size") -> ir.Expr:
    """The variable or the constant that holds a polynomial's value."""
    return _share(cx, value, _expr(cx, value), name)


def product(cx: Context, shape: Sequence[ir.Expr]) -> ir.Expr:
    polys = (poly(cx, extent) for extent in shape)
    return bind(cx, reduce(lambda a, b: apply(cx, "mul", a, b), polys, Poly.number(1)))


def row_major(cx: Context, index: Index, shape: Index) -> ir.Expr:
    """An element's position when the elements are counted with the last axis varying fastest."""
    flat: ir.Expr = ZERO
    for subscript, extent in zip(index, shape, strict=True):
        flat = cx.shallow(build.op("add", build.op("mul", flat, extent), subscript))
    return flat


def same(cx: Context, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    """The condition `a == b`, which is a constant if it can be decided now."""
    if a != b and not isinstance(a, ir.Dim) and not isinstance(b, ir.Dim):
        difference = (poly(cx, a) - poly(cx, b)).constant
        if difference is not None:
            return build.FALSE if difference else build.TRUE
    return build.op("eq", a, b)


def require(cx: Context, conditions: list[ir.Expr], text: str, *shapes: Index) -> None:
    """Checks that shapes agree, now if possible, else at run time. `text` has a `{}` per shape."""
    if build.FALSE in conditions:
        raise cx.error(text.format(*map(show_shape, shapes)))
    first, *rest = text.split("{}")
    parts: list[str | ir.Expr] = []
    for shape, after in zip(shapes, rest, strict=True):
        listed = [part for extent in shape for part in (", ", extent)]
        parts += ["(", *listed[1:], ",)" if len(shape) == 1 else ")", after]
    cx.check(build.all_of(c for c in conditions if c != build.TRUE), first, *parts)


def check_rank(cx: Context, rank: int) -> None:
    if rank > MOST_AXES:
        raise cx.error(f"this has {rank} axes, which is past the limit of {MOST_AXES} axes")


def _is_one(extent: ir.Expr) -> ir.Expr:
    return build.op("eq", extent, 1)


def _either(conditions: list[ir.Expr]) -> ir.Expr:
    if build.TRUE in conditions:
        return build.TRUE
    return build.any_of(c for c in conditions if c != build.FALSE)


def broadcast(cx: Context, a: Index, b: Index) -> Index:
    """The shape that two shapes broadcast to."""
    rank = max(len(a), len(b))
    shape, conditions = [], []
    for x, y in zip((ONE,) * (rank - len(a)) + a, (ONE,) * (rank - len(b)) + b, strict=True):
        equal = same(cx, x, y)
        if equal == build.TRUE or ONE in (x, y):
            shape.append(y if x == ONE else x)
            continue
        conditions.append(_either([equal, _is_one(x), _is_one(y)]))
        if isinstance(x, ir.Const) or isinstance(y, ir.Const):
            shape.append(x if isinstance(x, ir.Const) else y)
        else:
            shape.append(_share(cx, ("broadcast", x, y), build.select(_is_one(x), y, x)))
            cx.known.sizes.add(shape[-1])
    require(cx, conditions, "the shapes {} and {} do not broadcast", a, b)
    return tuple(shape)


def require_fit(cx: Context, shape: Index, target: Index) -> None:
    """Checks that `shape` broadcasts to `target`. Extra leading axes must have extent 1."""
    padded = (ONE,) * (len(shape) - len(target)) + target
    pairs = zip(reversed(shape), reversed(padded), strict=False)
    conditions = [_either([same(cx, x, y), _is_one(x)]) for x, y in pairs]
    require(cx, conditions, "the shape {} does not broadcast to {}", shape, target)


def spread(cx: Context, index: Index, shape: Index, source: Index) -> Index:
    """Maps an `index` of the broadcast `shape` back to subscripts of the `source` shape."""
    result: list[ir.Expr] = [ZERO] * (len(source) - len(shape))
    rank = min(len(source), len(shape))
    for axis in range(-rank, 0):
        equal = same(cx, shape[axis], source[axis]) == build.TRUE
        result.append(index[axis] if equal else build.op("spread", index[axis], source[axis]))
    return tuple(map(cx.shallow, result))
