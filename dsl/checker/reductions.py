"""The built-in functions `reduce` and `scan`, and the operators that they take."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from .. import ir
from ..ir import build, ops
from ..passes import flexible, sums
from ..types import BOOL, F16, F32, Scalar, Type, is_untyped, may_match, members, with_width
from . import (
    arrays,
    calls,
    composites,
    constants,
    expressions,
    extents,
    manipulation,
    parameters,
    promotion,
    scalars,
)
from .context import Context
from .contraction import Product, Term
from .precision import computed
from .values import Array, Builtin, Def, Index, Operator, Value, describe

_NAMED = {
    **{"add": "add", "multiply": "mul", "min": "min", "minimum": "min"},
    **{"max": "max", "maximum": "max"},
    **{f"{sort}_{name}": name for sort in ("bitwise", "logical") for name in ("and", "or", "xor")},
}


def _operator(cx: Context, op: Value) -> Operator:
    if isinstance(op, Def):
        parameters.reduction_of(cx, op)
        return op
    if not (isinstance(op, Builtin) and op.name in _NAMED):
        help = (
            "use a `@reduction`, `add`, `multiply`, `min`, `max`, or a bitwise or logical function"
        )
        raise cx.error(f"expected a reduction, but this is {describe(op)}", help)
    return _NAMED[op.name]


def combine(cx: Context, op: Operator, a: Value, b: Term) -> Value:
    if isinstance(op, str):
        return expressions.join(cx, op, a, b)
    assert not isinstance(b, Product)
    return calls.call(cx, op, (a, b))


def reducer(cx: Context, op: Operator, type: Type) -> ir.Reducer:
    """The IR's form of an operator on values of `type`, with its identity."""
    if isinstance(op, str):
        element = ir.element_of(type)
        if isinstance(element, Scalar) and element.kind in ops.OPERATIONS[op].kinds:
            return ir.Reducer(op, build.identity(op, type))
        if not (isinstance(type, Scalar) and type.kind == "complex" and op in ("add", "mul")):
            raise cx.error(f"`{scalars.SYMBOLS.get(op, op)}` cannot reduce {type}")
        op = cx.checker.library_def(f"_complex_{op}")
    mark = parameters.reduction_of(cx, op)
    with cx.gather():
        samples = {param.name: ir.Var(type, param.name) for param in op.node.params}
        signature = parameters.match(cx, op, samples, {})
        for name, value in signature.args.items():
            signature.args[name] = promotion.typed(cx, value)
    compiled = calls.compile_function(cx, op, signature, any_size=True)
    if compiled is None or compiled.uniforms:
        message = f"the reduction `{op.name}` may use only its arguments and constants"
        raise cx.error(message, "it cannot read a uniform, make an array or raise an error")
    function = compiled.function
    types = (function.type, *(param.type for param in function.params))
    if not all(may_match(other, type) for other in types):
        raise cx.error(f"`{op.name}` reduces {function.type}, but this is {type}")
    identity = constants.typed(cx, signature.frame, mark.identity, type)
    if not isinstance(function, flexible.Flexible):
        if is_untyped(type):
            function = flexible.make(function, lambda: None, (type, type), type)
    elif not is_untyped(type):  # only its result was untyped
        function = flexible.version(function, with_width(function.type) != type)
    return ir.Reducer(function, identity, mark.commutative, mark.exact)


def identity(cx: Context, op: Value, dtype: Value, /) -> ir.Expr:
    type = computed(promotion.as_type(cx, dtype))
    return reducer(cx, _operator(cx, op), type).identity


def _prepare(cx: Context, op: Value, x: Value) -> tuple[ir.Reducer, Array]:
    """The reducer for `op`, and the array `x` converted to the reducer's type."""
    operator, array = _operator(cx, op), arrays.as_array(cx, x)
    if isinstance(op, Builtin) and op.name.startswith("logical_"):
        array = arrays.as_array(cx, calls.call(cx, BOOL, [array]))
    sample = array.loose or ir.Var(array.type, "sample")
    with cx.gather():
        type = promotion.typed(cx, combine(cx, operator, sample, sample)).type
    if type != array.type or array.loose:
        array = arrays.converted(cx, array, type)
    return reducer(cx, operator, type), array


