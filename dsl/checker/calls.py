"""Calling defs, built-in functions and types.

A def that takes and returns single values, such as `def sq(v: f32): return v * v`, is checked once
for each set of argument types, and becomes an `ir.Function` that its calls share. Any other def is
inlined: its body is checked again at each call, with its parameters bound to the arguments. That
covers a def that takes an array or a `mut` argument, returns a tuple, allocates, or has a parallel
loop or a run-time check other than `assert`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

from .. import ir, syntax
from ..errors import Diagnostic
from ..ir import build, scoping, walk
from ..passes import flexible, widths
from ..span import Span
from ..types import BOOL, Fixed, Scalar, Struct, is_integer, is_untyped, untyped, with_width
from . import (
    arrays,
    constants,
    handles,
    ordering,
    parameters,
    places,
    promotion,
    rules,
    structs,
    variables,
)
from .context import Context
from .frame import Frame
from .hints import Hints
from .loose import is_literal, is_loose
from .precision import TYPES, at_width, computed
from .records import Compiled
from .refusals import Refusal, TooBig
from .values import POISON, Array, Builtin, Def, Generic, Place, Value, describe, is_constant

MOST_INLINED = 2000
_SMALL_FUNCTION = 24  # the most IR nodes in a function that `_expands`
_LARGEST_BY_VALUE = 1024  # bytes; a def with a larger argument is inlined


class _NotPlain(Exception):
    """The def turned out not to fit in an `ir.Function`, so it has to be inlined."""


_signature = cache(inspect.signature)


def call(
    cx: Context,
    callee: Value,
    args: Sequence[Value],
    named: Mapping[str, Value] | None = None,
    spans: Mapping[str, Span] | None = None,
) -> Value:
    named = named or {}
    if isinstance(callee, Def):
        values = parameters.by_name(cx, callee.node, args, named)
        return _call_def(cx, callee, values, spans or {})
    if isinstance(callee, Builtin):
        try:
            _signature(callee.run).bind(cx, *args, **named)
        except TypeError as error:
            raise cx.error(f"wrong arguments for `{callee.name}`: {error}") from None
        return callee.run(cx, *args, **named)
    if isinstance(callee, Struct | Generic):
        return structs.construct(cx, callee, args, named)
    if not isinstance(callee, TYPES):
        raise cx.error(f"only a function or a type can be called, but this is {describe(callee)}")
    type = computed(callee)
    if isinstance(type, Scalar) and type.kind == "complex" and len(args) == 2 and not named:
        return arrays.elementwise(cx, partial(promotion.complex_number, cx, type), *args)
    if len(args) != 1 or named:
        raise cx.error(f"`{callee}` takes one argument, the value to convert")
    element, value = ir.element_of(type), args[0]
    if isinstance(element, Scalar):
        value = arrays.from_items(cx, value) if isinstance(value, tuple) else value
        value = arrays.elementwise(cx, lambda x: promotion.cast(cx, x, element), value)
    return promotion.convert(cx, value, type) if isinstance(type, Fixed) else value


def _call_def(
    cx: Context, callee: Def, values: dict[str, Value], spans: Mapping[str, Span]
) -> Value:
    """Calls a def. An array that is given for a single value makes the call elementwise."""
    if callee.recursive:
        raise Refusal
    node = callee.node
    for param in node.params:
        if param.name not in values:
            assert param.default is not None
            values[param.name] = constants.evaluate(cx, Frame(callee.module), param.default)
    spread = [
        p.name
        for p in node.params
        if arrays.is_array(values[p.name])
        and not (p.const or p.mutable or node.kernel or parameters.dims_of(cx, callee, p))
    ]
    if not spread:
        return _call_matched(cx, callee, parameters.match(cx, callee, values, spans))
    if any(param.mutable for param in node.params):
        message = f"`{node.name}` has a `mut` parameter, so it cannot broadcast over `{spread[0]}`"
        raise cx.error(message, span=spans.get(spread[0]))
    others = {name: ordering.hold(cx, v) for name, v in values.items() if name not in spread}

    def on_elements(*items: Value) -> Value:
        given = {**others, **dict(zip(spread, items, strict=True))}
        return _call_matched(cx, callee, parameters.match(cx, callee, given, spans))

    return arrays.elementwise(cx, on_elements, *(values[name] for name in spread))


def _plain(callee: Def, signature: parameters.Signature) -> dict[str, ir.Expr]:
    """The run-time arguments that are single values, which a function can take."""
    args = ((p.name, signature.args[p.name]) for p in callee.node.params if not p.const)
    return {name: value for name, value in args if isinstance(value, ir.Expr)}


def _call_matched(cx: Context, callee: Def, signature: parameters.Signature) -> Value:
    _keep_arguments(cx, callee, signature)
    try:
        compiled = compile_function(cx, callee, signature)
        if compiled is None:
            rules.require_none(cx, callee)
            return inline(cx, callee, signature)
    except Refusal as refusal:
        raise Refusal(
            *(_traced(cx, callee, d) for d in refusal.diagnostics), python=refusal.python
        ) from None
    function = compiled.function
    args = list(_plain(callee, signature).values())
    args += map(cx.uniform, compiled.uniforms)
    written = function
    if all(isinstance(arg, ir.Const) for arg in args):
        written = flexible.version(function, wide=True)  # so that the constant keeps every digit
    match written.body:
        case [ir.Return(value=value)] if _expands(value, args):
            pairs = zip(written.params, args, strict=True)
            given = {p: cx.reusable(promotion.convert(cx, arg, p.type)) for p, arg in pairs}
            value = walk.rewrite(
                value, lambda n: given.get(n, n) if isinstance(n, ir.Var) else build.refold(n)
            )
            if written is function:
                return value
            if isinstance(value, ir.Const):
                return flexible.convert(value, function.type)
    return ir.Call(function.type, function, tuple(args))


def _expands(value: ir.Expr, args: list[ir.Expr]) -> bool:
    """Whether to put a function's one expression in place of the call.

    That lets constants fold, and lets bounds proofs see through short integer arithmetic.
    """
    nodes = list(walk.walk(value))
    if len(nodes) > _SMALL_FUNCTION:
        return False
    if isinstance(value, ir.Const) or all(isinstance(arg, ir.Const) for arg in args):
        return not any(isinstance(n, ir.Call | ir.InBounds) for n in nodes)
    return all(
        isinstance(n, ir.Op | ir.Select | ir.Var | ir.Const)
        and (is_integer(n.type) or n.type is BOOL)
        for n in nodes
    )


def _traced(cx: Context, callee: Def, diagnostic: Diagnostic) -> Diagnostic:
    """Moves an error in the library to the user's call. One in a generic def gets a note of it."""
    if callee.module.in_library:
        in_library = diagnostic.span.source == callee.module.source
        return replace(diagnostic, span=cx.span) if in_library else diagnostic
    if not is_generic(callee) or len(diagnostic.notes) >= 4:
        return diagnostic
    return replace(diagnostic, notes=(*diagnostic.notes, f"`{callee.name}` is called at {cx.span}"))


