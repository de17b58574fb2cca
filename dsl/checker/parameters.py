"""Matching arguments, results and annotated locals against their annotations.

Take `def f[T](x: T[n + 1], y: T[n])`, called with two f32 arrays. `match` first infers `T = f32`
from the elements. It then solves for `n`: a size that is a bare name goes first, so `n` is the
length of `y`. Every other size becomes a check, here that `x` has `n + 1` elements. A check that
cannot be decided now is emitted, and runs with the kernel.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from .. import ir, syntax
from ..ir import build, walk
from ..ir.poly import Poly
from ..span import Span
from ..types import I64, Struct, is_untyped, may_match
from . import arrays, constants, extents, places, promotion, variables
from .context import Context
from .frame import Frame
from .loose import is_loose
from .precision import DType, computed, element_dtype, fixed_shape, stored
from .refusals import Refusal, suggestion
from .values import Array, Def, Generic, Index, Local, Place, Value, describe, is_constant

Dims = tuple[syntax.Expr, ...]


@dataclass
class Signature:
    """A call's matched arguments, types and sizes. Annotations are evaluated in `frame`."""

    frame: Frame
    types: dict[str, DType] = field(default_factory=dict)
    sizes: dict[str, ir.Expr] = field(default_factory=dict)
    args: dict[str, Value] = field(default_factory=dict)


@dataclass(frozen=True)
class Shaped:
    """An array's shape, and the annotation that it has to fit."""

    title: str
    shape: Index
    dims: Dims
    annotation: syntax.Expr
    span: Span


@dataclass(frozen=True)
class ReductionMark:
    identity: syntax.Expr
    commutative: bool
    exact: bool


def is_dots(node: syntax.Node) -> bool:
    return isinstance(node, syntax.Literal) and node.value is ...


def split(frame: Frame, node: syntax.Expr) -> tuple[syntax.Expr, Dims]:
    """Splits `f32[n, 3]` into the nodes `f32` and `(n, 3)`. A single value has no sizes."""
    if not isinstance(node, syntax.Subscript) or frame.module.is_generic_struct(node.value):
        return node, ()
    element, inner = split(frame, node.value)
    return element, node.items + inner


def type_of(cx: Context, frame: Frame, node: syntax.Expr) -> DType:
    with cx.inside(frame), cx.at(node.span):
        return promotion.as_type(cx, cx.checker.evaluate(cx, node))


def resolve(cx: Context, frame: Frame, node: syntax.Expr) -> tuple[DType, Dims]:
    """An annotation's element type, and its sizes with those of a fixed element type appended."""
    head, dims = split(frame, node)
    type = type_of(cx, frame, head)
    dims += tuple(syntax.Literal(head.span, size) for size in fixed_shape(type))
    if sum(map(is_dots, dims)) > 1:
        raise cx.error("an annotation can hold only one `...`", span=node.span)
    with cx.at(node.span):
        extents.check_rank(cx, len(dims))
    return element_dtype(type), dims


def _element_rank(frame: Frame, node: syntax.Expr, dims: Dims) -> int:
    """How many of an annotation's `dims` belong to its element type, as one does in `vec3[n]`."""
    return len(dims) - len(node.items) if split(frame, node)[1] and hasattr(node, "items") else 0


def _is_fixed(frame: Frame, dims: Dims) -> bool:
    """Whether these sizes are made of literals and the module's constants alone."""
    nodes = list(syntax.walk(dims))
    names = [node.id for node in nodes if isinstance(node, syntax.Name)]
    constant = all(name not in frame.statics and frame.module.is_value(name) for name in names)
    return constant and not any(map(is_dots, nodes))


def mentions(tree: object, *names: str) -> bool:
    return any(isinstance(n, syntax.Name) and n.id in names for n in syntax.walk(tree))


def depends_on_call(callee: Def, node: syntax.Expr) -> bool:
    consts = [param.name for param in callee.node.params if param.const]
    return mentions(node, *callee.node.type_params, *consts)


def dims_of(cx: Context, callee: Def, param: syntax.Param) -> Dims:
    """A parameter's sizes, as far as they are known before a call."""
    frame = Frame(callee.module)
    head, dims = split(frame, param.annotation)
    if param.const or depends_on_call(callee, head):
        return dims
    return resolve(cx, frame, param.annotation)[1]


@contextmanager
def blame(cx: Context, what: str, span: Span, from_python: bool = False) -> Iterator[None]:
    """Puts `what` in front of an error's message, to say which argument it is about."""
    try:
        with cx.at(span):
            yield
    except Refusal as refusal:
        first = refusal.diagnostics[0]
        message = f"{what}: {first.message}"
        python = TypeError(message) if from_python else None
        raise Refusal(replace(first, message=message), python=python) from None