def reduce(
    cx: Context, op: Value, x: Value, /, axis: Value = None, keepdims: Value = False
) -> Value:
    folder, array = _prepare(cx, op, x)
    type = folder.type
    if type is F16 and folder.op in ("add", "mul"):  # an f16 total would soon stop growing
        folder = reducer(cx, folder.op, F32)
    # The two parts of a complex sum are float sums, which one thread can keep accurate.
    parts = [folder]
    if _operator(cx, op) == "add" and members(type) and (cx.nest or array.fixed):
        parts = [reducer(cx, "add", part) for _, part in members(type)]
    gone = sorted(manipulation.axes_of(cx, axis, array.rank))
    kept = [k for k in range(array.rank) if k not in gone]
    shape, inner = (tuple(array.shape[k] for k in part) for part in (kept, gone))
    name = cx.frame.naming or "total"

    def at(outer: Index, index: Index) -> ir.Expr:
        subscripts = dict(zip([*kept, *gone], outer + index, strict=True))
        item = arrays.element(cx, array, tuple(subscripts[k] for k in range(array.rank)))
        return promotion.convert(cx, item, folder.type)

    def total(outer: Index) -> ir.Expr:
        return promotion.convert(cx, folded(outer), type)

    def folded(outer: Index) -> ir.Expr:
        if not gone:
            return at(outer, ())
        if array.fixed:
            sizes = arrays.constant_shape(inner) or ()
            return _in_order(cx, folder, parts, sizes, lambda k: at(outer, k))
        reductions = tuple(ir.Reduction(cx.variable(part.type, name), part) for part in parts)
        with arrays.nest(cx, inner, reductions, cooperate=bool(kept)) as index:
            value = at(outer, index) if len(parts) == 1 else cx.let(at(outer, index))
            for reduction, term in zip(reductions, _split(value, parts), strict=True):
                cx.emit(ir.Fold(reduction.var, term))
        return _joined(folder.type, [reduction.var for reduction in reductions])

    result = Array(shape, type, total, fixed=array.fixed, spilled=array.spilled)
    result = arrays.compute(cx, result, name) if kept else arrays.as_array(cx, total(()))
    if manipulation.flag(cx, keepdims, "`keepdims`"):
        full = tuple(extents.ONE if k in gone else array.shape[k] for k in range(array.rank))
        result = arrays.rearranged(cx, result, full, lambda index: tuple(index[k] for k in kept))
        result = replace(result, fixed=array.fixed)
    return replace(result, name="") if result.rank else arrays.element(cx, result, ())


def _split(value: ir.Expr, parts: list[ir.Reducer]) -> list[ir.Expr]:
    return [value] if len(parts) == 1 else [build.member(value, k) for k, _ in members(value.type)]


def _joined(type: Type, totals: list[ir.Expr]) -> ir.Expr:
    return totals[0] if len(totals) == 1 else build.make(type, totals)


def _in_order(
    cx: Context,
    folder: ir.Reducer,
    parts: list[ir.Reducer],
    sizes: tuple[int, ...],
    at: Callable[[Index], ir.Expr],
) -> ir.Expr:
    """Reduces a fixed array from left to right. A long float sum is done in blocks, for accuracy.

    That is how a serial nest is reduced too; see `passes/sums.py`.
    """
    if math.prod(sizes) <= arrays.UNROLLED:
        items: list[ir.Expr] = []
        arrays.in_order(cx, sizes, lambda index: items.append(at(index)))
        result = items[0]
        for item in items[1:]:
            result = cx.shallow(build.combine(folder, result, item))
        return result

    def variable(name: str, start: ir.Expr) -> ir.Var:
        var = cx.declare(start.type, name)
        cx.emit(ir.Assign(var, start))
        return var

    running = [variable("total", part.identity) for part in parts]
    in_blocks = sums.is_compensated(parts[0])
    carried = [variable("blocks", part.identity) for part in parts if in_blocks]

    def add_term(index: Index) -> None:
        for var, part, term in zip(running, parts, _split(cx.let(at(index)), parts), strict=True):
            cx.emit(ir.Assign(var, build.combine(part, var, term)))
        if in_blocks:
            flat = extents.row_major(cx, index, tuple(map(build.index, sizes)))
            last = build.op("eq", build.op("and", flat, sums.BLOCK - 1), sums.BLOCK - 1)
            carries = map(sums.carry, carried, running)
            cx.emit(ir.If(last, tuple(stmt for carry in carries for stmt in carry)))

    arrays.in_order(cx, sizes, add_term)
    totals = map(partial(build.op, "add"), carried, running) if in_blocks else running
    return cx.let(_joined(folder.type, list(totals)), "total")


def scan(cx: Context, op: Value, x: Value, /, axis: Value = 0, exclusive: Value = False) -> Value:
    """Hands the work to the library, on views of shape (outer, n, inner)."""
    folder, array = _prepare(cx, op, x)
    k = manipulation.axis_of(cx, axis, array.rank)
    out = arrays.allocate(cx, array.shape, folder.type, cx.frame.naming or "scanned")
    parts = array.shape[:k], array.shape[k : k + 1], array.shape[k + 1 :]
    source, target = (manipulation.merged(cx, replace(a, fixed=False), parts) for a in (array, out))
    where = "grid" if cx.nest is None else "group" if cx.nest.is_group else "serial"
    exclusive = manipulation.flag(cx, exclusive, "`exclusive`")
    with cx.gather() as body:
        calls.call(cx, cx.checker.library_def(f"scan_{where}"), (op, source, target, exclusive))
    assert isinstance(out.root, ir.Buffer)
    name = "exclusive_scan" if exclusive else "scan"
    composites.emit(cx, name, [array], body, (out.root,), folder.type, folder, k)
    return arrays.pack(cx, out) if array.fixed else replace(out, name="", spilled=array.spilled)
