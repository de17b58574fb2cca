"""Checking a file's declarations when it is loaded, before there is any call.

A generic definition has no types yet, so only its names and its parameters can be checked.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from .. import ir, syntax
from ..errors import Diagnostic
from ..signature import Argument, ArrayArg, ConstArg, KernelInfo, Parameter, ValueArg
from ..types import Type
from . import arrays, calls, constants, expressions, kernels, parameters, reductions, rules
from .context import Context, World
from .frame import Frame
from .precision import computed, fixed, stored
from .refusals import Refusal
from .values import Array, Def, Generic, Module, Value, known


def _bound_names(node: syntax.Definition) -> set[str]:
    names = {*node.type_params, *(param.name for param in node.params)}
    for part in syntax.walk(node.body):
        targets = part.targets if isinstance(part, syntax.Assign) else ()
        if isinstance(part, syntax.For | syntax.Annotated):
            targets = (part.target,)
        names |= {name.id for target in targets for name in syntax.target_names(target)}
    return names


def _used_names(tree: object) -> Iterator[syntax.Name]:
    skipped = set()
    for node in syntax.walk(tree):
        if isinstance(node, syntax.Attribute):
            skipped.add(id(node.name))
        elif isinstance(node, syntax.Raise) and isinstance(node.error, syntax.Call):
            skipped.add(id(node.error.function))
        elif isinstance(node, syntax.Name) and id(node) not in skipped:
            yield node


def _unknown_names(cx: Context, tree: object, bound: set[str]) -> list[Diagnostic]:
    visible = bound | cx.checker.visible_names(cx.frame.module)
    errors: list[Diagnostic] = []
    for name in _used_names(tree):
        if name.id not in visible:
            with cx.at(name.span):
                errors += expressions.unknown_name(cx, name.id, list(bound)).diagnostics
    return errors


def _resolve_generic(cx: Context, callee: Def) -> None:
    """Checks that a generic definition's names exist, and that a call can infer each type."""
    node, frame = callee.node, cx.frame
    annotations = [param.annotation for param in node.params if not param.const]
    results = node.result.items if isinstance(node.result, syntax.Tuple) else [node.result]
    annotations += [result for result in results if result]
    annotations += [n.annotation for n in syntax.walk(node.body) if isinstance(n, syntax.Annotated)]
    dims = tuple(parameters.split(frame, annotation)[1] for annotation in annotations)
    bound = _bound_names(node) | {name.id for name in _used_names(dims)}
    errors = _unknown_names(cx, (tuple(annotations), node.body), bound)
    for name in node.type_params:
        if not any(parameters.mentions(param.annotation, name) for param in node.params):
            errors.append(
                Diagnostic(node.span, f"no parameter of `{node.name}` gives the type `{name}`")
            )
    if errors:
        raise Refusal(*errors)


def find_recursion(module: Module) -> list[Diagnostic]:
    """Reports and marks recursive defs. Imports have no cycles, so a cycle lies within one file."""
    defs = {
        name: entry.definition
        for name, entry in module.names.items()
        if entry.module is module and isinstance(entry.node, syntax.Definition)
    }
    errors: list[Diagnostic] = []
    done: set[str] = set()
    path: dict[str, None] = {}

    def visit(name: str) -> None:
        path[name] = None
        node = defs[name].node
        functions = [n.function for n in syntax.walk(node.body) if isinstance(n, syntax.Call)]
        called = [f for f in functions if isinstance(f, syntax.Name) and f.id in defs]
        hidden = _bound_names(node) if called else set()
        for function in called:
            if function.id in path and function.id not in hidden:
                cycle = [*list(path)[list(path).index(function.id) :], function.id]
                message = (
                    f"`{function.id}` is recursive ({' -> '.join(cycle)}), which gk does not allow"
                )
                errors.append(Diagnostic(function.span, message, "write it as a loop"))
                for member in cycle:
                    defs[member].recursive = True
            elif function.id not in done and function.id not in hidden:
                visit(function.id)
        del path[name]
        done.add(name)

    for name in defs:
        if name not in done:
            visit(name)
    return errors


def _parameter(cx: Context, callee: Def, param: syntax.Param) -> Parameter:
    default = constants.evaluate(cx, cx.frame, param.default) if param.default else None
    base = Parameter(
        param.name,
        "const",
        param.annotation,
        mutable=param.mutable,
        has_default=param.default is not None,
        default=constants.to_python(cx, known(default)),
    )
    if param.const:
        return base
    head, dims = parameters.split(cx.frame, param.annotation)
    type = generic = None
    if not parameters.depends_on_call(callee, head):
        dtype, dims = parameters.resolve(cx, cx.frame, param.annotation)
        type = stored(dtype) if dims else computed(dtype)
        if param.default and not dims:
            constants.evaluate(cx, cx.frame, param.default, type)
    elif isinstance(head, syntax.Name) and head.id in callee.node.type_params:
        generic = head.id
    if param.mutable and not dims and callee.node.kernel:
        help = "return the new value, or take an array"
        raise cx.error(f"`{param.name}` is not an array, so a kernel cannot take it as `mut`", help)
    if param.default and default is not None and dims and callee.node.kernel:
        array = arrays.as_array(cx, default)
        whole = fixed(type or stored(array.dtype), array.sizes)
        value = constants.typed(cx, cx.frame, param.default, whole)
        base = replace(base, default=constants.to_numpy(value))
    rank = None if not dims or any(map(parameters.is_dots, dims)) else len(dims)
    return replace(base, kind="array" if dims else "value", type=type, generic=generic, rank=rank)