def _params(owner: syntax.Definition | syntax.Struct) -> tuple[syntax.Param, ...]:
    return owner.fields if isinstance(owner, syntax.Struct) else owner.params


def by_name[T](
    cx: Context, owner: syntax.Definition | syntax.Struct, args: Sequence[T], named: Mapping[str, T]
) -> dict[str, T]:
    """Python's rules for positional and keyword arguments. Defaults are left out."""
    params = _params(owner)
    names = [param.name for param in params]
    if len(args) > len(names):
        wanted = f"{len(names)} argument{'s' * (len(names) != 1)}"
        raise cx.error(f"`{owner.name}` takes {wanted}, but this gives {len(args)}")
    given = dict(zip(names, args, strict=False))
    for name, value in named.items():
        if name not in names:
            raise cx.error(f"`{owner.name}` has no argument `{name}`", suggestion(name, names))
        if name in given:
            raise cx.error(f"`{name}` of `{owner.name}` is given twice")
        given[name] = value
    missing = [f"`{p.name}`" for p in params if p.name not in given and p.default is None]
    if missing:
        raise cx.error(f"`{owner.name}` needs a value for {', '.join(missing)}")
    return given


# Type parameters


def _evidence(
    cx: Context, frame: Frame, node: syntax.Expr, sort: DType | type
) -> Iterator[tuple[str, DType | type]]:
    """Yields each name in an annotation, with the type that an argument of this `sort` gives it."""
    head, _ = split(frame, node)
    if isinstance(head, syntax.Name):
        yield head.id, sort
    elif isinstance(head, syntax.Subscript) and isinstance(sort, Struct):
        with cx.inside(frame):
            generic = cx.checker.evaluate(cx, head.value)
        assert isinstance(generic, Generic)
        for item, arg in zip(head.items, _type_arguments(cx, generic, sort), strict=False):
            yield from _evidence(cx, frame, item, arg)


def _type_arguments(cx: Context, generic: Generic, struct: Struct) -> tuple[DType, ...]:
    """The type arguments for which `generic` is `struct`, which may come from a NumPy dtype."""
    for key, made in generic.instances.items():
        if made == struct:
            return key
    node = generic.node
    if [field.name for field in node.fields] != [name for name, _ in struct.fields]:
        return ()
    values = {name: ir.Var(type, name) for name, type in struct.fields}
    return tuple(infer(cx, Frame(generic.module), node, values).values())


def infer(
    cx: Context,
    frame: Frame,
    owner: syntax.Definition | syntax.Struct,
    values: Mapping[str, Value],
    from_python: bool = False,
) -> dict[str, DType]:
    """Infers the type parameters.

    An array, a struct or a `mut` argument fixes a parameter's type, and all of those must agree. If
    there is none, the parameter is the common type of the scalars.
    """
    firm: dict[str, tuple[DType, str]] = {}
    loose: dict[str, list[Value]] = {}
    for param in _params(owner) if owner.type_params else ():
        value = values.get(param.name)
        if isinstance(value, tuple) and not param.const:
            value = arrays.from_items(cx, value)
        if param.const or not (isinstance(value, ir.Expr | Array | Place) or is_loose(value)):
            continue
        if isinstance(value, Place) or (isinstance(value, Array) and not value.loose):
            sort: DType | type = element_dtype(value.dtype)
            is_firm = param.mutable or not (isinstance(value, Array) and value.fixed)
        else:
            sort, is_firm = promotion.sort_of(cx, value), False
        for name, found in _evidence(cx, frame, param.annotation, sort):
            if name not in owner.type_params:
                continue
            if isinstance(found, type):
                loose.setdefault(name, []).append(found())
            elif not (is_firm or isinstance(sort, Struct)):
                loose.setdefault(name, []).append(ir.Var(computed(found), name))
            else:
                first, other = firm.setdefault(name, (found, param.name))
                if not may_match(computed(first), computed(found)):
                    message = f"`{name}` is {first} for `{other}`, but {found} for `{param.name}`"
                    with blame(cx, f"`{owner.name}`", cx.span, from_python):
                        raise cx.error(message)
                if is_untyped(first):
                    firm[name] = found, param.name
    types = {}
    for name in owner.type_params:
        with blame(cx, f"`{name}` of `{owner.name}`", cx.span, from_python):
            if name not in firm and name not in loose:
                raise cx.error("no argument is a number, a struct or an array that gives this type")
            types[name] = firm[name][0] if name in firm else promotion.common(cx, loose[name])
    return types


