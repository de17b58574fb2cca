"""Checking statements, other than loops."""

from __future__ import annotations

import math
from dataclasses import replace

from .. import ir, syntax
from ..ir import build
from ..types import I64, Scalar
from . import (
    arrays,
    expressions,
    extents,
    handles,
    indexing,
    lists,
    loops,
    lost,
    ordering,
    parameters,
    places,
    promotion,
    scalars,
    tallies,
    updates,
    variables,
)
from .context import Context
from .frame import Scope
from .precision import computed, fixed_shape
from .refusals import MOST_ERRORS, Refusal
from .values import POISON, Array, Local, Place, Value, describe, is_constant

_LONGEST_LADDER = 12  # an `if` with more arms is emitted flat, to keep the IR shallow


def run(cx: Context, block: syntax.Block) -> None:
    """Checks a block. After an error, checking goes on with the next statement.

    The names that the failed statement would have bound are poisoned, so their uses report nothing.
    """
    for position, node in enumerate(block):
        if not cx.frame.flow.live:
            return
        if cx.errors and sum(bool(e.diagnostics) for e in cx.errors[-MOST_ERRORS:]) == MOST_ERRORS:
            return
        cx.frame.history.position.append((block, position))
        try:
            with cx.at(node.span):
                _statement(cx, node)
            if cx.world.observer:
                cx.world.observer(cx, node, None)
        except Refusal as refusal:
            cx.errors.append(refusal)
            if isinstance(node, syntax.Assign):
                _poison(cx, *node.targets)
            elif isinstance(node, syntax.Annotated):
                _poison(cx, node.target)
            elif isinstance(node, syntax.Return | syntax.Raise):
                cx.frame.flow.live = False
        finally:
            cx.frame.history.position.pop()


def _poison(cx: Context, *targets: syntax.Expr) -> None:
    for target in targets:
        for name in syntax.target_names(target):
            if cx.frame.lookup(name.id) is None:
                variables.define(cx, name.id, POISON)


def _statement(cx: Context, node: syntax.Stmt) -> None:
    match node:
        case syntax.Assign():
            _assign(cx, node)
        case syntax.Augmented():
            _augmented(cx, node)
            lost.after_change(cx, node.target)
        case syntax.Annotated():
            _annotated(cx, node)
        case syntax.If():
            _if(cx, node)
        case syntax.For():
            loops.for_loop(cx, node)
        case syntax.While():
            loops.while_loop(cx, node)
        case syntax.Jump(word="break" | "continue"):
            loops.jump(cx, node.word)
        case syntax.Return():
            _return(cx, node)
        case syntax.Assert():
            text = _text(cx, node.message) if node.message else node.condition.text
            test = promotion.typed(cx, expressions.condition(cx, node.condition))
            cx.check(test, f"assertion failed: {text}", kind="assert")
        case syntax.Raise():
            _raise(cx, node)
        case syntax.Evaluate():
            value = expressions.evaluate(cx, node.value)
            if isinstance(value, ir.Expr):
                cx.let(value, "unused")  # it is dropped later, unless it can fail
            call = node.value
            if isinstance(call, syntax.Call) and isinstance(call.function, syntax.Name):
                lost.after_call(cx, call, expressions.evaluate(cx, call.function))


# Assignment


def _writable(cx: Context, node: syntax.Expr) -> Place | Array:
    target = expressions.locate(cx, node, store=True)
    if not isinstance(target, Place | Array):
        raise cx.error(f"cannot assign to {describe(target)} here", span=node.span)
    return target


def bind(cx: Context, target: syntax.Expr, value: Value) -> None:
    """Assigns a value to a name, a tuple of targets, or a part of an array or a variable."""
    if isinstance(target, syntax.Tuple):
        items = _unpack(cx, value, len(target.items))
        bound = [isinstance(n, syntax.Name) and cx.frame.lookup(n.id) for n in target.items]
        owned = [isinstance(local, Local) and local.handle for local in bound]
        frozen = [
            variables.freeze(cx, item, _name_of(node) if isinstance(item, Array) else "")
            for node, item in zip(target.items, items, strict=True)
        ]
        # An earlier store must not change what a later one reads, as in `x[i], y[i] = y[i], x[i]`.
        stores = [k for k, node in enumerate(target.items) if _stores(cx, node)]
        for k in stores[1:]:
            frozen[k] = _copied(cx, frozen[k])
        cx.frame.claims.swapping = handles.is_swap(owned, items)
        try:
            for node, item in zip(target.items, frozen, strict=True):
                bind(cx, node, item)
        finally:
            cx.frame.claims.swapping = False
    elif isinstance(target, syntax.Name) and not _stores(cx, target):
        variables.assign(cx, target.id, value)
    else:
        updates.assign(cx, _writable(cx, target), value)


