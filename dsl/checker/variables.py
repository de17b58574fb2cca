"""Local names: their types, and how their values are held in the IR.

A name that is assigned only within one stretch of straight-line code gets a new `Let` each time:

    a = x[0]            a_1 = x[0]
    a = a * 2           a_2 = a_1 * 2

A name that is assigned in a loop or an `if`, and is bound outside it or used after it, is mutable.
It becomes one declared variable or, for an array, one handle (see `handles.py`). A name has one
type, the common type of all the values assigned to it. Both facts come to light only at a later
assignment, so they are kept in the name's hint for the next pass.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import takewhile

from .. import ir
from ..ir import build
from ..types import BOOL, F16, F32, F64, I64, U64, Scalar, Type, is_integer, may_match, untyped
from . import arrays, extents, handles, places, promotion
from .context import Context
from .frame import Merged, Scope
from .hints import Hint
from .loose import Weak, is_loose, is_pending, placeholder
from .precision import Soft, fixed, fixed_shape, stored
from .refusals import Refusal
from .values import POISON, Array, Local, Parallel, Place, Range, Value, describe, is_constant


def _parts(local: Local) -> list[Local]:
    nested = local.parts if isinstance(local.value, tuple) else ()
    return [local, *(part for item in nested for part in _parts(item))]


def lookup(cx: Context, name: str) -> Local | Place | Array | None:
    """What a name is bound to. A place or an array is what a `mut` parameter stands for."""
    binding = cx.frame.lookup(name)
    if isinstance(binding, Merged):
        for part in _parts(binding.stand_in):
            make_mutable(part)
        return binding.stand_in
    return binding


def merge(cx: Context, branches: list[Scope]) -> None:
    """Binds the names that all the branches which reach this point have bound."""
    for name in {name: None for branch in branches for name in branch}:
        if not all(name in branch for branch in branches):
            continue
        first = branches[0][name]
        if isinstance(first, Local) and "mutable" not in first.hint:
            first = Merged(first)
        elif isinstance(first, Local):
            rejoin(cx, first)
        cx.frame.names.scopes[-1][name] = first


def preset(cx: Context, local: Local) -> bool:
    """Zeroes a variable before a loop that is sure to assign it, as the IR cannot know that.

    It returns False for an array name, which cannot be given a value this way.
    """
    for part in _parts(local):
        if part.var is not None:
            cx.emit(ir.Assign(part.var, build.filled(part.var.type, 0)))
    return not any(part.handle for part in _parts(local))


def rejoin(cx: Context, local: Local) -> None:
    """After branches have met, makes an array name refer to its handle."""
    for part in _parts(local):
        if part.handle:
            array, old = handles.rejoin(cx, part.handle), part.value
            if isinstance(old, Array) and old.spilled and arrays.constant_shape(array.shape):
                array = replace(array, spilled=True, copies=old.copies)
            else:
                cx.storage[part.handle.buffer].local = None
            part.value = replace(array, element_rank=getattr(old, "element_rank", 0))


# Types


def _note(cx: Context, local: Local, value: Value, first: bool) -> None:
    """Adds a value to those that decide the variable's type."""
    hint = local.hint
    if hint.declared:
        return
    before = hint.typed, hint.literal, hint.untyped
    sort = promotion.sort_of(cx, value)
    sort = BOOL if sort is bool else sort
    if first and "several" not in hint:
        hint.typed = hint.literal = None
    if hint.typed is None and hint.literal is None:
        hint.counts = sort is int
        hint.untyped = isinstance(sort, type) and local.key == (local.name, cx.frame.names.owner)
        hint.shape = _shape(value)
    hint.untyped |= isinstance(sort, Scalar) and sort.is_integer and sort.bits > 8
    try:
        if isinstance(sort, type):
            literal = max(sort, hint.literal or sort, key=promotion.level)
            promotion.meet(cx, hint.typed, literal)
            hint.literal = literal
        else:
            typed = promotion.join(cx, hint.typed or sort, sort)
            promotion.meet(cx, typed, hint.literal)
            hint.typed = typed
    except Refusal as refusal:
        reason = refusal.diagnostics[0]
        message = f"`{local.name}` has one type, but {reason.message}"
        raise cx.error(message, reason.help or "give the new value another name") from None
    if before != (hint.typed, hint.literal, hint.untyped) and "several" in hint:
        hint.owner.version += 1


