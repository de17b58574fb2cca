"""Evaluating expressions.

`locate` gives an expression's value without reading memory, so `x[i]` is still a place that can be
assigned to. `evaluate` also reads that place.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from .. import ir, syntax
from ..ir import build
from ..types import BOOL, Struct, is_integer, members, with_width
from . import (
    advice,
    arrays,
    calls,
    composites,
    contraction,
    extents,
    indexing,
    lists,
    manipulation,
    ordering,
    parameters,
    places,
    promotion,
    scalars,
    structs,
    variables,
)
from .blocks import Block
from .context import Context
from .contraction import Product, Term
from .loose import is_loose
from .precision import TYPES, DType, computed, element_dtype, fixed_dtype, fixed_shape
from .refusals import Refusal, suggestion
from .values import Array, Builtin, Def, Generic, Local, Place, Record, Uniform, Value, describe

_MOST_ITEMS = 10_000


def evaluate(cx: Context, node: syntax.Expr) -> Value:
    return read(cx, locate(cx, node), node)


def read(cx: Context, value: Value, node: syntax.Node) -> Value:
    outer, cx.span = cx.span, node.span  # `cx.at`, written out since every node comes here
    try:
        return places.read(cx, value)
    finally:
        cx.span = outer


def locate(cx: Context, node: syntax.Expr, store: bool = False) -> Value:
    """A node's value, or the place that holds it. With `store`, it is about to be written."""
    outer, cx.span = cx.span, node.span  # as in `read`
    try:
        value = _locate(cx, node, store)
    finally:
        cx.span = outer
    if cx.world.observer:
        cx.world.observer(cx, node, value)
    return value


def _locate(cx: Context, node: syntax.Expr, store: bool) -> Value:
    match node:
        case syntax.Name():
            return _name(cx, node.id, store)
        case syntax.Literal():
            return node.value
        case syntax.Chain():
            return lists.as_value(cx, contraction.rounded(_chain(cx, node)))
        case syntax.Subscript():
            return _subscript(cx, node, store)
        case syntax.Call():
            return _call(cx, node)
        case syntax.Attribute():
            owner = locate(cx, node.value, store)
            with cx.at(node.name.span):
                return attribute(cx, owner, node.name.id)
        case syntax.Compare():
            return _compare(cx, node)
        case syntax.Unary(op="not"):
            test = condition(cx, node.operand)
            return not test if isinstance(test, bool) else build.op("not", test)
        case syntax.Unary():
            return operate(cx, scalars.UNARY[node.op], evaluate(cx, node.operand))
        case syntax.Logic():
            return _logic(cx, node, partial(evaluate, cx))
        case syntax.Conditional():
            sides = [partial(evaluate, cx, side) for side in (node.then, node.otherwise)]
            return _choose(cx, node, condition(cx, node.condition), *sides)
        case syntax.Tuple():
            return _bounded(cx, tuple(operands(cx, node.items)))
        case syntax.List():
            return arrays.from_items(cx, operands(cx, node.items))
    assert isinstance(node, syntax.Slice)
    parts = (node.start, node.stop, node.step)
    return slice(*operands(cx, [part or syntax.Literal(node.span, None) for part in parts]))


def _name(cx: Context, name: str, store: bool) -> Value:
    frame = cx.frame
    binding = variables.lookup(cx, name)
    if isinstance(binding, Local):
        return variables.locate(cx, binding, store)
    if binding is not None:
        return binding
    if name in frame.names.gone:
        raise cx.error(f"`{name}` cannot be read here: {frame.names.gone[name]}")
    if name in frame.statics:
        return frame.statics[name]
    try:
        value = cx.checker.lookup(frame.module, name)
    except KeyError:
        nearby = [
            *frame.names.gone,
            *frame.statics,
            *(n for scope in frame.names.scopes for n in scope),
        ]
        raise unknown_name(cx, name, nearby) from None
    if isinstance(value, Uniform | tuple) or _is_number(value):
        frame.names.outer_reads.append(name)
    if isinstance(value, Uniform):
        why = "it is a uniform, which only Python can set"
        return Place(cx.uniform(value), value.default.type, name, read_only=why)
    if store and _is_number(value):
        raise cx.error(f"cannot write to `{name}`: it is a constant")
    return value


def unknown_name(cx: Context, name: str, nearby: Sequence[str]) -> Refusal:
    module = cx.frame.module
    help = suggestion(name, [*nearby, *module.names], closeness=0.85) or advice.FOR_NAME.get(name)
    help = help or suggestion(name, [*nearby, *cx.checker.visible_names(module)])
    return cx.error(f"the name `{name}` is not defined", help)