def is_generic(callee: Def) -> bool:
    params = callee.node.params
    dots = any(parameters.is_dots(n) for p in params for n in syntax.walk(p.annotation))
    return bool(callee.node.type_params) or dots or any(param.const for param in params)


def _keep_arguments(cx: Context, callee: Def, signature: parameters.Signature) -> None:
    """Computes lazy array arguments, since the def's statements could change what they read."""
    # The prelude's defs write to nothing that a lazy argument can read, so theirs stay lazy.
    lazily = callee.module.prelude
    mutable = (signature.args[param.name] for param in callee.node.params if param.mutable)
    written = [arg.root for arg in mutable if isinstance(arg, Place | Array)]

    def is_written(array: Array) -> bool:
        return any(handles.may_overlap(cx, array.root, root) for root in written)

    for param in callee.node.params:
        array = signature.args[param.name]
        if param.const or not isinstance(array, Array):
            continue
        if param.mutable and array.root is not None and not array.gather:
            continue
        if array.fixed and not param.mutable:
            array = promotion.typed(cx, array)
        elif (not array.is_view and not (lazily and not param.mutable)) or (
            written and (array.copies or (array.spilled and is_written(array)))
        ):
            array = arrays.materialise(cx, array, param.name)
        signature.args[param.name] = array


