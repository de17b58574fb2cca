"""The loops of a matrix-by-matrix `@` outside parallel loops.

An element of the result is a sum of `k` products. The sizes alone choose one of three orders for
it, so every device gives the same bits:

- In turn: first to last with `fma`. A schedule can tile that, as it would a product in loops.
- In stretches: a result with too few tiles to fill a device has its terms cut into stretches. Each
  is added in turn, and a reduction adds up those parts. So does a sum too long to stay accurate.
- As a tree: a reduction of the products, for a thin or small result, which has nothing to tile.

The first two are the orders of stdlib/matmul.gk. The sizes are often known only at the call, so the
code holds all three:

    parts = empty((count, n, m))            # `count` is 0 unless `in_stretches`
    if in_stretches:
        ...                                 # fills `parts`
    for i, j in elements(n, m):
        if in_turn:
            total = 0
            for l in range(k):
                total = fma(a[i, l], b[l, j], total)
            out[i, j] = total + 0
        elif in_stretches:
            out[i, j] = sum(parts[:, i, j])
        else:
            out[i, j] = sum(a[i, :] * b[:, j])

The choice is inside the last nest so that elementwise work on the result can fuse with that nest.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from .. import ir
from ..ir import build
from ..ir.order import ENOUGH_TILES, FEW_ELEMENTS, LEAST_STRETCH, LEAST_TILED, SHORT_SUM
from ..types import F16, F32, I64, Scalar, Type, members
from . import arrays, calls, extents, places, promotion, reductions, scalars
from .context import Context
from .values import Array, Index, Value

# Added in turn, this many positive f32 terms typically have a relative error of 2e-6.
_LONGEST_STRETCH = 2**14
_LEAST_PARTS = 4  # fewer do not repay the extra launches
_NARROW = 32  # a result with fewer rows or columns than this is not tiled


@dataclass(frozen=True)
class _Order:
    in_turn: ir.Expr
    in_stretches: ir.Expr
    stretch: ir.Expr  # positive


def _ceiling(a: ir.Expr, b: ir.Expr | int) -> ir.Expr:
    return build.op("floordiv", build.op("sub", build.op("add", a, b), 1), b)


def _choose_order(cx: Context, shape: Index, right: Array) -> _Order:
    """`shape` is the result's, and then `k`."""
    op, (*outer, n, m, k) = build.op, shape
    # A stack times a single matrix counts as one tall matrix.
    stacked = extents.product(cx, outer)
    is_tall = op("eq", extents.product(cx, right.shape[:-3]), 1)
    rows = cx.let(build.select(is_tall, op("mul", stacked, n), n), "rows")
    matrices = cx.let(build.select(is_tall, extents.ONE, stacked), "matrices")
    elements, side = cx.let(op("mul", rows, m), "elements"), cx.let(op("min", rows, m), "side")

    tiles = op("mul", matrices, op("mul", _ceiling(rows, 64), _ceiling(m, 64)))
    room = op("floordiv", ENOUGH_TILES, op("max", tiles, 1))
    wanted = cx.let(op("min", room, op("floordiv", k, LEAST_STRETCH)), "wanted")
    is_large = op("ge", op("mul", op("mul", matrices, elements), k), LEAST_TILED)
    spreads = build.all_of([op("ge", wanted, _LEAST_PARTS), is_large])
    parts = op("max", build.select(spreads, wanted, extents.ONE), _ceiling(k, _LONGEST_STRETCH))
    parts = cx.let(parts, "parts")

    is_thin = build.any_of([op("le", side, 1), op("le", elements, FEW_ELEMENTS)])
    suits = build.all_of([op("eq", parts, 1), op("not", is_thin)])
    in_turn = cx.let(build.any_of([op("le", k, SHORT_SUM), suits]), "in_turn")
    in_stretches = build.all_of([op("gt", parts, 1), op("ge", side, _NARROW)])
    stretch = op("mul", op("max", _ceiling(k, op("mul", parts, 16)), 1), 16)
    return _Order(in_turn, cx.let(in_stretches, "in_stretches"), cx.let(stretch, "stretch"))


def _branch(cx: Context, test: ir.Expr, *sides: Callable[[], None]) -> None:
    """Emits an `if`, with an `else` if there are two sides. A constant test is decided now."""
    if isinstance(test, ir.Const):
        for side in sides[:1] if test.value else sides[1:]:
            side()
        return
    blocks = []
    for side in sides:
        with cx.gather(control=True) as block:
            side()
        blocks.append(tuple(block.stmts))
    cx.emit(ir.If(test, *blocks))


def _multiply_add(u: ir.Expr, v: ir.Expr, total: ir.Expr) -> ir.Expr:
    """As `_multiply_add` in stdlib/matmul.gk."""
    op, type = build.op, total.type
    assert isinstance(type, Scalar)
    if not members(type):
        return op("add", op("mul", u, v), total) if type.is_integer else op("fma", u, v, total)
    (a, b), (c, d), (x, y) = ([build.member(z, k) for k in ("real", "imag")] for z in (u, v, total))
    real = op("fma", op("neg", b), d, op("fma", a, c, x))
    return build.make(type, [real, op("fma", b, c, op("fma", a, d, y))])


