"""Keeps each thread's stack frame small, by moving its largest values to scratch.

A fixed array may be 16 MB, and as a C variable it would lie on the stack. A CPU driver crashes when
the stack is full, and a GPU refuses the launch. This pass runs after the schedule, when every
variable belongs to one thread. It rewrites an entry point whose frame is too large:

1. Helpers that hold large values are inlined, since a function has no scratch of its own.
2. Large values are built, selected and copied one part at a time, so that C needs no temporaries.
3. Each large variable or private array moves to the thread's own slot of a scratch buffer.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any

from ...dsl import ir
from ...dsl.ir import build, walk
from ...dsl.types import BOOL, I64, Fixed, Scalar, Type, members
from .. import low
from ..common.footprint import with_callees
from ..common.simplify import map_blocks, map_own, prune
from ..low import Memory
from .context import Context, Slotted

_FRAME_BYTES = {"gpu": 2**16, "cpu": 2**20}
_LEAST_MOVED = 512  # bytes; smaller values are not counted, since the C compiler reuses their room
_COPIES = 32  # about how many copies of a reduction's value a schedule keeps in one thread
# With a frame of more than this many bytes, even one full group would need too much scratch.
_SMALL_GROUPS_FROM = 2**20
_WARP = 32
# Stands for the frames in `Context.slotted`, before they are known. It is never allocated.
_RESERVED = Memory("frame", BOOL, 1, "global")


def reserve(context: Context, body: ir.Block, *, has_groups: bool) -> None:
    """Estimates the frame early, so that fewer threads are launched if they need scratch."""
    reduced = sum(_size(reduction.var.type) for reduction in walk.find(body, ir.Reduction))
    size = sum(_frame(body)) + _COPIES * reduced
    if size > _FRAME_BYTES[context.target.schedule]:
        context.slotted.append(Slotted(_RESERVED, build.index(size), per_thread=True))
    if size > _SMALL_GROUPS_FROM and not has_groups:
        threads = min(context.target.group_limit, _WARP)
        context.target = replace(context.target, group_limit=threads)


def fit(context: Context, body: ir.Block) -> ir.Block:
    """Moves the largest values of an entry point to scratch, until the rest fit on the stack."""
    limit = _FRAME_BYTES[context.target.schedule]
    if sum(_frame(body)) <= limit:
        return body
    body = prune(_Splitter().block(body))
    sizes = sorted(_frame(body))
    moved = [size for size, total in zip(sizes, accumulate(sizes), strict=True) if total > limit]
    return _to_scratch(context, body, moved[0]) if moved else body


def _size(type: Type) -> int:
    return type.dtype.itemsize


def _held(node: ir.Node) -> int:
    """The bytes of stack that a node may need."""
    match node:
        case ir.Let(var=ir.Var(type=type)) | ir.Declare(name=ir.Var(type=type)):
            return _size(type)
        case ir.Alloc(buffer=Memory(space="private") as memory):
            return _size(memory.type) * int(build.value_of(node.shape[0]))
        case ir.Call():
            return max(_size(expr.type) for expr in (node, *node.args))
        case ir.Store(value=ir.Make() | ir.Select() | ir.Const() as value):
            return _size(value.type)
        case ir.Member(value=ir.Make() | ir.Select() as value):
            return _size(value.type)
    return 0


def _frame(body: ir.Block) -> Iterator[int]:
    """The sizes of the values that are large enough to move, in `body` and in its helpers."""
    code = with_callees(body)
    holders: Any = (ir.Let, ir.Declare, ir.Alloc, ir.Call, ir.Store, ir.Member)
    return (size for size in map(_held, walk.find(code, holders)) if size >= _LEAST_MOVED)


def _is_large(expr: ir.Expr) -> bool:
    return not isinstance(expr.type, Scalar) and _size(expr.type) >= _LEAST_MOVED


def _needs_statements(node: ir.Node) -> bool:
    if isinstance(node, ir.Call):
        return _held(node) >= _LEAST_MOVED or any(_frame(node.function.body))
    return isinstance(node, ir.Make | ir.Select) and _is_large(node)


_Write = Callable[[ir.Path, ir.Expr], ir.Stmt]  # makes a statement that writes a value at a path


class _Splitter:
    """Does 1 and 2 of the module's list. Afterwards, large values are only read part by part."""

    def __init__(self) -> None:
        self._constants: dict[ir.Expr, ir.Const] = {}  # the large constant that each variable holds

    def block(self, block: ir.Block) -> ir.Block:
        out: list[ir.Stmt] = []
        for stmt in block:
            self._statement(stmt, out)
        return tuple(out)

    def _statement(self, stmt: ir.Stmt, out: list[ir.Stmt]) -> None:
        if isinstance(stmt, ir.Let) and _is_large(stmt.value):
            if isinstance(stmt.value, ir.Const):
                self._constants[stmt.var] = stmt.value
            out += self.block((ir.Declare(stmt.var), ir.Assign(stmt.var, stmt.value)))
            return
        own: Any = map_own(stmt, lambda expr: self._lift(expr, out))
        copies = isinstance(own, ir.Assign | ir.Store) and _is_large(own.value)
        if not copies or isinstance(own.value, low.Shuffle):
            out.append(map_blocks(own, self.block))
            return
        # The copy may overwrite what its own subscripts read, so they are worked out first.
        copy: list[ir.Stmt] = []
        place = self._pinned(replace(own, guard=None), copy)

        def write(path: ir.Path, part: ir.Expr) -> ir.Stmt:
            written: ir.Stmt = replace(place, path=(*place.path, *path), value=part)
            return written

        value = own.value
        if isinstance(value, ir.Var):
            value = self._constants.get(value, value)
        if (guard := getattr(value, "guard", None)) is None:
            copy += self._copy(write, (), self._pinned(value, copy))
        else:
            read: list[ir.Stmt] = []
            read += self._copy(write, (), self._pinned(replace(value, guard=None), read))
            copy += low.when(guard, read, self._copy(write, (), build.filled(value.type, 0)))
        out += low.when(own.guard or build.TRUE, copy)

    def _pinned(self, access: Any, out: list[ir.Stmt]) -> Any:
        """The access with a new variable for each subscript. Their lets are added to `out`."""

        def pin(key: str | ir.Expr) -> str | ir.Expr:
            if isinstance(key, str | ir.Const):
                return key
            out.append(ir.Let(var := ir.Var(key.type, "at"), key))
            return var

        for name in ("index", "path"):
            if keys := getattr(access, name, ()):
                access = replace(access, **{name: tuple(map(pin, keys))})
        return access

    def _copy(self, write: _Write, path: ir.Path, value: ir.Expr) -> ir.Block:
        if not _is_large(value):
            return (write(path, value),)
        if not isinstance(value.type, Fixed):
            fields = (str(name) for name, _ in members(value.type))
            parts = (self._copy(write, (*path, f), build.member(value, f)) for f in fields)
            return sum(parts, ())
        k, items = ir.Var(I64, "k"), build.value_of(value)
        alike = items and all(item is items[0] for item in items)
        each = self._copy(write, (*path, k), build.member(value, 0 if alike else k))
        return low.loop(k, 0, value.type.length, each)

    def _lift(self, expr: Any, out: list[ir.Stmt]) -> Any:
        """The expression with a variable for each part that needs statements, which go in `out`."""
        if not any(map(_needs_statements, walk.walk(expr))):
            return expr
        if isinstance(expr, ir.Load | ir.Member) and expr.guard is not None:
            zeros = build.filled(expr.type, 0)
            expr = ir.Select(expr.type, expr.guard, replace(expr, guard=None), zeros)
        if not isinstance(expr, ir.Select) and not _needs_statements(expr):
            return walk.map_children(expr, lambda child: self._lift(child, out))
        result = ir.Var(expr.type, "value")
        stmts: ir.Block
        if isinstance(expr, ir.Select):
            then, otherwise = (ir.Assign(result, side) for side in (expr.then, expr.otherwise))
            stmts = (ir.If(expr.condition, (then,), (otherwise,)),)
        elif isinstance(expr, ir.Make):
            keys = (k if isinstance(k, str) else build.index(k) for k, _ in members(expr.type))
            stmts = tuple(ir.Assign(result, v, (k,)) for k, v in zip(keys, expr.items, strict=True))
        else:
            stmts = _inlined(expr, result)
        out += self.block((ir.Declare(result), *stmts))
        return result