def operands(
    cx: Context,
    nodes: Sequence[syntax.Expr],
    written: Sequence[syntax.Expr] = (),
    names: Sequence[str] = (),
) -> list[Value]:
    """Evaluates nodes from left to right.

    Those in `written` are `mut` arguments, and stay places. `names` has, for each node, the name to
    give any array that it makes.
    """
    values: list[Value] = []
    kept = 0
    for node in nodes:
        if len(values) > kept and ordering.has_effects(cx, node):
            pairs = zip(nodes[kept:], values[kept:], strict=False)
            later = nodes[len(values) :]
            values[kept:] = [
                v if any(n is w for w in written) else ordering.hold(cx, v, later) for n, v in pairs
            ]
            kept = len(values)
        if len(values) < len(names):
            cx.frame.naming = names[len(values)]
        if any(node is other for other in written):
            place = locate(cx, node, store=True)
            values.append(places.pinned(cx, place) if isinstance(place, Place) else place)
        else:
            values.append(evaluate(cx, node))
    return values


def _call(cx: Context, node: syntax.Call) -> Value:
    callee = evaluate(cx, node.function)
    named = {keyword.name: keyword.value for keyword in node.keywords}
    nodes: dict[str, syntax.Expr] = {}
    written = list(node.args[:1]) if isinstance(callee, Builtin) and callee.writes else []
    if isinstance(callee, Def):
        nodes = parameters.by_name(cx, callee.node, node.args, named)
        written = [nodes[p.name] for p in callee.node.params if p.mutable and p.name in nodes]
    naming, cx.frame.naming = cx.frame.naming, ""
    values = operands(cx, [*node.args, *named.values()], written)
    cx.frame.naming = naming
    keywords = dict(zip(named, values[len(node.args) :], strict=True))
    # The Array API's function `real` shares its name with the type.
    is_real = node.function == syntax.Name(node.span, "real") and callee is cx.world.real
    if is_real and len(values) == 1 and promotion.is_complex(cx, values[0]):
        return attribute(cx, values[0], "real")
    spans = {name: arg.span for name, arg in nodes.items()}
    return calls.call(cx, callee, values[: len(node.args)], keywords, spans)


# Operators


def _bounded(cx: Context, items: tuple[Value, ...]) -> tuple[Value, ...]:
    """Limits a tuple's size. Repeating `t = (t, t)` would double it with each line."""
    waiting, count = [items], 0
    while waiting:
        count += len(inner := waiting.pop())
        if count > _MOST_ITEMS:
            raise cx.error(f"this is past the limit of {_MOST_ITEMS:,} items for a tuple")
        waiting += (item for item in inner if isinstance(item, tuple))
    return items


def operate(cx: Context, name: str, *args: Value) -> Value:
    """Applies an operator to numbers, tuples or arrays. `name` is as in `scalars.BINARY`."""
    if name == "matmul":
        return composites.matmul(cx, args)
    if any(isinstance(arg, tuple) for arg in args):
        items, other = (args[0], args[-1]) if isinstance(args[0], tuple) else (args[-1], args[0])
        if name == "add" and isinstance(items, tuple) and isinstance(other, tuple):
            return _bounded(cx, items + other)
        if name == "mul" and isinstance(items, tuple) and not arrays.is_array(other):
            count = promotion.constant_integer(cx, other, "the count of a repeated tuple")
            too_many = _MOST_ITEMS // max(len(items), 1) + 1
            return _bounded(cx, items * min(count, too_many))
        if not any(map(arrays.is_array, args)):
            return scalars.apply(cx, name, *args)
        args = tuple(arrays.from_items(cx, a) if isinstance(a, tuple) else a for a in args)
    return arrays.elementwise(cx, partial(scalars.apply, cx, name), *args)


def _chain(cx: Context, node: syntax.Chain, user: str = "") -> Term | lists.List:
    """Evaluates `a + b - c`. If the operators only join and repeat lists, it gives a `List`.

    `user` is the operator that takes the value. If that contracts, the value may be a `Product`.
    """
    result = _operand(cx, node.operands[0], node.ops[0])
    users = (*node.ops[1:], user)
    for op, operand, following in zip(node.ops, node.operands[1:], users, strict=True):
        if ordering.has_effects(cx, operand):
            if isinstance(result, lists.List):
                result = replace(result, items=variables.freeze_all(cx, result.items))
            else:
                result = hold(cx, result, [operand])
        right = _operand(cx, operand, op)
        a, b = contraction.rounded(result), contraction.rounded(right)
        if (joined := lists.combine(cx, op, a, b)) is not None:
            result = joined
            continue
        a, b = lists.as_value(cx, a), lists.as_value(cx, b)
        if op == "*" and contraction.applies(cx, following) and _is_number(a) and _is_number(b):
            result = contraction.multiply(cx, a, b)
        else:
            terms = (t if isinstance(t, Product) else v for t, v in ((result, a), (right, b)))
            result = cx.shallow(join(cx, scalars.BINARY[op], *terms))
    return result