def _shape(value: Value) -> tuple[int, ...]:
    if isinstance(value, Array):
        return arrays.constant_shape(value.shape) or ()
    return fixed_shape(value.type) if isinstance(value, ir.Expr) else ()


def _refresh(cx: Context, local: Local) -> Type:
    """Gives the local the type that its hint now implies."""
    hint = local.hint
    local.pending = None
    if hint.declared:
        local.type = hint.declared
    else:
        element = promotion.meet(cx, hint.typed, hint.literal)
        counts = hint.counts and isinstance(element, Scalar) and element.is_integer
        element = I64 if counts and element is not U64 else element
        whole = not isinstance(hint.typed, Scalar) or promotion.level(hint.typed) < 2
        open = (counts and element is not U64) or (whole and element != hint.typed)
        hint.pending = open and "several" in hint and "settled" not in hint
        if hint.pending and hint.literal:
            local.pending = placeholder(hint.literal)
        if hint.untyped:
            element = untyped(F32 if element is F16 else element)
        local.type = fixed(element, hint.shape)
    if local.integer:
        local.value, local.integer = promotion.convert(cx, local.value, local.type), False
    if not isinstance(local.value, ir.Expr) or local.value.type != local.type:
        local.value = ir.Var(local.type, local.name)  # a stand-in, until it is assigned
    return local.type


def note_type(cx: Context, local: Local, value: Value) -> None:
    """Records that the variable, or an element of it, is assigned a value like this."""
    local.hint.mark("several")
    _note(cx, local, value, first=False)
    _refresh(cx, local)


# Reading


def locate(cx: Context, local: Local, store: bool = False) -> Value:
    """The local as a place if it holds a typed value, else its value."""
    if local.value is POISON:
        raise Refusal
    if isinstance(local.value, tuple):
        parts = (locate(cx, part) for part in local.parts)
        return tuple(places.load(cx, p) if isinstance(p, Place) else p for p in parts)
    if local.memory:
        return local.memory
    if store and local.type is None and not local.const and _is_value(local.value):
        local.hint.mark("several")
        _refresh(cx, local)
    if local.type is None:
        return local.value
    return Place(local, local.type, local.name, read_only=local.read_only)


# Writing


def _is_value(value: Value) -> bool:
    if isinstance(value, Array):
        return value.fixed or (value.rank == 0 and not value.is_view)
    return isinstance(value, ir.Expr) or is_loose(value)


def freeze(cx: Context, value: Value, name: str = "") -> Value:
    """Computes a value now, so that later writes cannot change it. A view stays a view."""
    if isinstance(value, tuple):
        return freeze_all(cx, value)
    if isinstance(value, Array):
        if value.table is not None or (value.loose and value.loose.pending and value.fixed):
            return value
        if value.is_view and not value.copies:
            return handles.snapshot(cx, value)
        if not _is_value(value):
            return replace(arrays.materialise(cx, value, name), name="")
    if isinstance(value, Array | ir.Expr) or (isinstance(value, Weak) and not value.pending):
        return cx.let(promotion.typed(cx, value), name or "t")
    return value


def freeze_all(cx: Context, values: Sequence[Value]) -> tuple[Value, ...]:
    return tuple(freeze(cx, value) for value in values)


def apart(cx: Context, items: tuple[Value, ...]) -> tuple[Value, ...]:
    """Copies a spilled fixed array that occurs twice in a tuple, since each is its own value."""
    roots = [item.root if isinstance(item, Array) and item.spilled else None for item in items]
    return tuple(
        freeze(cx, item) if isinstance(root, ir.Buffer) and root in roots[:k] else item
        for k, (item, root) in enumerate(zip(items, roots, strict=True))
    )


def create(cx: Context, name: str, key: Hashable = None) -> Local:
    """A local for a name that is not bound here. A mutable one is the same in every branch."""
    frame = cx.frame
    key = (key or name, frame.names.owner)
    hint, earlier = frame.hints[key], frame.names.locals.get(key)
    if earlier:
        hint.mark("several")
    if earlier is None or "mutable" not in hint:
        frame.names.locals[key] = Local(name, key, hint, cx.stretch, cx.nest)
    return frame.names.locals[key]