def _key(value: Value, exact: bool) -> Hashable:
    """What checking a body can learn from an argument. A constant's value counts if `exact`."""
    if isinstance(value, tuple):
        return tuple(_key(item, exact) for item in value)
    if isinstance(value, Array):
        table = None if value.table is None else repr(value.table.tolist())
        return value.dtype, tuple(map(build.value_of, value.shape)), value.fixed, table
    if isinstance(value, Place):
        return "place", value.dtype
    if isinstance(value, ir.Expr):
        return value if exact and isinstance(value, ir.Const) else ("value", value.type)
    return repr(value) if is_literal(value) or isinstance(value, str) else value


def _instance_key(callee: Def, signature: parameters.Signature, inlined: bool) -> Hashable:
    args = (_key(signature.args[p.name], p.const or inlined) for p in callee.node.params)
    return callee, *signature.types.values(), *args


def _run_body(
    cx: Context,
    callee: Def,
    signature: parameters.Signature,
    hints: Hints,
    on_return: Callable[[Value], None],
) -> None:
    """One pass over a body.

    `on_return` is called for each `return`, with the result converted as its annotation asks.
    """
    node, world = callee.node, cx.world
    if world.depth > syntax.DEEPEST:
        message = f"this call is past the limit of {syntax.DEEPEST} levels of nesting"
        raise TooBig(Diagnostic(cx.site, message, "gk has no recursion"))
    declared = callee.result
    gives: list[bool] = [True] if declared else [False] if node.kernel or node.result else []

    def returned(value: Value) -> None:
        gives.append(value is not None)
        if gives[0] and value is None:
            raise cx.error(f"`{node.name}` has a result, but can end without returning one")
        if not gives[0] and value is not None:
            help = "declare the result, as in `-> real`" if node.kernel else None
            raise cx.error(f"`{node.name}` returns nothing, but this is {describe(value)}", help)
        if declared:
            sizes = replace(signature.frame, statics=dict(signature.frame.statics))
            value = parameters.conform(cx, sizes, declared, value, "the result", node.kernel)
        on_return(value)

    frame = Frame(callee.module, dict(signature.types), hints, signature.frame.site)
    frame.names.base, frame.flow.stretch, frame.flow.on_return = cx.block, cx.stretch, returned
    frame.claims.version = hints.version
    # In a def checked with no caller, a constant shape may be a fixed array, which `=` writes to.
    alone = world.depth == 0 and not node.kernel
    frame.history.writable = frozenset(
        name
        for name, value in signature.args.items()
        if isinstance(value, Array) and any(p.mutable and p.name == name for p in node.params)
        if not (alone and arrays.constant_shape(value.shape))
    )
    world.inlined = world.inlined if world.depth else 0
    world.depth += 1
    try:
        with cx.inside(frame), cx.at(node.span):
            for name, size in signature.sizes.items():
                _bind_parameter(cx, name, size)
            for param in node.params:
                _bind_parameter(
                    cx, param.name, signature.args[param.name], param.mutable, param.const
                )
            cx.checker.run(cx, node.body)
            if frame.flow.live and not cx.errors:
                returned(None)
    except Refusal as refusal:
        cx.errors.append(refusal)
    finally:
        world.depth -= 1


def _bind_parameter(
    cx: Context, name: str, value: Value, mutable: bool = False, const: bool = False
) -> None:
    why = "the parameter is not marked `mut`"
    if isinstance(value, Place) or (isinstance(value, Array) and mutable and not value.is_view):
        cx.frame.names.scopes[-1][name] = value
    elif isinstance(value, Array) and mutable and value.copies:
        # A fixed array in memory, which an assignment fills rather than rebinds.
        cx.frame.names.scopes[-1][name] = replace(value, name=name)
    elif isinstance(value, Array) and not const:
        variables.define_array(cx, name, value if mutable else places.protected(value, why))
    else:
        if isinstance(value, ir.Expr) and not const:
            variables.declare_type(cx, name, value.type)
        variables.define(cx, name, value, const).read_only = why