def _operand(cx: Context, node: syntax.Expr, user: str) -> Term | lists.List:
    if not isinstance(node, syntax.List | syntax.Chain):
        return evaluate(cx, node)
    with cx.at(node.span):
        if isinstance(node, syntax.List):
            return lists.List(tuple(operands(cx, node.items)))
        return _chain(cx, node, user)


def term(cx: Context, node: syntax.Expr, user: str) -> Term:
    """Evaluates an operand of the operator `user`, which may contract with it."""
    if not contraction.applies(cx, user):
        return evaluate(cx, node)
    value = _operand(cx, node, user)
    return value if isinstance(value, Product) else lists.as_value(cx, value)


def hold(cx: Context, value: Term, later: Sequence[syntax.Expr]) -> Term:
    """As `ordering.hold`, for a term."""
    if isinstance(value, Product):
        return contraction.freeze(cx, value)
    return ordering.hold(cx, value, later)


def join(cx: Context, name: str, left: Term, right: Term) -> Value:
    """As `operate`, for two terms."""
    if isinstance(left, Product) or isinstance(right, Product):
        return contraction.add(cx, name, left, right)
    return operate(cx, name, left, right)


def _is_number(value: Value) -> bool:
    return isinstance(value, ir.Expr | Array) or is_loose(value)


def _is_single(value: Value) -> bool:
    return _is_number(value) and not arrays.is_array(value)


def _relation(cx: Context, op: str, a: Value, b: Value) -> Value:
    if op in ("in", "not in"):
        if not isinstance(b, tuple):
            raise cx.error(f"`{op}` needs a tuple on its right, but this is {describe(b)}")
        a = variables.freeze(cx, a)
        result = _every(cx, [_relation(cx, "!=", a, item) for item in b])
        return result if op == "not in" else scalars.apply(cx, "not", result)
    if op in scalars.BINARY and any(map(arrays.is_array, (a, b))):
        a, b = (arrays.from_items(cx, x) if isinstance(x, tuple) and x else x for x in (a, b))
    if _is_number(a) and _is_number(b):
        if op not in scalars.BINARY:
            raise cx.error(f"`{op}` compares only with None or a type", "use `==` or `!=`")
        return operate(cx, scalars.BINARY[op], a, b)
    if op not in ("==", "!=", "is", "is not"):
        raise cx.error(f"`{op}` cannot compare {describe(a)} with {describe(b)}")
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        equal = _every(cx, [_relation(cx, "==", x, y) for x, y in zip(a, b, strict=True)])
    elif isinstance(a, TYPES) and isinstance(b, TYPES):
        equal = with_width(computed(a)) == with_width(computed(b))
    else:
        equal = a is b or (isinstance(a, str) and a == b)
    return equal if op in ("==", "is") else scalars.apply(cx, "not", equal)


def _every(cx: Context, tests: list[Value]) -> Value:
    result: Value = True
    for test in tests:
        result = cx.shallow(scalars.apply(cx, "and", result, promotion.truth(cx, test)))
    return result


def _compare(cx: Context, node: syntax.Compare) -> Value:
    if len(node.ops) == 1:
        return _relation(cx, node.ops[0], *operands(cx, node.operands))

    def link(k: int, left: Value) -> Value:
        left = ordering.hold(cx, left) if ordering.has_effects(cx, node.operands[k + 1]) else left
        right = evaluate(cx, node.operands[k + 1])
        if k + 1 < len(node.ops) and isinstance(right, ir.Expr):
            right = cx.reusable(right)
        test = promotion.truth(cx, _relation(cx, node.ops[k], left, right))
        if k + 1 == len(node.ops):
            return test
        return _choose(cx, node, test, lambda: link(k + 1, right), lambda: False)

    if len(node.ops) > syntax.DEEPEST:
        raise cx.error(f"this is past the limit of {syntax.DEEPEST} levels of nesting")
    return link(0, evaluate(cx, node.operands[0]))