# Sizes


def size_names(frame: Frame, node: syntax.Expr) -> list[str]:
    """The names in a size that are not bound yet, which an argument's shape has to give."""
    nodes = list(syntax.walk(node))
    skipped = {id(n.function) for n in nodes if isinstance(n, syntax.Call)}
    skipped |= {id(n.name) for n in nodes if isinstance(n, syntax.Attribute)}
    names = {n.id: None for n in nodes if isinstance(n, syntax.Name) and id(n) not in skipped}
    return [
        n for n in names if not (n in frame.statics or frame.lookup(n) or frame.module.is_value(n))
    ]


def size_of(cx: Context, frame: Frame, node: syntax.Expr) -> ir.Expr:
    with cx.inside(frame), cx.at(node.span):
        if isinstance(node, syntax.Slice):
            raise cx.error("each axis needs a size", "name it, as in `f32[n]` or `f32[n, m]`")
        size = promotion.integer(cx, cx.checker.evaluate(cx, node), "a size")
        if isinstance(size, ir.Const) and size.value < 0:
            raise cx.error(f"a size cannot be negative, but this is {size.value}")
    return size


def _solve(
    cx: Context, frame: Frame, name: str, node: syntax.Expr, extent: ir.Expr
) -> ir.Expr | None:
    """Solves `a * name + b == extent` for `name`, rounding down. Other forms give None."""
    if isinstance(node, syntax.Name):
        size = cx.let(extent, name)
    else:
        unknown = ir.Var(I64, name)
        with cx.gather() as block:
            form = size_of(cx, replace(frame, statics={**frame.statics, name: unknown}), node)
        slope, rest = Poly.of(form).split(unknown) or (Poly.number(0), Poly.number(0))
        if block.stmts or not slope.constant or unknown in walk.names(tuple(rest.atoms)):
            return None
        quotient = build.op("floordiv", build.op("sub", extent, rest.expr()), slope.constant)
        size = cx.let(build.op("max", quotient, 0), name)
    if isinstance(extent, ir.Dim) or not isinstance(node, syntax.Name):
        cx.known.sizes.add(size)
        if isinstance(size, ir.Var):
            cx.known.polys[size] = Poly.atom(size)
    return size


def bind_sizes(cx: Context, frame: Frame, shaped: Sequence[Shaped]) -> list[Index]:
    """Binds the new sizes in `frame`, checks every other use, and gives the shapes as declared."""
    shapes = [list(item.shape) for item in shaped]
    uses = []
    for k, item in enumerate(shaped):
        dots = next((axis for axis, node in enumerate(item.dims) if is_dots(node)), len(item.dims))
        for axis, node in enumerate(item.dims):
            if axis != dots:
                uses.append((k, axis if axis < dots else axis - len(item.dims), node))

    origins: dict[str, Shaped] = {}
    waiting = sorted(uses, key=lambda use: not isinstance(use[2], syntax.Name))
    while waiting:
        for k, axis, node in waiting:
            names = size_names(frame, node)
            if len(names) == 1 and (size := _solve(cx, frame, names[0], node, shapes[k][axis])):
                frame.statics[names[0]], origins[names[0]] = size, shaped[k]
                shapes[k][axis] = size if isinstance(node, syntax.Name) else shapes[k][axis]
        before, waiting = waiting, [use for use in waiting if size_names(frame, use[2])]
        if len(waiting) == len(before):
            name = size_names(frame, waiting[0][2])[0]
            help = f"it must appear somewhere as `a * {name} + b`, with constant `a` and `b`"
            raise cx.error(f"no array gives the size `{name}`", help, waiting[0][2].span)

    for k, axis, node in uses:
        item, actual = shaped[k], shapes[k][axis]
        declared = extents.bind(cx, extents.poly(cx, size_of(cx, frame, node)))
        others = {o.title: o for n, o in origins.items() if o is not item and mentions(node, n)}
        text = f"{item.title} has shape {{}}, which does not fit {item.annotation.text}"
        text += "".join(f", since {title} has shape {{}}" for title in others)
        with cx.at(item.span):
            fits = [extents.same(cx, actual, declared)]
            extents.require(cx, fits, text, item.shape, *(other.shape for other in others.values()))
        shapes[k][axis] = actual if isinstance(actual, ir.Const) else declared
    for shape in shapes:
        for axis, extent in enumerate(shape):
            if isinstance(extent, ir.Dim):
                shape[axis] = extents.bind(cx, Poly.atom(extent), f"{extent.buffer.name}_size")
                cx.known.sizes.add(shape[axis])
    return [tuple(shape) for shape in shapes]


