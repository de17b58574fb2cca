"""The two primitives, `reduce` and `scan`, and the operators that they take."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from .. import build, ir, ops
from ..types import BOOL, Scalar, Type
from . import arrays, calls, extents, manipulation, parameters, promotion, scalars, updates
from .context import Context
from .values import Array, Builtin, Def, Index, Value, computed, describe

_NAMED = {
    **{"add": "add", "multiply": "mul", "min": "min", "minimum": "min"},
    **{"max": "max", "maximum": "max"},
    **{f"{sort}_{name}": name for sort in ("bitwise", "logical") for name in ("and", "or", "xor")},
}


def _operator(cx: Context, op: Value) -> updates.Operator:
    if isinstance(op, Def):
        parameters.reduction_of(cx, op)
        return op
    if not (isinstance(op, Builtin) and op.name in _NAMED):
        help = (
            "use a `@reduction`, `add`, `multiply`, `min`, `max`, or a bitwise or logical function"
        )
        raise cx.error(f"expected a reduction, but this is {describe(op)}", help)
    return _NAMED[op.name]


def reducer(cx: Context, op: updates.Operator, type: Type) -> ir.Reducer:
    if isinstance(op, str):
        element = ir.element_of(type)
        if isinstance(element, Scalar) and element.kind in ops.OPERATIONS[op].kinds:
            return ir.Reducer(op, build.identity(op, type))
        if not (isinstance(type, Scalar) and type.kind == "complex" and op in ("add", "mul")):
            raise cx.error(f"`{scalars.SYMBOLS.get(op, op)}` cannot reduce {type}")
        op = cx.world.library_def(f"_complex_{op}")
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
    if any(other != type for other in (function.type, *(param.type for param in function.params))):
        raise cx.error(f"`{op.name}` reduces {function.type}, but this is {type}")
    identity = op.module.constant(mark.identity, type, signature.frame.statics)
    return ir.Reducer(function, identity, mark.commutative)


def identity(cx: Context, op: Value, dtype: Value, /) -> ir.Expr:
    type = computed(manipulation.dtype_of(cx, dtype))
    return reducer(cx, _operator(cx, op), type).identity


def _prepare(cx: Context, op: Value, x: Value) -> tuple[ir.Reducer, Array]:
    """The reducer, and the elements in its type."""
    operator, array = _operator(cx, op), arrays.as_array(cx, x)
    if op.name.startswith("logical_") and isinstance(op, Builtin):
        array = arrays.as_array(cx, calls.call(cx, BOOL, [array]))
    sample = array.loose or ir.Var(array.type, "sample")
    with cx.gather():
        type = promotion.typed(cx, updates.combine(cx, operator, sample, sample)).type
    if type != array.type or array.loose:
        array = parameters.converted(cx, array, type)
    return reducer(cx, operator, type), array


def reduce(
    cx: Context, op: Value, x: Value, /, axis: Value = None, keepdims: Value = False
) -> Value:
    folder, array = _prepare(cx, op, x)
    gone = sorted(manipulation.axes_of(cx, axis, array.rank))
    kept = [k for k in range(array.rank) if k not in gone]
    shape, inner = (tuple(array.shape[k] for k in part) for part in (kept, gone))
    name = cx.frame.naming or "total"

    def at(outer: Index, index: Index) -> ir.Expr:
        subscripts = dict(zip([*kept, *gone], outer + index, strict=True))
        item = arrays.element(cx, array, tuple(subscripts[k] for k in range(array.rank)))
        return promotion.convert(cx, item, folder.type)

    def total(outer: Index) -> ir.Expr:
        if not gone:
            return at(outer, ())
        if array.fixed:
            return _in_order(cx, folder, arrays.constant_shape(inner) or (), lambda k: at(outer, k))
        var = cx.variable(folder.type, name)
        with arrays.nest(cx, inner, (ir.Reduction(var, folder),), cooperate=bool(kept)) as index:
            cx.emit(ir.Fold(var, at(outer, index)))
        return var

    result = Array(shape, folder.type, total, fixed=array.fixed, spilled=array.spilled)
    result = arrays.compute(cx, result, name) if kept else arrays.as_array(cx, total(()))
    if manipulation.flag(cx, keepdims, "`keepdims`"):
        full = tuple(extents.ONE if k in gone else array.shape[k] for k in range(array.rank))
        result = arrays.rearranged(cx, result, full, lambda index: tuple(index[k] for k in kept))
        result = replace(result, fixed=array.fixed)
    return replace(result, name="") if result.rank else arrays.element(cx, result, ())


def _in_order(
    cx: Context, folder: ir.Reducer, sizes: tuple[int, ...], at: Callable[[Index], ir.Expr]
) -> ir.Expr:
    """A fixed array folds left to right."""
    if math.prod(sizes) <= arrays.UNROLLED:
        items: list[ir.Expr] = []
        arrays.in_order(cx, sizes, lambda index: items.append(at(index)))
        result = items[0]
        for item in items[1:]:
            result = cx.shallow(build.combine(folder, result, item))
        return result
    var = cx.declare(folder.type, "total")
    cx.emit(ir.Assign(var, folder.identity))
    arrays.in_order(cx, sizes, lambda k: cx.emit(ir.Assign(var, build.combine(folder, var, at(k)))))
    return cx.let(var, "total")


def scan(cx: Context, op: Value, x: Value, /, axis: Value = 0, exclusive: Value = False) -> Value:
    """Hands the work to the library, on views of shape (outer, n, inner)."""
    folder, array = _prepare(cx, op, x)
    k = manipulation.axis_of(cx, axis, array.rank)
    out = arrays.allocate(cx, array.shape, folder.type, cx.frame.naming or "scanned")
    parts = array.shape[:k], array.shape[k : k + 1], array.shape[k + 1 :]
    source, target = (manipulation.merged(cx, replace(a, fixed=False), parts) for a in (array, out))
    where = "grid" if cx.nest is None else "group" if cx.nest.is_group else "serial"
    args = (op, source, target, manipulation.flag(cx, exclusive, "`exclusive`"))
    calls.call(cx, cx.world.library_def(f"scan_{where}"), args)
    return arrays.pack(cx, out) if array.fixed else replace(out, name="", spilled=array.spilled)