def describe(world: World, callee: Def) -> KernelInfo:
    """A definition's parameters, for Python. A parameter that no call could fit is an error."""
    node = callee.node
    cx, params = world.context(callee.module, node), []
    errors: list[Diagnostic] = []
    for k, param in enumerate(node.params):
        try:
            with cx.at(param.span):
                if param.name in [*node.type_params, *(other.name for other in node.params[:k])]:
                    raise cx.error(f"duplicate parameter `{param.name}`")
                if node.kernel and param.name == "region":
                    raise cx.error(
                        "a kernel's parameter cannot be named `region`", "a call uses that name"
                    )
                if param.const and param.mutable:
                    raise cx.error("a `const` parameter cannot be `mut`")
                params.append(_parameter(cx, callee, param))
        except Refusal as refusal:
            errors += refusal.diagnostics
    if errors:
        raise Refusal(*errors)
    result = callee.result
    return KernelInfo(node.name, node.doc, tuple(params), node.type_params, result, node.span)


def plain_arguments(info: KernelInfo) -> tuple[ArrayArg | ValueArg, ...]:
    """The one set of argument types of a definition that is not generic."""
    return tuple(
        ArrayArg(p.type, p.rank) if p.rank else ValueArg(p.type) for p in info.params if p.type
    )


def sample_arguments(
    world: World, callee: Def, types: Mapping[str, Type], consts: Mapping[str, object]
) -> tuple[Argument, ...]:
    """Makes up a call with these types and `const` values.

    Each array gets the fewest axes that fit its annotation, but at least one.
    """
    node, cx = callee.node, world.context(callee.module, callee.node)
    values = {name: constants.from_python(cx, value) for name, value in consts.items()}
    frame = Frame(callee.module, {**{name: types[name] for name in node.type_params}, **values})
    arguments: list[Argument] = []
    for param in node.params:
        if param.const:
            arguments.append(ConstArg(consts[param.name]))
            continue
        dtype, dims = parameters.resolve(cx, frame, param.annotation)
        rank = max(1, sum(not parameters.is_dots(dim) for dim in dims))
        arguments.append(ArrayArg(stored(dtype), rank) if dims else ValueArg(computed(dtype)))
    return tuple(arguments)


def _check_helper(cx: Context, callee: Def) -> None:
    """Checks a def by calling it with made-up arguments.

    A small array of constant shape is passed as a fixed array.
    """
    values: dict[str, Value] = {}
    cx.frame.names.base = cx.block
    for param in callee.node.params:
        dtype, dims = parameters.resolve(cx, cx.frame, param.annotation)
        sizes = [size for size in dims if not parameters.size_names(cx.frame, size)]
        with cx.gather():
            found = [known(expressions.evaluate(cx, size)) for size in sizes]
        shape = tuple(n for n in found if isinstance(n, int) and n > 0)
        if len(shape) == len(dims) and not param.mutable and math.prod(shape) <= arrays.UNROLLED:
            values[param.name] = cx.variable(fixed(computed(dtype), shape), param.name)
        else:
            buffer = ir.Buffer(param.name, stored(dtype), len(dims))
            array = kernels.parameter_array(cx, buffer, dtype)
            values[param.name] = array if dims else array.item(())
    calls.call(cx, callee, [], values)
    if callee.node.decorators and not rules.marked(callee):
        sample = values[callee.node.params[0].name]
        assert isinstance(sample, ir.Expr | Array)
        reductions.reducer(cx, callee, sample.type)


def check_definition(world: World, callee: Def) -> KernelInfo:
    """Checks what can be checked with no call. The caller checks a non-generic kernel's body."""
    cx, info = world.context(callee.module, callee.node), describe(world, callee)
    if rules.marked(callee):
        rules.users_rules(world)
    elif callee.node.decorators:
        parameters.reduction_of(cx, callee)
    if calls.is_generic(callee):
        _resolve_generic(cx, callee)
    elif not callee.node.kernel:
        _check_helper(cx, callee)
    return info


def check_generic_struct(world: World, generic: Generic) -> None:
    node = generic.node
    errors = _unknown_names(world.context(generic.module, node), node.fields, set(node.type_params))
    if errors:
        raise Refusal(*errors)
