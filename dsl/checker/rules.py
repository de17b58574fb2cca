"""Finds the rule that gives a helper's derivative, where its code is not to be followed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from .. import ir, syntax
from ..derivatives.rules import Rules, is_library
from ..errors import CompileError
from ..ir import walk
from ..passes import flexible
from ..span import Span
from ..types import F64, Scalar, has_floats, is_untyped, with_width
from .context import Context, World
from .frame import Frame
from .records import Compiled
from .refusals import Refusal
from .values import Def

_LIBRARY = "_derivatives.gk"
_NOT_PLAIN = "it cannot take or make an array, give a tuple or raise an error"


def marked(rule: Def) -> syntax.Call | None:
    """A def's `@derivative(...)`, if it has that decorator."""
    match rule.node.decorators:
        case [syntax.Call(function=syntax.Name(id="derivative")) as call]:
            return call
    return None


def target_of(cx: Context, rule: Def) -> Def:
    """Checks a def's `@derivative(f)`, and gives `f`."""
    call = marked(rule)
    assert call is not None
    if len(call.args) != 1 or call.keywords or not isinstance(call.args[0], syntax.Name):
        raise cx.error("`@derivative` takes the name of one def", span=call.span)
    entry = rule.module.names.get(call.args[0].id)
    target = entry and isinstance(entry.node, syntax.Definition) and entry.definition
    if not target or target.node.kernel or rule.node.kernel or target.module is not rule.module:
        message = "`@derivative` goes on a def, and names another def of the same file"
        raise cx.error(message, span=call.span)
    if any(param.const or param.mutable for param in target.node.params):
        message = f"`{target.name}` has a `const` or `mut` parameter, so it cannot have a rule"
        raise cx.error(message, span=call.span)
    return target


def users_rules(world: World) -> dict[Span, Def]:
    """Each def that has a `@derivative`, by the span of the def that it is the rule of."""
    found: dict[Span, Def] = {}
    for module in world.modules.values():
        for entry in () if module.in_library else module.names.values():
            node = entry.node
            if isinstance(node, syntax.Definition) and node.decorators and marked(entry.definition):
                rule = entry.definition
                cx = world.context(rule.module, node)
                target = target_of(cx, rule)
                if found.setdefault(target.node.span, rule).node is not node:
                    raise cx.error(f"`{target.name}` already has a `@derivative`")
    return found


def require_none(cx: Context, inlined: Def) -> None:
    """Refuses a rule for a def that is written out in place, where the rule would be lost."""
    decorated = (e.node for e in inlined.module.names.values() if not inlined.module.in_library)
    if any(isinstance(node, syntax.Definition) and node.decorators for node in decorated):
        if rule := users_rules(cx.world).get(inlined.node.span):
            message = (
                f"`{inlined.name}` has the rule `{rule.name}`, so it must map values to a value"
            )
            raise cx.error(message, _NOT_PLAIN)


def rules(cx: Context) -> Rules:
    users = users_rules(cx.world)

    def call(callee: Def, args: Sequence[ir.Expr], span: Span) -> ir.Call:
        """A call that is one expression, with no untyped float."""
        own = Context(cx.world, Frame(cx.frame.module), span)
        names = [ir.Var(arg.type, "argument") for arg in args]
        result = cx.checker.call(own, callee, names)
        if not isinstance(result, ir.Expr) or own.block.stmts or set(walk.free(result)) - {*names}:
            message = f"the rule `{callee.name}` must give one value from its arguments alone"
            raise own.error(message, "it cannot read a uniform, make an array or raise an error")
        return walk.substitute(result, dict(zip(names, args, strict=True)))  # type: ignore[return-value]

    def library(name: str, *args: ir.Expr) -> ir.Expr:
        return call(cx.checker.library_def(name, _LIBRARY), args, cx.span)

    def own(
        function: ir.Function, args: Sequence[ir.Expr], changes: Sequence[ir.Expr]
    ) -> ir.Expr | None:
        if function.span in users:
            rule = users[function.span]
            # Any further arguments are the uniforms that the def reads.
            count = len(target_of(cx, rule).node.params)
            args = args[:count]
            changes = changes[: sum(has_floats(arg.type) for arg in args)]
        elif function.span and is_library(function.span) and _in_prelude(function.span):
            try:
                rule = cx.checker.library_def(function.name, _LIBRARY)
            except KeyError:
                return None
        else:
            return None
        span = rule.node.span
        if len(rule.node.params) != len(args) + len(changes):
            message = (
                f"`{rule.name}` must take the {len(args)} arguments of `{function.name}`, "
                f"and then the changes of the {len(changes)} that hold floats"
            )
            raise cx.error(message, span=span)
        result = call(rule, [*args, *changes], span)
        if is_untyped(result.type):
            chosen = flexible.version(result.function, with_width(result.type) != function.type)
            result = replace(result, type=chosen.type, function=chosen)
        if result.type != function.type:
            message = (
                f"`{rule.name}` gives {result.type}, but `{function.name}` gives {function.type}"
            )
            raise cx.error(message, span=span)
        return result

    return Rules(library, own)


def gradient(cx: Context, callee: Def, compiled: Compiled | None) -> Compiled:
    """`grad(callee)`, given what `callee` compiles to for the same arguments."""
    from ..derivatives import functions  # few programs need it

    if compiled is None:
        message = f"`grad` needs a def that maps values to a value, and `{callee.name}` does not"
        raise cx.error(message, _NOT_PLAIN)
    function = compiled.function
    if (
        not callee.node.params
        or callee.node.params[0].const
        or not has_floats(function.params[0].type)
    ):
        raise cx.error(f"the first argument of `{callee.name}` holds no float to differentiate by")
    if not (isinstance(function.type, Scalar) and function.type.kind == "float"):
        raise cx.error(f"`grad` needs one real float, but `{callee.name}` gives {function.type}")
    first, known = function.params[0].type, cx.world.gradients

    def derived(wide: bool) -> ir.Function:
        version = flexible.version(function, wide)
        if version not in known:
            params = tuple(replace(param) for param in version.params)
            # As a call, so that a rule of the function's own is used.
            body = (ir.Return(ir.Call(version.type, version, params)),)
            try:
                known[version] = functions.gradient(
                    replace(version, params=params, body=body), rules(cx)
                )
            except CompileError as error:
                raise Refusal(*error.diagnostics) from None
        return known[version]

    types = [param.type for param in function.params]
    if not any(map(is_untyped, types)):
        return replace(compiled, function=derived(wide=first is F64))
    return replace(
        compiled, function=flexible.make(derived(False), lambda: derived(True), types, first)
    )


def _in_prelude(span: Span) -> bool:
    return span.source.name in ("std/core.gk", "std/complex.gk")