def _inlined(call: ir.Call, result: ir.Var) -> ir.Block:
    function, done = call.function, ir.Label("returned")

    def change(node: Any) -> Any:
        if isinstance(node, ir.Return):
            return ir.Assign(result, node.value, span=node.span), ir.Break(done)
        return node

    # A function cannot change its caller's variables, so it needs no copies of them.
    given = dict(zip(function.params, call.args, strict=True))
    names = {p: arg if isinstance(arg, ir.Var) else replace(p) for p, arg in given.items()}
    lets = (ir.Let(names[p], arg) for p, arg in given.items() if names[p] is not arg)
    return (*lets, ir.Scope(done, walk.rewrite(walk.fresh(function.body, names), change)))


def _to_scratch(context: Context, body: ir.Block, least: int) -> ir.Block:
    """Does 3 of the module's list, for the values of at least `least` bytes.

    An array stays on the stack if the C code takes its address, because that code expects a pointer
    to private memory.
    """
    addressed = walk.names(list(walk.find(body, (low.Move, low.Point, ir.Scatter, ir.Atomic))))
    thread = ir.Var(I64, "slot")
    # The length of each value, by its type. All the values of one type share a buffer.
    lengths: dict[Type, dict[ir.Var | ir.Buffer, int]] = {}
    for stmt in (*walk.find(body, ir.Declare), *walk.find(body, ir.Alloc)):
        assert isinstance(stmt, ir.Declare | ir.Alloc)
        name = stmt.name if isinstance(stmt, ir.Declare) else stmt.buffer
        if _held(stmt) >= least and not (isinstance(name, ir.Buffer) and name in addressed):
            lengths.setdefault(name.type, {})[name] = _held(stmt) // _size(name.type)
    homes: dict[ir.Var | ir.Buffer, tuple[Memory, ir.Expr]] = {}
    for type, each in lengths.items():
        memory = low.scratch("frames", type)
        *starts, total = accumulate(each.values(), initial=0)
        context.slotted.append(Slotted(memory, build.index(total), per_thread=True))
        for name, first in zip(each, starts, strict=True):
            homes[name] = memory, low.add(low.mul(thread, total), first)
    scratch = {memory for memory, _ in homes.values()}

    def change(node: Any) -> Any:
        match node:
            case ir.Declare(name=name) | ir.Alloc(buffer=name) if name in homes:
                return ()
            case ir.Member(value=ir.Var() as var) if var in homes:
                memory, start = homes[var]
                return ir.Load(node.type, memory, (start,), node.path, node.guard)
            case ir.Assign() if node.var in homes:
                memory, start = homes[node.var]
                return ir.Store(memory, (start,), node.value, node.path, node.guard, span=node.span)
            case ir.Load() | ir.Store() if node.buffer in homes:
                memory, start = homes[node.buffer]
                return replace(node, buffer=memory, index=(low.add(start, node.index[0]),))
            case ir.For() if not scratch.isdisjoint(walk.names(node)):
                # The loop's turns now share the scratch, so it becomes a plain loop, which is
                # neither vectorised nor unrolled.
                return ir.For(node.var, node.start, node.stop, node.step, node.body, node.label)
        return node

    # The only code that still reads a whole value is an exchange between threads.
    wholes = {name: low.load(*home) for name, home in homes.items() if isinstance(name, ir.Var)}
    number = low.slot(per_thread=True)
    return (ir.Let(thread, number), *walk.substitute(walk.rewrite(body, change), wholes))