def declare_type(cx: Context, name: str, type: Type) -> None:
    binding = cx.frame.lookup(name)
    hint = (
        binding.hint if isinstance(binding, Local) else cx.frame.hints[name, cx.frame.names.owner]
    )
    if hint.declared not in (None, type):
        raise cx.error(f"`{name}` was already declared as {hint.declared}")
    if hint.declared is None and "several" in hint:
        hint.owner.version += 1
    hint.declared = type


def define(cx: Context, name: str, value: Value, const: bool = False) -> Local:
    local = create(cx, name)
    local.const = const
    cx.frame.names.scopes[-1][name] = local
    cx.frame.names.gone[name] = "it may not have been assigned yet"
    put(cx, local, value, first=True)
    return local


def define_array(cx: Context, name: str, array: Array) -> None:
    """Binds an array parameter, which is not copied even if it is lazy."""
    local = cx.frame.names.scopes[-1][name] = create(cx, name)
    if "mutable" in local.hint:
        put(cx, local, array, first=True)
    else:
        local.value = replace(array, name=array.name if cx.frame.site else name, copies=False)


def as_result(cx: Context, value: Value) -> ir.Expr:
    """Converts one of a function's several results to the common type of them all."""
    local = create(cx, "result", "<result>")
    local.hint.mark("several")
    _note(cx, local, value, first=False)
    local.hint.counts = False
    type = _refresh(cx, local)
    return ir.Var(type, "placeholder") if local.pending else promotion.convert(cx, value, type)


def define_index(cx: Context, name: str, index: ir.Expr) -> None:
    """Binds a loop's index. Unless the name is mutable, its other uses do not affect its type."""
    hint = cx.frame.hints[name, cx.frame.names.owner]
    if "mutable" in hint:
        define(cx, name, index)
    else:
        key = (name, cx.frame.names.owner)
        cx.frame.names.scopes[-1][name] = Local(
            name, key, hint, cx.stretch, cx.nest, index, index.type
        )
        cx.frame.names.gone[name] = "its loop may not have run"


def assign(cx: Context, name: str, value: Value) -> None:
    local = cx.frame.lookup(name)
    if isinstance(local, Local):
        return rebind(cx, local, value)
    for loop in takewhile(lambda loop: not loop.parallel, reversed(cx.frame.flow.loops)):
        # The loop's next iteration would read the module's value again, not the one assigned here.
        if name in cx.frame.names.outer_reads[loop.first_read :]:
            message = f"this loop reads the constant or uniform `{name}`, so it cannot assign to it"
            raise cx.error(message, "copy it into a variable before the loop")
    define(cx, name, value)


def outside(cx: Context, local: Local) -> Refusal:
    message = f"`{local.name}` is from outside this parallel loop, so it cannot be assigned here"
    help = "only a reduction can change it: `+=`, `-=`, `*=`, `&=`, `|=`, `^=`, or `x = op(x, e)` "
    return cx.error(message, help + "with `min`, `max` or a `@reduction`")


def rebind(cx: Context, local: Local, value: Value) -> None:
    if local.nest is not cx.nest:
        raise outside(cx, local)
    if local.value is POISON:
        return put(cx, local, value, first=True)
    if local.stretch is not cx.stretch:
        local.hint.mark("mutable")
    if not (local.const and is_constant(value)):
        local.hint.mark("several")
    put(cx, local, value, first=False)


