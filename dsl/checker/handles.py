"""Array names that are rebound in a loop or an `if`, so that their array is known only at run time.

    for _ in range(steps):
        new[1:-1] = old[:-2] + old[2:]
        old, new = new, old

Each such name gets a handle: a buffer with no memory of its own, which an `ir.View` points at the
name's present array.

The assignment above needs no temporary copy, provided that `old` and `new` never share memory. That
holds while each handle is given only buffers that no handle has had, or the handles swap. Any other
rebinding marks the body "tangled", and `may_overlap` then assumes the worst.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from .. import ir
from ..ir import build, walk
from ..ir.poly import Poly
from ..types import I64, may_match
from . import arrays, extents
from .context import Context
from .frame import Frame
from .hints import Hint
from .precision import stored
from .records import Storage
from .values import Array, Handle, Index, Place, Value

_COPY_HELP = "make it an array of its own first, with `copy(...)`"


def _apart(storage: Storage) -> Frame | None:
    """The frame that a handle belongs to, unless two of that frame's handles may share memory."""
    frame = storage.frame if storage.hint else None
    return frame if frame and "tangled" not in frame.hints["<arrays>"] else None


def may_overlap(cx: Context, a: object, b: object) -> bool:
    if a is b or not (isinstance(a, ir.Buffer) and isinstance(b, ir.Buffer)):
        return a is b
    first, second = cx.storage[a], cx.storage[b]
    if not may_match(a.type, b.type) or not (first.handle or second.handle):
        return False
    if _apart(first) and _apart(first) is _apart(second):
        return False
    frame, other = (_apart(first), b) if not second.handle else (_apart(second), a)
    if frame is None or cx.storage[other].handle:
        return True
    return any(may_overlap(cx, source, other) for source in frame.claims.buffers)


def _claim(cx: Context, handle: Handle, source: ir.Buffer) -> None:
    """Records that a handle now points at `source`, and notices if handles may share memory."""
    frame, storage = cx.frame, cx.storage[source]
    if frame.claims.swapping or source is handle.buffer:
        return
    again = frame.flow.loops and not (storage.allocated and storage.block.home is cx.block)
    taken = storage.frame is frame or any(may_overlap(cx, source, b) for b in frame.claims.buffers)
    if not (again or taken):
        frame.claims.buffers.append(source)
    elif frame.claims.version in (-1, frame.hints.version):
        # A mark is never cleared, so only a pass that has learned no other hint so far may set it.
        frame.hints["<arrays>"].mark("tangled")


def is_swap(targets: Sequence[object], values: Sequence[Value]) -> bool:
    """Whether assigning these values to these handles only reorders their arrays."""
    buffers = {target.buffer for target in targets if isinstance(target, Handle)}
    roots = {value.root for value in values if isinstance(value, Array) and value.is_view}
    return len(buffers) == len(targets) and buffers == roots


def snapshot(cx: Context, array: Array) -> Array:
    """A view that stays on its storage even if the name that it came from is rebound."""
    root = array.root
    if not isinstance(root, ir.Buffer) or (hint := cx.storage[root].hint) is None:
        return array
    buffer = replace(root)
    cx.storage[buffer] = replace(cx.storage[root], hint=None, shared="shared" in hint)
    steps = build.unit_steps(root.rank)
    cx.emit(ir.Declare(buffer))
    cx.emit(ir.View(buffer, root, cx.storage[root].shape, (extents.ZERO,) * root.rank, steps))
    return replace(array, root=buffer, item=lambda index: replace(array.place(index), root=buffer))


def is_shared(cx: Context, buffer: ir.Buffer) -> bool:
    """Whether other iterations of an enclosing parallel loop can reach the buffer."""
    storage, nest = cx.storage[buffer], cx.nest
    if nest and (storage.shared or (storage.hint and "shared" in storage.hint)):
        return True
    while nest is not None and nest is not storage.nest:
        if nest.hint is not None and not nest.serial:
            return True
        nest = nest.outer
    return False