@dataclass(frozen=True)
class _Sums:
    """Emits the sum for one element. Both operands have the result's shape, and then `k`."""

    cx: Context
    operands: tuple[Array, Array]
    type: Type  # that products are added in

    def factors(self, index: Index) -> list[ir.Expr]:
        items = (arrays.element(self.cx, operand, index) for operand in self.operands)
        return [promotion.convert(self.cx, item, self.type) for item in items]

    def in_turn(self, index: Index, first: ir.Expr, count: ir.Expr) -> ir.Expr:
        cx = self.cx
        total = cx.declare(self.type, "total")
        cx.emit(ir.Assign(total, build.filled(self.type, 0)))
        with cx.gather(control=True) as body:
            turn = cx.variable(I64, "turn")
            factors = self.factors((*index, build.op("add", first, turn)))
            u, v = map(cx.let, factors) if members(self.type) else factors
            cx.emit(ir.Assign(total, _multiply_add(u, v, total)))
        cx.emit(ir.For(turn, extents.ZERO, count, extents.ONE, tuple(body.stmts)))
        return total

    def as_tree(self, count: ir.Expr, term: Callable[[ir.Expr], Value]) -> ir.Expr:
        cx = self.cx
        total = ir.Reduction(
            cx.variable(self.type, "total"), reductions.reducer(cx, "add", self.type)
        )
        with arrays.nest(cx, (count,), (total,), cooperate=True) as (position,):
            cx.emit(ir.Fold(total.var, promotion.convert(cx, term(position), self.type)))
        return total.var


def _stretches(cx: Context, sums: _Sums, order: _Order) -> Array:
    """The sum of each stretch, along a new first axis, which is empty unless `in_stretches`."""
    *shape, k = sums.operands[0].shape
    count = build.select(order.in_stretches, _ceiling(k, order.stretch), extents.ZERO)
    parts = arrays.allocate(cx, (cx.let(count, "count"), *shape), sums.type, "parts")

    def fill() -> None:
        def store(index: Index, length: ir.Expr) -> None:
            total = sums.in_turn(index[1:], build.op("mul", index[0], order.stretch), length)
            places.store(cx, parts.place(index), total)

        # Only loops of one length can be tiled together, so a short last stretch has its own nest.
        whole = cx.let(build.op("floordiv", k, order.stretch), "whole")
        rest = cx.let(build.op("mod", k, order.stretch), "rest")
        arrays.for_each(cx, (whole, *shape), lambda index: store(index, order.stretch))
        _branch(
            cx,
            build.op("gt", rest, 0),
            lambda: arrays.for_each(cx, (*shape,), lambda index: store((whole, *index), rest)),
        )

    _branch(cx, order.in_stretches, fill)
    return parts


def sum_products(cx: Context, x1: Value, x2: Value, /) -> Value:
    """`a @ b`, given as views of the shapes `(..., n, 1, k)` and `(..., 1, m, k)`."""
    left, right = arrays.as_array(cx, x1), arrays.as_array(cx, x2)
    if cx.nest or (left.acts_fixed and right.acts_fixed):
        return calls.call(cx, cx.checker.library_def("_contract"), (x1, x2))
    with cx.gather():
        samples = (x.loose or ir.Var(x.type, "sample") for x in (left, right))
        type = promotion.typed(cx, scalars.apply(cx, "mul", *samples)).type
    shape = extents.broadcast(cx, left.shape, right.shape)
    operands = arrays.stretched(cx, left, shape), arrays.stretched(cx, right, shape)
    sums, k = _Sums(cx, operands, F32 if type is F16 else type), shape[-1]
    order = _choose_order(cx, shape, right)
    parts = None if order.in_stretches == build.FALSE else _stretches(cx, sums, order)
    out = arrays.allocate(cx, shape[:-1], type, cx.frame.naming or "product")

    def element(index: Index) -> None:
        def store(total: ir.Expr) -> None:
            # Adding zero turns a sum of -0 into +0, as NumPy's is.
            places.store(cx, out.place(index), scalars.apply(cx, "add", total, 0))

        def of_parts() -> None:
            assert parts is not None
            store(sums.as_tree(parts.shape[0], lambda p: arrays.element(cx, parts, (p, *index))))

        def of_products() -> None:
            store(sums.as_tree(k, lambda z: scalars.apply(cx, "mul", *sums.factors((*index, z)))))

        _branch(
            cx,
            order.in_turn,
            lambda: store(sums.in_turn(index, extents.ZERO, k)),
            lambda: _branch(cx, order.in_stretches, of_parts, of_products),
        )

    arrays.for_each(cx, out.shape, element)
    return replace(out, name="")