def _check_rank(cx: Context, array: Array, dims: Dims) -> None:
    least = sum(not is_dots(node) for node in dims)
    if array.rank < least or (array.rank > least and least == len(dims)):
        wanted = f"{'at least ' * (least < len(dims))}{least} {'axis' if least == 1 else 'axes'}"
        raise cx.error(f"expected an array with {wanted}, but this has {array.rank}")


def _stores_alike(value: Array | Place, dtype: DType) -> bool:
    return stored(value.dtype) == stored(dtype)


def _retyped(array: Array, dtype: DType) -> Array:
    """The same storage under another name for its type.

    That is f32 as mixed precision's `real` or the reverse, or an untyped float at a known width.
    """
    if array.dtype == dtype:
        return array
    return replace(array, dtype=dtype, item=lambda index: replace(array.place(index), dtype=dtype))


# Arguments


def _array_argument(
    cx: Context, param: syntax.Param, value: Value, dtype: DType, dims: Dims
) -> Array:
    if not (isinstance(value, Array | Place | tuple | ir.Expr) or is_loose(value)):
        raise cx.error(f"expected {param.annotation.text}, but this is {describe(value)}")
    array = arrays.as_array(cx, value)
    _check_rank(cx, array, dims)
    open = is_untyped(array.dtype) and may_match(array.type, stored(dtype))
    in_place = open and isinstance(array.root, ir.Buffer)
    if array.root is not None and not array.loose and (in_place or _stores_alike(array, dtype)):
        array = _retyped(array, dtype)
    elif array.loose or (array.fixed and not param.mutable) or (open and array.root is None):
        return array if array.loose and array.root else arrays.converted(cx, array, computed(dtype))
    elif not may_match(array.type, computed(dtype)):
        raise cx.error(f"expected an array of {dtype}, but this is an array of {array.dtype}")
    if param.mutable and array.root is not None:
        places.require_writable(cx, array)
    return array


def _value_argument(cx: Context, param: syntax.Param, value: Value, dtype: DType) -> Value:
    if not param.mutable:
        return cx.shallow(promotion.convert(cx, value, computed(dtype)))
    if isinstance(value, Array) and value.rank == 0 and value.root is not None:
        value = value.item(())
    if not isinstance(value, Place):
        raise cx.error("it is marked `mut`, so it needs a variable, an element or a field")
    places.require_writable(cx, value)
    if isinstance(value.root, Local) and not value.path:
        variables.note_type(cx, value.root, ir.Var(computed(dtype), "sample"))
    if not (may_match(computed(value.dtype), computed(dtype)) or _stores_alike(value, dtype)):
        message = f"it is marked `mut`, so it needs exactly {dtype}, but this is {value.dtype}"
        raise cx.error(message)
    return value


def match(
    cx: Context,
    callee: Def,
    values: Mapping[str, Value],
    spans: Mapping[str, Span],
    from_python: bool = False,
) -> Signature:
    """Fits arguments to a definition's parameters, and emits the checks on their sizes."""
    node, frame = callee.node, Frame(callee.module, site=cx.site if callee.module.prelude else None)
    signature = Signature(frame)
    for param in node.params:
        value = values[param.name]
        if isinstance(value, Place | Array) and isinstance(value.root, Local) and param.mutable:
            variables.make_mutable(value.root)
        if param.const:
            if not is_constant(value):
                what = f"`{param.name}` of `{node.name}`"
                message = f"{what} is `const`, but this is known only at run time"
                raise cx.error(message, span=spans.get(param.name))
            frame.statics[param.name] = signature.args[param.name] = value
    signature.types = infer(cx, frame, node, values, from_python)
    frame.statics |= signature.types

    shaped, given, annotations = [], {}, tuple(param.annotation for param in node.params)
    for param in node.params:
        if param.const:
            continue
        dtype, dims = resolve(cx, frame, param.annotation)
        value, span = values[param.name], spans.get(param.name, cx.span)
        with blame(cx, f"the argument `{param.name}` of `{node.name}`", span, from_python):
            if from_python and isinstance(value, Array) != bool(dims):
                raise cx.error(f"expected {param.annotation.text}, but this is {describe(value)}")
            if dims:
                value = _array_argument(cx, param, value, dtype, dims)
                value = replace(value, element_rank=_element_rank(frame, param.annotation, dims))
                if not (node.kernel or param.mutable or value.fixed) and _is_fixed(frame, dims):
                    value = replace(value, spilled=True)  # a value, whatever the caller passed
                title = f"`{value.name if callee.module.prelude and value.name else param.name}`"
                shaped.append(Shaped(title, value.shape, dims, param.annotation, span))
                given[param.name] = value
            else:
                value = _value_argument(cx, param, value, dtype)
        if isinstance(value, ir.Expr) and mentions(annotations, param.name):
            frame.statics[param.name] = value = cx.let(value, param.name)
        signature.args[param.name] = value

    before = set(frame.statics)
    for (name, array), shape in zip(given.items(), bind_sizes(cx, frame, shaped), strict=True):
        if name in frame.statics:
            raise cx.error(f"`{name}` is both an array and a size", span=node.span)
        spilled = array.spilled and arrays.constant_shape(shape) is not None
        signature.args[name] = replace(array, shape=shape, spilled=spilled)
    signature.sizes = {
        n: promotion.typed(cx, v) for n, v in frame.statics.items() if n not in before
    }
    return signature