def _stores(cx: Context, target: syntax.Expr) -> bool:
    """Whether assigning to the target writes elements, and does not just bind names."""
    if isinstance(target, syntax.Tuple):
        return any(_stores(cx, item) for item in target.items)
    is_name = isinstance(target, syntax.Name)
    return not is_name or isinstance(cx.frame.lookup(_name_of(target)), Place | Array)


def _copied(cx: Context, value: Value) -> Value:
    """Copies a view, so that a store to its array cannot change it."""
    if isinstance(value, tuple):
        return tuple(_copied(cx, item) for item in value)
    if not (isinstance(value, Array) and value.is_view) or handles.is_new(cx, value):
        return value
    sizes = arrays.constant_shape(value.shape)
    if sizes is not None and 0 < math.prod(sizes) <= arrays.UNROLLED:
        return cx.let(arrays.pack(cx, value))
    return arrays.materialise(cx, value)


def _unpack(cx: Context, value: Value, count: int) -> tuple[Value, ...]:
    if arrays.is_array(value) and arrays.as_array(cx, value).rank:
        array = arrays.as_array(cx, variables.freeze(cx, value))
        fits = [build.op("eq", array.shape[0], count)]
        extents.require(cx, fits, f"cannot unpack shape {{}} into {count} names", array.shape)
        rows = (indexing.subscript(cx, array, [k]) for k in range(count))
        return tuple(places.read(cx, row) for row in rows)
    if not isinstance(value, tuple) or len(value) != count:
        raise cx.error(f"cannot unpack {describe(value)} into {count} names")
    return value


def _name_of(target: syntax.Expr) -> str:
    return target.id if isinstance(target, syntax.Name) else ""


def _assign(cx: Context, node: syntax.Assign) -> None:
    first = node.targets[0]
    if cx.nest and len(node.targets) == 1 and updates.try_update(cx, first, node.value):
        return
    windows = lost.views_rebound(cx, node)
    cx.frame.naming = _name_of(first)
    try:
        if isinstance(first, syntax.Tuple) and isinstance(node.value, syntax.Tuple):
            names = [_name_of(item) for item in first.items]
            value: Value = tuple(expressions.operands(cx, node.value.items, names=names))
        else:
            value = expressions.evaluate(cx, node.value)
    finally:
        cx.frame.naming = ""
    if len(node.targets) > 1 or ordering.has_effects(cx, first):
        value = variables.freeze(cx, value)
    if len(node.targets) > 1 and isinstance(value, Array) and value.is_view and not value.name:
        value = replace(value, name=_name_of(first))  # a named array is shared, not taken over
    for target in node.targets:
        bind(cx, target, value)
        if isinstance(value, Array) and value.spilled:
            value = replace(value, copies=True)
    lost.after_assignment(cx, node, value, windows)


def _annotated(cx: Context, node: syntax.Annotated) -> None:
    """`name: annotation = value`. With constant sizes, the annotation is that of a fixed array."""
    frame, name = cx.frame, node.target.id
    _, dims = parameters.resolve(cx, frame, node.annotation)
    with cx.gather():
        constant = all(
            not (parameters.is_dots(d) or parameters.size_names(frame, d))
            and is_constant(parameters.size_of(cx, frame, d))
            for d in dims
        )
    if constant:
        type = computed(parameters.type_of(cx, frame, node.annotation))
        variables.declare_type(cx, name, type)
        if node.value is not None:
            value = expressions.evaluate(cx, node.value)
            with cx.at(node.value.span):
                bind(cx, node.target, promotion.convert(cx, value, type))
        elif not isinstance(type, Scalar):
            bind(cx, node.target, build.filled(type, 0))
    elif node.value is None:
        raise cx.error("an array needs a value", "make one with `zeros` or `empty`")
    else:
        value = expressions.evaluate(cx, node.value)
        new = dict.fromkeys(size for dim in dims for size in parameters.size_names(frame, dim))
        gone = {other: why for other, why in frame.names.gone.items() if other not in new}
        sizes = replace(frame, statics=dict(frame.statics), names=replace(frame.names, gone=gone))
        value = parameters.conform(cx, sizes, node.annotation, value, f"`{name}`", kernel=True)
        for size in new:
            variables.declare_type(cx, size, I64)
            variables.define(cx, size, sizes.statics[size])
        bind(cx, node.target, value)