def compile_function(
    cx: Context, callee: Def, signature: parameters.Signature, any_size: bool = False
) -> Compiled | None:
    """The shared function for these argument types, or None if the def has to be inlined."""
    if callee.of:
        return rules.gradient(cx, callee.of, compile_function(cx, callee.of, signature))
    node, world = callee.node, cx.world
    sizes = [with_width(v.type).dtype.itemsize for v in _plain(callee, signature).values()]
    plain = len(sizes) == sum(not param.const for param in node.params)
    plain = plain and (any_size or all(size <= _LARGEST_BY_VALUE for size in sizes))
    if node.kernel or not plain or not all(map(is_constant, signature.sizes.values())):
        return None
    key = _instance_key(callee, signature, inlined=False)
    if key not in world.functions:
        inlined = world.inlined
        try:
            given = [*signature.types.values(), *signature.args.values()]
            has_untyped = any(_at_width(value, False) is not value for value in given)
            compile = _for_each_width if has_untyped else _function
            own = world.context(callee.module, node)
            world.functions[key] = compile(own, callee, signature)
        except _NotPlain:
            world.functions[key] = None
        except Refusal as refusal:
            world.functions[key] = refusal
        if callee.module.in_library:  # the library's inlined calls do not count against the limit
            world.inlined = inlined
    outcome = world.functions[key]
    if isinstance(outcome, Refusal):
        raise Refusal(*outcome.diagnostics, python=outcome.python)
    return outcome


def _at_width(value: Value, wide: bool) -> Value:
    """Makes an untyped float f32 or f64, in a type or in a stand-in for an argument."""
    if isinstance(value, ir.Expr) and is_untyped(value.type):
        type = with_width(value.type, wide)
        is_const = isinstance(value, ir.Const)
        return flexible.convert(value, type) if is_const else ir.Var(type, "given")
    return at_width(value, wide) if isinstance(value, TYPES) else value


def _for_each_width(cx: Context, callee: Def, signature: parameters.Signature) -> Compiled:
    """Compiles a def that is given untyped floats, whose width is not decided until later.

    The def's code may depend on the width, as that of `exp` does. So it is checked for f32 now, and
    for f64 if the pass `widths` asks for that.
    """

    def version(wide: bool) -> Compiled | None:
        statics = {name: _at_width(v, wide) for name, v in signature.frame.statics.items()}
        types = {name: at_width(type, wide) for name, type in signature.types.items()}
        args = {name: _at_width(value, wide) for name, value in signature.args.items()}
        frame = replace(signature.frame, statics=statics)
        own = parameters.Signature(frame, types, signature.sizes, args)
        return compile_function(cx, callee, own, any_size=True)

    if (narrow := version(False)) is None:
        raise _NotPlain

    def wide() -> ir.Function | None:
        with suppress(Refusal):
            if (compiled := version(True)) and compiled.uniforms == narrow.uniforms:
                return flexible.version(compiled.function, True)
        return None

    node, function = callee.node, flexible.version(narrow.function, False)
    params = [arg.type for arg in _plain(callee, signature).values()]
    params += (param.type for param in function.params[len(params) :])
    follows = node.result is None or parameters.depends_on_call(callee, node.result)
    like = (type for type in params if with_width(type) == function.type)
    result = next(filter(is_untyped, like), untyped(function.type)) if follows else function.type
    # A built-in operator that is written with `fmod` loses leading digits, as `fmod` itself does.
    operations = (op.name for op in walk.find(function.body, ir.Op))
    cancels = callee.module.prelude and "fmod" in operations
    return Compiled(flexible.make(function, wide, params, result, cancels), narrow.uniforms)


