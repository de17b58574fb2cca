"""Struct types, generic or not, and their constructors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from .. import ir, syntax
from ..ir import build
from ..types import Fixed, Struct, Type, UntypedStruct, is_untyped, member_type
from . import arrays, constants, parameters, promotion
from .context import Context
from .frame import Frame
from .precision import TYPES, DType, Soft, at_width, fixed_shape, stored
from .records import Declared
from .refusals import Refusal
from .values import Array, Generic, Index, Module, Value, describe

_MOST_BYTES = 1 << 30
_MOST_FIELDS = 10_000


def _count_fields(types: Iterable[Type]) -> int:
    inner = [ir.element_of(type) for type in types]
    structs = (type for type in inner if isinstance(type, Struct))
    return len(inner) + sum(_count_fields(type for _, type in s.fields) for s in structs)


def define(
    cx: Context, node: syntax.Struct, module: Module, args: tuple[DType, ...] = ()
) -> Struct:
    frame = Frame(module, dict(zip(node.type_params, args, strict=True)))
    fields: dict[str, DType] = {}
    defaults, errors = {}, []
    for field in node.fields:
        try:
            if field.name in fields:
                raise cx.error(f"duplicate field `{field.name}`", span=field.span)
            fields[field.name] = parameters.type_of(cx, frame, field.annotation)
            if field.default is not None:
                type = stored(fields[field.name])
                defaults[field.name] = constants.typed(cx, frame, field.default, type)
        except Refusal as refusal:
            errors.append(refusal)
    if errors:
        raise Refusal(*(diagnostic for error in errors for diagnostic in error.diagnostics))
    if sum(stored(dtype).dtype.itemsize for dtype in fields.values()) > _MOST_BYTES:
        raise cx.error("this is past the limit of 1 GB for a struct", span=node.span)
    if _count_fields(map(stored, fields.values())) > _MOST_FIELDS:
        message = f"this is past the limit of {_MOST_FIELDS:,} fields, with those of inner structs"
        raise cx.error(message, span=node.span)
    name = f"{node.name}[{', '.join(map(str, args))}]" if args else node.name
    struct = Struct(name, tuple((field, stored(dtype)) for field, dtype in fields.items()))
    soft = {field for field, dtype in fields.items() if isinstance(dtype, Soft)}
    declared = Declared(node, defaults, soft)
    # Another file may declare an equal struct with other defaults. Those must be different types.
    while cx.world.structs.get(struct, declared) != declared:
        struct = replace(struct, variant=struct.variant + 1)
    cx.world.structs[struct] = declared
    return struct


def instance(cx: Context, generic: Generic, args: Sequence[Value]) -> Struct:
    node, key = generic.node, tuple(arg for arg in args if isinstance(arg, TYPES))
    if not len(key) == len(args) == len(node.type_params):
        wanted, given = ", ".join(node.type_params), ", ".join(map(describe, args))
        raise cx.error(f"`{node.name}[{wanted}]` takes a type for each parameter, but got {given}")
    if key not in generic.instances:
        with generic.module.defining(node):
            struct = define(cx, node, generic.module, key)
        if any(is_untyped(type) for _, type in struct.fields):
            narrow, wide = (
                instance(cx, generic, [at_width(a, w) for a in key]) for w in (False, True)
            )
            declared = cx.world.structs.pop(struct)
            struct = UntypedStruct(struct.name, struct.fields, widths=(narrow, wide))
            cx.world.structs[struct] = declared
        generic.instances[key] = struct
    return generic.instances[key]


def _rows(cx: Context, array: Array, type: Fixed) -> Array:
    """Regards an array's last axes as elements of the fixed array `type`."""

    def item(index: Index) -> Value:
        shape = array.shape[len(index) :]
        return promotion.convert(cx, arrays.rearranged(cx, array, shape, index.__add__), type)

    shape = array.shape[: -len(type.shape)]
    return Array(shape, type, item, fixed=array.fixed, spilled=array.spilled)


def construct(
    cx: Context, callee: Struct | Generic, args: Sequence[Value], named: Mapping[str, Value]
) -> Value:
    if isinstance(callee, Struct) and callee not in cx.world.structs:
        raise cx.error(f"`{callee}` is not declared in a gk file, so it has no constructor")
    node = callee.node if isinstance(callee, Generic) else cx.world.structs[callee].node
    given = parameters.by_name(cx, node, args, named)
    if isinstance(callee, Struct):
        return _build(cx, callee, given)
    types = parameters.infer(cx, Frame(callee.module), node, given)
    value = _build(cx, instance(cx, callee, list(types.values())), given)

    def rebuild(wanted: Type) -> ir.Expr | None:
        if isinstance(wanted, Struct) and wanted in callee.instances.values():
            return promotion.typed(cx, _build(cx, wanted, given))
        return None

    # Like its literals, `Span(inf, -inf)` adapts: it becomes a `Span[f64]` if stored in one.
    if isinstance(value, ir.Const | ir.Make):
        cx.revisions.inferred[id(value)] = value, rebuild
    return value


def _build(cx: Context, struct: Struct, given: Mapping[str, Value]) -> Value:
    node = cx.world.structs[struct].node
    values = {**cx.world.structs[struct].defaults, **given}
    single: dict[str, ir.Expr] = {}
    spread: dict[str, Value] = {}

    def convert(name: str, value: Value) -> ir.Expr:
        with parameters.blame(cx, f"the field `{name}` of `{node.name}`", cx.span):
            return promotion.convert(cx, value, member_type(struct, name))

    for name, type in struct.fields:
        value = values[name]
        array = arrays.as_array(cx, value) if arrays.is_array(value) else None
        if array and array.rank > len(fixed_shape(type)):
            spread[name] = _rows(cx, array, type) if isinstance(type, Fixed) else array
        else:
            single[name] = convert(name, value)
    if spread:
        single = {name: cx.let(value, name) for name, value in single.items()}

    def make(*items: Value) -> Value:
        parts = single | dict(zip(spread, map(convert, spread, items), strict=True))
        return cx.shallow(build.make(struct, (parts[name] for name, _ in struct.fields)))

    return arrays.elementwise(cx, make, *spread.values())