def condition(cx: Context, node: syntax.Expr) -> ir.Expr | bool:
    """A node as a condition. It is a Python bool if untyped constants decide it."""
    with cx.at(node.span):
        if isinstance(node, syntax.Logic):
            return promotion.truth(cx, _logic(cx, node, partial(condition, cx)))
        return promotion.truth(cx, evaluate(cx, node))


def condition_or_placeholder(cx: Context, node: syntax.Expr) -> ir.Expr | bool:
    """As `condition`, but an error is only recorded, so that the blocks under it are checked."""
    try:
        return condition(cx, node)
    except Refusal as refusal:
        cx.errors.append(refusal)
        return ir.Var(build.TRUE.type, "placeholder")


def _logic(cx: Context, node: syntax.Logic, run: Callable[[syntax.Expr], Value]) -> Value:
    result = run(node.operands[0])
    for before, operand in zip(node.operands, node.operands[1:], strict=False):
        is_bool = isinstance(result, ir.Expr) and result.type is BOOL
        with cx.at(before.span):
            result = result if is_bool else variables.freeze(cx, result)
            test = promotion.truth(cx, result)
        kept = build.const(BOOL, node.op == "or") if is_bool else result
        sides = [partial(run, operand), partial(lambda value: value, kept)]
        result = _choose(cx, node, test, *(sides if node.op == "and" else reversed(sides)))
    return result


def _choose(
    cx: Context, node: syntax.Expr, test: ir.Expr | bool, *sides: Callable[[], Value]
) -> Value:
    """`a if test else b`. Each of the two `sides` evaluates its operand when called."""
    if isinstance(test, bool):
        return sides[not test]()
    if isinstance(test, ir.Const):
        return _choose_known(cx, bool(test.value), *sides)
    branches = [scalars.branch(cx, side) for side in sides]
    if all(_is_single(value) for _, value in branches):
        return scalars.choose(cx, test, *branches)
    return _choose_whole(cx, node, test, branches)


def _choose_known(cx: Context, test: bool, *sides: Callable[[], Value]) -> Value:
    """A choice by a typed constant. The result has the type that a run-time choice would give."""
    value = sides[not test]()
    try:
        _, other = scalars.branch(cx, sides[test])
        if _is_single(value) and _is_single(other):
            return scalars.select(cx, build.TRUE, value, other)
    except Refusal:
        pass  # the side not taken need not make sense
    return value


def _choose_whole(
    cx: Context, node: syntax.Expr, test: ir.Expr, branches: list[tuple[Block, Value]]
) -> Value:
    """Chooses between arrays or tuples, as an `if` that assigns to a hidden name would."""
    first, second = (value for _, value in branches)
    if any(sort(first) != sort(second) for sort in (arrays.is_array, _is_number)):
        raise cx.error(f"this chooses between {describe(first)} and {describe(second)}")
    local = variables.create(cx, "chosen", id(node))
    variables.make_mutable(local)
    for block, value in branches:
        with cx.gather(block, control=True):
            variables.put(cx, local, value, first=True)
    cx.emit(ir.If(test, *(tuple(block.stmts) for block, _ in branches)))
    variables.rejoin(cx, local)
    chosen = read(cx, variables.locate(cx, local), node)
    return replace(chosen, copies=False) if isinstance(chosen, Array) else chosen


# Subscripts and attributes


def _subscript(cx: Context, node: syntax.Subscript, store: bool) -> Value:
    owner = locate(cx, node.value, store)
    if not store and any(ordering.has_effects(cx, item) for item in node.items):
        owner = ordering.hold(cx, read(cx, owner, node.value))
    items = operands(cx, node.items)
    if isinstance(owner, Generic):
        return structs.instance(cx, owner, items)
    if isinstance(owner, TYPES):
        return _fixed_type(cx, owner, items)
    if isinstance(owner, tuple):
        return _tuple_item(cx, owner, items, store)
    if not (arrays.is_array(owner) or (isinstance(owner, Place) and fixed_shape(owner.dtype))):
        what = describe(read(cx, owner, node.value))
        raise cx.error(f"only an array can be indexed, but this is {what}", span=node.value.span)
    spans = [item.span for item in node.items]
    if len(items) == 1 and isinstance(items[0], tuple):
        spans, items = spans * len(items[0]), list(items[0])
    array = arrays.as_array(cx, owner)
    if len(node.items) == len(items) == 1 and not isinstance(node.items[0], syntax.List):
        _refuse_coordinates(cx, node, array, items[0])
    return indexing.subscript(cx, array, items, spans, store)