def _function(cx: Context, callee: Def, signature: parameters.Signature) -> Compiled:
    node, hints = callee.node, Hints()
    params = {name: cx.variable(v.type, name) for name, v in _plain(callee, signature).items()}
    frame = Frame(callee.module, {**signature.frame.statics, **params})
    own = replace(signature, frame=frame, args={**signature.args, **params})
    types = []

    def on_return(value: Value) -> None:
        is_last = cx.stretch is cx.frame.flow.stretch and not cx.frame.flow.escaped
        if isinstance(value, Array) and value.fixed and value.table is None:
            value = promotion.typed(cx, value)
        if not is_last and (isinstance(value, ir.Expr) or is_loose(value)):
            value = variables.as_result(cx, value)
        if not isinstance(value, ir.Expr):
            raise _NotPlain
        types.append(value.type)
        cx.emit(ir.Return(value))

    cx.until_stable(hints, lambda: _run_body(cx, callee, own, hints, on_return))
    body = scoping.tidy(tuple(cx.block.stmts))
    checks = any(check.failure.kind != "assert" for check in walk.find(body, ir.Check))
    if checks or not types or walk.holds(body, ir.Nest, ir.Alloc):
        raise _NotPlain
    mentioned = walk.names(body)
    uniforms = {uniform: var for uniform, var in cx.inputs.uniforms.items() if var in mentioned}
    name = node.name.lstrip("_") if callee.module.prelude else node.name
    function = ir.Function(name, (*params.values(), *uniforms.values()), types[-1], body, node.span)
    return Compiled(widths.resolve_function(function), tuple(uniforms))


def inline(cx: Context, callee: Def, signature: parameters.Signature) -> Value:
    """Emits a def's or a kernel's body in place, and gives its result."""
    world = cx.world
    context = cx.nest and (cx.nest.is_group, cx.nest.serial)
    hints = world.hints.setdefault((_instance_key(callee, signature, True), context), Hints())
    given = [value.root for value in signature.args.values() if isinstance(value, Array)]

    def keep(value: Value) -> Value:
        if isinstance(value, tuple):
            return tuple(map(keep, variables.apart(cx, value)))
        if not isinstance(value, Array):
            return value
        if any(value.root is root for root in given) and value.is_view:
            if callee.node.kernel:
                return arrays.materialise(cx, value, "result")
            return replace(value, copies=True) if value.spilled else value
        if value.is_view or (callee.module.prelude and value.root is None and value.rank):
            # A read-only fixed array is a parameter, so it may be the caller's: bind a copy.
            return replace(value, name="", copies=value.spilled and bool(value.read_only))
        return variables.freeze(cx, value, "result")

    def run() -> Value:
        # Only calls inside inlined defs count, since only their number can grow exponentially.
        world.inlined += world.depth > 1 and not callee.module.prelude
        if world.inlined > MOST_INLINED:
            message = f"this kernel is past the limit of {MOST_INLINED} inlined calls"
            help = (
                "a helper is inlined at each call if it takes arrays or `mut`, or returns a tuple"
            )
            raise TooBig(Diagnostic(cx.site, message, help))
        if "early" in hints["body"]:
            return _inline_with_exits(cx, callee, signature, hints, keep)
        results: list[Value] = [None]

        def on_return(value: Value) -> None:
            if cx.stretch is not cx.frame.flow.stretch:
                hints["body"].mark("early")
            results.append(keep(value))

        _run_body(cx, callee, signature, hints, on_return)
        return results[-1]

    return cx.until_stable(hints, run)


def _inline_with_exits(
    cx: Context,
    callee: Def,
    signature: parameters.Signature,
    hints: Hints,
    keep: Callable[[Value], Value],
) -> Value:
    """Inlines a body that returns early: each `return` sets a hidden variable and jumps out."""
    label = ir.Label(callee.name)
    outer = Frame(callee.module, hints=hints, site=signature.frame.site)
    outer.names.base = cx.block
    with cx.inside(outer):
        local = variables.create(cx, "result", "<result>")
    variables.make_mutable(local)

    def on_return(value: Value) -> None:
        value = keep(value)
        with cx.inside(outer):
            variables.put(cx, local, value, first=True)
        cx.emit(ir.Break(label))

    with cx.gather(control=True) as block:
        _run_body(cx, callee, signature, hints, on_return)
    if cx.errors or local.value is POISON:
        return None
    cx.block.stmts += scoping.leave_early(label, tuple(block.stmts), cx.site)
    variables.rejoin(cx, local)
    return keep(places.read(cx, variables.locate(cx, local)))
