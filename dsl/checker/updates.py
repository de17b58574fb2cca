"""Assignments to places and arrays, and updates such as `+=`.

What an update becomes depends on who else can see its target:

    for i in parallel(n):
        t = x[i]
        t += 1              # private to the iteration: a load and a store
        total += t          # a variable from outside the loop: a reduction
        bins[k[i]] += t     # an array that iterations share: a scatter

A reduction gathers its operands in an accumulator, which `finish` applies to the variable after the
loop.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from .. import ir, syntax
from ..analysis.ownership import doubtful_loops
from ..analysis.races import touches_own_element
from ..ir import build, effects, walk
from ..types import Scalar, Type, is_integer, members, with_width
from . import (
    arrays,
    contraction,
    expressions,
    extents,
    handles,
    ordering,
    parameters,
    places,
    promotion,
    reductions,
    repeats,
    scalars,
    tallies,
    variables,
)
from .blocks import Block, Nest
from .context import Context
from .contraction import Product, Term
from .loose import is_literal
from .precision import computed, fixed, fixed_shape, stored
from .records import Accumulator
from .values import Array, Builtin, Def, Index, Local, Operator, Place, Value

_SCATTERS = ("add", "sub", "min", "max", "and", "or", "xor")
_FOLDS = (*_SCATTERS, "mul")
_MOST_COMPARED = 64  # the most IR nodes in a subscript that `_conflict` expands to compare


def is_outside(cx: Context, target: Place | Array) -> bool:
    """Whether the target is in a variable from outside the parallel loop."""
    if isinstance(target.root, Local):
        return target.root.nest is not cx.nest
    return tallies.is_kept(cx, target)


def is_shared(cx: Context, target: Place | Array) -> bool:
    return isinstance(target.root, ir.Buffer) and handles.is_shared(cx, target.root)


def is_scatter(cx: Context, target: Place | Array, op: Operator) -> bool:
    return op in _SCATTERS and is_shared(cx, target)


def _takes_arrays(cx: Context, op: Def) -> bool:
    return bool(parameters.dims_of(cx, op, op.node.params[0]))


def assign(cx: Context, target: Place | Array, value: Value) -> None:
    if isinstance(target, Array):
        _each(cx, target, value, None)
    else:
        variables.store(cx, target, value)


def update(cx: Context, target: Place | Array, op: Operator, value: Term) -> None:
    """`target = op(target, value)`."""
    places.require_writable(cx, target)
    tallies.note(cx, target, op)
    if isinstance(value, Product):
        return _add_product(cx, target, op, value)
    outside, scatter = is_outside(cx, target), is_scatter(cx, target, op)
    if isinstance(target.root, ir.Buffer) and not (isinstance(op, Def) or op in _FOLDS):
        outside = False
    by_item = isinstance(op, str) and op != "matmul"
    if isinstance(target, Array):
        if op == "matmul":
            return assign(cx, target, arrays.compute(cx, reductions.combine(cx, op, target, value)))
        _each(cx, target, value, op)
    elif fixed_shape(target.dtype) and by_item and is_shared(cx, target):
        _each(cx, places.items(cx, target), value, op)  # so that each item's update is atomic
    elif not (outside or scatter):
        variables.store(cx, target, reductions.combine(cx, op, places.load(cx, target), value))
    elif fixed_shape(target.dtype) and not (isinstance(op, Def) and _takes_arrays(cx, op)):
        _each(cx, places.items(cx, target), value, op)
    elif outside and isinstance(target.root, ir.Buffer):
        type, result = computed(target.dtype), _result(cx, target, op, value)
        with cx.gather():
            promotion.convert(cx, result, type)
        tallies.add(cx, target, *_operand(cx, op, value, type))
    elif outside:
        _fold(cx, target, op, value)
    else:
        assert isinstance(op, str)
        _scatter(cx, target, op, value)


def _add_product(cx: Context, target: Place | Array, op: Operator, product: Product) -> None:
    """`+=` or `-=` as an `fma`. A reduction or a scatter has no old value at hand, so it rounds."""
    scatter = is_scatter(cx, target, op)
    if is_outside(cx, target) or (scatter and isinstance(target, Array) and target.gather):
        return update(cx, target, op, product.value)
    if isinstance(target, Array) and arrays.is_array(product.value):
        extents.require_fit(cx, arrays.as_array(cx, product.value).shape, target.shape)
    with cx.gather() as plain:
        assign(cx, target, reductions.combine(cx, op, places.read(cx, target), product))
    if not scatter:
        return cx.splice(plain)
    with _unless_apart(cx, target, plain, fuses=True):
        update(cx, target, op, product.value)


def _as_updates(
    cx: Context, target: syntax.Expr, value: syntax.Expr
) -> list[tuple[Operator, syntax.Expr]]:
    """Reads `x = x + a - b` or `x = max(x, a)` as updates of `x`, each an operator and operand.

    The list is empty if the assignment has no such form.
    """
    if isinstance(value, syntax.Chain):
        ops: list[Operator] = [scalars.BINARY[op] for op in value.ops]
        operands, commutes = value.operands, value.ops != ("-",)
        if len({"add" if op == "sub" else op for op in ops}) > 1 or ops[0] not in _FOLDS:
            return []
    elif isinstance(value, syntax.Call) and not value.keywords and target in value.args:
        callee, operands = expressions.evaluate(cx, value.function), value.args
        if isinstance(callee, Builtin) and callee.name in ("min", "max", "minimum", "maximum"):
            ops, commutes = [callee.name[:3]] * (len(operands) - 1), True
        elif isinstance(callee, Def) and callee.node.decorators and len(operands) == 2:
            ops, commutes = [callee], parameters.reduction_of(cx, callee).commutative
        else:
            return []
    else:
        return []
    if operands[0] == target:
        return list(zip(ops, operands[1:], strict=True))
    return [(ops[0], operands[0])] if commutes and operands[1:] == (target,) else []


def try_update(cx: Context, node: syntax.Expr, value: syntax.Expr) -> bool:
    """In a parallel loop, checks an assignment as a reduction or a scatter, if it is one."""
    terms = [] if isinstance(node, syntax.Tuple) else _as_updates(cx, node, value)
    if not terms:
        return False
    with cx.gather() as block:
        target = expressions.locate(cx, node, store=True)
    if not isinstance(target, Place | Array):
        return False
    is_view = isinstance(target, Array) and target.is_view and not target.copies
    if is_view and isinstance(node, syntax.Name):  # the assignment rebinds the name
        return False
    tallies.note(cx, target, terms[0][0])
    shared = is_outside(cx, target) or is_scatter(cx, target, terms[0][0])
    if not (shared or (isinstance(node, syntax.Name) and tallies.may_need(cx, target))):
        return False
    cx.splice(block)
    if isinstance(target, Place) and ordering.has_effects(cx, value):
        target = places.pinned(cx, target)
    ops = [op for op, _ in terms]
    values = _operands(cx, ops[0], [operand for _, operand in terms])
    fuses = any(isinstance(value, Product) for value in values)
    several = len(terms) > 1 and not is_outside(cx, target)
    if several:
        values = [
            contraction.freeze(cx, v) if isinstance(v, Product) else variables.freeze(cx, v)
            for v in values
        ]
        with cx.gather() as plain:
            result = expressions.read(cx, target, node)
            for op, operand in zip(ops, values, strict=True):
                result = cx.shallow(reductions.combine(cx, op, result, operand))
            assign(cx, target, result)
        if not is_scatter(cx, target, ops[0]):
            cx.splice(plain)
            return True
        # One scatter per term keeps the order of the arithmetic, but rounds after each term.
        several = fuses or isinstance(target, Array) or _rounds_early(target, result)
    with _unless_apart(cx, target, plain, fuses) if several else nullcontext():
        for op, operand in zip(ops, values, strict=True):
            update(cx, target, op, contraction.rounded(operand) if several else operand)
    return True


def _operands(cx: Context, op: Operator, nodes: list[syntax.Expr]) -> list[Term]:
    """Evaluates the operands of one or more updates, of which `op` is the first."""
    symbol = scalars.SYMBOLS.get(op, "") if isinstance(op, str) else ""
    if not contraction.applies(cx, symbol):
        return [*expressions.operands(cx, nodes)]
    terms: list[Term] = []
    for k, node in enumerate(nodes):
        if ordering.has_effects(cx, node):
            terms = [expressions.hold(cx, term, nodes[k:]) for term in terms]
        terms.append(expressions.term(cx, node, symbol))
    return terms


# Whole arrays


def _each(cx: Context, target: Array, value: Value, op: Operator | None) -> None:
    """Sets or updates every element, reading the whole right side first."""
    places.require_writable(cx, target)
    source = arrays.as_array(cx, value)
    if source.loose and source.table is None and not source.loose.pending:
        type = promotion.meet(cx, target.type, source.loose.kind)
        literal = not source.rank and is_literal(source.item(()))
        source = source if literal else arrays.converted(cx, source, type)
    if not source.rank:
        source = arrays.as_array(cx, variables.freeze(cx, arrays.element(cx, source, ())))
    extents.require_fit(cx, source.shape, target.shape)

    def element(index: Index) -> Value:
        return arrays.element(cx, source, extents.spread(cx, index, target.shape, source.shape))

    picks = repeats.Picks.of(cx, target)
    differ = picks is not None and picks.varies(element)
    if op and target.gather and not (is_shared(cx, target) or is_outside(cx, target)):
        # As in NumPy, all the old values are read first.
        source, op = arrays.compute(cx, reductions.combine(cx, op, target, value)), None
    written: list[Place] = []

    def write(index: Index) -> None:
        item = element(index)
        written.append(place := target.place(index))
        if op:
            update(cx, place, op, item)
        else:
            variables.store(cx, place, item)

    body: repeats.Write = write
    # A scatter or a reduction combines every value, even where an index is repeated.
    takes_all = op is not None and (is_scatter(cx, target, op) or is_outside(cx, target))
    picks = None if takes_all else picks
    if picks and (op or (is_shared(cx, target) and picks.reads_target(element))):
        body = picks.by_search(write)
    searches = body is not write
    if target.fixed or not isinstance(target.root, ir.Buffer) or is_outside(cx, target):
        sizes = arrays.constant_shape(target.shape)
        if sizes is None:
            source = arrays.materialise(cx, source) if source.rank else source
            return arrays.one_by_one(cx, target.shape, body)
        if source.rank and not source.loose:
            source = arrays.stretched(cx, source, target.shape)
            if sizes and all(sizes):
                source = arrays.as_array(cx, arrays.pack(cx, source))
        return arrays.in_order(cx, sizes, body)
    each = arrays.for_each
    if picks and differ and not searches:
        if cx.nest is None:
            body = picks.by_table(write)
        elif cx.nest.is_group:
            each = arrays.one_by_one
    with cx.gather() as block:
        each(cx, target.shape, body)
    if target.rank and _conflict(cx, block, written[0], distinct=searches):
        source = arrays.materialise(cx, source)
        return each(cx, target.shape, body)
    cx.splice(block)


def _unguarded(node: ir.Node) -> ir.Node:
    return replace(node, guard=None) if isinstance(node, ir.Load | ir.Member) else node


def _conflict(cx: Context, block: Block, place: Place, distinct: bool) -> bool:
    """Whether the statements that write one element may read another element of the target.

    If so, as in `x[1:] = x[:-1]`, the right side needs a copy. `distinct` says that an element is
    written only once even if an index array names it twice.
    """
    loads = walk.find(block.stmts, ir.Load)
    near = [load for load in loads if handles.may_overlap(cx, load.buffer, place.root)]
    if not near:
        return False
    moving = set(walk.bound(block.stmts))
    values: dict[ir.Var, ir.Expr] = {}
    for let in walk.find(block.stmts, ir.Let) if distinct else ():
        value = walk.substitute(let.value, values)
        if is_integer(value.type) and walk.size(value) < _MOST_COMPARED:
            values[let.var] = walk.rewrite(value, _unguarded)

    def alike(a: str | ir.Expr, b: str | ir.Expr) -> bool:
        """Whether two subscripts are equal, or neither changes from one element to the next."""
        first, second = walk.substitute((a, b), values)
        return first == second or moving.isdisjoint(walk.names((a, b)))

    for load in near:
        pairs = list(zip(load.path, place.path, strict=False))
        if any(isinstance(a, str) and a != b for a, b in pairs):
            continue
        same = load.buffer is place.root and all(map(alike, load.index, place.index))
        covers = len(load.path) >= len(place.path) or all(isinstance(s, str) for s in place.path)
        if not (same and covers and all(alike(a, b) for a, b in pairs)):
            return True
    return False


# Reductions and scatters


def _result(cx: Context, place: Place, op: Operator, value: Value) -> Value:
    """The updated value, only for its type: no statement is emitted."""
    pending = isinstance(place.root, Local) and place.root.pending
    old: Value = ir.Var(computed(place.dtype), "old")
    if pending and not fixed_shape(place.dtype):
        old = pending
    with cx.gather():
        return reductions.combine(cx, op, old, value)


def _operand(cx: Context, op: Operator, value: Value, type: Type) -> tuple[Operator, ir.Expr]:
    """The operator and the operand in `type`. Subtracting is adding the negation."""
    if op in ("min", "max") and isinstance(value, ir.Expr) and isinstance(type, Scalar):
        wide = promotion.join(cx, value.type, type)
        if type.is_integer and wide is not type:
            value = _within(cx, str(op), cx.let(promotion.convert(cx, value, wide)), type)
    operand = promotion.convert(cx, value, type)
    if op == "sub":
        return "add", promotion.typed(cx, expressions.operate(cx, "neg", operand))
    return op, operand


def _within(cx: Context, op: str, value: ir.Expr, type: Scalar) -> ir.Expr:
    """Clamps an operand of `min` or `max` whose type is wider than the target's.

    For `min`, an operand above the target's range cannot be the result, so clamping it is harmless.
    One below the range would be the result and would not fit, so it fails a check. `max` is the
    mirror.
    """
    losing, winning = type.limits[::-1] if op == "min" else type.limits
    assert isinstance(value.type, Scalar)
    if cx.options.checks and winning not in value.type.limits:
        fits = build.op("ge" if op == "min" else "le", value, winning)
        cx.check(fits, f"the result of this `{op}` does not fit in {type}; give it a wider type")
    return build.op(op, value, losing)


def _scatter(cx: Context, place: Place, op: str, value: Value) -> None:
    assert isinstance(place.root, ir.Buffer)
    type, result = stored(place.dtype), _result(cx, place, op, value)
    with cx.gather():
        promotion.convert(cx, result, type)
    name, operand = _operand(cx, op, value, type)
    scatter = ir.Scatter(place.root, place.index, operand, str(name), place.path, place.guard)
    if members(type):
        operand = cx.let(operand)
        for part in ("real", "imag"):
            cx.emit(replace(scatter, value=build.member(operand, part), path=(*place.path, part)))
        return
    cx.emit(scatter)
    if _rounds_early(place, result):
        with cx.gather() as exact:
            variables.store(cx, place, reductions.combine(cx, op, places.load(cx, place), value))
        cx.revisions.precise[id(cx.block.stmts[-1])] = (
            cx.block.stmts[-1],
            place.root,
            tuple(exact.stmts),
        )


def _rounds_early(place: Place | Array, result: Value) -> bool:
    """Whether a scatter is less precise than a plain update, as for an f64 added to an f32.

    A scatter rounds the operand to the element's type first, and a plain update rounds only the
    result.
    """
    type = result.type if isinstance(result, ir.Expr | Array) else None
    floats = isinstance(type, Scalar) and promotion.level(type) >= 2
    element = ir.element_of(stored(place.dtype))
    return type is not None and floats and with_width(type) != with_width(element)


@contextmanager
def _unless_apart(
    cx: Context, target: Place | Array, plain: Block, fuses: bool = False
) -> Iterator[None]:
    """Emits scatters, which `keep_precision` replaces with `plain` if iterations cannot collide.

    `fuses` says that `plain` contracts a product.
    """
    assert isinstance(target.root, ir.Buffer)
    with cx.gather() as block:
        yield
    for inner in walk.find(block.stmts, ir.Scatter):
        cx.revisions.precise.pop(id(inner), None)
    for k, stmt in enumerate(block.stmts):
        cx.revisions.precise[id(stmt)] = stmt, target.root, () if k else tuple(plain.stmts)
    if fuses and not (isinstance(target, Array) and target.gather):
        cx.revisions.fusing.update(map(id, block.stmts))
    cx.block.stmts += block.stmts  # not spliced, so that nothing later uses their variables


def keep_precision(cx: Context, nest: ir.Nest) -> ir.Nest:
    """Turns scatters that round early into plain updates, if each iteration has its own elements.

    Such a scatter rounds its term to the element's type, or rounds a product that could be fused.
    """
    stmts = walk.find(nest, ir.Stmt) if cx.revisions.precise else ()
    found = [cx.revisions.precise[id(stmt)] for stmt in stmts if id(stmt) in cx.revisions.precise]
    if not found:
        return nest
    kernel = ir.Kernel("", tuple(walk.free(nest)), (nest,))
    own = {b for b in {buffer for _, buffer, _ in found} if touches_own_element(kernel, b)}
    plain = {id(stmt): block for stmt, buffer, block in found if buffer in own}
    # A product also fuses where an iteration has several elements, as `f[i, 0]` and `f[i, 1]`.
    fusing = [entry for entry in found if id(entry[0]) in cx.revisions.fusing]
    if fusing and not walk.holds(nest, ir.View):
        met = {
            buffer
            for loop in doubtful_loops((nest,), all_updates=True)
            for buffer, accesses in loop.accesses.items()
            if loop.apart(accesses) != build.TRUE
        }
        plain |= {id(stmt): block for stmt, buffer, block in fusing if buffer not in met}
    return walk.rewrite(nest, lambda node: plain.get(id(node), node))


def _is_computed(path: ir.Path) -> bool:
    return any(not isinstance(key, str | ir.Const) for key in path)


def _fold(cx: Context, place: Place, op: Operator, value: Value) -> None:
    """Adds an update of a variable from outside the parallel loop to the loop's reductions."""
    local, nest = place.root, cx.nest
    assert isinstance(local, Local) and nest is not None
    is_array = bool(fixed_shape(local.type or place.dtype))
    if not isinstance(op, Def) and op not in _FOLDS:
        if not (is_array and place.path):
            raise variables.outside(cx, local)
        return local.hint.mark("in_memory")
    result = _result(cx, place, op, value)
    whole = all(not isinstance(key, str) for key in place.path)
    if whole:
        variables.note_type(cx, local, result)
    local.hint.mark("several")
    if local.pending:
        return
    assert local.type is not None
    dtype = places.within(cx, Place(local, local.type, local.name), place.path).dtype
    with cx.gather():
        promotion.convert(cx, result, computed(dtype))
    op, operand = _operand(cx, op, value, computed(dtype))
    reducer = reductions.reducer(cx, op, computed(dtype))

    # A built-in operator can reduce a whole fixed array, so the last subscripts may be computed.
    split = len(place.path)
    while isinstance(reducer.op, str) and split and not isinstance(place.path[split - 1], str):
        split -= 1
    prefix, subscripts = place.path[:split], place.path[split:]
    own = set(nest.indices) <= set(subscripts)  # each iteration has its own element
    if is_array and (_is_computed(prefix) or own):
        return local.hint.mark("in_memory")
    if _is_computed(prefix):
        raise cx.error(f"this reduction into `{local.name}` needs constant subscripts")

    for other in cx.totals[nest].accumulators.values():
        clash = other.place.root is local and other.op != op
        if clash and any(effects.overlap(path, place.path) for path in other.paths):
            raise tallies.two_operators(cx, local.name, other.span, cx.span)
    key = (local, prefix, op)
    if key not in cx.totals[nest].accumulators:
        target = places.within(cx, Place(local, local.type, local.name), prefix)
        if subscripts:
            assert isinstance(reducer.op, str)
            type = fixed(reducer.type, fixed_shape(target.dtype))
            reducer = ir.Reducer(reducer.op, build.identity(reducer.op, type))
        name = "_".join([local.name, *(key for key in prefix if isinstance(key, str)), "all"])
        reduction = ir.Reduction(ir.Var(reducer.type, name), reducer)
        cx.totals[nest].accumulators[key] = Accumulator(target, op, reduction, cx.span)
    accumulator = cx.totals[nest].accumulators[key]
    accumulator.paths.append(place.path)
    guard = place.guard if subscripts else None
    cx.emit(ir.Fold(accumulator.reduction.var, operand, subscripts, guard))


def finish(cx: Context, nest: Nest) -> None:
    """After a parallel loop, updates each reduced variable with its reduction's total."""
    for accumulator in cx.totals[nest].accumulators.values():
        local, total = accumulator.place.root, accumulator.reduction.var
        assert isinstance(local, Local) and local.type is not None
        if local in cx.totals[nest].reads:
            if fixed_shape(local.type) and any(map(_is_computed, accumulator.paths)):
                local.hint.mark("in_memory")  # in the next pass, these updates are scatters
            message = f"this parallel loop reduces `{local.name}`, so it cannot also read it"
            help = (
                f"the reduction is on line {accumulator.span.line}; its result comes after the loop"
            )
            cx.errors.append(cx.error(message, help, cx.totals[nest].reads[local]))
            continue
        cx.known.homes[total] = cx.block
        with cx.at(accumulator.span):
            update(cx, accumulator.place, accumulator.op, total)