def put(cx: Context, local: Local, value: Value, first: bool) -> None:
    """Gives a local a value. `first` says that the name is not bound at this point."""
    mutable = "mutable" in local.hint
    old = local.value if mutable or not first else POISON
    local.read_only = None
    holds_array = isinstance(old, Array) and not _is_value(old) and not local.memory
    holds_value = local.hint.declared is not None or local.memory or _is_value(old)
    stays_constant = local.const and not mutable and is_constant(value)
    if value is POISON or (stays_constant and not isinstance(value, tuple)):
        local.value, local.type = value, None
    elif isinstance(value, tuple) and not holds_value:
        _put_tuple(cx, local, value, old, first)
    elif holds_array or (isinstance(value, Array) and not _is_value(value) and not holds_value):
        _put_array(cx, local, value, old, first)
    elif holds_value or (_is_value(value) and (old is POISON or not mutable)):
        _put_value(cx, local, value, first)
    elif isinstance(value, Range | Parallel):
        raise cx.error("`range` and `parallel` belong in a `for` statement")
    elif mutable and old is not POISON and value is not old:
        raise cx.error(f"`{local.name}` cannot become {describe(value)} at run time")
    else:
        local.value = value


def _put_tuple(
    cx: Context, local: Local, value: tuple[Value, ...], old: Value, first: bool
) -> None:
    mutable = "mutable" in local.hint
    if mutable and old is not POISON and not (isinstance(old, tuple) and len(old) == len(value)):
        raise cx.error(f"`{local.name}` cannot become {describe(value)} at run time")
    parts = []
    for k, item in enumerate(value if first else freeze_all(cx, value)):
        if mutable:
            key = local.key, k
            cx.frame.hints[key, cx.frame.names.owner].mark("several", "mutable")
            part = create(cx, local.name, key)
        else:
            part = Local(local.name, None, Hint(cx.frame.hints), cx.stretch, cx.nest)
        put(cx, part, item, first or not mutable)
        parts.append(part)
    local.value, local.parts = value, tuple(parts)


def _put_value(cx: Context, local: Local, value: Value, first: bool) -> None:
    hint, local.integer = local.hint, False
    if isinstance(value, tuple):
        value = arrays.from_items(cx, value)
    if isinstance(value, Array):
        value = arrays.tabulated(cx, value) if value.rank else arrays.element(cx, value, ())
    if not first and local.type and not hint.declared and not hint.typed and not hint.literal:
        _note(cx, local, local.value, first=True)  # a loop's index
    if isinstance(value, Array) and not value.fixed and not (hint.shape or hint.declared):
        raise cx.error(f"`{local.name}` holds a single value, but this is {describe(value)}")
    _note(cx, local, value, first)
    if not hint.declared and "several" not in hint:
        sample = value.loose if isinstance(value, Array) else value
        if (is_constant(value) and is_loose(sample)) or is_pending(sample):
            local.value, local.type = value, None
            return
    elif _shape(value) != hint.shape and not hint.declared and _is_value(value):
        raise cx.error(f"`{local.name}` has one type, so it cannot also hold {describe(value)}")
    type = _refresh(cx, local)
    if local.pending:
        return
    # A float could round a 64-bit integer, so straight-line code keeps the integer for now.
    if isinstance(value, ir.Expr) and value.type in (I64, U64) and not is_integer(type):
        if "mutable" not in hint and not hint.declared:
            local.value, local.type, local.integer = cx.let(value, local.name), value.type, True
            return
    value = promotion.convert(cx, value, type)
    if "in_memory" in hint:
        _put_in_memory(cx, local, value)
    elif "mutable" not in hint:
        local.value = cx.let(value, local.name)
    else:
        if local.var is None or local.var.type != type:
            local.var = ir.Var(type, local.name)
            cx.emit(ir.Declare(local.var), cx.frame.names.base)
        cx.emit(ir.Assign(local.var, value))
        local.value = local.var


def _put_in_memory(cx: Context, local: Local, value: ir.Expr) -> None:
    source = arrays.as_array(cx, value)
    if local.memory is None:
        with cx.gather(cx.frame.names.base):
            memory = arrays.allocate(cx, source.shape, source.dtype, local.name)
        local.memory = replace(memory, copies=True, spilled=True)
        assert isinstance(memory.root, ir.Buffer)
        cx.storage[memory.root].local = local
    target, first = local.memory, value
    while isinstance(first, ir.Const) and fixed_shape(first.type):
        if len(set(map(repr, first.value))) > 1:
            break
        first = build.member(first, 0)
    if not fixed_shape(first.type):  # all its elements are alike, so no table is needed
        source = arrays.stretched(cx, arrays.as_array(cx, first), source.shape)
    arrays.fill(cx, target, source)