def _refuse_coordinates(cx: Context, node: syntax.Subscript, array: Array, item: Value) -> None:
    """Refuses `grid[v]` for a short vector `v`, which is ambiguous.

    NumPy would pick several rows, but most languages for simulations would pick one cell.
    """
    if not arrays.is_array(item):
        return
    with cx.gather():
        vector = arrays.as_array(cx, item)
    length = build.value_of(vector.shape[0]) if vector.rank == 1 else None
    if length is None or not is_integer(vector.type):
        return
    if 2 <= length <= array.rank - array.element_rank:
        owner, given = node.value.text, node.items[0]
        name = given.id if isinstance(given, syntax.Name) else "v"
        parts = ", ".join(f"{name}[{k}]" for k in range(length))
        naming = "" if isinstance(given, syntax.Name) else f" with `v = {given.text}`"
        raise cx.error(
            f"`{given.text}` could be the coordinates of one place in `{owner}`, "
            f"or {length} positions along its first axis",
            f"for the coordinates, write `{owner}[{parts}]`{naming}; "
            f"for the positions, write `{owner}[{given.text}, ...]`",
        )


def _fixed_type(cx: Context, item: DType, sizes: list[Value]) -> Value:
    shape = tuple(promotion.constant_integer(cx, n, "the size of a fixed array") for n in sizes)
    shape += fixed_shape(item)
    extents.check_rank(cx, len(shape))
    for size in shape:
        if size < 1:
            raise cx.error(f"the size of a fixed array must be at least 1, but this is {size}")
    arrays.check_fixed_size(cx, shape, element_dtype(item))
    return fixed_dtype(element_dtype(item), shape)


def _tuple_item(cx: Context, owner: tuple[Value, ...], items: list[Value], store: bool) -> Value:
    if len(items) != 1:
        raise cx.error("a tuple takes one index")
    item, what = items[0], "the index of a tuple"
    if isinstance(item, slice):
        bounds = (item.start, item.stop, item.step)
        start, stop, step = (
            b if b is None else promotion.constant_integer(cx, b, what) for b in bounds
        )
        if step == 0:
            raise cx.error("a slice's step cannot be zero")
        return owner[start:stop:step]
    index = promotion.integer(cx, item, what)
    if not isinstance(index, ir.Const):
        return indexing.subscript(cx, arrays.as_array(cx, owner), items, store=store)
    if not -len(owner) <= index.value < len(owner):
        raise cx.error(f"the index {index.value} is out of bounds for a tuple of {len(owner)}")
    return owner[int(index.value)]


OF_ARRAYS: dict[str, Callable[[Context, Array], Value]] = {
    "shape": lambda cx, array: array.shape,
    "ndim": lambda cx, array: array.rank,
    "size": lambda cx, array: extents.product(cx, array.shape),
    "dtype": lambda cx, array: array.dtype,
    "T": lambda cx, array: manipulation.permute_dims(cx, array, tuple(range(array.rank))[::-1]),
    "mT": lambda cx, array: manipulation.moveaxis(cx, array, -1, -2),
}


def attribute(cx: Context, owner: Value, name: str) -> Value:
    if isinstance(owner, Record):
        if name not in owner.fields:
            raise cx.error(f"`{owner.name}` has no `{name}`", suggestion(name, owner.fields))
        return owner.fields[name]
    if isinstance(owner, int | float | complex) and name in ("real", "imag"):
        return owner.real if name == "real" else owner.imag
    if not (isinstance(owner, Place) or _is_number(owner)):
        raise cx.error(f"{describe(owner)} has no attribute `{name}`")
    if isinstance(owner, ir.Expr):
        owner = Place(owner, owner.type, getattr(owner, "name", ""), read_only=places.NOT_VARIABLE)
    dtype = owner.dtype if isinstance(owner, Place | Array) else promotion.typed(cx, owner).type
    element = computed(element_dtype(dtype))
    is_field = isinstance(element, Struct) and name in dict(element.fields)
    if name in OF_ARRAYS and not is_field:
        return OF_ARRAYS[name](cx, arrays.as_array(cx, owner))
    if name in ("real", "imag") and not members(element):
        value = places.load(cx, owner) if isinstance(owner, Place) else owner
        zero = build.filled(element, 0)
        return value if name == "real" else arrays.elementwise(cx, lambda _: zero, value)
    if isinstance(owner, Place) and not fixed_shape(dtype):
        return places.field(cx, owner, name)
    array = arrays.as_array(cx, owner)
    if not isinstance(element, Struct) and name not in ("real", "imag"):
        help = advice.for_method(name, cx.checker.visible_names(cx.frame.module))
        raise cx.error(f"an array has no attribute `{name}`", help or suggestion(name, OF_ARRAYS))
    return arrays.fields(cx, array, name)