# Results and locals


def conform(
    cx: Context, frame: Frame, node: syntax.Expr, value: Value, title: str, kernel: bool
) -> Value:
    """Converts a result or an initial value to its annotation. New sizes are bound in `frame`."""
    if isinstance(node, syntax.Tuple):
        if not isinstance(value, tuple) or len(value) != len(node.items):
            raise cx.error(f"expected a tuple of {len(node.items)}, but this is {describe(value)}")
        pairs = zip(node.items, value, strict=True)
        return tuple(conform(cx, frame, item, part, title, kernel) for item, part in pairs)
    dtype, dims = resolve(cx, frame, node)
    if not dims:
        return promotion.convert(cx, value, computed(dtype))
    array = arrays.as_array(cx, value)
    _check_rank(cx, array, dims)
    (shape,) = bind_sizes(cx, frame, [Shaped(title, array.shape, dims, node, cx.span)])
    array = replace(array, shape=shape, spilled=array.spilled and not kernel)
    array = replace(array, element_rank=_element_rank(frame, node, dims))
    is_small = all(isinstance(n, syntax.Literal) and not is_dots(n) for n in dims) and (
        build.value_of(extents.product(cx, shape)) in range(1, arrays.UNROLLED + 1)
    )
    if not kernel and (array.fixed or is_small):
        return arrays.pack(cx, array, computed(dtype))
    if array.is_view and _stores_alike(array, dtype):
        return _retyped(array, dtype)
    if array.is_view and is_untyped(array.dtype) and may_match(array.type, stored(dtype)):
        assert isinstance(array.root, ir.Buffer)
        if array.root.type == array.type:  # and not one part of a complex number
            if cx.revisions.widths.setdefault(array.root, stored(dtype)) == stored(dtype):
                return _retyped(array, dtype)
    return arrays.materialise(cx, arrays.converted(cx, array, dtype), "result")


def reduction_of(cx: Context, callee: Def) -> ReductionMark:
    """Checks a def's `@reduction` decorator, and gives its arguments."""
    node = callee.node
    match node.decorators:
        case [
            syntax.Call(function=syntax.Name(id="reduction"), args=args, keywords=keywords) as call
        ]:
            given = dict(zip(("identity", "commutative"), args, strict=False))
            given |= {keyword.name: keyword.value for keyword in keywords}
        case []:
            help = "mark it with `@reduction(identity=...)` if it is associative"
            raise cx.error(f"`{node.name}` is not a reduction", help)
        case _:
            message = "the only decorator is one `@reduction(identity=...)` or `@derivative(f)`"
            raise cx.error(message, span=node.decorators[-1].span)
    extra = given.keys() - {"identity", "commutative", "exact"}
    if extra or "identity" not in given or len(given) != len(args) + len(keywords):
        raise cx.error(
            "`@reduction` takes `identity` and, if it is so, `commutative` or `exact`",
            span=call.span,
        )
    annotations = [param.annotation for param in node.params if not (param.mutable or param.const)]
    binary = len(node.params) == len(annotations) == 2
    if node.kernel or not binary or annotations != [node.result or annotations[0]] * 2:
        message = "a reduction must be a `def` of the form `(a: T, b: T) -> T`"
        raise cx.error(message, span=node.span)

    def flag(name: str, default: bool) -> bool:
        if name not in given:
            return default
        value = constants.evaluate(cx, Frame(callee.module), given[name])
        if not isinstance(value, bool):
            raise cx.error(f"`{name}` must be True or False", span=given[name].span)
        return value

    exact = flag("exact", False)
    commutative = flag("commutative", exact)
    if exact and not commutative:
        message = "an `exact` reduction takes its operands in any order, so it is commutative"
        raise cx.error(message, span=given["commutative"].span)
    return ReductionMark(given["identity"], commutative, exact)