def _augmented(cx: Context, node: syntax.Augmented) -> None:
    op = scalars.BINARY[node.op]
    target = expressions.locate(cx, node.target, store=True)
    if op == "add" and isinstance(node.value, syntax.List) and isinstance(node.target, syntax.Name):
        with cx.gather():
            holds_fixed = isinstance(target, Place) and fixed_shape(target.dtype)
            array = arrays.as_array(cx, target) if holds_fixed else target
            lists.refuse_appending(cx, array, len(node.value.items))
    if not isinstance(target, Place | Array):
        value = expressions.term(cx, node.value, node.op)
        return bind(cx, node.target, expressions.join(cx, op, target, value))
    if isinstance(target, Place) and ordering.has_effects(cx, node.value):
        target = places.pinned(cx, target)
        tallies.note(cx, target, op)
        if not (updates.is_outside(cx, target) or updates.is_scatter(cx, target, op)):
            old = ordering.hold(cx, expressions.read(cx, target, node.target))
            value = expressions.term(cx, node.value, node.op)
            return updates.assign(cx, target, expressions.join(cx, op, old, value))
    updates.update(cx, target, op, expressions.term(cx, node.value, node.op))


# Control


def _if(cx: Context, node: syntax.If) -> None:
    frame, decided = cx.frame, cx.frame.flow.decided
    ladder: list[tuple[ir.Block, ir.Expr, ir.Block]] = []
    reached: list[Scope] = []
    last, setup = node.otherwise, []

    def arm(body: syntax.Block) -> ir.Block:
        with cx.scope() as (block, names):
            run(cx, body)
        if frame.flow.live:
            reached.append(names)
        frame.flow.live = True
        return tuple(block.stmts)

    for condition, body in node.branches:
        with cx.gather(None if ladder else cx.block, control=bool(ladder)) as block:
            passed = expressions.condition_or_placeholder(cx, condition)
        setup += block.stmts if ladder else []
        if not isinstance(passed, bool | ir.Const):
            ladder.append((tuple(setup), passed, arm(body)))
            setup = []
            continue
        frame.flow.decided &= isinstance(passed, bool)
        if passed in (True, build.TRUE):
            last = body
            break
    if not ladder:
        run(cx, last)
    else:
        cx.block.stmts += _assemble(cx, ladder, (*setup, *arm(last)))
        frame.flow.live = bool(reached)
        variables.merge(cx, reached)
    frame.flow.decided = decided


def _assemble(
    cx: Context, ladder: list[tuple[ir.Block, ir.Expr, ir.Block]], last: ir.Block
) -> ir.Block:
    """Builds an `if` from its arms. Each has the statements that its test needs, test and body."""
    if len(ladder) > _LONGEST_LADDER:
        label = ir.Label("chosen")
        leave = ir.Break(label, span=cx.site)
        rungs = [(*setup, ir.If(c, (*body, leave), span=cx.site)) for setup, c, body in ladder]
        return (ir.Scope(label, (*(stmt for rung in rungs for stmt in rung), *last), span=cx.site),)
    for setup, condition, body in reversed(ladder):
        match body:
            case [ir.Check(condition=build.FALSE) as check] if check.failure.kind == "value":
                passed = build.op("not", condition)
                last = (*setup, ir.Check(passed, check.failure, span=check.span), *last)
            case _:
                last = (*setup, ir.If(condition, body, last, span=cx.site))
    return last


def _return(cx: Context, node: syntax.Return) -> None:
    frame = cx.frame
    if any(loop.parallel for loop in frame.flow.loops):
        cx.errors.append(cx.error("`return` cannot leave a parallel loop", "use `continue`"))
        return
    with cx.at(node.value.span if node.value else node.span):
        value = expressions.evaluate(cx, node.value) if node.value else None
        assert frame.flow.on_return is not None
        frame.flow.on_return(value)
    frame.flow.escaped = True
    frame.flow.live = False


def _text(cx: Context, node: syntax.Expr) -> str:
    text = expressions.evaluate(cx, node)
    if not isinstance(text, str):
        raise cx.error(f"a message must be a string, but this is {describe(text)}", span=node.span)
    return text


def _raise(cx: Context, node: syntax.Raise) -> None:
    match node.error:
        case syntax.Call(function=syntax.Name(id="ValueError"), args=[message], keywords=[]):
            text = _text(cx, message)
        case _:
            raise cx.error('only `ValueError("...")` can be raised', "use `assert` for a check")
    frame = cx.frame
    if frame.flow.decided and not frame.flow.escaped:
        raise cx.refuse(text)
    cx.check(build.FALSE, text)
    # If constant sizes alone led here, keep checking: the call still needs its result's type.
    frame.flow.live = cx.stretch is frame.flow.stretch and not frame.flow.escaped
