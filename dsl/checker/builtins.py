"""The built-in names that the checker itself defines. The prelude defines the rest in gk."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial, reduce

import numpy as np

from .. import ir
from ..ir import build, ops
from ..types import BOOL, I64, SCALARS, Scalar, member_type, members, with_width
from . import (
    arrays,
    calls,
    expressions,
    loops,
    manipulation,
    places,
    promotion,
    reductions,
    scalars,
)
from .context import Context
from .loose import Number, Weak, is_literal
from .precision import TYPES, DType, computed, stored
from .values import Array, Builtin, Def, Local, Place, Record, Value, describe

_RENAMED = {
    **{"add": "add", "subtract": "sub", "multiply": "mul", "divide": "div", "negative": "neg"},
    **{"floor_divide": "floordiv", "remainder": "mod", "positive": "pos"},
    **{"minimum": "min", "maximum": "max", "equal": "eq", "not_equal": "ne"},
    **{"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge"},
    **{"bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor", "bitwise_invert": "not"},
    **{"bitwise_left_shift": "shl", "bitwise_right_shift": "shr"},
}
_KINDS = {
    "bool": ("bool",),
    "signed integer": ("int",),
    "unsigned integer": ("uint",),
    "integral": ("int", "uint"),
    "real floating": ("float",),
    "complex floating": ("complex",),
    "numeric": ("int", "uint", "float", "complex"),
}
_MOST_PRINTED = 256


def _operation(title: str, name: str, logical: bool = False) -> Callable[..., Value]:
    arity = ops.OPERATIONS[name].arity if name in ops.OPERATIONS else 1

    def run(cx: Context, *args: Value) -> Value:
        if len(args) != arity:
            wanted = f"{arity} argument{'s' * (arity > 1)}"
            raise cx.error(f"`{title}` takes {wanted}, but this gives {len(args)}")
        if logical:
            args = tuple(calls.call(cx, BOOL, [arg]) for arg in args)
        return expressions.operate(cx, name, *args)

    return run


def _extreme(name: str, cx: Context, *args: Value, **named: Value) -> Value:
    """`min` or `max`: a reduction of one array, or elementwise on several operands."""
    if len(args) < 2:
        return calls.call(cx, cx.checker.library_def(name), args, named)
    if named:
        raise cx.error(f"`{name}` of several operands is elementwise, and takes no keywords")
    return reduce(lambda a, b: cx.shallow(expressions.operate(cx, name, a, b)), args)


def _widened(cx: Context, literal: Number, kind: Callable[..., Number]) -> Number:
    try:
        return kind(literal)
    except OverflowError:
        raise cx.error("this integer does not fit in f64") from None


def _where(cx: Context, condition: Value, x1: Value, x2: Value, /) -> Value:
    def pick(test: Value, a: Value, b: Value) -> Value:
        passed = promotion.truth(cx, test)
        if isinstance(passed, bool) and is_literal(a) and is_literal(b):
            return _widened(cx, a if passed else b, promotion.widest((a, b)))
        deep = [
            promotion.typed(cx, v) if isinstance(v, Weak) and v.depth > 4 else v for v in (a, b)
        ]
        return scalars.select(cx, promotion.typed(cx, passed), *deep)

    return arrays.elementwise(cx, pick, condition, x1, x2)


def _clip(cx: Context, x: Value, /, min: Value = None, max: Value = None) -> Value:
    if min is None and max is None:
        return manipulation.copy(cx, x)
    x = x if min is None else expressions.operate(cx, "max", x, min)
    return x if max is None else expressions.operate(cx, "min", x, max)


def _complex(cx: Context, real: Value, imag: Value = 0, /) -> Value:
    def make(a: Value, b: Value) -> Value:
        if isinstance(a, int | float) and isinstance(b, int | float):
            return complex(_widened(cx, a, float), _widened(cx, b, float))
        return promotion.complex_number(cx, promotion.common(cx, [a, b, 0j]), a, b)

    return arrays.elementwise(cx, make, real, imag)


def _real_scalar(cx: Context, type: Value, name: str) -> Scalar:
    if not isinstance(type, Scalar) or type.kind in ("bool", "complex"):
        raise cx.error(f"`{name}` works on integer and float types, not on {type}")
    return type


def _bitcast(cx: Context, x: Value, dtype: Value, /) -> Value:
    to = _real_scalar(cx, with_width(computed(promotion.as_type(cx, dtype))), "bitcast")

    def run(value: Value) -> Value:
        if is_literal(value) and not isinstance(value, bool | complex):
            kind = "f" if isinstance(value, float) else "i" if value < 0 else "u"
            type = SCALARS.get(f"{kind}{to.bits}", promotion.real(cx))
            value = promotion.convert(cx, value, type)
        value = promotion.convert(cx, value, with_width(promotion.typed(cx, value).type))
        if _real_scalar(cx, value.type, "bitcast").bits != to.bits:
            raise cx.error(f"`bitcast` needs types of one width, not {value.type} and {to}")
        return build.bitcast(value, to)

    return arrays.elementwise(cx, run, x)


def _typeof(cx: Context, x: Value, /) -> DType:
    return x if isinstance(x, TYPES) else arrays.as_array(cx, x).dtype


def _result_type(cx: Context, first: Value, /, *others: Value) -> Value:
    given = first, *others
    values = [ir.Var(computed(v), "sample") if isinstance(v, TYPES) else v for v in given]
    return promotion.common(cx, values)


def _isdtype(cx: Context, dtype: Value, kind: Value) -> bool:
    type = computed(promotion.as_type(cx, dtype))
    if isinstance(kind, tuple):
        return any(_isdtype(cx, dtype, item) for item in kind)
    if isinstance(kind, TYPES):
        return with_width(type) == with_width(computed(kind))
    if not isinstance(kind, str) or kind not in _KINDS:
        raise cx.error("this is no kind of type", f"the kinds are {', '.join(map(repr, _KINDS))}")
    return isinstance(type, Scalar) and type.kind in _KINDS[kind]


def _iinfo(cx: Context, x: Value, /) -> Record:
    type = computed(_typeof(cx, x))
    if not isinstance(type, Scalar) or not type.is_integer:
        raise cx.error(f"`iinfo` needs an integer type, but this is {type}")
    low, high = type.limits
    return Record("iinfo", {"bits": type.bits, "min": low, "max": high, "dtype": type})


def _finfo(cx: Context, x: Value, /) -> Record:
    type = computed(_typeof(cx, x))
    if not isinstance(type, Scalar) or promotion.level(type) < 2:
        raise cx.error(f"`finfo` needs a float or complex type, but this is {type}")
    part = member_type(type, "real") if members(type) else type
    info = np.finfo(with_width(part).dtype)
    limits = {name: float(getattr(info, name)) for name in ("eps", "min", "max", "smallest_normal")}
    return Record("finfo", {"bits": info.bits, "dtype": part, **limits})


def _pieces(cx: Context, value: Value) -> list[str | ir.Expr]:
    def listed(start: str, parts: list[list[str | ir.Expr]], end: str) -> list[str | ir.Expr]:
        return [start, *[piece for part in parts for piece in (", ", *part)][1:], end]

    if isinstance(value, tuple):
        return listed("(", [_pieces(cx, item) for item in value], ",)" if len(value) == 1 else ")")
    if isinstance(value, Array):
        sizes = arrays.constant_shape(value.shape)
        if sizes is None or not 0 < math.prod(sizes) <= _MOST_PRINTED:
            raise cx.error(
                "only a small array of constant shape can be printed", "print its elements"
            )
        value = arrays.pack(cx, value)
    if not isinstance(value, ir.Expr | Weak):
        return [str(value)]
    value = cx.let(promotion.typed(cx, value))
    parts = {key: _pieces(cx, build.member(value, key)) for key, _ in members(value.type)}
    if not parts:
        return [value]
    if isinstance(value.type, Scalar):
        return listed("complex(", list(parts.values()), ")")
    if 0 in parts:
        return listed("[", list(parts.values()), "]")
    return listed(f"{value.type}(", [[f"{key}=", *part] for key, part in parts.items()], ")")


def _print(cx: Context, *values: Value, sep: Value = " ") -> None:
    if not isinstance(sep, str):
        raise cx.error(f"`sep` must be a string, but this is {describe(sep)}")
    cx.emit(ir.Print(tuple(p for value in values for p in (sep, *_pieces(cx, value)))[1:]))


def _atomic(
    name: str, cx: Context, target: Value, value: Value, /, expected: Value = None
) -> Value:
    if isinstance(target, Array) and target.rank == 0:
        target = target.item(())
    if isinstance(target, Place) and isinstance(target.root, Local) and target.path:
        target.root.hint.mark("in_memory", "stored")
    if not (isinstance(target, Place) and isinstance(target.root, ir.Buffer)):
        raise cx.error(f"`atomic_{name}` needs an element of an array, as in `a[k]`")
    places.require_writable(cx, target)
    type = _real_scalar(cx, stored(target.dtype), f"atomic_{name}")
    expected = None if expected is None else promotion.convert(cx, expected, type)
    operand, old = promotion.convert(cx, value, type), cx.variable(type, "old")
    element = target.root, target.index
    cx.emit(ir.Atomic(old, *element, operand, name, expected, target.path, target.guard))
    return promotion.convert(cx, old, computed(target.dtype))


def _grad(cx: Context, function: Value, /) -> Value:
    if not isinstance(function, Def) or function.node.kernel:
        help = "from Python, `gk.grad` takes a kernel"
        raise cx.error(f"`grad` takes a def, but this is {describe(function)}", help)
    return function.gradient


def _functions() -> dict[str, Callable[..., Value]]:
    m = manipulation
    hidden = {*scalars.SYMBOLS, "min", "max", "spread", "unravel", "add_binned"} - {"pow"}
    rows = {name: name for name in ops.OPERATIONS if name not in hidden} | _RENAMED
    same_name: list[Callable[..., Value]] = [m.empty, m.full, m.copy, m.arange, m.size, m.take]
    same_name += [m.permute_dims, m.moveaxis, m.flip, m.reshape, m.roll]
    same_name += [m.expand_dims, m.squeeze, m.broadcast_to]
    same_name += [reductions.reduce, reductions.scan, reductions.identity]
    same_name += [_where, _clip, _complex, _bitcast, _print, _grad]
    same_name += [_typeof, _result_type, _isdtype, _iinfo, _finfo]
    return {
        **{title: _operation(title, name) for title, name in rows.items()},
        **{
            f"logical_{n}": _operation(f"logical_{n}", n, True) for n in ("and", "or", "xor", "not")
        },
        **{name: partial(_extreme, name) for name in ("min", "max")},
        **{function.__name__.lstrip("_"): function for function in same_name},
        "imag": lambda cx, x, /: expressions.attribute(cx, x, "imag"),
        "astype": lambda cx, x, dtype, /: m.copy(
            cx, calls.call(cx, promotion.as_type(cx, dtype), [x])
        ),
        "matrix_transpose": lambda cx, x, /: m.moveaxis(cx, x, -1, -2),
        "zeros": partial(m.filled, 0),
        "ones": partial(m.filled, 1),
        "zeros_like": lambda cx, x, /, dtype=None: m.filled(0, cx, **m.like(cx, x, dtype)),
        "ones_like": lambda cx, x, /, dtype=None: m.filled(1, cx, **m.like(cx, x, dtype)),
        "empty_like": lambda cx, x, /, dtype=None: m.empty(cx, **m.like(cx, x, dtype)),
        "full_like": lambda cx, x, /, fill_value, dtype=None: m.full(
            cx, fill_value=fill_value, **m.like(cx, x, dtype)
        ),
        "len": m.length,
        "range": loops.make_range,
        "parallel": loops.make_parallel,
    }


@cache
def names() -> dict[str, Value]:
    """Every built-in name but `real`, whose meaning depends on the precision."""

    def atomic(name: str) -> Callable[..., Value]:
        if name == "cas":
            return lambda cx, target, expected, value, /: _atomic(name, cx, target, value, expected)
        return lambda cx, target, value, /: _atomic(name, cx, target, value)

    atomics = {f"atomic_{name}": atomic(name) for name in ("add", "min", "max", "exchange", "cas")}
    return {
        **SCALARS,
        **{"int": I64, "inf": math.inf, "nan": math.nan, "pi": math.pi},
        **{name: Builtin(name, run) for name, run in _functions().items()},
        **{name: Builtin(name, run, writes=True) for name, run in atomics.items()},
    }