def _narrows(cx: Context, local: Local, array: Array) -> bool:
    """Whether a new f64 array must be stored as f32, because it swaps with a mixed `real` one."""
    lent = array.is_view and not array.copies
    if lent and local.handle and {local.handle.dtype, array.dtype} == {F64, Soft()}:
        local.hint.mark("narrow")
    if "narrow" not in local.hint or array.dtype is not F64:
        return False
    if lent and not handles.is_new(cx, array):
        if isinstance(lender := cx.frame.lookup(array.name), Local):
            lender.hint.mark("narrow")
        return False
    return True


def _can_take(cx: Context, array: Array) -> bool:
    """Whether a spilled fixed array can take over this array's buffer, with no copy."""
    if not (isinstance(array.root, ir.Buffer) and handles.is_new(cx, array)):
        return False
    return arrays.constant_shape(cx.storage[array.root].shape) is not None


def _put_array(cx: Context, local: Local, value: Value, old: Value, first: bool) -> None:
    if not arrays.is_array(value) or not (old is POISON or isinstance(old, Array)):
        help = (
            f"to fill an array, write `{local.name}[...] = ...`" if arrays.is_array(old) else None
        )
        raise cx.error(f"`{local.name}` cannot become {describe(value)}", help)
    array = arrays.as_array(cx, value)
    dtype = local.handle.dtype if local.handle else array.dtype
    if not first and isinstance(old, Array):
        dtype = old.dtype if array.loose or array.type != old.type else dtype
        if not (array.loose or may_match(array.type, old.type)) or array.rank != old.rank:
            message = f"`{local.name}` is {describe(old)}, so it cannot become {describe(array)}"
            raise cx.error(message, "a name can be rebound only to the same type and shape")
        equal = [extents.same(cx, *pair) for pair in zip(old.shape, array.shape, strict=True)]
        text = f"`{local.name}` has shape {{}}, so it cannot be rebound to shape {{}}"
        extents.require(cx, equal, text, old.shape, array.shape)
        array = replace(array, shape=old.shape)
    # If a name's first array acts as a fixed one, the name is a value and shares no memory.
    spilled = old.spilled if isinstance(old, Array) else array.spilled
    spilled = spilled and arrays.constant_shape(array.shape) is not None
    alone = spilled and not cx.frame.module.prelude
    if alone and not array.spilled and not _can_take(cx, array):
        array = replace(array, copies=True)
    element_rank = max(array.element_rank, old.element_rank if isinstance(old, Array) else 0)
    narrows = _narrows(cx, local, array)
    if narrows or not array.is_view or array.copies:
        dtype = Soft() if narrows else dtype
        array = replace(arrays.materialise(cx, array, local.name, dtype), name="")
    if "mutable" not in local.hint:
        array = replace(handles.snapshot(cx, array), name=local.name)
    else:
        local.handle = local.handle or handles.declare(cx, local.name, array, local.hint)
        array = handles.point(cx, local.handle, array, first)
    copies = alone and not array.read_only
    local.value = replace(array, spilled=spilled, copies=copies, element_rank=element_rank)
    if local.value.copies and local.key is not None:
        assert isinstance(array.root, ir.Buffer)
        cx.storage[array.root].local = local


def make_mutable(local: Local) -> None:
    local.hint.mark("several", "mutable")


def store(cx: Context, place: Place, value: Value) -> None:
    """Assigns to a variable, to a part of one, or to a place in a buffer."""
    places.require_writable(cx, place)
    if not isinstance(local := place.root, Local):
        return places.store(cx, place, value)
    if not place.path:
        return rebind(cx, local, value)
    make_mutable(local)
    is_item = not isinstance(place.path[-1], str) and len(place.path) == len(local.hint.shape)
    if is_item and local.hint.typed is None and local.hint.literal:
        note_type(cx, local, value)
    if local.nest is not cx.nest:
        if not fixed_shape(local.type or BOOL):
            raise outside(cx, local)
        local.hint.mark("in_memory", "stored")
    elif local.var is not None and not local.pending:
        value = promotion.convert(cx, value, stored(place.dtype))
        cx.emit(ir.Assign(local.var, value, place.path, place.guard))