def _window(cx: Context, array: Array) -> tuple[Place, Index, tuple[Index, ...]]:
    """A view's place, its first element's subscripts, and their steps along each of its axes."""
    axes = tuple(ir.Var(I64, "axis") for _ in array.shape)
    with cx.gather() as block:
        place = array.place(axes)
    origin, columns = [], []
    for subscript in place.index:
        rest, slopes = Poly.of(subscript), []
        for axis in axes:
            slope, rest = rest.split(axis) or (Poly.atom(axis), rest)
            slopes.append(slope.expr())
        origin.append(rest.expr())
        columns.append(slopes)
    steps = tuple(tuple(column[k] for column in columns) for k in range(len(axes)))
    if block.stmts or set(axes) & set(walk.names((*origin, steps, place.path, place.guard))):
        raise cx.error(
            "a name that is rebound in a loop or an `if` cannot hold this view", _COPY_HELP
        )
    return place, tuple(origin), steps


def declare(cx: Context, name: str, array: Array, hint: Hint) -> Handle:
    place, _, _ = _window(cx, array)
    assert isinstance(place.root, ir.Buffer)
    buffer, block = ir.Buffer(name, place.root.type, array.rank), cx.frame.names.base
    sizes = tuple(ir.Var(I64, f"{name}_size") for _ in array.shape)
    for declaration in (ir.Declare(buffer), *map(ir.Declare, sizes)):
        cx.emit(declaration, block)
    cx.storage[buffer] = Storage(
        array.shape, block, cx.nest, handle=True, hint=hint, frame=cx.frame
    )
    return Handle(buffer, array.dtype, place.path, sizes, block, hint)


def is_new(cx: Context, array: Array) -> bool:
    """Whether this array was just allocated and has no name, so nothing else can refer to it."""
    return not array.name and isinstance(array.root, ir.Buffer) and cx.storage[array.root].allocated


def _sized_early(cx: Context, handle: Handle, array: Array) -> Array:
    """Copies a view of a new buffer whose size is not known where the handle is declared.

    In a nest, the pass `lifetimes` moves the allocation up to that declaration.
    """
    assert isinstance(array.root, ir.Buffer)

    def known(shape: Index) -> bool:
        return all(cx.visible(extent, handle.block.home.depth) for extent in shape)

    late = known(array.shape) and not known(cx.storage[array.root].shape)
    if cx.nest and late and is_new(cx, array):
        return arrays.materialise(cx, array, handle.buffer.name)
    return array


def point(cx: Context, handle: Handle, array: Array, first: bool) -> Array:
    """Points the handle at a view. `first` says that the name is not bound at this point."""
    array = _sized_early(cx, handle, array)
    place, origin, steps = _window(cx, array)
    assert isinstance(place.root, ir.Buffer)
    types = [(place.root.type, handle.buffer.type), (stored(array.dtype), stored(handle.dtype))]
    alike = all(may_match(*pair) for pair in types) and place.path == handle.path
    if not alike or array.rank != handle.buffer.rank:
        message = f"`{handle.buffer.name}` is rebound to an array of another type, rank or layout"
        raise cx.error(message, _COPY_HELP)
    if place.guard is not None:
        cx.check(place.guard, "this view is out of bounds", kind="bounds")
    if array.read_only:
        handle.hint.mark("read_only")
    if is_shared(cx, place.root):
        handle.hint.mark("shared")
    _claim(cx, handle, place.root)
    cx.emit(ir.View(handle.buffer, place.root, array.shape, origin, steps))
    if first:
        handle.shapes.append(array.shape)
        for size, extent in zip(handle.sizes, array.shape, strict=True):
            cx.emit(ir.Assign(size, extent))
    return _view(cx, handle, array.shape)


def rejoin(cx: Context, handle: Handle) -> Array:
    """The handle's array after the branches that bound it have met."""
    shape = []
    for axis, size in enumerate(handle.sizes):
        extent, *others = {seen[axis]: None for seen in handle.shapes}
        if others or not cx.visible(extent):
            extent = cx.let(size, size.name)
            cx.known.sizes.add(extent)
        shape.append(extent)
    return _view(cx, handle, tuple(shape))


def _view(cx: Context, handle: Handle, shape: Index) -> Array:
    buffer, why = handle.buffer, None
    if "read_only" in handle.hint:
        why = "it may be bound to an array that is not marked `mut`"
    cx.storage[buffer].shape = shape

    def item(index: Index) -> Place:
        return Place(buffer, handle.dtype, buffer.name, index, handle.path, read_only=why)

    return Array(shape, handle.dtype, item, buffer.name, buffer, why)
